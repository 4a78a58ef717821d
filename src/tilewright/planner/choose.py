"""Ranks every schedule that can run a problem by its expected cost."""

from typing import Any, NamedTuple

from tilewright.layout import ROWS
from tilewright.problem import Problem
from tilewright.program import Program
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.skinny import Skinny
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.simt import Simt
from tilewright.target import CpuTarget, CudaTarget, Target

FAMILIES: dict[type, tuple[type[Schedule[Any]], ...]] = {CpuTarget: (Packed, Skinny), CudaTarget: (Hopper, Simt)}


class Choice(NamedTuple):
    program: Program
    ranking: list[tuple[float, Schedule[Any]]]
    """The valid candidates with their costs, the chosen one first."""
    refusals: dict[str, str]
    """Why each family with no valid candidate has none."""


def choose(problem: Problem, target: Target, wanted: object = None) -> Choice:
    """`wanted` is None, a family's name or one schedule."""
    if problem.outputs[0].contiguous_axis == ROWS and len(problem.bs) == 1:
        problem = problem.transposed  # Every family stores rows best.
    ranking = []
    refusals: dict[str, str] = {}
    for schedule in _candidates(problem, target, wanted):
        if (fault := schedule.fault(problem, target)) is None:
            ranking.append((schedule.cost(problem, target), schedule))
        else:
            refusals.setdefault(schedule.family, fault)
    if not ranking:
        reasons = "; ".join(f"{family}: {fault}" for family, fault in refusals.items())
        raise ValueError(f"schedule: none can run {problem.m}×{problem.n}×{problem.k} on {target.name} ({reasons})")
    ranking.sort(key=lambda ranked: ranked[0])
    for _, schedule in ranking:
        refusals.pop(schedule.family, None)
    return Choice(ranking[0][1].program(problem, target), ranking, refusals)


def _candidates(problem: Problem, target: Target, wanted: object) -> list[Schedule[Any]]:
    families = FAMILIES[type(target)]
    if isinstance(wanted, families):
        return [wanted]
    chosen = [family for family in families if wanted in (None, family.family)]
    if not chosen:
        names = " and ".join(repr(family.family) for family in families)
        raise ValueError(f"schedule: {wanted!r} is not one for {target.name}, which has {names}")
    return [schedule for family in chosen for schedule in family.candidates(problem, target)]
