"""The driver API, with its errors as exceptions. Importing this fails with advice if it is not installed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.errors import KernelError, UnavailableError
from tilewright.runtimes.base import FORKED, install_hint

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise UnavailableError(f"device: CUDA support is not installed; {install_hint('cuda')}") from error

__all__ = ["LEGACY_STREAM", "Context", "beside_capture", "checked", "cu", "handle", "is_capturing"]

LEGACY_STREAM = 1
_FORKED = f"CUDA {FORKED}"
_ADVICE = "install version 580 or later"
_FATAL_ERRORS = re.compile(
    "ILLEGAL_|MISALIGNED_|UNCORRECTABLE|LAUNCH_FAILED|LAUNCH_TIMEOUT|ASSERT|HARDWARE_STACK|INVALID_PC|ADDRESS_SPACE"
    "|CONTAINED|CONTEXT_IS_DESTROYED"
)
"""After one of these, the driver fails every call of the process."""


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a driver call gave, if any."""
    if status := returned[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise UnavailableError(f"device: {_FORKED}")
        if status == cu.CUresult.CUDA_ERROR_DEVICE_UNAVAILABLE:
            raise UnavailableError("device: the GPU is reserved for another process")
        if _FATAL_ERRORS.search(status.name):
            raise UnavailableError(
                f"device: CUDA is lost after {status.name}, which any library's earlier kernel may have caused; "
                "only a new process can use it again"
            )
        raise KernelError(f"CUDA failed with {status.name}: {cu.cuGetErrorString(status)[1].decode()}")
    return returned[1] if len(returned) > 1 else None


def handle(stream: int) -> int:
    """Names the default stream outright, since the environment can make 0 mean a stream for each thread."""
    return stream or LEGACY_STREAM


def is_capturing(stream: int) -> bool:
    """The default stream is never captured, but counts as such while a stream that it would wait for is."""
    returned = cu.cuStreamIsCapturing(handle(stream))
    return bool(returned[0] == cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or checked(returned))


@contextmanager
def beside_capture() -> Iterator[None]:
    """For calls that have no part in any graph, and that would otherwise spoil one that is being captured."""
    before = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(before)


def _count_devices() -> int:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise UnavailableError(f"device: there is no NVIDIA driver here; {_ADVICE}") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    if status:
        advice = _FORKED if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED else "check the NVIDIA driver"
        raise UnavailableError(f"device: CUDA did not start ({status.name}); {advice}")
    if (present := checked(cu.cuDriverGetVersion()) // 1000) < (needed := cu.CUDA_VERSION // 1000):
        raise UnavailableError(f"device: the NVIDIA driver is for CUDA {present}, not {needed}; {_ADVICE}")
    return int(checked(cu.cuDeviceGetCount()))


class Context:
    """A GPU's primary context, which PyTorch, CuPy and JAX use too. It is created when first entered."""

    def __init__(self, index: int) -> None:
        count = _count_devices()
        if index >= count:
            raise UnavailableError(f"device: there is no cuda:{index}; the driver sees {count} GPUs")
        self.device = checked(cu.cuDeviceGet(index))
        self.is_only_gpu = count == 1
        self._handle: Any = None
        self._process = os.getpid()

    def attribute(self, name: str) -> int:
        key = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute(key, self.device)))

    def is_current(self) -> bool:
        return bool(cu.cuCtxGetCurrent()[1] == self._handle)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes it this thread's context, and afterwards restores the one that was."""
        if os.getpid() != self._process:
            raise UnavailableError(f"device: {_FORKED}")
        if self._handle is None:
            self._handle = checked(cu.cuDevicePrimaryCtxRetain(self.device))
        before = checked(cu.cuCtxGetCurrent())
        checked(cu.cuCtxSetCurrent(self._handle))
        try:
            yield
        finally:
            # Other libraries take a thread's context for its choice of GPU. With one GPU, ours may stay.
            if int(before) or not self.is_only_gpu:
                cu.cuCtxSetCurrent(before)
