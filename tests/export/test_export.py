"""What every export shares: the command, the manifest, and the care taken of the folder."""

import functools
import json
import random
import re
import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest
from exports import tool
from support import F16, F32, I8, integers, operand_pair, pretending

import tilewright as tw
from tilewright.export.names import is_usable
from tilewright.export.piecewise import fit, value_at
from tilewright.export.targets import TARGETS, AbsentDevice, named_target

A, B = operand_pair()
FILE_SIZE_LIMIT = """
import resource, sys
from pathlib import Path
from tilewright.export.folder import write_files
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
write_files(Path(sys.argv[1]), {"old": "new", "small": "new", "large": "new" * 100}, force=True)
"""


def contents(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def plan():
    return tw.plan(A, B, device="emulator:sm_80", schedule="direct")


@pytest.mark.parametrize("target", [each for each in TARGETS if not each.startswith("cpu:")])
def test_the_command_writes_the_files_that_its_manifest_lists(target, run, tmp_path):
    text = "relu(acc * private_gain + bias)  # private </script> */"
    line = (
        f"export --target {target} --shape 4x24x40 --dtype f16 --layout nt --out-dtype f32 --batch 3 -o out --name mm"
    )
    status, output, _ = run(f"{line} --operand private_gain=0.1 --operand bias=row --json", "--epilogue", text)
    manifest = json.loads(output)
    assert status == 0 and manifest == json.loads((tmp_path / "out" / "manifest.json").read_text())
    files = contents(tmp_path / "out")
    assert sorted(files) == sorted(manifest["files"]) and all(each["file"] in files for each in manifest["kernels"])
    assert not [name for name, content in files.items() if b"private_" in content or b"private <" in content]

    assert (manifest["format"], manifest["version"], manifest["name"]) == ("tilewright-export", 1, "mm")
    assert manifest["computes"] == ["d = relu(((a @ b) * scalar0) + bias)"]
    assert manifest["shape"] == {"batch": [3], "min_m": 4, "m": 4, "n": 24, "k": 40}
    assert manifest["scalars"] == [{"name": "scalar0", "dtype": "f32", "value": 0.1}]
    assert [(each["name"], each["dtype"], each["strides"], each["bytes"]) for each in manifest["arrays"]] == [
        ("a", "f16", [160, 40, 1], 960),
        ("b", "f16", [960, 1, 40], 5760),
        ("operand0", "f16", [0, 0, 1], 48),
        ("d", "f32", [96, 24, 1], 1152),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--target metal", "--target: expected one of wgsl"),
        ("--dtype f64", "wgsl does not have"),
        ("--shape 0x8x8", "no kernel to export"),
        ("--name ../up", "name must be a letter"),
        ("--shape 8x8x8 --shape 9x8x8", "an export has one --shape"),
        ("--name 2d", "name must be a letter"),
        ("--min-m 9", "min_m must be from 1 to M"),
        ("--min-m 1 --shape 20000x8x8", "min_m must be from 3617"),
        ("--min-m 1 --layout tn", "a is stored by columns"),
        ("--min-m 1 --batch 2", "cannot vary in a batch"),
        ("--schedule hopper", "is not one for wgsl"),
        ("--shape 8x4294967300x8", "reaches only"),
        ("--epilogue open(acc)", "is not allowed"),
        ("--dtype i8 --epilogue acc+9999999999", "does not fit in 32 bits"),
        ("-o a.npy", "is not a folder"),
        ("-o a.npy/inner", "cannot be written"),
    ],
)
def test_a_refusal_leaves_nothing(options, cause, run, tmp_path):
    before = contents(tmp_path)
    usual = {"--target": "wgsl", "--shape": "8x8x8", "-o": "new/folder"}
    others = " ".join(f"{name} {value}" for name, value in usual.items() if name not in options.split())
    status, output, errors = run(f"export {others} {options}")
    assert (status, output) == (2, "") and cause in errors and errors.count("\n") == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("layout", ["nt", "tn"])
def test_transposed_operands_need_no_copy(layout, run):
    line = f"export --target sm_90 --shape 256x256x128 --dtype bf16 --layout {layout} --schedule hopper -o out --json"
    manifest = json.loads(run(line).output)
    assert [each["alignment"] for each in manifest["arrays"]] == [16] * 3
    assert (len(manifest["kernels"]), manifest["workspace"]["bytes"]) == (1, 0)


def test_a_shape_far_larger_than_memory_can_be_exported(run):
    manifest = json.loads(run("export --target sm_90 --shape 1048576x1048576x65536 --dtype bf16 -o out --json").output)
    assert manifest["arrays"][-1]["bytes"] == 2**41


