"""The matrix cores: a warp's instructions on registers, and Hopper's asynchronous ones on shared memory."""

import numpy as np

from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.history import Access
from tilewright.compiler.emulator.rules.tma import swizzled
from tilewright.compiler.emulator.team import Hazard, Team
from tilewright.compiler.ir.nodes import WARPGROUP_THREADS, Expr, Var
from tilewright.compiler.ir.types import DType, as_dtype
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.isa.table import instructions


def _own(team: Team, name: str) -> MatrixInstruction:
    """The instruction as this architecture computes it."""
    architecture = team.cluster.grid.architecture
    if name not in instructions(architecture):
        raise FindingError("illegal instruction", team.acting, f"execute {name}, which {architecture} does not have")
    return instructions(architecture)[name]


def _matrices(team: Team, instruction: MatrixInstruction, name: str, registers: Array) -> Array:
    fragment = instruction.fragments[name]
    slots = np.ascontiguousarray(registers).view(fragment.dtype).reshape(-1, instruction.lanes, fragment.size)
    if mismatch := instruction.replica_mismatch(name, slots):
        raise FindingError("divergent instruction", team.acting, f"pass a wrong {mismatch}")
    return fragment.gather(slots)


def _give_accumulators(team: Team, instruction: MatrixInstruction, d: Var, accumulators: Array) -> None:
    fragment = instruction.fragments["d"]
    slots = np.ascontiguousarray(fragment.scatter(accumulators)).reshape(len(team.acting), -1)
    team.give(d, slots.view(fragment.registers.dtype.numpy))


def mma(team: Team, written_for: MatrixInstruction, d: Var, a: Expr, b: Expr) -> None:
    instruction = _own(team, written_for.name)
    if instruction.fragments != written_for.fragments:
        raise FindingError("illegal instruction", team.acting, f"execute {instruction.name} as on {written_for.arch}")
    operands = (_matrices(team, instruction, name, team.each(arg)) for name, arg in {"a": a, "b": b, "d": d}.items())
    _give_accumulators(team, instruction, d, instruction.rule(*operands))


class _Queue:
    """A warpgroup's wgmmas. Each warp's share is an agent, whose epochs are the committed groups."""

    def __init__(self) -> None:
        self.is_fenced, self.committed = False, 0
        self.writers: dict[str, int] = {}
        """The last group to write each variable that is in flight."""
        self.readers: dict[str, int] = {}
        """And to read each, as its A."""


def _queue(team: Team) -> _Queue:
    if len(team.acting) != WARPGROUP_THREADS:
        raise FindingError("illegal instruction", team.acting, "use wgmma together; give each warpgroup a role")
    return team.cluster.state(_Queue, team.acting[0])


def _agents(team: Team) -> list[int]:
    return [team.clocks.async_agent("a wgmma", first) for first in team.acting[::32]]


def _operand(team: Team, descriptor: Expr, extent: int, dtype: DType, along_k: bool, access: Access) -> Array:
    """[M or N, K], as a descriptor with the 128-byte swizzle and 1024 bytes between groups of rows lays it out."""
    bits = team.uniform(descriptor, "a matrix descriptor")
    start, leading = (bits & 0x3FFF) << 4, (bits >> 16 & 0x3FFF) << 4
    line, k = np.ogrid[:extent, : 32 // dtype.size]
    addresses = start + (line * 128 + k * dtype.size if along_k else line // 64 * leading + line % 64 * 2 + k * 128)
    for region in team.block.shared.values():
        if 0 <= start - region.address < region.storage.size and region.dtype.size == dtype.size:
            elements = region.read(swizzled(region, addresses).reshape(1, -1), access)
            return elements.reshape(extent, -1).view(dtype.numpy)
    raise FindingError("out-of-bounds access", team.acting, f"give wgmma a descriptor of address {start}, in no buffer")


def wgmma(
    team: Team, name: str, b_type: DType, sources: tuple[str, str], accumulate: bool, d: Var, a: Var, b: Expr
) -> None:
    """`a` is a variable if it is in registers, and otherwise any descriptor."""
    a_source, b_source = sources
    instruction, queue = _own(team, name), _queue(team)
    # The PTX manual spares a later group on the same accumulators, but ptxas then adds a fence of its own.
    for var in (d, a) if a_source == "registers" else (d,):
        if not queue.is_fenced or var.name in team.assigned:
            raise FindingError("race", team.acting, f"give {var.name} to a wgmma with no wgmma.fence before")
    access = team.async_access(team.acting[::32], _agents(team), queue.committed + 1)
    if a_source == "registers":
        left = _matrices(team, instruction, "a", team.each(a))[0]
        team.hazards[a.name] = Hazard(team.active, "race", "which a wgmma may still be reading")
        queue.readers[a.name] = queue.committed + 1
    else:
        left = _operand(team, a, instruction.m, as_dtype(instruction.dtype, "a"), a_source == "k_major", access)
    right = _operand(team, b, instruction.n, b_type, b_source == "k_major", access).T
    if (hazard := team.hazards.get(d.name)) and hazard.kind == "race":
        del team.hazards[d.name]
    registers = team.each(d) if accumulate else np.zeros((WARPGROUP_THREADS, d.type.lanes), instruction.acc_dtype)
    before = _matrices(team, instruction, "d", registers)[0]
    _give_accumulators(team, instruction, d, instruction.rule(left, right, before))
    team.assigned.discard(d.name)
    team.hazards[d.name] = Hazard(team.active, "race", "which a wgmma may still be writing")
    queue.writers[d.name] = queue.committed + 1


def wgmma_fence(team: Team) -> None:
    _queue(team).is_fenced = True
    team.assigned.clear()


def wgmma_commit(team: Team) -> None:
    queue = _queue(team)
    queue.is_fenced, queue.committed = False, queue.committed + 1


def wgmma_wait(team: Team, pending: int) -> None:
    """It waits for the whole warpgroup's, so any one thread may then release a stage, as in CUTLASS's pipelines."""
    queue = _queue(team)
    finished = queue.committed - pending
    for agent in _agents(team):
        team.clocks.learn(team.acting, agent, finished)
    for name in [name for name, group in queue.readers.items() if group <= finished]:
        del queue.readers[name], team.hazards[name]
    for name in [name for name, group in queue.writers.items() if group <= finished]:
        del queue.writers[name]
        team.hazards[name] = Hazard(
            team.active, "race", "which the compiler may read early, without fence_accumulators"
        )


def fence_accumulators(team: Team, d: Var) -> None:
    if d.name not in _queue(team).writers:
        team.hazards.pop(d.name, None)
