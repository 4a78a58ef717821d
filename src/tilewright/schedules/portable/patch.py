"""What one thread reads of an operand in a step, along whichever axis is contiguous."""

from math import gcd

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer.values import Index, Value, join, minimum
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.schedules.input import Input

MAX_LANES = 4


def widest_run(extent: int, dtype: DType) -> int:
    """The widest vector of `dtype` that divides `extent`."""
    return gcd(extent, MAX_LANES, VECTOR_BYTES // dtype.size)


class Patch:
    """`depth` steps of K by `width` rows of A or columns of B, from an input whose axes are [K, M or N].

    Past the edge of M or N, a clamped patch reads the last line again. That needs no mask in the main
    loop, and only spoils results that are never stored.
    """

    def __init__(self, source: Input, k: Index, first: Index, depth: int, width: int, clamped: bool = True) -> None:
        self.depth, self.source = depth, source
        self.lanes = width if source.is_contiguous(COLUMNS) and source.vector % width == 0 else 1
        starts, extent = [first + line for line in range(0, width, self.lanes)], source.extents[COLUMNS]
        if clamped and extent is not None:
            starts, source = [minimum(start, extent - self.lanes) for start in starts], source.inside(COLUMNS)
        self.lines = [source.at(k, start).looked_up([(0, 0)]) for start in starts]

    def fetch(self, k: Index, checked: bool) -> list[Value]:
        """The raw elements from `k` on, as one vector of `width` for each step. Unless `checked`, all are inside K."""
        lines = self.lines if checked else [line.inside(ROWS) for line in self.lines]
        if not self.source.is_k_major:
            return [join([line.read(k + step, 0, self.lanes) for line in lines]) for step in range(self.depth)]
        run, steps = gcd(self.depth, MAX_LANES), []
        for start in range(0, self.depth, run):
            runs = [line.transposed.read(0, k + start, run) for line in lines]
            steps += [join([each[step] for each in runs]) for step in range(run)]
        return steps

    def decode(self, steps: list[Value]) -> dict[int, Value]:
        """By their distance along K from the first."""
        return dict(enumerate(map(self.source.decode, steps)))
