"""Turns a block of threads into one thread that does their work in turn, which is all that a CPU runs.

Each region between barriers becomes a loop over the threads. A value that outlives its region is spilled to
scratch memory, with a slot for each thread. Control flow around a barrier is uniform, so thread 0 steers it.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS, BLOCK_IDS
from tilewright.compiler.ir.rewrite import substitute
from tilewright.compiler.ir.types import BOOL, I32, U8, DType, Type
from tilewright.compiler.ir.verify import verify

_INDEX = Type(I32)
_THREAD_ID = ir.Op(_INDEX, "thread_id", ())
_ZERO, _ONE = ir.Const(_INDEX, 0), ir.Const(_INDEX, 1)
_ALIGNMENT = 64
_Node = TypeVar("_Node")


def serialise(kernel: ir.Kernel) -> ir.Kernel:
    """For kernels whose threads synchronise only at barriers: no roles, and no instructions of a whole warp."""
    kernel = _with_flat_grid(kernel)
    if kernel.threads == 1:
        return kernel
    serialiser = _Serialiser(kernel)
    body = serialiser.block(substitute(kernel.body, serialiser.is_in_register_array, serialiser.in_scratch))
    serial = replace(kernel, body=body, shared=(*kernel.shared, *serialiser.scratch.values()), threads=1)
    verify(serial := replace(serial, register_arrays=()))
    return serial


def _with_flat_grid(kernel: ir.Kernel) -> ir.Kernel:
    """A CPU's grid has one axis. Two more parameters say how to cut it into three."""
    if kernel.axes == 1:
        return kernel

    def op(name: str, *args: ir.Expr) -> ir.Expr:
        return ir.Op(_INDEX, name, args)

    width, height = (ir.Var(_INDEX, name) for name in BLOCK_COUNTS[:2])
    row, rows = op("div", op(BLOCK_IDS[0]), width), op("div", op(BLOCK_COUNTS[0]), width)
    ids = op("rem", op(BLOCK_IDS[0]), width), op("rem", row, height), op("div", row, height)
    values = dict(zip(BLOCK_IDS + BLOCK_COUNTS, (*ids, width, height, op("div", rows, height)), strict=True))
    body = substitute(kernel.body, lambda x: isinstance(x, ir.Op) and x.name in values, lambda x: values[x.name])
    return replace(kernel, body=body, parameters=(*kernel.parameters, width, height))


def _substitute(node: Any, change: Callable[[ir.Expr], ir.Expr]) -> Any:
    """With `change` applied to every variable, and to the thread's number."""
    return substitute(node, lambda x: isinstance(x, ir.Var) or (isinstance(x, ir.Op) and x == _THREAD_ID), change)


def _has_barrier(statement: ir.Statement) -> bool:
    return any(isinstance(each, ir.Barrier) for each in ir.walk((statement,)))


def _declared(block: ir.Block) -> list[ir.Var]:
    return [each.var for each in ir.walk(block) if isinstance(each, ir.Let | ir.Load | ir.For)]


