"""The kernel that multiplies nothing. It adds up split-K's partial sums, if there are any, and applies the epilogue."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Self

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32, I64
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import WORKSPACE, ProgramBuilder, Slot
from tilewright.compiler.sizes import bounds, ceil_div, derive, divisor, most, round_up
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Value, constant, maximum, minimum
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT, Schedule
from tilewright.schedules.cpu import costs as cpu
from tilewright.schedules.gemm import Gemm, begin_with_pdl
from tilewright.schedules.map_cells import finish_vectors, launch_cells
from tilewright.schedules.output import Output
from tilewright.schedules.portable.costs import bandwidth
from tilewright.schedules.portable.patch import widest_run
from tilewright.schedules.reduction.launches import partial_states
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import MAX_INDEX, batch_indices

VECTORS_PER_BLOCK = 128
"""On a GPU each has a thread. A CPU's one thread loops over them, and several threads adapt the count."""
_MOST_BLOCKS_A_THREAD = 16
"""With more, a CPU's threads spend their time claiming blocks."""
_LOADS_IN_FLIGHT = 8
"""A thread starts so many before it adds the first. Few results leave nothing else to hide their latency."""
_WARP_LANES = 32
"""Not imported from the GPUs' modules, which a product on the CPU must not load."""
_ROW_CYCLES = 40
"""On a CPU, mostly for the masked end."""
_ROUND_TRIP_SECONDS = 0.3e-6
_GPU_LAUNCH_SECONDS = 1.2e-6
_PDL_SHARE = 0.6
"""Of the time to add partial sums, on the cards that start that launch early, and whose L2 holds them."""


@dataclass(frozen=True)
class Map(Schedule[Any]):
    """For an empty K, as in a copy or with alpha=0."""

    family: ClassVar[str] = "map"

    @classmethod
    def configs(cls, problem: Problem, target: Target) -> Iterable[Self]:
        return [cls()]

    def why_invalid(self, problem: Problem, target: Target) -> str | None:
        return "it needs an empty K, and at most 2^30 results" if problem.k or _results(problem) > MAX_INDEX else None

    def cost(self, problem: Problem, target: Target) -> float:
        return map_reduce_seconds(problem, 0, target)

    def build(self, builder: ProgramBuilder, problem: Problem, target: Target) -> None:
        if not problem.reduced:
            launch_map_reduce(builder, problem, target, Slot(WORKSPACE), 0)
        else:
            launch_cells(builder, problem, target, _useful_threads(problem, 0, target))


def _results(problem: Problem) -> int:
    return problem.batches * problem.n * problem.m


def partial_bytes(problem: Problem, splits: int) -> int:
    return problem.products * splits * accumulator_type(problem.acc).size * _results(problem)


def _cpu_cycles(problem: Problem, splits: int) -> float:
    return (partial_bytes(problem, splits) if splits else problem.distinct_bytes) * cpu.CACHE_CYCLES_PER_BYTE


def _useful_threads(problem: Problem, splits: int, target: Target) -> int:
    return cpu.useful_threads(_cpu_cycles(problem.largest, splits), target) if isinstance(target, CpuTarget) else 1


def map_reduce_seconds(problem: Problem, splits: int, target: Target) -> float:
    if isinstance(target, CpuTarget):
        cycles = _cpu_cycles(problem, splits) + problem.batches * problem.m * _ROW_CYCLES
        return (cpu.launch_cycles(target.threads) + cycles / cpu.useful_threads(cycles, target)) / cpu.CYCLES_PER_SECOND
    # Besides being read, partial sums push A and B out of L2, and some are written back.
    moved_bytes = 1.5 * partial_bytes(problem, splits) if splits else problem.distinct_bytes
    waiting = max(splits - 1, 0) // _LOADS_IN_FLIGHT * _ROUND_TRIP_SECONDS
    seconds = _GPU_LAUNCH_SECONDS + waiting + moved_bytes / bandwidth(target)
    return after_our_own(seconds, target) if splits else seconds


def after_our_own(seconds: float, target: Target) -> float:
    """What a short launch adds when it follows one of ours, with which PDL lets it overlap."""
    return seconds * _PDL_SHARE if target.has_pdl else seconds


