"""Ranks every schedule that can run a problem by its expected cost."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace
from functools import lru_cache
from itertools import islice, product
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from tilewright.compiler.target import AMX, CpuTarget, Target
from tilewright.gemm.problem import Problem
from tilewright.lazy import LazyModule
from tilewright.schedules.base import KERNELS_KEPT, Schedule, why_unfit
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.shallow import Shallow
from tilewright.schedules.cpu.skinny import Skinny as CpuSkinny
from tilewright.schedules.cpu.tiny import Tiny
from tilewright.schedules.cpu.vecdot import Vecdot
from tilewright.schedules.map_reduce import Map
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import Unpack, dense_slabs
from tilewright.schedules.split_k import SplitK

if TYPE_CHECKING:
    from tilewright.planner import invariance
    from tilewright.schedules import gpu
    from tilewright.schedules.cpu import amx
    from tilewright.schedules.cpu import quantised as cpu_quantised
else:
    gpu, amx, cpu_quantised = (LazyModule(f"tilewright.schedules.{x}") for x in ("gpu", "cpu.amx", "cpu.quantised"))
    invariance = LazyModule("tilewright.planner.invariance")

Costs: TypeAlias = dict[Schedule[Any], float]
_Refusal: TypeAlias = Callable[[Schedule[Any], Problem, Target], str | None]

_FLOOR_SLACK = 0.99
"""An estimate may fall a little as M grows."""
_ALIASES = {"hopper": "wgmma"}
_UNPACKED_CANDIDATES = 4
"""Of the dense schedules, best first. The others are there in case the best cannot run the last, narrower slab."""


def families(target: Target) -> tuple[type[Schedule[Any]], ...]:
    if isinstance(target, CpuTarget):
        return Packed, Shallow, Tiny, Vecdot, CpuSkinny, *((amx.Amx,) if target.extensions & AMX else ())
    return gpu.families(target)


def quantised_families(target: Target) -> tuple[type[Schedule[Any]], ...]:
    """Those that decode B in their main loop. The others need `Unpack` around them."""
    if isinstance(target, CpuTarget):
        return cpu_quantised.Streaming, cpu_quantised.Staged
    return gpu.quantised_families(target)


def _presets(target: Target) -> dict[str, Schedule[Any]]:
    return {} if isinstance(target, CpuTarget) else gpu.PRESETS


class Choice(NamedTuple):
    problem: Problem
    """As the schedules saw it, which may be swapped."""
    costs: Costs
    """Of the valid schedules: the chosen one first, and then the cheapest."""
    refusals: dict[str, str]
    """Why each family with no valid config has none."""
    reason: str
    """To follow "because"."""
    outrun: tuple[Schedule[Any], ...] = ()
    """The candidates that were not priced, as other values of M showed that they could not win."""

    @property
    def schedule(self) -> Schedule[Any]:
        return next(iter(self.costs))

    def all_costs(self, target: Target) -> Costs:
        """With those that were outrun."""
        problem = after_prologue(self.problem, target)
        late = {x: x.expected_cost(problem, target) for x in self.outrun if not why_unfit(x, problem, target)}
        return _cheapest_first(self.costs | late) if late else self.costs


def choose(
    problem: Problem,
    target: Target,
    wanted: object = None,
    tuning: bool = False,
    skipped: Container[object] = (),
    floors: Costs | None = None,
) -> Choice:
    """`wanted` is None, the name of a family or a preset, or one schedule. `tuning` adds the tuning-only configs.

    `skipped` holds schedules and families that cannot win. `floors` has the least time that some schedules can take,
    however K is split. It gains those that are priced now, for a later call with more rows.
    """
    order, is_ordered = None, problem.batch_invariant and invariance.needs_an_order(problem, target)
    if is_ordered and not isinstance(wanted, Schedule):
        order = _fixed_order(invariance.Layer.of(problem, target), wanted)
    whole, problem = problem.oriented, after_prologue(problem.oriented, target)
    if not problem.batches * problem.m * problem.n:  # Only reductions have results then.
        wanted = Map()
    elif whole.is_quantised and not problem.is_quantised:
        wanted = _with_nothing_to_decode(wanted, problem, target)
    configs = (_quantised_configs if problem.is_quantised else _configs)(problem, target, wanted, tuning, skipped)
    why_refused = order.why_refused if order else invariance.why_unordered if is_ordered else why_unfit
    candidates = order.candidates(configs) if order else configs
    costs, refusals, outrun = _price(candidates, problem, target, why_refused, floors or {}, skipped)
    if floors is not None:
        floors |= {x: cost / max(x.split_counts(problem, target, tuning), default=1) for x, cost in costs.items()}
    if not costs:
        reasons = "; ".join(f"{family}: {reason}" for family, reason in refusals.items())
        raise ValueError(f"schedule: none can run {problem.m}×{problem.n}×{problem.k} on {target.name} ({reasons})")
    if not (order or problem.groups or isinstance(wanted, Schedule) or wanted in _presets(target)):
        costs |= _with_split_k(costs, problem, target, tuning)
    for schedule in (*costs, *outrun):
        refusals.pop(schedule.family, None)
    count = len(costs) + len(outrun)
    among = f"it has the least estimated time of {count} candidates"
    among += " that sum in the order which batch_invariant has fixed" if order else ""
    reason = among if wanted is None else "it was asked for" if count == 1 else f"{among} in {wanted!r}"
    return Choice(whole, _cheapest_first(costs), refusals, reason, outrun)


def _cheapest_first(costs: Costs) -> Costs:
    return dict(sorted(costs.items(), key=lambda item: item[1]))


def _price(
    candidates: list[Schedule[Any]],
    problem: Problem,
    target: Target,
    why_refused: _Refusal,
    floors: Costs,
    skipped: Container[object],
) -> tuple[Costs, dict[str, str], tuple[Schedule[Any], ...]]:
    """From the lowest floor up, until the rest cannot win. Gives the costs, each family's refusal, and that rest."""
    bounds = [floors.get(each, 0) for each in candidates]
    priced, refusals, outrun, least = {}, dict[str, str](), [], inf
    for place in sorted(range(len(candidates)), key=bounds.__getitem__):
        schedule = candidates[place]
        if _FLOOR_SLACK * bounds[place] > least or schedule in skipped:
            outrun.append(schedule)
        elif reason := why_refused(schedule, problem, target):
            refusals.setdefault(schedule.family, reason)
        else:
            priced[place] = schedule.expected_cost(problem, target)
            least = min(least, priced[place])
    # Of two that tie, the first to be listed wins.
    return {candidates[place]: priced[place] for place in sorted(priced)}, refusals, tuple(outrun)


