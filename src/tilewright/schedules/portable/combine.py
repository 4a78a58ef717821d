"""Adds up the partial sums of a product that was cut along K, and applies the epilogue."""

from functools import lru_cache

from tilewright.ir.nodes import Kernel
from tilewright.layout import Layout
from tilewright.problem import Problem, Signature
from tilewright.program import Launch
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm, await_previous_launch, split_batch
from tilewright.schedules.output import Output
from tilewright.schedules.portable.costs import streaming_seconds
from tilewright.schedules.slices import Slices
from tilewright.target import GpuTarget
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.tiles import Tile
from tilewright.writer.values import ceil_div, constant

COMBINE_THREADS = 128
_AT_ONCE = 16
"""Loads that a thread starts before it adds the first. Few results leave nothing else to hide their latency."""
_ROUND_TRIP_SECONDS = 0.4e-6


def combine_seconds(cut: Slices, target: GpuTarget) -> float:
    return streaming_seconds(target, cut.partials.reach[1]) + (cut.count_each - 1) // _AT_ONCE * _ROUND_TRIP_SECONDS


def combine(problem: Problem, cut: Slices, target: GpuTarget) -> Launch:
    results = problem.batches * problem.m * problem.n
    arguments = problem.arguments()
    arguments |= {"partials": cut.partials, "slices": cut.count_each, "results": results}
    kernel = _kernel(problem.signature(alignment_matters=False), target)
    return Launch(kernel, ceil_div(results, COMBINE_THREADS), arguments, assists=True)


@lru_cache(KERNELS_KEPT)
def _kernel(signature: Signature, target: GpuTarget) -> Kernel:
    w = KernelWriter(target, COMBINE_THREADS)
    starts_early = await_previous_launch(w)
    gemm = Gemm(w, signature, target.offset_type)
    slices, results = w.scalar("slices", target.offset_type), w.scalar("results", target.offset_type)
    own = w.let("own", w.block_id.cast(target.offset_type) * COMBINE_THREADS + w.thread_id)
    with w.when(own < results):
        totals = [w.variable("total", constant(0, gemm.acc)) for _ in signature.bs]
        at_once = 1 if target.device_class == "cpu" else _AT_ONCE
        with w.loop("first", 0, slices, at_once) as first:
            for product, total in enumerate(totals):
                partials, start = (
                    w.buffer("partials", gemm.acc),
                    w.let("start", (product * slices + first) * results + own),
                )
                loaded = [
                    w.load(partials, start + each * results, mask=first + each < slices) for each in range(at_once)
                ]
                w.assign(total, sum(loaded, total))
        batch = split_batch(w, own // (gemm.m * gemm.n), signature.batch_rank)
        output = Output.open(gemm, batch).at(own // gemm.n % gemm.m, own % gemm.n)
        output.finish([Tile(Layout((), ()), (total,)) for total in totals])
    summary = gemm.summary("Each thread adds up one result's partial sums, in order.")
    return w.finish(gemm.name("combine", "1x1"), summary, starts_early)
