"""A kernel whose target is not known yet. What depends on the target is written later, once for each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import Type
from tilewright.compiler.isa.ampere import cp_async_wait
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.copies import has_cp_async
from tilewright.compiler.writer.kernel import LIBRARY, KernelWriter
from tilewright.compiler.writer.values import Value

ANY_TARGET = CpuTarget("any", vector_bytes=16, vector_registers=16, l2_bytes=0, threads=1, native_floats=())
"""It has no instruction of its own, so what is written for it runs everywhere."""


class Draft(KernelWriter):
    plumbing = (LIBRARY, contextlib.__file__)  # Its lines are a user's, even from inside tw.sum.

    def __init__(self, threads: int) -> None:
        super().__init__(ANY_TARGET, threads)
        self.may_copy_async = False

    def later(self, write: Callable[[Replay], None]) -> ir.Statement:
        self._blocks[-1].append(ir.Deferred(write, line=self.line))
        return self._blocks[-1][-1]

    def later_value(self, name: str, type_: Type, compute: Callable[[Replay], Value]) -> Value:
        var = ir.Var(type_, self._fresh(name))
        self.later(lambda w: w.define(var, compute(w)))
        return Value(var)

    def ends_with(self, statement: ir.Statement) -> bool:
        return bool(self._blocks[-1]) and self._blocks[-1][-1] is statement

    def snapshot(self) -> Callable[[Target], KernelWriter]:
        """Writes, for any target, what has been drafted so far."""
        body = tuple(self._blocks[0])
        return lambda target: Replay(self, body, target)


class Replay(KernelWriter):
    def __init__(self, draft: Draft, body: ir.Block, target: Target) -> None:
        super().__init__(target, draft.threads)
        self._parameters, self._uses = dict(draft._parameters), dict(draft._uses)
        self._shared, self.shared_bytes = list(draft._shared), draft.shared_bytes
        self._register_arrays = list(draft._register_arrays)
        self.written: dict[object, Any] = {}
        """What deferred statements leave for later ones."""
        self._line = ir.NO_LINE
        self._copies_async = draft.may_copy_async and has_cp_async(self)
        self._replay(body)
        self._await_copies()

    def barrier(self) -> None:
        self._await_copies()
        super().barrier()

    def _await_copies(self) -> None:
        if self._copies_async:
            self.call(cp_async_wait(0))

    @property
    def line(self) -> ir.Line:
        return self._line

    def define(self, var: ir.Var, value: Value) -> None:
        self._blocks[-1].append(ir.Let(var, value.expr, line=self.line))

    def _replay(self, block: ir.Block) -> None:
        for statement in block:
            match statement:
                case ir.Deferred(write):
                    self._line = statement.line
                    write(self)
                    continue
                case ir.Barrier():
                    self._await_copies()
                case ir.For(body=body):
                    statement = replace(statement, body=self._replayed(body))
                case ir.If(_, then, otherwise):
                    statement = replace(statement, then=self._replayed(then), otherwise=self._replayed(otherwise))
            self._blocks[-1].append(statement)

    def _replayed(self, block: ir.Block) -> ir.Block:
        with self._nested() as body:
            self._replay(block)
        return tuple(body)
