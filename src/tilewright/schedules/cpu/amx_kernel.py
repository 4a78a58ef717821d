"""The kernel for Intel's tile registers: a 32×32 microkernel of 2×2 accumulator tiles.

A task copies its rows of A into tiles, which stay in L2. B streams past them once, 32 columns at a time. While the tile
unit multiplies one microtile, the vector units finish the one before, and ask for the next columns of B.

One operand of a tile product has a row of words along K for each result. The other is in VNNI order, with a row for
each word of K. Usually B is the second. Swapped, it is the first, so that K-major weights need no reordering: only the
rows of A are transposed on their way in, and the accumulators on their way out.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import product
from typing import NamedTuple, TypeAlias

from tilewright.compiler.ir.nodes import Buffer, Instruction, Kernel
from tilewright.compiler.ir.types import BF16, I8, I32, I64, U8, DType
from tilewright.compiler.isa import amx
from tilewright.compiler.isa.amx import TILE_ROWS, TILE_SIZE, TILE_WORDS
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join, maximum, minimum, select
from tilewright.gemm.formats import compute_types
from tilewright.gemm.panels import PANEL_ROWS
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.arithmetic import Words
from tilewright.schedules.cpu.panels import Panels
from tilewright.schedules.cpu.prefetcher import Prefetcher
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler

SIDE = 2 * TILE_ROWS
"""Of a microtile."""
PACKED_A_BYTES = 1152 << 10
ACCUMULATOR_BYTES = 1 << 20
"""For accumulators between blocks of K. It bounds a task's area only if there are several."""
DEEPEST_BLOCK = 2048
_RASTER_GROUP = 16
_PIECE_ROWS = 4
"""A microtile is finished so many rows at a time, between steps of the next one."""
_LIGHT_WORK = 8
_A_TILES, _B_TILES = (4, 5), (6, 7)


class Variant(NamedTuple):
    swapped: bool
    copies_b: bool
    prefetch: int
    hints: int
    near: int


def tile_types(signature: Signature, target: CpuTarget) -> tuple[DType, DType] | None:
    """What A and B are decoded to, if the tiles can multiply them."""
    acc, offered = accumulator_type(signature.acc), list[tuple[DType, DType]]()
    if acc.size == 4 and acc.is_float and "amx-bf16" in target.extensions:
        offered.append((BF16, BF16))
    if acc.size == 4 and acc.is_integer and "amx-int8" in target.extensions:
        offered += [(a, b) for a in (I8, U8) for b in (I8, U8)]
    return compute_types(*signature.input_types, offered)


@lru_cache(KERNELS_KEPT)
def amx_kernel(variant: Variant, signature: Signature, target: CpuTarget) -> Kernel:
    return _AmxWriter(variant, signature, target).kernel()


class _Tiles(NamedTuple):
    """An operand's tiles, one for each step along K. The view's rows are the first tile's."""

    first: View
    step: int
    """In the buffer's elements."""


class _Microtile(NamedTuple):
    row: Value
    column: Value
    rows: Value


_Prefetcher: TypeAlias = Callable[[Value], Callable[[Value], None]]


