"""Compiles a kernel for an AMD GPU with clang, which needs no ROCm."""

import os
import re
import shutil
import subprocess

import pytest

from tilewright.compiler.printers.languages import print_in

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
