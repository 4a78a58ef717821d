"""Integers that depend on a size which only the call knows, such as M. Like PyTorch's SymInt, they pass for int."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

_Number = TypeVar("_Number")
_ANSWERS_KEPT = 64


class UndecidedError(Exception):
    """The answer differs within the range, so this has to be planned for one size."""


def _linear(function: Callable[[int, int], int], divisor_rule: Callable[[int, int], int]) -> Any:
    """Most expressions are straight lines, as reaches and strides are. Those stay one step deep."""

    def apply(x: Expression, y: Any) -> Any:
        multiple_of = divisor_rule(x.multiple_of, divisor(y))
        if not x.is_line or type(y) is Expression:
            return derive(function, x, y, multiple_of)
        intercept = function(x.at(0), y)
        if (slope := function(x.at(1), y) - intercept) == 0:
            return intercept
        least, most = sorted((function(x.least, y), function(x.most, y)))
        return Expression(least, most, lambda size: intercept + slope * size, multiple_of, is_line=True)

    return apply


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def compare(x: int, y: int) -> bool:
        if isinstance(answer := derive(function, x, y), Expression):
            raise UndecidedError
        return bool(answer)

    return compare


class Expression:
    """A function of the size, over a range of it. A comparison has an answer only if it holds throughout."""

    __slots__ = ("at", "is_line", "least", "most", "multiple_of")

    def __init__(
        self, least: int, most: int, at: Callable[[int], int], multiple_of: int, is_line: bool = False
    ) -> None:
        self.least, self.most, self.at, self.multiple_of, self.is_line = least, most, at, multiple_of, is_line

    __add__ = __radd__ = _linear(operator.add, math.gcd)
    __mul__ = __rmul__ = _linear(operator.mul, operator.mul)
    __sub__, __rsub__ = _linear(operator.sub, math.gcd), _linear(lambda x, y: y - x, math.gcd)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __floordiv__(self, other: int) -> Any:
        return derive(operator.floordiv, self, other)

    def __bool__(self) -> bool:
        return bool(self > 0 or self < 0)

    def __index__(self) -> int:
        raise UndecidedError

    def __abs__(self) -> Any:
        return self if self >= 0 else 0 - self


def any_size(least: int, most: int) -> Any:
    """The size itself."""
    return least if least == most else Expression(least, most, int, 1, is_line=True)


def derive(function: Callable[[int, int], int], x: Any, y: Any, multiple_of: int = 1) -> Any:
    """`function(x, y)`. It must only rise, or only fall, with each argument."""
    if type(x) is not Expression and type(y) is not Expression:
        return function(x, y)
    corners = [function(x_end, y_end) for x_end in bounds(x) for y_end in bounds(y)]
    if (least := min(corners)) == (greatest := max(corners)):
        return least

    # A launch's arguments share subexpressions, such as the number of tiles. `lru_cache` is slow to set up.
    latest = -1, 0

    def at(size: int) -> int:
        nonlocal latest
        known_size, value = latest
        if size != known_size:
            value = function(x.at(size) if type(x) is Expression else x, y.at(size) if type(y) is Expression else y)
            latest = size, value
        return value

    return Expression(least, greatest, at, multiple_of)


def derive_within(least: int, most: int, function: Callable[[int, int], int], x: Any, y: Any) -> Any:
    """`function(x, y)`, which may both rise and fall, but stays within those bounds. It remembers its latest answers,
    so a slow function should take counts of tiles, which many sizes share."""
    if type(x) is not Expression and type(y) is not Expression:
        return function(x, y)
    remembering = lru_cache(_ANSWERS_KEPT)(function)
    return Expression(least, most, lambda size: remembering(evaluate(x, size), evaluate(y, size)), 1)


def bounds(x: int) -> tuple[int, int]:
    return (x.least, x.most) if isinstance(x, Expression) else (x, x)


def most(x: int) -> int:
    """What decisions are made for."""
    return bounds(x)[1]


def divisor(x: int) -> int:
    """A number that divides each of its values."""
    return x.multiple_of if isinstance(x, Expression) else x


def evaluate(x: Any, size: int) -> int:
    return x.at(size) if type(x) is Expression else x


def evaluator(sizes: Sequence[Any]) -> Callable[[int], list[int]]:
    """Evaluates them all, into a new list. A launch has dozens, of which few are expressions."""
    constants, expressions = list(sizes), [(place, x.at) for place, x in enumerate(sizes) if isinstance(x, Expression)]

    def at(size: int) -> list[int]:
        values = constants.copy()
        for place, function in expressions:
            values[place] = function(size)
        return values

    return at


def ceil_div(x: _Number, y: Any) -> _Number:
    """For a kernel's values too."""
    if type(x) is Expression or type(y) is Expression:
        return derive(lambda x, y: -(-x // y), x, y)  # type: ignore[no-any-return]
    return (x + (y - 1)) // y  # type: ignore[no-any-return]


def round_up(x: _Number, multiple: int) -> _Number:
    return ceil_div(x, multiple) * multiple  # type: ignore[return-value, operator]
