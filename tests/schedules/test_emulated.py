"""The shipped kernels, run by the emulator for each architecture."""

from dataclasses import replace

import numpy as np
import pytest
from kernels import HOPPER_KINDS, Altered, candidates, opencl_target, rewritten, tiny_hopper
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    F64,
    I8,
    I32,
    Guarded,
    assert_equal,
    check_product,
    integers,
    normal,
    operand_pair,
    pretending,
    product,
    put,
)

import tilewright as tw
from tilewright.compiler.ir import nodes as ir
from tilewright.runtimes.registry import get_device
from tilewright.schedules.hopper.schedule import Hopper

MATRIX_TYPES = {
    **dict.fromkeys(("sm_80", "sm_90"), (F16, BF16, F64, I8)),
    "gfx90a": (F16, BF16, F32, F64),
    "gfx942": (F16, BF16, F32, F64, I8),
    **dict.fromkeys(("gfx1100", "gfx1200"), (F16, BF16)),
}
TRANSPOSES = [("padded", "padded columns", "padded"), ("padded columns", "padded", "padded")]


@pytest.mark.parametrize(("arch", "dtype"), [(x, each) for x in MATRIX_TYPES for each in MATRIX_TYPES[x]], ids=str)
def test_each_mma_candidate(arch, dtype):
    device, result = f"emulator:{arch}", I32 if dtype == I8 else dtype
    for schedule in candidates("mma", *operand_pair(256, 256, 64, dtype), device):
        size = schedule.tile_m + 8, schedule.tile_n - 16, 2 * schedule.tile_k + 16
        for layouts in TRANSPOSES:
            check_product(*operand_pair(*size, dtype), device, layouts, result, schedule=schedule)
    check_product(*operand_pair(37, 45, 71, dtype), device, ("offset", "reversed", "columns"), result, schedule="mma")


@pytest.mark.parametrize("schedule", HOPPER_KINDS.values(), ids=HOPPER_KINDS)
def test_each_kind_of_hopper_kernel(schedule):
    for layouts, dtype in zip(TRANSPOSES, (F16, BF16), strict=True):
        check_product(*operand_pair(200, 264, 136, dtype), tiny_hopper(), layouts, schedule=schedule)
    check_product(*operand_pair(67, 77, 93, F16), tiny_hopper(), ("offset", "stepped", "offset"), schedule=schedule)


@pytest.mark.parametrize("schedule", HOPPER_KINDS.values(), ids=HOPPER_KINDS)
def test_each_kind_of_hopper_kernel_in_place_with_batches(schedule):
    a, b, c = integers((2, 136, 72), BF16), integers((72, 200), BF16), integers((2, 136, 200), BF16, 1)
    out, there = Guarded(c, tiny_hopper(), "padded"), (put(a, tiny_hopper(), "padded"), put(b, tiny_hopper()))
    tw.matmul(*there, c=out.array, out=out.array, schedule=schedule)
    assert_equal(out.numpy(), (product(a, b) + c.astype(F64)).astype(BF16))


@pytest.mark.parametrize("k", [5, 17, 48, 64, 65, 150])
def test_a_weight_gradients_first_step_is_trimmed_to_its_k(k):
    a, b = operand_pair(136, 72, k, BF16)
    for schedule in (Hopper(64, 64, 1, cluster_m=2), Hopper(128, 64, pingpong=True)):
        check_product(a, b, tiny_hopper(), ("padded columns", "padded", "padded"), schedule=schedule)


@pytest.mark.parametrize("rows_of_tiles", [5, 6, 7, 9])
@pytest.mark.parametrize("cluster_k", [1, 2])
def test_every_tile_is_visited_whatever_the_last_raster_group_holds(rows_of_tiles, cluster_k):
    a, b = operand_pair(64 * rows_of_tiles, 48, 128, BF16)
    check_product(a, b, "emulator:sm_90", TRANSPOSES[0], schedule=Hopper(64, 8, 1, cluster_k=cluster_k))


@pytest.mark.parametrize("width", [128, 160, 144], ids=["whole chunks", "half a chunk over", "a quarter over"])
def test_16_bit_matrices_in_the_epilogue_reach_their_own_accumulators(hopper, width):
    """They are loaded as vectors, and shuffled; but in pairs for a last chunk that is narrower than a quad's."""
    (a, b), first, second = operand_pair(150, 200, 64, F16), integers((150, 200), F16, 2), integers((150, 200), BF16, 3)
    there = [put(each, hopper) for each in (a, b, first, second)]
    same = {"epilogue": lambda acc, x, y: acc + 2 * x - y, "out_dtype": F32}
    result = tw.matmul(*there[:2], operands=there[2:], schedule=Hopper(128, width, pingpong=True), **same)
    assert_equal(result.numpy(), (product(a, b) + 2 * first.astype(F64) - second.astype(F64)).astype(F32))


