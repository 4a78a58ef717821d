"""The CPU's general kernel: five loops around a vector microkernel.

The outer two loops are the grid: each task owns a rectangle of the result, so threads never wait for each other. In a
task, a block of B stays in L2 while strips of A pass through L1. Either may be packed, or read where it lies. The
microkernel asks for the next strip and the next block as it goes, so it seldom waits for memory.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import lcm
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED, as_words
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View, transpose
from tilewright.compiler.writer.values import Index, Value, as_value, constant, maximum, minimum, select
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.arithmetic import Accumulators, Arithmetic
from tilewright.schedules.cpu.costs import LINE_BYTES
from tilewright.schedules.cpu.microkernel import Legs, Microkernel
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.cpu.packed_b import InPlaceB, StagedB
from tilewright.schedules.cpu.sweep import Block, Sweep
from tilewright.schedules.cpu.tasks import own_tasks
from tilewright.schedules.gemm import Gemm, Group
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler, WorkTile

ACCUMULATOR_BYTES = 2 << 20
"""Each thread's budget for accumulators between blocks of K, which bounds a task's area."""
WIDEST_HELD_TASK = 1024
"""In columns of all the products together, where finished sums wait for the rest of their rows."""
_STRIP_PITCH, _STRIP_VECTORS = WIDEST_HELD_TASK + 16, 4
DEEPEST_BLOCK = 1024
DEPTH_GRAIN = 16
_RASTER_GROUP = 16
"""Tasks go this far down before across, unless the result is stored by columns. Threads that touch one page of a new
result at once each clear a copy of it."""
_HINT_SPACING = 2
"""A sweep asks for a line once in so many words of K."""
_RESULT_LEGS, _RESULT_LEG_WORDS = 2, 16
"""A tile's results are asked for in so many parts during its last block, if they can be so far apart."""


class Variant(NamedTuple):
    """The fields of a `Packed` that its kernel is written for."""

    rows: int
    vectors: int
    a_in_place: bool
    b_in_place: bool
    streams: int


