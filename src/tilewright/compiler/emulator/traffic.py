"""Bank conflicts and coalescing: what each line's accesses cost, against the least that they could."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tilewright.compiler.emulator.findings import Array
from tilewright.compiler.emulator.memory import Region
from tilewright.compiler.ir.nodes import Line
from tilewright.compiler.target import SECTOR_BYTES

_BANKS, _WORD_BYTES = 32, 4
_TERMS = {
    "shared": ("passes", "no bank conflict", "-way bank conflicts"),
    "global": ("sectors", "coalesced", "× uncoalesced"),
}


@dataclass
class LineTraffic:
    """The accesses that one Python line makes to one buffer.

    Attributes:
        space: "shared" or "global".
        transactions: Passes over shared memory's 32 banks; or 32-byte sectors of global memory.
        least: As many as would do with no conflict, or with every sector full.
    """

    file: str
    line: int
    buffer: str
    space: str
    is_write: bool
    transactions: int = 0
    least: int = 0

    @property
    def excess(self) -> float:
        """1 is perfect. In shared memory, n is an n-way bank conflict."""
        return self.transactions / self.least

    def __str__(self) -> str:
        verb = "writes" if self.is_write else "reads"
        unit, good, bad = _TERMS[self.space]
        verdict = good if self.transactions == self.least else f"{self.excess:.3g}{bad}"
        place = f"{Path(self.file).name}:{self.line}"
        return f"{place} {verb} {self.space} {self.buffer}: {verdict} ({self.transactions:,} {unit})"


class Traffic:
    """What `tw.watch_memory` gathers. It prints as one line for each of `lines`."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str, int, str, bool], LineTraffic] = {}

    @property
    def lines(self) -> list[LineTraffic]:
        """The most wasteful first."""
        return sorted(self._lines.values(), key=lambda each: each.least - each.transactions)

    def __str__(self) -> str:
        return "\n".join(map(str, self.lines)) or "Nothing ran in the emulator."

    def _note(self, region: Region, firsts: Array, size: int, lanes: Array, warp: int, line: Line, write: bool) -> None:
        """Each of `lanes` moves `size` bytes, from its element of `firsts` on."""
        space = "shared" if region.is_shared else "global"
        fresh = LineTraffic(line.file, line.number, region.name, space, write)
        entry = self._lines.setdefault((line.file, line.number, region.name, write), fresh)
        addresses = region.addresses(firsts)
        if region.is_shared:
            # The banks serve as many lanes at a time as would fill them.
            words = max(1, size // _WORD_BYTES)
            groups, places = _distinct(lanes // (_BANKS // words), addresses // _WORD_BYTES)
            depths = np.zeros((groups.max() + 1, _BANKS), np.int64)
            np.add.at(depths, (groups, places % _BANKS), 1)
            entry.transactions += int(depths.max(axis=1).sum())
            entry.least += len(np.unique(groups))
        else:
            entry.transactions += len(_distinct(lanes // warp, addresses // SECTOR_BYTES)[0])
            wanted = np.bincount(_distinct(lanes // warp, addresses)[0]) * size
            entry.least += int((-(-wanted // SECTOR_BYTES)).sum())


def _distinct(groups: Array, places: Array) -> tuple[Array, Array]:
    return np.divmod(np.unique(groups.astype(np.int64) << 40 | places), 1 << 40)


watcher: ContextVar[Traffic | None] = ContextVar("watching", default=None)


@contextmanager
def watch_memory() -> Iterator[Traffic]:
    """Gathers the bank conflicts and the coalescing of all that the emulator runs inside the `with` block."""
    traffic = Traffic()
    token = watcher.set(traffic)
    try:
        yield traffic
    finally:
        watcher.reset(token)
