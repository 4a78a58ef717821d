"""What the planner chooses for an H100 and an H200, from plain descriptions and with nothing compiled."""

from dataclasses import replace
from math import prod

import pytest
from kernels import program_for

from tilewright.compiler.ir.types import BF16, E4M3, F32, I8, I32
from tilewright.compiler.program import Slot
from tilewright.compiler.target import H100, cuda_target
from tilewright.gemm.epilogue.formula import PLAIN, Epilogue
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem
from tilewright.planner.choose import choose
from tilewright.planner.explain import roofline
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.split_k import SplitK

H200 = replace(H100, memory_bandwidth=4.8e12)
SHAPES = [
    (1, 4096, 4096),
    (130, 50257, 768),
    (4095, 4097, 4093),
    (256, 256, 65536),
    (8192, 8192, 64),
    (16, 999, 500001),
]


def linear(m, n, k, dtype=BF16, precision="full"):
    """With B stored [N, K]."""
    acc = I32 if dtype is I8 else F32
    result = dtype if dtype is BF16 else acc
    a, b, d = (
        Operand(name, role, each, shape, strides, (), Slot(name)).without_idle_strides()
        for name, role, each, shape, strides in [
            ("a", Role.A, dtype, (m, k), (k, 1)),
            ("b", Role.B, dtype, (k, n), (1, k)),
            ("d", Role.OUTPUT, result, (m, n), (n, 1)),
        ]
    )
    return Problem((a, b, d), acc, Epilogue.typed(PLAIN, acc, (), (result,)), precision=precision)


@pytest.mark.slow
@pytest.mark.parametrize("target", [H100, H200], ids=["H100", "H200"])
def test_every_m_shares_a_bounded_set_of_kernels(target):
    sizes = [*range(1, 66), *(m + more for m in range(96, 4096, 32) for more in (0, 1)), 4096]
    assert len({each.kernel for m in sizes for each in program_for(linear(m, 4096, 4096), target).launches}) <= 50


def test_a_small_m_is_swapped_and_fills_the_card():
    choice = choose(linear(5, 1024, 4096), H100)
    assert choice.schedule.swapped
    assert program_for(linear(5, 1024, 4096), H100).launches[0].blocks >= 64


@pytest.mark.parametrize("m", [40, 80, 144, 176])
def test_tiles_do_not_reach_far_past_a_middling_m(m):
    best = choose(linear(m, 8192, 8192), H200).schedule
    assert (best.tile_n if best.swapped else best.tile_m) < m + 16


def test_tiles_are_fitted_to_the_tokens_so_that_the_last_wave_is_full():
    work = linear(13012, 512, 13824)
    best = choose(work, H100).schedule
    assert best.swapped and -best._tiles(work) % H100.num_sms < 0.1 * H100.num_sms


@pytest.mark.parametrize("shape", [(404, 6144, 3584), (282, 5120, 2304), (1084, 1280, 2560), (2984, 768, 14336)])
def test_one_wave_of_tiles_barely_covers_the_result(shape):
    best = choose(linear(*shape), H200).schedule
    assert best._tiles(linear(*shape)) <= H200.num_sms
    assert best.tile_m * best.tile_n * H200.num_sms < 1.2 * shape[0] * shape[1]


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("m", "n", "streams"), [(16, 28672, 1), (128, 4096, 1), (256, 4096, 0), (16, 64, 0)])
def test_only_large_weights_that_are_read_once_leave_l2_first(m, n, streams, swapped):
    (launch,) = Hopper(64, 64, 1, swapped=swapped).program(linear(m, n, 4096), H100).launches
    flags = [launch.arguments[f"{name}_is_streamed"] for name in ("ba" if swapped else "ab")]
    assert flags == [0, streams]


