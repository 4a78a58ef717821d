"""A schedule's program. A product that exceeds a GPU's limits on bindings, grids or loops is cut into pieces."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.rewrite import with_writable
from tilewright.compiler.program import WORKSPACE, Launch, Program, ProgramBuilder, Slot
from tilewright.compiler.sizes import UndecidedError, any_size, most
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.errors import UnavailableError
from tilewright.gemm.operand import Axis
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import LONGEST_GPU_CHAIN, Schedule
from tilewright.schedules.cpu.mirror import launch_mirror
from tilewright.schedules.map_reduce import VECTORS_PER_BLOCK, partial_bytes
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import Unpack, build_unpacked
from tilewright.schedules.reduction.launches import with_running_states
from tilewright.schedules.split_k import MAX_GPU_PARTIAL_BYTES, SplitK, build_split_k, count_splits, equal_cuts, k_grain
from tilewright.schedules.tile_scheduler import MAX_INDEX

_BINDING_SLACK = 512
"""A binding starts at a multiple of at most 256 bytes, and ends at a multiple of 16."""
_DEEPEST_SHARE = 0.75
"""K is cut if it alone takes more than this of the reach."""
_MAX_REACHES = 1024
"""No device holds more, and merely listing the pieces would take minutes."""


@dataclass(eq=False)
class Programs:
    """A schedule's programs for a range of M: one with expressions in M, unless they differ in more than that."""

    schedule: Schedule[Any]
    problem: Problem
    target: Target
    least_m: int
    most_m: int

    def at(self, m: int) -> Program:
        return self.general.at(m) if self.general else self._build(m)

    @cached_property
    def general(self) -> Program | None:
        if self.least_m == self.most_m:
            return None
        try:
            return self._build(any_size(self.least_m, self.most_m))
        except UndecidedError:
            return None

    def _build(self, m: int) -> Program:
        problem, target = self.problem.with_rows(m), self.target
        builder = ProgramBuilder(problem.slots)
        if isinstance(target, CpuTarget):
            for piece in _pieces(builder, problem, target):
                self.schedule.build(builder, piece, target)
            if problem.triangular:
                launch_mirror(builder, problem, target)
            return builder.finish()
        if (size := problem.distinct_bytes) > _MAX_REACHES * target.reach_bytes:
            reach = f"one launch on {target.name} reaches only {target.reach_bytes:,}"
            raise ValueError(
                f"shape: {most(problem.m)}×{most(problem.n)}×{problem.k} takes {most(size):,} bytes, and {reach}"
            )
        for piece in _pieces(builder, problem, target):
            if isinstance(self.schedule, Unpack):
                build_unpacked(builder, piece, target, _Cutter(builder, self.schedule.inner, target).build)
            else:
                _Cutter(builder, self.schedule, target).build(piece)
        program = builder.finish()
        for launch in program.launches:
            if (buffers := sum(isinstance(each, Buffer) for each in launch.kernel.parameters)) > target.max_buffers:
                raise UnavailableError(
                    f"operands: this needs {buffers} arrays, and {target.name} binds {target.max_buffers}"
                )
        if target.api == "webgpu":
            return program._replace(launches=tuple(map(_with_one_workspace_usage, program.launches)))
        return program


def _pieces(builder: ProgramBuilder, problem: Problem, target: Target) -> Iterator[Problem]:
    """What the schedule is to build, in order."""
    problem = after_prologue(problem, target, builder)
    for piece in with_running_states(builder, problem, target) if problem.reduced else (problem,):
        with builder.scope():
            yield piece


def _with_one_workspace_usage(launch: Launch) -> Launch:
    """WebGPU refuses a dispatch that writes one part of a buffer, and binds another part as read-only."""
    buffers = (each for each in launch.kernel.parameters if isinstance(each, Buffer))
    temporaries = [each for each in buffers if cast(Slot, launch.arguments[each.name]).name == WORKSPACE]
    read_only = frozenset(each for each in temporaries if not each.writable)
    is_mixed = 0 < len(read_only) < len(temporaries)
    return launch._replace(kernel=with_writable(launch.kernel, read_only)) if is_mixed else launch


