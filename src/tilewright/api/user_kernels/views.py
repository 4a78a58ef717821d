"""A user's views: matrices in memory, with a policy for each edge."""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.api.user_kernels.arguments import MAX_VECTOR_BYTES, pair, whole_number
from tilewright.api.user_kernels.distribution import Placed, Shape
from tilewright.api.user_kernels.scopes import Scopes
from tilewright.api.user_kernels.tiles import Source, Tile
from tilewright.api.user_kernels.values import Operand
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import I32, I64
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer import tiles as inner
from tilewright.compiler.writer.copies import can_copy_async, copy_async
from tilewright.compiler.writer.draft import Replay
from tilewright.compiler.writer.values import Index, Value, as_value, constant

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
        start, vector = scopes.index(offset, "offset"), _vector(vector, buffer)
        rows, columns = map(Axis, extents, steps, policies, ("rows", "columns"))
        view = View(scopes, buffer, (rows, columns), start, vector)
        if vector > 1:
            along = view._contiguous_axis
            if along is None:
                raise ValueError("vector: it needs a stride that is the Python integer 1")
            view._require_multiples(shape=extents[along], strides=steps[1 - along], offset=start)
        return view._widened() if view._needs_64_bits else view

    @property
    def _needs_64_bits(self) -> bool:
        """Whether a stride or the offset has them, or the Python integers alone reach past i32."""
        if any(isinstance(x, Value) and x.dtype is I64 for x in (self._offset, *(axis.stride for axis in self._axes))):
            return True
        reaches = [self._offset, *((axis.extent - 1) * axis.stride for axis in self._axes)]
        return sum(abs(each) for each in reaches if isinstance(each, int)) > I32.limits[1]

    def _widened(self) -> View:
        """A row times a stride may overflow, whatever it is then added to. A stride of 0 or 1 keeps its meaning."""
        self._scopes.dtypes.add(I64)
        rows, columns = (
            axis
            if isinstance(axis.stride, int) and axis.stride in (0, 1)
            else axis._replace(stride=_as_i64(axis.stride))
            for axis in self._axes
        )
        return View(self._scopes, self._buffer, (rows, columns), _as_i64(self._offset), self._vector)

    def __repr__(self) -> str:
        return f"<a view of {self._buffer.name}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self!r} is only a place in memory; load a tile from it, and compute with that")

    @property
    def T(self) -> View:  # noqa: N802
        self._scopes.check_open(self._scope, "the view")
        return View(self._scopes, self._buffer, self._axes[::-1], self._offset, self._vector)

    def load(self, row: Operand, column: Operand, shape: Shape, per: str = "thread") -> Tile:
        """The tile whose first element is at `row` and `column`: each thread's own, or with "block", one for all."""
        shape, is_blocks = tile_shape(shape), is_per_block(per)
        origin = self._origin(row, column, shape)
        if self._contiguous_axis != ROWS:
            return self._load(origin, shape, is_blocks)
        # Only along rows do registers hold vectors, and neighbouring threads read neighbours.
        as_it_lies = self.T._load(origin[::-1], shape[::-1], is_blocks)
        if not is_blocks and self._vector > 1:
            return as_it_lies.T
        tile = self._load(origin, shape, is_blocks)
        tile._transpose = as_it_lies
        return tile

    def _load(self, origin: tuple[Index, Index], shape: Shape, is_blocks: bool) -> Tile:
        def source(w: Replay, placed: Placed) -> inner.View:
            return self._at(w, origin, shape, placed, is_store=False)

        def write(w: Replay, placed: Placed) -> inner.Tile:
            return source(w, placed).load(placed.layout)

        tile = Tile.new(self._scopes, shape, self._buffer.dtype, is_blocks, write, self._run)
        tile._source = source if is_blocks and not self._buffer.writable else None
        return tile

    def store(self, row: Operand, column: Operand, tile: Tile) -> None:
        """Writes a tile, with its first element at `row` and `column`."""
        if not isinstance(tile, Tile):
            raise TypeError(f"tile must be a tile, but is {tile!r}; make one with w.tile, or use w.store")
        if not self._buffer.writable:
            raise TypeError("the view is of an input, which cannot be written; declare it with w.output")
        self._scopes.check(tile, "tile", self._buffer.dtype)
        source = tile._source if self._scopes.writer.ends_with(tile._statement) else None
        origin = self._origin(row, column, tile.shape)
        if source and self._buffer.space == "shared":
            self._copy(origin, tile, source)
        elif self._contiguous_axis == ROWS and not tile._is_blocks and self._vector > 1:
            self.T._store(origin[::-1], tile.T)
        else:
            self._store(origin, tile)

    def _store(self, origin: tuple[Index, Index], tile: Tile) -> None:
        registers = tile._read("tile")
        tile._distribution.offer_vector(self._run)

        def write(w: Replay) -> None:
            placed = tile._distribution.placed(w, tile.shape)
            placed.store(self._at(w, origin, tile.shape, placed, is_store=True), registers(w))

        self._scopes.writer.later(write)

    def _copy(self, origin: tuple[Index, Index], tile: Tile, source: Source) -> None:
        """From an input to shared memory. No thread can rely on it before a barrier, so it may be asynchronous."""
        tile._distribution.offer_vector(self._run)
        self._scopes.writer.may_copy_async = True

        def write(w: Replay) -> None:
            placed = tile._distribution.placed(w, tile.shape)
            here, there = source(w, placed), self._at(w, origin, tile.shape, placed, is_store=True)
            if not placed.has_copies and can_copy_async(here, there, placed.layout):
                copy_async(here, there, placed.layout)
            else:
                placed.store(there, here.load(placed.layout))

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
            self._scopes.size_rules.require(number, argument, multiple=self._vector)

    def _origin(self, row: Operand, column: Operand, shape: Shape) -> tuple[Index, Index]:
        scopes = self._scopes
        scopes.check_open(self._scope, "the view")
        origin = scopes.index(row, "row"), scopes.index(column, "column")
        if any(isinstance(start, int) and start < 0 for start in origin):
            raise ValueError(f"a tile cannot start at a negative row or column, but this one starts at {origin}")
        for axis, size in zip(self._axes, shape, strict=True):
            if axis.edge in ("clamped", "overlapping"):
                scopes.size_rules.require(
                    axis.extent, f"the view's {axis.name}", least=size if axis.edge == "overlapping" else 1
                )
        if (along := self._contiguous_axis) is not None and shape[along] > 1:
            self._require_multiples(**{("row", "column")[along]: origin[along]})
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


def _as_i64(number: Index) -> Value:
    return constant(number, I64) if isinstance(number, int) else number.cast(I64)


def _vector(given: object, buffer: ir.Buffer) -> int:
    widest = MAX_VECTOR_BYTES // buffer.dtype.size
    if not isinstance(given, int | np.integer) or given < 1 or widest % given:
        raise ValueError(f"vector must be a power of two, and for {buffer.dtype} at most {widest}, but is {given!r}")
    return int(given)
