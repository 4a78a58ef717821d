"""A's and B's way from global memory to the matrix cores: tensor maps, stages, and descriptors or fragments."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F32, I32, I64, U16, U32, DType
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import TensorShape
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import SECTOR_BYTES
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.values import Index, Value, join, minimum, select
from tilewright.gemm.operand import VECTOR_BYTES, Operand, OperandType, Role
from tilewright.gemm.problem import Signature
from tilewright.schedules.gemm import Gemm, Group
from tilewright.schedules.tile_scheduler import WorkTile

_SLAB = isa.SWIZZLE_BYTES // 2
"""Only 16-bit elements can be MN-major, and this many fill a swizzled row."""
STREAMED = {Role.A: "a_is_streamed", Role.B: "b_is_streamed"}
"""The kernel's arguments that say whether an operand is read only once."""

Origins: TypeAlias = list[tuple[Value, ...]]
"""For each operand of a loader, a tile's first row or column. Then its batch index, or its group's range of K."""
Box: TypeAlias = tuple[Index, ir.TensorMap, tuple[Index, ...]]
"""Its place in a stage, its map and its corner."""


class Route(NamedTuple):
    """How an operand passes through L2, and the mask of its receivers if it is multicast."""

    policy: Value
    multicast: list[Value]


def suits_tma(operand: Operand, axis: int) -> bool:
    has_apart_lines = operand.strides[1 - axis] >= operand.shape[axis]
    return operand.contiguous_axis == axis and operand.has_aligned_lines and has_apart_lines


def pitch_bytes(operand: Operand) -> int:
    return operand.strides[COLUMNS if operand.contiguous_axis == ROWS else ROWS] * operand.dtype.size


def splits_sectors(operand: Operand) -> bool:
    """Whether every other row starts in the middle of one. L2 then serves about half as many lines a cycle."""
    return pitch_bytes(operand) % SECTOR_BYTES > 0


def dense_maps(operand: Operand, batch: tuple[int, ...]) -> dict[str, TensorShape]:
    """The contiguous axis, the other axis, then the batch axes."""
    lines = operand.transposed if operand.contiguous_axis == ROWS else operand
    # A repacked copy is padded with zeros, and TMA reads those faster than it makes its own.
    length = lines.strides[ROWS] if operand.is_padded else lines.shape[COLUMNS]
    axes = [(length, lines.strides[COLUMNS]), (lines.shape[ROWS], lines.strides[ROWS])]
    return {f"{operand.name}_map": with_batch_axes(operand, batch, axes)}


def ragged_map(operand: Operand, box_lines: int, is_stored: bool) -> dict[str, TensorShape]:
    """For boxes that must stop at a group's end, which may be anywhere, though TMA clips only at a map's own edges.

    So two axes run across the lines. The outer finds the box. The inner is one box long, and a box slides along it
    until the lines that are not wanted stick out. Those of a load stick out before its start. A store may not do that,
    so it sticks out past the end, and its base lies a box early to make up.
    """
    lines = operand.transposed if operand.contiguous_axis == ROWS else operand
    (count, length), (pitch, _), early = lines.shape, lines.strides, box_lines if is_stored else 0
    early_bytes, (first, end) = early * pitch * operand.dtype.size, operand.reach((1,))
    base = operand.base._replace(
        offset=operand.base.offset - early_bytes, reach=(first + early_bytes, end + early_bytes)
    )
    return {f"{operand.name}_map": TensorShape(base, (length, box_lines, count + early), (1, pitch, pitch))}


def with_batch_axes(operand: Operand, batch: tuple[int, ...], axes: list[tuple[int, int]]) -> TensorShape:
    """`axes` has the extent and the stride of each inner one. A broadcast axis gets one element."""
    outer = [each if each[1] else (1, VECTOR_BYTES) for each in zip(batch, operand.batch_strides, strict=True)]
    extents, strides = zip(*axes, *outer, strict=True)
    return TensorShape(operand.base._replace(reach=operand.reach(batch)), extents, strides)


def has_only_slabs(signature: Signature) -> bool:
    """Whether neither operand is K-major, as in a weight's gradient."""
    return not (signature.a[0].is_k_major or signature.b[0].is_k_major)


def swizzled_rows(extent: int, is_k_major: bool) -> int:
    """Those that `extent` rows of A, or columns of B, take for 128 bytes of K. Slabs are copied whole."""
    return extent if is_k_major else round_up(extent, _SLAB)


def allocate_stages(w: KernelWriter, operand: OperandType, extent: int, depth: int, stages: int) -> ir.Buffer:
    length = stages * swizzled_rows(extent, operand.is_k_major) * depth
    return w.shared(f"{operand.name}_stages", operand.format.storage, length, isa.SWIZZLE_ATOM_BYTES)


