"""Elementary functions for f32 and f64, built from lane-wise operations so that every target has them.

They are free of tables, and of branches that differ by lane, and so as fast on a vector as on a scalar.
"""

import math
from collections.abc import Sequence
from functools import reduce

from tilewright.compiler.ir.types import F32, F64, I32, SIGNED, U32, UNSIGNED
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, apply, constant, maximum, minimum, select

_LN2, _LOG2_E = math.log(2), 1 / math.log(2)
# ln 2 in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_PARTS = {F32: (0.693359375, -2.1219444005469058e-4), F64: (0.6931471803691238, 1.9082149292705877e-10)}
# Enough terms of each Taylor series that the first one left out is below half an ulp.
_EXP_TERMS = {F32: 7, F64: 13}
_LOG_TERMS = {F32: 5, F64: 11}
_ERF_TERMS = {F32: 10, F64: 18}
# A pivot c, and a Chebyshev fit to (x + c) exp(x²/2) Φ(-x) in powers of (x - c) / (x + c). It holds
# from x = 0 until Φ(-x) underflows, with a relative error of 2e-8 in f32 and 4e-16 in f64.
_NORMAL_TAIL = {
    F32: (4.0, (
        0.75528513851, -0.60789660607, 0.38713667979, -0.1865230059, 0.060406469748, -7.5272129117e-3,
        -3.5235740564e-3, 1.5693136451e-3, 1.9480185114e-4, -1.2298315701e-4,
    )),
    F64: (5.0, (
        0.7691930497500629, -0.6653825028900531, 0.495305615969997, -0.313533156671641,
        0.16502036616937343, -0.06911863869712301, 0.020795066820094334, -2.993376883613333e-3,
        -7.978696113208544e-4, 5.448998108227089e-4, -5.937440617755696e-5, -4.976565041874776e-5,
        1.6676129498416067e-5, 3.9871651229775396e-6, -2.757029083229564e-6, -3.440325800941884e-7,
        4.151939755132271e-7, 4.5359556863040614e-8, -5.12176335203692e-8, -7.389204600141193e-9,
        2.352082405665796e-9,
    )),
}  # fmt: skip


