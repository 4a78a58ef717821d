"""How problems and schedules are named in the tuning store, and the choice that a stored winner makes.

No schedule is ever built from a file. A record only picks one of the candidates that this release lists for the problem
at hand, so a stale, damaged or foreign one cannot ask for a kernel that is unsound.
"""

import dataclasses
import math
from typing import Any

from tilewright.compiler.target import CpuTarget, Target
from tilewright.gemm.epilogue.formula import Formula
from tilewright.gemm.epilogue.reductions import Along
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem
from tilewright.planner import store
from tilewright.planner.choose import Choice, choose
from tilewright.runtimes.base import Device
from tilewright.schedules.base import Schedule
from tilewright.schedules.cpu.packed import Packed
from tilewright.schedules.cpu.skinny import Skinny
from tilewright.schedules.split_k import SplitK

REASONS = ("it was the fastest when this shape was tuned", "it was the fastest when a similar shape was tuned")
_STORED_NAMES = {
    "split_k": "sliced",
    "splits": "slices",
    "blocks_per_sm": "residents",
    "raster_rows": "band_rows",
    "prefetch_steps": "lookahead",
}
_SLACK = 1.05
"""How much worse the model may rate a winner on another shape of the bucket than on its own."""


def shape_of(problem: Problem) -> dict[str, int]:
    return {"batch": problem.batches, "m": problem.m, "n": problem.n, "k": problem.k}


def key_of(problem: Problem, device: Device, family: object) -> dict[str, Any]:
    """Stored entries are found by this, so it must not change."""
    target = device.target
    runtime, units = ("cpu", target.threads) if isinstance(target, CpuTarget) else (target.api, target.num_sms)
    grouping = f" grouped along {problem.grouped_axis}" if problem.groups else ""
    return {
        "runtime": runtime,
        "device": device.model,
        "units": units,
        "bucket": {name: size and 1 << (size - 1).bit_length() for name, size in shape_of(problem).items()},
        "arrays": {each.name: _describe(each, not device.is_host) for each in problem.supplied},
        "sums": problem.acc.name,
        "precision": problem.precision + " batch-invariant" * problem.batch_invariant + grouping,
        "epilogue": _spelt(problem.epilogue.formula),
        "schedule": family,
    }


def is_key(key: dict[str, Any]) -> bool:
    """Whether it has the fields and types that `key_of` gives. No call can match any other."""
    types = dict.fromkeys(("runtime", "device", "sums", "precision", "epilogue"), str)
    expected: dict[str, Any] = {**types, "units": int, "bucket": dict, "arrays": dict, "schedule": str | None}
    if key.keys() != expected.keys() or not all(isinstance(key[name], expected[name]) for name in key):
        return False
    sizes = (key["units"], *key["bucket"].values())
    return key["runtime"] in ("cpu", "cuda", "opencl", "webgpu") and all(type(size) is int for size in sizes)


def _describe(operand: Operand, alignment_matters: bool) -> str:
    if reduced := operand.reduced:
        axes = (name for name in ("batch", "rows", "columns") if getattr(reduced, name))
        return f"{operand.type.type_name} without {' '.join(axes)}"
    order = {None: "strided", 0: "t", 1: "n"}[operand.contiguous_axis] if all(operand.strides) else "broadcast"
    is_unaligned = alignment_matters and not operand.has_aligned_lines
    return f"{operand.type.type_name} {order}{' unaligned' if is_unaligned else ''}"


def _spelt(formula: Formula) -> str:
    """A step for each node. Its arguments are the numbers of earlier steps."""
    steps = {number: step for step, number in enumerate(formula.live())}
    words = []
    for op, args, detail in (formula.nodes[number] for number in steps):
        if isinstance(detail, Along):  # Its axes are with its array, so that 1 and -1 share a key.
            detail = f"{detail.k}.{'largest' if detail.largest else 'smallest'}" if detail.k else None
        suffix = "" if detail is None else f".{detail[0] if op == 'scalar' else detail}"
        name = "lt" if op == "leaks" else op
        words.append(name + suffix + (f"({','.join(str(steps[arg]) for arg in args)})" if args else ""))
    return " ".join(words)


def _stored_fields(schedule: Any) -> dict[str, tuple[Any, Any]]:
    """Each field's value and default, by its name in the store. There, a CPU's split-K is a field of its schedule."""
    if isinstance(schedule, SplitK) and isinstance(schedule.inner, Packed | Skinny):
        return _stored_fields(schedule.inner) | {"slices": (schedule.splits, 1)}
    fields: dict[str, tuple[Any, Any]] = {}
    fields["family"] = (_STORED_NAMES.get(schedule.family, schedule.family), dataclasses.MISSING)
    if isinstance(schedule, Packed | Skinny):
        fields["slices"] = (1, 1)
    names = _STORED_NAMES if schedule.family in ("hopper", SplitK.family) else {}
    for field in dataclasses.fields(schedule):
        fields[names.get(field.name, field.name)] = getattr(schedule, field.name), field.default
    return fields


def record_of(schedule: Schedule[Any]) -> dict[str, Any]:
    fields = _stored_fields(schedule).items()
    return {name: record_of(value) if isinstance(value, Schedule) else value for name, (value, _) in fields}


def is_record_of(record: Any, schedule: Any) -> bool:
    """A field that the record lacks has been added since, and must have its default."""
    if not isinstance(schedule, Schedule):
        return bool(record == schedule)
    fields = _stored_fields(schedule)
    if not isinstance(record, dict) or not record.keys() <= fields.keys():
        return False
    return all(is_record_of(record.get(name, default), value) for name, (value, default) in fields.items())


def entries_for(problem: Problem, device: Device, family: object) -> list[store.Entry]:
    if store.is_empty() or not isinstance(family, str | None):
        return []
    return store.entries_for(key_of(problem, device, family))


def recall(entries: list[store.Entry], problem: Problem, target: Target, family: object) -> Choice | None:
    """The winner on the nearest of these shapes, if it suits this one."""
    if not entries:
        return None
    choice, shape = choose(problem, target, family, tuning=True), shape_of(problem)
    for entry in sorted(entries, key=lambda each: _distance(each["shape"], shape)):
        if winner := next((each for each in choice.costs if is_record_of(entry.get("winner"), each)), None):
            ratio, is_exact = choice.costs[winner] / choice.costs[choice.schedule], entry["shape"] == shape
            if is_exact or ratio <= (store.positive(entry.get("estimate_ratio")) or 1) * _SLACK:
                reason = REASONS[0] if is_exact else REASONS[1]
                return choice._replace(costs={winner: choice.costs[winner]} | choice.costs, reason=reason)
    return None


def _distance(stored: dict[str, Any], shape: dict[str, int]) -> float:
    return sum(abs(math.log((store.positive(stored.get(name)) or 1) / max(size, 1))) for name, size in shape.items())
