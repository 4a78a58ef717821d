"""Quantises the operand that meets quantised weights, on an NVIDIA GPU, so that both reach the 8-bit matrix cores.

Each 16 codes are stored in the order of the weights' quads. A quad is then a register of a k32 instruction as it is.
"""

from __future__ import annotations

from functools import lru_cache, reduce
from math import prod

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import E4M3, F32, I8, I32, U8, U32, DType
from tilewright.compiler.isa import ampere
from tilewright.compiler.layout import dense_strides
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, join, maximum, minimum, select
from tilewright.gemm.operand import Operand, OperandType, Role
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.gemm.quantised.format import CHUNK, HALF, LONGEST_GROUP, PANEL_ROWS, QUAD_KS, QUADS, Quantisation
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import begin_with_pdl, operand_view
from tilewright.schedules.input import Input
from tilewright.schedules.portable.costs import streaming_seconds
from tilewright.schedules.quantised.input import Fields, Quad, QuantisedInput
from tilewright.schedules.tile_scheduler import batch_indices

_THREADS = PANEL_ROWS * LONGEST_GROUP // HALF
"""A thread takes 16 elements. Tokens and K are padded, so that every block is whole."""
_LARGEST = {I8: 127, E4M3: 448}
_EACH_BYTE = 0x01010101
_ROUNDS_TO_INTEGER = 1.5 * 2**23
"""A sum with this has the nearest integer in its low bits."""


def code_type(quantisation: Quantisation, precision: str) -> DType | None:
    """That of both operands, if `precision` permits one that holds the weights' levels less their zero point."""
    if quantisation.offsets or quantisation.group < CHUNK:
        return None
    if precision == "fp8" and quantisation.levels == "e4m3":
        return E4M3
    fits_int8 = quantisation.bits < 8 or (quantisation.zero == 128 and not quantisation.zeros)
    return I8 if precision == "int8" and quantisation.levels == "uniform" and fits_int8 else None


def weight_codes(source: QuantisedInput, quad: Quad, fields: Fields, k: Index) -> Value:
    """A quad in that type. `fields` are those of the group that has `k`."""
    quantisation, ((word, _), *_) = source.quantisation, quad
    if quantisation.bits == 8:
        return word if quantisation.levels == "e4m3" else word ^ 128 * _EACH_BYTE
    zero = source.field_bits("zeros", fields, k) & 0xFF if quantisation.zeros else quantisation.zero
    # Biased by 128, no byte borrows from its neighbour.
    return (source.codes(quad) + (128 - zero) * _EACH_BYTE) ^ 128 * _EACH_BYTE


