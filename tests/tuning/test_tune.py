"""tw.tune, its store and its command. Where a winner is asserted, its rival does the same work a hundred times."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from commands import assert_refused
from support import assert_equal, linux_only, ones, operand_pair, output_of, product, start_python

import tilewright as tw
from tilewright.api.cache import PLANS
from tilewright.checking import verdict
from tilewright.planner import choose, store
from tilewright.planner.tuned import is_record_of, key_of, record_of
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Direct
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.split_k import SplitK
from tilewright.tuning import samples
from tilewright.tuning.measurer import Measurer

GENERATOR = np.random.default_rng(0)
A, B = (GENERATOR.standard_normal(shape, np.float32) for shape in ((48, 200), (120, 200)))
B = B.T
ONE_CASE = "tune --device cpu --shape 48x120x200 --layout nt"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(samples, "_MAX_SETS", 2)
    monkeypatch.setattr(store, "_unsaved", {})
    PLANS.clear()
    yield tmp_path / "cache"
    PLANS.clear()


@pytest.fixture
def offer(monkeypatch):
    """Makes the CPU's candidates a real kernel with each of some flaws, in this order. Gives those that get written."""
    flaws, written, hindrances = [], [], {}

    @dataclass(frozen=True)
    class Flawed(Schedule):
        family: ClassVar[str] = "flawed"
        flaw: str

        @classmethod
        def configs(cls, problem, target):
            return map(cls, flaws)

        def why_invalid(self, problem, target):
            return "N is 99" if self.flaw == "none" and problem.n == 99 else None

        def cost(self, problem, target):
            return 1e-6 * (1 + flaws.index(self.flaw) * (100 if problem.n == 77 else 1))

        def build(self, builder, problem, target):
            problem = problem.with_rows(int(problem.m))  # Its flaws are for one M.
            written.append(self.flaw)
            if self.flaw in hindrances:
                raise hindrances[self.flaw]
            if self.flaw in ("unwritable", "interrupted"):
                raise {"unwritable": tw.KernelError("no kernel"), "interrupted": KeyboardInterrupt()}[self.flaw]
            real = next(each for each in Packed.configs(problem, target) if not each.why_invalid(problem, target))
            parts = [problem] * {"slow": 100, "slower": 200, "idle": 0}.get(self.flaw, 1)
            if self.flaw == "holed":  # Leaves out the last but one element of the third row.
                places = [(0, 2, 0, problem.n), (2, 1, 0, problem.n - 2), (2, 1, problem.n - 1, 1)]
                parts = [rectangle(problem, *place) for place in (*places, (3, problem.m - 3, 0, problem.n))]
            if self.flaw == "short":
                parts = [problem.part("k", 0, problem.k - 1)]
            for part in parts:
                with builder.scope():
                    real.build(builder, part, target)

    def offer(*names, **errors):
        hindrances.clear()
        hindrances.update(errors)
        flaws[:] = names
        written.clear()
        PLANS.clear()
        return written

    monkeypatch.setattr(choose, "families", lambda target: (Flawed,))
    return offer


def rectangle(problem, top, rows, left, columns):
    return problem.part("m", top, rows).part("n", left, columns)


def chosen(plan):
    return re.search(r"flaw='(\w+)'", plan.explain())[1]


def only_entry():
    (entry,), damaged = store.all_entries()
    assert not damaged
    return entry


def failures():
    return {each["schedule"]["flaw"]: each["fault"] for each in only_entry()["trials"] if "fault" in each}


def test_the_winner_is_right_and_serves_later_calls(device):
    a, b = (tw.to_device(each, device) for each in (A, B))
    assert "was tuned" not in tw.plan(a, b).explain()
    plan = tw.tune(a, b, budget=0.5)
    assert tw.check(plan(a, b), a, b)
    later = tw.plan(A, B, device=device)
    assert later.name == plan.name and "this shape was tuned" in later.explain()
    assert not [each for each in only_entry()["trials"] if "fault" in each]


