"""The driver API, with its errors as exceptions. Importing this fails with advice if it is not installed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.errors import KernelError, UnavailableError
from tilewright.runtimes.base import FORKED, install_hint

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise UnavailableError(f"device: CUDA support is not installed; {install_hint('cuda')}") from error

__all__ = ["Context", "checked", "cu"]

_FORKED = f"CUDA {FORKED}"


def checked(returned: tuple[Any, ...]) -> Any:
    """The value that a driver call gave, if any."""
    if status := returned[0]:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MemoryError("the GPU is out of memory")
        if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
            raise UnavailableError(f"device: {_FORKED}")
        raise KernelError(f"CUDA failed with {status.name}: {cu.cuGetErrorString(status)[1].decode()}")
    return returned[1] if len(returned) > 1 else None


def _count_devices() -> int:
    try:
        (status,) = cu.cuInit(0)
    except (RuntimeError, OSError) as error:
        raise UnavailableError("device: there is no NVIDIA driver here; install version 580 or later") from error
    if status == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        return 0
    if status:
        advice = _FORKED if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED else "check the NVIDIA driver"
        raise UnavailableError(f"device: CUDA did not start ({status.name}); {advice}")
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
        """Makes it this thread's context, and afterwards restores any other that was."""
        if os.getpid() != self._process:
            raise UnavailableError(f"device: {_FORKED}")
        if self._handle is None:
            self._handle = checked(cu.cuDevicePrimaryCtxRetain(self.device))
        before = checked(cu.cuCtxGetCurrent())
        checked(cu.cuCtxSetCurrent(self._handle))
        try:
            yield
        finally:
            if int(before):
                cu.cuCtxSetCurrent(before)
