"""Each function of an epilogue over its whole range, against formulas that share nothing with it."""

import itertools
import math
import operator

import numpy as np
import pytest
from support import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    WITHOUT_64_BITS,
    assert_equal,
    elementwise,
    normal,
    require,
    wide,
)

import tilewright as tw
from tilewright.compiler.ir.types import as_dtype
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator
from tilewright.gemm.epilogue.expression import parse
from tilewright.gemm.epilogue.formula import Epilogue
from tilewright.gemm.epilogue.trace import trace
from tilewright.runtimes.registry import get_device

SPECIAL = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[F32, F64], ids=str)
def dtype(request, device):
    require(device, request.param)
    return request.param


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


def is_ieee(device, dtype=F32):
    """WGSL may flush subnormals, reorder arithmetic and divide inexactly. OpenCL's f32 may do the first and last."""
    if device == "opencl" and dtype == F32:
        from pyopencl import device_fp_config as has

        wanted = has.DENORM | has.CORRECTLY_ROUNDED_DIVIDE_SQRT
        return get_device(device).native.device.single_fp_config & wanted == wanted
    return device != "webgpu"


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
    "expm1": (tw.expm1, np.expm1, None),
    "log1p": (tw.log1p, np.log1p, None),
    "rsqrt": (tw.rsqrt, lambda x: 1 / np.sqrt(x), None),
    "sin": (tw.sin, np.sin, None),
    "cos": (tw.cos, np.cos, None),
    "erf": (tw.erf, np.vectorize(math.erf), None),
    "softplus": (tw.softplus, lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), None),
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


