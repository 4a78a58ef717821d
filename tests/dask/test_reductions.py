"""Reductions across Dask's blocks give what one call of tw.matmul does."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest
from support import BF16, F32, I8, assert_equal, integers, normal

import tilewright as tw
import tilewright.dask as twd
from tilewright.gemm.epilogue.formula import flattened


def require_same(a, b, chunks, epilogue, operands=(), **same):
    """`chunks` are A's and B's. With small integers, ties are common and sums are exact."""
    wanted = tw.matmul(a, b, epilogue=epilogue, operands=operands, **same)
    found = twd.matmul(*map(da.from_array, (a, b), chunks), epilogue=epilogue, operands=operands, **same)
    assert isinstance(found, tuple) == isinstance(wanted, tuple)
    results = flattened(found)
    for lazy, own, right in zip(results, dask.compute(*results, scheduler="sync"), flattened(wanted), strict=True):
        assert (lazy.shape, lazy.dtype) == (own.shape, own.dtype) == (right.shape, right.dtype)
        np.testing.assert_allclose(own.astype(float), right.astype(float), rtol=1e-6)
    return found


@pytest.mark.parametrize("depth", [4, 2], ids=["whole K", "K in chunks"])
@pytest.mark.parametrize("axis", [-1, 0, None])
def test_each_axis(axis, depth):
    def epilogue(acc):
        return acc.sum(axis), acc.argmin(axis), acc + 1, tw.logsumexp(acc, axis, keepdims=True), acc.max(axis)

    require_same(integers((12, 4)), integers((4, 40)), [(4, depth), (depth, 4)], epilogue)


@pytest.mark.parametrize(("axis", "largest"), [(1, True), (0, False)])
def test_a_top_k_across_chunks_narrower_than_k(axis, largest):
    chunks = [((2, 7, 2), 2), (2, (2,) * 9 + (7,))]
    found = require_same(integers((11, 2)), integers((2, 25)), chunks, lambda acc: tw.topk(acc, 5, axis, largest))
    assert found.indices.chunks[axis] == (5,)


def test_nan_infinities_and_zeros():
    x = normal((6, 12))
    x[0, [9, 5]], x[0, 1], x[1], x[2, [10, 3]], x[3, :8] = np.nan, np.inf, -np.inf, np.inf, -np.inf
    x[4], x[4, 4:], x[5] = -0.0, 0.0, 3e38

    def epilogue(_, x):
        return x.argmax(1), x.argmin(1), tw.logsumexp(x, 1), x.min(1), tw.topk(x, 6, largest=False)

    require_same(integers((6, 2)), integers((2, 12)), [6, 4], epilogue, (x,))


@pytest.mark.parametrize("depth", [4, 2])
def test_indices_are_the_whole_products(depth):
    def epilogue(acc, target):
        causal = tw.where(tw.column_index(acc) <= tw.row_index(acc), acc, -99)
        return causal, tw.sum(tw.where(tw.column_index(acc) == target, acc, 0), -1)

    a, b, chunks = integers((2, 8, 4)), integers((4, 12)), [(1, 4, depth), (depth, 4)]
    require_same(a, b, chunks, epilogue, (np.arange(8)[:, None] + 3,))
    require_same(a, b, chunks, lambda acc: acc + tw.column_index(acc))


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        (((4, 4, 2), (2, 6)), (-2, -1)),
        (((4, 4, 2), (2, 6)), (0, 1)),
        (((4,), (4, 6)), 0),
        (((4, 4, 4), (4,)), None),
        (((4,), (4,)), None),
        (((0, 2), (2, 6)), 1),
    ],
)
def test_batches_vectors_and_empty_arrays(shapes, axis):
    require_same(*map(integers, shapes), [2, 2], lambda acc: acc.argmax(axis))


def test_an_empty_axis():
    a, b = integers((4, 2)), integers((2, 0))
    require_same(a, b, [2, 2], lambda acc: (acc.sum(1), tw.logsumexp(acc)))
    with pytest.raises(ValueError, match="no identity"):
        twd.matmul(a, b, epilogue=tw.max)


def test_only_the_final_result_is_rounded():
    a, b = np.ones((2, 2), BF16), np.ones((2, 8), BF16)
    b[0], b[0, 5] = 256, 258  # The sums are 257 and 259, which bf16 cannot hold.
    b[1, 5] = -0.5
    require_same(a, b, [2, 2], lambda acc: (acc.argmax(1), tw.cast(acc.sum(1), "f32"), tw.cast(acc.max(1), "i8")))


def test_integers_and_bools(device):
    def epilogue(acc):
        return acc.sum(1), (acc > 0).sum(1), (acc > 9).argmax(1)

    a, b = integers((4, 4), I8), integers((4, 8), I8)
    found = dask.compute(*twd.matmul(a, da.from_array(b, 4), epilogue=epilogue, device=device), scheduler="sync")
    for own, right in zip(found, epilogue(a.astype(int) @ b), strict=True):
        assert_equal(own, right, np.int64)


def test_no_block_of_the_product_is_stored():
    a, b = da.ones((2000, 4), dtype=F32), da.ones((4, 8000), dtype=F32, chunks=4000)
    nearest = twd.matmul(a, b, epilogue=lambda acc: acc.argmin(1))
    nearest.compute(scheduler="sync")  # It compiles.
    tracemalloc.start()
    try:
        assert not nearest.compute(scheduler="sync").any()
        assert tracemalloc.get_traced_memory()[1] < 2000 * 4000 * 4 / 8
    finally:
        tracemalloc.stop()