def test_the_command_takes_mixed_types(run):
    manifest = json.loads(run("export --target sm_80 --shape 1x64x64 --dtype bf16xi8 -o out --json").output)
    assert [each["dtype"] for each in manifest["arrays"]] == ["bf16", "i8", "bf16"]


@pytest.mark.parametrize("target", ["wgsl", "opencl", "sm_90", "gfx942"])
def test_a_plan_for_another_target_is_what_that_target_would_plan(target, tmp_path):
    a, b = integers((2, 40), F16), tw.pack(integers((24, 40), I8)).T
    same = {"epilogue": lambda x, bias: (x * 0.5 + bias, x.argmax(-1)), "operands": (integers(24),)}
    tw.plan(a, b, device="emulator:sm_80", **same).export(tmp_path / "again", target)
    tw.plan(a, b, device=AbsentDevice(target, named_target(target)), **same).export(tmp_path / "own")
    assert contents(tmp_path / "again") == contents(tmp_path / "own")


def test_another_target_gets_the_planned_strides_and_scalars_and_no_array_is_kept(tmp_path):
    gain, a, outs = [0.5], integers((4, 16)), (np.empty((8, 4), F32).T, np.empty((4, 12), F16)[:, :8])
    plan = tw.plan(a[:, :10], integers((10, 8)), epilogue=lambda x: (x * gain[0], x), out=outs)
    gain[0], kept = 2.0, weakref.ref(a)
    del a
    manifest = plan.export(tmp_path, target="opencl")
    assert [each["strides"] for each in manifest["arrays"]] == [[16, 1], [8, 1], [1, 4], [12, 1]]
    assert manifest["scalars"][0]["value"] == 0.5 and kept() is None


@pytest.mark.parametrize(
    ("target", "error", "cause"),
    [
        ("metal", ValueError, "^target: expected one of wgsl"),
        ("wgsl", TypeError, "a is f64, which wgsl does not have"),
        ("cpu", ValueError, "schedule: 'direct' is not one for"),
    ],
)
def test_a_target_that_cannot_take_the_plan_is_refused(target, error, cause, tmp_path):
    plan = tw.plan(A.astype(np.float64), B, device="emulator:sm_80", schedule="direct")
    with pytest.raises(error, match=cause):
        plan.export(tmp_path / "out", target)
    assert not contents(tmp_path)


def test_a_plan_too_large_to_emulate_is_exported_but_not_run(tmp_path):
    a, b = (tw.to_device(np.zeros(shape, F16), "emulator:sm_90") for shape in ((512, 768), (768, 4096)))
    plan = tw.plan(a, b)
    assert plan.export(tmp_path)["needs"]["architecture"] == "sm_90a"
    with pytest.raises(ValueError, match="too large for emulator:sm_90"):
        plan(a, b)


def test_a_pages_bounds_take_only_a_sample_of_a_huge_product(run, tmp_path):
    assert (
        run("export --target wgsl --shape 16384x16384x4096 --dtype bf16 --epilogue gelu(acc+bias) -o out").status == 0
    )
    assert (tmp_path / "out" / "matmul_reference.js").stat().st_size < 100_000


def test_files_are_replaced_only_when_asked(plan, tmp_path):
    folder, elsewhere = tmp_path / "folder", tmp_path / "elsewhere"
    folder.mkdir()
    for path in (folder / "notes", folder / "README.md", elsewhere):
        path.write_text("mine")
    (folder / "matmul.h").symlink_to(elsewhere)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"matmul\.h, README\.md; .* force=True"):
        plan.export(folder)
    assert contents(tmp_path) == before

    manifest = plan.export(str(folder), force=True)
    assert set(contents(folder)) == {"notes", *manifest["files"]} and "Tilewright" in (folder / "README.md").read_text()
    assert elsewhere.read_text() == (folder / "notes").read_text() == "mine"

    (folder / "matmul.cu").unlink()
    (folder / "matmul.cu").mkdir()
    with pytest.raises(IsADirectoryError):
        plan.export(folder, force=True)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="there is no limit on the size of files")
@pytest.mark.parametrize("folder", [".", "new/deeper"])
def test_a_full_disk_leaves_the_folder_as_it_was(folder, tmp_path):
    (tmp_path / "old").write_text("mine")
    done = subprocess.run([sys.executable, "-B", "-c", FILE_SIZE_LIMIT, tmp_path / folder], capture_output=True)
    assert b"cannot be written: File too large" in done.stderr
    assert contents(tmp_path) == {"old": b"mine"}


def aliases_of(epilogue, count, folder, **same):
    same |= {"epilogue": epilogue, "operands": [integers(37)] * count, "device": "emulator:sm_80", "schedule": "direct"}
    return [
        each.get("alias") for each in tw.plan(A, B, **same).export(folder, force=True)["arrays"] if "origin" in each
    ]


