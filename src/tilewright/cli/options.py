"""The options that several commands share, and the cases that they describe."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from tilewright.bench.cases import LAYOUTS, Case, OperandSpec, Row, Shape
from tilewright.bench.formats import FORMATS, WeightFormat
from tilewright.bench.shape_files import read_shapes
from tilewright.bench.suites import SUITES, suite
from tilewright.compiler.ir.types import BF16, BOOL, DTYPES, F16, F32, DType, as_dtype
from tilewright.compiler.target import GpuTarget
from tilewright.errors import UnavailableError
from tilewright.gemm.epilogue.expression import PRODUCT, Expression, parse
from tilewright.gemm.problem import QUANTISING_PRECISIONS
from tilewright.gemm.quantised.named import NAMED_FORMATS
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import devices, get_device

INTERRUPTED = 130
"""The exit status after Ctrl-C."""
DeviceName = Annotated[str | None, Option("--device", help="A name from `tilewright devices`.")]
TraceFile = Annotated[Path | None, Option("--trace", metavar="FILE", help="Write the timings for Perfetto.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Texts = list[str] | None

_SUITE_HELP = f"Built-in shapes: {', '.join(SUITES)}. Repeatable."
_SHAPES_HELP = "Columns m, n, k; optionally name, batch, trans_a and trans_b."
_OPERAND_HELP = (
    "An epilogue's operand: a number; with files, a .npy file; otherwise row, column, matrix or scalar, with an "
    "optional :DTYPE. Repeatable."
)
_FORMAT_HELP = f"Quantises B: {', '.join(FORMATS)}."
_GROUP_HELP = "With --format: the weights that share a scale, such as 32, 128x128, or -1 for a row."
_PRECISION_HELP = "split and tf32 are for f32 inputs; int8 and fp8 are for --format."
_OPERAND_SYNONYMS = {"n": "row", "1xn": "row", "bias": "row", "mx1": "column", "mxn": "matrix"}


@dataclass(frozen=True)
class Options:
    device: DeviceName = None
    shapes: Annotated[Texts, Option("--shape", metavar="MxNxK", help="Repeatable.")] = None
    suites: Annotated[Texts, Option("--suite", metavar="NAME", help=_SUITE_HELP)] = None
    shape_files: Annotated[list[Path] | None, Option("--shapes", metavar="FILE.csv", help=_SHAPES_HELP)] = None
    only: Annotated[Texts, Option("--only", metavar="TEXT", help="Only rows with this in their name.")] = None
    dtypes: Annotated[Texts, Option("--dtype", help="Such as f32 or i8; or A's and B's: bf16xi8. Repeatable.")] = None
    formats: Annotated[Texts, Option("--format", help=_FORMAT_HELP)] = None
    group: Annotated[str | None, Option(metavar="LENGTH", help=_GROUP_HELP)] = None
    precision: Annotated[str, Option(metavar="full|split|tf32|int8|fp8", help=_PRECISION_HELP)] = "full"
    out_dtype: Annotated[str | None, Option(help="The result's type.")] = None
    layouts: Annotated[
        Texts, Option("--layout", help="nn, nt, tn or tt, for A and B: t is stored transposed. Repeatable.")
    ] = None
    epilogue: Annotated[str | None, Option(help='Such as "gelu(acc + bias)".')] = None
    operands: Annotated[Texts, Option("--operand", metavar="NAME=VALUE", help=_OPERAND_HELP)] = None
    gated: Annotated[str | None, Option(metavar="ACTIVATION", help='A gated product: silu, or "gelu(acc)".')] = None
    schedule: Annotated[str | None, Option(help="Use only this family of kernels.")] = None
    batch_invariant: Annotated[bool, Option("--batch-invariant", help="The same bits for a row at any M.")] = False

    def rows(self, usual_shapes: Sequence[str] = (), seed: int = 0, device: Device | None = None) -> list[Row]:
        for_gpu = bool(device and not device.is_host and not is_software(device))
        for_cuda = bool(device and device.name.startswith("cuda"))
        shapes = self.shapes or (() if self.suites or self.shape_files else usual_shapes)
        rows = [Row("", _parse_shape(shape), layouts=("nn", "nt")) for shape in shapes]
        for name in self.suites or ():
            if name.lower() not in SUITES:
                raise ValueError(f"--suite: expected one of {', '.join(SUITES)}, but got {name!r}")
            rows += suite(name.lower(), seed, for_gpu, for_cuda)
        rows += [row for path in self.shape_files or () for row in read_shapes(path)]
        for text in self.only or ():
            if not any(text.casefold() in row.name.casefold() for row in rows):
                raise ValueError(f"--only: no row of a suite or a file has {text!r} in its name")
        return [row for row in rows if any(text.casefold() in row.name.casefold() for text in self.only or ("",))]

    def usual_dtypes(self, device: Device) -> list[str]:
        is_for_f32 = self.precision.lower() not in ("full", *QUANTISING_PRECISIONS)
        is_model = device.name.startswith("cuda") and {"drawn", "grouped"} & set(map(str.lower, self.suites or ()))
        return ["bf16" if (device.target.name == "sm_90a" or is_model) and not is_for_f32 else "f32"]

    def cases(self, rows: Sequence[Row], usual_dtypes: Sequence[str]) -> list[Case]:
        if unknown := [layout for layout in self.layouts or () if layout.lower() not in LAYOUTS]:
            raise ValueError(f"--layout: expected one of {', '.join(LAYOUTS)}, but got {unknown[0]!r}")
        epilogue, values = self.parse_epilogue()
        same: dict[str, Any] = {
            "epilogue": epilogue,
            "operands": tuple(_operand_spec(name, value) for name, value in values.items()),
            "gate": None if self.gated is None else _parse_activation(self.gated),
            "schedule": self.schedule,
            "batch_invariant": self.batch_invariant,
            "precision": self.precision.lower(),
            "out_dtype": parse_dtype(self.out_dtype.lower(), "--out-dtype") if self.out_dtype else None,
        }
        formats: Sequence[WeightFormat | None] = self.parse_formats() or [None]
        layouts = self.layouts or (self.formats and ["nt"])  # Weights are stored as in nn.Linear.
        cases = [
            _case(row, dtypes, layout.lower(), format, same)
            for format in formats
            for dtypes in map(_parse_input_dtypes, self.dtypes or usual_dtypes)
            for row in rows
            for layout in (layouts if layouts and not row.layout_is_fixed else row.layouts)
        ]
        for case in cases:
            _require_quantisable(case)
        return cases

    def parse_formats(self) -> list[WeightFormat]:
        names = [_parse_format(text) for text in self.formats or ()]
        if self.group is None:
            return [WeightFormat(name) for name in names]
        if not names or not set(names) <= set(NAMED_FORMATS):
            raise ValueError(f"--group needs a --format among {', '.join(NAMED_FORMATS)}")
        return [WeightFormat(name, _parse_group(self.group)) for name in names]

    def parse_epilogue(self) -> tuple[Expression | None, dict[str, str | None]]:
        """And for each of its operands, in order, the value that `--operand` gives it."""
        epilogue = None if self.epilogue is None else parse(self.epilogue)
        values: dict[str, str | None] = dict.fromkeys(epilogue.operands if epilogue else ())
        for setting in self.operands or ():
            name, equals, value = (part.strip() for part in setting.partition("="))
            if not equals or name not in values or values[name] is not None:
                used = f"the epilogue uses {', '.join(values)}" if values else "there is no epilogue with operands"
                raise ValueError(f"--operand: expected NAME=VALUE once for each name, but got {setting!r}; {used}")
            values[name] = value
        return epilogue, values


def with_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Shows Typer these fields of `Options`, or else all of them, in the place of a command's `options`."""
    shared = {name: each for name, each in inspect.signature(Options).parameters.items() if name in names or not names}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def expanded(**arguments: Any) -> None:
            command(options=Options(**{name: arguments.pop(name) for name in shared}), **arguments)

        parameters: list[inspect.Parameter] = []
        for own in inspect.signature(command).parameters.values():
            parameters += shared.values() if own.name == "options" else [own]
        keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]  # Defaults may then come first.
        expanded.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
        return expanded

    return decorate


