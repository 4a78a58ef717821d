"""A user's finished kernel: its source in each language, and running it on each device."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from tilewright.api.arrays.lookup import KINDS, NUMPY
from tilewright.api.arrays.packed_views import PackedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import choose_device, in_order_with
from tilewright.api.user_kernels.arguments import number_of, whole_number
from tilewright.api.user_kernels.printing import without_prints
from tilewright.api.user_kernels.size_rules import check_size
from tilewright.compiler.emulator.overflow import watch_overflow
from tilewright.compiler.emulator.uniformity import non_uniform_barrier
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS
from tilewright.compiler.ir.serialise import serialise
from tilewright.compiler.ir.types import F16, F64, I64, U64, UNSIGNED, DType
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.printers.languages import LANGUAGES, print_in
from tilewright.compiler.program import Launch, Program, Slot
from tilewright.compiler.target import FLAGSHIPS, CpuTarget, GpuTarget, Target
from tilewright.compiler.writer.draft import ANY_TARGET
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.errors import KernelError, MissingTypeError, UnavailableError, warn
from tilewright.export.user_kernel import UserKernel
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.buffers import SAME_BUFFER
from tilewright.runtimes.emulated import EmulatedDevice

_SPELLINGS = {"cuda": {"ptx"}, "hip": {"amdgcn"}, "opencl": {"ptx", "amdgcn"}}
_MAX_BLOCKS = 2**31 - 1
_STAND_INS: dict[str, Target] = {
    # Only a product of tiles needs more than the oldest card has.
    "cuda": replace(FLAGSHIPS["sm_80"], native_floats=(F16,)),
    "hip": GpuTarget(name="hip", api="hip", has_f64=True, native_floats=(F16,)),
    "opencl": GpuTarget(name="opencl", api="opencl", has_f64=True, native_floats=(F16,)),
    "wgsl": GpuTarget(name="wgsl", api="webgpu"),
    "llvm": ANY_TARGET,
}
"""What each language's source is written for."""


