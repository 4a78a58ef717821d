"""With batch_invariant=True, a row's bits depend neither on M, nor on its place, nor on the number of threads."""

import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from commands import assert_refused
from exports import Export
from kernels import problem, with_threads
from quantised import random_packed
from support import BF16, E4M3, F16, F32, F64, I8, assert_equal, host, integers, normal, product, put

import tilewright as tw
from tilewright.api.call import Call
from tilewright.api.request import make_request
from tilewright.compiler.target import FLAGSHIPS
from tilewright.export.processors import BASELINES
from tilewright.planner.choose import choose
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Simt, split_k
from tilewright.schedules.cpu.amx import Amx
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.hopper.quantised import QuantisedHopper
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.mma.quantised.schedule import QuantisedMma
from tilewright.schedules.mma.schedule import Mma
from tilewright.schedules.portable.direct import Direct
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import Unpack
from tilewright.schedules.split_k import SplitK

INVARIANT = {"batch_invariant": True, "out_dtype": F32}
"""A narrower result would round most differences away."""


def weight(kind, n, k, device, seed=1):
    """As x @ w.T takes it. `kind` is a type, or a quantised format."""
    if isinstance(kind, str):
        return random_packed(kind, (n, k), device, seed).T
    values = integers((k, n), kind, seed) if kind == I8 else normal((k, n), kind, seed)
    return put(values, device, "columns")


def bits(result):
    return np.ascontiguousarray(host(result)).view(np.uint32)


def assert_invariant(multiply, x, spans, device):
    whole = bits(multiply(put(x, device)))
    for start, count, layout in spans:
        rows = slice(start, start + count)
        np.testing.assert_array_equal(bits(multiply(put(x[rows], device, layout))), whole[rows], f"{rows} {layout}")


@pytest.mark.parametrize("kind", [F32, "int4"], ids=str)
def test_a_rows_bits_on_the_cpu(kind):
    x, w = normal((70, 2100)), weight(kind, 40, 2100, "cpu")
    assert_invariant(lambda a: tw.matmul(a, w, **INVARIANT), x, [(33, 1, "rows"), (5, 9, "columns")], "cpu")
    first, second = (tw.matmul(x, w, device=with_threads(each), **INVARIANT) for each in (1, 5))
    assert_equal(first, second)
    assert tw.check(first, x, w, **INVARIANT)
    if kind == F32:  # Without the option they differ, or this would show nothing.
        assert not np.array_equal(tw.matmul(x[33], w), tw.matmul(x, w)[33])
        assert_equal(tw.matmul(x[33], w, **INVARIANT), first[33])


def test_a_gated_rows_bits_on_hopper(hopper):
    x, gate, up = normal((70, 256), BF16), weight(BF16, 64, 256, hopper), weight(BF16, 64, 256, hopper, seed=2)
    assert_invariant(lambda a: tw.gated_matmul(a, gate, up, **INVARIANT), x, [(69, 1, "rows")], hopper)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("dtype", "kind", "n", "k", "options"),
    [
        (BF16, BF16, 4096, 4096, {}),
        (F16, F16, 136, 8200, {}),
        (BF16, BF16, 1000, 1001, {"schedule": "mma"}),
        (BF16, I8, 2048, 1024, {}),
        (E4M3, E4M3, 1024, 2048, {}),
        (F32, F32, 520, 3000, {}),
        (F32, F32, 1024, 1024, {"precision": "tf32"}),
        (F32, F32, 1024, 1024, {"precision": "split", "schedule": "hopper"}),
        (BF16, "int4", 4096, 1024, {}),
        (F16, "Q4_K", 512, 4096, {}),
        (BF16, "nvfp4", 512, 2048, {"schedule": "mma"}),
        (BF16, "fp8", 4096, 1024, {"precision": "fp8"}),
        (F32, "act_order", 512, 1024, {}),
    ],
    ids=str,
)
def test_a_rows_bits_on_the_card(dtype, kind, n, k, options, gated):
    if "hopper" in options.values() and get_device("cuda").target.capability != 90:
        pytest.skip("needs a Hopper GPU")
    x, w, same = normal((2100, k), dtype), weight(kind, n, k, "cuda"), INVARIANT | options
    x[7] = 0
    same |= {"up": weight(kind, n, k, "cuda", seed=2), "activation": tw.silu} if gated else {}
    spans = [(7, 1, "rows"), (3, 13, "rows"), (1000, 100, "rows"), (1500, 600, "rows"), (50, 41, "columns")]
    assert_invariant(lambda a: tw.plan(a, w, **same)(a, w, *[same["up"]] if gated else ()), x, spans, "cuda")


