"""An array's part in a product: its name, role, format and place in memory."""

from __future__ import annotations

from enum import Enum
from functools import cached_property
from math import gcd, prod
from typing import Literal, NamedTuple, TypeAlias

from tilewright.compiler.ir.types import U32, DType
from tilewright.compiler.layout import COLUMNS, ROWS, dense_strides, span
from tilewright.compiler.program import LaunchArgument, Slot
from tilewright.compiler.sizes import ceil_div, divisor, most, round_up
from tilewright.gemm.formats import FORMATS, Format
from tilewright.gemm.panels import PANEL_ROWS, depth_grain, panel_length
from tilewright.gemm.quantised.format import Quantisation

Axis: TypeAlias = Literal["m", "n", "k"] | int
"""A number is a batch axis."""

VECTOR_BYTES = 16
"""The widest access that needs alignment, so the most alignment worth knowing of."""


class Role(Enum):
    A, B, EPILOGUE, OUTPUT = range(4)
    REDUCED = 4
    """A result that is reduced."""
    INDEX = 5
    """It has no memory: each element is its own offset, so indices stay right however a problem is cut or swapped."""
    RUNNING = 6
    """A field of a reduction's state, in the workspace, from one piece of a problem to the next."""
    OFFSETS = 7
    """Where each group of a grouped product ends. It has one element for each index of the batch."""
    ROW_IDS = 8
    """Which row of its memory each row of a gathered A is. It has one element for each row of the result."""

    __hash__ = object.__hash__  # Enum's own is written in Python, and every kernel's key holds several roles.

    @cached_property
    def is_supplied(self) -> bool:
        """Whether each call gives its address."""
        return self not in (Role.INDEX, Role.RUNNING)

    @cached_property
    def is_result(self) -> bool:
        return self in (Role.OUTPUT, Role.REDUCED)

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        """What its rows and its columns run along."""
        return ("m", "k") if self is Role.A else ("k", "n") if self is Role.B else ("m", "n")

    @cached_property
    def is_multiplied(self) -> bool:
        return self in (Role.A, Role.B)

    @cached_property
    def k_axis(self) -> int:
        return self.axes.index("k")


LOOKUPS = (Role.OFFSETS, Role.ROW_IDS)
"""The arrays that tell a grouped product where its work is, in the order that a call gives them."""


class Reduced(NamedTuple):
    """The axes of the product that an array lacks. Its stride along them is 0, or steps through a top-k's ranks."""

    rows: bool
    columns: bool
    batch: bool
    ranks: int = 1

    def covers(self, axis: Axis) -> bool:
        return self.batch if isinstance(axis, int) else {"m": self.rows, "n": self.columns, "k": False}[axis]

    @property
    def own_axis(self) -> int:
        """The one along which a product's kernel reduces. Any other is left to the merge."""
        return COLUMNS if self.columns else ROWS

    @property
    def transposed(self) -> Reduced:
        return self._replace(rows=self.columns, columns=self.rows)


class Gather(NamedTuple):
    """An operand's rows or columns are looked up in `Role.ROW_IDS`."""

    axis: int
    extent: int
    """That of its memory."""


class OperandType(NamedTuple):
    """What a kernel knows of an operand when it is written."""

    name: str
    role: Role
    dtype: DType
    steps: tuple[int | None, int | None]
    """The strides that are 0 or 1. The others are run-time arguments."""
    vector: int
    """Runs of this many elements along the contiguous axis are aligned, and wholly inside or outside."""
    quantisation: Quantisation | None = None
    in_panels: bool = False
    reduced: Reduced | None = None
    gathered_axis: int | None = None

    @property
    def format(self) -> Format:
        return FORMATS[U32 if self.quantisation else self.dtype]

    @property
    def type_name(self) -> str:
        return (self.quantisation or self.dtype).name + ("_panels" if self.in_panels else "")

    @property
    def contiguous_axis(self) -> int | None:
        return COLUMNS if self.steps[COLUMNS] == 1 else ROWS if self.steps[ROWS] == 1 else None

    @property
    def is_k_major(self) -> bool:
        return self.contiguous_axis == self.role.k_axis


