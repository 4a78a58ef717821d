"""The error that a correct kernel may make in a sum of floats. docs/accuracy.md derives these bounds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.types import BF16, E4M3, E5M2, F16, F64, DType
from tilewright.compiler.isa.arithmetic import rounded_to_tf32
from tilewright.compiler.isa.nvidia import FP8_RULES, FP8_SUM_BITS
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.gemm.epilogue.bounds import tiniest, unit_roundoff

Floats: TypeAlias = NDArray[np.float64]
Chunk: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
"""A range of K of the row of A and of the column of B, for each of some elements: two [elements, K] arrays."""
Terms: TypeAlias = Callable[[slice], Chunk]

_GROSS, _GROSS_IN_F16 = 0.04, 0.1
"""An error of this share of a sum's size fails, even if rounding could cause it."""
_INPUT_ROUNDING = {"split": 2.0**-22, "tf32": 2.0**-10}
_FP8_STEPS = {89: 32, 90: 128}
"""By compute capability: how much of K the matrix cores add up before f32 takes over, where they keep few bits."""
_LANES = (1, 4, 16, 64, 256)
_CHUNK = 1 << 16
"""Terms of one sum that are held at a time."""


class SumBounds:
    """For the sums of one product on one device."""

    def __init__(self, acc: DType, k: int, precision: str, operands: Sequence[DType], target: Target) -> None:
        self._acc, self._k, self._precision = acc, k, precision
        self._unit = unit_roundoff(acc) * (2 if acc is F64 else 1)  # In f64 the reference rounds as well.
        self._gross = _GROSS_IN_F16 if acc is F16 else _GROSS
        flushes_bf16 = isinstance(target, CpuTarget) and target.flushes_bf16 and BF16 in operands
        # In f16, K underflows would excuse zeros for answers of an everyday size.
        self._underflow = (min(k, 8) if acc is F16 else k) * tiniest(acc, target.flushes_subnormals or flushes_bf16)
        # Matrix cores truncate, and 8-bit integers reach them too, as f16.
        is_narrow = any(each.is_narrow_float for each in operands) or all(each.size == 1 for each in operands)
        self._may_truncate = is_narrow or precision != "full"
        self._capability = capability = target.capability if isinstance(target, GpuTarget) else 0
        is_fp8 = ({*operands} <= {E4M3, E5M2} or (precision, capability) == ("fp8", 90)) and acc is not F64
        self._fp8_step = _FP8_STEPS.get(capability, 0) if is_fp8 else 0
        # A step's fp8 terms are each cut below the largest, and so are the sums that go in and come out: at most 4.
        fp8_error = (min(k, self._fp8_step) + 8) * 2.0**-FP8_SUM_BITS
        self._term_error = fp8_error if self._fp8_step else _INPUT_ROUNDING.get(precision, 0.0)

    def usual(self, sums: Floats, magnitudes: Floats) -> Floats:
        """Enough for terms that are in no particular order, or of one sign. `magnitudes` is |a| @ |b|."""
        k, size = self._k, np.abs(sums)
        magnitudes = np.minimum(magnitudes, np.finfo(np.float64).max)
        scattered = 2 * math.sqrt(k) * self._unit + self._term_error * min(1, 8 / math.sqrt(k + 1))
        systematic = (k + 2) / 2 * self._unit + self._term_error
        error: Floats = scattered * magnitudes + systematic * size
        np.minimum(error, self._gross * np.maximum(size, magnitudes / math.sqrt(k or 1)), out=error)
        np.add(error, self._underflow, out=error, where=magnitudes > 0)
        error[~np.isfinite(sums)] = 0
        return error

    def from_terms(self, terms: Terms, magnitudes: Floats) -> Floats:
        """Enough for terms in any order. It follows each element's partial sums, and so is too slow for them all."""

        def chunks() -> Iterator[Chunk]:
            return (terms(slice(start, start + _CHUNK)) for start in range(0, self._k, _CHUNK))

        walks = [_partial_sums(chunks(), lanes) for lanes in _LANES if lanes <= self._k]
        totals, largest = np.max(walks, axis=0)
        worst_case = self._unit * (1.5 if self._may_truncate else 1) * (totals + 8 * magnitudes)
        error = np.minimum(worst_case, self._gross * largest + 2 * self._drift(chunks()))
        error += np.abs(sum(self._input_errors(x, y) for x, y in chunks())).max(axis=0)
        return _finite_or_zero(np.minimum(error + self._underflow, self.cap(magnitudes)))

    def cap(self, magnitudes: Floats) -> Floats:
        """No order of the terms excuses more."""
        return self._gross * magnitudes + self._underflow

    def _drift(self, chunks: Iterator[Chunk]) -> Floats:
        """How far a sum taken in order strays from the exact one, beyond what random roundings explain."""
        exact = rounded = drift = squares = np.zeros((1, 1))
        for x, y in chunks:
            terms = _terms(x, y)
            exact = exact[:, -1:] + terms.cumsum(axis=1)
            terms[:, :1] += rounded[:, -1:]
            rounded = terms.cumsum(axis=1, dtype=self._acc.numpy)
            drift = np.maximum(drift, np.abs(rounded - exact).max(axis=1))
            squares = squares + np.square(exact).sum(axis=1)
        return _finite_or_zero(drift - 2 * self._unit * np.sqrt(squares)).clip(0).ravel()

    def _input_errors(self, x: NDArray[Any], y: NDArray[Any]) -> Any:
        """What matrix cores lose of these terms in tf32 or fp8, by each rule. Equal terms all lose the same."""
        if self._precision == "tf32":
            rounded = (_terms(rounded_to_tf32(x, ties), rounded_to_tf32(y, ties)) for ties in (False, True))
            return np.array([(each - _terms(x, y)).sum(axis=1) for each in rounded])
        if not self._fp8_step:
            return np.zeros((1, 1))
        left, right = _folded(x, self._fp8_step)[:, :, None, :], _folded(y, self._fp8_step)[:, :, :, None]
        steps = FP8_RULES[self._capability](left, right, np.zeros((*left.shape[:3], 1), np.float32))
        return (steps.sum(axis=(1, 2, 3), dtype=np.float64) - _terms(x, y).sum(axis=1))[None]