@pytest.mark.parametrize(
    ("m", "n", "width", "group", "last_rows"),
    [
        pytest.param(16384, 512, 128, 1, 1, id="a few columns lie side by side"),
        pytest.param(1024, 1024, 128, 4, 4, id="one wave has squares"),
        pytest.param(640, 3072, 128, 4, 5, id="a fifth row joins the four"),
        pytest.param(3584, 864, 96, 4, 4, id="a wave takes all of nine columns"),
        pytest.param(16384, 8192, 128, 8, 8, id="a GPC's narrow tiles are not one column"),
        pytest.param(16384, 8192, 256, 16, 16, id="wide tiles make a square wave"),
    ],
)
def test_neighbouring_blocks_share_their_operands(m, n, width, group, last_rows):
    (launch,) = Hopper(128, width).program(linear(m, n, 4096), H100).launches
    assert (launch.arguments["raster_group"], launch.arguments["last_group_rows"]) == (group, last_rows)


@pytest.mark.parametrize(
    ("schedule", "shape", "in_order"),
    [
        (Hopper(64, 96, 1), (1024, 768, 3072), 1),
        (Hopper(64, 96, 1), (1024, 768, 384), 0),
        (Hopper(64, 96, 1), (64, 8192, 3072), 0),
        (Hopper(64, 96, 1, cluster_m=2), (1024, 768, 3072), 0),
        (Hopper(128, 256), (4096, 4096, 16384), 0),
    ],
)
def test_only_small_tiles_that_long_depend_on_their_neighbours_give_up_pdl(schedule, shape, in_order):
    (launch,) = schedule.program(linear(*shape), H100).launches
    assert launch.in_order == in_order


def test_a_deep_k_with_few_tiles_is_split_around_tiles_that_fit_the_tokens():
    best = choose(linear(286, 1024, 14336), H200).schedule
    assert best.splits > 1 and best.inner.swapped and -286 % best.inner.tile_n < 16


@pytest.mark.parametrize("strides", [(1, 1), (1, 0)], ids=["sliding window", "broadcast"])
def test_an_operand_is_not_repacked_into_far_more_memory_than_it_takes(strides):
    work = linear(10**7, 64, 4096)
    work = work.map(lambda each: each._replace(strides=strides) if each.role is Role.A else each)
    choice = choose(work, H100)
    assert program_for(work, H100).workspace_bytes <= 256 << 20
    assert "far more than they take" in choice.refusals["hopper"]


@pytest.mark.parametrize("shape", [(2768, 2280, 1024), (1544, 776, 1472)], ids=str)
def test_blocks_multicast_where_rows_split_sectors(shape):
    m, n, k = shape
    aligned, split = (choose(linear(m, n, depth), H200).schedule for depth in (k, k + 8))
    assert aligned.multicast_blocks == 1 < split.multicast_blocks


@pytest.mark.parametrize("target", [H100, H200], ids=["H100", "H200"])
def test_the_smallest_tiles_are_not_left_to_drift_apart_over_a_long_k(target):
    short, long = (choose(linear(610, 1024, k), target).schedule for k in (2048, 11008))
    assert (short.tile_m, short.cluster) == (64, 1)
    assert long.multicast_blocks > 1


@pytest.mark.parametrize("target", [H100, H200], ids=["H100", "H200"])
def test_where_blocks_may_drift_apart_larger_tiles_split_k(target):
    short, long = (choose(linear(426, 2560, k), target).schedule for k in (2048, 14336))
    assert short.tile_m == 64 < long.inner.tile_m


def test_what_a_split_leaves_over_of_k_costs_less_than_a_launch_of_its_own():
    even, uneven = (replace(linear(384, 512, k), batch_invariant=True) for k in (10240, 10240 + 64))
    split = SplitK(Hopper(64, 128, 1), 5)
    _, left_over = split._parts(uneven)
    assert 0 < split.cost(uneven, H200) - split.cost(even, H200) < split.inner.cost(left_over, H200)


def test_a_stored_winner_that_counted_on_forty_clusters_of_three_stays_a_candidate():
    assert SplitK(Hopper(64, 128, 1, cluster_k=3), 4) in choose(linear(17, 1280, 2816), H200, tuning=True).costs


def test_a_few_more_splits_do_not_repay_a_launch_for_what_they_leave_over():
    assert not 65536 % choose(linear(256, 256, 65536, F32), H200).schedule.splits


