"""The kernel for quantised weights that go from memory straight to the multipliers, decoded in registers."""

from contextlib import nullcontext
from functools import lru_cache

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, I32, I64
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Value, constant, maximum, minimum
from tilewright.gemm.problem import Signature
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.costs import LINE_BYTES
from tilewright.schedules.cpu.dots import Chunk, Dots, Patch
from tilewright.schedules.cpu.records import rows_before
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.output import Output
from tilewright.schedules.quantised.input import QuantisedInput
from tilewright.schedules.tile_scheduler import TileScheduler

_LINE_WORDS = LINE_BYTES // I32.size
_PREFETCH_WORDS = 256
"""How far ahead a lone pass over the weights asks for them."""


@lru_cache(KERNELS_KEPT)
def streaming_kernel(rows: int, vectors: int, dots: Dots, signature: Signature) -> Kernel:
    return _StreamingWriter(rows, vectors, dots, signature).kernel()


class _StreamingWriter:
    def __init__(self, rows: int, vectors: int, dots: Dots, signature: Signature) -> None:
        self.w = w = KernelWriter(dots.target)
        self.gemm, self.dots, self.rows = Gemm(w, signature, I64), dots, rows
        self.columns = range(0, vectors * dots.lanes, dots.lanes)
        """Where each vector of a patch starts."""
        self.width = vectors * dots.lanes
        self.work = TileScheduler.of(self.gemm, w.scalar("task_rows", I64), w.scalar("task_columns", I64)).own_tile()

    def kernel(self) -> Kernel:
        w, gemm, dots, work, rows = self.w, self.gemm, self.dots, self.work, self.rows
        records, groups = dots.view(w, work.batch), w.let("groups", ceil_div(gemm.k, dots.depth))
        bs = [QuantisedInput.open(w, each, work.batch, dots.lanes) for each in gemm.signature.b]
        totals = [View(w, w.shared("totals", F32, rows * PANEL_ROWS), (PANEL_ROWS, 1)) for _ in bs]
        output = Output.open(gemm, work.batch)
        first, end = work.row - rows_before(gemm, work, rows), w.let("end_row", work.row + work.rows)
        self.passes = w.let("passes", ceil_div(end - first, rows) * (PANEL_ROWS // self.width))

        with w.loop("panel", work.column, work.column + work.columns, PANEL_ROWS) as left:
            w.call(RETURN_IF_INTERRUPTED)
            panels = [b.at(left) for b in bs]
            ahead = [w.variable("ahead", self._first_ahead(panel)) for panel in panels]
            with w.loop("strip", first, end, rows) as top:
                strip = records.at(top * groups, 0)
                with w.loop("column", 0, PANEL_ROWS, self.width) as column:
                    for panel, own_ahead, own in zip(panels, ahead, totals, strict=True):
                        self._multiply(strip, panel, column, own_ahead, own.at(0, column))
                w.comment("Apply the epilogue, and store.")
                skipped = w.let("skipped", maximum(work.row - top, 0))
                extents = minimum(end - top, rows) - skipped, minimum(gemm.n - left, PANEL_ROWS)
                own_rows = [each.at(skipped, 0) for each in totals]
                output.at(top + skipped, left).finish_rows(own_rows, *extents, dots.lanes, 1)
        method = (
            f"Each block makes task_rows by task_columns results, {PANEL_ROWS} columns at a time. It decodes "
            f"the weights in registers, and multiplies them in {dots.compute} by strips of {rows} rows of records."
        )
        return w.finish(gemm.name("streaming", f"{dots.compute}_{rows}x{self.width}"), gemm.summary(method))

    def _first_ahead(self, panel: QuantisedInput) -> Value:
        """Several passes share the fetching of the next panel between them. A lone one looks just ahead of itself."""
        return minimum(_PREFETCH_WORDS + (self.passes - 1) * panel.pitch, panel.pitch + _PREFETCH_WORDS)

    def _multiply(self, strip: View, panel: QuantisedInput, column: Value, ahead: Value, result: View) -> None:
        w, dots, k_length = self.w, self.dots, self.gemm.k
        bs = [panel.at_lane(column + each) for each in self.columns]
        totals: Patch = [[w.variable("total", constant(0, F32, dots.lanes)) for _ in bs] for _ in range(self.rows)]
        pace = w.let("pace", ceil_div(panel.pitch, self.passes * ceil_div(k_length, CHUNK)))
        with w.loop("group_k", 0, k_length, dots.depth) as k:
            records = strip.at(k // dots.depth * self.rows, 0)
            own_records = [records.at(row, 0) for row in range(self.rows)]
            for group, halves in enumerate(dots.groups):
                sums = [[w.variable("sums", dots.start(record, group)) for _ in bs] for record in own_records]
                chunks = w.loop("chunk_k", k, minimum(k + dots.depth, k_length), CHUNK)
                with chunks if dots.depth > CHUNK else nullcontext(k) as chunk_k:
                    if group == 0:
                        self._prefetch(panel, ahead, pace)
                    within = records.at(0, (chunk_k - k) // CHUNK * dots.chunk_words) if dots.depth > CHUNK else records
                    dots.add(sums, Chunk(within, bs, chunk_k, halves))
                w.comment("Scale the group's sums.")
                for vector, b in enumerate(bs):
                    scaling = b.scaling(b.fetch_fields(k + group * HALF), k + group * HALF)
                    for record, own_totals, own_sums in zip(own_records, totals, sums, strict=True):
                        total = own_totals[vector]
                        w.assign(total, dots.scaled(total, own_sums[vector], record, group, scaling))
        for row, own in enumerate(totals):
            for at, total in zip(self.columns, own, strict=True):
                result.write(row, at, total)

    def _prefetch(self, panel: QuantisedInput, ahead: Value, pace: Value) -> None:
        """A pass over a chunk asks for as many cache lines as it reads, or fewer if there are several strips."""
        lines = ceil_div((self.dots.quantisation.bits + 1) * self.width, _LINE_WORDS * (2 if self.rows > 2 else 1))
        for line in range(lines):
            panel.lines.prefetch(0, ahead + line * _LINE_WORDS, into_l1=self.rows <= 2)
        self.w.assign(ahead, ahead + pace)
