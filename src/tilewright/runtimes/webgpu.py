"""Any WebGPU adapter, through wgpu."""

import contextlib
import os
import struct
import time
from collections.abc import Hashable, Iterator
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.printers.wgsl import ENTRY_POINT, print_wgsl
from tilewright.compiler.program import Launch
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import GpuTarget
from tilewright.errors import KernelError, UnavailableError
from tilewright.runtimes.buffers import SAME_BUFFER, BufferDevice, Range, classify, numbered
from tilewright.runtimes.extras import importing

with importing("wgpu", "webgpu", "device"):
    import wgpu
    import wgpu.backends.auto  # Its native half, whose failure to load would otherwise pass for a missing driver.

_RANKS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "Unknown": 2, "CPU": 3}
_FEATURES = ("shader-f16", "timestamp-query")
_LIMITS = ("max-buffer-size", "max-storage-buffer", "max-compute")
# WebGPU does not say how large a device is.
_USUAL_SMS = {"discrete": 64, "integrated": 16, "mobile": 8, "cpu": os.cpu_count() or 1}
# Mesa's software driver silently ends a shader's loops after 65,535 iterations in all.
_MAX_SOFTWARE_K = 16384
_TRANSFER_BYTES = 64 << 20
"""Each piece of a copy to or from the host is staged whole."""
_SMALL_WRITE_BYTES = 4 << 20


@cache
def _adapters() -> list[Any]:
    try:
        found = wgpu.gpu.enumerate_adapters_sync()
    except (RuntimeError, OSError):
        return []
    # OpenGL lists the same hardware again, with less of WebGPU.
    found = [each for each in found if not each.info["backend_type"].startswith("OpenGL")]
    return sorted(found, key=lambda each: _RANKS.get(each.info["adapter_type"], len(_RANKS)))


def open_device(index: int) -> "WebgpuDevice":
    WebgpuDevice.check_process()
    advice = "install a Vulkan, Metal or Direct3D 12 driver, or Mesa's lavapipe for the CPU"
    adapter = numbered(_adapters(), "webgpu", index, advice)
    limits = {name: value for name, value in adapter.limits.items() if name.startswith(_LIMITS)}
    features = [feature for feature in _FEATURES if feature in adapter.features]
    try:
        device = adapter.request_device_sync(required_features=features, required_limits=limits)
        return WebgpuDevice(device, f"webgpu:{index}")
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
        num_sms=_USUAL_SMS[kind],
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_threads=min(limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]),
        max_blocks=min(limits["max-compute-workgroups-per-dimension"], 2**21),
        max_buffers=limits["max-storage-buffers-per-shader-stage"],
        reach_bytes=min(limits["max-storage-buffer-binding-size"], 2**31),
        max_k=_MAX_SOFTWARE_K if kind == "cpu" else 2**30,
        has_f16="shader-f16" in device.features,
    )


def _require_unmapped(buffer: Any) -> None:
    if buffer.map_state != "unmapped":
        raise ValueError("an array's buffer is mapped, so the device cannot use it; call its unmap() first")


