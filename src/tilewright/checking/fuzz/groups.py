"""Grouped cases: how many groups, where they end, and which rows are gathered. They have their own streams too."""

from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.checking.fuzz.case import Budget, Case, Grouping, Placed, Sizes
from tilewright.checking.fuzz.rng import Rng
from tilewright.checking.guards import poison
from tilewright.compiler.ir.types import DType

_MOST_GROUPS = {3: 3, 8: 4, 20: 3, 300: 2}
"""The last is more than a block has threads to scan them with."""
_SHORT = 130
_ROUTINGS = {"uneven": 8, "skewed": 3, "tile edges": 4, "lone rows": 2, "all in one": 2, "none in any": 1}
_LENGTHS = (0, 1, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 64, 65, 127, 128, 128, 129, 256, 257)


def in_groups(rng: Rng, sizes: Sizes, cut_k: bool, budget: Budget) -> Sizes:
    """With one batch axis, which counts the groups. They may take a few times the budget of an ordinary case."""
    _, m, n, k = sizes
    extent, whole = (k, m) if cut_k else (m, k)
    least_work = prod(max(side, budget.min_side) for side in (1, n, whole))
    affordable = min(2 * budget.array_bytes // max(1, n * whole), 8 * budget.multiply_adds // least_work)
    count = max(1, min(rng.between(1, rng.weighted(_MOST_GROUPS)), affordable))
    if 1 < extent <= _SHORT:  # An odd factor leaves it as aligned as it was.
        extent *= rng.pick([1, 3, 3])
    return Sizes((count,), m, n, extent) if cut_k else Sizes((count,), extent, n, k)


def draw_grouping(
    rng: Rng, sizes: Sizes, cut_k: bool, offsets: Placed, rows: Placed | None, may_stray: bool
) -> Grouping:
    (count,), extent = sizes.batch, sizes.k if cut_k else sizes.m
    ends = _draw_ends(rng, count, extent)
    if has_strays := may_stray and rng.chance(0.15):
        ends = _with_strays(rng, ends, extent, offsets.dtype)
    return Grouping(cut_k, tuple(ends[-1:] * count if offsets.may_overlap else ends), offsets, rows, has_strays)


def _draw_ends(rng: Rng, count: int, extent: int) -> list[int]:
    """Groups may be empty, and may stop short of the extent."""
    routing, end = rng.weighted(_ROUTINGS), extent if rng.chance(0.6) else rng.between(extent // 2, extent)
    if routing in ("tile edges", "lone rows"):
        lengths = [rng.pick(_LENGTHS if routing == "tile edges" else (0, 1, 1)) for _ in range(count)]
        return [min(each, extent) for each in accumulate(lengths)]
    if routing in ("all in one", "none in any"):
        first = rng.between(0, count - 1) if routing == "all in one" else count
        return [0] * first + [end] * (count - first)
    power = 4 if routing == "skewed" else 1
    totals = list(accumulate(0 if rng.chance(0.2) else rng.between(1, 50) ** power for _ in range(count)))
    return [end * each // (totals[-1] or 1) for each in totals]


def _with_strays(rng: Rng, values: list[int], extent: int, dtype: DType) -> list[int]:
    """Some become what only a device accepts, and must clamp. 2^32 would be 0 if it were narrowed first."""
    strays = [-1, extent, extent + 1, extent // 3, *dtype.limits, *[2**32, 1 - 2**32] * (dtype.size == 8)]
    return [rng.pick(strays) if rng.chance(0.25) else each for each in values]


def lookup_values(case: Case, array: Placed) -> NDArray[Any]:
    """Of the offsets, or of the rows."""
    assert case.groups
    if array is case.groups.offsets:
        return np.array(case.groups.ends, array.dtype.numpy)
    rng, height = Rng(case.seed, "rows", case.index), case.multiplied[0].shape[0]
    rows = rng.integers(array.shape, 0, height - 1).tolist()
    return np.array(_with_strays(rng, rows, height, array.dtype) if case.groups.has_strays else rows, array.dtype.numpy)


class GroupedOracle:
    """What a grouped product means, in NumPy. It shares no code with `tw.reference`, which judges other cases."""

    def __init__(self, case: Case) -> None:
        assert case.groups
        self._sizes, self._cut_k = case.sizes, case.groups.cut_k
        self._slices, start = [], 0
        for stated in case.groups.ends:
            end = max(start, min(stated, case.sizes.k if self._cut_k else case.sizes.m))
            self._slices.append(slice(start, end))
            start = end
        self._tail = slice(start, None)

    def with_poison(self, values: NDArray[Any], is_a: bool) -> NDArray[Any]:
        """In the parts of A or of a B that belong to no group, or to an empty one."""
        idle: Any = self._tail
        if self._cut_k and is_a:
            idle = slice(None), self._tail
        elif not (self._cut_k or is_a):
            idle = [group for group, own in enumerate(self._slices) if own.start == own.stop]
        values[idle] = poison((), values.dtype)
        return values

    def multiply(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
        if self._cut_k:
            return np.stack([a[:, own] @ b[own] for own in self._slices])
        return self._stacked([a[own] @ b[group] for group, own in enumerate(self._slices)])

    def operand(self, values: NDArray[Any]) -> NDArray[Any]:
        """As it broadcasts to the result."""
        if self._cut_k or values.ndim < 3:
            return values
        whole = np.broadcast_to(values, (*self._sizes.batch, self._sizes.m, self._sizes.n))
        return self._stacked([whole[group, own] for group, own in enumerate(self._slices)])

    def result(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self._cut_k else self._stacked([values[: self._tail.start]])

    def _stacked(self, parts: list[NDArray[Any]]) -> NDArray[Any]:
        """With zeros for the rows in no group."""
        return np.concatenate([*parts, np.zeros((self._sizes.m - self._tail.start, self._sizes.n))])
