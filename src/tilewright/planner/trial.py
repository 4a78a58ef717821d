"""Loads the chosen kernels, and chooses again where a driver can do less than its device's description says.

OpenCL promises nothing about matrix cores, so a kernel for them is used only once it has proved itself.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.epilogue.formula import PLAIN, Epilogue
from tilewright.errors import KernelError, TooManyThreadsError, UnavailableError
from tilewright.ir.types import DType
from tilewright.layout import ROWS
from tilewright.planner.choose import Choice, choose, innermost
from tilewright.problem import Matrix, Problem
from tilewright.program import Slot
from tilewright.runtimes.base import DEFAULT_STREAM, Binder, Device
from tilewright.schedules.base import KERNELS_KEPT, Schedule
from tilewright.schedules.gemm import sum_type
from tilewright.schedules.mma.schedule import Mma
from tilewright.schedules.repack import nearest_axis
from tilewright.target import GpuTarget, Target


def choose_and_load(problem: Problem, device: Device, wanted: object) -> tuple[Choice, Binder]:
    target = device.target
    while True:
        try:
            return _choose_and_load(problem, device, target, wanted)
        except TooManyThreadsError as refusal:
            assert isinstance(target, GpuTarget)
            if isinstance(wanted, Schedule) or refusal.most >= target.most_threads:
                raise
            target = replace(target, most_threads=refusal.most)


def _choose_and_load(problem: Problem, device: Device, target: Target, wanted: object) -> tuple[Choice, Binder]:
    choice = choose(problem, target, wanted)
    schedule = innermost(choice.ranking[0][1])
    if not (isinstance(schedule, Mma) and isinstance(target, GpuTarget) and target.api == "opencl"):
        return choice, device.load(choice.program)

    transposes = tuple(nearest_axis(each) == ROWS for each in (choice.problem.a, choice.problem.bs[0]))
    if (fault := _trial(device, target, schedule, problem.a.dtype, sum_type(problem.acc), transposes)) is None:
        try:
            return choice, device.load(choice.program)
        except KernelError as error:
            fault = _unbuilt(error)
    if wanted is not None:
        raise UnavailableError(f"schedule: {device.name} cannot use its matrix cores, because {fault}")
    choice = choose(problem, replace(target, matrix_cores=""))
    return choice._replace(refusals=choice.refusals | {Mma.family: fault}), device.load(choice.program)


def _unbuilt(error: KernelError) -> str:
    return f"its kernel does not build or run here ({' '.join(str(error).split())[:200]})"


@lru_cache(KERNELS_KEPT)
def _trial(
    device: Device, target: GpuTarget, schedule: Mma, dtype: DType, acc: DType, transposes: tuple[bool, ...]
) -> str | None:
    """Multiplies small integers through every warp and stage, and past each edge. Says what went wrong, if anything."""
    m, n, k = schedule.tile_m + 16, schedule.tile_n + 32, (schedule.stages + 1) * schedule.tile_k + 16
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-4, 5, shape, np.int16) for shape in ((m, k), (k, n)))
    # A check on one random combination of the columns spares us a product of our own.
    weights = generator.integers(1, 1 << 16, n)
    expected = (a * (b * weights).sum(axis=1)).sum(axis=1)

    hosts = [each.astype(dtype.numpy, "F" if t else "C") for each, t in zip((a, b), transposes, strict=True)]
    hosts.append(np.full((m, n), 99, acc.numpy))
    left, right, result = (
        _matrix(name, host, each) for name, host, each in zip("abd", hosts, (dtype, dtype, acc), strict=True)
    )
    problem = Problem(left, (right,), (), (result,), (), acc, Epilogue.typed(PLAIN, acc, (), (acc,)), tuple("abd"))
    program = schedule.program(problem, target)
    memory = [device.allocate(size, DEFAULT_STREAM) for size in (*(h.nbytes for h in hosts), program.workspace_bytes)]
    try:
        for allocation, host in zip(memory, hosts, strict=False):
            device.upload(allocation.address, host.ravel("K"), DEFAULT_STREAM)
        device.load(program)(tuple(each.address for each in memory), DEFAULT_STREAM)()
        device.download(hosts[2].reshape(-1).view(np.uint8), memory[2].address, DEFAULT_STREAM)
    except KernelError as error:
        return _unbuilt(error)
    return None if np.array_equal((hosts[2] * weights).sum(axis=1), expected) else "its kernel failed a self-check"


def _matrix(name: str, host: np.ndarray[Any, Any], dtype: DType) -> Matrix:
    (rows, columns), (row_bytes, column_bytes) = host.shape, host.strides
    return Matrix(name, dtype, (rows, columns), (row_bytes // dtype.size, column_bytes // dtype.size), (), Slot(name))
