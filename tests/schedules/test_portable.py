"""The schedules that every GPU interface shares, with parameters that the planner would never pick."""

import random
from dataclasses import replace

import numpy as np
import pytest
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
    new_native,
    operand_pair,
    pretending,
    product,
    put,
)

import tilewright as tw
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Direct, Simt

MAJORS = {"n": "padded", "t": "padded columns"}
TRANSPOSES = ["nn", "nt", "tn", "tt"]
SMALL_SIMT = Simt(tile_m=12, tile_n=40, tile_k=8, thread_m=3, thread_n=4, buffering="double", unroll=2)
OVERLAPPING = Direct(m0=3, n0=4, k0=2, threads_m=2, threads_n=5, edges="overlap")
EACH_FAMILY = pytest.mark.parametrize("schedule", [SMALL_SIMT, OVERLAPPING, "skinny"], ids=["simt", "direct", "skinny"])


def check_shapes(gpu, schedule, transposes, aligned, dtype=F32):
    """Several ragged tiles, less than one tile, and no K at all. Aligned sizes are whole vectors."""
    vector = 16 // dtype.itemsize
    shapes = [(19, 25, 11), (1, 2, 1), (3, 2, 0)] if aligned else [(77, 101, 43), (17, 19, 3)]
    layouts = (*(MAJORS[each] for each in transposes), "padded")
    for shape in shapes:
        a, b = operand_pair(*(size * vector if aligned else size for size in shape), dtype)
        check_product(a, b, gpu, layouts, I32 if dtype == I8 else dtype, schedule=schedule)


