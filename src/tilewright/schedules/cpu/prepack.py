"""The launches that put a matrix into panels, for `tw.pack` or for threads to share, and that take it out again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from math import prod

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import LaunchArgument, ProgramBuilder, Slot
from tilewright.compiler.sizes import ceil_div, derive, most, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View, transpose
from tilewright.compiler.writer.values import Value, minimum
from tilewright.gemm import panels
from tilewright.gemm.operand import Axis, Operand, OperandType, Role, stack_strides
from tilewright.gemm.panels import PANEL_ROWS
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.arithmetic import Words
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.gemm import operand_view
from tilewright.schedules.input import Input
from tilewright.schedules.tile_scheduler import batch_indices

_SLAB_BYTES = 16 << 20
"""A slab should still be in the caches when it is multiplied."""
_MAX_SLAB_BYTES = 30 << 20
"""With split-K's partial sums, the workspace stays under 64 MiB."""
_MAX_SLABS = 4096
_BLOCK_SHAPES = {
    True: [(lines, PANEL_ROWS) for lines in (1024, 256, 64)],
    False: [(lines, count * PANEL_ROWS) for lines, count in ((64, 16), (16, 16), (16, 4))],
}
"""The lines and the columns that one block may pack, by whether B is K-major. They are long where B is contiguous."""
_BLOCKS_A_THREAD = 3
_HANDOVER_CYCLES, _HANDOVER_CYCLES_PER_BYTE, _MOST_READERS = 4000, 0.045, 16
"""For each other thread: what one core packs, others must take from its cache, and give up before the next call."""


def build_on_panels(
    builder: ProgramBuilder, problem: Problem, dtype: DType, target: CpuTarget, build: Callable[[Problem], None]
) -> None:
    """Builds problems whose Bs are in panels. Unless they are already, each follows a launch that packs a slab."""
    if problem.in_panels:
        build(problem)
        return
    for slab in _slabs(problem, dtype):
        with builder.scope():
            build(_with_packed_bs(slab, dtype, target, builder))


def cost_on_panels(problem: Problem, dtype: DType, target: CpuTarget, cost: Callable[[Problem], float]) -> float:
    """The seconds that `build_on_panels` takes, given those of each problem that it builds."""
    if problem.in_panels:
        return cost(problem)
    return sum(count * (seconds + cost(slab)) for slab, count, seconds in _slabs_to_cost(problem, dtype, target))


def why_not_on_panels(problem: Problem, dtype: DType) -> str | None:
    if problem.in_panels:
        return None
    if not isinstance(problem.n, int) or not problem.k:
        return "B has no fixed panels to pack"
    if problem.products * panels.panel_length(dtype, problem.k) * dtype.size > _MAX_SLAB_BYTES:
        return "one panel of B would take too much workspace"
    return "B would take too many slabs" if _packed_bytes(problem, dtype) > _MAX_SLABS * _SLAB_BYTES else None


def _packed_bytes(problem: Problem, dtype: DType) -> int:
    matrices = sum(prod(b.distinct_batch(problem.batch)) for b in problem.b)
    return matrices * panels.matrix_length(dtype, problem.n, problem.k) * dtype.size


def _slabs(problem: Problem, dtype: DType) -> Iterator[Problem]:
    """Equal cuts of B's batch, and then of N. They never cut K, so none needs another's sums."""
    batch = enumerate(problem.batch)
    own_axes = [axis for axis, extent in batch if extent > 1 and any(b.batch_strides[axis] for b in problem.b)]
    axis: Axis = own_axes[0] if own_axes else "n"
    extent, grain = problem.extent(axis), 1 if own_axes else PANEL_ROWS
    count = ceil_div(most(_packed_bytes(problem, dtype)), _SLAB_BYTES)
    if count <= 1 or (length := round_up(ceil_div(extent, count), grain)) >= extent:
        yield problem
        return
    for start in range(0, extent, length):
        yield from _slabs(problem.part(axis, start, min(length, extent - start)), dtype)


