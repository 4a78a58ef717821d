"""The tiled kernel: a block stages its operands in shared memory, and each thread keeps a tile of accumulators."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from math import gcd
from typing import TYPE_CHECKING, TypeAlias

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import F16, I32, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import GpuTarget, Target
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, maximum
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.portable.patch import widest_run
from tilewright.schedules.portable.quantised import open_quantised
from tilewright.schedules.portable.stage import Cut, Stage, cut_dense, cut_quantised
from tilewright.schedules.tile_scheduler import TileScheduler

if TYPE_CHECKING:
    from tilewright.schedules.portable.simt import Simt

_Fragments: TypeAlias = list[list[Value]]
"""For A and for each B, the vectors that one outer product takes."""


def simt_accumulator_type(signature: Signature, target: Target) -> DType:
    all_f16 = all(each.dtype is F16 for each in signature.a + signature.b)
    has_f16 = isinstance(target, GpuTarget) and target.has_f16
    return F16 if signature.acc is F16 and all_f16 and has_f16 else accumulator_type(signature.acc)


class SimtWriter:
    max_unrolled_copies = 8
    """A thread that stages more patches than this takes them in a loop."""

    def __init__(self, schedule: Simt, signature: Signature, target: GpuTarget) -> None:
        acc = simt_accumulator_type(signature, target)
        if acc is F16:
            target = replace(target, native_floats=(F16, *target.native_floats))
        self.schedule = schedule
        self.w = w = KernelWriter(target, schedule.threads)
        self.gemm = Gemm(w, signature, I32, acc)
        self.layout = schedule.layout(acc)
        self.row_run = widest_run(schedule.thread_m, acc) if schedule.vector_loads else 1
        rows, columns = (sorted({offset[axis] for offset in self.layout.offsets}) for axis in (ROWS, COLUMNS))
        self.fragments = [(rows[:: self.row_run], self.row_run)] + [(columns, self.layout.run)] * signature.products
        """For each stage, the offsets of the vectors that a thread reads for an outer product, and their lanes."""
        own_row, own_column = self.layout.origin(w.thread_id)
        self.own_row, self.own_column = w.let("own_row", own_row), w.let("own_column", own_column)

    def kernel(self, family: str) -> Kernel:
        w, gemm, schedule = self.w, self.gemm, self.schedule
        tile_m, tile_n, tile_k, masked = schedule.tile_m, schedule.tile_n, schedule.tile_k, schedule.edges == "masked"
        work = TileScheduler.of(gemm, tile_m, tile_n, raster_group=schedule.band).own_tile()
        batch, row, column, k = work.batch, work.row, work.column, work.k_length
        # The step that K leaves incomplete goes first, so that the loop has only whole ones.
        ragged_start = (maximum(ceil_div(k, tile_k), 1) - 1) * tile_k
        first_k: Index
        if gemm.signature.quantisation and not masked:  # Steps must not straddle chunks, so that one is at K's end.
            first_k = stop = w.let("last_k", ragged_start)
            second: Index = 0
        else:
            first_k, second, stop = 0, tile_k if masked else w.let("second", k - ragged_start), k

        def dense(source: Input, width: int) -> Cut:
            source = source if isinstance(second, int) else replace(source, extents=(second, source.extents[COLUMNS]))
            return cut_dense(source, (tile_k, width), schedule.vector_loads, clamped=not masked)

        def stage(cut: Cut, shared: Buffer, width: int) -> Stage:
            max_unrolled = self.max_unrolled_copies if schedule.buffering == "single" else None
            return Stage(w, shared, width, cut, max_unrolled, schedule.vector_loads)

        a_shared, *b_shared = schedule._allocate_stages(w, gemm.signature)
        self.stages = [stage(dense(gemm.a(batch).transposed.at(0, row), tile_m), a_shared, tile_m)]
        if gemm.signature.quantisation:
            cuts = (cut_quantised(b, (tile_k, tile_n), column, gemm.n) for b in open_quantised(gemm, batch))
        else:
            cuts = (dense(b.at(0, column), tile_n) for b in gemm.bs(batch))
        self.stages += [stage(cut, shared, tile_n) for cut, shared in zip(cuts, b_shared, strict=True)]
        self.clear_accumulators()
        if masked and schedule.buffering == "single" and self.is_first_draft:
            self._plain_loop(k)
        else:
            self._pipelined_loop(first_k, second, stop)

        w.comment("Apply the epilogue, and store.")
        origin = w.let("result_row", row + self.own_row), w.let("result_column", column + self.own_column)
        self.finish(Output.open(gemm, batch).at(*origin))

        tile, own = f"{tile_m}x{tile_n}", f"{schedule.thread_m}x{schedule.thread_n}"
        method = (
            f"Each block makes one {tile} tile, staging steps of {tile_k} along k in shared memory "
            f"({schedule.buffering} buffering). Each thread keeps {own} accumulators in registers."
        )
        name = gemm.name(family, f"{tile}x{tile_k}_{own}")
        return w.finish(name, gemm.summary(method))

    @property
    def is_first_draft(self) -> bool:
        """Whether it is there to be read. Peeling the first and last steps off its loop gains a faster one 5%."""
        return self.schedule.thread_m == self.schedule.thread_n == 1

    def clear_accumulators(self) -> None:
        self.accumulators = [self.gemm.accumulators(self.layout) for _ in self.gemm.signature.b]

    def finish(self, output: Output) -> None:
        output.finish_each(self.accumulators)

    def _plain_loop(self, k: Value) -> None:
        w = self.w
        with w.loop("step_k", 0, k, self.schedule.tile_k) as step_k:
            w.comment("Stage this step in shared memory. Past an edge, it is zeros.")
            self._copy(step_k, checked=True)
            w.barrier()
            self.multiply(0, self.schedule.unroll)
            w.barrier()

    def _pipelined_loop(self, first_k: Index, second: Index, stop: Index) -> None:
        """Each turn multiplies one step and stages the next, from `second` to `stop`."""
        w, gemm, schedule = self.w, self.gemm, self.schedule
        tile_k, masked = schedule.tile_k, schedule.edges == "masked"
        w.comment("Stage the first step.")
        self._copy(first_k, checked=True)
        behind = None
        if schedule.lookahead:
            w.comment("The operands of each step's last outer product wait here, until after the next barrier.")
            behind = [
                [w.variable("behind", constant(0, gemm.acc, lanes)) for _ in offsets]
                for offsets, lanes in self.fragments
            ]
        half: Index = w.variable("half", constant(0, I32)) if schedule.halves == 2 else 0
        with w.loop("next_k", second, stop, tile_k) as next_k:
            if schedule.buffering != "single":
                # Ahead of the barrier, or the compiler would save registers by starting the loads late.
                w.comment("Fetch the next step into registers, to arrive while this one is multiplied.")
                fetched = [each.fetch(next_k, masked) for each in self.stages]
            w.barrier()
            self.multiply(half, schedule.unroll, behind)
            if isinstance(half, Value):
                w.comment("Stage the next step in the other half, which every thread had left by the barrier.")
                w.assign(half, half ^ 1)
            else:
                w.comment("Stage the next step, once every thread is done with this one.")
                w.barrier()
            if schedule.buffering == "single":
                self._copy(next_k, masked)
            else:
                for each, patches in zip(self.stages, fetched, strict=True):
                    each.put(half, patches)
        w.barrier()
        if behind:
            self._add(behind)
        self.multiply(half, unroll=1)

    def _copy(self, k: Index, checked: bool) -> None:
        for stage in self.stages:
            stage.copy(k, checked)

    def multiply(self, half: Index, unroll: int, behind: _Fragments | None = None) -> None:
        w = self.w
        w.comment("Add the outer products of the staged step.")
        firsts = [self.own_row] + [self.own_column] * len(self.accumulators)
        starts = [stage.start(half, first) for stage, first in zip(self.stages, firsts, strict=True)]

        lines = [
            [w.let("line", start + offset) for offset in offsets]
            for start, (offsets, _) in zip(starts, self.fragments, strict=True)
        ]

        def read(k: Index) -> _Fragments:
            return [
                [w.let("fragment", stage.read(k, line, lanes)) for line in own]
                for stage, own, (_, lanes) in zip(self.stages, lines, self.fragments, strict=True)
            ]

        depth = self.schedule.tile_k
        unroll = depth if unroll >= depth else gcd(depth, unroll)
        with w.loop("inner", 0, depth, unroll) if unroll < depth else nullcontext(0) as first:
            earlier = behind
            for inner in range(unroll):
                fragments = read(first + inner)
                self._add(earlier or fragments)
                earlier = earlier and fragments
            for variable, value in zip(chain(*behind or ()), chain(*fragments), strict=False):
                w.assign(variable, value)

    def _add(self, fragments: _Fragments) -> None:
        """One outer product for each matrix B."""
        w, lefts = self.w, [vector[lane] for vector in fragments[0] for lane in range(vector.lanes)]
        for rights, accumulators in zip(fragments[1:], self.accumulators, strict=True):
            for row, left in enumerate(lefts):
                for right, total in zip(rights, accumulators.registers[row * len(rights) :], strict=False):
                    w.assign(total, w.multiply_add(left, right, total))