def test_a_fixed_order_that_leaves_sms_idle_gives_each_block_more_stages():
    work = linear(48, 4096, 14336)
    free, fixed = (choose(each, H200).schedule for each in (work, replace(work, batch_invariant=True)))
    assert free.cluster_k > 1
    assert (fixed.tile_n, fixed.cluster_k, fixed.blocks_per_sm) == (48, 1, 1)


@pytest.mark.parametrize("target", [H100, H200], ids=["H100", "H200"])
def test_fp8_weights_are_decoded_in_registers_for_a_thousand_tokens(target):
    work = linear(1024, 14336, 4096).map(lambda each: each._replace(dtype=E4M3) if each.role is Role.B else each)
    assert choose(work, target).schedule.register_a


def test_an_unaligned_result_needs_no_copy():
    program = program_for(linear(4096, 50257, 768), H100)
    assert (len(program.launches), program.workspace_bytes) == (1, 0)


def test_an_unaligned_result_may_take_the_tall_tiles_that_fill_every_wave():
    best = choose(linear(4095, 4097, 4093), H100).schedule
    assert (best.tile_m, best.tile_n) == (256, 128)


def test_consumers_take_turns_to_hide_an_unaligned_result_behind_a_short_k():
    assert choose(linear(4096, 50257, 768), H200).schedule.pingpong


@pytest.mark.parametrize(("batch", "side"), [(512, 128), (64, 512), (1, 2048), (1, 8192)])
def test_one_step_of_k_does_not_shrink_the_tiles(batch, side):
    work = linear(side, side, 64)
    if batch > 1:
        work = replace(work.map(lambda each: each._replace(batch_strides=(prod(each.shape),))), batch=(batch,))
    assert choose(work, H100).schedule in [Hopper(128, width, pingpong=True) for width in (128, 192)]


@pytest.mark.parametrize(("dtype", "precision"), [(E4M3, "full"), (I8, "full"), (F32, "tf32"), (F32, "split")], ids=str)
def test_large_products_go_to_the_matrix_cores(dtype, precision):
    assert choose(linear(2048, 2048, 2048, dtype, precision), H100).schedule.family == "hopper"


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("dtype", "precision"), [(BF16, "full"), (F32, "split")], ids=str)
def test_the_workspace_is_bounded_and_no_estimate_beats_the_roofline(shape, dtype, precision):
    (m, n, k), work = shape, linear(*shape, dtype, precision)
    choice = choose(work, H100)
    padded_copies = (m + n) * (k + 64) * 2 * (3 if precision == "split" else 1)
    assert program_for(work, H100).workspace_bytes <= padded_copies + (256 << 20)
    assert choice.costs[choice.schedule] >= max(roofline(work, H100))


@pytest.mark.parametrize("limits", [{"num_sms": 4}, {"num_sms": 6}, {"max_cluster": 2}], ids=str)
def test_no_cluster_is_larger_than_the_device_allows(limits):
    target = replace(cuda_target(90, limits.get("num_sms", 132), H100.shared_bytes, 3e12), **limits)
    for shape in [(1, 64, 65536), (16, 128, 8192), (64, 64, 4096)]:
        clusters = [getattr(each.innermost, "cluster", 1) for each in choose(linear(*shape), target, tuning=True).costs]
        assert 1 < max(clusters) <= min(*limits.values(), 8)


@pytest.mark.parametrize("shape", [(7168, 768, 2115), (3584, 896, 900), (2560, 1280, 4000)], ids=str)
def test_a_weight_gradients_tiles_are_whole_sectors_wide(shape):
    work = linear(*shape)
    work = work.map(lambda x: x._replace(strides={Role.A: (1, work.m), Role.B: (work.n, 1)}.get(x.role, x.strides)))
    assert all(each.tile_n % 16 == 0 for each in Hopper.configs(work, H200))


@pytest.mark.parametrize("shape", [(286, 1024, 14336), (64, 4096, 14336), (787, 384, 18944)], ids=str)
def test_split_k_takes_no_less_than_its_floor(shape):
    work = linear(*shape)
    costs = choose(work, H200, tuning=True).costs
    splits = [each for each in costs if each is not each.innermost and each.inner.family == "hopper"]
    assert splits and all(each.floor(work, H200, costs[each.inner]) <= costs[each] for each in splits)
