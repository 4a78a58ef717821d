"""A and B of different formats are decoded on the way in, and reach the matrix cores."""

import numpy as np
import pytest
from kernels import problem, program_for
from support import BF16, E4M3, E5M2, F16, F32, I8, U8, assert_equal, every_value, integers, product

import tilewright as tw
from tilewright.compiler.ir import types
from tilewright.compiler.printers.cuda import print_cuda
from tilewright.compiler.target import H100
from tilewright.compiler.writer.convert import convert
from tilewright.gemm.formats import FORMATS, Format
from tilewright.planner.choose import choose
from tilewright.runtimes.cuda.nvrtc import compile_cuda
from tilewright.schedules.hopper.schedule import Hopper

PAIRS = [(BF16, I8), (F16, U8), (BF16, E4M3), (F16, E5M2)]
IN_REGISTERS = Hopper(64, 24, 1, cluster_k=2, blocks_per_sm=2, swapped=True, register_a=True)
TALL_IN_REGISTERS = Hopper(256, 32, cluster_n=2, swapped=True, register_a=True)


def weights(dtype, n=72, k=272):
    return integers((n, k), dtype, seed=1).T


@pytest.mark.parametrize("schedule", [IN_REGISTERS, TALL_IN_REGISTERS, Hopper(64, 64, 1), "mma"], ids=str)
@pytest.mark.parametrize(("wide", "narrow"), PAIRS, ids=str)
def test_every_byte_is_decoded_exactly(hopper, wide, narrow, schedule):
    values = every_value(narrow)
    finite = np.resize(values[np.isfinite(values.astype(F32))], 256)
    b = np.stack([np.roll(finite, shift) for shift in range(0, 256, 16)]).T
    a = np.eye(256, dtype=wide)[::11]
    assert_equal(tw.matmul(a, b, device=hopper, schedule=schedule, out_dtype=F32), b[::11].astype(F32))


@pytest.mark.parametrize("schedule", [IN_REGISTERS, "hopper", "mma"], ids=str)
@pytest.mark.parametrize("k", [272, 203])
def test_bytes_in_any_layout_with_a_gate_and_an_epilogue(hopper, schedule, k):
    a, gate, up, bias = integers((20, k), BF16), weights(I8, k=k), integers((k, 72), I8, seed=2), integers(72)
    schedule = Hopper(64, 48, 1, swapped=True, register_a=True) if schedule is IN_REGISTERS else schedule
    same = {"epilogue": lambda x, y: x + y, "operands": (bias,), "out_dtype": F32, "schedule": schedule}
    result = tw.gated_matmul(a, gate, up, tw.relu, device=hopper, **same)
    assert_equal(result, np.maximum(product(a, gate), 0) * product(a, up) + bias)


@pytest.mark.parametrize("family", ["hopper", "mma"])
def test_a_may_be_the_bytes(hopper, family):
    a, b = integers((200, 272), I8), integers((272, 24), F16, seed=1)
    assert_equal(tw.matmul(a, b, device=hopper, schedule=family, out_dtype=F32), product(a, b))


@pytest.mark.parametrize("arch", ["sm_80", "gfx942", "gfx1100"])
@pytest.mark.parametrize(("wide", "narrow"), PAIRS[::2], ids=str)
def test_other_matrix_cores_take_mixed_types(arch, wide, narrow):
    a, b = integers((40, 272), wide), weights(narrow)
    assert_equal(tw.matmul(a, b, device=f"emulator:{arch}", schedule="mma", out_dtype=F32), product(a, b))


@pytest.mark.parametrize("m", [8, 160, 4096])
def test_the_planner_sends_mixed_types_to_wgmma(m):
    work = problem(BF16, m=m, n=8192)
    work = work.map(lambda each: each._replace(dtype=types.I8) if each.name == "b" else each)
    assert choose(work, H100).schedule.innermost.family == "hopper"
    for launch in program_for(work, H100).launches:
        log = compile_cuda(print_cuda(launch.kernel), H100.name).log
        assert "0 bytes spill stores" in log and "C75" not in log


@pytest.fixture
def int4(monkeypatch):
    """A format that the library lacks, added as one record. NumPy keeps each in the low half of a byte."""

    def decode(w, raw, compute):
        return convert(w, ((raw.cast(types.I32) & 15 ^ 8) - 8).cast(types.I8), compute)

    dtype = types.DType("i4", "int", "int4", 1)
    monkeypatch.setitem(FORMATS, dtype, Format(dtype, types.U8, (types.I8, types.F16, types.BF16), decode))
    return dtype.numpy


def test_a_new_format_is_one_record_on_every_device(int4, device):
    b = weights(I8).astype(int4)
    for a in (integers((20, 272)), integers((1, 272), F16), integers((70, 272), I8)):
        result = tw.matmul(a, b, device=device)
        assert_equal(result, product(a, weights(I8)))
        assert tw.check(result, a, b, device=device)
    with pytest.raises(TypeError, match="c: the type int4"):
        tw.matmul(a, b, c=b[:70], device=device)


@pytest.mark.parametrize("schedule", [IN_REGISTERS, Hopper(64, 64, 1), "mma"], ids=str)
def test_a_new_format_reaches_the_matrix_cores(int4, hopper, schedule):
    a = integers((20, 272), BF16)
    result = tw.matmul(a, weights(I8).astype(int4), device=hopper, schedule=schedule, out_dtype=F32)
    assert_equal(result, product(a, weights(I8)))


@pytest.mark.parametrize("schedule", [IN_REGISTERS, Hopper(64, 64, 1), "mma"], ids=str)
@pytest.mark.parametrize("narrow", [E4M3, E5M2], ids=str)
def test_fp8_keeps_its_nans_and_infinities(hopper, narrow, schedule):
    b = np.zeros((256, 256), narrow)
    b[:, 0] = every_value(narrow)
    result = tw.matmul(np.ones((3, 256), BF16), b.T, device=hopper, schedule=schedule, out_dtype=F32)
    np.testing.assert_array_equal(result[1], every_value(narrow).astype(F32))
