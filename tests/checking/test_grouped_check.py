"""tw.reference and tw.check for grouped products."""

import numpy as np
import pytest
from groups import grouped_product
from kernels import Altered
from support import BF16, F16, F32, I8, I32, I64, assert_equal, integers, normal, wide

import tilewright as tw
from tilewright.checking import blocks, verdict
from tilewright.compiler.target import H100

A, B, ENDS = integers((40, 24)), integers((4, 24, 16), seed=1), np.array([7, 7, 8, 33], I32)
CUTS = {"m": (A, B), "k": (A.T, integers((40, 16), seed=2))}


@pytest.mark.parametrize("cut", CUTS)
def test_the_reference_gates_gathers_and_gives_each_group_its_operands(cut, monkeypatch):
    monkeypatch.setattr(blocks, "_HOST_SIDE", 6)
    a, gate = CUTS[cut]
    rows, up = np.arange(37)[::-1] // 2, integers(gate.shape, seed=3)
    bias, weight = integers((4, 1, 16), seed=4), integers((37, 1), seed=5)
    values, indices = tw.reference(
        a,
        gate,
        offsets=ENDS,
        rows=rows,
        up=up,
        activation=tw.relu,
        epilogue=lambda acc, bias, weight: ((acc + bias) * weight, tw.row_index(acc) + 1),
        operands=(bias, weight),
    )
    gated = grouped_product(a[rows], gate, ENDS).clip(0) * grouped_product(a[rows], up, ENDS)
    biases = grouped_product(a[rows], gate, ENDS, lambda x, group: 0 * x + bias[group])
    assert_equal(values, (gated + biases) * weight)
    assert_equal(indices, grouped_product(a[rows], gate, ENDS, lambda x, _: 0 * x + np.arange(1, 38)[:, None]))


@pytest.mark.parametrize("cut", CUTS)
def test_the_reference_of_bytes_and_of_nothing(cut):
    a, b = CUTS[cut]
    assert_equal(tw.reference(a.astype(I8), b.astype(I8), offsets=ENDS), grouped_product(a, b, ENDS), I64)
    twos = grouped_product(a, b, ENDS, lambda x, _: 0 * x + 2)
    assert_equal(tw.reference(a * np.nan, b, offsets=ENDS, alpha=0, c=2), twos)
    assert tw.check(twos[..., :0], a, b[..., :0], offsets=ENDS).text == "ok: the result is empty"


@pytest.mark.parametrize("format", ["int4", "mxfp4", None])
def test_packed_experts(format):
    x, weights, rows = normal((20, 128)), normal((4, 16, 128), seed=1), np.arange(40) // 2
    packed = tw.quantize(weights, format) if format else tw.pack(weights)
    same = {"offsets": ENDS, "rows": rows, "precision": "int8" if format else "full"}
    expected = grouped_product(x[rows], packed.dequantize().mT, ENDS)
    np.testing.assert_allclose(tw.reference(x, packed.T, **same), expected, atol=1e-12)
    result = tw.grouped_matmul(x, packed.T, **same)
    assert tw.check(result, x, packed.T, **same)
    assert not tw.check(result, x, packed.T, **same | {"rows": rows[::-1]})


@pytest.mark.parametrize(("cut", "at", "group"), [("m", (7, 3), 2), ("m", (32, 15), 3), ("k", (1, 5, 2), 1)])
def test_a_wrong_element_is_named_with_its_group(device, cut, at, group):
    a, b = (normal(each.shape, F16, seed) for seed, each in enumerate(CUTS[cut]))
    result = tw.grouped_matmul(a, b, ENDS, device=device)
    assert f"ok: {result.size:,} elements" in tw.check(result, a, b, offsets=ENDS, device=device).text
    result[at] += 0.25
    report = tw.check(result, a, b, offsets=ENDS, device=device)
    assert not report and f"1 of {result.size:,}" in report.text and f"{list(at)}, in group {group}, is" in report.text


@pytest.mark.parametrize("stray", [1e-45, np.nan])
def test_rows_in_no_group_must_be_exactly_zero(stray):
    same = {"offsets": ENDS, "epilogue": lambda acc: (acc, acc + 1)}
    results = tw.grouped_matmul(A, B, **same)
    assert tw.check(results, A, B, **same)
    results[1][39, 2] = stray
    report = tw.check(results, A, B, **same)
    assert not report and "result 1 at [39, 2], in no group, is" in report.text and "exactly 0" in report.text


def test_a_short_group_of_k_is_held_to_its_own_bound():
    a, b = np.ones((4, 20_002), F32), np.ones((20_002, 4), F32)
    result = tw.grouped_matmul(a, b, [20_000, 20_002]) * F32.type(1 + 1e-4)
    assert "16 of 32 elements are wrong" in tw.check(result, a, b, offsets=[20_000, 20_002]).text


def test_sorted_terms_are_followed_within_their_group():
    terms = np.repeat(F32.type([0, 0.7, -0.3]), [50_000, 15_000, 35_000])
    a, b, ends = terms[None], np.ones((100_000, 1), F32), [50_000, 100_000]
    in_order = np.array([0, terms.cumsum()[-1]], F32).reshape(2, 1, 1)
    assert abs(in_order[1] - wide(terms).sum()) > 0.6 and tw.check(in_order, a, b, offsets=ends)


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("name", ["emulator:sm_90", "cuda:emulated"], ids=["by NumPy", "by the reference kernel"])
def test_offsets_and_rows_on_a_device_are_clamped(cut, name):
    device = Altered(H100)
    device.name = name
    a, b = (each.astype(BF16) for each in CUTS[cut])
    offsets, rows = np.array([-5, 9, 3, 2**40], I64), np.arange(len(a), dtype=I32)
    rows[[1, 12]] = -(2**31), len(a)
    expected = grouped_product(a[rows.clip(0, len(a) - 1)], b, [0, 9, 9, 40])
    a, b, offsets, rows = (tw.to_device(each, device) for each in (a, b, offsets, rows))
    assert_equal(tw.reference(a, b, offsets=offsets, rows=rows), expected)
    assert tw.check(expected.astype(BF16), a, b, offsets=offsets, rows=rows)


def test_bad_offsets_on_the_host_are_refused():
    with pytest.raises(ValueError, match="offsets fall from 7 to 0"):
        tw.reference(A, B, offsets=[7, 0, 1, 25])


def test_a_sample_reaches_every_row_of_every_group(monkeypatch):
    monkeypatch.setattr(verdict, "_MAX_RESULTS", 600)
    result = tw.grouped_matmul(A, B, ENDS)
    assert (report := tw.check(result, A, B, offsets=ENDS)) and report.sampled
    for row in (0, 6, 7, 8, 20, 32, 33):
        assert not tw.check(result + (np.arange(40) == row)[:, None], A, B, offsets=ENDS)


def test_a_quick_check_visits_a_few_groups_and_says_so():
    sizes = np.full(100, 2)
    sizes[[41, 43]] = 1, 5
    a, b, ends = integers((202, 8)), integers((100, 8, 8), seed=1), sizes.cumsum()
    result = tw.grouped_matmul(a, b, ends)
    assert not tw.check(result, a, b, offsets=ends).sampled
    assert (report := verdict.quick_check(result, a, b, offsets=ends)) and "sampled 16 groups" in report.text
    for group in (0, 41, 43, 99):
        wrong = result + (np.arange(202) == ends[group] - 1)[:, None]
        assert f"in group {group}," in verdict.quick_check(wrong, a, b, offsets=ends).text