@pytest.mark.parametrize("cut", "mk")
def test_a_grouped_product_is_tuned_on_its_own_routing(device, cut, monkeypatch):
    b = np.stack([B, -B, 2 * B]) if cut == "m" else B
    same = {"offsets": np.array([5, 0, 5, 0, 41])[::2], "rows": np.arange(47, -1, -1), "device": device}
    if cut == "k":
        same |= {name: tw.to_device(same[name].astype(np.int32), device) for name in ("offsets", "rows")}
    timed, seconds = [], Measurer.seconds

    def spy(self, candidate, calls):
        timed.extend([each.to_host().tolist() for each in inputs[2:]] for inputs in self._sets)
        return seconds(self, candidate, calls)

    monkeypatch.setattr(Measurer, "seconds", spy)
    plan = tw.tune(A, b, budget=0, **same)
    assert timed and all(each == [[5, 5, 41], [*range(47, -1, -1)]] for each in timed)
    assert tw.check(plan(A, b, same["offsets"], same["rows"]), A, b, **same)
    assert not [each for each in only_entry()["trials"] if "fault" in each]
    later = tw.plan(A, b, **same | {"offsets": [0, 30, 48]})
    assert later.name == plan.name and "this shape was tuned" in later.explain()


def test_a_reductions_winner_serves_the_same_axis_and_k(device):
    def best(k, axis):
        return {"epilogue": lambda acc: (tw.topk(acc, k, axis), tw.sum(acc * tw.column_index(acc))), "device": device}

    plan = tw.tune(A, B, budget=0, **best(3, -1))
    assert tw.check(plan(A, B), A, B, **best(3, -1))
    entry = only_entry()
    assert not [each for each in entry["trials"] if "fault" in each]
    assert entry["key"]["epilogue"].startswith("product.0 topk.3.largest(0) topk_indices.3.largest(0) index.-1")
    assert [*entry["key"]["arrays"].values()][2::2] == ["f32 without columns", "f32 without rows columns"]
    if device == "cpu":
        assert "was tuned" in tw.plan(A, B, **best(3, 1)).explain()
        assert "was tuned" not in tw.plan(A, B, **best(3, 0)).explain()


def test_a_candidate_that_reduces_wrongly_is_rejected(offer):
    offer("short", "none")
    assert chosen(tw.tune(A, B, epilogue=lambda acc: acc.argmax(1))) == "none"
    assert "the reference has" in failures()["short"]


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (A[::-1, 1::2], B[:100, 3:], {"out": np.zeros((48, 240), np.float32)[:, 1:235:2]}),
        (A[0].astype(np.int8), np.stack([B, B]).astype(np.int8), {}),
        (A, B, {"epilogue": lambda acc, bias, x: (tw.relu(acc + bias) * x, acc > 0), "operands": (B[0], 0.5)}),
        (A, B, {"up": B, "activation": tw.silu}),
    ],
    ids=["strided", "vector and batch", "two results", "gated"],
)
def test_any_product_can_be_tuned(a, b, same):
    assert "was tuned" in tw.tune(a, b, budget=0, **same).explain()
    assert ["seconds" in each for each in only_entry()["trials"]] == [True]


def test_with_nothing_to_choose_it_only_plans():
    assert (tw.tune(A[:, :0], B[:0])(A[:, :0], B[:0]) == 0).all()
    assert tw.tune(A[:0], B).name == "empty" and store.is_empty()


@pytest.mark.parametrize(
    ("same", "error", "message"),
    [
        ({"budget": -1}, ValueError, "budget"),
        ({"budget": float("nan")}, ValueError, "budget"),
        ({"budget": "1"}, TypeError, "budget"),
        ({"schedule": "best"}, ValueError, "'best'"),
        ({"device": "emulator:sm_80"}, tw.UnavailableError, "no clock"),
    ],
)
def test_bad_arguments_are_refused(same, error, message):
    with pytest.raises(error, match=message):
        tw.tune(A, B, **same)
    assert store.is_empty()


def test_candidates_that_fail_are_rejected_and_the_rest_compete(offer):
    offer("slow", "idle", "unwritable", "short", "none")
    plan = tw.tune(A, B)
    assert chosen(plan) == "none" and tw.check(plan(A, B), A, B)
    assert "is nan" in failures()["idle"] and "no kernel" in failures()["unwritable"]
    assert only_entry()["untuned_seconds"] > only_entry()["seconds"]


