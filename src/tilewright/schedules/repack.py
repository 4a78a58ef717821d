"""Copies a matrix of any strides into the workspace, with aligned and padded lines."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

from tilewright.ir.nodes import Kernel
from tilewright.ir.types import I64
from tilewright.layout import COLUMNS, ROWS, Layout
from tilewright.problem import VECTOR_BYTES, Form, Matrix, Problem, batch_arguments
from tilewright.program import WORKSPACE, Launch, Slot
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import matrix_view, split_batch
from tilewright.target import GpuTarget
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.values import ceil_div

_THREADS = (8, 32)
_ROWS = 32
_LINE_BYTES = 128


def nearest_axis(matrix: Matrix) -> int:
    """The axis along which its elements lie closest together."""
    if matrix.contiguous_axis is not None:
        return matrix.contiguous_axis
    return ROWS if abs(matrix.strides[ROWS]) < abs(matrix.strides[COLUMNS]) else COLUMNS


def with_repacked_factors(
    problem: Problem, axes: Sequence[int], suits: Callable[[Matrix, int], bool], target: GpuTarget
) -> tuple[Problem, list[Launch], int]:
    """Copies each factor that does not suit its axis. Gives the new problem, the launches and the workspace's size."""
    matrices, launches, workspace = list(problem.matrices), [], problem.workspace_taken
    for place, axis in enumerate(axes):
        if not suits(matrices[place], axis):
            matrices[place], launch, workspace = _repack(matrices[place], problem.batch, axis, workspace, target)
            launches.append(launch)
    return problem.with_matrices(matrices), launches, workspace


def copy_bytes(matrix: Matrix, batch: tuple[int, ...], axis: int) -> int:
    """The size of its copy, with lines along `axis`."""
    matrices = prod(extent for extent, stride in zip(batch, matrix.batch_strides, strict=True) if stride)
    line = ceil_div(matrix.shape[axis] * matrix.dtype.size, _LINE_BYTES) * _LINE_BYTES
    return matrices * matrix.shape[1 - axis] * line


def _repack(
    matrix: Matrix, batch: tuple[int, ...], axis: int, offset: int, target: GpuTarget
) -> tuple[Matrix, Launch, int]:
    """The copy, contiguous along `axis`, at `offset` in the workspace; its launch; and where it ends."""
    source = matrix.transposed if axis == ROWS else matrix
    (rows, columns), size = source.shape, matrix.dtype.size
    pitch = ceil_div(columns * size, _LINE_BYTES) * _LINE_BYTES // size
    # A broadcast batch axis is copied once, and stays broadcast.
    distinct = tuple(extent if stride else 1 for extent, stride in zip(batch, matrix.batch_strides, strict=True))
    batch_strides = tuple(
        prod(distinct[place + 1 :]) * rows * pitch * (extent > 1) for place, extent in enumerate(distinct)
    )
    size_in_all = copy_bytes(matrix, batch, axis)
    base = Slot(WORKSPACE, offset, reach=(0, size_in_all))
    copy = Matrix(matrix.name, matrix.dtype, source.shape, (pitch, 1), batch_strides, base)
    old, new = replace(source, name="source"), replace(copy, name="copy")
    kernel = _kernel(old.form(alignment_matters=False), len(batch), target)
    blocks = prod(distinct) * ceil_div(rows, _ROWS) * ceil_div(columns, _THREADS[COLUMNS] * VECTOR_BYTES // size)
    arguments = (
        {"rows": rows, "columns": columns}
        | batch_arguments(distinct)
        | old.arguments(distinct)
        | new.arguments(distinct)
    )
    end = offset + size_in_all
    return copy.transposed if axis == ROWS else copy, Launch(kernel, blocks, arguments, assists=True), end


@lru_cache(KERNELS_KEPT)
def _kernel(source: Form, batch_rank: int, target: GpuTarget) -> Kernel:
    w = KernelWriter(target, threads=prod(_THREADS))
    run = VECTOR_BYTES // source.dtype.size
    layout = Layout.spread((_ROWS, _THREADS[COLUMNS] * run), _THREADS, run)
    height, width = layout.shape
    extents = rows, columns = w.scalar("rows", I64), w.scalar("columns", I64)
    down, across = w.let("down", ceil_div(rows, height)), w.let("across", ceil_div(columns, width))
    batch = split_batch(w, w.block_id // (down * across), batch_rank)
    own_row, own_column = layout.origin(w.thread_id)
    row = w.let("row", w.block_id // across % down * height + own_row)
    column = w.let("column", w.block_id % across * width + own_column)
    tile = matrix_view(w, source, batch, extents, writable=False).at(row, column).load(layout)
    w.comment("A vector that the edge cuts is stored whole: its zeros land in the padding.")
    matrix_view(w, Form("copy", source.dtype, (None, 1), run), batch, extents, writable=True).at(row, column).store(
        tile
    )
    summary = "Copies a strided matrix into rows that are aligned and padded."
    return w.finish(f"repack_{source.dtype}", summary)
