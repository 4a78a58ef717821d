"""Exported WGSL, in headless Chromium: the page, and the module as an application would use it."""

import re
import shutil

import numpy as np
import pytest
from browser import browse
from exports import STAMP_CALL, STAMP_TABLE, STAMPS, Export, GroupedExport, across_rows, bundle, by_rows, stamp_kernel
from quantised import random_packed
from support import BF16, F16, F32, I8, integers, normal, operand_pair

import tilewright as tw
from tilewright.export import self_check
from tilewright.export.piecewise import value_at


def spoilt(folder, name, old, new):
    module = shutil.copytree(folder, folder.with_name(name)) / "matmul.js"
    assert old in module.read_text()
    module.write_text(module.read_text().replace(old, new))


def kernels_at(manifest, m):
    launches = manifest["programs"][value_at(manifest["program"], m)]
    return [manifest["kernels"][each["kernel"]]["name"] for each in launches]


def test_the_types_declare_what_the_module_exports_and_takes(tmp_path):
    Export(tmp_path, *operand_pair(), c=normal(37), alpha=0.5, beta=0, target="wgsl", schedule="direct")
    module, types = ((tmp_path / f"matmul.{suffix}").read_text() for suffix in ("js", "d.ts"))
    values = r"(?m)^export (?:async )?(?:class|function|const) (\w+)"
    assert sorted(re.findall(values, module)) == sorted(re.findall(values, types))
    assert re.findall(r"(\S+): DeviceArray;", types) == ["a", "b", "operand0?", "d"] and "scalar0?: number" in types


def several_results(x, scale):
    y = tw.tanh(x * scale / 16) * tw.cos(x)
    return tw.cast(y * 100, "i8"), tw.cast(tw.where(y > 0.25, tw.exp(y), y % 0.5), "bf16")


@pytest.mark.slow
def test_the_page_and_the_module_work_in_the_browser(webgpu, tmp_path):
    fused = {"epilogue": lambda x, bias: tw.gelu(x * 0.5 + bias), "operands": (normal(45, F16),)}
    Export(tmp_path / "fused", normal((70, 33), F16), normal((45, 33), F16).T, target="wgsl", **fused)
    deep = Export(tmp_path / "deep", *operand_pair(2, 20, 20001, BF16), target="wgsl", min_m=1)
    assert deep.manifest["workspace"]["bytes"]
    a, b = integers((2, 9, 40), I8), integers((2, 40, 7), I8)
    Export(tmp_path / "integers", a, b, device=webgpu, epilogue=several_results, operands=(normal((9, 1)),))
    gated = {"up": normal((24, 12), F32, 1), "activation": tw.silu, "alpha": 0.5}
    gated |= {"epilogue": lambda x, bias: x + bias, "operands": (normal(12),)}
    quick = {"target": "wgsl", "schedule": tw.schedules.Direct(m0=1, n0=2, k0=1)}  # It is compiled five times.
    used = Export(tmp_path / "gated", normal((5, 24)), normal((24, 12)), **quick | gated)
    spoilt(tmp_path / "gated", "short_k", '"k": 24,\n', '"k": 20,\n')
    spoilt(tmp_path / "gated", "idle", "pass.dispatchWorkgroups(...blocks);", "")
    spoilt(tmp_path / "gated", "other_scalar", "args.scalar0", "(args.scalar0 * 1.01)")

    contents = {name: raw.tolist() for name, raw in used.contents(5).items()}
    contents["bias"] = contents.pop("operand0")  # The pages use the other name.
    call = {"folder": "gated", "sizes": {"m": 5, "n": 12, "k": 24}, "contents": contents, "offset": 272}
    right, wrong = ["fused", "deep", "integers", "gated"], ["short_k", "idle", "other_scalar"]
    ranged = Export(tmp_path / "ranged", *operand_pair(16, 64, 64), target="wgsl", min_m=1).manifest
    lazy = {"folder": "ranged", "small": 1, "large": 16}
    report = browse(tmp_path, {"pages": right + wrong, "call": call | {"scalars": {"scalar0": -3}}, "lazy": lazy})

    small, large = (kernels_at(ranged, m) for m in (1, 16))
    assert report["lazy"] == {"create": [], "run": small, "compile": large, "refusal": "WRONG_SHAPE", "error": None}
    for page in right:
        assert report[page]["result"] == "passed", report[page]
        assert re.fullmatch(r"[\d.]+ ms a call, [\d.]+ GFLOP/s", report[page]["speed"])
    assert "3,150 elements" in report["fused"]["check"]
    for page in wrong:
        assert report[page]["result"] == "failed" and "but should be" in report[page]["check"], report[page]
    assert used.check({"d": np.array(report["call"]["d"], np.uint8)}, 5, alpha=-3).ok
    assert report["call"]["refusals"] == {
        "more rows": "WRONG_SHAPE m",
        "no k": "WRONG_SHAPE k",
        "missing": "BAD_ARGUMENT gate",
        "misspelt": "BAD_ARGUMENT bais",
        "both names": "BAD_ARGUMENT operand0",
        "neither name": "BAD_ARGUMENT bias",
        "short, by number": "TOO_SMALL operand0",
        "not for storage": "BAD_ARGUMENT a",
        "misaligned": "MISALIGNED a",
        "short": "TOO_SMALL d",
        "shared": "OVERLAP d",
        "unknown scalar": "BAD_ARGUMENT alpha",
    }


