"""Quantised weights in the Hopper kernel's main loop: in the emulator, on the card, and through ptxas."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from kernels import Altered, candidates, tiny_hopper
from ptxas import ptxas_warnings
from quantised import KINDS, random_packed
from support import BF16, E4M3, F16, F32, U8, Guarded, assert_equal, launches, normal, put

import tilewright as tw
from tilewright.compiler.target import H100
from tilewright.gemm.quantised.codes import Codes
from tilewright.schedules.hopper.quantised import QuantisedHopper
from tilewright.schedules.split_k import SplitK

NARROW, SHALLOW = QuantisedHopper(64, 16, 1), QuantisedHopper(128, 160)
TILINGS = {
    "two strips": QuantisedHopper(256, 32),
    "three consumers": QuantisedHopper(192, 32, 3),
    "multicast": QuantisedHopper(64, 32, 1, cluster_m=2),
    "cluster split-K": QuantisedHopper(64, 32, 1, cluster_k=2, prefetch_steps=4),
    "split-K": SplitK(QuantisedHopper(64, 32, 1), 2),
}


def assert_right(a, b, device, schedule, layout="padded", **same):
    """Between guard bands. The result is f32 by default, so that its rounding hides nothing."""
    same = {"device": device, "out_dtype": F32} | same
    out = Guarded.blank(tw.reference(a, b, **same).shape, same["out_dtype"], device, "padded")
    guarded = [each if isinstance(each, tw.Packed) else put(each, device, layout) for each in (a, b)]
    plan = tw.plan(*guarded, out=out.array, schedule=schedule, **same)
    assert not any(name.startswith("unpack") for name in launches(plan))
    tw.matmul(*guarded, out=out.array, schedule=schedule, **same)
    report = tw.check(out.numpy(), a, b, **same)
    assert report, report


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_with_ragged_edges(hopper, kind):
    """Both depths of step and both types go round the formats. K ends inside a block, a step and a chunk."""
    number = list(KINDS).index(kind)
    x, w = normal((13, 299), (BF16, F16)[number // 2 % 2]), random_packed(kind, (70, 299), hopper)
    assert_right(x, w.T, hopper, (NARROW, SHALLOW)[number % 2])


@pytest.mark.parametrize(("kind", "schedule"), [("int4", SHALLOW), ("Q4_K", NARROW), ("int8", SHALLOW)], ids=str)
def test_each_weight_is_rounded_once(hopper, kind, schedule):
    w, ks = random_packed(kind, (40, 272), hopper), np.arange(0, 272, 17)
    result = tw.matmul(np.eye(272, dtype=BF16)[ks], w.T, device=hopper, schedule=schedule)
    assert_equal(result, w.dequantize().T[ks].astype(BF16))


@pytest.mark.parametrize("name", TILINGS)
def test_each_kind_of_tiling(hopper, name):
    schedule = TILINGS[name]
    w = random_packed("int4", (schedule.innermost.tile_m + 41, 530), hopper)
    assert_right(normal((20, 530), BF16), w.T, hopper, schedule)


@pytest.mark.parametrize("layout", ["padded columns", "stepped"])
def test_the_tokens_may_have_any_strides_and_several_tiles(hopper, layout):
    assert_right(normal((40, 140), F16), random_packed("uint4", (33, 140), hopper).T, hopper, NARROW, layout)


def test_the_weights_may_come_first(hopper):
    w, x = random_packed("Q4_0", (70, 96), hopper), normal((96, 72), BF16)
    assert_right(w, x, hopper, QuantisedHopper(64, 64, 1), out_dtype=BF16)


@pytest.mark.parametrize("n", [136, 70], ids=["by TMA", "unaligned"])
def test_16_bit_results_leave_by_columns_even_in_place(hopper, n):
    """The last chunk of 64 tokens is narrow, and the last tile ragged both ways."""
    x, w, c = normal((90, 64), BF16), random_packed("int4", (n, 64), hopper), normal((90, n), BF16)
    out = Guarded(c, hopper, "padded")
    tw.matmul(x, w.T, c=out.array, out=out.array, schedule=QuantisedHopper(128, 96))
    assert tw.check(out.numpy(), x, w.T, c=c, device=hopper)


def test_gating_batches_and_an_epilogue_compose(hopper):
    gate, up = (random_packed("Q4_K", (2, 40, 140), hopper, seed) for seed in (0, 1))
    gating = {"up": up.T, "activation": tw.silu}
    x, same = normal((2, 9, 140), BF16), {"device": hopper, "out_dtype": F32}
    result = tw.gated_matmul(x, gate.T, up.T, tw.silu, schedule="hopper", **same)
    assert tw.check(result, x, gate.T, **gating, **same)
    bias = {"epilogue": lambda acc, bias: tw.relu(acc + bias), "operands": (normal(40),)}
    assert_right(x[0], gate.T, hopper, NARROW, **bias)


# ---- On the 8-bit matrix cores

EIGHT_BIT = QuantisedHopper(64, 32, 1, eight_bit=True)
EIGHT_BIT_CASES = {
    "fp8": ("fp8", BF16, QuantisedHopper(256, 32, eight_bit=True)),
    "int8": ("int8", F16, replace(EIGHT_BIT, cluster_m=2)),
    "int4": ("int8", F32, replace(EIGHT_BIT, cluster_k=2, prefetch_steps=4)),
    "uint4": ("int8", BF16, replace(EIGHT_BIT, tile_n=64)),
    "act_order": ("int8", F32, replace(EIGHT_BIT, tile_n=48)),
    "int3": ("int8", BF16, SplitK(EIGHT_BIT, 2)),
}


@pytest.mark.parametrize("kind", EIGHT_BIT_CASES)
def test_quantised_tokens_with_ragged_edges(hopper, kind):
    precision, dtype, schedule = EIGHT_BIT_CASES[kind]
    k = 555 if isinstance(schedule, SplitK) else 203
    x, w = normal((37, k), dtype), random_packed(kind, (70, k), hopper)
    assert_right(x, w.T, hopper, schedule, "padded columns" if dtype == F16 else "padded", precision=precision)


def test_rows_that_share_their_scales(hopper):
    x, w = normal((37, 300), BF16), tw.quantize(normal((200, 300)), "fp8", group=(128, 128), device=hopper)
    schedule = EIGHT_BIT_CASES["fp8"][-1]
    assert "g128b" in tw.plan(x, w.T, schedule=schedule, precision="fp8").name
    assert_right(x, w.T, hopper, schedule, "padded", precision="fp8")


def test_quantised_tokens_compose_with_gating_and_batches(hopper):
    gate, up = (random_packed("fp8", (2, 40, 140), hopper, seed) for seed in (0, 1))
    same = {"device": hopper, "precision": "fp8", "out_dtype": F32}
    for x in (normal((2, 9, 140), BF16), normal((9, 140), BF16)):
        result = tw.gated_matmul(x, gate.T, up.T, tw.silu, schedule=EIGHT_BIT, **same)
        assert tw.check(result, x, gate.T, up=up.T, activation=tw.silu, **same)


@pytest.mark.parametrize(("precision", "largest"), [("int8", 127), ("fp8", 448)])
def test_tokens_are_rounded_as_the_contract_says(hopper, precision, largest):
    """An identity shows every code. The tokens have ties, zeros, both ends of f32's range, and no finite scale."""
    sizes = np.array([1, 1, 1, 0, 2.0**-135, 2.0**-70, 2.0**125, 1, 1], F32)
    x = normal((9, 128)) * sizes[:, None]
    x[1], x[2], x[7, 5], x[8, 9] = x[1].astype(BF16), np.linspace(0, largest, 255)[127:] * 3, np.inf, np.nan
    one, zero = (129, 128) if precision == "int8" else (0x38, 0)
    codes, levels = np.where(np.eye(128), one, zero).astype(U8), "uniform" if precision == "int8" else "e4m3"
    identity = Codes.of(codes, np.ones((128, 1), F32), bits=8, group=128, levels=levels, zeros=zero)
    result = tw.matmul(x, tw.Packed._of(identity, precision, hopper).T, precision=precision, schedule=EIGHT_BIT)
    with np.errstate(all="ignore"):
        scales = np.abs(x).max(axis=1, keepdims=True) / F32.type(largest)
        scaled = (x / np.where(scales > 0, scales, 1)).clip(-largest, largest)
        assert_equal(result, (np.rint(scaled) if precision == "int8" else scaled.astype(E4M3).astype(F32)) * scales)


