"""The `tilewright` command. It exits with 0 on success, 1 on a failed check and 2 on bad usage."""

import sys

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


def main() -> None:
    try:
        app(prog_name="tilewright")
    except (ValueError, TypeError, OSError, MemoryError, UnavailableError, KernelError) as error:
        print(f"tilewright: {' '.join(str(error).split()) or type(error).__name__}", file=sys.stderr)
        sys.exit(1 if isinstance(error, KernelError) else 2)