class _AmxWriter:
    def __init__(self, variant: Variant, signature: Signature, target: CpuTarget) -> None:
        self.w = w = KernelWriter(target)
        self.gemm, self.variant = Gemm(w, signature, I64), variant
        types = tile_types(signature, target)
        assert types is not None
        acc, self.types, self.group = self.gemm.acc, types, 4 // types[0].size
        self.step_k = TILE_WORDS * self.group
        self.width = SIDE // signature.products
        """A gated product takes one tile of each B."""
        self.registers = element(w.shared("tile_registers", acc, amx.TILES * TILE_SIZE), 0)
        self.turned = View(w, w.shared("turned", acc, _PIECE_ROWS * SIDE), (SIDE, 1))
        self.accumulators = w.shared("accumulators", acc, SIDE * SIDE + ACCUMULATOR_BYTES // acc.size)
        self.packed_a = w.shared("packed_a", I32, PACKED_A_BYTES // acc.size)
        self.packed_b = w.shared("packed_b", I32, SIDE * DEEPEST_BLOCK)
        scheduler = TileScheduler(self.gemm, w.scalar("task_rows", I64), w.scalar("task_columns", I64), _RASTER_GROUP)
        self.work = scheduler.tile(w.block_id)
        self.rows, self.columns = w.let("rows", self.work.rows), w.let("columns", self.work.columns)
        self.block_k = w.let("block_k", w.scalar("block_depth", I64) * self.group)
        self.output = Output.open(self.gemm, self.work.batch).at(self.work.row, self.work.column)

    def kernel(self) -> Kernel:
        w, gemm = self.w, self.gemm
        # An empty K still makes one pass, which stores the epilogue of zero.
        with w.loop("block", 0, maximum(gemm.k, 1), self.block_k) as k:
            with w.when(k > 0):
                w.call(RETURN_IF_INTERRUPTED)
            self._block(k)
        method = "Each block makes task_rows by task_columns results on AMX, in steps of block_depth words along k."
        shape = f"{SIDE}x{SIDE}{'_swapped' if self.variant.swapped else ''}"
        return w.finish(gemm.name("amx", shape), gemm.summary(method))

    def _block(self, k: Value) -> None:
        w, gemm, work, rows, columns = self.w, self.gemm, self.work, self.rows, self.columns
        steps = w.let("steps", ceil_div(minimum(gemm.k - k, self.block_k), self.step_k))
        last, microtiles = w.let("last", k + self.block_k >= gemm.k), w.let("microtiles", ceil_div(rows, SIDE))

        w.comment("Copy this block of A into tiles, and ask for the first columns of B.")
        a = Words(gemm.a(work.batch, self.types[0]), self.group).at_element(work.row, k)
        tiles, zero = w.let("tiles", ceil_div(rows, TILE_ROWS)), constant(0, I64)
        first_strip = self._prefetcher(k, zero, tiles, steps, k.equals(0)) if not self.variant.hints & 8 else None
        self._pack(a, self.packed_a, 0, tiles, steps, self.variant.swapped, first_strip)

        w.call(amx.LDTILECFG, self.registers)
        earlier = _Microtile(*(w.variable(f"earlier_{name}", zero) for name in _Microtile._fields))
        with w.loop("column", 0, columns, self.width) as column:
            b_tiles, more = self._strip(k, column, steps), w.let("more", column + self.width < columns)
            following = select(more, k, k + self.block_k), select(more, column + self.width, 0)
            next_strip = self._prefetcher(*following, microtiles, steps, more | ~last)
            with w.loop("microtile", 0, microtiles) as number:
                a_tiles = [self._packed(self.packed_a, 2 * number + tile, steps) for tile in range(2)]
                row = w.let("microtile_row", number * SIDE)
                here = _Microtile(row, column, w.let("height", minimum(rows - row, SIDE)))
                # The first microtile of `accumulators` takes finished ones, and so stays in L1.
                kept = w.let("kept", (1 + column // self.width * microtiles + number) * SIDE * SIDE)
                with w.when(k > 0):
                    self._move_accumulators(lambda tile: amx.tileloadd(tile, "shared"), kept)
                with w.otherwise():
                    for tile in range(4):
                        self._tile_call(amx.tilezero(tile))
                ahead = next_strip(number)
                with w.loop("piece", 0, SIDE, _PIECE_ROWS) as piece:
                    first, end = (w.let("piece_step", steps * each >> 5) for each in (piece, piece + _PIECE_ROWS))
                    with w.when(here.rows > TILE_ROWS):
                        self._multiply(a_tiles, b_tiles, first, end, ahead)
                    with w.otherwise():
                        self._multiply(a_tiles[:1], b_tiles, first, end, ahead)
                    if not self.variant.hints & 4:
                        with w.when(last & (piece < here.rows)):
                            self.output.at(row + piece, column).prefetch(_PIECE_ROWS, self.width)
                    with w.when(piece < earlier.rows):
                        self._finish(earlier, piece, True)
                self._move_accumulators(amx.tilestored, select(last, 0, kept))
                for variable, value in zip(earlier, here._replace(rows=select(last, here.rows, 0)), strict=True):
                    w.assign(variable, value)
                if self.variant.hints & 16:
                    with w.loop("piece", 0, earlier.rows, _PIECE_ROWS) as piece:
                        self._finish(earlier, piece, True)
                    w.assign(earlier.rows, zero)
        w.call(amx.TILERELEASE)
        with w.loop("piece", 0, earlier.rows, _PIECE_ROWS) as piece:
            self._finish(earlier, piece, False)

    def _packed(self, buffer: Buffer, tile: Index, steps: Value) -> _Tiles:
        return _Tiles(View(self.w, buffer, (TILE_WORDS, 1), tile * steps * TILE_SIZE).at(0, 0), TILE_SIZE)

    def _bs(self, k: Value, column: Value) -> list[Input]:
        """With K along their columns."""
        return [b.at(k, self.work.column + column).transposed for b in self.gemm.bs(self.work.batch, self.types[1])]

    def _panel_tiles(self, k: Value, column: Value) -> list[_Tiles]:
        panels = (Panels.open(self.gemm, b, self.work.batch) for b in self.gemm.signature.b)
        starts = [self.work.column + column + left for left in range(0, self.width, TILE_WORDS)]
        return [_Tiles(b.lines(k, start), self.step_k * PANEL_ROWS) for b in panels for start in starts]

    def _strip(self, k: Value, column: Value, steps: Value) -> list[_Tiles]:
        """The two runs of B's tiles that start at this column."""
        tiles_each = self.width // TILE_ROWS
        if self.gemm.signature.in_panels:
            return self._panel_tiles(k, column)
        if not self.variant.copies_b:
            # A second tile that would lie past the edge is the first again.
            tops = [constant(0, I64), (column + TILE_ROWS < self.columns).cast(I64) * TILE_ROWS][:tiles_each]
            return [_Tiles(b.at(top, 0), self.step_k) for b in self._bs(k, column) for top in tops]
        self.w.comment("Copy these columns of B into tiles.")
        for number, b in enumerate(self._bs(k, column)):
            self._pack(Words(b, self.group), self.packed_b, number, tiles_each, steps, not self.variant.swapped, None)
        return [self._packed(self.packed_b, tile, steps) for tile in range(2)]

    def _prefetcher(self, k: Value, column: Value, parts: Value, steps: Value, is_wanted: Value) -> _Prefetcher:
        """Asks for a strip of B, evenly over so many passes through the steps."""
        w, signature, mode = self.w, self.gemm.signature, self.variant.prefetch
        if signature.in_panels:
            views, lines = [each.first for each in self._panel_tiles(k, column)], TILE_ROWS
        elif signature.b[0].is_k_major:
            views, lines = [*self._bs(k, column)], self.width
        else:
            views, lines = [b.transposed for b in self._bs(k, column) if b.is_contiguous(ROWS)], self.step_k
        share = w.let("share", select(is_wanted, ceil_div(constant(lines, I64), parts), 0))
        if mode == 1 and not signature.in_panels:
            others = [
                Prefetcher(each, (self.width, select(is_wanted, self.block_k, 0)), parts * steps) for each in views
            ]
            return lambda part: lambda step: [each.step() for each in others]  # type: ignore

        def for_part(part: Value) -> Callable[[Value], None]:
            first = w.let("first_line", part * share)
            count = w.let("lines", minimum(lines - first, share))

            def ask(step: Value) -> None:
                by_rows = signature.b[0].is_k_major and not signature.in_panels
                origin = (first, step * self.step_k) if by_rows else (first * steps + step * count, 0)
                starts = [view.inside(ROWS, COLUMNS).at(*origin) for view in views]
                with w.loop("line", 0, count) as line:
                    for start in starts if mode else ():
                        start.prefetch(line, 0, into_l1=mode == 3)

            return ask

        return for_part

    def _tile_call(self, instruction: Instruction) -> None:
        self.w.call(instruction, self.registers)

    def _move(self, instruction: Instruction, tile: View, offset: Index = 0) -> None:
        stride = tile.strides[ROWS] * tile.buffer.dtype.size
        self.w.call(instruction, self.registers, element(tile.buffer, tile.offset + offset), stride)

    def _move_accumulators(self, instruction: Callable[[int], Instruction], start: Value) -> None:
        microtile = View(self.w, self.accumulators, (SIDE, 1), start).at(0, 0)
        for tile, place in enumerate(product((0, TILE_ROWS), repeat=2)):
            self._move(
                instruction(tile),
                microtile,
                View(self.w, self.accumulators, (SIDE, 1)).index(*(place[::-1] if self.variant.swapped else place)),
            )

    def _multiply(
        self, a: list[_Tiles], b: list[_Tiles], first: Value, end: Value, ahead: Callable[[Value], None]
    ) -> None:
        """Each tile is loaded just before its first product, because tile registers are not renamed."""
        w, swapped, hints, near = self.w, self.variant.swapped, self.variant.hints, self.variant.near

        def load(register: int, tiles: _Tiles, streaming: bool, distance: int) -> None:
            self._move(amx.tileloadd(register, tiles.first.buffer.space, streaming), tiles.first, step * tiles.step)
            if distance:
                for line in range(TILE_ROWS):
                    tiles.first.prefetch(line, (step + distance) * tiles.step, into_l1=True)

        with w.loop("step", first, end) as step:
            for i, j in product(range(len(a)), range(2)):
                if i == 0:
                    load(_B_TILES[j], b[j], bool(hints & 2), near // 10)
                if j == 0:
                    load(_A_TILES[i], a[i], bool(hints & 1), near % 10)
                operands = zip((_A_TILES[i], _B_TILES[j]), self.types, strict=True)
                (x, x_type), (y, y_type) = list(operands)[:: -1 if swapped else 1]
                self._tile_call(amx.tdp(2 * i + j, x, y, (x_type, y_type)))
            ahead(step)

    def _finish(self, microtile: _Microtile, piece: Value, is_hot: bool) -> None:
        """Applies the epilogue to one piece of the finished microtile, and stores it."""
        w, finished = self.w, View(self.w, self.accumulators, (SIDE, 1))
        if self.variant.swapped:
            for left in (0, TILE_WORDS):
                for line, vector in enumerate(_four_columns(w, finished.at(left, piece))):
                    self.turned.write(line, left, vector)
        finished = self.turned if self.variant.swapped else finished.at(piece, 0)
        products = [finished.at(0, left) for left in range(0, SIDE, self.width)]
        rows = w.let("piece_rows", minimum(microtile.rows - piece, _PIECE_ROWS))
        columns = w.let("piece_columns", minimum(self.columns - microtile.column, self.width))
        output = self.output.at(microtile.row + piece, microtile.column)
        is_whole = w.let("is_whole", rows.equals(_PIECE_ROWS) & columns.equals(self.width))
        if (
            is_hot
            and self.gemm.signature.epilogue.work <= _LIGHT_WORK
            and self.gemm.signature.outputs[0].contiguous_axis == COLUMNS
        ):
            layout = Layout.spread((_PIECE_ROWS, self.width), (1, 1), self.width)
            with w.when(is_whole):
                output.inside(ROWS, COLUMNS).finish([each.load(layout) for each in products])
            with w.otherwise():
                output.finish_rows(products, rows, columns, TILE_WORDS, 1)
        else:
            output.finish_rows(products, rows, columns, TILE_WORDS, self.width // TILE_WORDS)

    def _pack(
        self,
        source: Words,
        buffer: Buffer,
        first: int,
        tiles: Index,
        steps: Value,
        vnni: bool,
        ahead: _Prefetcher | None,
    ) -> None:
        """`source` has K along its columns. Each 16 of its rows become a run of tiles, with zeros past the edges."""
        w, view = self.w, source.view
        by_rows = view.is_contiguous(COLUMNS) or not view.is_contiguous(ROWS)
        counts = (tiles, steps) if by_rows else (steps, tiles)
        with w.loop("outer", 0, counts[0]) as outer, w.loop("inner", 0, counts[1]) as inner:
            tile, step = (outer, inner) if by_rows else (inner, outer)
            here = source.at(tile * TILE_ROWS, step * TILE_WORDS)
            here, there = (
                here if by_rows else here.transposed,
                self._packed(buffer, first + tile, steps).first.at(step * TILE_ROWS, 0),
            )
            side = constant(TILE_ROWS, I64)
            with w.when(here.whole_words(ROWS, side).equals(side) & here.whole_words(COLUMNS, side).equals(side)):  # noqa: SIM117
                with w.loop("line", 0, TILE_ROWS, unroll=4 if here.view.is_contiguous(COLUMNS) else 1) as line:
                    there.write(line, 0, here.inside(ROWS, COLUMNS).read(line, 0, TILE_WORDS))
            with w.otherwise(), w.loop("line", 0, TILE_ROWS) as line:
                there.write(line, 0, here.read(line, 0, TILE_WORDS))
            if ahead:
                ahead(tile)(step)
            if ahead and self.variant.hints & 32 and view.is_contiguous(COLUMNS):
                with w.when(tile + 1 < tiles), w.loop("line", 0, TILE_ROWS, unroll=4) as line:
                    here.prefetch(line + TILE_ROWS, 0)
            if by_rows == vnni:
                lines = [each for left in range(0, TILE_WORDS, 4) for each in _four_columns(w, there.at(0, left))]
                for row, vector in enumerate(lines):
                    there.write(row, 0, vector)


def _four_columns(w: KernelWriter, tile: View) -> list[Value]:
    """The first four of a tile's columns. Loads do half of the transposing, which spares the one port that shuffles."""
    vectors = [w.let("quads", join([tile.read(row, 0, 4) for row in range(top, TILE_ROWS, 4)])) for top in range(4)]
    for low, high in (((0, 16, 1, 17), (2, 18, 3, 19)), ((0, 1, 16, 17), (2, 3, 18, 19))):
        pairs = [join(vectors[:2]), join(vectors[2:])] if low[1] == 16 else [join(vectors[::2]), join(vectors[1::2])]
        vectors = [
            w.let("mixed", pair[[quad + lane for quad in range(0, TILE_WORDS, 4) for lane in half]])
            for pair in pairs
            for half in (low, high)
        ]
    return vectors