def test_a_dropped_step_is_caught_though_the_callers_data_would_hide_it(offer):
    offer("short", "slow")
    assert chosen(tw.tune(0 * A, B)) == "slow" and "FAILED" in failures()["short"]


def test_one_unwritten_element_is_caught_outside_the_sample(offer, monkeypatch):
    monkeypatch.setattr(verdict, "_MAX_RESULTS", 1 << 21)
    offer("holed", "slow")
    assert chosen(tw.tune(A, B)) == "slow" and "what was in the memory" in failures()["holed"]


def test_it_raises_if_every_candidate_fails(offer):
    offer("idle", "unwritable")
    with pytest.raises(tw.KernelError, match="every candidate failed"):
        tw.tune(A, B)
    assert not only_entry().get("winner")


@pytest.mark.parametrize("error", [MemoryError("no room"), tw.UnavailableError("NVRTC is missing")], ids=repr)
def test_a_failure_of_the_machine_costs_no_stored_result(offer, error):
    offer("slow", "none")
    tw.tune(A, B)
    before = only_entry()
    offer("slow", "none", slow=error, none=error)
    with pytest.raises(type(error), match=str(error)):
        tw.tune(A, B)
    assert only_entry() == before
    offer("slow", "none", none=error)
    with contextlib.suppress(MemoryError):  # From the plan that it then makes.
        tw.tune(A, B)
    assert only_entry()["winner"] == before["winner"] and len(only_entry()["trials"]) == 2 and not failures()


def test_calls_already_made_change_to_the_winner_but_plans_do_not(offer):
    written = offer("slow", "none")
    plan = tw.plan(A, B)
    calls = [lambda: tw.matmul(A, B), lambda: tw.matmul(A, B, device="cpu")]
    calls.append(lambda: tw.matmul(A, B, acc_dtype="f32"))
    for call in calls:
        call()
    tw.tune(A, B)
    for call in calls:
        written.clear()
        assert tw.check(call(), A, B) and written == ["none"]
    assert tw.check(plan(A, B), A, B) and written == ["none"] and chosen(plan) == "slow"


def test_a_short_budget_tries_one_candidate_and_the_next_run_goes_on(offer):
    offer("slow", "unwritable", "none")
    for tried, winner in enumerate(["slow", "slow", "none"], 1):
        assert chosen(tw.tune(A, B, budget=0)) == winner and len(only_entry()["trials"]) == tried


def test_ctrl_c_keeps_what_was_measured(offer, run):
    offer("slower", "slow", "interrupted")
    status, output, _ = run(ONE_CASE)
    assert status == 130 and "Interrupted" in output and len(only_entry()["trials"]) == 2 and only_entry()["winner"]
    with pytest.raises(KeyboardInterrupt):
        tw.tune(A, B)
    written = offer("slower", "slow", "none")
    assert chosen(tw.tune(A, B)) == written[0] == "none"


def test_which_calls_a_winner_serves(offer):
    offer("slow", "none")
    tw.tune(A, B)
    similar = tw.plan(A[:40], B[:, :100])
    assert chosen(similar) == "none" and "a similar shape was tuned" in similar.explain()
    others = {
        "another bucket": tw.plan(A[:32], B),
        "invalid at this shape": tw.plan(A, B[:, :99]),
        "far costlier at this shape": tw.plan(A, B[:, :77]),
        "another layout": tw.plan(A, B.copy()),
        "an epilogue": tw.plan(A, B, epilogue=tw.relu),
        "a family asked for": tw.plan(A, B, schedule="flawed"),
    }
    assert {case: chosen(plan) for case, plan in others.items()} == dict.fromkeys(others, "slow")
    assert chosen(tw.tune(A, B, schedule="flawed")) == "none"


