"""An exported CPU kernel, from a C program and as a shared library."""

import ctypes
import platform
import re
import shutil
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from exports import (
    STRICT,
    Caller,
    Export,
    GroupedExport,
    across_rows,
    assert_stamps,
    by_rows,
    outcome,
    readme_block,
    run_the_readmes,
    stamp_kernel,
    tool,
)
from quantised import random_packed
from support import BF16, F16, F32, F64, I8, integers, normal, operand_pair

import tilewright as tw
from tilewright.runtimes.cpu.host import host_features

PRELUDE = """
typedef void* Array;
static void start(void) {}
#define load read_file
#define save write_file
"""
WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
POOL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, WORK, ctypes.c_void_p)
BASELINE = "cpu:x86-64-v2" if platform.machine() == "x86_64" else "cpu:aarch64"
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86 code")


class Threads(ctypes.Structure):
    _fields_ = (("count", ctypes.c_int), ("run", POOL), ("pool", ctypes.c_void_p))


def library(folder):
    """A shared one, which only position-independent code can join; and from C++."""
    parameters = "const matmul_arguments* x, const matmul_threads* threads"
    source = f'#include "matmul.h"\nextern "C" matmul_status run({parameters}) {{ return matmul_run(x, threads); }}\n'
    (folder / "library.cpp").write_text(source)
    options = ["-shared", "-fPIC", "-pthread", "-Wl,-z,text,-z,defs", "-fno-exceptions"]
    tool("g++", *STRICT, *options, "library.cpp", "matmul.o", "-lm", "-o", "library.so", cwd=folder)
    return ctypes.CDLL(folder / "library.so")


def caller(export, threads=3, pool=()):
    run, given = library(export.folder).run, Threads(threads, *pool)
    return Caller(export, "cpu", lambda arguments: outcome(run, arguments, ctypes.byref(given)), max(threads, 1))


def test_a_grouped_product_serves_any_routing(tmp_path):
    export = GroupedExport(tmp_path, F32, target=BASELINE, replans=True)
    assert (export.manifest["version"], export.manifest["groups_cut"]) == (6, "m")
    readme = (tmp_path / "README.md").read_text()
    assert all(x in readme for x in ("m cut into 3 groups", "f32[9, k]", "f32[groups, n]", "i32[m], which row"))
    call = caller(export)
    for export.same["offsets"][:] in ([7, 7, 18], [0, 20, 20]):
        call.assert_right()
    with pytest.raises(ValueError, match="M cannot vary in a grouped product"):
        export.plan.export(tmp_path / "ranged", min_m=1)


def test_a_written_kernel(tmp_path):
    manifest = stamp_kernel().export(tmp_path, BASELINE, name="matmul")
    run, workspace = library(tmp_path).run, manifest["workspace"]
    size = workspace["bytes"] + 3 * workspace["bytes_per_thread"]
    assert_stamps("cpu", lambda arguments: outcome(run, arguments, ctypes.byref(Threads(3))), workspace_bytes=size)


def test_a_written_kernel_takes_threads_only_while_its_blocks_are_long(tmp_path):
    w = tw.KernelWriter("matmul", 1)
    steps, total = w.scalar("steps", "i64"), w.variable("total", 0.0)
    with w.loop("step", 0, w.cast(steps, "i32")):
        w.assign(total, total + 1)
    w.store(w.output("out", "f32"), w.block_id, total)
    w.finish().export(tmp_path, BASELINE)
    run, counts, out, workspace = library(tmp_path).run, [], np.zeros(8, F32), np.zeros(64, np.uint8)

    @POOL
    def backwards(_, workers, work, job):
        counts.append(workers)
        for worker in reversed(range(workers)):
            work(job, worker)

    # A busy machine can only make blocks seem longer, and two never repay threads once one has been tried.
    for blocks, steps, expected in ((2, 1, []), (8, 1 << 20, [4])):
        arguments = struct.pack("6q", blocks, steps, out.ctypes.data, out.nbytes, workspace.ctypes.data, 64)
        assert outcome(run, arguments, ctypes.byref(Threads(4, backwards))) == ("OK", "")
        assert counts == expected and (out[:blocks] == steps).all()


def test_weights_come_from_their_file_at_any_m(tmp_path):
    gate, up = (random_packed("act_order", (45, 160), seed=seed).T for seed in range(2))
    call = caller(Export(tmp_path, normal((4, 160)), gate, up=up, activation=tw.silu, min_m=2))
    for m in (2, 3, 4):
        call.assert_right(m)
    good = call.prepare()
    assert call(good | {"up": call.shortened(*good["up"])}) == ("TOO_SMALL", "up")