@lru_cache(16)
def _slabs_to_cost(problem: Problem, dtype: DType, target: CpuTarget) -> list[tuple[Problem, int, float]]:
    """One packed slab of each shape, how many have that shape, and the seconds that packing one takes."""
    by_shape: dict[object, list[Problem]] = {}
    for slab in _slabs(problem, dtype):
        by_shape.setdefault((slab.batch, slab.n), []).append(slab)

    def seconds(b: Operand, batch: tuple[int, ...]) -> float:
        return _tasks(b, b.distinct_batch(batch), dtype, target).cycles / costs.CYCLES_PER_SECOND

    return [
        (_with_packed_bs(slab, dtype, target, None), 1 + len(alike), sum(seconds(b, slab.batch) for b in slab.b))
        for slab, *alike in by_shape.values()
    ]


def _with_packed_bs(problem: Problem, dtype: DType, target: CpuTarget, builder: ProgramBuilder | None) -> Problem:
    """With no builder, nothing is launched, and it is only for estimates."""

    def packed(b: Operand) -> Operand:
        batch, length = b.distinct_batch(problem.batch), panels.matrix_length(dtype, problem.n, problem.k)
        base = (builder or ProgramBuilder(())).temporary(prod(batch) * length * dtype.size)
        if builder:
            launch_pack(builder, b, batch, dtype, base, target)
        strides = 1, panels.panel_length(dtype, problem.k)
        return Operand(b.name, b.role, dtype, b.shape, strides, stack_strides(batch, length), base, in_panels=True)

    return problem.map(lambda each: packed(each) if each.role is Role.B else each)


def launch_pack(
    builder: ProgramBuilder, b: Operand, batch: tuple[int, ...], dtype: DType, copy: Slot, target: CpuTarget
) -> None:
    """Fills `copy` with each matrix's panels, padding and all. `dtype` may be any that B decodes to."""
    (k, n), source = b.shape, b._replace(name="source")
    arguments: dict[str, LaunchArgument] = {"k": k, "n": n, "copy": copy, **batch_arguments(batch)}
    kernel = _pack_kernel(source.type._replace(vector=1), dtype, len(batch), target)
    tasks = _tasks(b.largest(), batch, dtype, target)
    arguments |= source.arguments(batch) | {"block_lines": tasks.rows, "block_columns": tasks.columns}
    blocks = _num_blocks(b, batch, dtype, (tasks.rows, tasks.columns))
    builder.launch(kernel, blocks, arguments, workers=derive(min, tasks.threads, blocks), assists=True)


def _num_blocks(b: Operand, batch: tuple[int, ...], dtype: DType, block: tuple[int, int]) -> int:
    (k, n), (lines, columns) = b.shape, block
    return prod(batch) * ceil_div(k, lines * panels.word_length(dtype)) * ceil_div(n, columns)


def _tasks(b: Operand, batch: tuple[int, ...], dtype: DType, target: CpuTarget) -> Tasks:
    """The largest blocks that share out evenly."""
    k, n = b.shape
    packed_bytes = panels.matrix_length(dtype, n, k) * dtype.size
    moving = costs.fetch_cycles(b, k, n) + packed_bytes * costs.CACHE_CYCLES_PER_BYTE
    shuffling = packed_bytes / target.vector_bytes * costs.PACK_CYCLES[b.contiguous_axis]
    cycles = prod(batch) * costs.overlapped(shuffling, moving)
    threads = costs.useful_threads(cycles, target)
    for shape in _BLOCK_SHAPES[b.is_k_major]:
        if (blocks := _num_blocks(b, batch, dtype, shape)) >= _BLOCKS_A_THREAD * (threads - 1):
            break
    tasks = Tasks.of(*shape, 1, blocks, threads, cycles / blocks)
    handing_over = _HANDOVER_CYCLES + prod(batch) * packed_bytes / threads * _HANDOVER_CYCLES_PER_BYTE
    return tasks._replace(cycles=tasks.cycles + (min(target.threads, _MOST_READERS) - 1) * handing_over)


