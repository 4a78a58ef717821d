"""When a captured launch is to be programmatic.

PDL saves a microsecond or so after a kernel that lets its dependents in early, as ours do. After any other it costs
0.2 µs. Only a capture tells which kernel came before.
"""

import ctypes
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from tilewright.runtimes.base import BoundedDict
from tilewright.runtimes.cuda.driver import checked, cu

_AFTER_OURS = BoundedDict[Hashable](256)
"""For each stream, what its capture's next node would depend on if it came straight after our latest."""


@contextmanager
def pdl_pays(stream: int) -> Iterator[bool]:
    """Round the launch of a kernel that lets its own dependents in early."""
    yield _AFTER_OURS.get(stream) == _frontier(stream)
    _AFTER_OURS.put(stream, _frontier(stream))


def _frontier(stream: int) -> Hashable:
    checked(returned := cu.cuStreamGetCaptureInfo(stream))
    capture, nodes = returned[2], returned[4]
    return int(capture), tuple(map(int, nodes))


def may_be_capturing(stream: int) -> bool:
    """As quickly as possible, since every launch asks."""
    status = ctypes.c_int()
    _is_capturing()(stream, status)
    return bool(status.value == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE)


@cache
def _is_capturing() -> Any:
    address = checked(cu.cuGetProcAddress(b"cuStreamIsCapturing", 12000, 0))
    return ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(ctypes.c_int))(int(address))
