"""An operand in shared memory: swizzled stages, in whichever order it has in global memory."""

from typing import NamedTuple, TypeVar

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.layout import COLUMNS, Layout
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.schedules.input import Input

BANKS_BYTES = 128
_Number = TypeVar("_Number", bound=Index)


class Copiers(NamedTuple):
    """The threads that fill some stages, if they are only part of the block."""

    thread: Value
    threads: int
    across: int
    """How many of them share a row."""


class Stages:
    """`lines` rows of A or columns of B, by `depth` of K, from an input whose axes are [M or N, K].

    Rows and columns here are those of memory: a row is contiguous. Its pieces are permuted by XOR with
    the row's number, so that reading down a column meets every bank.
    """

    def __init__(self, source: Input, shared: Buffer, lines: int, depth: int, copiers: Copiers | None = None) -> None:
        self.w = w = source.w
        self.input = source
        self.shared = shared
        self.dtype = shared.dtype
        self.is_k_major = source.is_contiguous(COLUMNS)
        self.rows, self.width = self.oriented(lines, depth)
        self.vector = VECTOR_BYTES // self.dtype.size
        # Four neighbouring lanes read neighbouring elements; or eight, where ldmatrix cannot transpose their words.
        self._piece = 8 if self.dtype.size == 4 and not self.is_k_major else max(self.vector, 4)
        self._period = BANKS_BYTES // self.dtype.size // self._piece
        """The pattern repeats after this many rows, and pieces."""

        thread, threads, across = copiers or (w.thread_id, w.threads, self.width // self.vector)
        self.copy_layout = Layout.spread((self.rows, self.width), (threads // across, across), self.vector)
        row, column = self.copy_layout.origin(thread)
        own = w.let("copy_row", row), w.let("copy_column", column)
        self._source = (source if self.is_k_major else source.transposed).at(*own).looked_up(self.copy_layout.offsets)
        self.copy_cursor = Cursor(self, *own, self.copy_layout.offsets)

    def oriented(self, line: _Number, k: _Number) -> tuple[_Number, _Number]:
        """As a row and a column."""
        return (line, k) if self.is_k_major else (k, line)

    def source(self, k: Index) -> View:
        """From this thread's first vector of the step at `k`."""
        return self._source.at(*self.oriented(0, k))

    def swizzled(self, row: Value, column: Value) -> Value:
        pieces = min(self._period, self.width // self._piece)
        return row * self.width + (column ^ (row // (self._period // pieces) & pieces - 1) * self._piece)

    def within_pattern(self, row: int, column: int) -> tuple[int, int]:
        return row % self._period, column % (self._period * self._piece)


class Cursor:
    """A thread's accesses at fixed distances from its own place. Those a whole pattern apart share an address."""

    def __init__(self, stages: Stages, row: Value, column: Value, offsets: tuple[tuple[int, int], ...]) -> None:
        self._stages = stages
        self._starts = {
            near: stages.w.let(f"in_{stages.shared.name}", stages.swizzled(row + near[0], column + near[1]))
            for near in dict.fromkeys(stages.within_pattern(*offset) for offset in offsets)
        }

    def index(self, stage: Index, row: int, column: int) -> Value:
        stages, near = self._stages, self._stages.within_pattern(row, column)
        far = (row - near[0]) * stages.width + column - near[1]
        return self._starts[near] + stage * (stages.rows * stages.width) + far
