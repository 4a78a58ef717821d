"""What the C-like languages share: statements, operator precedence, and vectors as small arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from tilewright.ir import nodes as ir
from tilewright.ir.types import BOOL, F32, DType, Type

Lane: TypeAlias = int | str
"""A lane's number, or an expression for it inside a loop over the lanes."""

ATOM, UNARY, _CONDITIONAL = 15, 14, 2
_INFIX = {
    "mul": ("*", 13),
    "div": ("/", 13),
    "rem": ("%", 13),
    "add": ("+", 12),
    "sub": ("-", 12),
    "shl": ("<<", 11),
    "shr": (">>", 11),
    "and": ("&", 8),
    "xor": ("^", 7),
    "or": ("|", 6),
    "lt": ("<", 9),
    "le": ("<=", 9),
    "gt": (">", 9),
    "ge": (">=", 9),
    "eq": ("==", 9),
    "ne": ("!=", 9),
}
_BITWISE = ("shl", "shr", "and", "xor", "or")


def _progression(pick: ir.Pick) -> tuple[int, int] | None:
    """(start, step) if the pick is a splat or a slice of one source."""
    start, step = pick.lanes[0], pick.lanes[-1] > pick.lanes[0]
    regular = all(lane == start + step * place for place, lane in enumerate(pick.lanes))
    return (start, int(step)) if regular and len(pick.sources) == 1 else None


def _same_in_every_lane(expr: ir.Expr) -> bool:
    """Whether one text, with the lane as a variable, describes all the lanes."""
    if isinstance(expr, ir.Pick):
        progression = _progression(expr)
        return progression is not None and (progression[1] == 0 or _same_in_every_lane(expr.sources[0]))
    return not isinstance(expr, ir.Op) or all(_same_in_every_lane(arg) for arg in expr.args)


