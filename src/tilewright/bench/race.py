"""Checks a case, and then times it and its peers in alternating turns."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tilewright as tw
from tilewright.bench.arena import Arena, Contender
from tilewright.bench.cases import Case, Inputs

_MOST_SETS, _MOST_CALLS = 256, 4096


@dataclass(frozen=True)
class PeerTime:
    name: str
    seconds: float
    ratio: float
    """The median, over the rounds, of its time over ours: above 1, Tilewright is faster."""


@dataclass(frozen=True)
class Outcome:
    case: Case
    kernel: str
    report: tw.Report
    seconds: float | None = None
    """None if it was not timed, as after a failed check."""
    peers: list[PeerTime] = field(default_factory=list)


def _checked(case: Case, inputs: Inputs, arena: Arena) -> tuple[Contender, Outcome]:
    same = {**case.arguments(inputs), "device": arena.device}
    plan = tw.plan(inputs.a, inputs.bs[0], **same)

    def ours(inputs: Inputs) -> Any:
        return plan(inputs.a, *inputs.bs, *inputs.operands)

    return ours, Outcome(case, plan.name, tw.check(ours(inputs), inputs.a, inputs.bs[0], **same))


def check_only(case: Case, arena: Arena) -> Outcome:
    return _checked(case, case.inputs(arena.random()), arena)[1]


def race(case: Case, arena: Arena, rounds: int, turn_seconds: float, compiled: bool = False) -> Outcome:
    random = arena.random()
    sets = [case.inputs(random)]
    ours, outcome = _checked(case, sets[0], arena)
    if not outcome.report.ok:
        return outcome
    sets += [case.inputs(random) for _ in range(min(_MOST_SETS, 2 * arena.cache_bytes // max(case.input_bytes, 1)))]

    contenders = {"": ours} | arena.peers(case, compiled)
    timers: dict[str, Callable[[], float]] = {}
    for name, contender in contenders.items():
        contender(sets[0])
        estimate = arena.timer(contender, sets, 2)()
        timers[name] = arena.timer(contender, sets, min(_MOST_CALLS, round(turn_seconds / max(estimate, 1e-9)) or 1))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(rounds):
        for name in list(contenders)[:: -1 if round_ % 2 else 1]:
            arena.settle(contenders[name], sets[-1])
            times[name].append(timers[name]())

    own = times.pop("")
    peers = [
        PeerTime(name, statistics.median(theirs), statistics.median(x / y for x, y in zip(theirs, own, strict=True)))
        for name, theirs in times.items()
    ]
    return Outcome(case, outcome.kernel, outcome.report, statistics.median(own), peers)
