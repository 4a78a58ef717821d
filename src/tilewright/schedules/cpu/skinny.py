"""Matrix-vector products, and a few vectors at once. The matrix is read once, in its own order, unpacked."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Self

from tilewright.ir.nodes import Kernel
from tilewright.ir.types import I64
from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Problem, Signature
from tilewright.program import Launch, Program
from tilewright.schedules.base import KERNELS_KEPT, MOST_BLOCKS, Schedule
from tilewright.schedules.cpu.common import CYCLES_PER_SECOND, TASK_CYCLES, Tasks, finish_rows, useful_threads
from tilewright.schedules.gemm import Gemm, sum_type
from tilewright.schedules.output import Output
from tilewright.target import CpuTarget
from tilewright.writer.convert import convert
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.tiles import View
from tilewright.writer.values import Index, Value, ceil_div, constant, minimum

_WIDEST_TASK = 4096
_TASK_GRAIN = 16
_REGISTERS = 8
"""Each inner loop keeps this many vectors live, shared between rows of A and streams through B."""
_STREAM_CYCLES_PER_BYTE = 1 / 5
_PIECE_CYCLES = 160


@dataclass(frozen=True)
class Skinny(Schedule[CpuTarget]):
    family: ClassVar[str] = "skinny"

    rows: int
    """How many vectors share each pass over the matrix."""

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield from (cls(1), cls(2), cls(4))

    def fault(self, problem: Problem, target: CpuTarget) -> str | None:
        if self.rows not in (1, 2, 4):
            return "rows must be 1, 2 or 4"
        return "it would need too many tasks" if problem.batches * problem.m * problem.n > MOST_BLOCKS else None

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return self._tasks(problem.widened, target).cycles / CYCLES_PER_SECOND

    def program(self, problem: Problem, target: CpuTarget) -> Program:
        problem = problem.widened
        *_, columns, count, threads = self._tasks(problem, target)
        kernel = _kernel(self, problem.signature(alignment_matters=False), target)
        return Program(
            problem.slots, (Launch(kernel, count, problem.arguments() | {"task_columns": columns}, threads),)
        )

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        size = sum_type(problem.acc).size
        per_byte = max(_STREAM_CYCLES_PER_BYTE, self.rows / target.vector_bytes) + self.rows / 1000
        per_column = len(problem.bs) * (problem.k * size * per_byte + 2 * self.rows)
        passes = problem.batches * ceil_div(problem.m, self.rows)
        threads = useful_threads(passes * (problem.n * per_column + TASK_CYCLES), target)
        # Contiguous rows are cut into a piece for each task, and each piece starts with a wait for memory.
        waits = problem.k * _PIECE_CYCLES * (problem.bs[0].contiguous_axis != ROWS)
        fewest, options = ceil_div(ceil_div(problem.n, _WIDEST_TASK) * passes, threads), []
        for each in (fewest, 2 * fewest, 4 * fewest, 8 * fewest):
            columns = ceil_div(problem.n, each * threads // passes * _TASK_GRAIN) * _TASK_GRAIN
            count = passes * ceil_div(problem.n, columns)
            cycles = min(columns, problem.n) * per_column + TASK_CYCLES
            options.append(Tasks.of(self.rows, columns, count, threads, cycles, waits))
        return min(options)


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Skinny, signature: Signature, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    gemm = Gemm(w, signature, I64)
    lanes, task_columns = target.vector_bytes // gemm.acc.size, w.scalar("task_columns", I64)
    batch, top, left = gemm.locate(w.block_id, schedule.rows, task_columns)
    rows = w.let("rows", minimum(gemm.m - top, schedule.rows))
    columns = w.let("columns", minimum(gemm.n - left, task_columns))
    w.comment("Past the edge, take the last row again: those results are not stored.")
    vectors = [gemm.a(batch).inside(ROWS).at(top + minimum(rows - 1, row), 0) for row in range(schedule.rows)]

    sums = []
    for b in gemm.bs(batch):
        pitch = _WIDEST_TASK + _TASK_GRAIN
        sums.append(View(w, w.shared("sums", gemm.acc, schedule.rows * pitch), (pitch, 1)))
        with w.loop("column", 0, columns, lanes) as column:
            for row in range(schedule.rows):
                sums[-1].write(row, column, constant(0, gemm.acc, lanes))
        multiply = _dot_columns if b.is_contiguous(ROWS) and not b.is_contiguous(COLUMNS) else _add_rows
        multiply(gemm, vectors, b.at(0, left), sums[-1], columns, lanes)

    w.comment("Apply the epilogue, and store.")
    finish_rows(Output.open(gemm, batch).at(top, left), sums, rows, columns, lanes, 1)
    method = f"Each block makes {schedule.rows} by task_columns results, reading its part of the matrix once."
    return w.finish(gemm.name("skinny", str(schedule.rows)), gemm.summary(method))


def _read(gemm: Gemm, view: View, row: Index, column: Index, lanes: int) -> Value:
    w = gemm.w
    return w.let("widened", convert(w, w.let("raw", view.read(row, column, lanes)), gemm.acc))


def _dot_columns(gemm: Gemm, vectors: list[View], b: View, sums: View, columns: Value, lanes: int) -> None:
    w, streams = gemm.w, _REGISTERS // len(vectors)
    w.comment(f"The columns of {b.buffer.name} are contiguous: take dot products with {streams} at a time.")
    whole = w.let("whole_k", gemm.k // lanes * lanes)
    with w.loop("column", 0, columns, streams) as column:
        lines = [b.transposed.inside(ROWS).at(minimum(column + line, columns - 1), 0) for line in range(streams)]
        totals = [[w.variable("total", constant(0, gemm.acc, lanes)) for _ in lines] for _ in vectors]
        for first, last, unchecked in ((0, whole, (COLUMNS,)), (whole, gemm.k, ())):
            with w.loop("p", first, last, lanes) as p:
                xs = [_read(gemm, vector.inside(*unchecked), 0, p, lanes) for vector in vectors]
                for place, line in enumerate(lines):
                    y = _read(gemm, line.inside(*unchecked), 0, p, lanes)
                    for x, row_totals in zip(xs, totals, strict=True):
                        w.assign(row_totals[place], w.multiply_add(x, y, row_totals[place]))
        for row, row_totals in enumerate(totals):
            for place, total in enumerate(row_totals):
                while total.lanes > 1:
                    total = w.let("folded", total[: total.lanes // 2] + total[total.lanes // 2 :])
                sums.write(row, column + place, total)


def _add_rows(gemm: Gemm, vectors: list[View], b: View, sums: View, columns: Value, lanes: int) -> None:
    w, streams = gemm.w, _REGISTERS // len(vectors) if b.is_contiguous(COLUMNS) else 1
    w.comment(f"Add multiples of the rows of {b.buffer.name}, {streams} at a time.")
    whole_k, whole = (w.let("whole_k", gemm.k // streams * streams), w.let("whole_columns", columns // lanes * lanes))
    for first_k, last_k, depth in ((0, whole_k, streams), (whole_k, gemm.k, 1)):
        with w.loop("p", first_k, last_k, depth) as p:
            factors = [
                [
                    w.let("factor", _read(gemm, vector.inside(COLUMNS), 0, p + line, 1).splat(lanes))
                    for line in range(depth)
                ]
                for vector in vectors
            ]
            for first, last, unchecked in ((0, whole, (ROWS, COLUMNS)), (whole, columns, (ROWS,))):
                with w.loop("column", first, last, lanes) as column:
                    ys = [_read(gemm, b.inside(*unchecked), p + line, column, lanes) for line in range(depth)]
                    for row, xs in enumerate(factors):
                        part = xs[0] * ys[0]
                        for x, y in zip(xs[1:], ys[1:], strict=True):
                            part = w.multiply_add(x, y, part)
                        sums.write(row, column, sums.read(row, column, lanes) + part)
