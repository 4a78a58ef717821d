"""Tracing, operands, several results, and what cannot be fused."""

import math

import numpy as np
import pytest
from support import (
    BF16,
    BOOL,
    E4M3,
    F16,
    F32,
    F64,
    FLOATS,
    I8,
    I32,
    I64,
    INTEGERS,
    LAYOUTS,
    U32,
    U64,
    WITHOUT_64_BITS,
    Guarded,
    assert_close,
    assert_equal,
    integers,
    operand_pair,
    product,
    put,
    require,
    wide,
)

import tilewright as tw
from tilewright.gemm.epilogue.expression import parse

SCALE = 1.0


def weighted_sum(acc, *operands):
    return acc + sum((number + 2) * operand for number, operand in enumerate(operands))


def check_operands(a, b, operands, device):
    result = tw.matmul(a, b, epilogue=weighted_sum, operands=operands, device=device)
    assert_equal(result, weighted_sum(product(a, b), *map(wide, operands)).astype(a.dtype), a.dtype)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_operands_of_every_broadcast(device, dtype):
    shapes = [(), (1,), (72,), (67, 1), (67, 72), (3, 1, 1), (3, 1, 72), (3, 67, 1), (3, 67, 72)]
    operands = [integers(shape, dtype) for shape in shapes] + [2, 0.5, True, np.float16(3), BF16.type(2)]
    check_operands(integers((3, 67, 24), dtype), integers((3, 24, 72), dtype), operands, device)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_operands_of_every_layout(device, dtype):
    operands = [put(integers((67, 72), dtype, seed), device, each) for seed, each in enumerate(LAYOUTS)]
    operands += [put(integers(shape, dtype), device, "stepped") for shape in [(1, 72), (67, 1)]]
    check_operands(*operand_pair(67, 72, 24, dtype), operands, device)


@pytest.mark.parametrize("eight_bytes", [False, True])
def test_operands_of_every_type(device, eight_bytes):
    dtypes = [each for each in (*FLOATS, *INTEGERS, BOOL) if (each.itemsize == 8) == eight_bytes]
    require(device, *dtypes)
    if device in WITHOUT_64_BITS:
        dtypes.remove(U32)
    operands = [integers((13, 37), each, seed) for seed, each in enumerate(dtypes)]
    check_operands(*operand_pair(), operands, device)


def test_rows_and_columns_keep_their_meaning_when_out_is_transposed(device):
    (a, b), row, column = operand_pair(45, 45, 19), integers(45), integers((45, 1))
    out = Guarded.blank((45, 45), F32, device, "columns")
    tw.matmul(a, b, epilogue=weighted_sum, operands=(row, column), out=out.array)
    assert_equal(out.numpy(), weighted_sum(product(a, b), row, column))


def test_the_epilogue_runs_once_after_the_whole_k_alpha_and_beta(device):
    (a, b), c = operand_pair(67, 45, 1100), integers((67, 45))
    result = tw.matmul(a, b, alpha=2, beta=3, c=c, epilogue=lambda x: tw.relu(x) + 1, device=device)
    assert_equal(result, np.maximum(2 * product(a, b) + 3 * c, 0) + 1)


def test_a_layer(device):
    x, w, bias, skip = (integers(shape) / 4 for shape in [(67, 19), (45, 19), (45,), (67, 45)])
    result = tw.matmul(x, w.T, epilogue=lambda acc, b, s: tw.gelu(acc + b) + s, operands=(bias, skip), device=device)
    y = product(x, w.T) + bias
    assert_close(result, y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2 + skip)


def test_a_mask_hides_nan(device):
    (a, b), mask = operand_pair(), integers((13, 37), BOOL)
    other = np.where(mask, np.float32(np.nan), np.float32(-np.inf))
    result = tw.matmul(a, b, epilogue=lambda x, m, y: tw.where(m, x, y), operands=(mask, other), device=device)
    assert_equal(result, np.where(mask, product(a, b), -np.inf))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_several_results_each_of_its_own_type(device, dtype):
    def epilogue(x):
        return x, tw.cast(tw.relu(x), F16), tw.cast(x * 2.5, I8), tw.cast(x, E4M3), x > 0, 7

    a, b = operand_pair(67, 72, 24, dtype)
    x = product(a, b)
    expected = [x, np.maximum(x, 0), np.rint(x * 2.5).clip(-128, 127), x.astype(E4M3), x > 0, 0 * x + 7]
    dtypes = [dtype, F16, I8, E4M3, BOOL, dtype]
    results = tw.matmul(a, b, epilogue=epilogue, device=device)
    assert type(results) is tuple
    for result, values, each in zip(results, expected, dtypes, strict=True):
        assert_equal(result, values, each)


