"""`--suite grouped`, at tiny sizes."""

import json
from dataclasses import replace

import numpy as np
import pytest
from commands import assert_refused
from threadpoolctl import threadpool_limits

import tilewright as tw
from tilewright.bench import cpu_harness, suites
from tilewright.bench.benchmark import harnesses_for
from tilewright.bench.groups import Groups
from tilewright.cli.options import Options
from tilewright.compiler.target import H100
from tilewright.export.targets import AbsentDevice
from tilewright.runtimes.registry import get_device
from tilewright.tuning import samples


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr(suites, "_SMALL_EXPERTS", ((6, 16, 24, 32),))
    monkeypatch.setattr(samples, "_MAX_SETS", 1)
    monkeypatch.setattr(cpu_harness, "_MAX_POLLS", 0)
    with threadpool_limits(None):
        yield


def test_routing_is_seeded_and_even_or_skewed():
    even, skewed = (np.diff([0, *Groups(128, False, is_skewed).ends(32768)]) for is_skewed in (False, True))
    assert even.sum() == skewed.sum() == 32768 and 190 < even.min() < even.max() < 330
    assert skewed.max() > 5000 > 100 > np.median(skewed) and skewed.argmax() > 0
    assert Groups(8, False, False, seed=1).ends(99) != Groups(8, False, False).ends(99)


def test_cuda_gets_real_layers_in_bf16_and_in_layouts_that_need_no_aligned_groups():
    options, device = Options(suites=["grouped"], layouts=["nn"]), AbsentDevice("cuda:0", H100)
    names = list(map(str, options.cases(options.rows(device=device), options.usual_dtypes(device))))
    assert len(names) == 12 and {name[-7:] for name in names} == {"bf16 nt", "bf16 tn"}
    assert names[3] == "forward_skewed 32768x1536x2048 in 128 groups bf16 nt"
    assert names[10] == "weight_gradient_even 14336x4096x8192 in 8 groups bf16 tn"


def test_each_case_is_checked_and_timed(run, device, monkeypatch):
    monkeypatch.setattr(suites, "_EXPERTS", suites._SMALL_EXPERTS)
    outcome = run(f"bench --suite grouped --rounds 1 --turn 0 --device {device} --json")
    results = json.loads(outcome.output)["results"]
    assert outcome.status == 0 and [(each["k"], each["groups"]) for each in results] == [(32, 6)] * 2 + [(16, 6)] * 2
    assert all(each["ok"] and each["seconds"] and "grouped" in each["kernel"] for each in results)


@pytest.mark.parametrize(
    ("device", "options"),
    [("cpu", Options()), ("cpu", Options(dtypes=["bf16"])), ("cpu", Options(gated="relu")), ("opencl", Options())],
    indirect=["device"],
)
def test_the_peers_compute_the_same(device, options):
    options = replace(options, suites=["grouped"], only=["even"])
    for case in options.cases(options.rows(), ["f32"]):
        for harness in harnesses_for(get_device(device)):
            inputs = case.inputs(harness.random())
            for peer in harness.peers(case, False).values():
                assert tw.check(peer(inputs), **case.arguments(inputs)).relative_error < 0.01


def test_only_the_weights_that_are_read_count():
    (case,) = Options().cases(suites.suite("grouped", 0, for_cuda=True)[:1], ["bf16"])
    assert case.weight_bytes == np.count_nonzero(np.diff([0, *case.ends])) * 1536 * 2048 * 2 < 100 * 1536 * 2048 * 2


@pytest.mark.parametrize("option", ["--format int4", "--pack"])
def test_only_forward_products_have_weights(run, option):
    command = f"bench --suite grouped --rounds 1 --turn 0 --device cpu --peer numpy {option}"
    assert_refused(run(command), "add --only forward")
    assert run(f"{command} --only forward_even").status == 0
