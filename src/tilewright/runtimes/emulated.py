"""The emulator as a device: a card of some architecture, with memory that starts undefined."""

from collections.abc import Hashable
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.emulator.cluster import Binding, Grid
from tilewright.compiler.emulator.history import History
from tilewright.compiler.emulator.interpreter import run_grid
from tilewright.compiler.emulator.memory import Region, Storage, Tensor
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import UNSIGNED
from tilewright.compiler.program import Launch
from tilewright.compiler.target import FLAGSHIPS, GpuTarget
from tilewright.errors import KernelError, UnavailableError
from tilewright.runtimes.buffers import BufferDevice, Range

MAX_THREADS = 1 << 22


def open_device(arch: str) -> "EmulatedDevice":
    return EmulatedDevice(FLAGSHIPS[arch], f"emulator:{arch}")


def emulated_threads(launch: Launch) -> int:
    return prod(launch.grid) * max(launch.kernel.threads, 32)


class EmulatedDevice(BufferDevice):
    largest_buffer = 256 << 20
    max_multiply_adds = 1 << 29
    reuses_buffers = False

    def __init__(self, target: GpuTarget, name: str) -> None:
        super().__init__(name, target)
        self.description = f"{target.name}, emulated, {target.num_sms} SMs"

    def create_buffer(self, size: int) -> Storage:
        return Storage(size)

    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, bool]:
        if not isinstance(buffer, Storage):
            raise TypeError(f"buffer: {self.name} takes no buffers of other libraries; use tw.to_device")
        return buffer, id(buffer), 0, True

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        storage, offset = self.resolve(address)
        place = slice(offset, offset + source.nbytes)
        storage.bytes[place], storage.defined[place] = source.reshape(-1).view(np.uint8), 255

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        """What nothing has written comes back as all ones, which is NaN in every float."""
        if target.nbytes:
            storage, offset = self.resolve(address)
            place = slice(offset, offset + target.nbytes)
            target[...] = (storage.bytes[place] | ~storage.defined[place]).view(target.dtype)

    def compile(self, kernel: ir.Kernel) -> ir.Kernel:
        target = self.target
        if kernel.threads > target.max_threads or kernel.shared_bytes > target.shared_bytes:
            raise KernelError(
                f"{kernel.name} needs {kernel.threads} threads and {kernel.shared_bytes:,} bytes of shared memory in "
                f"a block, and {target.name} has {target.max_threads} and {target.shared_bytes:,}"
            )
        return kernel

    def command(self, compiled: ir.Kernel, launch: Launch, arguments: list[int | Range]) -> Grid:
        if (threads := emulated_threads(launch)) > MAX_THREADS:
            raise ValueError(f"{compiled.name} is too large to emulate: {threads:,} threads, of {MAX_THREADS:,}")
        if launch.blocks % compiled.cluster:
            raise KernelError(f"{compiled.name}: {launch.blocks} blocks do not make clusters of {compiled.cluster}")
        bindings = _bind(dict(zip(compiled.parameters, arguments, strict=True)))
        return Grid(compiled, launch.grid, bindings, self.target.warp_lanes, self.target.matrix_cores)

    def submit(self, commands: list[Any]) -> None:
        for grid in commands:
            run_grid(grid)

    def submit_timed(self, commands: list[Any]) -> float:
        raise UnavailableError(f"device: {self.name} has no clock; it checks kernels, and cannot time them")


def _bind(arguments: dict[ir.Parameter, int | Range]) -> dict[str, Binding]:
    """Parameters that share an allocation share its history, in cells as small as their smallest elements."""
    bindings: dict[str, Binding] = {}
    memory: dict[ir.Buffer | ir.TensorMap, Range] = {}
    for parameter, given in arguments.items():
        if isinstance(parameter, ir.Var):
            dtype = parameter.type.dtype
            bindings[parameter.name] = np.array([[given]], UNSIGNED[dtype.bits].numpy).view(dtype.numpy)
        elif isinstance(given, Range):
            memory[parameter] = given
    cell_bytes = {
        given.buffer: min(other.dtype.size for other in memory if memory[other].buffer is given.buffer)
        for parameter, given in memory.items()
        if isinstance(parameter, ir.TensorMap) or parameter.writable
    }
    histories = {storage: History(storage.size // size) for storage, size in cell_bytes.items()}
    for parameter, (storage, offset, (first, end), shape) in memory.items():
        size = parameter.dtype.size
        bounds = max(first, -offset) // size, min(end, storage.size - offset) // size
        history, cells = histories.get(storage), size // cell_bytes.get(storage, size)
        region = Region(parameter.name, parameter.dtype, storage, offset // size, bounds, history, cells)
        bindings[parameter.name] = region
        if isinstance(parameter, ir.TensorMap) and shape:
            if any(step % 16 for step in (offset, *(stride * size for stride in shape.strides[1:]))):
                raise KernelError(f"{parameter.name}: a tensor map's address and strides must be multiples of 16 bytes")
            bindings[parameter.name] = Tensor(region, parameter.box, shape.extents, (1, *shape.strides[1:]))
    return bindings
