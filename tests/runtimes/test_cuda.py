"""What only an NVIDIA GPU has: streams, graphs and other libraries' memory."""

import gc

import numpy as np
import pytest
from families import split_k
from support import BF16, F16, F32, F64, assert_equal, integers, operand_pair, output_of, product, start_python

import tilewright as tw

pytestmark = pytest.mark.gpu

DELAY_CYCLES = 200_000_000
"""Keeps a stream busy for long enough that work wrongly queued elsewhere would overtake it."""


@pytest.fixture
def tensors(torch):
    return lambda *arrays: [torch.tensor(x.astype(F32)).to("cuda", getattr(torch, x.dtype.name)) for x in arrays]


@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
def test_torch_tensors(tensors, dtype):
    a, b = operand_pair(67, 72, 40, dtype)
    x, w = tensors(a, np.ascontiguousarray(b.T))
    for _ in range(2):
        result = tw.matmul(x, w.T)
        assert result.device == x.device
        assert_equal(result, product(a, b).astype(dtype), x.dtype)


def test_host_operands_join_gpu_tensors_but_those_never_move(tensors):
    (a, b), bias = operand_pair(), integers(37)
    x, y = tensors(a, b)
    assert_equal(tw.matmul(x, y, c=bias), product(a, b) + bias)
    with pytest.raises(ValueError, match=r"'cpu', but a is on cuda:0"):
        tw.matmul(x, y, device="cpu")
    with pytest.raises(TypeError, match=r"\.numpy\(\)"):
        np.asarray(tw.to_device(x, "cuda"))


@pytest.mark.parametrize("k", [64, 100], ids=["direct", "repacked"])
def test_work_is_queued_on_the_current_stream(torch, tensors, k):
    a, b = operand_pair(72, 136, k, F16)
    x, y = tensors(a, b)
    late, out = torch.zeros_like(x), tw.matmul(x, y)
    tw.matmul(late, y, out=out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        late.copy_(x)
        assert_equal(tw.matmul(late, y, out=out), product(a, b))


def test_each_product_waits_for_the_one_before(torch, tensors):
    a, shift = integers((1024, 512), F16), np.roll(np.eye(512, dtype=F16), 1, axis=1)
    x, w = tensors(a, shift)
    y = torch.empty_like(x)
    for _ in range(100):
        tw.matmul(x, w, out=y)
        tw.matmul(y, w, out=x)
    assert_equal(x, np.roll(a, 200, axis=1))


@pytest.mark.parametrize("k", [64, 100], ids=["direct", "repacked"])
def test_graph_capture(torch, tensors, k):
    x, y, bias = tensors(*operand_pair(520, 776, k, F16), integers(776, F16))
    tw.matmul(x, y, c=bias, alpha=2)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = tw.matmul(x, y, c=bias, alpha=2)
    for seed in (1, 2):
        a, b = operand_pair(520, 776, k, F16, seed)
        for target, source in zip((x, y), tensors(a, b), strict=True):
            target.copy_(source)
        other = tw.matmul(x, y, c=bias, alpha=3)
        graph.replay()
        assert_equal(result, 2 * product(a, b) + integers(776))
        assert_equal(other, 3 * product(a, b) + integers(776))


def test_a_captured_launch_is_programmatic_only_after_one_of_ours(torch, tensors):
    from tilewright.runtimes.cuda.driver import checked, cu

    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no PDL")
    x, w = tensors(a := integers((136, 256), F16), np.roll(np.eye(256, dtype=F16), 1, axis=1))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(keep_graph=True)):
        result = tw.matmul(tw.matmul(tw.matmul(-x, w), w).neg(), w)
    edges = cu.cuGraphGetEdges(graph.raw_cuda_graph(), 4)
    checked(edges)
    assert sorted(int(each.type) for each in edges[3]) == [0, 0, 0, 1]
    graph.replay()
    assert_equal(result, np.roll(a, 3, axis=1))


@pytest.mark.parametrize("k", [64, 100], ids=["direct", "repacked"])
@pytest.mark.usefixtures("torch")
def test_a_first_call_under_capture(k, tmp_path):
    script = f"""
        import torch
        import tilewright as tw
        a, b = (torch.ones(shape, dtype=torch.float16, device="cuda") for shape in [(520, {k}), ({k}, 776)])
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = tw.matmul(a, b)
        a *= 2
        graph.replay()
        print(result.unique().tolist())
    """
    assert output_of(start_python(script, TILEWRIGHT_CACHE=tmp_path)) == f"[{2 * k}.0]"


def test_an_array_is_shared_with_torch_both_ways(torch):
    a, b = operand_pair(67, 72, 40, BF16)
    result = tw.to_device(a, "cuda") @ tw.to_device(b, "cuda")
    tensor = torch.from_dlpack(result.T)
    assert tensor.is_cuda
    tensor.neg_()
    assert_equal(result, -product(a, b).astype(BF16))
    again = tw.to_device(tensor, "cuda")
    del result
    gc.collect()
    tw.to_device(np.zeros((67, 72), BF16), "cuda")
    tensor.neg_()
    assert_equal(again, product(a, b).T.astype(BF16), BF16)


def test_an_export_to_a_side_stream_waits_for_the_product(torch):
    a, b = operand_pair()
    x, y, out = (tw.to_device(each, "cuda") for each in (a, b, np.zeros((13, 37), F32)))
    tw.matmul(x, y)
    torch.cuda._sleep(DELAY_CYCLES)
    tw.matmul(x, y, out=out)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert_equal(torch.from_dlpack(out), product(a, b))


def test_cupy():
    cupy = pytest.importorskip("cupy")
    a, b = operand_pair(67, 72, 40, F16)
    for stream in (cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True)):
        with stream:
            result = tw.matmul(cupy.asarray(a)[::-1], cupy.asarray(b))
            assert type(result) is cupy.ndarray
            assert_equal(result.get(), product(a[::-1], b), F16)


def test_jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    a, b = operand_pair(67, 72, 40, BF16)
    x, y = jax.numpy.asarray(a), jax.numpy.asarray(b)
    result = tw.matmul(x, y)
    assert isinstance(result, jax.Array)
    assert result.devices() == x.devices()
    assert_equal(result, product(a, b).astype(BF16), BF16)
    with pytest.raises(TypeError, match="immutable"):
        tw.matmul(x, y, out=result)


@pytest.mark.parametrize("k", [8192, 8190], ids=["direct", "repacked"])
def test_streams_never_share_a_workspace(k, torch):
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], [[], []]
    b = torch.ones(k, 16, dtype=torch.float16, device="cuda")
    lefts = [torch.full((16, k), value, dtype=torch.float16, device="cuda") for value in (1, 2)]
    plans = [tw.plan(lefts[0], b, out_dtype=F32, schedule=schedule) for schedule in (None, split_k("cuda"))]
    torch.cuda.synchronize()
    for plan in plans * 50:
        for stream, a, own in zip(streams, lefts, results, strict=True):
            with torch.cuda.stream(stream):
                own.append(plan(a, b))
    torch.cuda.synchronize()
    assert [torch.stack(own).unique().tolist() for own in results] == [[k], [2 * k]]
