"""The values of a user's kernel. They behave as Python's do: each is computed where it is written."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from tilewright.compiler.ir.types import BOOL, F32, I32, DType
from tilewright.compiler.writer import values as inner
from tilewright.errors import warn
from tilewright.gemm.epilogue.operations import Symbolic

if TYPE_CHECKING:
    from tilewright.api.user_kernels.functions import Functions
    from tilewright.api.user_kernels.scopes import Scopes


def _operator(symbol: str, name: str, reflected: bool = False) -> Callable[[Elementwise, Any], Elementwise]:
    def method(self: Elementwise, other: Operand) -> Elementwise:
        return self.tracer.apply(symbol, name, *((other, self) if reflected else (self, other)))

    return method


def in_place(symbol: str, stem: str) -> Callable[[Elementwise, Any], Elementwise]:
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
    return _operator(symbol, name), _operator(symbol, name, reflected=True), in_place(symbol, stem or name)


class Elementwise(Symbolic):
    """What values and tiles share: Python's operators, element by element. `//` and `%` truncate, as in C."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to these operators.
    __hash__ = object.__hash__
    tracer: Functions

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
    __ipow__ = in_place("**", "pow")
    __lt__, __le__ = _operator("<", "lt"), _operator("<=", "le")
    __gt__, __ge__ = _operator(">", "gt"), _operator(">=", "ge")
    __eq__, __ne__ = _operator("==", "eq"), _operator("!=", "ne")  # type: ignore[assignment]

    def __rpow__(self, base: Operand) -> Any:
        return self.tracer.record("pow", (base, self))

    def __neg__(self) -> Elementwise:
        return self.tracer.apply("-", "neg", self) if self._dtype.is_float else 0 - self

    def __abs__(self) -> Elementwise:
        if self._dtype.is_float:
            return self.tracer.apply("abs", "abs", self)
        return self + 0 if self._dtype.kind == "uint" else self.tracer.apply("abs", "max", self, -self)

    def __invert__(self) -> Elementwise:
        dtype = self._dtype
        return self.tracer.apply("~", "xor", self, {"bool": True, "uint": dtype.limits[1]}.get(dtype.kind, -1))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a kernel's value is not known while the kernel is written: for `if`, `and`, `or`, `not`, `min` and `max`, "
            "use w.when or w.where, &, |, ~, w.minimum and w.maximum"
        )

    def __index__(self) -> NoReturn:
        raise TypeError("a kernel's value is not known while the kernel is written: for `range`, use w.loop")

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
        refuse_tile(value, "value", "to hold a tile, a variable must start as one, such as w.tile(shape, start)")
        target, new = self._scopes.alike((self, value), "value")
        if target.lanes != self.lanes:
            raise TypeError(f"value: expected one number, but got {new.type}; choose a lane with [i]")
        self._scopes.writer.assign(target, new)
        self._scopes.epoch += 1


Operand: TypeAlias = Elementwise | int | float | np.generic | Sequence["Operand"]


def common_dtype(*operands: Operand) -> DType:
    """That of the first value. Among Python's numbers alone, f32, i32 or bool."""
    flat = [part for each in operands for part in (each if isinstance(each, list | tuple) else [each])]
    if values := [each for each in flat if isinstance(each, Elementwise)]:
        return values[0]._dtype
    if all(isinstance(each, bool | np.bool_) for each in flat):
        return BOOL
    return I32 if all(isinstance(each, int | np.integer) for each in flat) else F32


def refuse_tile(operand: Operand, argument: str, advice: str) -> None:
    if isinstance(operand, Elementwise) and not isinstance(operand, Value):
        raise TypeError(f"{argument}: expected a number, but got {operand!r}; {advice}")
