"""Runs one case through the public interface, between guard bands."""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import DenseView, QuantisedView
from tilewright.api.call import Call
from tilewright.api.functions import gated_matmul, grouped_matmul, matmul, to_device
from tilewright.api.pack import pack
from tilewright.api.request import make_request
from tilewright.checking.fuzz.case import Case, Placed, Quantised
from tilewright.checking.fuzz.oracle import difference, exact_answers, make_values
from tilewright.checking.fuzz.rng import Rng
from tilewright.checking.fuzz.schedule import draw_schedule, family_of
from tilewright.checking.fuzz.weights import make_weights
from tilewright.checking.guards import Guarded, StrayWriteError
from tilewright.checking.verdict import check
from tilewright.errors import UnavailableError
from tilewright.gemm.epilogue.expression import parse
from tilewright.planner.planner import Planned
from tilewright.runtimes.base import Device
from tilewright.runtimes.emulated import MAX_THREADS, EmulatedDevice, emulated_threads
from tilewright.schedules.base import Schedule
from tilewright.schedules.quantised.unpack import Unpack


@dataclass
class Outcome:
    case: Case
    schedule: Schedule[Any] | None = None
    """None if the result is empty, or the case failed before it had one."""
    failure: str | None = None

    @property
    def family(self) -> str:
        return family_of(self.schedule) if self.schedule else "none"

    @property
    def splits_k(self) -> bool:
        schedule = self.schedule.inner if isinstance(self.schedule, Unpack) else self.schedule
        return getattr(schedule, "splits", 1) > 1 or getattr(schedule, "cluster_k", 1) > 1


class _Argument(NamedTuple):
    memory: Guarded
    on_device: Any
    on_host: Any
    """As it began, for `tw.check`."""
    values: NDArray[Any]
    """And for the exact answer."""


def run_case(case: Case, device: Device) -> Outcome:
    """An exception is a failure like any other."""
    outcome = Outcome(case)
    try:
        outcome.failure = _failure(outcome, device)
    except Exception as error:
        outcome.failure = f"{type(error).__name__}: {' '.join(str(error).split())}"
    return outcome


def still_works(device: Device) -> bool:
    """After some failures a GPU fails every call, and later cases would take the blame."""
    try:
        return bool(to_device(np.ones(1, np.float32), device).numpy()[0] == 1)
    except Exception:
        return False


def _argument(case: Case, array: Placed | Quantised, device: Device) -> _Argument:
    if isinstance(array, Placed):
        memory = Guarded(make_values(case, array), device, array.strides, array.offset)
        if array.packed_as:
            return _packed_argument(memory.initial, array.packed_as == "w.T", device)
        return _Argument(memory, memory.array, memory.initial, memory.initial)
    codes, values = make_weights(Rng(case.seed, "weights", case.index), array, case.arithmetic.whole, case.sizes.k)
    on_host = Packed._of(codes, array.kind)
    memory = Guarded(on_host._view().words.to_host().view(np.float32), device, (1,))  # As floats, its poison is NaN.
    on_device = Packed(
        QuantisedView.of(view_of(memory.array, array.name), codes.quantisation, on_host.shape), array.kind
    )
    if array.is_transposed:
        on_device, on_host = on_device.T, on_host.T
    return _Argument(memory, on_device, on_host, values)


def _packed_argument(values: NDArray[Any], is_transposed: bool, device: Device) -> _Argument:
    on_host = pack(values.mT if is_transposed else values)
    view = cast(DenseView, on_host._view()).for_device(device)
    memory = Guarded(view.words.to_host().view(np.float32), device, (1,))
    on_device = Packed(view.in_words(view_of(memory.array, "words")), on_host.format)
    if is_transposed:
        on_device, on_host = on_device.T, on_host.T
    return _Argument(memory, on_device, on_host, values)


