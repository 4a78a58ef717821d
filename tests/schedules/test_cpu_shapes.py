"""The CPU's kernels for tiny matrices, a short K, dot products and symmetric results."""

import numpy as np
import pytest
from kernels import with_threads
from support import BF16, F16, F32, F64, I8, I32, assert_equal, check_product, integers, launches, normal, product

import tilewright as tw
from tilewright.schedules.cpu.tiny import Tiny
from tilewright.schedules.cpu.vecdot import Vecdot
from tilewright.schedules.split_k import SplitK

MIXED_LAYOUTS = [("rows", "rows", "rows"), ("columns", "stepped", "padded"), ("reversed", "columns", "columns")]


def stacks(batch, m, n, k, dtype=F32):
    return integers((*batch, m, k), dtype), integers((*batch, k, n), dtype, seed=1)


@pytest.mark.parametrize(
    ("batch", "sizes", "kernel"),
    [
        ((20_001,), (3, 3, 3), "tiny"),
        ((), (100_003, 3, 3), "tiny"),
        ((), (50_001, 3, 0), "tiny"),
        ((), (701, 333, 5), "shallow"),
        ((), (5, 30_001, 3), "shallow"),
        ((70_001,), (1, 1, 3), "vecdot"),
        ((301,), (1, 1, 1003), "vecdot"),
        ((), (1, 1, 300_007), "vecdot"),
    ],
    ids=str,
)
def test_long_products_of_small_sizes_are_shared_among_the_threads(batch, sizes, kernel):
    a, b = stacks(batch, *sizes)
    plan = tw.plan(a, b, device=with_threads(3))
    assert launches(plan)[0].startswith(kernel) and "on 3 threads" in plan.explain()
    assert_equal(plan(a, b), product(a, b))


def test_small_products_compile_no_kernel_for_their_sizes():
    assert not any("tiny" in launches(tw.plan(*stacks((), size, size, size)))[0] for size in (2, 3, 8, 16))


@pytest.mark.parametrize("layouts", MIXED_LAYOUTS, ids="-".join)
@pytest.mark.parametrize(("schedule", "sizes"), [(Tiny(), (7, 3, 5)), (Tiny(True), (5, 11, 2))], ids=str)
def test_tiny_takes_any_strides(schedule, sizes, layouts):
    check_product(*stacks((9,), *sizes), "cpu", layouts, schedule=schedule)


@pytest.mark.parametrize("layouts", [("padded", "padded columns", "rows"), *MIXED_LAYOUTS[1:]], ids="-".join)
@pytest.mark.parametrize("schedule", [Vecdot(1), Vecdot(4)], ids=str)
def test_vecdot_on_both_sides_of_every_edge(schedule, layouts):
    for k in (2, 7, 8, 9, 31, 32, 33, 64_000, 64_001):
        check_product(*stacks((7,), 1, 1, k), "cpu", layouts, schedule=schedule)


@pytest.mark.parametrize("dtype", [F64, F16, BF16, I8], ids=str)
@pytest.mark.parametrize(
    ("schedule", "sizes"), [("tiny", (2, 13, 9)), ("shallow", (7, 41, 9)), ("vecdot", (6, 1, 21))], ids=str
)
def test_other_types(schedule, sizes, dtype):
    check_product(*stacks((3,), *sizes, dtype), "cpu", dtype=I32 if dtype == I8 else None, schedule=schedule)


@pytest.mark.parametrize(
    ("schedule", "m", "n"),
    [(Tiny(), 5, 3), (Tiny(True), 5, 3), (Vecdot(4), 1, 1), (Vecdot(4), 6, 1), ("shallow", 8, 19)],
    ids=str,
)
def test_a_gated_product_with_broadcast_batches_and_a_bias(schedule, m, n):
    a, gate, up = integers((3, 1, m, 4)), integers((3, 7, 4, n), seed=1), integers((3, 7, 4, n), seed=2)
    c = integers((7, 1, n), seed=3)
    result = tw.gated_matmul(a, gate, up, tw.relu, c=c, schedule=schedule)
    assert_equal(result, np.maximum(product(a, gate), 0) * product(a, up) + c)


@pytest.mark.parametrize("layouts", MIXED_LAYOUTS[:2], ids="-".join)
def test_shallow_on_both_sides_of_every_edge(layouts):
    edges = [(m, 37, 5) for m in (2, 5, 6, 7, 13)] + [(7, n, 5) for n in (3, 7, 8, 9, 15, 16, 17, 63, 64, 65)]
    for sizes in [*edges, (7, 37, 0), *((7, n, 64) for n in (1023, 1025, 1033, 1064, 2050, 2090))]:
        check_product(*stacks((), *sizes), with_threads(1), layouts, schedule="shallow")