def test_shapes_of_one_bucket_keep_their_own_winners(offer):
    offer("slow", "none")
    assert [chosen(tw.tune(A, B[:, :n])) for n in (100, 99)] == ["none", "slow"]
    assert [chosen(tw.plan(A, B[:, :n])) for n in (100, 99, 98)] == ["none", "slow", "slow"]


@pytest.mark.slow
def test_a_damaged_entry_costs_only_itself(offer, run):
    offer("slow", "none")
    tw.tune(A, B)
    (path,) = store.store_folder().glob("*/*.json")
    tw.tune(A[:20], B)
    entry = json.loads(path.read_bytes())["entries"][0]
    odd = [entry | {"winner": each, "trials": each, "seconds": each} for each in (7, [1], {"family": {}}, 10**400)]
    for content in (*(store.render([each]) for each in odd), b"", b"[" * 9999, b"\xff", path.read_bytes()[:99]):
        path.write_bytes(content)
        PLANS.clear()
        assert [chosen(tw.plan(A[:m], B)) for m in (48, 20)] == ["slow", "none"]
        assert run("tune --list").status == 0
    assert "is damaged" in run("tune --list").errors and chosen(tw.tune(A, B)) == "none"
    path.unlink()
    path.mkdir()
    assert "is damaged" in run("tune --list").errors and chosen(tw.tune(A, B)) == "none" and path.is_file()


def test_a_store_that_cannot_be_written_warns_and_keeps_the_winner_in_memory(offer, cache):
    cache.write_text("mine")
    offer("slow", "none")
    with pytest.warns(UserWarning, match="cannot be written"):
        assert chosen(tw.tune(A, B)) == "none"
    assert chosen(tw.plan(A[:40], B)) == "none" and cache.read_text() == "mine"


@pytest.mark.slow
def test_the_command_and_another_process(run, monkeypatch, tmp_path):
    status, output, _ = run(f"{ONE_CASE} --budget 0.5 --json --export tuned.json")
    report = json.loads(output)
    (result,) = report["results"]
    assert status == 0 and result["winner"] == only_entry()["winner"] and not result["rejected"]
    assert report["summary"]["mean_ratio"] == result["untuned_seconds"] / result["seconds"] >= 1

    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "elsewhere"))
    assert f"{result['winner']['family']}(" in run("tune --import tuned.json --list").output
    script = """
        import numpy as np, tilewright as tw
        print(tw.plan(np.ones((48, 200), "f4"), np.ones((120, 200), "f4").T).explain())
    """
    assert "this shape was tuned" in output_of(start_python(script))


VERSION_1 = """{"format": "tilewright-tuning", "version": 1, "entries": [
  {"key": {"runtime": "cpu", "device": "MODEL", "units": THREADS, "bucket": {"batch": 1, "m": 64, "n": 128, "k": 256},
           "arrays": {"a": "f32 n", "b": "f32 t", "operand0": "f32 broadcast", "d": "f32 n"}, "sums": "f32",
           "precision": "full", "epilogue": "product.0 array.0 add(0,1) relu(2)", "schedule": null},
   "shape": {"batch": 1, "m": 48, "n": 120, "k": 200},
   "winner": {"family": "flawed", "flaw": "none"}, "seconds": 5e-05, "untuned_seconds": 0.005, "estimate_ratio": 2.0,
   "note": "kept",
   "trials": [{"seconds": 5e-05, "schedule": {"family": "flawed", "flaw": "none"}},
              {"fault": "FAILED", "schedule": {"family": "retired", "inner": {"family": "older"}}}]},
  {"key": {"device": "../[bold]\\u001b[2J", "sparsity": "2:4"}, "shape": {"groups": [1, 2]},
   "winner": {"family": "new"}}
]}"""


def test_version_1_opens_whole(offer, run):
    """This sample stands for users' files, and must never be edited to suit the code."""
    cpu = get_device("cpu")
    text = VERSION_1.replace("MODEL", cpu.model).replace("THREADS", str(cpu.target.threads))
    Path("old.json").write_text(text)
    offer("slow", "none")
    status, output, _ = run("tune --import old.json --list --export new.json")
    assert status == 0 and "../[bold][2J" in output
    exported = json.loads(Path("new.json").read_text())["entries"]
    assert sorted(exported, key=len, reverse=True) == json.loads(text)["entries"]

    same = {"epilogue": lambda acc, bias: tw.relu(acc + bias), "operands": (B[0].copy(),)}
    assert chosen(tw.plan(A, B, **same)) == chosen(tw.tune(A, B, **same)) == "none"
    run("tune --import old.json")
    retuned = max(store.all_entries()[0], key=len)
    assert retuned["note"] == "kept" and len(retuned["trials"]) == 3


