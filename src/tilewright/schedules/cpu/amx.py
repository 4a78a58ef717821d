"""Products of bf16 or of bytes on Intel's tile registers: how they are cut into tasks, and what those cost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import ClassVar, Self

from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.amx import TILE_ROWS, TILE_SIZE, TILE_WORDS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.operand import Operand
from tilewright.gemm.panels import word_length
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import Schedule, Summation, why_not_sizes
from tilewright.schedules.cpu import amx_kernel as kernel
from tilewright.schedules.cpu import costs, prepack
from tilewright.schedules.cpu.amx_kernel import SIDE
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.tasks import launch_tasks
from tilewright.schedules.tile_scheduler import num_tiles

_WORD_BYTES = 4
_USUAL_BLOCK_K = 1024
_WIDEST_TASK = 8192
_TASKS_A_THREAD = (1, 2, 3, 4, 6, 8, 12, 16, 32)
# Their ratios were fitted on 14 threads of a busy Sapphire Rapids, where loading the tiles bounds the products.
_TASK_CYCLES = 3000
_PRODUCT_CYCLES = 50
_KEEP_CYCLES = 160
"""To store a tile of accumulators after a block of K, and to load it for the next."""
_COPY_CYCLES, _GATHER_CYCLES, _TRANSPOSE_CYCLES = 50, 600, 40
"""For a tile."""


@dataclass(frozen=True)
class Amx(Schedule[CpuTarget]):
    family: ClassVar[str] = "amx"
    reads_panels: ClassVar[bool] = True

    swapped: bool
    """Whether A is put in VNNI order in place of B."""
    copies_b: bool
    """If not, B is read where it lies: swapped, as rows; else in panels, which a first launch packs if need be."""
    block_k: int = _USUAL_BLOCK_K
    """The most words of K that are copied at a time."""
    prefetches_tiles: bool = True
    """Into L1, a step ahead. That pays when all cores are busy. Otherwise A passes L1 by, which suits one core."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        in_place = cls(swapped=problem.b[0].is_k_major and not problem.in_panels, copies_b=False)
        if in_place.swapped and in_place._why_not_in_place(problem, target):
            yield replace(in_place, copies_b=True)
        else:
            yield in_place
        if not problem.in_panels:
            yield cls(swapped=False, copies_b=True)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        for usual in cls.configs(problem, target):
            yield replace(usual, prefetches_tiles=False)
            yield from (replace(usual, block_k=each) for each in (512, kernel.DEEPEST_BLOCK) if problem.k > each)

    def split_counts(self, problem: Problem, target: CpuTarget, tuning: bool) -> Iterable[int]:
        is_small = max(problem.m, problem.n) < 4 * target.threads * SIDE
        return costs.split_counts(problem, target) if is_small and self in self.configs(problem, target) else ()

    def for_groups(self, problem: Problem) -> Self:
        """Packing B for all threads would take in every group's, and a group's K need not be whole tiles."""
        must_copy = problem.grouped_axis == "k" or (self._is_on_panels and not problem.in_panels)
        return replace(self, copies_b=self.copies_b or must_copy)

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if reason := why_not_sizes(self, "block_k"):
            return reason
        if self.block_k % TILE_WORDS or self.block_k > kernel.DEEPEST_BLOCK:
            return f"block_k must be a multiple of {TILE_WORDS}, up to {kernel.DEEPEST_BLOCK}"
        if kernel.tile_types(problem.signature, target) is None:
            return "it multiplies only what bf16 holds into f32, and bytes into i32"
        if problem.in_panels and not self._is_on_panels:
            return "panels can only be read unswapped, and in place"
        if not self.copies_b and (reason := self._why_not_in_place(problem, target)):
            return reason
        return costs.why_too_many(_tasks(self, problem, target))

    def _why_not_in_place(self, problem: Problem, target: CpuTarget) -> str | None:
        if (types := kernel.tile_types(problem.signature, target)) is None:
            return None
        if self._is_on_panels and not problem.in_panels:
            return prepack.why_not_on_panels(problem, types[1])
        if not all(b.is_k_major and b.dtype is types[1] for b in problem.b):
            return "only a K-major B that needs no decoding can be read in place"
        # The N of a transposed problem is the caller's M, which may vary.
        is_ragged = problem.swapped or problem.n % TILE_ROWS or problem.k % (TILE_WORDS * word_length(types[1]))
        return "only whole tiles of B can be read in place" if self.swapped and is_ragged else None

    @property
    def _is_on_panels(self) -> bool:
        return not (self.swapped or self.copies_b)

    def summation(self, problem: Problem, target: CpuTarget) -> Summation:
        """Each block of K goes on from the accumulators of the one before."""
        return Summation(self.family)

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        def seconds(problem: Problem) -> float:
            return _tasks(self, problem, target).cycles / costs.CYCLES_PER_SECOND

        if self._is_on_panels:
            return prepack.cost_on_panels(problem, _b_type(problem, target), target, seconds)
        return seconds(problem)

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        launch = partial(self._launch, builder, target)
        if self._is_on_panels:
            prepack.build_on_panels(builder, problem, _b_type(problem, target), target, launch)
        else:
            launch(problem)

    def _launch(self, builder: ProgramBuilder, target: CpuTarget, problem: Problem) -> None:
        tasks = _tasks(self, problem.sample, target)
        rows = costs.evenly(problem.m, tasks.rows, SIDE)
        variant = self.swapped, self.copies_b, self.prefetches_tiles
        written = kernel.amx_kernel(*variant, problem.unaligned_signature, target)
        depth = self.depth(problem.sample, target)
        launch_tasks(builder, written, problem, target, (rows, tasks.columns), tasks.threads, block_depth=depth)

    def depth(self, problem: Problem, target: CpuTarget) -> int:
        """Of equal blocks, in words."""
        words = _words(problem, target)
        return round_up(ceil_div(words, ceil_div(words, self.block_k)), TILE_WORDS)


