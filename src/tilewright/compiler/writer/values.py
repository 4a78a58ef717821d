"""IR expressions with Python's operators. Integer constants are folded as they are written."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import COMPARISONS
from tilewright.compiler.ir.types import BOOL, I32, DType, Type
from tilewright.errors import KernelError

_VALUES_KEPT = 2048


def _binary(name: str, reflected: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        combine = _apply_once if isinstance(other, (int, Value)) else apply
        return combine(name, other, self) if reflected else combine(name, self, other)

    return method


class Value:
    """A scalar or a vector in one thread. `//` and `%` truncate, so they are for non-negative numbers."""

    __slots__ = ("dtype", "expr", "lanes", "type")

    def __init__(self, expr: ir.Expr) -> None:
        self.expr, self.type = expr, expr.type
        self.dtype, self.lanes = expr.type

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __floordiv__, __rfloordiv__ = _binary("div"), _binary("div", True)
    __mod__, __and__, __or__, __xor__ = _binary("rem"), _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rlshift__, __rshift__ = _binary("shl"), _binary("shl", True), _binary("shr")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    equals, differs = _binary("eq"), _binary("ne")

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype is BOOL else -1)

    def __abs__(self) -> Value:
        return apply("abs", self) if self.dtype.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise KernelError("Python cannot branch on a kernel's value: use `with w.when(...)` or select()")

    def __getitem__(self, lanes: int | slice | Iterable[int]) -> Value:
        if isinstance(lanes, slice):
            lanes = range(self.lanes)[lanes]
        return pick([self], [lanes] if isinstance(lanes, int) else lanes)

    def cast(self, dtype: DType) -> Value:
        """The machine's own conversion; `tilewright.compiler.writer.convert` has the careful one."""
        if dtype is self.dtype:
            return self
        if isinstance(self.expr, ir.Const) and not (self.dtype.is_float or dtype.is_narrow_float):
            return constant(self.expr.value, dtype, self.lanes)
        return Value(ir.Op(Type(dtype, self.lanes), "cast", (self.expr,)))

    def bitcast(self, dtype: DType) -> Value:
        if isinstance(self.expr, ir.Const) and dtype.is_integer:
            return constant(int(np.array(self.expr.value, self.dtype.numpy).view(dtype.numpy)), dtype, self.lanes)
        return self if dtype is self.dtype else Value(ir.Op(Type(dtype, self.lanes), "bitcast", (self.expr,)))

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else pick([self], [0] * lanes)


Number: TypeAlias = Value | int | float
Index: TypeAlias = Value | int


def constant(number: int | float, dtype: DType, lanes: int = 1) -> Value:
    if dtype.is_float:
        return Value(ir.Const(Type(dtype, lanes), float(number)))
    if not isinstance(number, int):
        raise KernelError(f"{number} is no {dtype}")
    return _whole_number(number, dtype, lanes)


@lru_cache(_VALUES_KEPT, typed=True)
def _whole_number(number: int, dtype: DType, lanes: int) -> Value:
    if dtype.is_integer:
        least = dtype.limits[0]
        number = (number - least) % (1 << dtype.bits) + least
    return Value(ir.Const(Type(dtype, lanes), number))


def as_value(index: Index) -> Value:
    return index if isinstance(index, Value) else constant(index, I32)


def _unify(args: Sequence[Number], lanes: int = 1) -> list[Value]:
    """Python numbers take the values' type, narrower integers widen, and scalars spread over the lanes."""
    if len(args) == 2 and isinstance(x := args[0], Value) and lanes in (1, x.lanes):
        y = args[1] if isinstance(args[1], Value) else constant(args[1], x.dtype, x.lanes)
        if x.type == y.type:
            return [x, y]
    values = [arg for arg in args if isinstance(arg, Value)]
    dtype = max((value.dtype for value in values), key=lambda each: each.size)
    lanes = max(lanes, *(value.lanes for value in values))
    for value in values:
        widens = value.dtype.is_integer and dtype.is_integer and value.dtype.size < dtype.size
        if value.lanes not in (1, lanes) or not (value.dtype is dtype or widens):
            raise KernelError(f"cannot combine {[each.type for each in values]}")
    return [arg.cast(dtype).splat(lanes) if isinstance(arg, Value) else constant(arg, dtype, lanes) for arg in args]


