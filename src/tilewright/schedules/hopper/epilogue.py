"""A consumer warp's epilogue: from accumulators to memory, chunk by chunk."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import BF16, F16, F32, I32, U32, Type
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.hopper import WARP_LANES, WARP_ROWS, WARPGROUP_WARPS, WGMMA_M
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import TensorShape
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, clamp, constant, join
from tilewright.gemm.operand import OperandType
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.gemm import Gemm, Group
from tilewright.schedules.hopper import lines, operands
from tilewright.schedules.hopper.cluster_reduction import piece_columns
from tilewright.schedules.hopper.tma import dense_maps, ragged_map
from tilewright.schedules.output import Operands, Output
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import WorkTile

if TYPE_CHECKING:
    from tilewright.schedules.hopper.tiling import Arithmetic, Tiling

CHUNK = 64
"""The columns that are finished and stored at a time: one swizzled row of 16-bit results."""
SLOT_LENGTH = WARP_ROWS * CHUNK
_STMATRIX_COLUMNS = 16
_CHUNK_REGISTERS = CHUNK // 2
_WORKING_REGISTERS = 56
"""What addresses and the epilogue's own arithmetic are left, when operands are fetched ahead."""
_FIRST_NAMED_BARRIER = 3
"""After the block's own, and the two by which consumers take turns."""


def staged_outputs(signature: Signature, tiling: Tiling) -> dict[int, OperandType]:
    """The results that leave through shared memory: rows of 16-bit floats, rounded from f32, at least a chunk wide.

    Aligned results may also leave by columns, as a swapped product's do.
    """
    width = tiling.tile_n // signature.products
    if signature.epilogue.real is not F32 or width < CHUNK or tiling.cluster_k > 1:
        return {}
    narrow = {number: each for number, each in enumerate(signature.outputs) if each.dtype in (F16, BF16)}
    if _clips_at_groups(signature):  # Only TMA knows how.
        narrow = {number: each for number, each in narrow.items() if each.vector > 1}
    by_rows = {number: each for number, each in narrow.items() if each.contiguous_axis == COLUMNS}
    if by_rows or not (signature.a[0].quantisation or tiling.stages_columns):
        return by_rows
    return {number: each for number, each in narrow.items() if each.contiguous_axis == ROWS and each.vector > 1}


def _clips_at_groups(signature: Signature) -> bool:
    return signature.grouped_axis in ("m", "n")


def output_shapes(problem: Problem, tiling: Tiling) -> dict[str, TensorShape]:
    """The arguments for `output_maps`."""
    shapes: dict[str, TensorShape] = {}
    is_ragged = _clips_at_groups(problem.signature)
    for output in (problem.outputs[number] for number in staged_outputs(problem.signature, tiling)):
        shapes |= ragged_map(output, WARP_ROWS, is_stored=True) if is_ragged else dense_maps(output, problem.batch)
    return shapes


def stores_by_tma(staged: dict[int, OperandType]) -> bool:
    return all(each.vector > 1 for each in staged.values())


def defers(signature: Signature, tiling: Tiling) -> bool:
    """There are registers to hold back only one result."""
    return tiling.deferred and len(staged_outputs(signature, tiling)) == 1


def output_maps(w: KernelWriter, signature: Signature, tiling: Tiling) -> dict[int, ir.TensorMap]:
    staged, box = staged_outputs(signature, tiling), (CHUNK, WARP_ROWS) + (1,) * signature.batch_rank
    mapped = staged.items() if stores_by_tma(staged) else ()
    return {number: w.tensor_map(f"{each.name}_map", each.dtype, box) for number, each in mapped}


def warp_cell(tiling: Tiling, products: int) -> Cell:
    """A warp's rows of a strip; or under split-K, one of their pieces."""
    width = tiling.tile_n // products
    return Cell.of(isa.warp_accumulator_layout(piece_columns(width) if tiling.cluster_k > 1 else width))


class WarpTile(NamedTuple):
    """A warp's part of a work tile."""

    work: WorkTile
    corner: tuple[Value, ...]
    """Its first column, its first row and its batch index, in TMA's order. A group's end stands for its index."""
    output: Output
    fetched: tuple[Operands, ...] = ()
    """The epilogue's operands for the first chunks."""