@dataclass(eq=False)
class Kernel:
    """What `KernelWriter.finish` gives."""

    _name: str
    _write_for: Callable[[Target], KernelWriter]
    _parameters: Mapping[str, ir.Var | ir.Buffer]
    """By the user's names, with those that the kernel never uses."""
    _multiples: Mapping[str, int]
    _minimums: Mapping[str, int]
    """What its views need of the scalars, by the user's names."""
    _dtypes: frozenset[DType]
    _instructions: tuple[MatrixInstruction, ...]
    _signed_operations: Sequence[tuple[ir.Op, ir.Line]]
    _written: dict[tuple[Target, bool], ir.Kernel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._portable = self._finished(ANY_TARGET)
        stores = (each for each in ir.walk(self._portable.body) if isinstance(each, ir.Store))
        if not any(each.target.buffer.space == "global" for each in stores):
            raise KernelError("the kernel stores to no output, so it would do nothing")

    def __getstate__(self) -> bytes:
        """What waits for a target is closures, which pickle itself refuses."""
        return bytes(cloudpickle.dumps({**vars(self), "_written": {}}))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def __repr__(self) -> str:
        return f"<kernel {self._name}({', '.join(self._parameters)}), {self._portable.threads} threads a block>"

    def _finished(self, target: Target) -> ir.Kernel:
        return self._write_for(target).finish(self._name, "A kernel written with tw.KernelWriter.")

    def _for(self, target: Target, subject: str = "", prints: bool = False) -> ir.Kernel:
        """As that target runs it. It refuses one that lacks a type, an instruction or a resource."""
        subject = subject or f"target: {target.name}"
        self._check_types(subject, target.has_f64, target.has_i64)
        self._check_instructions(target, subject)
        if (kernel := self._written.get((target, prints))) is None:
            kernel = self._finished(target) if prints else without_prints(self._finished(target))
            kernel = self._written[target, prints] = serialise(kernel) if isinstance(target, CpuTarget) else kernel
        if isinstance(target, GpuTarget):
            _check_resources(kernel, target, subject)
            if target.api == "webgpu" and self._refusal_by_browsers:
                warn(self._refusal_by_browsers)  # Unlike browsers, wgpu runs it.
        return kernel

    @cached_property
    def _refusal_by_browsers(self) -> str | None:
        return non_uniform_barrier(self._portable)

    def source(self, language: str) -> str:
        """In "cuda", "hip", "opencl", "wgsl" or "llvm", or for an architecture such as "gfx942".

        Its first comment says how to launch it.
        """
        if not isinstance(language, str) or language not in (*LANGUAGES, *FLAGSHIPS):
            raise ValueError(f"language must be one of {', '.join((*LANGUAGES, *FLAGSHIPS))}, but is {language!r}")
        target, subject = FLAGSHIPS.get(language) or _STAND_INS[language], f"language: {language}"
        if language in FLAGSHIPS:
            return print_in(FLAGSHIPS[language].api, self._for(target, subject))
        self._check_types(subject, target.has_f64, target.has_i64)
        for each in self._instructions:
            if _SPELLINGS.get(language, set()).isdisjoint(each.spellings):
                raise UnavailableError(f"{subject} has no {each.name}, which is for {each.arch}")
        if language == "wgsl" and self._refusal_by_browsers:
            warn(self._refusal_by_browsers)
        kernel = without_prints(self._finished(target))
        return print_in(language, serialise(kernel) if language == "llvm" else kernel)

    def run(self, /, blocks: int | tuple[int, ...], device: Any = None, **arguments: Any) -> None:
        """Runs a grid of `blocks`, along up to three axes, with an argument for each parameter, by name.

        Arrays are contiguous, and of the declared type. Those on the host are copied to the device, and outputs
        back. `device` is by default where the arrays are.
        """
        self._check_names(arguments)
        scalars, arrays = {}, {}
        for name, parameter in self._parameters.items():
            if isinstance(parameter, ir.Var):
                dtype = parameter.type.dtype
                number = np.array(number_of(arguments[name], dtype, name), dtype.numpy)
                if dtype.is_integer:
                    check_size(int(number), name, self._multiples.get(name, 1), self._minimums.get(name))
                scalars[parameter.name] = int(number.view(UNSIGNED[dtype.bits].numpy))
            else:
                arrays[name] = parameter, _flat_view(arguments[name], parameter, name)
        chosen = choose_device(device, [view for _, view in arrays.values()], list(arrays))
        kernel = self._for(chosen.target, f"device: {chosen.name}", prints=isinstance(chosen, EmulatedDevice))
        _check_memory(kernel, arrays, chosen)
        if prod(grid := _grid(blocks, kernel, chosen.target)):
            self._launch(kernel, grid, chosen, scalars, dict(arrays.values()))
            for name, (buffer, _) in arrays.items():
                if buffer.writable:
                    KINDS[type(arguments[name])].written((arguments[name],))

    def export(
        self, folder: str | os.PathLike[str], target: str, *, name: str | None = None, force: bool = False
    ) -> dict[str, Any]:
        """Writes it, a manifest and a host wrapper into `folder`, as `Plan.export` does. Gives the manifest.

        `name` is the prefix of every file and symbol, and by default the kernel's own name.
        """
        from tilewright.export.bundle import export
        from tilewright.export.targets import named_target

        exported = self._exported(named_target(target, argument="target"))
        return export(exported, Path(folder), self._name.removeprefix("tw_") if name is None else name, force)

    def _exported(self, target: Target) -> UserKernel:
        kernel, parameters = self._for(target), self._parameters
        widths = {name: _widest_access(kernel, x) for name, x in parameters.items() if isinstance(x, ir.Buffer)}
        return UserKernel(kernel, target, parameters, widths, self._multiples, self._minimums)

    def _launch(
        self,
        kernel: ir.Kernel,
        grid: list[int],
        device: Device,
        scalars: dict[str, int],
        views: dict[ir.Buffer, Strided],
    ) -> None:
        # A stream other than the default may be capturing a graph, which must not miss the kernel.
        stream = next((view.stream for view in views.values() if view.stream != DEFAULT_STREAM), DEFAULT_STREAM)
        residents = {buffer: _resident(view, device, stream) for buffer, view in views.items()}
        slots = {buffer.name: Slot(buffer.name, reach=(0, max(view.span[1], 1))) for buffer, view in views.items()}
        width, height, layers = grid
        if isinstance(device.target, CpuTarget):
            blocks, sizes = prod(grid), dict(zip(BLOCK_COUNTS, grid, strict=True))
            launch = Launch(kernel, blocks, {**sizes, **scalars, **slots}, workers=min(blocks, device.target.threads))
        else:
            launch = Launch(kernel, width, scalars | slots, height=height, layers=layers)
        bind = device.load(Program(tuple(slots), (launch,)))
        with in_order_with(views.values(), device, stream), watch_overflow(self._signed_operations):
            bind(tuple(view.address for view in residents.values()), stream)()
        # All are fetched before any is copied, so that a failure leaves every output as it was.
        copied = [buffer for buffer, view in views.items() if buffer.writable and residents[buffer] is not view]
        results = {buffer: residents[buffer].to_host() for buffer in copied if views[buffer].span[1]}
        for buffer, result in results.items():
            np.copyto(views[buffer].to_host(), result)

    def _check_names(self, arguments: Mapping[str, Any]) -> None:
        mistakes = [f"{name} is missing" for name in self._parameters if name not in arguments]
        mistakes += [f"{name} is not one of them" for name in arguments if name not in self._parameters]
        if mistakes:
            raise TypeError(f"the kernel takes {', '.join(self._parameters)}, but {' and '.join(mistakes)}")

    def _check_types(self, subject: str, has_f64: bool, has_i64: bool) -> None:
        for dtype, present in ((F64, has_f64), (I64, has_i64), (U64, has_i64)):
            if dtype in self._dtypes and not present:
                raise MissingTypeError(f"{subject} has no {dtype}, which the kernel uses")

    def _check_instructions(self, target: Target, subject: str) -> None:
        arch = target.matrix_cores if isinstance(target, GpuTarget) else ""
        for each in self._instructions:
            own = instructions(arch).get(each.name) if arch else None
            if own is None or own.fragments != each.fragments:
                raise UnavailableError(
                    f"{subject} lacks the {each.name} of {each.arch}; device='emulator:{each.arch}' has it"
                )


def _check_resources(kernel: ir.Kernel, target: GpuTarget, subject: str) -> None:
    for what, needed, limit in (
        ("threads in a block", kernel.threads, target.max_threads),
        ("bytes of shared memory", kernel.shared_bytes, target.shared_bytes),
        ("arrays", sum(isinstance(each, ir.Buffer) for each in kernel.parameters), target.max_buffers),
    ):
        if needed > limit:
            raise UnavailableError(f"{subject} allows {limit:,} {what}, but the kernel has {needed:,}")


def _grid(blocks: object, kernel: ir.Kernel, target: Target) -> list[int]:
    sizes = list(blocks) if isinstance(blocks, tuple | list) else [blocks]
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"blocks: a grid has one to three axes, but this one has {len(sizes)}")
    limits = (
        (target.max_blocks, target.max_layers, target.max_layers)
        if isinstance(target, GpuTarget)
        else (_MAX_BLOCKS,) * 3
    )
    grid = [whole_number(size, "blocks", 0, limit) for size, limit in zip([*sizes, 1, 1], limits, strict=False)]
    if prod(grid[kernel.axes :]) > 1:
        raise ValueError(f"blocks is {blocks}, but the kernel never reads w.block_ids[{kernel.axes}] or a later one")
    if isinstance(target, CpuTarget) and prod(grid) > _MAX_BLOCKS:
        raise ValueError(f"blocks: a CPU runs at most {_MAX_BLOCKS:,} in all, but got {blocks}")
    return grid


