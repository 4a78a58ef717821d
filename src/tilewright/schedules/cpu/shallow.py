"""Products with a short K, where starting a microkernel and storing its results cost as much as multiplying.

A is read in place, and results go straight from the registers through the epilogue.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, isqrt
from typing import ClassVar, Self, TypeAlias

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Value, constant, maximum, minimum, select
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.arithmetic import Arithmetic, Words
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.cpu.tasks import launch_tasks
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler, num_tiles

DEEPEST = 64
"""Of K. From here on the packed family, which prefetches A and B, is as quick."""
_ROWS = 6
_BLOCK_BYTES = 256 << 10
"""The most of B that a task takes. It stays in L2."""
_MAX_STREAMS, _SMALL_B_BYTES = 8, 16 << 10
"""A B with no more rows, or no more bytes, gains nothing by being packed."""
_EFFICIENCY = 0.93
_TILE_CYCLES, _MASK_CYCLES = 20, 15

_Slivers: TypeAlias = Callable[[Value, Value], Input]
"""Gives B from a column on. It takes the first column that the sliver would have unmoved, and then that column."""


@dataclass(frozen=True)
class Shallow(Schedule[CpuTarget]):
    family: ClassVar[str] = "shallow"

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield cls()

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if problem.k > DEEPEST:
            return f"it needs K to be at most {DEEPEST}"
        return costs.why_too_many(_tasks(problem, target))

    def summation(self, problem: Problem, target: CpuTarget) -> Summation:
        return Summation(accumulator_type(problem.acc))

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return _tasks(problem, target).cycles / costs.CYCLES_PER_SECOND

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        tasks, signature = _tasks(problem.largest, target), problem.unaligned_signature
        rows = costs.evenly(problem.m, tasks.rows, _ROWS)
        kernel = _kernel(_packs_b(problem.largest), _overlaps(problem, target), signature, target)
        launch_tasks(builder, kernel, problem, target, (rows, tasks.columns), tasks.threads)


@lru_cache(16)
def _tasks(problem: Problem, target: CpuTarget) -> Tasks:
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a[0], problem.b[0]
    acc, products, (lanes, width) = accumulator_type(problem.acc), problem.products, _widths(problem.signature, target)
    rate = _EFFICIENCY * Arithmetic.plain(acc, target).rate
    decoding = 0 if a.dtype is acc else 2 * _ROWS * products
    finish = _ROWS * (problem.epilogue.work + (1 if problem.stores_by_rows else 2 * lanes))
    b_pack = costs.PACK_CYCLES[b.contiguous_axis] * k / lanes if _packs_b(problem) else 0

    def tile(vectors: int) -> float:
        step = products * max(costs.LATENCY_CYCLES, _ROWS * vectors / rate) + decoding
        return _TILE_CYCLES + k * step + vectors * finish

    overlaps = _overlaps(problem, target)
    whole, single = tile(width // lanes), tile(1) + (0 if overlaps else _ROWS * _MASK_CYCLES)

    def cycles(rows: int, columns: int) -> float:
        tiles, rest = divmod(columns, width)
        strip = tiles * whole + (whole if overlaps and tiles and rest > width // 2 else ceil_div(rest, lanes) * single)
        b_block = products * (costs.fetch_cycles(b, k, columns) + columns * b_pack)
        stream = costs.fetch_cycles(a, rows, k) + rows * columns * costs.store_cycles(problem)
        stream += rows * costs.cut_row_cycles(problem, columns, target)
        return costs.TASK_CYCLES + b_block + costs.overlapped(ceil_div(rows, _ROWS) * strip, stream)

    threads = costs.useful_threads(problem.batches * cycles(m, n), target)
    widest = _BLOCK_BYTES // (max(1, k) * products * acc.size * width) * width
    # Where there is one task for each thread, it writes to lines that its own cache may hold from the last call.
    options = []
    for across in {max(ceil_div(n, widest), fewest) for fewest in (1, isqrt(threads), threads)}:
        columns = round_up(ceil_div(n, across), width)
        down = threads // gcd(threads, num_tiles(problem, m, columns))
        for rows in {round_up(ceil_div(m, each), _ROWS) for each in (down, max(1, threads // across), 1)}:
            each = cycles(min(rows, m), min(columns, n))
            options.append(Tasks.of(rows, columns, 1, num_tiles(problem, rows, columns), threads, each))
    return min(options)


def _packs_b(problem: Problem) -> bool:
    acc = accumulator_type(problem.acc)
    is_plain = all(b.contiguous_axis == COLUMNS and b.dtype is acc for b in problem.b)
    is_small = problem.k <= _MAX_STREAMS or problem.k * problem.n * acc.size <= _SMALL_B_BYTES
    return not (is_plain and is_small)


def _widths(signature: Signature, target: CpuTarget) -> tuple[int, int]:
    """In columns: of a vector, and of a tile, whose accumulators fill three quarters of the registers."""
    lanes = target.vector_bytes // accumulator_type(signature.acc).size
    return lanes, lanes * target.vector_registers // (8 * signature.products)


def _overlaps(problem: Problem, target: CpuTarget) -> bool:
    """Whether a row's last vector may move back to end at the edge, and so need no mask."""
    return problem.may_overlap("m", "n") and problem.n >= _widths(problem.signature, target)[0]


