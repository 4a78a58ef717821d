"""A warp's panel of weights, on its way from global memory to registers.

Lane (g, t) loads rows 4g to 4g + 3 of a line as one vector: of each chunk, the lines that have quad t. No other lane
needs those words, so shared memory would add nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import lcm
from typing import NamedTuple, cast

from tilewright.compiler.ir.types import U32
from tilewright.compiler.isa import ampere, hopper
from tilewright.compiler.writer.kernel import element
from tilewright.compiler.writer.values import Index, Value, constant, minimum, select
from tilewright.gemm.operand import OperandType
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS, BitPlane, Field, Quantisation
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.quantised.input import Fields, Quad, QuantisedInput

LANE_ROWS = 4
_LINE_BYTES = PANEL_ROWS * U32.size


class _Drift(NamedTuple):
    """How a field moves through its header, if a step is only part of a block: `size` bytes every `span` weights."""

    span: int
    size: int
    start: int = 0
    """Its first byte in its word. That matters only if it moves by less than a word."""


class _Load(NamedTuple):
    """A line of every step. `line` is where the first step has it, for quad 0."""

    part: BitPlane | _Drift | None
    """None for a header's line that stays where it is."""
    line: int


def _field_load(quantisation: Quantisation, field: Field, step: int, k: int) -> _Load:
    depth, size = quantisation.block_depth, field.dtype.size
    line = quantisation.header_line(k) + (field.start + k % depth // field.span * size) // 4
    assert isinstance(line, int)
    if (span := max(step, field.span)) >= depth:
        return _Load(None, line)
    size *= span // field.span
    return _Load(_Drift(span, size, field.start % 4 if size < 4 else 0), line)


def _code_load(quantisation: Quantisation, plane: BitPlane, k: int) -> _Load:
    line = quantisation.chunk_line(k) + plane.locate(0, k % CHUNK // HALF)[0]
    assert isinstance(line, int)
    return _Load(plane, line)


@lru_cache(64)  # Every config's cost asks.
def step_loads(quantisation: Quantisation, step: int) -> list[_Load]:
    halves = range(0, step, HALF)
    fields = [_field_load(quantisation, field, step, k) for k in halves for field in quantisation.fields.values()]
    codes = [_code_load(quantisation, plane, k) for k in halves for plane in quantisation.bit_planes]
    return list(dict.fromkeys(fields + codes))


class Walk(NamedTuple):
    """A warp's steps along K: `step` weights from `first_k`, which is a multiple of that, and again every `stride`."""

    first_k: Value
    step: int
    stride: int

    def k(self, number: Index) -> Value:
        return self.first_k + number * self.stride


class Panel:
    """One step's words are multiplied while the next step's load.

    Past an edge nothing is loaded, so the words are zeros or an earlier step's. The activations there are zero.
    """

    def __init__(
        self, gemm: Gemm, operand: OperandType, batch: Sequence[Value], row: Value, lane: Value, walk: Walk
    ) -> None:
        self.w = w = gemm.w
        self.source = QuantisedInput.open(w, operand, batch, LANE_ROWS).at(row)
        self.quantisation, self.walk, self.step = self.source.quantisation, walk, walk.step
        self._period = lcm(walk.stride, self.quantisation.block_depth) // walk.stride
        self.quad = w.let("quad", lane & 3)
        self.lines = w.let("lines", select(row < gemm.n, self._lines_before(gemm.k), 0))
        self._own = self.source.lines.at(0, lane & PANEL_ROWS - LANE_ROWS)
        zeros, loads = constant(0, U32, LANE_ROWS), step_loads(self.quantisation, walk.step)
        names = ("next_codes" if isinstance(load.part, BitPlane) else "next_header" for load in loads)
        self._arriving = {load: w.variable(name, zeros) for load, name in zip(loads, names, strict=True)}
        self._words: dict[_Load, Value] = {}

    def prefetch(self) -> None:
        """Into L2, the first step and any header that it starts with. It is for one lane.

        Prefetching the later steps too only slows their loads.
        """
        w, view, k = self.w, self.source.lines, self.walk.first_k
        first = w.let("first_line", self._lines_before(k))
        end = w.let("end_line", minimum(self._lines_before(k + self.step), self.lines))
        with w.when(first < end):
            w.call(hopper.BULK_PREFETCH, element(view.buffer, view.index(first, 0)), (end - first) * _LINE_BYTES)

    def advance(self, number: Value) -> None:
        """Takes the step before, which has arrived, and starts to load this one.

        What it takes is shifted, so that every bit lies where step 0 has it for quad 0.
        """
        w, (k_before, _), (k, skipped) = self.w, self._place(number + (self._period - 1)), self._place(number)
        self._words = {
            load: w.let("words", self._aligned(load.part, each, k_before)) for load, each in self._arriving.items()
        }
        parts = dict.fromkeys(load.part for load in self._arriving)
        moved = {part: w.let("line", self._lines_moved(part, k) + skipped) for part in parts}
        views = {part: self._own.at(lines, 0) for part, lines in moved.items()}
        for (part, line), words in self._arriving.items():
            source = element(self._own.buffer, views[part].index(line, 0))
            w.call(ampere.LOAD_STREAMING, words, source, self.lines - moved[part] - line)

    def fields(self, row: int, k: int) -> Fields:
        """Of one of the lane's rows, in the step that was taken. `k` counts from the start of the step."""
        fields = self.quantisation.fields.items()
        return {name: self._words[_field_load(self.quantisation, field, self.step, k)][row] for name, field in fields}

    def quad_of(self, row: int, k: int) -> Quad:
        planes, half = self.quantisation.bit_planes, k % CHUNK // HALF
        return [(self._words[_code_load(self.quantisation, each, k)][row], each.locate(0, half)[1]) for each in planes]

    def _place(self, number: Index) -> tuple[Value, Index]:
        """The k of an early step that lies alike in its block, and the lines from there to this one.

        Usually that is step 0, so that a loop only adds a constant to each address.
        """
        period_lines = self.quantisation.panel_lines(self._period * self.walk.stride)
        return self.w.let("like_k", self.walk.k(number % self._period)), number // self._period * period_lines

    def _lines_before(self, k: Value) -> Value:
        return cast(Value, self.quantisation.panel_lines(cast(int, k)))

    def _bytes_moved(self, drift: _Drift, k: Value) -> Value:
        return k % self.quantisation.block_depth // drift.span * drift.size

    def _lines_moved(self, part: BitPlane | _Drift | None, k: Value) -> Value:
        quantisation = self.quantisation
        if isinstance(part, BitPlane):
            by_quad = part.locate(self.quad, 0)[0] - part.locate(0, 0)[0]
            return cast(Value, quantisation.chunk_line(k) - quantisation.chunk_line(0) + by_quad)
        in_header = (part.start + self._bytes_moved(part, k)) // 4 if part else 0
        return cast(Value, quantisation.header_line(k) + in_header)

    def _aligned(self, part: BitPlane | _Drift | None, words: Value, k: Value) -> Value:
        if isinstance(part, BitPlane):
            first_bit = part.locate(self.quad, 0)[1]
            return words >> first_bit.cast(U32) if isinstance(first_bit, Value) else words
        if part is None or part.size >= 4:
            return words
        return words >> ((part.start + self._bytes_moved(part, k)) % 4 * 8).cast(U32) << 8 * part.start
