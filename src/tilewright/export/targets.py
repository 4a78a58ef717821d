"""The targets that can be named, and a stand-in for a device that is not here."""

from dataclasses import replace
from typing import Any, NoReturn

from tilewright.compiler.ir.types import F16
from tilewright.compiler.program import Program
from tilewright.compiler.target import FLAGSHIPS, GpuTarget, Target
from tilewright.errors import UnavailableError
from tilewright.export.processors import BASELINES
from tilewright.runtimes.base import Binder, Device
from tilewright.runtimes.cpu.host import host_target

# Mesa's software driver silently ends longer loops, and a page cannot choose its visitors' drivers.
WGSL = GpuTarget(name="wgsl", api="webgpu", max_k=16384)
_GPUS = {
    "wgsl": WGSL,
    # What OpenCL 1.2 promises, and the work-groups that every GPU has. The wrapper checks for those and for f64.
    "opencl": GpuTarget(
        name="opencl",
        api="opencl",
        shared_bytes=32 << 10,
        max_blocks=2**21,
        max_buffers=19,
        reach_bytes=2**31,
        has_f64=True,
        native_floats=(F16,),
    ),
    **FLAGSHIPS,
    # The shared memory of GeForce cards, so that it runs on every card since the A100.
    "sm_80": replace(FLAGSHIPS["sm_80"], shared_bytes=99 << 10),
}
TARGETS = (*_GPUS, "cpu", *(f"cpu:{name}" for name in BASELINES))


def named_target(name: str, cores: int | None = None, argument: str = "--target") -> Target:
    """`cores` are a CPU's threads or a GPU's SMs."""
    if name not in TARGETS:
        raise ValueError(f"{argument}: expected one of {', '.join(TARGETS)}, but got {name!r}")
    if name in _GPUS:
        return replace(_GPUS[name], num_sms=cores or _GPUS[name].num_sms)
    cpu = host_target() if name == "cpu" else BASELINES[name.removeprefix("cpu:")]
    return replace(cpu, threads=cores or cpu.threads)


class AbsentDevice(Device):
    """Products can be planned for it, and then exported. It has no memory, and runs nothing."""

    def __init__(self, name: str, target: Target) -> None:
        self.name, self.target, self.description = name, target, f"{target.name}, not present"

    def load(self, program: Program) -> Binder:
        return self._refuse

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UnavailableError(f"device: {self.name} is only a target to export for")

    allocate = upload = download = time = order = _refuse
