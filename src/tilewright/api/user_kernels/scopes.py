"""Which of a user's values exist where, and what each stands for in the IR."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.api.user_kernels.arguments import check_vector, number_of
from tilewright.api.user_kernels.size_rules import SizeRules
from tilewright.api.user_kernels.values import Elementwise, Operand, Value, common_dtype
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import I32, I64, DType, Type
from tilewright.compiler.writer import values as inner
from tilewright.compiler.writer.draft import Draft
from tilewright.errors import KernelError

if TYPE_CHECKING:
    from tilewright.api.user_kernels.functions import Functions

_MAX_OPERATIONS = 24
"""In one expression. Naming longer ones keeps `x = x * x + x`, repeated, from doubling each time."""


class Scopes:
    """Knows which `with` blocks are open, and so which values exist. It makes them, and checks them when used."""

    functions: Functions

    def __init__(self, writer: Draft) -> None:
        self.writer = writer
        self.size_rules = SizeRules()
        self.open = [object()]
        self.loops: set[object] = set()
        self.dtypes: set[DType] = set()
        self.epoch = 0
        """Rises wherever a variable may change."""

    @contextlib.contextmanager
    def nested(self, is_loop: bool = False) -> Iterator[None]:
        self.open.append(object())
        if is_loop:
            self.loops.add(self.open[-1])
        self.epoch += 1
        try:
            yield
        finally:
            self.open.pop()

    def everywhere(self, value: inner.Value) -> Value:
        return Value(self, value, self.open[0], 0)

    def here(self, value: inner.Value, is_variable: bool = False) -> Value:
        return Value(self, value, self.open[-1], 0, is_variable)

    def result(self, value: inner.Value, *operands: Operand) -> Value:
        """The IR evaluates an expression where it is used, so one that reads a variable is named at once."""
        values = [each for each in operands if isinstance(each, Value)]
        size = 1 + sum(each._size for each in values)
        if size > _MAX_OPERATIONS or any(isinstance(each, list | tuple) for each in operands):
            return self.here(self.writer.let("value", value))
        if not any(each._is_variable or each._spelled_out for each in values):
            return Value(self, value, self.open[-1], size)
        named = Value(self, self.writer.let("value", value), self.open[-1], size)
        named._spelled_out = self.epoch, value
        return named

    def check(self, operand: Elementwise, argument: str, dtype: DType) -> None:
        if operand._scopes is not self:
            raise KernelError(f"{argument}: this value belongs to another KernelWriter")
        self.check_open(operand._scope, argument)
        if operand._dtype is not dtype:
            raise TypeError(f"{argument}: expected {dtype}, but got {operand._dtype}; convert it with w.cast")

    def check_open(self, scope: object, argument: str) -> None:
        if scope not in self.open:
            raise KernelError(
                f"{argument}: this value was computed in a `with` block that has ended; "
                "to carry one out, make a w.variable before the block and w.assign to it"
            )

    def lower(self, operand: Operand, argument: str, dtype: DType | None = None) -> inner.Value:
        """Python's numbers take the type `dtype`, values must have it, and a list makes a vector."""
        dtype = dtype or common_dtype(operand)
        if isinstance(operand, list | tuple):
            check_vector(Type(dtype, len(operand)), argument)
            return inner.join([self.scalar(each, argument, dtype) for each in operand])
        if not isinstance(operand, Elementwise):
            return inner.constant(number_of(operand, dtype, argument), dtype)
        if not isinstance(operand, Value):
            raise TypeError(f"{argument}: expected a number, but got {operand!r}")
        self.check(operand, argument, dtype)
        if operand._spelled_out and operand._spelled_out[0] == self.epoch:
            return operand._spelled_out[1]
        return operand._value

    def scalar(self, operand: Operand, argument: str, dtype: DType | None = None) -> inner.Value:
        if (value := self.lower(operand, argument, dtype)).lanes > 1:
            raise TypeError(f"{argument}: expected one number, but got {value.type}; choose a lane with [i]")
        return value

    def integer(self, operand: Operand, argument: str, dtype: DType | None = None) -> inner.Value:
        if not (value := self.scalar(operand, argument, dtype)).dtype.is_integer:
            raise TypeError(f"{argument}: expected an integer, but got {value.dtype}")
        return value

    def index(self, operand: Operand, argument: str) -> inner.Index:
        """As it is now: a Python integer, an i32, or an i64 if it has or needs 64 bits."""
        if isinstance(operand, int | np.integer) and abs(int(operand)) > I32.limits[1]:
            return self.everywhere(self.integer(operand, argument, I64))._value
        value = self.writer.let(f"tile_{argument}", self.integer(operand, argument))
        value = value.cast(I64 if value.dtype.size == 8 else I32)
        return int(value.expr.value) if isinstance(value.expr, ir.Const) and value.dtype is I32 else value

    def alike(self, operands: Sequence[Operand], argument: str, lanes: int = 1) -> list[inner.Value]:
        """In one type, and with as many lanes."""
        dtype = common_dtype(*operands)
        return spread([self.lower(each, argument, dtype) for each in operands], argument, lanes)


def spread(values: list[inner.Value], argument: str, lanes: int = 1) -> list[inner.Value]:
    """With single numbers spread over the lanes of vectors."""
    widths = {lanes, *(each.lanes for each in values)} - {1}
    if len(widths) > 1:
        raise TypeError(f"{argument}: cannot combine vectors of {min(widths)} and {max(widths)} lanes")
    lanes = max(widths, default=1)
    for each in values:
        check_vector(Type(each.dtype, lanes), argument)
    return [each.splat(lanes) for each in values]
