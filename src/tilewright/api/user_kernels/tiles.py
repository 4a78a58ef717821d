"""A user's tiles: matrices in the registers of one thread, or of a whole block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from tilewright.api.user_kernels.distribution import Distribution, Placed, Product, Shape, broadcast, broadcasts_to
from tilewright.api.user_kernels.scopes import Scopes
from tilewright.api.user_kernels.staging import Staged, stage
from tilewright.api.user_kernels.values import Elementwise, Operand, Value, in_place
from tilewright.compiler.ir.types import BOOL, I32, U32, DType, Type
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer import tiles as inner
from tilewright.compiler.writer.draft import Replay
from tilewright.compiler.writer.shuffle import Combine, reduce_tile
from tilewright.compiler.writer.values import Value as Register
from tilewright.compiler.writer.values import constant, counting, join

Lowering: TypeAlias = Callable[..., Register]
"""Takes a target's writer, and a register of each operand."""
Write: TypeAlias = Callable[[Replay, Placed], inner.Tile]
Source: TypeAlias = Callable[[Replay, Placed], inner.View]
Accumulate: TypeAlias = Callable[[Replay, Placed, inner.Tile], inner.Tile]


class Tile(Elementwise):
    """A matrix in registers. Each thread has its own, or the block's threads hold one between them."""

    def __init__(
        self, scopes: Scopes, shape: Shape, dtype: DType, is_blocks: bool, distribution: Distribution, write: Write
    ) -> None:
        super().__init__(scopes, dtype, scopes.open[-1])
        self.shape, self._is_blocks, self._distribution = shape, is_blocks, distribution
        self._is_read = False
        self._add_to: Accumulate | None = None
        """If it is a product: how to add that to other accumulators instead."""
        self._source: Source | None = None
        """If it is loaded from an input: where, so that it can be copied to shared memory directly."""
        self._transpose: Tile | None = None
        """A tile that is known to be this one's transpose. A product stages that, and reads it the other way."""

        def write_if_read(w: Replay) -> None:
            if self._is_read:
                w.written[self] = write(w, distribution.placed(w, shape))

        self._statement = scopes.writer.later(write_if_read)

    @staticmethod
    def new(scopes: Scopes, shape: Shape, dtype: DType, is_blocks: bool, write: Write, vector: int = 1) -> Tile:
        distribution = Distribution(shape, scopes.writer.threads if is_blocks else 1, vector)
        return Tile(scopes, shape, dtype, is_blocks, distribution, write)

    @staticmethod
    def filled(scopes: Scopes, shape: Shape, value: Register, is_blocks: bool) -> Tile:
        value = scopes.writer.let("value", value)
        return Tile.new(scopes, shape, value.dtype, is_blocks, lambda _, placed: _same_everywhere(placed, value))

    def __repr__(self) -> str:
        owner, (rows, columns) = "block" if self._is_blocks else "thread", self.shape
        return f"<a {owner}'s {rows}×{columns} tile of {self._dtype}>"

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{self!r} is no array, and has no values while the kernel is written; to multiply it, use @")

    def _read(self, argument: str) -> Callable[[Replay], inner.Tile]:
        self._scopes.check(self, argument, self._dtype)
        self._is_read = True
        return lambda w: w.written[self]

    def _like(self, write: Write, shape: Shape | None = None, dtype: DType | None = None) -> Tile:
        return Tile(self._scopes, shape or self.shape, dtype or self._dtype, self._is_blocks, self._distribution, write)

    # ---- Element by element

    def _map(
        self,
        label: str,
        name: str,
        lower: Lowering,
        operands: Sequence[Operand],
        dtypes: Sequence[DType],
        result: DType,
    ) -> Tile:
        """`lower` on each element of the operands, which have `dtypes`. This tile is one of them."""
        shape, distribution, operands = self._meet(label, operands)
        readers = [self._reader(each, label, dtype) for each, dtype in zip(operands, dtypes, strict=True)]

        def write(w: Replay, placed: Placed) -> inner.Tile:
            layout = placed.layout
            args = ([read(w, row, column, layout.run) for read in readers] for row, column in layout.offsets)
            return inner.Tile(layout, tuple(w.let(name, lower(w, *each)) for each in args))

        return Tile(self._scopes, shape, result, self._is_blocks, distribution, write)

    def _broadcast_shape(self, argument: str, operands: Sequence[Operand]) -> Shape:
        tiles = [each for each in operands if isinstance(each, Tile)]
        for each in tiles:
            self._scopes.check(each, argument, each._dtype)
            if each._is_blocks != self._is_blocks:
                raise TypeError(f"{argument}: cannot combine a thread's tile with a block's; give both the same `per`")
        shapes = [each.shape for each in tiles]
        if not all(broadcasts_to(each, broadcast(shapes)) for each in shapes):
            raise ValueError(f"{argument}: the shapes {' and '.join(map(str, shapes))} do not broadcast")
        return broadcast(shapes)

    def _meet(self, argument: str, operands: Sequence[Operand]) -> tuple[Shape, Distribution, list[Operand]]:
        """The result's shape and distribution, and the operands, which from now on lie in that.

        A row or a column that already lies as part of some other shape is replaced by a copy.
        """
        shape, met = self._broadcast_shape(argument, operands), []
        distribution = Distribution(shape, self._distribution.threads)
        for each in operands:
            if isinstance(each, Tile):
                own, whole = each._distribution.root.shape, distribution.root.shape
                if not (broadcasts_to(own, whole) or broadcasts_to(whole, own)):
                    each = each._rearranged(transposed=False)
                distribution.merge(each._distribution)
            met.append(each)
        return shape, distribution, met

    def _reader(self, operand: Operand, argument: str, dtype: DType) -> Callable[[Replay, int, int, int], Register]:
        if isinstance(operand, Tile):
            self._scopes.check(operand, argument, dtype)
            tile = operand._read(argument)
            return lambda w, row, column, lanes: tile(w).read(row, column, lanes)
        number = self._scopes.writer.let("value", self._scopes.scalar(operand, argument, dtype))
        return lambda w, row, column, lanes: number.splat(lanes)

    def _named(self, name: str, is_variable: bool) -> Tile:
        source = self._read("start" if is_variable else "value")

        def write(w: Replay, _: Placed) -> inner.Tile:
            return source(w).map(lambda register: (w.variable if is_variable else w.let)(name, register))

        named = self._like(write)
        named._is_variable = is_variable
        return named

    def _assign(self, value: Operand) -> None:
        shape, _, (_, value) = self._meet("value", (self, value))
        if shape != self.shape:
            raise ValueError(f"value: a variable of shape {self.shape} cannot take a tile of shape {shape}")
        variable, read = self._read("variable"), self._reader(value, "value", self._dtype)

        def write(w: Replay) -> None:
            for row, column, register in variable(w).items():
                w.assign(register, read(w, row, column, register.lanes))

        self._scopes.writer.later(write)

    def _indices(self, axis: int) -> Tile:
        def write(w: Replay, placed: Placed) -> inner.Tile:
            layout, first = placed.layout, placed.origin()[axis]
            if axis == ROWS:
                return inner.Tile(layout, tuple(constant(row, I32, layout.run) + first for row, _ in layout.offsets))
            return inner.Tile(layout, tuple(counting(column, layout.run, I32) + first for _, column in layout.offsets))

        self._scopes.check(self, "the tile", self._dtype)
        return self._like(write, dtype=I32)

    # ---- One thread's tiles

    def __getitem__(self, place: tuple[int, int]) -> Value:
        self._require_threads_own("indexing", "store it in shared memory, and load from there")
        if not (isinstance(place, tuple) and len(place) == 2 and all(isinstance(x, int | np.integer) for x in place)):
            raise TypeError(f"a tile's index must be two Python integers, but is {place!r}")
        if not all(-extent <= index < extent for index, extent in zip(place, self.shape, strict=True)):
            raise IndexError(f"{self!r} has no element {place}")
        return self._own_element(int(place[ROWS]) % self.shape[ROWS], int(place[COLUMNS]) % self.shape[COLUMNS])

    def _own_element(self, row: int = 0, column: int = 0) -> Value:
        tile, scopes = self._read("the tile"), self._scopes
        return scopes.here(scopes.writer.later_value("element", Type(self._dtype), lambda w: tile(w).read(row, column)))

    def _require_threads_own(self, what: str, advice: str) -> None:
        if self._is_blocks:
            raise TypeError(f"{what} needs a thread's own tile, but this is {self!r}; {advice}")

    # ---- Moving elements

    @property
    def T(self) -> Tile:  # noqa: N802
        self._scopes.check(self, "the tile", self._dtype)
        if self._transpose is not None:
            return self._transpose
        original = self._named("original", is_variable=False) if self._is_variable else self
        transposed = original._rearranged(transposed=True)
        transposed._transpose = original
        return transposed

    def _rearranged(self, transposed: bool) -> Tile:
        """A copy with a distribution of its own."""
        if self._is_blocks and self._dtype is BOOL:  # Memory holds no bools.
            as_words: Any = self.tracer.cast(self, U32)
            return cast(Tile, as_words._rearranged(transposed) != 0)
        write = self._from_shared_memory(transposed) if self._is_blocks else self._from_registers(transposed)
        return Tile.new(
            self._scopes, self.shape[::-1] if transposed else self.shape, self._dtype, self._is_blocks, write
        )

    def _from_registers(self, transposed: bool) -> Write:
        tile = self._read("the tile")

        def write(w: Replay, placed: Placed) -> inner.Tile:
            def read(row: int, column: int) -> Register:
                return tile(w).read(column, row) if transposed else tile(w).read(row, column)

            run, offsets = placed.layout.run, placed.layout.offsets
            runs = (join([read(row, column + lane) for lane in range(run)]) for row, column in offsets)
            return inner.Tile(placed.layout, tuple(w.let("moved", each) for each in runs))

        return write

    def _from_shared_memory(self, transposed: bool) -> Write:
        staged = self._staged(vector=1)

        def write(w: Replay, placed: Placed) -> inner.Tile:
            (view,) = stage(w, [staged(w)])
            return (view.transposed if transposed else view).at(*placed.origin()).load(placed.layout)

        return write

    def _staged(self, vector: int) -> Callable[[Replay], Staged]:
        tile = self._read("the tile")
        self._distribution.offer_vector(vector)
        return lambda w: Staged(tile(w), self._distribution.placed(w, self.shape), vector)

    # ---- Reductions

    def _reduce(self, axis: int, combine: Combine) -> Tile:
        if self.shape[axis] == 1:
            return self._named("reduced", is_variable=False)
        tile = self._read("the tile")
        shape = (1, self.shape[COLUMNS]) if axis == ROWS else (self.shape[ROWS], 1)
        return self._like(lambda w, placed: reduce_tile(w, tile(w), axis, combine, placed.whole), shape)

    # ---- Products

    def __matmul__(self, other: Any) -> Any:
        return self.tracer.multiply(self, other)

    __imatmul__ = in_place("@", "matmul")

    @staticmethod
    def product(scopes: Scopes, product: Product, is_blocks: bool, add_to: Accumulate) -> Tile:
        def write(w: Replay, placed: Placed) -> inner.Tile:
            return add_to(w, placed, _same_everywhere(placed, constant(0, product.acc)))

        tile = Tile.new(scopes, product.shape, product.acc, is_blocks, write)
        tile._distribution.products.append(product)
        tile._add_to = add_to
        return tile

    def __add__(self, other: Any) -> Elementwise:
        """Added at once to a tile like it, a product accumulates there."""
        is_fresh = isinstance(other, Tile) and self._scopes.writer.ends_with(other._statement)
        add_to = other._add_to if is_fresh and (other.shape, other._dtype) == (self.shape, self._dtype) else None
        if add_to is None:
            return super().__add__(other)
        self._meet("+", (self, other))
        start = self._read("+")
        return self._like(lambda w, placed: add_to(w, placed, start(w)))


def _same_everywhere(placed: Placed, number: Register) -> inner.Tile:
    return inner.Tile(placed.layout, (number.splat(placed.layout.run),) * len(placed.layout.offsets))