def test_whole_numbers_may_be_written_as_floats(run):
    tw.tune(A, B, budget=0)
    run("tune --export exact.json")
    Path("floats.json").write_text(json.dumps(json.loads(Path("exact.json").read_text(), parse_int=float)))
    shutil.rmtree(store.store_folder())
    PLANS.clear()
    assert "was tuned" not in tw.plan(A, B).explain()
    assert run("tune --import floats.json").errors == ""
    PLANS.clear()
    assert "this shape was tuned" in tw.plan(A, B).explain()


@pytest.mark.parametrize(
    "change", [{"units": "2"}, {"bucket": {"batch": True}}, {"runtime": "CPU"}, {"more": 1}], ids=str
)
def test_an_entry_that_no_call_can_match_is_imported_with_a_warning(run, change):
    tw.tune(A, B, budget=0)
    entry = only_entry()
    Path("odd.json").write_bytes(store.render([entry, entry | {"key": entry["key"] | change}]))
    status, _, errors = run("tune --import odd.json")
    assert status == 0 and "no call can match the key of 1 of the entries" in errors


def test_a_record_names_one_schedule():
    schedule = SplitK(tw.schedules.Direct(m0=1), 4)
    record = json.loads(json.dumps(record_of(schedule)))
    assert is_record_of(record, schedule)
    assert is_record_of(record | {"inner": {"family": "direct", "m0": 1}}, schedule)  # From before it had more fields.
    changes = [{"slices": 2}, {"slices": "4"}, {"more": 1}, {"inner": {"family": "direct"}}, {"inner": None}]
    assert not any(is_record_of(record | change, schedule) for change in changes)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k", "not JSON"),
        ("[]", "no tuning results"),
        ('{"format": "tilewright-tuning", "version": 2}', "its version is 2"),
        ('{"format": "tilewright-tuning", "version": "1"}', "with no quotes"),
        ('{"format": "tilewright-tuning", "version": 1, "entries": [{"key": {}, "shape": {}}, 3]}', "entry 2"),
        ('{"format": "tilewright-tuning", "version": 1, "entries": [{"key": {}, "shape": {"m": 1e999}}]}', "finite"),
    ],
)
def test_a_bad_import_adds_nothing(run, content, message):
    Path("bad.json").write_text(content)
    assert_refused(run("tune --import bad.json"), message)
    assert store.is_empty()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune", "give --shape"),
        ("tune --device cpu --shape 4x0x4", "nothing to tune"),
        (f"{ONE_CASE} --budget -1", "budget"),
        (f"{ONE_CASE} --export no/such.json", "a folder that exists"),
    ],
)
def test_bad_usage_is_refused(run, line, message):
    assert_refused(run(line), message)


@pytest.mark.gpu
def test_a_large_product_is_checked_on_the_card():
    torch = pytest.importorskip("torch")
    a, b = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in ((4099, 256), (256, 4104)))
    plan = tw.tune(a, b, budget=1)
    assert verdict.quick_check(plan(a, b), a, b) and not [each for each in only_entry()["trials"] if "fault" in each]
    assert not verdict.quick_check(plan(a, b).index_fill_(1, torch.tensor([4103], device="cuda"), 99), a, b)


def test_a_winner_serves_its_own_m_whatever_its_range_has(offer):
    offer("slow", "none")
    assert chosen(tw.tune(A[:35], B)) == "none"
    assert "when this shape was tuned" in tw.plan(A[:35], B).explain()


