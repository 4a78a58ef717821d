"""Hopper's TMA. A box moves at once here, but counts as in flight until someone waits for it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilewright.compiler.emulator.cluster import Block
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.memory import Region, Tensor
from tilewright.compiler.emulator.rules import mbarriers
from tilewright.compiler.emulator.team import Team
from tilewright.compiler.ir.nodes import Element, Expr, TensorMap, Var
from tilewright.compiler.isa.arithmetic import rounded_to_tf32


def swizzled(region: Region, addresses: Array) -> Array:
    """The elements at these byte addresses, after the 128-byte swizzle: bits 7 to 9 are XORed into bits 4 to 6."""
    return np.asarray(((addresses ^ ((addresses >> 7 & 7) << 4)) - region.address) // region.dtype.size)


def _each_thread(team: Team) -> Iterator[Array]:
    before = team.active
    for row in np.flatnonzero(before):
        team.activate(np.arange(len(before)) == row)
        yield team.acting
    team.activate(before)


def _box(team: Team, tensor_map: TensorMap, corner: tuple[Expr, ...]) -> tuple[Region, Array, Array]:
    """The tensor's memory, the box's elements in order as indices of that, and which of them lie inside the tensor."""
    tensor = team.cluster.grid.bindings[tensor_map.name]
    assert isinstance(tensor, Tensor)
    if team.each(corner[0])[0, 0] * tensor.region.dtype.size % 16:
        text = "give TMA a box whose rows do not start on a multiple of 16 bytes"
        raise FindingError("misaligned access", team.acting, text)
    indices, inside = np.zeros(1, np.int64), np.ones(1, np.bool_)
    for start, length, extent, stride in zip(corner, tensor.box, tensor.extents, tensor.strides, strict=True):
        along = (int(team.each(start)[0, 0]) + np.arange(length))[:, None]
        indices, inside = (along * stride + indices).ravel(), ((along >= 0) & (along < extent) & inside).ravel()
    return tensor.region, indices, inside


def _in_shared(team: Team, element: Element, count: int) -> tuple[Region, Array]:
    region, first = team.place(element)
    region.require_aligned(first, 128, team.acting)
    return region, swizzled(region, region.addresses(first + np.arange(count)))


def l2_policy(team: Team, policy: Var, is_streamed: Expr) -> None:
    team.give(policy, team.each(is_streamed).astype(np.uint64))


def tma_load(team: Team, target: Element, barrier: Element, _policy: Expr, tensor_map: TensorMap, *rest: Expr) -> None:
    corner, multicast = rest[: len(tensor_map.box)], rest[len(tensor_map.box) :]
    for thread in _each_thread(team):
        source, indices, inside = _box(team, tensor_map, corner)
        values = np.zeros((1, len(indices)), source.dtype.numpy)
        if inside.any():
            values[:, inside] = source.read(indices[None, inside], team.access(source, thread))
        values = rounded_to_tf32(values) if tensor_map.rounds_to_tf32 else values
        region, places = _in_shared(team, target, len(indices))
        name, _ = next(mbarriers.name_of(team, barrier))
        bits = team.uniform(multicast[0], "") if multicast else 1 << team.block.rank
        for block in (mbarriers.peer(team, rank, thread) for rank in range(bits.bit_length()) if bits >> rank & 1):
            _deliver(team, thread, block, region.name, places[None], values, name)


def st_async(team: Team, place: Element, barrier: Element, rank: Expr, values: Expr) -> None:
    there, sent = team.place(place), team.each(values)
    there.region.require_aligned(there.indices, sent[0].nbytes, team.acting)
    places = there.indices[:, None] + np.arange(sent.shape[1])
    for block, name, rows in mbarriers.remote(team, barrier, rank):
        _deliver(team, team.acting[rows], block, there.region.name, places[rows], sent[rows], name)


def _deliver(team: Team, threads: Array, block: Block, buffer: str, places: Array, values: Array, barrier: str) -> None:
    """Writes to a block's shared memory, and counts the bytes at its mbarrier."""
    found = mbarriers.find(team, block, barrier, threads)
    if not found.is_fenced:
        raise FindingError("race", threads, f"give the mbarrier {barrier} to TMA, but no fence follows its init")
    copy = team.async_access(threads, [found.agent], len(found.phases) + 1)
    block.shared[buffer].write(places, values, copy)
    mbarriers.must_outlive(team, block, threads, copy.agents, copy.epochs)
    found.count(team, threads, expected_bytes=-values.nbytes)


def _committed(team: Team) -> Counter[int]:
    """How many groups of stores each thread has committed."""
    return team.cluster.state(Counter[int], "stores")


def _store_agent(team: Team, thread: int) -> int:
    return team.clocks.async_agent("a TMA store", thread)


def tma_store(team: Team, source: Element, tensor_map: TensorMap, *corner: Expr) -> None:
    for thread in _each_thread(team):
        if any(team.each(start)[0, 0] < 0 for start in corner):
            raise FindingError("out-of-bounds access", thread, "store a box that starts at a negative coordinate")
        target, indices, inside = _box(team, tensor_map, corner)
        region, places = _in_shared(team, source, len(indices))
        copy = team.async_access(thread, [_store_agent(team, thread[0])], _committed(team)[thread[0]] + 1)
        values = region.read(places[None], copy)
        mbarriers.must_outlive(team, team.block, thread, copy.agents, copy.epochs)
        if inside.any():
            target.write(indices[None, inside], values[:, inside], team.access(target, thread))


def tma_store_commit(team: Team) -> None:
    _committed(team).update(team.acting.tolist())


def tma_store_wait(team: Team, pending: int) -> None:
    for thread, groups in _committed(team).items():
        if thread in team.acting:
            team.clocks.learn(np.array([thread]), _store_agent(team, thread), groups - pending)


def fence_proxy_async(team: Team) -> None:
    for region in team.block.shared.values():
        assert region.history
        region.history.fence(team.acting, team.clocks)
