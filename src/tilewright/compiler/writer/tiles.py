"""Tiles in registers and views in memory. Both exist only while a kernel is being written."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Self

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import I32
from tilewright.compiler.isa.common import prefetch
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.values import Index, Value, clamp, counting, join, minimum
from tilewright.errors import KernelError


@dataclass(frozen=True)
class Tile:
    """One thread's share of a matrix: a vector register for each of its layout's offsets."""

    layout: Layout
    registers: tuple[Value, ...]

    def __post_init__(self) -> None:
        lanes = [each.lanes for each in self.registers]
        count, run = len(self.layout.offsets), self.layout.run
        if lanes != [run] * count:
            raise KernelError(f"the layout needs {count} registers of {run} lanes, but got lanes {lanes}")

    @staticmethod
    def split(layout: Layout, value: Value) -> Tile:
        """Cuts one long vector into registers."""
        run = layout.run
        return Tile(layout, tuple(value[lane : lane + run] for lane in range(0, value.lanes, run)))

    def joined(self) -> Value:
        return join(self.registers)

    def items(self) -> list[tuple[int, int, Value]]:
        """Each register, after its row and column from the thread's origin."""
        return [(*offset, each) for offset, each in zip(self.layout.offsets, self.registers, strict=True)]

    def read(self, row: int, column: int, lanes: int = 1) -> Value:
        """Neighbours in a row, from the thread's origin. A tile of one row or column is broadcast."""
        (rows, columns), run = self.layout.shape, self.layout.run
        row, places = row if rows > 1 else 0, range(column, column + lanes) if columns > 1 else [0]
        return join([self._by_offset[row, at - at % run][at % run] for at in places]).splat(lanes)

    @cached_property
    def _by_offset(self) -> dict[tuple[int, int], Value]:
        return dict(zip(self.layout.offsets, self.registers, strict=True))

    def map(self, function: Callable[[Value], Value]) -> Tile:
        return Tile(self.layout, tuple(function(register) for register in self.registers))