def random_simt(seed):
    choose = random.Random(seed).choice
    while True:
        thread_m, thread_n = choose([1, 2, 3, 4, 6]), choose([1, 2, 3, 4, 8])
        tiles = thread_m * choose([3, 4, 5, 8, 12]), thread_n * choose([2, 3, 7, 8, 16]), choose([1, 3, 4, 6, 8, 12])
        if len(set(tiles)) == 3:
            return Simt(
                **dict(zip(("tile_m", "tile_n", "tile_k"), tiles, strict=True)),
                thread_m=thread_m,
                thread_n=thread_n,
                buffering=("single", "prefetch", "double")[seed % 3],
                edges=("clamped", "masked")[seed // 3 % 2],
                vector_sums=seed % 5 != 1,
                vector_loads=seed % 5 != 2,
                warp_tiles=seed % 5 != 3,
                unroll=choose([1, 2, 3, 4]),
                band=choose([1, 2, 3, 8]),
            )


@pytest.mark.parametrize("seed", range(12))
def test_simt_with_any_parameters(gpu, seed):
    dtype = (F32, F32, F16, F32, BF16, F32, I8)[seed % 7]
    check_shapes(gpu, random_simt(seed), TRANSPOSES[seed % 4], aligned=seed % 12 < 8, dtype=dtype)


@pytest.mark.parametrize("seed", range(8))
def test_direct_with_any_parameters(gpu, seed):
    generator = random.Random(seed)
    m0, n0, k0 = generator.sample([1, 2, 3, 4, 5, 8], 3)
    down, across = generator.sample([1, 3, 4, 8], 2)
    edges = ("partial", "overlap")[(seed + seed // 4) % 2]
    schedule = Direct(m0=m0, n0=n0, k0=k0, threads_m=down, threads_n=across, edges=edges)
    check_shapes(gpu, schedule, TRANSPOSES[seed % 4], aligned=seed < 4, dtype=F16 if seed % 3 == 2 else F32)


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("name", ["simt", "skinny", "direct"])
def test_each_family_by_name(gpu, name, transposes):
    layouts = (*(MAJORS[each] for each in transposes), "padded")
    shape = (36, 68, 300) if transposes in ("nn", "tt") else (35, 67, 301)
    check_product(*operand_pair(*shape), gpu, layouts, schedule=name)


def test_local64(gpu):
    a, b = operand_pair(67, 131, 70)
    if get_device(gpu).target.shared_bytes < 32 << 10:
        pytest.skip("its tiles take 32 KiB")
    assert tw.plan(a, b, device=gpu, schedule="local64").name == "local64_f32_nn_64x64x64_16x8"
    assert_equal(tw.matmul(a, b, device=gpu, schedule="local64"), product(a, b))


@EACH_FAMILY
def test_broadcast_batches_with_an_epilogue(gpu, schedule):
    a, b = integers((2, 1, 13, 19)), integers((3, 19, 45))
    bias, column, skip = integers(45), integers((13, 1), F16), integers((3, 13, 45))
    results = tw.matmul(
        put(a, gpu, "reversed"),
        put(b, gpu, "stepped"),
        epilogue=lambda acc, bias, column, skip: (tw.relu(acc + bias) * column + skip, tw.cast(acc, "i8")),
        operands=(bias, column, put(skip, gpu, "columns")),
        schedule=schedule,
    )
    assert_equal(results[0], np.maximum(product(a, b) + bias, 0) * column + skip, F32)
    assert_equal(results[1], product(a, b).clip(-128, 127), I8)


@EACH_FAMILY
def test_gated_with_weights_stored_differently(gpu, schedule):
    (a, gate), up = operand_pair(13, 44, 20), integers((20, 44))
    result = tw.gated_matmul(put(a, gpu), put(gate, gpu), put(up, gpu, "columns"), tw.relu, schedule=schedule)
    assert_equal(result, np.maximum(product(a, gate), 0) * product(a, up))


@EACH_FAMILY
def test_in_place(gpu, schedule):
    (a, b), before = operand_pair(13, 41, 19), integers((13, 41))
    c = Guarded(before, gpu)
    tw.matmul(a, b, c=c.array, beta=2, out=c.array, schedule=schedule)
    assert_equal(c.numpy(), product(a, b) + 2 * before)


def test_tiles_overlap_only_where_that_is_safe(gpu):
    (a, b), c = operand_pair(), tw.to_device(integers((13, 37)), gpu)
    assert "overlap" in tw.plan(a, b, c=integers(37), device=gpu, schedule=OVERLAPPING).name
    assert "overlap" not in tw.plan(a, b, c=c, out=c, schedule=OVERLAPPING).name


def test_direct_tiles_are_clamped_to_the_problem(gpu):
    a, b = operand_pair(3, 5, 2)
    plan = tw.plan(a, b, device=gpu, schedule=Direct(m0=16, n0=16, k0=16, edges="overlap"))
    assert plan.name == "direct_f32_nn_3x5x2_overlap"
    assert_equal(plan(a, b), product(a, b))


@pytest.mark.parametrize("aligned", [True, False])
def test_f16_accumulators(gpu, aligned):
    a, b = operand_pair(*((16, 48, 24) if aligned else (13, 45, 23)), F16)
    check_product(a, b, gpu, ("rows", "columns", "rows"), schedule=SMALL_SIMT, acc_dtype="f16")


@pytest.mark.parametrize("whole", [np.int64, float])
def test_a_schedule_takes_any_whole_number(webgpu, whole):
    check_product(*operand_pair(), webgpu, schedule=Direct(m0=whole(2), threads_n=whole(4)))


def test_the_name_gives_family_types_transposes_and_tiles(gpu):
    a, b = integers((19, 13), F16).T, integers((19, 37), BF16)
    assert tw.plan(a, b, device=gpu, schedule=SMALL_SIMT).name == "simt_f16_bf16_f32_tn_12x40x8_3x4"


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (Simt(tile_m=0), "tile_m must be a positive integer, but is 0"),
        (Simt(tile_k=8.5), "tile_k must be a positive integer, but is 8.5"),
        (Simt(band=-1), "band must be a positive"),
        (Simt(buffering="triple"), 'buffering must be "single"'),
        (Simt(edges="overlap"), '"masked" or "clamped"'),
        (Simt(thread_n=5), "4×5 results must divide the 64×64 tile"),
        (Simt(tile_m=512, tile_n=512, thread_m=1, thread_n=1), "needs 262144 threads"),
        (Simt(thread_m=32, thread_n=16), "may keep 256 accumulators"),
        (Simt(tile_k=1024, buffering="double"), "bytes of shared memory"),
        (Direct(k0=0), "k0 must be a positive integer"),
        (Direct(m0=17), "at most 16"),
        (Direct(edges="masked"), '"partial" or "overlap"'),
        (Direct(threads_m=512, threads_n=512), "needs 262144 threads"),
        ("packed", "'simt', 'skinny', 'batched', 'direct', 'local64'"),
        (Simt, "is not one for"),
    ],
    ids=lambda each: each if isinstance(each, str) else type(each).__name__,
)
def test_an_invalid_schedule_says_why(gpu, schedule, reason):
    if "shared" in reason and get_device(gpu).target.shared_bytes >= 1 << 20:
        gpu = pretending(gpu, shared_bytes=32 << 10)
    with pytest.raises(ValueError, match=f"^schedule: .*{reason}"):
        tw.matmul(*operand_pair(), device=gpu, schedule=schedule)


@pytest.mark.parametrize("schedule", [Simt(), Direct(), "local64"], ids=["simt", "direct", "local64"])
def test_the_cpu_refuses_a_gpus_schedule(schedule):
    with pytest.raises(ValueError, match=r"^schedule: .*'packed'"):
        tw.matmul(*operand_pair(), schedule=schedule)


def test_a_raster_group_may_have_more_tiles_than_32_bits_count(gpu):
    for band in (2**30, 2**40):
        check_product(*operand_pair(30, 150, 9), gpu, schedule=replace(SMALL_SIMT, band=band))


def test_schedules_that_differ_in_one_field_do_not_share_a_kernel(gpu):
    a, b = operand_pair()
    names = {tw.plan(a, b, device=gpu, schedule=replace(OVERLAPPING, m0=m0)).name for m0 in (1, 2)}
    assert names == {"direct_f32_nn_1x4x2_overlap", "direct_f32_nn_2x4x2_overlap"}


@pytest.mark.parametrize("device_class", ["discrete", "integrated", "mobile"])
@pytest.mark.parametrize("shape", [(1, 132, 2100), (388, 516, 68)], ids=str)
def test_what_the_planner_picks_for_each_class_of_device(portable, device_class, shape):
    device = pretending(portable, device_class=device_class, num_sms=1)
    check_product(*operand_pair(*shape), device)


def test_a_device_with_webgpus_default_limits(webgpu):
    native = new_native(webgpu)
    device = get_device(native)
    assert (device.target.shared_bytes, device.target.max_threads, device.target.has_f16) == (16 << 10, 256, False)
    device.target = replace(device.target, device_class="discrete", num_sms=1)
    check_product(*operand_pair(260, 388, 68), native)
    check_product(*operand_pair(3, 131, 301, F16), native, ("offset", "offset", "offset"), acc_dtype="f16")
    with pytest.raises(ValueError, match="32,768 bytes of shared memory, and the device has 16,384"):
        tw.matmul(*operand_pair(), device=native, schedule="local64")
    with pytest.raises(tw.UnavailableError, match=r"operands: this needs 9 arrays, .* binds 8"):
        tw.matmul(*operand_pair(), epilogue=lambda *xs: sum(xs), operands=list(integers((6, 37))), device=native)
