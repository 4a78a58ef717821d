"""The CPU's general kernel: five loops around a vector microkernel.

The outer two loops are the grid: each task owns a rectangle of the result, so threads never wait for each other. In a
task, a block of B stays in L2 while strips of A pass through L1. The task packs that block for itself, unless it reads
B's panels in place. The microkernel asks for the next strip and the next block as it goes, and so seldom waits.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import lcm

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.layout import ROWS
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join, maximum, minimum, select
from tilewright.gemm.panels import PANEL_ROWS, word_length
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.arithmetic import Accumulators, Arithmetic
from tilewright.schedules.cpu.costs import LINE_BYTES
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.cpu.panels import Panels, read_line
from tilewright.schedules.cpu.prefetcher import Prefetcher
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler, TriangleScheduler, WorkTile

ACCUMULATOR_BYTES = 2 << 20
"""Each thread's budget for accumulators between blocks of K, which bounds a task's area."""
PACKED_B_BYTES = 512 << 10
DEEPEST_BLOCK = 512
DEPTH_GRAIN = 16
_RASTER_GROUP = 16
"""Tasks go this far down before across. Threads that touch one page of a new result at once each clear a copy of it."""
_STRIDE = 16
"""The microkernel takes this many words of K between prefetches."""


def grain(rows: int) -> int:
    """The microkernel also comes in lower versions, this far apart, for the last rows of a task."""
    return next(rows // heights for heights in (3, 2, 1) if rows % heights == 0)


@lru_cache(KERNELS_KEPT)
def packed_kernel(rows: int, vectors: int, in_place: bool, signature: Signature, target: CpuTarget) -> Kernel:
    return _PackedWriter(rows, vectors, in_place, signature, target).kernel()


def _either(condition: Value, then: WorkTile, otherwise: WorkTile) -> WorkTile:
    batch = [select(condition, x, y) for x, y in zip(then.batch, otherwise.batch, strict=True)]
    return WorkTile(batch, *(select(condition, x, y) for x, y in zip(then[1:], otherwise[1:], strict=True)))


class _PackedWriter:
    def __init__(self, rows: int, vectors: int, in_place: bool, signature: Signature, target: CpuTarget) -> None:
        self.w = w = KernelWriter(target)
        self.gemm, self.arithmetic = Gemm(w, signature, I64), Arithmetic.of(signature, target)
        acc, self.lanes = self.arithmetic.acc, self.arithmetic.lanes
        self.rows, self.grain, self.panel_width = rows, grain(rows), vectors * self.lanes
        """A panel holds this many columns, of all the products side by side."""
        self.width = self.panel_width // signature.products
        self.in_place = in_place
        self.line_words = word_length(signature.b[0].dtype) // self.arithmetic.group if signature.in_panels else 1
        """How many of the microkernel's words one of B's decodes to."""
        self.task_rows, self.task_columns = w.scalar("task_rows", I64), w.scalar("task_columns", I64)
        self.block_depth = w.scalar("block_depth", I64)
        self.block_k = w.let("block_k", self.block_depth * self.arithmetic.group)
        # Transposing works on squares, so a column-major A is packed several strips at a time.
        self.a_rows = lcm(rows, self.lanes) if signature.a[0].contiguous_axis == ROWS else rows
        # Padding keeps rows and panels from falling into the same cache sets. A panel's holds its first accumulators.
        a_pitch = DEEPEST_BLOCK + LINE_BYTES // acc.size
        self.panel_pitch = w.let("panel_pitch", (self.block_depth + 1) * self.panel_width)
        self.packed_a = View(w, w.shared("packed_a", self.arithmetic.word, self.a_rows * a_pitch), (a_pitch, 1))
        self.packed_b = w.shared(
            "packed_b", self.arithmetic.word, PACKED_B_BYTES // acc.size * (DEPTH_GRAIN + 1) // DEPTH_GRAIN
        )
        self.tile_size = rows * self.panel_width
        self.accumulators = w.shared("accumulators", acc, self.tile_size + ACCUMULATOR_BYTES // acc.size)

    def kernel(self) -> Kernel:
        w, gemm = self.w, self.gemm
        tasks, tasks_each = w.scalar("tasks", I64), w.scalar("tasks_each", I64)
        end = w.let("end", minimum((w.block_id + 1) * tasks_each, tasks))
        tiling = TriangleScheduler if gemm.signature.triangular else TileScheduler
        scheduler = tiling(gemm, self.task_rows, self.task_columns, _RASTER_GROUP)
        with w.loop("task", w.block_id * tasks_each, end) as task:
            work, next_task = scheduler.tile(task), scheduler.tile(minimum(task + 1, end - 1))
            next_task = next_task._replace(k_start=select(task + 1 < end, next_task.k_start, gemm.k))
            # An empty K still makes one pass, which stores the epilogue of zero.
            with w.loop("block", work.k_start, maximum(work.k_length, 1), self.block_k) as k:
                with w.when(k > 0):
                    w.call(RETURN_IF_INTERRUPTED)
                last = w.let("last", k + self.block_k >= gemm.k)
                after = _either(last, next_task, work._replace(k_start=k + self.block_k))
                self._block(work._replace(k_start=k), after, last)
        method = (
            "Each block makes tasks_each rectangles of task_rows by task_columns, in steps of block_depth words "
            f"along k, with a {self.rows}x{self.panel_width} microkernel."
        )
        shape = f"{self.rows}x{self.panel_width}{'_in_place' if self.in_place else ''}"
        if gemm.signature.triangular:
            shape, method = f"{shape}_lower", f"{method} It skips what lies above the diagonal."
        return w.finish(gemm.name("packed", shape), gemm.summary(method))

    def _block(self, here: WorkTile, after: WorkTile, last: Value) -> None:
        w, gemm, arithmetic = self.w, self.gemm, self.arithmetic
        rows, columns = w.let("rows", here.rows), w.let("columns", here.columns)
        panels = w.let("panels", ceil_div(columns, self.width))
        words = ceil_div(minimum(gemm.k - here.k_start, self.block_k), arithmetic.group)
        depth = w.let("depth", round_up(words, self.line_words * arithmetic.side))
        strides = w.let("strides", depth // _STRIDE)
        output = Output.open(gemm, here.batch).at(here.row, here.column)

        if not self.in_place:
            w.comment("Pack this block of B as panels, each one microkernel wide.")
            self._pack_b(here, depth, panels)
        next_bs = self._prefetchers_of_b(after, (rows + self.grain - 1) // self.rows * panels * strides)
        with w.loop("a_top", 0, rows, self.a_rows) as a_top:
            w.comment("Pack the next rows of A.")
            a_rows = w.let("a_rows", minimum(rows - a_top, self.a_rows))
            a = arithmetic.a(gemm, here.batch).at_element(here.row + a_top, here.k_start)
            pack(a, self.packed_a.at, (ceil_div(a_rows, self.grain) * self.grain, depth), self.lanes, 2 * self.lanes)
            below = _either(a_top + a_rows >= rows, after, here._replace(row=here.row + a_top + a_rows))
            steps = ceil_div(a_rows, self.rows) * panels * strides
            next_a = Prefetcher(gemm.a(below.batch).at(below.row, below.k_start), (self.a_rows, self.block_k), steps)
            with (
                w.loop("strip", 0, a_rows, self.rows) as strip,
                w.loop("panel", 0, self._panels_needed(here, a_top + strip, panels)) as panel,
            ):
                row, column = w.let("tile_row", a_top + strip), w.let("tile_column", panel * self.width)
                height, tile = w.let("height", minimum(rows - row, self.rows)), output.at(row, column)
                # The first tile of `accumulators` takes finished accumulators, and so stays in L1.
                kept = w.let("kept", (1 + row // self.rows * panels + panel) * self.tile_size)
                earlier, later = self._tile(kept), self._tile(select(last, 0, kept))
                b = self._lines(here, column) if self.in_place else self._panel(panel).at(0, 0)
                for lower in range(self.rows, 0, -self.grain):
                    w.comment(f"The microkernel for {lower} rows.")
                    with w.when(ceil_div(height, self.grain).equals(lower // self.grain)):
                        accumulators = self._multiply(lower, strip, b, depth, [next_a, *next_bs], tile, last)
                        with w.when(here.k_start > 0):
                            for place, total in accumulators.items():
                                w.assign(total, total + earlier.read(*place, self.lanes))
                        for place, total in accumulators.items():
                            later.write(*place, total)
                with w.when(last):
                    w.comment("Apply the epilogue, and store.")
                    finished = [self._tile(start) for start in range(0, self.panel_width, self.width)]
                    width = minimum(columns - column, self.width)
                    tile.finish_rows(finished, height, width, self.lanes, self.width // self.lanes)

    def _panels_needed(self, work: WorkTile, row: Value, panels: Value) -> Value:
        """By the strip that starts at `row` of the task. In a triangle they end at the diagonal."""
        if not self.gemm.signature.triangular:
            return panels
        return minimum(panels, ceil_div(work.row + row + self.rows - work.column, self.width))

    def _tile(self, start: Index) -> View:
        return View(self.w, self.accumulators, (self.panel_width, 1), start).at(0, 0)

    def _panel(self, number: Value) -> View:
        """Row -1 has what its accumulators start from, if that is not zero."""
        return View(self.w, self.packed_b, (self.panel_width, 1), number * self.panel_pitch + self.panel_width)

    def _panels_of_b(self, work: WorkTile) -> list[Panels]:
        return [Panels.open(self.gemm, b, work.batch, self.arithmetic.compute[1]) for b in self.gemm.signature.b]

    def _lines(self, work: WorkTile, column: Value) -> list[Input]:
        """Where each of the microkernel's vectors is, in a B that came in panels."""
        offsets = range(0, self.width, self.lanes)
        return [b.lines(work.k_start, work.column + column + at) for b in self._panels_of_b(work) for at in offsets]

    def _read_line(self, vectors: list[Input], line: Value) -> Iterator[Sequence[Value]]:
        """The microkernel's vectors, for each word of K that the line decodes to."""
        return zip(*(read_line(each, line, self.lanes, self.arithmetic.group) for each in vectors), strict=True)

    def _prefetchers_of_b(self, work: WorkTile, steps: Value) -> list[Prefetcher]:
        if self.gemm.signature.in_panels:
            shape = ceil_div(self.task_columns, PANEL_ROWS), self.block_k * PANEL_ROWS
            return [Prefetcher(b.runs(work.k_start, work.column), shape, steps) for b in self._panels_of_b(work)]
        shape = self.block_k, self.task_columns
        return [Prefetcher(b.at(work.k_start, work.column), shape, steps) for b in self.gemm.bs(work.batch)]

    def _pack_b(self, work: WorkTile, depth: Value, panels: Value) -> None:
        w, arithmetic, lanes = self.w, self.arithmetic, self.lanes
        if self.gemm.signature.in_panels:
            with w.loop("panel", 0, panels) as number:
                vectors, panel = self._lines(work, number * self.width), self._panel(number).at(0, 0)
                with w.loop("line", 0, depth // self.line_words) as line:
                    for word, decoded in enumerate(self._read_line(vectors, line)):
                        for place, vector in enumerate(decoded):
                            panel.write(line * self.line_words + word, place * lanes, vector)
        else:
            for product, b in enumerate(arithmetic.bs(self.gemm, work.batch)):

                def home(row: Value, column: Value, start: int = product * self.width) -> View:
                    return self._panel(column // self.width).at(row, start + column % self.width)

                pack(b.at_element(work.k_start, work.column), home, (depth, panels * self.width), lanes, self.width)
        if arithmetic.side > 1:
            w.comment("Turn each pair of lines into the squares that the instruction takes.")
            with w.loop("panel", 0, panels) as number, w.loop("p", 0, depth, arithmetic.side) as p:
                pair, columns = self._panel(number).at(p, 0), range(0, self.panel_width, lanes)
                lines = [[pair.read(line, column, lanes) for column in columns] for line in range(arithmetic.side)]
                for row, squares in enumerate(arithmetic.squares(w, lines)):
                    pair.write(row, 0, join(squares))
        if arithmetic.flips_a:
            w.comment("A is packed with its top bits flipped. Accumulators start from minus what that adds.")
            with w.loop("panel", 0, panels) as number:
                panel = self._panel(number).at(0, 0)
                excesses = {
                    column: w.variable("excess", arithmetic.zeros()) for column in range(0, self.panel_width, lanes)
                }
                with w.loop("p", 0, depth) as p:
                    for column, excess in excesses.items():
                        arithmetic.add_product(w, excess, arithmetic.zeros_of_a(), panel.read(p, column, lanes))
                for column, excess in excesses.items():
                    panel.write(-1, column, -excess)

    def _multiply(
        self,
        rows: int,
        strip: Value,
        b: View | list[Input],
        depth: Value,
        ahead: list[Prefetcher],
        tile: Output,
        last: Value,
    ) -> Accumulators:
        """The accumulators of a strip by a panel, in registers."""
        w, arithmetic, lanes = self.w, self.arithmetic, self.lanes
        a, columns = self.packed_a.at(strip, 0), range(0, self.panel_width, lanes)
        starts, excesses = dict.fromkeys(columns, arithmetic.zeros()), {}
        if arithmetic.flips_a and isinstance(b, View):
            starts = {column: b.read(-1, column, lanes) for column in columns}
        elif arithmetic.flips_a:
            w.comment("A is packed with its top bits flipped. One more row of accumulators sums what that adds.")
            excesses = {column: w.variable("excess", arithmetic.zeros()) for column in columns}
        accumulators = {(row, column): w.variable("acc", starts[column]) for row in range(rows) for column in columns}

        def step(a: View, rights: Sequence[Sequence[Value]]) -> None:
            arithmetic.add_products(w, accumulators, a, rights)
            for column, excess in excesses.items():
                arithmetic.add_product(w, excess, arithmetic.zeros_of_a(), rights[0][column // lanes])

        def steps(first: Index, count: Index, unroll: int) -> None:
            words, side = 1 if isinstance(b, View) else self.line_words, arithmetic.side
            a_part = a.at(0, first)
            b_part = b.at(first, 0) if isinstance(b, View) else [each.at(first // words, 0) for each in b]
            with w.loop("p", 0, count // words, side, unroll=max(1, unroll // (words * side))) as p:
                lines = [p + line for line in range(side)]
                if isinstance(b_part, View):
                    step(a_part.at(0, p), [[b_part.read(line, column, lanes) for column in columns] for line in lines])
                else:
                    for word, rights in enumerate(zip(*(self._read_line(b_part, line) for line in lines), strict=True)):
                        step(a_part.at(0, p * words + word), arithmetic.squares(w, rights))

        done: Index = 0
        if rows == self.rows:  # The lower versions run too seldom to repay compiling this.
            done = w.let("whole_strides", depth // _STRIDE * _STRIDE)
            results_ahead = w.let("results_ahead", select(last, constant(rows // self.grain * _STRIDE, I64), 0))
            with w.loop("stride", 0, done, _STRIDE) as first:
                for prefetcher in ahead:
                    prefetcher.step()
                with w.when(first < results_ahead):
                    tile.at(first // _STRIDE * self.grain, 0).prefetch(self.grain, self.width)
                steps(first, _STRIDE, 4 if arithmetic.is_fused else 1)
        steps(done, depth - done, 1)
        arithmetic.restore_rows(w, accumulators)
        for (_, column), total in accumulators.items() if excesses else ():
            w.assign(total, total - excesses[column])
        return accumulators
