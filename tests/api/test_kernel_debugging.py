"""What helps with a user's kernel: callers in findings, WGSL's uniformity, signed overflow, and printing."""

import contextlib
import pickle
import re
import warnings

import numpy as np
import pytest

import tilewright as tw
from tilewright.bench.ladder import STEPS
from tilewright.compiler.emulator.uniformity import non_uniform_barrier
from tilewright.export.targets import AbsentDevice, named_target

EMULATOR = "emulator:sm_90"
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def quoted(message):
    return [line.strip() for line in str(message).splitlines() if line.startswith("    ")]


def rotate(w, tile, value):
    w.store(tile, w.thread_id, value)
    w.barrier()
    return w.load(tile, (w.thread_id + 1) % 8)


def rotate_twice(barrier):
    def through_a_helper(value):
        return rotate(w, tile, value)

    w = tw.KernelWriter("twice", 8)
    tile = w.shared("tile", "i32", 8)
    once = rotate(w, tile, w.thread_id)
    if barrier:
        w.barrier()
    twice = through_a_helper(once)
    w.store(w.output("y", "i32"), w.thread_id, twice)
    return w.finish()


def test_a_race_inside_a_shared_function_names_the_callers_of_both_accesses():
    with pytest.raises(tw.KernelError, match="race") as caught:
        rotate_twice(barrier=False).run(1, EMULATOR, y=np.zeros(8, np.int32))
    own, other = map(quoted, str(caught.value).split("The other access"))
    assert own == [
        "w.store(tile, w.thread_id, value)",
        "return rotate(w, tile, value)",
        "twice = through_a_helper(once)",
    ]
    assert other == ["return w.load(tile, (w.thread_id + 1) % 8)", "once = rotate(w, tile, w.thread_id)"]


def test_traffic_counts_a_line_once_whoever_calls_it():
    with tw.watch_memory() as traffic:
        rotate_twice(barrier=True).run(1, EMULATOR, y=np.zeros(8, np.int32))
    assert [line.transactions for line in traffic.lines if line.space == "shared"] == [2, 2]


def assigned_under(w, scope):
    bound = w.variable("bound", 1)
    with scope:
        w.assign(bound, 2)
    return bound


def overwritten(w, *scopes):
    """It starts non-uniform."""
    bound = w.variable("bound", w.thread_id)
    for scope in scopes:
        with scope:
            w.assign(bound, 2)
    return bound


def passed_along(w):
    """Only the third iteration spoils it."""
    first, second, third = (w.variable("stage", 1) for _ in range(3))
    with w.loop("i", 0, 3):
        for variable, value in ((third, second), (second, first), (first, w.thread_id)):
            w.assign(variable, value)
    return third


