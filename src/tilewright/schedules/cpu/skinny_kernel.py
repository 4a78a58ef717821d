"""The kernel for a few rows of A. Only they are packed; B goes from memory straight to the multipliers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import TypeAlias

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View, fold
from tilewright.compiler.writer.values import Index, Value, maximum, minimum, select
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.arithmetic import Arithmetic, Words
from tilewright.schedules.cpu.costs import LINE_BYTES
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler

WIDEST_TASK = 4096
_MAX_STREAMS = 8
"""Lines of the matrix that are read side by side. They may all fall into one set of L1."""
DOT_ROWS = 4
"""Dot products are taken with up to this many rows of A at a time."""
_LONG_COLUMN_BYTES = 4096
_CHUNK_DEPTH = 16384
"""Words of K that are summed apart. Added straight to a large total, products would lose their low bits."""
_Stretch: TypeAlias = tuple[Index, Index, tuple[int, ...], bool]
"""Of K: its start and end, the axes that need no check, and whether it prefetches."""


def block_depth(rows: int, arithmetic: Arithmetic) -> int:
    """In words. Where several strips pass over the same columns of B, those must stay in L1."""
    return (4096 if rows > DOT_ROWS else 16384) // arithmetic.acc.size


def dot_streams(rows: int, target: CpuTarget) -> int:
    strip = min(rows, DOT_ROWS)
    return min(_MAX_STREAMS, (target.vector_registers - 1) // (strip + 1))


def _row_patch(rows: int, target: CpuTarget) -> tuple[int, int]:
    """The rows and vectors of B that are held in registers."""
    return (_MAX_STREAMS, 2 // rows) if rows <= 2 else (4, 2) if target.vector_registers < 32 else (6, 4)


@lru_cache(KERNELS_KEPT)
def skinny_kernel(rows: int, signature: Signature, target: CpuTarget) -> Kernel:
    return _SkinnyWriter(rows, signature, target).kernel()


class _SkinnyWriter:
    def __init__(self, max_rows: int, signature: Signature, target: CpuTarget) -> None:
        self.w = w = KernelWriter(target)
        self.gemm, self.arithmetic = Gemm(w, signature, I64), Arithmetic.of(signature, target, in_microkernel=False)
        self.target, self.max_rows, self.lanes = target, max_rows, self.arithmetic.lanes
        self.strip = min(max_rows, DOT_ROWS)
        task_columns, acc = w.scalar("task_columns", I64), self.gemm.acc
        self.work = TileScheduler.of(self.gemm, max_rows, task_columns).own_tile()
        self.rows, self.columns = w.let("rows", self.work.rows), w.let("columns", self.work.columns)
        self.padded_rows = w.let("padded_rows", ceil_div(self.rows, self.strip) * self.strip)
        self.block_depth = block_depth(max_rows, self.arithmetic)
        line = LINE_BYTES // acc.size
        a_pitch = self.block_depth + line
        self.packed_a = View(w, w.shared("packed_a", self.arithmetic.word, max_rows * a_pitch), (a_pitch, 1))
        # An odd number of lines keeps the rows of accumulators from falling into the same cache sets.
        self.pitch = w.let("pitch", (ceil_div(self.columns, 2 * line) * 2 + 1) * line)
        self.accumulator_length = 2 * max_rows * (WIDEST_TASK + line)

    def kernel(self) -> Kernel:
        w, gemm, work = self.w, self.gemm, self.work
        totals = [
            View(w, w.shared("accumulators", gemm.acc, self.accumulator_length), (self.pitch, 1))
            for _ in gemm.signature.b
        ]
        block_k, chunk_k = self.block_depth * self.arithmetic.group, _CHUNK_DEPTH * self.arithmetic.group
        end = maximum(work.k_length, 1)  # An empty K needs its zeros too.
        with (
            w.loop("chunk", 0, end, chunk_k) as first,
            self._summed_apart(totals, first > 0) as accumulators,
            w.loop("block", first, minimum(first + chunk_k, work.k_length), block_k) as k,
        ):
            with w.when(k > 0):
                w.call(RETURN_IF_INTERRUPTED)
            self._multiply_block(accumulators, k, minimum(work.k_length - k, block_k))

        w.comment("Apply the epilogue, and store.")
        output = Output.open(gemm, work.batch).at(work.row, work.column)
        output.finish_rows(totals, self.rows, self.columns, self.lanes, 1)
        method = f"Each block makes {self.max_rows} by task_columns results, reading its part of the matrix once."
        return w.finish(gemm.name("skinny", str(self.max_rows)), gemm.summary(method))

    @contextmanager
    def _summed_apart(self, totals: list[View], is_later_chunk: Value) -> Iterator[list[View]]:
        """A chunk's accumulators, at zero: the totals themselves for the first chunk, and rows below them after it."""
        w, lanes = self.w, self.lanes
        accumulators = [each.at(is_later_chunk.cast(I64) * self.max_rows, 0) for each in totals]
        with w.loop("row", 0, self.padded_rows) as row, w.loop("column", 0, self.pitch, lanes) as column:
            for each in accumulators:
                each.write(row, column, self.arithmetic.zeros())
        yield accumulators
        rows = w.let("rows_apart", select(is_later_chunk, self.rows, 0))
        with w.loop("row", 0, rows) as row, w.loop("column", 0, self.columns, lanes) as column:
            for total, each in zip(totals, accumulators, strict=True):
                total.write(row, column, total.read(row, column, lanes) + each.read(row, column, lanes))

    def _multiply_block(self, accumulators: list[View], k: Value, length: Value) -> None:
        w, gemm, work, arithmetic = self.w, self.gemm, self.work, self.arithmetic
        depth = w.let("depth", ceil_div(length, arithmetic.group))
        w.comment("Pack this block of A.")
        a = arithmetic.a(gemm, work.batch).at_element(work.row, k)
        pack(a, self.packed_a.at, (self.padded_rows, depth), self.lanes, self.lanes)
        for b, own in zip(arithmetic.bs(gemm, work.batch), accumulators, strict=True):
            multiply = self._dot_columns if b.view.is_k_major else self._add_rows
            multiply(b.at_element(k, work.column), own, depth)

    def _dot_columns(self, b: Words, accumulators: View, depth: Value) -> None:
        w, arithmetic, lanes = self.w, self.arithmetic, self.lanes
        streams = dot_streams(self.max_rows, self.target)
        w.comment(f"The columns of {b.view.buffer.name} are contiguous: take dot products with {streams} at a time.")
        whole, b = self._whole_depth(b, depth, lanes), b.transposed.inside(ROWS)
        share = ceil_div(streams * self.strip, self.max_rows)
        stretches: list[_Stretch] = [(0, whole, (COLUMNS,), True), (whole, depth, (), False)]
        if self.max_rows == self.strip:  # Memory is then the limit, and the processor fetches long columns unasked.
            hinted = w.let("hinted", select(self.gemm.k * b.view.buffer.dtype.size < _LONG_COLUMN_BYTES, whole, 0))
            stretches[:1] = [(0, hinted, (COLUMNS,), True), (hinted, whole, (COLUMNS,), False)]
        with w.loop("column", 0, self.columns, streams) as column, w.loop("strip", 0, self.rows, self.strip) as top:
            w.comment("Past the edge, take the last column again: those results are not stored.")
            lines = [b.at(minimum(column + line, self.columns - 1), 0) for line in range(streams)]
            ahead = []
            for place in range(share):
                # Each strip asks for its share of the next columns; after the last, of the next block's first.
                own = w.let("own_line", minimum(top // self.strip * share + place, streams - 1))
                more = w.let("more", column + streams + own < self.columns)
                ahead.append(b.at(select(more, column + streams + own, own), select(more, 0, depth)))
            a = self.packed_a.at(top, 0)
            totals = [[w.variable("total", arithmetic.zeros()) for _ in lines] for _ in range(self.strip)]
            for first, last, unchecked, prefetches in stretches:
                with w.loop("p", first, last, lanes) as p:
                    for line in ahead if prefetches else ():
                        line.prefetch(0, p)
                    ys = [line.inside(*unchecked).read(0, p, lanes) for line in lines]
                    for row, row_totals in enumerate(totals):
                        x = a.read(row, p, lanes)
                        for y, total in zip(ys, row_totals, strict=True):
                            arithmetic.add_product(w, total, x, y)
            # Any that are past the edge land in the padding.
            for row, row_totals in enumerate(totals):
                folded = fold(w, row_totals)
                accumulators.write(top + row, column, accumulators.read(top + row, column, streams) + folded)

    def _add_rows(self, b: Words, accumulators: View, depth: Value) -> None:
        w, lanes = self.w, self.lanes
        streams, vectors = _row_patch(self.max_rows, self.target) if b.view.is_contiguous(COLUMNS) else (1, 1)
        streams = min(streams, _MAX_STREAMS // b.group)
        w.comment(f"Add multiples of the rows of {b.view.buffer.name}, {streams} at a time.")
        width, whole_depth = vectors * lanes, self._whole_depth(b, depth, streams)
        whole = w.let("whole_columns", self.columns // width * width)
        w.comment("The streams start far apart, so that each runs on from one row into the next.")
        gap = w.let("gap", whole_depth // streams)
        firsts = [w.let("stream_start", gap * stream) for stream in range(streams)]
        with w.loop("p", 0, gap) as p:
            with w.loop("column", 0, whole, width) as column:
                # With fewer rows the loads come fast enough for the processor to run ahead unasked.
                for first in firsts if self.max_rows > 2 else ():
                    for offset in range(0, width, LINE_BYTES // b.view.buffer.dtype.size):
                        b.prefetch(first + p + 1, column + offset)
                self._add_patch(b.inside(ROWS, COLUMNS), accumulators, p, column, firsts, vectors)
            with w.loop("column", whole, self.columns, lanes) as column:
                self._add_patch(b.inside(ROWS), accumulators, p, column, firsts, 1)
        with w.loop("p", whole_depth, depth) as p, w.loop("column", 0, self.columns, lanes) as column:
            self._add_patch(b, accumulators, p, column, [0], 1)

    def _add_patch(
        self, b: Words, accumulators: View, p: Value, column: Value, firsts: Sequence[Index], vectors: int
    ) -> None:
        """Holds some vectors of each stream's row `p` in registers, while every row of A passes."""
        w, arithmetic, lanes, here = self.w, self.arithmetic, self.lanes, b.at(p, column)
        offsets = range(0, vectors * lanes, lanes)
        patch = [[here.read(first, offset, lanes) for offset in offsets] for first in firsts]
        with w.loop("row", 0, self.rows if self.max_rows > 1 else 1) as row:
            parts, a = [w.variable("part", arithmetic.zeros()) for _ in offsets], self.packed_a.at(row, p)
            for first, ys in zip(firsts, patch, strict=True):
                x = w.let("multiplier", a.read(0, first).splat(lanes))
                for part, y in zip(parts, ys, strict=True):
                    arithmetic.add_product(w, part, x, y)
            there = accumulators.at(row, column)
            for offset, part in zip(offsets, parts, strict=True):
                there.write(0, offset, there.read(0, offset, lanes) + part)

    def _whole_depth(self, b: Words, depth: Value, step: int) -> Value:
        """How much of `depth` can be read in whole steps, unchecked."""
        return self.w.let("whole_depth", b.whole_words(ROWS, depth) // step * step)
