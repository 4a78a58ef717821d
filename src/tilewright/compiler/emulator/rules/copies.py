"""Moves that threads make for themselves: streaming loads, prefetches, cp.async, ldmatrix and stmatrix."""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.emulator.clocks import NEVER
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.memory import Region
from tilewright.compiler.emulator.rules import mbarriers
from tilewright.compiler.emulator.team import Place, Team
from tilewright.compiler.ir.nodes import Element, Expr, Var
from tilewright.compiler.ir.types import E4M3, DType

_ROW_BYTES = 16


class _Copy(NamedTuple):
    region: Region
    indices: Array
    threads: Array
    groups: Array


class _Copies:
    """A block's copies in flight, and how many groups each thread has committed."""

    def __init__(self) -> None:
        self.unfinished: list[_Copy] = []
        self.committed = np.zeros(1 << 14, np.int64)


def load_streaming(team: Team, words: Var, source: Element, remaining: Expr) -> None:
    (region, firsts), values, inside = team.place(source), team.each(words).copy(), team.each(remaining)[:, 0] > 0
    if inside.any():
        values[inside] = team.load(Place(region, firsts[inside]), words.type.lanes, team.acting[inside])
    team.give(words, values)


def bulk_prefetch(team: Team, source: Element, size: Expr) -> None:
    """It gives the thread no value, so it need not wait for the previous kernel."""
    (region, firsts), sizes = team.place(source), team.each(size)[:, 0]
    low, high = region.bounds
    region.require_aligned(firsts, _ROW_BYTES, team.acting)
    if (wrong := (sizes <= 0) | (sizes % _ROW_BYTES != 0)).any():
        raise FindingError("misaligned access", team.acting[wrong], f"prefetch {sizes[wrong][0]} bytes")
    if (outside := (firsts < low) | (firsts + sizes // region.dtype.size > high)).any():
        raise FindingError("out-of-bounds access", team.acting[outside], f"prefetch from outside {region.name}")


def cp_async(team: Team, target: Element, source: Element, size: Expr) -> None:
    there, here, threads = team.place(target), team.place(source), team.acting
    lanes, sizes = _ROW_BYTES // there.region.dtype.size, team.each(size)[:, 0]
    values = np.zeros((len(threads), lanes), there.region.dtype.numpy)
    for each in np.unique(sizes[sizes > 0]):
        rows, count = sizes == each, int(each) // here.region.dtype.size
        indices = team.vectors(Place(here.region, here.indices[rows]), lanes, threads[rows], write=False)[:, :count]
        values[rows, :count] = here.region.read(indices, team.access(here.region, threads[rows]))
    indices = team.vectors(there, lanes, threads, write=True)
    access = team.access(there.region, threads)._replace(epochs=np.array([NEVER]))
    there.region.write(indices, values, access)

    copies = team.cluster.state(_Copies, team.block.rank)
    copies.unfinished.append(_Copy(there.region, indices, threads, copies.committed[threads]))

    def check() -> None:
        if copies.unfinished:
            raise FindingError("race", copies.unfinished[0].threads, "end without waiting for their cp.async copies")

    if len(copies.unfinished) == 1:
        team.cluster.exit_checks.append((team.line, check))


def cp_async_commit(team: Team) -> None:
    team.cluster.state(_Copies, team.block.rank).committed[team.acting] += 1


def cp_async_wait(team: Team, pending: int) -> None:
    copies = team.cluster.state(_Copies, team.block.rank)
    finished = np.zeros(team.clocks.threads, np.int64)
    finished[team.acting] = copies.committed[team.acting] - pending
    waiting, copies.unfinished = copies.unfinished, []
    for region, indices, threads, groups in waiting:
        assert region.history
        done = groups < finished[threads]
        region.history.epoch[region.cells(indices[done])] = team.clocks.now(threads[done])[:, None]
        if not done.all():
            copies.unfinished.append(_Copy(region, indices[~done], threads[~done], groups[~done]))


def mbarrier_arrive_after_copies(team: Team, barrier: Element) -> None:
    """From here on the copies count as the mbarrier's, like TMA's, and wgmma may read them after its phase."""
    copies, (name, _) = team.cluster.state(_Copies, team.block.rank), next(mbarriers.name_of(team, barrier))
    found = mbarriers.find(team, team.block, name, team.acting)
    waiting, copies.unfinished = copies.unfinished, []
    for region, indices, threads, groups in waiting:
        assert region.history
        own = np.isin(threads, team.acting)
        region.history.hand_over(region.cells(indices[own]), found.agent, len(found.phases) + 1)
        if not own.all():
            copies.unfinished.append(_Copy(region, indices[~own], threads[~own], groups[~own]))
    mbarriers.must_outlive(team, team.block, team.acting, np.array([found.agent]), np.array([len(found.phases) + 1]))
    found.count(team, team.acting, arrivals=len(team.acting))


def ldmatrix(team: Team, transposed: bool, words: Var, row: Element) -> None:
    place = team.place(row)
    rows = team.load(place, _ROW_BYTES // place.region.dtype.size, team.acting)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if transposed else matrices)
    team.give(words, matrices.view(np.uint32).reshape(-1, 4, 32).swapaxes(1, 2).reshape(-1, 4))


def stmatrix(team: Team, transposed: bool, row: Element, pairs: Expr) -> None:
    place = team.place(row)
    rows = team.each(pairs).reshape(-1, 32, 4).swapaxes(1, 2)
    matrices = np.ascontiguousarray(rows).view(np.uint16).reshape(-1, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(1, 2) if transposed else matrices)
    team.store(place, matrices.reshape(-1, 8).view(place.region.dtype.numpy), team.acting)


def round_pairs(team: Team, dtype: DType, pairs: Var, values: Expr) -> None:
    team.give(pairs, team.each(values).astype(dtype.numpy, order="C").view(np.uint32))


def round_e4m3(team: Team, codes: Var, values: Expr) -> None:
    team.give(codes, team.each(values).clip(-448, 448).astype(E4M3.numpy, order="C").view(np.uint32))


def widen_e4m3(team: Team, halves: Var, pair: Expr) -> None:
    team.give(halves, team.each(pair).copy().view(E4M3.numpy).astype(np.float16).view(np.uint32))


def address_of(team: Team, address: Var, place: Element) -> None:
    """As on the card, the high bits name the block in its cluster."""
    region, indices = team.place(place)
    team.give(address, (region.addresses(indices) | (team.block.rank << 24)).astype(np.uint32)[:, None])
