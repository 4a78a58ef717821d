"""The command `bench`. The shapes are tiny, and nothing here depends on speed."""

import ctypes.util
import itertools
import json
import os
import statistics
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from commands import assert_refused
from threadpoolctl import threadpool_limits

import tilewright as tw
from tilewright.bench import benchmark, cpu_harness, harness, suites
from tilewright.bench.benchmark import Benchmark, harnesses_for
from tilewright.bench.cases import Case, Shape
from tilewright.checking import verdict
from tilewright.cli.options import Options
from tilewright.compiler.ir.types import BF16, F32, I8, as_dtype
from tilewright.export.targets import AbsentDevice, named_target
from tilewright.gemm.epilogue.expression import TILEWRIGHT, Expression, Term, parse
from tilewright.gemm.epilogue.formula import flattened
from tilewright.runtimes.registry import get_device
from tilewright.tuning import samples

QUICK = "bench --rounds 1 --turn 0"
ONE_CASE = "--shape 24x40x32 --dtype f32 --layout nn"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Leaves out what only makes the timings fair, and restores the thread count that `bench` sets for NumPy."""
    monkeypatch.setattr(samples, "_MAX_SETS", 1)
    monkeypatch.setattr(cpu_harness, "_MAX_POLLS", 0)
    with threadpool_limits(None):
        yield


def results(outcome):
    assert outcome.status == 0, outcome.errors
    return json.loads(outcome.output, parse_constant=pytest.fail)["results"]


def peers(result):
    return [peer["name"] for peer in result["peers"]]


def test_the_table_gives_time_peer_and_error(run, device):
    status, output, _ = run(f"{QUICK} {ONE_CASE} --device {device}")
    title, headers, _, row, *_ = output.splitlines()
    assert status == 0 and title.startswith(device)
    assert headers.split() == ["MxNxK", "time", "FLOP/s", "peer", "its", "time", "ratio", "error"]
    assert row.startswith("24x40x32 f32 nn") and float(row.split()[-1]) < 1e-6
    assert device != "cpu" or ("NumPy" in row and "Speed over NumPy: geometric mean" in output)


def test_json_gives_consistent_rates_and_ratios(run, device):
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
    outcome = run(f"{QUICK} --device cpu --shape 24x40x32 --shape 1x40x32 --dtype f32 --dtype bf16 --peer numpy --json")
    found = results(outcome)
    cases = [(each["dtype"], each["m"], each["layout"]) for each in found]
    assert cases == list(itertools.product(["f32", "bf16"], [24, 1], ["nn", "nt"]))
    assert list(map(peers, found)) == [["NumPy"]] * 4 + [["NumPy via f32"]] * 4
    ratios = [each["peers"][0]["ratio"] for each in found[:4]]
    summary = {"geometric_mean": statistics.geometric_mean(ratios), "lowest": min(ratios)}
    assert json.loads(outcome.output)["summary"]["NumPy"] == pytest.approx(summary)
    assert json.loads(outcome.output)["layouts"]["nt"]["NumPy"]["lowest"] == min(ratios[1::2])
    f32, bf16 = json.loads(outcome.output)["groups"]
    assert (f32["dtype"], bf16["dtype"]) == ("f32", "bf16") and f32["summary"] == {"NumPy": pytest.approx(summary)}


def test_the_cpus_summary_takes_the_fastest_peer_of_each_case(run):
    pytest.importorskip("torch")
    outcome = run(f"{QUICK} --device cpu --shape 24x40x32 --dtype f32 --json")
    assert list(map(peers, results(outcome))) == [["NumPy", "PyTorch"]] * 2
    ratios = [min(peer["ratio"] for peer in each["peers"]) for each in results(outcome)]
    summary = {"geometric_mean": statistics.geometric_mean(ratios), "lowest": min(ratios)}
    assert json.loads(outcome.output)["summary"]["the fastest peer"] == pytest.approx(summary)


@pytest.mark.parametrize(("dtype", "batch"), [(F32, 3), (BF16, 1), (I8, 1)])
def test_pytorch_does_the_same_work_on_the_cpu(dtype, batch):
    pytest.importorskip("torch")
    ours, theirs = harnesses_for(get_device("cpu"))
    case = Case(Shape(5, 7, 9), (dtype,), "nt", batch=batch)
    result = theirs.peers(case, False)["PyTorch"](case.inputs(theirs.random()))
    assert tw.check(result, **case.arguments(case.inputs(ours.random())))


def test_only_our_side_gets_packed_weights(run, monkeypatch):
    kinds, timer = {}, Benchmark.timer

    def noting_timer(benchmark, name, multiply, case, harness, sets):
        kinds[name] = type(sets[0].bs[0])
        return timer(benchmark, name, multiply, case, harness, sets)

    monkeypatch.setattr(Benchmark, "timer", noting_timer)
    status, output, _ = run(f"{QUICK} {ONE_CASE} --device cpu --peer numpy --pack")
    assert status == 0 and "f32 nn packed" in output and kinds == {"Tilewright": tw.Packed, "NumPy": np.ndarray}


def test_a_hopeless_peer_is_named_and_not_timed(run, monkeypatch):
    monkeypatch.setattr(benchmark, "_FIRST_TRIAL_FLOPS", 1000)
    for name in ("_CONVINCING_SECONDS", "_HOPELESS_SECONDS", "_HOPELESS_RATIO"):
        monkeypatch.setattr(benchmark, name, 0)
    line = f"{QUICK} {ONE_CASE} --device cpu --peer numpy"
    (result,) = results(run(f"{line} --json"))
    assert (result["peers"], result["too_slow"]) == ([], ["NumPy"]) and "too slow" in run(line).output


def test_a_gram_matrix_has_one_array_on_both_sides():
    options = Options(suites=["tall"], only=["gram"], layouts=["nn"])
    case = replace(options.cases(options.rows(), ["f32"])[0], shape=Shape(4, 4, 9))
    a, (b,), *_ = case.inputs(samples.numpy_random())
    assert a.base is b and a.shape == (4, 9) and b.flags.c_contiguous and case.input_bytes == b.nbytes


def test_drawn_shapes_follow_their_seed(monkeypatch):
    monkeypatch.setattr(suites, "_SURELY_SLOW", 0)
    first, again, other = ([row.shape for row in Options(suites=["drawn"]).rows(seed=seed)] for seed in (1, 1, 2))
    assert len(first) == 60 and first == again != other
    assert 1 <= np.min(first) < 4 and 2048 < np.max(first) <= 4096


def test_a_gpu_draws_a_layers_three_products():
    card = AbsentDevice("cuda:0", named_target("sm_80"))
    options = Options(suites=["drawn"], layouts=["tt"])
    first, again, other = (options.cases(options.rows((), x, card), options.usual_dtypes(card)) for x in (1, 1, 2))
    assert first == again != other and {case.dtype for case in first} == {BF16}
    assert [case.layout for case in first] == ["nt"] * 44 + ["nn"] * 16 + ["tn"] * 16
    for case in first:
        tokens, *widths = reversed(case.shape) if case.layout == "tn" else case.shape
        assert (1 if case.layout == "nt" else 256) <= tokens <= 16384 and set(widths) <= set(suites._MODEL_WIDTHS)


@pytest.mark.parametrize("flag", ["", "--back-to-back"])
def test_on_a_gpu_a_small_kernel_precedes_each_product(run, opencl, monkeypatch, flag):
    launches = []
    monkeypatch.setattr(harness.Harness, "small_kernel", lambda _: lambda: launches.append("small"))
    outcome = run(f"{QUICK} {ONE_CASE} --device opencl --json {flag}")
    assert results(outcome) and json.loads(outcome.output)["in_context"] == bool(launches) == (not flag)


def test_a_file_of_shapes(run, device):
    Path("shapes.csv").write_text("Name;M;N;K;Batch;Trans_A;Trans_B\nstack;5;16;7;3;1;0\n[bold]:x:;24;9;32;;0;1\n")
    outcome = run(f"{QUICK} --device {device} --shapes shapes.csv --dtype f32 --layout tt --json")
    stack, plain = results(outcome)
    assert [stack[key] for key in ("name", "batch", "m", "n", "k", "layout")] == ["stack", 3, 5, 16, 7, "tn"]
    assert (plain["batch"], plain["layout"]) == (1, "nt") and stack["ok"] and plain["ok"]
    assert stack["flops"] == pytest.approx(3 * 2 * 5 * 16 * 7 / stack["seconds"]) and "240 elements" in stack["report"]
    for peer in stack["peers"]:
        summary = json.loads(outcome.output)["summary"][peer["name"]]
        assert summary["geometric_mean_n_multiple_of_8"] == pytest.approx(peer["ratio"])
    assert (
        "[bold]:x: 24x9x32 f32 nt" in run(f"check --device {device} --shapes shapes.csv --dtype f32 --only BOLD").output
    )


def test_the_suites_hold_the_expected_shapes():
    def shapes(*suites, only=None, layouts=None):
        options = Options(suites=suites, only=only, layouts=layouts)
        cases = options.cases(options.rows(), ["bf16"])
        return [(case.batch, *case.shape, case.layout) for case in cases]

    weights = [(2304, 768), (3072, 768), (768, 3072), (50257, 768)]
    gpt2 = [(1, m, n, k, "nt") for n, k in weights for m in (1, 16, 128, 1024, 8192)]
    assert shapes("models", only=["GPT2"], layouts=["nn"]) == gpt2
    assert len(set(shapes("models", "awkward"))) == 46
    assert shapes("awkward", only=["batched"], layouts=["nn", "tt"]) == [(512, 128, 128, 64, x) for x in ("nn", "tt")]


def test_with_less_precision_the_peers_error_is_given(run, device):
    (result,) = results(run(f"{QUICK} --shape 24x40x32 --layout nt --device {device} --precision split --json"))
    assert result["ok"] and (result["dtype"], result["precision"]) == ("f32", "split")
    assert all(0 < peer["error"] < 1e-6 for peer in result["peers"])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "settings", "least_error"),
    [
        (BF16, {"batch": 3}, 1e-4),
        (BF16, {"out_dtype": F32}, 0),
        (as_dtype("e4m3", ""), {}, 0),
        (as_dtype("e4m3", ""), {"out_dtype": BF16}, 1e-4),
        (I8, {}, 0),
        (F32, {"precision": "tf32"}, 1e-5),
    ],
)
def test_cublas_does_the_same_work(dtype, settings, least_error):
    torch, (cuda,) = pytest.importorskip("torch"), harnesses_for(get_device("cuda"))
    case = Case(Shape(128, 256, 64), (dtype,), "nt", **settings)
    inputs, peer = case.inputs(cuda.random()), cuda.peers(case, False)["cuBLAS"]
    result, same = peer(inputs), case.arguments(inputs)
    assert result.dtype == tw.matmul(**same).dtype
    assert least_error <= tw.check(result, **same).relative_error < 5e-3
    assert cuda.timer(peer, [inputs], 2)() > 0 and not torch.backends.cuda.matmul.allow_tf32


def test_clblast_is_the_opencl_peer_and_does_the_same_work(run, opencl, monkeypatch):
    if ctypes.util.find_library("clblast") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("CLBlast is not installed")
    reports, timer = [], Benchmark.timer

    def checked_timer(benchmark, name, multiply, case, harness, sets):
        reports.append(tw.check(multiply(sets[0]), sets[0].a, sets[0].bs[0]))
        return timer(benchmark, name, multiply, case, harness, sets)

    monkeypatch.setattr(Benchmark, "timer", checked_timer)
    (result,) = results(run(f"{QUICK} --device opencl --shape 24x40x32 --dtype f32 --layout nt --json"))
    assert "CLBlast" in peers(result) and len(reports) >= 2 and all(reports)


def test_the_table_says_when_there_is_no_peer(run, opencl, monkeypatch):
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


def numpys_result(epilogue):
    case, (cpu,) = Case(Shape(5, 4, 3), (F32,), epilogue=epilogue), harnesses_for(get_device("cpu"), ["numpy"])
    inputs = case.inputs(cpu.random())
    return cpu.peers(case, False)["NumPy"](inputs), inputs.a @ inputs.bs[0]


EVERY_FUNCTION = (
    "relu(acc) + leaky_relu(acc) + leaky_relu(acc, 0.2) + gelu(acc) + gelu(acc, tanh) + silu(acc) + sigmoid(acc)"
    " + tanh(acc) + log(sqrt(exp(abs(acc)))) + round(acc) + maximum(0.5, acc) + minimum(acc, -acc)"
    " + clip(acc, -1, 1) + where(acc > 0, acc, 2.0) + cast(cast(acc, f16), f32)"
    " + sin(acc) + cos(acc) + erf(acc) + log1p(abs(acc)) + expm1(-abs(acc)) + rsqrt(abs(acc) + 1) + softplus(acc)"
    " + floor(acc) + ceil(acc) + sign(acc) + isnan(acc)"
)


def test_the_peers_functions_mean_what_ours_do():
    torch = pytest.importorskip("torch")
    from tilewright.bench.torch_harness import _FUNCTIONS

    result, acc = numpys_result(epilogue := parse(EVERY_FUNCTION))
    assert result.dtype == np.float32
    for each in (result, epilogue.apply(_FUNCTIONS, torch.from_numpy(acc)).numpy()):
        np.testing.assert_allclose(each, epilogue(acc), atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "sum(acc), sum(acc > 0, 0), max(acc, 1), min(acc, keepdims=True), logsumexp(acc, -1), logsumexp(acc)",
        "argmax(acc, 0), argmin(acc), argmax(acc, (0, 1), keepdims=True), argmin(acc > 0, 1, keepdims=True)",
        "topk(acc, 3), topk(acc, 2, 0, largest=False), topk(acc, 4).indices, row_index(acc), column_index(acc)",
    ],
    ids=["values", "indices", "top-k"],
)
def test_the_peers_reductions_mean_what_ours_do(text):
    torch = pytest.importorskip("torch")
    from tilewright.bench.torch_harness import _FUNCTIONS

    result, acc = numpys_result(epilogue := parse(text))
    for each in (result, epilogue.apply(_FUNCTIONS, torch.from_numpy(acc))):
        for own, right in zip(flattened(each), flattened(epilogue(acc)), strict=True):
            np.testing.assert_allclose(np.asarray(own), right, atol=1e-5, strict=True)


def test_a_reduction_is_timed_even_if_it_is_too_long_to_check(run, monkeypatch):
    (result,) = results(run(f"{QUICK} {ONE_CASE} --device cpu --json --epilogue", "argmin(row - 2*acc, -1)"))
    assert result["ok"] and not result["sampled"] and "NumPy" in peers(result)
    monkeypatch.setattr(verdict, "_MAX_RESULTS", 100)
    outcome = run(f"{QUICK} {ONE_CASE} --device cpu --epilogue", "sum(acc)")
    assert outcome.status == 0 and "too long to check" in outcome.output
    outcome = run(f"check {ONE_CASE} --device cpu --epilogue", "sum(acc)")
    assert outcome.status == 1 and "NOT CHECKED" in outcome.output


def test_a_new_function_is_the_peers_of_the_same_name_or_is_refused(monkeypatch):
    def calling(name):
        return Expression(f"{name}(acc)", Term("call", name, (parse("acc").root,)), ())

    monkeypatch.setattr(harness, "TILEWRIGHT", {**TILEWRIGHT, "tan": None, "mish": None})
    result, acc = numpys_result(calling("tan"))
    np.testing.assert_array_equal(result, np.tan(acc))
    with pytest.raises(ValueError, match="NumPy has no function called mish"):
        numpys_result(calling("mish"))


@pytest.mark.parametrize(("dtype", "input_bytes"), [("f32xi8", (4 * 24 + 40) * 32), ("i8xf32", (24 + 4 * 40) * 32)])
def test_mixed_types_are_timed_beside_the_peers_float(run, device, dtype, input_bytes):
    (result,) = results(run(f"{QUICK} --shape 24x40x32 --layout nt --dtype {dtype} --device {device} --json"))
    assert result["ok"] and result["dtype"] == dtype and "i8" in result["kernel"]
    assert result["bytes_per_second"] == pytest.approx(input_bytes / result["seconds"])
    assert all(name.endswith(" (f32)") for name in peers(result))
    assert peers(result) or device not in ("cpu", "cuda")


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


def test_a_loose_check_is_pointed_out(run):
    line = f"{ONE_CASE} --device cpu --epilogue (acc+1e9)-1e9"
    assert "1 of 1 checks had bounds so loose" in run(f"{QUICK} {line}").output
    assert "ok (loose)" in run(f"check {line}").output
    for options, is_loose in ((line, True), (f"{ONE_CASE} --device cpu", False)):
        assert [each["loose"] for each in results(run(f"check {options} --json"))] == [is_loose]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--shape 4x0x4", "nothing to time"),
        ("--shape 4x4", "MxNxK"),
        ("--shape 4x4x4 --dtype bf16xi9", "got 'i9'"),
        ("--overheads --dtype bf16xi8", "one --dtype"),
        ("--suite model", "expected one of models, awkward, linear"),
        ("--suite tall --dtype bf16xi8", "by itself"),
        ("--shape 4x4x4 --pack --format int4", "neither --format"),
        ("--shape 4x4x4 --peer jax", "expected numpy or torch"),
        ("--suite models --only bert", "'bert'"),
        ("--shapes missing.csv", "missing.csv"),
        ("--shape 4x4x4 --precision half", "'half'"),
        ("--shape 4x4x4 --schedule hopper", "'hopper'"),
        ("--shape 4x4x4 --epilogue acc+x", "give x a shape"),
    ],
)
def test_bad_usage_is_refused(run, line, message):
    assert_refused(run(f"{QUICK} --device cpu --json {line}"), message)