def test_tokens_are_quantised_only_where_that_is_permitted_and_possible():
    device, x = Altered(H100), normal((64, 256), BF16)
    for kind, precision in [("fp8", "full"), ("fp8", "int8"), ("int4", "fp8"), ("uint8", "int8"), ("Q4_K", "int8")]:
        w = random_packed(kind, (64, 256), device)
        assert not any(each.eight_bit for each in candidates("hopper", x, w.T, device, precision=precision))
        with pytest.raises(ValueError, match="no 8-bit wgmma"):
            tw.plan(x, w.T, precision=precision, schedule=EIGHT_BIT)


# ---- Choosing and compiling


@pytest.mark.parametrize(("kind", "precision"), [("int4", "full"), ("Q5_1", "full"), ("fp8", "fp8")])
def test_there_is_no_bank_conflict(kind, precision):
    x, w = normal((8, 128), BF16), random_packed(kind, (64, 128), tiny_hopper())
    with tw.watch_memory() as traffic:
        tw.matmul(x, w.T, precision=precision, schedule=QuantisedHopper(64, 64, 1, eight_bit=precision != "full"))
    assert {line.excess for line in traffic.lines if line.space == "shared"} == {1}


def test_what_it_cannot_take_is_unpacked_or_refused_by_name():
    device = Altered(H100)
    x, w = normal((64, 256)), random_packed("int4", (64, 256), device)
    assert launches(tw.plan(normal((64, 64), F16), w, schedule="hopper"))[0].startswith("unpack")
    with pytest.raises(ValueError, match="must meet f16 or bf16"):
        tw.plan(x, w.T, schedule=NARROW)
    with pytest.raises(ValueError, match="quantised weights"):
        tw.plan(x.astype(F16), x.astype(F16).T, schedule=NARROW, device=device)


