"""Shares out a product with one long axis. Its lines, which are rows or columns, are counted on through the batch."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, most, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, maximum, minimum
from tilewright.gemm.operand import Axis
from tilewright.gemm.problem import Problem
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import batch_indices

_BLOCK_CYCLES = 200_000
"""Long enough to hide its start, and short enough that the threads finish together."""


def share_lines(lines: int, grain: int, cycles: float, target: CpuTarget) -> Tasks:
    """Equal runs of lines, as `rows`, and equally many for each thread."""
    threads = costs.useful_threads(cycles, target)
    run = round_up(ceil_div(lines, threads * max(1, int(cycles / threads / _BLOCK_CYCLES))), grain)
    return Tasks.of(run, 1, 1, ceil_div(lines, run), threads, costs.TASK_CYCLES + cycles * min(1, run / lines))


def launch_lines(
    builder: ProgramBuilder,
    kernel: Kernel,
    problem: Problem,
    target: CpuTarget,
    axis: Axis,
    grain: int,
    tasks: Tasks,
    **more: int,
) -> None:
    """The lines follow each other along `axis`. `tasks` are those of the range's largest M."""
    lines = problem.batches * problem.extent(axis)
    run = costs.evenly(lines, min(tasks.rows, most(lines)), grain)
    length = 1 if problem.batch else run  # In a batch, a run may start at any line of a matrix.
    cell = Cell(length, problem.n) if axis == "m" else Cell(problem.m, length)
    for piece, arguments in launches(builder, problem, target, cell):
        lines = piece.batches * piece.extent(axis)
        blocks, arguments = ceil_div(lines, run), arguments | more | {"lines": lines, "lines_each": run}
        builder.launch(kernel, blocks, arguments, workers=derive(min, tasks.threads, blocks))


@contextmanager
def own_lines(gemm: Gemm, per_matrix: Value) -> Iterator[tuple[list[Value], Value, Value]]:
    """A loop over the matrices in this block's run. It gives each one's batch indices, first line and end."""
    w, run = gemm.w, gemm.w.scalar("lines_each", I64)
    start = w.let("start", w.block_id.cast(I64) * run)
    stop = w.let("stop", minimum(start + run, w.scalar("lines", I64)))
    with w.loop("matrix", start // per_matrix, ceil_div(stop, per_matrix)) as matrix:
        before = w.let("before", matrix * per_matrix)
        first, end = w.let("first", maximum(start - before, 0)), w.let("end", minimum(stop - before, per_matrix))
        yield batch_indices(w, matrix, gemm.signature.batch_rank), first, end


def in_groups(w: KernelWriter, first: Value, end: Value, size: int) -> Iterator[tuple[Value, int]]:
    """A loop over whole groups of lines, and one over those left. Each gives its first line, and how many it takes."""
    whole = w.let("whole", end - (end - first) % size)
    with w.loop("group", first, whole, size) as line:
        yield line, size
    if size > 1:
        with w.loop("single", whole, end) as line:
            yield line, 1
