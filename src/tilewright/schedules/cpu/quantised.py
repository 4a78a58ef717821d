"""The CPU's two schedules for quantised weights: the sizes of their patches and tasks, and what they cost."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.problem import Problem
from tilewright.gemm.quantised.format import CHUNK, PANEL_ROWS
from tilewright.schedules.base import Schedule, Summation, why_not_sizes
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.dots import Dots, FloatDots
from tilewright.schedules.cpu.records import Records
from tilewright.schedules.cpu.staged_kernel import TALLEST_TASK, WIDEST_TASK, staged_kernel
from tilewright.schedules.cpu.streaming_kernel import streaming_kernel
from tilewright.schedules.cpu.tasks import launch_tasks
from tilewright.schedules.reduction.launches import within_budget
from tilewright.schedules.reduction.state import Cell

_TASKS_A_THREAD = (1, 2, 4, 8)
_STREAMING_EFFICIENCY, _STAGED_EFFICIENCY = 0.9, 0.97
_STAGE_BYTES = 24 << 10
"""It leaves a quarter of the smallest L1 to the records that pass through."""


@dataclass(frozen=True)
class _OnRecords(Schedule[CpuTarget]):
    """One launch rewrites A as records. In the next, each task takes some strips of them over some panels."""

    rows: int
    vectors: int
    """Each decoded vector of weights meets this many rows of A at a time, and each element of A this many vectors."""

    @abstractmethod
    def _records(self, problem: Problem, target: CpuTarget) -> Records: ...

    @abstractmethod
    def _kernel(self, problem: Problem, target: CpuTarget) -> Kernel: ...

    @abstractmethod
    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks: ...

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if reason := why_not_sizes(self, *vars(self)):
            return reason
        if problem.quantisation is None:
            return "B must be quantised, in groups along K"
        if PANEL_ROWS * F32.size % (self.vectors * target.vector_bytes) or self.rows > target.vector_registers:
            return f"its vectors must divide a panel's {PANEL_ROWS} rows, and its sums fit the registers"
        return costs.why_too_many(self._tasks(problem, target))

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        cycles = self._records(problem, target).cycles(problem, self.rows) + self._tasks(problem, target).cycles
        return cycles / costs.CYCLES_PER_SECOND

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        tasks, kernel = self._tasks(problem.sample, target), self._kernel(problem, target)
        shape = costs.evenly(problem.m, tasks.rows, self.rows), tasks.columns
        for piece in within_budget(problem, target, Cell(*shape)):  # Each has its own records.
            with builder.scope():
                records = self._records(piece, target).launch(builder, piece, self.rows)
                launch_tasks(builder, kernel, piece, target, shape, tasks.threads, **records)

    def _shared_out(
        self, problem: Problem, target: CpuTarget, largest: tuple[int, int], chunk_cycles: Callable[[int], float]
    ) -> Tasks:
        """`largest` bounds a task's rows and columns. The cycles are for one vector of weights, by a task's strips."""
        assert problem.quantisation
        records, k, panels = self._records(problem, target), problem.k, ceil_div(problem.n, PANEL_ROWS)
        rows = costs.evenly(problem.m, max(1, largest[0] // self.rows) * self.rows, self.rows)
        multiply = ceil_div(k, CHUNK) * PANEL_ROWS // records.lanes * chunk_cycles(rows // self.rows)
        fetch = problem.quantisation.matrix_words(PANEL_ROWS, k) * F32.size * costs.MEMORY_CYCLES_PER_BYTE
        finish = rows * PANEL_ROWS * (costs.finish_cycles(problem, records.lanes) + costs.store_cycles(problem))
        per_panel = problem.products * costs.overlapped(multiply, fetch) + finish
        per_task = costs.TASK_CYCLES + rows * records.row_words(k) * F32.size * costs.CACHE_CYCLES_PER_BYTE

        passes, options = problem.batches * ceil_div(problem.m, rows), []
        threads = costs.useful_threads(passes * (panels * per_panel + per_task), target)
        for tasks_each in _TASKS_A_THREAD:
            own = min(ceil_div(panels, ceil_div(tasks_each * threads, passes)), ceil_div(largest[1], PANEL_ROWS))
            blocks = passes * ceil_div(panels, own)
            options.append(Tasks.of(rows, own * PANEL_ROWS, 1, blocks, threads, own * per_panel + per_task))
        return min(options)


@dataclass(frozen=True)
class Streaming(_OnRecords):
    """Decodes in registers, again for each strip. It suits a few rows, or any number in int8."""

    family: ClassVar[str] = "streaming"

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        heights = (1, 2, 4) if target.vector_registers < 32 else (1, 2, 4, 8)
        yield from (cls(rows, _vectors(rows + 2, target)) for rows in heights if rows < 2 * problem.m)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        heights = (3, 6, 8) if target.vector_registers < 32 else (3, 6, 12)
        yield from (cls(rows, _vectors(rows + 2, target)) for rows in heights if rows <= problem.m)

    def summation(self, problem: Problem, target: CpuTarget) -> Summation:
        return Summation(self.family)

    def _records(self, problem: Problem, target: CpuTarget) -> Dots:
        assert problem.quantisation
        return Dots.of(problem.quantisation, problem.precision, target)

    def _kernel(self, problem: Problem, target: CpuTarget) -> Kernel:
        return streaming_kernel(self.rows, self.vectors, self._records(problem, target), problem.unaligned_signature)

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        """As tall as keeps their whole rows of records in L2, beside a panel."""
        dots, rate = self._records(problem, target), costs.vector_instructions_per_cycle(target)
        decoding, each_row = dots.instructions()
        strip_cycles = (
            decoding / rate + self.rows * max(each_row / rate, dots.multiplications / 2) / _STREAMING_EFFICIENCY
        )
        tallest = target.l2_bytes // 2 // (dots.row_words(problem.k) * F32.size)
        return self._shared_out(problem, target, (tallest, problem.n), lambda strips: strips * strip_cycles)


@dataclass(frozen=True)
class Staged(_OnRecords):
    """Decodes into L1, once for a task. It suits many rows in f32."""

    family: ClassVar[str] = "staged"
    order_fields: ClassVar[Mapping[str, object]] = {"block_k": CHUNK}

    block_k: int

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        for rows in (12, 8) if target.vector_bytes == 64 else (6,):
            vectors = _vectors(rows + 1, target)
            yield cls(rows, vectors, _STAGE_BYTES // (vectors * target.vector_bytes * CHUNK) * CHUNK)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield from (cls(each.rows, each.vectors, k) for each in cls.configs(problem, target) for k in (128, 256))

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        reason = super().why_invalid(problem, target)
        return reason or (f"block_k must be a multiple of {CHUNK}" if self.block_k % CHUNK else None)

    def summation(self, problem: Problem, target: CpuTarget) -> Summation:
        return Summation(self.family, range(self.block_k, problem.k, self.block_k))

    def _records(self, problem: Problem, target: CpuTarget) -> Records:
        return Records(target)

    def _kernel(self, problem: Problem, target: CpuTarget) -> Kernel:
        return staged_kernel(self.rows, self.vectors, self.block_k, problem.unaligned_signature, target)

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        """As tall as keeps a block of their records in L2, beside their totals."""
        assert problem.quantisation
        decoding, each_row = FloatDots(target, problem.quantisation).instructions()
        staging = (decoding + 3 * CHUNK) / costs.vector_instructions_per_cycle(target)  # It scales and stores too.
        strip_cycles = self.rows * each_row / 2 / _STAGED_EFFICIENCY
        tallest = min(TALLEST_TASK, target.l2_bytes * 2 // 5 // (self.block_k * F32.size))
        widest = min(WIDEST_TASK, target.l2_bytes // 7 // (max(1, tallest) * F32.size * PANEL_ROWS) * PANEL_ROWS)
        largest = tallest, max(PANEL_ROWS, widest)
        return self._shared_out(problem, target, largest, lambda strips: staging + strips * strip_cycles)


def _vectors(registers_each: int, target: CpuTarget) -> int:
    """As many of a panel's as fit the registers."""
    fitting = (vectors for vectors in (8, 4, 2) if vectors * registers_each <= target.vector_registers)
    return min(PANEL_ROWS * F32.size // target.vector_bytes, next(fitting, 1))
