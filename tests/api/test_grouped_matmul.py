"""tw.grouped_matmul: what composes with it, and what it does with bad offsets and rows."""

import numpy as np
import pytest
from groups import grouped_product
from support import F16, F32, I32, I64, Guarded, assert_equal, forbid_planning, integers, put

import tilewright as tw

A, B, ENDS = integers((40, 24)), integers((4, 24, 16), seed=1), np.array([7, 7, 8, 33], I32)


def test_gating_and_operands_for_each_row_and_each_group(anywhere):
    a, gate, up = A.astype(F16), B.astype(F16), integers(B.shape, F16, 2)
    rows, bias, weight = np.arange(40)[::-1] // 2, integers((4, 1, 16)), integers((40, 1), seed=3)
    both = tw.grouped_matmul(
        a,
        gate,
        ENDS,
        rows=rows,
        up=up,
        activation=tw.relu,
        epilogue=lambda acc, bias, weight: ((acc + bias) * weight, tw.row_index(acc) + 1),
        operands=(bias, weight),
        out_dtype=F32,
        device=anywhere,
    )

    def expected(gated, group):
        return (np.maximum(gated, 0) * (a[rows].astype(F32) @ up[group].astype(F32)) + bias[group]) * weight

    assert_equal(both[0], grouped_product(a[rows], gate, ENDS, expected))
    assert_equal(both[1][:, 0], [*range(1, 34), *[0] * 7])


def test_weight_gradients_accumulate_in_place(device):
    dy, gradients = integers((40, 16), seed=5), integers((4, 16, 24), seed=6)
    there = put(gradients, device)
    tw.grouped_matmul(dy.T, A, ENDS, c=there, out=there, device=device)
    assert_equal(there, gradients + grouped_product(dy.T, A, ENDS))


@pytest.mark.parametrize("offsets", [ENDS.tolist(), ENDS.astype(I64), ENDS.astype(np.uint8), ENDS.repeat(2)[::2]])
def test_offsets_of_any_integer_type(device, offsets):
    assert_equal(tw.grouped_matmul(A, B, offsets, device=device), grouped_product(A, B, ENDS))


def test_many_groups(anywhere):
    sizes = np.random.default_rng(0).integers(0, 3, 300) * (np.arange(300) % 29 == 0)
    b, ends = integers((300, 24, 8), F16), np.cumsum(sizes)
    assert_equal(tw.grouped_matmul(A.astype(F16), b, ends, device=anywhere), grouped_product(A, b, ends))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 24), (40, 0, 24), (40, 16, 0), (1, 1, 1)])
def test_empty_and_lone_axes(anywhere, m, n, k):
    a, b, ends = integers((m, k)), integers((4, k, n)), np.minimum(ENDS, m)
    result = tw.grouped_matmul(a, b, ends, epilogue=lambda acc: acc + 1, device=anywhere)
    assert_equal(result, grouped_product(a, b, ends, lambda x, _: x + 1))
    ends = np.minimum(ENDS, k)
    assert_equal(tw.grouped_matmul(a, b[0], ends, device=anywhere), grouped_product(a, b[0], ends))


def test_alpha_zero_reads_neither_operand(device):
    result = tw.grouped_matmul(A * np.nan, B, ENDS, alpha=0, c=2, device=device)
    assert_equal(result, grouped_product(A, B, ENDS, lambda x, _: x * 0 + 2))
    assert_equal(tw.grouped_matmul(A.T * np.nan, A, ENDS, alpha=0, device=device), np.zeros((4, 24, 24)))


def test_one_plan_serves_any_routing(device, monkeypatch):
    rows = np.arange(40) % 5
    plan = tw.plan(A, B, offsets=ENDS, rows=rows, device=device)
    assert "grouped" in plan.name and "Roofline" in plan.explain()
    forbid_planning(monkeypatch)
    for ends in (ENDS, [0, 0, 0, 40], [40] * 4):
        assert_equal(plan(A, B, ends, rows), grouped_product(A[rows], B, ends))


