"""A block's tiles on their way through shared memory, to threads that need what others hold."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.api.user_kernels.arguments import MAX_VECTOR_BYTES
from tilewright.api.user_kernels.distribution import Placed
from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.types import DType
from tilewright.compiler.writer.draft import Replay
from tilewright.compiler.writer.tiles import Tile, View


class Staged(NamedTuple):
    tile: Tile
    placed: Placed
    vector: int
    """The elements of one access. As many pad each row, which puts neighbouring rows in different banks."""


def stage(w: Replay, tiles: Sequence[Staged]) -> list[View]:
    """Copies tiles to shared memory, between two barriers. The views hold until the next call."""
    views: list[View] = []
    w.barrier()
    for tile, placed, vector in tiles:
        rows, columns = placed.shape
        pitch = columns + vector
        memory = _memory(w, tile.registers[0].dtype, rows * pitch, taken=[each.buffer for each in views])
        views.append(View(w, memory, (pitch, 1), vector=vector))
        placed.store(views[-1].at(*placed.origin()), tile)
    w.barrier()
    return views


def _memory(w: Replay, dtype: DType, length: int, taken: list[Buffer]) -> Buffer:
    """The smallest earlier stage that will do, or a new one."""
    stages: list[Buffer] = w.written.setdefault("stages", [])
    if free := [each for each in stages if each.dtype is dtype and each.length >= length and each not in taken]:
        return min(free, key=lambda each: each.length)
    stages.append(w.shared("stage", dtype, length, alignment=MAX_VECTOR_BYTES))
    return stages[-1]