STORED_SCHEDULES = [
    (Packed(6, 2, 256), {"family": "packed", "slices": 1, "rows": 6, "vectors": 2, "block_k": 256}),
    (SplitK(Packed(6, 2, 256), 4), {"family": "packed", "slices": 4, "rows": 6, "vectors": 2, "block_k": 256}),
    (
        SplitK(Hopper(64, 8, 1, blocks_per_sm=2, raster_rows=512, prefetch_steps=4), 3),
        {
            "family": "sliced",
            "slices": 3,
            "inner": {"family": "hopper", "tile_m": 64, "tile_n": 8, "consumers": 1}
            | {"residents": 2, "band_rows": 512, "lookahead": 4},
        },
    ),
    (tw.schedules.Simt(lookahead=True, band=2), {"family": "simt", "lookahead": True, "band": 2}),
]


@pytest.mark.parametrize(("schedule", "record"), STORED_SCHEDULES, ids=lambda each: getattr(each, "family", ""))
def test_schedules_keep_the_names_that_version_1_stored(schedule, record):
    assert [each for each, _ in STORED_SCHEDULES if is_record_of(record, each)] == [schedule]
    assert record.keys() <= record_of(schedule).keys()


def test_tuning_an_update_in_place_leaves_the_arrays_unchanged(device):
    a, b, out = (tw.to_device(ones((64, 64)), device) for _ in range(3))
    plan = tw.tune(a, b, c=out, out=out, budget=0)
    assert all((each.numpy() == 1).all() for each in (a, b, out))
    assert "was tuned" in plan.explain() and (plan(a, b, c=out, out=out).numpy() == 65).all()


def test_leaky_relu_keeps_the_key_that_version_1_stored():
    work = tw.plan(*operand_pair(), epilogue=tw.leaky_relu)._plan.planned.choice.problem
    key = key_of(work, get_device("cpu"), None)
    assert key["epilogue"] == "product.0 scalar.0 lt(0,1) scalar.1 mul(0,3) where(2,4,0)"


def test_a_candidate_cannot_pass_on_the_output_of_another(device, monkeypatch):
    """The idle candidate is the faster, and runs after the sound one has left the right answer."""
    family, fields = (Packed, (6, 2, 256)) if device == "cpu" else (Direct, ())

    @dataclass(frozen=True)
    class Rigged(family):
        idle: bool = False

        @classmethod
        def configs(cls, problem, target):
            return (cls(*fields, idle=idle) for idle in (False, True))

        def cost(self, problem, target):
            return 1e-5 * (1 + self.idle)

        def build(self, builder, problem, target):
            ((kernel, blocks, arguments, workers, layers, *_),) = family(*fields).program(problem, target).launches
            for _ in range(1 if self.idle else 20):
                changes = {"m": 0, "tasks": 0} if self.idle else {}
                builder.launch(kernel, blocks, arguments | changes, workers=workers, layers=layers)

    monkeypatch.setattr(choose, "families", lambda target: (Rigged,))
    a, b = operand_pair(48, 120, 200)
    assert_equal(tw.tune(a, b, device=device)(a, b), product(a, b))
    (entry,), _ = store.all_entries()
    (rejected,) = (each for each in entry["trials"] if "fault" in each)
    assert rejected["schedule"]["idle"] and "is nan" in rejected["fault"]


@pytest.mark.slow
@linux_only
def test_sigint_ends_the_command_and_keeps_its_winners(tmp_path):
    script = """
        import signal, sys
        from tilewright.cli import main
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts without it.
        sys.argv = "tilewright tune --device cpu --shape 96x96x600 --shape 96x96x300 --budget 100 --json".split()
        main()
    """
    process = start_python(script, TILEWRIGHT_CACHE=tmp_path)
    while process.poll() is None and not list(tmp_path.glob("tuning-v1/*/*.json")):
        time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    try:
        output, errors = process.communicate(timeout=60)
    except subprocess.TimeoutExpired:
        process.kill()
        raise
    assert (process.returncode, errors) == (130, "") and json.loads(output)["interrupted"]
    entries = [json.loads(path.read_bytes())["entries"][0] for path in tmp_path.glob("tuning-v1/*/*")]
    assert any(entry.get("winner") for entry in entries)
