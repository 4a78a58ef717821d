"""tilewright.dask.matmul, on Dask's local schedulers and on a cluster of processes."""

import os
import signal

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from support import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    assert_equal,
    integers,
    normal,
    operand_pair,
    output_of,
    product,
    start_python,
)

import tilewright as tw
import tilewright.dask as twd
from tilewright.dask.blocks import device_here


def computed(x):
    """Each block must have the shape and type that the array declares, which `compute` would not check."""
    x = x.persist(scheduler="threads")
    for index in np.ndindex(x.numblocks):
        block = x.dask[x.name, *index]
        assert block.shape == tuple(sizes[at] for sizes, at in zip(x.chunks, index, strict=True))
        assert block.dtype == x.dtype
    return x.compute(scheduler="sync")


def poisoned(shape, chunks=4):
    def fail(block):
        raise AssertionError("it was computed")

    return da.zeros(shape, chunks=chunks, dtype=F32).map_blocks(fail, meta=np.empty((0,) * len(shape), F32))


@pytest.mark.parametrize(
    "shapes",
    [
        ((9, 11), (11, 7)),
        ((11,), (11,)),
        ((11,), (5, 11, 7)),
        ((5, 9, 11), (11,)),
        ((5, 1, 3, 11), (6, 11, 2)),
        ((1, 1), (1, 7)),
        ((0, 11), (11, 7)),
        ((9, 0), (0, 7)),
        ((0, 2, 11), (1, 11, 7)),
    ],
    ids=str,
)
def test_numpys_shapes_with_chunks_that_do_not_match(shapes):
    a, b = map(integers, shapes)
    expected = product(a, b)
    c = integers(expected.shape[-1:])
    for x, y in [
        (da.from_array(a, 4), da.from_array(b, 5)),
        (a, da.from_array(b, 4)),
        (da.from_array(a, -1), b),
        (a, b),
    ]:
        assert_equal(computed(twd.matmul(x, y)), expected, F32)
        assert_equal(computed(twd.matmul(x, y, c=da.from_array(c, 3))), expected + c, F32)


def test_the_result_has_the_operands_chunks_even_if_some_were_empty():
    a, b = operand_pair(9, 7, 11)
    x, y = da.from_array(a, ((4, 0, 5), (0, 11))), da.from_array(b, ((6, 5), (2, 5)))
    result = twd.matmul(x, y, c=da.ones((9, 7), chunks=1, dtype=F32))
    assert result.chunks == ((4, 5), (2, 5))
    assert_equal(computed(result), product(a, b) + 1)


@pytest.mark.parametrize("blocks", [(2, 3), (1, 45), (6, 19)], ids=str)
def test_chains_and_trees_of_each_kind(blocks):
    side, depth = blocks
    a, b = operand_pair(2 * side, 2 * side, 2 * depth)
    assert_equal(twd.matmul(da.from_array(a, 2), da.from_array(b, 2)).compute(scheduler="sync"), product(a, b))


def quantised(acc, bias, shift):
    y = tw.relu(acc + bias) - shift
    return y, tw.cast(y * 8, "i8"), y > 3


@pytest.mark.parametrize("depth", [5, 19])
@pytest.mark.parametrize(
    ("dtype", "same"),
    [
        (BF16, {}),
        (I8, {"alpha": 0.5, "c": 3, "beta": 2}),
        (I8, {"epilogue": lambda acc: acc / 4, "acc_dtype": "i64"}),
        (F16, {"acc_dtype": "f16", "out_dtype": F32, "schedule": "packed", "precision": "tf32"}),
        (F32, {"epilogue": quantised, "operands": (integers((13, 1)), 2), "alpha": -1, "c": integers(37)}),
    ],
    ids=["bf16", "blas", "widened", "options", "tuple"],
)
def test_results_are_those_of_tw_matmul(dtype, same, depth):
    a, b = operand_pair(dtype=dtype)
    ours = twd.matmul(da.from_array(a, (7, depth)), da.from_array(b, (depth, 20)), **same)
    expected = tw.matmul(a, b, **same)
    assert isinstance(ours, tuple) == isinstance(expected, tuple)
    for lazy, each in zip(*(x if isinstance(x, tuple) else (x,) for x in (ours, expected)), strict=True):
        assert_equal(computed(lazy), each, each.dtype)


