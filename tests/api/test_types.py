"""Promotion, accumulators, and conversions: one rounding to nearest even, and saturation into integers."""

import ml_dtypes
import numpy as np
import pytest
from support import (
    BF16,
    BOOL,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I16,
    I32,
    I64,
    INTEGERS,
    NARROW_FLOATS,
    U8,
    U16,
    U32,
    U64,
    WITHOUT_64_BITS,
    assert_equal,
    elementwise,
    every_value,
    integers,
    normal,
    operand_pair,
    product,
    require,
    rounding_cases,
    wide,
)

import tilewright as tw
from tilewright.runtimes.registry import get_device

PROMOTIONS = [
    *((each, each, each) for each in (F64, F32, F16, BF16, I16, U16, I32, U32, I64, U64)),
    *[(E4M3, E4M3, F32), (E5M2, E4M3, F32), (F16, E5M2, F32), (BF16, F16, F32), (F16, F32, F32)],
    *[(I8, I8, I32), (U8, U8, I32), (U8, I8, I32), (I8, I16, I16), (U32, I32, I64), (U64, I64, F64)],
    *[(F16, I8, F16), (BF16, U8, BF16), (I16, F16, F32), (I32, F32, F64), (BF16, F64, F64)],
]


@pytest.mark.parametrize(("a_type", "b_type", "promoted"), PROMOTIONS, ids=str)
def test_promotion(device, a_type, b_type, promoted):
    require(device, a_type, b_type, promoted)
    a, b = integers((13, 19), a_type), integers((19, 37), b_type)
    options = {}
    if device in WITHOUT_64_BITS and promoted in INTEGERS and max(a.itemsize, b.itemsize) > 1:
        with pytest.raises(TypeError, match=r"acc_dtype.*i32") as refusal:
            tw.matmul(a, b, device=device)
        assert isinstance(refusal.value, tw.UnavailableError)
        options = {"acc_dtype": "i32"}
    assert_equal(tw.matmul(a, b, device=device, **options), product(a, b).astype(promoted), promoted)


@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: x * 1.0, np.uint32([1, 2**31 + 256])), (lambda x: x < 3_000_000_000, np.int32([-1, 2]))],
    ids=["operand", "scalar"],
)
def test_integers_beyond_i32_are_right_or_refused(device, function, x):
    try:
        result = elementwise(function, x, device=device, dtype=F32)
    except (ValueError, TypeError) as refusal:
        assert device in WITHOUT_64_BITS and "32" in str(refusal)
    else:
        assert_equal(result, function(wide(x)))


@pytest.mark.parametrize("spelling", ["f16", "float16", np.float16, F16, ">f2"], ids=repr)
def test_ways_to_name_a_type(spelling):
    a, b = operand_pair()
    assert_equal(tw.matmul(a, b, out_dtype=spelling), product(a, b), F16)


def test_an_option_of_f64_is_not_mistaken_for_none():
    a, b = np.float32([[2**24, 1, -(2**24)]]), np.ones((3, 2), F32)
    for _ in range(2):
        assert tw.matmul(a, b).dtype == F32
        assert tw.matmul(a, b, out_dtype=F64).dtype == F64
        assert_equal(tw.matmul(a, b, acc_dtype=F64), [[1, 1]], F32)


@pytest.mark.parametrize("options", [{"precision": "tf32"}, {"precision": "split"}, {"acc_dtype": "f16"}], ids=str)
def test_lower_precision_options_are_accepted_on_every_device(device, options):
    a, b = operand_pair()
    assert_equal(tw.matmul(a, b, device=device, **options), product(a, b), F32)


@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
def test_random_data_is_within_the_error_bound(device, dtype):
    require(device, dtype)
    a, b = normal((45, 700), dtype), normal((700, 70), dtype)
    expected, sum_eps = product(a, b), np.finfo(F64 if dtype == F64 else F32).eps
    bound = 30 * sum_eps * product(abs(a), abs(b)) + float(ml_dtypes.finfo(dtype).eps) / 2 * abs(expected)
    assert (abs(wide(tw.matmul(a, b, device=device)) - expected) <= bound).all()


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(device, dtype):
    a, b = operand_pair(dtype=dtype)
    a[12, 18], a[2, 0], b[18, 36], b[3, 5] = np.inf, np.nan, -np.inf, np.inf
    with np.errstate(invalid="ignore"):
        expected = (wide(a)[:, :, None] * wide(b)).sum(1)
    assert_equal(tw.matmul(a, b, device=device), expected)


@pytest.mark.parametrize(("a_value", "b_value"), [(np.int8(-128),) * 2, (np.uint8(255), np.int8(-128))])
def test_extreme_bytes_are_summed_exactly(device, a_value, b_value):
    result = tw.matmul(np.full((13, 4099), a_value), np.full((4099, 37), b_value), device=device)
    assert_equal(result, np.full((13, 37), 4099 * int(a_value) * int(b_value)), I32)


@pytest.mark.parametrize("dtype", [I16, I32], ids=str)
def test_wider_integers_accumulate_in_64_bits_and_saturate(device, dtype):
    require(device, I64)
    top = np.iinfo(dtype).max
    a, b = np.array([[top, top], [-top, -top], [top, -top]], dtype), np.array([[top], [top]], dtype)
    assert_equal(tw.matmul(a, b, device=device), [[top], [-top - 1], [0]], dtype)


