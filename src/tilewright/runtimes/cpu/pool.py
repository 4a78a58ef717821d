"""Runs a kernel's blocks on native threads. A hand-off between Python threads would cost as much as a small product."""

import ctypes
import os
import re
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_ulong, c_void_p, py_object
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from tilewright.compiler.sizes import round_up
from tilewright.errors import UnavailableError
from tilewright.runtimes.cpu.host import host_architecture
from tilewright.runtimes.cpu.jit import Library
from tilewright.runtimes.cpu.openmp import OpenMp, address_of
from tilewright.runtimes.cpu.threads import LIMITS, MAX_THREADS
from tilewright.runtimes.locks import NativeLock

_RECORD_WORDS = 16
_WORKERS, _HELD_LOCK, _OPENMP = 1, 3, slice(4, 8)
_STATE, _LOCK, _SCRATCH, _POOL, _FIRST_BLOCK = range(5)
_IDLE, _WORKING = 0, 3
_SPINS = 100_000
"""A few milliseconds: enough to bridge a straggler and the Python between two products. Waking costs far more."""
_STANDSTILL_SECONDS = 1.0
_THREAD_FAILED = c_ulong(-1).value
_METH_FASTCALL = 0x80
_X86 = {
    "relax": "call void @llvm.x86.sse2.pause()",
    "read_mode": """%mxcsr = alloca i32
  call void @llvm.x86.sse.stmxcsr(ptr %mxcsr)
  %mode.32 = load i32, ptr %mxcsr
  %mode = zext i32 %mode.32 to i64""",
    "write_mode": """%mxcsr = alloca i64
  store i64 %mode, ptr %mxcsr
  call void @llvm.x86.sse.ldmxcsr(ptr %mxcsr)""",
}
_ARM = {
    "relax": "call void @llvm.aarch64.isb(i32 15)",
    "read_mode": "%mode = call i64 @llvm.aarch64.get.fpcr()",
    "write_mode": "call void @llvm.aarch64.set.fpcr(i64 %mode)",
}
_OTHER = {"relax": "", "read_mode": "%mode = add i64 0, 0", "write_mode": ""}


def pool_source(architecture: str) -> str:
    instructions = {"x86_64": _X86, "amd64": _X86, "aarch64": _ARM}.get(architecture, _OTHER)
    return Template(Path(__file__).with_suffix(".ll").read_text("utf-8")).substitute(instructions, spins=_SPINS)


@cache
def _library() -> Library:
    source = pool_source(host_architecture())
    for name in re.findall(r"^declare \w+ @(Py\w+)", source, re.MULTILINE):
        llvm.add_symbol(name, _python_api(name))
    if sys.platform == "win32":
        yield_core, clock = ctypes.windll.kernel32.SwitchToThread, ctypes.cdll.ucrtbase._timespec64_get
    else:
        yield_core, clock = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).timespec_get
    llvm.add_symbol("tilewright_yield", address_of(yield_core))
    llvm.add_symbol("tilewright_timespec_get", address_of(clock))
    library = Library(source)
    ctypes.pythonapi.Py_IncRef(py_object(library))  # Workers run it while the interpreter shuts down.
    llvm.add_symbol("tilewright_is_abandoned", library.address("tilewright_is_abandoned"))
    return library


def _python_api(name: str) -> int:
    return address_of(getattr(ctypes.pythonapi, name))


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


def _builtin(name: str) -> Any:
    """One of the library's functions, as Python's own are called."""
    definition = _MethodDef(name.encode(), _library().address(name), _METH_FASTCALL, None)
    new = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, c_void_p)(_python_api("PyCFunction_NewEx"))
    return new(ctypes.addressof(definition), definition, None)  # As its `self`, the definition lives as long.


class Job(NamedTuple):
    """A launch that lacks only the call's words."""

    fields: bytes
    scratch_bytes: int
    threads: int
    allowed: Callable[[], int]
    """The most threads that any of the caller's products may use just now."""
    library: Library
    """This keeps the kernel's code loaded."""


