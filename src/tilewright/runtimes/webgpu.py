"""Any WebGPU adapter, through wgpu."""

import contextlib
import os
import struct
import time
from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import KernelError, UnavailableError
from tilewright.ir import nodes as ir
from tilewright.printers.wgsl import ENTRY_POINT, print_wgsl
from tilewright.program import Launch
from tilewright.runtimes.base import classify, install_hint
from tilewright.runtimes.buffers import BufferDevice, Range
from tilewright.target import GpuTarget

try:
    import wgpu
except ImportError as error:
    raise UnavailableError(f"device: wgpu is missing; {install_hint('webgpu')}") from error

_PREFERENCE = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_FEATURES = ("shader-f16", "timestamp-query")
_LIMITS = ("max-buffer-size", "max-storage-buffer", "max-compute")
# WebGPU does not say how large a device is.
_USUAL_MULTIPROCESSORS = {"discrete": 64, "integrated": 16, "mobile": 8, "cpu": os.cpu_count() or 1}
# Mesa's software driver silently ends a shader's loops after 65,535 iterations in all.
_LONGEST_SOFTWARE_K = 16384
_UPLOAD_BYTES = 64 << 20


@cache
def _adapters() -> list[Any]:
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    except (RuntimeError, OSError):
        return []
    # OpenGL lists the same hardware again, with less of WebGPU.
    found = [each for each in found if not each.info["backend_type"].startswith("OpenGL")]
    return sorted(found, key=lambda each: (*_PREFERENCE, each.info["adapter_type"]).index(each.info["adapter_type"]))


def open_device(index: int) -> "WebgpuDevice":
    if index >= len(_adapters()):
        advice = "install a Vulkan, Metal or Direct3D 12 driver, or Mesa's lavapipe for the CPU"
        raise UnavailableError(
            f"device: there is no webgpu:{index}; " + (advice if not index else f"there are {len(_adapters())}")
        )
    adapter = _adapters()[index]
    limits = {name: value for name, value in adapter.limits.items() if name.startswith(_LIMITS)}
    features = [feature for feature in _FEATURES if feature in adapter.features]
    try:
        return WebgpuDevice(
            adapter.request_device_sync(required_features=features, required_limits=limits), f"webgpu:{index}"
        )
    except RuntimeError as error:
        raise UnavailableError(f"device: webgpu:{index} cannot be opened: {error}") from error


def wrap_device(device: Any, name: str) -> "WebgpuDevice":
    if not isinstance(device, wgpu.GPUDevice):
        raise TypeError(f"device: expected a wgpu.GPUDevice, but got a {type(device).__name__}")
    return WebgpuDevice(device, name)


def _describe(device: Any) -> GpuTarget:
    info, limits = device.adapter.info, device.limits
    kind = classify(info["device"], info["adapter_type"] == "CPU", info["adapter_type"] != "DiscreteGPU")
    return GpuTarget(
        name=info["device"],
        api="webgpu",
        device_class=kind,
        multiprocessors=_USUAL_MULTIPROCESSORS[kind],
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        most_threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        most_blocks=min(limits["max-compute-workgroups-per-dimension"], 2**21),
        most_buffers=limits["max-storage-buffers-per-shader-stage"],
        reach_bytes=min(limits["max-storage-buffer-binding-size"], 2**31),
        longest_k=_LONGEST_SOFTWARE_K if kind == "cpu" else 2**30,
        has_f16="shader-f16" in device.features,
    )


class _Dispatch(NamedTuple):
    pipeline: Any
    bindings: Any
    blocks: int
    layers: int


