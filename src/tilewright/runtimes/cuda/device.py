"""An NVIDIA GPU as a device."""

import contextlib
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from numpy.typing import NDArray

from tilewright.errors import UnavailableError
from tilewright.ir.nodes import Kernel
from tilewright.printers.cuda import print_cuda
from tilewright.program import Program
from tilewright.runtimes.base import DEFAULT_STREAM, KERNELS_LOADED, Allocation, Binder, Device, in_sequence
from tilewright.runtimes.cache import compiled
from tilewright.runtimes.cuda.driver import Context, checked, cu
from tilewright.runtimes.cuda.launch import CudaLaunch
from tilewright.runtimes.cuda.nvrtc import compile_cuda
from tilewright.target import GpuTarget, cuda_target

_POOL_KEEPS_BYTES = 256 << 20


class _Owner:
    """Memory is freed when its owner is collected."""


def open_device(index: int) -> "CudaDevice":
    return CudaDevice(index)


class CudaDevice(Device):
    target: GpuTarget
    compilers = min(os.cpu_count() or 1, 16)

    def __init__(self, index: int) -> None:
        self.context = context = Context(index)
        self.index = index
        self.name = f"cuda:{index}"
        self.target = cuda_target(
            10 * context.attribute("COMPUTE_CAPABILITY_MAJOR") + context.attribute("COMPUTE_CAPABILITY_MINOR"),
            context.attribute("MULTIPROCESSOR_COUNT"),
            context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            # Kilohertz, bits, and two transfers a cycle.
            context.attribute("MEMORY_CLOCK_RATE") * 1e3 * context.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8 * 2,
        )
        memory = checked(cu.cuDeviceTotalMem(context.device)) / 2**30
        self.description = f"{self.model}, {self.target.name}, {self.target.multiprocessors} SMs, {memory:.0f} GiB"
        self._function = lru_cache(KERNELS_LOADED)(self._compile)
        # Never unloaded: a captured graph may still launch from them.
        self._modules: dict[bytes, Any] = {}

    @property
    def model(self) -> str:
        return str(checked(cu.cuDeviceGetName(256, self.context.device)).split(b"\0")[0].decode())

    def source(self, kernel: Kernel) -> str:
        return print_cuda(kernel)

    def load(self, program: Program) -> Binder:
        launches = program.launches
        return in_sequence(
            [CudaLaunch(each, program, self._function(each.kernel), self.context).bind for each in launches]
        )

    def _compile(self, kernel: Kernel) -> Any:
        source, architecture = print_cuda(kernel), self.target.name
        # Any NVRTC's cubin will do, if this generation of driver loads it; asking NVRTC would load 100 MB.
        toolchain = f"cuda {checked(cu.cuDriverGetVersion()) // 1000} {architecture}"
        cubin = compiled(source, toolchain, lambda: compile_cuda(source, architecture).cubin)
        with self.context.current():
            if cubin not in self._modules:
                self._modules[cubin] = checked(cu.cuModuleLoadData(cubin))
            function = checked(cu.cuModuleGetFunction(self._modules[cubin], kernel.name.encode()))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cu.cuFuncSetAttribute(function, limit, kernel.shared_bytes))
        return function

    @cached_property
    def _pool(self) -> Any:
        """A pool of our own, so that what it keeps is bounded and nobody else's settings change."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.index
        pool = checked(cu.cuMemPoolCreate(properties))
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(cu.cuMemPoolSetAttribute(pool, threshold, cu.cuuint64_t(_POOL_KEEPS_BYTES)))
        return pool

    def allocate(self, size: int, stream: int) -> Allocation:
        with self.context.current():
            try:
                address = int(checked(cu.cuMemAllocFromPoolAsync(max(size, 1), self._pool, stream)))
            except MemoryError:
                raise MemoryError(f"{self.name} has no room for another {size:,} bytes") from None
        owner = _Owner()
        weakref.finalize(owner, self._free, address, stream).atexit = False
        return Allocation(address, owner)

    def _free(self, address: int, stream: int) -> None:
        with contextlib.suppress(UnavailableError), self.context.current():  # After a fork it is not ours.
            cu.cuMemFreeAsync(address, stream)

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        with self.context.current():
            checked(cu.cuMemcpyHtoDAsync(address, source.ctypes.data, source.nbytes, stream))
            checked(cu.cuStreamSynchronize(stream))

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        with self.context.current():
            checked(cu.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))
            checked(cu.cuStreamSynchronize(stream))

    def time(self, work: Callable[[], object]) -> float:
        with self.context.current():
            start, end = (checked(cu.cuEventCreate(0)) for _ in range(2))
            try:
                checked(cu.cuEventRecord(start, DEFAULT_STREAM))
                work()
                checked(cu.cuEventRecord(end, DEFAULT_STREAM))
                checked(cu.cuEventSynchronize(end))
                return float(checked(cu.cuEventElapsedTime(start, end))) / 1e3
            finally:
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(end)

    def time_launches(self, bind: Binder, calls: Sequence[tuple[int, ...]]) -> float:
        """The launches and both events go into a graph, since the host cannot keep up with a short kernel."""
        with self.context.current(), contextlib.ExitStack() as cleanup:

            def owned(returned: tuple[Any, ...], destroy: Callable[[Any], object]) -> Any:
                cleanup.callback(destroy, handle := checked(returned))
                return handle

            stream = owned(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), cu.cuStreamDestroy)
            start, end = (owned(cu.cuEventCreate(0), cu.cuEventDestroy) for _ in range(2))
            launchers = [bind(words, int(stream)) for words in calls]
            as_a_node = cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL
            checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                checked(cu.cuEventRecordWithFlags(start, stream, as_a_node))
                for launch in launchers:
                    launch()
                checked(cu.cuEventRecordWithFlags(end, stream, as_a_node))
            finally:
                captured = cu.cuStreamEndCapture(stream)
            graph = owned(cu.cuGraphInstantiate(owned(captured, cu.cuGraphDestroy), 0), cu.cuGraphExecDestroy)
            checked(cu.cuGraphUpload(graph, DEFAULT_STREAM))
            checked(cu.cuGraphLaunch(graph, DEFAULT_STREAM))
            checked(cu.cuStreamSynchronize(DEFAULT_STREAM))
            return float(checked(cu.cuEventElapsedTime(start, end))) / 1e3

    def fill(self, address: int, size: int, byte: int, stream: int) -> None:
        with self.context.current():
            checked(cu.cuMemsetD8Async(address, byte, size, stream))

    def order(self, earlier: int, later: int) -> None:
        if earlier == later:
            return
        with self.context.current():
            # A graph cannot depend on a stream outside it: whoever replays it does the ordering.
            if any(stream and checked(cu.cuStreamIsCapturing(stream)) for stream in (earlier, later)):
                return
            event = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                checked(cu.cuEventRecord(event, earlier))
                checked(cu.cuStreamWaitEvent(later, event, 0))
            finally:
                cu.cuEventDestroy(event)
