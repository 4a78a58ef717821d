"""A short run of `tilewright check --random` on each device, and the wrong kernels that it must catch."""

import json
import sys

import numpy as np
import pytest

from tilewright.checking.fuzz.case import Arithmetic, Case, Grouping, Placed, Quantised, Sizes
from tilewright.checking.fuzz.draw import draw_case
from tilewright.checking.fuzz.rng import Rng
from tilewright.checking.fuzz.run import run_case
from tilewright.checking.fuzz.weights import KINDS, make_weights
from tilewright.cli import main
from tilewright.compiler.ir import types
from tilewright.compiler.layout import dense_strides
from tilewright.gemm.epilogue.reductions import REDUCING_FUNCTIONS
from tilewright.runtimes import registry
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.schedules.portable.skinny import Skinny

SEEDS = {"cpu": 1, "cuda": 2, "opencl": 3, "webgpu": 4}
"""Most of the code is shared, so the devices draw different cases."""


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs `tilewright check` with these options, and gives its status and all that it printed."""

    def check(options):
        monkeypatch.setattr(sys, "argv", ["tilewright", "check", *options.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return check


@pytest.fixture
def broken(monkeypatch):
    """Makes "cpu:1" a CPU that passes each launch through a function before it loads it."""

    def install(change):
        class Broken(CpuDevice):
            def load(self, program):
                return super().load(program._replace(launches=tuple(map(change, program.launches))))

        device = Broken()
        device.name = "cpu:1"
        monkeypatch.setitem(registry._opened, device.name, device)
        return device

    return install


def first_case(is_wanted):
    cases = (draw_case(0, index, registry.get_device("cpu")) for index in range(10_000))
    return next(
        case
        for case in cases
        if min(case.sizes[1:]) > 1 and case.splits == 1 and not case.arithmetic.packed and is_wanted(case)
    )


def is_plain(case, whole=True):
    arithmetic = case.arithmetic
    is_bare = (arithmetic.alpha, arithmetic.operands, arithmetic.activation, case.sizes.batch) == (1, (), None, ())
    is_bare = is_bare and not arithmetic.epilogue
    return is_bare and arithmetic.whole == whole and arithmetic.results == (arithmetic.acc,) and case.sizes.k < 300


def test_random_cases_are_right(device, check):
    status, output = check(f"--random 30 --seed {SEEDS[device]} --device {device}")
    assert status == 0 and "30 of 30 cases are right" in output, output


@pytest.mark.slow
def test_random_cases_are_right_on_hoppers_kernel(hopper):
    cases = (draw_case(5, index, hopper) for index in range(0, 1000, 5))
    halves = [case for case in cases if {each.name for each in case.arithmetic.inputs} in ({"bf16"}, {"f16"})]
    outcomes = [run_case(case, hopper) for case in halves[:6]]
    assert not [outcome for outcome in outcomes if outcome.failure]
    assert "hopper" in {outcome.family for outcome in outcomes}


def test_a_seed_means_the_same_under_every_python_and_numpy():
    rng = Rng(7, "case", 3)
    assert (rng.between(0, 999), rng.integers((4,), -99, 99).tolist()) == (803, [-19, -84, 59, -72])


@pytest.mark.slow
def test_the_cases_reach_every_corner():
    cases = [draw_case(0, index, registry.get_device("cpu")) for index in range(2000)]
    assert {dtype for case in cases for dtype in case.arithmetic.inputs} == set(types.DTYPES[:-1])
    assert {len(case.sizes.batch) for case in cases} == set(range(5))
    for side in "mnk":
        assert {0, 1, 63, 64, 65, 127, 128, 129} < {getattr(case.sizes, side) for case in cases}
    assert {len(case.multiplied[0].shape) for case in cases} & {len(case.multiplied[1].shape) for case in cases} > {1}
    dense = [each for case in cases for each in case.multiplied if isinstance(each, Placed)]
    matrices = [each for each in dense if len(each.shape) == 2 and min(each.shape) > 1]
    assert {-1, 0, 1, 2} < {each.strides[0] for each in matrices} & {each.strides[1] for each in matrices}
    assert any(each.offset for each in matrices) and any(each.strides == (1, 1) for each in matrices)
    assert max(case.sizes.k for case in cases) > 8192 and max(case.sizes.m * case.sizes.n for case in cases) > 1 << 20


@pytest.mark.slow
def test_pairs_that_are_converted_for_the_matrix_cores_are_drawn_often():
    cases = [draw_case(0, index, registry.get_device("cpu")).arithmetic for index in range(0, 5000, 5)]
    families = {"f16": "half", "bf16": "half", "e4m3": "fp8", "e5m2": "fp8", "i8": "int8", "u8": "int8"}
    pairs = [sorted(families.get(each.name, "") for each in case.inputs[:2]) for case in cases if case.acc is types.F32]
    assert min(pairs.count(pair) for pair in (["half", "int8"], ["fp8", "half"])) > 40
    assert min(pairs.count(pair) for pair in (["fp8", "int8"], ["int8", "int8"], ["fp8", "fp8"])) > 8


@pytest.mark.slow
def test_quantised_cases_reach_every_corner():
    drawn = (draw_case(0, index, registry.get_device("cpu")) for index in range(0, 8000, 5))
    cases = [case for case in drawn if case.arithmetic.packed]
    packed = [each for case in cases for each in case.multiplied if isinstance(each, Quantised)]
    assert {each.kind for each in packed} == set(KINDS)
    assert len({(each.name, each.is_transposed) for each in packed}) == 8
    assert any(each.act_order for each in packed) and any(len(each.shape) > 2 for each in packed)
    assert len({(case.arithmetic.packed, case.arithmetic.precision) for case in cases}) == 9


@pytest.mark.parametrize("whole", [True, False], ids=["small integers", "real data"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_oracles_weights_are_those_that_their_codes_stand_for(kind, whole):
    array = Quantised("b", (300, 5), True, kind, KINDS[kind].groups[0], KINDS[kind].scales[0], act_order=True)
    codes, values = make_weights(Rng(0), array, whole, 300)
    np.testing.assert_allclose(codes.dequantize().T, values, rtol=1e-6, atol=1e-7)
    assert values.std() > 0.05 and np.array_equal(values, np.rint(values)) == (whole and kind != "nf4")


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_kernel_that_drops_quantised_weights_misses_the_exact_answer(broken, precision):
    a, out = Placed("a", types.F32, (3, 70), (70, 1), 0), Placed("out0", types.F32, (3, 40), (40, 1), 0)
    b = Quantised("b", (70, 40), True, "int4", 32, types.F16, act_order=False)
    plain = Arithmetic((types.F32,) * 2, types.F32, precision, 1, None, None, None, (), (types.F32,), False, True, "b")
    case = Case(0, 0, Sizes((), 3, 40, 70), plain, (a, b), (), (out,), schedule_seed=None, splits=1)
    assert run_case(case, broken(lambda launch: launch)).failure is None
    assert run_case(case, broken(changing(k=lambda old: 64))).failure.startswith("out0: ")


def test_reductions_are_drawn_with_every_other_choice():
    drawn = (draw_case(0, index, registry.get_device("cpu")) for index in range(0, 1500, 5))
    cases = [case for case in drawn if case.arithmetic.reduces]
    texts = " ".join(case.arithmetic.epilogue for case in cases)
    assert not [word for word in (*REDUCING_FUNCTIONS, "None", "keepdims", "largest=False") if word not in texts]
    for feature in ("packed", "activation", "in_place"):
        assert any(getattr(case.arithmetic, feature) for case in cases)
    assert any(case.sizes.batch for case in cases) and any(case.splits > 1 for case in cases)


@pytest.mark.parametrize("whole", [True, False], ids=["small integers", "real data"])
@pytest.mark.parametrize("text", ["sum(acc, 1)", "logsumexp(acc, 1)", "argmax(acc, 1)"])
def test_a_reduction_that_drops_columns_fails(broken, text, whole):
    a, b = (Placed(name, types.F32, (20, 20), (24, 1), 0) for name in "ab")
    arithmetic = Arithmetic((types.F32,) * 2, types.F32, "full", 1, None, None, text, (), (types.F32,), False, whole)
    out = Placed("out0", types.F32, (20,), (-2,), 0)
    case = Case(0, 0, Sizes((), 20, 20, 20), arithmetic, (a, b), (), (out,), schedule_seed=None, splits=1)
    assert run_case(case, broken(lambda launch: launch)).failure is None
    assert "elements are wrong" in run_case(case, broken(changing(n=lambda old: 16))).failure


def test_grouped_cases_are_right(device, check):
    status, output = check(f"--random 5 --seed {SEEDS[device]} --only grouped --device {device} --json")
    run = json.loads(output)
    assert status == 0 and run["cases"] == run["counts"]["feature"]["grouped"]["cases"] == 5, output


def test_grouped_cases_reach_every_corner():
    drawn = (draw_case(0, index, registry.get_device("emulator:sm_90")) for index in range(0, 4000, 5))
    cases = [case for case in drawn if case.groups]
    assert len({(case.groups.cut_k, bool(case.groups.rows), case.groups.has_strays) for case in cases}) >= 7
    for feature in ("packed", "activation", "in_place"):
        assert any(getattr(case.arithmetic, feature) for case in cases)
    assert any(getattr(case.multiplied[1], "packed_as", None) for case in cases)
    assert any(len(each.shape) == 3 for case in cases for each in case.operands if not case.groups.cut_k)
    routed = [(case.sizes.m, np.diff([0, *case.groups.ends])) for case in cases if not case.groups.has_strays]
    assert {0, 1, 64, 128} < {size for _, sizes in routed for size in sizes} and max(len(x) for _, x in routed) > 128
    assert any(sizes.max() == m > 1 < len(sizes) for m, sizes in routed) and any(x.sum() < m for m, x in routed)


@pytest.mark.parametrize("whole", [True, False], ids=["small integers", "real data"])
@pytest.mark.parametrize("cut_k", [False, True])
def test_a_kernel_that_skips_the_first_offset_fails(broken, cut_k, whole):
    def placed(name, *shape):
        return Placed(name, types.F32, shape, dense_strides(shape), 0)

    a, flat, stacked = placed("a", 20, 20), (20, 20), (3, 20, 20)
    b, out = placed("b", *(flat if cut_k else stacked)), placed("out0", *(stacked if cut_k else flat))
    groups = Grouping(cut_k, (4, 9, 17), Placed("offsets", types.I32, (3,), (1,), 0))
    arithmetic = Arithmetic((types.F32,) * 2, types.F32, "full", 1, None, None, None, (), (types.F32,), False, whole)
    case = Case(0, 0, Sizes((3,), 20, 20, 20), arithmetic, (a, b), (), (out,), None, 1, groups=groups)
    assert run_case(case, broken(lambda launch: launch)).failure is None
    skipping = changing(offsets=lambda old: old["offsets"]._replace(offset=4))
    assert "elements are wrong" in run_case(case, broken(skipping)).failure


def test_a_schedule_too_large_to_emulate_gives_way_to_the_planners(monkeypatch):
    monkeypatch.setattr("tilewright.checking.fuzz.run.draw_schedule", lambda *_: Skinny(1, 4))
    a, b = Placed("a", types.F16, (272, 8), (8, 1), 0), Placed("b", types.F16, (8, 256), (256, 1), 0)
    out = Placed("out0", types.F32, (272, 256), (256, 1), 0)
    arithmetic = Arithmetic((types.F16,) * 2, types.F32, "full", 1, None, None, None, (), (types.F32,), False, True)
    case = Case(0, 0, Sizes((), 272, 256, 8), arithmetic, (a, b), (), (out,), schedule_seed=0, splits=1)
    outcome = run_case(case, registry.get_device("emulator:sm_80"))
    assert outcome.failure is None and outcome.family != "skinny"


def changing(**changes):
    """A change to each launch: these arguments become functions of the old ones."""
    return lambda launch: launch._replace(
        arguments={
            **launch.arguments,
            **{name: new(launch.arguments) for name, new in changes.items() if name in launch.arguments},
        }
    )


@pytest.mark.parametrize("whole", [True, False], ids=["small integers", "real data"])
def test_a_wrong_kernel_fails_and_the_printed_command_repeats_it(broken, check, whole):
    broken(changing(k=lambda old: old["k"] - 1))
    index = first_case(lambda case: is_plain(case, whole)).index
    status, output = check(f"--random 2 --start {index} --device cpu:1 --json")
    failure = json.loads(output)["failures"][0]
    assert status == 1 and failure["index"] == index and "elements are wrong" in failure["fault"]
    status, output = check(failure["command"].removeprefix("tilewright check"))
    assert status == 1 and "0 of 1 cases are right" in output and all(str(each) in output for each in failure.values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda launch: launch._replace(blocks=0), "out0: 400 of 400 elements are wrong; [0, 0] is nan"),
        (changing(d=lambda old: old["d"]._replace(offset=-4)), "out0: its guard band was overwritten in 20 places"),
        (changing(d_row_stride=lambda old: 23), "out0: its guard band was overwritten"),
        (changing(d=lambda old: old["a"]), "a: an input was overwritten"),
        (changing(a=lambda old: old["a"]._replace(offset=4)), "out0: 400 of 400 elements are wrong; [0, 0] is nan"),
    ],
    ids=["writes nothing", "writes too soon", "writes between rows", "writes an input", "reads past its rows"],
)
def test_a_kernel_that_strays_fails(broken, change, message):
    a, b, out = (Placed(name, types.F32, (20, 20), (24, 1), 0) for name in ("a", "b", "out0"))
    arithmetic = Arithmetic((types.F32,) * 2, types.F32, "full", 1, None, None, None, (), (types.F32,), False, True)
    case = Case(0, 0, Sizes((), 20, 20, 20), arithmetic, (a, b), (), (out,), schedule_seed=None, splits=1)
    assert run_case(case, broken(lambda launch: launch)).failure is None
    assert run_case(case, broken(change)).failure.startswith(message)


def test_an_exception_is_its_cases_failure_and_a_lost_device_ends_the_run(broken, check):
    def fail(*_):
        raise RuntimeError("the driver\nis unwell")

    device = broken(fail)
    status, output = check("--random 3 --device cpu:1")
    assert status == 1 and output.count("FAILED: RuntimeError: the driver is unwell") == 3
    device.upload = fail
    status, output = check("--random 3 --device cpu:1")
    assert status == 1 and "0 of 1 cases" in output and "the device no longer works" in output


def test_ctrl_c_prints_the_counts_so_far(broken, check):
    def is_followed_by_another_k(case):
        after = draw_case(0, case.index + 1, registry.get_device("cpu")).sizes
        return min(after[1:]) > 0 and after.k != case.sizes.k

    first = first_case(lambda case: is_plain(case) and case.index % 5 == 0 and is_followed_by_another_k(case))

    def interrupt(launch):
        if launch.arguments["k"] != first.sizes.k:
            raise KeyboardInterrupt
        return launch

    broken(interrupt)
    status, output = check(f"--random 1000000000 --start {first.index} --device cpu:1")
    assert status == 130 and "1 of 1 cases are right" in output and f"--start {first.index + 1}." in output


@pytest.mark.parametrize(
    "options", ["--random 0", "--random 5 --dtype f32", "--random 5 a.npy", "--seed 1", "--random 5 --only odd"]
)
def test_bad_usage_is_refused(check, options):
    status, output = check(options)
    assert status == 2 and "--random" in output