class WebgpuDevice(BufferDevice):
    """wgpu aborts the process if a submission is invalid, so all that could make it so is checked beforehand."""

    shares_buffers = False
    process = os.getpid()

    def __init__(self, device: Any, name: str) -> None:
        super().__init__(name, _describe(device), device)
        self.description = f"{self.target.name}, {device.adapter.info['backend_type']}, {self.target.device_class}"
        self.largest_buffer = min(device.limits["max-buffer-size"], SAME_BUFFER)
        self._binding_alignment = max(16, device.limits["min-storage-buffer-offset-alignment"])

    def create_buffer(self, size: int) -> Any:
        with self._errors():
            return self.native.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")

    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, bool]:
        if not isinstance(buffer, wgpu.GPUBuffer):
            raise TypeError(f"buffer must be a wgpu.GPUBuffer on {self.name}, but is a {type(buffer).__name__}")
        if getattr(buffer, "_device", self.native) is not self.native:
            raise ValueError(f"buffer belongs to another device than {self.name}; pass its own GPUDevice")
        if not buffer.usage & wgpu.BufferUsage.STORAGE or buffer.size % 4:
            raise ValueError("buffer must have the STORAGE usage, and a size that is a multiple of 4")
        return buffer, id(buffer), 0, True

    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        buffer, offset = self.resolve(address)
        content = source.reshape(-1).view(np.uint8)
        with self._errors():
            for start in range(0, len(content), _TRANSFER_BYTES):
                self._write(buffer, offset + start, content[start : start + _TRANSFER_BYTES])

    def _write(self, buffer: Any, offset: int, piece: NDArray[np.uint8]) -> None:
        """If the queue has no room to stage a write, the device is lost. A buffer of our own fails harmlessly."""
        words = np.pad(piece, (0, -len(piece) % 4)) if len(piece) % 4 else piece
        if len(words) <= _SMALL_WRITE_BYTES:
            self.native.queue.write_buffer(buffer, offset, words)
            self.native.queue.submit([])
        else:
            encoder = self.native.create_command_encoder()
            staged = self.native.create_buffer_with_data(data=words, usage="MAP_WRITE|COPY_SRC")
            encoder.copy_buffer_to_buffer(staged, 0, buffer, offset, len(words))
            self.native.queue.submit([encoder.finish()])

    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        if not target.nbytes:
            return
        buffer, offset = self.resolve(address)
        content, skip = target.reshape(-1).view(np.uint8), offset % 4
        with self._errors():
            if self.addresses.is_shared(address):  # The caller may have done anything to it.
                self._require_readable(buffer)
            for start in range(0, len(content), _TRANSFER_BYTES):
                piece = content[start : start + _TRANSFER_BYTES]
                words = self.native.queue.read_buffer(buffer, offset + start - skip, round_up(skip + len(piece), 4))
                piece[:] = np.frombuffer(words, np.uint8, len(piece), skip)

    def _require_readable(self, buffer: Any) -> None:
        if not buffer.usage & wgpu.BufferUsage.COPY_SRC:
            raise ValueError("this array's buffer lacks the COPY_SRC usage, so it cannot be read back")
        _require_unmapped(buffer)
        # Only by binding it can one ask whether it has been destroyed.
        self._bind(self._layout(["read-only-storage"]), [{"buffer": buffer, "size": 4}])

    def _layout(self, types: list[str]) -> Any:
        entries = [{"binding": at, "visibility": "COMPUTE", "buffer": {"type": each}} for at, each in enumerate(types)]
        return self.native.create_bind_group_layout(entries=entries)

    def _bind(self, layout: Any, resources: list[dict[str, Any]]) -> Any:
        entries = [{"binding": at, "resource": each} for at, each in enumerate(resources)]
        return self.native.create_bind_group(layout=layout, entries=entries)

    def compile(self, kernel: ir.Kernel) -> tuple[Any, Any]:
        buffers = [each for each in kernel.parameters if isinstance(each, ir.Buffer)]
        types = ["uniform"] + ["storage" if buffer.writable else "read-only-storage" for buffer in buffers]
        with self._errors():
            layout = self._layout(types)
            stage = {"module": self.native.create_shader_module(code=print_wgsl(kernel)), "entry_point": ENTRY_POINT}
            pipeline_layout = self.native.create_pipeline_layout(bind_group_layouts=[layout])
            return self.native.create_compute_pipeline(layout=pipeline_layout, compute=stage), layout

    def command(self, compiled: tuple[Any, Any], launch: Launch, arguments: list[int | Range]) -> Any:
        pipeline, layout = compiled
        words, resources = [], []
        for parameter, argument in zip(launch.kernel.parameters, arguments, strict=True):
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(parameter, ir.Buffer):
                buffer, offset, (first, end), _ = argument
                _require_unmapped(buffer)
                start = (offset + first) // self._binding_alignment * self._binding_alignment
                size = min(round_up(offset + end, 16), buffer.size) - start
                words.append((offset - start) // parameter.dtype.size)
                resources.append({"buffer": buffer, "offset": start, "size": size})
        block = struct.pack(f"{len(words)}I", *words).ljust(round_up(4 * len(words), 16) or 16, b"\0")
        with self._errors():
            uniforms = {"buffer": self.native.create_buffer_with_data(data=block, usage="UNIFORM")}
            return pipeline, self._bind(layout, [uniforms, *resources]), launch

    def _encode(self, commands: list[Any], timestamps: dict[str, Any] | None = None) -> Any:
        encoder = self.native.create_command_encoder()
        compute = encoder.begin_compute_pass(timestamp_writes=timestamps)
        for pipeline, bindings, launch in commands:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, bindings)
            compute.dispatch_workgroups(*launch.grid)
        compute.end()
        return encoder

    def submit(self, commands: list[Any]) -> None:
        with self._errors():
            self.native.queue.submit([self._encode(commands).finish()])

    def submit_timed(self, commands: list[Any]) -> float:
        """By the host's clock where there are no timestamps, or where they do not advance, which WebGPU allows."""
        queue, period = self.native.queue, self._timestamp_period
        with self._errors():
            ticks = self.native.create_buffer(size=16, usage="QUERY_RESOLVE|COPY_SRC")
            if period:
                queries = self.native.create_query_set(type="timestamp", count=2)
                marks = {"query_set": queries, "beginning_of_pass_write_index": 0, "end_of_pass_write_index": 1}
                encoder = self._encode(commands, marks)
                encoder.resolve_query_set(queries, 0, 2, ticks, 0)
            else:
                encoder = self._encode(commands)
                queue.read_buffer(ticks)  # Waits for earlier work.
            work, start = encoder.finish(), time.perf_counter()
            queue.submit([work])
            first, last = struct.unpack("2Q", queue.read_buffer(ticks))
        return float(last - first) * period / 1e9 if last > first else time.perf_counter() - start

    @cached_property
    def _timestamp_period(self) -> float:
        """Nanoseconds a tick, or 0. Unlike a browser, wgpu gives raw ticks, and has no public way to ask."""
        with contextlib.suppress(ImportError, AttributeError):
            from wgpu.backends.wgpu_native._ffi import lib

            if "timestamp-query" in self.native.features:
                return float(lib.wgpuQueueGetTimestampPeriod(self.native.queue._internal))
        return 0.0

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except wgpu.GPUError as error:
            # wgpu reports most failures as validation errors, so only the text tells them apart.
            text = " ".join(str(error).split())
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "enough memory" in text:
                raise MemoryError(f"{self.name} is out of memory") from error
            if "device is lost" in text:
                raise UnavailableError(
                    f"device: {self.name} is lost, with its arrays; pass a new wgpu.GPUDevice, or another device"
                ) from error
            if "has been destroyed" in text:
                raise ValueError("an array's buffer has been destroyed") from error
            raise KernelError(f"WebGPU failed on {self.name}: {error}") from error
