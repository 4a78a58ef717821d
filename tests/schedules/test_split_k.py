"""Split-K, whose partial results are reduced within a cluster or by a second launch."""

import numpy as np
import pytest
from families import split_k
from support import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    Guarded,
    assert_equal,
    check_product,
    integers,
    launches,
    normal,
    operand_pair,
    product,
    put,
)

import tilewright as tw
from tilewright.cli.options import is_software
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Simt
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.portable.skinny import Skinny
from tilewright.schedules.split_k import SplitK

SIMT = Simt(tile_m=32, tile_n=32, tile_k=16, buffering="single", unroll=1)


@pytest.mark.parametrize("k", [48, 160, 167], ids=["shortest", "a remainder of 16", "ragged"])
@pytest.mark.parametrize("inner", [SIMT, Skinny(1, 8, 32, 2)], ids=["simt", "skinny"])
def test_split_k_in_any_layout(gpu, inner, k):
    for layouts in [("padded", "padded columns", "padded"), ("reversed", "offset", "columns")]:
        check_product(*operand_pair(5, 37, k), gpu, layouts, schedule=SplitK(inner, 3))


@pytest.mark.slow
def test_split_k_with_batches_a_gate_and_an_epilogue_that_runs_once(gpu):
    a, gate, up, c = (
        integers((2, 1, 9, 100)),
        integers((3, 100, 11), seed=1),
        integers((3, 100, 11), seed=2),
        integers((2, 3, 9, 11)),
    )
    out = Guarded(c, gpu)
    tw.gated_matmul(put(a, gpu), gate, up, tw.relu, c=out.array, out=out.array, schedule=SplitK(SIMT, 2))
    assert_equal(out.numpy(), np.maximum(product(a, gate), 0) * product(a, up) + c)


@pytest.mark.parametrize(("dtype", "result"), [(BF16, BF16), (I8, I32)], ids=str)
def test_partial_results_keep_clear_of_repacked_operands(hopper, dtype, result):
    schedule = SplitK(Hopper(64, 64, 1), 3)
    check_product(*operand_pair(37, 45, 333, dtype), hopper, ("offset", "stepped", "offset"), result, schedule=schedule)


@pytest.mark.parametrize("k", [192, 200, 455], ids=["a step each", "one longer", "two longer"])
@pytest.mark.parametrize("inner", [Hopper(64, 64, 1), Hopper(64, 64, pingpong=True)], ids=["cooperating", "pingpong"])
def test_hopper_leaves_nothing_of_k_for_another_launch(hopper, inner, k):
    a, b = operand_pair(136, 72, k, BF16)
    for layout in ("padded", "padded columns"):
        check_product(a, b, hopper, (layout, "padded", "padded"), schedule=SplitK(inner, 3))
    plan = tw.plan(np.asfortranarray(a), b, device=hopper, schedule=SplitK(inner, 3))
    assert [name.partition("_")[0] for name in launches(plan)] == ["hopper", "reduce"]


def test_splits_may_meet_among_the_parts_of_a_split_f32(hopper):
    a, b = normal((40, 264)), normal((264, 24), seed=1)
    result = tw.matmul(a, b, precision="split", device=hopper, schedule=SplitK(Hopper(64, 64, 1), 4))
    assert tw.check(result, a, b, precision="split").ok


def test_splits_of_weights_that_are_decoded_in_registers(hopper):
    a, b = integers((5, 528), BF16), np.asfortranarray(integers((528, 72), I8, 1))
    schedule = SplitK(Hopper(64, 8, 1, swapped=True, register_a=True), 3)
    assert_equal(tw.matmul(a, b, out_dtype=F32, device=hopper, schedule=schedule), product(a, b))


def test_clusters_split_the_splits_of_a_batch(hopper):
    a, b = integers((2, 40, 456), F16), integers((456, 24), F16, seed=1)
    result = tw.matmul(a, b, out_dtype=F32, device=hopper, schedule=SplitK(Hopper(64, 64, 1, cluster_k=2), 3))
    assert_equal(result, product(a, b))


@pytest.mark.parametrize("blocks", [2, 3, 8])
def test_a_cluster_splits_k(hopper, blocks):
    schedule = Hopper(64, 8, 1, cluster_k=blocks, blocks_per_sm=2, swapped=True)
    for layout in ("padded", "padded columns"):
        check_product(
            *operand_pair(5, 72, 64 * blocks + 72, F16), hopper, (layout, layout, "offset"), schedule=schedule
        )


def test_a_cluster_splits_k_of_a_gated_product(hopper):
    (a, gate), up, bias = operand_pair(70, 72, 200, BF16), integers((200, 72), BF16, 3), integers(72)
    same = {"epilogue": lambda x, y: x + y, "operands": (bias,), "out_dtype": F32, "device": hopper}
    result = tw.gated_matmul(a, gate, up, tw.relu, schedule=Hopper(64, 128, 1, cluster_k=3), **same)
    assert_equal(result, np.maximum(product(a, gate), 0) * product(a, up) + bias)


@pytest.mark.parametrize(
    ("schedule", "reason"), [(SplitK(SIMT, 9), "too short for 9 splits"), (Hopper(64, 64, 1, cluster_k=4), "too short")]
)
def test_a_k_too_short_for_its_splits_is_refused(schedule, reason):
    with pytest.raises(ValueError, match=reason):
        tw.plan(*operand_pair(k=128, dtype=F16), device="emulator:sm_90", schedule=schedule)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
def test_the_planner_chooses_split_k_for_a_long_k(arch, dtype):
    plan = tw.plan(np.empty((64, 65536), dtype), np.empty((65536, 64), dtype), device=f"emulator:{arch}")
    assert launches(plan)[-1].startswith("reduce")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [None, tw.schedules.Direct()], ids=["default", "unsplit"])
def test_a_gpu_counts_past_2_to_the_24(opencl, schedule):
    x = np.broadcast_to(np.ones(3, F32), (2**24 + 2**20, 3))
    assert_equal(tw.matmul(x.T, x, device=opencl, schedule=schedule), np.full((3, 3), len(x)))


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_split_k_gives_the_same_bits_on_every_run(device, dtype):
    a, b = put(normal((16, 8192), dtype), device), put(normal((8192, 24), dtype), device)
    runs = 8 if is_software(get_device(device)) else 100
    for schedule in (None, split_k(device)):
        assert len({tw.matmul(a, b, out_dtype=F32, schedule=schedule).numpy().tobytes() for _ in range(runs)}) == 1
