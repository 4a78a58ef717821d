"""The CPU's general schedule: the sizes of its microkernel, blocks and tasks, and what they cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Matrix, Problem
from tilewright.program import Launch
from tilewright.schedules.base import size_fault
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.common import MEMORY_CYCLES_PER_BYTE, TASK_CYCLES, Tasks, useful_threads
from tilewright.schedules.cpu.packed_kernel import (
    DEEPEST_BLOCK,
    DEPTH_GRAIN,
    PACKED_B_BYTES,
    PARTIAL_SUM_BYTES,
    grain,
    packed_kernel,
)
from tilewright.schedules.cpu.schedule import CpuSchedule, slice_counts
from tilewright.target import CpuTarget
from tilewright.writer.values import ceil_div

_USUAL_BLOCK_K = 256
_BLOCKS_A_THREAD = 16


@dataclass(frozen=True)
class Packed(CpuSchedule):
    family: ClassVar[str] = "packed"

    rows: int
    vectors: int
    """The microkernel keeps `rows`×`vectors` registers of sums."""
    block_k: int
    """The most words of K that are packed at a time."""

    @classmethod
    def candidates(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *_ = _microkernels(target)
        yield from (cls(*usual, _USUAL_BLOCK_K, slices=slices) for slices in slice_counts(problem, target))

    @classmethod
    def rarities(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *others = _microkernels(target)
        yield from (cls(*usual, block_k) for block_k in (64, 128, DEEPEST_BLOCK) if block_k // 2 < problem.k)
        yield from (cls(*other, _USUAL_BLOCK_K) for other in others)

    def fault(self, problem: Problem, target: CpuTarget) -> str | None:
        if fault := size_fault(self, "rows", "vectors", "block_k"):
            return fault
        if self.vectors % len(problem.bs):
            return "vectors must be a multiple of the number of products"
        if self.block_k % DEPTH_GRAIN or self.block_k > DEEPEST_BLOCK:
            return f"block_k must be a multiple of {DEPTH_GRAIN}, up to {DEEPEST_BLOCK}"
        if self.rows * self.vectors > 2 * target.vector_registers or self.vectors > 8:
            return "its sums are far more than the registers"
        return super().fault(problem, target)

    def launch(self, problem: Problem, target: CpuTarget) -> Launch:
        kernel = packed_kernel(self.rows, self.vectors, problem.signature(alignment_matters=False), target)
        tasks = self.tasks(problem, target)
        count = problem.batches * ceil_div(problem.m, tasks.rows) * ceil_div(problem.n, tasks.columns)
        sizes = {"task_rows": tasks.rows, "task_columns": tasks.columns, "tasks": count, "tasks_each": tasks.run}
        sizes["block_depth"] = self.depth(problem, target)
        return Launch(kernel, tasks.blocks, problem.arguments() | sizes, tasks.threads)

    def depth(self, problem: Problem, target: CpuTarget) -> int:
        """Of equal blocks, in words."""
        words = max(1, ceil_div(problem.k, Arithmetic.of(problem, target).group))
        return ceil_div(words, ceil_div(words, self.block_k) * DEPTH_GRAIN) * DEPTH_GRAIN

    def tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        return _tasks(replace(self, slices=1), problem, target)


def _microkernels(target: CpuTarget) -> list[tuple[int, int]]:
    """Rows and vectors that fill three quarters of the registers with sums, the usual winner first."""
    if target.vector_registers < 32:
        return [(6, 2), (4, 3)]
    return [(12, 2), (8, 3), (6, 4)] if target.vector_bytes == 64 else [(6, 4), (8, 3), (12, 2)]


def _pack_cycles(matrix: Matrix) -> float:
    """For a vector whose elements are in the level-2 cache."""
    return {COLUMNS: 3, ROWS: 6, None: 30}[matrix.contiguous_axis]


@lru_cache(16)
def _tasks(schedule: Packed, problem: Problem, target: CpuTarget) -> Tasks:
    """The cut into rectangles that should finish first: few enough to pack little, enough to share evenly."""
    arithmetic, m, n, k = Arithmetic.of(problem, target), problem.m, problem.n, problem.k
    products, lanes, size, step = len(problem.bs), arithmetic.lanes, arithmetic.acc.size, grain(schedule.rows)
    width, depth = schedule.vectors * lanes // products, schedule.depth(problem, target)
    words = ceil_div(k, arithmetic.group)
    blocks = max(1, ceil_div(words, depth))
    a_pack, b_pack = _pack_cycles(problem.a), _pack_cycles(problem.bs[0]) * products
    a_bytes, b_bytes = k * problem.a.dtype.size, k * sum(b.dtype.size for b in problem.bs)
    result_bytes = sum(each.dtype.size for each in problem.outputs)

    def cycles(rows: int, columns: int, run: int) -> float:
        microkernels = ceil_div(rows, schedule.rows) * ceil_div(columns, width) * blocks
        multiply = rows * columns * products * k / (0.95 * arithmetic.multiply_adds) + 60 * microkernels
        copy = (rows * a_pack + columns * b_pack) * words / lanes + rows * columns * (4 + problem.epilogue.work) / lanes
        fetch = (min(rows, m) * (a_bytes + columns * result_bytes) + columns * b_bytes) * MEMORY_CYCLES_PER_BYTE
        # Only the first block of B is not fetched during the multiplying.
        first = columns * b_bytes * MEMORY_CYCLES_PER_BYTE / blocks
        return first + run * (TASK_CYCLES + copy + max(multiply, fetch) + 0.25 * min(multiply, fetch))

    threads = useful_threads(problem.batches * cycles(m, n, 1), target)
    widest = max(1, min(PACKED_B_BYTES, target.l2_bytes // 2) // (depth * schedule.vectors * target.vector_bytes))
    options, fewest_across = [], ceil_div(n, widest * width)
    for across in range(fewest_across, min(ceil_div(n, width), fewest_across + threads) + 1):
        columns = ceil_div(n, across * width) * width
        tallest = PARTIAL_SUM_BYTES // (columns * products * size * schedule.rows) * schedule.rows
        fewest_down = ceil_div(m, tallest)
        for down in range(fewest_down, min(ceil_div(m, schedule.rows), fewest_down + threads) + 1):
            rows = ceil_div(m, down * step) * step
            count = problem.batches * ceil_div(m, rows) * ceil_div(n, columns)
            run = max(1, count // (threads * _BLOCKS_A_THREAD))
            options.append(Tasks.of(rows, columns, run, ceil_div(count, run), threads, cycles(rows, columns, run)))
    return min(options)
