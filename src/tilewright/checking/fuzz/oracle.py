"""A case's data, and the verdict on its results.

On small integers NumPy gives the exact answer from the arrays as the caller sees them. Nothing of the call's own path,
not even its tracing or its reading of strides, has a part in that.
"""

from collections.abc import Callable
from math import isqrt, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.checking.fuzz.case import Arithmetic, Case, Placed
from tilewright.checking.fuzz.groups import GroupedOracle, lookup_values
from tilewright.checking.fuzz.rng import Rng
from tilewright.checking.guards import poison
from tilewright.compiler.ir.types import BF16, BOOL, F16, F32, as_dtype
from tilewright.gemm.epilogue import host
from tilewright.gemm.epilogue.expression import PRODUCT, TILEWRIGHT, parse
from tilewright.gemm.epilogue.formula import flattened

_Multiply = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]

_SMALL = 3
_EXACT_IN_F16, _EXACT_IN_EPILOGUES, _SAFE_IN_I32 = 1 << 11, 1 << 18, 1 << 26
"""The largest accumulators. The last two leave bits for an epilogue's multipliers and fractions."""
_EXACT_IN_F32 = 1 << 24
_FINEST_FRACTION = 1 / 8
"""Of any element: half from `alpha` or `beta`, and a quarter from an epilogue."""
_INT8_LIMIT = 127


def make_values(case: Case, array: Placed) -> NDArray[Any]:
    if case.groups and array in case.groups.lookups:
        return lookup_values(case, array)
    values, is_a = _drawn_values(case, array), array is case.multiplied[0]
    if not case.groups or array not in case.multiplied or array.may_overlap:
        return values
    is_shuffled = is_a and case.groups.rows and not case.groups.cut_k
    return values if is_shuffled else GroupedOracle(case).with_poison(values, is_a)


def _drawn_values(case: Case, array: Placed) -> NDArray[Any]:
    arithmetic, dtype, is_multiplied = case.arithmetic, array.dtype, array in case.multiplied
    unread = arithmetic.alpha == 0 if is_multiplied else array.name == "c" and arithmetic.beta == 0
    if unread or array in case.outs:
        return poison(array.shape, dtype.numpy)
    rng = Rng(case.seed, "data", case.index, array.name)
    if dtype.is_float and not arithmetic.whole:
        # Accumulators of about 1 reach the bends of an activation.
        scale = 2 / sqrt(sqrt(max(case.sizes.k, 1))) if is_multiplied else 1
        return np.asarray(rng.reals(array.shape) * scale, dtype.numpy)
    if is_multiplied and arithmetic.precision == "int8":  # Every group's scale is then 1, so quantising is exact.
        return np.asarray(rng.integers(array.shape, -1, 1) * _INT8_LIMIT, dtype.numpy)
    largest = _largest_input(case) if is_multiplied else _SMALL
    low, high = dtype.limits if dtype.is_integer else (-largest, largest)
    low, high = (0, 1) if dtype is BOOL else (max(low, -largest), min(high, largest))
    return rng.integers(array.shape, low, high).astype(dtype.numpy)


def _largest_input(case: Case) -> int:
    """Integers among real data are as large as they safely can be, since only then do signs and saturation show."""
    arithmetic = case.arithmetic
    limit = _EXACT_IN_EPILOGUES if arithmetic.whole else _SAFE_IN_I32
    limit = isqrt(limit) if arithmetic.activation else limit
    limit = min(limit, _EXACT_IN_F16) if arithmetic.acc is F16 else limit
    largest = max(1, isqrt(limit // max(case.sizes.k, 1)))
    return min(largest, _SMALL) if arithmetic.whole else largest


def exact_answers(case: Case, inputs: dict[str, Any]) -> list[NDArray[Any]] | None:
    """In f64. None if a correct kernel might round on the way to them, and NaN where it might in a reduction."""
    arithmetic = case.arithmetic
    if not arithmetic.whole:
        return None
    wide = {each.name: inputs[each.name].astype(np.float64) for each in (*case.multiplied, *case.operands)}
    a, *bs = (wide[each.name] if arithmetic.alpha else np.zeros(each.shape) for each in case.multiplied)
    grouped = GroupedOracle(case) if case.groups else None
    if grouped:
        a = a[inputs["rows"].clip(0, len(a) - 1)] if "rows" in inputs else a
        wide |= {each.name: grouped.operand(wide[each.name]) for each in case.operands}
    multiply: _Multiply = grouped.multiply if grouped else np.matmul
    if arithmetic.packed and not _stay_exact(arithmetic, a, bs, multiply):
        return None
    value = multiply(a, bs[0])
    if arithmetic.activation:
        value = parse(arithmetic.activation)(value) * multiply(a, bs[1])
    if np.abs(value).max(initial=0) > _EXACT_IN_EPILOGUES:
        return None
    value = arithmetic.alpha * value
    if arithmetic.beta:
        value = value + arithmetic.beta * wide["c"]
    epilogue = parse(arithmetic.epilogue or PRODUCT)
    answers = epilogue.apply(_EXACTLY, value, *(wide[name] for name in epilogue.operands))
    return [grouped.result(each) if grouped else np.asarray(each) for each in flattened(answers)]


def _exact_sum(x: Any, **settings: Any) -> Any:
    is_exact = TILEWRIGHT["sum"](np.abs(x), **settings) <= _EXACT_IN_F32 * _FINEST_FRACTION
    return np.where(is_exact, TILEWRIGHT["sum"](x, **settings), np.nan)


_EXACTLY = {
    **TILEWRIGHT,
    "sum": _exact_sum,
    "logsumexp": lambda x, **settings: TILEWRIGHT["sum"](x, **settings) * np.nan,
}


def _stay_exact(arithmetic: Arithmetic, a: NDArray[Any], bs: list[NDArray[Any]], multiply: _Multiply) -> bool:
    """Whether every way that a kernel may take through a quantised product is free of rounding."""
    if arithmetic.precision == "fp8" or (arithmetic.precision, arithmetic.packed) == ("int8", "ab"):
        return False
    if any(not np.array_equal(np.rint(x).astype(F32.numpy).astype(BF16.numpy), x, equal_nan=True) for x in (a, *bs)):
        return False
    # It may sum the codes and the zero points apart.
    return all(2 * multiply(np.abs(a), np.abs(b)).max(initial=0) <= _EXACT_IN_F32 for b in bs)


def difference(result: NDArray[Any], answer: NDArray[Any]) -> str | None:
    """How a result differs from the answer once that is rounded to its type."""
    expected = host.cast(answer, as_dtype(result.dtype, "result"))
    with np.errstate(invalid="ignore"):
        wrong = (result != expected) & ((result == result) | (expected == expected)) & (answer == answer)
    if not wrong.any():
        return None
    at = np.unravel_index(np.argmax(wrong), wrong.shape)
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements are wrong; "
        f"[{', '.join(map(str, at))}] is {float(result[at]):.9g} and should be {float(expected[at]):.9g}"
    )
