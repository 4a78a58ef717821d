"""Shuffles and reductions between threads: by the warp's own instruction where it reaches, or through shared memory.

The whole warp must call them, and the whole block wherever they take shared memory.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

from tilewright.compiler.ir.types import BOOL, F32, U32, U64, UNSIGNED
from tilewright.compiler.isa import amd, ampere
from tilewright.compiler.layout import COLUMNS, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, join, select

Combine: TypeAlias = Callable[[Value, Value], Value]

WARP = 32
"""The lanes that `shuffle` reaches on every target. On CDNA that is half a wavefront."""
_MAX_READS = 16
"""Of shared memory, by each thread, in one round of a reduction."""


def shuffle_xor(w: KernelWriter, value: Value, distance: int) -> Value:
    """The scalar that thread `thread_id ^ distance` gives."""

    def move(word: Value) -> list[Value]:
        if not _warp_reaches(w, distance):
            return _through_shared(w, word, [w.thread_id ^ distance])
        if _is_amd(w):
            return [_permute(w, word, w.thread_id ^ distance)]
        return [w.result("shuffled", ampere.shuffle_xor(word.dtype, distance), word)]

    return _in_words(w, value, move)[0]


def shuffle(w: KernelWriter, value: Value, lane: Value) -> Value:
    """The scalar that another thread of the same 32 gives. Only the five low bits of `lane` count."""

    def move(word: Value) -> list[Value]:
        thread = w.thread_id & -WARP | lane & WARP - 1
        if not _warp_reaches(w, WARP - 1):
            return _through_shared(w, word, [thread])
        if _is_amd(w):
            return [_permute(w, word, thread)]
        return [w.result("shuffled", ampere.SHUFFLE_INDEXED, word.bitcast(F32), lane.cast(U32)).bitcast(word.dtype)]

    return _in_words(w, value, move)[0]


def transpose_between_threads(w: KernelWriter, values: Sequence[Value], distances: Sequence[int]) -> list[Value]:
    """Of the threads whose numbers differ only in the bits `distances`, the i-th gets the i-th value of each."""
    values = list(values)
    for bit, distance in enumerate(distances):
        block, is_upper = 1 << bit, w.let("is_upper", (w.thread_id & distance).differs(0))
        for low in (at for at in range(len(values)) if not at & block):
            first, second = values[low], values[low + block]
            received = shuffle_xor(w, select(is_upper, first, second), distance)
            values[low] = w.let("traded", select(is_upper, received, first))
            values[low + block] = w.let("traded", select(is_upper, second, received))
    return values


def reduce_tile(w: KernelWriter, tile: Tile, axis: int, combine: Combine, threads: Layout) -> Tile:
    """Reduces along an axis: in registers first, and then between the threads that `threads` lays along it."""

    def fold(values: Sequence[Value]) -> Value:
        return reduce(lambda x, y: w.let("reduced", combine(x, y)), values)

    def between_threads(total: Value) -> Value:
        for apart, count in threads.threads_along(axis):
            total = _all_reduce(w, total, combine, apart, count)
        return total

    lines: dict[int, list[Value]] = {}
    for offset, register in zip(tile.layout.offsets, tile.registers, strict=True):
        lines.setdefault(offset[1 - axis], []).append(register)
    layout, registers = tile.layout.collapsed([axis]), []
    for offset in layout.offsets:
        total = fold(lines[offset[1 - axis]])
        lanes = [total[lane] for lane in range(total.lanes)]
        registers.append(join([between_threads(each) for each in ([fold(lanes)] if axis == COLUMNS else lanes)]))
    return Tile(layout, tuple(registers))


def _all_reduce(w: KernelWriter, value: Value, combine: Combine, apart: int, count: int) -> Value:
    """Combines the scalars of each `count` threads that are `apart`, in a fixed order. All of them get the result."""
    while count % 2 == 0 and apart.bit_count() == 1 and _warp_reaches(w, apart):
        value = w.let("reduced", combine(value, shuffle_xor(w, value, apart)))
        apart, count = 2 * apart, count // 2
    while count > 1:
        factors = [factor for factor in range(2, count + 1) if count % factor == 0]
        group = max((factor for factor in factors if factor <= _MAX_READS), default=factors[0])
        first = w.let("first_thread", w.thread_id - w.thread_id // apart % group * apart)
        value, *others = _gather(w, value, [first + member * apart for member in range(group)])
        value = reduce(lambda x, y: w.let("reduced", combine(x, y)), others, value)
        apart, count = group * apart, count // group
    return value


def _gather(w: KernelWriter, value: Value, threads: Sequence[Value]) -> list[Value]:
    return _in_words(w, value, lambda word: _through_shared(w, word, threads))


def _in_words(w: KernelWriter, value: Value, move: Callable[[Value], list[Value]]) -> list[Value]:
    """`move` takes only scalars of 32 bits."""
    dtype = value.dtype
    if dtype is BOOL:
        return [word.differs(0) for word in move(value.cast(U32))]
    if dtype.size < 4:
        narrow = UNSIGNED[dtype.bits]
        return [word.cast(narrow).bitcast(dtype) for word in move(value.bitcast(narrow).cast(U32))]
    if dtype.size == 4:
        return move(value)
    bits = w.let("bits", value.bitcast(U64))
    halves = zip(move(bits.cast(U32)), move((bits >> 32).cast(U32)), strict=True)
    return [w.let("shuffled", (high.cast(U64) << 32 | low.cast(U64)).bitcast(dtype)) for low, high in halves]


def _through_shared(w: KernelWriter, word: Value, threads: Sequence[Value]) -> list[Value]:
    w.barrier()
    w.store(w.exchange, w.thread_id, word.bitcast(U32))
    w.barrier()
    return [w.load(w.exchange, thread).bitcast(word.dtype) for thread in threads]


def _permute(w: KernelWriter, word: Value, thread: Value) -> Value:
    assert isinstance(w.target, GpuTarget)
    lane = thread & w.target.warp_lanes - 1
    return w.result("shuffled", amd.DS_BPERMUTE, word.bitcast(U32), lane).bitcast(word.dtype)


def _is_amd(w: KernelWriter) -> bool:
    return isinstance(w.target, GpuTarget) and w.target.matrix_cores.startswith("gfx")


def _warp_reaches(w: KernelWriter, distance: int) -> bool:
    target = w.target
    if not isinstance(target, GpuTarget) or not (target.api == "cuda" or target.matrix_cores):
        return False
    return w.threads % target.warp_lanes == 0 and distance < target.warp_lanes
