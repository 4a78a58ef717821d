"""Each function of an epilogue over its whole range, against formulas that share nothing with it."""

import itertools
import math
import operator

import numpy as np
import pytest
from support import BF16, BOOL, F16, F32, F64, I8, I64, assert_equal, elementwise, require, wide

import tilewright as tw

SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[F32, F64], ids=str)
def dtype(request, device):
    require(device, request.param)
    return request.param


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def whole_range(dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    any_bits = np.frombuffer(random.bytes(8000 * dtype.itemsize), dtype)
    edges = np.array([limits.max, limits.tiny, limits.smallest_subnormal, 45, 1000, 13.24, 11], F64)
    thresholds = np.log(edges[:3, None]) + np.linspace(-1, 1, 200)
    spans = [random.uniform(-reach, reach, 4000) for reach in (0.01, 1, 6, 40, 110, 750)]
    parts = [any_bits, edges, -edges, thresholds.ravel(), *spans, 1 + spans[0], SPECIAL]
    return np.concatenate([np.asarray(part).astype(dtype) for part in parts])


def logistic(x):
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def cubic(x):
    return 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


# The function, its formula, and how much that magnifies a relative error in x, where that is allowed for.
FUNCTIONS = {
    "exp": (tw.exp, np.exp, None),
    "log": (tw.log, np.log, None),
    "sqrt": (tw.sqrt, np.sqrt, None),
    "tanh": (tw.tanh, np.tanh, None),
    "sigmoid": (tw.sigmoid, logistic, abs),
    "silu": (tw.silu, lambda x: x * logistic(x), abs),
    "gelu": (tw.gelu, lambda x: x / 2 * np.vectorize(math.erfc)(-x * math.sqrt(0.5)), np.square),
    "gelu_tanh": (lambda x: tw.gelu(x, "tanh"), lambda x: x * logistic(cubic(x)), lambda x: 2 * abs(cubic(x))),
}


def assert_within(result, expected, tolerance, x):
    """Where `expected` rounds to NaN or an infinity, the result must be just that."""
    rounded, result = wide(expected.astype(result.dtype)), wide(result)
    same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
    wrong = ~(same | (np.isfinite(rounded) & (abs(result - expected) <= tolerance)))
    assert not wrong.any(), f"{x[wrong][:5]} give {result[wrong][:5]}, not {expected[wrong][:5]}"


def assert_accurate(name, result, x):
    _, formula, conditioning = FUNCTIONS[name]
    limits, x = np.finfo(result.dtype), wide(x)
    expected, ulps, floor = formula(x), 3, float(limits.smallest_subnormal)
    if conditioning:  # These may also flush a subnormal intermediate result.
        ulps, floor = 8 + 2 * conditioning(x.clip(-1000, 0)), 4 * float(limits.tiny) * abs(x).clip(1, 1000)
    assert_within(result, expected, ulps * float(limits.eps) * abs(expected) + floor, x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_over_the_whole_range(device, dtype, name):
    x = whole_range(dtype)
    assert_accurate(name, elementwise(FUNCTIONS[name][0], x, device=device), x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_work_on_numpy_arrays_and_numbers(name):
    function, formula, _ = FUNCTIONS[name]
    for dtype in (F32, F64):
        assert_accurate(name, function(whole_range(dtype)), whole_range(dtype))
    assert [function(np.ones(3, each)).dtype for each in (F16, BF16, F32)] == [F16, BF16, F32]
    assert function(2) == pytest.approx(float(formula(np.float64(2))))


def test_activations_do_not_overflow(device):
    x = np.float32([45, -45, 1000, -1000, -13.24, 11])
    tanh, *gelus = elementwise(lambda x: (tw.tanh(x), tw.gelu(x), tw.gelu(x, "tanh")), x, device=device)
    assert_equal(tanh, np.sign(x))
    for gelu in gelus:
        np.testing.assert_allclose(gelu, np.maximum(x, 0), rtol=1e-6, atol=1e-30)


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def assert_all_equal(functions, formulas, arrays, device, **options):
    results = elementwise(lambda *xs: tuple(each(*xs) for each in functions), *arrays, device=device, **options)
    for result, formula in zip(results, formulas, strict=True):
        assert_equal(result, formula(*arrays))


ORDINARY = [*SPECIAL, 0.5, -0.5, 1.5, 2, -2, 2.5, -2.5, 3, -3, 0.1, -7.3, 1000.5, 1e-30, -1e30]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def test_selection_and_rounding(device, dtype):
    cases = [
        (tw.maximum, np.maximum),
        (tw.minimum, np.minimum),
        (lambda x, _: tw.relu(x), lambda x, _: np.maximum(x, 0)),
        (lambda x, _: tw.leaky_relu(x), lambda x, _: np.where(x < 0, x * 0.01, x)),
        (lambda x, y: tw.leaky_relu(x, y), lambda x, y: np.where(x < 0, x * y, x)),
        (lambda x, y: tw.clip(x, -2, y), lambda x, y: np.clip(x, -2, y)),
        (lambda x, _: tw.clip(x, high=1.5), lambda x, _: np.minimum(x, 1.5)),
        (lambda x, y: tw.where(x, y, 5), lambda x, y: np.where(x, y, 5)),
        (lambda x, _: tw.round(x), lambda x, _: np.rint(x)),
    ]
    arrays = pairs(ORDINARY, dtype)
    assert_all_equal(*zip(*cases, strict=True), arrays, device)
    for function, formula in cases:
        assert_equal(function(*arrays), formula(*arrays))


def test_float_arithmetic_is_numpys_to_the_bit(device, dtype):
    functions = [operator.add, operator.sub, operator.mul, operator.truediv, *COMPARISONS]
    functions += [lambda x, y: 3 / x - abs(y), lambda x, y: -x * +y + 0.1, lambda x, y: (1 - x) * (y > 0)]
    assert_all_equal(functions, functions, pairs(ORDINARY, dtype), device)


def test_float_floor_division_and_remainder(device, dtype):
    functions = [operator.floordiv, operator.mod, lambda x, _: 7 % x, lambda x, _: x // 2]
    assert_all_equal(functions, functions, pairs(ORDINARY[:-2], dtype), device)


def test_zeros_keep_their_sign(device, dtype):
    functions = [operator.neg, abs, np.tanh, np.sqrt, np.rint, lambda x: x % 2, lambda x: x % -2]
    x = np.array([0.0, -0.0, 0.25, -0.25, 4, -4], dtype)
    results = elementwise(lambda x: tuple(each(x) for each in functions), x, device=device)
    for result, function in zip(results, functions, strict=True):
        zero = function(x) == 0
        assert_equal(np.signbit(result[zero]), np.signbit(function(x)[zero]))


def test_powers(device, dtype):
    random = np.random.default_rng(0).uniform([[0], [-25]], [[30], [25]], (2, 2000)).astype(dtype)
    x, y = np.concatenate([pairs(ORDINARY, dtype), random], axis=1)
    expected, limits = np.power(wide(x), wide(y)), np.finfo(dtype)
    ulps = 2 + (dtype == F64) * 2 * np.nan_to_num(abs(np.log(abs(expected))), posinf=0)
    tolerance = ulps * float(limits.eps) * abs(expected) + float(limits.smallest_subnormal)
    assert_within(elementwise(operator.pow, x, y, device=device), expected, tolerance, np.stack([x, y], 1))


def test_constant_powers(device, dtype):
    x, powers = np.array(ORDINARY, dtype), [0, 1, 2, 3, 7.0, -1, -2, 0.5, 1.5]
    *results, reflected = elementwise(lambda x: (*(x**power for power in powers), 2**x), x, device=device)
    for result, expected in zip([*results, reflected], [*(x**power for power in powers), 2**x], strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6 if dtype == F32 else 1e-13)


def test_integer_arithmetic_is_numpys(device):
    require(device, I64)
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, *COMPARISONS]
    functions += [operator.and_, operator.or_, operator.xor, np.maximum, np.minimum]
    functions += [lambda x, y: abs(x) + ~y, lambda x, y: -(x**3) + 5 % y]
    values = [0, 1, -1, 2, -2, 7, -7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
    assert_all_equal(functions, functions, pairs(values, I64), device)


def test_logic(device):
    functions = [operator.and_, operator.or_, operator.xor, operator.eq, lambda x, y: ~x & True]
    assert_all_equal(functions, functions, pairs([False, True], BOOL), device, dtype=F32)


def test_integers_enter_float_functions(device):
    x = np.arange(-9, 10, dtype=I8)
    results = elementwise(lambda x: (x / 2, x**-1, x**2.0, tw.tanh(x)), x, device=device)
    for result, expected in zip(results, [x / 2, 1 / x, x**2.0, np.tanh(x / 1)], strict=True):
        assert result.dtype == F32
        np.testing.assert_allclose(result, expected, rtol=1e-6)
