"""The OpenMP runtime that another library has loaded, if one has. Tilewright never loads one itself."""

import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_RUNTIME_PATH = re.compile(rb" (/.*/lib(?:gomp|omp|iomp5)[-.][^/\n]*)$", re.MULTILINE)
_PF_FORKNOEXEC = 0x40
_OMP_PAUSE_SOFT = 1
_IMPORTED_BY = os.getpid()


def loaded_library(path: str | None) -> Any:
    """A library that is already in the process, or None. Its symbols include those of the libraries that it needs."""
    if path and hasattr(os, "RTLD_NOLOAD"):
        with contextlib.suppress(OSError):
            return ctypes.PyDLL(path, os.RTLD_NOLOAD)  # Its functions keep the GIL, which makes them cheaper to call.
    return None


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class OpenMp:
    """GNU's, LLVM's and Intel's runtimes all have GNU's entry points."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self.max_threads: Callable[[], int] = library.omp_get_max_threads
        self.in_parallel: Callable[[], int] = library.omp_in_parallel
        # Not GOMP_parallel: the child of a fork in mid-region must be able to leave without meeting the team.
        functions = library.GOMP_parallel_start, library.GOMP_parallel_end, library.omp_get_thread_num
        self.entry_points = [address_of(each) for each in (*functions, self.in_parallel)]
        self.is_inherited = _may_be_inherited(self.entry_points[0])
        """After a fork, libgomp waits for ever for threads that only the parent has."""

    @staticmethod
    def find() -> "OpenMp | None":
        """PyTorch's, if there are several."""
        for path in _candidates():
            with contextlib.suppress(AttributeError):
                return OpenMp(loaded_library(path))
        return None

    def release_threads(self) -> None:
        """Ends the calling thread's team, unless it is in a region. The next region starts another."""
        with contextlib.suppress(AttributeError):  # It came with OpenMP 5.0.
            pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address_of(self._library.omp_pause_resource_all))
            pause(_OMP_PAUSE_SOFT)

    def bound_cores(self) -> set[int]:
        """Those that it pins its threads to. It pins the main thread too, which then seems to have only one."""
        library = self._library
        cores: set[int] = set()
        with contextlib.suppress(AttributeError):  # They came with OpenMP 4.5.
            for place in range(library.omp_get_num_places() if library.omp_get_proc_bind() else 0):
                library.omp_get_place_proc_ids(place, ids := (ctypes.c_int * library.omp_get_place_num_procs(place))())
                cores.update(ids)
        return cores


def _candidates() -> Iterator[str | None]:
    yield getattr(sys.modules.get("torch._C"), "__file__", None)
    if b"omp" in (maps := _report("self", "maps")):
        lines = b"\n".join(line for line in maps.splitlines() if b"omp" in line)
        yield from map(os.fsdecode, dict.fromkeys(_RUNTIME_PATH.findall(lines)))


def _may_be_inherited(address: int) -> bool:
    """Whether the code here may have been loaded before a fork, even one that came before Tilewright's import."""
    parent = str(os.getppid())
    # An exec makes a new auxiliary vector, so a parent with the same one is the process that this is a copy of.
    if (vector := _report("self", "auxv")) and vector == _report(parent, "auxv"):
        spans = re.findall(rb"^(\w+)-(\w+) ..x", _report(parent, "maps"), re.MULTILINE)
        return not spans or any(int(start, 16) <= address < int(end, 16) for start, end in spans)
    status = _report("self", "stat").rpartition(b")")[2].split()
    return os.getpid() != _IMPORTED_BY or bool(status and int(status[6]) & _PF_FORKNOEXEC)


def _report(process: str, name: str) -> bytes:
    try:
        return Path("/proc", process, name).read_bytes()
    except OSError:
        return b""