def _known(expr: ir.Expr) -> int | float | None:
    return expr.value if isinstance(expr, ir.Const) else None


def _fold(name: str, x: Value, y: Value) -> Value | None:
    left, right = _known(x.expr), _known(y.expr)
    if left is None and right is None:
        return None
    if left is not None and right is not None and name in ("add", "sub", "mul"):
        return constant(getattr(operator, name)(left, right), x.dtype, x.lanes)
    if (name, right) in (("add", 0), ("sub", 0), ("mul", 1), ("div", 1), ("shl", 0), ("shr", 0)):
        return x
    if (name, left) in (("add", 0), ("mul", 1)):
        return y
    if (name == "mul" and 0 in (left, right)) or (name, right) == ("rem", 1):
        return constant(0, x.dtype, x.lanes)
    match x.expr:
        case ir.Op(_, "add", (term, ir.Const() as offset)) if name == "add" and right is not None:
            return Value(term) + (Value(offset) + y)
        case ir.Op(_, "sub", (term, ir.Const() as offset)) if name == "add" and right is not None:
            return Value(term) - (Value(offset) - y) if offset.value > right else Value(term) + (y - Value(offset))
        case ir.Op(_, "rem", (term, ir.Const(_, period))) if name == "rem" and right and period % right == 0:
            return Value(term) % y
    return None


def apply(name: str, *args: Number) -> Value:
    """Any operation of `tilewright.compiler.ir.ops` whose arguments share a type."""
    values = _unify(args)
    first = values[0]
    if first.dtype.is_integer and len(values) == 2 and (folded := _fold(name, *values)) is not None:
        return folded
    result = Type(BOOL, first.lanes) if name in COMPARISONS else first.type
    return Value(ir.Op(result, name, tuple([value.expr for value in values])))


_apply_once = lru_cache(_VALUES_KEPT, typed=True)(apply)
"""Unrolled code asks for the same indices again and again. It is not for floats, as 0.0 equals -0.0."""


def select(condition: Value, then: Number, otherwise: Number) -> Value:
    x, y = _unify((then, otherwise), condition.lanes)
    return Value(ir.Op(x.type, "select", (condition.splat(x.lanes).expr, x.expr, y.expr)))


def pick(sources: Sequence[Value], lanes: Iterable[int]) -> Value:
    """The given lanes of the sources, laid end to end."""
    lanes = tuple(lanes)
    result = Type(sources[0].dtype, len(lanes))
    if len(sources) == 1:
        source = sources[0].expr
        if lanes == tuple(range(source.type.lanes)):
            return sources[0]
        if isinstance(source, ir.Const):
            return Value(ir.Const(result, source.value))
        if isinstance(source, ir.Pick):
            return pick([Value(each) for each in source.sources], [source.lanes[lane] for lane in lanes])
    picked = ir.Pick(result, tuple([source.expr for source in sources]), lanes)
    if len(lanes) == 1 and len(sources) > 1:
        source, lane = picked.origin(0)
        return Value(source)[lane]
    return Value(picked)


def join(parts: Sequence[Value]) -> Value:
    """A vector that was cut into pieces is rejoined as itself."""
    pieces = [part.expr for part in parts if isinstance(part.expr, ir.Pick)]
    if len(pieces) == len(parts) and all(piece.sources == pieces[0].sources for piece in pieces):
        whole, lanes = pieces[0].sources[0], [lane for piece in pieces for lane in piece.lanes]
        if lanes == list(range(whole.type.lanes)):
            return Value(whole)
    return pick(parts, range(sum(part.lanes for part in parts)))


def counting(start: int, lanes: int, dtype: DType) -> Value:
    """The vector start, start + 1, ..."""
    return join([constant(start + lane, dtype) for lane in range(lanes)])


def minimum(x: Number, y: Number) -> Value:
    return apply("min", x, y)


def maximum(x: Number, y: Number) -> Value:
    return apply("max", x, y)


def clamp(x: Index, last: Index) -> Value:
    """Into the range from 0 to `last`."""
    return maximum(minimum(as_value(x), last), 0)
