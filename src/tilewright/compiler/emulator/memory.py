"""Memory that knows its bounds, what has been written, and who may touch it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.history import Access, History, Race
from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.types import DType
from tilewright.compiler.sizes import round_up

_WIDEST_ELEMENT = 8


class Storage:
    """One allocation."""

    def __init__(self, size: int) -> None:
        padded = round_up(size, _WIDEST_ELEMENT)
        self.size = size
        self.bytes, self.defined = np.zeros(padded, np.uint8), np.zeros(padded, np.uint8)
        """`defined` is 255 for each byte that has been written."""

    def part(self, first: int, size: int) -> "Storage":
        part, end = Storage(size), first + round_up(size, _WIDEST_ELEMENT)
        part.bytes, part.defined = self.bytes[first:end], self.defined[first:end]
        return part


@dataclass
class Region:
    """What a buffer of the kernel can reach. Indices are in its elements, from its own start."""

    name: str
    dtype: DType
    storage: Storage
    start: int
    bounds: tuple[int, int]
    history: History | None = None
    """None if nothing writes this storage during the launch."""
    cells_each: int = 1
    """How many cells of the history an element covers, if narrower buffers share the storage."""
    is_shared: bool = False
    address: int = 0
    """Of the storage, in bytes."""
    first_cell: int = 0
    """Where the storage starts in a history that it shares with others."""

    def __post_init__(self) -> None:
        bits = f"u{self.dtype.size}"
        self._bits, self._defined = self.storage.bytes.view(bits), self.storage.defined.view(bits)
        self._all_defined = np.iinfo(bits).max

    def addresses(self, indices: Array) -> Array:
        return np.asarray(indices * self.dtype.size + (self.address + self.start * self.dtype.size))

    def _places(self, indices: Array) -> Array:
        return indices + self.start if self.start else indices

    def cells(self, indices: Array) -> Array:
        places = self._places(indices)
        if self.cells_each == 1:
            return places + self.first_cell if self.first_cell else places
        within = self.first_cell + np.arange(self.cells_each)
        return np.reshape(places[..., None] * self.cells_each + within, (len(indices), -1))

    def require_aligned(self, firsts: Array, size: int, threads: Array) -> None:
        if np.count_nonzero(misfits := self.addresses(firsts) & (size - 1)):
            wrong = misfits != 0
            text = f"move {size} bytes at {self.name}[{firsts[wrong][0]}], whose address is no multiple of that"
            raise FindingError("misaligned access", threads[wrong], text)

    def _require_inside(self, indices: Array, access: Access, verb: str) -> None:
        low, high = self.bounds
        if np.count_nonzero(outside := (indices - low).view(np.uint64) >= high - low):
            text = f"{verb} {self.name}[{indices[outside][0]}], outside its {high - low:,} elements"
            text += f" from {low}" if low else ""
            raise FindingError("out-of-bounds access", _among(access.threads, outside), text)

    def read(self, indices: Array, access: Access) -> Array:
        """`indices` is [agent, element]."""
        self._require_inside(indices, access, "read")
        if self.history and (race := self.history.read(self.cells(indices), access, self.is_shared)):
            raise self._finding("read", race, access)
        places = self._places(indices)
        if np.count_nonzero(undefined := self._defined.take(places) != self._all_defined):
            text = f"read {self.name}[{indices[undefined][0]}], which nothing has written yet"
            text += " (if another lane is meant to, they race, and a barrier is missing)" if self.is_shared else ""
            raise FindingError("uninitialised read", _among(access.threads, undefined), text)
        return self._bits.take(places).view(self.dtype.numpy)

    def write(self, indices: Array, values: Array, access: Access) -> None:
        self._require_inside(indices, access, "write")
        assert self.history
        places, bits = self._places(indices), values.view(self._bits.dtype)
        changes = (self._bits[places] != bits).repeat(self.cells_each, axis=1)
        if race := self.history.write(self.cells(indices), access, changes):
            raise self._finding("write", race, access)
        self._bits[places], self._defined[places] = bits, self._all_defined
        if (lost := self._bits[places] != bits).any():
            first = indices[lost][0]
            text = f"write different values to {self.name}[{first}] at once"
            raise FindingError("race", _among(access.threads, indices == first), text)

    def _finding(self, verb: str, race: Race, access: Access) -> FindingError:
        earlier = f"{race.verb} by {access.clocks.name(race.agents)} at {race.line}"
        first = f"{self.name}[{(race.cell - self.first_cell) // self.cells_each - self.start}]"
        elements = f"{first}, which is" if len(race.threads) == 1 else f"elements such as {first}, which are"
        return FindingError("race", race.threads, f"{verb} {elements} {earlier}; {race.advice}", race.line)


def _among(threads: Array, where: Array) -> Array:
    threads, where = np.broadcast_arrays(threads, where.any(axis=1))
    return np.asarray(threads[where])


class RegisterArray:
    """A row for each thread of a team. `rows` says which of them act, and `threads` are those rows' numbers."""

    def __init__(self, array: Buffer, threads: int) -> None:
        self._name, self._length = array.name, array.length
        self._values = np.zeros((threads, array.length), array.dtype.numpy)
        self._defined = np.zeros((threads, array.length), np.bool_)

    def _cells(self, rows: Array, indices: Array, threads: Array, verb: str) -> tuple[Array, Array]:
        if (outside := (indices < 0) | (indices >= self._length)).any():
            text = f"{verb} {self._name}[{indices[outside][0]}], outside its {self._length:,} elements"
            raise FindingError("out-of-bounds access", _among(threads, outside), text)
        return np.flatnonzero(rows)[:, None], indices

    def read(self, rows: Array, indices: Array, threads: Array) -> Array:
        cells = self._cells(rows, indices, threads, "read")
        if (undefined := ~self._defined[cells]).any():
            text = f"read {self._name}[{indices[undefined][0]}], which they have not written yet"
            raise FindingError("uninitialised read", _among(threads, undefined), text)
        return self._values[cells]

    def write(self, rows: Array, indices: Array, values: Array, threads: Array) -> None:
        cells = self._cells(rows, indices, threads, "write")
        self._values[cells], self._defined[cells] = values, True


class Tensor(NamedTuple):
    """What a tensor map describes. Both tuples are innermost first, and in elements."""

    region: Region
    box: tuple[int, ...]
    extents: tuple[int, ...]
    strides: tuple[int, ...]