@dataclass(frozen=True)
class View:
    """A strided matrix in a buffer. Past an edge, reads give zero and writes do nothing."""

    w: KernelWriter
    buffer: ir.Buffer
    strides: tuple[Index, Index]
    offset: Index = 0
    extents: tuple[Value | None, Value | None] = (None, None)
    """How many rows and columns remain before the edge. None: there is no edge to check."""
    vector: int = 1
    """Where the target needs it: runs of this many contiguous elements are aligned and never cut."""
    axis_names: tuple[str, str] = ("rows", "columns")
    """For the generated source."""
    clamps: tuple[bool, bool] = (False, False)
    """Along these axes, a read past the edge gives the last row or column again."""

    @property
    def transposed(self) -> Self:
        strides, extents, names = self.strides[::-1], self.extents[::-1], self.axis_names[::-1]
        return replace(self, strides=strides, extents=extents, axis_names=names, clamps=self.clamps[::-1])

    def is_contiguous(self, axis: int) -> bool:
        return isinstance(stride := self.strides[axis], int) and stride == 1

    def is_broadcast(self, axis: int) -> bool:
        return isinstance(stride := self.strides[axis], int) and stride == 0 and self.extents[axis] is None

    def index(self, row: Index, column: Index) -> Index:
        return self.offset + row * self.strides[ROWS] + column * self.strides[COLUMNS]

    def at(self, row: Index, column: Index) -> Self:
        """The same matrix, with its origin moved."""
        name, (rows, columns) = self.buffer.name, self.extents
        offset = self.index(row, column)
        return replace(
            self,
            offset=offset if isinstance(offset, int) else self.w.let(f"{name}_at", offset),
            extents=(
                None if rows is None else self.w.let(f"{name}_{self.axis_names[ROWS]}_left", rows - row),
                None if columns is None else self.w.let(f"{name}_{self.axis_names[COLUMNS]}_left", columns - column),
            ),
        )

    def inside(self, *axes: int) -> Self:
        """Without the edge checks along `axes`, where the caller has made them."""
        rows, columns = (None if axis in axes else extent for axis, extent in enumerate(self.extents))
        return replace(self, extents=(rows, columns))

    def moved_back(self, axes: Container[int], origin: tuple[Index, Index], shape: tuple[int, int]) -> list[Index]:
        """The origin of a tile, moved along `axes` as far as it must be to end at the edge."""
        return [
            minimum(start, extent - size) if axis in axes and extent is not None else start
            for axis, (start, size, extent) in enumerate(zip(origin, shape, self.extents, strict=True))
        ]

    def prefetch(self, row: Index, column: Index, into_l1: bool = False) -> None:
        hint = prefetch(self.buffer.space, 1 if into_l1 else 2)
        # A CPU ignores a hint outside its memory, which is cheaper than checking.
        inside = None if self.w.target.masks_lanes else self.mask(row, column, 1)
        with nullcontext() if inside is None else self.w.when(inside):
            self.w.call(hint, element(self.buffer, self.index(row, column)))

    def read(self, row: Index, column: Index, lanes: int = 1) -> Value:
        """`lanes` neighbours in a row."""
        if self.is_broadcast(COLUMNS):
            return self._load(row, 0, 1).splat(lanes)
        piece = self._widest_access(lanes)
        return join([self._load(row, column + lane, piece) for lane in range(0, lanes, piece)])

    def _load(self, row: Index, column: Index, lanes: int) -> Value:
        if any(self.clamps):
            clamped = [axis for axis in (ROWS, COLUMNS) if self.clamps[axis]]
            row, column = self.moved_back(clamped, (row, column), (1, 1))
            return replace(self.inside(*clamped), clamps=(False, False))._load(row, column, lanes)
        return self.w.load(self.buffer, self.index(row, column), lanes, self.mask(row, column, lanes))

    def write(self, row: Index, column: Index, value: Value) -> None:
        piece = self._widest_access(value.lanes)
        if piece < value.lanes and isinstance(value.expr, ir.Op):
            value = self.w.let(f"to_{self.buffer.name}", value)
        for lane in range(0, value.lanes, piece):
            at = column + lane
            self.w.store(self.buffer, self.index(row, at), value[lane : lane + piece], self.mask(row, at, piece))

    def load(self, layout: Layout) -> Tile:
        """This thread's registers of a tile. The view's origin is the thread's own."""
        places = [
            (0 if self.is_broadcast(ROWS) else row, 0 if self.is_broadcast(COLUMNS) else column)
            for row, column in layout.offsets
        ]
        loaded = {place: self.read(*place, layout.run) for place in dict.fromkeys(places)}
        return Tile(layout, tuple(loaded[place] for place in places))

    def store(self, tile: Tile) -> None:
        for row, column, register in tile.items():
            self.write(row, column, register)

    def _widest_access(self, lanes: int) -> int:
        if not self.is_contiguous(COLUMNS) or self.clamps[COLUMNS]:
            return 1
        if self.w.target.masks_lanes:
            return lanes
        return max(piece for piece in (1, 2, 4, 8, 16) if lanes % piece == 0 and piece <= self.vector)

    def mask(self, row: Index, column: Index, lanes: int) -> Value | None:
        """Whether an access lies inside. None stands for "always"."""
        rows, columns = self.extents
        if columns is None:
            return None if rows is None else rows > row
        if lanes == 1 or not self.w.target.masks_lanes:
            inside = columns > column
        else:
            remaining = clamp(columns - column, lanes).cast(I32)
            inside = counting(0, lanes, I32) < remaining
        return inside if rows is None else (rows > row) & inside


def any_lane(w: KernelWriter, mask: Value) -> Value:
    mask = w.let("mask", mask)
    while mask.lanes % 2 == 0:
        mask = w.let("either", mask[: mask.lanes // 2] | mask[mask.lanes // 2 :])
    return reduce(operator.or_, (mask[lane] for lane in range(mask.lanes)))


def transpose(w: KernelWriter, rows: list[Value]) -> list[Value]:
    """Transposes a square of vectors, by swapping ever larger blocks across the diagonal."""
    size, rows, block = len(rows), list(rows), 1
    while block < size:
        low = [lane + size - block if lane & block else lane for lane in range(size)]
        for top in (row for row in range(size) if not row & block):
            pair = join([rows[top], rows[top + block]])
            rows[top] = w.let("mixed", pair[low])
            rows[top + block] = w.let("mixed", pair[[lane + block for lane in low]])
        block *= 2
    return rows


def fold(w: KernelWriter, vectors: list[Value]) -> Value:
    """The sum of each vector's lanes, side by side. Pairs of vectors share each addition."""
    count, partials = len(vectors), vectors[0].lanes
    while partials > 1:
        partials //= 2
        pairs = [join(vectors[first : first + 2]) for first in range(0, len(vectors), 2)]
        vectors = []
        for pair in pairs:
            low = [lane for lane in range(pair.lanes) if not lane & partials]
            vectors.append(w.let("folded", pair[low] + pair[[lane + partials for lane in low]]))
    return join(vectors)[:count]