class Loader(ABC):
    """Fills its part of each stage, for the producer."""

    maps: list[ir.TensorMap]

    def __init__(
        self, gemm: Gemm, operands: Sequence[OperandType], stages: ir.Buffer, stage_length: int, sharers: int = 1
    ) -> None:
        self.gemm, self.w, self.operands, self.role = gemm, gemm.w, operands, operands[0].role
        self.stages, self.stage_length, self.sharers = stages, stage_length, sharers

    def origins(self, work: WorkTile) -> Origins:
        """Along an axis where an operand is broadcast, its batch index is 0."""
        w, first, origins = self.w, work.row if self.role is Role.A else work.column, []
        if isinstance(work.batch, Group) and self.gemm.signature.grouped_axis == "k":
            return [(first, work.batch.start, work.batch.end)] * len(self.operands)
        for operand in self.operands:
            strides = [w.scalar(f"{operand.name}_batch{axis}_stride", I64) for axis in range(len(work.batch))]
            indices = (select(stride.equals(0), 0, index) for stride, index in zip(strides, work.batch, strict=True))
            origins.append((first, *(w.let(f"{operand.name}_batch", index) for index in indices)))
        return origins

    def prefetch(self, origins: Origins, k: Value) -> None:
        for _, tensor_map, corner in self._boxes(origins, k):
            self.w.call(isa.tma_prefetch(len(corner)), tensor_map, *corner)

    def route(self, block_mask: Value) -> Route:
        """For loads that go to every block of the cluster that has a bit in the mask."""
        is_streamed = self.w.scalar(STREAMED[self.role], I32)
        return Route(self.w.result("policy", isa.L2_POLICY, is_streamed), [block_mask.cast(U16)] * (self.sharers > 1))

    def load(self, origins: Origins, k: Value, stage: Value, barrier: ir.Element, route: Route) -> None:
        """Starts the copies."""
        for place, tensor_map, corner in self._boxes(origins, k):
            target = element(self.stages, stage * self.stage_length + place)
            tma_load = isa.tma_load(len(corner), bool(route.multicast))
            self.w.call(tma_load, target, barrier, route.policy, tensor_map, *corner, *route.multicast)

    @abstractmethod
    def _boxes(self, origins: Origins, first_k: Value) -> Iterator[Box]:
        """This block's share of a step."""


class TmaLoader(Loader):
    """`extent` rows of A, or columns of B, by `depth` of K. Two As, or two Bs, lie end to end in a stage.

    A K-major operand makes one box whose rows run along K. Any other makes slabs whose rows run along M or N.
    The `sharers` blocks that need the same operand each multicast some rows of every box to all.
    """

    def __init__(
        self,
        gemm: Gemm,
        operands: Sequence[OperandType],
        stages: ir.Buffer,
        shape: tuple[int, int],
        sharers: int,
        rank: Value,
    ) -> None:
        (extent, self.depth), self.dtype, self.is_k_major = shape, stages.dtype, operands[0].is_k_major
        self.source: isa.OperandSource = "k_major" if self.is_k_major else "mn_major"
        self.row_length = isa.SWIZZLE_BYTES // self.dtype.size
        self.extent_each, self.rows = extent // len(operands), swizzled_rows(extent, self.is_k_major)
        super().__init__(gemm, operands, stages, self.rows * self.depth, sharers)
        box_rows = (self.extent_each if self.is_k_major else self.row_length) // sharers
        self.first_row = rank * box_rows
        box = (self.row_length, box_rows) + (1,) * gemm.signature.batch_rank
        mapped = (each for each in operands if each.gathered_axis is None)
        self.maps = [self.w.tensor_map(f"{each.name}_map", self.dtype, box, self.dtype is F32) for each in mapped]

    def _boxes(self, origins: Origins, first_k: Value) -> Iterator[Box]:
        slabs = [0] if self.is_k_major else range(0, self.extent_each, _SLAB)
        for number, (tensor_map, (first, *batch)) in enumerate(zip(self.maps, origins, strict=True)):
            step_k = first_k
            if self.gemm.signature.grouped_axis == "k":  # See `ragged_map`. A and B slide alike, so they still meet.
                start, end = batch
                step_k, batch = self.w.let("slide", minimum(end - start - first_k - self.depth, 0)), [start + first_k]
            for depth, slab in product(range(0, self.depth, self.row_length), slabs):
                k, row = step_k + depth, self.first_row + number * self.extent_each + slab
                corner = (k, first + self.first_row) if self.is_k_major else (first + slab, k + self.first_row)
                yield row * self.row_length + depth * self.rows, tensor_map, (*corner, *batch)

    # ---- For the consumers

    def descriptor(self, first: Index) -> Value:
        """Describes stage 0 from row or column `first`."""
        address = self.w.result("address", isa.SHARED_ADDRESS, element(self.stages, first * self.row_length))
        fields = isa.descriptor_fields(leading_bytes=16 if self.is_k_major else self.row_length * isa.SWIZZLE_BYTES)
        # In a cluster the high bits of an address name the block, and are no part of a descriptor.
        return self.w.let(f"{self.operands[0].name}_descriptor", (address & 0x3FFFF) >> 4 | fields)

    def advance(self, descriptor: Value, stage: Value, first: int, k: Index) -> Value:
        """The descriptor moved to a stage, `first` rows or columns further, and `k` into the step.

        A `k` that is known only at run time must lie in the first box.
        """
        box, in_box = divmod(k, self.row_length) if isinstance(k, int) else (0, k.cast(U32))
        elements = (box * self.rows + first) * self.row_length + in_box * (1 if self.is_k_major else self.row_length)
        unit = 16 // self.dtype.size
        return descriptor + stage.cast(U32) * (self.stage_length // unit) + elements // unit

    def fragment(self, stage: Value, warp_row: Value, lane: Value, compute: DType, k: int) -> Value:
        """A thread's share of 16×16 raw bytes of A, decoded into the four registers that a wgmma takes."""
        w, decode = self.w, self.operands[0].format.decode
        row, column = warp_row + lane // 4, (lane // 4 ^ k // 16) * 16 + lane % 4 * 2
        start = stage * self.stage_length + row * self.row_length + column
        pairs = [
            w.load(self.stages, start + down * self.row_length + across, 2) for across in (0, 8) for down in (0, 8)
        ]
        return w.variable("fragment", pack_words(join([w.let("decoded", decode(w, pair, compute)) for pair in pairs])))
