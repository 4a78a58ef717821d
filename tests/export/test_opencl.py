"""An exported OpenCL kernel, from a C program and as a shared library."""

import ctypes
from functools import partial

import numpy as np
import pytest
from exports import (
    GUARD_BYTES,
    STRICT,
    Caller,
    Export,
    assert_stamps,
    bundle,
    by_rows,
    outcome,
    readme_command,
    require_header,
    run_the_readmes,
    stamp_kernel,
    tool,
)
from quantised import random_packed
from support import F16, F32, integers, normal, operand_pair, pretending

import tilewright as tw
from tilewright.runtimes.registry import get_device
from tilewright.schedules.split_k import SplitK

PRELUDE = """
typedef cl_mem Array;
static cl_context context;
static cl_command_queue queue;

static void start(void) {
  cl_platform_id platform;
  cl_device_id device;
  if (clGetPlatformIDs(1, &platform, NULL) || clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &device, NULL)) exit(3);
  context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
  queue = clCreateCommandQueue(context, device, 0, NULL);
}
static Array load(const char* path, size_t bytes) {
  return clCreateBuffer(context, CL_MEM_COPY_HOST_PTR, bytes, read_file(path, bytes), NULL);
}
static void save(const char* path, Array array, size_t bytes) {
  write_file(path, clEnqueueMapBuffer(queue, array, CL_TRUE, CL_MAP_READ, 0, bytes, 0, NULL, NULL, NULL), bytes);
}
"""


@pytest.fixture(autouse=True)
def _headers(opencl):
    require_header("CL/cl.h", "ocl-icd-opencl-dev")


class OpenclCaller(Caller):
    def __init__(self, export):
        tool("cc", *STRICT, "-shared", "-fPIC", "matmul.c", "-lOpenCL", "-o", "library.so", cwd=export.folder)
        self.library, self.kernel = ctypes.CDLL(export.folder / "library.so"), ctypes.c_void_p()
        super().__init__(export, "opencl", partial(outcome, self.library[f"{export.name}_run"], self.kernel))

    def create(self, queue=None):
        handle = ctypes.c_void_p((queue or self.device.native).int_ptr)
        return outcome(self.library.matmul_create, handle, ctypes.byref(self.kernel))

    def words(self, address, size):
        if not isinstance(address, int):
            return address.int_ptr, 0
        buffer, offset = self.device.resolve(address) if address else (None, 0)
        return buffer.int_ptr if buffer else 0, offset

    def shortened(self, address, size):
        """The wrapper asks the buffer for its size."""
        return address + GUARD_BYTES + 128, size


def test_a_bundle_with_weights_from_their_file_at_any_m_and_a_written_kernel(tmp_path):
    layer = Export(None, normal((4, 200), F16), random_packed("uint4", (45, 200)).T, target="opencl")
    bundle(tmp_path, "opencl", {"stamp": stamp_kernel(), "layer": layer}, name="matmul", min_m=3)
    call = OpenclCaller(layer)
    assert call.create() == ("OK", "")
    for m in (3, 4):
        call.assert_right(m)
    assert_stamps("opencl", partial(outcome, call.library.matmul_stamp_run, call.kernel), call.words)


def test_reductions_of_rows_at_any_m(tmp_path):
    same = {"epilogue": by_rows, "operands": (normal(70),), "target": "opencl", "min_m": 5}
    call = OpenclCaller(Export(tmp_path, *operand_pair(8, 70, 20), **same))
    assert call.create() == ("OK", "")
    for m in (5, 8):
        call.assert_right(m)


@pytest.mark.slow
def test_two_exports_in_one_c_program(tmp_path):
    fused = {"epilogue": lambda x, bias: tw.relu(x * 0.5 + bias), "operands": (normal(45, F16),), "schedule": "simt"}
    exports = [
        Export(tmp_path / "one", normal((70, 33), F16), normal((33, 45), F16), target="opencl", name="first", **fused),
        Export(
            tmp_path / "two",
            *operand_pair(2, 24, 100),
            target="opencl",
            name="second",
            schedule=SplitK(tw.schedules.Direct(), 3),
        ),
    ]
    assert exports[1].manifest["workspace"]["bytes"]
    for export in exports:
        tool(*readme_command(export.folder), "-std=c99", "-pedantic", *STRICT, cwd=export.folder)
    objects = ["one/first.o", "two/second.o", "-lOpenCL"]
    run_the_readmes(exports, tmp_path, PRELUDE, lambda *arguments: tool("cc", *arguments, *objects, cwd=tmp_path))


def test_pieces_a_range_of_m_and_refusals(tmp_path):
    import pyopencl as cl

    a, b = operand_pair(6, 8, 300)
    device = pretending("opencl", max_k=200)
    export = Export(tmp_path, a, b, c=integers((6, 8)), beta=0.5, device=device, schedule="direct", min_m=5)
    call = OpenclCaller(export)
    context = call.device.native.context
    unordered = cl.CommandQueue(context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    assert call.create(unordered) == ("BAD_ARGUMENT", "queue")
    assert call(call.prepare()) == ("BAD_ARGUMENT", "kernel")
    assert call.create() == ("OK", "")
    call.assert_right(5)
    call.assert_same_as_the_plan()
    call.assert_refuses_bad_calls()

    good = call.prepare()
    foreign = cl.Buffer(cl.Context(context.devices), cl.mem_flags.READ_WRITE, 4096)
    assert call(good | {"d": (foreign, 0)}) == ("BAD_ARGUMENT", "d")
    assert call(good | {"d": (cl.Buffer(context, cl.mem_flags.READ_ONLY, 4096), 0)}) == ("BAD_ARGUMENT", "d")
    write_only = cl.Buffer(context, cl.mem_flags.WRITE_ONLY, 4096)
    assert call(good | {"workspace": (write_only, 0)}) == ("BAD_ARGUMENT", "workspace")
    memory = np.zeros(1 << 15, np.uint8)
    memory = memory[-memory.ctypes.data % 4096 :]
    first, second, odd = (cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[at:]) for at in (0, 4096, 4))
    assert call(good | {"a": (first, 0), "d": (second, 0)}) == ("OVERLAP", "d")
    assert call(good | {"a": (odd, 0)}) == ("MISALIGNED", "a")
    part_of_a = call.device.resolve(good["a"][0])[0].get_sub_region(4096, 1024)
    assert call(good | {"d": (part_of_a, 0)}) == ("OVERLAP", "d")
    assert call(good | {"d": good["operand0"]}, np.array([4], F32)) == ("OK", "")
    assert export.check({"d": call.download()["operand0"]}, 6, beta=4).ok
    call.library.matmul_destroy(call.kernel)


def test_a_device_that_lacks_the_local_memory_is_refused(tmp_path):
    export = Export(tmp_path, *operand_pair(), target="opencl")
    source, needed = tmp_path / "matmul.c", export.manifest["needs"]["shared_bytes"]
    too_much = get_device("opencl").target.shared_bytes + 1
    source.write_text(source.read_text().replace(f"needed_bytes = {needed};", f"needed_bytes = {too_much};"))
    call = OpenclCaller(export)
    assert call.create() == ("UNSUPPORTED_DEVICE", "device") and not call.kernel


@pytest.mark.gpu
def test_matrix_cores(tmp_path):
    call = OpenclCaller(Export(tmp_path, normal((300, 264), F16), normal((264, 200), F16), device="opencl"))
    assert call.create() == ("OK", "")
    call.assert_same_as_the_plan()
