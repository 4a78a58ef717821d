"""alpha, beta, c and out."""

import numpy as np
import pytest
from families import families
from hypothesis import given, settings
from hypothesis import strategies as st
from support import F16, F32, F64, I8, I32, Guarded, assert_equal, integers, ones, operand_pair, product, put, require

import tilewright as tw
from tilewright.api.call import Call
from tilewright.checking.guards import Mirror


@pytest.mark.parametrize(
    ("alpha", "beta"), [(1, 1), (2, -3), (0.5, 0.25), (np.float32(-1.5), np.int8(2)), (0, 2), (3, 0)]
)
def test_alpha_and_beta(device, alpha, beta):
    (a, b), c = operand_pair(), integers((13, 37))
    result = tw.matmul(a, b, c=c, alpha=alpha, beta=beta, device=device)
    assert_equal(result, alpha * product(a, b) + beta * c, F32)


def test_each_call_uses_its_own_scalars(device):
    a, b = operand_pair()
    there, out = (put(a, device), put(b, device)), put(integers((13, 37)), device)
    for alpha, c in [(2, 5), (3, 5), (3, 7), (0, 7), (2, 5)]:
        assert_equal(tw.matmul(*there, alpha=alpha, c=c, out=out), alpha * product(a, b) + c)


def test_alpha_zero_never_reads_a_or_b(device):
    a, b, c = np.full((13, 19), np.nan, F32), np.full((19, 37), np.inf, F32), integers((13, 37))
    assert_equal(tw.matmul(a, b, alpha=0, c=c, beta=2, device=device), 2 * c)
    assert_equal(tw.matmul(a, b, alpha=-0.0, device=device), np.zeros((13, 37)))


def test_c_does_not_change_the_result_type(device):
    require(device, F64)
    (a, b), c = operand_pair(dtype=F16), integers((13, 37), F64)
    assert_equal(tw.matmul(a, b, c=c, device=device), product(a, b) + c, F16)


def test_scaled_integers_stay_exact_and_round_to_even(device):
    require(device, F64)
    (a, b), c = operand_pair(dtype=I8), integers((13, 37), I32) + 2**30
    assert_equal(tw.matmul(a, b, alpha=3.0, c=c, beta=-1, device=device), 3 * product(a, b) - c, I32)
    assert_equal(tw.matmul(a, b, alpha=0.5, c=c, device=device), np.rint(product(a, b) / 2 + c), I32)


def test_scalars_keep_every_digit_in_f64(device):
    require(device, F64)
    a, b = operand_pair(dtype=F64)
    assert_equal(tw.matmul(a, b, alpha=0.1, device=device), 0.1 * product(a, b))


def test_out_is_returned_and_sets_the_type(device):
    (a, b), out = operand_pair(), np.empty((13, 37), F16)
    for _ in range(2):
        out[...] = np.nan
        assert tw.matmul(a, b, out=out, device=device) is out
        assert_equal(out, product(a, b))


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
@pytest.mark.parametrize("sizes", [(1, 37, 19), (131, 264, 600)], ids=str)
def test_out_may_be_c(device, sizes, dtype):
    (a, b), c = operand_pair(*sizes, dtype), integers(sizes[:2], dtype)
    out = Guarded(c, device)
    for _ in range(2):
        tw.matmul(a, b, c=out.array, out=out.array)
        c = (product(a, b) + c).astype(dtype)
        assert_equal(out.numpy(), c)


OVERLAPS = {
    "none": lambda x: (x[:70], x[70:140], x[140:210], x[210:]),
    "out is a": lambda x: (x[:70], x[70:140], x[140:210], x[:70]),
    "out is b": lambda x: (x[:70], x[70:140], x[140:210], x[70:140]),
    "out straddles a and b": lambda x: (x[:70], x[70:140], x[140:210], x[35:105]),
    "out is c, a row later": lambda x: (x[:70], x[70:140], x[140:210], x[141:211]),
    "out is c, transposed": lambda x: (x[:70], x[70:140], x[140:210].T, x[140:210]),
    "out is c, reversed": lambda x: (x[:70], x[70:140], x[140:210], x[140:210][::-1]),
    "c is the first row of out": lambda x: (x[:70], x[70:140], x[210], x[210:]),
    "out interleaves with a": lambda x: (x[:140:2], x[140:210], x[210:], x[1:140:2]),
}


@pytest.mark.parametrize("name", OVERLAPS)
def test_out_may_overlap_any_input(device, name):
    whole = integers((280, 70))
    expected, mirror = whole.copy(), Mirror(whole, device)
    a, b, c, out = OVERLAPS[name](expected)
    out[...] = product(a, b) + c
    a, b, c, out = map(mirror, OVERLAPS[name](whole))
    tw.matmul(a, b, c=c, out=out)
    assert_equal(mirror.numpy(), expected)


def test_a_vector_and_a_stack_in_place(device):
    w = integers((70, 70))
    for x in (integers(70), integers((3, 5, 70))):
        there = tw.to_device(x, device)
        assert_equal(tw.matmul(there, w, out=there), product(x, w))


def test_a_large_float_alpha_does_not_wrap_an_integer_product(device):
    a = np.full((1, 1), 100, I8)
    assert tw.matmul(a, a, alpha=1e15, out_dtype=F32, device=device)[0, 0] == pytest.approx(1e19)