class Epilogue:
    def __init__(
        self, gemm: Gemm, tiling: Tiling, arithmetic: Arithmetic, staging: ir.Buffer, warp: Value, lane: Value
    ) -> None:
        """`warp` is numbered across all consumers."""
        self.gemm, self.w, self.tiling, self.arithmetic, self.lane = gemm, gemm.w, tiling, arithmetic, lane
        self.width = tiling.tile_n // gemm.signature.products
        self.spare_registers = tiling.registers[1] - tiling.accumulator_registers - _WORKING_REGISTERS
        self.is_rolled = self.spare_registers <= 0 and not tiling.deferred and gemm.signature.epilogue.work > 0
        """Whether the strips share one copy of the epilogue, which halves the time to compile the largest tiles.
        Those have no registers to fetch ahead into, so a loop costs them little."""
        rows = [0] if self.is_rolled else tiling.strips
        self.chunks = [(row, column) for row in rows for column in range(0, self.width, CHUNK)]
        self.stores = StagedStores(gemm, tiling, staging, self.chunks, warp, lane)

    def locate(self, work: WorkTile, warp_row: Value) -> WarpTile:
        output = Output.open(self.gemm, work.batch, stored_elsewhere=list(self.stores.outputs))
        batch = work.batch
        if isinstance(batch, Group) and _clips_at_groups(self.gemm.signature):
            batch = [batch.end]
        return WarpTile(work, (work.column, warp_row, *batch), output)

    def prefetch(self, tile: WarpTile) -> None:
        column, row, *_ = tile.corner
        for view in tile.output.operands.values():
            operands.prefetch(view, row, column, self.tiling.strips, self.width, self.lane)

    def fetch_ahead(self, tile: WarpTile) -> WarpTile:
        """While the last wgmmas run: loads the operands of as many chunks as the spare registers hold."""
        (column, row, *_), (own_row, own_column) = tile.corner, self._layout(0).origin(self.lane)
        return self._fetch(tile._replace(output=tile.output.at(row + own_row, column + own_column)), 0, at_least=0)

    def finish(self, tile: WarpTile, accumulators: Sequence[Value]) -> None:
        """Takes what `fetch_ahead` gave, and one wgmma result for each strip."""
        if not self.is_rolled:
            self._finish_chunks(tile, accumulators)
            return
        w, (column, row, *batch) = self.w, tile.corner
        with w.loop("strip", 0, self.tiling.consumer_rows, WGMMA_M) as down:
            strip = tile._replace(corner=(column, row + down, *batch), output=tile.output.at(down, 0))
            self._finish_chunks(strip, accumulators)
            w.comment("Move the next strip's accumulators up.")
            for upper, lower in pairwise(accumulators):
                w.assign(upper, lower)

    def _finish_chunks(self, tile: WarpTile, accumulators: Sequence[Value]) -> None:
        packed: Rounded = {}
        cell = warp_cell(self.tiling, self.gemm.signature.products)
        for row, chunks in groupby(enumerate(self.chunks), key=lambda each: each[1][ROWS]):
            with tile.output.at(row, 0).in_cell(cell) as output:
                for chunk, (_, column) in chunks:
                    self.w.comment(f"Finish the chunk at row {row}, column {column}.")
                    tile, here = self._fetch(tile, finished=chunk, at_least=1), output.at(0, column)
                    products = self._products(accumulators[row // WGMMA_M], column)
                    fetched = {key: operands.as_accumulators(self.w, each) for key, each in tile.fetched[chunk].items()}
                    results = here.evaluate(products, fetched)
                    # All are rounded before any waits for a slot, which halves the registers that they hold meanwhile.
                    for number in self.stores.outputs:
                        self.stores.round(StoreChunk(number, row, column), results[number], packed)
                    for number, result in enumerate(results):
                        if number in self.stores.outputs:
                            self.stores.store(StoreChunk(number, row, column), tile.corner, packed)
                        else:
                            self._store_directly(here, number, result)

    def _store_directly(self, here: Output, number: int, chunk: Tile) -> None:
        if any(not (view.is_broadcast(ROWS) or view.is_broadcast(COLUMNS)) for view in here.operands.values()):
            self.w.comment("In place, a result may overwrite an operand that another lane has loaded.")
            self.w.call(isa.WARP_SYNC)
        has_whole_lines = chunk.layout.shape[COLUMNS] % lines.LINE == 0
        if has_whole_lines and lines.stores_lines(self.gemm.signature.outputs[number], self.tiling, self.arithmetic):
            traded = lines.as_lines(self.w, chunk)
            here.at(*traded.layout.origin_from(chunk.layout, self.lane)).store(number, traded)
        else:
            here.store(number, chunk)

    def _products(self, strip: Value, column: int) -> list[Tile]:
        """Each one's chunk that starts there."""
        layout, starts = self._layout(column), range(column // 2, self.tiling.tile_n // 2, self.width // 2)
        return [Tile.split(layout, strip[at : at + layout.shape[COLUMNS] // 2]) for at in starts]

    def _fetch(self, tile: WarpTile, finished: int, at_least: int) -> WarpTile:
        # A finished chunk frees the registers of its accumulators, or half of them if its results are deferred.
        freed = finished * _CHUNK_REGISTERS // (2 if self.stores.deferred else 1)
        waiting = max(len(self.stores.outputs) - 1, 0) * _CHUNK_REGISTERS // 2  # Rounded, behind the first result.
        spare = self.spare_registers + freed - waiting
        fitting = spare // max(1, sum(operands.registers(view, CHUNK) for view in tile.output.operands.values()))
        due = self.chunks[len(tile.fetched) : finished + max(fitting, at_least)]
        return tile._replace(fetched=(*tile.fetched, *(self._fetch_chunk(tile.output, *each) for each in due)))

    def _fetch_chunk(self, output: Output, row: int, column: int) -> Operands:
        views, columns = output.operands.items(), self._layout(column).shape[COLUMNS]
        return {number: operands.fetch(view.at(row, column), columns, self.lane) for number, view in views}

    def _layout(self, column: int) -> Layout:
        """Of the chunk that starts there. The last may be narrow."""
        return isa.warp_accumulator_layout(min(CHUNK, self.width - column))


# ---- 16-bit results, through shared memory


class StoreChunk(NamedTuple):
    output: int
    row: int
    column: int


Rounded: TypeAlias = dict[StoreChunk, Value]
"""A tile's rounded results, in runs of 16 columns."""


class StagedStores:
    """Rounds results, stages them by stmatrix, and copies them out: by TMA if the rows are aligned, or else by lanes.

    Each warp has its own slots, so warps never wait for each other here, unless the results leave by columns. Then a
    slot has 16 columns of all the warpgroup's rows.
    """

    def __init__(
        self, gemm: Gemm, tiling: Tiling, staging: ir.Buffer, chunks: list[tuple[int, int]], warp: Value, lane: Value
    ) -> None:
        w, signature = gemm.w, gemm.signature
        self.gemm, self.w, self.staging, self.slots, self.lane = gemm, w, staging, tiling.store_slots, lane
        self.width = tiling.tile_n // signature.products
        self.may_have_no_tile = tiling.pingpong or signature.grouped_axis is not None
        self.outputs, self.maps = staged_outputs(signature, tiling), output_maps(w, signature, tiling)
        self.chunks = [StoreChunk(number, *place) for place in chunks for number in self.outputs]
        self.warp, self.by_columns = warp, any(each.contiguous_axis == ROWS for each in self.outputs.values())
        self.own_slots = w.let("own_slots", warp * (self.slots * SLOT_LENGTH))
        self.deferred = self.chunks if defers(signature, tiling) else []
        """Those that wait in registers, and leave one in each of the next tile's first steps."""
        if self.deferred:
            w.comment("The previous tile's results, and their place. Its row is negative until there is one.")
            self.held_corner = [w.variable("held_at", constant(-1, I32)) for _ in range(2 + signature.batch_rank)]
            self.held = {place: self._registers("held", place) for each in self.chunks for place in self._new_in(each)}

    def round(self, chunk: StoreChunk, result: Tile, packed: Rounded) -> None:
        w, values = self.w, self.w.let("result", convert(self.w, result.joined(), F32))
        for first, place in zip(range(0, values.lanes, 8), self._new_in(chunk), strict=True):
            packed[place] = self.held[place] if self.deferred else self._registers("pairs", place)
            round_pairs = isa.round_pairs(self.outputs[chunk.output].dtype, packed[place].lanes)
            w.call(round_pairs, packed[place], values[first : first + 2 * packed[place].lanes])

    def store(self, chunk: StoreChunk, corner: Sequence[Value], packed: Rounded) -> None:
        """Sends a rounded chunk, or defers it."""
        if not self.deferred:
            self._send(chunk, packed, corner)
        elif chunk == self.chunks[0]:
            for held, coordinate in zip(self.held_corner, corner, strict=True):
                self.w.assign(held, coordinate)

    def send_deferred(self, number: Value, and_later: bool = False) -> None:
        """Sends that chunk of the previous tile, if there is one."""
        for own, chunk in enumerate(self.deferred):
            with self.w.when((number <= own if and_later else number.equals(own)) & (self.held_corner[1] >= 0)):
                self._send(chunk, self.held, self.held_corner)

    def flush(self) -> None:
        """After the last tile."""
        with self.w.when(self.held_corner[1] >= 0) if self.deferred and self.may_have_no_tile else nullcontext():
            for chunk in self.deferred:
                self._send(chunk, self.held, self.held_corner)
        if self.maps:
            self.w.comment("Shared memory must outlive the copies that read it.")
            self.w.call(isa.tma_store_wait(0))

    def _new_in(self, chunk: StoreChunk) -> list[StoreChunk]:
        columns = range(chunk.column, min(chunk.column + CHUNK, self.width), _STMATRIX_COLUMNS)
        return [chunk._replace(column=column) for column in columns]

    def _registers(self, name: str, place: StoreChunk) -> Value:
        """For the 16 columns from there, or a tile's last 8."""
        return self.w.variable(name, Type(U32, min(_STMATRIX_COLUMNS, self.width - place.column) // 4))

    def _send(self, chunk: StoreChunk, packed: Rounded, corner: Sequence[Value]) -> None:
        """A narrow last chunk reaches back into the one before it, whose results it stores a second time.

        By columns, each warp stores 16 of them, so those that have nothing new store nothing.
        """
        w, number = self.w, self.chunks.index(chunk)
        overlap = max(0, chunk.column + CHUNK - self.width)
        idle_warps = overlap // _STMATRIX_COLUMNS if self.by_columns else 0
        chunk = chunk._replace(column=chunk.column - overlap)
        slot = self.own_slots + number % self.slots * SLOT_LENGTH
        if not self.maps:
            w.call(isa.WARP_SYNC)
        elif number == 0 or number >= self.slots:
            w.call(isa.tma_store_wait(self.slots - 1 if number else 0))
            self._synchronise()
        for count, place in enumerate(self._new_in(chunk)[idle_warps:], idle_warps):
            self._stage(slot, count, _sixteen_columns(packed, place))
        column, row, *batch = corner
        if not self.maps:
            self._copy_by_lanes(self.outputs[chunk.output], slot, row + chunk.row, column + chunk.column, batch)
            return
        w.call(isa.FENCE_PROXY_ASYNC)
        self._synchronise()
        start = column + chunk.column, row + chunk.row
        if self.by_columns:
            own = self.warp % WARPGROUP_WARPS * WARP_ROWS
            start = start[1] - own, start[0] + own
        if _clips_at_groups(self.gemm.signature):  # See `ragged_map`.
            (end,), (along, line) = batch, start
            inside = w.let("lines_inside", clamp(end - line, WARP_ROWS))
            start, batch = (along, WARP_ROWS - inside), [line + inside]
        with w.when(w.result("elected", isa.ELECT).differs(0)):
            source, tensor_map = element(self.staging, slot), self.maps[chunk.output]
            with w.when(self.warp % WARPGROUP_WARPS >= idle_warps) if idle_warps else nullcontext():
                w.call(isa.tma_store(len(corner)), source, tensor_map, *start, *batch)
            # If a tile's chunks all fit the slots, they are waited for together, and so form one group.
            if len(self.chunks) > self.slots or number == len(self.chunks) - 1:
                w.call(isa.TMA_STORE_COMMIT)

    def _stage(self, own_slot: Value, count: int, pairs: Value) -> None:
        """The warp's rows of a chunk's `count`th 16 columns."""
        w, lane = self.w, self.lane
        if not self.by_columns:
            in_slot = _swizzled(lane % WARP_ROWS, lane // WARP_ROWS + 2 * count)
            w.call(isa.STMATRIX, element(self.staging, own_slot + in_slot), pairs)
            return
        rank = self.warp % WARPGROUP_WARPS
        slot = own_slot + (count - rank) * (self.slots * SLOT_LENGTH)
        in_slot = _swizzled(lane % 8 + lane // 16 * 8, lane // 8 % 2 + 2 * rank)
        w.call(isa.STMATRIX_TRANSPOSED, element(self.staging, slot + in_slot), pairs)

    def _synchronise(self) -> None:
        """All who share slots."""
        if self.by_columns:
            self.w.call(isa.NAMED_SYNC, _FIRST_NAMED_BARRIER + self.warp // WARPGROUP_WARPS, ir.WARPGROUP_THREADS)
        else:
            self.w.call(isa.WARP_SYNC)

    def _copy_by_lanes(self, output: OperandType, slot: Value, top: Value, left: Value, batch: Sequence[Value]) -> None:
        """Neighbouring lanes store neighbouring results, which is the most that unaligned rows allow."""
        w, lane = self.w, self.lane
        w.call(isa.WARP_SYNC)
        target = self.gemm.view(output, batch).at(top, left + lane)
        with w.loop("first_row", 0, WARP_ROWS, 4) as first:
            places = [(row, column) for row in range(4) for column in range(0, CHUNK, WARP_LANES)]
            results = [
                w.load(self.staging, slot + _swizzled(first + row, (lane + column) // 8) + lane % 8)
                for row, column in places
            ]
            rows = target.at(first, 0)
            for place, result in zip(places, results, strict=True):
                rows.write(*place, result.bitcast(output.dtype))


def _sixteen_columns(packed: Rounded, place: StoreChunk) -> Value:
    """Those of a chunk that has reached back may straddle two runs."""
    if place in packed:
        return packed[place]
    left, right = (packed[place._replace(column=place.column + shift)] for shift in (-8, 8))
    return join([left[2:4], right[0:2]])


def _swizzled(row: Value, piece: Value) -> Value:
    """Where, in a slot, a row's `piece`th run of eight results lies."""
    return row * CHUNK + (piece ^ row % 8) * 8
