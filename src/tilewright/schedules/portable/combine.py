"""Adds up the partial sums of a product that was cut along K, and applies the epilogue."""

from functools import lru_cache

from tilewright.ir.nodes import Kernel
from tilewright.layout import Layout
from tilewright.problem import Problem, Signature
from tilewright.program import Launch
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm, split_batch
from tilewright.schedules.output import Output
from tilewright.schedules.slices import Slices
from tilewright.target import GpuTarget
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.tiles import Tile
from tilewright.writer.values import ceil_div, constant

COMBINE_THREADS = 64


def combine_seconds(problem: Problem, cut: Slices, target: GpuTarget) -> float:
    return 2e-6 + cut.partials.reach[1] / target.memory_bandwidth


def combine(problem: Problem, cut: Slices, target: GpuTarget) -> Launch:
    results = problem.batches * problem.m * problem.n
    arguments = problem.arguments()
    arguments |= {"partials": cut.partials, "slabs": cut.count_each, "results": results}
    kernel = _kernel(problem.signature(alignment_matters=False), target)
    return Launch(kernel, ceil_div(results, COMBINE_THREADS), arguments, assists=True)


@lru_cache(KERNELS_KEPT)
def _kernel(signature: Signature, target: GpuTarget) -> Kernel:
    w = KernelWriter(target, COMBINE_THREADS)
    gemm = Gemm(w, signature, target.offset_type)
    slabs, results = w.scalar("slabs", target.offset_type), w.scalar("results", target.offset_type)
    own = w.let("own", w.block_id.cast(target.offset_type) * COMBINE_THREADS + w.thread_id)
    with w.when(own < results):
        totals = [w.variable("total", constant(0, gemm.acc)) for _ in signature.bs]
        with w.loop("slab", 0, slabs) as slab:
            for product, total in enumerate(totals):
                w.assign(
                    total, total + w.load(w.buffer("partials", gemm.acc), (product * slabs + slab) * results + own)
                )
        batch = split_batch(w, own // (gemm.m * gemm.n), signature.batch_rank)
        output = Output.open(gemm, batch).at(own // gemm.n % gemm.m, own % gemm.n)
        output.finish([Tile(Layout((), ()), (total,)) for total in totals])
    return w.finish(gemm.name("combine", "1x1"), gemm.summary("Each thread adds up one result's partial sums."))
