"""A warp's accumulators, and the two ways in which a step of its panels is multiplied into them."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

from tilewright.compiler.ir.types import F32, U32, DType
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, constant, join
from tilewright.gemm.quantised.format import CHUNK, HALF
from tilewright.schedules.mma.quantised.panel import LANE_ROWS, Panel
from tilewright.schedules.quantised.fragments import FragmentDecoder, Pairs, PairScaling, a_fragment, exact_span
from tilewright.schedules.quantised.input import Fields, Quad, Scaling

TOKENS = 8
RESULTS = Layout((Digit(ROWS, 4, 2), Digit(COLUMNS, 8, LANE_ROWS)), (Digit(ROWS, 2, 1),), LANE_ROWS)
"""Of eight tokens a lane has two, and for each its four rows of the panel, which are neighbours in the result."""

Activations: TypeAlias = Callable[[int, int], Value]
"""From a token and a k of the step, the B fragments of both halves of that chunk."""


class _Row(NamedTuple):
    """One of a lane's rows. An even one and the next are rows g and g + 8 of one instruction."""

    panel: int
    number: int

    @property
    def lower(self) -> "_Row":
        return _Row(self.panel, self.number + 1)


_Fragments: TypeAlias = dict[_Row, Value]
"""By their upper rows."""


class RoundedWeights:
    """Each weight is scaled and rounded as it is decoded, so the cost does not grow with the tokens."""

    def __init__(self, panels: Sequence[Panel], dtype: DType, tokens: range) -> None:
        self.w, self.panels, self.tokens, self.dtype = panels[0].w, panels, tokens, dtype
        self.quantisation, self.step = panels[0].quantisation, panels[0].step
        assert isinstance(self.w.target, GpuTarget)
        self.mma = instructions(self.w.target.matrix_cores)[f"mma.m16n8k16.f32.{dtype}"].in_place
        self.decoder = FragmentDecoder(panels[0].source, dtype)
        self.rows = [_Row(*each) for each in product(range(len(panels)), range(LANE_ROWS))]
        self.accumulators = {(token, row): self._zeros("acc") for token in tokens for row in self.rows[::2]}

    def multiply(self, activations: Activations) -> None:
        for chunk in range(0, self.step, CHUNK):
            self.w.comment(f"Weights {chunk} to {chunk + CHUNK - 1} of the step.")
            halves = {k: self._decode(k) for k in (chunk, chunk + HALF)}
            for token in self.tokens:
                both = activations(token, chunk)
                for (k, fragments), b in zip(halves.items(), (both[:2], both[2:]), strict=True):
                    self._accumulate(token, k, fragments, b)

    def results(self, token: int) -> list[Tile]:
        """Of each product, from this token on."""
        pairs = [self.accumulators[token, row] for row in self.rows[::2]]
        panels = [join(pairs[first : first + 2]) for first in range(0, len(pairs), 2)]
        return [Tile(RESULTS, (each[0::2], each[1::2])) for each in panels]

    def _zeros(self, name: str) -> Value:
        return self.w.variable(name, constant(0, F32, 4))

    def _fields(self, row: _Row, k: int) -> Fields:
        return self.panels[row.panel].fields(row.number, k)

    def _decode(self, k: int) -> _Fragments:
        if k % self.quantisation.group == 0:
            self._scalings = {row: self._scaling(self._fields(row, k), k) for row in self.rows}
        quads = {row: self.panels[row.panel].quad_of(row.number, k) for row in self.rows}
        pairs = {row: self._pairs(quads[row], self._scalings[row]) for row in self.rows}
        return {row: self.w.let("fragment", a_fragment(pairs[row], pairs[row.lower])) for row in self.rows[::2]}

    def _scaling(self, fields: Fields, k: int) -> PairScaling:
        return self.decoder.scaling(fields, k)

    def _pairs(self, quad: Quad, scaling: PairScaling) -> Pairs:
        return self.decoder.weights(quad, scaling)

    def _accumulate(self, token: int, k: int, fragments: _Fragments, b: Value) -> None:
        for row, a in fragments.items():
            self.w.call(self.mma, self.accumulators[token, row], a, b)


class ScaledSums(RoundedWeights):
    """Levels are multiplied, and each span's sums are scaled in f32: less work, if the tokens are few.

    An offset multiplies the sum of the span's activations, which is one more product, with ones.
    """

    def __init__(self, panels: Sequence[Panel], dtype: DType, tokens: range) -> None:
        super().__init__(panels, dtype, tokens)
        self.span = min(self.step, exact_span(self.quantisation))
        self._sums: dict[tuple[int, _Row | None], Value] = {}
        """Those of the activations alone have no row."""
        self._sum_scalings: dict[int, dict[_Row, Scaling]] = {}

    def _scaling(self, fields: Fields, k: int) -> PairScaling:
        return self.decoder.exact_scaling(fields, k)

    def _pairs(self, quad: Quad, scaling: PairScaling) -> Pairs:
        return self.decoder.exact(quad, scaling)

    def _accumulate(self, token: int, k: int, fragments: _Fragments, b: Value) -> None:
        operands: dict[_Row | None, Value] = {**fragments}  # type: ignore[dict-item]
        if self.quantisation.offsets:
            operands[None] = constant(self.dtype.bits_of(1) * 0x10001, U32, 4)
        for row, a in operands.items():
            if k % self.span == 0:
                self._sums[token, row] = self._zeros("sums" if row else "activation_sums")
            self.w.call(self.mma, self._sums[token, row], a, b)
        if (k + HALF) % self.span == 0:
            self._add_span(token, k)

    def _add_span(self, token: int, k: int) -> None:
        w = self.w
        if token == 0:
            self._sum_scalings[k] = {row: self.decoder.sum_scaling(self._fields(row, k), k) for row in self.rows}
        for row in self.rows[::2]:
            upper, lower = (self._sum_scalings[k][each] for each in (row, row.lower))
            scales, total = join([upper.scale, lower.scale])[0, 0, 1, 1], self.accumulators[token, row]
            w.assign(total, w.multiply_add(self._sums[token, row], scales, total))
            if upper.offset is not None and lower.offset is not None:
                offsets = join([upper.offset, lower.offset])[0, 0, 1, 1]
                w.assign(total, w.multiply_add(self._sums[token, None], offsets, total))
