"""The `tilewright` command. It exits with 0 on success, 1 on a failed check and 2 on bad usage."""

import codecs
import io
import sys
import warnings

import typer

from tilewright.cli.bench import bench
from tilewright.cli.check import check
from tilewright.cli.devices import devices
from tilewright.cli.export import export
from tilewright.cli.ladder import ladder
from tilewright.cli.layout import layout
from tilewright.cli.matmul import matmul
from tilewright.cli.tune import tune
from tilewright.errors import KernelError, UnavailableError

app = typer.Typer(
    help="Generated matrix-multiply kernels with fused epilogues.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (devices, matmul, check, bench, tune, export, ladder, layout):
    app.command()(command)

_PLAINER = {"×": "x", "µ": "u", "±": "+-", "³": "^3", "…": "..."}


def _spell_plainly(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    letter = error.object[error.start]
    return _PLAINER.get(letter) or ascii(letter)[1:-1], error.start + 1


def _complain(trouble: object) -> None:
    print(f"tilewright: {' '.join(str(trouble).split()) or type(trouble).__name__}", file=sys.stderr)


def main() -> None:
    # A console or a pipe that is not UTF-8 must not end a command whose work is done.
    codecs.register_error("tilewright", _spell_plainly)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="tilewright")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(message)
            app(prog_name="tilewright")
    except (ValueError, TypeError, OSError, MemoryError, UnavailableError, KernelError) as error:
        _complain(error)
        sys.exit(1 if isinstance(error, KernelError) else 2)
