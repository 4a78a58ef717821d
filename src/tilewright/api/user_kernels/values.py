"""The values of a user's kernel. They behave as Python's do: each is computed where it is written."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilewright.compiler.emulator.overflow import MAY_OVERFLOW
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import type_mismatch
from tilewright.compiler.ir.types import BOOL, F32, I32, I64, DType, Type
from tilewright.compiler.writer import values as inner
from tilewright.compiler.writer.draft import Draft
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.errors import KernelError, warn
from tilewright.gemm.epilogue import host
from tilewright.gemm.epilogue.operations import Symbolic

_MAX_OPERATIONS = 24
"""In one expression. Naming longer ones keeps `x = x * x + x`, repeated, from doubling each time."""
MAX_VECTOR_BYTES = 16


Lowering: TypeAlias = Callable[..., inner.Value]
"""Takes a target's writer, and a register of each operand."""


def _operator(symbol: str, name: str, reflected: bool = False) -> Callable[[Elementwise, Any], Elementwise]:
    def method(self: Elementwise, other: Operand) -> Elementwise:
        return self._scopes.apply(symbol, name, *((other, self) if reflected else (self, other)))

    return method


def _in_place(symbol: str, stem: str) -> Callable[[Elementwise, Any], Elementwise]:
    def method(self: Elementwise, other: Operand) -> Elementwise:
        scopes, result = self._scopes, getattr(self, f"__{stem}__")(other)
        if self._is_variable:
            self._assign(result)
            return self
        opened_since = scopes.open[scopes.open.index(self._scope) + 1 :]
        if scopes.loops.intersection(opened_since):
            warn(f"{symbol}= does not carry over to the next iteration of w.loop, unless the value is a w.variable")
        return result  # type: ignore[no-any-return]

    return method


def _three_ways(symbol: str, name: str, stem: str = "") -> tuple[Callable[[Elementwise, Any], Elementwise], ...]:
    """`name` is the IR's, and `stem` that of Python's method, if it differs."""
    return _operator(symbol, name), _operator(symbol, name, reflected=True), _in_place(symbol, stem or name)


class Elementwise(Symbolic):
    """What values and tiles share: Python's operators, element by element. `//` and `%` truncate, as in C."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to these operators.
    __hash__ = object.__hash__

    def __init__(self, scopes: Scopes, dtype: DType, scope: object) -> None:
        self._scopes, self._dtype, self._scope, self._is_variable = scopes, dtype, scope, False
        self.tracer = scopes.functions
        scopes.dtypes.add(dtype)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    __add__, __radd__, __iadd__ = _three_ways("+", "add")
    __sub__, __rsub__, __isub__ = _three_ways("-", "sub")
    __mul__, __rmul__, __imul__ = _three_ways("*", "mul")
    __truediv__, __rtruediv__, __itruediv__ = _three_ways("/", "div", "truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_ways("//", "div", "floordiv")
    __mod__, __rmod__, __imod__ = _three_ways("%", "rem", "mod")
    __and__, __rand__, __iand__ = _three_ways("&", "and")
    __or__, __ror__, __ior__ = _three_ways("|", "or")
    __xor__, __rxor__, __ixor__ = _three_ways("^", "xor")
    __lshift__, __rlshift__, __ilshift__ = _three_ways("<<", "shl", "lshift")
    __rshift__, __rrshift__, __irshift__ = _three_ways(">>", "shr", "rshift")
    __ipow__ = _in_place("**", "pow")
    __lt__, __le__ = _operator("<", "lt"), _operator("<=", "le")
    __gt__, __ge__ = _operator(">", "gt"), _operator(">=", "ge")
    __eq__, __ne__ = _operator("==", "eq"), _operator("!=", "ne")  # type: ignore[assignment]

    def __rpow__(self, base: Operand) -> Any:
        return self.tracer.record("pow", (base, self))

    def __neg__(self) -> Elementwise:
        return self._scopes.apply("-", "neg", self) if self._dtype.is_float else 0 - self

    def __abs__(self) -> Elementwise:
        if self._dtype.is_float:
            return self._scopes.apply("abs", "abs", self)
        return self + 0 if self._dtype.kind == "uint" else self._scopes.apply("abs", "max", self, -self)

    def __invert__(self) -> Elementwise:
        dtype = self._dtype
        return self._scopes.apply("~", "xor", self, {"bool": True, "uint": dtype.limits[1]}.get(dtype.kind, -1))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a kernel's value is not known while the kernel is written: for `if`, `and`, `or`, `not`, `min` and `max`, "
            "use w.when or w.where, &, |, ~, w.minimum and w.maximum"
        )

    def __index__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while the kernel is written: for `range`, use w.loop")

    def _map(
        self, label: str, lower: Lowering, operands: Sequence[Operand], dtypes: Sequence[DType], result: DType
    ) -> Elementwise:
        """Only for a tile: `lower` on each element of the operands, which have `dtypes`. This is one of them."""
        raise NotImplementedError

    def _assign(self, value: Operand) -> None:
        raise NotImplementedError


class Value(Elementwise):
    """A number, or a vector of 2 or 4, in each thread."""

    def __init__(self, scopes: Scopes, value: inner.Value, scope: object, size: int, is_variable: bool = False) -> None:
        super().__init__(scopes, value.dtype, scope)
        self._value, self._size, self._is_variable = value, size, is_variable
        self._spelled_out: tuple[int, inner.Value] | None = None
        """If it was computed from variables: the epoch, and the expression, which holds until that epoch ends."""

    @property
    def lanes(self) -> int:
        return self._value.lanes

    def __getitem__(self, lane: int) -> Value:
        if not isinstance(lane, int | np.integer):
            raise TypeError(f"a vector's lane must be a Python integer, but is {lane!r}")
        if not -self.lanes <= lane < self.lanes:
            raise IndexError(f"{self!r} has no lane {lane}")
        return self._scopes.result(self._scopes.lower(self, "the vector")[int(lane) % self.lanes], self)

    def __repr__(self) -> str:
        return f"<a kernel's {self._value.type}>"

    def _assign(self, value: Operand) -> None:
        target, new = self._scopes.alike((self, value), "value")
        if target.lanes != self.lanes:
            raise TypeError(f"value: expected one number, but got {new.type}; choose a lane with [i]")
        self._scopes.writer.assign(target, new)
        self._scopes.epoch += 1


Operand: TypeAlias = Elementwise | int | float | np.generic | Sequence["Operand"]


def check_vector(type_: Type, argument: str) -> None:
    """These are the vectors that every language has."""
    if type_.lanes not in (1, 2, 4) or type_.lanes * type_.dtype.size > MAX_VECTOR_BYTES:
        raise ValueError(f"{argument}: a vector has 2 or 4 lanes and at most 16 bytes, but this is {type_}")


def common_dtype(*operands: Operand) -> DType:
    """That of the first value. Among Python's numbers alone, f32, i32 or bool."""
    flat = [part for each in operands for part in (each if isinstance(each, list | tuple) else [each])]
    if values := [each for each in flat if isinstance(each, Elementwise)]:
        return values[0]._dtype
    if all(isinstance(each, bool | np.bool_) for each in flat):
        return BOOL
    return I32 if all(isinstance(each, int | np.integer) for each in flat) else F32


