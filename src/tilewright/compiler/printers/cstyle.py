"""What the C-like languages share: statements, operator precedence, and vectors lane by lane."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import ClassVar, TypeAlias

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS, BLOCK_IDS
from tilewright.compiler.ir.types import BOOL, F32, DType, Type
from tilewright.compiler.printers.header import header
from tilewright.errors import KernelError

Lane: TypeAlias = int | str | None
"""A lane's number; an expression for it, inside a loop over the lanes; or None for the whole vector."""
Text: TypeAlias = tuple[str, int]
"""An expression, and how tightly it binds."""

ATOM, UNARY, ADDITIVE, _COMPARISON, _CONDITIONAL = 15, 14, 12, 9, 2
_PRECEDENCE = {
    13: {"mul": "*", "div": "/", "rem": "%"},
    12: {"add": "+", "sub": "-"},
    11: {"shl": "<<", "shr": ">>"},
    9: {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    8: {"and": "&"},
    7: {"xor": "^"},
    6: {"or": "|"},
}
INFIX = {name: (symbol, binding) for binding, symbols in _PRECEDENCE.items() for name, symbol in symbols.items()}
_BITWISE = ("shl", "shr", "and", "xor", "or")


def progression(pick: ir.Pick) -> tuple[int, int] | None:
    """(start, step) if the pick is a splat or a slice of one source."""
    start = pick.lanes[0]
    step = 1 if pick.lanes[-1] > start else 0
    regular = all(lane == start + step * place for place, lane in enumerate(pick.lanes))
    return (start, step) if regular and len(pick.sources) == 1 else None


class CStylePrinter(ABC):
    language: ClassVar[str]
    launch_values: ClassVar[tuple[str, str, str]]
    """The thread's number, the block's and the count of blocks. An axis is `{letter}` or `{number}`."""
    reserved: ClassVar[frozenset[str]] = frozenset()
    long_suffix: ClassVar[str] = "ll"

    def __init__(self, kernel: ir.Kernel, *preamble: str) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.helpers = dict.fromkeys(preamble)
        """What goes above the kernel, in order. The body adds the definitions that it needs."""
        self._depth = 0
        self._printed: dict[int, tuple[Text, ir.Op]] = {}
        """Scalar operations by their `id`, since unrolled code shares them. Holding one keeps its `id` its own."""

    def source(self, launch: str) -> str:
        return "\n\n".join([header(self.kernel, launch, "//"), *self.helpers, "\n".join(self.lines)]) + "\n"

    @property
    def along(self) -> str:
        """The grid's axes, for the header."""
        return ("along x", "along x and y", "along x, y and z")[self.kernel.axes - 1]

    # ---- What a dialect supplies

    @abstractmethod
    def type_name(self, type_: Type) -> str: ...

    @abstractmethod
    def vector(self, type_: Type, lanes: list[str]) -> str:
        """A vector from each of its lanes or, where `is_native` allows, from one for all."""

    @abstractmethod
    def function(self, op: ir.Op, args: list[str], result: Type) -> str:
        """An operation that is no C operator. `result` is the type of one lane, or of the whole vector."""

    @abstractmethod
    def float_from_bits(self, bits: int, dtype: DType) -> str: ...

    @abstractmethod
    def load(self, load: ir.Load) -> None: ...

    @abstractmethod
    def store(self, store: ir.Store) -> str: ...

    @abstractmethod
    def barrier(self) -> str: ...

    # ---- What a dialect may change

    def is_native(self, expr: ir.Const | ir.Op | ir.Pick) -> bool:
        """Whether the language can do this to a whole vector."""
        return False

    def component(self, vector: str, lane: int | str) -> str:
        return f"{vector}.{'xyzw'[int(lane)]}"

    def variable(self, var: ir.Var, lane: Lane = None) -> str:
        name = self.name(var.name)
        return name if lane is None or var.type.lanes == 1 else self.component(name, lane)

    def declaration(self, var: ir.Var) -> str:
        return f"{'' if var.mutable else 'const '}{self.type_name(var.type)} {self.name(var.name)}"

    def register_array(self, array: ir.Buffer) -> str:
        return f"{self.type_name(Type(array.dtype))} {array.name}[{array.length}];"

    def unroll_hint(self, factor: int) -> None:
        self.line(f"#pragma unroll {factor}")

    def special(self, statement: ir.Call | ir.Roles) -> None:
        what = f"instruction {statement.instruction.name}" if isinstance(statement, ir.Call) else "warpgroup roles"
        raise KernelError(f"{statement.line}: {self.language} has no {what}")

    # ---- Statements

    def name(self, name: str) -> str:
        return f"{name}_" if name in self.reserved else name

    def need(self, *helpers: str) -> None:
        self.helpers.update(dict.fromkeys(helpers))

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

    def entry_point(self, opening: str, parameters: Iterable[str], prologue: Iterable[str] = ()) -> None:
        listed = ",".join(f"\n    {each}" for each in parameters)
        with self.braces(f"{opening}({listed})"):
            for line in prologue:
                self.line(line)
            for array in self.kernel.register_arrays:
                self.line(self.register_array(array))
            self.block(self.kernel.body)

    def block(self, block: ir.Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Call() | ir.Roles():
                self.special(statement)
            case ir.Comment(text):
                if not self.lines[-1].endswith("{"):
                    self.line("")
                self.line(f"// {text}")
            case ir.Let(var, value):
                self.line(self.declaration(var) + (";" if value is None else f" = {self.whole(value)};"))
            case ir.Assign(var, value):
                self.line(f"{self.variable(var)} = {self.whole(value)};")
            case ir.Load():
                self.load(statement)
            case ir.Store(mask=mask):
                text = self.store(statement)
                self.line(text if mask is None else f"if ({self.whole(mask)}) {{ {text} }}")
            case ir.For(var, start, stop, step, unroll, body):
                counter, name = self.declaration(ir.Var(var.type, var.name, mutable=True)), self.name(var.name)
                first, last, stride = self.whole(start), self.operand(stop, 0, ADDITIVE), self.whole(step)
                self.unroll_hint(unroll)
                with self.braces(f"for ({counter} = {first}; {name} < {last}; {name} += {stride})"):
                    self.block(body)
            case ir.If(condition, then, otherwise):
                with self.braces(f"if ({self.whole(condition)})"):
                    self.block(then)
                if otherwise:
                    with self.braces("else"):
                        self.block(otherwise)
            case ir.Barrier():
                self.line(self.barrier())

    # ---- Expressions

    def whole(self, expr: ir.Expr) -> str:
        return self.operand(expr, None)

    def operand(self, expr: ir.Expr, lane: Lane, binding: int = 0) -> str:
        """In parentheses if it binds less tightly than `binding`."""
        if expr.type.lanes > 1:
            text, own = self._expression(expr, lane)
        elif type(expr) is ir.Op:
            if id(expr) not in self._printed:
                self._printed[id(expr)] = self.operation(expr, 0), expr
            (text, own), _ = self._printed[id(expr)]
        else:
            text, own = self._expression(expr, 0)
        return text if own >= binding else f"({text})"

    def _expression(self, expr: ir.Expr, lane: Lane) -> Text:
        if isinstance(expr, ir.Var):
            return self.variable(expr, lane), ATOM
        if lane is None and not (isinstance(expr, ir.Op) and self.is_native(expr)):
            is_splat = isinstance(expr, ir.Const) or (isinstance(expr, ir.Pick) and len(set(expr.lanes)) == 1)
            count = 1 if is_splat and self.is_native(expr) else expr.type.lanes
            return self.vector(expr.type, [self.operand(expr, each) for each in range(count)]), ATOM
        if isinstance(expr, ir.Const):
            text = self.literal(expr.value, expr.type.dtype)
            return text, UNARY if text.startswith("-") else ATOM
        if isinstance(expr, ir.Op):
            return self.operation(expr, lane)
        if isinstance(lane, int):
            return self._expression(*expr.origin(lane))
        start, step = progression(expr) or (0, 0)
        shifted = f"{lane} + {start}" if start else lane
        return self._expression(expr.sources[0], shifted if step else start)

    def operation(self, op: ir.Op, lane: Lane) -> Text:
        result = op.type if lane is None else Type(op.type.dtype)
        if not op.args:
            return self._launch_value(op.name), ATOM
        if op.name == "select":
            condition, then, otherwise = (self.operand(arg, lane, _COMPARISON) for arg in op.args)
            return f"{condition} ? {then} : {otherwise}", _CONDITIONAL
        if op.name == "neg":
            return f"-{self.operand(op.args[0], lane, ATOM)}", UNARY
        if op.name not in INFIX or (op.name == "rem" and result.dtype.is_float):
            return self.function(op, [self.operand(arg, lane) for arg in op.args], result), ATOM
        symbol, binding = INFIX[op.name]
        # Few readers know how C ranks its bitwise operators, so their operands always get parentheses.
        left, right = (UNARY, UNARY) if op.name in _BITWISE else (max(binding, ADDITIVE), max(binding + 1, ADDITIVE))
        text = f"{self.operand(op.args[0], lane, left)} {symbol} {self.operand(op.args[1], lane, right)}"
        return (self.wrapped(text, result), UNARY) if result.dtype.is_narrow_integer else (text, binding)

    def _launch_value(self, name: str) -> str:
        spelling = self.launch_values[1 if name in BLOCK_IDS else 2 if name in BLOCK_COUNTS else 0]
        return spelling.format(letter=name[-1], number="xyz".find(name[-1]))

    def wrapped(self, text: str, type_: Type) -> str:
        """Arithmetic on narrow integers is done in wide ones, and must be cut back."""
        return f"({self.type_name(type_)})({text})"

    def literal(self, value: int | float, dtype: DType) -> str:
        if dtype is BOOL:
            return "true" if value else "false"
        if dtype.is_integer:
            suffix = "u" if dtype.kind == "uint" else ""
            suffix += self.long_suffix if dtype.size == 8 else ""
            if dtype.kind == "int" and value == dtype.limits[0]:
                return f"({value + 1}{suffix} - 1)"
            return (f"{value:#x}" if value >= 1 << 20 else str(value)) + suffix
        if dtype.is_narrow_float or not math.isfinite(dtype.numpy.type(value)):
            return self.float_from_bits(dtype.bits_of(value), dtype)
        return f"{dtype.numpy.type(value)!s}f" if dtype is F32 else repr(float(value))
