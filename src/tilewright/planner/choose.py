"""Ranks every schedule that can run a problem by its expected cost."""

from typing import Any, NamedTuple

from tilewright.layout import ROWS
from tilewright.planner.pieces import program_in_pieces
from tilewright.problem import Problem
from tilewright.program import Program
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.skinny import Skinny as CpuSkinny
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.mma.schedule import Mma
from tilewright.schedules.portable.direct import Direct
from tilewright.schedules.portable.simt import LOCAL64, Simt
from tilewright.schedules.portable.skinny import Skinny as GpuSkinny
from tilewright.target import CpuTarget, GpuTarget, Target

_PRESETS: dict[str, Schedule[Any]] = {"local64": LOCAL64}
_ALIASES = {"hopper": "wgmma"}


def families(target: Target) -> tuple[type[Schedule[Any]], ...]:
    if isinstance(target, CpuTarget):
        return Packed, CpuSkinny
    portable = (Simt, GpuSkinny, Direct)
    return {"cuda": (Hopper, Mma, *portable), "webgpu": portable}.get(target.api, (Mma, *portable))


class Choice(NamedTuple):
    problem: Problem
    """As the schedules saw it, which may be transposed."""
    program: Program
    ranking: list[tuple[float, Schedule[Any]]]
    """The valid candidates with their costs, the chosen one first."""
    refusals: dict[str, str]
    """Why each family with no valid candidate has none."""


def choose(problem: Problem, target: Target, wanted: object = None) -> Choice:
    """`wanted` is None, the name of a family or a preset, or one schedule."""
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
    best = ranking[0][1]
    program = (
        program_in_pieces(best, problem, target) if isinstance(target, GpuTarget) else best.program(problem, target)
    )
    return Choice(problem, program, ranking, refusals)


def _candidates(problem: Problem, target: Target, wanted: object) -> list[Schedule[Any]]:
    present = families(target)
    presets = {name: preset for name, preset in _PRESETS.items() if isinstance(preset, present)}
    if isinstance(wanted, present):
        return [wanted]
    if isinstance(wanted, str) and wanted in presets:
        return [presets[wanted]]
    chosen = [family for family in present if wanted in (None, family.family, _ALIASES.get(family.family))]
    if not chosen:
        names = ", ".join(map(repr, [family.family for family in present] + list(presets)))
        raise ValueError(f"schedule: {wanted!r} is not one for {target.name}, which has {names}")
    if problem.k == 0 and chosen in ([Hopper], [Mma]):  # Matrix cores have no part in an epilogue alone.
        chosen = [Direct]
    return [schedule for family in chosen for schedule in family.candidates(problem, target)]