@lru_cache(KERNELS_KEPT)
def _fixed_order(layer: invariance.Layer, wanted: object) -> invariance.Order:
    rankings = {each: list(choose(each, layer.target, wanted).costs) for each in layer.typical_problems()}
    if (order := invariance.best_order(rankings, layer.target)) is None:
        raise ValueError(f"batch_invariant: schedule {wanted!r} promises no order of summation")
    return order


def _quantised_only(target: Target) -> list[str]:
    """The names that mean nothing for dense operands."""
    dense = {each.family for each in families(target)}
    return [each.family for each in quantised_families(target) if each.family not in dense] + [Unpack.family]


def _with_nothing_to_decode(wanted: object, problem: Problem, target: Target) -> object:
    """What stands for `wanted` when K is 0, or when the prologue has unpacked the only quantised operand."""
    if isinstance(wanted, Unpack):
        return wanted.inner
    if problem.k:
        return None if wanted == Unpack.family else wanted
    if isinstance(wanted, Schedule):
        return wanted if isinstance(wanted.innermost, (*families(target), Map)) else None
    return None if wanted in _quantised_only(target) else wanted


def _with_split_k(whole: Costs, problem: Problem, target: Target, tuning: bool) -> Costs:
    """Costing them is slow, so those whose floors show that they cannot win are left out."""
    hopefuls = [SplitK(inner, splits) for inner in whole for splits in inner.split_counts(problem, target, tuning)]
    # A stored winner must stay a candidate, whatever a later model thinks of it.
    if not (tuning or isinstance(target, CpuTarget)):
        to_beat = min(whole.values())
        hopefuls = [each for each in hopefuls if each.floor(problem, target, whole[each.inner]) < to_beat]
    return {each: each.cost(problem, target) for each in hopefuls if each.why_invalid(problem, target) is None}


