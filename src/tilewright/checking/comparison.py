"""Compares stored results with the intervals in which their values must lie."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.types import DType
from tilewright.gemm.epilogue import host
from tilewright.gemm.epilogue.bounds import Bounded, tiniest, unit_roundoff

_LOOSE = 0.01
"""A bound above this share of the answer cannot tell a small mistake from rounding."""
_NEGLIGIBLE = 1e-30
"""Even an answer of exactly zero is allowed an underflow, which is no reason to call its bound loose."""


class Types(NamedTuple):
    """A result's type, and the type of the same kind that the call asked for."""

    actual: DType
    wanted: DType

    @property
    def is_narrower(self) -> bool:
        """Whether the result's type lacks some values of the other."""
        actual, wanted = self
        if wanted.is_float:
            return actual.fraction_bits < wanted.fraction_bits or actual.exponent_bias < wanted.exponent_bias
        return not np.can_cast(wanted.numpy, actual.numpy)


class Finding(NamedTuple):
    """The verdict on some elements of one result."""

    severity: float
    """The worst element's error, as a fraction of its tolerance."""
    worst: str
    totals: tuple[float, ...]
    result: int = 0
    at: Sequence[int] = ()
    """The worst element's index."""
    group: str = ""
    """In a grouped product, the group that it is in."""


class Comparison(NamedTuple):
    got: NDArray[Any]
    value: NDArray[Any]
    error: NDArray[Any]
    bound: NDArray[Any]
    """The error that the arithmetic may make. It is infinite where NaN may stand for a number."""
    tolerance: NDArray[Any]
    """That, and the rounding to the result's type."""
    severity: NDArray[Any]
    """The error over the tolerance. Above 1 is wrong."""

    def finding(self, counted: Any) -> tuple[Finding, tuple[Any, ...]]:
        """And where the worst element is."""
        at = np.unravel_index(np.argmax(self.severity), self.got.shape)
        worst = f"is {self.got[at].item():.9g} and should be {self.value[at].item():.9g} ± {self.tolerance[at]:.3g}"
        return Finding(float(self.severity[at]), worst, self.totals(counted)), at

    def totals(self, counted: Any) -> tuple[Any, ...]:
        """How many elements are wrong, loosely bounded and counted; and the squared norms of error and answer."""
        counted = np.broadcast_to(counted, self.got.shape)
        wrong = counted & (self.severity > 1)
        finite = counted & np.isfinite(self.error) | wrong
        errors, answers = (float(np.square(x, dtype=np.float64).sum(where=finite)) for x in (self.error, self.value))
        # An answer that is near zero by chance is judged as closely as its neighbours are.
        typical = max(math.sqrt(answers / max(1, int(np.count_nonzero(finite)))), _NEGLIGIBLE)
        loose = counted & (self.bound > _LOOSE * typical) & (self.bound > _LOOSE * np.abs(self.value))
        return *(int(np.count_nonzero(each)) for each in (wrong, loose, counted)), errors, answers


def compare(got: NDArray[Any], answer: Bounded, types: Types, max_strays: int | None = None) -> Comparison:
    answer, dtype = Bounded(*(np.broadcast_to(each, got.shape) for each in answer)), types.actual
    value, low, high = (each.astype(np.float64, copy=False) for each in answer[:3])
    error, bound = np.abs(got.astype(np.float64) - value), np.maximum(high - value, value - low)
    tolerance = bound + (unit_roundoff(dtype) * (np.abs(value) + bound) + tiniest(dtype) if dtype.is_float else 0.5)
    severity = error / tolerance
    # What failed, and what f64 cannot judge, may yet be the rounding of some permitted value.
    doubtful = ~(severity <= 1) | ~np.isfinite(tolerance) | (not dtype.is_float)
    if doubtful.any():
        # A type that nobody asked for is no excuse to overflow or to saturate.
        limiting = types.wanted if types.is_narrower else dtype
        permitted = Bounded(*(each[doubtful] for each in answer))
        right = _is_rounding(got[doubtful], permitted, limiting, got.size // 2 if max_strays is None else max_strays)
        known = np.nan_to_num(severity[doubtful], nan=np.inf, posinf=np.inf)
        severity[doubtful] = np.where(right, np.where(known <= 1, known, 0), np.maximum(known, 1.001))
        bound[answer.may_be_nan & np.isnan(got) & np.isfinite(value)] = np.inf
    return Comparison(got, answer.value, error, bound, tolerance, severity)


def compare_with_zero(got: NDArray[Any]) -> tuple[Finding, tuple[Any, ...]]:
    """As `Comparison.finding`, for elements that no arithmetic has made, so that even an underflow is wrong."""
    wrong = got != 0
    at = np.unravel_index(np.argmax(wrong), got.shape)
    errors = float(np.square(got[wrong].astype(np.float64)).sum())
    worst = f"is {got[at].item():.9g} and should be exactly 0"
    return Finding(math.inf if wrong[at] else 0, worst, (int(np.count_nonzero(wrong)), 0, got.size, errors, 0)), at


def _is_rounding(got: NDArray[Any], answer: Bounded, dtype: DType, max_strays: int) -> Any:
    """A stray is a NaN or an infinity for a finite answer. Rounding can cause one, but is no excuse for many."""
    exact, lowest, highest, nan = (host.cast(each, dtype) for each in (*answer[:3], np.nan))
    if not dtype.is_float:
        return (lowest <= got) & (got <= highest) | (got == exact) | answer.may_be_nan & (got == nan)
    got, exact, lowest, highest = (each.astype(np.float64) for each in (got, exact, lowest, highest))
    may_be_nan = answer.may_be_nan | np.isnan(exact) | np.isnan(lowest) | np.isnan(highest)
    # In e4m3 an end that overflows is NaN.
    lowest, highest = np.where(np.isnan(lowest), answer.low, lowest), np.where(np.isnan(highest), answer.high, highest)
    right = (lowest <= got) & (got <= highest) | (got == exact) | may_be_nan & np.isnan(got)
    strays = ~np.isfinite(got) & np.isfinite(exact)
    return right & ~strays if np.count_nonzero(strays) > max_strays else right
