"""Stacks of tiny matrices, and tall times tiny. A whole B is held in registers, and nothing is packed.

The kernel is specialised on N and K. It unrolls both, and its vectors are exactly N wide, so it needs no masks.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Self

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, constant
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation
from tilewright.schedules.cpu import costs
from tilewright.schedules.cpu.costs import Tasks
from tilewright.schedules.cpu.lines import in_groups, launch_lines, own_lines, share_lines
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output

LARGEST = 16
"""Of N and K."""
_STRIP_ROWS = 4
_MATRIX_CYCLES, _DIVISION_CYCLES = 14, 15
_SPECIALISING_CYCLES = 30_000
"""Each N and K is one more kernel to compile, which only a clear gain repays."""


@dataclass(frozen=True)
class Tiny(Schedule[CpuTarget]):
    family: ClassVar[str] = "tiny"

    swapped: bool = False
    """Whether it computes the transpose, and so holds A."""

    @classmethod
    def configs(cls, problem: Problem, target: CpuTarget) -> Iterator[Self]:
        yield from (cls(False), cls(True))

    def why_invalid(self, problem: Problem, target: CpuTarget) -> str | None:
        if max(problem.m if self.swapped else problem.n, problem.k) > LARGEST:
            return f"it needs K, and M or N, to be at most {LARGEST}"
        return costs.why_too_many(self._tasks(problem, target))

    def summation(self, problem: Problem, target: CpuTarget) -> Summation:
        return Summation(accumulator_type(problem.acc))

    def cost(self, problem: Problem, target: CpuTarget) -> float:
        return (_SPECIALISING_CYCLES + self._tasks(problem, target).cycles) / costs.CYCLES_PER_SECOND

    def build(self, builder: ProgramBuilder, problem: Problem, target: CpuTarget) -> None:
        tasks, problem = self._tasks(problem.largest, target), self._oriented(problem)
        kernel = _kernel(operator.index(problem.n), problem.k, problem.unaligned_signature, target)
        launch_lines(builder, kernel, problem, target, "m", _STRIP_ROWS, tasks)

    def _oriented(self, problem: Problem) -> Problem:
        return problem.transposed if self.swapped else problem

    def _tasks(self, problem: Problem, target: CpuTarget) -> Tasks:
        problem, lanes = self._oriented(problem), target.vector_bytes // accumulator_type(problem.acc).size
        n, k, vectors = problem.n, problem.k, ceil_div(problem.n, lanes)
        # A vector that is not whole moves in pieces, each a power of two.
        pieces = {COLUMNS: n // lanes + (n % lanes).bit_count(), ROWS: n, None: n}
        finish = (1 + problem.epilogue.work) * vectors + sum(pieces[each.contiguous_axis] for each in problem.outputs)
        row = problem.products * k * max(vectors, 1.5) / 2 + finish
        matrix = _MATRIX_CYCLES + _DIVISION_CYCLES * max(0, len(problem.batch) - 1)
        matrix += sum(k * pieces[b.contiguous_axis] for b in problem.b)
        cycles = costs.overlapped(problem.batches * (matrix + problem.m * row), costs.stream_cycles(problem))
        return share_lines(problem.batches * problem.m, _STRIP_ROWS, cycles, target)


@lru_cache(KERNELS_KEPT)
def _kernel(n: int, k: int, signature: Signature, target: CpuTarget) -> Kernel:
    w = KernelWriter(target)
    gemm = Gemm(w, signature, I64)
    row_vectors = signature.products * ceil_div(n * gemm.acc.size, target.vector_bytes)
    strip = max(1, min(_STRIP_ROWS, target.vector_registers // 2 // row_vectors))
    with own_lines(gemm, gemm.m) as (batch, first, end):
        bs = [b.inside(ROWS, COLUMNS) for b in gemm.bs(batch)]
        # A B that overflows the registers is held on the stack, unless it can be read as cheaply where it is.
        is_held = k * row_vectors < target.vector_registers or not all(map(_is_plain, bs))
        held = [_rows(b, k, n) for b in bs] if is_held else None
        output = Output.open(gemm, batch).inside(ROWS, COLUMNS)
        for row, rows in in_groups(w, first, end, strip):
            lefts = [gemm.input(a, batch).inside(ROWS, COLUMNS).at(row, 0) for a in signature.a]
            rights = held or [_rows(b, k, n) for b in bs]
            output.at(row, 0).finish([_multiply(a, b, rows, n) for a in lefts for b in rights])
    method = f"N is {n} and K is {k}. Each block makes lines_each rows, counted on through the batch."
    return w.finish(gemm.name("tiny", f"{n}x{k}"), gemm.summary(method))


def _is_plain(b: Input) -> bool:
    return b.is_contiguous(COLUMNS) and not b.needs_decoding


def _rows(matrix: Input, count: int, width: int) -> list[Value]:
    return [matrix.decode(matrix.w.let("raw", matrix.read(row, 0, width))) for row in range(count)]


def _multiply(a: Input, b: list[Value], rows: int, n: int) -> Tile:
    w, k = a.w, len(b)
    totals = [constant(0, a.compute, n)] * rows
    # Decoding is cheapest in vectors, and a broadcast straight from memory.
    decoded = _rows(a, rows, k) if a.needs_decoding and k else None
    for p, right in enumerate(b):
        for row in range(rows):
            left = decoded[row][p] if decoded else a.read(row, p)
            totals[row] = w.let("acc", w.multiply_add(left, right, totals[row]))
    return Tile(Layout.spread((rows, n), (1, 1), n), tuple(totals))
