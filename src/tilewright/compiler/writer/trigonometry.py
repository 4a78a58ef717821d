"""Sine and cosine for f32 and f64, accurate for every argument.

An argument is reduced to a number of quadrants and an angle within π/4. Cody and Waite's few multiply-adds do that for
the usual ones. Payne and Hanek's integer product does it for the rest, in a branch that other vectors skip.
"""

import math
from fractions import Fraction
from functools import cache

from tilewright.compiler.ir.types import F32, F64, SIGNED, UNSIGNED, DType
from tilewright.compiler.writer.elementary import nearest, polynomial
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import any_lane
from tilewright.compiler.writer.values import Value, constant, maximum, minimum, pick, select

_NEAR_BITS = {F32: 13, F64: 20}
"""Cody and Waite's reduction takes the arguments below two to this power."""
_TERMS = {F32: 4, F64: 8}
"""Of each Taylor series after its first, so that the next is below half an ulp."""
_PI_BITS = 1400
"""The greatest exponent of an f64, a window of four words, and some to spare."""


@cache
def _pi() -> Fraction:
    """By Machin's formula."""

    def arccot(n: int) -> int:
        return sum((-1) ** (odd // 2) * ((1 << _PI_BITS) // (odd * n**odd)) for odd in range(1, _PI_BITS // 2, 2))

    return Fraction(16 * arccot(5) - 4 * arccot(239), 1 << _PI_BITS)


def _quadrant_parts(dtype: DType) -> list[float]:
    """π/2 as a sum. All parts but the last are short enough for their products with a count to be exact."""
    rest, parts = _pi() / 2, []
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - (dtype.fraction_bits + 1 - _NEAR_BITS[dtype]))
        parts.append(float(round(rest / unit) * unit))
        rest -= Fraction(parts[-1])
    return [*parts, float(rest)]


def _reduce_near(w: KernelWriter, x: Value) -> tuple[Value, Value]:
    whole, quadrants = nearest(w, x * (2 / math.pi))
    for part in _quadrant_parts(x.dtype):
        x = w.let("angle", w.multiply_add(whole, -part, x))
        if w.target.reassociates:  # A limit that never acts keeps a shader compiler from adding the parts first.
            x = w.let("angle", minimum(x, 16))
    return quadrants, x


def _turns_per_unit(w: KernelWriter, exponent: Value, greatest: int) -> list[Value]:
    """The first three words of the fraction of 2**exponent / 2π. Its whole turns do not matter."""
    word, width = UNSIGNED[exponent.dtype.bits], exponent.dtype.bits
    # The table starts a word before the point, for negative exponents.
    start = w.let("first_bit", maximum(exponent + width, 0).cast(word))
    index, shift = w.let("first_word", start >> (width.bit_length() - 1)), w.let("shift", start & (width - 1))
    starts = greatest // width + 2
    table = [constant(int(2 ** (width * at) / (2 * _pi())), word, start.lanes) for at in range(starts + 3)]
    window = table[:4]
    for at in range(1, starts):
        is_here = w.let("is_here", index.equals(at))
        window = [w.let("window", select(is_here, new, old)) for new, old in zip(table[at:], window, strict=False)]
    return [w.let("turns", window[at] << shift | window[at + 1] >> 1 >> (width - 1 - shift)) for at in range(3)]


def _multiply_high(w: KernelWriter, x: Value, y: Value) -> Value:
    """The upper word of an unsigned product."""
    half = x.dtype.bits // 2
    mask = (1 << half) - 1
    middle = w.let("middle", (x >> half) * (y & mask) + ((x & mask) * (y & mask) >> half))
    return (x >> half) * (y >> half) + (middle >> half) + ((x & mask) * (y >> half) + (middle & mask) >> half)


def _reduce_far(w: KernelWriter, x: Value) -> tuple[Value, Value]:
    dtype, width, point = x.dtype, x.dtype.bits, x.dtype.fraction_bits
    integer, word = SIGNED[width], UNSIGNED[width]
    significand = w.let("significand", x.bitcast(word) & (1 << point) - 1 | 1 << point)
    exponent = (x.bitcast(integer) >> point) - (dtype.exponent_bias + point)
    first, second, third = _turns_per_unit(w, exponent, dtype.exponent_bias - point)
    # The fraction of a turn, in two words. It needs both where x is close to a multiple of π/2.
    partial = w.let("partial", significand * second)
    low = w.let("low", partial + _multiply_high(w, significand, third))
    # Rounding `high` to nearest makes `low` signed, so that the two never cancel as floats.
    carry = (low < partial).cast(word) + (low >> (width - 1))
    high = w.let("high", significand * first + _multiply_high(w, significand, second) + carry)
    quadrants = w.let("quadrants", high + (1 << width - 3) >> (width - 2))
    rest = (high - (quadrants << (width - 2))).bitcast(integer).cast(dtype)
    units = w.multiply_add(low.bitcast(integer).cast(dtype), 2.0**-width, rest)
    return quadrants.bitcast(integer), units * (2 * math.pi * 2.0**-width)


def _reduce(w: KernelWriter, x: Value, phase: Value | int) -> tuple[Value, Value]:
    """The quadrants in |x|, plus `phase`, and the angle that is left. That is NaN unless x is finite."""
    x, far = w.let("magnitude", select(abs(x) < math.inf, abs(x), math.nan)), 2.0 ** _NEAR_BITS[x.dtype]
    count, rest = _reduce_near(w, x)
    is_near = w.let("is_near", x < far)
    quadrants = w.variable("quadrants", select(is_near, count, 0) + phase)
    angle = w.variable("angle", select(is_near, rest, x))
    # The lanes rotate through one copy of the long reduction. A copy for each takes far longer to compile.
    with w.when(any_lane(w, x >= far)), w.loop("lane", 0, x.lanes):
        first, is_far = w.let("first", angle[0]), w.let("is_far", angle[0] >= far)
        count, rest = _reduce_far(w, first)
        for variable, last in (
            (quadrants, quadrants[0] + select(is_far, count, 0)),
            (angle, select(is_far, rest, first)),
        ):
            w.assign(variable, w.let("rotated", pick([variable, w.let("last", last)], range(1, x.lanes + 1))))
    return quadrants, angle


def _sine(w: KernelWriter, quadrants: Value, angle: Value) -> Value:
    square, terms = w.let("square", angle * angle), range(1, _TERMS[angle.dtype] + 1)
    odd, even = (polynomial(w, square, [(-1) ** n / math.factorial(2 * n + more) for n in terms]) for more in (1, 0))
    sine, cosine = w.multiply_add(angle * square, odd, angle), w.multiply_add(square, even, 1)
    wave = w.let("wave", select((quadrants & 1).equals(0), sine, cosine))
    return select((quadrants & 2).equals(0), wave, -wave)


def sin(w: KernelWriter, x: Value) -> Value:
    sign_bit = x.bitcast(SIGNED[x.dtype.bits]) >> (x.dtype.bits - 1) & 1
    return _sine(w, *_reduce(w, x, 2 * sign_bit))


def cos(w: KernelWriter, x: Value) -> Value:
    return _sine(w, *_reduce(w, x, 1))
