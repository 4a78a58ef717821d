"""`tw.sum` and the other reductions, of a user's tile."""

import math
import operator
from functools import partial
from typing import Any

from tilewright.api.user_kernels.arguments import require_arithmetic
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.values import Elementwise
from tilewright.compiler.ir.types import BOOL, I32
from tilewright.gemm.epilogue import operations as functions
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import Along


def reduce(name: str, x: Any, along: Along) -> Elementwise:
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