class Quantising:
    """For a swapped product, whose As are the weights. `problem` has codes in the place of B."""

    def __init__(self, problem: Problem, dtype: DType, builder: ProgramBuilder | None = None) -> None:
        """With no builder, it is only for estimates."""
        (source,), quantisation = problem.b, problem.a[0].quantisation
        assert quantisation
        self._builder, self._source, self._group = builder or ProgramBuilder(()), source, quantisation.activation_group
        # A broadcast batch axis is quantised once, and stays broadcast.
        self._batch = tuple(n if stride else 1 for n, stride in zip(problem.batch, source.batch_strides, strict=True))
        self._pitch, self._tokens = round_up(problem.k, LONGEST_GROUP), round_up(problem.n, PANEL_ROWS)
        self._codes = self._temporary(source.name, dtype, problem.n, self._pitch)
        self.scales = self._temporary("token_scales", F32, self._pitch // self._group, self._tokens)
        """A row for each group, and a column for each token. Those of the padding are zeros."""
        codes = self._codes._replace(shape=(problem.n, problem.k)).transposed
        self.problem = problem.map(lambda each: codes if each is source else each)

    def _temporary(self, name: str, dtype: DType, rows: int, columns: int) -> Operand:
        strides = zip(dense_strides((*self._batch, rows, columns)), self._batch, strict=False)
        batch_strides = tuple(stride if extent > 1 else 0 for stride, extent in strides)
        base = self._builder.temporary(prod(self._batch) * dtype.size * rows * columns)
        return Operand(name, Role.A, dtype, (rows, columns), (columns, 1), batch_strides, base, is_padded=True)

    def why_invalid(self) -> str | None:
        return None

    def seconds(self, target: GpuTarget) -> float:
        return streaming_seconds(target, self._source.distinct_bytes(self._batch) + self._codes.base.reach[1])

    def launch(self, target: GpuTarget) -> None:
        source, batch = self._source.transposed._replace(name="source"), self._batch
        arguments: dict[str, LaunchArgument] = {"tokens": source.shape[0], "k": source.shape[1]}
        in_words = tuple(stride // U32.size for stride in self._codes.batch_strides)
        words = self._codes._replace(name="codes", strides=(self._pitch // U32.size, 1), batch_strides=in_words)
        for each in (source, words, self.scales):
            arguments |= each.arguments(batch)
        kernel = _kernel(source.type, self._codes.dtype, self._group, len(batch), target)
        blocks = prod(batch) * (self._pitch // LONGEST_GROUP) * (self._tokens // PANEL_ROWS)
        self._builder.launch(kernel, blocks, arguments | batch_arguments(batch), assists=True)


@lru_cache(KERNELS_KEPT)
def _kernel(operand: OperandType, dtype: DType, group: int, batch_rank: int, target: GpuTarget) -> Kernel:
    w, lanes = KernelWriter(target, _THREADS), LONGEST_GROUP // HALF
    uses_pdl = begin_with_pdl(w)
    tokens, k = w.scalar("tokens", I32), w.scalar("k", I32)
    down, across = w.let("down", ceil_div(tokens, PANEL_ROWS)), w.let("across", ceil_div(k, LONGEST_GROUP))
    batch = batch_indices(w, w.block_id // (down * across), batch_rank)
    token = w.let("token", w.block_id // across % down * PANEL_ROWS + w.thread_id // lanes)
    first_k = w.let("first_k", (w.block_id % across * lanes + w.thread_id % lanes) * HALF)
    source = Input.of(operand_view(w, operand, batch, (tokens, k)), operand, F32)
    values = source.decode(w.let("raw", source.at(token, first_k).read(0, 0, HALF)))

    w.comment("As integers, magnitudes keep their order, and a NaN is the largest.")
    magnitudes = w.let("magnitudes", values.bitcast(U32) & 0x7FFFFFFF)
    peak = w.let("peak", reduce(maximum, (magnitudes[lane] for lane in range(HALF))))
    for distance in (each for each in (1, 2, 4) if each * HALF < group):
        peak = w.let("peak", maximum(peak, w.result("other", ampere.shuffle_xor(U32, distance), peak)))
    scale = w.let("scale", peak.bitcast(F32) / _LARGEST[dtype])
    scales = operand_view(w, OperandType("token_scales", Role.OUTPUT, F32, (None, 1), 1), batch, (None, None))
    w.comment("No code can stand for an infinity, so its group's scale is NaN.")
    with w.when((first_k % group).equals(0)):
        scales.write(first_k // group, _scale_place(token), scale + (scale - scale))

    scaled = _divided(w, values, w.let("divisor", select(scale > 0, scale, 1)))
    quads = [_rounded(w, scaled[[2 * quad + step for step in QUAD_KS]], dtype) for quad in QUADS]
    words = OperandType("codes", Role.OUTPUT, U32, (None, 1), len(QUADS))
    operand_view(w, words, batch, (tokens, None)).write(token, first_k // U32.size, join(quads))
    summary = f"Quantises each {group} of a token's k elements to {dtype}, with a scale that fills the type's range."
    return w.finish(f"quantise_{operand.dtype}_{dtype}_g{group}", summary, uses_pdl)


def _scale_place(token: Value) -> Value:
    """Of each 16 tokens, a thread's accumulators have 2t, 2t + 1, 2t + 8 and 2t + 9. Their scales make one vector."""
    return token & ~0b1110 | (token & 0b0110) << 1 | (token & 0b1000) >> 2


def _divided(w: KernelWriter, values: Value, divisor: Value) -> Value:
    """Rounded as a division is, from one reciprocal: the remainder is exact, and corrects each quotient.

    A tiny divisor is first raised by a power of two, so that neither its reciprocal nor a remainder leaves f32's range.
    """
    boost = w.let("boost", select(divisor < 2.0**-60, constant(2.0**64, F32), 1))
    values, divisor = w.let("raised", values * boost), w.let("raised_divisor", divisor * boost)
    reciprocal = w.let("reciprocal", 1 / divisor)
    rough = w.let("rough", values * reciprocal)
    return w.let("scaled", w.multiply_add(w.multiply_add(rough, -divisor, values), reciprocal, rough))


def _rounded(w: KernelWriter, values: Value, dtype: DType) -> Value:
    """Four codes in a word. A subnormal scale is coarse enough to leave a value out of range."""
    if dtype is E4M3:
        return w.result("quad", ampere.ROUND_E4M3, values)
    sums = w.let("sums", minimum(maximum(values, -_LARGEST[I8]), _LARGEST[I8]) + _ROUNDS_TO_INTEGER)
    return w.let("quad", pack_words(w.let("bytes", sums.bitcast(U32).cast(U8))))
