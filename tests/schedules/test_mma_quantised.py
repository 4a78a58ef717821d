"""Quantised weights on mma.sync: in the emulator, on the card, and through ptxas."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from kernels import Altered, candidates
from ptxas import ptxas_warnings
from quantised import KINDS, random_codes, random_packed
from support import BF16, E4M3, F16, F32, U8, Guarded, assert_equal, launches, normal, ones, put

import tilewright as tw
from tilewright.compiler.target import FLAGSHIPS, H100, cuda_target
from tilewright.gemm.quantised.codes import Codes
from tilewright.gemm.quantised.format import LEVELS
from tilewright.planner.choose import choose
from tilewright.runtimes.registry import get_device
from tilewright.schedules.mma.quantised.schedule import QuantisedMma
from tilewright.schedules.split_k import SplitK

A100, RTX_4090 = FLAGSHIPS["sm_80"], cuda_target(89, 128, 99 << 10, 1e12)
CARDS = ["emulator:sm_80", "emulator:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)]
ROUNDING = QuantisedMma(tile_m=16, warps_n=1, warps_k=1, step=64)
SCALING = QuantisedMma(tile_m=16, warps_n=2, warps_k=2, step=64, scales_sums=True)
TILINGS = {
    "one warp": QuantisedMma(tile_m=8, warps_n=1, warps_k=1, scales_sums=True),
    "more slices than steps": QuantisedMma(tile_m=8, warps_n=1, warps_k=8, scales_sums=True),
    "one slice": QuantisedMma(tile_m=32, warps_n=4, warps_k=1, step=64),
    "split-K": SplitK(SCALING, 2),
}


@pytest.fixture(params=CARDS)
def card(request):
    if (device := get_device(request.param)).target.capability < 80:
        pytest.skip("needs Ampere or later")
    return device


hopper_only = pytest.mark.parametrize("card", CARDS[1:], indirect=True)
"""For what differs between the cards only in Hopper's prefetches."""


