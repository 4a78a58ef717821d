"""Which thread holds which element of a user's tile.

Tiles that meet in an operation share one distribution, so that no element moves between threads. Its layout is chosen
last, for each target, from all that was done with those tiles.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from contextlib import nullcontext
from functools import reduce
from math import gcd
from typing import NamedTuple

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.product import WarpGrid
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value

Shape = tuple[int, int]

MAX_REGISTERS = 1024
"""The elements of one tile in one thread."""
_PORTABLE_LANES = 4


class Product(NamedTuple):
    shape: Shape
    depth: int
    dtype: DType
    acc: DType


class Distribution:
    def __init__(self, shape: Shape, threads: int, vector: int = 1) -> None:
        """`threads` hold a tile together. `vector` is the widest access that any of the tiles could use."""
        self.shape, self.threads, self.vector = shape, threads, vector
        self.products: list[Product] = []
        self._merged_into: Distribution | None = None
        self._members = 1
        _check_registers(shape, threads)

    @property
    def root(self) -> Distribution:
        root = self
        while root._merged_into:
            root = root._merged_into
        return root

    def merge(self, other: Distribution) -> None:
        """One of the two shapes must broadcast to the other."""
        if self.root is other.root:
            return
        # The larger is kept, so that chains stay short: pickle walks them by recursion.
        kept, merged = sorted((self.root, other.root), key=lambda each: -each._members)
        kept.shape, merged._merged_into = broadcast((kept.shape, merged.shape)), kept
        kept.products += merged.products
        kept._members += merged._members
        kept.offer_vector(merged.vector)

    def offer_vector(self, vector: int) -> None:
        self.root.vector = max(self.root.vector, vector)

    def warp_grid(self, w: KernelWriter, product: Product) -> WarpGrid | None:
        if product.shape != self.root.shape:
            return None
        sizes = (*product.shape, product.depth)
        return WarpGrid.fitting(w.target, self.root.threads, sizes, product.dtype, product.acc)

    def layout(self, w: KernelWriter) -> Layout:
        """A product's accumulators lie as its instruction needs. Other tiles lie so that neighbours read neighbours."""
        root = self.root
        if grid := next(filter(None, (root.warp_grid(w, each) for each in root.products)), None):
            return grid.layout
        (rows, columns), threads = root.shape, root.threads
        has_long_vectors = isinstance(w.target, GpuTarget) and w.target.api != "webgpu"
        widest = gcd(columns, root.vector if has_long_vectors else min(root.vector, _PORTABLE_LANES))
        grids = [
            (gcd(rows, threads // across), across, run)
            for run in _divisors(widest)
            for across in _divisors(gcd(columns // run, threads))
        ]

        def merit(grid: tuple[int, int, int]) -> tuple[int, ...]:
            """The most threads, then the longest vectors, then a product's fewest reads, or else the widest rows."""
            down, across, run = grid
            reads = rows // down + columns // across
            return down * across, run, -reads if root.products else across, down

        down, across, run = max(grids, key=merit)
        return Layout.spread(root.shape, (down, across), run)

    def placed(self, w: KernelWriter, shape: Shape) -> Placed:
        """For one of its tiles, which may be only a row or a column of the whole."""
        whole, threads = self.layout(w), self.root.threads
        collapsed = [axis for axis in (ROWS, COLUMNS) if shape[axis] < whole.shape[axis]]
        return Placed(w, shape, whole, whole.collapsed(collapsed), collapsed, threads)


class Placed(NamedTuple):
    """A tile's layout on a target. Where there are more threads than it needs, the others hold copies."""

    w: KernelWriter
    shape: Shape
    whole: Layout
    layout: Layout
    collapsed: list[int]
    threads: int

    def _whole_origin(self) -> tuple[Index, Index]:
        w, holders = self.w, self.whole.num_threads
        row, column = self.whole.origin(w.thread_id % holders if holders < self.threads else w.thread_id)
        return w.let("own_row", row), w.let("own_column", column)

    def origin(self) -> tuple[Index, Index]:
        row, column = (0 if axis in self.collapsed else start for axis, start in enumerate(self._whole_origin()))
        return row, column

    @property
    def has_copies(self) -> bool:
        return bool(self.collapsed) or self.whole.num_threads < self.threads

    def store(self, view: View, tile: Tile) -> None:
        """Only the threads whose elements are no copies store them. The view starts at this thread's first element."""
        origin, holders = self._whole_origin(), self.whole.num_threads
        tests = [start.equals(0) for axis in self.collapsed if isinstance(start := origin[axis], Value)]
        tests += [self.w.thread_id < holders] if holders < self.threads else []
        with self.w.when(reduce(operator.and_, tests)) if tests else nullcontext():
            view.store(tile)


def _check_registers(shape: Shape, threads: int) -> None:
    size = shape[ROWS] * shape[COLUMNS]
    if (each := size // gcd(size, threads)) > MAX_REGISTERS:
        advice = "; make its size a multiple of the block's threads, or smaller" if threads > 1 else ""
        limit = f"a thread may hold {MAX_REGISTERS:,} elements of a tile"
        raise ValueError(f"shape: {limit}, but would hold {each:,} of this {shape} one{advice}")


def broadcast(shapes: Iterable[Shape]) -> Shape:
    rows, columns = map(max, zip(*shapes, strict=True))
    return rows, columns


def broadcasts_to(shape: Shape, whole: Shape) -> bool:
    return all(extent in (1, full) for extent, full in zip(shape, whole, strict=True))


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
