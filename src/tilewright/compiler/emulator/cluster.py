"""The blocks that run at one time, and the turns that their teams take."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tilewright.compiler.emulator.clocks import Clocks
from tilewright.compiler.emulator.findings import Array, FindingError, callers, quote
from tilewright.compiler.emulator.history import History
from tilewright.compiler.emulator.memory import Region, Storage, Tensor
from tilewright.compiler.ir import nodes as ir
from tilewright.errors import KernelError

Binding: TypeAlias = Array | Region | Tensor
_State = TypeVar("_State")


class Grid(NamedTuple):
    kernel: ir.Kernel
    blocks: tuple[int, int, int]
    bindings: Mapping[str, Binding]
    warp_lanes: int
    architecture: str


class Wait(NamedTuple):
    """What a team yields when it may have to let others run."""

    is_over: Callable[[], bool]
    threads: Array
    line: ir.Line
    what: str


Run: TypeAlias = Iterator[Wait]


class Block(NamedTuple):
    rank: int
    threads: Array
    """Numbered across the cluster."""
    shared: dict[str, Region]


class Cluster:
    def __init__(self, grid: Grid, first_block: tuple[int, int, int]) -> None:
        kernel = grid.kernel
        self.grid, self.first_block = grid, first_block
        self.clocks = Clocks(kernel.threads, kernel.cluster, first_block[: kernel.axes])
        self.blocks = [
            Block(rank, rank * kernel.threads + np.arange(kernel.threads), _fresh(kernel.shared))
            for rank in range(kernel.cluster)
        ]
        self.may_touch_global = np.full(self.clocks.threads, not kernel.uses_pdl)
        self.exit_checks: list[tuple[ir.Line, Callable[[], None]]] = []
        """They run when the whole cluster has ended, and raise if a block left too soon."""
        self.runs: dict[Run, Wait | None] = {}
        """The teams that have not ended, and what each waits for."""
        self._states: dict[Hashable, Any] = {}

    def state(self, make: Callable[[], _State], *key: Hashable) -> _State:
        """The one instance, for `key`, of what some rules keep between instructions."""
        if (make, key) not in self._states:
            self._states[make, key] = make()
        state: _State = self._states[make, key]
        return state

    def finish(self) -> None:
        """Each team runs until it must wait. Races are judged by the clocks, so any order finds them."""
        while self.runs:
            ready = [run for run, wait in self.runs.items() if wait is None or wait.is_over()]
            if not ready:
                raise self._deadlock([wait for wait in self.runs.values() if wait and wait.what])
            for run in ready:
                self.runs[run] = next((wait for wait in run if not wait.is_over()), None)
                if self.runs[run] is None:
                    del self.runs[run]
        for line, check in self.exit_checks:
            try:
                check()
            except FindingError as finding:
                raise KernelError(self.describe(finding, line)) from None

    def describe(self, finding: FindingError, line: ir.Line) -> str:
        who, kernel, earlier = self.clocks.name(finding.threads), self.grid.kernel, finding.earlier
        text = f"{line}: {finding.kind} in {kernel.name}: {who} {finding.text}{quote(line, kernel)}"
        if earlier != ir.NO_LINE and (callers(line, kernel) or callers(earlier, kernel)):
            text += f"\nThe other access is at {earlier}{quote(earlier, kernel)}"
        return text

    def _deadlock(self, waits: list[Wait]) -> KernelError:
        each = (f"\n  {w.line}: {self.clocks.name(w.threads)} wait for {w.what}{w.line.quote()}" for w in waits)
        return KernelError(f"{waits[0].line}: deadlock in {self.grid.kernel.name}: nobody can go on{''.join(each)}")


def _fresh(buffers: tuple[ir.Buffer, ...]) -> dict[str, Region]:
    """Buffers that overlay each other share their bytes, and their history in cells of the narrowest element."""
    regions = {}
    for group in _overlapping(buffers):
        first, cell = group[0].byte_offset, min(each.dtype.size for each in group)
        storage = Storage(max(each.end for each in group) - first)
        history = History(storage.size // cell)
        for each in group:
            skipped, cells = each.byte_offset - first, each.dtype.size // cell
            own, bounds = storage.part(skipped, each.end - each.byte_offset), (0, each.length)
            regions[each.name] = Region(
                each.name, each.dtype, own, 0, bounds, history, cells, True, each.byte_offset, skipped // cell
            )
    return {each.name: regions[each.name] for each in buffers}


def _overlapping(buffers: tuple[ir.Buffer, ...]) -> list[list[ir.Buffer]]:
    groups: list[list[ir.Buffer]] = []
    for buffer in sorted(buffers, key=lambda each: each.byte_offset):
        if not groups or buffer.byte_offset >= max(each.end for each in groups[-1]):
            groups.append([])
        groups[-1].append(buffer)
    return groups
