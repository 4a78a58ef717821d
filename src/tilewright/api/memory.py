"""Memory for results and workspaces. Whichever library supplies it, too little is a MemoryError that gives the size."""

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tilewright.api.arrays.kinds import Allocator, Kind
from tilewright.compiler.ir.types import U8, DType
from tilewright.runtimes.base import Device
from tilewright.runtimes.machine import require_host_memory

_SMALL_BYTES = 1 << 16
"""For less, a wrapper would be a noticeable part of a call."""
_HOST_ALIGNMENT = 64
"""NumPy promises only 16 bytes, and a vector that straddles two cache lines takes two loads."""


def result_allocators(
    kind: Kind, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType], place: Device | None
) -> list[Allocator]:
    """Nothing is refused until one is called: a plan may be made for results that only an `out` could hold."""
    results = list(zip(shapes, dtypes, strict=True))
    types = {shape: " and ".join([dtype.name for own, dtype in results if own == shape]) for shape in shapes}
    what = f"the result, {' and '.join([f'{shape} of {names}' for shape, names in types.items()])},"
    size = sum([prod(shape) * dtype.size for shape, dtype in results])
    return [_guarded(kind.allocator(shape, dtype, place), size, place, what) for shape, dtype in results]


def workspace_allocator(kind: Kind, size: int, place: Device | None) -> Callable[[int], tuple[Any, int]]:
    """It takes the call's stream."""
    slack = 0 if place else _HOST_ALIGNMENT - 1
    allocate = _guarded(kind.allocator((size + slack,), U8, place), size, place, "the workspace")

    def on_stream(stream: int) -> tuple[Any, int]:
        if stream and place and (capture := place.capture_on(stream)) and not kind.keeps_memory_for(capture, place):
            address, owner = place.allocate(size, stream)  # This lives as long as the graph.
            return owner, address
        owner, address = allocate()
        return owner, (address + slack) & ~slack

    return on_stream


def _guarded(allocate: Allocator, size: int, place: Device | None, what: str) -> Allocator:
    if size <= (_SMALL_BYTES if place is None else sys.maxsize):
        return allocate

    def on_the_host() -> tuple[Any, int]:
        require_host_memory(size, what)
        try:
            return allocate()
        except (MemoryError, RuntimeError) as error:  # The second is PyTorch's.
            raise MemoryError(f"{what} needs {size:,} bytes, and the host has no room for them") from error

    def nowhere() -> tuple[Any, int]:
        raise MemoryError(f"{what} needs {size:,} bytes, which is more than any device has")

    return nowhere if size > sys.maxsize else on_the_host
