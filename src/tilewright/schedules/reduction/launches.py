"""What surrounds the launch of a product that reduces, and the pieces that keep its workspace bounded."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import TYPE_CHECKING

from tilewright.compiler.layout import COLUMNS
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, most, round_up
from tilewright.compiler.target import CpuTarget, Target
from tilewright.gemm.operand import Axis, Operand, Role, stack_strides
from tilewright.gemm.problem import Problem
from tilewright.lazy import LazyModule
from tilewright.schedules.reduction.state import CPU_CHAIN, Cell, Reduction, States, reductions_of

if TYPE_CHECKING:
    from tilewright.schedules.reduction import merge
else:
    merge = LazyModule("tilewright.schedules.reduction.merge")

_GPU_PARTIAL_BYTES, _CPU_PARTIAL_BYTES = 144 << 20, 16 << 20
_RUNNING_SHARE = 4
"""The running states may take this much less."""
_GPU_FIRST_RESULTS, _CPU_FIRST_RESULTS = 1 << 22, 1 << 16
"""A top-k's first piece has about this many, or on a CPU this many for each thread."""
_FIRST_LENGTH, _GROWTH = 512, 4

Arguments = dict[str, LaunchArgument]


def launches(
    builder: ProgramBuilder, problem: Problem, target: Target, cell: Cell
) -> Iterator[tuple[Problem, Arguments]]:
    """Every family launches its kernel in a loop over this: once, unless the partial states would be too large."""
    for piece in within_budget(problem, target, cell):
        with partial_states(builder, piece, target, cell) as arguments:
            yield piece, arguments


def within_budget(problem: Problem, target: Target, cell: Cell) -> Iterator[Problem]:
    if not problem.reduced or _partial_bytes(problem.largest, target, cell) <= _budget(target):
        yield problem
        return
    for half in problem.halves(_longest(problem, problem.result_axes)):
        yield from within_budget(half, target, cell)


@contextmanager
def partial_states(builder: ProgramBuilder, problem: Problem, target: Target, cell: Cell) -> Iterator[Arguments]:
    """Gives the arguments of the kernel that is launched in here, and then merges what that has left."""
    arguments = problem.arguments() | {"cell_rows": cell.rows, "cell_columns": cell.columns}
    with builder.scope():
        partials = {
            x: States.allocate(builder, x, problem.batch, *_extents(problem, x, target, cell))
            for x in reductions_of(problem)
        }
        for each, states in partials.items():
            if isinstance(target, CpuTarget):
                merge.launch_clear(builder, each, states, target)
            arguments |= states.arguments(each.names("partial"))
            arguments |= States.running(problem, each).arguments(each.names("running"))
            arguments[f"follows{each.number}"] = int(problem.reduced[each.number].follows)
        yield arguments
        for each, states in partials.items():
            merge.launch_merge(builder, problem, each, states, target)


def with_running_states(builder: ProgramBuilder, problem: Problem, target: Target) -> Iterator[Problem]:
    """Pieces that any schedule may build, in this order, and may cut further."""
    reductions = reductions_of(problem)
    kept = [axis for axis in problem.result_axes if not any(x.reduced.covers(axis) for x in reductions)]
    size = sum(each.slot_bytes * _running_length(problem.largest, each) for each in reductions)
    if size > _budget(target) // _RUNNING_SHARE and any(problem.largest.extent(axis) > 1 for axis in kept):
        for half in problem.halves(_longest(problem, kept)):
            yield from with_running_states(builder, half, target)
        return
    with builder.scope():
        running = [field for each in reductions for field in _running(builder, problem, each)]
        yield from _growing(problem.with_arrays((*problem.arrays, *running)), reductions, target)


def _growing(problem: Problem, reductions: list[Reduction], target: Target) -> Iterator[Problem]:
    """A top-k is quick once it has a k-th best to beat. So a short piece comes first, and then ever longer ones."""
    if (top_k := next((each for each in reductions if each.is_top_k), None)) is None:
        yield problem
        return
    axis: Axis = "n" if top_k.reduced.columns else "m"
    extent, lines = problem.extent(axis), problem.batches * most(problem.m if axis == "n" else problem.n)
    results = _CPU_FIRST_RESULTS * target.threads if isinstance(target, CpuTarget) else _GPU_FIRST_RESULTS
    start, end = 0, round_up(ceil_div(results, max(lines, 1)), _FIRST_LENGTH)
    while 2 * end < extent and end % problem.grain(axis) == 0:
        yield problem.part(axis, start, end - start)
        start, end = end, _GROWTH * end
    yield problem.part(axis, start, extent - start)


def _running(builder: ProgramBuilder, problem: Problem, reduction: Reduction) -> Iterator[Operand]:
    """As arrays of the problem, so that its pieces each find their own lines."""
    reduced, lines = reduction.reduced, _lines(problem, reduction)
    batch = (1,) * len(problem.batch) if reduced.batch else problem.batch
    strides = (1, lines) if reduced.own_axis == COLUMNS else (lines, 1)
    layout = (problem.m, problem.n), strides, stack_strides(batch, reduced.ranks * lines)
    for name, (dtype, _) in zip(reduction.names("running"), reduction.reducer.fields.values(), strict=True):
        base = builder.temporary(_running_length(problem, reduction) * dtype.size)
        yield Operand(name, Role.RUNNING, dtype, *layout, base, reduced=reduced)


def _lines(problem: Problem, reduction: Reduction) -> int:
    """Of one matrix's result."""
    return (1 if reduction.reduced.rows else problem.m) * (1 if reduction.reduced.columns else problem.n)


def _running_length(problem: Problem, reduction: Reduction) -> int:
    return (1 if reduction.reduced.batch else problem.batches) * reduction.reduced.ranks * _lines(problem, reduction)


def _extents(problem: Problem, reduction: Reduction, target: Target, cell: Cell) -> tuple[int, int, int]:
    """The slots, ranks and lines of one matrix's partial states."""
    axis, shape, on_cpu = reduction.reduced.own_axis, (problem.m, problem.n), isinstance(target, CpuTarget)
    slots_each, ranks = cell.slots_and_ranks(reduction, on_cpu)
    slots = ceil_div(shape[axis], cell.length(axis)) * slots_each
    if on_cpu and reduction.rounds:
        slots += shape[axis] // CPU_CHAIN
    return slots, ranks, shape[1 - axis]


def _partial_bytes(problem: Problem, target: Target, cell: Cell) -> int:
    sizes = (each.slot_bytes * prod(_extents(problem, each, target, cell)) for each in reductions_of(problem))
    return most(problem.batches * sum(sizes))


def _budget(target: Target) -> int:
    return _CPU_PARTIAL_BYTES if isinstance(target, CpuTarget) else min(_GPU_PARTIAL_BYTES, target.reach_bytes // 4)


def _longest(problem: Problem, axes: list[Axis]) -> Axis:
    """But a batch comes first, as its matrices share nothing."""
    lengths = {axis: most(problem.extent(axis)) for axis in axes}
    return max(axes, key=lambda axis: (isinstance(axis, int) and lengths[axis] > 1, lengths[axis]))
