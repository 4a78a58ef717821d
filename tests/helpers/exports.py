"""What the tests of exports share: tools, data laid out as a manifest says, and calls into a built wrapper."""

import ctypes
import os
import re
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import I32, normal

import tilewright as tw
from tilewright.compiler.ir.types import as_dtype
from tilewright.export.piecewise import value_at
from tilewright.export.targets import AbsentDevice, named_target
from tilewright.gemm.epilogue.formula import flattened
from tilewright.runtimes.registry import get_device

CODES = (
    "OK",
    "BAD_ARGUMENT",
    "WRONG_SHAPE",
    "MISALIGNED",
    "TOO_SMALL",
    "OVERLAP",
    "UNSUPPORTED_DEVICE",
    "DRIVER_ERROR",
)
STRICT = ("-Wall", "-Wextra", "-Werror")
GUARD_BYTES, GUARD = 256, 0xEE


def by_rows(acc, bias):
    """An epilogue whose M may vary."""
    return tw.topk(acc + bias, 3), tw.logsumexp(tw.where(tw.column_index(acc) > 1, acc, -np.inf), 1)


def across_rows(acc):
    return acc + tw.row_index(acc), tw.topk(acc, 2, -2, largest=False), acc.argmax(), acc.sum((-2, -1))


def stamp_kernel():
    """Each block stamps a row of four. It has every kind of parameter, and a grid of three axes."""
    w = tw.KernelWriter("stamp", 2)
    out, _, table = w.output("out", "f32"), w.input("unused", "f32"), w.input("float", "f32")
    n, gain, seed = w.scalar("N", "i32"), w.scalar("gain", "f32"), w.scalar("m", "u32")
    (x, y, z), (width, height, _) = w.block_ids, w.block_counts
    last = w.view(table, (1, n), edges=("none", "overlapping"), vector=4).load(0, 100, (1, 4))
    staged = w.shared("staged", "f32", 2)
    w.store(staged, w.thread_id, tw.sum(last) * gain + w.cast(seed >> 30, "f32"))
    w.barrier()
    stamp = [w.cast(x, "f32"), w.cast(y, "f32"), w.cast(z, "f32"), w.load(staged, 1 - w.thread_id)]
    w.store(out, ((z * height + y) * width + x) * 4, stamp, mask=w.thread_id == 0)
    return w.finish()


STAMP_TABLE = np.arange(8, dtype=np.float32)
STAMP_CALL = {"blocks": (4, 3, 2), "N": 8, "gain": 0.5, "m": 2**32 - 1}
STAMPS = np.array([(x, y, z, 14) for z, y, x in np.ndindex(2, 3, 4)], np.float32)


