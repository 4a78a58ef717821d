"""The CPU's general schedule: the sizes of its microkernel, blocks and tasks, and what they cost."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import ClassVar, Self

from tilewright.compiler.ir.types import DType
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import Schedule, why_not_sizes
from tilewright.schedules.cpu import costs, prepack
from tilewright.schedules.cpu import packed_kernel as kernel
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.tile_scheduler import num_tiles

_USUAL_BLOCK_K = 256
_BLOCKS_A_THREAD = 8
_MAX_CUTS_TRIED = 32
_LONGEST_RUN_CYCLES = 2e6
"""Short tasks are taken several at a time, so that each can fetch for the next."""
_EFFICIENCY = 0.97
_BLOCK_CYCLES = 200
_MICROKERNEL_CYCLES = 60
"""To start it, and to put its accumulators away."""


@dataclass(frozen=True)
class Packed(Schedule[CpuTarget]):
    family: ClassVar[str] = "packed"
    reads_panels: ClassVar[bool] = True

    rows: int
    vectors: int
    """The microkernel keeps `rows`×`vectors` registers of accumulators."""
    block_k: int
    """The most words of K that are packed at a time."""
    in_place: bool = False
    """Whether it reads B in panels where they lie. If B has none, a first launch packs them for all threads."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *_ = _microkernels(problem, target)
        if problem.in_panels:
            # Making squares of the panels' lines takes registers.
            has_room = Arithmetic.of(problem.signature, target).side == 1
            yield cls(*(usual if has_room else (8, 2)), _USUAL_BLOCK_K, in_place=True)
        yield cls(*usual, _USUAL_BLOCK_K)
        yield from (cls(*usual, block_k) for block_k in (128, 64) if block_k < problem.k)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *others = _microkernels(problem, target)
        if problem.k > _USUAL_BLOCK_K:
            yield cls(*usual, kernel.DEEPEST_BLOCK)
        yield from (cls(*other, _USUAL_BLOCK_K) for other in others)

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if reason := why_not_sizes(self, "rows", "vectors", "block_k"):
            return reason
        if self.vectors % problem.products:
            return "vectors must be a multiple of the number of products"
        if self.block_k % kernel.DEPTH_GRAIN or self.block_k > kernel.DEEPEST_BLOCK:
            return f"block_k must be a multiple of {kernel.DEPTH_GRAIN}, up to {kernel.DEEPEST_BLOCK}"
        if self.rows * self.vectors > 2 * target.vector_registers or self.vectors > 8:
            return "its accumulators are far more than the registers"
        if kernel.grain(self.rows) % Arithmetic.of(problem.signature, target).side:
            return "its instruction takes rows in pairs, which this height does not allow"
        if self.in_place and (reason := prepack.why_not_on_panels(problem, _panel_type(problem, target))):
            return reason
        return costs.why_too_many(_tasks(self, problem, target))

    def split_counts(self, problem: Problem, target: CpuTarget, tuning: bool) -> Iterable[int]:
        return costs.split_counts(problem, target) if self == next(self.configs(problem, target)) else ()

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        def seconds(problem: Problem) -> float:
            return _tasks(self, problem, target).cycles / costs.CYCLES_PER_SECOND

        if self.in_place:
            return prepack.cost_on_panels(problem, _panel_type(problem, target), target, seconds)
        return seconds(problem)

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        launch = partial(self._launch, builder, target)
        if self.in_place:
            prepack.build_on_panels(builder, problem, _panel_type(problem, target), target, launch)
        else:
            launch(problem)

    def _launch(self, builder: ProgramBuilder, target: CpuTarget, problem: Problem) -> None:
        tasks = _tasks(self, problem.largest, target)
        rows = costs.evenly(problem.m, tasks.rows, kernel.grain(self.rows))
        count = num_tiles(problem, rows, tasks.columns)
        sizes = {"task_rows": rows, "task_columns": tasks.columns, "tasks": count, "tasks_each": tasks.run}
        sizes["block_depth"] = self.depth(problem, target)
        written = kernel.packed_kernel(self.rows, self.vectors, self.in_place, problem.unaligned_signature, target)
        blocks = ceil_div(count, tasks.run)
        builder.launch(written, blocks, problem.arguments() | sizes, workers=derive(min, tasks.threads, blocks))

    def depth(self, problem: Problem, target: CpuTarget) -> int:
        """Of equal blocks, in words."""
        words = max(1, ceil_div(problem.k, Arithmetic.of(problem.signature, target).group))
        return ceil_div(words, ceil_div(words, self.block_k) * kernel.DEPTH_GRAIN) * kernel.DEPTH_GRAIN


