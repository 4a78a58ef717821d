"""The kernel IR: what one thread does, structured and free of pointers.

Expressions are pure and are evaluated where a statement uses them. Statements carry the Python
line that wrote them, so that an error can point there.
"""

from __future__ import annotations

import linecache
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, dataclass_transform

from tilewright.compiler.ir.types import DType, Type

_Node = TypeVar("_Node")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def _node(plain: type[_Node]) -> type[_Node]:
    """A dataclass that only the type checker freezes. A really frozen one takes three times as long to define, which
    every process pays, and three times as long to make, which every kernel pays."""
    made: Any = dataclass(slots=True, eq=False, repr=False)(plain)
    names = [each.name for each in fields(made)]
    values = attrgetter("__class__", *names)
    made.__eq__ = lambda self, other: type(other) is made and values(self) == values(other)
    made.__hash__ = lambda self: hash(values(self))
    made.__repr__ = lambda self: f"{made.__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"
    return made  # type: ignore[no-any-return]


# ---- Expressions


@_node
class Const:
    """The same number in every lane."""

    type: Type
    value: int | float


@_node
class Var:
    type: Type
    name: str
    mutable: bool = False


@_node
class Op:
    """A lane-wise operation; `tilewright.compiler.ir.ops` lists them."""

    type: Type
    name: str
    args: tuple[Expr, ...]


@_node
class Pick:
    """Lanes of the sources laid end to end: extraction, splat, shuffle and concatenation in one."""

    type: Type
    sources: tuple[Expr, ...]
    lanes: tuple[int, ...]

    def origin(self, place: int) -> tuple[Expr, int]:
        """The source of a lane of the result, and which of its lanes that is."""
        lane = self.lanes[place]
        for source in self.sources:
            if lane < source.type.lanes:
                break
            lane -= source.type.lanes
        return source, lane


Expr: TypeAlias = Const | Var | Op | Pick

# ---- Memory


@_node
class Buffer:
    """A flat array: a kernel parameter (global), an allocation of one block (shared), or one thread's own.

    A register array is read and written one element at a time, at any index, so loops over it need no unrolling.
    """

    name: str
    dtype: DType
    space: Literal["global", "shared", "registers"]
    writable: bool = True
    length: int = 0
    byte_offset: int = 0
    """Where a shared buffer starts in its block's memory."""
    pitch: int = 0
    """If not 0, it is a table with rows of this length, and each access names a row."""

    @property
    def end(self) -> int:
        """Of a shared buffer, in bytes."""
        return self.byte_offset + self.length * self.dtype.size


@_node
class TensorMap:
    """A parameter through which TMA moves boxes, with the 128-byte swizzle."""

    name: str
    dtype: DType
    box: tuple[int, ...]
    """The extents of one copy, innermost first."""
    rounds_to_tf32: bool = False
    """Whether f32 is rounded as it is loaded. The matrix cores would only truncate it."""


@_node
class Element:
    """An element of a buffer.

    A language that checks every index checks a constant row for free, and a column once for all rows.
    """

    buffer: Buffer
    index: Expr
    row: Expr | None = None

    @property
    def flat(self) -> Expr:
        """The index from the start of the buffer."""
        type_, pitch = self.index.type, self.buffer.pitch
        if self.row is None or self.row == Const(type_, 0):
            return self.index
        if isinstance(self.row, Const):
            return Op(type_, "add", (self.index, Const(type_, self.row.value * pitch)))
        return Op(type_, "add", (self.index, Op(type_, "mul", (self.row, Const(type_, pitch)))))


Parameter: TypeAlias = Var | Buffer | TensorMap
Argument: TypeAlias = Expr | Element | TensorMap

# ---- Instructions

Scope: TypeAlias = Literal["thread", "warp", "warpgroup", "cluster"]
Effect: TypeAlias = tuple[Hashable, ...]
"""The name of the emulator's rule for an instruction, and then that rule's constants."""


