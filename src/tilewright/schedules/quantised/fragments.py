"""From quads to the A fragments of NVIDIA's 16-bit matrix instructions, mma.sync and wgmma alike.

Lane (g, t) holds k = 2t, 2t + 1 of a row in one register, and k = 2t + 8, 2t + 9 in another. Those are bytes 0 and 2,
and bytes 1 and 3, of quad t. So codes become pairs where they lie, and arithmetic takes two weights at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tilewright.compiler.ir.nodes import Expr
from tilewright.compiler.ir.types import BF16, E4M3, F16, F32, I8, U8, U16, U32, DType
from tilewright.compiler.isa import ampere
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.values import Index, Value, join
from tilewright.gemm.quantised.format import COARSE_GROUP, E8M0, LEVELS, Quantisation
from tilewright.schedules.quantised.input import Fields, Quad, QuantisedInput, Scaling
from tilewright.schedules.quantised.lane_table import LaneTable

Pairs: TypeAlias = list[Value]
"""A quad as two words of two 16-bit floats: those of its bytes 0 and 2, and those of its bytes 1 and 3."""
Addends: TypeAlias = dict[int, Index]
"""For each bit of a pair at which codes may start, the pair that takes away the base and the zero point."""

_Index = TypeVar("_Index", Value, int, Index)

_BOTH = 0x00010001
_SIGNS = 0x8000 * _BOTH
_MINIFLOATS = ("e2m1", "e4m3")
_FINE_SHIFT = 7
"""An e2m1 times an e4m3 is left this many powers of two too small, so that its factor fits the type."""
_F32_BASE = 128
"""A code in the second byte of this f32 is added to it."""
_PRECISIONS = {F32: 24, F16: 11, BF16: 8, E4M3: 4, E8M0: 1}
"""Significant bits. A byte has 8."""


class PairScaling(NamedTuple):
    """What `weights` needs of a group's fields."""

    addends: Addends
    factors: list[Value]
    """Pairs that add up to the scale. If there are none, the weights are worked out in f32."""
    wide: Scaling | None = None
    base_product: Value | None = None
    """The scale times the base and the zero point, negated, where f32 holds that exactly."""


def a_fragment(upper: Pairs, lower: Pairs) -> Value:
    """The four registers of a 16×16 operand, from the lane's quads in the instruction's rows g and g + 8."""
    return join([upper[0], lower[0], upper[1], lower[1]])


def has_exact_levels(quantisation: Quantisation) -> bool:
    """Whether both f16 and bf16 hold every level, less any zero point."""
    levels = LEVELS[quantisation.levels]
    return quantisation.levels == "e4m3" or bool((levels.astype(BF16.numpy) == levels).all())


def exact_span(quantisation: Quantisation) -> int:
    """How many of `exact`'s neighbours share their `sum_scaling`. An e2m1 times an e4m3 is exact, as in NVFP4."""
    takes_fine_scales = quantisation.levels == "e2m1" and quantisation.scales is E4M3 and not quantisation.offsets
    return COARSE_GROUP if takes_fine_scales and quantisation.coarse_scales else quantisation.group


def scale_parts(quantisation: Quantisation, dtype: DType) -> int:
    """How many packed multiplies scale a pair with one rounding, or 0 if that takes f32."""
    scales = quantisation.scales
    if quantisation.offsets or quantisation.coarse_scales or not has_exact_levels(quantisation):
        return 0
    if scales in (dtype, E4M3) or (scales, dtype) == (E8M0, BF16):
        return 1
    # An f16 has three bits more than a bf16, and their product with a short level is exact.
    return 2 if scales is F16 and quantisation.levels in ("uniform", "e2m1") and quantisation.bits <= 5 else 0


