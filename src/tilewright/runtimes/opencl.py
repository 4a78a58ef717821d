"""Any OpenCL device, through PyOpenCL."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import KernelError, UnavailableError
from tilewright.ir import nodes as ir
from tilewright.ir.types import F16, UNSIGNED
from tilewright.printers.opencl import print_opencl
from tilewright.program import Launch
from tilewright.runtimes.base import classify, install_hint
from tilewright.runtimes.buffers import BufferDevice, Range
from tilewright.target import GpuTarget, amd_matrix_cores, nvidia_matrix_cores

try:
    import pyopencl as cl
except ImportError as error:
    raise UnavailableError(f"device: PyOpenCL is missing; {install_hint('opencl')}") from error

_BUILDING = threading.Lock()
"""Warning filters belong to the whole process."""


@cache
def _hardware() -> list[Any]:
    found = []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += [each for each in platform.get_devices() if each.available and each.compiler_available]
    return sorted(found, key=lambda each: (not each.type & cl.device_type.GPU, bool(each.host_unified_memory)))


def open_device(index: int) -> "OpenclDevice":
    if index >= len(_hardware()):
        advice = "install your GPU vendor's OpenCL driver, or PoCL for the CPU"
        raise UnavailableError(
            f"device: there is no opencl:{index}; " + (advice if not index else f"there are {len(_hardware())}")
        )
    context = cl.Context([_hardware()[index]])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    return OpenclDevice(queue, f"opencl:{index}")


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
        device_class=classify(name, is_cpu, bool(device.host_unified_memory)),
        multiprocessors=device.max_compute_units,
        shared_bytes=device.local_mem_size,
        most_threads=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        most_blocks=2**21,  # So that the threads of a launch can be counted in 32 bits.
        most_buffers=(device.max_parameter_size - 256) // 40,
        reach_bytes=2**31,
        has_fma=bool(device.single_fp_config & cl.device_fp_config.FMA),
        has_f64="cl_khr_fp64" in device.extensions,
        native_floats=(F16,),
        matrix_cores=_matrix_cores(device),
    )


def _matrix_cores(device: Any) -> str:
    """Those that it should have. Whether its compiler can reach them is found out by trying."""
    if "cl_nv_device_attribute_query" in device.extensions:
        return nvidia_matrix_cores(10 * device.compute_capability_major_nv + device.compute_capability_minor_nv)
    return amd_matrix_cores(device.name)


def _bits_type(parameter: ir.Parameter) -> Any:
    assert isinstance(parameter, ir.Var)
    return UNSIGNED[parameter.type.dtype.bits].numpy


class OpenclDevice(BufferDevice):
    target: GpuTarget

    def __init__(self, queue: Any, name: str) -> None:
        super().__init__()
        self.name, self.native, self.target = name, queue, _describe(queue.device)
        self.description = f"{self.target.name}, {queue.device.platform.name}, {self.target.device_class}"
        self.largest_buffer = queue.device.max_mem_alloc_size
        self._setting_arguments = threading.Lock()

    def source(self, kernel: ir.Kernel) -> str:
        return print_opencl(kernel)

    def create_buffer(self, size: int) -> Any:
        with self._errors():
            return cl.Buffer(self.native.context, cl.mem_flags.READ_WRITE, size)

    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, int]:
        if not isinstance(buffer, cl.MemoryObjectHolder):
            raise TypeError(f"buffer must be a pyopencl.Buffer on {self.name}, but is a {type(buffer).__name__}")
        if buffer.get_info(cl.mem_info.CONTEXT) != self.native.context:
            raise ValueError(f"buffer belongs to another context than {self.name}; pass its own queue as the device")
        parent = buffer.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
        whole, start = (buffer, 0) if parent is None else (parent, buffer.get_info(cl.mem_info.OFFSET))
        return whole, whole.int_ptr, start, buffer.size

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
        with self._errors(), _BUILDING, warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)  # NVIDIA's compiler always has a remark.
            program = cl.Program(self.native.context, print_opencl(kernel))
            program.build(["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [], [device])
            compiled = cl.Kernel(program, kernel.name)
            # Scalars are passed as their bits. Without this, PyOpenCL takes 10 µs to guess each one's type.
            types = [
                (None, np.uint64) if isinstance(each, ir.Buffer) else (_bits_type(each),) for each in kernel.parameters
            ]
            compiled.set_scalar_arg_dtypes([dtype for group in types for dtype in group])
            return compiled

    def command(self, compiled: Any, launch: Launch, arguments: list[int | Range]) -> Callable[[], None]:
        values = []
        for parameter, argument in zip(launch.kernel.parameters, arguments, strict=True):
            if isinstance(parameter, ir.Var) and isinstance(argument, int):
                values.append(argument % 2**parameter.type.dtype.bits)
            elif isinstance(parameter, ir.Buffer) and isinstance(argument, Range):
                values += [argument.buffer, argument.offset // parameter.dtype.size]
        threads = launch.kernel.threads
        grid, block = (launch.blocks * threads, 1, launch.layers), (threads, 1, 1)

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
        if not self.native.properties & cl.command_queue_properties.PROFILING_ENABLE:
            raise UnavailableError(f"device: the queue of {self.name} was made without PROFILING_ENABLE")
        with self._errors():
            start = cl.enqueue_marker(self.native)
            self.submit(commands)
            end = cl.enqueue_marker(self.native)
            end.wait()
            return float(end.profile.end - start.profile.end) / 1e9

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except cl.MemoryError as error:
            raise MemoryError(f"{self.name} is out of memory") from error
        except cl.Error as error:
            raise KernelError(f"OpenCL failed on {self.name}: {error}") from error
