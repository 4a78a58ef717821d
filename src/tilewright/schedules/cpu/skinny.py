"""Matrix-vector products, and a few dozen vectors at once. The matrix is read once, in its own order, unpacked."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Problem
from tilewright.program import Launch
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.common import MEMORY_CYCLES_PER_BYTE, TASK_CYCLES, Tasks, useful_threads
from tilewright.schedules.cpu.schedule import CpuSchedule, slice_counts
from tilewright.schedules.cpu.skinny_kernel import WIDEST_TASK, skinny_kernel
from tilewright.target import CpuTarget
from tilewright.writer.values import ceil_div

_ROWS = (1, 2, 4, 8, 16, 64)
_PIECE_CYCLES = 100


@dataclass(frozen=True)
class Skinny(CpuSchedule):
    family: ClassVar[str] = "skinny"

    rows: int
    """Up to this many vectors share each pass over the matrix."""

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        rows = next((rows for rows in _ROWS if rows >= problem.widened.m), _ROWS[-1])
        yield from (cls(rows, slices=slices) for slices in slice_counts(problem, target))

    def fault(self, problem: Problem, target: CpuTarget) -> str | None:
        return super().fault(problem, target) if self.rows in _ROWS else f"rows must be one of {_ROWS}"

    def launch(self, problem: Problem, target: CpuTarget) -> Launch:
        tasks, problem = self.tasks(problem, target), problem.widened
        kernel = skinny_kernel(self.rows, problem.signature(alignment_matters=False), target)
        return Launch(kernel, tasks.blocks, problem.arguments() | {"task_columns": tasks.columns}, tasks.threads)

    def tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        problem = problem.widened
        arithmetic, k, n, rows = (
            Arithmetic.of(problem, target, may_flip=False),
            problem.k,
            problem.n,
            min(self.rows, problem.m),
        )
        axis, grain = problem.bs[0].contiguous_axis, 16 if problem.bs[0].contiguous_axis == ROWS else 32
        multiply = rows * k / (0.7 * arithmetic.multiply_adds) + 3 * rows + 2 * k * (axis is None)
        fetch = k * problem.bs[0].dtype.size * MEMORY_CYCLES_PER_BYTE
        per_column = len(problem.bs) * (max(multiply, fetch) + 0.25 * min(multiply, fetch))
        per_column += rows * (4 + problem.epilogue.work) / arithmetic.lanes + rows * (
            problem.outputs[0].contiguous_axis != COLUMNS
        )
        # Contiguous rows are cut into a piece for each task, and each piece starts with a wait for memory.
        per_task = (
            TASK_CYCLES
            + rows * k * problem.a.dtype.size * MEMORY_CYCLES_PER_BYTE / 2
            + k * _PIECE_CYCLES * (axis != ROWS)
        )
        passes = problem.batches * ceil_div(problem.m, self.rows)
        threads = useful_threads(passes * (n * per_column + per_task), target)
        fewest, options = ceil_div(ceil_div(n, WIDEST_TASK // grain * grain) * passes, threads), []
        for each in (fewest, 2 * fewest, 4 * fewest, 8 * fewest):
            columns = ceil_div(n, each * threads // passes * grain) * grain
            cycles = min(columns, n) * per_column + per_task
            options.append(Tasks.of(self.rows, columns, 1, passes * ceil_div(n, columns), threads, cycles))
        return min(options)