def test_several_results_of_two_vectors():
    a = da.from_array(integers(11), 4)
    for result, sign in zip(twd.matmul(a, a, epilogue=lambda acc: (acc, -acc)), (1, -1), strict=True):
        assert_equal(computed(result), sign * product(a, a), F32)


def test_partial_sums_are_not_rounded_to_the_results_type():
    a = da.from_array(np.array([[2048, 1, 1, 1, 1, -2048]], BF16), (1, 2))
    assert_equal(computed(twd.matmul(a, np.ones((6, 1), BF16))), [[4]], BF16)


def test_integer_sums_are_exact_even_if_they_overflow_on_the_way():
    big = np.array([2**30, 2**30, 2**30, -(2**30), -(2**30), 1], I32)
    assert_equal(computed(twd.matmul(da.from_array(big, 1), np.ones(6, I32), acc_dtype="i32")), 2**30 + 1, I32)
    assert_equal(computed(twd.matmul(da.from_array(big.astype(I64), 2), big)), 5 * 2**60 + 1, I64)


def test_the_epilogue_is_traced_once_when_the_graph_is_built():
    (a, b), scales, skip = operand_pair(), [2.0], da.from_array(integers((13, 37)), 6)
    result = twd.matmul(da.from_array(a, 7), b, epilogue=lambda acc: abs(acc) * scales.pop() + skip)
    assert not scales
    assert_equal(computed(result), abs(product(a, b)) * 2 + skip.compute())


def test_it_is_lazy_and_never_computes_what_it_does_not_read():
    a, b = operand_pair(9, 7, 11)
    assert twd.matmul(poisoned((9, 11)), poisoned((11, 7))).shape == (9, 7)
    assert_equal(computed(twd.matmul(da.from_array(a, 4), b, c=poisoned((9, 7)), beta=0)), product(a, b))
    for k in (1, 11):
        assert_equal(computed(twd.matmul(poisoned((9, k)), poisoned((k, 7)), alpha=0, c=5)), np.full((9, 7), 5), F32)


def test_a_graphs_name_depends_on_exactly_its_arguments():
    def name(seed=0, chunks=7, **same):
        a, b = operand_pair(seed=seed)
        return twd.matmul(da.from_array(a, chunks), b, **same).name

    def changes():
        scaled = [{"epilogue": lambda acc, by=by: tw.cast(acc * by, "f16")} for by in (2, 3)]
        others = [{"seed": 1}, {"chunks": 5}, {"device": "cuda:7"}, {"out_dtype": F64}, {"precision": "tf32"}]
        return [name(**same) for same in ({}, {"alpha": 0}, {"c": integers(37)}, *scaled, *others)]

    assert changes() == changes() and len(set(changes())) == len(changes())


def test_errors_are_raised_when_the_graph_is_built():
    a, b = poisoned((9, 11)), poisoned((11, 7))
    for error, message, arguments in [
        (ValueError, r"a has shape \(9, 11\) and b has \(7, 11\)", {"b": b.T}),
        (ValueError, "^b is a scalar", {"b": 2.0}),
        (ValueError, "^a has chunks of unknown size", {"a": a[a[:, 0] > 0]}),
        (ValueError, r"^c has shape \(9,\)", {"c": a[:, 0]}),
        (ValueError, "^precision", {"precision": "half"}),
        (ValueError, "^device: expected one of", {"device": "gpu"}),
        (TypeError, "^b: the type complex64", {"b": b.astype(np.complex64)}),
        (TypeError, "^b: its mask", {"b": np.ma.masked_all((11, 7))}),
        (TypeError, "^acc_dtype", {"acc_dtype": "i32"}),
        (TypeError, "^epilogue: Python cannot branch", {"epilogue": lambda acc: max(acc, 0)}),
        (TypeError, "^out: .*da.store", {"out": np.empty((9, 7))}),
    ]:
        with pytest.raises(error, match=message):
            twd.matmul(**{"a": a, "b": b} | arguments)