def assert_right(a, b, device, schedule, layout="padded", **same):
    """Between guard bands. The result is f32 by default, so that its rounding hides nothing."""
    same = {"device": device, "out_dtype": F32} | same
    out = Guarded.blank(tw.reference(a, b, **same).shape, same["out_dtype"], device, "padded")
    guarded = [each if isinstance(each, tw.Packed) else put(each, device, layout) for each in (a, b)]
    plan = tw.plan(*guarded, out=out.array, schedule=schedule, **same)
    assert any(name.startswith("mma") for name in launches(plan))
    assert not any(name.startswith("unpack") for name in launches(plan))
    tw.matmul(*guarded, out=out.array, schedule=schedule, **same)
    report = tw.check(out.numpy(), a, b, **same)
    assert report, report


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_with_ragged_edges(card, kind):
    """Both types, steps and ways of scaling go round the formats and the cards. K ends inside a chunk."""
    number, is_hopper = list(KINDS).index(kind), card.target.capability >= 90
    step, scales_sums = (64, 128)[(number // 2 + is_hopper) % 2], (number + is_hopper) % 4 != 3
    schedule = QuantisedMma(tile_m=8, warps_n=1, warps_k=2, step=step, scales_sums=scales_sums)
    x, w = normal((5, 296), (F16, BF16)[(number + is_hopper) % 2]), random_packed(kind, (40, 296), card)
    assert_right(x, w.T, card, schedule)


@hopper_only
@pytest.mark.parametrize(("kind", "dtype"), [("Q4_K", F16), ("Q6_K", BF16), ("uint8", BF16)], ids=str)
def test_scaled_sums_lose_no_bit_of_a_weight(card, kind, dtype):
    w, ks = random_packed(kind, (32, 272), card), np.arange(0, 272, 17)
    result = tw.matmul(np.eye(272, dtype=dtype)[ks], w.T, device=card, schedule=SCALING, out_dtype=F32)
    assert_equal(result, w.dequantize().T[ks])


@hopper_only
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_scaled_sums_round_only_the_levels_of_nf4(card, dtype):
    """Every code lies in every place of a word, and in words that take either way through the table."""
    codes, scales = np.add.outer(np.arange(64) // 4, np.arange(64) * 5 // 2).astype(U8) % 16, normal((64, 1))
    w = tw.Packed.from_codes(codes, scales, format="nf4", group=64, device=card)
    x, same = np.eye(64, dtype=dtype), {"device": card, "out_dtype": F32}
    result = tw.matmul(x, w.T, schedule=SCALING, **same)
    assert_equal(result, (LEVELS["nf4"].astype(dtype).astype(F32)[codes] * scales).T)
    assert tw.check(result, x, w.T, **same)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_fine_scale_meets_every_e2m1(card, dtype):
    """Neither the least scale underflows, nor does the greatest overflow before the tensor's scale."""
    scales = np.arange(256, dtype=U8).view(E4M3).reshape(256, 1)
    codes = np.broadcast_to(np.arange(16, dtype=U8), (256, 16))
    matrix = Codes.of(codes, scales, bits=4, group=16, levels="e2m1", coarse_scales=np.array(2.0**-10, F32))
    w = tw.Packed._of(matrix, "nvfp4", card)
    result = tw.matmul(np.eye(16, dtype=dtype), w.T, device=card, schedule=SCALING, out_dtype=F32)
    assert_equal(result, w.dequantize().T)


@hopper_only
def test_sums_of_activations_are_not_narrowed(card):
    matrix = Codes.of(np.zeros((1, 32), U8), np.zeros((1, 1), F16), bits=4, group=32, offsets=ones((1, 1), F16))
    w = tw.Packed._of(matrix, "Q4_1", card)
    assert_equal(tw.matmul(4096 * ones((1, 32), F16), w.T, schedule=SCALING, out_dtype=F32), np.array([[131072]]))


@hopper_only
@pytest.mark.parametrize("step", [64, 128])
def test_a_field_may_start_in_the_middle_of_a_word(card, step):
    fine = random_codes("uint4", (32, 512))
    scales = fine.fields["zeros"] + 1
    matrix = Codes.of(fine.codes, scales, bits=4, group=64, zeros=8, coarse_scales=normal((32, 2), F16))
    assert matrix.quantisation.fields["scales"].start == 2
    assert_right(normal((3, 512), F16), tw.Packed._of(matrix, "other", card).T, card, replace(SCALING, step=step))


@hopper_only
@pytest.mark.parametrize("name", TILINGS)
def test_each_kind_of_tiling(card, name):
    tiling = TILINGS[name].innermost
    w = random_packed("int4", (tiling.tile_n + 9, 536), card)
    assert_right(normal((min(tiling.tile_m, 16) + 3, 536), BF16), w.T, card, TILINGS[name])


@hopper_only
@pytest.mark.parametrize("layout", ["padded columns", "offset"])
def test_the_tokens_may_have_any_strides(card, layout):
    assert_right(normal((5, 136), F16), random_packed("uint4", (33, 136), card).T, card, SCALING, layout)


@hopper_only
def test_the_weights_may_come_first(card):
    assert_right(random_packed("Q4_0", (70, 96), card), normal((96, 7), BF16), card, SCALING, out_dtype=BF16)


@hopper_only
@pytest.mark.parametrize("schedule", [SCALING, ROUNDING], ids=["slices", "one slice"])
def test_gating_batches_and_an_epilogue_compose(card, schedule):
    gate, up = (random_packed("Q4_K", (2, 24, 136), card, seed) for seed in (0, 1))
    x, same = normal((2, 9, 136), BF16), {"device": card, "out_dtype": F32}
    result = tw.gated_matmul(x, gate.T, up.T, tw.silu, schedule=schedule, **same)
    assert tw.check(result, x, gate.T, up=up.T, activation=tw.silu, **same)
    bias = {"epilogue": lambda acc, bias: tw.relu(acc + bias), "operands": (normal(24),)}
    assert_right(x[0], gate.T, card, schedule, **bias)


@pytest.mark.parametrize(
    ("dtype", "kind", "change", "reason"),
    [
        (F32, "int4", {}, "multiplies f16 or bf16"),
        (F16, "int4", {"tile_m": 24}, "tile_m must be one of"),
        (F16, "int4", {"tile_m": 64, "warps_k": 8}, "registers"),
    ],
)
def test_what_it_cannot_take_is_refused_by_name(dtype, kind, change, reason):
    w = random_packed(kind, (32, 64), Altered(A100))
    with pytest.raises(ValueError, match=reason):
        tw.plan(normal((4, 64), dtype), w.T, schedule=replace(SCALING, **change))


@pytest.mark.parametrize(("target", "most"), [(A100, 256), (RTX_4090, 256), (H100, 8)], ids=["sm_80", "sm_89", "sm_90"])
def test_the_planner_takes_it_for_few_tokens_and_not_for_many(target, most):
    w = random_packed("int4", (32, 256), Altered(target))
    small = tw.plan(np.empty((8, 256), BF16), w.T)._plan.planned.choice.problem

    def family(m):
        """The emulator would refuse a layer's sizes."""
        schedule = choose(small.part("m", 0, m).part("n", 0, 4096).part("k", 0, 4096), target).schedule
        return type(schedule.innermost)

    # A GeForce card's matrix cores are slow enough to hide the decoding at any M.
    assert [family(m) is QuantisedMma for m in (1, most, 8192)] == [True, True, target is RTX_4090]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
@pytest.mark.parametrize(
    ("kind", "dtype", "m", "target", "gated"),
    [
        ("int4", BF16, 8, H100, False),
        ("int4", F16, 64, A100, False),
        ("Q4_K", BF16, 16, RTX_4090, True),
        ("Q6_K", BF16, 8, A100, False),
        ("nf4", F16, 16, H100, False),
        ("nvfp4", BF16, 8, RTX_4090, False),
    ],
    ids=lambda each: getattr(each, "name", str(each)),
)
def test_the_likeliest_tiling_compiles_cleanly(kind, dtype, m, target, gated):
    device = Altered(target)
    x, w = np.empty((m, 1024), dtype), random_packed(kind, (1024, 1024), device)
    same = {"up": w.T, "activation": tw.silu} if gated else {}
    likeliest = next(each for each in candidates("mma", x, w.T, device, **same) if each.tile_m == m)
    assert not ptxas_warnings(
        tw.plan(x, w.T, schedule=likeliest, **same)._plan.planned.program.launches[-1].kernel, target
    )
