"""Version 1 of the manifest, read as docs/export.md tells an outside program to read it.

manifest_v1.json was written by the first release, and must never be written again.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from exports import Export, across_rows
from support import BF16, integers, normal, operand_pair

import tilewright as tw

STORED = json.loads((Path(__file__).parents[1] / "manifest_v1.json").read_text())
SIZES = {"u8": 1, "u16": 2, "bf16": 2, "f32": 4}
INTERFACE = ("format", "version", "name", "target", "sums", "precision", "shape", "arrays", "scalars")


def export(folder, target="sm_90", **same):
    """The stored product. Its B is not aligned, so matrix cores need a copy in the workspace."""
    fused = {"epilogue": lambda x, bias: tw.relu(x + bias), "operands": (normal(60, BF16),), "alpha": 0.5}
    Export(folder, *operand_pair(24, 60, 128, BF16), c=normal((24, 60), BF16), target=target, min_m=17, **fused | same)
    return json.loads((folder / "manifest.json").read_text())


def at(value, m):
    if isinstance(value, int):
        return value
    return next(base + per_m * m for last_m, base, per_m in value["pieces"] if last_m >= m)


def span(extents, strides, dtype):
    return (1 + int(np.dot(np.subtract(extents, 1), strides))) * SIZES[dtype]


def assert_means_what_the_manual_says(manifest):
    shape, arrays = manifest["shape"], {each["name"]: each for each in manifest["arrays"]}
    scalars = {each["name"]: each["dtype"] for each in manifest["scalars"]}
    for m in range(shape["min_m"], shape["m"] + 1):
        sizes, touched = {"workspace": manifest["workspace"]["bytes"]}, {}
        for name, array in arrays.items():
            extents = shape["batch"] + [(shape | {"m": m})[axis] for axis in array["axes"]]
            sizes[name] = at(array["bytes"], m)
            assert sizes[name] == span(extents, array["strides"], array["dtype"])
        for launch in manifest["programs"][at(manifest["program"], m)]:
            kernel, spread = manifest["kernels"][launch["kernel"]], "layers" if "layers" in launch else "workers"
            assert kernel["file"] in manifest["files"] and (spread == "workers") == (manifest["target"] == "cpu")
            blocks = at(launch["blocks"], m)
            assert blocks > 0 and blocks % kernel["cluster"] == 0 and at(launch[spread], m) > 0
            assert list(launch["arguments"]) == [each["name"] for each in kernel["parameters"]]
            for parameter, argument in zip(kernel["parameters"], launch["arguments"].values(), strict=True):
                if parameter["kind"] == "value":
                    if isinstance(argument, dict) and "scalar" in argument:
                        assert scalars[argument["scalar"]] == parameter["dtype"]
                    else:
                        assert isinstance(at(argument, m), int)
                    continue
                name, offset = argument["array"], at(argument["offset"], m)
                first, end = (at(each, m) for each in argument["reach"])
                assert 0 <= offset + first < offset + end <= sizes[name]
                touched[name] = touched.get(name, False) or parameter.get("written", False)
                if parameter["kind"] == "tensor_map":
                    extents, strides = ([at(each, m) for each in argument[key]] for key in ("extents", "strides"))
                    assert len(extents) == len(parameter["box"]) and strides[0] == 1
                    assert span(extents, strides, parameter["dtype"]) <= end
        assert {name: touched[name] for name in arrays} == {name: x["access"] == "write" for name, x in arrays.items()}


def members(tree, path=""):
    """The path to every member. The names of a kernel's parameters, and which values vary, are free."""
    if isinstance(tree, list):
        return {found for each in tree for found in members(each, path)}
    if not isinstance(tree, dict) or "pieces" in tree:
        return {path}
    free = path.endswith("arguments")
    return {found for key, each in tree.items() for found in members(each, f"{path}.{'*' if free else key}")}


def test_reduced_results_need_version_3(tmp_path):
    a, b = integers((2, 9, 8)), integers((2, 8, 11))
    manifest = Export(tmp_path / "reduced", a, b, epilogue=across_rows, target="gfx942").manifest
    keys = ("name", "dtype", "reduces", "ranks", "strides", "bytes")
    assert manifest["version"] == 3
    assert [tuple(map(each.get, keys)) for each in manifest["arrays"][2:]] == [
        ("d0", "f32", None, None, [99, 11, 1], 792),
        ("d1", "f32", ["m"], 2, [22, 11, 1], 176),
        ("d2", "i64", ["m"], 2, [22, 11, 1], 352),
        ("d3", "i64", ["batch", "m", "n"], 1, [0, 0, 0], 8),
        ("d4", "f32", ["m", "n"], 1, [1, 0, 0], 8),
    ]
    readme = (tmp_path / "reduced" / "README.md").read_text()
    assert "i64[batch0, 2, n] with strides (22, 11, 1)" in readme and "f32[batch0]: 8 bytes" in readme


def test_indices_alone_need_no_new_version(tmp_path):
    manifest = Export(tmp_path, *operand_pair(), epilogue=lambda x: x + tw.row_index(x), target="wgsl").manifest
    assert (manifest["version"], [each["name"] for each in manifest["arrays"]]) == (1, ["a", "b", "d"])
    assert_means_what_the_manual_says(manifest)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [(lambda x: (x, x.sum(0)), "d1 is reduced along it"), (tw.max, "d is reduced"), (tw.row_index, "tw.row_index")],
)
def test_m_cannot_vary_unless_rows_are_independent(epilogue, message, tmp_path):
    with pytest.raises(ValueError, match=f"min_m: M cannot vary, because .*{message}"):
        Export(tmp_path, *operand_pair(), epilogue=epilogue, target="wgsl", min_m=2)


def test_the_first_release_wrote_what_the_manual_says():
    assert_means_what_the_manual_says(STORED)


def test_this_release_keeps_every_member(tmp_path):
    manifest = export(tmp_path, schedule="hopper")
    assert_means_what_the_manual_says(manifest)
    assert members(STORED) <= members(manifest)
    for key in INTERFACE:
        if isinstance(STORED[key], list):
            assert all(old.items() <= new.items() for old, new in zip(STORED[key], manifest[key], strict=True))
        else:
            assert STORED[key] == manifest[key]


@pytest.mark.parametrize(
    ("target", "needs"),
    [
        ("cpu:aarch64", {"triple", "features"}),
        ("gfx942", {"architecture", "shared_bytes"}),
        ("opencl", {"threads", "shared_bytes", "f64", "device"}),
        ("wgsl", {"limits"}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_other_targets(target, needs, tmp_path):
    manifest = export(tmp_path, target)
    assert_means_what_the_manual_says(manifest)
    assert needs <= set(manifest["needs"])
    assert ("bytes_per_thread" in manifest["workspace"]) == (manifest["target"] == "cpu")
