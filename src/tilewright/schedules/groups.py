"""The launch before a grouped product. It turns the offsets into a list of tiles, and clears the rows of no group.

So the offsets never visit the host, and no family searches them or has to distrust them.
"""

from collections.abc import Callable
from functools import lru_cache
from operator import add

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32, U32
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.convert import as_stored
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, clamp, constant, join, maximum, minimum, select
from tilewright.gemm.operand import OperandType
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import begin_with_pdl, operand_view
from tilewright.schedules.tile_scheduler import ENTRY_WORDS, GROUP_TILES, max_entries

_GPU_THREADS, _THREADS_ACROSS = 128, 32
_ROWS_FOR_A_BLOCK, _BLOCKS_PER_SM = 64, 2


def list_group_tiles(
    builder: ProgramBuilder, problem: Problem, target: Target, tile: tuple[int, int]
) -> dict[str, LaunchArgument]:
    """Gives the argument that a `GroupScheduler` needs. For any other product, it does nothing."""
    if (groups := problem.groups) is None:
        return {}
    problem, height = (problem.transposed, tile[1]) if problem.swapped else (problem, tile[0])
    table = builder.temporary(I32.size * ENTRY_WORDS * (1 + max_entries(problem, height)))
    # Where a group starts depends on all those before it, in this piece or not.
    offsets, end_group = problem.offsets, groups.first + problem.batches
    offsets = offsets.moved(-groups.first * offsets.batch_strides[0])
    arguments = problem.arguments() | offsets.arguments((end_group,))
    arguments |= {GROUP_TILES: table, "tile_rows": height, "first_group": groups.first, "end_group": end_group}
    cleared = tuple(each.type for each in problem.outputs) if end_group == groups.total and not groups.cut_k else ()
    blocks = 1
    if cleared and not isinstance(target, CpuTarget):
        blocks = min(ceil_div(problem.m, _ROWS_FOR_A_BLOCK), _BLOCKS_PER_SM * target.num_sms)
    builder.launch(_kernel(offsets.type, groups.cut_k, cleared, target), blocks, arguments, assists=True)
    return {GROUP_TILES: table}


@lru_cache(KERNELS_KEPT)
def _kernel(offsets: OperandType, cut_k: bool, cleared: tuple[OperandType, ...], target: Target) -> Kernel:
    w = KernelWriter(target, 1 if isinstance(target, CpuTarget) else _GPU_THREADS)
    uses_pdl = begin_with_pdl(w)
    total, height = w.scalar("k" if cut_k else "m", I32), w.scalar("tile_rows", I32)
    first_group, end_group = w.scalar("first_group", I32), w.scalar("end_group", I32)
    table = w.buffer(GROUP_TILES, I32, writable=True)
    last_end, entries = w.variable("last_end", constant(0, I32)), w.variable("entries", constant(0, I32))
    with w.loop("first", 0, end_group, w.threads) as first:
        w.comment("A thread takes a group. It ends no earlier than those before it, and no later than the array.")
        group = w.let("group", first + w.thread_id)
        stated = operand_view(w, offsets, [minimum(group, end_group - 1)], (None, None)).read(0, 0)
        own_end = w.let("own_end", clamp(stated, total).cast(I32))
        earlier_end, greatest_end = _scan(w, own_end, maximum)
        start = w.let("start", maximum(last_end, earlier_end))
        end = w.let("end", maximum(start, own_end))
        is_listed = (group >= first_group) & (group < end_group)
        count = w.let("count", select(is_listed, constant(1, I32) if cut_k else ceil_div(end - start, height), 0))
        earlier_count, total_count = _scan(w, count, add)
        w.comment("Every block knows the same, so they share the writing.")
        with w.loop("tile", w.block_id, count, w.block_count) as tile:
            entry = join([group - first_group, start + tile * height, end, constant(0, I32)])
            w.store(table, (1 + entries + earlier_count + tile) * ENTRY_WORDS, entry)
        w.assign(last_end, maximum(last_end, greatest_end))
        w.assign(entries, entries + total_count)
    with w.when(w.block_id.equals(0) & w.thread_id.equals(0)):
        w.store(table, 0, entries.splat(ENTRY_WORDS))
    for output in cleared:
        _clear(w, output, last_end)
    listed = "each group" if cut_k else "each `tile_rows` rows of a group"
    summary = f"Writes a count into `{GROUP_TILES}`, and then for {listed}: its group, its start and the group's end."
    return w.finish("list_group_tiles", summary + " Clears the rows past the last group." * bool(cleared), uses_pdl)


def _scan(w: KernelWriter, value: Value, combine: Callable[[Value, Value], Value]) -> tuple[Value, Value]:
    """Combines the values of the threads before this one, and those of the whole block. None is negative."""
    if w.threads == 1:
        return constant(0, I32), value

    def exchange(value: Value, *sources: Value) -> list[Value]:
        w.store(w.exchange, w.thread_id, value.bitcast(U32))
        w.barrier()
        found = [w.load(w.exchange, each, mask=each >= 0).bitcast(I32) for each in sources]
        w.barrier()
        return found

    for step in range(w.threads.bit_length() - 1):
        value = w.let("running", combine(value, *exchange(value, w.thread_id - (1 << step))))
    before, whole = exchange(value, w.thread_id - 1, constant(w.threads - 1, I32))
    return before, whole


def _clear(w: KernelWriter, output: OperandType, first_row: Value) -> None:
    w.comment(f"Clear the rows of {output.name} that are in no group.")
    m, n, across = w.scalar("m", I32), w.scalar("n", I32), min(w.threads, _THREADS_ACROSS)
    view, down, lanes = operand_view(w, output, (), (None, n)), w.threads // across, min(output.vector, 4)
    zeros = w.let("zeros", as_stored(w, constant(0, I32, lanes), output.dtype))
    with (
        w.loop("row", first_row + w.block_id * down + w.thread_id // across, m, w.block_count * down) as row,
        w.loop("column", w.thread_id % across * lanes, n, across * lanes) as column,
    ):
        view.write(row, column, zeros)