class Formal(NamedTuple):
    """A formal parameter of an instruction: a register of some type, an address or a tensor map."""

    name: str
    kind: Type | str
    """Or else "global", "shared" or "tensor_map"."""
    mode: str
    """One of "in", "out" and "inout"."""


@dataclass(frozen=True, slots=True)
class Instruction:
    """A machine instruction. In each language's spelling, `$name` stands for a formal parameter."""

    name: str
    summary: str
    formals: tuple[Formal, ...]
    spellings: Mapping[str, str] = field(hash=False)
    scope: Scope
    """The threads that must execute it together."""
    effect: Effect


# ---- Statements


class Line(NamedTuple):
    """A line of Python source."""

    file: str
    number: int
    callers: tuple[tuple[str, int], ...] = ()
    """The file and number of each call that led to it, innermost first. Only users' lines have them."""

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    def quote(self) -> str:
        """Its text, to follow a message."""
        source = linecache.getline(self.file, self.number).strip()
        return f"\n    {source}" if source else ""


NO_LINE = Line("", 0)


@_node
class Statement:
    line: Line = field(default=NO_LINE, kw_only=True)


Block: TypeAlias = tuple[Statement, ...]


@_node
class Comment(Statement):
    text: str


@_node
class Let(Statement):
    """Declares a variable. Only a mutable one may start without a value."""

    var: Var
    value: Expr | None


@_node
class Assign(Statement):
    var: Var
    value: Expr


@_node
class Load(Statement):
    """Declares `var` as consecutive elements. Masked-off lanes are zero, and touch no memory."""

    var: Var
    source: Element
    mask: Expr | None


@_node
class Store(Statement):
    """Writes consecutive elements. As in a load, the mask has one lane, or as many as the value."""

    target: Element
    value: Expr
    mask: Expr | None


@_node
class For(Statement):
    """Counts upward. `unroll` is a factor for the compiler: 1 forbids unrolling."""

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    unroll: int
    body: Block


@_node
class If(Statement):
    condition: Expr
    then: Block
    otherwise: Block = ()


@_node
class Barrier(Statement):
    """All threads of the block synchronise, and see each other's earlier stores."""


@_node
class Call(Statement):
    instruction: Instruction
    args: tuple[Argument, ...]


@_node
class Deferred(Statement):
    """Only in a draft: it writes its statements once the target is known."""

    write: Callable[[Any], None]


@_node
class Role:
    name: str
    warpgroups: int
    registers: int
    body: Block


@_node
class Roles(Statement):
    """Warp specialisation: each role is some consecutive warpgroups, with a body and a register budget."""

    warpgroup: Expr
    roles: tuple[Role, ...]


WARPGROUP_THREADS = 128


@dataclass(frozen=True, eq=False)
class Kernel:
    """A program for every thread of a grid of blocks."""

    name: str
    summary: str
    parameters: tuple[Parameter, ...]
    shared: tuple[Buffer, ...]
    body: Block
    threads: int = 1
    cluster: int = 1
    uses_pdl: bool = False
    """Programmatic dependent launch: it may start before the previous kernel ends, and waits for that itself."""
    blocks_per_sm: int = 1
    """CUDA's compiler is told to leave registers for this many."""
    register_arrays: tuple[Buffer, ...] = ()
    axes: int = 1
    """How many of the grid's axes it reads."""

    @cached_property
    def shared_bytes(self) -> int:
        return max((each.end for each in self.shared), default=0)

    @cached_property
    def rereads_outputs(self) -> bool:
        """Whether threads might pass data through global memory, so that barriers must cover that too."""
        sources = (each.source.buffer for each in walk(self.body) if isinstance(each, Load))
        return any(buffer.space == "global" and buffer.writable for buffer in sources)


def walk(block: Block) -> Iterator[Statement]:
    """Every statement, outer before inner."""
    for statement in block:
        yield statement
        match statement:
            case For():
                yield from walk(statement.body)
            case If():
                yield from walk(statement.then + statement.otherwise)
            case Roles():
                for role in statement.roles:
                    yield from walk(role.body)
