"""Split-K, for a result too small to keep the device busy. Each split stores its partial sums in the workspace."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import lcm
from typing import Any, ClassVar

from tilewright.compiler.layout import dense_strides
from tilewright.compiler.program import WORKSPACE, ProgramBuilder, Slot
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.gemm.epilogue.formula import PLAIN, Epilogue
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.base import SPLIT_K_GRAIN, Schedule, Summation, why_not_sizes
from tilewright.schedules.map_reduce import after_our_own, launch_map_reduce, map_reduce_seconds, partial_bytes
from tilewright.schedules.portable.costs import bandwidth

MAX_GPU_PARTIAL_BYTES, _MAX_CPU_PARTIAL_BYTES = 256 << 20, 32 << 20
_GPU_MARGIN = 1.05
"""Where it is a near thing, a single launch with no workspace should win."""
_MOST_HIDDEN_SECONDS = 2e-6
"""PDL hides the start of the launch for what is left over of K, but not its work."""


@dataclass(frozen=True)
class SplitK(Schedule[Any]):
    """Any schedule, with the splits as one more batch axis. A last launch adds their partial sums, in order."""

    family: ClassVar[str] = "split_k"

    inner: Schedule[Any]
    splits: int

    @property
    def innermost(self) -> Schedule[Any]:
        return self.inner

    def why_invalid(self, problem: Problem, target: Target) -> str | None:
        if reason := why_not_sizes(self, "splits"):
            return reason
        if isinstance(self.inner, SplitK):
            return "splits cannot be split again"
        if problem.k < self.splits * k_grain(problem):
            return f"K is too short for {self.splits} splits"
        if not (problem.batch_invariant or self._fits_workspace(problem, target)):
            return "its partial sums would take too much workspace"
        reasons = (self.inner.why_invalid(part, target) for part in self._parts(problem))
        return next(filter(None, reasons), None)

    def _is_split_by_kernel(self, problem: Problem) -> bool:
        """That leaves nothing over for another launch. But its cuts follow its steps, so it promises no order."""
        return not problem.batch_invariant and self.inner.can_split_k(problem, self.splits)

    def _parts(self, problem: Problem) -> list[Problem]:
        return _parts_to_cost(problem, self.splits, self._is_split_by_kernel(problem))

    def _fits_workspace(self, problem: Problem, target: Target) -> bool:
        on_cpu = isinstance(target, CpuTarget)
        budget = _MAX_CPU_PARTIAL_BYTES if on_cpu else min(MAX_GPU_PARTIAL_BYTES, target.reach_bytes // 4)  # type: ignore[union-attr]
        return partial_bytes(problem, self.splits + 1) <= budget

    def summation(self, problem: Problem, target: Target) -> Summation | None:
        parts = self._parts(problem)
        methods = tuple(self.inner.summation(part, target) for part in parts)
        return None if None in methods else Summation(methods, range(parts[0].k, problem.k, parts[0].k)[: self.splits])

    def cost(self, problem: Problem, target: Target) -> float:
        stacked, *left_over = (self.inner.cost(part, target) for part in self._parts(problem))
        multiplying = stacked + sum(max(after_our_own(each, target), each - _MOST_HIDDEN_SECONDS) for each in left_over)
        seconds = multiplying + map_reduce_seconds(problem, self.splits + len(left_over), target)
        return seconds if isinstance(target, CpuTarget) else _GPU_MARGIN * seconds

    def floor(self, problem: Problem, target: GpuTarget, unsplit_seconds: float) -> float:
        """No more than its cost, and far quicker to find: as if the splits shared the work perfectly."""
        reading = sum(each.distinct_bytes(problem.batch) for each in problem.a + problem.b) / bandwidth(target)
        multiplying = max(unsplit_seconds / self.splits, reading)
        return _GPU_MARGIN * (multiplying + map_reduce_seconds(problem, self.splits, target))

    def build(self, builder: ProgramBuilder, problem: Problem, target: Target) -> None:
        if problem.batch_invariant and not self._fits_workspace(problem, target):
            # It has to split K at any M, so it takes some rows at a time.
            for half in problem.halves(next(axis for axis in problem.result_axes if problem.extent(axis) > 1)):
                with builder.scope():
                    self.build(builder, half, target)
            return
        cuts = _cuts(problem, self.splits, self._is_split_by_kernel(problem))
        build_split_k(builder, problem, target, cuts, lambda part: self.inner.build(builder, part, target))


def build_split_k(
    builder: ProgramBuilder, problem: Problem, target: Target, cuts: list[Problem], build: Callable[[Problem], None]
) -> None:
    """Each of `cuts` is one split of `problem`, or a stack of them along an extra batch axis."""
    splits = count_splits(problem, cuts)
    partials = builder.temporary(partial_bytes(problem, splits))
    for part in _into_partials(problem, cuts, partials):
        with builder.scope():
            build(part)
    launch_map_reduce(builder, problem, target, partials, splits)


def k_grain(problem: Problem) -> int:
    return lcm(SPLIT_K_GRAIN, problem.grain("k"))


def count_splits(problem: Problem, cuts: list[Problem]) -> int:
    return sum(cut.batches for cut in cuts) // problem.batches


def equal_cuts(problem: Problem, splits: int) -> list[Problem]:
    """The splits form a new first batch axis. What little they leave over of K is one more product."""
    depth = problem.k // (splits * k_grain(problem)) * k_grain(problem)
    first, rest = problem.part("k", 0, depth), problem.k - splits * depth
    stacked = tuple(
        each._replace(batch_strides=(each.offset(each.role.k_axis, depth), *each.batch_strides))
        for each in first.a + first.b
    )
    stack = replace(first, arrays=stacked, batch=(splits, *problem.batch))
    return [stack, problem.part("k", splits * depth, rest)] if rest else [stack]


def _cuts(problem: Problem, splits: int, by_kernel: bool) -> list[Problem]:
    if not by_kernel:
        return equal_cuts(problem, splits)
    broadcast = tuple(each._replace(batch_strides=(0, *each.batch_strides)) for each in problem.a + problem.b)
    return [replace(problem, arrays=broadcast, batch=(splits, *problem.batch), splits_k=True)]


def _into_partials(problem: Problem, cuts: list[Problem], partials: Slot) -> list[Problem]:
    """Plain products, which together fill `partials` as [product, split, batch, M, N]."""
    acc, parts, filled = accumulator_type(problem.acc), [], 0
    plain = Epilogue.typed(PLAIN, acc, (), (acc,))
    for product in range(problem.products):
        for cut in cuts:
            *batch_strides, row_stride, _ = dense_strides((*cut.batch, cut.m, cut.n))
            d = Operand("d", Role.OUTPUT, acc, (cut.m, cut.n), (row_stride, 1), tuple(batch_strides), partials)
            arrays = (cut.a[0], cut.b[product], d.moved(filled).without_idle_strides())
            parts.append(replace(cut, arrays=arrays, epilogue=plain))
            filled += cut.batches * problem.m * problem.n
    return parts


@lru_cache(16)
def _parts_to_cost(problem: Problem, splits: int, by_kernel: bool) -> list[Problem]:
    return _into_partials(problem, _cuts(problem, splits, by_kernel), Slot(WORKSPACE))