class WebgpuDevice(BufferDevice):
    target: GpuTarget
    shares_buffers = False

    def __init__(self, device: Any, name: str) -> None:
        super().__init__()
        self.name, self.native, self.target = name, device, _describe(device)
        self.description = f"{self.target.name}, {device.adapter.info['backend_type']}, {self.target.device_class}"
        self.largest_buffer = device.limits["max-buffer-size"]
        self._binding_alignment = max(16, device.limits["min-storage-buffer-offset-alignment"])

    def source(self, kernel: ir.Kernel) -> str:
        return print_wgsl(kernel)

    def create_buffer(self, size: int) -> Any:
        with self._errors():
            return self.native.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, int]:
        if not isinstance(buffer, wgpu.GPUBuffer):
            raise TypeError(f"buffer must be a wgpu.GPUBuffer on {self.name}, but is a {type(buffer).__name__}")
        if getattr(buffer, "_device", self.native) is not self.native:
            raise ValueError(f"buffer belongs to another device than {self.name}; pass its own GPUDevice")
        if not buffer.usage & wgpu.BufferUsage.STORAGE or buffer.size % 4:
            raise ValueError("buffer must have the STORAGE usage, and a size that is a multiple of 4")
        return buffer, id(buffer), 0, buffer.size

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        (buffer, offset), content = self.resolve(address), source.reshape(-1).view(np.uint8)
        with self._errors():
            for start in range(0, len(content), _UPLOAD_BYTES):  # Each piece is staged whole.
                piece = content[start : start + _UPLOAD_BYTES]
                self.native.queue.write_buffer(
                    buffer, offset + start, np.pad(piece, (0, -len(piece) % 4)) if len(piece) % 4 else piece
                )
                self.native.queue.submit([])

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        if target.nbytes:
            buffer, offset = self.resolve(address)
            if not buffer.usage & wgpu.BufferUsage.COPY_SRC:
                raise ValueError("this array's buffer lacks the COPY_SRC usage, so it cannot be read back")
            skip = offset % 4
            with self._errors():
                content = self.native.queue.read_buffer(buffer, offset - skip, -(-(skip + target.nbytes) // 4) * 4)
            target[...] = np.frombuffer(content, np.uint8, target.nbytes, skip).view(target.dtype)

    def compile(self, kernel: ir.Kernel) -> tuple[Any, Any]:
        buffers = [each for each in kernel.parameters if isinstance(each, ir.Buffer)]
        types = ["uniform"] + ["storage" if buffer.writable else "read-only-storage" for buffer in buffers]
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": each}} for at, each in enumerate(types)]
        with self._errors():
            layout = self.native.create_bind_group_layout(entries=entries)
            stage = {"module": self.native.create_shader_module(code=print_wgsl(kernel)), "entry_point": ENTRY_POINT}
            pipeline_layout = self.native.create_pipeline_layout(bind_group_layouts=[layout])
            return self.native.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout

    def command(self, compiled: tuple[Any, Any], launch: Launch, arguments: list[int | Range]) -> _Dispatch:
        words, resources = [], []
        for parameter, argument in zip(launch.kernel.parameters, arguments, strict=True):
            if isinstance(argument, int):
                words.append(argument % 2**32)
            elif isinstance(parameter, ir.Buffer):
                buffer, offset, (first, end), _ = argument
                start = (offset + first) // self._binding_alignment * self._binding_alignment
                size = min(-(-(offset + end) // 16) * 16, buffer.size) - start
                words.append((offset - start) // parameter.dtype.size)
                resources.append({"buffer": buffer, "offset": start, "size": size})
        block = struct.pack(f"{len(words)}I", *words).ljust(-(-len(words) // 4) * 16 or 16, b"\0")
        with self._errors():
            resources.insert(0, {"buffer": self.native.create_buffer_with_data(data=block, usage="UNIFORM")})
            entries = [{"binding": at, "resource": each} for at, each in enumerate(resources)]
            bindings = self.native.create_bind_group(layout=compiled[1], entries=entries)
        return _Dispatch(compiled[0], bindings, launch.blocks, launch.layers)

    def _encode(self, commands: list[_Dispatch], timestamps: dict[str, Any] | None = None) -> Any:
        encoder = self.native.create_command_encoder()
        compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
        for pipeline, bindings, blocks, layers in commands:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(blocks, 1, layers)
        compute.end()
        return encoder

    def submit(self, commands: list[Any]) -> None:
        with self._errors():
            self.native.queue.submit([self._encode(commands).finish()])

    def submit_timed(self, commands: list[Any]) -> float:
        queue = self.native.queue
        with self._errors():
            ticks = self.native.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
            period = self._timestamp_period()
            if period is None:  # Then the host's clock will have to do.
                work = self._encode(commands).finish()
                queue.read_buffer(ticks)
                start = time.perf_counter()
                queue.submit([work])
                queue.read_buffer(ticks)
                return time.perf_counter() - start
            queries = self.native.create_query_set(type="timestamp", count=2)
            marks = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
            encoder = self._encode(commands, marks)
            encoder.resolve_query_set(queries, 0, 2, ticks, 0)
            queue.submit([encoder.finish()])
            first, last = struct.unpack("2Q", queue.read_buffer(ticks))
        return float(last - first) * period / 1e9

    def _timestamp_period(self) -> float | None:
        """Nanoseconds a tick. Unlike a browser, wgpu gives raw ticks, and has no public way to ask."""
        with contextlib.suppress(ImportError, AttributeError):
            from wgpu.backends.wgpu_native._ffi import lib

            if "timestamp-query" in self.native.features:
                return float(lib.wgpuQueueGetTimestampPeriod(self.native.queue._internal)) or None
        return None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except wgpu.GPUOutOfMemoryError as error:
            raise MemoryError(f"{self.name} is out of memory") from error
        except wgpu.GPUError as error:
            raise KernelError(f"WebGPU failed on {self.name}: {error}") from error
