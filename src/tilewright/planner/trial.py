"""OpenCL promises nothing about matrix cores, so a kernel for them is used only once it has proved itself."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import ROWS
from tilewright.compiler.program import Slot
from tilewright.compiler.target import GpuTarget, Target
from tilewright.errors import KernelError
from tilewright.gemm.epilogue.formula import PLAIN, Epilogue
from tilewright.gemm.formats import element_type
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.planner.choose import Choice
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import dense_slabs

if TYPE_CHECKING:
    from tilewright.schedules.mma.schedule import Mma


def is_on_trial(target: Target, choice: Choice) -> TypeGuard[GpuTarget]:
    return isinstance(target, GpuTarget) and target.api == "opencl" and choice.schedule.innermost.family == "mma"


def require_trusted(device: Device, target: GpuTarget, choice: Choice) -> None:
    problem, schedule = after_prologue(choice.problem, target), choice.schedule.innermost
    if problem.is_quantised:
        problem = next(iter(dense_slabs(problem, target)))
    inputs = tuple((each.dtype, each.nearest_axis == ROWS) for each in (problem.a[0], problem.b[0]))
    if failure := _trial(device, target, schedule, inputs, accumulator_type(problem.acc)):
        raise KernelError(failure)


@lru_cache(KERNELS_KEPT)
def _trial(
    device: Device, target: GpuTarget, schedule: "Mma", inputs: tuple[tuple[DType, bool], ...], acc: DType
) -> str | None:
    """Multiplies small integers through every warp and stage, and past each edge. Says what went wrong, if anything.

    `inputs` has the types of A and B, and whether each is column-major.
    """
    m, n, k = schedule.tile_m + 16, schedule.tile_n + 32, (schedule.stages + 1) * schedule.tile_k + 16
    generator = np.random.default_rng(0)
    a, b = (generator.integers(0, 5, shape, np.int16) for shape in ((m, k), (k, n)))
    # A check on one random combination of the columns spares us a product of our own.
    weights = generator.integers(1, 1 << 16, n)
    expected = (a * (b * weights).sum(axis=1)).sum(axis=1)

    hosts = [
        x.astype(dtype.numpy, "F" if by_columns else "C") for x, (dtype, by_columns) in zip((a, b), inputs, strict=True)
    ]
    hosts.append(np.full((m, n), 99, acc.numpy))
    arrays = tuple(map(_operand, "abd", (Role.A, Role.B, Role.OUTPUT), hosts))
    problem = Problem(arrays, acc, Epilogue.typed(PLAIN, acc, (), (acc,)))
    program = schedule.program(problem, target)
    memory = [device.allocate(size, DEFAULT_STREAM) for size in (*(h.nbytes for h in hosts), program.workspace_bytes)]
    try:
        for allocation, host in zip(memory, hosts, strict=False):
            device.upload(allocation.address, host.ravel("K"), DEFAULT_STREAM)
        device.load(program)(tuple(each.address for each in memory), DEFAULT_STREAM)()
        device.download(hosts[2].reshape(-1).view(np.uint8), memory[2].address, DEFAULT_STREAM)
    except KernelError as error:
        return str(error)
    return None if np.array_equal((hosts[2] * weights).sum(axis=1), expected) else "it failed a self-check"


def _operand(name: str, role: Role, host: np.ndarray[Any, Any]) -> Operand:
    strides = host.strides[0] // host.itemsize, host.strides[1] // host.itemsize
    return Operand(name, role, element_type(host.dtype, name), (host.shape[0], host.shape[1]), strides, (), Slot(name))