def _case(row: Row, dtypes: tuple[DType, ...], layout: str, format: WeightFormat | None, same: dict[str, Any]) -> Case:
    if row.is_gram and (format or len(dtypes) > 1):
        raise ValueError(f"--suite: {row.name} multiplies an array by itself, so it takes one type and no --format")
    if row.groups and row.groups.cut_k and format:
        raise ValueError(f"--format: {row.name} has no weights to quantise; add --only forward")
    of_row: dict[str, Any] = {name: getattr(row, name) for name in ("name", "batch", "is_gram", "suite", "groups")}
    return Case(row.shape, dtypes, layout, format=format, **of_row, **same)


def _parse_shape(text: str) -> Shape:
    sizes = re.fullmatch(r"\s*([0-9]{1,12})\s*[x×*]\s*([0-9]{1,12})\s*[x×*]\s*([0-9]{1,12})\s*", text.lower())
    if not sizes:
        raise ValueError(f"--shape: expected MxNxK, such as 1024x4096x768, but got {text!r}")
    return Shape(*map(int, sizes.groups()))


def _parse_format(text: str) -> str:
    """Letter case matters only between mxfp4 and GGUF's MXFP4."""
    for name in (text, text.lower(), text.upper()):
        if name in FORMATS:
            return name
    raise ValueError(f"--format: expected one of {', '.join(FORMATS)}, but got {text!r}")


