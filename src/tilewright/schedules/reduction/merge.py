"""The launches that follow the product's: they merge each line's slots, in a fixed order, and store the results."""

from __future__ import annotations

from functools import lru_cache
from math import prod

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import BOOL, I32
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, most
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.convert import as_stored
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import any_lane
from tilewright.compiler.writer.values import Value, constant, minimum
from tilewright.gemm.operand import OperandType
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import begin_with_pdl, operand_view
from tilewright.schedules.reduction.reducers import State, assign, beats, inserted, variables
from tilewright.schedules.reduction.state import Reduction, States, StateView, by_lines
from tilewright.schedules.tile_scheduler import batch_indices

_JOBS_PER_BLOCK = 128
"""A job is a group of one line's slots; on a CPU, of a vector of lines. On a GPU each has a thread."""
_LONG_GROUP, _SHORT_GROUP = 256, 24
_LINES_TO_FILL_A_GPU = 1 << 15
"""With fewer lines, short groups in several launches keep more threads busy."""
_LOADS_IN_FLIGHT = 16
_STATES_WORTH_A_THREAD = 1 << 15


def launch_clear(builder: ProgramBuilder, reduction: Reduction, states: States, target: Target) -> None:
    """Merging nothing gives each slot the identity."""
    _launch(builder, reduction, states._replace(slots=0), states, target, group=0)


def launch_merge(
    builder: ProgramBuilder, problem: Problem, reduction: Reduction, partial: States, target: Target
) -> None:
    """Into the results, or into the running state if another piece of the problem is still to come."""
    source, running = _with_every_axis_as_slots(partial, reduction), States.running(problem, reduction)
    if not (lines := most(prod(source.batch) * source.lines)):
        return
    group = _LONG_GROUP if isinstance(target, CpuTarget) or lines >= _LINES_TO_FILL_A_GPU else _SHORT_GROUP
    while most(source.slots) > group:
        groups = ceil_div(source.slots, group)
        merged = States.allocate(builder, reduction, source.batch, groups, running.ranks, source.lines)
        _launch(builder, reduction, source, merged, target, group)
        source = merged
    results = [by_lines(problem.named[name]) for name, _ in reduction.results]
    finished = () if results[0].precedes else results
    arguments = {name: value for each in finished for name, value in each.arguments(problem.batch).items()}
    arguments["follows"] = int(results[0].follows)
    _launch(builder, reduction, source, running, target, group, tuple(each.type for each in finished), arguments)


def _with_every_axis_as_slots(states: States, reduction: Reduction) -> States:
    """The product's kernel has reduced along one axis. The states are dense, so any other is only more slots."""
    fields, batch, slots, ranks = states
    reduced, lines = reduction.reduced, states.lines
    if reduced.rows and reduced.columns:
        slots, lines = slots * lines, 1
    if reduced.batch:
        slots, batch, fields = slots * prod(batch), (), tuple(each._replace(batch_strides=()) for each in fields)
    fields = tuple(each._replace(shape=(slots * ranks, lines), strides=(lines, 1)) for each in fields)
    return States(fields, batch, slots, ranks)


def _launch(
    builder: ProgramBuilder,
    reduction: Reduction,
    source: States,
    merged: States,
    target: Target,
    group: int,
    results: tuple[OperandType, ...] = (),
    more: dict[str, LaunchArgument] | None = None,
) -> None:
    lanes, workers = 1, 1
    if isinstance(target, CpuTarget):
        lanes = target.vector_bytes // I32.size if most(source.lines) > 1 else 1
        states = prod(source.batch) * source.lines * (source.slots + merged.slots * merged.ranks)
        workers = derive(min, target.threads, ceil_div(states + 1, _STATES_WORTH_A_THREAD))
    jobs = prod(source.batch) * merged.slots * ceil_div(source.lines, lanes)
    jobs_each = ceil_div(jobs, 4 * workers) if isinstance(target, CpuTarget) else _JOBS_PER_BLOCK
    if not most(jobs):
        return
    arguments: dict[str, LaunchArgument] = {"lines": source.lines, "slots": source.slots, "ranks": source.ranks}
    arguments |= {"group_slots": group, "groups": merged.slots, "jobs": jobs, "jobs_each": jobs_each, "follows": 0}
    arguments |= source.arguments(reduction.names("partial")) | merged.arguments(reduction.names("merged"))
    arguments |= batch_arguments(source.batch) | (more or {})
    kernel = _kernel(reduction, results, len(source.batch), lanes, target)
    builder.launch(kernel, ceil_div(jobs, jobs_each), arguments, workers=workers, assists=True)


