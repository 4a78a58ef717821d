"""The CPU's general schedule: the sizes of its microkernel, blocks and tasks, and what they cost."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import ceil, lcm
from typing import ClassVar, Self

from tilewright.compiler.ir.types import BF16, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.panels import PANEL_ROWS, word_length
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import Schedule, Summation, why_not_sizes
from tilewright.schedules.cpu import costs, packed_b, prepack
from tilewright.schedules.cpu import packed_kernel as kernel
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.tasks import launch_tasks
from tilewright.schedules.tile_scheduler import num_tiles

_USUAL_BLOCK_K = 256
_BLOCKS_A_THREAD = 8
_MAX_CUTS_TRIED = 32
_AMPLE_SIDE = 256
"""With so many rows or columns for each thread, split-K has nothing to offer."""
_MAX_VECTORS = _MAX_STREAMS = 8
_LONGEST_RUN_CYCLES = 2e6
"""Short tasks are taken several at a time, so that each can fetch for the next."""
_PORTION_CYCLES = 50_000
"""Where each thread has one run, they claim so much of it at a time."""
_EFFICIENCY = 0.97
_BLOCK_CYCLES = 200
_MICROKERNEL_CYCLES = 60
"""To start it, and to put its accumulators away."""
_STRIP_CYCLES = 60
"""To find the rows of a strip in place, which a narrow task does for few microkernels."""
_LOAD_SHARE = 0.25
"""What loading an element of A costs, beside one multiply-add that uses it."""
_DECODING_ROWS = {BF16: 0.5}
"""Decoding B in registers costs as much as so many more rows. For other types it is 2."""
_PART_LINE_SLOWING = 1.06
"""A sliver that is narrower than a panel is spread thinly over the caches."""
_L1_WAY_BYTES, _ONE_SET_SLOWING = 4096, 1.04
"""Rows of A that lie a multiple of this apart all compete for one set of L1."""


@dataclass(frozen=True)
class Packed(Schedule[CpuTarget]):
    family: ClassVar[str] = "packed"
    reads_panels: ClassVar[bool] = True
    order_fields: ClassVar[Mapping[str, object]] = {"block_k": kernel.DEEPEST_BLOCK, "streams": 1}

    rows: int
    vectors: int
    """The microkernel keeps `rows`×`vectors` registers of accumulators."""
    block_k: int
    """The most words of K that are packed at a time."""
    b_in_place: bool = False
    """Whether it reads B in panels where they lie. If B has none, a first launch packs them for all threads."""
    a_in_place: bool = False
    """Whether it reads A's rows where they lie."""
    swapped: bool = False
    """Whether it computes the transpose. In x @ w.T, it is then x that has to be transposed, and not w."""
    streams: int = 1
    """With more, it reads each panel at so many places at once, and leaves prefetching to the processor."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        (rows, vectors), *_ = _microkernels(problem, target)
        yield cls(rows, vectors, _USUAL_BLOCK_K)
        yield from (cls(rows, vectors, block_k) for block_k in (128, 64) if block_k < problem.k)
        yield from (cls._for_panels if problem.in_panels else cls._for_strided)(problem, target)

    @classmethod
    def _for_panels(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        (rows, vectors), *_ = _microkernels(problem, target)
        if Arithmetic.of(problem.signature, target).side > 1:  # Making squares of the panels' lines takes registers.
            yield from (cls(rows, 2, _USUAL_BLOCK_K, b_in_place=True) for rows in (8, 4))
            return
        a_in_place = _can_read_a_in_place(problem, target)
        in_place = partial(cls, b_in_place=True, a_in_place=a_in_place)
        decodes, low = problem.b[0].dtype is not _panel_type(problem, target), _low_microkernel(problem, target)

        def has_room(rows: int, vectors: int) -> bool:
            return not decodes or (rows + 2) * vectors + 2 <= target.vector_registers

        if takes_low := a_in_place and has_room(*low):
            yield in_place(*low, kernel.DEEPEST_BLOCK)
        if has_room(rows, vectors) and not (takes_low and low == (rows, vectors)):
            yield cls(rows, vectors, _USUAL_BLOCK_K, b_in_place=True)
        if problem.m <= 4 * kernel.grain(rows) or not has_room(rows, vectors):
            yield in_place(2 * kernel.grain(rows), vectors, kernel.DEEPEST_BLOCK)
        # For a few rows, memory is the limit. It is fastest where lines are read whole, and from about four places.
        lanes, registers = Arithmetic.of(problem.signature, target).lanes, target.vector_registers // 2
        line = min(_MAX_VECTORS, PANEL_ROWS // lanes * problem.products)
        rows = min(1 << (problem.m - 1).bit_length(), registers // line)
        vectors = min(_MAX_VECTORS, registers // rows, 2 * line)
        if problem.m <= 2 * rows:
            yield in_place(rows, vectors, kernel.DEEPEST_BLOCK, streams=max(2, 4 * line // vectors // problem.products))

    @classmethod
    def _for_strided(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *_ = _microkernels(problem, target)
        for b_in_place in (False, True) if target.threads > 1 else (False,):
            if _can_read_a_in_place(problem, target):
                lows = dict.fromkeys(_low_microkernel(problem, target, shares) for shares in (1, target.threads))
                yield from (cls(*low, _deep_block(target), b_in_place, a_in_place=True) for low in lows)
            elif b_in_place and Arithmetic.of(problem.signature, target).side == 1:
                yield cls(*usual, _USUAL_BLOCK_K, b_in_place)
            if problem.b[0].is_k_major and problem.m < problem.n and problem.products == 1:
                a_in_place = _can_read_a_in_place(problem.transposed, target)
                microkernel = _low_microkernel(problem.transposed, target) if a_in_place else usual
                yield cls(*microkernel, kernel.DEEPEST_BLOCK, b_in_place, a_in_place, swapped=True)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        usual, *others = _microkernels(problem, target)
        if problem.k > _USUAL_BLOCK_K:
            yield cls(*usual, 2 * _USUAL_BLOCK_K)
        yield from (cls(*other, _USUAL_BLOCK_K) for other in others)

    def for_groups(self, problem: Problem) -> Self:
        """Packing B for all threads would take in every group's, and groups do not start where panels do."""
        return replace(self, b_in_place=self.b_in_place and problem.in_panels)

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if reason := why_not_sizes(self, "rows", "vectors", "block_k", "streams"):
            return reason
        if self.vectors % problem.products:
            return "vectors must be a multiple of the number of products"
        if self.block_k % kernel.DEPTH_GRAIN or self.block_k > kernel.DEEPEST_BLOCK:
            return f"block_k must be a multiple of {kernel.DEPTH_GRAIN}, up to {kernel.DEEPEST_BLOCK}"
        if self.rows * self.vectors > 2 * target.vector_registers or self.vectors > _MAX_VECTORS:
            return "its accumulators are far more than the registers"
        if kernel.grain(self.rows) % Arithmetic.of(problem.signature, target).side:
            return "its instruction takes rows in pairs, which this height does not allow"
        if self.streams > _MAX_STREAMS:
            return f"streams must be at most {_MAX_STREAMS}"
        if self.swapped and (problem.products > 1 or problem.in_panels or problem.triangular):
            return "only one whole product of strided matrices can be swapped"
        problem = self._as_run(problem)
        if self.a_in_place and not _can_read_a_in_place(problem, target):
            return "A must be K-major, in whole words of the type that is multiplied, to be read in place"
        if self.b_in_place and (reason := prepack.why_not_on_panels(problem, _panel_type(problem, target))):
            return reason
        if not self.widest_task(problem, target):
            return "its narrowest block of B would be too large"
        may_be_too_many = num_tiles(problem, *self.grains(problem, target)) > costs.MAX_BLOCKS  # Cutting is slow.
        return costs.why_too_many(_tasks(self, problem, target)) if may_be_too_many else None

    def split_counts(self, problem: Problem, target: CpuTarget, tuning: bool) -> Iterable[int]:
        if not tuning and max(problem.m, problem.n) >= _AMPLE_SIDE * target.threads:
            return ()
        return costs.split_counts(problem, target) if self == next(self.configs(problem, target)) else ()

    def summation(self, problem: Problem, target: CpuTarget) -> Summation | None:
        arithmetic = Arithmetic.of(problem.signature, target)
        depth = self.depth(problem, target) * arithmetic.group
        method = arithmetic.dot.name if arithmetic.dot else arithmetic.acc
        return Summation(method, range(depth, problem.k, depth) or ()) if self.streams == 1 else None

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        def seconds(problem: Problem) -> float:
            return _tasks(self, problem, target).cycles / costs.CYCLES_PER_SECOND

        problem = self._as_run(problem)
        if self.b_in_place:
            return prepack.cost_on_panels(problem, _panel_type(problem, target), target, seconds)
        return seconds(problem)

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        launch, problem = partial(self._launch, builder, target), self._as_run(problem)
        if self.b_in_place:
            prepack.build_on_panels(builder, problem, _panel_type(problem, target), target, launch)
        else:
            launch(problem)

    def _as_run(self, problem: Problem) -> Problem:
        return problem.transposed if self.swapped else problem

    def _launch(self, builder: ProgramBuilder, target: CpuTarget, problem: Problem) -> None:
        tasks = _tasks(self, problem.sample, target)
        rows = costs.evenly(problem.m, tasks.rows, self.grains(problem, target)[ROWS])
        variant = kernel.Variant(self.rows, self.vectors, self.a_in_place, self.b_in_place, self.streams)
        written = kernel.packed_kernel(variant, problem.unaligned_signature, target)
        shape, depth = (rows, tasks.columns), self.depth(problem.sample, target)
        portion = tasks.run
        if tasks.blocks == tasks.threads:
            portion = min(portion, ceil(tasks.run * _PORTION_CYCLES / tasks.cycles))
        launch_tasks(builder, written, problem, target, shape, tasks.threads, tasks.run, portion, block_depth=depth)

    def depth(self, problem: Problem, target: CpuTarget) -> int:
        """Of equal blocks, in words."""
        words = max(1, ceil_div(problem.k, Arithmetic.of(problem.signature, target).group))
        return ceil_div(words, ceil_div(words, self.block_k) * kernel.DEPTH_GRAIN) * kernel.DEPTH_GRAIN

    def grains(self, problem: Problem, target: CpuTarget) -> tuple[int, int]:
        """A task's rows and columns are multiples of these."""
        lanes = Arithmetic.of(problem.signature, target).lanes
        rows, columns = kernel.grain(self.rows), self.vectors * lanes // problem.products
        return (
            lcm(rows, lanes) if kernel.stores_transposed(problem.signature) else rows,
            lcm(columns, PANEL_ROWS) if problem.in_panels else columns,
        )

    def widest_task(self, problem: Problem, target: CpuTarget) -> int:
        """The most columns that the kernel has room for."""
        rows, columns = self.grains(problem, target)
        column_bytes = problem.products * Arithmetic.of(problem.signature, target).acc.size
        limits = [
            packed_b.BLOCK_BYTES // (self.depth(problem, target) * column_bytes),
            kernel.ACCUMULATOR_BYTES // ((rows + self.rows) * column_bytes),
        ]
        if kernel.stores_transposed(problem.signature) or kernel.finishes_strips(problem.signature):
            limits.append(kernel.WIDEST_HELD_TASK // problem.products)
        return min(limits) // columns * columns


def _can_read_a_in_place(problem: Problem, target: CpuTarget) -> bool:
    (a,), arithmetic = problem.a, Arithmetic.of(problem.signature, target)
    is_ready = a.dtype is arithmetic.compute[0] and not arithmetic.flips_a and arithmetic.side == 1
    # Words and lines are read whole, and a group of K may end anywhere.
    step = max(arithmetic.group, word_length(problem.b[0].dtype) if problem.in_panels else 1)
    return a.is_k_major and is_ready and problem.k % step == 0 and (step == 1 or problem.grouped_axis != "k")


def _panel_type(problem: Problem, target: CpuTarget) -> DType:
    """A first launch decodes B as it packs it."""
    return Arithmetic.of(problem.signature, target).compute[1]


def _microkernels(problem: Problem, target: CpuTarget) -> list[tuple[int, int]]:
    """Rows and vectors that fill three quarters of the registers with accumulators, the usual winner first."""
    if target.vector_registers < 32:
        return [(6, 2), (4, 3)]
    is_wide = Arithmetic.of(problem.signature, target).lanes >= 16
    return [(12, 2), (8, 3), (6, 4)] if is_wide else [(6, 4), (8, 3), (12, 2)]


def _low_microkernel(problem: Problem, target: CpuTarget, shares: int = 1) -> tuple[int, int]:
    """For an A in place, whose rows may all fall into one set of L1.

    It is narrower where that saves padding N to so many equal shares of slivers.
    """
    lanes, products = Arithmetic.of(problem.signature, target).lanes, problem.products
    if problem.n <= lanes and products == 1 and target.vector_bytes == 64:
        return 8, 1

    def work(vectors: int) -> float:
        return round_up(problem.n * products, shares * vectors * lanes) * (1 + _LOAD_SHARE / vectors)

    return 6, min(range(2, target.vector_registers // 8 + 1, products), key=work)


def _deep_block(target: CpuTarget) -> int:
    """An A in place need not stay in L1, so blocks may be as deep as leaves them a useful width in L2."""
    return max(_USUAL_BLOCK_K, min(kernel.DEEPEST_BLOCK, target.l2_bytes // 2048 // _USUAL_BLOCK_K * _USUAL_BLOCK_K))


def _step_cycles(schedule: Packed, problem: Problem, arithmetic: Arithmetic, rows: int) -> float:
    """For one word of K, in a microkernel of so many rows."""
    b, instructions = problem.b[0], rows * schedule.vectors / (arithmetic.rate * arithmetic.side)
    cycles = instructions
    if schedule.b_in_place:
        extra_rows = arithmetic.flips_a + (b.dtype is not arithmetic.compute[1]) * _DECODING_ROWS.get(b.dtype, 2)
        cycles += extra_rows * instructions / rows
        if schedule.vectors * arithmetic.lanes < PANEL_ROWS * problem.products:
            cycles *= _PART_LINE_SLOWING
    if schedule.a_in_place and problem.a[0].strides[ROWS] * arithmetic.acc.size % _L1_WAY_BYTES == 0:
        cycles *= _ONE_SET_SLOWING
    if arithmetic.dot and schedule.vectors == 1:  # Each instruction then needs a broadcast of its own, at one a cycle.
        cycles = max(cycles, rows)
    return max(cycles / _EFFICIENCY, costs.LATENCY_CYCLES)


@lru_cache(32)
def _tasks(schedule: Packed, problem: Problem, target: CpuTarget) -> Tasks:
    """The cut into rectangles that should finish first: few enough to pack little, enough to share evenly."""
    arithmetic, m, n, k = Arithmetic.of(problem.signature, target), problem.m, problem.n, problem.k
    (a,), b, products, lanes = problem.a, problem.b[0], problem.products, arithmetic.lanes
    width, depth = schedule.vectors * lanes // products, schedule.depth(problem, target)
    words, blocks = k / arithmetic.group, max(1, ceil_div(k, depth * arithmetic.group))
    a_pack = 0 if schedule.a_in_place else words / lanes * costs.PACK_CYCLES[a.contiguous_axis]
    b_axis = COLUMNS if b.in_panels else b.contiguous_axis
    b_pack = 0 if schedule.b_in_place else words / lanes * costs.PACK_CYCLES[b_axis]
    block_k, store = min(k, depth * arithmetic.group), costs.store_cycles(problem)
    finish = costs.finish_cycles(problem, lanes, transposes=kernel.stores_transposed(problem.signature))
    grain, column_bytes = kernel.grain(schedule.rows), products * arithmetic.acc.size
    a_bytes = a.distinct_bytes(problem.batch)
    tile_cycles = [
        words * _step_cycles(schedule, problem, arithmetic, rows) + blocks * _MICROKERNEL_CYCLES if rows else 0
        for rows in range(0, schedule.rows + 1, grain)
    ]

    def multiplying(rows: int, columns: int) -> float:
        strips, rest = divmod(rows, schedule.rows)
        return ceil_div(columns, width) * (strips * tile_cycles[-1] + tile_cycles[ceil_div(rest, grain)])

    def cycles(rows: int, columns: int, run: int) -> float:
        rows, columns = min(rows, m), min(columns, n)
        results, accumulator_bytes = rows * columns, rows * columns * column_bytes
        copy = rows * a_pack + round_up(columns, width) * products * b_pack + results * finish
        copy += schedule.a_in_place * blocks * ceil_div(rows, schedule.rows) * _STRIP_CYCLES
        copy += rows * costs.cut_row_cycles(problem, columns, target)
        if accumulator_bytes > target.l2_bytes // 2:
            copy += (blocks - 1) * accumulator_bytes * costs.CACHE_CYCLES_PER_BYTE / 2
        b_block = products * costs.fetch_cycles(b, block_k, columns)
        # A stays in L2 beside this block of B and the next, which never count for more than half of it.
        is_a_cached = a_bytes + min(2 * depth * columns * column_bytes, target.l2_bytes // 2) <= target.l2_bytes
        a_block = costs.fetch_cycles(a, rows, block_k) / (run if is_a_cached and rows == m else 1)
        fetch = blocks * (a_block + b_block) + results * store
        # Unless the processor streams it, nothing hides the wait for the first block of B.
        return (b_block if schedule.streams == 1 else 0) + run * (
            costs.TASK_CYCLES + blocks * _BLOCK_CYCLES + copy + costs.overlapped(multiplying(rows, columns), fetch)
        )

    threads = costs.useful_threads(problem.batches * cycles(m, n, 1), target)
    row_grain, column_grain = schedule.grains(problem, target)
    widest = min(schedule.widest_task(problem, target), target.l2_bytes // 2 // (depth * column_bytes))
    share_out = partial(Tasks.of_triangle, n) if problem.triangular else Tasks.of
    options = []
    # Where A need not be packed again for each, or B at all, narrow tasks cost little. A run of them waits only for
    # one narrow block of B.
    suits_runs = schedule.a_in_place or (problem.in_panels and schedule.b_in_place)
    widths = [*_extents(n, column_grain, widest, threads), *[column_grain] * schedule.a_in_place]
    for columns in dict.fromkeys(widths):
        tallest = kernel.ACCUMULATOR_BYTES // (columns * column_bytes) - schedule.rows
        for rows in _extents(m, row_grain, tallest, threads):
            count = num_tiles(problem, rows, columns)
            plenty = count // (threads * _BLOCKS_A_THREAD)
            longest = max(1, int(_LONGEST_RUN_CYCLES / max(1, multiplying(rows, columns))))
            runs, share = [max(1, min(plenty, longest))], max(1, ceil_div(count, threads))
            if suits_runs:  # In a taller result, threads that went far apart would no longer share B.
                runs.append(share if rows >= m else min(share, longest))
            for run in runs:
                options.append(share_out(rows, columns, run, ceil_div(count, run), threads, cycles(rows, columns, run)))
            if plenty > 1:
                break
    return min(options)


def _extents(whole: int, step: int, most: int, threads: int) -> Iterable[int]:
    """Multiples of `step` that cut `whole` into even pieces, the longest first."""
    fewest = ceil_div(whole, max(1, most // step) * step)
    finer = {2 * fewest, 4 * fewest, max(fewest, 4 * threads)}
    counts = sorted(finer.union(range(fewest, fewest + min(threads, _MAX_CUTS_TRIED) + 1)))
    return dict.fromkeys(ceil_div(whole, pieces * step) * step for pieces in counts)