def find(name):
    if (path := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def require_header(header, package):
    probe = f"#if !__has_include(<{header}>)\n#error\n#endif\n"
    if subprocess.run([find("cc"), "-E", "-"], input=probe, text=True, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{package} is not installed")


def tool(name, *arguments, cwd):
    """It must succeed, with no warning."""
    path = find(name)
    if name == "nvcc":  # NVIDIA's wheels keep the libraries where nvcc does not look.
        arguments = (*arguments, f"-L{Path(path).parent.parent / 'lib'}")
    done = subprocess.run([path, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout


def readme_block(folder, language):
    return re.search(rf"```{language}\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]


def readme_command(folder):
    return shlex.split(readme_block(folder, "sh"))


class Export:
    """A product of host arrays, exported from a plan on a device or for a named target; both if it `replans`."""

    def __init__(self, folder, a, b, *, target=None, replans=False, name="matmul", min_m=None, **same):
        self.folder, self.name, self.a, self.b, self.same = folder, name, a, b, same
        absent = {"device": AbsentDevice(target, named_target(target))} if target and not replans else {}
        self.plan = tw.plan(a, b, **same | absent)
        if folder:  # Otherwise it is for a bundle.
            self.describe(self.plan.export(folder, target if replans else None, name=name, min_m=min_m))

    def describe(self, manifest):
        self.manifest, self.shape = manifest, manifest["shape"]
        self.arrays = {each["name"]: each for each in manifest["arrays"]}
        self.results = [name for name, each in self.arrays.items() if each["access"] == "write"]

    def view(self, name, raw, m):
        array, sizes = self.arrays[name], self.shape | {"m": m}
        dtype, shape = as_dtype(array["dtype"], name).numpy, (*sizes["batch"], *map(sizes.get, array["axes"]))
        axes = zip(["batch"] * len(sizes["batch"]) + array["axes"], shape, array["strides"], strict=True)
        reduces, ranks = array.get("reduces", ()), array.get("ranks", 1)
        kept = [(ranks if axis in reduces else x, step) for axis, x, step in axes if axis not in reduces or ranks > 1]
        return as_strided(raw.view(dtype), [x for x, _ in kept], [step * dtype.itemsize for _, step in kept])

    def contents(self, m):
        """The bytes of each array, for the first `m` rows. Results are all guard."""
        given = {"a": self.a, "b": self.b, "gate": self.b, "up": self.same.get("up"), "c": self.same.get("c")}
        given |= {f"operands[{at}]": each for at, each in enumerate(self.same.get("operands", ()))}
        raws = {}
        for name, array in self.arrays.items():
            raws[name] = np.full(value_at(array["bytes"], m), GUARD, np.uint8)
            if "weights" in array:
                raws[name][:] = np.fromfile(self.folder / array["weights"]["file"], np.uint8)
            elif array["access"] == "read":
                values = given[array.get("origin", name)]
                self.view(name, raws[name], m)[...] = values[..., :m, :] if self._has_rows(name, values) else values
        return raws

    def _has_rows(self, name, values):
        return self.arrays[name]["axes"][0] == "m" and values.ndim > 1

    def check(self, raws, m, **changes):
        """Of the results' bytes."""
        same = {key: value for key, value in self.same.items() if key not in ("device", "schedule")} | changes
        if self.same.get("device") == "cuda":  # Its matrix cores have error bounds of their own.
            same["device"] = "cuda"
        same["operands"] = [x[..., :m, :] if np.ndim(x) > 1 else x for x in same.get("operands", ())]
        if same.get("c") is not None:
            same["c"] = same["c"][..., :m, :]
        results = tuple(self.view(name, raws[name], m) for name in self.results)
        a = self.a if isinstance(self.a, tw.Packed) else self.a[..., :m, :]
        return tw.check(results if len(results) > 1 else results[0], a, self.b, **same)


class GroupedExport(Export):
    """A gated layer of three experts, of contiguous arrays, that gathers its rows."""

    def __init__(self, folder, dtype, **options):
        a, gate, up = normal((9, 64), dtype), normal((3, 64, 64), dtype, 1), normal((3, 64, 64), dtype, 2)
        lookups = {"offsets": np.array([7, 7, 18], I32), "rows": np.arange(20, dtype=I32) % 9}
        fused = {"epilogue": lambda x, bias: x + bias, "operands": (normal((3, 1, 64), dtype),)}
        super().__init__(folder, a, gate, up=up, activation=tw.relu, **lookups | fused | options)

    def contents(self, m):
        inputs = self.a, self.b, self.same["up"], *self.same["operands"], self.same["offsets"], self.same["rows"]
        raws = [each.ravel().view(np.uint8) for each in inputs] + [np.full(self.arrays["d"]["bytes"], GUARD, np.uint8)]
        assert [len(each) for each in raws] == [each["bytes"] for each in self.arrays.values()]
        return dict(zip(self.arrays, raws, strict=True))

    def check(self, raws, m):
        return tw.check(raws["d"].view(self.a.dtype).reshape(m, -1), self.a, self.b, **self.same)


def bundle(folder, target, entries, **options):
    """Of written kernels, and of `Export`s that were given no folder. Gives the manifest."""
    plans = {name: each.plan for name, each in entries.items() if isinstance(each, Export)}
    manifest = tw.export_bundle(folder, target, entries | plans, **options)
    for own in (each for each in manifest["entries"] if each["name"] in plans):
        entries[own["name"]].folder, entries[own["name"]].name = folder, f"{manifest['name']}_{own['name']}"
        entries[own["name"]].describe(manifest | own)
    return manifest


class _Status(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_int),
        ("subject", ctypes.c_char_p),
        ("message", ctypes.c_char_p),
        ("error", ctypes.c_int),
    )


def outcome(function, *arguments):
    """A status, as its code's name and its subject."""
    function.restype = _Status
    status = function(*arguments)
    return CODES[status.code], status.subject.decode()


class Caller:
    """Calls `function(arguments)` of a shared library, with the arrays in a device's memory."""

    def __init__(self, export, device, function, threads=0):
        self.export, self.device, self.function = export, get_device(device), function
        workspace = export.manifest["workspace"]
        self.workspace_bytes = workspace["bytes"] + threads * workspace.get("bytes_per_thread", 0)

    def prepare(self, m=None):
        """Gives the arguments: sizes, and for each array its address and its bytes."""
        self.m = m = m or self.export.shape["m"]
        raws = self.export.contents(m) | {"workspace": np.full(self.workspace_bytes, GUARD, np.uint8)}
        self.memory = {name: (self.device.allocate(len(raw) + GUARD_BYTES, 0), len(raw)) for name, raw in raws.items()}
        for name, raw in raws.items():
            self.device.upload(self.memory[name][0].address, np.pad(raw, (0, GUARD_BYTES), constant_values=GUARD), 0)
        places = {name: (memory.address if size else 0, size) for name, (memory, size) in self.memory.items()}
        return {"m": m, "n": self.export.shape["n"], "k": self.export.shape["k"]} | places

    def words(self, address, size):
        return address, size

    def __call__(self, arguments, scalars=None):
        """Every member of the structure is a 64-bit word."""
        words = [
            word for each in arguments.values() for word in (self.words(*each) if type(each) is tuple else (each,))
        ]
        words.append(0 if scalars is None else scalars.ctypes.data)
        return self.function((ctypes.c_int64 * len(words))(*words))

    def download(self):
        raws = {}
        for name, (memory, size) in self.memory.items():
            self.device.download(whole := np.empty(size + GUARD_BYTES, np.uint8), memory.address, 0)
            assert (whole[size:] == GUARD).all(), f"it wrote beyond {name}"
            raws[name] = whole[:size]
        return raws

    def assert_right(self, m=None):
        assert self(self.prepare(m)) == ("OK", "")
        report = self.export.check(raws := self.download(), self.m)
        assert report.ok, report
        return raws

    def assert_same_as_the_plan(self):
        raws, export = self.assert_right(), self.export
        extras = [export.same.get("up")] * ("up" in export.same) + list(export.same.get("operands", ()))
        expected = export.plan(export.a, export.b, *extras, c=export.same.get("c"))
        for name, each in zip(export.results, flattened(expected), strict=True):
            assert export.view(name, raws[name], self.m).tobytes() == each.tobytes()

    def assert_refuses_bad_calls(self):
        good = self.prepare()
        (a, a_bytes), (d, d_bytes), (workspace, workspace_bytes) = good["a"], good["d"], good["workspace"]
        assert workspace_bytes and d_bytes <= a_bytes
        bad_calls = [
            ({"m": good["m"] + 1}, "WRONG_SHAPE", "m"),
            ({"m": self.export.shape["min_m"] - 1}, "WRONG_SHAPE", "m"),
            ({"n": good["n"] - 1}, "WRONG_SHAPE", "n"),
            ({"k": good["k"] + 2**32}, "WRONG_SHAPE", "k"),
            ({"b": (0, good["b"][1])}, "BAD_ARGUMENT", "b"),
            ({"workspace": (0, workspace_bytes)}, "BAD_ARGUMENT", "workspace"),
            ({"a": (a + self.export.arrays["a"]["alignment"] // 2, a_bytes)}, "MISALIGNED", "a"),
            ({"d": self.shortened(d, d_bytes)}, "TOO_SMALL", "d"),
            ({"workspace": self.shortened(workspace, workspace_bytes)}, "TOO_SMALL", "workspace"),
            ({"d": (a, d_bytes)}, "OVERLAP", "d"),
            ({"d": (a + 16, d_bytes)}, "OVERLAP", "d"),
            ({"d": (workspace, d_bytes)}, "OVERLAP", "workspace"),
        ]
        assert [self(good | change) for change, *_ in bad_calls] == [each[1:] for each in bad_calls]
        assert self.function(None) == ("BAD_ARGUMENT", "arguments")
        assert (self.download()["d"] == GUARD).all()

    def shortened(self, address, size):
        return address, size - 1


def assert_stamps(device, function, words=lambda *array: array, workspace_bytes=0, launches=True):
    """Calls an export of `stamp_kernel` through `function(arguments)`, wrongly and then, if it `launches`, rightly."""
    device, arrays = get_device(device), {}
    contents = {"out": STAMPS * 0, "parameter2": STAMP_TABLE, "workspace": np.zeros(workspace_bytes + 16, np.uint8)}
    memory = {name: device.allocate(each.nbytes, 0) for name, each in contents.items()}
    for name, each in contents.items():
        device.upload(memory[name].address, each, 0)
        arrays[name] = memory[name].address, each.nbytes

    def call(**changes):
        given = STAMP_CALL | arrays | {"unused": (0, 0)} | changes
        places = [word for name in ("out", "unused", "parameter2", "workspace") for word in words(*given[name])]
        return function(struct.pack("3qifI8Q", *given["blocks"], given["N"], given["gain"], given["m"], *places))

    bad_calls = [
        ({"blocks": (4, 3, 0)}, "WRONG_SHAPE", "blocks"),
        ({"blocks": (2**31, 1, 1)}, "WRONG_SHAPE", "blocks"),
        ({"blocks": (2**15, 2**16, 1)}, "WRONG_SHAPE", "blocks"),
        ({"N": 6}, "WRONG_SHAPE", "N"),
        ({"N": 0}, "WRONG_SHAPE", "N"),
        ({"out": (0, 0)}, "BAD_ARGUMENT", "out"),
        ({"out": (arrays["out"][0] + 2, 16)}, "MISALIGNED", "out"),
        ({"parameter2": arrays["out"]}, "OVERLAP", "parameter2"),
    ]
    assert [call(**change) for change, *_ in bad_calls] == [each[1:] for each in bad_calls]
    if launches:
        assert call() == ("OK", "")
        device.download(found := np.empty_like(STAMPS), memory["out"].address, 0)
        assert np.array_equal(found, STAMPS)


def run_the_readmes(exports, folder, prelude, build):
    """One C program makes each README's call, on files. `prelude` defines Array, load, save and what a call needs."""
    program = ["#include <stdio.h>", "#include <stdlib.h>", *(f'#include "{each.name}.h"' for each in exports)]
    program += [Path(__file__).with_name("export_program.h").read_text(), prelude, "int main(void) {", "start();"]
    for export in exports:
        name, raws, workspace = export.name, export.contents(export.shape["m"]), export.manifest["workspace"]
        raws["workspace"] = np.zeros(workspace["bytes"] + 8 * workspace.get("bytes_per_thread", 0) + 1, np.uint8)
        program.append("{")
        for own, raw in raws.items():
            array = export.arrays.get(own, {}).get("alias", own)
            raw.tofile(folder / f"{name}_{array}")
            program.append(f'size_t {array}_bytes = {len(raw)}; Array {array} = load("{name}_{array}", {array}_bytes);')
        program += [readme_block(export.folder, "c"), "if (status.code) return 1;"]
        program += [*(f'save("{name}_{each}", {each}, {each}_bytes);' for each in export.results), "}"]
    (folder / "main.c").write_text("\n".join([*program, "return 0;", "}", ""]))
    build(*(f"-I{each.folder}" for each in exports), "main.c", "-o", "main")
    tool(str(folder / "main"), cwd=folder)
    for export in exports:
        raws = {each: np.fromfile(folder / f"{export.name}_{each}", np.uint8) for each in export.results}
        report = export.check(raws, export.shape["m"])
        assert report.ok, report
