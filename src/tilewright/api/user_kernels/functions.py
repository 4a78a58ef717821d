"""The epilogue's functions and reductions, on a written kernel's values and tiles."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilewright.api.user_kernels.products import multiply
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.values import Elementwise, Operand, Scopes, common_dtype, require_arithmetic
from tilewright.compiler.ir.types import BOOL, F64, I32, DType
from tilewright.compiler.writer import values as inner
from tilewright.compiler.writer.convert import convert
from tilewright.gemm.epilogue import operations as functions
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import REDUCTIONS, Along


class Functions:
    """What `tw.exp`, `tw.sum` and `@` call, in place of an epilogue's tracer."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes

    def record(self, name: str, args: Sequence[Operand], detail: Any = None) -> Elementwise:
        if name in REDUCTIONS:
            return _reduce(name, self._tile(args[0], name.removesuffix("_indices")), detail)
        if name == "cast":
            return self.cast(args[0], detail)
        if name == "where":
            return self._scopes.where(*args)
        operation, dtype, label = OPERATIONS[name], common_dtype(*args), "**" if name in ("pow", "float") else name
        require_arithmetic(label, dtype)
        if dtype is BOOL or (operation.result == "real" and not dtype.is_float):
            raise TypeError(f"{label} does not take {dtype}; convert it with w.cast(x, 'f32')")
        lower = operation.lower or (lambda _, *values: inner.apply(name, *values))
        result = BOOL if operation.result == "comparison" else dtype
        return self._scopes.compute(label, lower, args, [dtype] * len(args), result)

    def cast(self, value: Operand, new: DType) -> Elementwise:
        old = common_dtype(value)
        if old.size == 8 and new.is_narrow_float:
            self._scopes.dtypes.add(F64)
        return self._scopes.compute("cast", lambda w, x: convert(w, w.let("original", x), new), [value], [old], new)

    multiply = staticmethod(multiply)

    def index(self, value: Operand, axis: int) -> Tile:
        return self._tile(value, "row_index" if axis == -2 else "column_index")._indices(axis % 2)

    @staticmethod
    def _tile(value: Operand, function: str) -> Tile:
        if not isinstance(value, Tile):
            raise TypeError(f"tw.{function} takes a tile, but got {value!r}; to reduce over threads, use w.reduce")
        return value


def _reduce(name: str, x: Any, along: Along) -> Elementwise:
    """A tile keeps both its axes. What is left of the whole of it is a value."""
    if along.k:
        raise TypeError("tw.topk does not take a kernel's tiles; repeat tw.argmax, and mask out each winner")
    require_arithmetic(f"tw.{name}", x._dtype)
    if x._dtype is BOOL or (name == "logsumexp" and not x._dtype.is_float):
        raise TypeError(f"tw.{name} does not take {x._dtype}; convert it with w.cast")
    axes = along.axes(x.shape, name)

    def fold(tile: Tile, operation: str) -> Any:
        lower = OPERATIONS[operation].lower
        for axis in reversed(axes):
            tile = tile._reduce(axis, partial(lower, None) if lower else operator.add)
        return tile

    if name == "logsumexp":
        peak = fold(x, "maximum")
        shift = functions.where(abs(peak) < math.inf, peak, 0)
        result = shift + functions.log(fold(functions.exp(x - shift), "add"))
    elif name in ("argmax", "argmin"):
        index = x._indices(axes[0]) if len(axes) == 1 else x._indices(0) * x.shape[1] + x._indices(1)
        wins = (x == fold(x, "maximum" if name == "argmax" else "minimum")) | functions.isnan(x)
        result = fold(functions.where(wins, index, I32.limits[1]), "minimum")
    else:
        result = fold(x, {"sum": "add", "max": "maximum", "min": "minimum"}[name])
    return result._own_element() if len(axes) == 2 and not along.keepdims else result  # type: ignore[no-any-return]