def _parse_group(text: str) -> int | tuple[int, int]:
    if not (sizes := re.fullmatch(r"(?:(-?[0-9]{1,12})[x×])?(-?[0-9]{1,12})", text.strip().lower())):
        raise ValueError(
            f"--group: expected a length such as 32, or rows and a length such as 128x128, but got {text!r}"
        )
    return (int(sizes[1]), int(sizes[2])) if sizes[1] else int(sizes[2])


def _require_quantisable(case: Case) -> None:
    """Now, rather than after the cases before it have run."""
    if (format := case.format) is None:
        return
    if case.dtypes not in ((F32,), (F16,), (BF16,)):
        raise ValueError(f"--dtype: quantised weights multiply f32, f16 or bf16, but got {case.dtype_name}")
    if (length := case.stored_b_shape[-1]) % format.block:
        blocks = f"{format} comes in blocks of {format.block}"
        raise ValueError(f"--format: {blocks}, but {case.shape} {case.layout} has rows of {length} weights")
    if format.name in NAMED_FORMATS:
        NAMED_FORMATS[format.name].group(format.group, case.stored_b_shape)


def parse_dtype(text: str, option: str) -> DType:
    """A refusal quotes what was typed, and not what NumPy makes of it: to NumPy, "f16,i8" is a record."""
    try:
        return as_dtype(text, option)
    except (TypeError, SyntaxError):
        names = ", ".join(dtype.name for dtype in DTYPES if dtype is not BOOL)
        raise ValueError(f"{option}: expected just one of {names}, but got {text!r}") from None


def _parse_input_dtypes(text: str) -> tuple[DType, ...]:
    """One type, or two with an x between them."""
    return tuple(parse_dtype(name, "--dtype") for name in re.split(r"(?<=[0-9])[x×]", text.lower(), maxsplit=1))


def _parse_activation(text: str) -> Expression:
    activation = parse(f"{text}({PRODUCT})" if text.isidentifier() else text)
    if activation.operands:
        raise ValueError(f"--gated: an activation may use only {PRODUCT}, but this uses {activation.operands[0]}")
    return activation


def as_number(text: str) -> float | None:
    for convert in (int, float):
        with contextlib.suppress(ValueError):
            return convert(text)
    return None


def _operand_spec(name: str, value: str | None) -> OperandSpec:
    """An operand that is called bias, row, column, matrix or scalar needs no value."""
    shape, _, dtype = (name if value is None else value).lower().partition(":")
    if value is not None and (number := as_number(shape)) is not None:
        return OperandSpec(number)
    shape = _OPERAND_SYNONYMS.get(shape, shape)
    if shape not in ("row", "column", "matrix", "scalar"):
        raise ValueError(f"--operand: give {name} a shape, with {name}=row, column, matrix, scalar or a number")
    return OperandSpec(shape, parse_dtype(dtype, f"--operand {name}") if dtype else None)


def is_software(device: Device) -> bool:
    """Whether it is a GPU interface that the CPU runs."""
    return isinstance(device.target, GpuTarget) and device.target.device_class == "cpu"


def best_device(name: str | None, or_software: bool = False) -> Device:
    """The one named, by the option or by TILEWRIGHT_DEVICE; else the first GPU; else the CPU."""
    if name := name or os.environ.get("TILEWRIGHT_DEVICE"):
        return get_device(name, "--device")
    # Opening the other interfaces takes seconds, and CUDA would win anyway.
    with contextlib.suppress(UnavailableError):
        return get_device("cuda")
    gpus = sorted((each for each in devices() if not each.is_host), key=is_software)
    return gpus[0] if gpus and (or_software or not is_software(gpus[0])) else get_device("cpu")
