"""Any OpenCL device, through PyOpenCL."""

import contextlib
import os
import sqlite3
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F16, UNSIGNED
from tilewright.compiler.printers.opencl import print_opencl
from tilewright.compiler.program import Launch
from tilewright.compiler.target import GpuTarget, amd_matrix_cores, nvidia_matrix_cores
from tilewright.errors import KernelError, TooManyThreadsError, UnavailableError
from tilewright.runtimes.buffers import BufferDevice, Range, classify, numbered
from tilewright.runtimes.extras import importing

with importing("pyopencl", "opencl", "device"):
    import pyopencl as cl

_BUILDING = threading.Lock()
"""Warning filters belong to the whole process."""
_BUFFER_ALIGNMENT = 16
"""What kernels take for granted, of a buffer's start."""


@cache
def _hardware() -> list[Any]:
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [each for each in platform.get_devices() if each.available and each.compiler_available]
    return sorted(found, key=lambda each: (not each.type & cl.device_type.GPU, _shares_host_memory(each)))


def _shares_host_memory(device: Any) -> bool:
    with contextlib.suppress(cl.Error):  # The query has been deprecated since OpenCL 2.0.
        return bool(device.host_unified_memory)
    return False


def open_device(index: int) -> "OpenclDevice":
    OpenclDevice.check_process()
    advice = "install your GPU vendor's OpenCL driver, or PoCL for the CPU, which needs a cache folder it can write"
    hardware = numbered(_hardware(), "opencl", index, advice)
    try:
        queue = cl.CommandQueue(cl.Context([hardware]), properties=cl.command_queue_properties.PROFILING_ENABLE)
        return OpenclDevice(queue, f"opencl:{index}")
    except cl.Error as error:
        raise UnavailableError(f"device: opencl:{index} cannot be opened: {error}") from error


def wrap_device(queue: Any, name: str) -> "OpenclDevice":
    if not isinstance(queue, cl.CommandQueue):
        raise TypeError(f"device: expected a pyopencl.CommandQueue, but got a {type(queue).__name__}")
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ValueError("device: this queue runs its commands out of order; pass an in-order one")
    return OpenclDevice(queue, name)


def _describe(device: Any) -> GpuTarget:
    name = device.name.strip()
    is_cpu = bool(device.type & cl.device_type.CPU)
    return GpuTarget(
        name=name,
        api="opencl",
        device_class=classify(name, is_cpu, _shares_host_memory(device)),
        num_sms=device.max_compute_units,
        shared_bytes=device.local_mem_size,
        max_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        max_blocks=2**21,  # So that the threads of a launch can be counted in 32 bits.
        max_buffers=(device.max_parameter_size - 256) // 40,
        reach_bytes=2**31,
        has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
        lacks_subnormals=not device.single_fp_config & cl.device_fp_config.DENORM,
        has_f64="cl_khr_fp64" in device.extensions,
        native_floats=(F16,),
        matrix_cores=_matrix_cores(device),
    )


def _is_nvidia(device: Any) -> bool:
    return "cl_nv_device_attribute_query" in device.extensions


def _matrix_cores(device: Any) -> str:
    """Those that it should have. Whether its compiler can reach them is found out by trying."""
    if _is_nvidia(device):
        return nvidia_matrix_cores(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)
    return amd_matrix_cores(device.name)


