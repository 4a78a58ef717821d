"""`Input` for a quantised operand: the one way from its words to codes, scales and weights.

Fetching and decoding are apart, so that a family can put its own transport between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple, Self, TypeAlias

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.types import E4M3, F16, F32, I32, U8, U16, U32, UNSIGNED
from tilewright.compiler.isa.cpu import permute
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join, maximum, select
from tilewright.gemm.operand import OperandType
from tilewright.gemm.quantised.format import E8M0, LEVELS, PANEL_ROWS, QUAD_KS, Field, Quantisation
from tilewright.schedules.gemm import operand_view

Fields: TypeAlias = dict[str, Value]
"""For each field of a group, the header's word that has it."""
Quad: TypeAlias = list[tuple[Value, Index]]
"""For each bit plane, the word that has a quad's bits, and the first of them in each byte."""
_TABLE_LENGTH = 16


class Scaling(NamedTuple):
    """A group's fields, in f32, with the coarse ones multiplied in."""

    scale: Value
    zero: Value | int
    offset: Value | None


def allocate_levels(w: KernelWriter, quantisation: Quantisation) -> Buffer | None:
    """A GPU looks levels up in shared memory, where each has a bank to itself. A CPU keeps them in registers."""
    is_looked_up = len(LEVELS[quantisation.levels]) == _TABLE_LENGTH and not isinstance(w.target, CpuTarget)
    return w.shared("levels", F32, _TABLE_LENGTH, alignment=16) if is_looked_up else None


def fill_levels(w: KernelWriter, quantisation: Quantisation) -> Buffer | None:
    """For every thread of the block, before any decodes."""
    if (table := allocate_levels(w, quantisation)) is not None:
        store_levels(w, quantisation, table)
        w.barrier()
    return table


def store_levels(w: KernelWriter, quantisation: Quantisation, table: Buffer | None) -> None:
    """For a kernel that has a barrier of its own to follow."""
    if table is not None:
        with w.loop("code", w.thread_id, _TABLE_LENGTH, w.threads) as code:
            levels = [constant(float(each), F32) for each in LEVELS[quantisation.levels]]
            w.store(table, code, _select_by_bits(w, code, levels, first_bit=1))


