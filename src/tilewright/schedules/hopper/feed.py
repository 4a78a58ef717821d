"""An operand's way from global memory to the matrix cores: tensor maps, stages and descriptors."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import nodes as ir
from tilewright.ir.types import I64, U16, U32
from tilewright.isa import hopper as isa
from tilewright.layout import ROWS
from tilewright.problem import VECTOR_BYTES, Form, Matrix
from tilewright.program import TensorShape
from tilewright.schedules.hopper.config import TILE_K
from tilewright.writer.kernel import KernelWriter, element
from tilewright.writer.values import Index, Value, select

SLAB = isa.SWIZZLE_BYTES // 2
"""The 16-bit elements in a swizzled row."""


def tensor_shape(matrix: Matrix, batch: tuple[int, ...]) -> TensorShape:
    """The contiguous axis, the other axis, then the batch axes. A broadcast axis gets one element."""
    lines = matrix.transposed if matrix.contiguous_axis == ROWS else matrix
    extents = [extent if stride else 1 for extent, stride in zip(batch, matrix.batch_strides, strict=True)]
    strides = [stride or VECTOR_BYTES for stride in matrix.batch_strides]
    return TensorShape(
        replace(matrix.base, reach=matrix.reach(batch)),
        (*lines.shape[::-1], *extents),
        (*lines.strides[::-1], *strides),
    )


class Feed:
    """`extent` rows of A, or columns of B, by one step of K. Several matrices lie end to end in a stage.

    A matrix that is contiguous along K makes one box whose rows run along K. Any other makes slabs
    whose rows run along M or N. Blocks that share the operand each copy some rows of every box to all.
    """

    def __init__(
        self,
        w: KernelWriter,
        forms: Sequence[Form],
        k_axis: int,
        extent: int,
        sharers: int,
        stages: int,
        batch_rank: int,
    ) -> None:
        self.w, self.forms, self.sharers = w, forms, sharers
        self.along_k = forms[0].contiguous_axis == k_axis
        self.part = extent // len(forms)
        self.box_rows = (self.part if self.along_k else TILE_K) // sharers
        box = (SLAB, self.box_rows, *[1] * batch_rank)
        self.maps = [w.tensor_map(f"{form.name}_map", form.dtype, box) for form in forms]
        self.stage_elements = extent * TILE_K
        self.stages = w.shared(
            f"{forms[0].name}_stages", forms[0].dtype, stages * self.stage_elements, isa.SWIZZLE_ATOM_BYTES
        )

    def batch_coordinates(self, batch: Sequence[Value]) -> list[list[Value]]:
        """For each matrix, the batch index, or 0 along an axis where it is broadcast."""
        w = self.w
        return [
            [
                w.let(
                    f"{form.name}_batch", select(w.scalar(f"{form.name}_batch{axis}_stride", I64).equals(0), 0, index)
                )
                for axis, index in enumerate(batch)
            ]
            for form in self.forms
        ]

    def load(
        self,
        stage: Value,
        barrier: ir.Element,
        origin: Value,
        k: Value,
        batches: list[list[Value]],
        share: Value,
        blocks: Value,
    ) -> None:
        """Starts this block's `share` of the copies, to every block with a bit in `blocks`."""
        first_row = share * self.box_rows
        multicast = [blocks.cast(U16)] if self.sharers > 1 else []
        for number, (tensor_map, batch) in enumerate(zip(self.maps, batches, strict=True)):
            for slab in [0] if self.along_k else range(0, self.part, SLAB):
                place = stage * self.stage_elements + first_row * SLAB + (number * self.part + slab) * TILE_K
                corner = (k, origin + first_row) if self.along_k else (origin + slab, k + first_row)
                copy = isa.tma_load(len(tensor_map.box), bool(multicast))
                self.w.call(copy, element(self.stages, place), barrier, tensor_map, *corner, *batch, *multicast)

    def descriptor(self, first: Index) -> Value:
        """Describes stage 0 from row or column `first`."""
        address = self.w.result("address", isa.SHARED_ADDRESS, element(self.stages, first * TILE_K))
        fields = isa.descriptor_fields(leading_bytes=16 if self.along_k else TILE_K * isa.SWIZZLE_BYTES)
        # In a cluster the high bits of an address name the block, and are no part of a descriptor.
        return self.w.let(f"{self.forms[0].name}_descriptor", (address & 0x3FFFF) >> 4 | fields)

    def advance(self, descriptor: Value, stage: Value, first: int, k: int) -> Value:
        """The descriptor moved to a stage, `first` rows or columns further, and `k` into the step."""
        elements = first * TILE_K + k * (1 if self.along_k else SLAB)
        return descriptor + stage.cast(U32) * (self.stage_elements // 8) + elements // 8
