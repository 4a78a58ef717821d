"""From the swizzled stages into a warp's registers."""

from tilewright.compiler.isa.matrix import Fragment
from tilewright.compiler.layout import COLUMNS
from tilewright.compiler.writer.fragments import FragmentReader
from tilewright.compiler.writer.values import Index, Value
from tilewright.schedules.mma.stage import Cursor, Stages


class Fragments:
    """One for each instruction along a warp's `lines`, from line `first`. The layout's axes are [M or N, K]."""

    def __init__(self, stages: Stages, layout: Fragment, first: Value, lines: int, lane: Value) -> None:
        w, self.stages = stages.w, stages
        self.reader = reader = FragmentReader(w, stages.shared, layout, lines, stages.is_k_major, stages.vector)
        row, column = stages.oriented(*reader.origin(first, lane))
        steps = range(0, stages.width if stages.is_k_major else stages.rows, layout.shape[COLUMNS])
        offsets = tuple(stages.oriented(line, k + step) for step in steps for line, k in reader.places)
        self.cursor = Cursor(stages, w.let("own_row", row), w.let("own_column", column), offsets)

    def read(self, stage: Index, first_k: int) -> list[Value]:
        places = (self.stages.oriented(line, first_k + k) for line, k in self.reader.places)
        return self.reader.read([self.cursor.index(stage, *place) for place in places], self.stages.input.decode)