class _Serialiser:
    def __init__(self, kernel: ir.Kernel) -> None:
        self.threads, self.scratch_end = kernel.threads, kernel.shared_bytes
        self.scratch: dict[ir.Var | ir.Buffer, ir.Buffer] = {}
        self.names = {each.name for each in kernel.parameters + kernel.shared + tuple(_declared(kernel.body))}
        self.uniform = set(kernel.parameters)

    def block(self, block: ir.Block) -> ir.Block:
        """Works backward, so that it is known at a declaration whether a later region needs the value."""
        serial: ir.Block = ()
        block = tuple(itertools.chain.from_iterable(map(self._with_own_counters, block)))
        for has_barrier, group in itertools.groupby(reversed(block), _has_barrier):
            if has_barrier:
                for statement in group:
                    serial = self._around_barrier(statement) + serial
            else:
                serial = self._region(tuple(group)[::-1]) + serial
        return serial

    def _with_own_counters(self, loop: ir.Statement) -> ir.Block:
        """Around a barrier all threads make as many iterations, but they may count them differently."""
        if not (isinstance(loop, ir.For) and _has_barrier(loop)):
            return (loop,)
        if isinstance(loop.start, ir.Const) and isinstance(loop.step, ir.Const):
            self.uniform.add(loop.var)
            return (loop,)
        var = loop.var
        own, trip = ir.Var(var.type, self._fresh(f"next_{var.name}"), True), ir.Var(var.type, self._fresh("trip"))
        advance = ir.Assign(own, ir.Op(var.type, "add", (var, loop.step)))
        return ir.Let(own, loop.start), replace(loop, var=trip, body=(ir.Let(var, own), *loop.body, advance))

    def _around_barrier(self, statement: ir.Statement) -> ir.Block:
        if isinstance(statement, ir.For):
            loads, (start, stop, step), _ = self._as_thread((statement.start, statement.stop, statement.step), _ZERO)
            return (*loads, replace(statement, start=start, stop=stop, step=step, body=self.block(statement.body)))
        if isinstance(statement, ir.If):
            loads, condition, _ = self._as_thread(statement.condition, _ZERO)
            then, otherwise = self.block(statement.then), self.block(statement.otherwise)
            return (*loads, replace(statement, condition=condition, then=then, otherwise=otherwise))
        return ()

    def _region(self, region: ir.Block) -> ir.Block:
        if all(isinstance(each, ir.Comment) for each in region):
            return region
        thread, own = ir.Var(_INDEX, self._fresh("thread")), _declared(region)
        loads, body, copies = self._as_thread(region, thread, frozenset(own))
        assigned = {each.var for each in ir.walk(region) if isinstance(each, ir.Assign)}
        stores = [self._spill(var, var, thread) for var in own if var in self.scratch]
        stores += [self._spill(var, copy, thread) for var, copy in copies.items() if var in assigned]
        return (ir.For(thread, _ZERO, ir.Const(_INDEX, self.threads), _ONE, 1, (*loads, *body, *stores)),)

    def _as_thread(
        self, node: _Node, thread: ir.Expr, own: frozenset[ir.Var] = frozenset()
    ) -> tuple[list[ir.Statement], _Node, dict[ir.Var, ir.Var]]:
        """Loads of the values that `node` takes from earlier regions, `node` in terms of them, and those copies."""
        loads: list[ir.Statement] = []
        copies: dict[ir.Var, ir.Var] = {}

        def change(expr: ir.Expr) -> ir.Expr:
            if not isinstance(expr, ir.Var):
                return thread
            if expr in own or expr in self.uniform:
                return expr
            if expr not in copies:
                copies[expr] = replace(expr, name=self._fresh(expr.name))
                loads.extend(self._reload(expr, copies[expr], thread))
            return copies[expr]

        return loads, _substitute(node, change), copies

    def _reload(self, var: ir.Var, copy: ir.Var, thread: ir.Expr) -> ir.Block:
        slot = self._slot(var, thread)
        spilled = ir.Var(Type(slot.buffer.dtype, var.type.lanes), self._fresh(f"spilled_{var.name}"))
        value = ir.Op(var.type, "ne", (spilled, ir.Const(spilled.type, 0))) if var.type.dtype is BOOL else spilled
        return ir.Load(spilled, slot, None), ir.Let(copy, value)

    def _spill(self, var: ir.Var, value: ir.Expr, thread: ir.Expr) -> ir.Store:
        if var.type.dtype is BOOL:
            value = ir.Op(Type(U8, var.type.lanes), "cast", (value,))
        return ir.Store(self._slot(var, thread), value, None)

    def _slot(self, var: ir.Var, thread: ir.Expr) -> ir.Element:
        dtype = U8 if var.type.dtype is BOOL else var.type.dtype
        lanes = var.type.lanes
        index = thread if lanes == 1 else ir.Op(_INDEX, "mul", (thread, ir.Const(_INDEX, lanes)))
        return ir.Element(self._scratch_for(var, dtype, lanes), index)

    @staticmethod
    def is_in_register_array(node: object) -> bool:
        return isinstance(node, ir.Element) and node.buffer.space == "registers"

    def in_scratch(self, element: ir.Element) -> ir.Element:
        array, kind = element.buffer, element.index.type
        first = ir.Op(_INDEX, "mul", (_THREAD_ID, ir.Const(_INDEX, array.length)))
        index = ir.Op(kind, "add", (first if kind == _INDEX else ir.Op(kind, "cast", (first,)), element.index))
        return ir.Element(self._scratch_for(array, array.dtype, array.length), index)

    def _scratch_for(self, held: ir.Var | ir.Buffer, dtype: DType, each: int) -> ir.Buffer:
        if held not in self.scratch:
            offset, length = -(-self.scratch_end // _ALIGNMENT) * _ALIGNMENT, self.threads * each
            self.scratch[held] = ir.Buffer(self._fresh(f"each_{held.name}"), dtype, "shared", True, length, offset)
            self.scratch_end = offset + length * dtype.size
        return self.scratch[held]

    def _fresh(self, name: str) -> str:
        while name in self.names:
            name = f"{name}_{len(self.names)}"
        self.names.add(name)
        return name