def assert_accurate(name, result, x, ieee=True):
    _, formula, conditioning = FUNCTIONS[name]
    limits, x = np.finfo(result.dtype), wide(x)
    expected, ulps, floor = formula(x), 3, float(limits.smallest_subnormal)
    if not ieee:  # WGSL's own exp is good to 3 + 2|x| ulps, and its sqrt to about 5.
        ulps, floor = 3 + 2 * abs(x).clip(0, 1000) if name == "exp" else 5, float(limits.tiny)
    if conditioning:  # These may also flush a subnormal intermediate result.
        ulps, floor = 8 + 2 * conditioning(x.clip(-1000, 0)), 4 * float(limits.tiny) * abs(x).clip(1, 1000)
    assert_within(result, expected, ulps * float(limits.eps) * abs(expected) + floor, x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy_over_the_whole_range(device, dtype, name):
    x = whole_range(dtype)
    if not (ieee := is_ieee(device, dtype)):
        x = x[~(abs(x) < np.finfo(dtype).tiny) | (x == 0)]
    assert_accurate(name, elementwise(FUNCTIONS[name][0], x, device=device), x, ieee)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_work_on_numpy_arrays_and_numbers(name):
    function, formula, _ = FUNCTIONS[name]
    for dtype in (F32, F64):
        assert_accurate(name, function(whole_range(dtype)), whole_range(dtype))
    assert [function(np.ones(3, each)).dtype for each in (F16, BF16, F32)] == [F16, BF16, F32]
    assert function(2) == pytest.approx(float(formula(np.float64(2))))


def test_sine_and_cosine_beside_their_zeros(anywhere):
    """There the reduction cancels the most. No f32 is closer to a multiple of π/2 than the last one here."""
    x = np.append(np.arange(-6000, 6000) * np.pi / 2, [2**13, 2**20, 2**20 - 1, 16367173 * 2.0**72])
    for dtype in (F32, F64) if anywhere.target.has_f64 else (F32,):
        sine, cosine = elementwise(lambda x: (np.sin(x), np.cos(x)), x.astype(dtype), device=anywhere)
        assert_accurate("sin", sine, x.astype(dtype))
        assert_accurate("cos", cosine, x.astype(dtype))


def test_the_f64_that_is_closest_to_a_multiple_of_half_pi():
    """The answer is mpmath's, since NumPy's may be 8 ulps out."""
    cosine = elementwise(tw.cos, np.array([6381956970095103 * 2.0**797]), device="cpu")
    np.testing.assert_allclose(cosine, -4.687165924254628e-19, rtol=5e-16)


def pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def results_of(functions, arrays, device, **options):
    """From as few kernels as the device's limit on arrays allows."""
    most = getattr(get_device(device).target, "max_buffers", 256) - len(arrays) - 2
    for first in range(0, len(functions), most):
        group = functions[first : first + most]
        yield from elementwise(lambda *xs, fs=group: tuple(f(*xs) for f in fs), *arrays, device=device, **options)


def assert_all_equal(functions, formulas, arrays, device, **options):
    for result, formula in zip(results_of(functions, arrays, device, **options), formulas, strict=True):
        assert_equal(result, formula(*arrays))


ORDINARY = [*SPECIAL, 0.5, -0.5, 1.5, 2, -2, 2.5, -2.5, 3, -3, 0.1, -7.3, 1000.5, 1e-30, -1e30]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def test_selection_and_rounding(device, dtype):
    cases = [
        (tw.maximum, np.maximum),
        (tw.minimum, np.minimum),
        (lambda x, _: tw.relu(x), lambda x, _: np.maximum(x, 0)),
        (lambda x, _: tw.leaky_relu(x), lambda x, _: np.where(x <= 0, x * 0.01, x)),
        (lambda x, y: tw.leaky_relu(x, y), lambda x, y: np.where(x <= 0, x * y, x)),
        (lambda x, y: tw.clip(x, -2, y), lambda x, y: np.clip(x, -2, y)),
        (lambda x, _: tw.clip(x, high=1.5), lambda x, _: np.minimum(x, 1.5)),
        (lambda x, y: tw.where(x, y, 5), lambda x, y: np.where(x, y, 5)),
        (lambda x, _: tw.round(x), lambda x, _: np.rint(x)),
        (lambda x, _: tw.floor(x), lambda x, _: np.floor(x)),
        (lambda x, _: tw.ceil(x), lambda x, _: np.ceil(x)),
        (lambda x, _: tw.sign(x), lambda x, _: np.sign(x)),
        (lambda x, _: tw.isnan(x), lambda x, _: np.isnan(x)),
    ]
    arrays = pairs(ORDINARY, dtype)
    assert_all_equal(*zip(*cases, strict=True), arrays, device)
    for function, formula in cases:
        assert_equal(function(*arrays), formula(*arrays))


def test_comparisons(device, dtype):
    assert_all_equal(COMPARISONS, COMPARISONS, pairs(ORDINARY, dtype), device)


def test_float_arithmetic_is_numpys_to_the_bit(device, dtype):
    single = [operator.add, operator.sub, operator.mul, lambda x, _: np.square(x)]
    others = [operator.truediv, lambda x, y: 3 / x - abs(y), lambda x, y: -x * +y + 0.1, lambda x, y: (1 - x) * (y > 0)]
    x, y = pairs(ORDINARY, dtype)
    exact = single + others if is_ieee(device, dtype) else single
    assert_all_equal(exact, exact, (x, y), device)
    if exact is single:  # A division is good to 2.5 ulps, and the rest may be fused or reordered.
        sizes = [abs(x / y), abs(3 / x) + abs(y), abs(x * y) + 0.1, 1 + abs(x)]
        for result, function, size in zip(results_of(others, (x, y), device), others, sizes, strict=True):
            assert_within(result, function(x, y), 4 * np.finfo(dtype).eps * size, np.stack([x, y], 1))


def test_float_floor_division_and_remainder(device, dtype):
    functions = [operator.floordiv, operator.mod, lambda x, _: 7 % x, lambda x, _: x // 2]
    x, y = pairs(ORDINARY[:-2], dtype)
    assert_all_equal(functions, functions, (x, y), device)


def test_zeros_keep_their_sign(device, dtype):
    functions = [operator.neg, abs, np.tanh, np.sqrt, np.rint, lambda x: x % 2, lambda x: x % -2]
    functions += [np.sin, np.expm1, np.log1p, tw.erf, np.floor, np.ceil, np.sign]
    x = np.array([0.0, -0.0, 0.25, -0.25, 4, -4], dtype)
    for result, function in zip(results_of(functions, [x], device), functions, strict=True):
        zero = function(x) == 0
        assert_equal(np.signbit(result[zero]), np.signbit(function(x)[zero]))


def test_powers(device, dtype):
    random = np.random.default_rng(0).uniform([[0], [-25]], [[30], [25]], (2, 2000)).astype(dtype)
    x, y = np.concatenate([pairs(ORDINARY, dtype), random], axis=1)
    expected, limits = np.power(wide(x), wide(y)), np.finfo(dtype)
    # Without a wider type for the logarithm, the exponential magnifies its rounding.
    magnified = 2 if dtype == F64 else 0 if get_device(device).target.has_f64 else 4
    ulps = max(2, magnified) + magnified * np.nan_to_num(abs(np.log(abs(expected))), posinf=0)
    floor = limits.smallest_subnormal if is_ieee(device, dtype) else limits.tiny
    tolerance = ulps * float(limits.eps) * abs(expected) + float(floor)
    assert_within(elementwise(operator.pow, x, y, device=device), expected, tolerance, np.stack([x, y], 1))


def test_constant_powers(device, dtype):
    x, powers = np.array(ORDINARY, dtype), [0, 1, 2, 3, 7.0, -1, -2, 0.5, 1.5]
    *results, reflected = elementwise(lambda x: (*(x**power for power in powers), 2**x), x, device=device)
    for result, expected in zip([*results, reflected], [*(x**power for power in powers), 2**x], strict=True):
        single = 1e-6 if get_device(device).target.has_f64 else 5e-5  # As above, with logarithms of up to 104.
        flushed = np.finfo(F32).smallest_normal * get_device(device).target.flushes_subnormals
        np.testing.assert_allclose(result, expected, rtol=single if dtype == F32 else 1e-13, atol=flushed)


def test_integer_arithmetic_is_numpys(device):
    functions = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, *COMPARISONS]
    functions += [operator.and_, operator.or_, operator.xor, np.maximum, np.minimum]
    functions += [lambda x, y: abs(x) + ~y, lambda x, y: -(x**3) + 5 % y]
    functions += [
        lambda x, y: np.floor(x) - np.ceil(y),
        lambda x, y: np.sign(x) + np.square(y),
        lambda x, _: np.isnan(x),
    ]
    values = [0, 1, -1, 2, -2, 7, -7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)]
    if device in WITHOUT_64_BITS:
        values = [*values[:7], 2**16, 2**24 + 1, 2**31 - 1, -(2**31)]
        assert_all_equal(functions, functions, pairs(values, I32), device, dtype=I8)
    else:
        assert_all_equal(functions, functions, pairs(values, I64), device)


