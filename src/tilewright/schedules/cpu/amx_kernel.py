"""The kernel for Intel's tile registers: a 32×32 microkernel of 2×2 accumulator tiles.

A task copies its rows of A into tiles, which stay in L2. B streams past them once, 32 columns at a time. While the tile
unit multiplies one microtile, the vector units finish the one before, and ask for the next columns of B.

One operand of a tile product has a row of words along K for each result. The other is in VNNI order, with a row for
each word of K. Usually B is the second. Swapped, it is the first, so that K-major weights need no reordering: only the
rows of A are transposed on their way in, and the accumulators on their way out.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Instruction, Kernel
from tilewright.compiler.ir.types import BF16, F32, I8, I32, I64, U8, DType
from tilewright.compiler.isa import amx
from tilewright.compiler.isa.amx import TILE_ROWS, TILE_SIZE, TILE_WORDS
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, maximum, minimum, select
from tilewright.gemm.formats import compute_types
from tilewright.gemm.panels import PANEL_ROWS, word_length
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.amx_tiles import Run, StripPrefetcher, copy_runs, four_columns
from tilewright.schedules.cpu.arithmetic import Words
from tilewright.schedules.cpu.panels import Panels
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler

SIDE = 2 * TILE_ROWS
"""Of a microtile."""
PACKED_A_BYTES = 512 << 10
"""A quarter of L2, which two threads may share, and through which two strips of B pass."""
ACCUMULATOR_BYTES = 1 << 20
"""For accumulators between blocks of K. It bounds a task's area only if there are several."""
DEEPEST_BLOCK = 2048
_RASTER_GROUP = 16
_PIECE_ROWS = 4
"""A microtile is finished so many rows at a time, between steps of the next one."""
_LIGHT_WORK = 8
"""Up to this much, an epilogue is unrolled over a whole piece."""
_A_TILES, _B_TILES = (4, 5), (6, 7)
"""The accumulators are the first four."""


def tile_types(signature: Signature, target: CpuTarget) -> tuple[DType, DType] | None:
    """What A and B are decoded to, if the tiles can multiply them."""
    acc, offered = accumulator_type(signature.acc), list[tuple[DType, DType]]()
    if acc is F32 and "amx-bf16" in target.extensions:
        offered = [(BF16, BF16)]
    if acc is I32 and "amx-int8" in target.extensions:
        offered = [(a, b) for a in (I8, U8) for b in (I8, U8)]
    return compute_types(*signature.input_types, offered)


@lru_cache(KERNELS_KEPT)
def amx_kernel(
    swapped: bool, copies_b: bool, prefetches_tiles: bool, signature: Signature, target: CpuTarget
) -> Kernel:
    return _AmxWriter(swapped, copies_b, prefetches_tiles, signature, target).kernel()


class _Microtile(NamedTuple):
    row: Value
    column: Value
    rows: Value


