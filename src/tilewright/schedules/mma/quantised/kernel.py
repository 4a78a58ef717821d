"""The kernel. It computes the transpose, so that weights are the instruction's 16 rows and tokens its 8 columns.

A warp takes one panel of 32 rows, and all the tile's tokens. The block's warps form slices, which take steps of K in
turn. Each slice stages its own activations, and meets the others only to add up.
"""

from dataclasses import dataclass, replace
from functools import lru_cache, partial, reduce
from itertools import product
from operator import add

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import F32, I32
from tilewright.compiler.isa import ampere, hopper
from tilewright.compiler.isa.hopper import WARP_LANES
from tilewright.compiler.layout import Layout
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value
from tilewright.gemm.problem import Signature
from tilewright.gemm.quantised.format import CHUNK, PANEL_ROWS
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.mma.loader import copy_step
from tilewright.schedules.mma.quantised.panel import LANE_ROWS, Panel, Walk, step_loads
from tilewright.schedules.mma.quantised.product import RESULTS, TOKENS, RoundedWeights, ScaledSums
from tilewright.schedules.mma.stage import BANKS_BYTES, Copiers, Cursor, Stages
from tilewright.schedules.output import Output
from tilewright.schedules.quantised.fragments import exact_span
from tilewright.schedules.tile_scheduler import TileScheduler

