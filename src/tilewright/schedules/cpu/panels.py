"""How a kernel reads a B that is in panels. gemm/panels.py has the layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.compiler.ir.types import BF16, F32, SIGNED, UNSIGNED, DType, Type
from tilewright.compiler.isa.cpu import as_words, reinterpret
from tilewright.compiler.layout import COLUMNS
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, minimum
from tilewright.gemm.operand import OperandType
from tilewright.gemm.panels import PANEL_ROWS, word_length
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input


@dataclass(frozen=True)
class Panels:
    """One matrix. Its padding is zeros, so nothing needs a mask."""

    matrix: Input
    n: Value

    @staticmethod
    def open(gemm: Gemm, operand: OperandType, batch: Sequence[Value], compute: DType | None = None) -> Panels:
        return Panels(gemm.input(operand, batch, compute), gemm.n)

    @property
    def word_length(self) -> int:
        return word_length(self.matrix.format.dtype)

    def lines(self, k: Index, column: Value) -> Input:
        """A view whose rows are lines, from the word that starts at (k, column) to the end of its panel.

        Past the last panel it gives that one again, for results that are not stored.
        """
        matrix = self.matrix
        panel = minimum(column, self.n - 1) // PANEL_ROWS
        start = panel * matrix.strides[COLUMNS] + k * PANEL_ROWS + column % PANEL_ROWS * self.word_length
        offset = matrix.w.let(f"{matrix.buffer.name}_lines", matrix.offset + start)
        return replace(matrix, strides=(PANEL_ROWS * self.word_length, 1), offset=offset, extents=(None, None))

    def runs(self, k: Value, column: Value) -> View:
        """A view whose rows are panels, from the one that has `column`, each from the line that has `k`."""
        matrix, (depth, n) = self.matrix, self.matrix.extents
        assert depth is not None and n is not None
        extents = ceil_div(n, PANEL_ROWS), round_up(depth, self.word_length) * PANEL_ROWS
        whole = View(matrix.w, matrix.buffer, (matrix.strides[COLUMNS], 1), matrix.offset, extents)
        return whole.at(column // PANEL_ROWS, k * PANEL_ROWS)


def read_line(lines: Input, line: Index, lanes: int, group: int) -> Iterator[Value]:
    """`lanes` columns of a line, decoded: a vector for each `group` neighbours along K, which then share a lane."""
    w, length, compute = lines.w, word_length(lines.format.dtype), lines.compute
    raw = lines.read(line, 0, lanes * length)
    if raw.dtype is BF16 and compute is F32:  # Each is the top half of an f32 already, or one shift away.
        words = w.result("words", as_words(raw.type), raw)
        yield from (w.let("widened", each.bitcast(F32)) for each in (words << 16, words & -0x10000))
        return
    is_shifted = lines.format.dtype.is_narrow_integer and group < length
    source = raw if is_shifted else lines.decode(raw)
    for first in range(0, length, group):
        own = [lane * length + first + place for lane in range(lanes) for place in range(group)]
        elements = convert(w, _extended(w, raw, own, 32 // group), compute) if is_shifted else source[own]
        yield elements if group == 1 else w.result("words", as_words(elements.type), elements)


def _extended(w: KernelWriter, raw: Value, lanes: list[int], bits: int) -> Value:
    """Those integers, widened. Each fills its new lane with copies and is shifted down, so none leaves its word."""
    copies = raw[[lane for lane in lanes for _ in range(bits // raw.dtype.bits)]]
    wide = (SIGNED if raw.dtype.kind == "int" else UNSIGNED)[bits]
    filled = w.result("filled", reinterpret(copies.type, Type(wide, len(lanes))), copies)
    return w.let("extended", (filled >> bits - raw.dtype.bits).bitcast(SIGNED[bits]))
