"""A product of known layouts, compiled for one device. All that is left to supply is addresses and scalars."""

from __future__ import annotations

import math
import os
import struct
from collections.abc import Sequence
from copy import copy
from functools import cached_property

from tilewright.api.arrays.kinds import Kind, Recogniser
from tilewright.api.lowering import alignments_of
from tilewright.api.memory import result_allocators, workspace_allocator
from tilewright.api.reduction_rules import result_shapes
from tilewright.api.rules import Resolved, require_scalars_fit
from tilewright.compiler.ir.types import F32, F64, DType
from tilewright.compiler.sizes import any_size, evaluate
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.gemm.operand import LOOKUPS, Operand, Role
from tilewright.gemm.problem import Problem
from tilewright.planner.planner import Planned, Planner
from tilewright.runtimes.base import BoundedDict, HostBinder, Launcher
from tilewright.runtimes.buffers import SAME_BUFFER
from tilewright.runtimes.cpu.threads import LIMITS

LAUNCHERS = BoundedDict[Launcher](8192)
"""Packed arguments, by plan, words and stream. A CPU needs them only to skip the check that results overlap nothing."""
_DEVICE_KEY = "TILEWRIGHT_DEVICE" if os.name == "nt" else b"TILEWRIGHT_DEVICE"
"""As `os.environ` stores it."""


def default_device() -> str:
    # For a name that is not set, `os.environ.get` raises and catches two exceptions: a sixth of a small call.
    if (variables := getattr(os.environ, "_data", None)) is not None and _DEVICE_KEY not in variables:
        return "cpu"
    return os.environ.get("TILEWRIGHT_DEVICE") or "cpu"


class UnfitError(Exception):
    """These addresses, this stream or today's default device need another plan. Nothing has run."""


class OverlapError(UnfitError):
    """A result would overwrite an input that is still needed."""


class Template:
    """What the plans for one layout share, whatever M is."""

    def __init__(
        self, resolved: Resolved, planner: Planner, kind: Kind, alignments: tuple[int, ...], has_outs: bool, named: bool
    ) -> None:
        """`kind` supplies the stream, the workspace, and any results. `named`: the caller chose a device."""
        self.resolved, self.planner, self.kind = resolved, planner, kind
        self.alignments, self.has_outs = alignments, has_outs
        self.place = None if planner.device.is_host else planner.device
        self.default_device = None if named or self.place else default_device()
        """The setting that chose the device, if one did. Its plans are good for as long as that stands."""
        self.stream = kind.stream_reader(self.place)
        self.reduces = bool(planner.problem.reduced)
        self.scalars = tuple(resolved.epilogue.scalars.items())
        problem = planner.problem.with_rows(any_size(2, 2**62)) if planner.m_may_vary else planner.problem
        self.hazards = _hazards(problem, planner.device.shares_buffers) if has_outs else []

    def scalar_words(self, scalars: Sequence[Scalar]) -> tuple[int, ...]:
        try:
            return tuple([_bits(scalars[number], dtype) for number, dtype in self.scalars])
        except OverflowError:
            require_scalars_fit(self.resolved.epilogue, scalars)  # It names the one that overflows.
            raise


