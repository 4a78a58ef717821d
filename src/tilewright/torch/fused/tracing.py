"""Traces a Python epilogue into the fused operator's arguments.

Dynamo runs this too, symbolically. So it guards on whatever the epilogue reads, and captured tensors become inputs.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.gemm.epilogue.encoding import encode
from tilewright.gemm.epilogue.formula import Formula
from tilewright.gemm.epilogue.from_torch import constant_when_compiled
from tilewright.gemm.epilogue.trace import Scalar, Trace, trace

_encoded = lru_cache(1024)(encode)


def traced(epilogue: Any, operands: Sequence[Any], activation: Any = None) -> Trace:
    found = trace(1, 1, None, epilogue, operands, activation)
    for name, array in zip(found.names, found.arrays, strict=True):
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} must be a tensor or a number, but is a {type(array).__name__}")
    return found


def text_of(formula: Formula) -> str:
    if not torch.compiler.is_dynamo_compiling():
        return _encoded(formula)
    nodes = [(op, args, _plain(op, detail)) for op, args, detail in formula.nodes]
    return _text_of_constants(tuple(nodes), formula.results)


def _plain(op: str, detail: Any) -> Any:
    return detail.name if op == "cast" else tuple(detail) if isinstance(detail, tuple) else detail


@constant_when_compiled
def _text_of_constants(nodes: Any, results: tuple[int, ...]) -> str:
    return encode(Formula(nodes, results))


def as_argument(scalars: Sequence[Scalar]) -> list[Scalar]:
    """`torch.export.save` takes a list of numbers only if it has some, and all of one type."""
    if not torch.compiler.is_exporting():
        return list(scalars)
    return [float(each) for each in scalars] or [0.0]
