"""Products of bf16 or of bytes on Intel's tile registers: how they are cut into tasks, and what those cost."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import ClassVar, Self

from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.amx import TILE_ROWS, TILE_WORDS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu import amx_kernel as kernel
from tilewright.schedules.cpu import costs, prepack
from tilewright.schedules.cpu.amx_kernel import SIDE
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.tile_scheduler import num_tiles


@dataclass(frozen=True)
class Amx(Schedule[CpuTarget]):
    family: ClassVar[str] = "amx"
    reads_panels: ClassVar[bool] = True

    swapped: bool
    copies_b: bool
    block_k: int = kernel.DEEPEST_BLOCK
    task_rows: int = 0
    task_columns: int = 0
    prefetch: int = 2
    hints: int = 0
    near: int = 0

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        swapped = problem.b[0].is_k_major and not problem.in_panels
        yield cls(swapped, True, 1024, near=11)
        yield cls(swapped, False, 1024, near=1 if swapped else 11)

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if (types := kernel.tile_types(problem.signature, target)) is None:
            return "it multiplies only bf16 into f32, and bytes into 32-bit integers"
        if problem.in_panels and (self.swapped or self.copies_b or problem.b[0].dtype is not types[1]):
            return "panels can only be read in place, unswapped and undecoded"
        if self.swapped and not self.copies_b:
            if not all(b.is_k_major and b.dtype is types[1] for b in problem.b):
                return "only a K-major B that needs no decoding can be read in place"
            # The N of a transposed problem is the caller's M, which may vary.
            if problem.swapped or problem.n % TILE_ROWS or problem.k * types[1].size % costs.LINE_BYTES:
                return "only whole tiles of B can be read in place"
        if self._is_on_panels and (reason := prepack.why_not_on_panels(problem, types[1])):
            return reason
        return costs.why_too_many(_tasks(self, problem, target))

    @property
    def _is_on_panels(self) -> bool:
        return not (self.swapped or self.copies_b)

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
        tasks = _tasks(self, problem.largest, target)
        rows = costs.evenly(problem.m, tasks.rows, SIDE)
        sizes = {"task_rows": rows, "task_columns": tasks.columns, "block_depth": self.depth(problem, target)}
        variant = kernel.Variant(self.swapped, self.copies_b, self.prefetch, self.hints, self.near)
        written, blocks = (
            kernel.amx_kernel(variant, problem.unaligned_signature, target),
            num_tiles(problem, rows, tasks.columns),
        )
        builder.launch(written, blocks, problem.arguments() | sizes, workers=derive(min, tasks.threads, blocks))

    def depth(self, problem: Problem, target: CpuTarget) -> int:
        """Of equal blocks, in words."""
        words = _words(problem, target)
        return round_up(ceil_div(words, ceil_div(words, self.block_k)), TILE_WORDS)


def _b_type(problem: Problem, target: CpuTarget) -> DType:
    types = kernel.tile_types(problem.signature, target)
    assert types is not None
    return types[1]


def _words(problem: Problem, target: CpuTarget) -> int:
    return max(1, ceil_div(problem.k, 2 if problem.acc.is_float else 4))


@lru_cache(32)
def _tasks(schedule: Amx, problem: Problem, target: CpuTarget) -> Tasks:
    m, n, width = problem.m, problem.n, SIDE // problem.products
    depth, steps = schedule.depth(problem, target), ceil_div(_words(problem, target), TILE_WORDS)
    blocks = ceil_div(steps * TILE_WORDS, depth)

    def cycles(rows: int, columns: int) -> float:
        strips, tiles = ceil_div(columns, width), ceil_div(rows, TILE_ROWS)
        multiply = tiles * (steps * 90 + blocks * 100) + schedule.copies_b * steps * 100
        fetch = steps * 2048 * costs.MEMORY_CYCLES_PER_BYTE * 1.5 + rows * width * costs.store_cycles(problem)
        finish = rows * width * costs.finish_cycles(problem, 16)
        return costs.TASK_CYCLES + tiles * steps * 170 + strips * costs.overlapped(max(multiply, finish), fetch)

    threads, options = costs.useful_threads(problem.batches * cycles(m, n), target), []
    tallest = kernel.PACKED_A_BYTES // (4 * depth * SIDE) * SIDE
    for rows in [schedule.task_rows] if schedule.task_rows else _extents(m, SIDE, tallest, threads):
        widest = round_up(n, width) if blocks == 1 else kernel.ACCUMULATOR_BYTES // (4 * rows * SIDE) * width
        if rows > tallest or schedule.task_columns > widest:
            raise ValueError("too big")
        for columns in (
            [schedule.task_columns] if schedule.task_columns else _extents(n, width, max(width, widest), threads)
        ):
            options.append(
                Tasks.of(rows, columns, 1, num_tiles(problem, rows, columns), threads, cycles(min(rows, m), columns))
            )
    return min(options)


def _extents(whole: int, step: int, most: int, threads: int) -> list[int]:
    fewest = ceil_div(whole, most)
    return [
        *dict.fromkeys(
            round_up(ceil_div(whole, pieces), step) for pieces in range(fewest, fewest + min(2 * threads, 32) + 1)
        )
    ]