@pytest.mark.slow
def test_under_query_planning():
    script = """
        import dask.array as da
        import tilewright as tw
        import tilewright.dask as twd
        from support import assert_equal, operand_pair, integers, product

        assert da.array_expr_enabled()
        (a, b), bias = operand_pair(), integers(37)
        x, y = da.from_array(a.T, 7).T + 1, da.from_array(b, 5)
        expected = product(a + 1, b) + bias
        results = twd.matmul(x, y, epilogue=lambda acc, bias: (acc + bias, -acc - bias), operands=(bias,))
        for result, sign in zip(results, (1, -1)):
            assert_equal((result * sign).compute(), expected)
        assert_equal(twd.matmul(results[0], y.T).persist().compute(), product(expected, b.T))
        assert_equal(twd.matmul(x[0], x[0]).compute(), product(a[0] + 1, a[0] + 1))
        best, total = twd.matmul(x, y, epilogue=lambda acc: (tw.topk(acc, 7), acc.sum()))
        assert_equal(best.indices[2:].compute(), tw.topk(expected - bias, 7).indices[2:])
        assert total.compute() == (expected - bias).sum()
        print(twd.matmul(x, y, alpha=0, c=5).sum().compute())
    """
    assert output_of(start_python(script, DASK_ARRAY__QUERY_PLANNING=True)) == f"{5.0 * 13 * 37}"


def test_on_each_device(device):
    a, b = operand_pair()
    result = twd.matmul(da.from_array(a, (13, 10)), b, epilogue=tw.relu, device=device)
    assert_equal(result.compute(scheduler="threads"), np.maximum(product(a, b), 0), F32)


@pytest.mark.gpu
def test_cupy_blocks_stay_on_their_gpu():
    cupy = pytest.importorskip("cupy")
    a, b = operand_pair()
    result = computed(twd.matmul(da.from_array(cupy.asarray(a), 7, asarray=False), cupy.asarray(b), epilogue=tw.relu))
    assert isinstance(result, cupy.ndarray)
    assert_equal(result.get(), np.maximum(product(a, b), 0))


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_THREADS", raising=False)
    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path,
    )
    with cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.mark.slow
def test_a_cluster_gives_the_same_results_and_survives_a_lost_worker(client, tmp_path):
    """One test, so that no second process of pytest starts a second cluster."""
    a, b, bias = normal((40, 96), BF16), normal((96, 50), BF16), normal(50)
    same = {"epilogue": lambda acc, bias: (tw.cast(acc + bias, "f32"), tw.relu(acc)), "operands": (bias,)}
    x, y = da.from_array(a, (20, 8)), da.from_array(b, (8, 25))
    expected = dask.compute(*twd.matmul(x, y, **same), scheduler="sync")
    assert tw.check(expected, a, b, **same)

    def check(x):
        for ours, each in zip(client.compute(twd.matmul(x, y, **same), sync=True), expected, strict=True):
            assert_equal(ours, each, each.dtype)

    check(x)
    best = twd.matmul(x, y, epilogue=lambda acc: tw.topk(acc, 3)).indices
    assert_equal(client.compute(best, sync=True), best.compute(scheduler="sync"))

    # A task keeps to one core there, and only there.
    def threads():
        return getattr(getattr(device_here(None, [a], ["a"]), "target", None), "threads", "all")

    assert (client.submit(threads).result(), threads()) == (1, "all")

    # The workers' own setting picks the device, and an error there comes back whole.
    client.run(lambda: os.environ.update(TILEWRIGHT_DEVICE="cpu:5"))
    with pytest.raises(tw.UnavailableError, match="no cpu:5"):
        check(x + 0)
    client.run(lambda: os.environ.pop("TILEWRIGHT_DEVICE"))

    def kill_once(block, block_id=None):
        if block_id == (1, 7) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    workers = client.run(os.getpid).values()
    check(x.map_blocks(kill_once, meta=x._meta))
    assert int((tmp_path / "killed").read_text()) in workers


def test_packed_weights_are_refused_but_go_through_map_blocks():
    x, w = normal((6, 64)), tw.quantize(normal((5, 64)), "int4")
    rows = da.from_array(x, chunks=(3, 64))
    with pytest.raises(TypeError, match=r"b: Dask cannot cut a tw\.Packed"):
        twd.matmul(rows, w.T)
    assert tw.check(rows.map_blocks(tw.matmul, w.T, chunks=(3, 5), dtype=F32).compute(), x, w.T)
