"""A quantised A's way to the matrix cores: TMA stages its lines as they are, and each thread decodes its own quads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F32, I32, U32, DType
from tilewright.compiler.isa.hopper import SWIZZLE_ATOM_BYTES, SWIZZLE_BYTES, WGMMA_M
from tilewright.compiler.program import TensorShape
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join
from tilewright.gemm.operand import Operand, OperandType
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS, QUADS, Quantisation
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.hopper.tma import Box, Loader, Origins, with_batch_axes
from tilewright.schedules.quantised.activations import weight_codes
from tilewright.schedules.quantised.fragments import FragmentDecoder, PairScaling, a_fragment
from tilewright.schedules.quantised.input import Fields, Quad, QuantisedInput

_Each = TypeVar("_Each")

_ATOM_WORDS = SWIZZLE_ATOM_BYTES // U32.size
_STRIP_PANELS = WGMMA_M // PANEL_ROWS
_OWN_ROWS = (0, 8)
"""Those of a thread's fragments and accumulators, from its first."""


def _interleaves(quantisation: Quantisation) -> bool:
    """Whether the lines of a strip's two panels take turns in a stage.

    The swizzle gives the four quads of eight rows a bank each only if they lie on every other line. Those of 8-bit
    codes already do.
    """
    return quantisation.bits < 8


def _in_box_order(quantisation: Quantisation, line: _Each, panel: _Each) -> tuple[_Each, _Each]:
    return (panel, line) if _interleaves(quantisation) else (line, panel)


def panel_maps(operand: Operand, batch: tuple[int, ...]) -> dict[str, TensorShape]:
    """An A as words, lines and panels. Its two maps differ only in their boxes."""
    quantisation = operand.quantisation
    assert quantisation
    (m, k), (pitch, _) = operand.shape, operand.strides
    axes = _in_box_order(quantisation, (quantisation.panel_lines(k), PANEL_ROWS), (ceil_div(m, PANEL_ROWS), pitch))
    shape = with_batch_axes(operand, batch, [(PANEL_ROWS, 1), *axes])
    return {f"{operand.name}_map": shape, f"{operand.name}_header_map": shape}


class Strip(NamedTuple):
    """What a step stages for one wgmma's rows: whole blocks in one box, or else chunks and then their block's header.

    Each box starts a swizzle atom.
    """

    quantisation: Quantisation
    depth: int

    @property
    def header_lines(self) -> int:
        """Those of the second box."""
        return self.quantisation.header_lines if self.depth < self.quantisation.block_depth else 0

    @property
    def lines(self) -> int:
        return self.quantisation.panel_lines(self.depth) - self.header_lines

    @property
    def header_start(self) -> int:
        return round_up(self.lines * WGMMA_M, _ATOM_WORDS)

    @property
    def length(self) -> int:
        return self.header_start + round_up(self.header_lines * WGMMA_M, _ATOM_WORDS)

    @property
    def copied_bytes(self) -> int:
        return (self.lines + self.header_lines) * _STRIP_PANELS * SWIZZLE_BYTES


