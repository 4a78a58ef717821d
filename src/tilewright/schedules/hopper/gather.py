"""A gathered operand's way into the stages. TMA cannot look rows up, so the producer's threads copy them."""

from __future__ import annotations

from tilewright.compiler.ir.nodes import WARPGROUP_THREADS
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.ampere import CP_ASYNC_BYTES
from tilewright.compiler.layout import Layout
from tilewright.compiler.writer.copies import copy_async
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Value
from tilewright.gemm.operand import Role
from tilewright.schedules.hopper.tma import TmaLoader
from tilewright.schedules.tile_scheduler import WorkTile

_THREADS_IN_A_ROW = isa.SWIZZLE_BYTES // CP_ASYNC_BYTES
ROWS_AT_A_TIME = WARPGROUP_THREADS // _THREADS_IN_A_ROW


class Gatherer:
    """Fills a tile's stages by cp.async, just as `loader` would by TMA. Rows past the group's end become zeros."""

    def __init__(self, loader: TmaLoader, work: WorkTile) -> None:
        self.loader, w, (operand,) = loader, loader.w, loader.operands
        shape, threads = (loader.rows, loader.row_length), (ROWS_AT_A_TIME, _THREADS_IN_A_ROW)
        self.layout = layout = Layout.spread(shape, threads, operand.vector)
        row, column = (w.let("gathered_at", each) for each in layout.origin(w.thread_id))
        source = loader.gemm.input(operand, work.batch)
        source, first = (source, work.row) if operand.role is Role.A else (source.transposed, work.column)
        self.source = source.at(first + row, column).looked_up(layout.offsets)
        # A thread's rows lie whole swizzle atoms apart.
        own = w.let("in_stage", row * loader.row_length + (column ^ row % 8 * operand.vector))
        self.target = View(w, loader.stages, (loader.row_length, 1), own, vector=operand.vector)

    def copy(self, k: Value, stage: Value) -> None:
        loader = self.loader
        for box, depth in enumerate(range(0, loader.depth, loader.row_length)):
            first_row = stage * (loader.stage_length // loader.row_length) + box * loader.rows
            copy_async(self.source.at(0, k + depth), self.target.at(first_row, 0), self.layout)
