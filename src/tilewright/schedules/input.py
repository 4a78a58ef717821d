"""From memory to the compute type: the one way by which every schedule reads A and B."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from tilewright.compiler.ir.types import I32, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, clamp, constant
from tilewright.gemm.formats import Format
from tilewright.gemm.operand import OperandType


@dataclass(frozen=True)
class Lookup:
    """Where the lines of a gathered input start. An id that is out of range gives the nearest line."""

    axis: int
    ids: View
    last_id: Value
    last_line: Value
    pitch: Index
    origin: Index = 0
    known: Mapping[int, Value] = field(default_factory=dict)
    """The starts that have been looked up already, by their distance from the origin."""

    def moved(self, lines: Index) -> Lookup:
        known = {line - lines: start for line, start in self.known.items()} if isinstance(lines, int) else {}
        return replace(self, origin=self.origin + lines, known=known)

    def start(self, line: Index) -> Value:
        if isinstance(line, int) and line in self.known:
            return self.known[line]
        w = self.ids.w
        place = w.let("id_place", clamp(self.origin + line, self.last_id))
        found = self.ids.read(place, place)  # They are broadcast along one axis or the other.
        return w.let("line_start", clamp(found, self.last_line).cast(self.last_line.dtype) * self.pitch)


@dataclass(frozen=True, kw_only=True)
class Input(View):
    """A view of A's or B's raw words. A family moves those as it likes, and decodes them where it is cheapest."""

    format: Format
    compute: DType
    k_axis: int
    lookup: Lookup | None = None
    """If it is gathered. Its own stride along that axis is then zero."""

    @staticmethod
    def of(view: View, operand: OperandType, compute: DType) -> Input:
        return Input(**vars(view), format=operand.format, compute=compute, k_axis=operand.role.k_axis)

    def gathered(self, axis: int, ids: View, count: Value) -> Self:
        """With its `count` rows or columns looked up in `ids`."""
        last_line, zero = self.w.scalar(f"{self.buffer.name}_last_line", I32), constant(0, I32)
        strides = (zero, self.strides[COLUMNS]) if axis == ROWS else (self.strides[ROWS], zero)
        return replace(self, strides=strides, lookup=Lookup(axis, ids, count - 1, last_line, self.strides[axis]))

    def looked_up(self, places: Iterable[tuple[int, int]]) -> Self:
        """If it is gathered, finds the lines of these places now, so that a loop along K need not."""
        if (lookup := self.lookup) is None:
            return self
        lines = dict.fromkeys(place[lookup.axis] for place in places)
        return replace(self, lookup=replace(lookup, known={line: lookup.start(line) for line in lines}))

    def index(self, row: Index, column: Index) -> Index:
        index = super().index(row, column)
        return index + self.lookup.start((row, column)[self.lookup.axis]) if self.lookup else index

    def at(self, row: Index, column: Index) -> Self:
        if (lookup := self.lookup) is None:
            return super().at(row, column)
        return replace(replace(self, lookup=None).at(row, column), lookup=lookup.moved((row, column)[lookup.axis]))

    @property
    def transposed(self) -> Self:
        lookup = self.lookup and replace(self.lookup, axis=1 - self.lookup.axis)
        return replace(super().transposed, k_axis=1 - self.k_axis, lookup=lookup)

    @property
    def is_k_major(self) -> bool:
        return self.is_contiguous(self.k_axis) and not self.is_contiguous(1 - self.k_axis)

    @property
    def needs_decoding(self) -> bool:
        return self.format.dtype is not self.compute

    def decode(self, raw: Value) -> Value:
        if not self.needs_decoding:
            return raw
        return self.w.let("decoded", self.format.decode(self.w, raw, self.compute))