def test_reductions_of_rows_at_any_m(tmp_path):
    call = caller(Export(tmp_path, *operand_pair(8, 70, 20), epilogue=by_rows, operands=(normal(70),), min_m=3))
    call.assert_same_as_the_plan()
    for m in (3, 4, 7):
        call.assert_right(m)
    good = call.prepare()
    assert call(good | {"d1": call.shortened(*good["d1"])}) == ("TOO_SMALL", "d1")
    assert call(good | {"d2": good["d0"]}) == ("OVERLAP", "d2")


def test_reductions_across_rows_and_a_batch(tmp_path):
    caller(Export(tmp_path, normal((2, 21, 9)), normal((2, 9, 30)), epilogue=across_rows)).assert_same_as_the_plan()


def test_two_exports_in_one_c_program(tmp_path):
    fused = {"epilogue": lambda x, bias: tw.gelu(x * 0.125 + bias), "operands": (normal(301),)}
    exports = [
        Export(tmp_path / "one", normal((150, 270)), normal((301, 270)).T, name="first", **fused),
        Export(tmp_path / "two", normal((140, 200)), normal((310, 200)).T, name="second", **fused | {"operands": (1,)}),
    ]
    objects = ["one/first.o", "two/second.o", "-lm"]

    def build(*arguments):
        tool("cc", "-std=c99", "-pedantic", *STRICT, "-O2", "-pthread", *arguments, *objects, cwd=tmp_path)

    run_the_readmes(exports, tmp_path, PRELUDE, build)


@pytest.mark.parametrize(
    "product",
    [
        lambda: (*operand_pair(67, 45, 130, I8), {}),
        lambda: (normal((3, 40, 33), F64), normal((3, 33, 21), F64), {"alpha": 0.1}),
        lambda: (
            normal((2, 70), BF16),
            normal((70, 90), BF16),
            {"up": normal((70, 90), BF16, 1), "activation": tw.silu},
        ),
        lambda: (*operand_pair(9, 17, 0), {"c": normal((9, 17)), "beta": -np.inf}),
        lambda: (normal((5, 300)), random_packed("int4", (70, 300)).T, {"precision": "int8"}),
        lambda: (random_packed("Q4_K", (2, 40, 256)), normal((256, 3), BF16), {}),
        lambda: (normal((5, 70), BF16), tw.pack(normal((2, 45, 70), BF16)).T, {}),
    ],
    ids=["i8", "batched f64", "gated", "empty K", "int4", "a stack of Q4_K on the left", "tw.pack"],
)
def test_it_gives_the_plans_bits(product, tmp_path):
    a, b, same = product()
    caller(Export(tmp_path, a, b, **same)).assert_same_as_the_plan()


@pytest.mark.parametrize("pack", [tw.pack, lambda w: tw.quantize(w, "int4", 32)], ids=["tw.pack", "int4"])
def test_a_gpus_plan_is_planned_again_with_its_weights(pack, tmp_path):
    weights = tw.to_device(pack(normal((45, 96))), "emulator:sm_80")
    same = {"epilogue": lambda x, bias: x * 0.5 + bias, "operands": (normal(45),)}
    export = Export(tmp_path, normal((3, 96)), weights.T, target=BASELINE, replans=True, **same)
    export.b = tw.to_device(weights, "cpu").T
    caller(export).assert_right()


def test_several_launches_and_a_workspace(tmp_path):
    export = Export(tmp_path, *operand_pair(2, 16, 200_000), target=BASELINE)
    assert len(export.manifest["programs"][0]) > 1
    caller(export).assert_right()


@pytest.mark.slow
def test_every_m_of_a_range(tmp_path):
    a, b = operand_pair(37, 50, 45)
    same = {"epilogue": lambda x, scale: x * scale, "operands": (integers((37, 1)),)}
    call = caller(Export(tmp_path, a, b, min_m=1, **same))
    assert len(call.export.manifest["programs"]) > 1
    for m in range(1, 38):
        call.assert_right(m)


def test_a_padded_result_stored_by_columns(tmp_path):
    (a, b), out = operand_pair(20, 30, 11), np.empty((30, 24), F32).T[:20]
    export = Export(tmp_path, a, b, out=out)
    del export.same["out"]
    assert (export.shape["m"], export.arrays["d"]["strides"]) == (20, [1, 24])
    caller(export).assert_right()


