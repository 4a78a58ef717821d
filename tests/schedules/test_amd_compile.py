"""The AMD kernels, as HIP and as OpenCL C, compile to code objects with their matrix instructions and no spills."""

import os
import re
import shutil
import subprocess

import pytest
from kernels import opencl_target, problem, program_for
from support import BF16, E4M3, F16, F32, F64, I8

import tilewright as tw
from tilewright.compiler.printers.languages import print_in
from tilewright.compiler.target import FLAGSHIPS
from tilewright.schedules.mma.schedule import Mma

TYPES = {"gfx90a": (F16, BF16, F32, F64), "gfx942": (F16, BF16, F32, F64, I8)}
TYPES |= {"gfx1100": (F16, BF16), "gfx1200": (F16, BF16)}
# A driver would link these from its device library.
OPENCL_LIBRARY = """
#define get_local_id(axis) __builtin_amdgcn_workitem_id_x()
#define get_group_id(axis) __builtin_amdgcn_workgroup_id_x()
#define barrier(flags) __builtin_amdgcn_s_barrier()
#define min(x, y) ((x) < (y) ? (x) : (y))
#define vstore_half_rte(x, at, place) __builtin_store_halff(x, place)
"""


def tool(name, *arguments, text=None):
    if shutil.which(name) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    done = subprocess.run([name, *map(str, arguments)], input=text, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def build(kernel, target, folder):
    """Gives the disassembly."""
    source, code, arch = print_in(target.api, kernel), folder / "kernel.co", target.matrix_cores
    if target.api == "hip":
        options = f"-x hip --offload-arch={arch} --cuda-device-only --no-gpu-bundle-output -nogpuinc"
    else:
        options, source = f"-x cl -cl-std=CL1.2 -target amdgcn-amd-amdhsa -mcpu={arch}", OPENCL_LIBRARY + source
    tool("clang-19", *options.split(), "-nogpulib", "-O3", "-", "-o", code, text=source)
    notes = tool("llvm-readelf-19", "--notes", code)
    assert re.findall(r"(?:spill_count|private_segment_fixed_size): +(\d+)", notes) == ["0"] * 3
    assert re.search(rf"wavefront_size: +{target.warp_lanes}", notes)
    return tool("llvm-objdump-19", "--disassemble", code)


def assert_uses_the_matrix_cores(work, target, folder, most=None):
    for schedule in list(Mma.configs(work, target))[:most]:
        kernel = program_for(work, target, schedule).launches[-1].kernel
        # CDNA 2 spells its instructions with an underscore less.
        assert re.search(schedule.instruction.replace("_", "_?"), build(kernel, target, folder))


@pytest.mark.parametrize("language", ["hip", "opencl"])
@pytest.mark.parametrize(("arch", "dtype"), [(arch, each) for arch in TYPES for each in TYPES[arch]], ids=str)
def test_each_candidate_uses_the_matrix_cores(arch, dtype, language, tmp_path):
    target = FLAGSHIPS[arch] if language == "hip" else opencl_target(arch)
    # Both languages go to one back end, so OpenCL C has every tiling in one type, and one tiling in the others.
    most = 1 if language == "opencl" and dtype != F16 else None
    assert_uses_the_matrix_cores(problem(dtype, "tn" if dtype == BF16 else "nt"), target, tmp_path, most)


@pytest.mark.slow
@pytest.mark.parametrize("arch", TYPES)
def test_with_a_gate_and_an_epilogue(arch, tmp_path):
    work = problem(F16, "nn", gated=True, epilogue=lambda x, bias: tw.gelu(x + bias), operands=["row"])
    assert_uses_the_matrix_cores(work, FLAGSHIPS[arch], tmp_path)


@pytest.mark.parametrize("family", ["simt", "skinny", "direct", "mma"])
def test_the_other_kernels_as_hip(family, tmp_path):
    target = FLAGSHIPS["gfx942"]
    work = problem(F16 if family == "mma" else E4M3, ragged=3, batch=(2,))
    for launch in program_for(work, target, family).launches:
        assert launch.kernel.name in build(launch.kernel, target, tmp_path)


@pytest.mark.parametrize(("arch", "language"), [("gfx942", "hip"), ("gfx1100", "opencl")])
def test_reductions_shuffle_within_a_wave(arch, language, tmp_path):
    target = FLAGSHIPS[arch] if language == "hip" else opencl_target(arch)
    main, merge = program_for(problem(F16, epilogue=lambda x: tw.argmax(x, -1)), target, "mma").launches
    assert "ds_bpermute" in build(main.kernel, target, tmp_path)
    assert merge.kernel.name in build(merge.kernel, target, tmp_path)
