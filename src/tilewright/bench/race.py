"""Checks a case, and then times it and its peers in alternating turns."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

import tilewright as tw
from tilewright.bench.arena import Arena, Contender
from tilewright.bench.cases import Case, Inputs
from tilewright.bench.timeline import Timeline
from tilewright.checking.verdict import quick_check
from tilewright.tuning.samples import sets_to_rotate


@dataclass(frozen=True)
class PeerTime:
    name: str
    seconds: float
    ratio: float
    """The median, over the rounds, of its time over ours: above 1, Tilewright is faster."""
    error: float | None = None
    """Its relative error, where the case trades precision for speed."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    kernel: str
    report: tw.Report
    seconds: float | None = None
    """None if it was not timed, as after a failed check."""
    peers: list[PeerTime] = field(default_factory=list)


def _checked(case: Case, inputs: Inputs, arena: Arena, check: Callable[..., tw.Report]) -> tuple[Contender, Outcome]:
    same = {**case.arguments(inputs), "device": arena.device}
    plan = tw.plan(inputs.a, inputs.bs[0], **same)

    def ours(inputs: Inputs) -> Any:
        return plan(inputs.a, *inputs.bs, *inputs.operands)

    return ours, Outcome(case, plan.name, check(ours(inputs), inputs.a, inputs.bs[0], **same))


def check_only(case: Case, arena: Arena) -> Outcome:
    return _checked(case, case.inputs(arena.random()), arena, tw.check)[1]


def _error(case: Case, peer: Contender, inputs: Inputs) -> float | None:
    if case.precision == "full":
        return None
    same = {**case.arguments(inputs), "schedule": None}
    return quick_check(peer(inputs), inputs.a, inputs.bs[0], **same).relative_error


def _sets(case: Case, arena: Arena) -> list[Inputs]:
    random = arena.random()
    return [case.inputs(random) for _ in range(sets_to_rotate(arena.device, case.input_bytes))]


class _Entrant:
    def __init__(self, name: str, contender: Contender, arena: Arena, sets: list[Inputs], turn_seconds: float) -> None:
        self.name, self.times = name, list[float]()
        self._settle = partial(arena.settle, contender, sets[-1])
        contender(sets[0])
        estimate = arena.timer(contender, sets, 2)()
        self._calls = min(arena.most_calls(), round(turn_seconds / max(estimate, 1e-9)) or 1)
        self._timer = arena.timer(contender, sets, self._calls)

    def take_turn(self, label: str, timeline: Timeline) -> None:
        self._settle()
        self.times.append(self._timer())
        timeline.add(self.name, label, self.times[-1], self._calls)


def race(case: Case, arena: Arena, rounds: int, turn_seconds: float, compiled: bool, timeline: Timeline) -> Outcome:
    sets = _sets(case, arena)
    ours, outcome = _checked(case, sets[0], arena, quick_check)
    if not outcome.report.ok:
        return outcome
    entrants = [_Entrant("Tilewright", ours, arena, sets, turn_seconds)]
    errors: dict[str, float | None] = {}
    for host in (arena, *arena.guests()):
        peers = host.peers(case, compiled)
        own_sets = _sets(case, host) if peers and host is not arena else sets
        entrants += [_Entrant(name, peer, host, own_sets, turn_seconds) for name, peer in peers.items()]
        errors |= {name: _error(case, peer, own_sets[0]) for name, peer in peers.items()}
    for round_ in range(rounds):
        for entrant in entrants[:: -1 if round_ % 2 else 1]:
            entrant.take_turn(str(case), timeline)

    own, *others = entrants
    times = [
        PeerTime(each.name, median(each.times), median(map(operator.truediv, each.times, own.times)), errors[each.name])
        for each in others
    ]
    return Outcome(case, outcome.kernel, outcome.report, median(own.times), times)
