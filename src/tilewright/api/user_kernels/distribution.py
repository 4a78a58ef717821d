"""Which thread holds which element of a user's tile.

Tiles that meet in an operation share one distribution, so no operation ever moves elements between threads. Its layout
is chosen last, for each target, from all that was done with those tiles.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import reduce
from math import gcd
from typing import NamedTuple

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.product import WarpGrid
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
        self._check_size()

    @property
    def root(self) -> Distribution:
        root = self
        while root._merged_into:
            root = root._merged_into
        return root

    def merge(self, other: Distribution, argument: str) -> None:
        kept, other = self.root, other.root
        if kept is other:
            return
        if (shape := broadcast((kept.shape, other.shape))) is None:
            raise ValueError(
                f"{argument}: a tile can be broadcast to one shape only, but this would take it to both {kept.shape} "
                f"and {other.shape}; load or make it again for the second"
            )
        Distribution(shape, kept.threads)._check_size()
        kept.shape, kept.vector, other._merged_into = shape, max(kept.vector, other.vector), kept
        kept.products += other.products

    def _check_size(self) -> None:
        size = self.shape[ROWS] * self.shape[COLUMNS]
        if (each := size // gcd(size, self.threads)) > MAX_REGISTERS:
            advice = "; make its size a multiple of the block's threads, or smaller" if self.threads > 1 else ""
            limit = f"a thread may hold {MAX_REGISTERS:,} elements of a tile"
            raise ValueError(f"shape: {limit}, but would hold {each:,} of this {self.shape} one{advice}")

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
        layouts = [
            ((down * across, run, -(rows // down + columns // across) if root.products else across), down, across)
            for run in _divisors(widest)
            for across in _divisors(gcd(columns // run, threads))
            for down in [gcd(rows, threads // across)]
        ]
        (_, run, _), down, across = max(layouts)
        return Layout.spread(root.shape, (down, across), run)

    def placed(self, w: KernelWriter, shape: Shape) -> Placed:
        """For one of its tiles, which may be only a row or a column of the whole."""
        whole, threads = self.layout(w), self.root.threads
        collapsed = [axis for axis in (ROWS, COLUMNS) if shape[axis] < whole.shape[axis]]
        return Placed(w, whole, whole.collapsed(collapsed), collapsed, threads)


class Placed(NamedTuple):
    """A tile's layout on a target. Where there are more threads than it needs, the others hold copies."""

    w: KernelWriter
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

    def holds_original(self) -> Value | None:
        """Whether this thread's elements are no copies. None stands for "always"."""
        origin, holders = self._whole_origin(), self.whole.num_threads
        tests = [start.equals(0) for axis in self.collapsed if isinstance(start := origin[axis], Value)]
        tests += [self.w.thread_id < holders] if holders < self.threads else []
        return reduce(operator.and_, tests) if tests else None


def broadcast(shapes: Iterable[Shape]) -> Shape | None:
    rows, columns = ({*extents} - {1} for extents in zip(*shapes, strict=True))
    return (max(rows, default=1), max(columns, default=1)) if len(rows) < 2 and len(columns) < 2 else None


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
