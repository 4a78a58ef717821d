"""--format, --group and the quantising precisions, in the commands that share them."""

import json

import pytest
from commands import assert_refused
from threadpoolctl import threadpool_limits

from tilewright.bench import cpu_harness
from tilewright.bench.benchmark import _input_sets, harnesses_for
from tilewright.bench.formats import FORMATS, WeightFormat, random_weights
from tilewright.cli.options import Options
from tilewright.compiler.ir.types import BF16
from tilewright.runtimes.registry import get_device
from tilewright.tuning import samples

QUICK = "bench --rounds 1 --turn 0 --shape 2x40x256"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(samples, "_MAX_SETS", 1)
    monkeypatch.setattr(cpu_harness, "_MAX_POLLS", 0)
    with threadpool_limits(None):
        yield


def results(outcome):
    assert outcome.status == 0, outcome.errors
    return json.loads(outcome.output, parse_constant=pytest.fail)["results"]


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_have_the_size_asked_for_and_the_bytes_foretold(name):
    format, shape = WeightFormat(name), (2, 70, 512)
    weights = random_weights(format, shape, BF16, 0.02, 1)
    assert (weights.format, weights.shape, weights.nbytes) == (name, shape, format.nbytes(shape, BF16))
    assert 0.015 < weights.dequantize().std() < 0.027


def test_bench_reports_the_weights_bytes_a_second(run, device):
    (result,) = results(run(f"{QUICK} --format int4 --group 32 --dtype f16 --device {device} --json"))
    assert [result[key] for key in ("ok", "format", "group", "layout")] == [True, "int4", 32, "nt"]
    assert result["weight_bytes_per_second"] * result["seconds"] == pytest.approx(64 * 256 * 4.5 / 8)


def test_the_peer_multiplies_dense_weights(run):
    status, output, _ = run(f"{QUICK} --format q4_k --precision int8 --gated silu --device cpu")
    assert status == 0 and all(each in output for each in ("f32xQ4_K int8 nt", "weights B/s", "over NumPy (f32)"))


def test_each_set_has_weights_at_another_address(device):
    (case,) = (options := Options(shapes=["1x40x64"], formats=["nf4"])).cases(options.rows(), ["f32"])
    first, second = (inputs.bs[0] for inputs in _input_sets(case, harnesses_for(get_device(device))[0]))
    assert first.device == get_device(device).name and first._view().address != second._view().address


def test_check_and_tune_take_formats(run):
    checked = results(
        run("check --device cpu --dtype f32 --format fp8 --group 16x32 --shape 3x40x70 --layout nn --json")
    )
    assert [(each["ok"], each["group"]) for each in checked] == [(True, [16, 32])]
    (tuned,) = results(run("tune --device cpu --format MXFP4 --shape 1x40x64 --budget 0.1 --json"))
    assert tuned["format"] == "MXFP4" and tuned["tried"] and not tuned["rejected"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --format int5", "--format: expected one of int8, int4"),
        ("bench --group 32", "--group needs a --format"),
        ("bench --format Q4_0 --group 32", "--group needs a --format"),
        ("bench --format int4 --group wide", "--group: expected a length"),
        ("bench --format int4 --group 24", "group must be a multiple of 16"),
        ("bench --format int4 --dtype bf16xi8", "multiply f32, f16 or bf16"),
        ("bench --format Q4_K --shape 1x64x96", "Q4_K comes in blocks of 256, but 1x64x96 nt has rows of 96"),
        ("bench --format int4 --overheads", "takes no --format"),
        ("bench --precision int8", "--precision: int8 needs quantised weights"),
        ("check a.npy b.npy a.npy --format int4", "no options for random data"),
    ],
)
def test_bad_usage_is_refused(run, line, message):
    assert_refused(run(f"{line} --device cpu"), message)
