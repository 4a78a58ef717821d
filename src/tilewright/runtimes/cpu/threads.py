"""How many threads a product may use, by the limits that the process has at this moment, and whose threads they are."""

import contextlib
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic

from tilewright.runtimes.cpu.openmp import OpenMp, loaded_library
from tilewright.runtimes.machine import usable_cores

MAX_THREADS = 1024
_RECOUNT_SECONDS = 1.0
"""Reading a container's quota takes longer than many a product."""
_OPENBLAS_NAMES = ("scipy_openblas_{}64_", "scipy_openblas_{}", "openblas_{}64_", "openblas_{}")
_OPENBLAS_MAX_THREADS = 64


def set_num_threads(threads: int | None) -> None:
    """Sets how many threads products on the CPU use from now on, in the whole process. None restores the default."""
    if threads is not None:
        if isinstance(threads, bool) or not hasattr(threads, "__index__"):
            raise TypeError(f"threads must be a whole number or None, but is {threads!r}")
        if not 1 <= (threads := operator.index(threads)) <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, but is {threads}")
    LIMITS.requested = threads


def get_num_threads() -> int:
    """The most threads that a product on the CPU would use, if this thread started one now.

    It is the count given to `set_num_threads`, or else TILEWRIGHT_THREADS. By default it is the number of the process's
    cores, within a container's quota, OMP_NUM_THREADS, threadpoolctl's limits and `torch.set_num_threads`.
    """
    return LIMITS.allowed()


class _Caller(threading.local):
    uses_pytorch = False


CALLER = _Caller()


class _Limits:
    def __init__(self) -> None:
        self.requested: int | None = None
        self.cores = 1
        self._openmp: OpenMp | None = None
        self._has_pytorch = False
        self._modules, self._recount_at = 0, 0.0
        self._from_environment: int | None = None
        self._openmp_threads: Callable[[], int] | None = None
        self._blas: tuple[Callable[[], int], int] | None = None
        self._omp_num_threads = MAX_THREADS
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._survive_fork)

    def allowed(self) -> int:
        """It is on every threaded call's path."""
        if len(sys.modules) != self._modules or monotonic() > self._recount_at:
            self._look_around()
        if chosen := self.requested or self._from_environment:
            return chosen
        threads = self._openmp_threads() if self._openmp_threads else self._omp_num_threads
        if self._blas and (blas_threads := self._blas[0]()) != self._blas[1] and blas_threads < threads:
            threads = blas_threads
        return threads if threads < self.cores else self.cores

    def openmp_for(self, threads: int) -> OpenMp | None:
        """The runtime, if products of up to this many threads should run on the caller's team.

        Every region wakes the whole team, as libgomp ends and starts threads when its size changes. And each calling
        thread has a team of its own, which only one that uses PyTorch is likely to have started.
        """
        if len(sys.modules) != self._modules:
            self._look_around()
        if (openmp := self._openmp) is None or openmp.is_inherited:
            return None
        members = (self._openmp_threads or openmp.max_threads)()
        if CALLER.uses_pytorch:
            fits = threads <= members
        else:
            fits = threads == members and threading.current_thread() is threading.main_thread()
        return openmp if fits or openmp.in_parallel() else None

    @contextlib.contextmanager
    def unpinned(self) -> Iterator[None]:
        """Threads started in here may run on all of OpenMP's cores, and not just the one that it gave their starter."""
        if not (self._openmp and hasattr(os, "sched_setaffinity") and (cores := self._openmp.bound_cores())):
            yield
            return
        own = os.sched_getaffinity(0)
        try:
            os.sched_setaffinity(0, own | cores)
            yield
        finally:
            os.sched_setaffinity(0, own)

    def _look_around(self) -> None:
        """A runtime arrives with an import, so the number of modules says when to search again."""
        modules, known = len(sys.modules), self._openmp
        if not self._modules:
            self._from_environment, self._blas = _tilewright_threads(), _numpys_blas()
        if modules != self._modules and not self._has_pytorch:
            # PyTorch's own function also passes its setting on to a new thread.
            pytorch_threads = getattr(sys.modules.get("torch._C"), "get_num_threads", None)
            if pytorch_threads or known is None:
                self._openmp = OpenMp.find()
            self._openmp_threads = pytorch_threads or (self._openmp.max_threads if self._openmp else None)
            self._has_pytorch = pytorch_threads is not None
        if self._openmp is not known or monotonic() > self._recount_at:
            self.cores = min(usable_cores(self._openmp.bound_cores() if self._openmp else ()), MAX_THREADS)
            self._omp_num_threads = _count_in("OMP_NUM_THREADS") or MAX_THREADS
            self._recount_at = monotonic() + _RECOUNT_SECONDS
        self._modules = modules

    def _survive_fork(self) -> None:
        self._recount_at = 0.0
        if self._openmp:
            self._openmp.is_inherited = True


def _tilewright_threads() -> int | None:
    if not (text := os.environ.get("TILEWRIGHT_THREADS", "").strip()):
        return None
    if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
        raise ValueError(f"TILEWRIGHT_THREADS must be a whole number from 1 to {MAX_THREADS}, but is {text!r}")
    return int(text)


def _count_in(variable: str) -> int:
    """The first of a list such as "4,2". Nonsense gives 0, since the variable's owner would ignore it too."""
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() else 0


def _numpys_blas() -> tuple[Callable[[], int], int] | None:
    """The count that threadpoolctl changes, and what it was at the start, which is no limit of anyone's choosing."""
    module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get("numpy.core._multiarray_umath")
    library = loaded_library(getattr(module, "__file__", None))
    for name in _OPENBLAS_NAMES:
        with contextlib.suppress(AttributeError):
            threads, cores = (getattr(library, name.format(each)) for each in ("get_num_threads", "get_num_procs"))
            asked = _count_in("OPENBLAS_NUM_THREADS") or _count_in("OMP_NUM_THREADS") or _OPENBLAS_MAX_THREADS
            return threads, max(threads(), min(cores(), asked))
    return (library.MKL_Get_Max_Threads, 0) if hasattr(library, "MKL_Get_Max_Threads") else None


LIMITS = _Limits()
