"""Every OpenCL schedule under Oclgrind, which reports races, divergent barriers and accesses out of bounds.

Each test runs this file as a script, with Oclgrind as the only OpenCL platform.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from quantised import random_packed
from support import (
    F16,
    F32,
    assert_close,
    assert_equal,
    integers,
    launches,
    operand_pair,
    pretending,
    product,
    python_environment,
)

import tilewright as tw
from tilewright.runtimes.registry import get_device
from tilewright.schedules import Direct, Simt
from tilewright.schedules.portable.skinny import Skinny

SIMT = Simt(tile_m=12, tile_n=20, tile_k=8, thread_m=3, thread_n=4, unroll=2)
DIRECT = Direct(m0=3, n0=4, k0=2, threads_m=2, threads_n=3)


def multiply(schedule, shape, transposed=False, dtype=F32, device="opencl"):
    """Prints the kernels' names. Each buffer ends with its array, so that one element too far is out of bounds."""
    import pyopencl as cl

    def exactly(values):
        context, stored = get_device(device).native.context, values.T if transposed and values is not blank else values
        buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=stored.tobytes())
        array = tw.Array.from_buffer(buffer, stored.shape, values.dtype, device)
        return array if stored is values else array.T

    (a, b), bias, blank = operand_pair(*shape, dtype), integers(shape[1], dtype), np.zeros(shape[:2], dtype)
    left, right, c, out = map(exactly, (a, b, bias, blank))
    plan = tw.plan(left, right, c=c, out=out, schedule=schedule)
    assert_equal(plan(left, right, c=c, out=out), product(a, b) + bias)
    print(*launches(plan))


def simt():
    for buffering in ("single", "prefetch", "double"):
        multiply(replace(SIMT, buffering=buffering), (13, 23, 27))
        multiply(replace(SIMT, buffering=buffering), (16, 24, 28), transposed=True)
    multiply(replace(SIMT, edges="masked"), (13, 23, 27), transposed=True, dtype=F16)
    multiply(SIMT, (5, 3, 2))
    multiply("simt", (35, 37, 41))


def discrete():
    device = pretending("opencl", device_class="discrete", shared_bytes=48 << 10)
    multiply("simt", (124, 252, 36), device=device)
    multiply("simt", (29, 35, 37), transposed=True, device=device)


def reductions():
    a, b = operand_pair(13, 37, 9)
    for epilogue in (lambda acc: (acc.argmax(1), acc.sum(0)), lambda acc: tw.topk(acc, 3)):
        plan = tw.plan(a, b, epilogue=epilogue, device="opencl", schedule=replace(SIMT, tile_n=16))
        for found, wanted in zip(plan(a, b), epilogue(product(a, b)), strict=True):
            assert_equal(found, wanted)
        print(*launches(plan))


def local64():
    multiply("local64", (13, 67, 66))


def direct():
    multiply(DIRECT, (13, 23, 7))
    multiply(DIRECT, (16, 28, 12), transposed=True)


def overlap():
    multiply(replace(DIRECT, edges="overlap"), (13, 23, 7))
    multiply(replace(DIRECT, edges="overlap"), (16, 28, 12), transposed=True)


def skinny():
    for transposed in (False, True):
        multiply("skinny", (3, 19, 75), transposed)
        multiply("skinny", (1, 20, 300), transposed, device=pretending("opencl", device_class="discrete"))


def cut():
    multiply(SIMT, (13, 23, 41), device=pretending("opencl", max_k=16))


def quantised():
    """The last block of the weights is short, and the last tile reaches past their last panel."""
    for kind, schedule in [("nf4", SIMT), ("Q6_K", Skinny(2, 12, 24, loads=8)), ("nvfp4", Skinny(1, 4, 4, loads=1))]:
        x, w = integers((3, 331)), random_packed(kind, (29, 331), "opencl")
        plan = tw.plan(x, w.T, schedule=schedule)
        assert_close(plan(x, w.T), product(x, w.dequantize().T))
        print(*launches(plan))


def without_a_barrier():
    from tilewright.runtimes import opencl

    whole = opencl.print_opencl
    opencl.print_opencl = lambda kernel: whole(kernel).replace("barrier(CLK_LOCAL_MEM_FENCE);", "", 1)
    tw.matmul(*operand_pair(13, 23, 27), device="opencl", schedule=SIMT)


def grind(case, folder):
    """What the case printed, and Oclgrind's log: its exit status says nothing of its findings."""
    if not (oclgrind := shutil.which("oclgrind")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("oclgrind is not installed")
    log = folder / "oclgrind.log"
    # Overlapping tiles store the same value twice, which Oclgrind accepts unless it is given --uniform-writes.
    strictness = [] if case is overlap else ["--uniform-writes"]
    command = [oclgrind, "--data-races", *strictness, "--local-mem-size", "49152", "--log", log]
    run = subprocess.run(
        [*command, sys.executable, __file__, case.__name__],
        env=python_environment(PYOPENCL_NO_CACHE=1),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith("Oclgrind Simulator")
    return run.stdout, log.read_text()


KERNELS = {
    simt: "simt_f32_tt_12x20x8",
    discrete: "simt_f32_nn_128x128",
    reductions: "finish_topk",
    local64: "local64_",
    direct: "direct_",
    overlap: "_overlap",
    skinny: "skinny_",
    cut: "reduce_",
    quantised: "simt_f32_nf4",
}


@pytest.mark.parametrize("case", KERNELS)
def test_oclgrind_finds_nothing(case, tmp_path):
    printed, log = grind(case, tmp_path)
    assert KERNELS[case] in printed
    assert not log, log[:2000]


@pytest.mark.slow
def test_oclgrind_notices_a_missing_barrier(tmp_path):
    assert "data race at local memory" in grind(without_a_barrier, tmp_path)[1]


if __name__ == "__main__":
    print(get_device("opencl").description)
    globals()[sys.argv[1]]()
