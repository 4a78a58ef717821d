"""WGSL's uniformity analysis. Browsers refuse a barrier unless they can prove that a whole block reaches it together.

It reads the kernel and runs nothing, as what the threads really do is no defence. The IR has no early exit, so control
flow is uniform again after each branch and loop.
"""

from typing import NamedTuple, TypeAlias

from tilewright.compiler.emulator.findings import quote
from tilewright.compiler.ir import nodes as ir

_Cause: TypeAlias = str | None
"""What a value that may differ between threads depends on. None is uniform."""


class _Divergence(NamedTuple):
    statement: ir.If | ir.For
    cause: str


def non_uniform_barrier(kernel: ir.Kernel) -> str | None:
    """The finding for the first barrier that a browser would refuse, if there is one."""
    analysis = _Analysis()
    analysis.block(kernel.body, None)
    if analysis.refused is None:
        return None
    barrier, (around, cause) = analysis.refused
    place = "a loop whose bounds depend" if isinstance(around, ir.For) else "a branch whose condition depends"
    return (
        f"{barrier}: non-uniform barrier in {kernel.name}: it is in {place} on {cause}. Browsers refuse that in WGSL, "
        "even if all threads agree. Depend only on constants, scalars, block_id, block_count and inputs indexed by "
        f"those{quote(barrier, kernel)}\n  inside {around.line}{quote(around.line, kernel)}"
    )


class _Analysis:
    def __init__(self) -> None:
        self.constants: dict[str, _Cause] = {}
        self.variables: dict[str, str] = {}
        """Only those that are non-uniform at this point. Assigning a uniform value makes one uniform again."""
        self.refused: tuple[ir.Line, _Divergence] | None = None

    def cause(self, *exprs: ir.Expr | None) -> _Cause:
        for expr in exprs:
            match expr:
                case ir.Var(_, name):
                    found = self.variables.get(name) or self.constants.get(name)
                case ir.Op(_, "thread_id"):
                    found = "thread_id"
                case ir.Op(_, _, parts) | ir.Pick(_, parts):
                    found = self.cause(*parts)
                case _:
                    found = None
            if found:
                return found
        return None

    def define(self, var: ir.Var, cause: _Cause, divergence: _Divergence | None) -> None:
        cause = cause or (divergence.cause if divergence else None)
        if not var.mutable:
            self.constants[var.name] = cause
        elif cause:
            self.variables[var.name] = cause
        else:
            self.variables.pop(var.name, None)

    def block(self, block: ir.Block, divergence: _Divergence | None) -> None:
        for statement in block:
            match statement:
                case ir.Let(var, value) | ir.Assign(var, value):
                    self.define(var, self.cause(value), divergence)
                case ir.Store(ir.Element(buffer, index), value, mask) if buffer.space == "registers":
                    # An array is as uniform as its least uniform element.
                    if cause := self.cause(index, value, mask) or (divergence and divergence.cause):
                        self.variables.setdefault(buffer.name, cause)
                case ir.Load(var, ir.Element(buffer, index), mask) if buffer.space == "registers":
                    self.define(var, self.variables.get(buffer.name) or self.cause(index, mask), divergence)
                case ir.Load(var, ir.Element(buffer, index, row), mask):
                    memory = "shared memory" if buffer.space == "shared" else "an output"
                    read = f"a read of {memory} ({buffer.name}, at {statement.line})" if buffer.writable else None
                    self.define(var, read or self.cause(index, row, mask), divergence)
                case ir.If():
                    self.branch(statement, divergence)
                case ir.For():
                    self.loop(statement, divergence)
                case ir.Barrier() if divergence and not self.refused:
                    self.refused = statement.line, divergence

    def branch(self, branch: ir.If, divergence: _Divergence | None) -> None:
        if not divergence and (cause := self.cause(branch.condition)):
            divergence = _Divergence(branch, cause)
        before = dict(self.variables)
        self.block(branch.then, divergence)
        after_then, self.variables = self.variables, before
        self.block(branch.otherwise, divergence)
        self.variables |= after_then

    def loop(self, loop: ir.For, divergence: _Divergence | None) -> None:
        """An iteration may spoil what the next one reads, so it goes round until nothing more is spoilt."""
        counter = self.cause(loop.start)
        while True:
            before = dict(self.variables)
            if not divergence and (cause := counter or self.cause(loop.stop)):
                divergence = _Divergence(loop, cause)
            self.define(loop.var, None, divergence)
            self.block(loop.body, divergence)
            counter = counter or self.cause(loop.step)
            self.variables |= before
            if len(self.variables) == len(before) and (divergence or not counter):
                return