def test_a_nearby_number_of_rows_is_not_planned_again(device, monkeypatch):
    tw.grouped_matmul(A, B, ENDS, rows=np.arange(250) % 40, device=device)
    forbid_planning(monkeypatch)
    rows = np.arange(253) % 30
    assert_equal(tw.grouped_matmul(A[:30], B, ENDS, rows=rows, device=device), grouped_product(A[rows], B, ENDS))


def test_tensors(device):
    torch = pytest.importorskip("torch")
    for _ in range(2):
        tensors = map(torch.from_numpy, (A, B, ENDS.astype(I64)))
        result = tw.grouped_matmul(*tensors, rows=torch.arange(40) // 2, device=device)
        assert_equal(result, grouped_product(A[np.arange(40) // 2], B, ENDS))
    with pytest.raises(ValueError, match="offsets fall"):
        tw.grouped_matmul(*map(torch.from_numpy, (A, B)), torch.tensor([9, 7, 8, 33]), rows=torch.arange(40) // 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"offsets": [7, 0, 1, 25]}, ValueError, r"fall from 7 to 0 at offsets\[1\].*cumulative sum"),
        ({"offsets": [7, 7, 8, 41]}, ValueError, "end at 41, but M is 40"),
        ({"offsets": [-1, 7, 8, 33]}, ValueError, r"offsets\[0\] is -1"),
        ({"offsets": [0, 7, 7, 8, 33]}, ValueError, "b has 4 matrices, but offsets has 5 groups"),
        ({"offsets": ENDS[None]}, ValueError, "offsets must have one axis"),
        ({"offsets": ENDS * 1.0}, TypeError, "offsets must be integers"),
        ({"offsets": None}, TypeError, "offsets must be an array"),
        ({"b": B[0]}, ValueError, "end at 33, but K is 24"),
        ({"b": B[:, :20]}, ValueError, "K is 24 in one and 20"),
        ({"a": A[None]}, ValueError, r"takes \[M, K\] with \[G, K, N\]"),
        ({"rows": [0] * 39 + [40]}, ValueError, r"rows\[39\] is 40, but a has 40 rows"),
        ({"rows": [-1] * 40}, ValueError, r"rows\[0\] is -1"),
        ({"rows": [0] * 30}, ValueError, "end at 33, but M is 30"),
        ({"c": np.ones((4, 16), F32)}, ValueError, r"one for each group has shape \(4, 1, 16\)"),
        ({"epilogue": lambda acc: tw.sum(acc, -1)}, TypeError, "a grouped product cannot reduce"),
        ({"batch_invariant": True}, ValueError, "batch_invariant"),
        ({"schedule": "vecdot"}, ValueError, "does not run grouped products"),
    ],
)
def test_bad_arguments(changes, error, message):
    tw.grouped_matmul(A, B, ENDS)  # A cached plan must not spare the next call its checks.
    with pytest.raises(error, match=message):
        tw.grouped_matmul(**{"a": A, "b": B, "offsets": ENDS} | changes)


@pytest.mark.parametrize("cut", "mk")
def test_bad_offsets_and_rows_on_a_device_are_clamped(anywhere, cut):
    if anywhere.is_host:
        pytest.skip("on the host they are refused")
    a, b = (A.astype(F16), B.astype(F16)) if cut == "m" else (A.T.astype(F16), A.astype(F16))
    offsets, rows = np.array([-5, 9, 3, 2**31 - 1], I32), np.arange(len(a), dtype=I32)
    rows[[1, 12]] = -(2**31), len(a)
    expected = grouped_product(a[rows.clip(0, len(a) - 1)], b, [0, 9, 9, 40])
    out, (offsets, rows) = (
        Guarded.blank(expected.shape, F16, anywhere),
        (tw.to_device(x, anywhere) for x in (offsets, rows)),
    )
    tw.grouped_matmul(put(a, anywhere), put(b, anywhere), offsets, rows=rows, out=out.array)
    assert_equal(out.numpy(), expected)
