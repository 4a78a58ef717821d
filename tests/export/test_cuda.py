"""Exported CUDA and HIP: built everywhere, with their refusals; and CUDA run on a card."""

import ctypes
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from exports import (
    Caller,
    Export,
    GroupedExport,
    assert_stamps,
    bundle,
    by_rows,
    find,
    outcome,
    readme_command,
    require_header,
    run_the_readmes,
    stamp_kernel,
    tool,
)
from quantised import random_packed
from support import BF16, E4M3, F16, F32, F64, I8, normal, operand_pair

import tilewright as tw
from tilewright.runtimes.registry import get_device

PRELUDE = """
#include <cuda_runtime_api.h>
typedef void* Array;
static cudaStream_t stream;

static void start(void) { if (cudaStreamCreate(&stream)) exit(3); }
static Array load(const char* path, size_t bytes) {
  void* array;
  if (cudaMalloc(&array, bytes) || cudaMemcpy(array, read_file(path, bytes), bytes, cudaMemcpyHostToDevice)) exit(3);
  return array;
}
static void save(const char* path, Array array, size_t bytes) {
  void* copy = malloc(bytes);
  if (cudaMemcpy(copy, array, bytes, cudaMemcpyDeviceToHost)) exit(3);
  write_file(path, copy, bytes);
}
"""
FUSED = {"epilogue": lambda x, bias: tw.silu(x * 0.125 + bias)}


def compile_as_the_readme_says(export):
    tool(*readme_command(export.folder), "-Xcompiler=-fPIC,-Wall,-Wextra", cwd=export.folder)
    return (export.folder / readme_command(export.folder)[-1]).with_suffix(".o")


def caller(export, library, device, stream=None):
    run = getattr(ctypes.CDLL(library), f"{export.name}_run")
    return Caller(export, device, lambda arguments: outcome(run, arguments, stream))


def on_the_card(export, stream=None):
    tool("nvcc", "-shared", compile_as_the_readme_says(export), "-o", "library.so", cwd=export.folder)
    return caller(export, export.folder / "library.so", "cuda", stream)


def is_hopper():
    return get_device("cuda").target.capability == 90


@pytest.mark.slow
def test_a_grouped_product_builds(tmp_path):
    compile_as_the_readme_says(GroupedExport(tmp_path, BF16, target="sm_90"))
    assert "_grouped_gathered_gated" in (tmp_path / "matmul.cu").read_text()


@pytest.mark.gpu
def test_a_grouped_product_runs(tmp_path):
    on_the_card(GroupedExport(tmp_path, BF16, device="cuda")).assert_right()


def on_matrix_cores(target):
    return {"target": target, "schedule": "hopper" if target == "sm_90" else "mma"}


def with_several_kernels(folder, target):
    """Its operands are not aligned, and must be repacked."""
    (a, b), bias = operand_pair(130, 72, 203, BF16), normal(72, BF16)
    export = Export(folder / "one", a, b, operands=(bias,), name="first", **on_matrix_cores(target) | FUSED)
    assert len(export.manifest["kernels"]) > 1
    return export


def two_exports(folder, target):
    second = Export(folder / "two", *operand_pair(136, 72, 200, F16), name="second", **on_matrix_cores("sm_80"))
    return with_several_kernels(folder, target), second


@pytest.mark.slow
def test_nvcc_builds_two_exports_into_one_library(tmp_path):
    hopper, ampere = exports = two_exports(tmp_path, "sm_90")
    assert "wgmma" in (hopper.folder / "first.cu").read_text()
    assert "mma.sync" in (ampere.folder / "second.cu").read_text()
    objects = map(compile_as_the_readme_says, exports)
    tool("nvcc", "-shared", *objects, "-Xlinker=-z,defs", "-o", "library.so", cwd=tmp_path)
    # Arguments are checked first, so host memory will do.
    call = caller(hopper, tmp_path / "library.so", "cpu")
    call.assert_refuses_bad_calls()
    if not any(each.name.startswith("cuda") for each in tw.devices()):
        assert call(call.prepare()) == ("UNSUPPORTED_DEVICE", "device")

    wrong = subprocess.run([find("nvcc"), "-arch=sm_90", "-E", "first.cu"], cwd=hopper.folder, capture_output=True)
    assert wrong.returncode and b"Compile this file with -gencode arch=compute_90a" in wrong.stderr


