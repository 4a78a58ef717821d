"""Matrix-vector products, and a few dozen vectors at once. The matrix is read once, in its own order, unpacked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.skinny_kernel import DOT_ROWS, WIDEST_TASK, block_depth, dot_streams, skinny_kernel
from tilewright.schedules.cpu.tasks import launch_tasks

_ROWS = (1, 2, 4, 8, 16, 64)
_EFFICIENCY = 0.78
_PIECE_CYCLES = 160
"""The wait at the start of each contiguous piece of the matrix."""
_STRIDED_SLOWING = 5
"""With no unit stride a patch is one vector, so each multiply-add loads and stores its accumulator."""
_DOTS, _WIDEST_DOTS = (0.86, 4), (0.72, 10)
"""Dot products' efficiency, and the cycles to add up the lanes of one. AVX-512 shuffles on a multiplier's port."""
_START_CYCLES = 2000
"""Among threads, a task's wait for its first lines."""


@dataclass(frozen=True)
class Skinny(Schedule[CpuTarget]):
    family: ClassVar[str] = "skinny"

    rows: int
    """Up to this many vectors share each pass over the matrix."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield cls(next((rows for rows in _ROWS if rows >= problem.widened.m), _ROWS[-1]))

    def split_counts(self, problem: Problem, target: CpuTarget, tuning: bool) -> Iterable[int]:
        usual = costs.split_counts(problem, target)
        if not tuning or problem.widened.m > self.rows:
            return usual
        return sorted({count for each in usual for count in (each // 2, each, each * 2)} - {1})

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        return costs.why_too_many(self.tasks(problem, target)) if self.rows in _ROWS else f"rows must be one of {_ROWS}"

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return self.tasks(problem, target).cycles / costs.CYCLES_PER_SECOND

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        tasks, problem = self.tasks(problem.sample, target), problem.widened
        columns = costs.evenly(problem.n, tasks.columns, self._column_grain(problem, target))
        kernel = skinny_kernel(self.rows, problem.unaligned_signature, target)
        launch_tasks(builder, kernel, problem, target, (self.rows, columns), tasks.threads)

    @staticmethod
    def _column_grain(problem: Problem, target: CpuTarget) -> int:
        lanes = target.vector_bytes // accumulator_type(problem.acc).size
        return lanes if problem.b[0].type.is_k_major else 4 * lanes

    def tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        problem = problem.widened
        arithmetic = Arithmetic.of(problem.signature, target, in_microkernel=False)
        n, rows, lanes = problem.n, min(self.rows, problem.m), arithmetic.lanes
        passes, dots = problem.batches * ceil_div(problem.m, self.rows), problem.b[0].contiguous_axis == ROWS
        grain, step = self._column_grain(problem, target), dot_streams(self.rows, target) if dots else lanes
        per_column, per_task = self._cycles(problem, arithmetic, dots)
        # A comes from memory once; after that from the shared cache, unless it stays in a thread's own.
        a_bytes = rows * problem.k * problem.a[0].dtype.size
        if passes > 1 or a_bytes > target.l2_bytes // 8:
            per_task += a_bytes * costs.CACHE_CYCLES_PER_BYTE
        start = a_bytes * costs.MEMORY_CYCLES_PER_BYTE / 2

        threads = costs.useful_threads(passes * (n * per_column + per_task), target)
        if threads > 1:
            per_task += dots * _START_CYCLES + rows * costs.SHARED_LINE_CYCLES
        columns_that_fit = target.l2_bytes // 8 // (rows * problem.products * arithmetic.acc.size)
        widest = min(WIDEST_TASK, max(1, columns_that_fit // grain) * grain)
        fewest, options = ceil_div(ceil_div(n, widest) * passes, threads), []
        for each in (fewest, 2 * fewest, 3 * fewest, 4 * fewest, 8 * fewest):
            columns = ceil_div(n, each * threads // passes * grain) * grain
            cycles = ceil_div(min(columns, n), step) * step * per_column + per_task
            options.append(Tasks.of(self.rows, columns, 1, passes * ceil_div(n, columns), threads, cycles))
        best = min(options)
        return best._replace(cycles=start + best.cycles)

    def _cycles(self, problem: Problem, arithmetic: Arithmetic, dots: bool) -> tuple[float, float]:
        """For each column of a task, and for the task besides."""
        k, rows, products, b = problem.k, min(self.rows, problem.m), problem.products, problem.b[0]
        multiply = k / (_EFFICIENCY * arithmetic.multiply_adds)
        fetch = k * costs.element_cycles(b)
        vectors_of_a = rows * k / arithmetic.group / arithmetic.lanes
        per_task = costs.TASK_CYCLES + vectors_of_a * costs.PACK_CYCLES[problem.a[0].contiguous_axis]
        if dots:
            blocks = ceil_div(k, block_depth(self.rows, arithmetic) * arithmetic.group)
            efficiency, fold = _WIDEST_DOTS if arithmetic.lanes * arithmetic.acc.size == 64 else _DOTS
            each = k / (efficiency * arithmetic.multiply_adds) + blocks * fold
            multiply = round_up(rows, min(self.rows, DOT_ROWS)) * each
            fetch += costs.piece_cycles(b, _PIECE_CYCLES) / 2
        else:
            # Each patch reads and writes the accumulators, which costs most when they are many or it is narrow.
            slowing = 2 if problem.n < 4 * arithmetic.lanes else 1.1 if rows <= 16 else 1.3
            multiply = (
                rows * multiply * slowing if b.contiguous_axis == COLUMNS else rows * multiply * _STRIDED_SLOWING + k
            )
            per_task += products * k * costs.piece_cycles(b, _PIECE_CYCLES)
        finish = rows * (costs.finish_cycles(problem, arithmetic.lanes) + costs.store_cycles(problem))
        return products * costs.overlapped(multiply, fetch) + finish, per_task
