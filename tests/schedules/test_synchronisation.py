"""Every synchronising statement of every shipped kernel is needed, and the emulator notices when it is gone."""

from dataclasses import replace

import pytest
from kernels import HOPPER_KINDS, Altered, candidates, opencl_target, rewritten
from quantised import random_packed
from support import BF16, E4M3, F16, F32, F64, I8, assert_equal, integers, normal, product

import tilewright as tw
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.target import FLAGSHIPS, H100
from tilewright.schedules import Simt
from tilewright.schedules.hopper.quantised import QuantisedHopper
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.mma.quantised.schedule import QuantisedMma
from tilewright.schedules.portable.skinny import Skinny

_NOT_SYNCHRONISING = {
    *("hint", "elect", "shuffle_from_lane_0", "address_of", "shuffle_xor", "round_pairs", "l2_policy"),
    *("lop3", "permute_bytes", "fma_pairs", "widen_e4m3", "round_e4m3"),
    *("spread_half", "shuffle_indexed", "load_streaming", "bulk_prefetch", "extreme_or_nan"),
    *("mma", "wgmma", "tma_load", "tma_store", "st_async", "cp_async", "ldmatrix", "stmatrix"),
}


def synchronises(statement):
    if isinstance(statement, ir.Call):
        return statement.instruction.effect[0] not in _NOT_SYNCHRONISING
    return isinstance(statement, ir.Barrier)


def operand(shape, dtype, device, seed=0):
    """`dtype` may name a kind of quantised matrix."""
    if isinstance(dtype, str):
        return random_packed(dtype, shape, device, seed)
    return (integers if dtype == I8 else normal)(shape, dtype, seed)


def transposed(weights):
    return weights.T if isinstance(weights, tw.Packed) else weights.mT


def survivors(target, schedule, dtype, sizes, batch=(), **same):
    """The statements whose loss the emulator misses on products of all these sizes. They share one kernel."""
    device = Altered(target)
    a_type, b_type = dtype if isinstance(dtype, tuple) else (dtype, dtype)
    # Different bits at each step, since overwriting a value with itself is no race.
    data = [
        (operand((m, k), a_type, device), transposed(operand((*batch, n, k), b_type, device, 1))) for m, n, k in sizes
    ]
    plans = [tw.plan(a, b, device=device, schedule=schedule, **same) for a, b in data]
    lookups = [same[name] for name in ("offsets", "rows") if name in same]
    (kernel,) = {each.kernel for plan in plans for each in plan._plan.planned.program.launches if not each.assists}
    for plan, (a, b) in zip(plans, data, strict=True):
        assert tw.check(plan(a, b, *lookups), a, b, device=device, **same)

    def is_noticed(doomed):
        device.alter = lambda each: rewritten(each, lambda statement: None if statement is doomed else statement)
        for plan, (a, b) in zip(plans, data, strict=True):
            try:
                plan(a, b, *lookups)
            except tw.KernelError:
                return True
        return False

    statements = list(filter(synchronises, ir.walk(kernel.body)))
    assert statements
    print(f"{kernel.name}: {len(statements)} statements")
    return [
        (number, getattr(each, "instruction", each), each.line)
        for number, each in enumerate(statements)
        if not is_noticed(each)
    ]


def family(name, dtype, target, **same):
    return candidates(name, integers((256, 64), dtype), integers((64, 256), dtype), Altered(target), **same)


def fused(x):
    return tw.relu(x) + 1


HOPPER = {name: (schedule, BF16, 0, {}) for name, schedule in HOPPER_KINDS.items() if name != "odd width"}
HOPPER["rolled epilogue"] = Hopper(128, 192, pingpong=True), BF16, 0, {"epilogue": fused}
HOPPER["unaligned rows"] = Hopper(64, 128, 1, store_slots=1), BF16, 1, {}
HOPPER["A decoded in registers"] = Hopper(64, 32, 1, register_a=True), (I8, BF16), 0, {}
HOPPER["accumulators promoted at each step"] = Hopper(64, 128, 1), E4M3, 0, {}


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "dtype", "ragged", "same"), HOPPER.values(), ids=HOPPER)
def test_hopper_needs_every_synchronisation(schedule, dtype, ragged, same):
    """One cluster takes three tiles, of the fewest steps and of more than its rings hold."""
    target, depth = (
        replace(H100, num_sms=schedule.cluster),
        128 // (1 if schedule.register_a else dtype.itemsize) * schedule.cluster_k,
    )
    m, n = schedule.tile_m, (2 if schedule.cluster_k == 1 else 0) * schedule.tile_n + 8 + ragged
    stages = H100.shared_bytes // schedule.blocks_per_sm // ((schedule.tile_m + schedule.tile_n) * 128)
    sizes = [(m, n, steps * depth) for steps in (1, stages + 2)]
    assert not survivors(target, schedule, dtype, sizes, **same)


