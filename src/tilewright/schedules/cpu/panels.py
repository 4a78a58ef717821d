"""How a kernel reads a B that is in panels. gemm/panels.py has the layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS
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
