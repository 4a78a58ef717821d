"""The reductions that may end an epilogue's result, as records, and the public functions that apply them.

Given arrays or tensors, the functions compute at once. Kernels have their own code, in `schedules/reduction`.
"""

import importlib
import operator
from collections.abc import Callable
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tilewright.gemm.epilogue.operations import Symbolic, exp, has_tensor

AxisArgument: TypeAlias = int | tuple[int, ...] | None

MAX_K = 32


class Along(NamedTuple):
    """A reduction's settings, as the caller wrote them."""

    axis: AxisArgument
    keepdims: bool = False
    k: int = 0
    """Of a top-k, and otherwise 0."""
    largest: bool = True

    def __str__(self) -> str:
        return f"k={self.k}, axis={self.axis}, largest={self.largest}" if self.k else f"axis={self.axis}"

    def axes(self, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
        """Of an array of that shape, in order. It refuses what has no answer."""
        every_axis = tuple(range(len(shape)))
        axes = every_axis if self.axis is None else normalize_axis_tuple(self.axis, len(shape), f"tw.{name}")
        length = prod(shape[axis] for axis in axes)
        if self.k > length:
            raise ValueError(f"tw.{name}: k is {self.k}, but axis {self.axis} of {shape} has only {length} elements")
        if not length and not REDUCTIONS[name].has_identity:
            raise ValueError(f"tw.{name} has no identity, so it cannot reduce a zero-size axis of shape {shape}")
        return tuple(sorted(axes))

    def result_shape(self, shape: tuple[int, ...], axes: tuple[int, ...], keepdims: bool = False) -> tuple[int, ...]:
        if keepdims or self.keepdims or self.k:
            return tuple((self.k or 1) if axis in axes else extent for axis, extent in enumerate(shape))
        return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


class Reduction(NamedTuple):
    name: str
    """It is part of the keys in the tuning store."""
    result: Literal["total", "real", "element", "index"]
    """A total is at least an integer, and a real a float. An element has its argument's kind."""
    reference: Callable[[Any, Along], Any]
    """Over the last axis of a NumPy array."""
    cost: int
    """Roughly, in instructions for each element."""
    has_identity: bool = False
    derivative: Callable[[Any, Any, Any], Any] | None = None
    """From the result's gradient, the result and an element, to that element's gradient, in traced arithmetic."""
    chooser: str | None = None
    """If it chooses elements, the reduction that gives their indices. Its gradient is first scattered to those."""


class TopK(NamedTuple):
    values: Any
    indices: Any


def reduce(name: str, x: Any, along: Along) -> Any:
    """Records the reduction if `x` is traced. Given an array, it computes at once."""
    if isinstance(x, Symbolic):
        return x.tracer.record(name, (x,), along)
    x = x if has_tensor(x) else np.asarray(x)
    axes = along.axes(tuple(x.shape), name.removesuffix("_indices"))
    last_axes = tuple(range(x.ndim - len(axes), x.ndim))
    kept = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
    library = importlib.import_module("torch") if has_tensor(x) else np
    lines = library.moveaxis(x, axes, last_axes).reshape((*kept, prod(x.shape[axis] for axis in axes)))
    if library is np:
        result = np.asarray(REDUCTIONS[name].reference(lines, along))
    else:
        result = importlib.import_module("tilewright.gemm.epilogue.tensors").reduce(name, lines, along.k, along.largest)
    return library.moveaxis(result, -1, axes[0]) if along.k else result.reshape(along.result_shape(x.shape, axes))[()]


def _along(name: str, axis: Any, keepdims: Any) -> Along:
    try:
        if axis is not None:
            axis = tuple(map(operator.index, axis)) if isinstance(axis, tuple) else operator.index(axis)
    except TypeError:
        raise TypeError(f"tw.{name}: axis must be an integer, a tuple of them or None, but is {axis!r}") from None
    return Along(axis, bool(keepdims))


# ---- The public functions


def sum(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """The sum along `axis`, or of everything. Integers and bools add up in 64 bits."""
    return reduce("sum", x, _along("sum", axis, keepdims))


def max(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """The greatest element along `axis`; NaN if any is."""
    return reduce("max", x, _along("max", axis, keepdims))


def min(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """The least element along `axis`; NaN if any is."""
    return reduce("min", x, _along("min", axis, keepdims))


def logsumexp(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """log(sum(exp(x))) along `axis`, without overflow."""
    return reduce("logsumexp", x, _along("logsumexp", axis, keepdims))


def argmax(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN along `axis`, or else of the first greatest element."""
    return reduce("argmax", x, _along("argmax", axis, keepdims))


def argmin(x: Any, axis: AxisArgument = None, *, keepdims: bool = False) -> Any:
    """The index of the first NaN along `axis`, or else of the first least element."""
    return reduce("argmin", x, _along("argmin", axis, keepdims))


def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` greatest elements along `axis`, or the least, best first; and their indices.

    Equal elements come in the order of their indices. NaN comes first either way, as in `argmax` and `argmin`.
    """
    if not (isinstance(k, int | np.integer) and isinstance(axis, int | np.integer)):
        raise TypeError(f"tw.topk: k and axis must be integers, but are {k!r} and {axis!r}")
    if not 1 <= k <= MAX_K:
        raise ValueError(f"tw.topk: k must be from 1 to {MAX_K}, but is {k}")
    along = Along(int(axis), k=int(k), largest=bool(largest))
    return TopK(reduce("topk", x, along), reduce("topk_indices", x, along))


def row_index(acc: Any) -> Any:
    """Each element's index along the axis before the last."""
    return _index(acc, -2)


def column_index(acc: Any) -> Any:
    """Each element's index along the last axis."""
    return _index(acc, -1)


def _index(x: Any, axis: int) -> Any:
    if isinstance(x, Symbolic):
        return x.tracer.index(x, axis)
    shape = tuple(np.shape(x))
    require_index_axis(shape, axis)
    indices = np.arange(shape[axis]).reshape(-1, *(1,) * (-1 - axis))
    if has_tensor(x):
        return importlib.import_module("torch").from_numpy(indices).to(x.device).expand(shape)
    return np.broadcast_to(indices, shape)


def require_index_axis(shape: tuple[int, ...], axis: int) -> None:
    if len(shape) < -axis:
        advice = "; tw.column_index counts along a vector" if shape else ""
        raise ValueError(f"tw.{INDEX_NAMES[axis]} counts along axis {axis}, but the shape is {shape}{advice}")


# ---- The records


def _is_float(x: Any) -> bool:
    return x.dtype.kind not in "iub"


def _sum(x: Any, _: Along) -> Any:
    return x.sum(-1, np.float64).astype(x.dtype) if _is_float(x) else x.sum(-1)


@np.errstate(all="ignore")
def _logsumexp(x: Any, _: Along) -> Any:
    wide = x.astype(np.float64)
    peak = wide.max(-1, initial=-np.inf)
    shift = np.where(np.isfinite(peak), peak, 0)
    result = shift + np.log(np.exp(wide - shift[..., None]).sum(-1))
    return result.astype(x.dtype) if _is_float(x) else result


def _top_indices(x: Any, along: Along) -> Any:
    if not _is_float(x):
        return np.argsort(~x if along.largest else x, kind="stable")[..., : along.k]
    wide = x.astype(np.float64)
    return np.lexsort((-wide if along.largest else wide, ~np.isnan(wide)))[..., : along.k]


def _top_values(x: Any, along: Along) -> Any:
    return np.take_along_axis(x, _top_indices(x, along), -1)


def _passed_on(gradient: Any, result: Any, x: Any) -> Any:
    return gradient


def _numpy(function: Callable[..., Any]) -> Callable[[Any, Along], Any]:
    return lambda x, _: function(x, axis=-1)


REDUCTIONS = {
    each.name: each
    for each in (
        Reduction("sum", "total", _sum, cost=1, has_identity=True, derivative=_passed_on),
        Reduction("max", "element", _numpy(np.max), cost=2, derivative=_passed_on, chooser="argmax"),
        Reduction("min", "element", _numpy(np.min), cost=2, derivative=_passed_on, chooser="argmin"),
        Reduction(
            "logsumexp", "real", _logsumexp, cost=6, has_identity=True, derivative=lambda g, r, x: g * exp(x - r)
        ),
        Reduction("argmax", "index", _numpy(np.argmax), cost=6),
        Reduction("argmin", "index", _numpy(np.argmin), cost=6),
        Reduction("topk", "element", _top_values, cost=3, derivative=_passed_on, chooser="topk_indices"),
        Reduction("topk_indices", "index", _top_indices, cost=3),
    )
}
INDEX_NAMES = {-2: "row_index", -1: "column_index"}
REDUCING_FUNCTIONS: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (sum, max, min, logsumexp, argmax, argmin, topk, row_index, column_index)
}
"""All that text may call, besides the elementwise functions."""
