"""Finds devices by name. A runtime's libraries are imported only when one of its devices is asked for."""

import contextlib
import importlib
import itertools
import re
from typing import TYPE_CHECKING, Any

from tilewright.errors import UnavailableError
from tilewright.lazy import LazyModule
from tilewright.runtimes.base import Device
from tilewright.runtimes.locks import OPENING_DEVICES

if TYPE_CHECKING:
    from tilewright.compiler.isa import table
else:
    table = LazyModule("tilewright.compiler.isa.table")

_MODULES = {"cpu": "cpu.device", "cuda": "cuda.device", "opencl": "opencl", "webgpu": "webgpu"}
_opened: dict[str, Device] = {}


def _runtime(name: str) -> Any:
    try:
        return importlib.import_module(f"tilewright.runtimes.{_MODULES.get(name, 'emulated')}")
    except (UnavailableError, MemoryError):
        raise
    except Exception as error:  # A library that is installed but cannot load its native half fails in its own way.
        raise UnavailableError(f"device: the library behind {name} cannot be loaded: {error}") from error


def get_device(name: object, argument: str = "device") -> Device:
    """`name` is a string such as "cuda:1", one of `devices()`, or another library's device or queue."""
    if isinstance(name, Device):
        return name
    library = type(name).__module__.partition(".")[0]
    if library in ("pyopencl", "wgpu"):
        return _callers_own(name, "opencl" if library == "pyopencl" else "webgpu")
    text = str(name)
    if text not in _opened:
        runtime, index = parse_name(text, argument)
        full_name = f"{runtime}:{index}"
        with OPENING_DEVICES:
            if full_name not in _opened:
                _opened[full_name] = _runtime(runtime).open_device(index)
            _opened[text] = _opened[full_name]
    return _opened[text]


def parse_name(text: str, argument: str) -> tuple[str, int | str]:
    runtime, _, arch = text.partition(":")
    if runtime == "emulator":
        return runtime, table.architecture(arch, f"{argument}: emulator:ARCH")
    if not (parts := re.fullmatch(rf"({'|'.join(_MODULES)})(?::([0-9]{{1,4}}))?", text)):
        raise ValueError(
            f"{argument}: expected one of {', '.join(_MODULES)}, with an optional :INDEX, or emulator:ARCH, "
            f"but got {text!r}"
        )
    return parts[1], int(parts[2] or 0)


def _callers_own(native: object, runtime: str) -> Device:
    """The device for a PyOpenCL queue or a wgpu device. It gets a name of its own, and lives as long as the process."""
    with OPENING_DEVICES:
        for device in _opened.values():
            if device.name.startswith(runtime) and device.native == native:
                return device
        name = f"{runtime}:own{sum(':own' in each for each in _opened)}"
        _opened[name] = _runtime(runtime).wrap_device(native, name)
        return _opened[name]


def devices() -> list[Device]:
    """The devices that work here, the CPU first. Each has a `name` that `device=` takes, and a `description`.

    The emulators work everywhere, and are not listed.
    """
    found = []
    for runtime in _MODULES:
        with contextlib.suppress(UnavailableError):
            for index in itertools.count():
                found.append(get_device(f"{runtime}:{index}"))
    return found


def unavailable_runtimes() -> dict[str, str]:
    """For each runtime with no device here, the reason."""
    reasons = {}
    for runtime in _MODULES:
        try:
            get_device(runtime)
        except UnavailableError as error:
            reasons[runtime] = str(error).removeprefix("device: ")
    return reasons