def test_operands_keep_the_epilogues_names(tmp_path):
    same = {"epilogue": lambda x, gain, bias, rowScale: x * gain * rowScale + bias, "c": integers((13, 37))}  # noqa: N803
    plan = tw.plan(A, B, operands=(0.5, integers(37), integers((13, 1))), device="emulator:sm_80", **same)
    manifest = plan.export(tmp_path)
    names = [(each["name"], each.get("alias")) for each in manifest["arrays"][2:5]]
    assert names == [("operand0", None), ("operand1", "bias"), ("operand2", "rowScale")]
    readme = (tmp_path / "README.md").read_text()
    assert "| `bias` | operands[1]; f32[n]: 148 bytes" in readme and "operands[2]; f32[m]: 52 bytes" in readme
    assert aliases_of(lambda x, first, *rest: x + first + rest[0], 2, tmp_path) == ["first", None]
    assert aliases_of(functools.partial(lambda _, x, gate: x * gate, 0), 1, tmp_path) == ["gate"]
    assert aliases_of(lambda x, gate: x * gate, 1, tmp_path, up=B, activation=tw.silu) == [None]
    assert aliases_of(np.add, 1, tmp_path) in ([None], ["x2"])  # It has a signature only in later NumPys.


def test_a_name_that_could_collide_is_not_used(run):
    names = ["b", "m", "new", "var", "errno", "valueOf", "operand0", "mm_input", "size_t", "N", "_x", "β", "stream"]
    options = " ".join(f"--operand {name}=row" for name in names)
    status, output, _ = run(
        f"export --target opencl --shape 2x2x2 -o out --name mm --epilogue acc+{'+'.join(names)} {options}"
    )
    assert status == 0 and all(f"operand{at} is your {name}, whose" in output for at, name in enumerate(names))


def test_no_macro_of_a_wrappers_headers_is_a_usable_name(tmp_path):
    tw.plan(A, B).export(tmp_path)
    macros = re.findall(r"(?m)^#define (\w+)(?: |$)", tool("g++", "-dM", "-E", "matmul.h", cwd=tmp_path))
    assert len(macros) > 500 and not [each for each in macros if is_usable(each, "matmul", ())]


def test_a_negative_stride_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a has a negative stride"):
        tw.plan(A[::-1], B).export(tmp_path / "out")
    assert not contents(tmp_path)


def test_the_manifest_describes_unread_arrays_and_infinities(tmp_path):
    same = {"c": integers((13, 37)), "beta": 0, "epilogue": lambda x: tw.maximum(x, -np.inf)}
    tw.plan(A, B, device="emulator:gfx942", schedule="direct", **same).export(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert [manifest["arrays"][2][key] for key in ("origin", "access", "bytes")] == ["c", "none", 0]
    assert manifest["scalars"][0]["value"] == "-inf"


@pytest.mark.parametrize(("device", "acc"), [("emulator:sm_80", "f16"), ("emulator:gfx942", "f32")])
def test_the_manifest_gives_the_accumulators_real_type(device, acc, tmp_path):
    plan = tw.plan(*operand_pair(dtype=F16), acc_dtype="f16", device=device, schedule="simt")
    assert plan.export(tmp_path)["sums"] == acc


def test_a_webgpu_plan_is_held_to_the_default_limits(webgpu, tmp_path):
    device = pretending(webgpu, device_class="discrete", shared_bytes=64 << 10, max_threads=1024)
    a, b = np.zeros((512, 256), F32), np.zeros((256, 512), F32)
    plan = tw.plan(a, b, device=device, schedule=tw.schedules.Simt(tile_m=128, tile_n=128, tile_k=32))
    assert int(re.search(r"([\d,]+) bytes each", plan.explain())[1].replace(",", "")) > 16 << 10
    for kernel in plan.export(tmp_path)["kernels"]:
        assert kernel["shared_bytes"] <= 16 << 10 and kernel["threads"] <= 256


def test_a_piecewise_function_gives_back_every_value():
    generator = random.Random(0)
    for _ in range(200):
        sizes = sorted(generator.sample(range(1, 80), generator.randint(1, 60)))
        step, scale, base = generator.randint(1, 9), generator.randint(-3, 3), generator.randint(0, 99)
        values = {m: base + scale * (m // step) + (generator.random() < 0.05) for m in sizes}
        function = fit(values)
        assert {m: value_at(function, m) for m in sizes} == values
    assert fit({m: 7 + 3 * m for m in range(2, 50)}) == {"pieces": [[49, 7, 3]]}
