"""The host's processor as a device."""

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.isa.cpu import PLAIN_LLVM, POOLED_LLVM, extensions_used
from tilewright.compiler.printers.llvm import print_llvm
from tilewright.compiler.program import Launch, Program
from tilewright.compiler.sizes import evaluate
from tilewright.compiler.target import AMX, CpuTarget
from tilewright.errors import UnavailableError
from tilewright.runtimes.base import Allocation, ArgumentWords, Binder, Device, HostBinder, Runner, keeping_loaded
from tilewright.runtimes.cpu.host import extensions, host_target, integer_dots, request_amx
from tilewright.runtimes.cpu.jit import Library
from tilewright.runtimes.cpu.pool import Job, job_fields, pool
from tilewright.runtimes.cpu.threads import LIMITS
from tilewright.runtimes.machine import require_host_memory

_VECTOR_NAMES = {(64, 32): "AVX-512", (32, 16): "AVX", (16, 32): "NEON"}


def open_device(index: int) -> "CpuDevice":
    if index:
        raise UnavailableError(f"device: there is no cpu:{index}; all the cores together are 'cpu'")
    return CpuDevice()


class CpuDevice(Device):
    """Every call has finished when it returns."""

    name = "cpu"
    is_host = True

    def __init__(self, target: CpuTarget | None = None) -> None:
        """Any target's kernels run on any host: vectors are split or joined, and missing instructions spelt out.

        A given target's thread count is fixed. The host's own follows the process's limits.
        """
        self.follows_thread_limits = target is None
        self._first_target = target = target or host_target()
        self._allowed = LIMITS.allowed if self.follows_thread_limits else lambda: target.threads
        self._targets = {target.threads: target}
        is_native = target.integer_dot in integer_dots(target.vector_bytes) and target.extensions <= extensions()
        self._variants = (POOLED_LLVM,) if is_native else (POOLED_LLVM, PLAIN_LLVM)

    @property
    def target(self) -> CpuTarget:  # type: ignore[override]
        if (threads := self._allowed()) not in self._targets:
            self._targets[threads] = replace(self._first_target, threads=threads)
        return self._targets[threads]

    @property
    def description(self) -> str:  # type: ignore[override]
        target = self.target
        vectors = _VECTOR_NAMES.get((target.vector_bytes, target.vector_registers), "128-bit vectors")
        threads = "1 thread" if target.threads == 1 else f"{target.threads} threads"
        return f"{target.name}, {vectors}, {threads}"

    def source(self, kernel: Kernel) -> str:
        return print_llvm(kernel, self._variants)

    def load(self, program: Program) -> Binder:
        launches = [_CpuLaunch(launch, program, self._variants, self._allowed) for launch in program.launches]
        return _CpuProgram(launches)

    def allocate(self, size: int, stream: int) -> Allocation:
        require_host_memory(size, "an array")
        memory = np.empty(size + 64, np.uint8)
        return Allocation(-(-memory.ctypes.data // 64) * 64, memory)

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)


@keeping_loaded
def _library(kernel: Kernel, variants: tuple[str, ...]) -> Library:
    if PLAIN_LLVM not in variants and extensions_used(kernel) & AMX and not request_amx():
        raise UnavailableError("device: the operating system does not let this process use AMX")
    return Library(print_llvm(kernel, variants))


class _CpuProgram(HostBinder):
    def __init__(self, launches: "list[_CpuLaunch]") -> None:
        self._launches = launches

    def runner(self, size: int) -> Runner:
        runners = [launch.runner(size) for launch in self._launches]

        def run_all(words: tuple[int, ...], allowed: int) -> None:
            for run in runners:
                run(words, allowed)

        return runners[0] if len(runners) == 1 else run_all


class _CpuLaunch:
    def __init__(self, launch: Launch, program: Program, variants: tuple[str, ...], allowed: Callable[[], int]) -> None:
        kernel, self._allowed = launch.kernel, allowed
        self._run = pool().run  # First, as kernels link against it.
        self._library = _library(kernel, variants)
        self._function = self._library.address(kernel.name)
        self._arguments = ArgumentWords(launch, program)
        self._blocks, self._workers, self._scratch_bytes = launch.blocks, launch.workers, kernel.shared_bytes

    def runner(self, size: int) -> Runner:
        arguments, threads = self._arguments.unfilled(size), evaluate(self._workers, size)
        fields = job_fields(self._function, evaluate(self._blocks, size), arguments, self._arguments.positions)
        return partial(self._run, Job(fields, self._scratch_bytes, threads, self._allowed, self._library))