def grain(rows: int) -> int:
    """The microkernel also comes in lower versions, this far apart, for the last rows of a task."""
    return next(rows // heights for heights in (3, 2, 1) if rows % heights == 0)


def stores_transposed(signature: Signature) -> bool:
    return not (signature.triangular or signature.reduced) and signature.outputs[0].contiguous_axis == ROWS


def finishes_strips(signature: Signature) -> bool:
    """Reducing across a vector's lanes is slow, so a row should come to it once, and not after each sliver."""
    return signature.products == 1 and any(each.reduced and each.reduced.columns for each in signature.reduced)


@lru_cache(KERNELS_KEPT)
def packed_kernel(variant: Variant, signature: Signature, target: CpuTarget) -> Kernel:
    return _PackedWriter(variant, signature, target).kernel()


def _unroll(arithmetic: Arithmetic, target: CpuTarget) -> int:
    """In words of K. Any further, and LLVM hoists so many loads that it spills."""
    return 4 if arithmetic.is_fused and target.vector_bytes > 16 else 2


def _either(condition: Value, then: WorkTile, otherwise: WorkTile) -> WorkTile:
    def each(xs: Iterable[Value], ys: Iterable[Value]) -> list[Value]:
        return [select(condition, x, y) for x, y in zip(xs, ys, strict=True)]

    first, second = then.batch, otherwise.batch
    batch = each(first, second)
    if isinstance(first, Group) and isinstance(second, Group):
        batch = Group(*batch, *each((first.start, first.end), (second.start, second.end)))
    return WorkTile(batch, *each(then[1:], otherwise[1:]))


@dataclass(frozen=True, kw_only=True)
class _StripInPlace(View):
    """Its columns are words. Past the edge it gives the last row again, for results that are not stored."""

    row_starts: tuple[Index, ...]

    @staticmethod
    def of(a: View, rows: int, group: int) -> View:
        w, edge = a.w, a.extents[ROWS]
        assert edge is not None
        lines = replace(a, offset=0)
        first = w.let("first_row", as_value(lines.index(0, 0)))  # It is zero, unless A is gathered.
        starts = (w.let("a_row", lines.index(minimum(edge - 1, row), 0) - first) if row else 0 for row in range(rows))
        return _StripInPlace(w, a.buffer, (a.strides[ROWS], group), a.offset + first, row_starts=tuple(starts))

    def index(self, row: Index, column: Index) -> Index:
        assert isinstance(row, int)
        return self.offset + self.row_starts[row] + column * self.strides[COLUMNS]

    def read(self, row: Index, column: Index, lanes: int = 1) -> Value:
        group = self.strides[COLUMNS]
        assert isinstance(group, int)
        elements = self.w.load(self.buffer, self.index(row, column), lanes * group)
        return elements if group == 1 else self.w.result("word", as_words(elements.type), elements)


class _PackedWriter:
    def __init__(self, variant: Variant, signature: Signature, target: CpuTarget) -> None:
        self.w = w = KernelWriter(target)
        self.gemm, self.arithmetic = gemm, arithmetic = Gemm(w, signature, I64), Arithmetic.of(signature, target)
        rows, vectors, self.a_in_place, b_in_place, self.streams = variant
        acc, self.lanes, self.rows, self.grain = arithmetic.acc, arithmetic.lanes, rows, grain(rows)
        self.task_rows, self.task_columns = w.scalar("task_rows", I64), w.scalar("task_columns", I64)
        block_depth = w.scalar("block_depth", I64)
        self.block_k = w.let("block_k", block_depth * arithmetic.group)
        self.b = InPlaceB(gemm, arithmetic, vectors) if b_in_place else StagedB(gemm, arithmetic, vectors, block_depth)
        self.width, self.tile_width = self.b.width, vectors * self.lanes
        self.vectors, self.unroll = vectors, _unroll(arithmetic, target)
        # A wide sliver in place may be read only once or twice, and then needs lines faster than one in two steps.
        self.b_spacing = 1 if b_in_place and vectors * target.vector_bytes > LINE_BYTES else _HINT_SPACING
        # Transposing works on squares, so it takes several strips at a time: of a column-major A, or of such a result.
        self.group_rows = lcm(rows, self.lanes)
        self.a_rows = self.group_rows if signature.a[0].contiguous_axis == ROWS else rows
        a_pitch = DEEPEST_BLOCK + LINE_BYTES // acc.size  # Padding keeps rows from falling into the same cache sets.
        self.packed_a = View(w, w.shared("packed_a", arithmetic.word, self.a_rows * a_pitch), (a_pitch, 1))
        self.is_transposed, self.tile_size = stores_transposed(signature), rows * self.tile_width
        self.by_strips = finishes_strips(signature)
        whole = rows * _STRIP_PITCH if self.by_strips else self.tile_size
        self.finished_size = self.group_rows * WIDEST_HELD_TASK if self.is_transposed else whole
        """Finished accumulators reuse the start of `accumulators`, which so stays in the cache."""
        self.accumulators = w.shared("accumulators", acc, self.finished_size + ACCUMULATOR_BYTES // acc.size)
        self.name = f"{rows}x{self.tile_width}{'_a' * self.a_in_place}{'_b' * b_in_place}"
        self.name += "_in_place" * (self.a_in_place or b_in_place)

    def kernel(self) -> Kernel:
        w, gemm = self.w, self.gemm
        by_rows = self.is_transposed or gemm.signature.grouped_axis in ("m", "n")
        scheduler = TileScheduler.of(gemm, self.task_rows, self.task_columns, 1 if by_rows else _RASTER_GROUP)
        first, end, run_end = own_tasks(w, scheduler.count(w.scalar("tasks", I64)))
        with w.loop("task", first, end) as task:
            work, next_task = scheduler.tile(task), scheduler.tile(minimum(task + 1, run_end - 1))
            next_task = next_task._replace(k_start=select(task + 1 < run_end, next_task.k_start, gemm.k))
            # An empty K still makes one pass, which stores the epilogue of zero.
            with w.loop("block", work.k_start, maximum(work.k_length, 1), self.block_k) as k:
                with w.when(k > 0):
                    w.call(RETURN_IF_INTERRUPTED)
                last = w.let("last", k + self.block_k >= work.k_length)
                after = _either(last, next_task, work._replace(k_start=k + self.block_k))
                self._block(work._replace(k_start=k), after, last)
        method = (
            "Each block makes tasks_each rectangles of task_rows by task_columns, from each of the runs in turn, in "
            f"steps of block_depth words along k, with a {self.rows}x{self.tile_width} microkernel."
        )
        shape = self.name
        if gemm.signature.triangular:
            shape, method = f"{shape}_lower", f"{method} It skips what lies above the diagonal."
        return w.finish(gemm.name("packed", shape), gemm.summary(method))

    def _block(self, here: WorkTile, after: WorkTile, last: Value) -> None:
        w, gemm, arithmetic = self.w, self.gemm, self.arithmetic
        rows, columns = w.let("rows", here.rows), w.let("columns", here.columns)
        slivers = w.let("slivers", ceil_div(columns, self.width))
        words = ceil_div(minimum(here.k_length - here.k_start, self.block_k), arithmetic.group)
        depth = w.let("depth", round_up(words, self.b.line_words * arithmetic.side))
        output = Output.open(gemm, here.batch).at(here.row, here.column)
        self.b.prepare(here, depth, slivers)

        a_calls, b_calls = slivers * (self.a_rows // self.rows), slivers * ceil_div(rows, self.rows)
        next_bs = self.b.memory(after, self.block_k, self.task_columns)
        needed = maximum(self._memory_of_a(here).legs_needed(a_calls), next_bs[0].legs_needed(b_calls))
        legs = Legs.of(
            w,
            depth,
            maximum(needed, select(last & (depth >= _RESULT_LEGS * _RESULT_LEG_WORDS), constant(_RESULT_LEGS, I64), 1)),
        )
        b_sweeps = [Sweep(block, b_calls * legs.number, legs.words, self.b_spacing) for block in next_bs]

        with w.loop("a_top", 0, rows, self.a_rows) as a_top:
            a_rows = w.let("a_rows", minimum(rows - a_top, self.a_rows))
            a = self._rows_of_a(here._replace(row=here.row + a_top), a_rows, depth)
            below = _either(a_top + a_rows >= rows, after, here._replace(row=here.row + a_top + a_rows))
            sweeps = [Sweep(self._memory_of_a(below), a_calls * legs.number, legs.words, _HINT_SPACING), *b_sweeps]
            with w.loop("strip", 0, a_rows, self.rows) as strip:
                row = w.let("tile_row", a_top + strip)
                height, strip_of_a = w.let("height", minimum(rows - row, self.rows)), a(strip)
                with w.loop("sliver", 0, self._slivers_needed(here, row, slivers)) as sliver:
                    column = w.let("tile_column", sliver * self.width)
                    b, tile = self.b.sliver(here, sliver), output.at(row, column)
                    kept = w.let("kept", self.finished_size + (row // self.rows * slivers + sliver) * self.tile_size)
                    earlier, later = self._tile(kept), self._tile(select(last, self._finished(row, sliver), kept))
                    if self.by_strips:
                        later = replace(later, strides=(select(last, constant(_STRIP_PITCH, I64), self.tile_width), 1))
                    for lower in range(self.rows, 0, -self.grain):
                        w.comment(f"The microkernel for {lower} rows.")
                        with w.when(ceil_div(height, self.grain).equals(lower // self.grain)):
                            microkernel = Microkernel(arithmetic, lower, self.vectors, strip_of_a, b, depth)
                            sums = self._multiply(microkernel, lower, legs, sweeps, tile, last)
                            self._put_away(sums, earlier, later, here.k_start > 0)
                    if not (self.is_transposed or self.by_strips):
                        with w.when(last):
                            self._finish_tile(tile, height, minimum(columns - column, self.width))
                if self.is_transposed:
                    with w.when(last):
                        self._finish_squares(output, row, row + height, (rows, columns))
                elif self.by_strips:
                    with w.when(last):
                        finished = View(w, self.accumulators, (_STRIP_PITCH, 1))
                        output.at(row, 0).finish_rows([finished], height, columns, self.lanes, _STRIP_VECTORS)

    def _memory_of_a(self, work: WorkTile) -> Block:
        return Block(self.gemm.a(work.batch).at(work.row, work.k_start), (self.a_rows, self.block_k))

    def _slivers_needed(self, work: WorkTile, row: Value, slivers: Value) -> Value:
        """By the strip that starts at `row` of the task. In a triangle they end at the diagonal."""
        if not self.gemm.signature.triangular:
            return slivers
        return minimum(slivers, ceil_div(work.row + row + self.rows - work.column, self.width))

    def _rows_of_a(self, work: WorkTile, rows: Value, depth: Value) -> Callable[[Value], View]:
        """Makes them ready. The result gives the strip that starts at one of them."""
        a = self.arithmetic.a(self.gemm, work.batch).at_element(work.row, work.k_start)
        if self.a_in_place:
            return lambda top: _StripInPlace.of(a.view.at(top, 0), self.rows, a.group)
        self.w.comment("Pack the next rows of A.")
        pack(a, self.packed_a.at, (round_up(rows, self.grain), depth), self.lanes, 2 * self.lanes)
        return lambda top: self.packed_a.at(top, 0)

    def _tile(self, start: Index) -> View:
        return View(self.w, self.accumulators, (self.tile_width, 1), start).at(0, 0)

    def _finished(self, row: Value, sliver: Value) -> Index:
        """Where a tile's sums wait for the epilogue. To be transposed, they wait until they fill a square."""
        if self.is_transposed:
            return (sliver * self.group_rows + row % self.group_rows) * self.tile_width
        return sliver * self.tile_width if self.by_strips else 0

    def _multiply(
        self, microkernel: Microkernel, rows: int, legs: Legs, sweeps: list[Sweep], tile: Output, last: Value
    ) -> Accumulators:
        if self.streams > 1:
            return microkernel.streamed(self.streams)
        if rows < self.rows:  # The lower versions run too seldom to repay compiling more.
            return microkernel.swept(legs, sweeps, 2, lambda _: None)

        def prefetch_results(leg: Value) -> None:
            with self.w.when(last & (leg < _RESULT_LEGS)):
                if self.is_transposed:
                    columns = ceil_div(self.width, _RESULT_LEGS)
                    tile.transposed.at(leg * columns, rows - 1).prefetch(columns, 1)
                else:
                    height = ceil_div(rows, _RESULT_LEGS)
                    tile.at(leg * height, 0).prefetch(height, self.width)

        return microkernel.swept(legs, sweeps, self.unroll, prefetch_results)

    def _put_away(self, sums: Accumulators, earlier: View, later: View, has_earlier: Value) -> None:
        with self.w.when(has_earlier):
            for place, total in sums.items():
                self.w.assign(total, total + earlier.read(*place, self.lanes))
        for place, total in sums.items():
            later.write(*place, total)

    def _finish_tile(self, tile: Output, rows: Value, columns: Value) -> None:
        self.w.comment("Apply the epilogue, and store.")
        finished = [self._tile(start) for start in range(0, self.tile_width, self.width)]
        tile.finish_rows(finished, rows, columns, self.lanes, self.width // self.lanes)

    def _finish_squares(self, output: Output, top: Value, bottom: Value, shape: tuple[Value, Value]) -> None:
        """Those that the strip from `top` to `bottom` has completed."""
        w, lanes, (rows, columns) = self.w, self.lanes, shape
        w.comment("The result is stored by columns: transpose each finished square, apply the epilogue, and store.")
        squares = [View(w, w.shared("square", self.gemm.acc, lanes**2), (lanes, 1)) for _ in self.gemm.signature.b]
        end = w.let("finished_rows", select(bottom < rows, bottom // lanes * lanes, rows))
        with w.loop("top", top // lanes * lanes, end, lanes) as row, w.loop("left", 0, columns, lanes) as column:
            finished = self._tile(self._finished(row, column // self.width) + column % self.width)
            for product, square in enumerate(squares):
                sums = [finished.read(each, product * self.width, lanes) for each in range(lanes)]
                for line, vector in enumerate(transpose(w, sums)):
                    square.write(line, 0, vector)
            extents = minimum(columns - column, lanes), minimum(rows - row, lanes)
            output.at(row, column).transposed.finish_rows(squares, *extents, lanes, 1)
