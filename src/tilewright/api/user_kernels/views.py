"""A user's views: matrices in memory, with a policy for each edge."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from tilewright.api.user_kernels.distribution import Placed, Shape
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.values import MAX_VECTOR_BYTES, Operand, Scopes, pair, whole_number
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer import tiles as inner
from tilewright.compiler.writer.draft import Replay
from tilewright.compiler.writer.values import Index, as_value

EDGES = ("none", "masked", "clamped", "overlapping")
_MAX_EXTENT = 1 << 20


class Axis(NamedTuple):
    extent: Index
    stride: Index
    edge: str
    name: str


def tile_shape(shape: Any) -> Shape:
    rows, columns = (whole_number(each, "shape", 1, _MAX_EXTENT) for each in pair(shape, "shape"))
    return rows, columns


def is_per_block(per: object) -> bool:
    if not isinstance(per, str) or per not in ("thread", "block"):
        raise ValueError(f'per must be "thread" or "block", but is {per!r}')
    return per == "block"


class View:
    """A strided matrix in an array. `w.view` makes one."""

    def __init__(self, scopes: Scopes, buffer: ir.Buffer, axes: tuple[Axis, Axis], offset: Index, vector: int) -> None:
        self._scopes, self._scope, self._dtype = scopes, scopes.open[-1], buffer.dtype
        self._buffer, self._axes, self._offset, self._vector = buffer, axes, offset, vector

    @staticmethod
    def checked(
        scopes: Scopes, buffer: ir.Buffer, shape: Any, strides: Any, offset: Operand, edges: Any, vector: int
    ) -> View:
        if buffer.space == "registers":
            raise TypeError("buffer: a register array has no views; use w.tile")
        extents = [scopes.index(each, "shape") for each in pair(shape, "shape")]
        steps = (
            [extents[COLUMNS], 1] if strides is None else [scopes.index(x, "strides") for x in pair(strides, "strides")]
        )
        policies = pair((edges, edges) if isinstance(edges, str) else edges, "edges")
        if not all(isinstance(each, str) and each in EDGES for each in policies):
            raise ValueError(f"edges must be one of {', '.join(EDGES)}, or a pair of them, but is {edges!r}")
        if any(isinstance(each, int) and each < 1 for each in extents):
            raise ValueError(f"shape must be positive, but is {shape!r}")
        rows, columns = map(Axis, extents, steps, policies, ("rows", "columns"))
        view = View(scopes, buffer, (rows, columns), scopes.index(offset, "offset"), _vector(vector, buffer))
        if view._vector > 1:
            along = view._contiguous_axis
            if along is None:
                raise ValueError("vector: it needs a stride that is the Python integer 1")
            view._require_multiples(shape=extents[along], strides=steps[1 - along], offset=view._offset)
        return view

    def __repr__(self) -> str:
        return f"<a view of {self._buffer.name}>"

    @property
    def T(self) -> View:  # noqa: N802
        self._scopes.check_open(self._scope, "the view")
        return View(self._scopes, self._buffer, self._axes[::-1], self._offset, self._vector)

    def load(self, row: Operand, column: Operand, shape: Shape, per: str = "thread") -> Tile:
        """The tile whose first element is at `row` and `column`: each thread's own, or with "block", one for all."""
        shape, is_blocks = tile_shape(shape), is_per_block(per)
        origin = self._origin(row, column, shape)

        def write(w: Replay, placed: Placed) -> inner.Tile:
            return self._at(w, origin, shape, placed, is_store=False).load(placed.layout)

        return Tile.new(self._scopes, shape, self._buffer.dtype, is_blocks, write, self._run)

    def store(self, row: Operand, column: Operand, tile: Tile) -> None:
        """Writes a tile, with its first element at `row` and `column`."""
        if not isinstance(tile, Tile):
            raise TypeError(f"tile must be a tile, but is {tile!r}; make one with w.tile, or use w.store")
        if not self._buffer.writable:
            raise TypeError("the view is of an input, which cannot be written; declare it with w.output")
        self._scopes.check(tile, "tile", self._buffer.dtype)
        origin, registers, root = self._origin(row, column, tile.shape), tile._read("tile"), tile._distribution.root
        root.vector = max(root.vector, self._run)

        def write(w: Replay) -> None:
            placed = tile._distribution.placed(w, tile.shape)
            view, is_original = self._at(w, origin, tile.shape, placed, is_store=True), placed.holds_original()
            with nullcontext() if is_original is None else w.when(is_original):
                view.store(registers(w))

        self._scopes.writer.later(write)

    def __matmul__(self, other: Any) -> Any:
        return self._scopes.functions.multiply(self, other)

    @property
    def _contiguous_axis(self) -> int | None:
        return next(
            (axis for axis in (COLUMNS, ROWS) if isinstance(x := self._axes[axis].stride, int) and x == 1), None
        )

    @property
    def _run(self) -> int:
        """Registers are vectors along a row."""
        return self._vector if self._contiguous_axis == COLUMNS else 1

    def _require_multiples(self, **numbers: Index) -> None:
        for argument, number in numbers.items():
            self._scopes.require(number, argument, multiple=self._vector)

    def _origin(self, row: Operand, column: Operand, shape: Shape) -> tuple[Index, Index]:
        scopes = self._scopes
        scopes.check_open(self._scope, "the view")
        origin = scopes.index(row, "row"), scopes.index(column, "column")
        if any(isinstance(start, int) and start < 0 for start in origin):
            raise ValueError(f"a tile cannot start at a negative row or column, but this one starts at {origin}")
        for axis, size in zip(self._axes, shape, strict=True):
            if axis.edge in ("clamped", "overlapping"):
                scopes.require(axis.extent, f"the view's {axis.name}", least=size if axis.edge == "overlapping" else 1)
        if self._run > 1 and shape[COLUMNS] > 1:
            self._require_multiples(column=origin[COLUMNS])
        return origin

    def _whole(self, w: Replay) -> inner.View:
        rows, columns = self._axes
        strides, names = (rows.stride, columns.stride), (rows.name, columns.name)
        return inner.View(w, self._buffer, strides, self._offset, vector=self._vector, axis_names=names)

    def _at(self, w: Replay, origin: tuple[Index, Index], shape: Shape, placed: Placed, is_store: bool) -> inner.View:
        """From this thread's first element of a tile, with the checks that the edges need."""
        edges = [
            "none"
            if isinstance(start, int) and isinstance(axis.extent, int) and start + size <= axis.extent
            else axis.edge
            for axis, start, size in zip(self._axes, origin, shape, strict=True)
        ]
        rows, columns = (
            None if edge == "none" else as_value(x.extent) for x, edge in zip(self._axes, edges, strict=True)
        )
        clamp_rows, clamp_columns = (edge == "clamped" and not is_store for edge in edges)
        # A tile that moves back stays aligned only if it is whole vectors wide.
        vector = gcd(self._run, shape[COLUMNS])
        view = replace(self._whole(w), extents=(rows, columns), clamps=(clamp_rows, clamp_columns), vector=vector)
        overlapping = [axis for axis in (ROWS, COLUMNS) if edges[axis] == "overlapping"]
        (row, column), (down, across) = view.moved_back(overlapping, origin, shape), placed.origin()
        return view.inside(*overlapping).at(
            w.let("row", as_value(row + down)), w.let("column", as_value(column + across))
        )


def _vector(given: object, buffer: ir.Buffer) -> int:
    widest = MAX_VECTOR_BYTES // buffer.dtype.size
    if not isinstance(given, int | np.integer) or given < 1 or widest % given:
        raise ValueError(f"vector must be a power of two, and for {buffer.dtype} at most {widest}, but is {given!r}")
    return int(given)
