"""Split-K within a cluster, whose blocks add up their accumulators in distributed shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import U64
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.hopper import WARP_LANES, WARP_ROWS, WARPGROUP_WARPS, WGMMA_M
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Index, Value, join
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.output import Output

if TYPE_CHECKING:
    from tilewright.schedules.hopper.tiling import Tiling

MAX_SPLIT_TILE = 192 * 192
"""Results. Their accumulators then fit the ring."""
_OWN_INBOX_BYTES = 32 << 10
"""A larger inbox would cost the ring too many stages, and so overlays it."""
_QUAD = 4
"""A thread sends four accumulators at a time, which are its share of 16 rows by 8 columns."""


def piece_columns(width: int) -> int:
    return 8 if width % 16 else 16


class ClusterReduction:
    """The blocks of a cluster add up their accumulators for one tile, and finish a share of it each.

    Every warp cuts its accumulators into pieces, and scatters them over the cluster, keeping its share of them. It
    adds what it receives in the order of the senders' ranks, so the bits never depend on who was first.
    """

    def __init__(self, w: KernelWriter, signature: Signature, tiling: Tiling, stages: ir.Buffer) -> None:
        self.w, self.tiling, self.blocks = w, tiling, tiling.cluster_k
        self.width, self.acc = tiling.tile_n // signature.products, accumulator_type(signature.acc)
        self.piece_columns = piece_columns(self.width)
        self.quads = self.piece_columns // 8 * signature.products
        self.warps, self.pieces_across = tiling.consumers * WARPGROUP_WARPS, self.width // self.piece_columns
        self.pieces_each = len(tiling.strips) * self.pieces_across
        self.pieces, self.piece_length = self.warps * self.pieces_each, self.quads * WARP_LANES * _QUAD
        length = round_up(self.pieces, self.blocks) * self.piece_length
        self.vacated = None
        if length * self.acc.size > _OWN_INBOX_BYTES and not signature.a[0].quantisation:
            self.inbox = w.overlay("inbox", self.acc, length, stages)
            self.vacated = element(w.shared("vacated", U64, 1, alignment=8), 0)
        else:
            self.inbox = w.shared("inbox", self.acc, length, 16)
        self.delivered = element(w.shared("delivered", U64, 1, alignment=8), 0)

    def initialise(self, rank: Value) -> None:
        """For one thread, before the cluster meets."""
        w, blocks = self.w, self.blocks
        if self.vacated:
            w.call(isa.MBARRIER_INIT, self.vacated, blocks * self.warps)
        w.call(isa.MBARRIER_INIT, self.delivered, 1)
        own_pieces = ceil_div(self.pieces - rank, blocks)
        w.call(isa.MBARRIER_EXPECT, self.delivered, own_pieces * ((blocks - 1) * self.piece_length * self.acc.size))

    def _peer(self, rank: Value) -> Value:
        """The block of that layer which has the same tile as this one."""
        layer = self.tiling.multicast_blocks
        return rank * layer + self.w.block_id % layer

    def finish(self, output: Output, accumulators: Sequence[Value], rank: Value, warp: Value, lane: Value) -> None:
        """`output` starts at the tile's corner."""
        w, tiling, blocks, halves = self.w, self.tiling, self.blocks, self.piece_columns // 8
        if self.vacated:
            w.comment("The inbox overlays the ring, so wait until every block has finished with its own.")
            with w.when(lane < blocks):
                w.call(isa.MBARRIER_ARRIVE_REMOTE, self.vacated, self._peer(lane))
            w.call(isa.MBARRIER_WAIT, self.vacated, 0)

        def place(piece: Value, sender: Index, quad: int) -> Value:
            return (((piece // blocks * blocks + sender) * self.quads + quad) * WARP_LANES + lane) * _QUAD

        w.comment("Scatter this warp's accumulators over the cluster.")
        for number in range(self.pieces_each):
            strip, first = number // self.pieces_across, number % self.pieces_across * self.piece_columns
            piece = w.let("piece", warp * self.pieces_each + number)
            columns = (start + 8 * half for start in range(first, tiling.tile_n, self.width) for half in range(halves))
            quads = [
                (place(piece, rank, quad), accumulators[strip][at // 2 :][:_QUAD]) for quad, at in enumerate(columns)
            ]
            with w.when((piece % blocks).equals(rank)):
                for index, values in quads:
                    w.store(self.inbox, index, values)
            with w.otherwise():
                for index, values in quads:
                    target = element(self.inbox, index)
                    w.call(isa.st_async(self.acc), target, self.delivered, self._peer(piece % blocks), values)

        w.comment("Add up and finish the pieces that it kept.")
        layout = isa.warp_accumulator_layout(self.piece_columns)
        own_row, own_column = layout.origin(lane)
        w.call(isa.MBARRIER_WAIT, self.delivered, 0)
        first_kept = (rank + warp * (-self.pieces_each % blocks)) % blocks
        with w.loop("kept", first_kept, self.pieces_each, blocks) as kept:
            piece = w.let("piece", warp * self.pieces_each + kept)
            totals = []
            for quad in range(self.quads):
                total, *others = (w.load(self.inbox, place(piece, each, quad), _QUAD) for each in range(blocks))
                totals.append(w.let("total", sum(others, total)))
            row = warp // WARPGROUP_WARPS * tiling.consumer_rows + kept // self.pieces_across * WGMMA_M
            row += warp % WARPGROUP_WARPS * WARP_ROWS
            products = [Tile.split(layout, join(totals[at : at + halves])) for at in range(0, self.quads, halves)]
            output.at(row + own_row, kept % self.pieces_across * self.piece_columns + own_column).finish(products)
