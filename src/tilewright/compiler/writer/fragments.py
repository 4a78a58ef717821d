"""From a matrix in memory into a warp's registers, in the layout that a matrix instruction's record gives."""

from collections.abc import Callable, Sequence
from math import gcd

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.isa import ampere
from tilewright.compiler.isa.matrix import Fragment
from tilewright.compiler.layout import ROWS, position
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.values import Index, Value, join

_MATRICES, _MATRIX_ROWS, _ROW_BYTES = 4, 8, 16
"""Of one ldmatrix."""


class FragmentReader:
    """Reads a fragment for each instruction along a warp's `lines` of M or N. The layout's axes are [M or N, K].

    The matrix is contiguous along K or else along its lines, in aligned runs of `vector`.
    """

    def __init__(
        self, w: KernelWriter, buffer: Buffer, layout: Fragment, lines: int, is_k_major: bool, vector: int
    ) -> None:
        self.w, self.buffer, self.layout, self.is_k_major = w, buffer, layout, is_k_major
        size, inner, extent = buffer.dtype.size, layout.slots[0], layout.shape[ROWS]
        self.uses_ldmatrix = (
            isinstance(w.target, GpuTarget)
            and w.target.has_cp_async
            and buffer.space == "shared"
            and buffer.dtype.numpy == layout.dtype
            and vector * size % _ROW_BYTES == 0
            and (size <= 4 if is_k_major else size == 2)
            and lines // extent * layout.registers.lanes % _MATRICES == 0
        )
        contiguous = is_k_major and inner.axis != ROWS
        self.run = 4 // size if self.uses_ldmatrix else gcd(inner.size, vector) if contiguous else 1
        slots = [position(layout.slots, slot) for slot in range(0, layout.size, self.run)]
        self._runs = [(top + line, k) for top in range(0, lines, extent) for line, k in slots]
        self.places = self._runs[::_MATRICES] if self.uses_ldmatrix else self._runs
        """Where each access starts, from the lane's origin."""

    def origin(self, first_line: Index, lane: Value) -> tuple[Value, Value]:
        """A lane's line and k."""
        if not self.uses_ldmatrix:
            line, k = position(self.layout.lanes, lane)
            return first_line + line, k
        # A word of the layout is one 8×8 matrix, and each eighth lane begins to name the rows of the next.
        (line_1, k_1), (line_2, k_2) = self._runs[1], self._runs[2]
        odd, high, row = lane // _MATRIX_ROWS & 1, lane // (2 * _MATRIX_ROWS), lane & _MATRIX_ROWS - 1
        line, k = first_line + odd * line_1 + high * line_2, odd * k_1 + high * k_2
        return (line + row, k) if self.is_k_major else (line, k + row)

    def read(self, indices: Sequence[Index], decode: Callable[[Value], Value] = lambda raw: raw) -> list[Value]:
        """`indices` are those of `places` in the buffer."""
        w, registers = self.w, self.layout.registers.lanes
        if self.uses_ldmatrix:
            load = ampere.ldmatrix(transposed=not self.is_k_major)
            words = join([w.result("fragments", load, element(self.buffer, index)) for index in indices])
        else:
            words = pack_words(join([decode(w.load(self.buffer, index, self.run)) for index in indices]))
        return [words[at : at + registers] for at in range(0, words.lanes, registers)]
