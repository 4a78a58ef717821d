"""Where in the product a thread's results lie."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer.values import Index, Value, constant
from tilewright.schedules.gemm import Gemm


def as_type(index: Index, dtype: DType) -> Value:
    return index.cast(dtype) if isinstance(index, Value) else constant(index, dtype)


class Place(NamedTuple):
    """It moves as a view does, and writes no statement until it is used."""

    gemm: Gemm
    batch: Sequence[Value]
    origin: tuple[Index, Index] = (0, 0)
    moved: tuple[Index, Index] = (0, 0)
    """The part of the origin that has been added since `anchored`."""
    unchecked: tuple[int, ...] = ()
    """The product's axes along which no edge is near."""
    is_transposed: bool = False
    """Whether the caller's rows are the product's columns."""

    def at(self, row: Index, column: Index) -> Place:
        row, column = (column, row) if self.is_transposed else (row, column)
        origin, moved = ((x[ROWS] + row, x[COLUMNS] + column) for x in (self.origin, self.moved))
        return self._replace(origin=origin, moved=moved)

    @property
    def transposed(self) -> Place:
        return self._replace(is_transposed=not self.is_transposed)

    def inside(self, *axes: int) -> Place:
        return self._replace(unchecked=(*self.unchecked, *(axis ^ self.is_transposed for axis in axes)))

    def anchored(self) -> Place:
        row, column = (as_type(each, self.gemm.m.dtype) for each in self.origin)
        origin = self.gemm.w.let("first_row", row), self.gemm.w.let("first_column", column)
        return self._replace(origin=origin, moved=(0, 0))

    def extent(self, axis: int) -> Value:
        return self.gemm.n if axis == COLUMNS else self.gemm.m

    def remaining(self, axis: int) -> Value | None:
        """How far the edge is, if it may be near."""
        return None if axis in self.unchecked else self.gemm.w.let("remaining", self.extent(axis) - self.origin[axis])

    def index_value(self, name: str, row: Index, column: Index) -> Value:
        """The value of the index operand of that name, so far from the origin. Either distance may be a vector."""
        w, operand = self.gemm.w, self.gemm.signature.named[name]
        dtype, axes = operand.dtype, zip(("row", "column"), operand.steps, strict=True)
        strides = [w.scalar(f"{name}_{axis}_stride", dtype) if step is None else step for axis, step in axes]
        start = w.scalar(name, dtype)
        for axis, index in enumerate(self.batch):
            start += index.cast(dtype) * w.scalar(f"{name}_batch{axis}_stride", dtype)
        start = w.let(
            f"{name}_at", sum((as_type(x, dtype) * y for x, y in zip(self.origin, strides, strict=True)), start)
        )
        distances = (column, row) if self.is_transposed else (row, column)
        return sum((as_type(x, dtype) * y for x, y in zip(distances, strides, strict=True)), start)
