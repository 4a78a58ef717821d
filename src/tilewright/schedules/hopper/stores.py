"""16-bit results on their way out: rounded, staged in shared memory, and copied by TMA.

Each warp has its own slots and issues its own copies, so warps never wait for each other here.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.ir import nodes as ir
from tilewright.ir.types import BF16, F16, F32, I32, U16, U32, Type
from tilewright.isa import hopper as isa
from tilewright.layout import COLUMNS
from tilewright.problem import Signature
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.hopper.config import CHUNK, WARP_ROWS, WARPS, Tiling
from tilewright.writer.convert import convert
from tilewright.writer.kernel import element
from tilewright.writer.tiles import Tile
from tilewright.writer.values import Value, constant

_SLOT = WARP_ROWS * CHUNK
_SQUARES = CHUNK // 16


def staged_outputs(signature: Signature) -> list[int]:
    """The results that can leave through TMA: aligned rows of 16-bit floats, rounded from f32."""
    return [
        number
        for number, form in enumerate(signature.outputs)
        if form.dtype in (F16, BF16) and form.contiguous_axis == COLUMNS and form.vector > 1
        if signature.epilogue.real is F32
    ]


class _Parcel(NamedTuple):
    """One chunk of one result, as packed pairs."""

    tensor_map: ir.TensorMap
    row: int
    column: int
    squares: list[Value]


class Stores:
    def __init__(self, gemm: Gemm, tiling: Tiling, chunks: Sequence[tuple[int, int]]) -> None:
        self.w, self.slots, self.chunks, signature = gemm.w, tiling.store_slots, chunks, gemm.signature
        self.rank = 2 + signature.batch_rank
        box = (CHUNK, WARP_ROWS, *[1] * signature.batch_rank)
        forms = {number: signature.outputs[number] for number in staged_outputs(signature)}
        self.maps = {number: self.w.tensor_map(f"{form.name}_map", form.dtype, box) for number, form in forms.items()}
        self.deferred = tiling.deferred and len(self.maps) == 1
        warps = tiling.consumers * WARPS if self.maps else 0
        self.staging = self.w.shared("staging", U16, warps * self.slots * _SLOT, isa.SWIZZLE_ATOM_BYTES)

    def enter(self, warp: Value, lane: Value) -> None:
        """Once in each consumer warp, numbered across all consumers."""
        w = self.w
        self.lane, self.own_slots = lane, w.let("own_slots", warp * (self.slots * _SLOT))
        self.sent = 0
        self.held: list[_Parcel] = []
        if self.deferred:
            w.comment("The previous tile's results, and their place. Its row is negative until there is one.")
            (tensor_map,) = self.maps.values()
            self.held_corner = [w.variable("held_at", constant(-1, I32)) for _ in range(self.rank)]
            for row, column in self.chunks:
                squares = [w.variable("held", Type(U32, 4)) for _ in range(_SQUARES)]
                self.held.append(_Parcel(tensor_map, row, column, squares))

    def store(self, number: int, chunk: int, result: Tile, corner: Sequence[Value]) -> None:
        """Sends a chunk of result `number`, or holds it. `corner` is the warp's column, row and batch index."""
        w, tensor_map = self.w, self.maps[number]
        values = w.let("result", convert(w, result.joined(), F32))
        squares = (
            self.held[chunk].squares if self.deferred else [w.variable("pairs", Type(U32, 4)) for _ in range(_SQUARES)]
        )
        for place, pairs in enumerate(squares):
            w.call(isa.round_pairs(tensor_map.dtype), pairs, values[8 * place : 8 * place + 8])
        if not self.deferred:
            self._send(_Parcel(tensor_map, *self.chunks[chunk], squares), corner, self.sent)
            self.sent += 1
        elif chunk == 0:
            for held, coordinate in zip(self.held_corner, corner, strict=True):
                w.assign(held, coordinate)

    def send_held(self, is_due: Callable[[int], Value]) -> None:
        for number, parcel in enumerate(self.held):
            with self.w.when(is_due(number) & (self.held_corner[1] >= 0)):
                self._send(parcel, self.held_corner, number)

    def leave(self) -> None:
        for number, parcel in enumerate(self.held):
            self._send(parcel, self.held_corner, number)
        if self.maps:
            self.w.comment("Shared memory must outlive the copies that read it.")
            self.w.call(isa.tma_store_wait(0))

    def _send(self, parcel: _Parcel, corner: Sequence[Value], earlier: int) -> None:
        """`earlier` parcels of this tile have gone before it, each through the next slot."""
        w, lane = self.w, self.lane
        slot = self.own_slots + earlier % self.slots * _SLOT
        if earlier == 0 or earlier >= self.slots:
            w.call(isa.tma_store_wait(self.slots - 1 if earlier else 0))
            w.call(isa.WARP_SYNC)
        for square, pairs in enumerate(parcel.squares):
            piece = (lane // WARP_ROWS + 2 * square) ^ lane % 8
            w.call(isa.STORE_MATRICES, element(self.staging, slot + lane % WARP_ROWS * CHUNK + piece * 8), pairs)
        w.call(isa.ASYNC_FENCE)
        w.call(isa.WARP_SYNC)
        with w.when(w.result("elected", isa.ELECT).differs(0)):
            column, row, *batch = corner
            source = element(self.staging, slot)
            w.call(
                isa.tma_store(self.rank), source, parcel.tensor_map, column + parcel.column, row + parcel.row, *batch
            )
            # If a tile's parcels all fit the slots, they are waited for together, and so form one group.
            if (parcels := len(self.chunks) * len(self.maps)) > self.slots or earlier == parcels - 1:
                w.call(isa.TMA_STORE_COMMIT)
