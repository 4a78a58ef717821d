"""The options that several commands share, and the cases that they describe."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.bench.cases import LAYOUTS, Case, Shape, operand_specs
from tilewright.epilogue.expression import PRODUCT, parse
from tilewright.errors import UnavailableError
from tilewright.ir.types import as_dtype
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import devices, get_device
from tilewright.target import GpuTarget

DeviceName = Annotated[str | None, Option("--device", help="A name from `tilewright devices`.")]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="MxNxK", help="Repeatable.")]
Dtypes = Annotated[list[str] | None, Option("--dtype", help="Such as f32, bf16 or i8. Repeatable.")]
Layouts = Annotated[
    list[str] | None, Option("--layout", help="nn, nt, tn or tt, for A and B: t is stored transposed. Repeatable.")
]
EpilogueText = Annotated[str | None, Option("--epilogue", help='Such as "gelu(acc + bias)".')]
Operands = Annotated[
    list[str] | None,
    Option(
        "--operand",
        metavar="NAME=VALUE",
        help="An epilogue's operand: a number; with files, a .npy file; otherwise row, column, matrix or "
        "scalar, with an optional :DTYPE. Repeatable.",
    ),
]
Gate = Annotated[str | None, Option("--gated", metavar="ACTIVATION", help='A gated product: silu, or "gelu(acc)".')]
ScheduleName = Annotated[str | None, Option("--schedule", help="A family of kernels, to overrule the planner.")]
TraceFile = Annotated[Path | None, Option("--trace", metavar="FILE", help="Write the timings for Perfetto.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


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


def make_cases(
    shapes: Sequence[str],
    dtypes: Sequence[str],
    layouts: Sequence[str],
    epilogue: str | None,
    operands: Sequence[str] | None,
    gate: str | None,
    schedule: str | None,
) -> list[Case]:
    if unknown := [layout for layout in layouts if layout.lower() not in LAYOUTS]:
        raise ValueError(f"--layout: expected one of {', '.join(LAYOUTS)}, but got {unknown[0]!r}")
    expression = None if epilogue is None else parse(epilogue)
    specs = operand_specs(expression, operands or ())
    activation = None if gate is None else parse(f"{gate}({PRODUCT})" if gate.isidentifier() else gate)
    if activation and activation.operands:
        raise ValueError(f"--gated: an activation may use only {PRODUCT}, but this uses {activation.operands[0]}")
    return [
        Case(
            Shape.parse(shape),
            as_dtype(dtype.lower(), "--dtype"),
            layout.lower(),
            expression,
            specs,
            activation,
            schedule,
        )
        for dtype, shape, layout in itertools.product(dtypes, shapes, layouts)
    ]
