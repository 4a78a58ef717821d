"""Runs the sort's and the combination's programs on dense tensors, on the caller's stream."""

from functools import lru_cache
from typing import Any

from torch import Tensor

from tilewright.api.arrays.lookup import KINDS
from tilewright.api.launch_plan import LAUNCHERS
from tilewright.api.memory import workspace_allocator
from tilewright.compiler.program import Program
from tilewright.compiler.target import Target
from tilewright.runtimes.base import BEFORE_EVICTION, Binder, Device
from tilewright.runtimes.registry import get_device
from tilewright.torch.moe.combine import Combine
from tilewright.torch.moe.sort import Sort

_TENSORS = KINDS[Tensor]


def launch(work: Sort | Combine, top: int, size: int, *tensors: Tensor) -> None:
    """The tensors are in the order of the program's slots."""
    device = get_device(tensors[0].device)
    place = None if device.is_host else device
    bind, workspace_bytes = _loaded(work, top, device, device.target)
    words, stream = tuple([each.data_ptr() for each in tensors]), _TENSORS.stream_reader(place)()
    if workspace_bytes:
        _memory, address = workspace_allocator(_TENSORS, workspace_bytes, place)(stream)
        words += (address,)
    key: Any = bind, words, stream, size
    (LAUNCHERS.get(key) or LAUNCHERS.put(key, bind(words, stream, size)))()


@lru_cache(256)
def _loaded(work: Sort | Combine, top: int, device: Device, target: Target) -> tuple[Binder, int]:
    program = _program(work, top, target)
    return device.load(program), program.workspace_bytes


@lru_cache(256)
def _program(work: Sort | Combine, top: int, target: Target) -> Program:
    """It outlasts an eviction. Written again, its kernels would count as new, and each would cause another."""
    return work.program(top, target)


BEFORE_EVICTION.append(_loaded.cache_clear)
