"""Every family's grouped kernels, with groups that cut M and groups that cut K."""

from dataclasses import replace

import numpy as np
import pytest
from groups import check_groups, grouped_product
from kernels import Altered, tiny_hopper
from ptxas import ptxas_warnings
from support import BF16, F16, F32, I8, I32, assert_close, assert_equal, integers, normal, pretending

import tilewright as tw
from tilewright.compiler.target import FLAGSHIPS, H100
from tilewright.export.processors import BASELINES
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.portable.skinny import Skinny

CUTS = [("m", False), ("m", True), ("k", False)]
ENDS = np.array([0, 1, 71, 71, 204, 221, 221], I32)
HOPPERS = {
    "deferred": Hopper(128, 128, deferred=True),
    "pingpong": Hopper(128, 64, pingpong=True),
    "narrow": Hopper(64, 16, 1, blocks_per_sm=2, swapped=True),
    "stored by columns": Hopper(128, 80, swapped=True, stages_columns=True),
}


@pytest.mark.parametrize(("cut", "gathers"), [*CUTS, ("k", True)])
@pytest.mark.parametrize("schedule", [Packed(4, 2, 16), Packed(6, 2, 32, a_in_place=True, swapped=True), "skinny"])
def test_cpu(schedule, cut, gathers):
    layouts = ("rows", "columns", "rows")
    check_groups("cpu", F32, cut, layouts, gathers, schedule=schedule)


def test_cpu_gathers_rows_that_it_reads_in_place():
    check_groups("cpu", F32, "m", ("padded", "rows", "rows"), gathers=True, schedule=Packed(6, 2, 32, a_in_place=True))


@pytest.mark.parametrize(("cut", "gathers"), CUTS)
def test_amx(cut, gathers):
    device = CpuDevice(replace(BASELINES["x86-64-v4+amx"], threads=2))
    check_groups(device, BF16, cut, gathers=gathers, sides=(48, 64), schedule="amx")


@pytest.mark.parametrize(("cut", "gathers"), CUTS)
@pytest.mark.parametrize("family", ["simt", "direct", "skinny"])
def test_portable_families(gpu, family, cut, gathers):
    check_groups(gpu, F32, cut, gathers=gathers, sides=(20, 36), schedule=family)


def test_each_result_is_stored_once_behind_the_guard_for_idle_blocks(gpu):
    a, b, c = integers((230, 57)), integers((7, 17, 57)).mT, tw.to_device(np.ones((230, 17), F32), gpu)
    tw.grouped_matmul(a, b, ENDS, c=c, out=c, schedule=Skinny(1, 8, 32, 2))
    assert_equal(c, grouped_product(a, b, ENDS, lambda x, _: x + 1))


@pytest.mark.parametrize(("cut", "gathers"), CUTS)
@pytest.mark.parametrize("kind", HOPPERS)
def test_hopper(hopper, kind, cut, gathers):
    routings = ["uneven", "none in any"] if hopper is tiny_hopper() else ["uneven", "none in any", "whole tiles"]
    check_groups(hopper, BF16, cut, gathers=gathers, routings=routings, schedule=HOPPERS[kind])


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("swapped", [False, True], ids=["tokens", "weights"])
def test_hopper_decodes_bytes_in_registers(hopper, swapped, gathers):
    a, b = integers((230, 144), BF16 if swapped else I8), integers((7, 64, 144), I8 if swapped else BF16, 1).mT
    rows = np.arange(230, dtype=I32)[::-1] // 2 if gathers else None
    schedule = Hopper(64, 64, 1, swapped=swapped, register_a=True)
    result = tw.grouped_matmul(a, b, ENDS, rows=rows, out_dtype=F32, device=hopper, schedule=schedule)
    assert_equal(result, grouped_product(a[rows] if gathers else a, b, ENDS))


@pytest.mark.parametrize("cut", "mk")
def test_hopper_multicasts(hopper, cut):
    check_groups(hopper, F16, cut, routings=["uneven"], schedule=Hopper(64, 64, 1, cluster_m=2))


@pytest.mark.gpu
def test_a_busy_card_gathers_and_clips_exactly_every_time(torch):
    """The emulator takes it on trust that wgmma sees what cp.async has brought, and that TMA accepts ragged maps."""
    x, w = (torch.randint(-2, 3, shape, device="cuda").bfloat16() for shape in [(4096, 1024), (32, 1024, 1024)])
    rows, ids = torch.randint(4096, (16384,), device="cuda"), torch.randint(32, (16384,), device="cuda")
    ends = torch.bincount(ids, minlength=32).cumsum(0)
    groups = x[rows].float().tensor_split(ends.tolist()[:-1])
    expected = torch.cat([group @ each.float().T for group, each in zip(groups, w, strict=True)]).bfloat16()
    gradients = torch.stack([group.T @ group for group in groups]).bfloat16()
    for _ in range(50):
        assert torch.equal(tw.grouped_matmul(x, w.mT, ends, rows=rows), expected)
        assert torch.equal(tw.grouped_matmul(x[rows].T, x[rows], ends), gradients)


