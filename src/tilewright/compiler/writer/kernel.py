"""Collects a kernel's statements while ordinary Python runs. Unrolling is a Python loop."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from types import CodeType, FrameType
from typing import TypeVar

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS, BLOCK_IDS
from tilewright.compiler.ir.types import I32, U32, DType, Type
from tilewright.compiler.ir.verify import verify
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import Target
from tilewright.compiler.writer.values import Index, Number, Value, apply, as_value, constant
from tilewright.errors import KernelError

LIBRARY = f"{Path(__file__).parents[2]}{os.sep}"
_Parameter = TypeVar("_Parameter", ir.Var, ir.Buffer, ir.TensorMap)
_Named = TypeVar("_Named", Value, int)


def _calling_frame(plumbing: tuple[str, ...]) -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(plumbing):
        frame = frame.f_back
    return frame


def _line_of(frame: FrameType, outermost: CodeType) -> ir.Line:
    """A user's line comes with the calls that led to it from `outermost`. The library's first products skip that."""
    file, number, callers = frame.f_code.co_filename, frame.f_lineno, []
    if file.startswith(LIBRARY):
        return ir.Line(file, number)
    while frame.f_code is not outermost and frame.f_code.co_name != "<module>" and frame.f_back is not None:
        frame = frame.f_back
        if (outer := frame.f_code.co_filename) != contextlib.__file__:
            callers.append((outer, frame.f_lineno))
    return ir.Line(file, number, tuple(callers))


def _launch_value(name: str) -> Value:
    return Value(ir.Op(Type(I32), name, ()))


def element(buffer: ir.Buffer, index: Index, row: Index | None = None) -> ir.Element:
    return ir.Element(buffer, as_value(index).expr, None if row is None else as_value(row).expr)


def _never_changes(expr: ir.Expr) -> bool:
    if isinstance(expr, ir.Op):
        return all(map(_never_changes, expr.args))
    return isinstance(expr, ir.Const) or (isinstance(expr, ir.Var) and not expr.mutable)


def _prune(block: ir.Block, live: set[str]) -> ir.Block:
    kept = []
    for statement in block:
        match statement:
            case ir.Let(var) if not var.mutable and var.name not in live:
                continue
            case ir.For(body=body):
                statement = replace(statement, body=_prune(body, live))
            case ir.If(_, then, otherwise):
                statement = replace(statement, then=_prune(then, live), otherwise=_prune(otherwise, live))
            case ir.Roles(_, roles):
                roles = tuple(replace(role, body=_prune(role.body, live)) for role in roles)
                statement = replace(statement, roles=roles)
        kept.append(statement)
    return tuple(kept)


class KernelWriter:
    plumbing = (str(Path(__file__).parent), contextlib.__file__)
    """A statement's line is the innermost outside these files and folders."""
    thread_id = _launch_value("thread_id")
    block_ids, block_counts = tuple(map(_launch_value, BLOCK_IDS)), tuple(map(_launch_value, BLOCK_COUNTS))
    block_id, block_count = block_ids[0], block_counts[0]

    def __init__(self, target: Target, threads: int = 1, cluster: int = 1) -> None:
        self.target = target
        self.threads = threads
        self.cluster = cluster
        self._parameters: dict[str, ir.Parameter] = {}
        self._shared: list[ir.Buffer] = []
        self.shared_bytes = 0
        self._register_arrays: list[ir.Buffer] = []
        self._blocks: list[list[ir.Statement]] = [[]]
        self._indices: list[dict[ir.Expr, Value]] = [{}]
        """For each open block, the integers that it has named."""
        self._uses: dict[str, int] = {}
        self._guards = contextlib.ExitStack()
        self._maker = _calling_frame(self.plumbing).f_code

    def finish(self, name: str, summary: str, uses_pdl: bool = False) -> ir.Kernel:
        """Drops the parameters, allocations and constants that nothing uses, so values may be named freely."""
        self._guards.close()
        order = (ir.TensorMap, ir.Buffer, ir.Var)
        parameters = tuple(sorted(self._parameters.values(), key=lambda each: order.index(type(each))))
        shared, arrays, body = tuple(self._shared), tuple(self._register_arrays), tuple(self._blocks[0])
        whole = ir.Kernel(name, summary, parameters, shared, body, self.threads, self.cluster, uses_pdl)
        live = verify(replace(whole, register_arrays=arrays))
        return replace(
            whole,
            parameters=tuple(each for each in parameters if each.name in live),
            shared=tuple(each for each in shared if each.name in live),
            register_arrays=tuple(each for each in arrays if each.name in live),
            body=_prune(body, live),
            axes=max(
                axis + 1 for axis in range(3) if not axis or live & {f"@{BLOCK_IDS[axis]}", f"@{BLOCK_COUNTS[axis]}"}
            ),
        )

    # ---- Parameters and memory. Asking again for a parameter gives the same one.

    def scalar(self, name: str, dtype: DType) -> Value:
        return Value(self._parameter(ir.Var(Type(dtype), name)))

    def buffer(self, name: str, dtype: DType, writable: bool = False) -> ir.Buffer:
        return self._parameter(ir.Buffer(name, dtype, "global", writable))

    def tensor_map(self, name: str, dtype: DType, box: tuple[int, ...], rounds_to_tf32: bool = False) -> ir.TensorMap:
        return self._parameter(ir.TensorMap(name, dtype, box, rounds_to_tf32))

    def shared(self, name: str, dtype: DType, length: int, alignment: int = 64, pitch: int = 0) -> ir.Buffer:
        offset = round_up(self.shared_bytes, alignment)
        self._shared.append(ir.Buffer(self._fresh(name), dtype, "shared", True, length, offset, pitch))
        self.shared_bytes = offset + length * dtype.size
        return self._shared[-1]

    def overlay(self, name: str, dtype: DType, length: int, first: ir.Buffer) -> ir.Buffer:
        """Shared memory that is already allocated, from `first` on, for another use once that one has ended."""
        self._shared.append(ir.Buffer(self._fresh(name), dtype, "shared", True, length, first.byte_offset))
        return self._shared[-1]

    def register_array(self, name: str, dtype: DType, length: int) -> ir.Buffer:
        self._register_arrays.append(ir.Buffer(self._fresh(name), dtype, "registers", True, length))
        return self._register_arrays[-1]

    @cached_property
    def exchange(self) -> ir.Buffer:
        """A word of shared memory for each thread, for the shuffles that no instruction makes."""
        return self.shared("exchange", U32, self.threads)

    def _parameter(self, parameter: _Parameter) -> _Parameter:
        known = self._parameters.setdefault(parameter.name, parameter)
        if known != parameter or not isinstance(known, type(parameter)):
            raise KernelError(f"the parameter {parameter.name} is declared as both {known} and {parameter}")
        self._uses.setdefault(parameter.name, 1)
        return known

    def _fresh(self, name: str) -> str:
        unique = name
        while unique in self._uses:
            unique = f"{name}_{self._uses[name]}"
            self._uses[name] += 1
        self._uses[unique] = 1
        return unique

    # ---- Statements

    @property
    def line(self) -> ir.Line:
        """The Python line that is writing now."""
        return _line_of(_calling_frame(self.plumbing), self._maker)

    def comment(self, text: str) -> None:
        self._blocks[-1].append(ir.Comment(text))

    def let(self, name: str, value: _Named) -> _Named:
        """Evaluates `value` here, once, and names it. Constants need no name, and an index keeps its first one."""
        if not isinstance(value, Value):
            return value
        if isinstance(value.expr, ir.Const) or (isinstance(value.expr, ir.Var) and not value.expr.mutable):
            return value
        is_index = value.lanes == 1 and value.dtype.kind == "int" and _never_changes(value.expr)
        for named in self._indices if is_index else ():
            if (earlier := named.get(value.expr)) is not None:
                return earlier
        var = ir.Var(value.type, self._fresh(name))
        self._blocks[-1].append(ir.Let(var, value.expr, line=self.line))
        if is_index:
            self._indices[-1][value.expr] = Value(var)
        return Value(var)

    def variable(self, name: str, start: Value | Type) -> Value:
        """A mutable variable. Given only a type, it has no value until it is written."""
        value = start.expr if isinstance(start, Value) else None
        var = ir.Var(start.type if isinstance(start, Value) else start, self._fresh(name), mutable=True)
        self._blocks[-1].append(ir.Let(var, value, line=self.line))
        return Value(var)

    def assign(self, variable: Value, value: Value) -> None:
        if not isinstance(variable.expr, ir.Var):
            raise KernelError("only a variable can be assigned")
        self._blocks[-1].append(ir.Assign(variable.expr, value.expr, line=self.line))

    def load(
        self, buffer: ir.Buffer, index: Index, lanes: int = 1, mask: Value | None = None, row: Index | None = None
    ) -> Value:
        var = ir.Var(Type(buffer.dtype, lanes), self._fresh(f"from_{buffer.name}"))
        guard = None if mask is None else mask.expr
        self._blocks[-1].append(ir.Load(var, element(buffer, index, row), guard, line=self.line))
        return Value(var)

    def store(
        self, buffer: ir.Buffer, index: Index, value: Value, mask: Value | None = None, row: Index | None = None
    ) -> None:
        guard = None if mask is None else mask.expr
        self._blocks[-1].append(ir.Store(element(buffer, index, row), value.expr, guard, line=self.line))

    def barrier(self) -> None:
        self._blocks[-1].append(ir.Barrier(line=self.line))

    def call(self, instruction: ir.Instruction, *args: Index | ir.Element | ir.TensorMap) -> None:
        lowered: list[ir.Argument] = []
        for formal, arg in zip(instruction.formals, args, strict=True):
            if isinstance(arg, int):
                arg = constant(arg, formal.kind.dtype if isinstance(formal.kind, Type) else I32)
            lowered.append(arg.expr if isinstance(arg, Value) else arg)
        self._blocks[-1].append(ir.Call(instruction, tuple(lowered), line=self.line))

    def result(self, name: str, instruction: ir.Instruction, *args: Index | ir.Element) -> Value:
        """Calls an instruction whose first parameter is its result."""
        kind = instruction.formals[0].kind
        assert isinstance(kind, Type)
        given = self.variable(name, kind)
        self.call(instruction, given, *args)
        return given

    def multiply_add(self, x: Number, y: Number, z: Number) -> Value:
        """x * y + z, with one rounding where the target can."""
        floats = any(isinstance(each, Value) and each.dtype.is_float for each in (x, y, z))
        return apply("fma", x, y, z) if floats and self.target.has_fma else apply("mul", x, y) + z

    # ---- Control flow

    @contextlib.contextmanager
    def _nested(self) -> Iterator[list[ir.Statement]]:
        self._blocks.append([])
        self._indices.append({})
        try:
            yield self._blocks[-1]
        finally:
            self._blocks.pop()
            self._indices.pop()

    @contextlib.contextmanager
    def loop(self, name: str, start: Index, stop: Index, step: Index = 1, unroll: int = 1) -> Iterator[Value]:
        bounds = [as_value(each) for each in (start, stop, step)]
        dtype = max((bound.dtype for bound in bounds), key=lambda each: each.size)
        first, last, stride = (bound.cast(dtype).expr for bound in bounds)
        var, line = ir.Var(Type(dtype), self._fresh(name)), self.line
        with self._nested() as body:
            yield Value(var)
        self._blocks[-1].append(ir.For(var, first, last, stride, unroll, tuple(body), line=line))

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        line = self.line
        with self._nested() as body:
            yield
        self._blocks[-1].append(ir.If(condition.expr, tuple(body), line=line))

    def return_unless(self, condition: Value) -> None:
        """The rest of the kernel runs only if it holds. This is for the top level."""
        self._guards.enter_context(self.when(condition))

    @contextlib.contextmanager
    def otherwise(self) -> Iterator[None]:
        branch = self._blocks[-1].pop() if self._blocks[-1] else None
        if not isinstance(branch, ir.If) or branch.otherwise:
            raise KernelError("otherwise() must directly follow when()")
        with self._nested() as body:
            yield
        self._blocks[-1].append(replace(branch, otherwise=tuple(body)))

    @contextlib.contextmanager
    def role(self, name: str, warpgroup: Value, warpgroups: int, registers: int) -> Iterator[None]:
        """The body of the next `warpgroups` warpgroups. Roles that follow each other share out the block."""
        line, outer = self.line, self._blocks[-1]
        with self._nested() as body:
            yield
        role = ir.Role(name, warpgroups, registers, tuple(body))
        if outer and isinstance(earlier := outer[-1], ir.Roles):
            outer[-1] = replace(earlier, roles=(*earlier.roles, role))
        else:
            outer.append(ir.Roles(warpgroup.expr, (role,), line=line))
