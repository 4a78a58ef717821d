"""How a quantised matrix is described, and where its bits lie. docs/quantisation.md draws the layout.

Every format is `w[n, k] = scale * (levels[code] - zero) + offset`, with a scale, a zero point and an offset for each
group of neighbours in a row. The scale and the offset may each be multiplied by a coarse one, which 256 weights share.

Memory is a run of panels of 32 rows. A panel is a run of lines, each of one 32-bit word from every row. So a CPU's
vector, a shader's vec4 and a line of TMA all load neighbouring rows, and no device needs an order of its own.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.types import BF16, E4M3, F16, F32, I8, U8, DType
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.writer.values import Index
from tilewright.gemm.panels import PANEL_ROWS as PANEL_ROWS

CHUNK = 32
"""The codes of this many weights in a row fill whole words: one for each bit of a code."""
HALF = CHUNK // 2
SHORTEST_GROUP, LONGEST_GROUP, COARSE_GROUP = HALF, 128, 256
QUADS = range(4)
"""Each half of a chunk is four quads. A quad is four codes, at the same bits of the four bytes of a word."""
QUAD_KS = (0, 8, 1, 9)
"""Quad q has these weights of its half, counted from 2q: those of one thread in NVIDIA's matrix instructions."""

E8M0 = DType("e8m0", "float", "float8_e8m0fnu", 1)
FIELD_TYPES = {each.name: each for each in (F32, F16, BF16, E4M3, E8M0, I8, U8)}

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E4M3 = (*((8 * (code >= 8) + code % 8) * 2.0 ** (max(code // 8, 1) - 10) for code in range(127)), np.nan)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# fmt: off
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on
LEVELS: dict[str, NDArray[np.float32]] = {
    "uniform": np.arange(256, dtype=np.float32),
    "e2m1": np.array([*_E2M1, *(-float(each) for each in _E2M1)], np.float32),
    "e4m3": np.array([*_E4M3, *(-each for each in _E4M3)], np.float32),
    "iq4": np.array(_IQ4, np.float32),
    "nf4": np.array(_NF4, np.float32),
}
"""What each code stands for, before it is scaled."""


class Field(NamedTuple):
    """Numbers in a block's header: in each row, one for every `span` weights, from the byte `start` on."""

    dtype: DType
    span: int
    start: int


class BitPlane(NamedTuple):
    """`width` bits of each code, from its bit `low`. They take `width` lines of a chunk, from the line `low`."""

    low: int
    width: int

    def locate(self, quad: Index, half: Index) -> tuple[Index, Index]:
        """A quad's line in its chunk, and its first bit in each byte."""
        if self.width == 8:
            return quad * 2 + half, 0
        quads_a_line = 4 // self.width
        return self.low + quad // quads_a_line, (quad % quads_a_line * 2 + half) * self.width

    @property
    def mask(self) -> int:
        return ((1 << self.width) - 1) * 0x01010101


@dataclass(frozen=True, kw_only=True)
class Quantisation:
    """All that kernels know of a format. Each type is that of a field, or None if the format lacks the field."""

    bits: int
    group: int
    scales: DType
    levels: str = "uniform"
    zero: int = 0
    """The zero point, unless each group has its own."""
    zeros: DType | None = None
    offsets: DType | None = None
    coarse_scales: DType | None = None
    coarse_offsets: DType | None = None
    coarse_divides: bool = False
    """Whether the coarse scale divides. Its reciprocal would round."""
    is_blockwise: bool = False
    """Whether all the rows of a panel have the same scales, as with blocks of 128×128. Each still stores them."""
    permutation: str = ""
    """If the columns are stored in another order, as with GPTQ's act-order, a digest of that order."""

    @cached_property
    def _spans(self) -> dict[str, tuple[DType, int]]:
        """The widest first, so that none straddles two words."""
        spans = dict.fromkeys(("scales", "offsets", "zeros"), self.group)
        spans |= dict.fromkeys(("coarse_scales", "coarse_offsets"), COARSE_GROUP)
        present = [(name, (dtype, span)) for name, span in spans.items() if (dtype := getattr(self, name))]
        return dict(sorted(present, key=lambda item: -item[1][0].size))

    def _header_bytes(self, depth: int) -> int:
        return sum(depth // span * dtype.size for dtype, span in self._spans.values())

    @cached_property
    def block_depth(self) -> int:
        """A row is a run of blocks: a header of fields, then chunks. The least depth whose header fills whole words."""
        least = max(CHUNK, *(span for _, span in self._spans.values()))
        depths = (depth for depth in (32, 64, 128) if depth >= least and self._header_bytes(depth) % 4 == 0)
        return next(depths, COARSE_GROUP)

    @cached_property
    def fields(self) -> dict[str, Field]:
        found, start = {}, 0
        for name, (dtype, span) in self._spans.items():
            found[name] = Field(dtype, span, start)
            start += self.block_depth // span * dtype.size
        return found

    @cached_property
    def bit_planes(self) -> tuple[BitPlane, ...]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return tuple(BitPlane(sum(widths[:number]), width) for number, width in enumerate(widths))

    @cached_property
    def header_lines(self) -> int:
        return ceil_div(self._header_bytes(self.block_depth), 4)

    @cached_property
    def block_lines(self) -> int:
        return self.header_lines + self.block_depth // CHUNK * self.bits

    def header_line(self, k: Index) -> Index:
        """Of its panel, the first line of the block that has the weight `k`."""
        return k // self.block_depth * self.block_lines

    def chunk_line(self, k: Index) -> Index:
        """And the first line of the chunk that has it."""
        return (k // self.block_depth + 1) * self.header_lines + k // CHUNK * self.bits

    def panel_lines(self, k: int) -> int:
        """For rows of `k` weights. The last block has only the chunks that it needs."""
        return ceil_div(k, self.block_depth) * self.header_lines + ceil_div(k, CHUNK) * self.bits

    def matrix_words(self, n: int, k: int) -> int:
        return round_up(n, PANEL_ROWS) * self.panel_lines(k)

    def permutation_words(self, k: int) -> int:
        """They come before the first panel, and give the column that each stored one is."""
        return round_up(k, PANEL_ROWS) if self.permutation else 0

    @property
    def in_any_order(self) -> Quantisation:
        """Without the digest. Kernels read the order from memory, so they serve every one."""
        return replace(self, permutation="any") if self.permutation else self

    @property
    def activation_group(self) -> int:
        """How many of the other operand's elements share a scale, where `precision` lets it be quantised."""
        return max(CHUNK, self.group)

    @cached_property
    def name(self) -> str:
        """Such as u4g128_f16, for kernels' names and the tuning store. It has no part of the permutation's digest."""
        codes = f"u{self.bits}" if self.levels == "uniform" else self.levels
        marks: dict[str, object] = {"z": self.zeros, "o": self.offsets, "c": self.coarse_scales}
        marks |= {"b": self.is_blockwise, "p": self.permutation}
        return f"{codes}g{self.group}{''.join(mark for mark, present in marks.items() if present)}_{self.scales}"

    def __str__(self) -> str:
        return self.name

    def record(self) -> dict[str, Any]:
        """As plain values, for files."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value.name if isinstance(value, DType) else value for name, value in values.items()}

    @staticmethod
    def from_record(record: dict[str, Any]) -> Quantisation:
        typed = ("scales", "zeros", "offsets", "coarse_scales", "coarse_offsets")
        types: dict[str, Any] = {name: FIELD_TYPES[record[name]] for name in typed if record[name]}
        return Quantisation(**record | types)
