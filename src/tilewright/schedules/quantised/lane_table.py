"""A table of 16 levels, in a warp's registers. All its lanes must look up together."""

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.nodes import Expr
from tilewright.compiler.ir.types import F32, U32, DType
from tilewright.compiler.isa import ampere
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, join, select

_HALVES = (0, 4)
"""The bits of each byte at which the two halves of a chunk have their codes."""


class LaneTable:
    def __init__(self, w: KernelWriter, levels: NDArray[np.float32], dtype: DType) -> None:
        self.w, own_code, level = w, w.let("code", w.thread_id & len(levels) - 1), constant(0, F32)
        for code, each in enumerate(levels):
            level = select(own_code.equals(code), float(each), level)
        self._level = w.let("own_level", level)
        self._narrow = w.result("own_bits", ampere.round_pair(dtype), join([self._level, constant(0, F32)]))
        level_bytes = levels.astype(dtype.numpy).view(np.uint8)
        self._byte_tables = [self._byte_table(level_bytes[byte::2].copy()) for byte in range(2)]
        self._looked_up: dict[Expr, dict[int, list[Value]]] = {}

    def wide_levels(self, word: Value, first_bit: int) -> list[Value]:
        """In f32, for each byte's code."""
        return self._shuffled(self._level, word, first_bit)

    def pairs(self, word: Value, first_bit: int) -> list[Value]:
        """Rounded to the 16-bit type: those of bytes 0 and 2, and those of bytes 1 and 3.

        Shuffles alone would saturate the load-store unit, and byte permutes the integer unit. So words take turns.
        """
        if word.expr not in self._looked_up:
            look_up = self._by_shuffles if len(self._looked_up) % 2 else self._by_permutes
            self._looked_up[word.expr] = look_up(word)
        return self._looked_up[word.expr][first_bit]

    def _shuffled(self, held: Value, word: Value, first_bit: int) -> list[Value]:
        """A shuffle reads five bits of its index, and lanes 16 apart hold the same level, so codes need no mask."""
        return [self.w.result("level", ampere.SHUFFLE_INDEXED, held, word >> first_bit + 8 * byte) for byte in range(4)]

    def _by_shuffles(self, word: Value) -> dict[int, list[Value]]:
        halves = {}
        for first_bit in _HALVES:
            bits = [each.bitcast(U32) for each in self._shuffled(self._narrow.bitcast(F32), word, first_bit)]
            halves[first_bit] = [self.w.let("levels", bits[byte + 2] * 0x10000 + bits[byte]) for byte in range(2)]
        return halves

    def _by_permutes(self, word: Value) -> dict[int, list[Value]]:
        """A permute looks four nibbles up in eight bytes. Each code's top bit then picks one of two such."""
        in_pairs = self._permute("in_pairs", word, 0, 0x3120)
        entries = self.w.let("entries", in_pairs & 0x77777777)
        picks = self.w.result("picks", ampere.AND_OR, in_pairs >> 1, 0x44444444, 0x32103210)
        halves: dict[int, list[Value]] = {first_bit: [] for first_bit in _HALVES}
        for shift in (0, 16):
            low, high = (self._bytes(table, entries >> shift, picks >> shift) for table in self._byte_tables)
            for pairs, interleaving in zip(halves.values(), (0x6240, 0x7351), strict=True):
                pairs.append(self._permute("levels", low, high, interleaving))
        return halves

    def _bytes(self, table: list[Index], entries: Value, picks: Value) -> Value:
        lower, upper = (self._permute("found", table[at], table[at + 1], entries) for at in (0, 2))
        return self._permute("level_bytes", lower, upper, picks)

    def _byte_table(self, level_bytes: NDArray[np.uint8]) -> list[Index]:
        """As four words. A permute takes only its second as a constant, and ptxas would load a constant first one
        again for every use. So those come through a shuffle."""
        w, (a, b, c, d) = self.w, map(int, level_bytes.view(np.uint32))
        held = w.let("held", select((w.thread_id & 1).equals(0), constant(a, U32), c).bitcast(F32))
        first, third = (w.result("table", ampere.SHUFFLE_INDEXED, held, lane).bitcast(U32) for lane in (0, 1))
        return [first, b, third, d]

    def _permute(self, name: str, low: Index, high: Index, selector: Index) -> Value:
        return self.w.result(name, ampere.PERMUTE_BYTES, low, high, selector)
