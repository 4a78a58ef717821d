"""The options that several commands share, and the cases that they describe."""

import itertools
import os
from collections.abc import Sequence
from typing import Annotated

from typer import Option

from tilewright.bench.cases import LAYOUTS, Case, Shape, operand_specs
from tilewright.epilogue.expression import PRODUCT, parse
from tilewright.ir.types import as_dtype
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import devices, get_device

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
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def best_device(name: str | None) -> Device:
    """The one named, by the option or by TILEWRIGHT_DEVICE; else the first GPU; else the CPU."""
    if name := name or os.environ.get("TILEWRIGHT_DEVICE"):
        return get_device(name, "--device")
    return devices()[:2][-1]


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