SM_REGISTERS, _RESIDENT_THREADS = 65536, 512
_FRAGMENT_REGISTERS, _OFFSET_REGISTERS, _OTHER_REGISTERS = 16, 8, 32
_STAGES = 2
_RASTER_GROUP_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class Tiling:
    tile_m: int
    warps_n: int
    """The warps of a slice. Each has a panel, and they share their activations."""
    warps_k: int
    """The slices."""
    step: int = 128
    """How much of K a warp loads at a time."""
    scales_sums: bool = False
    """Whether it multiplies levels and scales their sums, or else multiplies rounded weights."""

    @property
    def tile_n(self) -> int:
        return self.warps_n * PANEL_ROWS

    @property
    def slice_threads(self) -> int:
        return self.warps_n * WARP_LANES

    @property
    def threads(self) -> int:
        return self.warps_k * self.slice_threads

    @property
    def copiers_across(self) -> int:
        """As few share a row as fill a cache line, so that most of a thread's copies differ only by a constant."""
        return max(BANKS_BYTES // ampere.CP_ASYNC_BYTES, self.slice_threads // self.tile_m)

    @property
    def partials_pitch(self) -> int:
        """Padded, so that stores meet every bank."""
        return self.tile_n + LANE_ROWS

    def allocate(self, w: KernelWriter, signature: Signature) -> tuple[Buffer, list[Buffer]]:
        """Each slice's stages; and for each product, each slice's partial sums."""
        rows = self.warps_k * self.tile_m
        stages = w.shared("a_stages", signature.a[0].dtype, _STAGES * rows * self.step, BANKS_BYTES)
        return stages, [w.shared("partials", F32, rows * self.partials_pitch) for _ in signature.b if self.warps_k > 1]

    def shared_bytes(self, signature: Signature, target: GpuTarget) -> int:
        self.allocate(w := KernelWriter(target), signature)
        return w.shared_bytes

    def registers(self, signature: Signature) -> tuple[int, int]:
        """What a thread needs, and what ptxas may want: given room, it holds the sums of all of a step's groups."""
        assert signature.quantisation
        words = 2 * LANE_ROWS * len(step_loads(signature.quantisation, self.step))
        addresses = 2 * self.tile_m * self.copiers_across // self.slice_threads
        activations = self.tile_m // 32 * 8
        least = (
            _OTHER_REGISTERS
            + addresses
            + activations
            + signature.products * (words + _FRAGMENT_REGISTERS + self.tile_m)
        )
        spans = ceil_div(self.step, exact_span(signature.quantisation)) if self.scales_sums else 0
        sums = min(spans * self.tile_m, 2 * self.tile_m - TOKENS if spans > 2 else self.tile_m)
        if signature.quantisation.offsets and self.tile_m > TOKENS:
            sums += _OFFSET_REGISTERS * max(1, spans - 1)
        return round_up(least + signature.products * sums, 8), least + signature.products * spans * self.tile_m

    def blocks_per_sm(self, signature: Signature, target: GpuTarget) -> int:
        """It bounds the registers, of which ptxas would otherwise take all that it can."""
        by_registers = SM_REGISTERS // (self.threads * self.registers(signature)[0])
        by_shared_memory = target.shared_bytes // self.shared_bytes(signature, target)
        return max(1, min(by_registers, by_shared_memory, _RESIDENT_THREADS // self.threads))


@lru_cache(KERNELS_KEPT)
def quantised_kernel(tiling: Tiling, signature: Signature, target: GpuTarget) -> Kernel:
    return _Writer(tiling, signature, target).kernel()


class _Writer:
    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.tiling, self.dtype, self.uses_pdl = tiling, signature.a[0].dtype, target.has_pdl
        self.target = target
        self.w = w = KernelWriter(target, tiling.threads)
        self.gemm = gemm = Gemm(w, signature, I32)
        if self.uses_pdl and signature.grouped_axis:
            w.comment("The previous kernel lists the tiles, so not even prefetches can come before the wait.")
            w.call(hopper.PDL_WAIT)
        scheduler = TileScheduler.of(gemm, tiling.tile_m, tiling.tile_n, _RASTER_GROUP_ROWS // tiling.tile_m)
        self.work = work = scheduler.own_tile()
        warp = w.let("warp", w.result("uniform", hopper.SHUFFLE_FROM_LANE_0, w.thread_id // WARP_LANES))
        self.lane = lane = w.let("lane", w.thread_id & WARP_LANES - 1)
        self.slice = w.let("slice", warp // tiling.warps_n)
        self.left = w.let("warp_left", warp % tiling.warps_n * PANEL_ROWS)

        self.walk = Walk(w.let("first_k", self.slice * tiling.step), tiling.step, tiling.warps_k * tiling.step)
        self.panels = [Panel(gemm, b, work.batch, work.column + self.left, lane, self.walk) for b in signature.b]
        shared, self.partials = tiling.allocate(w, signature)
        in_slice = w.let("in_slice", w.thread_id % tiling.slice_threads)
        copiers = Copiers(in_slice, tiling.slice_threads, tiling.copiers_across)
        a = gemm.a(work.batch, self.dtype).at(work.row, 0)
        self.stages = Stages(a, shared, tiling.tile_m, tiling.step, copiers)
        self.tokens = range(0, tiling.tile_m, TOKENS)
        # One ldmatrix takes eight tokens by a chunk.
        chunks = tuple(product(self.tokens, range(0, tiling.step, CHUNK)))
        self.cursor = Cursor(self.stages, w.let("own_row", lane & 7), w.let("own_column", lane & 24), chunks)
        self.product = (ScaledSums if tiling.scales_sums else RoundedWeights)(self.panels, self.dtype, self.tokens)

    def kernel(self) -> Kernel:
        w, gemm, tiling = self.w, self.gemm, self.tiling
        stride = self.walk.stride
        steps = w.let("steps", ceil_div(gemm.k - self.walk.first_k, stride))
        if self.uses_pdl:
            w.comment("Under PDL the previous kernel may still be writing, so only prefetches come before the wait.")
            with w.when(w.result("elected", hopper.ELECT).differs(0)):
                for panel in self.panels:
                    panel.prefetch()
            w.call(hopper.PDL_WAIT)
        w.comment("Each turn starts to load one step, and multiplies the step before.")
        with w.loop("step", 0, steps + 1) as step:
            w.comment("Past this barrier one stage is whole, and nobody reads the other any more.")
            w.call(ampere.cp_async_wait(0))
            self._synchronise_slice()
            for panel in self.panels:
                panel.advance(step)
            with w.when(step < steps):
                list(copy_step([self.stages], w.let("next_stage", self._stage(step)), self.walk.k(step)))
            if self.uses_pdl:
                w.comment("The next kernel is let in after the last load, or its prefetches would compete.")
                with w.when(step >= steps):
                    w.call(hopper.PDL_LAUNCH_DEPENDENTS)
            # The branch keeps ptxas from moving loads down among the products, or making the products wait for them.
            with w.when(step > 0):
                self.product.multiply(partial(self._activations, w.let("stage", self._stage(step - 1))))
        self._finish(Output.open(gemm, self.work.batch).at(self.work.row, self.work.column))

        shape = f"{tiling.tile_m}x{tiling.tile_n}x{stride}"
        operands = "levels, whose sums it scales" if tiling.scales_sums else f"weights rounded to {self.dtype}"
        method = (
            f"Each block makes {shape} steps. Each of its {tiling.warps_n}x{tiling.warps_k} warps loads a panel of "
            f"{PANEL_ROWS} rows into registers, and gives mma.sync {operands}."
        )
        kernel = w.finish(gemm.name("mma", shape), gemm.summary(method), self.uses_pdl)
        return replace(kernel, blocks_per_sm=tiling.blocks_per_sm(gemm.signature, self.target))

    def _activations(self, stage: Value, token: int, k: int) -> Value:
        place = element(self.stages.shared, self.cursor.index(stage, token, k))
        return self.w.result("activations", ampere.ldmatrix(transposed=False), place)

    def _stage(self, step: Index) -> Value:
        return self.slice * _STAGES + (step & _STAGES - 1)

    def _synchronise_slice(self) -> None:
        if self.tiling.warps_n == 1:
            self.w.call(hopper.WARP_SYNC)
        elif self.tiling.warps_k == 1:
            self.w.barrier()
        else:
            self.w.call(ampere.WARPS_SYNC, self.slice + 1, self.tiling.slice_threads)

    def _finish(self, output: Output) -> None:
        w, tiling = self.w, self.tiling
        row, column = RESULTS.origin(self.lane)
        if tiling.warps_k == 1:
            w.comment("Apply the epilogue, and store.")
            output = output.at(row, self.left + column)
            for token in self.tokens:
                output.at(token, 0).finish(self.product.results(token))
            return
        w.comment("Add the slices up in a fixed order, apply the epilogue, and store.")
        partials = [View(w, each, (tiling.partials_pitch, 1), vector=LANE_ROWS) for each in self.partials]
        own = [view.at(self.slice * tiling.tile_m + row, self.left + column) for view in partials]
        for token in self.tokens:
            for view, tile in zip(own, self.product.results(token), strict=True):
                view.at(token, 0).store(tile)
        w.barrier()
        across, one = tiling.tile_n // LANE_ROWS, Layout((), (), LANE_ROWS)
        with w.loop("run", w.thread_id, self.work.rows * across, w.threads) as run:
            row, column = w.let("out_row", run // across), w.let("out_column", run % across * LANE_ROWS)
            totals = [self._total(view.at(row, column)) for view in partials]
            output.at(row, column).finish([Tile(one, (total,)) for total in totals])

    def _total(self, partials: View) -> Value:
        terms = [partials.read(number * self.tiling.tile_m, 0, LANE_ROWS) for number in range(self.tiling.warps_k)]
        return self.w.let("total", reduce(add, terms))
