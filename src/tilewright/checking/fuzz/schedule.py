"""Draws a schedule: one that the tuner could pick, or one that a user could write."""

from typing import Any

from tilewright.checking.fuzz.rng import Rng
from tilewright.compiler.target import Target
from tilewright.gemm.problem import Problem
from tilewright.planner.choose import choose, quantised_families
from tilewright.schedules.base import Schedule
from tilewright.schedules.portable.direct import Direct
from tilewright.schedules.portable.simt import Simt
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import Unpack, dense_slabs
from tilewright.schedules.split_k import SplitK

_WEIGHTS = {"hopper": 12, "mma": 4, "packed": 2, "simt": 2}
"""A family's is 1, unless it has many members or takes few problems."""
_DECODING = 3
"""That of a family that decodes in its main loop. Dense cases already test most of what `Unpack` runs."""
_SLOWEST = 30
"""Times the estimate of the best. Such a candidate would never win, and may take minutes on a software device."""


def family_of(schedule: Schedule[Any]) -> str:
    """Of the kernel that reads B."""
    return schedule.family if isinstance(schedule, Unpack) else schedule.innermost.family


def draw_schedule(seed: int, splits: int, problem: Problem, target: Target) -> Schedule[Any]:
    """Each candidate's score is seeded by its own name, so one seed finds the same winner wherever that can run."""
    rng, choice = Rng(seed), choose(problem, target, tuning=True)
    problem, least = after_prologue(choice.problem, target), choice.costs[choice.schedule]
    candidates = [schedule for schedule, cost in choice.costs.items() if cost <= _SLOWEST * least]

    decoding = [each.family for each in quantised_families(target)]

    def score(schedule: Schedule[Any]) -> tuple[float, ...]:
        family = rng.fork(name := family_of(schedule))
        best = max(family.fraction() for _ in range(_WEIGHTS.get(name, _DECODING if name in decoding else 1)))
        return best, rng.fork(schedule.innermost).fraction(), rng.fork(schedule).fraction()

    def if_valid(wanted: Schedule[Any], otherwise: Schedule[Any]) -> Schedule[Any]:
        fitted = wanted.for_groups(problem) if problem.groups else wanted
        return otherwise if fitted is None or fitted.why_invalid(problem, target) else fitted

    winner = max(candidates, key=score)
    if isinstance(winner, Unpack):
        return if_valid(Unpack(draw_schedule(seed, splits, next(iter(dense_slabs(problem, target))), target)), winner)
    if isinstance(winner, Simt | Direct) and rng.chance(0.5):
        winner = if_valid(_any_simt(rng) if isinstance(winner, Simt) else _any_direct(rng), winner)
    if splits > 1:  # As a device with more SMs would.
        winner = if_valid(SplitK(winner.innermost, splits), winner)
    return winner


def _any_simt(rng: Rng) -> Simt:
    thread_m, thread_n = rng.pick([1, 2, 3, 4, 8]), rng.pick([1, 2, 4, 6, 8])
    return Simt(
        tile_m=thread_m * rng.pick([2, 4, 5, 8, 16]),
        tile_n=thread_n * rng.pick([3, 4, 8, 8, 16]),
        tile_k=rng.pick([1, 4, 6, 8, 16]),
        thread_m=thread_m,
        thread_n=thread_n,
        buffering=rng.pick(("single", "prefetch", "double")),
        unroll=rng.pick([1, 2, 4]),
        lookahead=rng.chance(0.5),
        vector_sums=rng.chance(0.7),
        vector_loads=rng.chance(0.7),
        warp_tiles=rng.chance(0.7),
        edges=rng.pick(("masked", "clamped")),
        band=rng.pick([1, 3, 8]),
    )


def _any_direct(rng: Rng) -> Direct:
    m0, n0, k0 = (rng.pick([1, 2, 3, 4, 4, 6, 8]) for _ in range(3))
    threads_m, threads_n = rng.pick([1, 4, 5, 16]), rng.pick([3, 8, 16])
    return Direct(m0=m0, n0=n0, k0=k0, threads_m=threads_m, threads_n=threads_n, edges=rng.pick(("partial", "overlap")))
