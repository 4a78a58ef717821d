"""What the CPU schedules share: the cost of threads, and the loop from sums in scratch to the output."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.layout import COLUMNS, ROWS, Layout
from tilewright.problem import Problem
from tilewright.schedules.gemm import sum_type
from tilewright.schedules.output import Output
from tilewright.target import CpuTarget
from tilewright.writer.tiles import View
from tilewright.writer.values import Value, ceil_div

LINE_BYTES = 64
CYCLES_PER_SECOND = 3e9
TASK_CYCLES = 400
"""What it costs to claim and set up a task."""
_CYCLES_WORTH_A_THREAD = 15_000
_STREAM_CYCLES_PER_BYTE = 1 / 4


def peaks(problem: Problem, target: CpuTarget) -> tuple[float, float]:
    """Nominal multiply-adds for this problem's types, and bytes from memory, in a second on all threads."""
    cycles = target.threads * CYCLES_PER_SECOND
    return cycles * 2 * target.vector_bytes / sum_type(problem.acc).size, cycles / _STREAM_CYCLES_PER_BYTE


class Tasks(NamedTuple):
    """One way to share out the result, as rectangles. Of several, the least is the best."""

    finish: float
    """When the last thread should be done, in cycles, with the waiting that only tells cuts apart."""
    cycles: float
    """The same on an even, quiet machine, by which families are compared."""
    rows: int
    columns: int
    blocks: int
    threads: int

    @staticmethod
    def of(rows: int, columns: int, blocks: int, threads: int, cycles_each: float, waits_each: float = 0) -> "Tasks":
        # Among many threads some are always slowed, and the rest end by waiting for them. Small tasks shorten that.
        rounds, straggling = ceil_div(blocks, threads), min(1.5, max(0, threads - 2) / 8)
        finish = (rounds + straggling) * (cycles_each + waits_each)
        return Tasks(finish, rounds * cycles_each, rows, columns, blocks, min(threads, blocks))


def useful_threads(cycles: float, target: CpuTarget) -> int:
    return max(1, min(target.threads, int(cycles / _CYCLES_WORTH_A_THREAD)))


def finish_rows(output: Output, sums: Sequence[View], rows: Value, columns: Value, lanes: int, vectors: int) -> None:
    """Finishes `rows`×`columns` results from a view of each product's sums.

    The sums were just written, so they come from the nearest cache. A rolled loop over them leaves the
    epilogue every register, and keeps its code, and so its compile time, small.
    """
    w = output.gemm.w
    width = lanes * vectors
    whole = w.let("whole_columns", columns // width * width)
    with w.loop("out_row", 0, rows) as row:
        for edge, first, last, step in ((False, 0, whole, width), (True, whole, columns, lanes)):
            layout = Layout.spread((1, step), (1, 1), lanes)
            with w.loop("out_column", first, last, step) as column:
                checked = output.inside(ROWS) if edge else output.inside(ROWS, COLUMNS)
                checked.at(row, column).finish([view.at(row, column).load(layout) for view in sums])
