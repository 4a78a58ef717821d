"""The command `bench`. The shapes are tiny, and nothing here depends on speed."""

# ruff: noqa: F811 (pytest finds the imported fixture `run` by its name)

import ctypes.util
import itertools
import json
import os
import statistics
from pathlib import Path

import pytest
from test_cli import assert_refused, run  # noqa: F401
from threadpoolctl import threadpool_limits

import tilewright as tw
from tilewright.bench import numpy_arena, race

QUICK = "bench --rounds 1 --turn 0"
ONE_CASE = "--shape 24x40x32 --dtype f32 --layout nn"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Leaves out what only makes the timings fair, and restores the thread count that `bench` sets for NumPy."""
    monkeypatch.setattr(race, "_MOST_SETS", 1)
    monkeypatch.setattr(numpy_arena, "_SPIN_SECONDS", 0)
    with threadpool_limits(None):
        yield


def results(outcome):
    assert outcome.status == 0, outcome.errors
    return json.loads(outcome.output, parse_constant=pytest.fail)["results"]


def peers(result):
    return [peer["name"] for peer in result["peers"]]


def test_the_table(run, device):
    status, output, _ = run(f"{QUICK} {ONE_CASE} --device {device}")
    title, headers, _, row, *_ = output.splitlines()
    assert status == 0 and title.startswith(device)
    assert headers.split() == ["MxNxK", "time", "FLOP/s", "peer", "its", "time", "ratio", "error"]
    assert row.startswith("24x40x32 f32 nn") and float(row.split()[-1]) < 1e-6
    assert device != "cpu" or ("NumPy" in row and "Speed over NumPy: geometric mean" in output)


def test_json(run, device):
    outcome = run(f"{QUICK} {ONE_CASE} --device {device} --json")
    (result,) = results(outcome)
    assert json.loads(outcome.output)["device"].startswith(device)
    assert [result[key] for key in ("m", "n", "k", "dtype", "layout")] == [24, 40, 32, "f32", "nn"]
    assert result["ok"] and not result["sampled"] and result["error"] < 1e-6 and "f32" in result["kernel"]
    assert result["flops"] == pytest.approx(2 * 24 * 40 * 32 / result["seconds"])
    assert result["bytes_per_second"] == pytest.approx(4 * (24 + 40) * 32 / result["seconds"])
    for peer in result["peers"]:
        assert peer["ratio"] == pytest.approx(peer["seconds"] / result["seconds"])


def test_every_combination_is_run_and_summarised(run):
    outcome = run(f"{QUICK} --device cpu --shape 24x40x32 --shape 1x40x32 --dtype f32 --dtype bf16 --json")
    found = results(outcome)
    cases = [(each["dtype"], each["m"], each["layout"]) for each in found]
    assert cases == list(itertools.product(["f32", "bf16"], [24, 1], ["nn", "nt"]))
    assert list(map(peers, found)) == [["NumPy"]] * 4 + [["NumPy via f32"]] * 4
    ratios = [each["peers"][0]["ratio"] for each in found[:4]]
    summary = {"geometric_mean": statistics.geometric_mean(ratios), "lowest": min(ratios)}
    assert json.loads(outcome.output)["summary"]["NumPy"] == pytest.approx(summary)


def test_clblast_is_the_opencl_peer_and_does_the_same_work(run, opencl, monkeypatch):
    if ctypes.util.find_library("clblast") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("CLBlast is not installed")
    reports, entrant = [], race._Entrant

    def checked_entrant(name, contender, arena, sets, turn):
        reports.append(tw.check(contender(sets[0]), sets[0].a, sets[0].bs[0]))
        return entrant(name, contender, arena, sets, turn)

    monkeypatch.setattr(race, "_Entrant", checked_entrant)
    (result,) = results(run(f"{QUICK} --device opencl --shape 24x40x32 --dtype f32 --layout nt --json"))
    assert "CLBlast" in peers(result) and len(reports) >= 2 and all(reports)


def test_without_a_peer(run, opencl, monkeypatch):
    if any(each.name.startswith("cuda") for each in tw.devices()):
        pytest.skip("cuBLAS would be a peer")
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)
    status, output, _ = run(f"{QUICK} {ONE_CASE} --device opencl")
    assert status == 0 and " none " in output and "Speed over" not in output


def test_an_epilogue(run, device):
    fusion = "gelu(acc + bias, tanh) * scale + skip"
    line = f"{QUICK} {ONE_CASE} --device {device} --json --operand scale=0.5 --operand skip=matrix --epilogue"
    (result,) = results(run(line, fusion))
    assert result["ok"] and result["epilogue"] == fusion and result["gated"] is None
    assert "CLBlast" not in peers(result)  # It would do less work.


def test_a_gated_product_counts_both_products(run, device):
    (result,) = results(run(f"{QUICK} {ONE_CASE} --device {device} --gated silu --json"))
    assert result["ok"] and result["gated"] == "silu(acc)" and "_gated" in result["kernel"]
    assert result["flops"] == pytest.approx(4 * 24 * 40 * 32 / result["seconds"])


def test_the_trace_is_in_chromes_format(run, device):
    (result,) = results(run(f"bench --rounds 2 --turn 0 {ONE_CASE} --device {device} --json --trace trace.json"))
    events = json.loads(Path("trace.json").read_text(), parse_constant=pytest.fail)["traceEvents"]
    assert all(event["ph"] in ("M", "X") and isinstance(event["pid"], int) for event in events)
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [event for event in events if event["ph"] == "X"]
    names = ["Tilewright", *peers(result)]
    assert [tracks[each["tid"]] for each in slices] == names + names[::-1]
    assert all(each["name"] == "24x40x32 f32 nn" and each["ts"] >= 0 and each["dur"] > 0 for each in slices)
    assert all(first["ts"] + first["dur"] <= second["ts"] for first, second in itertools.pairwise(slices))


def test_a_wrong_result_is_not_timed(run, monkeypatch):
    call = tw.Plan.__call__

    def spoil_one_shape(plan, a, b):
        result = call(plan, a, b)
        result[3, 5] += len(a) == 24
        return result

    monkeypatch.setattr(tw.Plan, "__call__", spoil_one_shape)
    line = f"{QUICK} {ONE_CASE} --shape 20x40x32 --device cpu"
    status, output, _ = run(f"{line} --json --trace trace.json")
    wrong, right = json.loads(output)["results"]
    assert status == 1 and right["ok"] and right["seconds"] > 0
    assert (wrong["ok"], wrong["seconds"], wrong["flops"], wrong["peers"]) == (False, None, None, [])
    assert "24x40x32" not in Path("trace.json").read_text()
    status, output, _ = run(line)
    assert status == 1 and "FAILED: 1 of 960" in output and "[3, 5]" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 4x0x4", "nothing to time"),
        ("--shape 4x4", "MxNxK"),
        ("--shape 4x4x4 --schedule hopper", "'hopper'"),
        ("--shape 4x4x4 --epilogue acc+x", "give x a shape"),
    ],
)
def test_bad_usage(run, options, message):
    assert_refused(run(f"{QUICK} --device cpu --json {options}"), message)
