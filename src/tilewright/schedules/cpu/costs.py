"""What a CPU's work costs, in cycles, and how it is shared out as tasks."""

from typing import NamedTuple

from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div, most, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.operand import Operand
from tilewright.gemm.panels import PANEL_ROWS
from tilewright.gemm.problem import Problem
from tilewright.schedules.cpu.arithmetic import Arithmetic

LINE_BYTES = 64
MAX_BLOCKS = 2**31 - 1
CYCLES_PER_SECOND = 3e9
TASK_CYCLES = 400
"""What it costs to claim and set up a task."""
LATENCY_CYCLES = 4
"""Of a multiply-add, and so the least that a step of K takes."""
MEMORY_CYCLES_PER_BYTE = 1 / 4
CACHE_CYCLES_PER_BYTE = 1 / 7
"""For one thread, from the cache that all share."""
PACK_CYCLES = {COLUMNS: 4, ROWS: 7, None: 16}
"""To pack a vector from L2, by the contiguous axis."""
SHARED_LINE_CYCLES = 250
"""Where a cut crosses a row of the result, two threads write to one line."""
_PIECE_CYCLES = 40
_CYCLES_WORTH_A_THREAD = 15_000
_SHALLOWEST_SPLIT = 64
_DIAGONAL_WIDTH = 24
"""What the diagonal adds to each row of a triangle, in results: microkernels that cross it, and packing."""


def peaks(problem: Problem, target: CpuTarget) -> tuple[float, float]:
    """Nominal multiply-adds for this problem's types, and bytes from memory, in a second on all threads."""
    cycles = target.threads * CYCLES_PER_SECOND
    return cycles * Arithmetic.of(problem.signature, target).multiply_adds, cycles / MEMORY_CYCLES_PER_BYTE


def vector_instructions_per_cycle(target: CpuTarget) -> float:
    """Of all kinds together. Zen 3 sustains this many; the figure for AVX-512 is its ports'."""
    return 2 if target.vector_bytes == 64 else 2.5


def useful_threads(cycles: float, target: CpuTarget) -> int:
    return max(1, min(target.threads, int(cycles / _CYCLES_WORTH_A_THREAD)))


def launch_cycles(threads: int) -> float:
    return 9000 + 1000 * (threads - 1)


def finish_cycles(problem: Problem, lanes: int, transposes: bool = False) -> float:
    """For one result. Unless the kernel transposes them, those that are not stored by rows go one at a time."""
    if transposes:
        return (4 + 2 * PACK_CYCLES[ROWS] + problem.epilogue.work) / lanes
    return (4 + problem.epilogue.work) / lanes + (0 if problem.stores_by_rows else 2)


def fetch_cycles(matrix: Operand, rows: int, columns: int) -> float:
    """For a block."""
    if matrix.in_panels:
        return rows * columns * element_cycles(matrix) + ceil_div(columns, PANEL_ROWS) * _PIECE_CYCLES
    pieces = rows if matrix.nearest_axis == COLUMNS else columns
    return rows * columns * element_cycles(matrix) + pieces * piece_cycles(matrix, _PIECE_CYCLES)


def element_cycles(matrix: Operand, axis: int | None = None) -> float:
    """To fetch each element along an axis, by default the nearest. The gaps in its lines come with it."""
    stride = matrix.strides[matrix.nearest_axis if axis is None else axis]
    return min(LINE_BYTES, max(1, abs(stride)) * matrix.dtype.size) * MEMORY_CYCLES_PER_BYTE


def piece_cycles(matrix: Operand, wait: float) -> float:
    """Each contiguous piece of a block starts with a wait, unless it is so near the last that all is one stream."""
    return min(wait, max(map(abs, matrix.strides)) * matrix.dtype.size / 32)


def store_cycles(problem: Problem) -> float:
    """For one result."""
    return sum(each.dtype.size for each in problem.outputs) * MEMORY_CYCLES_PER_BYTE


def cut_row_cycles(problem: Problem, columns: int, target: CpuTarget) -> float:
    """For each row of a task of so many columns. Cuts fall between lines only if the rows start on one."""
    pitches = (each.strides[ROWS] * each.dtype.size for each in problem.outputs if each.contiguous_axis == COLUMNS)
    is_shared = target.threads > 1 and columns < problem.n and any(pitch % LINE_BYTES for pitch in pitches)
    return SHARED_LINE_CYCLES if is_shared else 0


def stream_cycles(problem: Problem) -> float:
    """To pass once over every array."""
    return problem.distinct_bytes * MEMORY_CYCLES_PER_BYTE


def overlapped(multiply: float, fetch: float) -> float:
    """The cycles for both at once. Neither hides the other entirely."""
    return max(multiply, fetch) + min(multiply, fetch) / 2


class Tasks(NamedTuple):
    """One way to share out the result, as rectangles. Of several, the least is the best."""

    cycles: float
    """Until the last thread is done."""
    rows: int
    columns: int
    run: int
    """How many rectangles in a row make one block."""
    blocks: int
    threads: int

    @staticmethod
    def of(rows: int, columns: int, run: int, blocks: int, threads: int, cycles_each: float) -> "Tasks":
        # Among many threads some are always slowed, and the rest end by waiting for them. Small blocks shorten that.
        threads = min(threads, blocks)
        waves, straggling = ceil_div(blocks, threads), min(0.4, (threads - 1) / 16)
        return Tasks(launch_cycles(threads) + (waves + straggling) * cycles_each, rows, columns, run, blocks, threads)

    @staticmethod
    def of_triangle(side: int, rows: int, columns: int, run: int, blocks: int, threads: int, cycles: float) -> "Tasks":
        """Only the lower triangle's parts of the rectangles are made, so the first are the largest."""
        threads, waste = min(threads, blocks), _DIAGONAL_WIDTH / side
        mean = min(1, 0.5 + waste)
        largest = min(1, 1 - max(0, min(rows, side) + min(columns, side) - side) ** 2 / (2 * side**2) + waste)
        if largest == mean:
            return Tasks.of(rows, columns, run, blocks, threads, mean * cycles)
        waves = max(largest, blocks * mean / threads) + min(0.75, (threads - 1) / 8) * mean
        return Tasks(launch_cycles(threads) + waves * cycles, rows, columns, run, blocks, threads)


def evenly(extent: int, size: int, grain: int) -> int:
    """As many tasks as `size` gives at the end of the extent's range, but equal ones throughout."""
    return round_up(ceil_div(extent, ceil_div(most(extent), size)), grain)


def split_counts(problem: Problem, target: CpuTarget) -> list[int]:
    """Those that share out evenly, and whose partial sums are small beside A and B."""
    threads, results = target.threads, problem.m * problem.n
    if threads == 1 or problem.batches >= 4 * threads:
        return []
    limit = min(problem.k // _SHALLOWEST_SPLIT, (problem.m + problem.n) * problem.k // max(1, 8 * results))
    return [count for count in (threads // 4, threads, 4 * threads) if 1 < count <= limit]


def why_too_many(tasks: Tasks) -> str | None:
    return "it would need too many tasks" if tasks.blocks > MAX_BLOCKS else None