def job_fields(kernel: int, blocks: int, arguments: Sequence[int], positions: dict[int, int]) -> bytes:
    """`positions` says which of the call's words to add to an argument, by its place."""
    fields = [kernel, -1, blocks, -1]
    for place, argument in enumerate(arguments):
        fields += argument % 2**64, positions.get(place, -1)
    return struct.pack("Qq" * (len(fields) // 2), *fields)


class _Scratch:
    """Memory aligned to a page, with room for a %Listener before it. Only the pages in use become resident."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._memory = np.empty(size + 2 * 4096, np.uint8)
        self.address = round_up(self._memory.ctypes.data, 4096) + 4096


class _Team:
    """A %Pool and its %Workers, each with scratch. It has threads of its own, or else borrows OpenMP's."""

    def __init__(self, openmp: OpenMp | None) -> None:
        self.openmp = openmp
        self._scratches: list[_Scratch] = []
        self._ready_size = 0
        # Never freed: workers read it while the interpreter shuts down.
        calloc = ctypes.PYFUNCTYPE(c_void_p, ctypes.c_size_t, ctypes.c_size_t)(_python_api("PyMem_RawCalloc"))
        self.address = round_up(calloc(MAX_THREADS + 3, 8 * _RECORD_WORDS), 128)
        workers = self.address + 2 * 8 * _RECORD_WORDS
        self._records: Any = (c_void_p * _RECORD_WORDS * MAX_THREADS).from_address(workers)
        self._header: Any = (c_void_p * _RECORD_WORDS).from_address(self.address)
        self._header[_WORKERS], self._header[_HELD_LOCK] = workers, NativeLock().address
        if openmp:
            self._header[_OPENMP] = [*openmp.entry_points]

    def is_working(self) -> bool:
        return any(record[_STATE] == _WORKING for record in self._records)

    def disband(self) -> None:
        """A child has none of the threads, and a product that a signal handler interrupted must not wait for them."""
        self._header[_OPENMP] = [None] * 4
        for record in self._records[: len(self._scratches)]:
            record[_STATE] = _IDLE

    def prepare(self, helpers: int, scratch_bytes: int) -> int:
        """Gives every worker enough scratch, and adds more. Returns how many of `helpers` there are."""
        if scratch_bytes > self._ready_size:
            for number in range(len(self._scratches)):
                self._scratches[number] = self._equip(number, scratch_bytes)
            self._ready_size = scratch_bytes
        while helpers > (number := len(self._scratches)):
            record, scratch = self._records[number], self._equip(number, self._ready_size)
            record[_POOL], record[_FIRST_BLOCK] = self.address, number + 1
            if not (self.openmp or self._start_thread(record)):
                return number
            self._scratches.append(scratch)
        return helpers

    def _equip(self, number: int, scratch_bytes: int) -> _Scratch:
        scratch = _Scratch(scratch_bytes)
        self._records[number][_SCRATCH] = scratch.address
        return scratch

    @staticmethod
    def _start_thread(record: Any) -> bool:
        start = ctypes.PYFUNCTYPE(c_ulong, c_void_p, c_void_p)(_python_api("PyThread_start_new_thread"))
        serve = _library().address("serve")
        if record[_LOCK] is None:  # Otherwise an interrupted call has started this one.
            with LIMITS.unpinned():
                record[_LOCK] = NativeLock().address
                if start(serve, ctypes.addressof(record)) == _THREAD_FAILED:
                    record[_LOCK] = None
        return record[_LOCK] is not None


class _Pool:
    """Callers take turns with our own threads. OpenMP gives each caller a team, so those work side by side."""

    def __init__(self) -> None:
        self._launch = _builtin("launch")
        self._spare: list[_Scratch] = []
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._prepare_for_fork, after_in_child=self._survive_fork)

    def _prepare_for_fork(self) -> None:
        """A team that our products started would hang the child's first parallel region, whichever library's it was."""
        for openmp in {team.openmp for team in self._teams if team.openmp}:
            openmp.release_threads()

    def _survive_fork(self) -> None:
        for team in self._teams:
            team.disband()
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._turn, self._turns, self._is_busy = threading.RLock(), 0, False
        self._own_team = _Team(None)
        self._teams = [self._own_team]
        self._spare_teams: list[_Team] = []

    def run(self, job: Job, words: tuple[int, ...], allowed: int) -> None:
        """With a job, it is a `Runner`."""
        fields, scratch_bytes, threads, _, _ = job
        try:
            own = self._spare.pop()
        except IndexError:
            own = _Scratch(scratch_bytes)
        if own.size < scratch_bytes:
            own = _Scratch(scratch_bytes)
        could, teams = False, self._teams
        # The limit may have fallen since this was planned. And a signal handler may run at any point, and do anything.
        if threads > 1 and (allowed := allowed or job.allowed()) > 1:
            helpers = (threads if threads < allowed else allowed) - 1
            if openmp := LIMITS.openmp_for(allowed):
                could = self._run_on_openmp(openmp, job, words, own, helpers)
            else:
                could = self._run_on_own_threads(job, words, own, helpers)
        if not could:
            self._launch(fields, words, own.address, 0, 0)
        elif teams is not self._teams:
            raise UnavailableError("device: a signal handler forked this process in mid-product, so it is unfinished")
        self._spare.append(own)

    def _run_on_openmp(self, openmp: OpenMp, job: Job, words: tuple[int, ...], own: _Scratch, helpers: int) -> bool:
        spare = self._spare_teams
        try:
            team = spare.pop()
        except IndexError:
            team = None
        if team is None or team.openmp is not openmp:
            self._teams.append(team := _Team(openmp))
        try:
            helpers = team.prepare(helpers, job.scratch_bytes)
            if openmp.is_inherited:  # A signal handler has just forked.
                return False
            self._launch(job.fields, words, own.address, team.address, helpers)
        finally:
            spare.append(team)
        return True

    def _run_on_own_threads(self, job: Job, words: tuple[int, ...], own: _Scratch, helpers: int) -> bool:
        turn, team = self._turn, self._own_team
        try:
            # If it is busy, this is a signal handler, and the workers are on the product that it interrupted.
            if not (turn.acquire(False) or self._await_turn()) or self._is_busy:
                return False
            try:
                self._is_busy = True
                self._turns += 1
                if helpers := team.prepare(helpers, job.scratch_bytes):
                    self._launch(job.fields, words, own.address, team.address, helpers)
            finally:
                self._is_busy = False
        finally:
            try:  # noqa: SIM105 (Ctrl-C could strike inside `suppress`, before the release)
                turn.release()
            except RuntimeError:  # It was never had.
                pass
        return helpers > 0

    def _await_turn(self) -> bool:
        """Gives up if the pool stands still: its holder is then in a signal handler, which may wait for this thread."""
        while True:
            turns = self._turns
            if self._turn.acquire(timeout=_STANDSTILL_SECONDS):
                return True
            if turns == self._turns and not self._own_team.is_working():
                return False


pool = cache(_Pool)