def polynomial(w: KernelWriter, x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = w.multiply_add(total, x, coefficient)
    return w.let("series", total)


def _clamp(w: KernelWriter, x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    x = w.let("floored", select(x < low, low, x))
    return w.let("clamped", select(x > high, high, x))


def nearest(w: KernelWriter, x: Value) -> tuple[Value, Value]:
    """The nearest whole number, as a float and as an integer. Adding a large constant does the rounding."""
    dtype, integer = x.dtype, SIGNED[x.dtype.bits]
    shifter = constant(1.5 * 2**dtype.fraction_bits, dtype)
    shifted = w.let("shifted", x + shifter)
    power = w.let("power", shifted.bitcast(integer) - shifter.bitcast(integer))
    # A shader compiler would cancel the constant.
    return w.let("whole", power.cast(dtype) if w.target.reassociates else shifted - shifter), power


def _two_to_the(power: Value) -> Value:
    dtype = F32 if power.dtype.bits == 32 else F64
    return ((power + dtype.exponent_bias) << dtype.fraction_bits).bitcast(dtype)


def _exp_parts(w: KernelWriter, x: Value) -> tuple[Value, Value]:
    """n and q such that exp(x) = 2**n * (1 + q)."""
    whole, power = nearest(w, x * _LOG2_E)
    high, low = _LN2_PARTS[x.dtype]
    rough = w.multiply_add(whole, -high, x)
    if w.target.reassociates:  # A clamp that never acts keeps a shader compiler from adding the parts first.
        rough = _clamp(w, w.let("rough", rough), -1, 1)
    rest = w.let("rest", w.multiply_add(whole, -low, rough))
    series = polynomial(w, rest, [1 / math.factorial(n) for n in range(2, _EXP_TERMS[x.dtype] + 1)])
    return power, w.multiply_add(rest * rest, series, rest)


def exp2(w: KernelWriter, x: Value) -> Value:
    """2**x, or zero where that is subnormal."""
    if w.target.fast_functions and x.dtype is F32:
        return apply("fast_exp2", x)
    x = _clamp(w, w.let("exponent", x), -x.dtype.exponent_bias, x.dtype.exponent_bias + 1)
    whole, power = nearest(w, x)
    terms = [_LN2**n / math.factorial(n) for n in range(_EXP_TERMS[x.dtype] + 1)]
    return polynomial(w, w.let("rest", x - whole), terms) * _two_to_the(power)


def _divide(w: KernelWriter, x: Value | float, y: Value) -> Value:
    """x / y within 2 ulp, for y of at least 1."""
    return x * apply("fast_reciprocal", y) if w.target.fast_functions and y.dtype is F32 else x / y


def with_sign_of(magnitude: Value, x: Value) -> Value:
    bits = UNSIGNED[x.dtype.bits]
    return (magnitude.bitcast(bits) | x.bitcast(bits) & 1 << (bits.bits - 1)).bitcast(x.dtype)


def _exp_reach(x: Value) -> float:
    """Beyond this on either side, exp(x) rounds to zero or to infinity."""
    return (x.dtype.exponent_bias + x.dtype.fraction_bits + 2) * _LN2


def _exp_of_parts(w: KernelWriter, power: Value, excess: Value) -> Value:
    # Scaling in two halves overflows to infinity, and underflows gradually, by itself.
    half = w.let("half", power >> 1)
    return (excess + 1) * _two_to_the(half) * _two_to_the(power - half)


def _expm1_of_parts(w: KernelWriter, power: Value, excess: Value) -> Value:
    """Without cancellation, for a power that is a normal number's."""
    scale = w.let("scale", _two_to_the(power))
    return w.let("grown", w.multiply_add(excess, scale, scale - 1))


def exp(w: KernelWriter, x: Value) -> Value:
    return _exp_of_parts(w, *_exp_parts(w, _clamp(w, x, -_exp_reach(x), _exp_reach(x))))


def expm1(w: KernelWriter, x: Value) -> Value:
    power, excess = _exp_parts(w, _clamp(w, x, -40, _exp_reach(x)))
    excess = w.let("excess", excess)
    # Past 40, the one is below half an ulp. Near zero, a shader compiler might add it and take it off again.
    moderate = select(power.equals(0), excess, _expm1_of_parts(w, power, excess))
    return with_sign_of(select(x > 40, _exp_of_parts(w, power, excess), moderate), x)


def tanh(w: KernelWriter, x: Value) -> Value:
    # e / (e + 2) with e = exp(2|x|) - 1.
    grown = _expm1_of_parts(w, *_exp_parts(w, _clamp(w, w.let("twice", abs(x) * 2), 0, 40)))
    return with_sign_of(select(abs(x) > 20, 1, grown / (grown + 2)), x)


def sigmoid(w: KernelWriter, x: Value) -> Value:
    return _divide(w, 1.0, 1 + exp2(w, x * -_LOG2_E))


def silu(w: KernelWriter, x: Value) -> Value:
    return _divide(w, x, 1 + exp2(w, x * -_LOG2_E))


def gelu_tanh(w: KernelWriter, x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its accuracy in the negative tail.
    slope = -2 * math.sqrt(2 / math.pi) * _LOG2_E
    return _divide(w, x, 1 + exp2(w, x * w.multiply_add(x * x, slope * 0.044715, slope)))


def _bell(w: KernelWriter, x: Value) -> Value:
    """exp(-x²/2)."""
    return exp2(w, x * x * (-_LOG2_E / 2))


def normal_pdf(w: KernelWriter, x: Value) -> Value:
    """Beside `normal_cdf`, a compiler finds that it has the exponential already."""
    return _bell(w, x) * (1 / math.sqrt(2 * math.pi))


def _normal_tail(w: KernelWriter, x: Value) -> Value:
    """Φ(-|x|)."""
    pivot, fit = _NORMAL_TAIL[x.dtype]
    inverse = w.let("inverse", _divide(w, 1.0, abs(x) + pivot))
    series = polynomial(w, w.let("mapped", w.multiply_add(inverse, -2 * pivot, 1)), fit)
    return w.let("tail", series * inverse * _bell(w, x))


def normal_cdf(w: KernelWriter, x: Value) -> Value:
    tail = _normal_tail(w, x)
    return select(x < 0, tail, 1 - tail)


def gelu(w: KernelWriter, x: Value) -> Value:
    return x * normal_cdf(w, x)


def erf(w: KernelWriter, x: Value) -> Value:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(_ERF_TERMS[x.dtype])]
    near = abs(x) * polynomial(w, w.let("square", x * x), terms)
    far = w.multiply_add(_normal_tail(w, w.let("deviations", x * math.sqrt(2))), -2, 1)
    return with_sign_of(select(abs(x) < 1, near, far), x)


def log(w: KernelWriter, x: Value, excess: Value | None = None) -> Value:
    """`excess` is x - 1, where the caller knows that to more digits than x holds."""
    dtype, integer, shift = x.dtype, SIGNED[x.dtype.bits], x.dtype.fraction_bits
    subnormal = w.let("subnormal", x < 2.0 ** (1 - dtype.exponent_bias))
    bits = w.let("bits", select(subnormal, x * 2.0**shift, x).bitcast(integer))
    # x = 2**power * mantissa, with the mantissa between √½ and √2.
    power = w.let("power", (bits - constant(math.sqrt(0.5), dtype).bitcast(integer)) >> shift)
    mantissa = w.let("mantissa", (bits - (power << shift)).bitcast(dtype))
    if excess is None:
        ratio = w.let("ratio", (mantissa - 1) / (mantissa + 1))
    else:
        excess = w.let("excess", select(power.equals(0), excess, mantissa - 1))
        ratio = w.let("ratio", excess / (excess + 2))
    series = polynomial(w, w.let("square", ratio * ratio), [2 / (2 * n + 1) for n in range(_LOG_TERMS[dtype])])
    whole = w.let("whole", select(subnormal, power - shift, power).cast(dtype))
    high, low = _LN2_PARTS[dtype]
    regular = w.multiply_add(whole, high, w.multiply_add(ratio, series, whole * low))
    return select((x > 0) & (x < math.inf), regular, select(x.equals(0), -math.inf, select(x < 0, math.nan, x)))


def log1p(w: KernelWriter, x: Value) -> Value:
    is_tiny = abs(x) < 2.0 ** -(x.dtype.fraction_bits + 1)  # The series halves x, which could underflow.
    return select(is_tiny, x, log(w, w.let("successor", x + 1), x))


def softplus(w: KernelWriter, x: Value) -> Value:
    return select(x > 0, x, 0) + log1p(w, w.let("decay", exp(w, w.let("negative", -abs(x)))))


def power(w: KernelWriter, x: Value, y: Value) -> Value:
    """C's pow. The logarithm is taken in f64 if there is one, because the exponential magnifies its error."""
    wide = w.let("magnitude", abs(x).cast(F64 if w.target.has_f64 else F32))
    magnitude = w.let("magnitude", exp(w, w.let("exponent", log(w, wide) * y.cast(wide.dtype))).cast(x.dtype))
    whole = w.let("whole", apply("floor", y).equals(y))
    odd = whole & apply("floor", y * 0.5).differs(y * 0.5)
    signed = select(odd, with_sign_of(magnitude, x), magnitude)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return select(is_one, 1, select((x < 0) & (x > -math.inf) & ~whole, math.nan, signed))


def _remainder_by_long_division(w: KernelWriter, x: Value, y: Value) -> Value:
    """C's fmod in f32, which is exact. A shader's % is x - y * trunc(x / y), which is not. Subnormals count as 0."""
    x_bits, y_bits = (w.let("bits", each.bitcast(I32) & 0x7FFFFFFF) for each in (x, y))
    dividend, divisor = (w.let("significand", (bits & 0x7FFFFF | 0x800000).cast(U32)) for bits in (x_bits, y_bits))
    gap = w.let("exponent_gap", (x_bits >> 23) - (y_bits >> 23))
    widest_gap = w.let("widest_gap", reduce(maximum, (gap[lane] for lane in range(gap.lanes))))
    rest = w.variable("rest", dividend % divisor)
    with w.loop("shifted", 0, widest_gap, 8) as shifted:
        w.assign(rest, (rest << minimum(maximum(gap - shifted, 0), 8).cast(U32)) % divisor)
    # `rest` counts in units of y's last place. Adding to its exponent cannot be regrouped, as a product could.
    scaled = w.let("scaled", rest.cast(F32).bitcast(I32) + ((y_bits >> 23) - 150 << 23))
    bits = select(x_bits < y_bits, x_bits, select(rest.equals(0) | (scaled < 0), 0, scaled))
    is_undefined = (x_bits >= 0x7F800000) | (y_bits > 0x7F800000) | (y_bits < 0x800000)
    return with_sign_of(select(is_undefined, 0x7FC00000, bits).bitcast(F32), x)


def floor_divmod(w: KernelWriter, x: Value, y: Value) -> tuple[Value, Value]:
    """Python's `//` and `%`, with NumPy's answers for a zero divisor."""
    if x.dtype.is_integer:
        # The machine traps on a zero divisor, and on the least integer over -1.
        traps = y.equals(0) | y.equals(-1) if x.dtype.kind == "int" else y.equals(0)
        divisor = w.let("divisor", select(traps, 1, y))
        # Vulkan leaves the remainder of negative integers undefined, but not their quotient.
        rest = w.let("rest", x - x // divisor * divisor)
    else:
        rest = w.let("rest", _remainder_by_long_division(w, x, y) if w.target.reassociates else x % y)
    step_down = w.let("step_down", rest.differs(0) & ((rest < 0) ^ (y < 0)))
    if x.dtype.is_float:
        quotient = select(y.equals(0), x / y, apply("round", (x - rest) / y))
        rest = w.let("rest", select(rest.equals(0), with_sign_of(abs(rest), y), rest))
    else:
        quotient = select(divisor.equals(y), x // divisor, x * y)
    return quotient - step_down.cast(x.dtype), select(step_down, rest + y, rest)