def _b_type(problem: Problem, target: CpuTarget) -> DType:
    types = kernel.tile_types(problem.signature, target)
    assert types is not None
    return types[1]


def _words(problem: Problem, target: CpuTarget) -> int:
    return max(1, ceil_div(problem.k, word_length(_b_type(problem, target))))


def _fetch_cycles(operand: Operand, group: int) -> float:
    """For a tile. Across K, each of its rows is half a line in a page of its own."""
    return TILE_SIZE * group * costs.element_cycles(operand) * (1 if operand.is_k_major else 1.5)


def _copy_cycles(operand: Operand, in_vnni_order: bool) -> float:
    """For a tile."""
    moving = _GATHER_CYCLES if operand.contiguous_axis is None else _COPY_CYCLES * (1 if operand.is_k_major else 2)
    decoding = TILE_ROWS * operand.type.format.decode_instructions
    return moving + decoding + _TRANSPOSE_CYCLES * (operand.is_k_major == in_vnni_order)


@lru_cache(32)
def _tasks(schedule: Amx, problem: Problem, target: CpuTarget) -> Tasks:
    """The cut into rectangles that should finish first: few enough to copy little, enough to share evenly."""
    m, n, (a,), b, width = problem.m, problem.n, problem.a, problem.b[0], SIDE // problem.products
    depth, steps = schedule.depth(problem, target), ceil_div(_words(problem, target), TILE_WORDS)
    blocks, group = ceil_div(steps * TILE_WORDS, depth), word_length(_b_type(problem, target))
    a_fetch = _fetch_cycles(a, group) * min(1, m / TILE_ROWS) / 2  # Most tasks find it in a cache.
    a_run = steps * costs.overlapped(_copy_cycles(a, schedule.swapped), a_fetch)
    copy = 2 * steps * _copy_cycles(b, not schedule.swapped) * schedule.copies_b
    fetch = 2 * steps * _fetch_cycles(b, group)
    each_run = 2 * (steps * _PRODUCT_CYCLES + (blocks - 1) * _KEEP_CYCLES + schedule.swapped * _TRANSPOSE_CYCLES)
    each_row = width * (costs.finish_cycles(problem, TILE_WORDS) + costs.store_cycles(problem))

    def cycles(rows: int, columns: int) -> float:
        runs = ceil_div(rows, TILE_ROWS)
        strip = costs.overlapped(copy + runs * each_run + rows * each_row, fetch)
        return _TASK_CYCLES + runs * a_run + ceil_div(columns, width) * strip

    def shared_out(rows: int, columns: int) -> Tasks:
        """Threads seldom run at one speed, so the work flows evenly until the last few tasks."""
        count = num_tiles(problem, rows, columns)
        busy, (height, length) = min(threads, count), (min(rows, m), min(columns, n))
        even = problem.batches * m * n / (height * length * busy) + min(0.75, (busy - 1) / 16)
        total = costs.launch_cycles(busy) + max(even, ceil_div(count, busy)) * cycles(height, length)
        return Tasks(total, rows, columns, 1, count, busy)

    threads, options = costs.useful_threads(problem.batches * cycles(m, n), target), []
    tallest = kernel.PACKED_A_BYTES // (_WORD_BYTES * depth * SIDE) * SIDE
    for rows in {_even(m, ceil_div(m, min(SIDE << doublings, tallest)), SIDE) for doublings in range(6)}:
        widest = _WIDEST_TASK if blocks == 1 else kernel.ACCUMULATOR_BYTES // (_WORD_BYTES * rows * SIDE) * width
        counts = (ceil_div(each * threads, problem.batches * ceil_div(m, rows)) for each in _TASKS_A_THREAD)
        widths = {_even(n, max(count, ceil_div(n, widest)), width) for count in counts}
        options += [shared_out(rows, columns) for columns in widths]
    return min(options)


def _even(whole: int, pieces: int, grain: int) -> int:
    return round_up(ceil_div(whole, pieces), grain)