@pytest.mark.parametrize(("dtype", "result", "width"), [(F16, F32, 160), (I8, I32, 144), (F16, F16, 32)], ids=str)
def test_a_result_may_overwrite_an_operand_that_other_lanes_load(hopper, dtype, result, width):
    """Lanes trade 32-bit results into whole lines, and 16-bit operands out of vectors."""
    (a, b), c = operand_pair(149, 200, 128, dtype), integers((149, 200), result, 2)
    out, there = Guarded(c, hopper, "padded"), (put(a, hopper), put(b, hopper, "columns"))
    tw.matmul(*there, c=out.array, out=out.array, schedule=Hopper(128, width, pingpong=True))
    assert_equal(out.numpy(), (product(a, b) + c).astype(result))


@pytest.mark.parametrize(
    ("schedule", "dtype", "layout"),
    [
        (Hopper(64, 32, 1, swapped=True), BF16, "columns"),
        (Hopper(64, 16, 1, cluster_k=2, swapped=True), F16, "rows"),
        (Hopper(128, 96, cluster_n=2, swapped=True), I8, "columns"),
        (Hopper(128, 32, 1, swapped=True), E4M3, "offset"),
    ],
)
def test_a_gated_product_with_its_operands_swapped(hopper, schedule, dtype, layout):
    a, gate, up = *operand_pair(21, 328, 272, dtype), integers((272, 328), dtype, seed=3)
    out, there = Guarded.blank((21, 328), F32, hopper, "padded"), (put(each, hopper, layout) for each in (gate, up))
    tw.gated_matmul(put(a, hopper), *there, tw.relu, out=out.array, schedule=schedule)
    assert_equal(out.numpy(), (np.maximum(product(a, gate), 0) * product(a, up)).astype(F32))


@pytest.mark.parametrize(
    "schedule", [Hopper(128, 192, pingpong=True, cluster_m=2), Hopper(64, 192, 1, cluster_m=2, cluster_n=2)]
)
def test_multicast_rows_that_split_sectors(hopper, schedule):
    a, b = operand_pair(136, 200, 72, BF16)
    assert_equal(tw.matmul(a, b, device=hopper, schedule=schedule), product(a, b).astype(BF16))


@pytest.mark.parametrize(("arch", "schedule"), [("sm_90", "wgmma"), *((each, "mma") for each in MATRIX_TYPES)])
def test_a_gate_operands_and_two_results(arch, schedule):
    a, gate, up, bias = normal((2, 70, 72), BF16), normal((72, 136), BF16), normal((136, 72), BF16).T, normal(136)
    same = {"epilogue": lambda x, y: (x, tw.cast(tw.gelu(x + y), F32)), "operands": (bias,)}
    results = tw.gated_matmul(a, gate, up, device=f"emulator:{arch}", schedule=schedule, **same)
    assert tw.check(results, a, gate, up=up, activation=tw.silu, **same)


@pytest.mark.parametrize("schedule", ["simt", "skinny", "direct", "local64"])
@pytest.mark.parametrize("arch", ["sm_80", "gfx942"])
def test_the_portable_kernels(arch, schedule):
    check_product(
        *operand_pair(9, 37, 70), f"emulator:{arch}", ("padded columns", "offset", "padded"), schedule=schedule
    )


@pytest.mark.parametrize("schedule", ["wgmma", "mma", "simt", "skinny", "direct"])
@pytest.mark.parametrize("size", [(1, 72, 16), (72, 1, 16), (1, 1, 16)], ids=str)
def test_one_row_or_column_in_place(schedule, size):
    (a, b), c = operand_pair(*size, F16), integers(size[:2], F16)
    out = tw.to_device(c, "emulator:sm_90")
    assert_equal(tw.matmul(a, b, c=out, out=out, schedule=schedule), product(a, b) + c)


def test_the_tiled_kernel_has_the_bits_of_a_real_device(opencl):
    a, b = normal((40, 100)), normal((100, 72))
    schedule = tw.schedules.Simt()
    assert_equal(*(tw.matmul(a, b, schedule=schedule, device=each) for each in ("emulator:sm_90", opencl)))


def test_hoppers_matrix_cores_round_unlike_fused_multiply_adds():
    a, b = normal((64, 256), F16), normal((256, 64), F16)
    schedules = Hopper(64, 64, 1), "mma", "simt"
    wgmma, mma, simt = (tw.matmul(a, b, out_dtype=F32, schedule=each, device="emulator:sm_90") for each in schedules)
    assert_equal(wgmma, mma)
    assert (wgmma != simt).mean() > 0.5


