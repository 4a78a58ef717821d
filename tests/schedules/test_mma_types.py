"""tf32, split f32 and fp8 through mma.sync."""

from dataclasses import replace

import numpy as np
import pytest
from kernels import Altered, candidates, opencl_target
from support import E4M3, E5M2, F32, assert_equal, normal, product, put

import tilewright as tw
from tilewright.runtimes.registry import get_device

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
TYPES = {
    "tf32": ("tf32", F32, F32, 4e-4),
    "split": ("split", F32, F32, 2e-7),
    "e4m3": ("full", E4M3, E4M3, 1e-4),
    "e5m2 and e4m3": ("full", E5M2, E4M3, 1e-4),
}
EMULATED = [("sm_80", "tf32"), ("sm_100", "split"), ("sm_89", "e5m2 and e4m3"), ("sm_90", "e4m3"), ("sm_120", "e4m3")]


@pytest.mark.parametrize(
    ("device", "kind"),
    [(f"emulator:{arch}", kind) for arch, kind in EMULATED]
    + [pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in TYPES],
)
def test_each_tiling_is_within_its_bound(device, kind):
    precision, a_type, b_type, error = TYPES[kind]
    a, b = normal((72, 164), a_type), normal((164, 136), b_type)
    same = {"precision": precision, "out_dtype": F32, "device": device}
    for schedule, layout in zip(candidates("mma", a, b, **same), ("padded columns", "padded", "offset"), strict=False):
        report = tw.check(
            tw.matmul(put(a, device, layout), put(b, device, layout), schedule=schedule, **same).numpy(), a, b, **same
        )
        assert report.ok and report.relative_error < error


@pytest.mark.parametrize("precision", ["tf32", "split"])
@pytest.mark.parametrize("device", ["emulator:sm_86", CUDA])
def test_rounding_and_special_values(device, precision):
    nans = np.array([0x7FFFFFFF, 0x7F800001], np.uint32).view(F32)
    x = np.array([1024.4, 1024.5, -1024.6, 2047.9, 1e-30, np.inf, -np.inf, *nans], F32)[:, None]
    result = tw.matmul(x, np.array([[1, 0]], F32), precision=precision, device=device, schedule="mma")
    if precision == "tf32":
        x[:5, 0] = 1024, 1025, -1025, 2048, 1298 * 2.0**-110
    with np.errstate(invalid="ignore"):
        assert_equal(result, x * [1, 0])


def test_a_gated_split_product_in_the_little_shared_memory_of_opencl():
    a, gate, up = normal((40, 72)), normal((72, 48)), normal((48, 72), seed=1).T
    result = tw.gated_matmul(a, gate, up, precision="split", device=Altered(opencl_target("sm_80")), schedule="mma")
    assert tw.check(result, a, gate, up=up, activation=tw.silu, precision="split")


def test_the_checker_allows_for_ties_that_round_away_from_zero():
    """To even, the errors of these terms would cancel."""
    a, b = np.tile(F32.type([1024.5, 1025.5, -1025, -1025]), 128), np.ones(512, F32)
    result = tw.matmul(a, b, precision="tf32", device="emulator:sm_80", schedule="mma")
    assert result == 128 and tw.check(result, a, b, precision="tf32")


@pytest.mark.parametrize(("arch", "lost"), [("sm_86", 0), ("sm_89", 31), ("sm_100", 0), ("sm_120", 0)])
def test_only_ada_loses_small_fp8_terms(arch, lost):
    x, device = np.array([256] + [1] * 255).astype(E4M3), f"emulator:{arch}"
    result = tw.matmul(x, x, device=device, schedule="mma")
    assert result == 65536 + 255 - lost and tw.check(result, x, x, device=device)
    assert not tw.check(result - 31, x, x, device="emulator:sm_120")


@pytest.mark.gpu
def test_adas_kernel_runs_on_any_later_card():
    if (usual := get_device("cuda")).target.capability < 89:
        pytest.skip("this card has no fp8")
    ada = type(usual)(usual.index)
    ada.target = replace(usual.target, matrix_cores="sm_89")
    a, b = normal((200, 300), E4M3), normal((300, 264), E5M2)
    plan = tw.plan(a, b, device=ada, schedule="mma")
    assert "fresh" in plan.source
    np.testing.assert_allclose(plan(a, b), product(a, b), atol=0.02)