def assert_one_result(schedules, a, b, device, **same):
    call = Call(make_request(a, b, device=device, **same), None)
    planner = call.template(call.staged())[0].planner
    work = after_prologue(planner.problem, planner.target)
    assert len({each.summation(work, planner.target) for each in schedules}) == 1
    first, *others = (bits(tw.matmul(a, b, device=device, schedule=each, **INVARIANT, **same)) for each in schedules)
    for schedule, other in zip(schedules[1:], others, strict=True):
        np.testing.assert_array_equal(other, first, str(schedule))


MMA = Mma(instruction="mma.m16n8k16.f32.bf16", tile_m=64, tile_n=64, tile_k=32, warps_m=2, warps_n=2, stages=3)
ALIKE = {
    "wgmma": (BF16, [Hopper(64, 64, 1), Hopper(64, 8, 1, swapped=True), Hopper(128, 96, pingpong=True)]),
    "cluster": (BF16, [Hopper(64, 64, 1, cluster_k=2), Hopper(64, 8, 1, cluster_k=2, swapped=True)]),
    "mma": (BF16, [MMA, replace(MMA, tile_k=64)]),
    "decoded": ("int4", [QuantisedHopper(64, 16, 1), Unpack(Hopper(64, 64, 1))]),
    "slices": ("int4", [QuantisedMma(tile_m=x, warps_n=y, warps_k=2) for x, y in ((8, 1), (16, 2))]),
    "multiply-adds": (F32, [Simt(tile_m=8, tile_n=16, tile_k=24, unroll=1), Direct(m0=1, n0=2, k0=1)]),
}


@pytest.mark.parametrize(("kind", "schedules"), ALIKE.values(), ids=ALIKE)
def test_schedules_that_state_one_order_give_the_same_bits(hopper, kind, schedules):
    k = 40 if kind == F32 else 256
    assert_one_result(schedules, normal((7, k), F32 if kind == F32 else BF16), weight(kind, 32, k, hopper), hopper)


def test_a_cluster_adds_the_parts_of_k_in_order(hopper):
    x, w, whole = normal((7, 256), BF16), normal((32, 256), BF16, 1).T, Hopper(64, 64, 1)
    same = {"device": hopper, "out_dtype": F32}
    parts = [tw.matmul(x[:, k : k + 64], w[k : k + 64], schedule=whole, **same) for k in range(0, 256, 64)]
    assert_equal(tw.matmul(x, w, schedule=replace(whole, cluster_k=4), **same), sum(parts))


@pytest.mark.slow
def test_amx_sums_in_one_order():
    device = CpuDevice(replace(BASELINES["x86-64-v4+amx"], threads=1))
    schedules = [Amx(swapped=True, copies_b=True, block_k=32), Amx(swapped=False, copies_b=True)]
    assert_one_result(schedules, normal((7, 200), BF16), normal((200, 32), BF16, 1), device)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [8, 200])