@pytest.mark.parametrize(("dtype", "large"), [(I64, -(2**61) - 1), (U64, 2**62 + 1)], ids=str)
def test_64_bit_integers_keep_every_digit(device, dtype, large):
    require(device, dtype)
    result = tw.matmul(np.array([large, 1], dtype), np.array([3, 4], dtype), device=device)
    assert int(result) == 3 * large + 4


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_value_is_decoded(device, dtype):
    x = every_value(dtype)
    result = elementwise(lambda x: x, x, device=device, dtype=F32)
    assert_equal(result, x, F32)
    assert_equal(np.signbit(result[result == 0]), [False, True])


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_value_is_multiplied(device, dtype):
    x = every_value(dtype)[:, None]
    if device == "webgpu" or getattr(get_device(device).target, "flushes_bf16", False):  # They may flush subnormals.
        x[np.abs(wide(x)) < np.finfo(F32).smallest_normal] = 0
    assert_equal(tw.matmul(x, np.ones((1, 8), dtype), out_dtype=F32, device=device), x.repeat(8, 1))


@pytest.mark.parametrize("source", [F32, F64], ids=str)
@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_value_and_tie_is_encoded_with_one_rounding(device, source, dtype):
    require(device, source)
    x, expected = rounding_cases(source, dtype)
    for result in (elementwise(lambda x: x, x, device=device, out_dtype=dtype), tw.cast(x, dtype)):
        assert_equal(result, expected, dtype)
        assert_equal(np.signbit(wide(result)[expected == 0]), np.signbit(expected[expected == 0]))


def saturated(values, dtype):
    """By Python's own arithmetic, which is exact."""
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return np.array([0 if x != x else round(min(max(x, low), high)) for x in values.tolist()], dtype)


@pytest.mark.parametrize("source", [F32, F64], ids=str)
def test_floats_round_to_even_and_saturate_into_integers(device, source):
    require(device, F64)
    edges = np.array(
        [2.0**power + step for power in (0, 1, 7, 8, 15, 16, 23, 31, 32, 52, 63, 64) for step in (-1, -0.5, 0, 0.5)],
        source,
    )
    x = np.concatenate([edges, np.nextafter(edges, 0), np.array([1e30, np.inf, np.nan], source)])
    x = np.concatenate([x, -x])
    results = elementwise(lambda x: tuple(tw.cast(x, each) for each in INTEGERS), x, device=device)
    for dtype, result in zip(INTEGERS, results, strict=True):
        assert_equal(result, saturated(x, dtype), dtype)
        assert_equal(tw.cast(x, dtype), saturated(x, dtype), dtype)


@pytest.mark.parametrize("source", [I64, U64], ids=str)
def test_integers_saturate_into_each_other(device, source):
    require(device, source)
    edges = [
        sign * 2**power + step for power in (0, 7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0, 1) for sign in (1, -1)
    ]
    x = saturated(np.array(edges, object), source)
    results = elementwise(lambda x: tuple(tw.cast(x, each) for each in INTEGERS), x, device=device)
    for dtype, result in zip(INTEGERS, results, strict=True):
        assert_equal(result, saturated(x, dtype), dtype)
        assert_equal(tw.cast(x, dtype), saturated(x, dtype), dtype)


def test_integers_become_floats_with_one_rounding(device):
    require(device, F64)
    x = np.array([0, -3, 17, 19, 2049, 65519, 65520, 2**30 + 2**22 + 1], I32)
    *results, truth = elementwise(
        lambda x: (*(tw.cast(x, each) for each in FLOATS), tw.cast(x, BOOL)), x, device=device, dtype=I8
    )
    assert_equal(truth, x != 0, BOOL)
    for dtype, result in zip(FLOATS, results, strict=True):
        with np.errstate(over="ignore"):
            expected = x.astype(F64).astype(dtype)
        if dtype == BF16:
            expected[-1] = 2**30 + 2**23  # By way of f32 it would be a tie, and go down.
        assert_equal(result, expected, dtype)


def test_64_bit_integers_become_narrow_floats_with_one_rounding():
    tie = 2**60 + 2**52  # By way of f64, its neighbours would be ties too.
    x, expected = np.array([tie - 1, tie, tie + 1]), np.array([2**60, 2**60, 2**60 + 2**53])
    for sign in (1, -1):
        assert_equal(elementwise(lambda x: tw.cast(x, BF16), sign * x, device="cpu"), (sign * expected).astype(BF16))


def test_a_narrow_integer_output_saturates(device):
    a, b = operand_pair(k=600, dtype=I8)
    assert_equal(tw.matmul(a, b, out_dtype=I8, device=device), product(a, b).clip(-128, 127), I8)


def test_the_epilogue_sees_accumulators_that_the_result_type_cannot_hold(device):
    a, b = np.full((3, 8), 256, F16), np.full((8, 5), 256, F16)
    assert_equal(tw.matmul(a, b, alpha=2**-10, device=device), np.full((3, 5), 512), F16)


def test_a_large_unsigned_product_saturates_upward(device):
    require(device, U64)
    top = np.full((1, 1), 2**32 - 1, U32)
    assert_equal(tw.matmul(top, top, device=device), top, U32)
