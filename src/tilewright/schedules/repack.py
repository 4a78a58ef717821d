"""Copies an A or a B of any strides into the workspace, with aligned and padded lines, decoding it on the way."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import BF16, F32, I32, I64, DType
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Value, join, maximum, minimum, select
from tilewright.gemm.operand import VECTOR_BYTES, Operand, OperandType, Role, stack_strides
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import begin_with_pdl, open_input, operand_view
from tilewright.schedules.portable.costs import streaming_seconds
from tilewright.schedules.tile_scheduler import batch_indices

SPLIT_PARTS = 3
SPLIT_PAIRS = ((2, 0), (1, 0), (1, 1), (0, 1), (0, 2), (0, 0))
"""Which of A's bf16 parts meets which of B's. The three pairs that are left out are each below 2^-24 of the product."""
_THREADS = 256
_LINE_BYTES = 128
SPLIT_LINE = _LINE_BYTES // BF16.size
_ALWAYS_AFFORDABLE_BYTES, _MAX_GROWTH = 256 << 20, 4
_LARGEST_BF16 = (2 - 2.0**-BF16.fraction_bits) * 2.0**BF16.exponent_bias


class Packing(NamedTuple):
    """How a kernel wants an operand that it cannot read where it is."""

    contiguous_axis: int
    dtype: DType
    parts: int = 1
    """With 3, each f32 becomes three bf16 whose sum it is. The parts take turns, a line at a time."""


class _Copy(NamedTuple):
    """Both operands are transposed, if need be, so that the copy's lines are its rows."""

    source: Operand
    target: Operand
    batch: tuple[int, ...]
    parts: int


