"""Each reduction's arithmetic on a kernel's values: a state, how elements make one, and how two combine.

Everything here is lane-wise, so the same code serves a GPU's thread and a CPU's vector.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import e, inf, log2
from typing import TypeAlias, TypeVar

from tilewright.compiler.ir.types import F32, I32, SIGNED, DType
from tilewright.compiler.isa import ampere
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer import elementary
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, constant, maximum, minimum, select

State: TypeAlias = tuple[Value, ...]
Element: TypeAlias = tuple[int, Value]
"""Its position along the reduced axis, from the thread's origin, and its value."""

_Item = TypeVar("_Item")


def pairwise(combine: Callable[[_Item, _Item], _Item], items: Sequence[_Item]) -> _Item:
    """As a balanced tree, which has a short chain of dependent instructions and a small rounding error."""
    half = len(items) // 2
    return combine(pairwise(combine, items[:half]), pairwise(combine, items[half:])) if half else items[0]


def across_lanes(combine: Callable[[State, State], State], state: State) -> State:
    """Folds a state of vectors into one of scalars."""
    lanes = state[0].lanes
    if lanes == 1:
        return state
    half = lanes // 2
    low, high, odd = (tuple(x[start : start + half] for x in state) for start in (0, half, lanes - half))
    folded = across_lanes(combine, combine(low, high))
    return combine(folded, tuple(x[half - 1] for x in odd)) if lanes % 2 else folded


@dataclass(frozen=True)
class Reducer(ABC):
    dtype: DType
    """Of the elements."""

    @property
    @abstractmethod
    def neutral(self) -> float:
        """The element that stands for padding."""

    @property
    @abstractmethod
    def fields(self) -> dict[str, tuple[DType, float]]:
        """Those of a state: each one's type, and its value before any element."""

    @abstractmethod
    def of(self, w: KernelWriter, elements: Sequence[Element], index_of: Callable[[Value], Value]) -> State:
        """`elements` are in order. `index_of` turns a position into the caller's index."""

    @abstractmethod
    def combine(self, w: KernelWriter, x: State, y: State) -> State:
        """It is commutative, to the bit."""

    def result(self, w: KernelWriter, state: State, is_index: bool) -> Value:
        return state[0]

    def identity(self, lanes: int) -> State:
        return tuple(constant(value, dtype, lanes) for dtype, value in self.fields.values())


@dataclass(frozen=True)
class Sum(Reducer):
    @property
    def neutral(self) -> float:
        return 0

    @property
    def fields(self) -> dict[str, tuple[DType, float]]:
        return {"sum": (self.dtype, 0)}

    def of(self, w: KernelWriter, elements: Sequence[Element], index_of: Callable[[Value], Value]) -> State:
        return (w.let("sum", pairwise(operator.add, [value for _, value in elements])),)

    def combine(self, w: KernelWriter, x: State, y: State) -> State:
        return (w.let("sum", x[0] + y[0]),)


@dataclass(frozen=True)
class Extreme(Reducer):
    largest: bool = True

    @property
    def neutral(self) -> float:
        least, greatest = (-inf, inf) if self.dtype.is_float else self.dtype.limits
        return least if self.largest else greatest

    @property
    def fields(self) -> dict[str, tuple[DType, float]]:
        return {"peak": (self.dtype, self.neutral)}

    def of(self, w: KernelWriter, elements: Sequence[Element], index_of: Callable[[Value], Value]) -> State:
        return (self.peak(w, elements),)

    def combine(self, w: KernelWriter, x: State, y: State) -> State:
        return (self._better(w, x[0], y[0]),)

    def peak(self, w: KernelWriter, elements: Sequence[Element]) -> Value:
        return pairwise(partial(self._better, w), [value for _, value in elements])

    def _better(self, w: KernelWriter, x: Value, y: Value) -> Value:
        """NaN if either is."""
        if not self.dtype.is_float:
            return w.let("peak", maximum(x, y) if self.largest else minimum(x, y))
        if self.dtype is F32 and isinstance(w.target, GpuTarget) and w.target.capability >= 80:
            return w.result("peak", ampere.extreme_or_nan(self.largest), x, y)
        return w.let("peak", select((x > y if self.largest else x < y) | x.differs(x), x, y))