class _Cutter:
    """Halves a problem until it fits. Halves along M, N or a batch are independent; those along K need split-K."""

    def __init__(self, builder: ProgramBuilder, schedule: Schedule[Any], target: GpuTarget) -> None:
        self.builder, self.schedule, self.target = builder, schedule, target
        self.reach = target.reach_bytes - _BINDING_SLACK
        self.splits = schedule.splits if isinstance(schedule, SplitK) else 1
        self.max_k = min(target.max_k, self.splits * LONGEST_GPU_CHAIN)

    def build(self, problem: Problem) -> None:
        axis = self._axis_to_cut(problem.largest)
        whole = partial(self.schedule.build, self.builder, problem, self.target)
        if axis is None and self.builder.attempt(whole, self._fits_grid):
            return
        with self.builder.scope():
            if problem.largest is not problem:
                raise UndecidedError
            if axis == "k" and problem.groups:
                raise self._too_large(problem)
            if axis == "k" and self._build_in_slabs(problem):
                return
        if axis in (None, "k"):
            batch_axes = [axis for axis, extent in enumerate(problem.batch) if extent > 1]
            axis = batch_axes[0] if batch_axes else "m" if problem.m > problem.n else "n"
        if axis == problem.grouped_axis:
            raise self._too_large(problem)
        for half in problem.halves(axis):
            self.build(half)

    def _too_large(self, problem: Problem) -> ValueError:
        shape, reach = f"{problem.m}×{problem.n}×{problem.k}", self.target.reach_bytes
        limits = f"one launch on {self.target.name} reaches {reach:,} bytes of an array, and {self.target.max_k:,} of K"
        return ValueError(f"shape: a grouped product cannot be cut across its groups, but it is {shape}, and {limits}")

    def _fits_grid(self, launch: Launch) -> bool:
        return launch.blocks <= self.target.max_blocks and launch.layers <= self.target.max_layers

    def _reaches(self, problem: Problem) -> Iterator[dict[Axis, int]]:
        """For each array, the bytes that it stretches along each axis."""
        for each in problem.supplied:
            if 0 not in each.shape:
                axes = each.axes(problem.batch).items()
                yield {axis: abs(stride) * (extent - 1) * each.dtype.size for axis, (extent, stride) in axes}

    def _axis_to_cut(self, problem: Problem) -> Axis | None:
        """The longest way through a matrix that is out of reach. K comes last, as it needs a workspace."""
        too_deep = problem.k > (self.target.max_k if problem.groups else self.max_k)
        for reaches in self._reaches(problem):
            if sum(reaches.values()) > self.reach:
                if reaches.pop("k", 0) <= _DEEPEST_SHARE * self.reach:
                    return max(reaches, key=lambda axis: reaches[axis])
                too_deep = True
        # Even where a stride of zero keeps a matrix small, its sizes must fit in 32 bits.
        if max(problem.m, problem.n) > MAX_INDEX:
            return "m" if problem.m > problem.n else "n"
        return "k" if too_deep else None

    def _slabs(self, problem: Problem) -> list[Problem]:
        """Cuts along K, so finely that no piece of a slab will need that again."""
        too_far = any(each.get("k", 0) > _DEEPEST_SHARE * self.reach for each in self._reaches(problem))
        if not too_far and problem.k <= self.max_k:
            return [problem]
        return [slab for half in problem.halves("k") for slab in self._slabs(half)]

    def _build_in_slabs(self, problem: Problem) -> bool:
        """Split-K, with a split for each slab. Says whether their partial sums fit."""
        cuts = []
        for slab in self._slabs(problem):
            # The schedule's own splits join the slabs, so that all are added at once.
            splits = min(self.splits, slab.k // k_grain(slab))
            cuts += equal_cuts(slab, splits) if splits > 1 else [slab]
        results = problem.batches * problem.m * problem.n
        too_large = partial_bytes(problem, count_splits(problem, cuts)) > min(self.reach, MAX_GPU_PARTIAL_BYTES)
        if results > 1 and (too_large or results > self.target.max_blocks * VECTORS_PER_BLOCK):
            return False
        inner = _Cutter(self.builder, self.schedule.innermost, self.target)
        build_split_k(self.builder, problem, self.target, cuts, inner.build)
        return True
