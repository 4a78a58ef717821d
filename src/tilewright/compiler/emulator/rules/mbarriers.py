"""Hopper's mbarriers: phases that arrivals and copied bytes complete, and that waiters tell apart by parity."""

from collections.abc import Iterator

import numpy as np

from tilewright.compiler.emulator.cluster import Block, Run, Wait
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.team import Team
from tilewright.compiler.ir.nodes import Element, Expr


class Mbarrier:
    """As an agent, its epochs are its phases. The copies that a phase waits for count as its accesses."""

    def __init__(self, team: Team, name: str, thread: Array, arrivals: int) -> None:
        self.name, self.arrivals, self.pending, self.bytes = name, arrivals, arrivals, 0
        self.initialiser, self.initialised_at, self.line = thread, team.clocks.now(thread), team.line
        self.is_fenced = False
        self.agent = team.clocks.async_agent(f"a TMA load or st.async that completes on {name}", self)
        self.phases: list[Array] = []
        """The clock of each phase that is complete."""
        self._clock = np.zeros_like(team.clocks.known[0])

    def count(self, team: Team, threads: Array, arrivals: int = 0, expected_bytes: int = 0) -> None:
        self._clock = np.maximum(self._clock, team.clocks.release(threads))
        self.pending, self.bytes = self.pending - arrivals, self.bytes + expected_bytes
        if self.pending < 0:
            raise FindingError("race", threads, f"arrive at {self.name}, whose phase already has all {self.arrivals}")
        if self.pending == self.bytes == 0:
            self._clock[self.agent] = len(self.phases) + 1
            self.phases.append(self._clock.copy())
            self.pending = self.arrivals


def _all(team: Team, block: Block) -> dict[str, Mbarrier]:
    return team.cluster.state(dict[str, Mbarrier], block.rank)


def find(team: Team, block: Block, name: str, threads: Array) -> Mbarrier:
    if (barrier := _all(team, block).get(name)) is None:
        raise FindingError("uninitialised read", threads, f"use the mbarrier {name}, which nothing has initialised")
    if (early := team.clocks.known[threads, barrier.initialiser] < barrier.initialised_at).any():
        text = f"use the mbarrier {name}, which is initialised at {barrier.line}; nothing orders the two"
        raise FindingError("race", threads[early], text)
    return barrier


def name_of(team: Team, barrier: Element) -> Iterator[tuple[str, Array]]:
    """Each mbarrier that the active threads name, and which of them do."""
    region, indices = team.place(barrier)
    for index in np.unique(indices):
        if not 0 <= index < region.bounds[1]:
            raise FindingError("out-of-bounds access", team.acting[indices == index], f"use {region.name}[{index}]")
        yield f"{region.name}[{index}]", indices == index


def peer(team: Team, rank: int, threads: Array) -> Block:
    if not 0 <= rank < len(team.cluster.blocks):
        raise FindingError("out-of-bounds access", threads, f"name block {rank} of a cluster that has none such")
    return team.cluster.blocks[rank]


def must_outlive(team: Team, block: Block, threads: Array, agents: Array, epochs: Array) -> None:
    """A block's shared memory goes when it ends, so it must know by then that this access is over."""

    def check() -> None:
        if (team.clocks.known[block.threads[:, None], agents].max(axis=0) < epochs).any():
            number = team.clocks.block(block.rank)
            raise FindingError(
                "race", threads, f"use the shared memory of block {number}, which may have ended by then"
            )

    team.cluster.exit_checks.append((team.line, check))


def mbarrier_init(team: Team, barrier: Element, arrivals: Expr) -> None:
    for name, rows in name_of(team, barrier):
        thread, count = team.acting[rows][:1], team.each(arrivals)[rows].item(0)
        _all(team, team.block)[name] = Mbarrier(team, name, thread, count)


def fence_mbarrier_init(team: Team) -> None:
    for barrier in _all(team, team.block).values():
        if barrier.initialiser in team.acting:
            barrier.is_fenced, barrier.initialised_at = True, team.clocks.now(barrier.initialiser)


def mbarrier_arrive(team: Team, barrier: Element, expected: Expr | None = None) -> None:
    for name, rows in name_of(team, barrier):
        threads = team.acting[rows]
        expected_bytes = 0 if expected is None else team.each(expected)[rows].sum()
        find(team, team.block, name, threads).count(team, threads, len(threads), expected_bytes)


def remote(team: Team, barrier: Element, rank: Expr) -> Iterator[tuple[Block, str, Array]]:
    """Each block and mbarrier that the active threads name, and which of them do."""
    ranks = team.each(rank)[:, 0]
    for name, named in name_of(team, barrier):
        for each in np.unique(ranks[named]):
            rows = named & (ranks == each)
            yield peer(team, each, team.acting[rows]), name, rows


def mbarrier_arrive_remote(team: Team, barrier: Element, rank: Expr) -> None:
    for block, name, rows in remote(team, barrier, rank):
        threads = team.acting[rows]
        must_outlive(team, block, threads, threads, team.clocks.now(threads))
        find(team, block, name, threads).count(team, threads, len(threads))


def mbarrier_wait(team: Team, barrier: Element, parity: Expr) -> Run:
    """A waiter is sure only of the phases that it knows of, and so gains at most the next one."""
    parities = team.each(parity)[:, 0]
    for name, rows in name_of(team, barrier):
        threads = team.acting[rows]
        found = find(team, team.block, name, threads)
        known = team.clocks.known[threads, found.agent]
        must_wait = known % 2 == parities[rows]
        for phase in np.unique(known[must_wait]):
            yield from _await_phase(team, found, phase, threads[must_wait & (known == phase)])


def _await_phase(team: Team, barrier: Mbarrier, phase: int, threads: Array) -> Run:
    yield Wait(lambda: len(barrier.phases) > phase, threads, team.line, f"phase {phase} of {barrier.name}")
    if len(barrier.phases) > phase + 1:
        text = f"wait for phase {phase} of {barrier.name}, which can be a phase ahead, so that its parity is ambiguous"
        raise FindingError("race", threads, text)
    team.clocks.acquire(threads, barrier.phases[phase])