class FragmentDecoder:
    """Every word that it takes is one row's. `source` gives the format, and is never read.

    If the format has a table and `source` has no copy in shared memory, lanes hold it, so a warp must decode together.
    """

    def __init__(self, source: QuantisedInput, dtype: DType) -> None:
        self.w, self.source, self.quantisation, self.dtype = source.w, source, source.quantisation, dtype
        is_in_lanes = self.quantisation.levels not in ("uniform", *_MINIFLOATS) and source.levels is None
        self._table = LaneTable(self.w, LEVELS[self.quantisation.levels], dtype) if is_in_lanes else None
        self._fine_scales: dict[Expr, Pairs] = {}

    # ---- Weights, each rounded once

    def scaling(self, fields: Fields, k: Index) -> PairScaling:
        """Of the group that has `k`."""
        w, quantisation = self.w, self.quantisation
        if parts := scale_parts(quantisation, self.dtype):
            return PairScaling(self.addends(fields, k), self._factors(fields, k, parts))
        wide = self._wide_scaling(fields, k)
        if self._has_exact_base_product():
            return PairScaling({}, [], wide, w.let("base_product", wide.scale * -(wide.zero + _F32_BASE)))
        return PairScaling({}, [], wide)

    def weights(self, quad: Quad, scaling: PairScaling) -> Pairs:
        """What `dequantize` gives, rounded to nearest."""
        if scaling.wide:
            return self._rounded(self._wide_weights(quad, scaling.wide, scaling.base_product))
        pairs = []
        for levels in self.levels(quad, scaling.addends):
            total = self._fma("weights", levels, scaling.factors[0])
            for factor in scaling.factors[1:]:
                total = self._fma("weights", levels, factor, total)
            pairs.append(total)
        return pairs

    def _factors(self, fields: Fields, k: Index, parts: int) -> list[Value]:
        """The smallest first."""
        w = self.w
        if self.quantisation.scales is self.dtype:
            return [w.result("scales", ampere.spread_half(0), self.source.field_bits("scales", fields, k))]
        scale = self.source.field("scales", fields, k)
        if parts == 1:
            return [self._round("scales", scale, scale)]
        high = w.let("high", (scale.bitcast(U32) & 0xFFFF0000).bitcast(F32))
        low = w.let("low", scale - high)
        return [self._round("scales", each, each) for each in (low, high)]

    def _wide_scaling(self, fields: Fields, k: Index) -> Scaling:
        """As `QuantisedInput.scaling`, but a byte times an f16, as in GGUF's K types, takes only two instructions."""
        quantisation = self.quantisation
        pairs = [(quantisation.scales, quantisation.coarse_scales)]
        pairs += [(quantisation.offsets, quantisation.coarse_offsets)] if quantisation.offsets else []
        if (
            quantisation.zeros
            or quantisation.coarse_divides
            or not all(each in ((U8, F16), (I8, F16)) for each in pairs)
        ):
            return self.source.scaling(fields, k)
        offset = self._byte_times_coarse("offsets", fields, k) if quantisation.offsets else None
        return Scaling(self._byte_times_coarse("scales", fields, k), quantisation.zero, offset)

    def _byte_times_coarse(self, name: str, fields: Fields, k: Index) -> Value:
        """The byte is put in the fraction of 2^15, and the multiply-add takes that away exactly."""
        w, base, is_signed = self.w, 1 << 15, self.quantisation.fields[name].dtype is I8
        selector = 0x3040 + self._byte_in_word(name, k) * 0x10
        word, coarse = (
            fields[name] ^ 0x80808080 if is_signed else fields[name],
            self.source.field(f"coarse_{name}", fields, k),
        )
        raised = self._permute(
            "raised", F32.bits_of(base), word, selector if isinstance(selector, int) else selector.cast(U32)
        )
        return w.let(
            name.removesuffix("s"), w.multiply_add(raised.bitcast(F32), coarse, coarse * -(base + 128 * is_signed))
        )

    def _byte_in_word(self, name: str, k: _Index) -> _Index:
        """Of a field of bytes."""
        field = self.quantisation.fields[name]
        return (k % self.quantisation.block_depth // field.span + field.start) % 4

    def _has_exact_base_product(self) -> bool:
        quantisation = self.quantisation
        if quantisation.levels != "uniform" or quantisation.bits == 8 or quantisation.coarse_divides:
            return False
        shifted = _F32_BASE + quantisation.zero
        zero_bits = 8 if quantisation.zeros else (shifted // (shifted & -shifted)).bit_length()
        factors = [each for each in (quantisation.scales, quantisation.coarse_scales) if each]
        # A scale with the whole range of f32 could overflow.
        is_bounded = all(each.is_integer or each in (F16, E4M3) for each in factors)
        return is_bounded and sum(_PRECISIONS.get(each, 8) for each in factors) + zero_bits <= _PRECISIONS[F32]

    def _wide_weights(self, quad: Quad, scaling: Scaling, base_product: Value | None) -> list[Value]:
        """In f32, by byte."""
        w, quantisation = self.w, self.quantisation
        if quantisation.levels != "uniform":
            return [self.source.weight(level, scaling) for level in self._wide_levels(quad)]
        # Conversions from integers are slow, so each code is put in the fraction of a float.
        base, selector = (1 << 23, 0x7440) if quantisation.bits == 8 else (_F32_BASE, 0x7044)
        codes, step = self._codes(quad), 1 if quantisation.bits == 8 else 0x100
        raised = [self._permute("raised", codes, F32.bits_of(base), selector + byte * step) for byte in range(4)]
        if base_product is None:
            shifted = scaling._replace(zero=scaling.zero + base)
            return [self.source.weight(each.bitcast(F32), shifted) for each in raised]
        weights = [w.multiply_add(each.bitcast(F32), scaling.scale, base_product) for each in raised]
        return [w.let("weight", each if scaling.offset is None else each + scaling.offset) for each in weights]

    def _wide_levels(self, quad: Quad) -> list[Value]:
        """Of a minifloat or a table, by byte."""
        if self.quantisation.levels in _MINIFLOATS:
            return self._widened(FragmentDecoder(self.source, F16).levels(quad, {}))
        if self._table is None:
            codes = self._codes(quad)
            return [self.source.level(codes, byte) for byte in range(4)]
        return self._table.wide_levels(*self._in_place(quad))

    # ---- Levels as operands, whose sums the caller scales

    def exact_scaling(self, fields: Fields, k: int) -> PairScaling:
        """What `exact` needs of the group that has `k`."""
        if exact_span(self.quantisation) == self.quantisation.group:
            return PairScaling(self.addends(fields, k), [])
        # A word of scales is decoded once, as if it were a quad.
        word = fields["scales"]
        if word.expr not in self._fine_scales:
            pairs = FragmentDecoder(self.source, F16)._e4m3(word)
            pairs = pairs if self.dtype is F16 else self._rounded(self._widened(pairs))
            unit = self._constant(2.0 ** (self.dtype.exponent_bias - 1 - _FINE_SHIFT))
            self._fine_scales[word.expr] = [self._fma("scales", each, unit) for each in pairs]
        half, number = divmod(self._byte_in_word("scales", k), 2)
        return PairScaling({}, [self.w.result("scale", ampere.spread_half(half), self._fine_scales[word.expr][number])])

    def exact(self, quad: Quad, scaling: PairScaling) -> Pairs:
        if scaling.factors:
            return [self._fma("scaled", each, *scaling.factors) for each in self._tiny_e2m1(quad)]
        return self.levels(quad, scaling.addends)

    def sum_scaling(self, fields: Fields, k: int) -> Scaling:
        """Of the span that has `k`. Its offset multiplies the sum of the other operand."""
        if exact_span(self.quantisation) == self.quantisation.group:
            return self._wide_scaling(fields, k)._replace(zero=0)
        coarse, unit = self.source.field("coarse_scales", fields, k), 1 << _FINE_SHIFT
        return Scaling(
            self.w.let("scale", unit / coarse if self.quantisation.coarse_divides else unit * coarse), 0, None
        )

    # ---- Levels

    def addends(self, fields: Fields, k: Index) -> Addends:
        """Of the group that has `k`."""
        w, quantisation, dtype = self.w, self.quantisation, self.dtype
        if quantisation.levels != "uniform":
            return {}
        zero: Index = quantisation.zero
        if quantisation.bits > dtype.fraction_bits:
            if not quantisation.zeros:
                return {} if zero == 128 else {0: self._constant(128 - quantisation.zero)}
            rest = w.let("rest", 128 - self.source.field("zeros", fields, k))
            return {0: self._round("addend", rest, rest)}
        if quantisation.zeros:
            zero = w.let("zero", self.source.field_bits("zeros", fields, k) & 0xFF)
        return {bit: zero * (_BOTH << bit) + (self._base(bit) | _SIGNS) for bit in self._start_bits}

    def levels(self, quad: Quad, addends: Addends) -> Pairs:
        """Each code's level, less the zero point. Only those of NF4 are rounded."""
        levels = self.quantisation.levels
        if levels == "uniform":
            is_wide = self.quantisation.bits > self.dtype.fraction_bits
            return self._bytes_in_bf16(quad, addends) if is_wide else self._integers(quad, addends)
        if levels == "e2m1":
            unit = self._constant(2.0 ** (self.dtype.exponent_bias - 1))
            return [self._fma("levels", each, unit) for each in self._tiny_e2m1(quad)]
        if levels == "e4m3" and self.dtype is F16:
            return self._e4m3(self._codes(quad))
        if self._table and isinstance(first_bit := quad[0][1], int):
            return self._table.pairs(quad[0][0], first_bit)
        return self._rounded(self._wide_levels(quad))

    @property
    def _start_bits(self) -> tuple[int, ...]:
        """The fraction of an f16 is long enough to take a byte's high nibble where it is."""
        return (0, 4) if self.quantisation.bits == 4 and self.dtype is F16 else (0,)

    def _base(self, bit: int) -> int:
        """The power of two in whose fraction this bit is worth 1."""
        return self._constant(1 << self.dtype.fraction_bits - bit)

    def _integers(self, quad: Quad, addends: Addends) -> Pairs:
        (word, first_bit), *other_planes = quad
        if other_planes or self.quantisation.bits == 8 or not isinstance(first_bit, int):
            bit, codes = 0, self._codes(quad)
            raised = [self._permute("raised", codes, self._base(0), selector) for selector in (0x5250, 0x5351)]
        else:
            bit = first_bit if first_bit in self._start_bits else 0
            mask = ((1 << self.quantisation.bits) - 1 << bit) * _BOTH
            raised = [
                self._and_or("raised", word >> first_bit - bit + shift, mask, self._base(bit)) for shift in (0, 8)
            ]
        return [self._fma("levels", each, self._constant(1), addends[bit]) for each in raised]

    def _bytes_in_bf16(self, quad: Quad, addends: Addends) -> Pairs:
        """Seven bits fit the fraction of 128. The eighth, in the exponent, makes -256 or -128 to add to that."""
        w, codes, pairs = self.w, self._codes(quad), []
        inverse = w.let("inverse", ~codes)
        for shift in (0, 8):
            low = self._and_or("low", codes >> shift, 0x7F * _BOTH, self._constant(128))
            high = self._and_or("high", inverse >> shift, 0x80 * _BOTH, self._constant(-128))
            centred = self._fma("levels", low, self._constant(1), high)
            pairs.append(self._fma("levels", centred, self._constant(1), addends[0]) if addends else centred)
        return pairs

    def _tiny_e2m1(self, quad: Quad) -> Pairs:
        """The levels times 2^(1 - bias): each code's exponent becomes the lowest bits of the type's."""
        w, (word, first_bit) = self.w, self._in_place(quad)
        if self.dtype is BF16:
            # One multiply copies a code to two places, of which the mask keeps the sign and the magnitude.
            codes = [w.let("codes", word >> shift & (0xF << first_bit) * _BOTH) for shift in (0, 8)]
            return [w.let("tiny", each * (0x1040 >> first_bit) & 0x81C0 * _BOTH) for each in codes]
        magnitudes = (word >> 3 if first_bit else word << 1) & 0x0E0E0E0E
        high_bytes = self._and_or("high_bytes", word << 4 - first_bit, 0x80808080, magnitudes)
        return [self._permute("tiny", high_bytes, 0, selector) for selector in (0x2404, 0x3414)]

    def _e4m3(self, codes: Value) -> Pairs:
        """In f16."""
        w, pairs = self.w, []
        if isinstance(w.target, GpuTarget) and w.target.capability >= 89:
            in_order = self._permute("in_order", codes, 0, 0x3120)
            return [w.result("levels", ampere.WIDEN_E4M3, (in_order >> shift).cast(U16)) for shift in (0, 16)]
        for high_bytes in (w.let("high_bytes", codes << 8), codes):
            magnitudes = w.let("magnitudes", high_bytes >> 1 & 0x3F80 * _BOTH)
            # Only NaN, which is all ones, carries into the exponent's top bit.
            unsigned = self._and_or("unsigned_levels", magnitudes + 0x80 * _BOTH, 0x4000 * _BOTH, magnitudes)
            pairs.append(self._fma("levels", self._and_or("tiny", high_bytes, _SIGNS, unsigned), self._constant(256)))
        return pairs

    # ---- Instructions

    def _codes(self, quad: Quad) -> Value:
        return quad[0][0] if self.quantisation.bits == 8 else self.source.codes(quad)

    def _in_place(self, quad: Quad) -> tuple[Value, int]:
        """A word that has four-bit codes, and their first bit in each byte."""
        ((word, first_bit),) = quad
        return (word, first_bit) if isinstance(first_bit, int) else (self._codes(quad), 0)

    def _constant(self, number: float) -> int:
        return self.dtype.bits_of(number) * _BOTH

    def _fma(self, name: str, x: Index, y: Index, z: Index = _SIGNS) -> Value:
        return self.w.result(name, ampere.fma_pairs(self.dtype), x, y, z)

    def _and_or(self, name: str, x: Value, mask: int, y: Index) -> Value:
        return self.w.result(name, ampere.AND_OR, x, mask, y)

    def _permute(self, name: str, low: Index, high: Index, selector: Index) -> Value:
        return self.w.result(name, ampere.PERMUTE_BYTES, low, high, selector)

    def _round(self, name: str, first: Value, second: Value) -> Value:
        return self.w.result(name, ampere.round_pair(self.dtype), join([first, second]))

    def _rounded(self, by_byte: Sequence[Value]) -> Pairs:
        return [self._round("pair", by_byte[byte], by_byte[byte + 2]) for byte in range(2)]

    def _widened(self, pairs: Pairs) -> list[Value]:
        """From f16 to f32, by byte."""
        halves = ((pair >> shift).cast(U16) for shift in (0, 16) for pair in pairs)
        return [self.w.let("wide", each.bitcast(F16).cast(F32)) for each in halves]