def _configs(
    problem: Problem, target: Target, wanted: object, tuning: bool, skipped: Container[object]
) -> list[Schedule[Any]]:
    present, presets = families(target), _presets(target)
    if isinstance(wanted, Schedule) and isinstance(wanted.innermost, (*present, Map)):
        return [wanted]
    if isinstance(wanted, str) and wanted in presets:
        return [presets[wanted]]
    chosen = [family for family in present if wanted in (None, family.family, _ALIASES.get(family.family))]
    if not chosen:
        names = ", ".join(map(repr, [family.family for family in present] + list(presets)))
        names += f"; and, if B is a tw.Packed, {', '.join(map(repr, _quantised_only(target)))}"
        raise ValueError(f"schedule: {wanted!r} is not one for {target.name}, which has {names}")
    if problem.k == 0 and wanted in (None, "hopper", "wgmma", "mma"):  # There is nothing to multiply.
        general = Packed if isinstance(target, CpuTarget) and problem.groups else present[-1]
        chosen = [general if why_unfit(Map(), problem, target) else Map]
        chosen += [Tiny] if Tiny in present else []  # It stores short rows without masks.
    return _members([family for family in chosen if family not in skipped], problem, target, tuning)


def _quantised_configs(
    problem: Problem, target: Target, wanted: object, tuning: bool, skipped: Container[object]
) -> list[Schedule[Any]]:
    """A family that is asked for decodes in its main loop if it can, and otherwise gets the weights unpacked."""
    decoding = quantised_families(target) if problem.quantisation else ()
    if isinstance(wanted, Schedule):
        decodes = isinstance(wanted.innermost, decoding) and wanted.why_invalid(problem, target) is None
        if decodes or isinstance(wanted, Unpack) or type(wanted.innermost) in set(decoding) - set(families(target)):
            return [wanted]
    chosen = [family for family in decoding if wanted in (None, family.family, _ALIASES.get(family.family))]
    members = _members([family for family in chosen if family not in skipped], problem, target, tuning)
    if wanted is not None and chosen:
        is_dense_too = any(family.family == chosen[0].family for family in families(target))
        if not is_dense_too or any(why_unfit(each, problem, target) is None for each in members):
            return members
    elif wanted != Unpack.family and wanted in _quantised_only(target):
        raise ValueError(f"schedule: {wanted!r} needs weights of one format, multiplied as x @ w.T")
    if Unpack in skipped:
        return members
    slab = next(iter(dense_slabs(problem, target)))
    if not isinstance(wanted, Schedule):  # The order is fixed for the whole problem, and not for a slab.
        slab = replace(slab, batch_invariant=False)
    inner = choose(slab, target, None if wanted == Unpack.family else wanted, tuning).costs
    count = None if tuning or problem.batch_invariant else _UNPACKED_CANDIDATES
    return members + [Unpack(each) for each in islice(inner, count)]


def _members(chosen: list[type[Schedule[Any]]], problem: Problem, target: Target, tuning: bool) -> list[Schedule[Any]]:
    pairs = list(product(chosen, problem.typical))
    members = [schedule for family, each in pairs for schedule in family.configs(each, target)]
    members += [schedule for family, each in pairs if tuning for schedule in family.tuning_configs(each, target)]
    if problem.groups:  # One that cannot run them stays, to say so.
        members = [each.for_groups(problem) or each for each in members]
    return list(dict.fromkeys(members))