@pytest.mark.slow
def test_several_outs_in_different_layouts(device):
    a, b = operand_pair(67, 72, 24, F16)
    outs = [Guarded.blank((67, 72), F16, device, layout) for layout in ("columns", "padded", "stepped")]
    tw.matmul(a, b, epilogue=lambda x: (x, x + 1, x + 2), out=tuple(out.array for out in outs))
    for number, out in enumerate(outs):
        assert_equal(out.numpy(), product(a, b) + number)


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_two_operands_may_be_updated_in_place_and_crosswise(device, dtype):
    (a, b), p, q = operand_pair(131, 136, 24, dtype), integers((131, 136), dtype), integers((131, 136), dtype, 1)
    x, y = put(p, device), put(q, device)
    tw.matmul(a, b, epilogue=lambda acc, x, y: (acc + y, acc - x), operands=(x, y), out=(x, y))
    assert_equal(x, product(a, b) + q)
    assert_equal(y, product(a, b) - p)


def test_out_dtype_for_several_results():
    a, b = operand_pair()
    for out_dtype, expected in [(F16, [F16, I8]), ((BF16, None), [BF16, I8])]:
        results = tw.matmul(a, b, epilogue=lambda x: (x, tw.cast(x, I8)), out_dtype=out_dtype)
        assert [each.dtype for each in results] == expected


def test_a_tuple_of_one_stays_a_tuple(device):
    a, b = operand_pair()
    for _ in range(2):
        (result,) = tw.matmul(a, b, epilogue=lambda x: (x,), device=device)
        assert_equal(result, product(a, b))


def test_a_cast_in_the_middle_rounds_there(device):
    a, b = operand_pair()
    result = tw.matmul(a, b, epilogue=lambda x: tw.cast(x + 1000, BF16) - tw.cast(x * 3.5, I8), device=device)
    x = product(a, b)
    assert_equal(result, wide((x + 1000).astype(BF16)) - np.rint(x * 3.5).clip(-128, 127), F32)


def test_integers_stay_exact_until_a_float_comes_in(device):
    (a, b), bias = operand_pair(dtype=I8), integers(37, I32) + 2**30
    exact = tw.matmul(a, b, epilogue=lambda x, y: tw.relu(x) * 3 + y, operands=(bias,), device=device)
    assert_equal(exact, np.maximum(product(a, b), 0) * 3 + bias, I32)
    assert_equal(tw.matmul(a, b, epilogue=lambda x: x * 0.25, device=device), product(a, b) / 4, F32)


def test_an_epilogue_on_unsigned_accumulators_may_go_below_zero(device):
    def epilogue(x, y):
        return x * 0.5 + y, tw.cast(x + y, I64), tw.maximum(x, y), tw.relu(x - 30), x > y, tw.cast(-x, I64)

    require(device, U64)
    (a, b), y = operand_pair(dtype=U32), integers(37, I8) * 20
    x = product(a, b).astype(I64)
    results = tw.matmul(a, b, epilogue=epilogue, operands=(y,), device=device)
    for result, values, dtype in zip(results, epilogue(x, y), [F64, I64, U32, U32, BOOL, I64], strict=True):
        assert_equal(result, values, dtype)