class CStylePrinter(ABC):
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0

    # ---- What a dialect supplies

    @abstractmethod
    def type_name(self, type_: Type) -> str: ...

    @abstractmethod
    def function(self, op: ir.Op, args: list[str]) -> str:
        """An operation that is no C operator, on one lane."""

    @abstractmethod
    def float_from_bits(self, bits: int, dtype: DType) -> str: ...

    @abstractmethod
    def load(self, load: ir.Load) -> str: ...

    @abstractmethod
    def store(self, store: ir.Store) -> str: ...

    @abstractmethod
    def special(self, statement: ir.Barrier | ir.Call | ir.Roles) -> None: ...

    # ---- Statements

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def braces(self, opening: str) -> Iterator[None]:
        if opening.startswith("else"):
            self.lines.pop()
            opening = "} " + opening
        self.line(opening + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Comment(text):
                if not self.lines[-1].endswith("{"):
                    self.line("")
                self.line(f"// {text}")
            case ir.Let(var, value):
                declaration = f"{self.type_name(var.type)} {var.name}"
                if value is None or self._loops(value):
                    self.line(declaration + ";")
                    if value is not None:
                        self._assign(var, value)
                else:
                    self.line(f"{'' if var.mutable else 'const '}{declaration} = {self.whole(value)};")
            case ir.Assign(var, value):
                self._assign(var, value)
            case ir.Load(var):
                self.line(f"const {self.type_name(var.type)} {var.name} = {self.load(statement)};")
            case ir.Store(mask=mask):
                self.line(("" if mask is None else f"if ({self.whole(mask)}) ") + self.store(statement))
            case ir.For(var, start, stop, step, unroll, body):
                first, last, stride = self.whole(start), self.operand(stop, 0, 10), self.whole(step)
                self.line(f"#pragma unroll {unroll}")
                counter = f"{self.type_name(var.type)} {var.name} = {first}"
                with self.braces(f"for ({counter}; {var.name} < {last}; {var.name} += {stride})"):
                    self.block(body)
            case ir.If(condition, then, otherwise):
                with self.braces(f"if ({self.whole(condition)})"):
                    self.block(then)
                if otherwise:
                    with self.braces("else"):
                        self.block(otherwise)
            case ir.Barrier() | ir.Call() | ir.Roles():
                self.special(statement)

    def _loops(self, value: ir.Expr) -> bool:
        return value.type.lanes > 2 and not isinstance(value, ir.Var) and _same_in_every_lane(value)

    def _assign(self, var: ir.Var, value: ir.Expr) -> None:
        if self._loops(value):
            self.line(f"EACH_LANE({var.type.lanes}) {var.name}[l] = {self.operand(value, 'l')};")
        else:
            self.line(f"{var.name} = {self.whole(value)};")

    # ---- Expressions

    def whole(self, expr: ir.Expr) -> str:
        if isinstance(expr, ir.Var):
            return expr.name
        if expr.type.lanes == 1:
            return self.operand(expr, 0)
        if isinstance(expr, ir.Pick) and not isinstance(expr.sources[0], ir.Op):
            lanes = [self.operand(source, lane) for source, lane in expr.origins()]
        else:
            lanes = [self.operand(expr, lane) for lane in range(expr.type.lanes)]
        return f"{self.type_name(expr.type)}{{{', '.join(lanes)}}}"

    def operand(self, expr: ir.Expr, lane: Lane, binding: int = 0) -> str:
        """One lane, in parentheses if it binds less tightly than `binding`."""
        text, own = self._lane(expr, lane)
        return text if own >= binding else f"({text})"

    def _lane(self, expr: ir.Expr, lane: Lane) -> tuple[str, int]:
        match expr:
            case ir.Const(type_, value):
                text = self._literal(value, type_.dtype)
                return text, UNARY if text.startswith("-") else ATOM
            case ir.Var(type_, name):
                return (name if type_.lanes == 1 else f"{name}[{lane}]"), ATOM
            case ir.Pick(_, sources, lanes):
                if isinstance(lane, str):
                    start, step = _progression(expr) or (0, 0)
                    return self._lane(sources[0], (f"{lane} + {start}" if start else lane) if step else start)
                lane = lanes[lane]
                for source in sources:
                    if lane < source.type.lanes:
                        break
                    lane -= source.type.lanes
                return self._lane(source, lane)
            case ir.Op():
                return self._operation(expr, lane)

    def _operation(self, op: ir.Op, lane: Lane) -> tuple[str, int]:
        dtype = op.type.dtype
        if op.name == "select":
            condition, then, otherwise = (self.operand(arg, lane, _CONDITIONAL + 1) for arg in op.args)
            return f"{condition} ? {then} : {otherwise}", _CONDITIONAL
        if op.name == "neg":
            return f"-{self.operand(op.args[0], lane, ATOM)}", UNARY
        if op.name not in _INFIX or (op.name == "rem" and dtype.is_float):
            return self.function(op, [self.operand(arg, lane) for arg in op.args]), ATOM
        symbol, binding = _INFIX[op.name]
        # Few readers know how C ranks its bitwise operators, so their operands always get parentheses.
        left, right = (UNARY, UNARY) if op.name in _BITWISE else (binding, binding + 1)
        text = f"{self.operand(op.args[0], lane, left)} {symbol} {self.operand(op.args[1], lane, right)}"
        widened_by_c = dtype is not BOOL and dtype.size < 4
        return (f"{self.type_name(Type(dtype))}({text})", ATOM) if widened_by_c else (text, binding)

    def _literal(self, value: int | float, dtype: DType) -> str:
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_integer:
            suffix = ("u" if dtype.kind == "uint" else "") + ("ll" if dtype.size == 8 else "")
            if dtype.kind == "int" and value == dtype.limits[0]:
                return f"({value + 1}{suffix} - 1)"
            return (f"{value:#x}" if value >= 1 << 20 else str(value)) + suffix
        number = np.array(value).astype(dtype.numpy)
        if dtype.is_narrow_float or not math.isfinite(number):
            return self.float_from_bits(int(number.view(f"u{dtype.size}")), dtype)
        return f"{number[()]!s}f" if dtype is F32 else repr(float(value))
