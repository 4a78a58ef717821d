"""Finds devices by name. A runtime's libraries are imported only when one of its devices is asked for."""

import contextlib
import re
import threading

from tilewright.errors import UnavailableError
from tilewright.runtimes.base import Device

_PLANNED = ("opencl", "webgpu", "emulator")
_opened: dict[str, Device] = {}
_lock = threading.Lock()


def get_device(name: object, argument: str = "device") -> Device:
    """`name` is a string such as "cuda:1", a PyTorch device, or one of `devices()`."""
    if isinstance(name, Device):
        return name
    text = str(name)
    if text not in _opened:
        runtime, index = _parse(text, argument)
        full_name = f"{runtime}:{index}"
        with _lock:
            if full_name not in _opened:
                _opened[full_name] = _open(runtime, index)
            _opened[text] = _opened[full_name]
    return _opened[text]


def _parse(text: str, argument: str) -> tuple[str, int]:
    if text.partition(":")[0] in _PLANNED:
        raise UnavailableError(f"{argument}: this version has no runtime for {text!r}; it runs on 'cpu' and 'cuda'")
    if not (parts := re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,4}))?", text)):
        raise ValueError(f"{argument}: expected 'cpu', 'cuda' or 'cuda:INDEX', but got {text!r}")
    return parts[1], int(parts[2] or 0)


def _open(runtime: str, index: int) -> Device:
    if runtime == "cuda":
        from tilewright.runtimes.cuda.device import CudaDevice

        return CudaDevice(index)
    if index:
        raise UnavailableError(f"device: there is no cpu:{index}; all the cores together are 'cpu'")
    from tilewright.runtimes.cpu.device import CpuDevice

    return CpuDevice()


def devices() -> list[Device]:
    """The devices that work here, the CPU first. Each has a `name` that `device=` takes, and a `description`."""
    found = [get_device("cpu")]
    with contextlib.suppress(UnavailableError):
        while True:
            found.append(get_device(f"cuda:{len(found) - 1}"))
    return found


def unavailable_runtimes() -> dict[str, str]:
    """For each runtime with no device here, the reason."""
    try:
        get_device("cuda")
    except UnavailableError as error:
        return {"cuda": str(error).removeprefix("device: ")}
    return {}
