"""Conversions between any two types: one rounding to nearest even, and saturation into integers.

A narrow float that the target lacks is decoded and encoded with integer operations.
"""

import operator
from functools import reduce

from tilewright.compiler.ir.types import BF16, BOOL, E4M3, E5M2, F16, F32, F64, U8, U16, U32, UNSIGNED, DType
from tilewright.compiler.isa.cpu import VCVTNE2PS2BF16, any_subnormal
from tilewright.compiler.target import CpuTarget, GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, apply, join, maximum, minimum, select

_F32_INFINITY = 0x7F800000


def convert(w: KernelWriter, value: Value, dtype: DType) -> Value:
    if value.dtype is dtype:
        return value
    if value.dtype.is_narrow_float:
        return convert(w, _widen(w, value), dtype)
    if dtype is BOOL:
        return value.differs(0)
    if dtype.is_narrow_float:
        exact_in_f32 = value.dtype is F32 or value.dtype.size <= 2
        return _narrow(w, value.cast(F32) if exact_in_f32 else _round_to_odd(w, value), dtype)
    if dtype.is_float or value.dtype is BOOL:
        return value.cast(dtype)
    return _round_to_integer(w, value, dtype) if value.dtype.is_float else _saturate(value, dtype)


def pack_words(value: Value) -> Value:
    """Elements narrower than 32 bits, side by side in words, the first in the lowest bits. Others stay as they are."""
    count = 4 // value.dtype.size
    if count <= 1:
        return value
    bits = [value[lane].bitcast(UNSIGNED[value.dtype.bits]).cast(U32) for lane in range(value.lanes)]
    shifted = [each << (lane % count * value.dtype.bits) for lane, each in enumerate(bits)]
    return join([reduce(operator.or_, shifted[first : first + count]) for first in range(0, value.lanes, count)])


def _saturate(value: Value, dtype: DType) -> Value:
    (least, greatest), (own_least, own_greatest) = dtype.limits, value.dtype.limits
    if own_least < least:
        value = maximum(value, least)
    if own_greatest > greatest:
        value = minimum(value, greatest)
    return value.cast(dtype)


def _round_to_integer(w: KernelWriter, value: Value, dtype: DType) -> Value:
    least, greatest = dtype.limits
    whole = w.let("whole", select(value.equals(value), apply("round", value), 0))
    if dtype.bits <= value.dtype.fraction_bits:
        return minimum(maximum(whole, least), greatest).cast(dtype)
    # `greatest` has no exact float, but its successor does.
    too_high = w.let("too_high", whole >= greatest + 1)
    return select(too_high, greatest, select(too_high, 0, maximum(whole, least)).cast(dtype))


def _round_to_odd(w: KernelWriter, wide: Value) -> Value:
    """To f32, with the lost bits kept as a sticky last bit, so that rounding again is harmless."""
    wide = w.let("wide", wide)
    if wide.dtype.is_integer:
        carrier = F32 if wide.dtype.size == 4 else F64
        lost = wide.dtype.bits - carrier.fraction_bits - 1
        sticky = ((wide >> lost) | (wide & ((1 << lost) - 1)).differs(0).cast(wide.dtype)) << lost
        wide = select(abs(wide.cast(carrier)) < 2.0 ** (carrier.fraction_bits + 1), wide, sticky).cast(carrier)
        return wide if carrier is F32 else _round_to_odd(w, wide)
    near = w.let("near", wide.cast(F32))
    overshot, undershot = abs(near.cast(F64)) > abs(wide), abs(near.cast(F64)) < abs(wide)
    return ((near.bitcast(U32) - overshot.cast(U32)) | (overshot | undershot).cast(U32)).bitcast(F32)


def _widen(w: KernelWriter, value: Value) -> Value:
    dtype = value.dtype
    if dtype in w.target.native_floats or (dtype is F16 and isinstance(w.target, GpuTarget)):
        return value.cast(F32)
    bits = value.bitcast(UNSIGNED[dtype.bits])
    if dtype is BF16:
        return (bits.cast(U32) << 16).bitcast(F32)
    if dtype is E5M2:
        return _widen(w, (bits.cast(U16) << 8).bitcast(F16))
    bits = w.let("bits", bits.cast(U32))
    sign_bit, fraction_bits = dtype.bits - 1, dtype.fraction_bits
    magnitude = w.let("magnitude", bits & ((1 << sign_bit) - 1))
    aligned = magnitude << (23 - fraction_bits)
    normal = aligned + ((127 - dtype.exponent_bias) << 23)
    subnormal = (magnitude.cast(F32) * 2.0 ** (1 - dtype.exponent_bias - fraction_bits)).bitcast(U32)
    finite = select(magnitude < (1 << fraction_bits), subnormal, normal)
    unsigned = select(magnitude >= _first_special(dtype), aligned | _F32_INFINITY, finite)
    return (unsigned | (bits >> sign_bit << 31)).bitcast(F32)


def _first_special(dtype: DType) -> int:
    """The bits of infinity. e4m3 has none: there, of its one NaN."""
    all_ones = (1 << (dtype.bits - 1)) - 1
    return all_ones if dtype is E4M3 else all_ones >> dtype.fraction_bits << dtype.fraction_bits


def _narrow(w: KernelWriter, value: Value, dtype: DType) -> Value:
    if dtype in w.target.native_floats:
        return value.cast(dtype)
    has_avx512bf16 = isinstance(w.target, CpuTarget) and "avx512bf16" in w.target.extensions
    if dtype is not BF16 or not has_avx512bf16 or value.lanes % 32:
        return _narrow_by_bits(w, value, dtype)
    value = w.let("unrounded", value)
    halves = [(value[at : at + 16], value[at + 16 : at + 32]) for at in range(0, value.lanes, 32)]
    rounded = w.variable("rounded", join([w.result("pair", VCVTNE2PS2BF16, *pair) for pair in halves]))
    with w.when(w.result("is_flushed", any_subnormal(value.lanes), value)):
        w.assign(rounded, _narrow_by_bits(w, value, dtype))
    return w.let("rounded", rounded)


def _narrow_by_bits(w: KernelWriter, value: Value, dtype: DType) -> Value:
    bits = w.let("bits", value.bitcast(U32))
    magnitude = w.let("magnitude", bits & 0x7FFFFFFF)
    dropped, sign_bit = 23 - dtype.fraction_bits, dtype.bits - 1
    rebias = (127 - dtype.exponent_bias) << 23
    rounded = (magnitude - rebias + ((1 << (dropped - 1)) - 1) + (magnitude >> dropped & 1)) >> dropped
    if dtype is not BF16:
        # Adding this float lines a subnormal result up with the last bits, and the adder rounds it.
        pivot = 128 - dtype.exponent_bias + dropped
        subnormal = (magnitude.bitcast(F32) + 2.0 ** (pivot - 127)).bitcast(U32) - (pivot << 23)
        rounded = select(magnitude < rebias + (1 << 23), subnormal, minimum(rounded, _first_special(dtype)))
    unsigned = select(magnitude > _F32_INFINITY, (1 << sign_bit) - 1, rounded)
    return (unsigned | (bits >> 31 << sign_bit)).cast(UNSIGNED[dtype.bits]).bitcast(dtype)


def as_stored(w: KernelWriter, result: Value, dtype: DType) -> Value:
    """Rounded to `dtype`. In memory, a bool is a byte."""
    rounded = convert(w, w.let("result", result), dtype)
    return w.let("rounded", rounded.cast(U8) if dtype is BOOL else rounded)