def require_arithmetic(symbol: str, dtype: DType) -> None:
    if dtype.is_narrow_float:
        raise TypeError(f"{symbol}: {dtype} is only for storage; convert it with w.cast(x, 'f32')")


def result_name(label: str) -> str:
    return f"{label}_result" if label.isidentifier() else "value"


def pair(given: Any, argument: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise TypeError(f"{argument} must be a pair, for the rows and the columns, but is {given!r}")
    return given


def _spread(values: list[inner.Value], argument: str, lanes: int = 1) -> list[inner.Value]:
    """With single numbers spread over the lanes of vectors."""
    widths = {lanes, *(each.lanes for each in values)} - {1}
    if len(widths) > 1:
        raise TypeError(f"{argument}: cannot combine vectors of {min(widths)} and {max(widths)} lanes")
    lanes = max(widths, default=1)
    for each in values:
        check_vector(Type(each.dtype, lanes), argument)
    return [each.splat(lanes) for each in values]


def _first_tile(operands: Sequence[Operand]) -> Elementwise | None:
    return next((each for each in operands if isinstance(each, Elementwise) and not isinstance(each, Value)), None)


def whole_number(given: object, argument: str, least: int, greatest: int) -> int:
    if not isinstance(given, int | np.integer):
        raise TypeError(f"{argument} must be a Python integer, but is {given!r}")
    if not least <= given <= greatest:
        raise ValueError(f"{argument} must be from {least} to {greatest:,}, but is {given:,}")
    return int(given)


def number_of(given: object, dtype: DType, argument: str) -> int | float:
    """A Python number that `dtype` can hold."""
    number = given.item() if isinstance(given, np.generic) else given
    if not isinstance(number, int | float) or (isinstance(number, float) and not dtype.is_float):
        raise TypeError(f"{argument}: expected {dtype}, but got {given!r}")
    if dtype.is_float:
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise ValueError(f"{argument}: this integer is too large for any float")
        return float(host.cast(float(number), dtype))
    least, greatest = (0, 1) if dtype is BOOL else dtype.limits
    if not least <= number <= greatest:
        raise ValueError(f"{argument}: {number} does not fit in {dtype}")
    return int(number)


class Scopes:
    """Knows which `with` blocks are open, and so which values exist. It makes them, and checks them when used."""

    functions: Any
    """What the epilogue's functions call."""

    def __init__(self, writer: Draft) -> None:
        self.writer = writer
        self.multiples: dict[str, int] = {}
        self.minimums: dict[str, int] = {}
        """What views need of the scalars, by their names in the source."""
        self.open = [object()]
        self.loops: set[object] = set()
        self.dtypes: set[DType] = set()
        self.epoch = 0
        """Rises wherever a variable may change."""
        self.signed_operations: list[tuple[ir.Op, ir.Line]] = []
        """The user's own that may overflow. Those inside a conversion are the library's, and may wrap."""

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
            raise TypeError(f"{argument}: expected a number, but got {operand!r}; a view loads and stores tiles")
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
        """As it is now: a Python integer, an i32, or an i64 if it has 64 bits."""
        value = self.integer(operand, argument)
        if isinstance(value.expr, ir.Const) and value.dtype is I32:
            return int(value.expr.value)
        return self.writer.let(f"tile_{argument}", value.cast(I64 if value.dtype.size == 8 else I32))

    def require(self, number: inner.Index, argument: str, multiple: int = 1, least: int | None = None) -> None:
        """Checks a Python integer now, and a scalar at each run. Any other value is the emulator's to catch."""
        if isinstance(number, int):
            check_size(number, argument, multiple, least)
        elif isinstance(number.expr, ir.Var):
            name = number.expr.name
            self.multiples[name] = math.lcm(self.multiples.get(name, 1), multiple)
            if least is not None:
                self.minimums[name] = max(self.minimums.get(name, least), least)

    def alike(self, operands: Sequence[Operand], argument: str, lanes: int = 1) -> list[inner.Value]:
        """In one type, and with as many lanes."""
        dtype = common_dtype(*operands)
        return _spread([self.lower(each, argument, dtype) for each in operands], argument, lanes)

    def compute(
        self, label: str, lower: Lowering, operands: Sequence[Operand], dtypes: Sequence[DType], result: DType
    ) -> Elementwise:
        """For what each target does in its own way."""
        if (tile := _first_tile(operands)) is not None:
            return tile._map(label, lower, operands, dtypes, result)
        values = _spread([self.lower(x, label, dtype) for x, dtype in zip(operands, dtypes, strict=True)], label)
        check_vector(type_ := Type(result, values[0].lanes), label)
        name = result_name(label)
        return self.here(self.writer.later_value(name, type_, lambda w: lower(w, *(w.let("x", x) for x in values))))

    def where(self, condition: Operand, x: Operand, y: Operand) -> Elementwise:
        if (tile := _first_tile((condition, x, y))) is not None:
            dtype = common_dtype(x, y)
            return tile._map(
                "where", lambda _, *args: inner.select(*args), (condition, x, y), (BOOL, dtype, dtype), dtype
            )
        chooser = self.lower(condition, "condition", BOOL)
        return self.result(inner.select(chooser, *self.alike((x, y), "where", chooser.lanes)), condition, x, y)

    def apply(self, symbol: str, name: str, *operands: Operand) -> Elementwise:
        """One of the IR's operations."""
        if (tile := _first_tile(operands)) is None:
            values = self.alike(operands, symbol)
            return self.result(self._watched(self.writer, _checked(symbol, name, values), values), *operands)
        dtype = common_dtype(*operands)
        element = inner.Value(ir.Var(Type(dtype), "element"))
        stand_ins = [element if isinstance(x, Elementwise) else self.scalar(x, symbol, dtype) for x in operands]

        def lower(w: KernelWriter, *values: inner.Value) -> inner.Value:
            return self._watched(w, inner.apply(name, *values), values)

        return tile._map(symbol, lower, operands, [dtype] * len(operands), _checked(symbol, name, stand_ins).dtype)

    def _watched(self, w: KernelWriter, result: inner.Value, args: Sequence[inner.Value]) -> inner.Value:
        op = result.expr
        if result.dtype.kind == "int" and isinstance(op, ir.Op) and op.name in MAY_OVERFLOW and result not in args:
            self.signed_operations.append((op, w.line))
        return result


def check_size(number: int, argument: str, multiple: int, least: int | None) -> None:
    if number % multiple:
        raise ValueError(f"{argument} must be a multiple of {multiple}, for a view's vectors, but is {number}")
    if least is not None and number < least:
        raise ValueError(
            f"{argument} must be at least {least}, for a view's clamped or overlapping edge, but is {number}"
        )


def _checked(symbol: str, name: str, values: Sequence[inner.Value]) -> inner.Value:
    dtype, last = values[0].dtype, values[-1].expr
    require_arithmetic(symbol, dtype)
    if name in ("div", "rem") and dtype.is_float != (symbol == "/"):
        raise TypeError(f"{symbol} does not take {dtype}: / is for floats, and // and % are for integers")
    result = inner.apply(name, *values)
    if type_mismatch(name, [each.type for each in values], result.type):
        raise TypeError(f"{symbol} does not take {dtype}")
    if dtype.is_integer and isinstance(last, ir.Const):
        if name in ("div", "rem") and last.value == 0:
            raise ZeroDivisionError(f"{symbol}: the divisor is 0")
        if name in ("shl", "shr") and not 0 <= last.value < dtype.bits:
            raise ValueError(f"{symbol}: {dtype} cannot be shifted by {last.value} bits")
    return result
