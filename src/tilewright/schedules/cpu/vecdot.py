"""Dot products: one, a stack of them, or one for each row of a matrix. Both operands are read in place.

Lanes run along K. Several dots are taken side by side, and folded into one vector with a lane for each.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import add
from typing import ClassVar, Self

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64, DType
from tilewright.compiler.isa.cpu import RETURN_IF_INTERRUPTED
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, most
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, fold
from tilewright.compiler.writer.values import Value, constant, minimum
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT, Schedule
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.lines import in_groups, launch_lines, own_lines, share_lines
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output

_DOTS = (1, 4)
_STREAMS = 4
"""Of each operand. A lone dot is read in so many parts at once, which hides the latency of memory and of additions."""
_SHORTEST_STREAM_BYTES, _SHORT_STREAM_SLOWING = 8192, 1.5
"""A shorter part ends before the processor has learnt to fetch ahead of it."""
_CHUNK_DEPTH = 64_000
"""So much of K is summed apart. Added straight to a large total, products would lose their low bits."""
_GROUP_CYCLES, _MATRIX_CYCLES = 30, 15


@dataclass(frozen=True)
class Vecdot(Schedule[CpuTarget]):
    family: ClassVar[str] = "vecdot"

    dots: int
    """How many are taken side by side."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        is_strided = not all(each.is_k_major for each in problem.a + problem.b)
        return map(cls, _DOTS[:1] if is_strided else _DOTS)

    def split_counts(self, problem: Problem, target: CpuTarget, tuning: bool) -> Iterable[int]:
        return costs.split_counts(problem, target) if self.dots == 1 else ()

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if self.dots not in _DOTS:
            return f"dots must be one of {_DOTS}"
        if min(problem.m, problem.n) > 1:
            return "it needs M or N to be 1"
        return costs.why_too_many(self._tasks(problem, target))

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return self._tasks(problem, target).cycles / costs.CYCLES_PER_SECOND

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        tasks, (problem, a_pitches) = self._tasks(problem.largest, target), _as_one_row(problem)
        kernel = _kernel(self.dots, any(a_pitches.values()), problem.unaligned_signature, target)
        launch_lines(builder, kernel, problem, target, "n", self.dots, tasks, **a_pitches)

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        memory, acc = costs.stream_cycles(problem), accumulator_type(problem.acc)
        lanes = target.vector_bytes // acc.size
        if self.dots < _STREAMS and problem.k * acc.size < _STREAMS * _SHORTEST_STREAM_BYTES:
            memory *= _SHORT_STREAM_SLOWING
        vector = sum(_load_cycles(each, lanes, acc) for each in problem.a + problem.b)
        problem, _ = _as_one_row(problem)
        group = _GROUP_CYCLES + problem.epilogue.work + self.dots * (1 + ceil_div(problem.k, lanes) * vector)
        arithmetic = problem.batches * (_MATRIX_CYCLES + ceil_div(problem.n, self.dots) * group)
        return share_lines(problem.batches * problem.n, self.dots, costs.overlapped(arithmetic, memory), target)


def _load_cycles(matrix: Operand, lanes: int, acc: DType) -> float:
    """For a vector along K, and to decode it."""
    load = 0.5 if matrix.is_k_major else lanes * (0.5 + costs.element_cycles(matrix, matrix.role.k_axis) / 2)
    return load + (matrix.dtype is not acc)


def _as_one_row(problem: Problem) -> tuple[Problem, dict[str, int]]:
    """With the dots along N, and how far each A moves from one to the next. Those of a stack have an A each."""
    problem = problem.transposed if most(problem.m) > 1 else problem
    if most(problem.n) > 1 or not problem.batch or problem.reduced:
        return problem, {}

    def unstacked(operand: Operand) -> Operand:
        *outer, pitch = operand.batch_strides
        if operand.role is not Role.A:
            rows, row_stride = operand.shape[ROWS], operand.strides[ROWS] if operand.role is Role.B else 0
            operand = operand._replace(shape=(rows, problem.batch[-1]), strides=(row_stride, pitch))
        return operand._replace(batch_strides=tuple(outer))

    pitches = {f"{a.name}_pitch": a.batch_strides[-1] for a in problem.a}
    return replace(problem.map(unstacked), batch=problem.batch[:-1]), pitches


@lru_cache(KERNELS_KEPT)
def _kernel(dots: int, a_moves: bool, signature: Signature, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    gemm = Gemm(w, signature, I64)
    lanes = target.vector_bytes // gemm.acc.size
    pitches = [w.scalar(f"{a.name}_pitch", I64) if a_moves else 0 for a in signature.a]
    with own_lines(gemm, gemm.n) as (batch, first, end):
        # Each dot is of a row of an x with that row of a y.
        xs = [gemm.input(a, batch).inside(ROWS) for a in signature.a]
        xs = [replace(x, strides=(pitch, x.strides[COLUMNS])) for x, pitch in zip(xs, pitches, strict=True)]
        ys = [b.transposed.inside(ROWS) for b in gemm.bs(batch)]
        output = Output.open(gemm, batch).inside(ROWS, COLUMNS)
        for column, count in in_groups(w, first, end, dots):
            totals = [_dots(gemm, x.at(column, 0), y.at(column, 0), count, lanes) for x in xs for y in ys]
            output.at(0, column).finish([Tile(Layout((), (), count), (total,)) for total in totals])
    method = f"Each block takes lines_each dot products, {dots} at a time."
    return w.finish(gemm.name("vecdot", str(dots)), gemm.summary(method))


def _dots(gemm: Gemm, x: Input, y: Input, count: int, lanes: int) -> Value:
    """Of the first `count` rows of `x` with those of `y`, a lane for each."""
    w, total = gemm.w, gemm.w.variable("total", constant(0, gemm.acc, count))
    parts = _STREAMS // count if x.is_contiguous(COLUMNS) and y.is_contiguous(COLUMNS) else 1

    def add_products(accumulators: list[Value], p: Value, *unchecked: int) -> None:
        for row, acc in enumerate(accumulators):
            left, right = (each.decode(w.let("raw", each.inside(*unchecked).read(row, p, lanes))) for each in (x, y))
            w.assign(acc, w.multiply_add(left, right, acc))

    with w.loop("chunk", 0, gemm.k, _CHUNK_DEPTH) as chunk:
        with w.when(chunk > 0):
            w.call(RETURN_IF_INTERRUPTED)
        depth = w.let("depth", minimum(gemm.k - chunk, _CHUNK_DEPTH))
        part_depth = w.let("part_depth", depth // parts & -lanes)
        by_part = [[w.variable("acc", constant(0, gemm.acc, lanes)) for _ in range(count)] for _ in range(parts)]
        with w.loop("p", chunk, chunk + part_depth, lanes) as p:
            for part, accumulators in enumerate(by_part):
                add_products(accumulators, p + part * part_depth, COLUMNS)
        with w.loop("p", chunk + parts * part_depth, chunk + depth, lanes) as p:
            add_products(by_part[0], p)
        w.assign(total, total + fold(w, [w.let("dot", reduce(add, each)) for each in zip(*by_part, strict=True)]))
    return total
