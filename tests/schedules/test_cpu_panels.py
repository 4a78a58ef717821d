"""The CPU's general kernel on a B that is in panels: from tw.pack, or from a first launch."""

import numpy as np
import pytest
from support import BF16, E5M2, F16, F32, F64, I8, U8, assert_equal, integers, launches, product

import tilewright as tw
from tilewright.compiler.target import CpuTarget
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.cpu.host import host_target
from tilewright.schedules.cpu import prepack
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.split_k import SplitK

VNNI = CpuTarget("vnni", 64, 32, 1 << 20, 2, integer_dot="vnni")
AVX512_BF16 = CpuTarget("znver4", 64, 32, 1 << 20, 2, extensions=frozenset({"avx512bf16"}))
IN_PLACE, STAGED = Packed(2, 3, 32, b_in_place=True), Packed(1, 2, 16)


@pytest.mark.parametrize(
    ("a_type", "b_type", "schedule", "target"),
    [
        (F32, F32, IN_PLACE, host_target()),
        (F32, BF16, IN_PLACE, host_target()),
        (F16, F16, STAGED, host_target()),
        (F64, E5M2, IN_PLACE, host_target()),
        (F64, F64, SplitK(IN_PLACE, 2), host_target()),
        (I8, U8, IN_PLACE, host_target()),
        (I8, I8, IN_PLACE, VNNI),
        (I8, I8, SplitK(STAGED, 2), VNNI),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_both_sides_of_the_edges_of_words_lines_and_panels(a_type, b_type, schedule, target):
    device = CpuDevice(target)
    for m, n, k in [(3, 31, 129), (2, 32, 128), (5, 33, 191), (4, 100, 258)]:
        x, weight = integers((2, m, k), a_type), integers((2, n, k), b_type, seed=1)
        assert_equal(tw.matmul(x, tw.pack(weight).T, schedule=schedule, device=device), product(x, weight.mT))


@pytest.mark.parametrize("is_k_major", [True, False])
def test_threads_share_a_b_that_is_packed_in_bounded_slabs(is_k_major, monkeypatch):
    monkeypatch.setattr(prepack, "_SLAB_BYTES", 256 << 10)
    x, bias = integers((7, 1100)), integers(70)
    gate, up = (integers((2, 70, 1100), seed=seed).mT for seed in (1, 2))
    gate, up = (each if is_k_major else np.ascontiguousarray(each) for each in (gate, up))
    plan = tw.plan(x, gate, up=up, activation=tw.relu, c=bias, schedule=Packed(2, 2, 64, b_in_place=True))
    assert len(launches(plan)) == 2 * 3 * 3  # Three slabs of each matrix, each with two packings and a product.
    assert_equal(plan(x, gate, up, c=bias), np.maximum(product(x, gate), 0) * product(x, up) + bias)


@pytest.mark.parametrize(
    "schedule",
    [Packed(6, 2, 32, a_in_place=True, swapped=True), Packed(3, 1, 16, b_in_place=True, swapped=True)],
    ids=str,
)
def test_a_swapped_product_transposes_its_results_on_both_sides_of_each_squares_edge(schedule):
    for m, n, k in [(2, 7, 5), (8, 24, 32), (9, 25, 33), (17, 49, 70), (1100, 53, 3)]:
        x, weight, bias, c = integers((m, k)), integers((n, k), seed=1), integers(n), integers((m, n), seed=2)
        result = tw.matmul(x, weight.T, c=c, epilogue=lambda acc, bias: acc * bias, operands=(bias,), schedule=schedule)
        assert_equal(result, (product(x, weight.T) + c) * bias)


def test_a_gated_product_is_transposed_into_columns():
    x, gate, up = integers((27, 40)), integers((40, 21), seed=1), integers((40, 21), seed=2)
    result = tw.gated_matmul(x, gate, up, tw.relu, out=np.empty((21, 27), F32).T, schedule=Packed(3, 2, 16))
    assert_equal(result, np.maximum(product(x, gate), 0) * product(x, up))


def test_an_a_in_place_is_not_read_past_its_edges():
    x, weight = np.full((9, 50), np.nan, F32)[1:8, 2:40], integers((35, 38), BF16)
    x[...] = integers(x.shape)
    schedule = Packed(2, 4, 32, b_in_place=True, a_in_place=True, streams=3)
    assert_equal(tw.matmul(x, tw.pack(weight).T, schedule=schedule), product(x, weight.T))
    with pytest.raises(ValueError, match="to be read in place"):
        tw.matmul(x[:, :37], tw.pack(weight[:, :37]).T, schedule=schedule)


@pytest.mark.parametrize(("a_type", "b_type", "target"), [(BF16, BF16, AVX512_BF16), (U8, I8, VNNI)], ids=["2", "4"])
def test_a_dot_instruction_reads_whole_words_of_a_in_place(a_type, b_type, target):
    options = {"schedule": Packed(2, 1, 16, a_in_place=True), "device": CpuDevice(target), "out_dtype": F32}
    x, weight = np.full((9, 151), 99, a_type)[1:8, 1:141], integers((70, 140), b_type)  # No word is aligned.
    x[...] = integers(x.shape, a_type, seed=1)
    assert_equal(tw.matmul(x, weight.T, **options), product(x, weight.T))
    with pytest.raises(ValueError, match="in whole words"):
        tw.matmul(x[:, :139], weight[:, :139].T, **options)