def _failure(outcome: Outcome, device: Device) -> str | None:
    case = outcome.case
    lookups = case.groups.lookups if case.groups else ()
    arrays = {x.name: _argument(case, x, device) for x in (*case.multiplied, *case.operands, *case.outs, *lookups)}
    if case.is_gram:
        memory, *views = arrays["a"]
        arrays["b"] = _Argument(memory, *(np.swapaxes(each, -1, -2) for each in views))
    written = [each.name for each in case.outs]
    if case.arithmetic.in_place:
        written.insert(0, "c")
    outs = tuple(arrays[name].on_device for name in written)
    same = _arguments(case, device, {name: each.on_device for name, each in arrays.items()})
    if 0 not in (*case.sizes.batch, case.sizes.m, case.sizes.n):
        same["schedule"] = _load(outcome, same, outs)
    if case.groups:
        grouped_matmul(out=outs, **same)
    elif "up" in same:
        gated_matmul(gate=same.pop("b"), out=outs, **same)
    else:
        matmul(out=outs, **same)

    after = {}
    for name, array in arrays.items():
        try:
            after[name] = array.memory.numpy(is_input=name not in written)
        except StrayWriteError as error:
            return f"{name}: {error}"

    answers = exact_answers(case, {name: each.values for name, each in arrays.items()})
    for name, answer in zip(written, answers, strict=True) if answers else ():
        if failure := difference(after[name], answer):
            return f"{name}: {failure}"
    if answers and not any(np.isnan(each).any() for each in answers):
        return None
    inputs = {name: each.on_host for name, each in arrays.items()}
    inputs |= {each.name: arrays[each.name].on_device for each in lookups}  # On the host, strays are refused.
    report = check(tuple(after[name] for name in written), **_arguments(case, device, inputs))
    return None if report else report.text.removeprefix("FAILED: ")


def _arguments(case: Case, device: Device, arrays: dict[str, Any]) -> dict[str, Any]:
    """As `tw.plan` and `tw.check` take them."""
    arithmetic = case.arithmetic
    same = dict(zip(("a", "b", "up"), (arrays[each.name] for each in case.multiplied), strict=False))
    same |= {"alpha": arithmetic.alpha, "acc_dtype": arithmetic.acc, "precision": arithmetic.precision}
    same |= {"device": device, "out_dtype": arithmetic.results}
    if case.groups:
        same |= {each.name: arrays[each.name] for each in case.groups.lookups}
    if arithmetic.activation:
        same["activation"] = parse(arithmetic.activation)
    if arithmetic.beta is not None:
        same |= {"c": arrays["c"], "beta": arithmetic.beta}
    if arithmetic.epilogue:
        epilogue = parse(arithmetic.epilogue)
        same |= {"epilogue": epilogue, "operands": [arrays[name] for name in epilogue.operands]}
    return same


def _load(outcome: Outcome, same: dict[str, Any], outs: tuple[Any, ...]) -> Schedule[Any] | None:
    """Notes which schedule will run, and gives what to pass as `schedule=`."""
    case, call = outcome.case, Call(make_request(**same), outs)
    if case.schedule_seed is not None:
        template, m = call.template(call.staged())
        problem = template.planner.problem.with_rows(m)
        outcome.schedule = draw_schedule(case.schedule_seed, case.splits, problem, call.device.target)
        # OpenCL's matrix cores may fail their trial, and are then never used.
        with contextlib.suppress(UnavailableError):
            if _fits(Call(make_request(**same, schedule=outcome.schedule), outs).plan().planned, call.device):
                return outcome.schedule
    planned = call.plan().planned
    outcome.schedule = planned and planned.choice.schedule
    return None


def _fits(planned: Planned | None, device: Device) -> bool:
    """A kernel for a few rows, on a matrix of results for each of many groups, has too many threads to emulate."""
    launches = planned.program.launches if planned and isinstance(device, EmulatedDevice) else ()
    return all(emulated_threads(launch) <= MAX_THREADS for launch in launches)
