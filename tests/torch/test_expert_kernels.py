"""The sort and the combination of an expert layer: on the CPU, in the emulator, through NVRTC, and on a card."""

import sys

import numpy as np
import pytest
from ptxas import ptxas_warnings
from support import BF16, F16, F32, F64, normal

from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir import types
from tilewright.compiler.target import FLAGSHIPS, H100
from tilewright.gemm.formats import element_type
from tilewright.runtimes.base import DEFAULT_STREAM
from tilewright.runtimes.registry import get_device
from tilewright.torch.moe import sort
from tilewright.torch.moe.combine import Combine
from tilewright.torch.moe.sort import MAX_EXPERTS, Sort

everywhere = pytest.mark.parametrize("name", ["emulator:sm_90", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def run(name, work, top, size, inputs, outputs):
    """`outputs` has each one's length and type. The emulator reports a race, or a read of what nothing wrote."""
    device = get_device(name)
    program = work.program(top, device.target)
    arrays = [Strided.from_numpy(each, "").copy_to(device, DEFAULT_STREAM) for each in inputs]
    arrays += [Strided.empty((length,), dtype, device, DEFAULT_STREAM) for length, dtype in outputs]
    workspace = device.allocate(program.workspace_bytes + 1, DEFAULT_STREAM)
    device.load(program)((*(each.address for each in arrays), workspace.address), DEFAULT_STREAM, size)()
    return [each.to_host() for each in arrays[len(inputs) :]]


def check_sort(name, ids, experts, dtype=F32):
    count, top, weights = ids.size, ids.shape[1], normal(ids.shape, dtype)
    scales = types.F64 if dtype == F64 else types.F32
    work = Sort.of(count, experts, element_type(ids.dtype, ""), element_type(weights.dtype, ""), scales)
    outputs = [(count, types.I32), (count, types.I32), (count, scales), (experts, types.I32)]
    tokens, slots, scales, offsets = run(name, work, top, count, [ids, weights], outputs)
    buckets = np.where((ids >= 0) & (ids < experts), ids, experts).ravel()
    order = np.argsort(buckets, kind="stable")
    assert np.array_equal(offsets, np.bincount(buckets, minlength=experts)[:experts].cumsum())
    assert np.array_equal(slots[order], np.arange(count))
    assert np.array_equal(tokens, order // top)
    assert np.array_equal(scales, weights.ravel()[order].astype(scales.dtype))


@everywhere
@pytest.mark.parametrize(
    ("tokens", "top", "experts", "ids_type", "dtype"),
    [
        (16, 8, 128, np.int64, BF16),
        (1, 1, 1, np.int32, F64),
        (128, 8, 31, np.int64, F32),  # A full block.
        (1025, 3, 32, np.int32, F16),
        (300, 6, 512, np.int64, F32),  # Fewer warps.
        (23, 3, MAX_EXPERTS, np.int64, F32),
    ],
)
def test_the_sort_is_stable_and_puts_skipped_choices_last(name, tokens, top, experts, ids_type, dtype):
    ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, top)).astype(ids_type)
    ids[0, 0] = np.iinfo(ids_type).max // 2 + 1  # Its low half is an expert's number.
    check_sort(name, ids, experts, dtype)


@everywhere
def test_the_sort_takes_several_tiles_in_a_block_and_none_in_the_last(name, monkeypatch):
    monkeypatch.setattr(sort, "_MAX_BLOCKS", 8)
    ids = np.random.default_rng(0).geometric(0.6, (2200, 4)) - 1
    check_sort(name, ids, 5)


@pytest.mark.gpu
def test_the_sort_of_a_training_batch():
    check_sort("cuda", np.random.default_rng(0).integers(0, 128, (32769, 8)), 128, BF16)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "width", "top"), [(BF16, 1032, 8), (F16, 36, 3), (F32, 37, 2), (F64, 6, 1), (BF16, 7, 20)]
)
def test_the_combination_adds_in_order_and_rounds_once(name, dtype, width, top):
    tokens, own = 9, element_type(np.dtype(dtype), "")
    rows = normal((tokens * top, width), dtype)
    slots = np.random.default_rng(0).permutation(tokens * top).astype(np.int32).reshape(tokens, top)
    (sums,) = run(name, Combine(own, width), top, tokens, [rows, slots], [(tokens * width, own)])
    expected = sum(rows[column].astype(F64 if dtype == F64 else F32) for column in slots.T)
    assert np.array_equal(sums, expected.astype(dtype).ravel())


@pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
@pytest.mark.parametrize("target", [H100, FLAGSHIPS["sm_80"]], ids=lambda each: each.name)
def test_nvrtc_compiles_them_without_spills(target):
    works = [Sort.of(count, 128, types.I64, types.BF16, types.F32) for count in (128, 1 << 18)]
    for work in [*works, Combine(types.BF16, 2048)]:
        for launch in work.program(8, target).launches:
            assert not ptxas_warnings(launch.kernel, target)
