"""Reductions in every family's kernels. The inputs are small integers, so sums are exact and ties are common."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from families import families
from kernels import problem, program_for, tiny_hopper

import tilewright as tw
from tilewright.compiler.target import H100
from tilewright.export.processors import BASELINES
from tilewright.gemm.epilogue.formula import flattened
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.schedules import Direct, Simt
from tilewright.schedules.cpu.amx import Amx
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.reduction import launches
from tilewright.schedules.split_k import SplitK

BF16 = ml_dtypes.bfloat16


def integers(m, n, k, dtype=np.float32, batch=()):
    rng = np.random.default_rng(m * n + k)
    return rng.integers(-3, 4, (*batch, m, k)).astype(dtype), rng.integers(-3, 4, (n, k)).astype(dtype).T


def require_same(a, b, epilogue, operands=(), dense_b=None, **same):
    found = tw.matmul(a, b, epilogue=epilogue, operands=operands, out_dtype="f32", **same)
    with np.errstate(all="ignore"):
        wanted = epilogue(a.astype(np.float64) @ (b if dense_b is None else dense_b).astype(np.float64), *operands)
    for own, right in zip(flattened(found), flattened(wanted), strict=True):
        assert own.shape == right.shape
        np.testing.assert_allclose(own, right, rtol=2e-6, atol=1e-6)


def along(axis):
    def epilogue(acc):
        return tw.sum(acc, axis), tw.argmin(acc, axis), tw.logsumexp(acc, axis)

    return epilogue


def best(axis):
    return lambda acc: tw.topk(acc, 5, axis)


EPILOGUES = {"rows": along(-1), "columns": along(-2), "top of rows": best(-1), "top of columns": best(-2)}
SOME = pytest.mark.parametrize("epilogue", EPILOGUES.values(), ids=EPILOGUES)


@pytest.fixture(params=["cpu", "webgpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def quick(request):
    """For what no device does in its own way. OpenCL is left out, as PoCL compiles slowly."""
    return request.param


def with_a_full_result(epilogue):
    """The planner then leaves the product as it is, where it would have swapped it to reduce along rows."""
    return lambda acc: (acc + 1, *epilogue(acc))


@SOME
def test_every_family(anywhere, epilogue):
    a, b = integers(70, 150, 40, BF16 if anywhere.name.startswith(("cuda", "emul")) else np.float32)
    for family in families(a, b, anywhere):
        require_same(a, b, with_a_full_result(epilogue), device=anywhere, schedule=family)


@SOME
@pytest.mark.parametrize(
    ("shape", "family"), [((300, 7, 5), "tiny"), ((1, 301, 50), "vecdot"), ((301, 1, 50), "vecdot")]
)
def test_the_cpus_small_families(epilogue, shape, family):
    if 1 not in shape or epilogue in (EPILOGUES["rows"], EPILOGUES["columns"]):
        for batch in ((), (3,)) if family == "tiny" else ((),):
            require_same(*integers(*shape, batch=batch), with_a_full_result(epilogue), schedule=family)


def test_every_result_alone(quick):
    a, b = integers(33, 45, 16, BF16)
    for function in (tw.sum, tw.max, tw.min, tw.argmax):
        for axis in (0, None):
            require_same(a, b, lambda acc: (function(acc, axis),), device=quick)  # noqa: B023


HOPPERS = [
    Hopper(128, 256, cluster_m=2),
    Hopper(128, 192, pingpong=True),
    Hopper(128, 128, deferred=True),
    Hopper(64, 24, 1, swapped=True),
    Hopper(64, 64, 1, cluster_k=2),
]


@SOME
@pytest.mark.parametrize("schedule", HOPPERS, ids=["multicast", "pingpong", "deferred", "swapped", "split"])
@pytest.mark.parametrize("on_card", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_hoppers_tilings_count_a_ragged_edge_once(on_card, schedule, epilogue):
    a, b = integers(*((1100, 2900) if on_card else (136, 264)), 128, BF16)
    require_same(a, b, with_a_full_result(epilogue), device="cuda" if on_card else tiny_hopper(), schedule=schedule)


def test_a_top_k_leaves_hoppers_tallest_tiles_to_the_tuner():
    work = problem(BF16, m=3000, n=3000, epilogue=lambda acc: tw.topk(acc, 10))
    assert max(each.tile_m for each in Hopper.configs(work, H100)) < 256
    assert Hopper(256, 160, store_slots=1) in Hopper.tuning_configs(work, H100)


@SOME
@pytest.mark.parametrize("card", ["sm_80", "gfx942", "gfx1100"])
def test_other_matrix_cores(card, epilogue):
    require_same(
        *integers(70, 90, 32, np.float16), with_a_full_result(epilogue), device=f"emulator:{card}", schedule="mma"
    )


@SOME
def test_overlapping_tiles_count_once(gpu, epilogue):
    schedule = Direct(m0=4, n0=4, k0=2, edges="overlap")
    require_same(*integers(10, 13, 6), epilogue, device=gpu, schedule=schedule)


@SOME
def test_split_k_reduces_finished_accumulators(quick, epilogue):
    inner = Packed(6, 2, 256) if quick == "cpu" else Simt(tile_m=32, tile_n=32, tile_k=8, thread_m=4, thread_n=4)
    require_same(*integers(21, 38, 200), lambda acc: epilogue(abs(acc)), device=quick, schedule=SplitK(inner, 3))


@pytest.mark.parametrize("axis", [-1, 2, (-2, -1), (0, 1, 2), None])
def test_batches(quick, axis):
    a, b = integers(9, 20, 8, batch=(2, 3))
    require_same(a, b, lambda acc: (acc.sum(axis), tw.argmax(acc, axis, keepdims=True)), device=quick)


def test_vectors(quick):
    a, b = integers(9, 20, 8, batch=(3,))
    for x, y in ((a[0, 0], b), (a[0], b[:, 0]), (a, b[:, 0])):
        require_same(
            x, y, lambda acc: (tw.topk(acc, 3), tw.argmin(acc), tw.sum(acc * tw.column_index(acc), -1)), device=quick
        )
    require_same(a[0, 0], b[:, 0], lambda acc: (tw.max(acc),), device=quick)


def test_indices_give_masks_and_target_logits(anywhere):
    a, b = integers(70, 140, 16, BF16, batch=(2,))
    target = np.random.default_rng(0).integers(-1, 141, (2, 70, 1)).astype(np.int32)

    def epilogue(acc, target):
        causal = tw.where(tw.column_index(acc) <= tw.row_index(acc), acc, -np.inf)
        return causal, tw.logsumexp(causal, -1), tw.sum(tw.where(tw.column_index(acc) == target, acc, 0), -1)

    require_same(a, b, epilogue, (target,), device=anywhere)


def test_a_far_target_matches_no_column():
    target = np.array([[2**32 + 1], [-(2**32) + 1], [1]])
    require_same(
        *integers(3, 5, 4), lambda acc, t: (tw.sum(tw.column_index(acc) == t, -1), t > tw.column_index(acc)), (target,)
    )


@pytest.mark.parametrize("largest", [True, False])
def test_nan_infinities_zeros_and_huge_values(anywhere, largest):
    a, b = np.zeros((8, 16), BF16), np.zeros((16, 300), BF16)
    x = np.random.default_rng(0).standard_normal((8, 300)).astype(np.float32)
    x[0, [200, 77]], x[0, 5], x[1], x[2, [290, 3]], x[3] = np.nan, np.inf, -np.inf, np.inf, np.inf
    x[4, ::2], x[4, 1::2], x[5], x[6, :299], x[7, 7] = -0.0, 0.0, np.finfo(np.float32).max, -np.inf, -3e38
    x[5, ::3] *= -1
    arg, extreme = (tw.argmax, tw.max) if largest else (tw.argmin, tw.min)
    for epilogue in (
        lambda _, x: (arg(x, -1), extreme(x, -1), tw.logsumexp(x, -1)),
        lambda _, x: tw.topk(x, 4, largest=largest),
    ):
        require_same(a, b, epilogue, (x,), device=anywhere)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.float64])
def test_other_types(quick, dtype):
    if quick == "webgpu" and dtype in (np.int32, np.float64):
        pytest.skip("WebGPU has no 64-bit types")
    a, b = (abs(each) for each in integers(19, 50, 33, np.int8))
    a, b = a.astype(dtype), b.astype(dtype)

    def epilogue(acc):
        return acc.sum(1), tw.sum(acc > 90, 0), tw.max(acc > 120, 1)

    for each in (epilogue, lambda acc: tw.topk(acc, 32, largest=False)):
        for own, right in zip(tw.matmul(a, b, epilogue=each, device=quick), each(a.astype(int) @ b), strict=True):
            np.testing.assert_array_equal(own, right)


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("_GPU_PARTIAL_BYTES", "_CPU_PARTIAL_BYTES"):
        monkeypatch.setattr(launches, name, 4096)
    monkeypatch.setattr(launches, "_GPU_FIRST_RESULTS", 1)
    monkeypatch.setattr(launches, "_CPU_FIRST_RESULTS", 1)
    monkeypatch.setattr(launches, "_FIRST_LENGTH", 16)


@pytest.mark.parametrize("epilogue", [*EPILOGUES.values(), along(None)], ids=[*EPILOGUES, "all"])
def test_pieces_carry_their_state(quick, small_pieces, epilogue):
    a, b = integers(61, 291, 9, batch=(2,))
    assert tw.plan(a, b, epilogue=epilogue, device=quick).explain().count("Launch") > 3 or quick == "cpu"
    require_same(a, b, epilogue, device=quick)


def test_a_sum_in_pieces_keeps_its_digits(small_pieces):
    a, b = np.ones((4, 0), np.float32), np.ones((0, 20_000), np.float32)
    terms = np.full(20_000, 2.0**-28, np.float32)  # Eight of them are lost beside a 1.
    terms[0] = 1
    total = tw.matmul(a, b, epilogue=lambda _, x: x.sum(1), operands=(terms,))
    np.testing.assert_allclose(total, terms.sum(dtype=np.float64), rtol=1e-5)


def test_a_top_k_of_rising_values_of_equal_ones_and_of_minus_infinity(anywhere, small_pieces):
    a, b = np.zeros((3, 16), BF16), np.zeros((16, 200), BF16)
    x = np.stack([np.arange(200), np.ones(200), np.full(200, -np.inf)]).astype(np.float32)
    require_same(a, b, lambda _, x: tw.topk(x, 20), (x,), device=anywhere)


def test_long_lines_merge_in_several_launches(quick):
    a, b = integers(2, 70_000, 3)
    require_same(a, b, lambda acc: (tw.topk(acc, 3), tw.sum(acc, -1)), device=quick)


@pytest.mark.parametrize("family", ["shallow", "packed", "tiny"])
def test_a_cpus_long_sums_keep_their_digits(family):
    a, b = np.full((300_000, 1), 0.1, np.float32), np.ones((1, 8), np.float32)
    _, total = tw.matmul(a, b, epilogue=lambda acc: (acc, acc.sum(0)), schedule=family)
    np.testing.assert_allclose(total, 30_000, rtol=1e-5)


def test_gated(anywhere):
    (a, gate), up = integers(40, 72, 32, BF16), integers(41, 72, 32, BF16)[1]
    found = tw.gated_matmul(a, gate, up, tw.relu, epilogue=lambda x: (x.argmax(1), x.argmax(0)), device=anywhere)
    whole = np.maximum(a.astype(int) @ gate.astype(int), 0) * (a.astype(int) @ up.astype(int))
    np.testing.assert_array_equal(found[0], whole.argmax(1))
    np.testing.assert_array_equal(found[1], whole.argmax(0))


@pytest.mark.parametrize("m", [3, 70])
def test_packed_weights(anywhere, m):
    a, b = integers(m, 150, 128, BF16)
    weights = tw.Packed.from_codes(b.T.astype(np.int8), np.ones((150, 1), np.float16), format="int4", group=128)
    for packed in (tw.to_device(weights, anywhere), *[tw.pack(b.T)] * anywhere.is_host):
        for schedule in (None, "unpack") if packed is weights else (None,):
            require_same(
                a, packed.T, lambda acc: (tw.topk(acc, 3), acc.sum(0)), (), b, device=anywhere, schedule=schedule
            )


def test_empty_axes(quick):
    for m, n, k in ((3, 0, 4), (0, 3, 4), (3, 5, 0), (0, 0, 0)):
        a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
        require_same(a, b, lambda acc: (acc, tw.sum(acc + 1, -1), tw.logsumexp(acc, 0), tw.sum(acc)), device=quick)


def test_an_empty_k_reduces_whole_cells_and_cut_ones(anywhere):
    def epilogue(acc, x):
        return acc + x, tw.sum(acc + x, -2), tw.argmin(acc + x, -1)

    x = np.random.default_rng(0).integers(-3, 4, (2, 37, 1028 if anywhere.is_host else 12)).astype(np.float32)
    require_same(x[..., :0], x[0, :0], epilogue, (x,), device=anywhere)


def test_results_repeat_to_the_bit(quick):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((300, 40), np.float32), rng.standard_normal((40, 700), np.float32)
    first, *later = (tw.matmul(a, b, epilogue=lambda x: (x.sum(0), tw.logsumexp(x)), device=quick) for _ in range(3))
    assert all(x.tobytes() == y.tobytes() for again in later for x, y in zip(first, again, strict=True))


@pytest.mark.parametrize("swapped", [False, True])
def test_amx(swapped):
    device = CpuDevice(replace(BASELINES["x86-64-v4+amx"], threads=2))
    schedule = Amx(swapped=swapped, copies_b=True, block_k=32)
    for epilogue in (lambda acc: (acc.argmax(1), acc.sum(0)), best(-1)):
        require_same(*integers(70, 101, 80, BF16), epilogue, device=device, schedule=schedule)


def test_a_cpus_strips_span_blocks_of_k_and_tasks():
    for epilogue in EPILOGUES.values():
        require_same(*integers(50, 2500, 40), with_a_full_result(epilogue), schedule=Packed(6, 2, 16))


@pytest.mark.parametrize(
    ("target", "dtype", "limit", "shapes"),
    [
        (H100, BF16, 256 << 20, [(10_000_000, 4096), (1024, 10_000_000)]),
        (replace(BASELINES["x86-64-v4"], threads=16), np.float32, 64 << 20, [(256, 1_000_000), (1_000_000, 256)]),
    ],
    ids=["gpu", "cpu"],
)
def test_the_workspace_is_bounded(target, dtype, limit, shapes):
    for (m, n), epilogue in itertools.product(shapes, [along(-1), along(None), lambda acc: tw.topk(acc, 10)]):
        assert program_for(problem(dtype, m=m, n=n, epilogue=epilogue), target).workspace_bytes < limit
