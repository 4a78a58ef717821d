"""Synchronisation and shuffles: in a warp, at a named barrier, in a block, in a cluster, and across launches."""

import numpy as np

from tilewright.compiler.emulator.cluster import Run, Wait
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.team import Team
from tilewright.compiler.ir.nodes import Expr, Var
from tilewright.compiler.isa.ampere import NAMED_BARRIERS


def barrier(team: Team) -> None:
    """Only a whole block has barriers, and it runs in lockstep, so nobody has to wait."""
    if not team.is_whole:
        absent = team.clocks.name(team.threads[~team.active])
        raise FindingError("divergent barrier", team.acting, f"reach this barrier without {absent}")
    team.clocks.synchronise(team.threads)
    for region in team.block.shared.values():
        if region.history and len(team.cluster.blocks) == 1:
            region.history.settle(team.clocks.threads)


def warp_sync(team: Team) -> None:
    for warp in team.acting.reshape(-1, team.warp_lanes):
        team.clocks.synchronise(warp)


def warps_sync(team: Team, number: Expr, threads: Expr) -> None:
    """A named barrier whose warps are all in one team. They run in lockstep, so nobody has to wait."""
    numbers, expected = team.each(number)[:, 0], team.uniform(threads, "the number of threads")
    for own in np.unique(numbers):
        members = team.acting[numbers == own]
        if len(members) != expected or not 0 <= own < NAMED_BARRIERS:
            raise FindingError("divergent barrier", members, f"make {len(members)} at barrier {own} for {expected}")
        team.clocks.synchronise(members)


def elect(team: Team, elected: Var) -> None:
    team.give(elected, (team.acting[:, None] % team.warp_lanes == 0).astype(np.int32))


def shuffle_from_lane_0(team: Team, uniform: Var, value: Expr) -> None:
    team.give(uniform, team.each(value)[:: team.warp_lanes].repeat(team.warp_lanes, axis=0))


def shuffle_xor(team: Team, distance: int, result: Var, value: Expr) -> None:
    team.give(result, team.each(value)[np.arange(len(team.acting)) ^ distance])


def shuffle_indexed(team: Team, result: Var, value: Expr, lane: Expr) -> None:
    last = team.warp_lanes - 1
    team.give(result, team.each(value)[np.arange(len(team.acting)) & ~last | team.each(lane)[:, 0] & last])


def pdl_wait(team: Team) -> None:
    team.cluster.may_touch_global[team.acting] = True


class _CountingBarrier:
    def __init__(self) -> None:
        self.arrived = 0
        self.clocks: list[Array] = []
        """Of those that have arrived."""
        self.phases: list[Array] = []
        """The clock of each time that it has filled."""

    def arrive(self, team: Team, expected: int, name: str, waits: bool) -> Run:
        phase = len(self.phases)
        self.clocks.append(team.clocks.release(team.acting))
        self.arrived += len(team.acting)
        if self.arrived > expected:
            raise FindingError("divergent barrier", team.acting, f"make {self.arrived} at a barrier for {expected}")
        if self.arrived == expected:
            self.phases.append(np.max(self.clocks, axis=0))
            self.clocks, self.arrived = [], 0
        if waits:
            yield from self.wait(team, phase, name)

    def wait(self, team: Team, phase: int, name: str) -> Run:
        yield Wait(lambda: len(self.phases) > phase, team.acting, team.line, name)
        team.clocks.acquire(team.acting, self.phases[phase])


def named_barrier(team: Team, op: str, number: Expr, threads: Expr) -> Run:
    own, expected = team.uniform(number, "the barrier's number"), team.uniform(threads, "the number of threads")
    named = team.cluster.state(_CountingBarrier, team.block.rank, own)
    return named.arrive(team, expected, f"{expected} threads at barrier {own}", waits=op == "sync")


def cluster_arrive(team: Team) -> Run:
    """For a cluster that meets once."""
    unfinished, threads = team.cluster.state(set[int], "arrived"), team.acting
    unfinished.update(threads.tolist())

    def check() -> None:
        if left := sorted(unfinished.intersection(threads.tolist())):
            raise FindingError("divergent barrier", np.array(left), "arrive at the cluster's barrier, and never wait")

    team.cluster.exit_checks.append((team.line, check))
    return team.cluster.state(_CountingBarrier).arrive(team, team.clocks.threads, "", waits=False)


def cluster_wait(team: Team) -> Run:
    yield from team.cluster.state(_CountingBarrier).wait(team, 0, "the rest of the cluster")
    team.cluster.state(set[int], "arrived").difference_update(team.acting.tolist())