def _flat_view(array: Any, buffer: ir.Buffer, name: str) -> Strided:
    kind = KINDS[type(array)]
    if kind is NUMPY and not isinstance(array, np.ndarray):
        raise TypeError(f"{name} must be an array, but is a {type(array).__name__}")
    view = kind.view(array, name)
    if isinstance(view, PackedView):
        raise TypeError(f"{name}: a written kernel takes no tw.Packed; pass its .dequantize()")
    if view.dtype is not buffer.dtype:
        raise TypeError(f"{name}: the kernel takes {buffer.dtype}, but this array holds {view.dtype}")
    was_copied = isinstance(array, np.ndarray) and view.address != array.ctypes.data
    if was_copied or not view.alias().flags.c_contiguous:
        raise ValueError(f"{name} must be C-contiguous and in native byte order; pass a copy that is")
    if buffer.writable and not kind.view_to_write(array).writable:
        raise ValueError(f"{name} is an output, but this array is read-only")
    return replace(view, shape=(prod(view.shape),), strides=(1,))


def _check_memory(kernel: ir.Kernel, arrays: Mapping[str, tuple[ir.Buffer, Strided]], device: Device) -> None:
    """Refuses arrays that overlap an output, that are too large, or that vectors could not be moved from."""
    for (name, (buffer, view)), (other_name, (other_buffer, other)) in itertools.combinations(arrays.items(), 2):
        size, other_size, gap = view.span[1], other.span[1], other.address - view.address
        if (buffer.writable or other_buffer.writable) and view.place is other.place and size and other_size:
            if -other_size < gap < size:
                raise ValueError(f"{name} and {other_name} share memory, and one is an output; outputs can be read too")
            if view.place and not device.shares_buffers and abs(gap) < SAME_BUFFER:
                raise ValueError(f"{name} and {other_name} are in one buffer, which {device.name} forbids for outputs")
    if not isinstance(device.target, GpuTarget):
        return
    for name, (buffer, view) in arrays.items():
        if view.span[1] > (reach := device.target.reach_bytes):
            raise ValueError(f"{name} has {view.span[1]:,} bytes, but a kernel on {device.name} can reach {reach:,}")
        if view.place and view.address % (size := _widest_access(kernel, buffer)):
            raise ValueError(f"{name}: the kernel moves {size} bytes at a time, but this array is not aligned to that")


def _widest_access(kernel: ir.Kernel, buffer: ir.Buffer) -> int:
    lanes = 1
    for statement in ir.walk(kernel.body):
        if isinstance(statement, ir.Load) and statement.source.buffer is buffer:
            lanes = max(lanes, statement.var.type.lanes)
        elif isinstance(statement, ir.Store) and statement.target.buffer is buffer:
            lanes = max(lanes, statement.value.type.lanes)
    return lanes * buffer.dtype.size


def _resident(view: Strided, device: Device, stream: int) -> Strided:
    if not view.span[1]:  # An empty array may have no memory to bind.
        return Strided.empty((1,), view.dtype, device, stream)
    return view if device.is_host or view.place else view.copy_to(device, stream)
