"""tw.prepare: later calls neither plan nor compile, and give the bits that they would have anyway."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from quantised import random_packed
from support import BF16, F32, assert_equal, forbid_planning, normal, put

import tilewright as tw
from tilewright.api.cache import PLANS
from tilewright.compiler.target import FLAGSHIPS
from tilewright.export.targets import AbsentDevice
from tilewright.runtimes.base import BEFORE_EVICTION
from tilewright.runtimes.registry import get_device


def with_bias(acc, bias, skip):
    return acc + bias + skip


def test_later_calls_only_launch_and_give_the_same_bits(place, monkeypatch):
    w, bias = put(normal((300, 24), seed=1), place), tw.to_device(normal(24), place)

    def arguments(*rows):
        x, skip = (tw.to_device(normal((*rows, width)), place) for width in (300, 24))
        return {"a": x, "b": w, "epilogue": with_bias, "operands": (bias, skip)}

    shapes = [(1,), (1, 1), (2,), (3,), (2, 3), (7,)]
    PLANS.clear()
    tw.prepare(**arguments(2), max_m=7)
    with monkeypatch.context() as patch:
        forbid_planning(patch)
        results = [tw.matmul(**arguments(*rows)) for rows in shapes]
        for forget in BEFORE_EVICTION:  # As some hundreds of other kernels would.
            forget()
        tw.matmul(**arguments(5))
    PLANS.clear()
    for rows, result in zip(shapes, results, strict=True):
        assert_equal(tw.matmul(**arguments(*rows)), result)


class Recording(AbsentDevice):
    compilers = 4

    def __init__(self, arch):
        super().__init__(arch, FLAGSHIPS[arch])
        self.first_threads = {}

    def load(self, program):
        for launch in program.launches:
            self.first_threads.setdefault(launch.kernel, threading.current_thread())
        return super().load(program)


@pytest.mark.parametrize(("arch", "kind"), [("sm_90", "dense"), ("sm_90", "int4"), ("sm_80", "gated")])
def test_a_cards_kernels_are_all_compiled_on_other_threads(arch, kind):
    device, x = Recording(arch), np.empty((140, 1024), BF16)
    w = random_packed(kind, (256, 1024)).T if kind == "int4" else np.empty((256, 1024), BF16).T
    same = {"device": device} | ({"up": w, "activation": tw.silu, "batch_invariant": True} if kind == "gated" else {})
    tw.prepare(x[:2], w, min_m=30, max_m=140, **same)
    for m in (30, 33, 71, 128, 140):
        tw.plan(x[:m], w, **same)
    assert device.first_threads and threading.current_thread() not in device.first_threads.values()


def test_several_weights_are_prepared_together_as_the_block_ends():
    device, x = Recording("sm_90"), np.empty((40, 256), BF16)
    weights = [np.empty((n, 256), BF16).T for n in (64, 4096)]
    with tw.preparing():
        for w in weights:
            tw.prepare(x[:2], w, max_m=16, device=device)
        tw.prepare(x[:2], weights[0], min_m=33, max_m=40, device=device)
        assert not device.first_threads
    for m, w in [(1, weights[0]), (9, weights[0]), (37, weights[0]), (16, weights[1])]:
        tw.plan(x[:m], w, device=device)
    assert threading.current_thread() not in device.first_threads.values()


def test_a_block_that_fails_prepares_nothing_and_gathers_no_more():
    device, x, w = Recording("sm_90"), np.empty((2, 256), BF16), np.empty((72, 256), BF16).T
    with pytest.raises(ValueError, match="min_m must be"), tw.preparing():
        tw.prepare(x, w, max_m=4, device=device)
        tw.prepare(x, w, max_m=0, device=device)
    assert not device.first_threads
    tw.prepare(x, w, max_m=4, device=device)
    assert device.first_threads


_COLLECTOR = """
import gc, numpy as np, tilewright as tw
from tilewright.export.targets import AbsentDevice, named_target

def prepare(n):
    tw.prepare(np.empty((2, 512), np.float16), np.empty((512, n), np.float16), max_m=2048, device=card)

card, full_collections = AbsentDevice("sm_90", named_target("sm_90")), []
gc.collect()
gc.callbacks.append(lambda _, details: details["generation"] == 2 and full_collections.append(details))
prepare(4096)
assert not full_collections and gc.get_count()[2] == 0 and gc.isenabled()

gc.collect(1)
prepare(4096)
assert gc.get_count()[2] == 1, "with nothing to plan, it must leave the collector alone"

frozen = []
gc.freeze()
prepare(64)
assert gc.get_count()[2] == 0 and all(each is not frozen for each in gc.get_objects())
"""


def test_it_leaves_no_full_collection_due_and_thaws_nothing():
    subprocess.run([sys.executable, "-c", _COLLECTOR], check=True, timeout=120)


def test_a_tuned_m_and_an_out_are_prepared_too(monkeypatch):
    x, w, out = normal((8, 77)), normal((77, 20), seed=1), np.empty((8, 20), F32)
    tw.tune(x[:6], w, out=out[:6], budget=0)
    tw.prepare(x, w, out=out, min_m=5, max_m=8)
    forbid_planning(monkeypatch)
    assert all(tw.matmul(x[:m], w, out=out[:m]).base is out for m in (5, 6, 8))


def test_a_failure_to_compile_is_raised(monkeypatch):
    def refuse(_):
        raise tw.KernelError("no room")

    monkeypatch.setattr(get_device("cpu"), "load", refuse)
    with pytest.raises(tw.KernelError, match="no room"):
        tw.prepare(normal((2, 13)), normal((13, 5)), max_m=2)


@pytest.mark.parametrize(
    ("a", "same", "error", "message"),
    [
        (normal((1, 8)), {"max_m": 4}, ValueError, "two or more rows"),
        (normal((8, 3)).T, {"max_m": 4}, ValueError, "evenly spaced"),
        (normal((3, 8)), {"max_m": 4, "epilogue": lambda acc: tw.sum(acc, 0)}, ValueError, "more than each row"),
        (normal((3, 8)), {"max_m": 4, "min_m": 5}, ValueError, "min_m must be from 1 to max_m"),
        (normal((3, 8)), {"max_m": 4.0}, TypeError, "max_m must be an integer"),
    ],
)
def test_bad_arguments_are_refused(a, same, error, message):
    with pytest.raises(error, match=message):
        tw.prepare(a, normal((8, 5)), **same)