def _finite_or_zero(errors: Floats) -> Floats:
    """An overflow excuses no error."""
    return np.where(np.isfinite(errors), errors, 0)


def _terms(x: NDArray[Any], y: NDArray[Any]) -> Floats:
    return x.astype(np.float64) * y.astype(np.float64)


def _folded(rows: NDArray[Any], width: int) -> NDArray[Any]:
    """[elements, K] as [elements, steps, width], filled up with zeros."""
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % width))).reshape(len(rows), -1, width)


def _partial_sums(chunks: Iterator[Chunk], lanes: int) -> tuple[Floats, Floats]:
    """The total size of the partial sums that are rounded, and the size of the largest, when lanes take turns at K.

    An accumulator may have started at any earlier term, as in split-K. Both are scaled by √lanes, which
    covers kernels that have fewer lanes, or that give a lane several terms in a row.
    """
    now = highest = lowest = np.zeros((1, 1, lanes))
    total: Any = 0
    for x, y in chunks:
        now = now[:, -1:] + _folded(_terms(x, y), lanes).cumsum(axis=1)
        highest = np.maximum(highest[:, -1:], np.maximum.accumulate(now, axis=1))
        lowest = np.minimum(lowest[:, -1:], np.minimum.accumulate(now, axis=1))
        total += np.maximum(highest - now, now - lowest).sum(axis=(1, 2))
    return total * math.sqrt(lanes), (highest - lowest)[:, -1].mean(axis=1) * math.sqrt(lanes)
