"""Vector clocks: what is sure to have happened before what, whatever the order in which a GPU runs its lanes.

An agent is a thread, or something asynchronous that threads start: their TMA stores, a warp's
wgmmas, an mbarrier's phases. Each counts its own epochs, from 1. A thread's clock holds, for every
agent, the last epoch that it knows to be over. Only synchronisation passes that knowledge on, so a
race is found even when the emulator's own order happens to give the right answer.
"""

import itertools
from collections.abc import Hashable

import numpy as np

from tilewright.compiler.emulator.findings import Array, list_lanes
from tilewright.errors import KernelError

NEVER = np.iinfo(np.int32).max
"""The epoch of work that nobody has waited for yet."""
EARLIER_BLOCK = -2
"""Stands for any agent of a cluster that has ended. Nothing orders blocks within a launch."""
_MAX_AGENTS = 384


class Clocks:
    def __init__(self, block_threads: int, blocks: int, first_block: tuple[int, ...]) -> None:
        self._block_threads, self._first_block = block_threads, first_block
        self.threads = threads = block_threads * blocks
        self.known = np.eye(threads, threads + _MAX_AGENTS, dtype=np.int32)
        """[thread, agent]."""
        self._async_agents: dict[tuple[str, Hashable], int] = {}

    def async_agent(self, name: str, key: Hashable) -> int:
        """The number of an agent that is no thread."""
        agent = self._async_agents.setdefault((name, key), self.threads + len(self._async_agents))
        if len(self._async_agents) > _MAX_AGENTS:
            raise KernelError(f"a cluster has over {_MAX_AGENTS} mbarriers, TMA and wgmma queues to emulate")
        return agent

    def name(self, agents: Array) -> str:
        """Such as "lanes 0-15, 32 of block 3"."""
        if (agents == EARLIER_BLOCK).any():
            return "another block"
        if agents.max() >= self.threads:
            return next(name for (name, _), agent in self._async_agents.items() if agent == agents.max())
        blocks = itertools.groupby(np.unique(agents).tolist(), lambda thread: thread // self._block_threads)
        return " and ".join(
            f"{list_lanes([thread % self._block_threads for thread in group])} of block {self.block(rank)}"
            for rank, group in blocks
        )

    def block(self, rank: int) -> int | tuple[int, ...]:
        x, *others = self._first_block
        return (x + rank, *others) if others else x + rank

    def now(self, threads: Array) -> Array:
        return self.known[threads, threads]

    def release(self, threads: Array) -> Array:
        """All that these threads have done or know of, for others to acquire."""
        clock: Array = self.known[threads].max(axis=0)
        self.known[threads, threads] += 1
        return clock

    def acquire(self, threads: Array, clock: Array) -> None:
        self.known[threads] = np.maximum(self.known[threads], clock)

    def synchronise(self, threads: Array) -> None:
        self.known[threads] = self.known[threads].max(axis=0)
        self.known[threads, threads] += 1

    def learn(self, threads: Array, agent: int, epoch: int) -> None:
        self.known[threads, agent] = np.maximum(self.known[threads, agent], epoch)
