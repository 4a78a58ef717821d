"""Each kind of array goes in, and the result is of `a`'s kind."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from support import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, I64, assert_equal, integers, operand_pair, product

import tilewright as tw


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_lists_and_buffers():
    assert_equal(tw.matmul([[1, 2], [3, 4]], [[5], [7]]), [[19], [43]], I64)
    assert_equal(tw.matmul(((0.5, 2),), [4, 3], c=[1]), [9], F64)
    a, b = operand_pair()
    assert_equal(tw.matmul(memoryview(a), b), product(a, b), F32)


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


def field(x):
    records = np.zeros(x.shape, [("tag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


def at_an_odd_address(x):
    return np.frombuffer(bytearray(1) + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize("awkward", [swapped, field, at_an_odd_address])
def test_byte_swapped_and_misaligned_numpy_arrays_are_accepted(device, awkward):
    for seed in range(2):
        (a, b), c = operand_pair(67, 45, 35, seed=seed), integers((67, 45), seed=seed)
        assert_equal(tw.matmul(awkward(a), awkward(b), device=device), product(a, b), F32)
        out = awkward(c)
        assert tw.matmul(a, b, c=out, out=out, device=device) is out
        assert_equal(out, product(a, b) + c)


def test_a_copy_never_expands_a_view_beyond_the_hosts_memory():
    broadcast = np.broadcast_to(np.arange(2**21, dtype=">f4"), (2**21, 2**21))
    assert tw.to_device(broadcast, "cpu").strides == (0, 4)
    assert_equal(tw.matmul(broadcast[:3, :4], np.ones(4, F32)), [6, 6, 6])
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(2**22, F32), 2**21)
    with pytest.raises(MemoryError, match="a dense copy of an array needs"):
        tw.to_device(windows, "cpu")


def test_read_only_inputs_and_memory_maps(device, tmp_path):
    a, b = operand_pair()
    np.save(tmp_path / "a.npy", a)
    b.flags.writeable = False
    assert_equal(tw.matmul(np.load(tmp_path / "a.npy", mmap_mode="r"), b, device=device), product(a, b))


def test_results_are_fresh_and_arguments_are_not_kept(device):
    a, b = operand_pair(3, 11, 23)
    first, second = tw.matmul(a, b, device=device), tw.matmul(a, b, device=device)
    assert first.flags.writeable and first.flags.c_contiguous and not np.shares_memory(first, second)
    references = [weakref.ref(each) for each in (a, b, first, second)]
    del a, b, first, second
    gc.collect()
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, E4M3, I8], ids=str)
def test_torch_tensors(device, torch, dtype):
    a, b = operand_pair(dtype=dtype)
    x, y = (torch.from_numpy(each.astype(F32)).to(getattr(torch, dtype.name)) for each in (a, b))
    for _ in range(2):
        result = tw.matmul(x, y, device=device)
        assert result.dtype == {E4M3: torch.float32, I8: torch.int32}.get(dtype, x.dtype)
        assert result.is_cpu and result.is_contiguous()
        assert_equal(result, product(a, b))


@pytest.mark.parametrize("shapes", [((7,), (7,)), ((2, 1, 3, 7), (7, 5)), ((0, 7), (7, 5)), ((3, 0), (0, 5))])
def test_torch_shapes(torch, shapes):
    a, b = map(integers, shapes)
    for _ in range(2):
        assert_equal(tw.matmul(torch.from_numpy(a), torch.from_numpy(b)), product(a, b), torch.float32)


def test_torch_views_and_options(torch):
    a, w, c = (torch.from_numpy(integers(shape)) for shape in [(15, 22), (37, 19), (37,)])
    result = tw.matmul(a[2:, 3:], w.T, c=c.expand(13, 37), out_dtype=torch.float16, device=torch.device("cpu"))
    assert_equal(result, product(a[2:, 3:], w.T) + c.numpy(), torch.float16)


def test_a_lazily_negated_tensor_keeps_its_sign(torch):
    a, b = map(torch.from_numpy, operand_pair())
    pairs = torch.complex(a, a)
    assert_equal(tw.matmul(pairs.imag, b), product(a, b))
    assert_equal(tw.matmul(pairs.conj().imag, b), -product(a, b))


def test_the_result_is_of_the_first_arguments_kind(torch):
    a, b = operand_pair()
    kinds = {np.ndarray: np.array, torch.Tensor: torch.tensor, tw.Array: lambda x: tw.to_device(x, "cpu")}
    for kind, make in kinds.items():
        for make_other in kinds.values():
            result = tw.matmul(make(a), make_other(b))
            assert type(result) is kind
            assert_equal(result, product(a, b))


PATHS = {
    "a": lambda a, b, c: tw.matmul(a, b),
    "b": lambda a, b, c: tw.plan(a.detach(), b.detach())(a, b),
    "gate": lambda a, b, c: tw.gated_matmul(a, b, b.detach(), lambda x: x * 0 + 1),
    "up": lambda a, b, c: tw.gated_matmul(a, b.detach(), b, lambda x: x * 0 + 1),
    "c": lambda a, b, c: tw.matmul(a, b, c=c),
    "operands": lambda a, b, c: tw.matmul(a, b, epilogue=lambda acc, c: acc + c, operands=(c,)),
    "an array that the epilogue captures": lambda a, b, c: tw.matmul(a, b, epilogue=lambda acc: acc + c),
    "out": lambda a, b, c: tw.matmul(a, b, out=c),
}


@pytest.mark.parametrize("argument", PATHS)
def test_gradients_are_never_dropped_silently(torch, argument):
    """Nor once the same call is known from a time when it needed none."""
    arrays = [*map(torch.from_numpy, operand_pair()), torch.zeros(13, 37)]
    tracked = {"a": 0, "b": 1, "gate": 1, "up": 1}.get(argument, 2)
    PATHS[argument](*arrays)
    arrays[tracked] = torch.nn.Parameter(arrays[tracked])
    for mode in (torch.no_grad, torch.inference_mode):
        with pytest.raises(TypeError, match=rf"^{argument}\S*: .*gradients.*tilewright\.torch\.matmul"):
            PATHS[argument](*arrays)
        with mode():
            assert_equal(PATHS[argument](*arrays).detach().numpy(), product(*operand_pair()))


def test_autograd_notices_that_out_was_overwritten(torch):
    a, b = map(torch.from_numpy, operand_pair())
    for _ in range(2):
        out = torch.ones(13, 37)
        loss = (torch.ones(1, requires_grad=True) * out).sum()
        tw.matmul(a, b, out=out)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


def test_tensors_without_plain_memory_are_refused(torch):
    a, b = map(torch.from_numpy, operand_pair())
    tw.matmul(a, b)
    with pytest.raises(TypeError, match=r"^a: .*sparse"):
        tw.matmul(a.to_sparse(), b)
    with pytest.raises(tw.UnavailableError, match=r"^b: .*meta"):
        tw.matmul(a, b.to("meta"))
    with pytest.raises(TypeError, match=r"^a: "):
        torch.vmap(lambda x: tw.matmul(x, b))(a.expand(2, 13, 19))
    freed = a.clone()
    freed.untyped_storage().resize_(0)  # As sharded training does between a parameter's uses.
    with pytest.raises(TypeError, match=r"^a: .*no memory"):
        tw.matmul(freed, b)


def test_an_array_stays_on_its_device(device):
    a, b = operand_pair()
    x, y = tw.to_device(a, device), tw.to_device(b, device)
    assert (x.shape, x.dtype, x.T.shape) == ((13, 19), F32, (19, 13))
    assert x.device.partition(":")[0] == device
    assert x.device in [each.name for each in tw.devices()]
    assert "(13, 19)" in repr(x)
    result = x @ y @ y.T
    assert (type(result), result.device) == (tw.Array, x.device)
    assert_equal(result, product(product(a, b), b.T), F32)
    assert_equal(x @ b, product(a, b))
    assert type(a @ y) is np.ndarray
    assert_equal(a @ y, product(a, b))


def test_to_device_and_numpy_both_copy(device):
    a = integers((3, 5))
    x, original = tw.to_device(a, device), a.copy()
    a += 1
    x.numpy()[...] = 9
    assert_equal(x, original)


@pytest.mark.parametrize("dtype", [F32, BF16, E5M2, I8, I32, bool], ids=str)
def test_to_device_keeps_values_whatever_the_layout(device, dtype):
    x = integers((4, 5, 6), dtype)
    for view in (x, x.T, x[::-1, 1:, ::2], np.broadcast_to(x[0, :, :1], (2, 5, 3)), x[:0], x[1, 2, 3, ...]):
        assert_equal(tw.to_device(view, device), view, dtype)
        assert_equal(tw.to_device(view, device).T, view.T)
        assert_equal(tw.to_device(tw.to_device(view, device), "cpu"), view)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_an_array_is_never_duplicated_by_its_address(device, duplicate):
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        duplicate(tw.to_device(integers((3, 4)), device))


class Flattered(np.ndarray):
    """Its `strides` say nothing of its memory."""

    strides = (0, 0)


def test_a_memmap_takes_the_plain_arrays_path(tmp_path, monkeypatch):
    a, weight = np.arange(12, dtype=np.float32).reshape(3, 4), np.memmap(tmp_path / "w", np.float32, "w+", shape=(4, 5))
    weight[:] = np.arange(20).reshape(4, 5)
    tw.matmul(a, np.array(weight))
    monkeypatch.setattr("tilewright.api.functions.Call", None)
    result = tw.matmul(a.view(np.memmap), weight)
    assert type(result) is np.ndarray and np.array_equal(result, a @ weight)


def test_a_subclass_that_is_more_than_an_array_is_looked_at_on_every_call():
    a = np.arange(9, dtype=np.float32).reshape(3, 3)
    for b in (a, a.T, a, a.T):
        assert np.array_equal(tw.matmul(a, b.view(Flattered)), a @ b)
        assert np.array_equal(tw.matmul(a, np.ma.array(b)), a @ b)
    with pytest.raises(TypeError, match="its mask would be ignored"):
        tw.matmul(a, np.ma.masked_equal(a, 4))
