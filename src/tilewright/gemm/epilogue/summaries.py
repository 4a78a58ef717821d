"""Reductions of intervals, a piece of a line at a time. None of this shares code with the kernels.

Elements are [lines, length] arrays, and answers are [lines, ranks]. docs/accuracy.md derives the bounds.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from tilewright.gemm.epilogue.bounds import Bounded, Evaluator, tiniest, unit_roundoff
from tilewright.gemm.epilogue.formula import Node

_LONGEST_CHAIN = 4096
"""The most additions that one element goes through in a kernel."""


class Summary(Protocol):
    """What a reduction needs to know of some of each line's elements."""

    def merged(self, other: Self) -> Self: ...

    def answer(self, length: int, evaluator: Evaluator) -> Bounded:
        """Once it has seen all `length` elements."""


def summarise(reduction: Node, elements: Bounded, indices: NDArray[Any], claims: NDArray[Any] | None) -> Summary:
    """`indices` are the elements' own, and rise. `claims` are the [lines, ranks] indices that a result gives."""
    if reduction.op == "sum":
        return Sum.of(elements)
    if reduction.op == "logsumexp":
        return LogSumExp.of(elements)
    return Ranking.of(Order.of(reduction), elements, indices, claims)


def each_end(function: Callable[..., Any], *intervals: Bounded, may_be_nan: Any = False) -> Bounded:
    """Exact values cost one call rather than three."""
    value = function(*(x.value for x in intervals))
    if all(x.low is x.value and x.high is x.value for x in intervals):
        return Bounded(value, value, value, may_be_nan)
    return Bounded(value, function(*(x.low for x in intervals)), function(*(x.high for x in intervals)), may_be_nan)


def _along_lines(function: Callable[[Any], Any], elements: Bounded) -> Bounded:
    may_be_nan = np.any(elements.may_be_nan, -1, keepdims=True) if np.ndim(elements.may_be_nan) else False
    return each_end(function, elements, may_be_nan=may_be_nan)


@dataclass(frozen=True)
class Sum:
    total: Bounded
    magnitude: Any
    """The most that the absolute values add up to."""

    @staticmethod
    def of(elements: Bounded) -> "Sum":
        total = _along_lines(lambda x: x.sum(-1, x.dtype, keepdims=True), elements)
        if total.value.dtype.kind != "f":
            return Sum(total, 0)
        return Sum(total, np.maximum(elements.high, -elements.low).sum(-1, keepdims=True))

    def merged(self, other: "Sum") -> "Sum":
        may_be_nan = self.total.may_be_nan | other.total.may_be_nan
        return Sum(each_end(np.add, self.total, other.total, may_be_nan=may_be_nan), self.magnitude + other.magnitude)

    def answer(self, length: int, evaluator: Evaluator) -> Bounded:
        total, real = self.total, evaluator.epilogue.real
        if total.value.dtype.kind != "f":
            return total
        # No partial sum exceeds that of all the terms of one sign.
        roundings = min(length, _LONGEST_CHAIN) * (self.magnitude + np.abs(total.value)) / 2
        error = roundings * unit_roundoff(real) + length * tiniest(real, evaluator.flushes_subnormals)
        has_both_infinities = np.isneginf(total.low) & np.isposinf(total.high)
        total = total._replace(may_be_nan=total.may_be_nan | has_both_infinities)
        return evaluator.rounded(total.widened(error), 1)


@dataclass(frozen=True)
class LogSumExp:
    total: Bounded

    @staticmethod
    def of(elements: Bounded) -> "LogSumExp":
        def reduce(x: Any) -> Any:
            peak = x.max(-1, initial=-np.inf, keepdims=True)
            shift = np.where(np.isfinite(peak), peak, 0)
            return shift + np.log(np.exp(x - shift).sum(-1, keepdims=True))

        return LogSumExp(_along_lines(reduce, elements))

    def merged(self, other: "LogSumExp") -> "LogSumExp":
        may_be_nan = self.total.may_be_nan | other.total.may_be_nan
        return LogSumExp(each_end(np.logaddexp, self.total, other.total, may_be_nan=may_be_nan))

    def answer(self, length: int, evaluator: Evaluator) -> Bounded:
        # A relative error of the sum is an absolute error of its logarithm.
        roundings = min(length, _LONGEST_CHAIN) + 32 * (1 + math.log(length or 1))
        return evaluator.rounded(self.total.widened(roundings * unit_roundoff(evaluator.epilogue.real)), 1)


class Entries(NamedTuple):
    values: NDArray[Any]
    indices: NDArray[Any]

    def take(self, places: NDArray[Any]) -> "Entries":
        return Entries(*(np.take_along_axis(each, places, -1) for each in self))


