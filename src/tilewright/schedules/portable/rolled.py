"""The tiled kernel as one first writes it: with register arrays, and loops over them that are not unrolled."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.layout import Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Index, as_value, constant
from tilewright.gemm.problem import Problem
from tilewright.schedules.output import Output
from tilewright.schedules.portable.simt import Simt
from tilewright.schedules.portable.simt_kernel import SimtWriter

_SCALAR = Layout((), ())


class _RolledWriter(SimtWriter):
    """A thread's result (i, j) lies i times the block's threads down from its first, and j times its threads across."""

    max_unrolled_copies, is_first_draft = 1, True

    def clear_accumulators(self) -> None:
        w, schedule = self.w, self.schedule
        self.down, self.across = schedule.tile_m // schedule.thread_m, schedule.tile_n // schedule.thread_n
        self.acc = w.register_array("acc", self.gemm.acc, schedule.thread_m * schedule.thread_n)
        with w.loop("result", 0, self.acc.length) as result:
            w.store(self.acc, result, constant(0, self.gemm.acc))

    def multiply(self, half: Index, unroll: int, behind: object = None) -> None:
        w, schedule, (a_stage, b_stage) = self.w, self.schedule, self.stages
        a = w.register_array("a_column", self.gemm.acc, schedule.thread_m)
        b = w.register_array("b_row", self.gemm.acc, schedule.thread_n)
        w.comment("Add the outer products of the staged step.")
        with w.loop("inner", 0, schedule.tile_k) as k:
            with self._each("i", a) as i:
                w.store(a, i, a_stage.read(k, self.own_row + i * self.down, 1))
            with self._each("j", b) as j:
                w.store(b, j, b_stage.read(k, self.own_column + j * self.across, 1))
            with self._each("i", a) as i, self._each("j", b) as j:
                result = w.let("result", as_value(i * schedule.thread_n + j))
                w.store(self.acc, result, w.multiply_add(w.load(a, i), w.load(b, j), w.load(self.acc, result)))
        self.a, self.b = a, b

    def finish(self, output: Output) -> None:
        with self._each("i", self.a) as i, self._each("j", self.b) as j:
            total = self.w.load(self.acc, i * self.schedule.thread_n + j)
            output.at(i * self.down, j * self.across).finish([Tile(_SCALAR, (total,))])

    @contextmanager
    def _each(self, name: str, array: Buffer) -> Iterator[Index]:
        with self.w.loop(name, 0, array.length) if array.length > 1 else nullcontext(0) as index:
            yield index


@dataclass(frozen=True, kw_only=True)
class RolledSimt(Simt):
    """For the ladder, which shows what unrolling gains. The planner never picks it."""

    _writer = _RolledWriter

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if problem.products > 1 or problem.reduced:
            return "it takes neither gating nor reductions"
        if self.vector_sums or self.vector_loads or self.warp_tiles or self.buffering != "single":
            return "it has no vectors, no warp tiles and a single buffer"
        return super().why_invalid(problem, target)