@pytest.mark.parametrize("kind", [BF16, "int4"], ids=str)
def test_on_the_card_so_do_all_the_planners_candidates(kind, m):
    x, w = normal((m, 2048), BF16), weight(kind, 256, 2048, "cuda")
    x[1], x[2] = 0, x[2] * BF16.type(2.0**-125)
    choice, target = tw.plan(put(x, "cuda"), w, out_dtype=F32)._plan.planned.choice, get_device("cuda").target
    by_order = defaultdict(list)
    for schedule in choice.costs:
        by_order[schedule.summation(choice.problem, target)].append(schedule)
    for schedules in (each for order, each in by_order.items() if order and len(each) > 1):
        assert_one_result(schedules[:: len(schedules) // 5 + 1], x, w, "cuda")


@pytest.mark.parametrize(
    "target", [FLAGSHIPS["sm_90"], FLAGSHIPS["sm_80"], BASELINES["x86-64-v4+amx"]], ids=lambda each: each.name
)
@pytest.mark.parametrize(("dtype", "same"), [(BF16, {"gated": True}), (F64, {})], ids=str)
def test_every_candidate_at_every_m_has_one_order(target, dtype, same):
    orders = set()
    for m, layout, batch in [(1, "nt", ()), (40, "tn", (3,)), (3000, "nn", ())]:
        work = replace(problem(dtype, layout, m=m, n=24, batch=batch, **same), batch_invariant=True)
        orders |= {each.summation(work, target) for each in choose(work, target, tuning=m == 40).costs}
    assert len(orders) == 1 and None not in orders


def test_a_fixed_split_takes_as_many_rows_at_a_time_as_its_workspace_holds(monkeypatch):
    schedule, x, w = SplitK(Packed(6, 2, 256), 4), normal((70, 300)), normal((300, 40), seed=1)
    expected = tw.matmul(x, w, schedule=schedule)
    monkeypatch.setattr(split_k, "_MAX_CPU_PARTIAL_BYTES", 20_000)
    plan = tw.plan(x, w, schedule=schedule, batch_invariant=True)
    assert_equal(plan(x, w), expected)
    assert plan._plan.planned.program.workspace_bytes <= 20_000


def test_tuning_keeps_the_order_and_its_own_results():
    x, w = normal((3, 700)), weight(F32, 48, 700, "cpu")
    expected = tw.matmul(x, w, **INVARIANT)
    tw.tune(x, w, budget=0, out_dtype=F32)
    assert "was tuned" not in tw.plan(x, w, **INVARIANT).explain()
    tuned = tw.tune(x, w, budget=0, **INVARIANT)
    assert "was tuned" in tuned.explain()
    assert_equal(tuned(x, w), expected)


def test_an_export_has_one_order_for_its_range_of_m(tmp_path):
    x, w = normal((40, 2100)), normal((40, 2100), seed=1).T
    work = Export(tmp_path, x, w, target="sm_90", min_m=1, batch_invariant=True)
    families = {each["name"].split("_")[2] for each in work.manifest["kernels"]}
    assert "skinny" not in families and families & {"simt", "direct"}


def test_integers_and_exact_reductions_need_no_order():
    a, b = integers((1, 64), I8), integers((64, 40), I8, 1)
    assert tw.plan(a, b, batch_invariant=True).name == tw.plan(a, b).name
    result = tw.matmul(a, b, epilogue=lambda acc: tw.argmax(acc, -1), batch_invariant=True)
    assert_equal(result, product(a, b).argmax(-1))


@pytest.mark.parametrize(
    ("same", "message"),
    [
        ({"epilogue": lambda acc: tw.logsumexp(acc, -1)}, "tw.logsumexp adds in an order"),
        ({"epilogue": lambda acc: tw.max(acc, 0)}, "reduces across rows"),
        ({"schedule": "skinny"}, "'skinny' promises no order"),
        ({"schedule": Hopper(64, 64, 1), "device": "emulator:gfx942"}, "needs CUDA or the CPU"),
        ({"device": "opencl"}, "needs CUDA or the CPU"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(same, message, opencl):
    with pytest.raises(ValueError, match=f"^batch_invariant: .*{message}"):
        tw.matmul(normal((4, 64)), normal((64, 8)), batch_invariant=True, **same)


def test_other_misuse_is_refused():
    with pytest.raises(ValueError, match="batch_invariant: a is a tw"):
        tw.matmul(random_packed("int4", (32, 128)), normal((128, 8)), batch_invariant=True)
    with pytest.raises(TypeError, match="batch_invariant must be True or False"):
        tw.matmul(normal((4, 64)), normal((64, 8)), batch_invariant="no")


def test_the_commands_take_it(run):
    case = "--shape 3x48x700 --dtype f32 --layout nt --batch-invariant --json"
    (result,) = json.loads(run(f"check --device cpu {case}").output)["results"]
    assert result["ok"] and result["batch_invariant"] and result["kernel"].startswith("packed")
    assert_refused(run(f"export --target wgsl -o out {case}"), "batch_invariant")