def _panel_type(problem: Problem, target: CpuTarget) -> DType:
    """What a first launch packs B as."""
    return problem.b[0].dtype


def _microkernels(problem: Problem, target: CpuTarget) -> list[tuple[int, int]]:
    """Rows and vectors that fill three quarters of the registers with accumulators, the usual winner first."""
    if target.vector_registers < 32:
        return [(6, 2), (4, 3)]
    is_wide = Arithmetic.of(problem.signature, target).lanes >= 16
    return [(12, 2), (8, 3), (6, 4)] if is_wide else [(6, 4), (8, 3), (12, 2)]


@lru_cache(32)
def _tasks(schedule: Packed, problem: Problem, target: CpuTarget) -> Tasks:
    """The cut into rectangles that should finish first: few enough to pack little, enough to share evenly."""
    arithmetic, m, n, k = Arithmetic.of(problem.signature, target), problem.m, problem.n, problem.k
    products, lanes, step = problem.products, arithmetic.lanes, kernel.grain(schedule.rows)
    width, depth = schedule.vectors * lanes // products, schedule.depth(problem, target)
    vectors_deep, blocks = k / arithmetic.group / lanes, max(1, ceil_div(k, depth * arithmetic.group))
    a_pack, b_pack = (vectors_deep * costs.PACK_CYCLES[each.contiguous_axis] for each in (problem.a[0], problem.b[0]))
    b_pack *= not schedule.in_place
    block_k = min(k, depth * arithmetic.group)
    finish, store = costs.finish_cycles(problem, lanes), costs.store_cycles(problem)
    multiply = products * k / (_EFFICIENCY * arithmetic.multiply_adds)
    multiply += blocks * _MICROKERNEL_CYCLES / (schedule.rows * width)

    def cycles(rows: int, columns: int, run: int) -> float:
        results, accumulator_bytes = rows * columns, rows * columns * products * arithmetic.acc.size
        copy = rows * a_pack + columns * products * b_pack + results * finish
        if accumulator_bytes > target.l2_bytes // 2:
            copy += (blocks - 1) * accumulator_bytes * costs.CACHE_CYCLES_PER_BYTE / 2
        b_block = products * costs.fetch_cycles(problem.b[0], block_k, columns)
        fetch = blocks * (costs.fetch_cycles(problem.a[0], rows, block_k) + b_block) + results * store
        # Nothing hides the wait for the first block of B.
        return b_block + run * (
            costs.TASK_CYCLES + blocks * _BLOCK_CYCLES + copy + costs.overlapped(results * multiply, fetch)
        )

    threads = costs.useful_threads(problem.batches * cycles(m, n, 1), target)
    max_panels = min(kernel.PACKED_B_BYTES, target.l2_bytes // 2) // (depth * schedule.vectors * target.vector_bytes)
    options = []
    for columns in _extents(n, width, max(1, max_panels) * width, threads):
        tallest = kernel.ACCUMULATOR_BYTES // (columns * products * arithmetic.acc.size * schedule.rows) * schedule.rows
        for rows in _extents(m, step, tallest, threads):
            count = num_tiles(problem, rows, columns)
            plenty = count // (threads * _BLOCKS_A_THREAD)
            run = max(1, min(plenty, int(_LONGEST_RUN_CYCLES / max(1, rows * columns * multiply))))
            share_out = partial(Tasks.of_triangle, n) if problem.triangular else Tasks.of
            options.append(share_out(rows, columns, run, ceil_div(count, run), threads, cycles(rows, columns, run)))
            if plenty > 1:
                break
    return min(options)


def _extents(whole: int, step: int, most: int, threads: int) -> Iterable[int]:
    """Multiples of `step` that cut `whole` into even pieces, the longest first."""
    fewest = ceil_div(whole, most)
    counts = range(fewest, fewest + min(threads, _MAX_CUTS_TRIED) + 1)
    return dict.fromkeys(ceil_div(whole, pieces * step) * step for pieces in counts)
