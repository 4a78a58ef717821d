"""What matrix cores compute, to the bit where that is known. Each rule gives c + a @ b for stacks of matrices."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.types import as_dtype

Array: TypeAlias = NDArray[Any]
Rule: TypeAlias = Callable[[Array, Array, Array], Array]

_NO_EXPONENT = -10_000
_TF32_BITS = 10


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    total = x + y
    part = total - x
    return total, (x - (total - part)) + (y - part)


def _sum_to_odd(x: Array, y: Array) -> Array:
    """x + y in f64, with what is lost kept as a sticky last bit, so that rounding again is harmless."""
    total, lost = _two_sum(x, y)
    nudged = (np.abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(nudged, np.nextafter(total, np.copysign(np.inf, lost)), total)


def _halves(x: Array) -> tuple[Array, Array]:
    spread = x * (2.0**27 + 1)
    high = spread - (spread - x)
    return high, x - high


def fused_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """x * y + z with one rounding. In f64 that holds unless the product nearly overflows or underflows."""
    if z.dtype != np.float64:
        product = x.astype(np.float64) * y
        total = product + z
        # Rounding twice matters only if the first lands on a tie of the second, which ends in 28 zeros.
        rounded: Array = total.astype(z.dtype)
        if np.count_nonzero((total.view(np.int64) & 0x0FFFFFFF == 0) & (total != rounded)):
            return _sum_to_odd(product, z.astype(np.float64)).astype(z.dtype)
        return rounded
    (x_high, x_low), (y_high, y_low), product = _halves(x), _halves(y), x * y
    product_lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, lost = _two_sum(z, product)
    correction = lost + product_lost
    if np.count_nonzero((correction.view(np.int64) << 14 == 0) & (lost != 0) & (product_lost != 0)):
        correction = _sum_to_odd(lost, product_lost)  # Only so short a number can make a tie.
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


def narrow_multiply_add(x: Array, y: Array, z: Array) -> Array:
    """x * y + z in f16 or bf16, with one rounding. NumPy reaches bf16 by way of f32, so that step rounds to odd too."""
    total = _sum_to_odd(x.astype(np.float64) * y.astype(np.float64), z.astype(np.float64))
    cut = _toward_zero(total, 23)
    sticky = np.isfinite(cut) & (cut != total)
    return np.asarray(cut.view(np.uint32) | sticky).view(np.float32).astype(z.dtype)


def chained(a: Array, b: Array, c: Array) -> Array:
    """One fused multiply-add after another, in the order of K."""
    for k in range(a.shape[-1]):
        c = fused_multiply_add(a[..., :, k, None], b[..., None, k, :], c)
    return c


def rounded_once(a: Array, b: Array, c: Array) -> Array:
    """Exact for integers, which wrap. For floats it is an ideal, from which a card may differ in the last bits."""
    total = np.matmul(a.astype(np.float64), b.astype(np.float64)) + c
    return np.asarray(total.astype(np.int64) if c.dtype.kind == "i" else total).astype(c.dtype)


def _exponents(x: Array) -> Array:
    """As encoded, so that a subnormal number has that of the least normal one."""
    exponents = np.maximum(np.frexp(x.astype(np.float64))[1] - 1, 1 - as_dtype(x.dtype, "x").exponent_bias)
    return np.where(x == 0, _NO_EXPONENT, exponents).astype(np.int16)


def _toward_zero(x: Array, fraction_bits: int) -> Array:
    near = x.astype(np.float32)
    overshot = (np.abs(near) > np.abs(x)) & (np.abs(x) < 2.0**128)
    return _with_fraction_bits(np.where(overshot, np.nextafter(near, np.float32(0)), near), fraction_bits)


def _with_fraction_bits(x: Array, count: int) -> Array:
    return np.asarray(x.view(np.uint32) >> (23 - count) << (23 - count)).view(np.float32)


def rounded_to_tf32(x: Array, ties_away: bool = False) -> Array:
    """To nearest. TMA gives a tie to the even neighbour."""
    bits, dropped = x.view(np.uint32), 23 - _TF32_BITS
    raised = (bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1 | ties_away)).view(np.float32)
    return np.where(np.isnan(x), np.float32(np.nan), _with_fraction_bits(raised, _TF32_BITS))


@dataclass(frozen=True)
class Aligned:
    """NVIDIA's rule, from Microsoft's MMA-Sim and the models of Khattak and Mikaitis.

    A block's exact products and the accumulator are cut to a fixed point, `fraction_bits` below the
    largest exponent among them, and added exactly. The total is then cut to f32, or rounded to f16.
    """

    block: int
    fraction_bits: int
    kept_bits: int = 23
    """The fraction bits of an f32 total."""

    def __call__(self, a: Array, b: Array, c: Array) -> Array:
        if a.dtype == np.float32:
            a, b = (_with_fraction_bits(each, _TF32_BITS) for each in (a, b))
        # With K ahead of both M and N, NumPy reduces whole matrices at a time.
        left, right = a.swapaxes(-1, -2)[..., :, :, None], b[..., :, None, :]
        for k in range(0, a.shape[-1], self.block):
            x, y = (np.ascontiguousarray(each[..., k : k + self.block, :, :]) for each in (left, right))
            largest = np.maximum((_exponents(x) + _exponents(y)).max(axis=-3), _exponents(c))
            scale = np.ldexp(1.0, self.fraction_bits - np.maximum(largest, -300))
            terms = x.astype(np.float64) * y.astype(np.float64)
            terms *= scale[..., None, :, :]
            total = (np.trunc(terms, out=terms).sum(axis=-3) + np.trunc(c * scale)) / scale + 0.0
            c = _toward_zero(total, self.kept_bits) if c.dtype == np.float32 else total.astype(c.dtype)
        return c