@pytest.mark.parametrize(("cut", "gathers"), CUTS)
def test_mma(hopper, cut, gathers):
    check_groups(hopper, BF16, cut, gathers=gathers, routings=["uneven"], schedule="mma")


def test_mfma_gathers():
    check_groups(Altered(FLAGSHIPS["gfx942"]), F16, "m", gathers=True, routings=["uneven"], schedule="mma")


@pytest.mark.parametrize(
    ("cut", "gathers", "layouts"),
    [
        ("m", True, ("columns", "rows", "columns")),
        ("m", False, ("columns", "offset", "stepped")),
        ("k", True, ("rows", "columns", "offset")),
    ],
)
def test_no_vector_crosses_a_groups_edge(anywhere, cut, gathers, layouts):
    check_groups(anywhere, F16, cut, layouts, gathers, routings=["uneven"], sides=(64, 64))


@pytest.mark.parametrize("cut", "mk")
def test_bytes(anywhere, cut):
    check_groups(anywhere, I8, cut, gathers=cut == "m", routings=["uneven"], sides=(24, 48))


@pytest.mark.parametrize("cut", "mk")
def test_a_nan_stays_in_its_group(anywhere, cut):
    a, b = integers((230, 64), BF16), integers((7, 64, 64) if cut == "m" else (230, 64), BF16)
    a[[71, 221]] = np.nan
    if cut == "k":
        a, b[[71, 221]] = a.T, np.inf
    with np.errstate(invalid="ignore"):
        expected = grouped_product(a, b, ENDS)
    assert_equal(tw.grouped_matmul(a, b, ENDS, device=anywhere, out_dtype=F32), expected)


def quantised_case(device, format, dtype, gated, **options):
    x, rows = normal((50, 256), dtype), np.random.default_rng(0).integers(0, 50, 230, I32)
    group = (32, 128) if format == "fp8" else None
    gate, up = (tw.quantize(normal((7, 96, 256), seed=seed) / 16, format, group, device) for seed in (1, 2))
    options |= {"up": up.T, "activation": tw.relu} if gated else {}
    result = tw.grouped_matmul(x, gate.T, ENDS, rows=rows, device=device, out_dtype=F32, **options)
    expected = grouped_product(x[rows], gate.dequantize().mT, ENDS)
    if gated:
        expected = np.maximum(expected, 0) * grouped_product(x[rows], up.dequantize().mT, ENDS)
    assert_close(result, expected, 1e-4 if dtype == F32 else 3e-2)


@pytest.mark.parametrize(("format", "family"), [("mxfp4", "streaming"), ("int4", "staged"), ("fp8", "unpack")])
def test_quantised_experts_on_a_cpu(format, family):
    quantised_case("cpu", format, F32, gated=family != "staged", schedule=family)


@pytest.mark.parametrize(("format", "family"), [("mxfp4", "skinny"), ("int4", "simt")])
def test_quantised_experts_on_portable_families(gpu, format, family):
    quantised_case(gpu, format, F32, gated=False, schedule=family)


@pytest.mark.parametrize(("format", "family"), [("mxfp4", "hopper"), ("fp8", "hopper"), ("int4", "mma")])
def test_quantised_experts_on_matrix_cores(hopper, format, family):
    quantised_case(hopper, format, BF16, gated=format == "mxfp4", schedule=family)


def test_packed_experts_on_a_cpu():
    a, weights = integers((230, 40)), integers((7, 50, 40))
    assert_equal(tw.grouped_matmul(a, tw.pack(weights).T, ENDS), grouped_product(a, weights.mT, ENDS))


@pytest.mark.parametrize("cut", "mk")
def test_more_groups_than_one_launch_reaches(portable, cut):
    check_groups(pretending(portable, reach_bytes=1 << 16), F32, cut, routings=["uneven"], sides=(60, 60))


def test_rows_that_one_launch_cannot_reach_are_refused(portable):
    with pytest.raises(ValueError, match="cannot be cut across its groups"):
        check_groups(pretending(portable, reach_bytes=1 << 14), F32, "m", sides=(8, 60))


@pytest.mark.parametrize("rows", [128, 32768])
@pytest.mark.parametrize("product", ["gated", "plain", "gradient"])
def test_a_layers_kernels_compile_cleanly(product, rows):
    def empty(*shape, dtype=BF16):
        return np.zeros(shape, dtype)

    a, weights, options = empty(rows, 768), empty(128, 256, 768).mT, {}
    if product == "gated":
        options = {"up": weights, "activation": tw.silu, "rows": empty(rows, dtype=I32)}
    elif product == "gradient":
        a, weights = a.T, empty(rows, 2048)
    plan = tw.plan(a, weights, offsets=empty(128, dtype=I32), device=Altered(H100), **options)
    assert plan.name.startswith("hopper")
    for launch in plan._plan.planned.program.launches:
        assert not ptxas_warnings(launch.kernel, H100)