@pytest.mark.slow
def test_the_page_checks_grouped_products(tmp_path):
    GroupedExport(tmp_path / "layer", F32, target="wgsl")
    offsets, experts = np.array([3, 9, 20]), random_packed("mxfp4", (3, 40, 64))
    Export(tmp_path / "quantised", normal((20, 64)), experts.T, offsets=offsets, target="wgsl")
    Export(tmp_path / "gradient", normal((20, 12)).T, normal((20, 8)), offsets=offsets, target="wgsl")
    spoilt(tmp_path / "layer", "other_rows", '"a_last_line": 8', '"a_last_line": 7')
    report = browse(tmp_path, {"pages": ["layer", "quantised", "gradient", "other_rows"]})
    assert [each["result"] for each in report.values()] == ["passed", "passed", "passed", "failed"], report


@pytest.mark.slow
def test_the_page_checks_and_times_a_product_with_its_weights(tmp_path):
    fused = {"epilogue": lambda x, bias: tw.silu(x + bias), "operands": (normal(70),)}
    Export(tmp_path / "int4", normal((2, 600)), random_packed("int4", (70, 600)).T, target="wgsl", min_m=1, **fused)
    Export(tmp_path / "left", random_packed("Q4_K", (2, 40, 256)), normal((256, 1), F16), target="wgsl")
    for name in ("changed", "cut", "missing"):
        shutil.copytree(tmp_path / "int4", tmp_path / name)
    words = np.fromfile(tmp_path / "int4" / "matmul_b.bin", np.uint32)
    words[:-1].tofile(tmp_path / "cut" / "matmul_b.bin")
    words[100] ^= 1  # One weight, by one step.
    words.tofile(tmp_path / "changed" / "matmul_b.bin")
    (tmp_path / "missing" / "matmul_b.bin").unlink()
    report = browse(tmp_path, {"pages": ["int4", "left", "changed", "cut", "missing"]})

    for page in ("int4", "left"):
        assert report[page]["result"] == "passed" and "GB/s of weights" in report[page]["speed"], report[page]
    assert "d[0,4] is" in report["changed"]["check"]
    assert f"matmul_b.bin has {words.nbytes - 4} bytes" in report["cut"]["check"]
    assert "matmul_b.bin cannot be loaded" in report["missing"]["check"]


