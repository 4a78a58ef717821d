"""Checks a case, and then times it and its peers in alternating turns."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.api.arrays.array import Array
from tilewright.api.arrays.strided import Strided
from tilewright.bench.cases import Case, Inputs
from tilewright.bench.cpu_harness import CpuHarness, NumpyHarness
from tilewright.bench.harness import Harness, Implementation, import_peer, torch_with_cuda
from tilewright.bench.portable_harness import PortableHarness
from tilewright.bench.timing import Timeline, in_turns, median_ratio
from tilewright.checking.verdict import quick_check
from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import dense_strides
from tilewright.runtimes.base import Device
from tilewright.runtimes.buffers import BufferDevice
from tilewright.tuning.samples import sets_to_rotate

CPU_PEERS = ("numpy", "torch")
_FIRST_TRIAL_FLOPS, _CONVINCING_SECONDS = 1 << 25, 0.06
"""A shorter trial may have met only a thread that was waiting for a core."""
_HOPELESS_SECONDS, _HOPELESS_RATIO = 0.25, 10
"""A peer is not timed if a trial says that one call would take it this long, and this many times ours."""


class PeerTime(NamedTuple):
    name: str
    seconds: float
    ratio: float
    """The median, over the rounds, of its time over ours: above 1, Tilewright is faster."""
    error: float | None
    """Its relative error, where the case trades precision for speed."""


class Result(NamedTuple):
    case: Case
    kernel: str
    report: tw.Report
    seconds: float | None = None
    """None if it was not timed, as after a failed check."""
    peers: tuple[PeerTime, ...] = ()
    too_slow: tuple[str, ...] = ()
    """The peers that were not timed for that reason."""


def harnesses_for(device: Device, cpu_peers: Collection[str] = CPU_PEERS) -> list[Harness]:
    """Its own first. If CUDA reaches the same GPU, CUDA's peers are timed too."""
    if device.is_host:
        harnesses: list[Harness] = [NumpyHarness(device) if "numpy" in cpu_peers else CpuHarness(device)]
        if "torch" in cpu_peers and import_peer("torch"):
            from tilewright.bench.torch_harness import TorchCpuHarness

            harnesses.append(TorchCpuHarness(device))
        return harnesses
    if isinstance(device, BufferDevice):
        twins = [x for x in tw.devices() if x.name.startswith("cuda") and device.target.name in x.description]
        return [PortableHarness(device), *(harnesses_for(twins[0]) if twins else [])]
    if torch_with_cuda():
        from tilewright.bench.torch_harness import TorchHarness

        return [TorchHarness(device)]
    return [Harness(device)]


def checked(case: Case, inputs: Inputs, device: Device, check: Callable[..., Any]) -> tuple[Result, Implementation]:
    arguments = case.arguments(inputs) | {"device": device}
    plan = tw.plan(**arguments)

    def ours(inputs: Inputs) -> Any:
        return plan(inputs.a, *inputs.bs, *inputs.lookups, *inputs.operands)

    return Result(case, plan.name, check(ours(inputs), **arguments)), ours


