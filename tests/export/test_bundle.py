"""Several entries in one export: what they share, what is refused, and the worked example."""

import re
import runpy
from pathlib import Path

import pytest
from browser import browse
from exports import STRICT, stamp_kernel, tool
from support import F64, integers, normal, operand_pair

import tilewright as tw

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
QUICK = {"device": "emulator:sm_80", "schedule": "direct"}


def plan(*shape, **same):
    return tw.plan(*operand_pair(*shape), **QUICK | same)


def test_what_is_the_same_is_stored_once(tmp_path):
    x, (first, second) = normal((2, 64)), (tw.quantize(normal((32, 64), seed=seed), "int4").T for seed in range(2))
    layers = {name: tw.plan(x, w, device="emulator:sm_80") for name, w in (("a", first), ("b", second), ("c", first))}
    manifest = tw.export_bundle(tmp_path, "opencl", layers | {"one": stamp_kernel(), "two": stamp_kernel()})
    kernels = [[launch["kernel"] for launch in each["programs"][0]] for each in manifest["entries"]]
    assert manifest["version"] == 5 and kernels == [[0], [0], [0], [1], [1]]
    assert len(list(tmp_path.glob("*.cl"))) == len(manifest["kernels"]) == 2
    files = [each["arrays"][1]["weights"]["file"] for each in manifest["entries"][:3]]
    assert files == ["bundle_a_b.bin", "bundle_b_b.bin", "bundle_a_b.bin"] and len(list(tmp_path.glob("*.bin"))) == 2


def test_an_entry_is_described_as_it_is_alone_and_keeps_its_plans_kernels(tmp_path):
    deep, kernel = plan(4, 8, 300, schedule="simt"), stamp_kernel()
    entries = {"stamp": kernel, "deep": deep, "fixed": plan()}
    manifest = tw.export_bundle(tmp_path / "all", None, entries, min_m={"deep": 3})
    alone = kernel.export(tmp_path / "stamp", "sm_80"), deep.export(tmp_path / "deep", min_m=3)
    for entry, own in zip(manifest["entries"], alone, strict=False):
        assert all(own[key] == entry[key] for key in entry.keys() - {"name", "programs"})
    assert "simt" in manifest["kernels"][1]["name"] and manifest["entries"][2]["shape"]["min_m"] == 13
    assert (alone[0]["name"], alone[0]["version"], alone[0]["max_blocks"]) == ("stamp", 4, [2**31 - 1, 65535, 65535])
    assert [tuple(each.values()) for each in alone[0]["arrays"] + alone[0]["scalars"]] == [
        ("out", "f32", "write", 16),
        ("unused", "f32", "none", 4),
        ("parameter2", "f32", "read", 16),
        ("N", "i32", 4, 4),
        ("gain", "f32", 1, None),
        ("m", "u32", 1, None),
    ]


def wide_kernel():
    w = tw.KernelWriter("wide", 512)
    w.store(w.output("out", "f32"), w.thread_id, 1.0)
    return w.finish()


@pytest.mark.parametrize(
    ("entries", "options", "error", "cause"),
    [
        (lambda: [plan()], {}, TypeError, "entries must map names"),
        (dict, {}, ValueError, "entries is empty"),
        (lambda: {"up": tw.matmul}, {}, TypeError, r"entries\['up'\] must come from tw.plan"),
        (lambda: {"layers.0": plan()}, {}, ValueError, "entries: a name must be a letter"),
        (lambda: {"destroy": plan()}, {}, ValueError, "a method of a bundle"),
        (lambda: dict.fromkeys(["up", "Up"], plan()), {}, ValueError, "'up' and 'Up' would give the same symbols"),
        (lambda: dict.fromkeys(["up_min", "up"], plan()), {}, ValueError, "would give the same symbols"),
        (lambda: {"up": plan()}, {"min_m": {"down": 1}}, ValueError, "min_m: 'down' is not"),
        (lambda: {"up": plan()}, {"min_m": 99}, ValueError, r"entries\['up'\]: min_m must be from 1"),
        (lambda: {"up": tw.plan(*[integers((2, 2), F64)] * 2, **QUICK)}, {}, TypeError, r"entries\['up'\]: .*f64"),
        (lambda: {"wide": wide_kernel()}, {}, tw.UnavailableError, r"entries\['wide'\]: target: wgsl allows 256"),
        (lambda: {"wide": wide_kernel()}, {"target": None}, ValueError, "on one device, but they are missing"),
        (lambda: {"a": plan(), "b": plan(device="emulator:gfx942")}, {"target": None}, ValueError, "are on emulator"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_nothing(entries, options, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        tw.export_bundle(tmp_path / "out", entries=entries(), **{"target": "wgsl"} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_feed_forward_example_agrees_with_numpy_from_c_and_in_the_browser(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "feed_forward.py"))["main"](tmp_path)
    tool("cc", "-std=c99", "-pedantic", *STRICT, "-pthread", "main.c", "ffn.o", "-lm", cwd=tmp_path / "cpu")
    from_c = tool(str(tmp_path / "cpu" / "a.out"), 1, 2, 7, 33, 256, cwd=tmp_path / "cpu")
    page = "wgsl/demo.html?batches=1,33"
    in_browser = browse(tmp_path, {"pages": [page]})[page]["check"]
    for output, batches in ((from_c, [1, 2, 7, 33, 256]), (in_browser, [1, 33])):
        errors = {int(batch): float(error) for batch, error in re.findall(r"batch (\d+): RMS error (\S+)", output)}
        assert list(errors) == batches and all(error < 1e-5 for error in errors.values()), output
