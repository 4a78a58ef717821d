"""The AMD kernels, as HIP and as OpenCL C, compile to code objects with their matrix instructions and no spills."""

import re

import numpy as np
import pytest
from amd_tools import build
from kernels import Altered, opencl_target, problem, program_for
from support import BF16, E4M3, F16, F32, F64, I8, I32

import tilewright as tw
from tilewright.compiler.target import FLAGSHIPS
from tilewright.schedules.mma.schedule import Mma

TYPES = {"gfx90a": (F16, BF16, F32, F64), "gfx942": (F16, BF16, F32, F64, I8)}
TYPES |= {"gfx1100": (F16, BF16), "gfx1200": (F16, BF16)}


def assert_uses_the_matrix_cores(work, target, folder, most=None):
    for schedule in list(Mma.configs(work, target))[:most]:
        kernel = program_for(work, target, schedule).launches[-1].kernel
        # CDNA 2 spells its instructions with an underscore less.
        assert re.search(schedule.instruction.replace("_", "_?"), build(kernel, target, folder))


@pytest.mark.parametrize("language", ["hip", "opencl"])
@pytest.mark.parametrize(("arch", "dtype"), [(arch, each) for arch in TYPES for each in TYPES[arch]], ids=str)
def test_each_candidate_uses_the_matrix_cores(arch, dtype, language, tmp_path):
    target = FLAGSHIPS[arch] if language == "hip" else opencl_target(arch)
    # Both languages go to one back end, so OpenCL C has every tiling in one type, and one tiling in the others.
    most = 1 if language == "opencl" and dtype != F16 else None
    assert_uses_the_matrix_cores(problem(dtype, "tn" if dtype == BF16 else "nt"), target, tmp_path, most)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TYPES)
def test_with_a_gate_and_an_epilogue(arch, tmp_path):
    work = problem(F16, "nn", gated=True, epilogue=lambda x, bias: tw.gelu(x + bias), operands=["row"])
    assert_uses_the_matrix_cores(work, FLAGSHIPS[arch], tmp_path)


@pytest.mark.parametrize("family", ["simt", "skinny", "direct", "mma"])
def test_the_other_kernels_as_hip(family, tmp_path):
    target = FLAGSHIPS["gfx942"]
    work = problem(F16 if family == "mma" else E4M3, ragged=3, batch=(2,))
    for launch in program_for(work, target, family).launches:
        assert launch.kernel.name in build(launch.kernel, target, tmp_path)


@pytest.mark.parametrize("cut", ["m", "k"])
def test_grouped_products_that_gather(cut, tmp_path):
    target = FLAGSHIPS["gfx942"]
    a, b = np.zeros((1024, 512), F16), np.zeros((8, 512, 256) if cut == "m" else (512, 256), F16)
    plan = tw.plan(a, b, offsets=np.zeros(8, I32), rows=np.zeros(1024, I32), device=Altered(target), schedule="mma")
    listings = [build(launch.kernel, target, tmp_path) for launch in plan._plan.planned.program.launches]
    assert "v_mfma" in listings[-1]


@pytest.mark.parametrize(("arch", "language"), [("gfx942", "hip"), ("gfx1100", "opencl")])
def test_reductions_shuffle_within_a_wave(arch, language, tmp_path):
    target = FLAGSHIPS[arch] if language == "hip" else opencl_target(arch)
    main, merge = program_for(problem(F16, epilogue=lambda x: tw.argmax(x, -1)), target, "mma").launches
    assert "ds_bpermute" in build(main.kernel, target, tmp_path)
    assert merge.kernel.name in build(merge.kernel, target, tmp_path)