@lru_cache(KERNELS_KEPT)
def _kernel(packs_b: bool, overlaps: bool, signature: Signature, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    gemm, (lanes, width) = Gemm(w, signature, I64), _widths(signature, target)
    work = TileScheduler(gemm, w.scalar("task_rows", I64), w.scalar("task_columns", I64)).tile(w.block_id)
    left = w.let("left", minimum(work.column, gemm.n - lanes) if overlaps else work.column)
    rows, columns = w.let("rows", work.rows), w.let("columns", work.column + work.columns - left)
    whole = w.let("whole_columns", columns // width * width)
    last, tiled = whole, whole
    if overlaps:
        w.comment("The last sliver ends at the edge. If over half of it is new, it is made as a whole tile too.")
        last = w.let("last_sliver", maximum(columns - width, 0))
        tiled = w.let("tiled", select((columns > width) & (columns - whole > width // 2), columns, whole))
    bs = [b.at(0, left) for b in gemm.bs(work.batch)]
    slivers = [_packed(gemm, b, whole, last, columns > whole, target) if packs_b else _in_place(b) for b in bs]
    a, output = gemm.a(work.batch).at(work.row, 0), Output.open(gemm, work.batch).at(work.row, left)

    with w.loop("top", 0, rows, _ROWS) as top:
        w.comment("Past the edge, take the last row again.")
        own_rows = [w.let("own_row", minimum(top + row, rows - 1)) for row in range(_ROWS)]
        strip = [a.inside(ROWS, COLUMNS).at(row, 0) for row in own_rows]
        below = w.let("below", minimum(top + _ROWS, rows - _ROWS))

        def make_tile(sliver: Value, column: Value, width: int, *unchecked: int) -> None:
            layout = Layout.spread((1, width), (1, 1), lanes)
            products = [_multiply(gemm, strip, b(sliver, column).inside(*unchecked), layout) for b in slivers]
            for row, accumulators in enumerate(zip(*products, strict=True)):
                with nullcontext() if overlaps else w.when(top + row < rows):
                    output.inside(ROWS, *unchecked).at(own_rows[row], column).finish(accumulators)

        with w.loop("sliver", 0, tiled, width) as sliver:
            column = w.let("column", minimum(sliver, last)) if overlaps else sliver
            output.at(below, column).prefetch(_ROWS, width)
            make_tile(sliver, column, width, COLUMNS)
        with w.loop("column", tiled, columns, lanes) as column:
            if overlaps:
                make_tile(whole, w.let("moved_back", minimum(column, columns - lanes)), lanes, COLUMNS)
            else:
                make_tile(whole, column, lanes)
    method = f"Each block makes task_rows by task_columns results, {_ROWS}x{width} at a time, with the whole of k."
    return w.finish(gemm.name("shallow", f"{_ROWS}x{width}"), gemm.summary(method))


def _in_place(b: Input) -> _Slivers:
    return lambda _, column: b.inside(ROWS).at(0, column)


def _packed(gemm: Gemm, b: Input, whole: Value, last: Value, is_ragged: Value, target: CpuTarget) -> _Slivers:
    """Whole slivers up to column `whole`, and if that is not all, one more that starts at column `last`."""
    w, (lanes, width) = gemm.w, _widths(gemm.signature, target)
    w.comment("Pack this block of B as slivers, each one tile wide, which a strip then reads as one stream.")
    memory = View(w, w.shared("packed_b", gemm.acc, _BLOCK_BYTES // gemm.acc.size + DEEPEST * width), (width, 1))
    zero = constant(0, I64)
    with w.loop("part", 0, 1 + is_ragged.cast(I64)) as part:
        first, home, count = (select(part.equals(0), *each) for each in ((zero, last), (zero, whole), (whole, width)))

        def place(row: Value, column: Value) -> View:
            return memory.at((home + column) // width * gemm.k + row, column % width)

        pack(Words(b.at(0, first), 1), place, (gemm.k, count), lanes, width)
    copy = Input.of(memory, gemm.signature.b[0]._replace(dtype=gemm.acc), gemm.acc)
    return lambda sliver, column: copy.at(sliver // width * gemm.k, column - minimum(sliver, last))


def _multiply(gemm: Gemm, strip: list[Input], b: Input, layout: Layout) -> list[Tile]:
    """A row of accumulators for each row of the strip."""
    w, totals = gemm.w, [gemm.accumulators(layout) for _ in strip]
    with w.loop("p", 0, gemm.k) as p:
        rights = [b.decode(w.let("raw", b.read(p, column, layout.run))) for _, column in layout.offsets]
        for a, tile in zip(strip, totals, strict=True):
            left = a.decode(w.let("raw", a.read(0, p)))
            for acc, right in zip(tile.registers, rights, strict=True):
                w.assign(acc, w.multiply_add(left, right, acc))
    return totals
