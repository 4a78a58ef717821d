"""The kernel for quantised weights and many rows of A, in f32.

It decodes a block of one microkernel's columns into L1, and passes every strip of a task's records over it from L2. So
each weight is decoded once for a task, and a decoded one never leaves L1.
"""

from __future__ import annotations

from functools import lru_cache

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, I64
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Value, constant, minimum, select
from tilewright.gemm.problem import Signature
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS, QUAD_KS, QUADS
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.costs import LINE_BYTES
from tilewright.schedules.cpu.levels import decoder
from tilewright.schedules.cpu.records import Records, rows_before
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.output import Output
from tilewright.schedules.quantised.input import QuantisedInput
from tilewright.schedules.tile_scheduler import TileScheduler

TALLEST_TASK, WIDEST_TASK = 288, 256
_LINE_WORDS = LINE_BYTES // F32.size
_UNROLLED = 8


@lru_cache(KERNELS_KEPT)
def staged_kernel(rows: int, vectors: int, block_k: int, signature: Signature, target: CpuTarget) -> Kernel:
    return _StagedWriter(rows, vectors, block_k, signature, target).kernel()


class _StagedWriter:
    def __init__(self, rows: int, vectors: int, block_k: int, signature: Signature, target: CpuTarget) -> None:
        assert signature.quantisation
        self.w = w = KernelWriter(target)
        self.gemm, self.records, self.rows, self.block_k = Gemm(w, signature, I64), Records(target), rows, block_k
        self.quantisation, self.decoder = signature.quantisation, decoder(signature.quantisation, target)
        self.lanes, self.width = self.records.lanes, vectors * self.records.lanes
        self.columns = range(0, self.width, self.lanes)
        """Where each vector of the microkernel starts."""
        self.stage = View(w, w.shared("stage", F32, block_k * self.width), (self.width, 1))
        scheduler = TileScheduler.of(self.gemm, w.scalar("task_rows", I64), w.scalar("task_columns", I64))
        self.work = scheduler.own_tile()

    def kernel(self) -> Kernel:
        w, gemm, work, rows, width = self.w, self.gemm, self.work, self.rows, self.width
        records, chunks = self.records.view(w, work.batch), w.let("chunks", ceil_div(gemm.k, CHUNK))
        bs = [QuantisedInput.open(w, each, work.batch, self.lanes).at(work.column) for each in gemm.signature.b]
        skipped, length = rows_before(gemm, work, rows), (round_up(TALLEST_TASK, rows) + rows) * WIDEST_TASK
        height = w.let("height", round_up(skipped + work.rows, rows))
        totals = [View(w, w.shared("totals", F32, length), (width, 1)) for _ in bs]
        output = Output.open(gemm, work.batch).at(work.row, work.column)

        with w.loop("block", 0, gemm.k, self.block_k) as k, w.loop("panel", 0, work.columns, PANEL_ROWS) as left:
            w.call(RETURN_IF_INTERRUPTED)
            depth = w.let("depth", minimum(gemm.k - k, self.block_k))
            is_last = w.let("is_last_panel", left + PANEL_ROWS >= work.columns)
            next_k = w.let("next_k", select(is_last, k + self.block_k, k))
            ahead = [_Ahead(b.at(select(is_last, 0, left + PANEL_ROWS)), next_k, self.block_k) for b in bs]
            with w.loop("column", left, minimum(left + PANEL_ROWS, work.columns), width) as column:
                own_totals = [each.at(column // width * height, 0) for each in totals]
                for b, own_ahead, own in zip(bs, ahead, own_totals, strict=True):
                    self._decode(b.at(column), k, depth)
                    with w.loop("strip", 0, height, rows) as top:
                        strip = records.at((work.row - skipped + top) * chunks + k // CHUNK * rows, 0)
                        self._multiply(strip, depth, own_ahead, own.at(top, 0), k > 0)
                with w.when(k + self.block_k >= gemm.k):
                    w.comment("Apply the epilogue, and store.")
                    columns = minimum(work.columns - column, width)
                    own_rows = [each.at(skipped, 0) for each in own_totals]
                    output.at(0, column).finish_rows(own_rows, work.rows, columns, self.lanes, len(self.columns))
        method = (
            f"Each block makes task_rows by task_columns results. It decodes {self.block_k} by {width} weights at a "
            f"time, and multiplies them by strips of {rows} rows of records."
        )
        return w.finish(gemm.name("staged", f"{rows}x{width}x{self.block_k}"), gemm.summary(method))

    def _decode(self, b: QuantisedInput, first_k: Value, depth: Value) -> None:
        w, group = self.w, min(self.quantisation.group, CHUNK)
        w.comment("Decode these columns of the block, in the order of the records.")
        with w.loop("chunk", 0, depth, CHUNK) as chunk, w.loop("vector", 0, self.width, self.lanes) as column:
            k, source, there = w.let("chunk_k", first_k + chunk), b.at_lane(column), self.stage.at(chunk, column)
            scalings = [source.scaling(source.fetch_fields(k + at), k + at) for at in range(0, CHUNK, group)]
            for quad in QUADS:
                for half, raw in enumerate(source.fetch_quads(k, quad)):
                    scaling = scalings[half * HALF // group]
                    for byte, level in enumerate(self.decoder.levels(source, source.codes(raw), scaling.zero)):
                        weight = source.weight(self.decoder.without_gain(level), scaling._replace(zero=0))
                        there.write((2 * quad + half) * len(QUAD_KS) + byte, 0, weight)

    def _multiply(self, strip: View, depth: Value, ahead: _Ahead, totals: View, adds: Value) -> None:
        w, rows, lanes = self.w, self.rows, self.lanes
        sums = {(row, at): w.variable("acc", constant(0, F32, lanes)) for row in range(rows) for at in self.columns}
        for word in range(0, rows * self.width, _LINE_WORDS):
            totals.prefetch(0, word, into_l1=True)
        with w.loop("chunk", 0, depth, CHUNK) as chunk:
            a, b = strip.at(chunk // CHUNK * rows, 0), self.stage.at(chunk, 0)
            ahead.step(ceil_div((self.quantisation.bits + 1) * self.width, 2 * _LINE_WORDS))
            with w.loop("first", 0, CHUNK, _UNROLLED) as first:
                for word in range(0, rows * _UNROLLED, _LINE_WORDS):  # The next chunk's records.
                    a.prefetch(rows, first * rows + word, into_l1=True)
                for p in range(_UNROLLED):
                    rights = {at: b.read(first + p, at, lanes) for at in self.columns}
                    for row in range(rows):
                        left = w.let("left", a.read(row, first + p).splat(lanes).bitcast(F32))
                        for at, right in rights.items():
                            w.assign(sums[row, at], w.multiply_add(left, right, sums[row, at]))
        with w.when(adds):
            for place, total in sums.items():
                w.assign(total, total + totals.read(*place, lanes))
        for place, total in sums.items():
            totals.write(*place, total)


class _Ahead:
    """Fetches a panel's next block, a few cache lines at a time."""

    def __init__(self, panel: QuantisedInput, k: Value, depth: int) -> None:
        self._lines, w, quantisation = panel.lines, panel.w, panel.quantisation
        first = (quantisation.chunk_line(k) - quantisation.header_lines) * PANEL_ROWS
        assert isinstance(first, Value)
        self._word = w.variable("ahead", first)
        self._end = w.let("end_ahead", self._word + quantisation.panel_lines(depth) * PANEL_ROWS)

    def step(self, count: int) -> None:
        for line in range(count):
            self._lines.prefetch(0, self._word + line * _LINE_WORDS)
        self._lines.w.assign(self._word, minimum(self._word + count * _LINE_WORDS, self._end))