class Repacking:
    """`problem` has the copies in the place of the operands that `packings` names."""

    def __init__(
        self, problem: Problem, packings: Mapping[str, Packing], builder: ProgramBuilder | None = None
    ) -> None:
        """With no builder, it is only for estimates."""
        self._builder = builder or ProgramBuilder(())
        self._copies: list[_Copy] = []
        self._row_ids = problem.row_ids
        copies = {
            each.name: self._copy(each, packings[each.name], problem.batch)
            for each in problem.a + problem.b
            if each.name in packings
        }
        self.problem = problem.map(lambda each: copies.get(each.name, each)) if copies else problem

    def _copy(self, operand: Operand, packing: Packing, batch: tuple[int, ...]) -> Operand:
        source, (axis, dtype, parts) = operand.transposed if packing.contiguous_axis == ROWS else operand, packing
        rows, columns = source.shape
        pitch = round_up(columns, _LINE_BYTES // dtype.size) * parts
        batch = source.distinct_batch(batch)
        batch_strides = stack_strides(batch, pitch * rows)
        base = self._builder.temporary(prod(batch) * pitch * dtype.size * rows)
        shape = (rows, columns if parts == 1 else pitch)
        target = Operand(source.name, source.role, dtype, shape, (pitch, 1), batch_strides, base, is_padded=True)
        self._copies.append(_Copy(source, target, batch, parts))
        return target.transposed if axis == ROWS else target

    @property
    def copied_bytes(self) -> int:
        return sum(copy.target.base.reach[1] for copy in self._copies)

    def why_invalid(self) -> str | None:
        """A copy of a broadcast or overlapping operand, or of very short lines, can dwarf the operand itself."""
        spans = (copy.source.reach(copy.batch) for copy in self._copies)
        if self.copied_bytes > max(_ALWAYS_AFFORDABLE_BYTES, _MAX_GROWTH * sum(end - first for first, end in spans)):
            return f"it would first copy its operands into {self.copied_bytes:,} bytes, far more than they take now"
        return None

    def seconds(self, target: GpuTarget) -> float:
        moved = (copy.source.distinct_bytes(copy.batch) + copy.target.base.reach[1] for copy in self._copies)
        return sum(streaming_seconds(target, size) for size in moved)

    def launch(self, target: GpuTarget) -> None:
        for source, copy, batch, parts in self._copies:
            source, copy = source._replace(name="source"), copy._replace(name="copy")
            (rows, columns), (height, width) = source.shape, _layout(source.type, copy.dtype).shape
            arguments = {"rows": rows, "columns": columns, **batch_arguments(batch)}
            arguments |= source.arguments(batch) | copy.arguments(batch)
            row_ids = self._row_ids if source.gather else None
            arguments |= row_ids.arguments(batch) if row_ids else {}
            types = source.type._replace(role=Role.A), row_ids and row_ids.type
            kernel = _kernel(*types, copy.dtype, parts, len(batch), target)
            blocks = prod(batch) * ceil_div(columns, width) * ceil_div(rows, height)
            self._builder.launch(kernel, blocks, arguments, assists=True)


def _layout(source: OperandType, dtype: DType) -> Layout:
    """Each register is one store. Its width is a multiple of a line's."""
    run = VECTOR_BYTES // dtype.size
    if source.contiguous_axis != ROWS:
        return Layout.spread((32, 32 * run), (_THREADS // 32, 32), run)
    # Each thread transposes a patch by itself. A warp's patches cover whole sectors on both sides.
    if source.vector == 1:
        return Layout((Digit(ROWS, 32, 1), Digit(COLUMNS, _THREADS // 32, 2 * run)), (Digit(COLUMNS, 2, run),), run)
    depth = min(source.vector, 4)
    threads = (Digit(ROWS, 8, depth), Digit(COLUMNS, _THREADS // 16, run), Digit(ROWS, 2, 8 * depth))
    return Layout(threads, (Digit(ROWS, depth, 1),), run)


@lru_cache(KERNELS_KEPT)
def _kernel(
    operand: OperandType, row_ids: OperandType | None, dtype: DType, parts: int, batch_rank: int, target: GpuTarget
) -> Kernel:
    w, layout = KernelWriter(target, _THREADS), _layout(operand, dtype)
    uses_pdl = begin_with_pdl(w)
    height, width = layout.shape
    rows, columns = w.scalar("rows", I64), w.scalar("columns", I64)
    down, across = w.let("down", ceil_div(rows, height).cast(I32)), w.let("across", ceil_div(columns, width).cast(I32))
    batch = batch_indices(w, w.block_id // (down * across), batch_rank)
    own_row, own_column = layout.origin(w.thread_id)
    row = w.let("row", (w.block_id // across % down).cast(I64) * height + own_row)
    column = w.let("column", (w.block_id % across).cast(I64) * width + own_column)
    view, lines = operand_view(w, operand, batch, (rows, columns)), columns if operand.gathered_axis else rows
    source = open_input(view, operand, dtype if parts == 1 else F32, row_ids, lines)
    tile = _load(source.at(row, column), layout).map(source.decode)

    w.comment("Each line is stored to the end of its padding, where the loads gave zeros.")
    line = _LINE_BYTES // dtype.size
    extents = (rows, w.let("padded_columns", round_up(columns, line) * parts))
    copy = operand_view(w, OperandType("copy", Role.OUTPUT, dtype, (None, 1), layout.run), batch, extents)
    if parts == 1:
        copy.at(row, column).store(tile)
        name = "_".join(dict.fromkeys(("repack", operand.dtype.name, dtype.name)))
        return w.finish(name, f"Copies a strided matrix into rows of {dtype} that are aligned and padded.", uses_pdl)
    for down_by, across_by, values in tile.items():
        start = w.let("start", column + across_by)
        for number, part in enumerate(_bf16_parts(w, w.let("whole", values))):
            copy.write(row + down_by, (start // line * parts + number) * line + start % line, part)
    return w.finish("split_f32", f"Copies f32 as its high, middle and low bf16 parts, {line} at a time.", uses_pdl)


def _load(source: View, layout: Layout) -> Tile:
    if not source.is_contiguous(ROWS) or source.vector == 1:
        return source.load(layout)
    lines = [source.transposed.read(column, 0, len(layout.offsets)) for column in range(layout.run)]
    return Tile(layout, tuple(join([line[row] for line in lines]) for row, _ in layout.offsets))


def _bf16_parts(w: KernelWriter, whole: Value) -> list[Value]:
    """An infinity becomes ±1, 0 and itself: the low part meets only high parts, so no zero turns it into NaN."""
    finite = w.let("finite", abs(whole) < inf)
    bounded = select(finite, minimum(maximum(whole, -_LARGEST_BF16), _LARGEST_BF16), (whole > 0).cast(F32) * 2 - 1)
    high = w.let("high", convert(w, w.let("bounded", bounded), BF16))
    rest = w.let("rest", whole - convert(w, high, F32))
    middle = w.let("middle", convert(w, w.let("finite_rest", select(finite, rest, 0)), BF16))
    return [high, middle, w.let("low", convert(w, w.let("last", rest - convert(w, middle, F32)), BF16))]