BOUNDS = {
    "shared": ("a read of shared memory", lambda w, x, y, tile: w.load(tile, 0)),
    "output": ("a read of an output", lambda w, x, y, tile: w.load(y, 0)),
    "thread": ("thread_id", lambda w, x, y, tile: w.thread_id // 8 + 1),
    "index": ("thread_id", lambda w, x, y, tile: w.load(x, w.thread_id)),
    "mask": ("thread_id", lambda w, x, y, tile: w.load(x, 0, mask=w.thread_id < 8)),
    "branch": ("thread_id", lambda w, x, y, tile: assigned_under(w, w.when(w.thread_id < 8))),
    "step": ("thread_id", lambda w, x, y, tile: assigned_under(w, w.loop("i", 0, 4, w.thread_id + 1))),
    "one side": ("thread_id", lambda w, x, y, tile: overwritten(w, w.when(w.block_id == 0))),
    "no iteration": ("thread_id", lambda w, x, y, tile: overwritten(w, w.loop("i", 0, 1))),
    "carried": ("thread_id", lambda w, x, y, tile: passed_along(w)),
    "input": (None, lambda w, x, y, tile: w.load(x, w.block_id) + w.block_count),
    "uniform branch": (None, lambda w, x, y, tile: assigned_under(w, w.when(w.block_id == 0))),
    "overwritten": (None, lambda w, x, y, tile: overwritten(w, contextlib.nullcontext())),
    "both sides": (None, lambda w, x, y, tile: overwritten(w, w.when(w.block_id == 0), w.otherwise())),
}


def barrier_in_a_loop(case):
    w = tw.KernelWriter("bounded", 8)
    x, y, tile = w.input("x", "i32"), w.output("y", "i32"), w.shared("tile", "i32", 8)
    with w.when(w.thread_id == 0):
        w.store(tile, 0, 3)
    w.barrier()
    count = w.variable("count", 0)
    with w.loop("turn", 0, BOUNDS[case][1](w, x, y, tile)):
        w.barrier()
        count += 1
    w.store(y, w.thread_id, count)
    return w.finish()


@pytest.mark.parametrize("case", BOUNDS)
def test_wgsl_warns_just_where_browsers_would_refuse_it(case):
    """Chromium gives the same verdict on each."""
    kernel, cause = barrier_in_a_loop(case), BOUNDS[case][0]
    if cause is None:
        with warnings.catch_warnings(action="error"):
            assert "workgroupBarrier" in kernel.source("wgsl")
        return
    with pytest.warns(UserWarning, match=f"non-uniform barrier.*loop whose bounds depend on {cause}") as caught:
        kernel.source("wgsl")
    barrier, loop = quoted(caught[0].message)[:2]
    assert barrier == "w.barrier()" and loop.startswith('with w.loop("turn"')


def test_a_barrier_in_the_other_side_of_a_non_uniform_branch_warns():
    w = tw.KernelWriter("sided", 8)
    with w.when(w.thread_id >= 8):
        w.store(w.output("y", "i32"), 0, 1)
    with w.otherwise(), w.when(w.block_id == 0):
        w.barrier()
    with pytest.warns(UserWarning, match=r"(?s)branch whose condition depends on thread_id.*thread_id >= 8"):
        w.finish().source("wgsl")


def test_a_non_uniform_barrier_still_runs_everywhere_and_only_webgpu_warns(anywhere):
    kernel, y = barrier_in_a_loop("shared"), np.zeros(8, np.int32)
    is_webgpu = anywhere.name.startswith("webgpu")
    with pytest.warns(UserWarning, match="non-uniform barrier") if is_webgpu else contextlib.nullcontext():
        kernel.run(1, anywhere, x=np.zeros(8, np.int32), y=y)
    assert (y == 3).all() and all(map(kernel.source, ("cuda", "hip", "opencl", "llvm")))


def test_the_librarys_own_wgsl_is_uniform():
    device, a = AbsentDevice("wgsl", named_target("wgsl")), np.empty((256, 4096), np.float32)
    weights = tw.quantize(np.ones((64, 4096), np.float32), "int4")
    calls = [(a, a.T, {"schedule": step.schedule}) for step in STEPS[2:5]]
    calls += [(x, b, {}) for x in (a, a[:1], a[:32]) for b in (a.T, weights.T)]
    for reduce in (tw.logsumexp, tw.argmax, lambda acc, axis: tw.topk(acc, 2, axis)):
        calls.append((a, a.T, {"epilogue": lambda acc, reduce=reduce: reduce(acc, axis=-1)}))
    for x, b, options in calls:
        for launch in tw.plan(x, b, device=device, **options)._launches:
            assert non_uniform_barrier(launch.kernel) is None


def elementwise(function, dtype):
    w = tw.KernelWriter("each", 4)
    value = function(w, w.load(w.input("x", dtype), w.thread_id))
    with w.when(w.thread_id < 3):
        w.store(w.output("y", dtype), w.block_id * 3 + w.thread_id, value)
    return w.finish()


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.int8])
@pytest.mark.parametrize(
    ("function", "lanes"),
    [
        (lambda w, x: x + 1, "lane 2"),
        (lambda w, x: x - 1, "lane 0"),
        (lambda w, x: x * 2 * 3, "lanes 0, 2"),
        (lambda w, x: -x, "lane 0"),
        (lambda w, x: x // -1, "lane 0"),
    ],
)
def test_signed_overflow_warns_once_at_its_line_and_wraps(function, lanes, dtype):
    limits = np.iinfo(dtype)
    x, y = np.array([limits.min, 5, limits.max, limits.max], dtype), np.zeros(6, dtype)
    with pytest.warns(UserWarning, match=f"signed overflow in tw_each: {lanes} of block 0") as caught:
        pickle.loads(pickle.dumps(elementwise(function, dtype))).run(2, EMULATOR, x=x, y=y)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert re.match(rf".*:{function.__code__.co_firstlineno}: ", str(caught[0].message))
    with warnings.catch_warnings(action="ignore"):
        assert np.array_equal(y[:3], function(None, x[:3]))


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda w, x: x * 3 + 1, np.uint32),
        (lambda w, x: (x - 1) * 1 + 1, np.int64),
        (lambda w, x: x << 31, np.int32),
        (lambda w, x: w.cast(w.cast(x, "e4m3"), "i32") * 0 + w.cast(w.cast(x, "bf16"), "i32"), np.int32),
    ],
)
def test_unsigned_arithmetic_shifts_conversions_and_the_limits_themselves_do_not_warn(function, dtype):
    x, y = np.full(4, np.iinfo(dtype).max, dtype), np.zeros(3, dtype)
    elementwise(function, dtype).run(1, EMULATOR, x=x, y=y)
    assert y.all()


def test_only_the_emulator_prints(anywhere, capsys):
    w = tw.KernelWriter("talk", 4)
    pair, total = w.load(w.input("x", "f16"), w.thread_id * 2, lanes=2), w.variable("total", 0)
    with w.loop("i", 0, 2) as i:
        total += w.thread_id
        with w.when((w.thread_id == 3) & (w.block_id == i)):
            w.print("{total} %d", total, pair, [i == 0, w.scalar("unused", "f32")], 7)
        w.barrier()
    w.store(w.output("y", "i32"), w.block_id * 4 + w.thread_id, total)
    kernel, y = w.finish(), np.zeros(8, np.int32)
    kernel.run(2, anywhere, x=np.arange(8, dtype=np.float16) / 2, y=y, unused=0.1)
    lines = [
        "block 0, lane 3: {total} %d 3 [3.0, 3.5] True 0.1 7",
        "block 1, lane 3: {total} %d 6 [3.0, 3.5] False 0.1 7",
    ]
    assert capsys.readouterr().out.splitlines() == (lines if anywhere.name.startswith("emulator") else [])
    assert y.tolist() == [0, 2, 4, 6] * 2
    assert not any("%d" in kernel.source(language) for language in ("cuda", "hip", "opencl", "wgsl", "llvm"))


def test_printing_a_value_whose_block_has_ended_is_refused():
    w = tw.KernelWriter("late")
    with w.when(w.thread_id == 0):
        value = w.thread_id + 1
    with pytest.raises(tw.KernelError, match="block that has ended"):
        w.print(value)
