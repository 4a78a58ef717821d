"""Completes a symmetric result, such as that of `x.T @ x`, by copying its lower triangle across the diagonal."""

from functools import lru_cache

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View, transpose
from tilewright.compiler.writer.values import Value, maximum, minimum
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu import costs
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.tile_scheduler import TileScheduler, num_tiles

_BAND = 32
"""The rows that one block fills."""
_SQUARE = 8
_CYCLES_PER_BYTE = 0.5


def _cycles_and_threads(problem: Problem, target: CpuTarget) -> tuple[float, int]:
    cycles = sum(each.distinct_bytes(problem.batch) for each in problem.outputs) / 2 * _CYCLES_PER_BYTE
    cycles += num_tiles(problem, _BAND, problem.n) * costs.TASK_CYCLES
    return cycles, min(costs.useful_threads(cycles, target), num_tiles(problem, _BAND, problem.n))


def mirror_seconds(problem: Problem, target: CpuTarget) -> float:
    cycles, threads = _cycles_and_threads(problem, target)
    return (costs.launch_cycles(threads) + cycles / threads) / costs.CYCLES_PER_SECOND


def launch_mirror(builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
    kernel, (_, threads) = _kernel(problem.unaligned_signature, target), _cycles_and_threads(problem, target)
    builder.launch(kernel, num_tiles(problem, _BAND, problem.n), problem.arguments(), workers=threads, assists=True)


@lru_cache(KERNELS_KEPT)
def _kernel(signature: Signature, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    gemm = Gemm(w, signature, I64)
    band = TileScheduler(gemm, _BAND, gemm.n).tile(w.block_id)
    for output in signature.outputs:
        _fill_band(gemm.view(output, band.batch).inside(ROWS, COLUMNS), band.row, band.row + band.rows, gemm.n)
    method = f"This launch only mirrors the lower triangle. Each block fills the upper part of {_BAND} rows."
    return w.finish(gemm.name("mirror", str(_BAND)), gemm.summary(method))


def _fill_band(d: View, top: Value, bottom: Value, n: Value) -> None:
    w, side = d.w, _SQUARE if d.is_contiguous(COLUMNS) else 1
    whole = w.let("whole", n // side * side)
    w.comment("Whole squares that are clear of the diagonal.")
    with w.loop("column", top, whole, side) as column, w.loop("square", top, minimum(bottom, column), side) as row:
        below, above = d.at(column, row), d.at(row, column)
        for line, vector in enumerate(transpose(w, [below.read(line, 0, side) for line in range(side)])):
            above.write(line, 0, vector)
    w.comment("The squares on the diagonal, and those that the edge cuts.")
    with w.loop("line", top, bottom) as row:
        square_end = w.let("square_end", minimum((row // side + 1) * side, n))
        for first, end in ((row + 1, square_end), (maximum(whole, square_end), n)):
            with w.loop("column", first, end) as column:
                d.write(row, column, d.read(column, row))
