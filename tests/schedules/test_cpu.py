"""The CPU's two families of kernels, for this processor and for others."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from kernels import with_threads
from support import (
    BF16,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    assert_close,
    assert_equal,
    check_product,
    elementwise,
    every_value,
    integers,
    launches,
    normal,
    operand_pair,
    output_of,
    posix_only,
    product,
    rounding_cases,
    start_python,
)

import tilewright as tw
from tilewright.compiler.target import CpuTarget
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.registry import get_device
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.skinny import Skinny
from tilewright.schedules.split_k import SplitK

TARGETS = [
    CpuTarget("avx512", 64, 32, 1 << 20, 2),
    CpuTarget("neon", 16, 32, 512 << 10, 2),
    CpuTarget("sse2", 16, 16, 256 << 10, 2, has_fma=False, native_floats=()),
]


@pytest.mark.parametrize("schedule", ["packed", Skinny(1), Skinny(4), Skinny(16)], ids=str)
@pytest.mark.parametrize("layouts", list(itertools.product(["rows", "columns"], repeat=2)), ids="-".join)
def test_both_sides_of_every_block_edge(schedule, layouts):
    edges = (
        [(m, 70, 21) for m in (*range(2, 15), 23, 24, 25, 49)]
        + [(7, n, 21) for n in (*range(7, 19), 31, 32, 33, 63, 64, 65, 255, 257, 511, 513, 4095, 4096, 4097, 8200)]
        + [(7, 37, k) for k in (*range(2, 18), 255, 256, 257, 511, 512, 513)]
    )
    edges += [(5, 19, k) for k in (1023, 1025, 4097)]
    for sizes in edges:
        check_product(*operand_pair(*sizes), "cpu", (*layouts, "rows"), schedule=schedule)


@pytest.mark.parametrize("schedule", [Packed(6, 1, 16), Packed(8, 3, 48)], ids=str)
def test_other_microkernels(schedule):
    for layouts in [("rows", "rows", "rows"), ("columns", "columns", "rows")]:
        check_product(*operand_pair(67, 211, 101), "cpu", layouts, schedule=schedule)


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (Skinny(3), "rows must be one of"),
        (SplitK(Skinny(1), 0), "splits must be a positive integer"),
        (SplitK(Skinny(1), 2), "K is too short for 2 splits"),
        (Packed(0, 2, 16), "rows must be a positive integer"),
        (Packed(6, 2, 2048), "block_k must be a multiple of 16, up to 1024"),
        (Packed(600, 2, 16), "far more than the registers"),
    ],
    ids=str,
)
def test_an_invalid_schedule_says_why(schedule, reason):
    with pytest.raises(ValueError, match=reason):
        tw.matmul(*operand_pair(), schedule=schedule)


@pytest.mark.parametrize("schedule", [SplitK(Packed(2, 2, 32), 3), SplitK(Skinny(4), 3)], ids=str)
def test_split_k_applies_the_epilogue_once(schedule):
    for n, k in [(37, 48), (300, 211)]:
        a, gate, up, c = integers((2, 5, k)), integers((2, k, n), seed=1), integers((2, k, n), seed=2), integers((5, n))
        result = tw.gated_matmul(a, gate, up, tw.relu, c=c, schedule=schedule)
        assert_equal(result, np.maximum(product(a, gate), 0) * product(a, up) + c)


@pytest.mark.parametrize("sizes", [(1, 2000, 2000), (40, 40, 30_001), (3, 2, 200_000)], ids=str)
def test_a_small_deep_product_is_shared_among_the_threads(sizes):
    a, b = operand_pair(*sizes)
    plan = tw.plan(a, b, device=with_threads(8))
    assert "on 8 threads" in plan.explain()
    assert launches(plan)[-1].startswith("reduce")
    assert_equal(plan(a, b), product(a, b))


def test_a_batch_of_more_matrices_than_blocks():
    a, b = integers((211, 7, 20)), integers((211, 20, 19), seed=1)
    assert_equal(tw.matmul(a, b, device=with_threads(2), schedule=Packed(2, 2, 16)), product(a, b))


@pytest.mark.parametrize("shape", [(3001, 7, 3), (5, 333, 37), (2, 3, 40_001)], ids=str)
def test_the_map_kernels_blocks_begin_and_end_inside_rows_and_matrices(shape):
    batch, m, n = shape
    c = integers(shape)
    plan = tw.plan(a := integers((batch, m, 0)), b := integers((batch, 0, n)), c=c, beta=2, device=with_threads(3))
    assert "on 3 threads" in plan.explain()
    assert_equal(plan(a, b, c=c), 2 * c)


def test_more_rows_than_one_task_holds():
    a, b = operand_pair(4200, 260, 260)
    assert_equal(tw.matmul(a, b, device=with_threads(1), schedule="packed"), product(a, b))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
@pytest.mark.parametrize("schedule", ["packed", Skinny(2)], ids=str)
def test_other_processors_kernels(target, schedule):
    options = {"device": CpuDevice(target), "schedule": schedule}
    for dtype, order in [(F32, "C"), (F64, "F"), (F16, "F"), (I8, "C")]:
        for sizes in [(7, 9, 5), (53, 147, 291)]:
            a, b = (np.asarray(each, order=order) for each in operand_pair(*sizes, dtype))
            assert_equal(tw.matmul(a, b, **options), product(a, b), I32 if dtype == I8 else dtype)
    (a, gate), up, bias = operand_pair(53, 147, 19, BF16), integers((19, 147), BF16, 3), integers(147)
    result = tw.gated_matmul(a, gate, up, tw.tanh, c=bias, out_dtype=F32, **options)
    assert_close(result, np.tanh(product(a, gate)) * product(a, up) + bias)


@pytest.mark.parametrize("dtype", [F16, E5M2], ids=str)
def test_conversions_without_native_f16(dtype):
    device, (x, expected) = CpuDevice(TARGETS[-1]), rounding_cases(F32, dtype)
    assert_equal(elementwise(lambda x: x, x, device=device, out_dtype=dtype), expected)
    assert_equal(elementwise(lambda x: x, every_value(dtype), device=device, dtype=F32), every_value(dtype))


def test_functions_without_fma():
    x = np.linspace(0.001, 80, 5000, dtype=F32)
    results = elementwise(lambda x: (tw.exp(x), tw.log(x), tw.tanh(x)), x, device=CpuDevice(TARGETS[-1]))
    for result, formula in zip(results, [np.exp, np.log, np.tanh], strict=True):
        np.testing.assert_allclose(result, formula(x.astype(F64)), rtol=5e-7)


@pytest.mark.parametrize("schedule", [Packed(6, 2, 64), Skinny(4), SplitK(Skinny(4), 5)], ids=str)
def test_a_schedules_bits_do_not_depend_on_the_number_of_threads(schedule):
    a, b = normal((150, 600)), normal((600, 270))
    results = [tw.matmul(a, b, device=with_threads(threads), schedule=schedule) for threads in (1, 3, 16, 16)]
    assert_close(results[0], product(a, b), 1e-3)
    assert len({result.tobytes() for result in results}) == 1


@pytest.mark.slow
@posix_only
def test_nothing_is_read_past_the_end_of_an_array():
    script = """
        import ctypes, mmap
        import numpy as np
        import tilewright as tw
        from support import assert_equal, operand_pair, integers, product

        def before_a_closed_page(x, order):
            size = -(-x.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
            copy = memory[size - x.nbytes : size].view(x.dtype).reshape(x.shape, order=order)
            copy[...] = x
            return copy

        for schedule in ("packed", "skinny", "shallow"):
            for dtype, order in (("f4", "C"), ("f2", "F")):
                arrays = *operand_pair(13, 37, 19, dtype), integers(37, dtype)
                a, b, c = (before_a_closed_page(each, order) for each in arrays)
                assert_equal(tw.matmul(a, b, c=c, schedule=schedule), product(a, b) + c)
        print("done")
    """
    assert output_of(start_python(script)) == "done"


@pytest.mark.parametrize("down", [15, 16, 17, 32])
def test_prefetching_stops_at_the_last_task_of_a_full_raster_group(down):
    """There is no task after the last, and placing one would divide by zero."""
    a, b = operand_pair(6 * down, 16, 8)
    plan, device = tw.plan(a, b, schedule=Packed(6, 2, 256)), get_device("cpu")
    (launch,) = plan._plan.planned.program.launches
    tasks = {"task_rows": 6, "task_columns": 64, "tasks": down, "runs": down, "run": 1, "tasks_each": 1}
    launch = launch._replace(blocks=down, arguments=launch.arguments | tasks)
    program = plan._plan.planned.program._replace(launches=(launch,))
    result = np.empty((6 * down, 16), F32)
    device.load(program)((a.ctypes.data, b.ctypes.data, result.ctypes.data), 0)()
    assert_equal(result, product(a, b))


def test_runs_that_are_claimed_in_portions_take_each_task_once():
    a, b = operand_pair(8, 2500, 200)
    device, total = CpuDevice(CpuTarget("avx2", 32, 16, 1 << 20, 3)), np.ones((8, 2500), F32)
    plan = tw.plan(a, b, c=total, out=total, schedule=Packed(2, 1, 512, a_in_place=True), device=device)
    (launch,) = plan._plan.planned.program.launches
    assert launch.arguments["runs"] == 3 and launch.arguments["tasks_each"] < launch.arguments["run"]
    assert_equal(plan(a, b, c=total, out=total), product(a, b) + 1)


@pytest.mark.parametrize("m", [1, 3, 16])
def test_one_thread_counts_past_2_to_the_24(m):
    device = CpuDevice(replace(get_device("cpu").target, threads=1))
    x = np.lib.stride_tricks.as_strided(np.ones(16, F32), (2**25, m), (0, 4))
    assert_equal(tw.matmul(x.T, x, device=device), np.full((m, m), 2**25))


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("k", [0, 16384, 16385, 40000])
def test_skinny_adds_up_every_chunk_of_k(k, layout):
    check_product(*operand_pair(7, 70, k), "cpu", ("rows", layout, "rows"), schedule=Skinny(8))