@pytest.mark.parametrize(("schedule", "n", "k"), [("tiny", 3, 3), ("shallow", 19, 3), ("shallow", 125, 40)])
def test_an_update_in_place_for_any_m(schedule, n, k):
    b = integers((k, n), seed=1)
    for m in (2, 3, 29, 30, 31):
        a, c = integers((m, k)), integers((m, n), seed=2)
        expected = product(a, b) + c
        assert_equal(tw.matmul(a, b, c=c, out=c, schedule=schedule), expected)


@pytest.mark.parametrize("schedule", [Vecdot(4), SplitK(Vecdot(1), 5)], ids=str)
def test_a_dots_bits_do_not_depend_on_the_number_of_threads(schedule):
    a, b = normal((1003, 1, 200)), normal((1003, 200, 1))
    assert len({tw.matmul(a, b, device=with_threads(count), schedule=schedule).tobytes() for count in (1, 3, 16)}) == 1


def test_one_dot_counts_past_2_to_the_24():
    ones = np.broadcast_to(np.float32(1), 2**28)
    assert tw.matmul(ones, ones, schedule=Vecdot(1)) == 2**28


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        ("tiny", "K, and M or N, to be at most 16"),
        ("shallow", "K to be at most 64"),
        ("vecdot", "M or N to be 1"),
        (Vecdot(3), "dots must be one of"),
    ],
    ids=str,
)
def test_a_product_of_another_shape_is_refused(schedule, reason):
    with pytest.raises(ValueError, match=reason):
        tw.matmul(*stacks((), 17, 18, 65), schedule=schedule)


def mirrors(a, b, **same):
    return launches(tw.plan(a, b, **same))[-1].startswith("mirror")


@pytest.mark.parametrize("threads", [1, 3, 14])
@pytest.mark.parametrize(("side", "k"), [(67, 9001), (256, 300), (601, 270)], ids=str)
def test_a_matrix_times_its_own_transpose_mirrors_one_triangle(side, k, threads):
    x, device = integers((k, side)), with_threads(threads)
    out = np.full((side, side), np.nan, F32)
    assert threads == 14 or mirrors(x.T, x, device=device)
    assert_equal(tw.matmul(x.T, x, out=out, device=device), product(x.T, x))


@pytest.mark.parametrize("side", [3, 40, 203])
def test_such_a_product_is_exactly_symmetric(side):
    x = normal((side, 2001))
    result = tw.matmul(x, x.T)
    assert np.array_equal(result, result.T) and tw.check(result, x, x.T)


def test_every_result_of_a_batch_is_mirrored_whatever_its_strides():
    x, shift = integers((3, 150, 301), F64), integers((3, 1, 1), F64)
    outs = np.zeros((3, 150, 150)).transpose(0, 2, 1), np.zeros((3, 150, 300), bool)[..., ::2]
    same = {"epilogue": lambda acc, shift: (acc + shift, acc > 0), "operands": (shift,), "out": outs}
    assert mirrors(x, x.swapaxes(1, 2), device=with_threads(1), **same)
    tw.matmul(x, x.swapaxes(1, 2), device=with_threads(1), **same)
    assert_equal(outs[0], product(x, x.swapaxes(1, 2)) + shift)
    assert_equal(outs[1], product(x, x.swapaxes(1, 2)) > 0)


def test_a_plan_follows_the_addresses_of_each_call():
    x, y = integers((300, 200)), integers((300, 200), seed=1)
    for multiply in (tw.matmul, tw.plan(x.T, x), tw.plan(x.T, y)):
        for a, b in [(x.T, x), (x.T, y), (y.T, y), (y.T, x)]:
            assert_equal(multiply(a, b), product(a, b))
    assert not mirrors(x.T, y)


def test_one_address_is_not_enough():
    x, bias = integers((300, 300)), integers(300)
    assert_equal(tw.matmul(x, x), product(x, x))
    assert_equal(tw.matmul(x.T, x, c=bias), product(x.T, x) + bias)
    assert_equal(tw.matmul(x[:150], x[::2].T), product(x[:150], x[::2].T))
    signed = integers((300, 300), I8)
    assert_equal(tw.matmul(signed.T, signed.view(np.uint8)), product(signed.T, signed.view(np.uint8)))


def test_an_export_takes_any_two_arrays(tmp_path):
    x = integers((300, 200))
    assert "mirror" not in str(tw.plan(x.T, x).export(tmp_path))


@pytest.mark.parametrize("threads", [2, 14])
@pytest.mark.parametrize("side", [200, 768])
def test_large_operands_with_no_unit_stride_are_packed(side, threads):
    a, b = (np.empty((side, 2 * side), F32)[:, ::2] for _ in "ab")
    assert tw.plan(a, b, device=with_threads(threads)).name.startswith("packed")
