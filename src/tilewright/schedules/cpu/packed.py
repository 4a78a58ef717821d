"""The CPU's general kernel: five loops around a vector microkernel.

The outer two loops are the grid: each task owns a rectangle of the result and packs for itself, so
threads never wait for each other, and the result does not depend on how many there are. In a task,
a block of B stays in the level-2 cache while strips of A pass through level 1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import lcm
from typing import ClassVar, Self

from tilewright.ir.nodes import Kernel
from tilewright.ir.types import I64
from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Problem, Signature
from tilewright.program import Launch, Program
from tilewright.schedules.base import KERNELS_KEPT, MOST_BLOCKS, Schedule
from tilewright.schedules.cpu.common import (
    CYCLES_PER_SECOND,
    LINE_BYTES,
    TASK_CYCLES,
    Tasks,
    finish_rows,
    useful_threads,
)
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.gemm import Gemm, sum_type
from tilewright.schedules.output import Output
from tilewright.target import CpuTarget
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.tiles import View
from tilewright.writer.values import Value, ceil_div, constant, maximum, minimum, select

_PARTIAL_SUM_BYTES = 2 << 20
"""Each thread's room for sums between blocks of K, which bounds a task's area."""
_PACK_CYCLES_PER_BYTE = 1 / 4
"""Between the 0.17 measured from the level-3 cache and the 0.34 from memory."""
_HEIGHTS = 3
"""The microkernel also comes in lower versions, for the last rows of a task."""
_MOST_PACKED_BYTES = 512 << 10


@dataclass(frozen=True)
class Packed(Schedule[CpuTarget]):
    family: ClassVar[str] = "packed"

    rows: int
    vectors: int
    """The microkernel keeps `rows`×`vectors` registers of sums."""
    block_k: int
    panels: int
    """A packed block of B is `block_k` deep, and up to this many microkernels wide."""

    @property
    def grain(self) -> int:
        return self.rows // _HEIGHTS

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        rows, vectors = (6, 2) if target.vector_registers < 32 else (12, 2) if target.vector_bytes == 64 else (6, 4)
        block_k = 256
        yield cls(
            rows,
            vectors,
            block_k,
            max(1, min(target.l2_bytes // 2, _MOST_PACKED_BYTES) // (block_k * vectors * target.vector_bytes)),
        )

    def fault(self, problem: Problem, target: CpuTarget) -> str | None:
        if self.rows % _HEIGHTS or self.vectors % len(problem.bs) or self.block_k % 16:
            return "rows must be a multiple of 3, vectors of the number of products, and block_k of 16"
        return "it would need too many tasks" if self._tasks(problem, target).blocks > MOST_BLOCKS else None

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return self._tasks(problem, target).cycles / CYCLES_PER_SECOND

    def program(self, problem: Problem, target: CpuTarget) -> Program:
        kernel = _kernel(self, problem.signature(alignment_matters=False), target)
        tasks = self._tasks(problem, target)
        arguments = problem.arguments() | {"task_rows": tasks.rows, "task_columns": tasks.columns}
        return Program(problem.slots, (Launch(kernel, tasks.blocks, arguments, tasks.threads),))

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        """The cut into rectangles that should finish first: few enough to pack little, enough to share evenly."""
        m, n, k, size = problem.m, problem.n, problem.k, sum_type(problem.acc).size
        products, lanes = len(problem.bs), target.vector_bytes // size
        width = self.vectors * lanes // products

        def cycles(rows: int, columns: int) -> float:
            multiply = ceil_div(rows, self.grain) * self.grain * columns * products * k / (2 * lanes)
            finish = rows * columns * (4 + problem.epilogue.work) / lanes
            return TASK_CYCLES + multiply + finish + (rows + columns * products) * k * size * _PACK_CYCLES_PER_BYTE

        threads = useful_threads(problem.batches * cycles(m, n), target)
        options = []
        fewest_across = ceil_div(n, self.panels * width)
        for across in range(fewest_across, min(ceil_div(n, width), fewest_across + threads) + 1):
            columns = ceil_div(n, across * width) * width
            tallest = _PARTIAL_SUM_BYTES // (columns * products * size * self.rows) * self.rows
            fewest_down = ceil_div(m, tallest)
            for down in range(fewest_down, min(ceil_div(m, self.rows), fewest_down + threads) + 1):
                rows = ceil_div(m, down * self.grain) * self.grain
                count = problem.batches * ceil_div(m, rows) * ceil_div(n, columns)
                options.append(Tasks.of(rows, columns, count, threads, cycles(rows, columns)))
        return min(options)


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Packed, signature: Signature, target: CpuTarget) -> Kernel:
    return _PackedWriter(schedule, signature, target).kernel()


class _PackedWriter:
    def __init__(self, schedule: Packed, signature: Signature, target: CpuTarget) -> None:
        self.schedule = schedule
        self.w = w = KernelWriter(target)
        self.gemm = Gemm(w, signature, I64)
        acc = self.gemm.acc
        self.lanes = target.vector_bytes // acc.size
        self.line = LINE_BYTES // acc.size
        self.panel_width = schedule.vectors * self.lanes
        """A panel holds this many columns, of all the products side by side."""
        self.width = self.panel_width // len(signature.bs)
        # Transposing works on squares, so a column-major A is packed several strips at a time.
        self.a_rows = lcm(schedule.rows, self.lanes) if signature.a.contiguous_axis == ROWS else schedule.rows
        # A line of padding keeps rows and panels from falling into the same cache sets.
        a_pitch, self.panel_pitch = (schedule.block_k + self.line, schedule.block_k * self.panel_width + self.line)
        self.packed_a = View(w, w.shared("packed_a", acc, self.a_rows * a_pitch), (a_pitch, 1))
        self.packed_b = w.shared("packed_b", acc, schedule.panels * self.panel_pitch)
        self.tile_size = schedule.rows * self.panel_width
        self.sums = w.shared("sums", acc, self.tile_size + _PARTIAL_SUM_BYTES // acc.size)

    def kernel(self) -> Kernel:
        w, gemm, schedule = self.w, self.gemm, self.schedule
        task_rows, task_columns = w.scalar("task_rows", I64), w.scalar("task_columns", I64)
        batch, top, left = gemm.locate(w.block_id, task_rows, task_columns)
        rows = w.let("rows", minimum(task_rows, gemm.m - top))
        columns = w.let("columns", minimum(task_columns, gemm.n - left))
        panels = w.let("panels", ceil_div(columns, self.width))
        output = Output.open(gemm, batch).at(top, left)

        # An empty K still makes one pass, which stores the epilogue of zero.
        with w.loop("block", 0, maximum(gemm.k, 1), schedule.block_k) as k:
            depth = w.let("depth", minimum(gemm.k - k, schedule.block_k))
            last = w.let("last", k + schedule.block_k >= gemm.k)
            w.comment("Pack this block of B as panels, each one microkernel wide.")
            for product, b in enumerate(gemm.bs(batch)):
                self._pack_b(b.at(k, left), product, depth, panels)
            with w.loop("a_top", 0, rows, self.a_rows) as a_top:
                w.comment("Pack the next rows of A.")
                a, a_rows = (gemm.a(batch).at(top + a_top, k), w.let("a_rows", minimum(rows - a_top, self.a_rows)))
                shape = (ceil_div(a_rows, self.schedule.grain) * self.schedule.grain, depth)
                pack(a, self.packed_a.at, shape, self.lanes, 2 * self.lanes, prefetch=False)
                with w.loop("strip", 0, a_rows, schedule.rows) as strip, w.loop("panel", 0, panels) as panel:
                    row, column = w.let("tile_row", a_top + strip), w.let("tile_column", panel * self.width)
                    height = w.let("height", minimum(rows - row, schedule.rows))
                    self._prefetch(a, panel, output.at(row, column), last)
                    # The first tile of `sums` takes finished sums, and so stays in the level-1 cache.
                    kept = w.let("kept", (1 + row // schedule.rows * panels + panel) * self.tile_size)
                    self._microkernel(strip, panel, height, depth, k > 0, kept, select(last, 0, kept))
                    with w.when(last):
                        self._finish(output.at(row, column), height, minimum(columns - column, self.width))

        method = (
            f"Each block makes one task_rows by task_columns rectangle, in steps of {schedule.block_k} along k, "
            f"with a {schedule.rows}x{self.panel_width} microkernel."
        )
        shape_name = f"{schedule.rows}x{self.panel_width}x{schedule.block_k}"
        return w.finish(gemm.name("packed", shape_name), gemm.summary(method))

    def _pack_b(self, b: View, product: int, depth: Value, panels: Value) -> None:
        def place(row: Value, column: Value) -> View:
            panel = self._panel(column // self.width)
            return panel.at(row, column % self.width + product * self.width)

        pack(b, place, (depth, panels * self.width), self.lanes, self.width, prefetch=True)

    def _panel(self, number: Value) -> View:
        return View(self.w, self.packed_b, (self.panel_width, 1), number * self.panel_pitch)

    def _prefetch(self, a: View, panel: Value, output: Output, last: Value) -> None:
        """Asks for what will be needed after this microkernel, so that it arrives during it."""
        rows = self.schedule.rows
        if a.is_contiguous(COLUMNS):
            line = LINE_BYTES // a.buffer.dtype.size
            with self.w.when(panel * line < self.schedule.block_k):
                for row in range(rows):
                    a.prefetch(rows + row, panel * line)
        with self.w.when(last):
            for view in (*output.results, *output.operands.values()):
                if view is not None and view.is_contiguous(COLUMNS) and not view.is_broadcast(ROWS):
                    for row in range(rows):
                        for column in range(0, self.width, LINE_BYTES // view.buffer.dtype.size):
                            view.prefetch(row, column)

    def _microkernel(
        self, strip: Value, panel: Value, height: Value, depth: Value, resume: Value, kept: Value, result: Value
    ) -> None:
        """Multiplies a strip by a panel, adds the sums at `kept` if resuming, and leaves them at `result`."""
        w, lanes = self.w, self.lanes
        a, b = self.packed_a.at(strip, 0), self._panel(panel).at(0, 0)
        earlier, later = (View(w, self.sums, (self.panel_width, 1), at).at(0, 0) for at in (kept, result))
        columns = range(0, self.panel_width, lanes)
        for rows in range(self.schedule.rows, 0, -self.schedule.grain):
            w.comment(f"The microkernel for {rows} rows.")
            with w.when(ceil_div(height, self.schedule.grain).equals(rows // self.schedule.grain)):
                zero = constant(0, self.gemm.acc, lanes)
                sums = {(row, column): w.variable("sum", zero) for row in range(rows) for column in columns}
                with w.loop("p", 0, depth, unroll=4 if rows == self.schedule.rows else 1) as p:
                    right = {column: b.read(p, column, lanes) for column in columns}
                    for row in range(rows):
                        left = w.let("left", a.read(row, p).splat(lanes))
                        for column in columns:
                            w.assign(sums[row, column], w.multiply_add(left, right[column], sums[row, column]))
                with w.when(resume):
                    for place, total in sums.items():
                        w.assign(total, total + earlier.read(*place, lanes))
                for place, total in sums.items():
                    later.write(*place, total)

    def _finish(self, output: Output, rows: Value, columns: Value) -> None:
        self.w.comment("Apply the epilogue, and store.")
        starts = range(0, self.panel_width, self.width)
        sums = [View(self.w, self.sums, (self.panel_width, 1), start) for start in starts]
        finish_rows(output, sums, rows, columns, self.lanes, self.width // self.lanes)