@dataclass(frozen=True)
class LogSumExp(Extreme):
    """The state is the greatest element, and the sum of exp(element - greatest)."""

    @property
    def fields(self) -> dict[str, tuple[DType, float]]:
        return {"peak": (self.dtype, -inf), "sum": (self.dtype, 0)}

    def of(self, w: KernelWriter, elements: Sequence[Element], index_of: Callable[[Value], Value]) -> State:
        peak = self.peak(w, elements)
        return peak, w.let("sum", pairwise(operator.add, self._weights(w, [value for _, value in elements], peak)))

    def combine(self, w: KernelWriter, x: State, y: State) -> State:
        peak = self._better(w, x[0], y[0])
        x_weight, y_weight = self._weights(w, [x[0], y[0]], peak)
        return peak, w.let("sum", x[1] * x_weight + y[1] * y_weight)

    def result(self, w: KernelWriter, state: State, is_index: bool) -> Value:
        peak, total = state
        return select(abs(peak) < inf, peak + elementary.log(w, total), peak)

    @staticmethod
    def _weights(w: KernelWriter, values: list[Value], peak: Value) -> list[Value]:
        """An infinite peak is not subtracted, which would make NaN. Subtracting before scaling cannot overflow."""
        shift = w.let("shift", select(abs(peak) < inf, peak, 0))
        return [w.let("weight", elementary.exp2(w, (value - shift) * log2(e))) for value in values]


@dataclass(frozen=True)
class Ranking(Extreme):
    """For argmax, argmin and top-k. The state is an entry: a key, and an index.

    A key is an integer that is greater for a better element, and greatest for NaN. With ties going to the lower index,
    entries have a total order, so the result does not depend on the order in which they meet.
    """

    index_type: DType = I32

    @property
    def key_type(self) -> DType:
        return SIGNED[self.dtype.bits] if self.dtype.is_float else self.dtype

    @property
    def fields(self) -> dict[str, tuple[DType, float]]:
        return {"key": (self.key_type, self.key_type.limits[0]), "index": (self.index_type, self.index_type.limits[1])}

    def of(self, w: KernelWriter, elements: Sequence[Element], index_of: Callable[[Value], Value]) -> State:
        """Finding the peak first, and then where it is, leaves the keys out of the work for each element."""
        peak, (*earlier, (last, _)) = self.peak(w, elements), elements
        position = constant(last, I32, peak.lanes)
        for own, value in reversed(earlier):
            is_peak = value.equals(peak) | value.differs(value) if self.dtype.is_float else value.equals(peak)
            position = w.let("position", select(is_peak, own, position))
        return self.key(w, peak), index_of(position)

    def combine(self, w: KernelWriter, x: State, y: State) -> State:
        return either(w, w.let("wins", beats(x, y)), x, y)

    def result(self, w: KernelWriter, state: State, is_index: bool) -> Value:
        key, index = state
        if is_index:
            return index
        if not self.dtype.is_float:
            return key if self.largest else ~key
        is_negative = key < 0 if self.largest else key > 0
        return select(is_negative, abs(key) | self.key_type.limits[0], abs(key)).bitcast(self.dtype)

    def key(self, w: KernelWriter, value: Value) -> Value:
        if not self.dtype.is_float:
            return value if self.largest else w.let("key", ~value)
        bits, greatest = w.let("bits", value.bitcast(self.key_type)), self.key_type.limits[1]
        magnitude = w.let("magnitude", bits & greatest)
        signed = select(bits < 0 if self.largest else bits >= 0, -magnitude, magnitude)
        return w.let("key", select(magnitude > self.dtype.bits_of(inf), greatest, signed))


def beats(x: State, y: State) -> Value:
    """Whether one entry comes before another."""
    return (x[0] > y[0]) | (x[0].equals(y[0]) & (x[1] < y[1]))


def either(w: KernelWriter, condition: Value, then: State, otherwise: State) -> State:
    return tuple(w.let("chosen", select(condition, x, y)) for x, y in zip(then, otherwise, strict=True))


def inserted(w: KernelWriter, ranked: Sequence[State], entry: State) -> list[State]:
    """The best of a sorted list and one more entry. No step waits for another."""
    wins = [w.let("wins", beats(entry, each)) for each in ranked]
    from_above = [either(w, is_displaced, each, entry) for is_displaced, each in zip(wins, ranked[:-1], strict=False)]
    return [either(w, *each) for each in zip(wins, [entry, *from_above], ranked, strict=True)]


def variables(w: KernelWriter, name: str, state: State) -> State:
    return tuple(w.variable(name, each) for each in state)


def assign(w: KernelWriter, state: State, values: State) -> None:
    for variable, value in zip(state, values, strict=True):
        w.assign(variable, value)