def test_the_planner_decodes_in_the_main_loop_for_some_hundred_tokens():
    device = Altered(H100)
    w = random_packed("int4", (1024, 2048), device)
    for m in (64, 256):
        (name,) = launches(tw.plan(np.empty((m, 2048), BF16), w.T))
        assert name.startswith("hopper_u4g128")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
@pytest.mark.parametrize(
    ("kind", "m", "gated", "precision"),
    [("Q6_K", 1024, False, "full"), ("uint8", 128, True, "full"), ("fp8", 1024, False, "fp8")],
)
def test_the_largest_tiles_compile_cleanly(kind, m, gated, precision):
    device = Altered(H100)
    x, w = np.empty((m, 256), BF16), random_packed(kind, (256, 256), device)
    same = {"precision": precision} | ({"up": w.T, "activation": tw.silu} if gated else {})
    configs = [each for each in candidates("hopper", x, w.T, device, **same) if each.eight_bit == (precision != "full")]
    plans = [tw.plan(x, w.T, schedule=each, **same) for each in configs if each.tile_m * each.tile_n >= 192 * 128]
    kernels = {launch.kernel for plan in plans for launch in plan._plan.planned.program.launches}
    assert kernels
    with ThreadPoolExecutor(2) as threads:
        assert not any(threads.map(lambda kernel: ptxas_warnings(kernel, H100), kernels))