@lru_cache(KERNELS_KEPT)
def _pack_kernel(operand: OperandType, dtype: DType, batch_rank: int, target: CpuTarget) -> Kernel:
    w, word = KernelWriter(target), panels.word_type(dtype)
    height, width = w.scalar("block_lines", I64), w.scalar("block_columns", I64)
    k, n, group = w.scalar("k", I64), w.scalar("n", I64), panels.word_length(dtype)
    lines = w.let("lines", round_up(ceil_div(k, group), panels.LINE_GRAIN))
    padded_n, block = w.let("padded_n", round_up(n, PANEL_ROWS)), w.block_id.cast(I64)
    down, across = w.let("down", ceil_div(lines, height)), w.let("across", ceil_div(n, width))
    matrix = w.let("matrix", block // (down * across))
    top, left = w.let("top", block % down * height), w.let("left", block // down % across * width)
    source = Input.of(operand_view(w, operand, batch_indices(w, matrix, batch_rank), (k, n)), operand, dtype)
    first = w.let("first", (matrix * padded_n + left) * lines + top * PANEL_ROWS)
    copy = View(w, w.buffer("copy", word, writable=True), (PANEL_ROWS, 1), first)

    def place(line: Value, column: Value) -> View:
        return copy.at(column // PANEL_ROWS * lines + line, column % PANEL_ROWS)

    shape = w.let("own_lines", minimum(lines - top, height)), w.let("own_columns", minimum(padded_n - left, width))
    pack(Words(source, group).at(top, left), place, shape, target.vector_bytes // word.size, PANEL_ROWS)
    name = "_".join(dict.fromkeys(("pack", operand.dtype.name, dtype.name)))
    return w.finish(name, f"Copies a k by n matrix into panels of {dtype}, {PANEL_ROWS} columns wide and zero-padded.")


def without_stray_panels(problem: Problem, target: CpuTarget, builder: ProgramBuilder | None) -> Problem:
    """Kernels read panels only as the Bs of x @ w.T. Any others are first copied out, into the workspace."""

    def readable(operand: Operand) -> Operand:
        if not problem.k:
            return operand._replace(in_panels=False)
        is_stray = operand.in_panels and not (operand.role is Role.B and problem.in_panels)
        return _unpacked(operand, problem.batch, target, builder) if is_stray else operand

    return problem.map(readable)


def _unpacked(operand: Operand, batch: tuple[int, ...], target: CpuTarget, builder: ProgramBuilder | None) -> Operand:
    """Each panel is transposed where it lies, which leaves plain rows, padding and all."""
    axis, batch = operand.contiguous_axis, operand.distinct_batch(batch)
    length = operand.strides[ROWS if axis == COLUMNS else COLUMNS]
    size, pitch = operand.reach(batch)[1], length // PANEL_ROWS
    base = (builder or ProgramBuilder(())).temporary(size)
    if builder and size:
        lines, blocks = pitch // panels.word_length(operand.dtype), size // (length * operand.dtype.size)
        arguments: dict[str, LaunchArgument] = {"source": operand.base._replace(reach=(0, size)), "copy": base}
        threads = min(blocks, costs.useful_threads(size * costs.MEMORY_CYCLES_PER_BYTE, target))
        kernel = _unpack_kernel(panels.word_type(operand.dtype), target)
        builder.launch(kernel, blocks, arguments | {"lines": lines}, workers=threads, assists=True)
    return operand._replace(strides=(pitch, 1) if axis == COLUMNS else (1, pitch), base=base, in_panels=False)


@lru_cache(KERNELS_KEPT)
def _unpack_kernel(word: DType, target: CpuTarget) -> Kernel:
    w, lanes = KernelWriter(target), target.vector_bytes // word.size
    lines = w.scalar("lines", I64)
    first = w.let("first", w.block_id * lines * PANEL_ROWS)
    source = View(w, w.buffer("source", word), (PANEL_ROWS, 1), first)
    copy = View(w, w.buffer("copy", word, writable=True), (lines, 1), first)
    with w.loop("row", 0, PANEL_ROWS, lanes) as row, w.loop("line", 0, lines, lanes) as line:
        here, there = source.at(line, row), copy.at(row, line)
        for place, words in enumerate(transpose(w, [here.read(each, 0, lanes) for each in range(lanes)])):
            there.write(place, 0, words)
    return w.finish(f"unpack_{word}", "Each block copies one panel out as plain rows.")