@dataclass(frozen=True)
class Benchmark:
    harnesses: list[Harness]
    rounds: int
    turn_seconds: float
    compiled: bool
    timeline: Timeline
    in_context: bool = False
    """Whether a small kernel precedes each product. Back to back, launches overlap as they seldom do in a model."""

    def compile_ahead(self, cases: Sequence[Case]) -> None:
        """In parallel, where that is quicker. A case that cannot be planned raises its error when its turn comes."""
        device = self.harnesses[0].device

        def stand_in(shape: tuple[int, ...], dtype: DType, _: float) -> Array:
            return Array(Strided(device, 0, shape, dense_strides(shape), dtype, None))

        def plan(case: Case) -> None:
            tw.plan(**case.arguments(case.inputs(stand_in)), device=device)

        if device.name.startswith("cuda"):
            with ThreadPoolExecutor(device.compilers) as threads:
                wait([threads.submit(plan, case) for case in cases if not (case.format or case.is_packed)])

    @np.errstate(all="ignore")  # Random data may overflow in NumPy's epilogue.
    def run(self, case: Case) -> Result:
        own = self.harnesses[0]
        own_sets = _input_sets(case, own)
        result, ours = checked(case, own_sets[0], own.device, quick_check)
        if not result.report.ok:
            return result
        timers, errors = {"Tilewright": self.timer("Tilewright", ours, case, own, own_sets)}, {}
        peer_case, too_slow = case.dense, []
        is_mixed = case.format or peer_case.dtypes != case.dtypes
        for harness in self.harnesses:
            peers = harness.peers(peer_case, self.compiled)
            takes_ours = harness is own and not (is_mixed or case.is_packed)
            sets = own_sets if takes_ours or not peers else _input_sets(peer_case, harness)
            for library, peer in peers.items():
                name = f"{library} ({case.dtype})" if is_mixed else library
                if own.device.is_host and _is_hopeless(library, peer_case, harness, own.timer(ours, own_sets, 1)):
                    too_slow.append(name)
                    continue
                timers[name] = self.timer(name, peer, case, harness, sets)
                if case.precision != "full":
                    errors[name] = quick_check(peer(sets[0]), **peer_case.arguments(sets[0])).relative_error
        times = in_turns(timers, self.rounds)
        own_times = times.pop("Tilewright")
        others = (PeerTime(name, median(x), median_ratio(x, own_times), errors.get(name)) for name, x in times.items())
        return result._replace(seconds=median(own_times), peers=tuple(others), too_slow=tuple(too_slow))

    def timer(self, name: str, run: Implementation, case: Case, harness: Harness, sets: list[Inputs]) -> Any:
        """A function that takes one turn, and gives the seconds of one call."""
        if self.in_context:
            run = partial(_after, harness.small_kernel(), run)
        if not harness.device.is_host:  # There, `settle` makes the first call, once no other library is in its way.
            run(sets[0])

        @cache
        def calibrated() -> tuple[Callable[[], float], int]:
            estimate = harness.timer(run, sets, 2)()
            calls = min(harness.max_calls, round(self.turn_seconds / max(estimate, 1e-9)) or 1)
            return harness.timer(run, sets, calls), calls

        def take_turn() -> float:
            harness.settle(run, sets[-1])
            timer, calls = calibrated()  # Only once it has the device to itself.
            seconds = timer()
            self.timeline.add(name, str(case), seconds, calls)
            return seconds

        return take_turn


def _after(first: Callable[[], object], run: Implementation, inputs: Inputs) -> Any:
    first()
    return run(inputs)


def _is_hopeless(library: str, case: Case, harness: Harness, time_ours: Callable[[], float]) -> bool:
    """Where a CPU lacks a type's instructions, a library may fall back on loops that take minutes."""
    flops = _FIRST_TRIAL_FLOPS
    while 2 * flops < case.flops:
        trial = case.shrunk_to(flops)
        peer, inputs = harness.peers(trial, False)[library], trial.inputs(harness.random())
        harness.settle(peer, inputs)
        seconds = harness.timer(peer, [inputs], 1)()
        expected = seconds * case.flops / trial.flops
        if expected <= _HOPELESS_SECONDS:
            return False
        if seconds > _CONVINCING_SECONDS:
            return expected > _HOPELESS_RATIO * time_ours()
        flops *= 4
    return False


def _input_sets(case: Case, harness: Harness) -> list[Inputs]:
    random, (m, n, _) = harness.random(), case.shape
    # A matrix of results for each group may be a thousand times the inputs, and empties the cache by itself.
    traffic = case.input_bytes + case.cuts_k * len(case.ends) * m * n * case.dtype.size
    return [case.inputs(random, harness.device) for _ in range(sets_to_rotate(harness.device, traffic))]