def test_logic(device):
    functions = [
        operator.and_,
        operator.or_,
        operator.xor,
        operator.eq,
        lambda x, y: ~x & True,
        lambda x, _: np.isnan(x),
    ]
    assert_all_equal(functions, functions, pairs([False, True], BOOL), device, dtype=F32)


def test_integers_enter_float_functions(device):
    x = np.arange(-9, 10, dtype=I8)
    results = elementwise(lambda x: (x / 2, x**-1, x**2.0, tw.tanh(x)), x, device=device)
    for result, expected in zip(results, [x / 2, 1 / x, x**2.0, np.tanh(x / 1)], strict=True):
        assert result.dtype == F32
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_bools_count_as_numbers(device):
    x = np.array([False, True])
    functions = [tw.floor, tw.ceil, tw.sign, np.square, tw.expm1]
    for result, function in zip(results_of(functions, [x], device, dtype=F32), functions, strict=True):
        np.testing.assert_allclose(result, function(x), rtol=1e-6)


@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_the_bounds_of_a_wave_hold_its_crests_and_no_more(function):
    random, double = np.random.default_rng(0), as_dtype(F64, "dtype")
    middle, reach = random.uniform(-1e4, 1e4, 500), random.uniform(0, 7, 500)
    epilogue = Epilogue.typed(trace(1, 0, None, function, ()).formula, double, [], [double])
    (bounded,) = Evaluator(epilogue, ()).results([Bounded(middle, middle - reach, middle + reach)], [])
    samples = function(middle + reach * np.linspace(-1, 1, 1001)[:, None])
    assert ((bounded.low <= samples) & (samples <= bounded.high)).all()
    is_narrow = 2 * reach < np.pi
    np.testing.assert_allclose((bounded.high - bounded.low)[is_narrow], np.ptp(samples, axis=0)[is_narrow], atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "sin(acc * 1e6), cos(acc) + erf(acc) + softplus(acc)",
        "log1p(acc), expm1(acc * 30), rsqrt(acc), where(isnan(sqrt(acc)), floor(acc), ceil(acc) * sign(acc))",
    ],
)
def test_the_check_passes_right_results_and_fails_wrong_ones(anywhere, text):
    a, b, same = normal((13, 16)), normal((16, 24)), {"epilogue": parse(text), "device": anywhere}
    *others, last = tw.matmul(a, b, **same)
    assert tw.check((*others, last), a, b, **same)
    assert not tw.check((*others, last + 0.01), a, b, **same)


def test_float_remainders_are_exact_whatever_the_quotient(device):
    random = np.random.default_rng(0)
    x = np.concatenate([[1, 3, 7, -1, 3e38], random.standard_normal(251) * 10.0 ** random.uniform(-20, 30, 251)])
    y = np.concatenate([[0.1] * 4, [1e-20], random.standard_normal(251) * 10.0 ** random.uniform(-10, 10, 251)])
    x, y = x.astype(F32), y.astype(F32)
    whole, rest = elementwise(divmod, x, y, device=device)
    assert_equal(rest, x % y)
    assert whole[:4].tolist() == [9, 29, 69, -10]
    small = abs(x.astype(F64) / y) < 2**21
    assert_equal(whole[small], x[small] // y[small])


def test_activations_do_not_overflow_on_large_inputs(anywhere):
    x = np.float32([45, -45, 1000, -1000, -13.24, 11])
    tanh, *gelus = elementwise(lambda x: (tw.tanh(x), tw.gelu(x), tw.gelu(x, "tanh")), x, device=anywhere)
    assert_equal(tanh, np.sign(x))
    for gelu in gelus:
        np.testing.assert_allclose(gelu, np.maximum(x, 0), rtol=1e-6, atol=1e-30)