def test_unsigned_values_keep_their_top_bit(device):
    def epilogue(x, y):
        kept = tw.where(y > 0, tw.maximum(y, 5), 0)
        return x + y, tw.cast(y // 2 + 1, U64), tw.cast(x * 2.0**63, U64) * 0.5, tw.cast(kept, U64)

    require(device, U64)
    one, y = np.ones((1, 1), F32), np.array([2**63 + 2**60], U64)
    results = tw.matmul(one, one, epilogue=epilogue, operands=(y,), device=device)
    assert [each.item() for each in results] == [2**63 + 2**60, 2**62 + 2**59 + 1, 2**62, 2**63 + 2**60]


@pytest.mark.parametrize(
    ("epilogue", "expected"),
    [
        (lambda x: np.power(x + 1, 2), 10_001**2),
        (parse("acc * 10**4 + 2**0"), 10**8 + 1),
        (parse("where(~(2 > 1), acc, -acc)"), -10_000),
    ],
    ids=["numpy.power", "a power in text", "~ in text"],
)
def test_other_spellings_keep_integers_and_booleans(epilogue, expected):
    hundred = np.full((1, 1), 100, I8)
    assert_equal(tw.matmul(hundred, hundred, epilogue=epilogue), [[expected]], I32)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh"])
def test_functions_of_small_integers_on_the_host_are_not_computed_in_f16(name):
    assert getattr(tw, name)(np.int8([3, 12])).tolist() == pytest.approx([getattr(math, name)(x) for x in (3, 12)])


def test_64_bit_accumulators_with_a_float_give_f64(device):
    require(device, F64)
    a, b = operand_pair(dtype=I32)
    assert_equal(tw.matmul(a * 99991, b, epilogue=lambda x: x / 3, device=device), product(a, b) * 99991 / 3, F64)


def test_a_changed_closure_global_or_array_is_never_stale(device, monkeypatch):
    (a, b), bias, shift = operand_pair(), integers(37), 0

    def epilogue(x):
        return x * SCALE + shift + bias

    for scale, shift in [(1.0, 1), (2.0, 1), (2.0, -3), (2.0, 0.5), (2.0, True)]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        bias += 1
        assert_equal(tw.matmul(a, b, epilogue=epilogue, device=device), product(a, b) * scale + shift + bias)


def test_python_may_branch_on_what_is_not_traced(device):
    a, b = operand_pair()
    for flag in (True, False):
        result = tw.matmul(a, b, epilogue=lambda x, f: -x if f else x, operands=(flag,), device=device)
        assert_equal(result, product(a, b) * (-1 if flag else 1))


def test_functions_that_trace_alike_share_a_kernel(device):
    def named(value):
        return np.maximum(value * 3.5, 7.0)

    epilogues = [lambda x: tw.maximum(x * 2.0, 0.0), named, lambda x: tw.minimum(x * 2.0, 0.0)]
    first, alike, other = (tw.plan(*operand_pair(), epilogue=each, device=device).source for each in epilogues)
    assert first == alike != other


def test_captured_arrays_may_come_first():
    torch = pytest.importorskip("torch")
    (a, b), bias = operand_pair(), integers(37)
    for captured in (bias, torch.from_numpy(bias)):
        result = tw.matmul(a, b, epilogue=lambda x, y=captured: y - x)
        assert_equal(result, bias - product(a, b))
        result = tw.matmul(a, b, epilogue=lambda x, y=captured: y < x)
        assert_equal(result, bias < product(a, b))


@pytest.mark.parametrize(
    ("epilogue", "error", "advice"),
    [
        (lambda x: x if x > 0 else 0, TypeError, "tw.where"),
        (lambda x: max(x, 0), TypeError, "tw.maximum"),
        (lambda x: 0 < x < 1, TypeError, "&"),
        (math.exp, TypeError, "math module.*exp"),
        (np.tan, TypeError, "numpy.tan.*tw.relu"),
        (lambda x: np.where(x > 0), TypeError, "numpy.where.*where"),
        (lambda x: x - x.max(), TypeError, "tw.max.*last step"),
        (lambda x: x[0], TypeError, "indexing"),
        (lambda x: x & 1, TypeError, "floats"),
        (lambda x: round(x, 2), TypeError, "tw.round"),
        (lambda x: x * 1j, TypeError, "epilogue.*1j"),
        (lambda x: None, TypeError, "epilogue.*None"),
        (lambda x: [x, x], TypeError, "epilogue.*tuple"),
        (lambda x: x << 1, TypeError, "epilogue"),
        (lambda x: (), ValueError, "empty tuple"),
        (lambda x, bias: x + bias, TypeError, "bias"),
        (lambda x: tw.cast(x, "f24"), TypeError, "f24"),
        (lambda x: tw.gelu(x, approximate="fast"), ValueError, "'fast'"),
        (lambda x: x + np.ones(4), ValueError, r"captures has shape \(4,\)"),
        (lambda x: sum([x] * 5000), ValueError, "too many"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_be_fused_says_what_to_write(epilogue, error, advice):
    with pytest.raises(error, match=advice):
        tw.matmul(*operand_pair(), epilogue=epilogue)


def test_a_traced_value_cannot_be_kept_for_another_call():
    kept = []
    tw.matmul(*operand_pair(), epilogue=lambda x: kept.append(x) or x)
    with pytest.raises(TypeError, match="earlier call"):
        tw.matmul(*operand_pair(), epilogue=lambda x: x + kept[0])