class Operand(NamedTuple):
    """A batch of strided matrices. Strides are in elements, and are 0 along a broadcast axis."""

    name: str
    role: Role
    dtype: DType
    shape: tuple[int, int]
    strides: tuple[int, int]
    batch_strides: tuple[int, ...]
    base: Slot
    alignment: int = VECTOR_BYTES
    """A number of bytes that divides the base address."""
    is_padded: bool = False
    """Whether it is a copy whose lines go on in zeros up to their pitch, and whose base states its reach."""
    quantisation: Quantisation | None = None
    """If it has one, its type is f32. Its stride is 1 along the groups, and a panel's words along the other axis."""
    in_panels: bool = False
    """Whether it is dense, and packed for a CPU. Its stride is 1 down a panel, and a panel's elements across them."""
    reduced: Reduced | None = None
    """Its shape is still the product's."""
    follows: bool = False
    precedes: bool = False
    """If it is reduced: whether an earlier piece of the problem shares its elements, and whether a later one does."""
    ragged_axis: int | None = None
    """The one that groups cut. They start anywhere, so no vector along it is aligned."""
    gather: Gather | None = None

    @property
    def is_packed(self) -> bool:
        """Either way, its memory is panels and no strided matrix."""
        return self.in_panels or self.quantisation is not None

    @property
    def transposed(self) -> Operand:
        role = Role.B if self.role is Role.A else Role.A if self.role is Role.B else self.role
        reduced = self.reduced and self.reduced.transposed
        ragged_axis = None if self.ragged_axis is None else 1 - self.ragged_axis
        gather = self.gather and self.gather._replace(axis=1 - self.gather.axis)
        shape, strides = self.shape[::-1], self.strides[::-1]
        return self._replace(
            role=role, shape=shape, strides=strides, reduced=reduced, ragged_axis=ragged_axis, gather=gather
        )

    @property
    def layout(self) -> tuple[int, ...]:
        """Equal for two operands whose elements would lie at the same addresses."""
        return (*self.batch_strides, *self.strides, self.dtype.size)

    def moved(self, elements: int) -> Operand:
        if type(elements) is int and not elements:
            return self
        offset = elements * self.dtype.size
        base = self.base._replace(offset=self.base.offset + offset)
        return self._replace(base=base, alignment=gcd(self.alignment, divisor(offset)))

    def part(self, axis: Axis, start: int, length: int, ends_early: bool = False) -> Operand:
        """`ends_early`: another part comes after it."""
        if self.reduced and self.reduced.covers(axis):
            moved = self._replace(follows=self.follows or start > 0, precedes=self.precedes or ends_early)
        elif isinstance(axis, int):
            moved = self.moved(start * self.batch_strides[axis])
        elif axis in self.role.axes:
            moved = self.moved(self.offset(self.role.axes.index(axis), start))
        else:
            return self
        rows, columns = (length if own == axis else x for own, x in zip(self.role.axes, self.shape, strict=True))
        return moved._replace(shape=(rows, columns))

    def offset(self, own_axis: int, start: int) -> int:
        """In elements, of the row or column `start`, which is a multiple of the grain."""
        if self.gather and own_axis == self.gather.axis:  # The ids move instead.
            return 0
        if not self.is_packed:
            return start * self.strides[own_axis]
        if own_axis != self.contiguous_axis:
            return start // PANEL_ROWS * self.strides[own_axis]
        if self.quantisation is None:
            return start * PANEL_ROWS
        return start // self.quantisation.block_depth * self.quantisation.block_lines * PANEL_ROWS

    def grain(self, axis: Axis) -> int:
        """A part must start on a multiple of this."""
        if not self.is_packed or axis not in self.role.axes:
            return 1
        if (own := self.role.axes.index(axis)) != self.contiguous_axis:
            return PANEL_ROWS
        if self.quantisation is None:
            return depth_grain(self.dtype)
        return max(1, self.shape[own]) if self.quantisation.permutation else self.quantisation.block_depth

    def axes(self, batch: tuple[int, ...]) -> dict[Axis, tuple[int, int]]:
        """The extent and the stride of its memory along each axis. A packed one has panels, each a run of memory."""
        shape: tuple[int, ...] = self.shape
        if self.is_packed:
            k, n = self.shape if self.contiguous_axis == ROWS else self.shape[::-1]
            length = self.quantisation.panel_lines(k) * PANEL_ROWS if self.quantisation else panel_length(self.dtype, k)
            panels = ceil_div(n, PANEL_ROWS)
            shape = (length, panels) if self.contiguous_axis == ROWS else (panels, length)
        if gather := self.gather:
            shape = tuple(gather.extent if axis == gather.axis else extent for axis, extent in enumerate(shape))
        if reduced := self.reduced:
            rows, columns = self.shape
            shape = reduced.ranks if reduced.rows else rows, reduced.ranks if reduced.columns else columns
            batch = (1,) * len(batch) if reduced.batch else batch
        names = (*range(len(batch)), *self.role.axes)
        return dict(zip(names, zip(batch + shape, self.batch_strides + self.strides, strict=True), strict=True))

    def largest(self) -> Operand:
        (rows, columns), (row_stride, column_stride) = map(most, self.shape), map(most, self.strides)
        batch_strides = tuple(map(most, self.batch_strides))
        return self._replace(shape=(rows, columns), strides=(row_stride, column_stride), batch_strides=batch_strides)

    def reach(self, batch: tuple[int, ...]) -> tuple[int, int]:
        """Its own bytes, and its padding."""
        if self.is_padded:
            return self.base.reach
        extents, strides = zip(*self.axes(batch).values(), strict=True)
        return span(extents, strides, self.dtype.size)

    def distinct_batch(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """That of a copy, which has a broadcast axis once."""
        return tuple(extent if stride else 1 for extent, stride in zip(batch, self.batch_strides, strict=True))

    def distinct_bytes(self, batch: tuple[int, ...]) -> int:
        """Of its elements, counting those that are broadcast once."""
        if not self.role.is_supplied:
            return 0
        axes = self.axes(batch).values()
        return self.dtype.size * prod(extent if stride else min(extent, 1) for extent, stride in axes)

    def without_idle_strides(self) -> Operand:
        """An axis of length 1 may have any stride. Chooses the one that gives the most regular type."""
        if self.is_packed or self.reduced or self.gather or self.role in (Role.INDEX, *LOOKUPS):
            return self
        (rows, columns), (row_stride, column_stride) = self.shape, self.strides
        if columns <= 1:
            column_stride = _aligned_pitch(rows) if rows > 1 and row_stride == 1 else 1
        if rows <= 1:
            row_stride = _aligned_pitch(columns) if column_stride == 1 else 1
        return self._replace(strides=(row_stride, column_stride))

    @property
    def contiguous_axis(self) -> int | None:
        if self.gather:
            return 1 - self.gather.axis if self.strides[1 - self.gather.axis] == 1 else None
        return COLUMNS if self.strides[COLUMNS] == 1 else ROWS if self.strides[ROWS] == 1 else None

    @property
    def nearest_axis(self) -> int:
        """The one along which its elements lie closest together, of those that a copy could have aligned lines on."""
        if self.ragged_axis is not None:
            return 1 - self.ragged_axis
        if self.contiguous_axis is not None:
            return self.contiguous_axis
        return ROWS if abs(self.strides[ROWS]) < abs(self.strides[COLUMNS]) else COLUMNS

    @property
    def has_aligned_lines(self) -> bool:
        """Whether it has contiguous rows or columns, in rising order, each starting on a vector boundary."""
        axis = self.contiguous_axis
        if axis is None or axis == self.ragged_axis or any(stride < 0 for stride in self.strides + self.batch_strides):
            return False
        pitch = gcd(*map(divisor, (self.strides[1 - axis], *self.batch_strides))) * self.dtype.size
        return gcd(self.alignment, pitch) % VECTOR_BYTES == 0

    @property
    def type(self) -> OperandType:
        row_step, column_step = (stride if stride in (0, 1) else None for stride in self.strides)
        vector, axis = VECTOR_BYTES // self.dtype.size, self.contiguous_axis
        if axis is None or not self.has_aligned_lines or (divisor(self.shape[axis]) % vector and not self.quantisation):
            vector = 1
        steps = row_step, column_step
        if self.gather:
            steps = (None, column_step) if self.gather.axis == ROWS else (row_step, None)
            return OperandType(self.name, self.role, self.dtype, steps, vector, gathered_axis=self.gather.axis)
        if self.reduced or self.role is Role.INDEX:
            return OperandType(self.name, self.role, self.dtype, steps, 1, reduced=self.reduced)
        return OperandType(self.name, self.role, self.dtype, steps, vector, self.quantisation, self.in_panels)

    @property
    def is_k_major(self) -> bool:
        return self.contiguous_axis == self.role.k_axis

    def arguments(self, batch: tuple[int, ...]) -> dict[str, LaunchArgument]:
        strides = {"row": self.strides[ROWS], "column": self.strides[COLUMNS]}
        strides |= {f"batch{axis}": stride for axis, stride in enumerate(self.batch_strides)}
        is_index = self.role is Role.INDEX
        base = self.base.offset // self.dtype.size if is_index else self.base._replace(reach=self.reach(batch))
        limits = {f"{self.name}_last_line": self.gather.extent - 1} if self.gather else {}
        return {self.name: base, **limits, **{f"{self.name}_{axis}_stride": each for axis, each in strides.items()}}


def stack_strides(batch: tuple[int, ...], matrix_length: int) -> tuple[int, ...]:
    """For matrices that lie end to end. An axis of length 1 stays broadcast."""
    strides = zip(batch, dense_strides(batch), strict=True)
    return tuple(stride * matrix_length if extent > 1 else 0 for extent, stride in strides)


def _aligned_pitch(extent: int) -> int:
    """For lines of `extent` elements of any type."""
    return round_up(max(extent, 1), VECTOR_BYTES)
