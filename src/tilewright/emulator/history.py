"""Who has written and read each cell of some memory during a launch, and whether a new access races with that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.emulator.clocks import NEVER, Clocks
from tilewright.emulator.faults import Array, Line

_NOBODY = -1
EARLIER_BLOCK = -2
"""Stands for any agent of a cluster that has ended. Nothing orders blocks within a launch."""


class Access(NamedTuple):
    """The arrays have one row for each party, or one row for all."""

    threads: Array
    """Those whose knowledge it starts from."""
    agents: Array
    epochs: Array
    """Who it is put down to: the threads themselves, or the engine that they started."""
    line: Line
    by_engine: bool = False


class Clash(NamedTuple):
    """An earlier access that a new one is not sure to follow."""

    threads: Array
    cell: int
    deed: str
    agents: Array
    line: Line
    advice: str = "nothing orders the two"


@dataclass
class _Read:
    cells: Array
    access: Access
    standing: Array | bool = True
    """Which of its cells have not been overwritten since."""


class History:
    """A cell's last write is kept with the cell. Its reads may be many, so those are kept in a list."""

    def __init__(self, cells: int) -> None:
        self.writer = np.full(cells, _NOBODY, np.int32)
        self.epoch = np.zeros(cells, np.int32)
        self._unfenced = np.zeros(cells, np.bool_)
        """Written by a thread that has not yet shown that write to the engines."""
        self._write_line, self._earlier_read_line = np.zeros(cells, np.int16), np.zeros(cells, np.int16)
        self._lines: dict[Line, int] = {("", -1): 0}
        self._reads: list[_Read] = []
        self._is_read = np.zeros(cells, np.bool_)
        self._claimant = np.full(cells, _NOBODY, np.int32)
        self._written: list[Array] = []
        self._is_recent = np.zeros(cells, np.bool_)
        """Whether a cell's last write may be unknown to some thread. This only saves time."""

    def _number(self, line: Line) -> int:
        return self._lines.setdefault(line, len(self._lines))

    def _line(self, number: int) -> Line:
        return list(self._lines)[number]

    def read(self, cells: Array, access: Access, clocks: Clocks, fences: bool) -> Clash | None:
        """`cells` is [party, cell]. With `fences`, an engine sees only what threads have fenced."""
        if clash := self._after_writes(cells, access, clocks):
            return clash
        if fences and access.by_engine and (hidden := self._unfenced[cells]).any():
            advice = "no async fence follows that, so the engine may see older data"
            return self._clash_with_write(cells, access, hidden, advice)
        self._reads.append(_Read(cells, access))
        self._is_read[cells] = True
        return None

    def write(self, cells: Array, access: Access, clocks: Clocks, changes: Array) -> Clash | None:
        """Two writes of the same bits do not race, so `changes` says which cells get new ones."""
        if clash := self._after_writes(cells, access, clocks, changes) or self._after_reads(cells, access, clocks):
            return clash
        self.writer[cells], self.epoch[cells] = access.agents[:, None], access.epochs[:, None]
        self._write_line[cells], self._unfenced[cells] = self._number(access.line), not access.by_engine
        self._written.append(cells)
        self._is_recent[cells] = True
        return None

    def _after_writes(self, cells: Array, access: Access, clocks: Clocks, among: Array | bool = True) -> Clash | None:
        if not np.count_nonzero(self._is_recent.take(cells)):
            return None
        writers = self.writer[cells]
        unordered = (writers >= 0) & (clocks.known[access.threads[:, None], writers] < self.epoch[cells])
        unordered = (unordered | (writers == EARLIER_BLOCK)) & among
        return self._clash_with_write(cells, access, unordered) if unordered.any() else None

    def _clash_with_write(self, cells: Array, access: Access, where: Array, advice: str = "") -> Clash:
        threads, cells, where = np.broadcast_arrays(access.threads[:, None], cells, where)
        first = cells[where][0]
        where = where & (self._write_line[cells] == self._write_line[first])
        line = self._line(self._write_line[first])
        clash = Clash(threads[where], int(first), "written", self.writer[cells[where]], line)
        advice = advice or "that copy has not been waited for" * bool(self.epoch[first] == NEVER)
        return clash._replace(advice=advice or clash.advice)

    def _after_reads(self, cells: Array, access: Access, clocks: Clocks) -> Clash | None:
        if (lines := self._earlier_read_line[cells]).any():
            threads, first = np.broadcast_to(access.threads[:, None], cells.shape)[lines > 0], cells[lines > 0][0]
            return Clash(threads, int(first), "read", np.array([EARLIER_BLOCK]), self._line(lines[lines > 0][0]))
        if not self._is_read[cells].any():
            return None
        self._claimant[cells] = access.threads[:, None]
        for read in self._reads:
            writers = self._claimant[read.cells]
            if (hit := (writers >= 0) & read.standing).any():
                agents = read.access.agents[:, None]
                unordered = hit & (clocks.known[writers, agents] < read.access.epochs[:, None])
                if unordered.any():
                    writers, agents, places = (
                        each[unordered] for each in np.broadcast_arrays(writers, agents, read.cells)
                    )
                    return Clash(writers, int(places[0]), "read", agents, read.access.line)
                # Whatever follows this write follows that read too.
                read.standing = read.standing & ~hit
        self._reads = [read for read in self._reads if np.any(read.standing)]
        self._claimant[cells], self._is_read[cells] = _NOBODY, False
        return None

    def fence(self, threads: Array, clocks: Clocks) -> None:
        """Their writes now count as made at the fence, so whoever starts an engine must know of that."""
        cells = np.flatnonzero(self._unfenced)
        cells = cells[np.isin(self.writer[cells], threads)]
        self._unfenced[cells], self._is_recent[cells] = False, True
        self.epoch[cells] = np.maximum(self.epoch[cells], clocks.now(self.writer[cells]))

    def settle(self, threads: int) -> None:
        """Forgets what threads have finished doing, once all who can reach this memory have met."""
        self._is_recent = (self.writer >= threads) | (self.epoch == NEVER)
        self._reads, self._written = [read for read in self._reads if read.access.by_engine], []
        self._is_read[:] = False
        for read in self._reads:
            self._is_read[read.cells] = True

    def end_cluster(self) -> None:
        for cells in self._written:
            self.writer[cells] = EARLIER_BLOCK
        for read in self._reads:
            self._earlier_read_line[read.cells], self._is_read[read.cells] = self._number(read.access.line), False
        self._reads, self._written = [], []
