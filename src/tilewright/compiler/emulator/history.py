"""Who has written and read each cell of some memory during a launch, and whether a new access races with that."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.compiler.emulator.clocks import EARLIER_BLOCK, NEVER, Clocks
from tilewright.compiler.emulator.findings import Array
from tilewright.compiler.ir.nodes import Line

_NOBODY = -1
_UNORDERED = "nothing orders the two"


class Access(NamedTuple):
    """The arrays have one row for each agent, or one row for all."""

    clocks: Clocks
    threads: Array
    """Those whose clocks it starts from."""
    agents: Array
    epochs: Array
    """Who makes it, and when: the threads themselves, or the TMA copy or wgmma that they started."""
    line: Line
    is_async: bool = False


class Race(NamedTuple):
    """An earlier access that a new one is not sure to follow."""

    threads: Array
    cell: int
    verb: str
    agents: Array
    line: Line
    advice: str = _UNORDERED


@dataclass
class _Earlier:
    """An access that later writes must follow."""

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
        """Written by a thread that has not yet followed that write with a proxy fence."""
        self._write_line, self._earlier_read_line = np.zeros(cells, np.int32), np.zeros(cells, np.int32)
        self._lines: dict[Line, int] = {Line("", -1): 0}
        self._reads: list[_Earlier] = []
        self._benign: list[_Earlier] = []
        """Benign races: writes of the same bits as a cell's last write, and in no order with it."""
        self._is_read = np.zeros(cells, np.bool_)
        self._new_writer = np.full(cells, _NOBODY, np.int32)
        self._written: list[Array] = []
        self._is_recent = np.zeros(cells, np.bool_)
        """Whether a cell's last write may be unknown to some thread. This only saves time."""

    def _number(self, line: Line) -> int:
        return self._lines.setdefault(line, len(self._lines))

    def _line(self, number: int) -> Line:
        return list(self._lines)[number]

    def read(self, cells: Array, access: Access, fences: bool) -> Race | None:
        """`cells` is [agent, cell]. With `fences`, TMA and wgmma see only what threads have fenced."""
        if np.count_nonzero(unordered := self._unordered(cells, access)):
            return self._race_with_write(cells, access, unordered)
        if fences and access.is_async and (hidden := self._unfenced[cells]).any():
            advice = "no fence.proxy.async follows that, so TMA or wgmma may see older data"
            return self._race_with_write(cells, access, hidden, advice)
        self._reads.append(_Earlier(cells, access))
        self._is_read[cells] = True
        return None

    def write(self, cells: Array, access: Access, changes: Array) -> Race | None:
        """Two writes of the same bits do not race, so `changes` says which cells get new ones."""
        unordered = self._unordered(cells, access)
        if np.any(unordered & changes):
            return self._race_with_write(cells, access, unordered & changes)
        if race := self._after_reads(cells, access) or self._after_benign(cells, access, changes):
            return race
        before = self.writer[cells]
        self._keep_benign(cells, access, unordered & (before >= 0), before, self.epoch[cells])
        self.writer[cells] = np.where(before == EARLIER_BLOCK, before, access.agents[:, None])
        self.epoch[cells], self._write_line[cells] = access.epochs[:, None], self._number(access.line)
        self._unfenced[cells], self._is_recent[cells] = not access.is_async, True
        self._written.append(cells)
        # Of several agents that write one cell at once, it remembers only one.
        forgotten = self.writer[cells] != access.agents[:, None]
        self._keep_benign(cells, access, forgotten, access.agents[:, None], access.epochs[:, None])
        return None

    def _keep_benign(self, cells: Array, access: Access, where: Array, agents: Array, epochs: Array) -> None:
        if np.any(where):
            cells, agents, epochs = (np.broadcast_to(each, cells.shape)[where] for each in (cells, agents, epochs))
            line = self._line(self._write_line[cells[0]])
            self._benign.append(_Earlier(cells[:, None], Access(access.clocks, agents, agents, epochs, line)))

    def _unordered(self, cells: Array, access: Access) -> Array:
        """Which of the cells' last writes the access is not sure to follow."""
        if not np.count_nonzero(recent := self._is_recent.take(cells)):
            return recent
        writers = self.writer[cells]
        unknown = (writers >= 0) & (access.clocks.known[access.threads[:, None], writers] < self.epoch[cells])
        return np.asarray(unknown | (writers == EARLIER_BLOCK))

    def _race_with_write(self, cells: Array, access: Access, where: Array, advice: str = "") -> Race:
        threads, cells, where = np.broadcast_arrays(access.threads[:, None], cells, where)
        first = cells[where][0]
        where = where & (self._write_line[cells] == self._write_line[first])
        advice = advice or ("that copy has not been waited for" if self.epoch[first] == NEVER else _UNORDERED)
        line = self._line(self._write_line[first])
        return Race(threads[where], int(first), "written", self.writer[cells[where]], line, advice)

    def _after_reads(self, cells: Array, access: Access) -> Race | None:
        if (lines := self._earlier_read_line[cells]).any():
            threads, first = np.broadcast_to(access.threads[:, None], cells.shape)[lines > 0], cells[lines > 0][0]
            return Race(threads, int(first), "read", np.array([EARLIER_BLOCK]), self._line(lines[lines > 0][0]))
        if not self._is_read[cells].any():
            return None
        self._is_read[cells] = False
        return self._after(self._reads, "read", cells, access.threads[:, None], access.clocks)

    def _after_benign(self, cells: Array, access: Access, changes: Array) -> Race | None:
        if not self._benign:
            return None
        threads = np.broadcast_to(access.threads[:, None], cells.shape)
        return self._after(self._benign, "written", cells[changes], threads[changes], access.clocks)

    def _after(self, listed: list[_Earlier], verb: str, cells: Array, threads: Array, clocks: Clocks) -> Race | None:
        """Checks a write against a list, and then drops from it what the write covers."""
        self._new_writer[cells] = threads
        for earlier in listed:
            writers, agents = self._new_writer[earlier.cells], earlier.access.agents[:, None]
            if (hit := (writers >= 0) & earlier.standing).any():
                if (unordered := hit & (clocks.known[writers, agents] < earlier.access.epochs[:, None])).any():
                    writers, agents, places = np.broadcast_arrays(writers, agents, earlier.cells)
                    first = int(places[unordered][0])
                    return Race(writers[unordered], first, verb, agents[unordered], earlier.access.line)
                # Whatever follows this write follows that access too.
                earlier.standing = earlier.standing & ~hit
        listed[:] = [earlier for earlier in listed if np.any(earlier.standing)]
        self._new_writer[cells] = _NOBODY
        return None

    def fence(self, threads: Array, clocks: Clocks) -> None:
        """Their writes now count as made at the fence, so whoever starts a TMA copy or wgmma must know of that."""
        cells = np.flatnonzero(self._unfenced)
        cells = cells[np.isin(self.writer[cells], threads)]
        self._unfenced[cells], self._is_recent[cells] = False, True
        self.epoch[cells] = np.maximum(self.epoch[cells], clocks.now(self.writer[cells]))

    def hand_over(self, cells: Array, agent: int, epoch: int) -> None:
        """Their last writes, which are still in flight, become an asynchronous agent's."""
        self.writer[cells], self.epoch[cells], self._unfenced[cells] = agent, epoch, False

    def settle(self, threads: int) -> None:
        """Forgets what threads have finished doing, once all who can reach this memory have synchronised."""
        self._is_recent = (self.writer >= threads) | (self.epoch == NEVER)
        self._reads = [read for read in self._reads if read.access.is_async]
        self._benign, self._written = [], []
        self._is_read[:] = False
        for read in self._reads:
            self._is_read[read.cells] = True

    def end_cluster(self) -> None:
        for cells in self._written:
            self.writer[cells] = EARLIER_BLOCK
        for read in self._reads:
            self._earlier_read_line[read.cells], self._is_read[read.cells] = self._number(read.access.line), False
        self._reads, self._benign, self._written = [], [], []