def launch_map_reduce(builder: ProgramBuilder, problem: Problem, target: Target, partials: Slot, splits: int) -> None:
    acc = accumulator_type(problem.acc)
    if isinstance(target, CpuTarget):
        signature, lanes = problem.unaligned_signature, target.vector_bytes // acc.size
    else:
        signature, lanes = problem.signature, widest_run(divisor(problem.n), acc)
    threads = _useful_threads(problem, splits, target)
    span = _WARP_LANES * _LOADS_IN_FLIGHT * lanes
    in_spans = isinstance(target, GpuTarget) and not splits and bounds(problem.n)[0] >= span
    padded = problem.batches * round_up(problem.n, span if in_spans else lanes) * problem.m
    per_block = VECTORS_PER_BLOCK * lanes * (_LOADS_IN_FLIGHT if in_spans else 1)
    if threads > 1:  # Even few results may have many partial sums each, so every thread gets a share.
        share = ceil_div(most(padded), threads)
        per_block = round_up(min(share, max(per_block, share // _MOST_BLOCKS_A_THREAD)), lanes)
    kernel = _span_kernel(signature, lanes, target) if in_spans else _kernel(signature, lanes, splits > 0, target)
    blocks = ceil_div(padded, per_block)
    sizes = {"splits": splits, "results": _results(problem), "padded_results": padded, "per_block": per_block}
    sizes["spans"] = padded // span
    with partial_states(builder, problem, target, Cell(1, lanes)) as arguments:
        if most(blocks):
            workers = derive(min, threads, blocks)
            builder.launch(
                kernel, blocks, arguments | sizes | {"partials": partials}, workers=workers, assists=splits > 0
            )


@lru_cache(KERNELS_KEPT)
def _kernel(signature: Signature, lanes: int, reduces: bool, target: Target) -> Kernel:
    on_cpu = isinstance(target, CpuTarget)
    w = KernelWriter(target, 1 if on_cpu else VECTORS_PER_BLOCK)
    uses_pdl = begin_with_pdl(w)
    gemm = Gemm(w, signature, I32)
    splits, results = w.scalar("splits", I32), w.scalar("results", I32)

    def accumulators(place: Value, columns_left: Value | None) -> list[Tile]:
        totals = [w.variable("total", constant(0, gemm.acc, lanes)) for _ in signature.b]
        partials = View(w, w.buffer("partials", gemm.acc), (results, 1), place, vector=lanes)
        # A CPU runs ahead by itself, and is slow to mask a load from a page that is not mapped.
        step = _LOADS_IN_FLIGHT if isinstance(target, GpuTarget) and target.device_class != "cpu" else 1
        if reduces:
            with w.loop("first_split", 0, splits, step) as first:
                for product, total in enumerate(totals):
                    rest = replace(partials.at(product * splits + first, 0), extents=(splits - first, columns_left))
                    w.assign(total, sum([rest.read(each, 0, lanes) for each in range(step)], total))
        return [Tile(Layout((), (), lanes), (total,)) for total in totals]

    def output(matrix: Value) -> Output:
        return Output.open(gemm, batch_indices(w, matrix, signature.batch_rank))

    if on_cpu:
        w.comment("Rows are counted in whole vectors, and the last of each is masked.")
        pitch, per_block = w.let("pitch", round_up(gemm.n, lanes)), w.scalar("per_block", I64)
        start = w.let("start", w.block_id.cast(I64) * per_block)
        stop = minimum(start + per_block, w.scalar("padded_results", I64))
        first_row, end_row = w.let("first_row", start // pitch), w.let("end_row", ceil_div(stop, pitch))
        with w.loop("matrix", first_row // gemm.m, ceil_div(end_row, gemm.m)) as matrix:
            top, result = w.let("top", matrix * gemm.m), output(matrix)
            with w.loop("row", maximum(first_row, top), minimum(end_row, top + gemm.m)) as row:
                first, last = maximum(start - row * pitch, 0), w.let("last", minimum(stop - row * pitch, gemm.n))
                whole, line = w.let("whole", last // lanes * lanes), result.at(row - top, 0)
                with w.loop("column", first, whole, lanes) as column:
                    line.at(0, column).inside(ROWS, COLUMNS).finish(accumulators(row * gemm.n + column, None))
                with w.when(whole < last):
                    line.at(0, whole).finish(accumulators(row * gemm.n + whole, last - whole))
    else:
        own = w.let("own", (w.block_id * VECTORS_PER_BLOCK + w.thread_id) * lanes)
        with w.when(own < results):
            totals = accumulators(own, None)
            output(own // (gemm.m * gemm.n)).at(own // gemm.n % gemm.m, own % gemm.n).finish(totals)
    method = f"It adds the partial sums of {lanes} results at a time, in order." if reduces else "K is empty."
    return w.finish(gemm.name("reduce" if reduces else "map", f"1x{lanes}"), gemm.summary(method), uses_pdl)


@lru_cache(KERNELS_KEPT)
def _span_kernel(signature: Signature, lanes: int, target: Target) -> Kernel:
    """For long rows on a GPU. With one vector for each thread, finding its place would cost more than moving it."""
    w, step = KernelWriter(target, VECTORS_PER_BLOCK), _WARP_LANES * lanes
    uses_pdl = begin_with_pdl(w)
    gemm, span = Gemm(w, signature, I32), step * _LOADS_IN_FLIGHT
    own = w.let("span", w.block_id * (VECTORS_PER_BLOCK // _WARP_LANES) + w.thread_id // _WARP_LANES)
    with w.when(own < w.scalar("spans", I32)):
        across = w.let("across", ceil_div(gemm.n, span))
        row, column = (
            w.let("row", own // across),
            w.let("column", own % across * span + w.thread_id % _WARP_LANES * lanes),
        )
        line = Output.open(gemm, batch_indices(w, row // gemm.m, signature.batch_rank)).at(row % gemm.m, column)
        finish_vectors([line.inside(ROWS).at(0, offset) for offset in range(0, span, step)], lanes)
    method = f"K is empty. Each warp takes {span} results of a row."
    return w.finish(gemm.name("map", f"1x{span}"), gemm.summary(method), uses_pdl)