class PanelLoader(Loader):
    """`extent` rows by `depth` of K, strip by strip. Two As lie end to end in a stage.

    Past K, TMA's zeros decode to finite weights, which meet the zeros that it gives B.
    """

    def __init__(
        self,
        gemm: Gemm,
        operands: Sequence[OperandType],
        stages: ir.Buffer,
        shape: tuple[int, int],
        levels: ir.Buffer | None,
    ) -> None:
        quantisation, (extent, depth) = operands[0].quantisation, shape
        assert quantisation
        self.quantisation, self.strip, self.levels = quantisation, Strip(quantisation, depth), levels
        super().__init__(gemm, operands, stages, extent // WGMMA_M * self.strip.length)
        self.strips_each = extent // len(operands) // WGMMA_M
        self.maps = [self._map(f"{each.name}_map", self.strip.lines) for each in operands]
        if self.strip.header_lines:
            self.maps += [self._map(f"{each.name}_header_map", self.strip.header_lines) for each in operands]

    def _map(self, name: str, lines: int) -> ir.TensorMap:
        box = (PANEL_ROWS, *_in_box_order(self.quantisation, lines, _STRIP_PANELS))
        return self.w.tensor_map(name, U32, box + (1,) * self.gemm.signature.batch_rank)

    def _boxes(self, origins: Origins, first_k: Value) -> Iterator[Box]:
        quantisation, count = self.quantisation, len(self.operands)
        header = quantisation.header_line(first_k), self.maps[-count:]
        boxes = {0: header}
        if self.strip.header_lines:
            chunks = quantisation.chunk_line(first_k), self.maps[:count]
            boxes = {0: chunks, self.strip.header_start: header}
        for start, (line, maps) in boxes.items():
            for number, (tensor_map, (row, *batch)) in enumerate(zip(maps, origins, strict=True)):
                for strip in range(self.strips_each):
                    corner = _in_box_order(quantisation, line, row // PANEL_ROWS + strip * _STRIP_PANELS)
                    place = (number * self.strips_each + strip) * self.strip.length + start
                    yield place, tensor_map, (0, *corner, *batch)

    # ---- For the consumers

    def fetch(self, stage: Value, step: Value, top: Index, own_row: Value, lane: Value) -> list[StagedRow]:
        """All that a thread needs of a step, for the strip that starts at the row `top` of a stage."""
        w, quantisation, strip = self.w, self.quantisation, self.strip
        start = w.let("strip_start", stage * self.stage_length + top // WGMMA_M * strip.length)
        first_k: Index = 0
        if strip.header_lines:
            first_k = w.let("k_in_block", (step & quantisation.block_depth // strip.depth - 1) * strip.depth)
        rows = []
        for down in _OWN_ROWS:
            headers = chunks = self._box(start, strip.lines, own_row + down)
            if strip.header_lines:
                headers = self._box(start + strip.header_start, strip.header_lines, own_row + down)
                chunks = replace(chunks, lines=chunks.lines.at(-strip.header_lines, 0))
            quads = [quad for k in range(0, strip.depth, CHUNK) for quad in chunks.fetch_quads(k, lane & QUADS[-1])]
            ks = (first_k + k for k in range(0, strip.depth, quantisation.group))
            rows.append(StagedRow(chunks, quads, [(headers.fetch_fields(k), k) for k in ks]))
        return rows

    def _box(self, start: Value, lines: int, row: Value) -> QuantisedInput:
        """As one row of the strip sees it."""
        line_stride, panel_stride = PANEL_ROWS, lines * PANEL_ROWS
        if _interleaves(self.quantisation):
            line_stride, panel_stride = _STRIP_PANELS * PANEL_ROWS, PANEL_ROWS
        view = _Swizzled(self.w, self.stages, (line_stride, 1), atom=start)
        return QuantisedInput(view, self.quantisation, 1, constant(panel_stride, I32), self.levels).at(row)


@dataclass(frozen=True, kw_only=True)
class _Swizzled(View):
    """Lines of words, as TMA leaves them. Whole atoms are counted apart, so that many loads share one swizzle."""

    atom: Value

    def at(self, row: Index, column: Index) -> Self:
        if not isinstance(row, int) or not isinstance(stride := self.strides[0], int):
            return super().at(row, column)
        atoms, row = divmod(row, _ATOM_WORDS // stride)
        return replace(super().at(row, column), atom=self.atom + atoms * _ATOM_WORDS)

    def _load(self, row: Index, column: Index, lanes: int) -> Value:
        word = self.index(row, column)
        assert isinstance(word, Value)
        word = self.w.let("word", word)
        return self.w.load(self.buffer, self.atom + (word ^ word >> 3 & 0b11100), lanes)


class StagedRow(NamedTuple):
    """A thread's words of one row, for a step."""

    source: QuantisedInput
    quads: list[Quad]
    """One for each half of a chunk."""
    groups: list[tuple[Fields, Index]]
    """Each group's fields, and a k that picks them out of their words."""

    def codes(self, k: int) -> Value:
        """Its quad among the 16 weights from `k`, for the 8-bit matrix cores."""
        return weight_codes(self.source, self.quads[k // HALF], *self._group(k))

    def scale(self, k: int) -> Value:
        return self.source.scaling(*self._group(k)).scale

    def _group(self, k: int) -> tuple[Fields, Index]:
        return self.groups[k // self.source.quantisation.group]


class WeightFragments:
    """A strip's step as 16-bit weights. A group's fields are decoded once, when they are first needed."""

    def __init__(self, rows: list[StagedRow], dtype: DType) -> None:
        self.rows, self.decoder = rows, FragmentDecoder(rows[0].source, dtype)
        self.scalings: list[PairScaling] = []

    def __call__(self, k: int) -> Value:
        """`k` rises from call to call."""
        decoder, (group, in_group) = self.decoder, divmod(k, self.decoder.quantisation.group)
        if in_group == 0:
            self.scalings = [decoder.scaling(*row.groups[group]) for row in self.rows]
        pairs = (
            decoder.weights(row.quads[k // HALF], each) for row, each in zip(self.rows, self.scalings, strict=True)
        )
        return decoder.w.variable("fragment", a_fragment(*pairs))


# ---- For the 8-bit matrix cores


def code_fragment(rows: list[StagedRow], k: int) -> Value:
    """A strip's 32 codes from `k`."""
    return rows[0].source.w.variable("fragment", join([row.codes(k + half) for half in (0, HALF) for row in rows]))


def scale_map(scales: Operand, batch: tuple[int, ...]) -> dict[str, TensorShape]:
    """The tokens' scales as panels too: a line has one group's, for 32 tokens."""
    groups, tokens = scales.shape
    axes = [(PANEL_ROWS, 1), (groups, tokens), (tokens // PANEL_ROWS, PANEL_ROWS)]
    return {"token_scales_map": with_batch_axes(scales, batch, axes)}


class ScaleBox(NamedTuple):
    """The tokens' scales for a step."""

    groups: int
    panels: int

    @staticmethod
    def of(quantisation: Quantisation, columns: int, depth: int) -> ScaleBox:
        return ScaleBox(depth // quantisation.activation_group, ceil_div(columns, PANEL_ROWS))

    @property
    def copied_bytes(self) -> int:
        return self.groups * self.panels * SWIZZLE_BYTES

    @property
    def length(self) -> int:
        return round_up(self.copied_bytes // F32.size, _ATOM_WORDS)


class ScaleLoader(Loader):
    """The scales of a quantised B. Its tiles start at a panel's first token."""

    def __init__(self, gemm: Gemm, stages: ir.Buffer, box: ScaleBox, group: int) -> None:
        super().__init__(gemm, gemm.signature.b, stages, box.length)
        self.box, self.group = box, group
        self.maps = [self.w.tensor_map("token_scales_map", F32, (PANEL_ROWS, *box) + (1,) * gemm.signature.batch_rank)]

    def _boxes(self, origins: Origins, first_k: Value) -> Iterator[Box]:
        ((column, *batch),) = origins
        yield 0, self.maps[0], (0, first_k // self.group, column // PANEL_ROWS, *batch)

    def of_accumulators(self, stage: Value, k: int, rows: list[StagedRow], columns: int, lane: Value) -> Value:
        """For each of a thread's, its row's scale times its token's, in the group that has `k`."""
        w, is_blockwise, scales = self.w, rows[0].source.quantisation.is_blockwise, list[Value]()
        row_scales = [row.scale(k) for row in (rows[:1] if is_blockwise else rows)]
        for column in range(0, columns, 16):
            line = column // PANEL_ROWS * self.box.groups + k // self.group
            # The swizzle, in two parts, so that all the loads share four addresses.
            place = stage * self.stage_length + (lane & 3 ^ line & 3) * 4
            token_scales = w.load(self.stages, place + (line * PANEL_ROWS + ((column ^ line * 4) & 16)), 4)
            products = [w.let("scales", token_scales * each) for each in row_scales]
            scales += [products[0][:2], products[-1][:2], products[0][2:], products[-1][2:]]
        return join(scales)