@dataclass(frozen=True)
class QuantisedInput:
    """`lanes` neighbouring rows of a panel. Every `k` counts weights from the start of those rows."""

    lines: View
    """A row for each of the panel's lines, from the word of its own first row."""
    quantisation: Quantisation
    lanes: int
    pitch: Value
    """The words from one panel to the next."""
    levels: Buffer | None = None

    @staticmethod
    def open(
        w: KernelWriter, operand: OperandType, batch: Sequence[Value], lanes: int, levels: Buffer | None = None
    ) -> QuantisedInput:
        """At the matrix's first row. `levels` is from `fill_levels`."""
        assert operand.quantisation and operand.contiguous_axis is not None
        matrix = operand_view(w, operand, batch, (None, None))
        lines = replace(matrix, strides=(PANEL_ROWS, 1), vector=min(lanes, 4))
        pitch = matrix.strides[1 - operand.contiguous_axis]
        assert isinstance(pitch, Value)
        return QuantisedInput(lines, operand.quantisation, lanes, pitch, levels)

    @property
    def w(self) -> KernelWriter:
        return self.lines.w

    def after(self, k: Index) -> Self:
        """So many weights on, which must be whole blocks."""
        return replace(self, lines=self.lines.at(self.quantisation.header_line(k), 0))

    def at(self, row: Index) -> Self:
        """So many rows on. It must be at a panel's first row, or stay inside its panel."""
        return self.at_lane(row // PANEL_ROWS * self.pitch + row % PANEL_ROWS)

    def at_lane(self, words: Index) -> Self:
        return replace(self, lines=self.lines.at(0, words))

    # ---- Fetching

    def fetch_fields(self, k: Index) -> Fields:
        header = self.lines.at(self.quantisation.header_line(k), 0)
        fields = self.quantisation.fields.items()
        return {name: header.read(self._byte(field, k) // 4, 0, self.lanes) for name, field in fields}

    def fetch_quads(self, k: Index, quad: Index, halves: Sequence[Index] = (0, 1)) -> list[Quad]:
        """From the chunk that has `k`, this quad of each half. Under 8 bits, the two share their words."""
        chunk = self.lines.at(self.quantisation.chunk_line(k), 0)
        quads: list[Quad] = [[] for _ in halves]
        for plane in self.quantisation.bit_planes:
            for number, half in enumerate(halves):
                line, first_bit = plane.locate(quad, half)
                if number == 0 or plane.width == 8:
                    word = chunk.read(line, 0, self.lanes)
                quads[number].append((word, first_bit))
        return quads

    # ---- Decoding

    def scaling(self, fields: Fields, k: Index) -> Scaling:
        """Of the group that has `k`."""
        w, quantisation = self.w, self.quantisation
        values = {name: self.field(name, fields, k) for name in fields}
        scale, offset = values["scales"], values.get("offsets")
        if (coarse := values.get("coarse_scales")) is not None:
            scale = w.let("scale", scale / coarse if quantisation.coarse_divides else scale * coarse)
        if offset is not None and quantisation.coarse_offsets:
            offset = w.let("offset", offset * values["coarse_offsets"])
        return Scaling(scale, values.get("zeros", quantisation.zero), offset)

    def field_bits(self, name: str, fields: Fields, k: Index) -> Value:
        """In the low bits of a word. Other fields may lie above them."""
        field = self.quantisation.fields[name]
        return fields[name] if field.dtype.size == 4 else fields[name] >> _unsigned(self._byte(field, k) % 4 * 8)

    def field(self, name: str, fields: Fields, k: Index) -> Value:
        w, dtype, bits = self.w, self.quantisation.fields[name].dtype, self.field_bits(name, fields, k)
        if dtype is E8M0:  # The least is subnormal in f32.
            return w.let("scale", maximum((bits & 0xFF) << 23, 1 << 22).bitcast(F32))
        if dtype.is_integer:
            whole = (bits << 24).bitcast(I32) >> 24 if dtype.kind == "int" else (bits & 0xFF).bitcast(I32)
            return w.let(name.removesuffix("s"), whole.cast(F32))
        if dtype is E4M3 and not isinstance(w.target, CpuTarget):
            return w.let("scale", _e4m3_through_f16(w, bits, 0))
        narrow = w.let("bits", bits.cast(UNSIGNED[dtype.bits]).bitcast(dtype))
        return w.let(name.removesuffix("s"), convert(w, narrow, F32))

    def codes(self, quad: Quad) -> Value:
        """One in each byte, in the order of `QUAD_KS`."""
        planes = zip(self.quantisation.bit_planes, quad, strict=True)
        parts = [(word >> _unsigned(first_bit) & plane.mask) << plane.low for plane, (word, first_bit) in planes]
        return self.w.let("codes", reduce(or_, parts))

    def level(self, codes: Value, byte: int) -> Value:
        w, levels = self.w, self.quantisation.levels
        code = w.let("code", codes >> 8 * byte & 0xFF)
        if levels == "uniform":
            return code.bitcast(I32).cast(F32)
        if levels == "e4m3":
            on_cpu = isinstance(w.target, CpuTarget)
            return convert(w, code.cast(U8).bitcast(E4M3), F32) if on_cpu else _e4m3_through_f16(w, codes, byte)
        if self.levels is not None:
            return join([w.load(self.levels, code[lane].bitcast(I32)) for lane in range(code.lanes)])
        table = [constant(float(each), F32) for each in LEVELS[levels]]
        pieces = [join(table[first : first + code.lanes]) for first in range(0, len(table), code.lanes)]
        found = [w.result("level", permute(code.lanes), piece, code) for piece in pieces]
        return _select_by_bits(w, code, found, first_bit=code.lanes)

    def weights(self, quad: Quad, scaling: Scaling) -> dict[int, Value]:
        """Each as `dequantize` gives it, by its distance along K from the quad's first."""
        codes = self.codes(quad)
        if self.quantisation.levels != "uniform" or isinstance(self.w.target, CpuTarget):
            return {k: self.weight(self.level(codes, byte), scaling) for byte, k in enumerate(QUAD_KS)}
        (word, first_bit), *higher_planes = quad
        if higher_planes or not isinstance(first_bit, int):
            word, first_bit = codes, 0
        levels = [self._less_zero(word, first_bit + 8 * byte, scaling.zero) for byte in range(len(QUAD_KS))]
        return {k: self.weight(level, scaling._replace(zero=0)) for k, level in zip(QUAD_KS, levels, strict=True)}

    def _less_zero(self, word: Value, first_bit: int, zero: Value | int) -> Value:
        """A uniform code less its zero point, exactly. GPUs are slow to convert integers, so this does not.

        The code stays where it is, in the fraction of a float whose exponent makes its lowest bit worth 1.
        """
        bits = self.quantisation.bits
        if first_bit + bits > F32.fraction_bits:
            word, first_bit = word >> 16, first_bit - 16
        power = F32.fraction_bits - first_bit
        # Masking and merging are one instruction only if the exponent is in a register. NVIDIA's compiler would load
        # a constant again for every weight, so it is given a term that it cannot know to be 0.
        opaque_zero = (self.pitch >> self.pitch.dtype.bits - 1).cast(U32)
        exponent = opaque_zero + (F32.exponent_bias + power << F32.fraction_bits)
        biased = word & ((1 << bits) - 1 << first_bit) | exponent
        return self.w.let("level", biased.bitcast(F32) - (zero + 2.0**power))

    def weight(self, level: Value, scaling: Scaling) -> Value:
        scale, zero, offset = scaling
        if isinstance(zero, Value) or zero:
            level = level - zero
        return self.w.let("weight", level * scale if offset is None else self.w.multiply_add(level, scale, offset))

    def _byte(self, field: Field, k: Index) -> Index:
        """Where in its row's header a group's field is."""
        depth = self.quantisation.block_depth
        return field.start if field.span == depth else field.start + k % depth // field.span * field.dtype.size


def _unsigned(count: Index) -> Index:
    return count if isinstance(count, int) else count.cast(U32)


def _e4m3_through_f16(w: KernelWriter, word: Value, byte: int) -> Value:
    """One of a word's bytes. Every GPU widens f16, and each operation before that serves two of the bytes."""
    upper = w.let("upper_bytes", word if byte % 2 else word << 8)
    magnitudes = w.let("magnitudes", upper >> 1 & 0x3F803F80)
    nans = (magnitudes + 0x00800080) & 0x40004000  # Only the largest magnitude carries into the exponent's top bit.
    halves = w.let("halves", upper & 0x80008000 | nans | magnitudes)
    narrow = w.let("bits", (halves >> byte // 2 * 16).cast(U16).bitcast(F16))
    return convert(w, narrow, F32) * 2.0 ** (F16.exponent_bias - E4M3.exponent_bias)


def _select_by_bits(w: KernelWriter, index: Value, choices: list[Value], first_bit: int) -> Value:
    """`choices[index // first_bit]`."""
    while len(choices) > 1:
        is_odd = w.let("is_odd", (index & first_bit).differs(0))
        choices = [select(is_odd, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        first_bit *= 2
    return choices[0]