@pytest.mark.parametrize(("arch", "word"), [("sm_80", "ldmatrix"), ("gfx942", "__builtin_amdgcn_mfma_f32_32x32x8f16")])
def test_a_plan_shows_the_cards_own_source(arch, word):
    plan = tw.plan(*operand_pair(512, 512, 512, F16), device=f"emulator:{arch}")
    assert plan.name.startswith("mma_f16_nn_")
    assert word in plan.source


@pytest.mark.parametrize("schedule", ["mma", "wgmma"])
def test_matrix_core_schedules_take_products_with_nothing_to_multiply(schedule):
    (a, b), c = operand_pair(dtype=F16), integers((13, 37), F16)
    assert_equal(tw.matmul(a, b, c=c, alpha=0, device="emulator:sm_90", schedule=schedule), c)


@pytest.mark.parametrize("n", [257, 1100])
def test_an_empty_k_with_long_rows_in_place(anywhere, n):
    """Each warp then takes a span of a row, and the last of those is cut short."""
    (a, b), c, scale = operand_pair(3, n, 0, F32), integers((2, 3, n), F32), integers((3, 1), F32, 1)
    out = tw.to_device(c.copy(), anywhere)

    def epilogue(acc, c, scale):
        return c * scale + tw.column_index(acc)

    tw.matmul(np.stack([a, a]), b, epilogue=epilogue, operands=(out, scale), out=out, device=anywhere)
    assert_equal(out.numpy(), (c * scale + np.arange(n)).astype(c.dtype))


def test_f32_is_never_given_to_tf32():
    with pytest.raises(ValueError, match="no full-precision matrix instruction"):
        tw.plan(*operand_pair(), device="emulator:sm_90", schedule="mma")


@pytest.mark.parametrize("shapes", [[(4096, 4096), (4096, 4096)], [(1, 2**26), (2**26, 1)], [(10**6, 1, 1), (1, 1)]])
def test_a_product_too_large_is_refused(shapes):
    with pytest.raises(ValueError, match="too large for emulator:sm_90"):
        tw.matmul(*(np.broadcast_to(np.float16(1), shape) for shape in shapes), device="emulator:sm_90")


@pytest.mark.parametrize("name", ["emulator", "emulator:0", "emulator:sm_70"])
def test_an_unknown_architecture_is_refused(name):
    with pytest.raises(ValueError, match=r"device: emulator:ARCH.*gfx1200"):
        tw.matmul(*operand_pair(), device=name)


def test_nvidias_matrix_core_kernels_have_no_bank_conflict():
    for schedule, dtype in [("mma", F16), ("mma", F64), ("wgmma", F16)]:
        with tw.watch_memory() as traffic:
            tw.matmul(*operand_pair(64, 64, 64, dtype), device="emulator:sm_90", schedule=schedule)
        assert {each.excess for each in traffic.lines if each.space == "shared"} == {1}


def test_padded_copies_must_stay_within_reach():
    device = Altered(replace(opencl_target("sm_90"), reach_bytes=1 << 20))
    with pytest.raises(ValueError, match="padded copies"):
        tw.plan(*operand_pair(4096, 16, 3, F16), device=device, schedule="mma")


# ---- OpenCL's self-check


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "gfx942", "gfx1200"])
def test_opencl_uses_matrix_cores_that_pass_their_self_check(arch):
    (a, b), device = operand_pair(264, 136, 512, F16), Altered(replace(opencl_target(arch), num_sms=4))
    plan = tw.plan(a, b, device=device)
    assert plan.name.startswith("mma")
    assert ("mma.sync" if arch == "sm_90" else "__builtin_amdgcn") in plan.source
    assert_equal(plan(a, b), product(a, b).astype(F16))


def assert_falls_back(device, reason):
    a, b = operand_pair(136, 72, 264, F16)
    plan = tw.plan(a, b, device=device)
    assert not plan.name.startswith("mma")
    assert f"Not mma, because its kernel {reason}" in plan.explain()
    assert_equal(plan(a, b), product(a, b).astype(F16))
    with pytest.raises(tw.UnavailableError, match=reason):
        tw.plan(a, b, device=device, schedule="mma")


def test_opencl_falls_back_from_matrix_cores_that_give_wrong_answers():
    def drop_products(statement):
        return None if isinstance(statement, ir.Call) else statement

    target = replace(opencl_target("gfx942"), num_sms=2)
    assert_falls_back(Altered(target, lambda kernel: rewritten(kernel, drop_products)), "does not build or run here")


@pytest.mark.slow
def test_opencl_falls_back_from_a_kernel_that_does_not_build(opencl):
    arch = "sm_90" if get_device(opencl).target.matrix_cores.startswith("gfx") else "gfx942"
    assert_falls_back(pretending(opencl, matrix_cores=arch, device_class="discrete", num_sms=2), "does not build")