class Order(NamedTuple):
    """NaN comes first, then the best value, and of equals the first index."""

    largest: bool
    ranks: int

    @staticmethod
    def of(reduction: Node) -> "Order":
        return Order(reduction.op not in ("min", "argmin") and reduction.detail.largest, reduction.detail.k or 1)

    def keys(self, values: NDArray[Any]) -> NDArray[Any]:
        """Integers that sort the same way, the first being the least."""
        if values.dtype.kind != "f":
            return ~values if self.largest else values
        bits = (0.0 - values if self.largest else values + 0.0).view(np.int64)  # Neither leaves a negative zero.
        keys: NDArray[Any] = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
        keys[np.isnan(values)] = np.iinfo(np.int64).min
        return keys

    def precedes(self, x: Entries, y: Entries) -> Any:
        x_keys, y_keys = self.keys(x.values), self.keys(y.values)
        return (x_keys < y_keys) | (x_keys == y_keys) & (x.indices < y.indices)

    def first(self, *groups: Entries) -> Entries:
        """The best of them all, in order."""
        joined = Entries(*(np.concatenate(each, -1) for each in zip(*groups, strict=True)))
        return joined.take(np.lexsort((joined.indices, self.keys(joined.values)))[:, : self.ranks])

    def best(self, values: NDArray[Any], indices: NDArray[Any]) -> Entries:
        """As `first`, but without sorting them all. The indices must rise."""
        entries = Entries(values, np.broadcast_to(indices, values.shape))
        if self.ranks == 1:
            return entries.take((np.argmax if self.largest else np.argmin)(values, -1, keepdims=True))
        if values.shape[-1] <= self.ranks:
            return self.first(entries)
        keys = self.keys(values)
        last = np.partition(keys, self.ranks - 1)[:, self.ranks - 1, None]
        if np.count_nonzero(chosen := keys <= last) > self.ranks * len(keys):
            ties = keys == last
            surplus = chosen.sum(-1, keepdims=True) - self.ranks
            chosen &= ~ties | (ties[:, ::-1].cumsum(-1)[:, ::-1] > surplus)
        return self.first(entries.take(np.flatnonzero(chosen).reshape(-1, self.ranks) % values.shape[-1]))


@dataclass(frozen=True)
class Ranking:
    """For the extremes, their indices and top-k. The value at a rank rises with every element's value."""

    order: Order
    ranked: Bounded
    """The best `Entries` by the elements' values, by their low ends and by their high ends."""
    doubtful: Any
    """How many elements may be NaN or a number."""
    claimed: Bounded | None
    """The elements that a result's indices name, of those seen so far."""
    is_seen: Any

    @staticmethod
    def of(order: Order, elements: Bounded, indices: NDArray[Any], claims: NDArray[Any] | None) -> "Ranking":
        ranked, doubtful = each_end(lambda x: order.best(x, indices), elements), 0
        if np.ndim(elements.may_be_nan):
            doubtful = (elements.may_be_nan & ~np.isnan(elements.low)).sum(-1, keepdims=True)
        if claims is None:
            return Ranking(order, ranked, doubtful, None, False)
        places = np.searchsorted(indices, claims).clip(max=len(indices) - 1)
        claimed = (np.take_along_axis(np.broadcast_to(x, elements.value.shape), places, -1) for x in elements)
        return Ranking(order, ranked, doubtful, Bounded(*claimed), indices[places] == claims)

    def merged(self, other: "Ranking") -> "Ranking":
        claimed = self.claimed
        if claimed and other.claimed:
            claimed = Bounded(*(np.where(self.is_seen, x, y) for x, y in zip(claimed, other.claimed, strict=True)))
        ranked = each_end(self.order.first, self.ranked, other.ranked)
        return Ranking(self.order, ranked, self.doubtful + other.doubtful, claimed, self.is_seen | other.is_seen)

    @property
    def indices(self) -> NDArray[Any]:
        entries: Entries = self.ranked.value
        return entries.indices

    def answer(self, length: int, evaluator: Evaluator) -> Bounded:
        value, low, high = (each.values for each in self.ranked[:3])
        if not np.any(self.doubtful):
            return Bounded(value, low, high)
        # Each NaN would push the others down a rank.
        ranks, best = np.arange(self.order.ranks), high if self.order.largest else low
        pushed = np.take_along_axis(best, np.maximum(ranks - self.doubtful, 0), -1)
        may_be_nan = (ranks < self.doubtful) | np.isnan(pushed)
        pushed = np.where(np.isnan(pushed), np.inf if self.order.largest else -np.inf, pushed)
        low, high = (low, pushed) if self.order.largest else (pushed, high)
        return Bounded(value, low, high, may_be_nan)

    def is_outranked(self, claims: NDArray[Any]) -> Any:
        """Whether some element is sure to come before the one claimed at a rank, and yet is not claimed before it."""
        claimed, largest = self.claimed, self.order.largest
        assert claimed
        at_best = claimed.high if largest else claimed.low
        at_best = np.where(claimed.may_be_nan, np.nan, at_best) if claimed.may_be_nan.any() else at_best
        at_worst = self.ranked.low if largest else self.ranked.high
        rivals = Entries(*(each[:, None, :] for each in at_worst))
        wins = self.order.precedes(rivals, Entries(at_best[:, :, None], claims[:, :, None]))
        is_claimed = np.logical_or.accumulate(rivals.indices == claims[:, :, None], axis=1)
        return (wins & ~is_claimed).any(-1)