def test_a_written_kernel_and_a_bundles_page(tmp_path):
    stamp_kernel().export(tmp_path / "alone", "wgsl")
    quick = {"target": "wgsl", "schedule": tw.schedules.Direct(m0=1, n0=1, k0=1)}
    first, second = (Export(None, *operand_pair(m, 5, 8), **quick) for m in (3, 4))
    bundle(tmp_path / "both", "wgsl", {"first": first, "stamp": stamp_kernel(), "second": second}, name="matmul")
    written = {"folder": "alone", "call": STAMP_CALL, "table": STAMP_TABLE.tolist(), "bytes": STAMPS.nbytes}
    report = browse(tmp_path, {"pages": ["alone", "both"], "written": written})

    assert (report["alone"]["result"], report["both"]["result"]) == ("unchecked", "passed")
    assert re.match(r"Passed: 35 elements .* stamp compiles", report["both"]["check"])
    assert report["written"]["out"] == STAMPS.ravel().tolist()
    assert report["written"]["refusals"] == {
        "no grid": "WRONG_SHAPE blocks",
        "too high": "WRONG_SHAPE blocks",
        "four axes": "WRONG_SHAPE blocks",
        "ragged": "WRONG_SHAPE N",
        "narrow": "WRONG_SHAPE N",
        "no scalar": "BAD_ARGUMENT gain",
        "negative": "BAD_ARGUMENT m",
        "misspelt": "BAD_ARGUMENT gian",
        "misaligned": "MISALIGNED out",
        "past the end": "TOO_SMALL out",
        "too large to bind": "UNSUPPORTED_DEVICE out",
        "shared": "OVERLAP parameter2",
    }


@pytest.mark.slow
def test_the_page_checks_reductions(tmp_path, monkeypatch):
    quick = {"target": "wgsl", "schedule": tw.schedules.Direct(m0=1, n0=2, k0=1)}
    monkeypatch.setattr(self_check, "_MAX_REDUCED", 100)  # So that lines are evaluated in pieces.
    Export(tmp_path / "rows", *operand_pair(8, 70, 20), epilogue=by_rows, operands=(normal(70),), min_m=5, **quick)
    a, b = integers((2, 9, 8)), integers((2, 8, 11))
    Export(tmp_path / "columns", a, b, epilogue=lambda x: across_rows(x)[:2], **quick)
    Export(tmp_path / "totals", a, b, epilogue=lambda x: across_rows(x)[2:], **quick)
    nearest = {"epilogue": lambda x: tw.argmin(x * 0.5, -1)}
    Export(tmp_path / "nearest", *operand_pair(9, 11, 40), **quick | nearest)
    spoilt(tmp_path / "nearest", "farthest", "args.scalar0", "(-args.scalar0)")
    monkeypatch.setattr(self_check, "_LONGEST_LINE", 10)
    Export(tmp_path / "long", *operand_pair(9, 11, 40), **quick | nearest)
    right = ["rows", "columns", "totals", "nearest"]
    report = browse(tmp_path, {"pages": [*right, "farthest", "long"]})

    assert [report[page]["result"] for page in right] == ["passed"] * 4, report
    assert re.search(r"d\[\d,0\] is \d+, but should be \d+$", report["farthest"]["check"])
    assert (report["long"]["result"], report["long"]["check"][:11]) == ("unchecked", "Not checked")


def test_the_page_samples_every_edge_and_skips_what_wgsl_leaves_undefined(tmp_path):
    quick = {"target": "wgsl", "schedule": tw.schedules.Direct(m0=1, n0=1, k0=1)}
    Export(tmp_path / "wide", *operand_pair(300, 701, 8, BF16), **quick)
    for name, axis in (("no_last_row", "m"), ("no_last_column", "n")):
        spoilt(tmp_path / "wide", name, "valueAt(argument, m);", f'valueAt(argument, m) - (name === "{axis}");')
    Export(tmp_path / "periodic", *operand_pair(1, 2, 140_000), **quick)  # The page's data repeats along so long a K.
    domains = {"epilogue": lambda x: (tw.log(x), tw.where(x > 0, tw.sqrt(x), -np.inf), tw.cast(x * 500, "e4m3"))}
    Export(tmp_path / "domains", *operand_pair(20, 30, 9), **quick | domains)
    right, wrong = ["wide", "periodic", "domains"], ["no_last_row", "no_last_column"]
    report = browse(tmp_path, {"pages": right + wrong})

    assert [report[page]["result"] for page in right] == ["passed"] * 3, report
    assert "d[299,0] is 0x7b7b, but should be" in report["no_last_row"]["check"]
    assert "d[0,700] is 0x7b7b, but should be" in report["no_last_column"]["check"]
    checked = int(re.search(r"[\d,]+", report["domains"]["check"])[0].replace(",", ""))
    assert 2 * 600 < checked < 3 * 600