def test_the_wrapper_refuses_bad_calls_and_takes_scalars_and_a_result_in_place(tmp_path):
    a, b = operand_pair(20, 30, 40)
    export = Export(tmp_path, a, b, c=integers((20, 30)), alpha=0.5, beta=3)
    call = caller(export)
    call.assert_refuses_bad_calls()

    arguments = call.prepare()
    c, size = arguments["operand0"]
    assert call(arguments | {"d": (c + 4, size)}) == ("OVERLAP", "d")
    assert call(arguments | {"d": (c, size)}, np.array([2, -1], F32)) == ("OK", "")
    result = {"d": call.download()["operand0"]}
    assert export.check(result, 20, alpha=2, beta=-1).ok
    assert not export.check(result, 20).ok


def test_an_operands_two_names_are_one_member(tmp_path):
    export = Export(tmp_path, *operand_pair(), epilogue=lambda x, bias: x + bias, operands=(normal(37),))
    uses = "matmul_arguments old = {.operand0 = {0, 1}}, own = {.bias = {0, 2}};"
    (tmp_path / "main.c").write_text(f'#include "matmul.h"\n{uses}\nint main(void) {{ return old.bias.bytes != 1; }}\n')
    tool("cc", "-std=c99", "-pedantic", *STRICT, "-pthread", "main.c", "matmul.o", "-lm", "-o", "main", cwd=tmp_path)
    tool(str(tmp_path / "main"), cwd=tmp_path)
    call = caller(export)
    assert call(call.prepare() | {"operand0": (0, 0)}) == ("BAD_ARGUMENT", "bias")


def test_a_pool_of_the_callers_own(tmp_path):
    counts = []

    @POOL
    def run(_, workers, work, job):
        counts.append(workers)
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(lambda worker: work(job, worker), range(workers)))

    call = caller(Export(tmp_path, normal((260, 250), F16), normal((250, 270), F16), target=BASELINE), 4, [run])
    call.assert_right()
    assert max(counts) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_threads_persist_are_shared_and_end_in_a_program_that_cmake_builds(tmp_path):
    for name in ("matmul", "other"):
        Export(tmp_path / name, *operand_pair(96, 128, 200), target=BASELINE, name=name, schedule="packed")
    shutil.copy(Path(__file__).with_name("threads.c"), tmp_path / "main.c")
    (tmp_path / "other.c").write_text(
        '#include "other/other.h"\nvoid end_from_elsewhere(void) { other_end_threads(); }\n'
    )
    lines = ["cmake_minimum_required(VERSION 3.13)", "project(main C)", readme_block(tmp_path / "matmul", "cmake")]
    (tmp_path / "CMakeLists.txt").write_text("\n".join([*lines, "target_sources(main PRIVATE other.c other/other.o)"]))
    tool("cmake", "-B", "build", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}", cwd=tmp_path)
    tool("cmake", "--build", "build", cwd=tmp_path)
    assert tool(str(tmp_path / "build" / "main"), cwd=tmp_path) == "ok\n"


@on_x86
@pytest.mark.parametrize(
    ("level", "dtype", "family", "feature", "instruction"),
    [
        ("v3", I8, "packed", "avx2", "vpmaddwd.*ymm"),
        ("v4", I8, "packed", "avx512bw", "vpmaddwd.*zmm"),
        ("v4+vnni", I8, "packed", "avx512vnni", "vpdpbusd.*zmm"),
        ("v4+bf16", BF16, "packed", "avx512bf16", "vdpbf16ps.*zmm"),
        ("v4+amx", BF16, "amx", "amx-bf16", "tdpbf16ps.*tmm"),
    ],
)
def test_a_baseline_runs_only_where_it_is_met(level, dtype, family, feature, instruction, tmp_path):
    call = caller(Export(tmp_path, *operand_pair(70, 90, 130, dtype), target=f"cpu:x86-64-{level}", schedule=family))
    assert feature in call.export.manifest["needs"]["features"]
    assert re.search(instruction, tool("objdump", "-d", "matmul.o", cwd=tmp_path))
    if host_features()[feature]:
        call.assert_right()
    else:
        code, subject = call(call.prepare())
        assert code == "UNSUPPORTED_DEVICE" and not host_features()[subject]


def test_an_object_for_arm_needs_dot_products_only_if_it_uses_them(tmp_path):
    for dtype, instruction, features in ((F32, "fmla", []), (I8, "sdot", ["dotprod"])):
        a, b = integers((2, 64), dtype), integers((70, 64), dtype).T
        export = Export(tmp_path / instruction, a, b, target="cpu:aarch64+dotprod")
        assert export.manifest["needs"]["features"] == features
        assert instruction in tool("llvm-objdump-19", "-d", "--mattr=+dotprod", "matmul.o", cwd=export.folder)
