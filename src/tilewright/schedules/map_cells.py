"""The kernel for an empty K whose epilogue reduces, as a bias's gradient does.

Each cell leaves partial states in the workspace. With a cell for each vector, those would outweigh the operands.
"""

from __future__ import annotations

from functools import lru_cache

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32, I64
from tilewright.compiler.layout import COLUMNS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, divisor, most
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import constant, minimum
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm, begin_with_pdl
from tilewright.schedules.output import Output
from tilewright.schedules.portable.patch import widest_run
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import batch_indices

_THREADS = 128
"""On a GPU each has a cell. A CPU's block is one cell."""
_CPU_CELL = Cell(32, 1024)
_GPU_ROWS, _ROWS_IN_FLIGHT = 16, 4


def launch_cells(builder: ProgramBuilder, problem: Problem, target: Target, threads: int) -> None:
    """`threads` is how many of a CPU's are worth waking."""
    if on_cpu := isinstance(target, CpuTarget):
        cell = _CPU_CELL
    else:
        reduces_rows = any(each.reduced and not each.reduced.columns for each in problem.reduced)
        cell = Cell(_GPU_ROWS if reduces_rows else 1, widest_run(divisor(problem.n), accumulator_type(problem.acc)))
    for piece, arguments in launches(builder, problem, target, cell):
        cells = piece.batches * ceil_div(piece.n, cell.columns) * ceil_div(piece.m, cell.rows)
        blocks = cells if on_cpu else ceil_div(cells, _THREADS)
        if most(blocks):
            kernel = _kernel(piece.unaligned_signature if on_cpu else piece.signature, cell, target)
            builder.launch(kernel, blocks, arguments | {"cells": cells}, workers=derive(min, threads, blocks))


@lru_cache(KERNELS_KEPT)
def _kernel(signature: Signature, cell: Cell, target: Target) -> Kernel:
    on_cpu = isinstance(target, CpuTarget)
    w = KernelWriter(target, 1 if on_cpu else _THREADS)
    uses_pdl = begin_with_pdl(w)
    gemm = Gemm(w, signature, I64 if on_cpu else I32)
    own = w.let("own", w.block_id.cast(I64) if on_cpu else w.block_id * _THREADS + w.thread_id)
    with w.when(own < w.scalar("cells", own.dtype)):
        across, down = w.let("across", ceil_div(gemm.n, cell.columns)), w.let("down", ceil_div(gemm.m, cell.rows))
        row, column = w.let("row", own // across % down * cell.rows), w.let("column", own % across * cell.columns)
        output = Output.open(gemm, batch_indices(w, own // (across * down), signature.batch_rank)).at(row, column)
        if isinstance(target, CpuTarget):
            zero = View(w, w.register_array("zero", gemm.acc, 1), (0, 0))
            zero.write(0, 0, constant(0, gemm.acc))
            rows, columns = minimum(gemm.m - row, cell.rows), minimum(gemm.n - column, cell.columns)
            output.finish_rows([zero] * len(signature.b), rows, columns, target.vector_bytes // gemm.acc.size, 1)
        else:
            with output.inside(COLUMNS).in_cell(cell) as output:
                for first in range(0, cell.rows, _ROWS_IN_FLIGHT):
                    rows_now = range(first, min(first + _ROWS_IN_FLIGHT, cell.rows))
                    finish_vectors([output.at(each, 0) for each in rows_now], cell.columns)
    summary = gemm.summary(f"K is empty. It reduces cells of {cell.rows}×{cell.columns} results.")
    return w.finish(gemm.name("map", f"{cell.rows}x{cell.columns}"), summary, uses_pdl)


def finish_vectors(vectors: list[Output], lanes: int) -> None:
    """With products of zero. A result may overwrite an operand, so no compiler would move a load past a store."""
    gemm, layout = vectors[0].gemm, Layout((), (), lanes)
    zeros = [Tile(layout, (constant(0, gemm.acc, lanes),))] * len(gemm.signature.b)
    fetched = [vector.fetch(layout) for vector in vectors]
    for vector, operands in zip(vectors, fetched, strict=True):
        for number, result in enumerate(vector.evaluate(zeros, operands)):
            vector.store(number, result)