class LaunchPlan:
    recognise: Recogniser | None = None

    def __init__(self, template: Template, m: int, shape: tuple[int, ...]) -> None:
        """Compiles, if need be. `m` counts all the rows that share a B, and `shape` is the product's."""
        self.template, self.m, self.shape = template, m, shape
        kind, place, resolved = template.kind, template.place, template.resolved
        formula = resolved.epilogue.formula
        shapes = result_shapes(formula, shape) if template.reduces else [shape] * len(resolved.dtypes)
        self.planned = None if 0 in shape and all(0 in each for each in shapes) else template.planner.load(m)
        size = evaluate(self.planned.general.workspace_bytes, m) if self.planned else 0
        self._workspace = workspace_allocator(kind, size, place) if size else None
        self.allocators = [] if template.has_outs else result_allocators(kind, shapes, resolved.dtypes, place)
        self.has_scalar_result, self.default_device = () in shapes, template.default_device
        self.returned = formula.returned if formula.returns_tuple else None
        self.threads = _threads_that_matter(template.planner, self.planned)
        self._is_square = bool(self.planned) and m == resolved.n
        binder = self.planned.binder if self.planned else None
        self._runner = binder.runner(m) if isinstance(binder, HostBinder) and not template.hazards else None
        self.direct = None if size or self._is_square else self._runner
        """On a CPU, all that `launch` comes to, if it needs nothing but addresses and the scalars' words."""

    @cached_property
    def symmetric(self) -> LaunchPlan | None:
        """The plan that takes over when A and B have one address, if there is one."""
        if not self._is_square or (planner := self.template.planner.for_one_triangle(self.m)) is None:
            return None
        template = copy(self.template)
        template.planner = planner
        return LaunchPlan(template, self.m, self.shape)

    def is_stale(self, follows_threads: bool = True) -> bool:
        """Whether the default device, or the number of threads, has changed since it was made."""
        if self.default_device and self.default_device != default_device():
            return True
        return follows_threads and self.threads != 0 and self.threads != LIMITS.allowed()

    def launch(self, addresses: tuple[int, ...], scalars: Sequence[Scalar]) -> None:
        """`addresses` are those of the inputs and then of the results."""
        if self._is_square and addresses[0] == addresses[1] and self.symmetric:
            self.symmetric.launch(addresses, scalars)
            return
        template = self.template
        words, stream = addresses + template.scalar_words(scalars) if template.scalars else addresses, template.stream()
        if self._workspace is not None:
            # Taken for each call, on the call's stream, so that no two streams ever share it.
            _memory, address = self._workspace(stream)
            words += (address,)
        if self._runner:
            self._runner(words, 0)
            return
        launcher = LAUNCHERS.get((self, words, stream))
        if launcher is None:
            if self.planned is None:
                return
            self._require_fit(addresses, stream)
            launcher = LAUNCHERS.put((self, words, stream), self.planned.binder(words, stream, self.m))
        launcher()

    def _require_fit(self, addresses: tuple[int, ...], stream: int) -> None:
        template, m = self.template, self.m
        for out, source, low, high, same_layout, beside in template.hazards:
            gap = addresses[out] - addresses[source]
            if evaluate(low, m) < gap < evaluate(high, m) and (gap or not same_layout) and abs(gap) not in beside:
                raise OverlapError
        if template.place:
            is_less_aligned = alignments_of(addresses) and not template.alignments
            target, planned_for = template.place.target_on(stream), template.planner.target
            if is_less_aligned or (target is not planned_for and target != planned_for):
                raise UnfitError


def _threads_that_matter(planner: Planner, planned: Planned | None) -> int:
    """The thread count that the plan was cut for; or 0 if it need never ask, because one of many was enough."""
    if not (planned and planner.device.follows_thread_limits and isinstance(planner.target, CpuTarget)):
        return 0
    is_serial = all(evaluate(launch.workers, planned.m) == 1 for launch in planned.general.launches)
    return 0 if is_serial and planner.target.threads > 1 else planner.target.threads


def _hazards(problem: Problem, shares_buffers: bool) -> list[tuple[int, int, int, int, bool, range]]:
    """For each result and each other array in use: the range of address differences at which they meet; whether zero
    is harmless, because each element is read by the thread that then writes it; and the distances that are too."""
    read = [problem.epilogue_operands[number] for number in problem.epilogue.formula.leaves("array").values()]
    read += [each for each in problem.arrays if each.role in LOOKUPS]
    in_use, hazards = (problem.a + problem.b if problem.k else []) + read, []
    for out in problem.results:
        for other in in_use:
            (first, end), (other_first, other_end) = out.reach(problem.batch), other.reach(problem.batch)
            may_be_in_place = (other.role, out.role) == (Role.EPILOGUE, Role.OUTPUT) and other.layout == out.layout
            meeting = other_first - end, other_end - first, may_be_in_place, _side_by_side(out, other)
            if not shares_buffers:
                meeting = -SAME_BUFFER, SAME_BUFFER, False, range(0)
            hazards.append((problem.slots.index(out.name), problem.slots.index(other.name), *meeting))
        in_use.append(out)
    return hazards


def _side_by_side(out: Operand, other: Operand) -> range:
    """The distances in bytes at which two results are different columns of one wider matrix."""
    (pitch, step), width, size = out.strides, out.shape[1], out.dtype.size
    are_alike = out.role is other.role is Role.OUTPUT and out.layout == other.layout and not any(out.batch_strides)
    return range(width * size, (pitch - width) * size + 1) if are_alike and step == 1 else range(0)


def _bits(value: Scalar, dtype: DType) -> int:
    if dtype.is_integer:
        if not dtype.limits[0] <= value <= dtype.limits[1]:
            raise OverflowError
        return int(value) % 2**64
    try:
        return int.from_bytes(struct.pack({F32: "<f", F64: "<d"}[dtype], float(value)), "little")
    except OverflowError:
        return _bits(math.inf if value > 0 else -math.inf, dtype)