QUANTISED_HOPPER = {
    "a table of levels": (QuantisedHopper(64, 8, 1), "nf4", "full", 24),
    "8-bit, with results that leave by columns": (QuantisedHopper(64, 64, 1, eight_bit=True), "int8", "int8", 72),
}


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "kind", "precision", "kib"), QUANTISED_HOPPER.values(), ids=QUANTISED_HOPPER)
def test_hopper_needs_every_synchronisation_for_quantised_weights(schedule, kind, precision, kib):
    """Little shared memory makes the ring short. One block takes two tiles."""
    target = replace(H100, num_sms=1, shared_bytes=kib << 10)
    assert not survivors(target, schedule, (BF16, kind), [(8, 128, 640)], precision=precision)


@pytest.mark.slow
def test_hopper_needs_every_synchronisation_to_gather():
    """The emulator cannot show why the producer must outlive its copies, or why idle lanes must keep in step."""
    target, schedule = replace(H100, num_sms=1, shared_bytes=120 << 10), Hopper(128, 64)
    lookups = {"offsets": [8, 78, 80], "rows": [*range(40)] * 2}
    left = survivors(target, schedule, BF16, [(40, 64, 448)], batch=(3,), **lookups)
    assert [instruction.effect[0] for _, instruction, _ in left] == ["cp_async_commit", "cp_async_wait", "warp_sync"]


MMA = [(H100, F16), (H100, F64), (FLAGSHIPS["sm_80"], I8), (opencl_target("sm_90"), F16)]
MMA += [(FLAGSHIPS[arch], F16) for arch in ("gfx942", "gfx1100")]


@pytest.mark.slow
@pytest.mark.parametrize(("target", "dtype"), MMA, ids=lambda each: getattr(each, "api", None) or str(each))
def test_mma_needs_every_synchronisation(target, dtype):
    for schedule in family("mma", dtype, target):
        assert not survivors(target, schedule, dtype, [(schedule.tile_m, schedule.tile_n, schedule.tile_k * 6)])


@pytest.mark.parametrize(("warps_n", "warps_k"), [(1, 2), (2, 1), (2, 2)])
def test_mma_needs_every_synchronisation_for_quantised_weights(warps_n, warps_k):
    """A slice is a warp, the block, or some warps with a named barrier."""
    schedule = QuantisedMma(tile_m=8, warps_n=warps_n, warps_k=warps_k, step=64)
    assert not survivors(H100, schedule, (F16, "int4"), [(8, 64, 384)])


PORTABLE = [*family("simt", F32, H100), *family("skinny", F32, H100), "local64"]
PORTABLE += [Simt(buffering=each) for each in ("single", "prefetch")]


@pytest.mark.parametrize("schedule", PORTABLE, ids=lambda each: getattr(each, "family", each))
def test_portable_kernels_need_every_synchronisation(schedule):
    assert not survivors(H100, schedule, F32, [(8, 32, 200 if schedule == "local64" else 64)])


@pytest.mark.parametrize("schedule", [Skinny(1, 32, 64, loads=1), Simt(tile_m=16, unroll=1)], ids=["skinny", "simt"])
def test_portable_kernels_wait_for_their_table_of_levels(schedule):
    assert not survivors(H100, schedule, (F32, "nf4"), [(1, 32, 128)])


def test_shuffles_through_shared_memory_need_their_barriers():
    """All but the first, as nothing has read the words yet."""
    missed = survivors(H100, Simt(unroll=1), F32, [(64, 64, 48)], epilogue=lambda acc: (acc, tw.sum(acc, 0)))
    assert [line.file.endswith("shuffle.py") or "partial" in line.file for *_, line in missed] == [True]


def test_a_kernel_with_nothing_deleted_is_right():
    a, b = integers((64, 64), F16), integers((64, 72), F16)
    device = Altered(H100, lambda kernel: rewritten(kernel, lambda statement: statement))
    assert_equal(tw.matmul(a, b, device=device, schedule="wgmma"), product(a, b))