def with_reductions(folder, **same):
    return Export(folder, *operand_pair(136, 264, 128, BF16), epilogue=by_rows, operands=(normal(264),), **same)


def mixed_bundle(folder, target):
    """Reductions, weights and a written kernel."""
    reduces = with_reductions(None, **on_matrix_cores(target))
    layer = Export(None, normal((4, 512), BF16), random_packed("int4", (256, 512)).T, target=target)
    bundle(folder, target, {"reduces": reduces, "layer": layer, "stamp": stamp_kernel()}, name="first")
    return reduces, layer


def assert_the_bundle_refuses_bad_calls(reduces, layer):
    library = layer.folder / "library.so"
    call = caller(reduces, library, "cpu")
    good = call.prepare()
    assert call(good | {"d1": call.shortened(*good["d1"])}) == ("TOO_SMALL", "d1")
    assert call(good | {"d2": good["d0"]}) == ("OVERLAP", "d2")
    call = caller(layer, library, "cpu")
    good = call.prepare()
    assert call(good | {"b": call.shortened(*good["b"])}) == ("TOO_SMALL", "b")
    assert_stamps("cpu", lambda given: outcome(ctypes.CDLL(library).first_stamp_run, given, None), launches=False)


@pytest.mark.slow
def test_nvcc_builds_a_bundle(tmp_path):
    reduces, layer = mixed_bundle(tmp_path, "sm_90")
    tool("nvcc", "-shared", compile_as_the_readme_says(layer), "-o", "library.so", cwd=tmp_path)
    assert_the_bundle_refuses_bad_calls(reduces, layer)


@pytest.mark.gpu
def test_a_bundle(tmp_path):
    reduces, layer = mixed_bundle(tmp_path, "sm_90" if is_hopper() else "sm_80")
    layer.same["device"] = reduces.same["device"] = "cuda"  # For its matrix cores' error bounds.
    on_the_card(layer).assert_right()
    library = tmp_path / "library.so"
    caller(reduces, library, "cuda").assert_right()
    assert_stamps("cuda", lambda given: outcome(ctypes.CDLL(library).first_stamp_run, given, None))


@pytest.mark.gpu
def test_reductions_of_rows_at_any_m(tmp_path):
    call = on_the_card(with_reductions(tmp_path, device="cuda", min_m=1))
    for m in (1, 33, 136):
        call.assert_right(m)


@pytest.mark.gpu
def test_weights_come_from_their_file_at_any_m(tmp_path):
    weights = random_packed("int4", (256, 512))
    call = on_the_card(Export(tmp_path, normal((70, 512), BF16), weights.T, device="cuda", min_m=1))
    for m in (1, 16, 33, 70):
        call.assert_right(m)


def build_hip(export):
    require_header("hip/hip_runtime_api.h", "libamdhip64-dev")
    # What hipcc would add, less ROCm's device library, which these kernels do not use.
    options = ["-x", "hip", "-nogpulib", "-nogpuinc", "-D__HIP_PLATFORM_AMD__", "-fPIC", "-Wall", "-Wno-unused"]
    tool("clang-19", *options, *readme_command(export.folder)[1:], cwd=export.folder)
    tool("clang-19", "-shared", "first.o", "-lamdhip64", "-Wl,-z,defs", "-o", "library.so", cwd=export.folder)


@pytest.mark.slow
def test_clang_builds_a_bundle_in_hip(tmp_path):
    reduces, layer = mixed_bundle(tmp_path, "gfx942")
    build_hip(layer)
    assert_the_bundle_refuses_bad_calls(reduces, layer)


