"""The command `ladder`. Nothing here depends on speed."""

import json
import re
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from commands import assert_refused

import tilewright as tw
from tilewright.bench.ladder import SIZES, STEPS, Ladder, source_of
from tilewright.bench.timing import Timeline
from tilewright.export.targets import WGSL, AbsentDevice
from tilewright.runtimes import registry
from tilewright.runtimes.registry import get_device


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("MATMUL_VERSION", "MATMUL_SIZE"):
        monkeypatch.delenv(name, raising=False)


def climbed(outcome):
    assert outcome.status == 0, outcome.output + outcome.errors
    return json.loads(outcome.output, parse_constant=pytest.fail)


@pytest.mark.slow
def test_every_step_is_checked_timed_and_traced(run, gpu):
    report = climbed(run(f"ladder --device {gpu} --size 0 --json --trace trace.json"))
    steps = {step["step"]: step for step in report["steps"]}
    assert [report[side] for side in "mnk"] == [32, 32, 32] and list(steps) == list(range(1, 17))
    idle = steps.pop(1)
    assert idle["ms"] is not None and idle["gflops"] is None and "ok" not in idle
    for number, step in steps.items():
        assert step["ok"] and not step["sampled"], step
        assert step["gflops"] == pytest.approx(2 * 32**3 / step["ms"] / 1e6)
        assert ("f16" in step["kernel"]) == (number in (10, 11))
        assert step["gain"] == (None if number == 2 else pytest.approx(steps[step["builds_on"]]["ms"] / step["ms"]))

    slices = [event for event in json.loads(Path("trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert [each["name"] for each in slices] == [f"{step['step']}: {step['idea']}" for step in report["steps"]]
    assert [each["dur"] for each in slices] == pytest.approx([30_000 * step["ms"] for step in report["steps"]])


def test_the_table_shows_verdicts_errors_and_the_smallest_rates(run, portable, monkeypatch):
    def cells(step):
        status, output, _ = run(f"ladder --device {portable} --size 0 --step {step}")
        title, headers, _, row = output.splitlines()
        assert status == 0 and title.endswith("32x32x32")
        assert headers.split()[2:] == ["ms", "GFLOP/s", "gain", "error", "verdict"]
        return row.partition(STEPS[step - 1].idea)[2].split()

    monkeypatch.setattr(Ladder, "_time", lambda *_: 1.5)
    assert cells(1) == ["1,500", "no", "result"]
    ms, rate, error, verdict = cells(2)
    assert (ms, rate, verdict) == ("1,500", "0.0000437", "ok") and 0 < float(error) < 1e-6


def test_the_environment_picks_a_step_and_a_size_and_options_overrule_it(run, webgpu, monkeypatch):
    def picked(options=""):
        report = climbed(run(f"ladder --device webgpu --json {options}"))
        return [step["step"] for step in report["steps"]], [report[side] for side in "mnk"]

    monkeypatch.setenv("MATMUL_VERSION", "2")
    monkeypatch.setenv("MATMUL_SIZE", "0")
    assert picked() == ([2], [32, 32, 32])
    assert picked("--step 1 --size 1") == ([1], [256, 512, 128])


def test_a_software_device_gets_a_small_size(run, opencl):
    if get_device(opencl).target.device_class != "cpu":
        pytest.skip("this is a real GPU")
    report = climbed(run("ladder --device opencl --step 1 --json"))
    assert [report[side] for side in "mnk"] == [256, 512, 128]


def test_source_prints_a_steps_kernel_and_runs_nothing(run, portable, monkeypatch):
    monkeypatch.setattr(Ladder, "run", lambda *_: pytest.fail("--source must run nothing"))
    entry, barrier = {"opencl": ("kernel ", "barrier("), "webgpu": ("@compute", "workgroupBarrier(")}[portable]
    idle, naive, tiled = (run(f"ladder --device {portable} --size 0 --source --step {step}") for step in (1, 2, 3))
    assert all(each.status == 0 and entry in each.output for each in (idle, naive, tiled))
    assert barrier not in naive.output and barrier in tiled.output


@pytest.mark.parametrize(
    ("option", "entry"),
    [
        ("", "@compute"),
        ("--device cuda", "__global__"),
        ("--device opencl:1", "kernel "),
        ("--device webgpu", "@compute"),
    ],
)
def test_source_needs_no_device(run, monkeypatch, option, entry):
    monkeypatch.setattr(registry, "_opened", {name: get_device("cpu") for name in ("cpu", "cpu:0")})
    for module in ("cuda.device", "opencl", "webgpu"):
        monkeypatch.setitem(sys.modules, f"tilewright.runtimes.{module}", None)
    for step in (1, 5) if option else range(1, 17):
        status, output, errors = run(f"ladder --source --step {step} {option}")
        assert status == 0 and entry in output and "stand-in" in errors, errors


def test_source_for_the_emulator_may_be_of_any_size(run):
    status, output, _ = run("ladder --source --step 3 --size 2 --device emulator:gfx942")
    assert status == 0 and "__global__" in output


@pytest.mark.parametrize("step", range(2, 17))
def test_a_steps_source_says_what_it_is_and_has_no_dead_arithmetic(step):
    source = source_of(STEPS[step - 1], AbsentDevice("wgsl", replace(WGSL, shared_bytes=32 << 10)), SIZES[2])
    assert source.startswith(f"// Step {step} of the ladder: {STEPS[step - 1].idea}.")
    assert not re.search(r"[*/%] 1u?\b(?!\.)|[-+] 0u?\b(?!\.)", source)
    sizes = {
        name: set(re.findall(rf"let \w_{name}_left\w* = args\.(\w) ", source)) for name in ("rows", "columns", "k")
    }
    assert sizes["rows"] <= {"m"} and sizes["columns"] <= {"n"} and sizes["k"] <= {"k"}
    if step <= 5:
        assert len(source.splitlines()) <= 130 and source.count("fma(") == 1
    else:
        assert source.count("fma(") >= 64


def test_no_preset_repeats_another():
    presets = [replace(step, number=0, idea="", builds_on=None) for step in STEPS[1:]]
    assert len(set(presets)) == len(presets)
    assert all(step.builds_on < step.number for step in STEPS[2:])


def test_plot_writes_png_and_svg(run, webgpu):
    pytest.importorskip("matplotlib")
    for name in ("ladder.png", "ladder.svg"):
        assert run(f"ladder --device webgpu --size 0 --step 2 --plot {name}").status == 0
    assert Path("ladder.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse("ladder.svg").getroot().tag.endswith("svg")
    assert STEPS[1].idea in Path("ladder.svg").read_text()


def test_plot_without_matplotlib_says_what_to_install(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_refused(run("ladder --plot ladder.png"), '".[plot]"')


def test_a_step_that_writes_nothing_fails_and_is_not_timed(run, webgpu, monkeypatch):
    monkeypatch.setattr(tw.Plan, "__call__", lambda plan, a, b, out: out)
    monkeypatch.setattr(Timeline, "add", lambda *_: pytest.fail("it was timed"))
    status, output, _ = run("ladder --device webgpu --size 0 --step 2 --json")
    (step,) = json.loads(output, parse_constant=pytest.fail)["steps"]
    assert (status, step["ok"], step["ms"], step["gflops"]) == (1, False, None, None)
    status, output, _ = run("ladder --device webgpu --size 0 --step 2")
    assert status == 1 and "Step 2: FAILED: 1,024 of 1,024" in output and "FAILED" in output.splitlines()[3]


@pytest.mark.parametrize(("options", "message"), [("--source", "--step"), ("--device cpu", "cuda, opencl or webgpu")])
def test_bad_usage_is_refused(run, options, message):
    assert_refused(run(f"ladder {options}"), message)


@pytest.mark.parametrize("options", ["--step 0", "--step 17", "--size 3"])
def test_a_number_out_of_range_is_refused(run, options):
    status, _, errors = run(f"ladder {options}")
    assert status == 2 and options.split()[0] in errors and "Traceback" not in errors
