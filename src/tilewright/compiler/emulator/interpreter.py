"""Walks a team through its statements. Where threads diverge, those that a branch leaves out are masked."""

import inspect
import itertools
from collections.abc import Hashable
from typing import Any

import numpy as np

from tilewright.compiler.emulator.cluster import Cluster, Grid, Run, Wait
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.memory import Region, Tensor
from tilewright.compiler.emulator.rules import barriers, copies, matrix_cores, mbarriers, packed, printing, tma
from tilewright.compiler.emulator.team import Hazard, Team
from tilewright.compiler.ir import nodes as ir
from tilewright.errors import KernelError

_MAX_ITERATIONS = 1 << 20
_RULES: dict[Hashable, Any] = {"hint": lambda *_: None}
for _module in (barriers, copies, matrix_cores, mbarriers, packed, printing, tma):
    _RULES.update(inspect.getmembers(_module, inspect.isfunction))


def run_grid(grid: Grid) -> None:
    """Runs one cluster after another. Raises KernelError at the first finding."""
    regions = [each.region if isinstance(each, Tensor) else each for each in grid.bindings.values()]
    histories = {each.history for each in regions if isinstance(each, Region) and each.history}
    with np.errstate(all="ignore"):
        width, height, layers = grid.blocks
        for z, y, x in itertools.product(range(layers), range(height), range(0, width, grid.kernel.cluster)):
            cluster = Cluster(grid, (x, y, z))
            for block in cluster.blocks:
                cluster.runs[_run(Team(cluster, block, block.threads), grid.kernel.body)] = None
            cluster.finish()
            for history in histories:
                history.end_cluster()


def _run(team: Team, body: ir.Block) -> Run:
    try:
        yield from _block(team, body)
    except FindingError as finding:
        raise KernelError(team.cluster.describe(finding, team.line)) from None


def _block(team: Team, body: ir.Block) -> Run:
    for statement in body:
        team.line = statement.line
        match statement:
            case ir.Assign(var, value):
                _require_not_in_flight(team, var)
                team.assign(var, team.evaluate(value))
            case ir.Let(var, None):
                team.variables[var.name] = np.zeros((1, var.type.lanes), var.type.dtype.numpy)
                team.hazards[var.name] = Hazard(team.active, "uninitialised read", "which has no value yet")
            case ir.Let(var, value) if value is not None:
                if var.mutable:
                    _require_not_in_flight(team, var)
                team.variables[var.name] = team.evaluate(value)
                team.assigned.add(var.name)
            case ir.Load() | ir.Store():
                _move(team, statement)
            case ir.If(condition, then, otherwise):
                taken = team.evaluate(condition)[:, 0]
                yield from _where(team, taken, then)
                yield from _where(team, ~taken, otherwise)
            case ir.For():
                yield from _loop(team, statement)
            case ir.Barrier():
                barriers.barrier(team)
            case ir.Call(instruction, args):
                if instruction.scope != "thread":
                    team.require_converged(instruction)
                name, *constants = instruction.effect
                yield from _RULES[name](team, *constants, *args) or ()
            case ir.Roles():
                yield from _roles(team, statement)


def _require_not_in_flight(team: Team, var: ir.Var) -> None:
    """Registers that a wgmma is using may no more be written than read."""
    if (hazard := team.hazards.get(var.name)) and hazard.kind == "race":
        team.evaluate(var)


def _where(team: Team, condition: Array, body: ir.Block) -> Run:
    before = team.active
    if body and (active := before & condition).any():
        team.activate(active)
        yield from _block(team, body)
        team.activate(before)


def _loop(team: Team, loop: ir.For) -> Run:
    counter, running = team.evaluate(loop.start), team.active
    iterations = (team.evaluate(loop.stop) - counter.astype(np.float64)) / np.maximum(team.evaluate(loop.step), 1)
    if (endless := running & (iterations > _MAX_ITERATIONS)[:, 0]).any():
        raise FindingError("too much to emulate", team.threads[endless], f"loop more than {_MAX_ITERATIONS:,} times")
    while (running := running & (counter < team.evaluate(loop.stop))[:, 0]).any():
        team.variables[loop.var.name] = counter
        yield from _where(team, running, loop.body)
        team.line = loop.line
        later = counter + team.evaluate(loop.step)
        if (stuck := running & (later <= counter)[:, 0]).any():
            raise FindingError("deadlock", team.threads[stuck], f"never leave this loop: {loop.var.name} does not rise")
        counter = later


def _move(team: Team, statement: ir.Load | ir.Store) -> None:
    before = team.active
    if statement.mask is not None:
        team.activate(before & team.evaluate(statement.mask)[:, 0])
    if isinstance(statement, ir.Load):
        dtype, lanes = statement.var.type
        loaded = np.zeros((0, lanes), dtype.numpy)
        if len(team.acting):
            loaded = team.read(statement.source, lanes)
        team.variables[statement.var.name] = team.spread(loaded)
    elif len(team.acting):
        team.write(statement.target, team.each(statement.value))
    if statement.mask is not None:
        team.activate(before)


def _roles(team: Team, statement: ir.Roles) -> Run:
    bodies = [role.body for role in statement.roles for _ in range(role.warpgroups)]
    runs = []
    for first in range(0, len(team.threads), ir.WARPGROUP_THREADS):
        part = team.part(slice(first, first + ir.WARPGROUP_THREADS))
        runs.append(_run(part, bodies[min(part.uniform(statement.warpgroup, "their role"), len(bodies) - 1)]))
    team.cluster.runs.update(dict.fromkeys(runs))
    yield Wait(lambda: team.cluster.runs.keys().isdisjoint(runs), team.threads, statement.line, "")