@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_a_negative_c_is_added_to_an_unsigned_product(device, dtype):
    require(device, np.uint64)
    assert_equal(tw.matmul(dtype([[5]]), dtype([[2]]), c=np.int8([[-3]]), device=device), [[7]], dtype)


@pytest.mark.parametrize("alpha", [np.inf, np.nan, 10**40])
def test_an_empty_k_gives_beta_c_whatever_alpha_is(alpha):
    (a, b), c = operand_pair(k=0), integers((13, 37))
    for function in (tw.matmul, tw.reference):
        assert_equal(function(a, b, alpha=alpha, beta=2, c=c), 2 * c)


@pytest.mark.parametrize(("c", "beta"), [(np.int32(2**30), 2**40), (np.uint64(3), -2)])
def test_with_float_accumulators_an_integer_c_is_scaled_as_a_float(device, c, beta):
    require(device, c.dtype)
    a, b = operand_pair()
    expected = product(a, b) + float(c) * beta
    for function, addend in [(tw.matmul, np.full(37, c)), (tw.matmul, c), (tw.reference, np.full(37, c))]:
        assert np.allclose(function(a, b, c=addend, beta=beta, device=device), expected, rtol=1e-7, atol=0)


@pytest.mark.parametrize("function", [tw.matmul, tw.reference])
@pytest.mark.parametrize("name", ["alpha", "beta", "c"])
def test_a_negative_scalar_with_unsigned_accumulators_is_refused_by_name(function, name):
    ones = np.ones((2, 2), np.uint32)
    with pytest.raises(ValueError, match=f"^{name}: the integer -2 does not fit"):
        function(ones, ones, **{"alpha": 3, "c": ones, name: -2})


def test_byte_swapped_results_may_not_share_memory_either():
    out = np.zeros((13, 37), F32).view(np.dtype(F32).newbyteorder())
    with pytest.raises(ValueError, match="share memory"):
        tw.matmul(*operand_pair(), epilogue=lambda acc: (acc, -acc), out=(out, out))


def test_a_beta_with_no_c_warns_at_the_callers_line(recwarn):
    a, b = operand_pair()
    for beta in (0, 1):
        tw.matmul(a, b, beta=beta)
    assert not recwarn
    for _ in range(2):
        with pytest.warns(UserWarning, match="c=1") as caught:
            assert_equal(tw.matmul(a, b, beta=3), product(a, b))
        assert caught[0].filename == __file__


@pytest.mark.parametrize("dtype", [F32, F16], ids=str)
def test_beta_zero_never_reads_c(anywhere, dtype):
    a, b, spoilt = ones((65, 3), dtype), ones((3, 67), dtype), np.full((65, 67), np.nan, dtype)
    spoilt[::2] = np.inf
    assert_equal(tw.matmul(a, b, c=spoilt, beta=0, device=anywhere), np.full((65, 67), 3))
    for schedule in families(a, b, anywhere):
        c = put(spoilt, anywhere)
        assert_equal(tw.matmul(a, b, c=c, beta=0.0, out=c, schedule=schedule), np.full((65, 67), 3))


@pytest.mark.parametrize("dtype", [F32, F16, I8], ids=str)
def test_an_empty_k_writes_zeros_or_beta_c(anywhere, dtype):
    a, b = operand_pair(16, 16, 0, dtype)
    for schedule in families(a, b, anywhere) if dtype == F16 else [None]:
        out = Guarded.blank((16, 16), I32 if dtype == I8 else dtype, anywhere)
        tw.matmul(a, b, out=out.array, schedule=schedule)
        assert_equal(out.numpy(), np.zeros((16, 16)))
    assert_equal(tw.matmul(*operand_pair(2, 3, 0, dtype), c=5, beta=2, device=anywhere), np.full((2, 3), 10))


def test_out_may_be_both_a_and_b(device):
    for a in (put(ones((999, 999)), device), ones((299, 299))):
        assert_equal(tw.matmul(a, a, out=a, device=device), np.full(a.shape, a.shape[0]))


def test_views_may_overlap_anywhere_in_one_buffer(device):
    @settings(max_examples=60, derandomize=True, database=None, deadline=None)
    @given(st.lists(st.integers(0, 1500), min_size=4, max_size=4))
    def check(starts):
        def views(whole):
            shapes = [(13, 19), (19, 37), (13, 37), (13, 37)]
            return [whole[at : at + m * n].reshape(m, n) for at, (m, n) in zip(starts, shapes, strict=True)]

        whole = integers(2300)
        expected, mirror = whole.copy(), Mirror(whole, device)
        a, b, c, out = views(expected)
        out[...] = product(a, b) + c
        a, b, c, out = map(mirror, views(whole))
        tw.matmul(a, b, c=c, out=out)
        assert_equal(mirror.numpy(), expected)

    check()


def test_results_may_be_columns_of_one_matrix_and_are_stored_in_place(monkeypatch):
    (a, b), whole = operand_pair(), np.zeros((13, 2 * 37 + 1), F32)
    for _ in range(2):
        tw.matmul(a, b, epilogue=lambda x: (x, -x), out=(whole[:, 38:], whole[:, :37]))
        assert_equal(whole, np.hstack([-product(a, b), np.zeros((13, 1)), product(a, b)]))
        monkeypatch.setattr(Call, "run", None)  # Results that overlap would go that way, through temporaries.
    monkeypatch.undo()
    with pytest.raises(ValueError, match="two of its arrays share memory"):
        tw.matmul(a, b, epilogue=lambda x: (x, -x), out=(whole[:, 36:73], whole[:, :37]))
