"""What the planner chooses for cards, with none present."""

import numpy as np
import pytest
from kernels import problem
from support import BF16, E4M3, F32

import tilewright as tw
from tilewright.compiler.target import FLAGSHIPS, nvidia_matrix_cores
from tilewright.export.targets import AbsentDevice, named_target
from tilewright.planner.choose import choose


def planned(target, batch, m, n, k, dtype):
    a, b = np.empty((batch, m, k), dtype), np.empty((batch, k, n), dtype)
    return tw.plan(a, b, device=AbsentDevice(target, named_target(target))).name


def test_a_card_gets_the_latest_architecture_that_it_has():
    assert [nvidia_matrix_cores(each) for each in (75, 87, 103, 121)] == ["", "sm_86", "sm_100", "sm_120"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"])
def test_matrix_cores_are_chosen_where_they_gain(arch):
    def instruction(dtype, **same):
        schedule = choose(problem(dtype, m=8192, n=8192, **same), FLAGSHIPS[arch]).schedule
        return getattr(schedule, "instruction", "").rpartition(".")[2]

    assert instruction(F32) == ""
    assert instruction(F32, precision="tf32") == "tf32"
    assert instruction(F32, precision="split") == ("bf16" if arch in ("sm_80", "sm_100") else "")
    assert instruction(E4M3) == ("f16" if arch in ("sm_80", "sm_86") else "e4m3")


@pytest.mark.parametrize("target", ["sm_89", "sm_90", "gfx942", "opencl", "wgsl"])
def test_small_matrices_share_blocks(target):
    for sizes, dtype in [((3, 3, 3), F32), ((8, 8, 8), BF16), ((16, 16, 16), BF16), ((32, 1, 32), F32)]:
        assert planned(target, 20_000, *sizes, dtype).startswith("batched")


def test_a_narrow_f32_product_gets_a_narrow_tile():
    assert "x64x" in planned("sm_90", 64, 512, 64, 512, F32)