@lru_cache(KERNELS_KEPT)
def _kernel(
    reduction: Reduction, results: tuple[OperandType, ...], batch_rank: int, lanes: int, target: Target
) -> Kernel:
    """With `results`, it stores those. Otherwise it stores the merged states."""
    w = KernelWriter(target, 1 if isinstance(target, CpuTarget) else _JOBS_PER_BLOCK)
    uses_pdl, reducer, k = begin_with_pdl(w), reduction.reducer, reduction.reduced.ranks
    lines, groups, group_slots = (w.scalar(name, I32) for name in ("lines", "groups", "group_slots"))
    first, vectors = w.let("first", w.block_id * w.scalar("jobs_each", I32)), w.let("vectors", ceil_div(lines, lanes))
    end = w.let("end", minimum(first + w.scalar("jobs_each", I32), w.scalar("jobs", I32)))
    with w.loop("job", first + w.thread_id, end, w.threads) as job:
        line, group = w.let("line", job % vectors * lanes), w.let("group", job // vectors % groups)
        batch, edge = batch_indices(w, job // (vectors * groups), batch_rank), lines if lanes > 1 else None
        source = StateView.open(w, reduction, "partial", batch, edge, writable=False).at(0, line)
        merged = StateView.open(w, reduction, "merged", batch, edge, writable=not results).at(group * k, line)
        ranked = [variables(w, "state", reducer.identity(lanes)) for _ in range(k)]
        follows = w.scalar("follows", I32).differs(0)
        slots = group * group_slots, w.let("end_slot", minimum((group + 1) * group_slots, w.scalar("slots", I32)))
        if reduction.is_top_k:
            with w.when(follows):
                w.comment("Go on from the earlier pieces' list.")
                for rank, state in enumerate(ranked):
                    assign(w, state, merged.read(rank, lanes))
            _merge_lists(w, source, slots, ranked)
        else:
            with w.loop("slot", *slots, unroll=1 if lanes > 1 else _LOADS_IN_FLIGHT) as slot:
                assign(w, ranked[0], reducer.combine(w, ranked[0], source.read(slot, lanes)))
            with w.when(follows):
                w.comment("The earlier pieces' state joins last, so that a large sum rounds once for each piece.")
                assign(w, ranked[0], reducer.combine(w, merged.read(0, lanes), ranked[0]))
        views = [operand_view(w, each, batch, (None, edge)).at(0, line) for each in results]
        for rank, state in enumerate(ranked):
            if not results:
                merged.write(rank, state)
            for view, result, (_, is_index) in zip(views, results, reduction.results, strict=False):
                view.write(rank, 0, as_stored(w, reducer.result(w, state, is_index), result.dtype))
    name = "topk" if reduction.is_top_k else type(reducer).__name__.lower()
    ending = f"stores {' and '.join(each.name for each in results)}" if results else "stores one state for each group"
    summary = f"Merges each line's partial states in order, group_slots at a time, and {ending}."
    return w.finish(f"{'finish' if results else 'merge'}_{name}_{reducer.dtype}", summary, uses_pdl)


def _merge_lists(w: KernelWriter, source: StateView, slots: tuple[Value, Value], ranked: list[State]) -> None:
    """Each slot is sorted, so its first entry that loses to the k-th best is the last to be read."""
    ranks, lanes = w.scalar("ranks", I32), ranked[0][0].lanes
    with w.loop("slot", *slots) as slot, w.when(any_lane(w, beats(source.read(slot * ranks, lanes), ranked[-1]))):
        has_more = w.variable("has_more", constant(1, BOOL))
        with w.loop("rank", 0, ranks) as rank, w.when(has_more):
            entry = source.read(slot * ranks + rank, lanes)
            w.assign(has_more, any_lane(w, beats(entry, ranked[-1])))
            for state, new in zip(ranked, inserted(w, ranked, entry), strict=True):
                assign(w, state, new)