class _AmxWriter:
    def __init__(
        self, swapped: bool, copies_b: bool, prefetches_tiles: bool, signature: Signature, target: CpuTarget
    ) -> None:
        self.w = w = KernelWriter(target)
        self.gemm = gemm = Gemm(w, signature, I64)
        self.swapped, self.copies_b, self.prefetches_tiles = swapped, copies_b, prefetches_tiles
        types = tile_types(signature, target)
        assert types is not None
        self.types, self.group = types, word_length(types[0])
        self.step_k = TILE_WORDS * self.group
        self.width = SIDE // signature.products
        """Of a strip. A gated product takes one tile of each B."""
        self.registers = element(w.shared("tile_registers", I32, amx.TILES * TILE_SIZE), 0)
        self.transposed_piece = View(w, w.shared("transposed_piece", gemm.acc, _PIECE_ROWS * SIDE), (SIDE, 1))
        accumulators = w.shared("accumulators", gemm.acc, SIDE * SIDE + ACCUMULATOR_BYTES // gemm.acc.size)
        self.accumulators = View(w, accumulators, (SIDE, 1))
        """Microtiles, one below another. The first takes finished ones, and so stays in L1."""
        self.packed_a = w.shared("packed_a", I32, PACKED_A_BYTES // I32.size)
        self.packed_b = w.shared("packed_b", I32, SIDE * DEEPEST_BLOCK)
        scheduler = TileScheduler.of(gemm, w.scalar("task_rows", I64), w.scalar("task_columns", I64), _RASTER_GROUP)
        self.work = scheduler.own_tile()
        self.rows, self.columns = w.let("rows", self.work.rows), w.let("columns", self.work.columns)
        self.block_k = w.let("block_k", w.scalar("block_depth", I64) * self.group)
        self.output = Output.open(gemm, self.work.batch).at(self.work.row, self.work.column)

    def kernel(self) -> Kernel:
        w, gemm = self.w, self.gemm
        # An empty K still makes one pass, which stores the epilogue of zero.
        with w.loop("block", 0, maximum(self.work.k_length, 1), self.block_k) as k:
            with w.when(k > 0):
                w.call(RETURN_IF_INTERRUPTED)
            self._block(k)
        method = "Each block makes task_rows by task_columns results on AMX, in steps of block_depth words along k."
        options = {"swapped": self.swapped, "copying": self.copies_b, "streaming": not self.prefetches_tiles}
        shape = "_".join([f"{SIDE}x{SIDE}", *(name for name, is_on in options.items() if is_on)])
        return w.finish(gemm.name("amx", shape), gemm.summary(method))

    def _block(self, k: Value) -> None:
        w, gemm, work, rows, columns = self.w, self.gemm, self.work, self.rows, self.columns
        steps = w.let("steps", ceil_div(minimum(work.k_length - k, self.block_k), self.step_k))
        last, microtiles = w.let("last", k + self.block_k >= work.k_length), w.let("microtiles", ceil_div(rows, SIDE))
        a_run, zero = partial(Run.in_scratch, w, self.packed_a, steps=steps), constant(0, I64)

        w.comment("Copy this block of A into tiles, and ask for the first strip of B.")
        a = Words(gemm.a(work.batch, self.types[0]), self.group).at_element(work.row, k)
        shape = w.let("runs", ceil_div(rows, TILE_ROWS)), steps
        copy_runs(a, a_run, shape, self.swapped, self._prefetcher(k, zero, shape, k.equals(0)).step)

        w.call(amx.LDTILECFG, self.registers)
        unfinished = _Microtile(*(w.variable(f"unfinished_{name}", zero) for name in _Microtile._fields))
        with w.loop("column", 0, columns, self.width) as column:
            b_runs, more = self._strip(k, column, steps), w.let("more", column + self.width < columns)
            next_k, next_column = select(more, k, k + self.block_k), select(more, column + self.width, 0)
            next_strip = self._prefetcher(next_k, next_column, (microtiles, steps), more | ~last)
            with w.loop("microtile", 0, microtiles) as number:
                row, a_runs = w.let("top", number * SIDE), [a_run(2 * number + each) for each in range(2)]
                height, ahead = w.let("height", minimum(rows - row, SIDE)), partial(next_strip.step, number)
                kept = w.let("kept", (1 + column // self.width * microtiles + number) * SIDE)
                with w.when(k > 0):
                    self._move_accumulators(partial(amx.tileloadd, space="shared"), kept)
                with w.otherwise():
                    for tile in range(4):
                        w.call(amx.tilezero(tile), self.registers)
                w.comment("Some steps of this microtile, and then a piece of the one before.")
                with w.loop("piece", 0, SIDE, _PIECE_ROWS) as piece:
                    first, end = (
                        w.let("first", steps * piece // SIDE),
                        w.let("end", steps * (piece + _PIECE_ROWS) // SIDE),
                    )
                    with w.when(height > TILE_ROWS):
                        self._multiply(a_runs, b_runs, first, end, ahead)
                    with w.otherwise():
                        self._multiply(a_runs[:1], b_runs, first, end, ahead)
                    with w.when(last & (piece < height)):
                        self.output.at(row + piece, column).prefetch(_PIECE_ROWS, self.width)
                    with w.when(piece < unfinished.rows):
                        self._finish(unfinished, piece, may_unroll=True)
                self._move_accumulators(amx.tilestored, select(last, 0, kept))
                for variable, value in zip(unfinished, (row, column, select(last, height, 0)), strict=True):
                    w.assign(variable, value)
        w.call(amx.TILERELEASE)
        with w.loop("piece", 0, unfinished.rows, _PIECE_ROWS) as piece:
            self._finish(unfinished, piece, may_unroll=False)

    # ---- B, a strip at a time

    def _bs(self, k: Value, column: Value) -> list[Input]:
        """With K along their columns."""
        return [b.at(k, self.work.column + column).transposed for b in self.gemm.bs(self.work.batch, self.types[1])]

    def _panel_runs(self, k: Value, column: Value) -> list[Run]:
        panels = (Panels.open(self.gemm, b, self.work.batch) for b in self.gemm.signature.b)
        starts = [self.work.column + column + left for left in range(0, self.width, TILE_WORDS)]
        return [Run(b.lines(k, start), self.step_k * PANEL_ROWS) for b in panels for start in starts]

    def _strip(self, k: Value, column: Value, steps: Value) -> list[Run]:
        """The two runs that start at this column."""
        runs_each = self.width // TILE_ROWS
        if self.gemm.signature.in_panels:
            return self._panel_runs(k, column)
        if not self.copies_b:
            # A second run that would lie past the edge is the first again.
            tops = [constant(0, I64), (column + TILE_ROWS < self.columns).cast(I64) * TILE_ROWS][:runs_each]
            return [Run(b.at(top, 0).inside(ROWS, COLUMNS), self.step_k) for b in self._bs(k, column) for top in tops]

        def home(first: int, run: Index) -> Run:
            return Run.in_scratch(self.w, self.packed_b, first + run, steps)

        self.w.comment("Copy this strip of B into tiles.")
        for number, b in enumerate(self._bs(k, column)):
            copy_runs(Words(b, self.group), partial(home, number), (runs_each, steps), not self.swapped)
        return [home(0, run) for run in range(2)]

    def _prefetcher(self, k: Value, column: Value, shape: tuple[Value, Value], is_wanted: Value) -> StripPrefetcher:
        if self.gemm.signature.in_panels:
            return StripPrefetcher([run.first for run in self._panel_runs(k, column)], TILE_ROWS, 0, shape, is_wanted)
        bs: list[View] = [*self._bs(k, column)]
        if self.gemm.signature.b[0].is_k_major:
            return StripPrefetcher(bs, self.width, self.step_k, shape, is_wanted)
        return StripPrefetcher([b.transposed for b in bs if b.is_contiguous(ROWS)], self.step_k, 0, shape, is_wanted)

    # ---- The microkernel

    def _multiply(self, a: list[Run], b: list[Run], first: Value, end: Value, ahead: Callable[[Value], None]) -> None:
        """Each tile is loaded just before its first product, because tile registers are not renamed."""
        w, (a_type, b_type) = self.w, self.types
        # The rows of a B that is read in place may all fall into one set of L1, so they had better pass it by.
        b_bypasses_l1 = self.swapped and not self.copies_b
        with w.loop("step", first, end) as step:
            for i, j in product(range(len(a)), range(2)):
                if i == 0:
                    self._load(_B_TILES[j], b[j], step, b_bypasses_l1)
                if j == 0:
                    self._load(_A_TILES[i], a[i], step, not self.prefetches_tiles)
                if self.swapped:
                    w.call(amx.tdp(2 * i + j, _B_TILES[j], _A_TILES[i], (b_type, a_type)), self.registers)
                else:
                    w.call(amx.tdp(2 * i + j, _A_TILES[i], _B_TILES[j], (a_type, b_type)), self.registers)
            ahead(step)

    def _load(self, register: int, run: Run, step: Value, bypasses_l1: bool) -> None:
        tile = run.tile(step)
        self._move(amx.tileloadd(register, tile.buffer.space, bypasses_l1), tile)
        for line in range(TILE_ROWS) if self.prefetches_tiles and not bypasses_l1 else ():
            tile.prefetch(line, run.pitch, into_l1=True)

    def _move_accumulators(self, instruction: Callable[[int], Instruction], top: Value) -> None:
        for tile, place in enumerate(product((0, TILE_ROWS), repeat=2)):
            row, column = place[::-1] if self.swapped else place
            self._move(instruction(tile), self.accumulators.at(top + row, column))

    def _move(self, instruction: Instruction, tile: View) -> None:
        stride = tile.strides[ROWS] * tile.buffer.dtype.size
        self.w.call(instruction, self.registers, element(tile.buffer, tile.offset), stride)

    def _finish(self, microtile: _Microtile, piece: Value, may_unroll: bool) -> None:
        """Applies the epilogue to one piece of the finished microtile, and stores it."""
        w, signature = self.w, self.gemm.signature
        for left in (0, TILE_WORDS) if self.swapped else ():
            for row, vector in enumerate(four_columns(self.accumulators.at(left, piece))):
                self.transposed_piece.write(row, left, vector)
        finished = self.transposed_piece if self.swapped else self.accumulators.at(piece, 0)
        products = [finished.at(0, left) for left in range(0, SIDE, self.width)]
        rows = w.let("piece_rows", minimum(microtile.rows - piece, _PIECE_ROWS))
        columns = w.let("piece_columns", minimum(self.columns - microtile.column, self.width))
        output = self.output.at(microtile.row + piece, microtile.column)
        if may_unroll and signature.epilogue.work <= _LIGHT_WORK and signature.stores_by_rows:
            layout = Layout.spread((_PIECE_ROWS, self.width), (1, 1), self.width)
            with w.when(rows.equals(_PIECE_ROWS) & columns.equals(self.width)):
                output.inside(ROWS, COLUMNS).finish([each.load(layout) for each in products])
            with w.otherwise():
                output.finish_rows(products, rows, columns, TILE_WORDS, 1)
        else:
            output.finish_rows(products, rows, columns, TILE_WORDS, self.width // TILE_WORDS)