class OpenclDevice(BufferDevice):
    process = os.getpid()

    def __init__(self, queue: Any, name: str) -> None:
        super().__init__(name, _describe(queue.device), queue)
        self.description = f"{self.target.name}, {queue.device.platform.name}, {self.target.device_class}"
        self.largest_buffer = queue.device.max_mem_alloc_size
        self._setting_arguments = threading.Lock()

    def create_buffer(self, size: int) -> Any:
        # This makes a CPU's driver allocate at once. PoCL aborts if it finds out later that it cannot.
        eagerly = cl.mem_flags.ALLOC_HOST_PTR if self.target.device_class == "cpu" else 0
        with self._errors():
            return cl.Buffer(self.native.context, cl.mem_flags.READ_WRITE | eagerly, size)

    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, bool]:
        if not isinstance(buffer, cl.MemoryObjectHolder) or buffer.type != cl.mem_object_type.BUFFER:
            raise TypeError(f"buffer must be a pyopencl.Buffer on {self.name}, but is a {type(buffer).__name__}")
        if buffer.context != self.native.context:
            raise ValueError(f"buffer belongs to another context than {self.name}; pass its own queue as the device")
        parent = buffer.associated_memobject
        whole, start = (buffer, 0) if parent is None else (parent, buffer.offset)
        if whole.flags & cl.mem_flags.USE_HOST_PTR and whole.get_host_array((1,), "u1").ctypes.data % _BUFFER_ALIGNMENT:
            raise ValueError(f"buffer uses host memory that is not aligned to {_BUFFER_ALIGNMENT} bytes")
        return whole, whole.int_ptr, start, not buffer.flags & cl.mem_flags.READ_ONLY

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        if source.nbytes:
            buffer, offset = self.resolve(address)
            with self._errors():
                cl.enqueue_copy(self.native, buffer, source.reshape(-1).view("u1"), dst_offset=offset)

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        if target.nbytes:
            buffer, offset = self.resolve(address)
            with self._errors():
                cl.enqueue_copy(self.native, target, buffer, src_offset=offset)

    def compile(self, kernel: ir.Kernel) -> Any:
        device = self.native.device
        exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        # Without types, PyOpenCL takes 10 µs to guess each one's. A buffer comes with its offset.
        types: list[Any] = []
        for each in kernel.parameters:
            types += [UNSIGNED[each.type.dtype.bits].numpy] if isinstance(each, ir.Var) else [None, np.uint64]
        with self._errors(), _BUILDING, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's compiler always has a remark.
            program = cl.Program(self.native.context, print_opencl(kernel))
            try:
                program.build(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [], [device])
                compiled = cl.Kernel(program, kernel.name)
                compiled.set_scalar_arg_dtypes(types)
            except (OSError, sqlite3.Error) as error:
                raise UnavailableError(
                    f"device: PyOpenCL cannot use its own cache ({error}); set PYOPENCL_NO_CACHE=1"
                ) from error
            max_threads = compiled.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        # Registers can lower the device's limit. NVIDIA's driver says 256 of any kernel, and runs more.
        if kernel.threads > max_threads and not _is_nvidia(device):
            text = f"{kernel.name} has {kernel.threads} threads a block, and {self.name} can run {max_threads}"
            raise TooManyThreadsError(text, max_threads)
        return compiled

    def command(self, compiled: Any, launch: Launch, arguments: list[int | Range]) -> Callable[[], None]:
        values = []
        for parameter, argument in zip(launch.kernel.parameters, arguments, strict=True):
            if isinstance(argument, int):
                values.append(argument)
            elif isinstance(parameter, ir.Buffer):
                if not parameter.writable and argument.buffer.flags & cl.mem_flags.WRITE_ONLY:
                    raise ValueError(f"{parameter.name}: its buffer is WRITE_ONLY, so no kernel may read it")
                values += [argument.buffer, argument.offset // parameter.dtype.size]
        threads = launch.kernel.threads
        grid, block = (launch.blocks * threads, launch.height, launch.layers), (threads, 1, 1)

        def enqueue() -> None:
            with self._setting_arguments:
                compiled(self.native, grid, block, *values)

        return enqueue

    def submit(self, commands: list[Any]) -> None:
        with self._errors():
            for enqueue in commands:
                enqueue()
            self.native.flush()

    def submit_timed(self, commands: list[Any]) -> float:
        """By the host's clock: Apple's and Intel's drivers give markers timestamps that are zero, or far too close."""
        with self._errors():
            self.native.finish()
            start = time.perf_counter()
            self.submit(commands)
            self.native.finish()
            return time.perf_counter() - start

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except cl.Error as error:
            if isinstance(error, cl.MemoryError) or "OUT_OF_HOST_MEMORY" in str(error):
                raise MemoryError(f"{self.name} is out of memory") from error
            raise KernelError(f"OpenCL failed on {self.name}: {error}") from error