@pytest.mark.parametrize("architecture", ["gfx90a", "gfx942", "gfx1100", "gfx1200"])
def test_clang_builds_hip(architecture, tmp_path):
    build_hip(export := with_several_kernels(tmp_path, architecture))
    built = (export.folder / "first.o").read_bytes()
    (tmp_path / "device.co").write_bytes(built[built.index(b"\x7fELF", built.index(b"__CLANG_OFFLOAD_BUNDLE__")) :])
    assembly = tool("llvm-objdump-19", "-d", "device.co", cwd=tmp_path)
    assert re.search("v_mfma|v_wmma", assembly) and all(each["name"] in assembly for each in export.manifest["kernels"])
    caller(export, export.folder / "library.so", "cpu").assert_refuses_bad_calls()


@pytest.mark.gpu
def test_two_exports_in_one_c_program(tmp_path):
    exports = two_exports(tmp_path, "sm_90" if is_hopper() else "sm_80")
    with ThreadPoolExecutor() as pool:
        objects = list(pool.map(compile_as_the_readme_says, exports))
    run_the_readmes(exports, tmp_path, PRELUDE, lambda *arguments: tool("nvcc", *arguments, *objects, cwd=tmp_path))


def transposed(m, n, k, dtype, batch=()):
    make = normal if dtype != I8 else lambda shape, dtype, seed: (normal(shape, F32, seed) * 20).astype(dtype)
    return make((*batch, m, k), dtype, 1), make((*batch, n, k), dtype, 2).swapaxes(-1, -2)


PRODUCTS = {
    "large": lambda: (*transposed(1024, 2304, 256, BF16), {"operands": (normal(2304, BF16),), **FUSED}),
    "skinny": lambda: (*transposed(16, 4096, 1024, BF16), {}),
    "deep": lambda: (*transposed(128, 136, 16424, F16), {"c": normal((128, 136), F16), "beta": 0.5}),
    "unaligned": lambda: (normal((515, 301), BF16), normal((301, 777), BF16), {}),
    "batched": lambda: (*transposed(200, 136, 264, F16, (5,)), {}),
    "gated": lambda: (*transposed(300, 512, 256, BF16), {"up": normal((512, 256), BF16).T, "activation": tw.silu}),
    "int8": lambda: (*transposed(1000, 1024, 528, I8), {"schedule": "hopper" if is_hopper() else None}),
    "fp8": lambda: (*transposed(1000, 1024, 528, E4M3), {}),
    "tf32": lambda: (*transposed(1000, 1024, 520, F32), {"precision": "tf32"}),
    "split": lambda: (*transposed(1000, 1024, 520, F32), {"precision": "split"}),
    "f64": lambda: (*transposed(200, 136, 264, F64), {"alpha": 0.1}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("product", PRODUCTS)
def test_it_gives_the_plans_bits(product, tmp_path):
    a, b, same = PRODUCTS[product]()
    on_the_card(Export(tmp_path, a, b, device="cuda", **same)).assert_same_as_the_plan()


@pytest.mark.gpu
def test_a_range_of_m(tmp_path):
    call = on_the_card(Export(tmp_path, *transposed(300, 520, 1032, BF16), device="cuda", min_m=1))
    for m in (1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 127, 129, 256, 257, 300):
        call.assert_right(m)


@pytest.mark.gpu
def test_a_first_call_in_a_graph_and_another_from_a_new_thread(tmp_path):
    from tilewright.runtimes.cuda.driver import checked, cu

    with get_device("cuda").context.current():
        stream = checked(cu.cuStreamCreate(0))
        export = Export(tmp_path, normal((515, 301), BF16), normal((301, 264), BF16), device="cuda")
        call = on_the_card(export, ctypes.c_void_p(int(stream)))
        arguments = call.prepare()
        checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL))
        assert call(arguments) == ("OK", "")
        graph = checked(cu.cuGraphInstantiate(checked(cu.cuStreamEndCapture(stream)), 0))
        assert not export.check(call.download(), 515).ok
        checked(cu.cuGraphLaunch(graph, stream))
        captured = call.download()
    assert export.check(captured, 515).ok
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(call, call.prepare()).result() == ("OK", "")
    assert np.array_equal(call.download()["d"], captured["d"])
