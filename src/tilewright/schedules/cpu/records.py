"""A, rewritten once for the kernels that multiply quantised weights: [matrix, strip, group of K, row] of records.

Those kernels then have no edge to check but the result's, and do not depend on A's type or strides.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import ClassVar

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, I32, I64, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, round_up
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant
from tilewright.gemm.operand import OperandType, stack_strides
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.gemm.quantised.format import CHUNK, HALF, QUAD_KS, QUADS
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu import costs
from tilewright.schedules.gemm import Gemm, open_input, operand_view
from tilewright.schedules.input import Input
from tilewright.schedules.tile_scheduler import WorkTile, batch_indices

STORED_ORDER = [half * HALF + 2 * quad + k for quad in QUADS for half in range(2) for k in QUAD_KS]
"""That in which a chunk's codes come out of their words."""
_CHUNK_CYCLES = 30


@dataclass(frozen=True)
class Records:
    """The plainest kind: a chunk of a row in f32."""

    target: CpuTarget

    compute: ClassVar[DType] = F32

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // F32.size

    @property
    def depth(self) -> int:
        """The elements of K in a record."""
        return CHUNK

    @property
    def record_words(self) -> int:
        return self.depth

    def write_record(self, record: View, chunks: list[Value]) -> None:
        """From a row's values in f32, a chunk to a vector."""
        for number, chunk in enumerate(chunks):
            record.write(0, number * CHUNK, chunk[STORED_ORDER].bitcast(I32))

    def view(self, w: KernelWriter, batch: list[Value]) -> View:
        """One matrix's, a record to a row."""
        start = sum(index * w.scalar(f"records_batch{axis}_stride", I64) for axis, index in enumerate(batch))
        return View(w, w.buffer("records", I32), (self.record_words, 1), start)

    def row_words(self, k: int) -> int:
        return ceil_div(k, self.depth) * self.record_words

    def launch(self, builder: ProgramBuilder, problem: Problem, rows: int) -> dict[str, LaunchArgument]:
        """Writes them in strips of `rows`. Gives the arguments that `view` needs."""
        (a,), strips = problem.a, ceil_div(problem.m, rows)
        batch, matrix_words = a.distinct_batch(problem.batch), rows * self.row_words(problem.k) * strips
        records, blocks = builder.temporary(prod(batch) * I32.size * matrix_words), prod(batch) * strips
        arguments = {"m": problem.m, "k": problem.k, "records": records, **batch_arguments(batch), **a.arguments(batch)}
        row_ids = problem.row_ids
        arguments |= row_ids.arguments(batch) if row_ids else {}
        workers = derive(min, costs.useful_threads(_work_cycles(problem.largest, rows), self.target), blocks)
        kernel = _kernel(rows, self, a.type._replace(vector=1), row_ids and row_ids.type, len(batch))
        builder.launch(kernel, blocks, arguments, workers=workers, assists=True)
        strides = stack_strides(batch, matrix_words)
        return {"records": records, **{f"records_batch{axis}_stride": each for axis, each in enumerate(strides)}}

    def cycles(self, problem: Problem, rows: int) -> float:
        threads = costs.useful_threads(work := _work_cycles(problem, rows), self.target)
        return costs.launch_cycles(threads) / 2 + work / threads


def rows_before(gemm: Gemm, work: WorkTile, rows: int) -> Index:
    """Those of a task's first strip that belong to an earlier group. They are multiplied too, but not stored."""
    return gemm.w.let("rows_before", work.row % rows) if gemm.signature.grouped_axis else 0


def _work_cycles(problem: Problem, rows: int) -> float:
    matrices = prod(problem.a[0].distinct_batch(problem.batch))
    return matrices * round_up(problem.m, rows) * problem.k / CHUNK * _CHUNK_CYCLES


@lru_cache(KERNELS_KEPT)
def _kernel(rows: int, kind: Records, operand: OperandType, row_ids: OperandType | None, batch_rank: int) -> Kernel:
    w = KernelWriter(kind.target)
    m, k = w.scalar("m", I64), w.scalar("k", I64)
    strips, groups = w.let("strips", ceil_div(m, rows)), w.let("groups", ceil_div(k, kind.depth))
    strip = w.block_id.cast(I64)
    view = operand_view(w, operand, batch_indices(w, strip // strips, batch_rank), (m, k))
    a = open_input(view, operand, F32, row_ids, m)
    records = View(w, w.buffer("records", I32, writable=True), (kind.record_words, 1)).at(strip * groups * rows, 0)
    with w.loop("row", 0, rows) as row, w.loop("group", 0, groups) as group:
        own_row = w.let("own_row", strip % strips * rows + row)
        here = a.at(own_row, group * kind.depth)
        chunks = [w.variable("chunk", constant(0, F32, CHUNK)) for _ in range(0, kind.depth, CHUNK)]

        def read(source: Input) -> None:
            for number, chunk in enumerate(chunks):
                w.assign(chunk, source.decode(w.let("raw", source.read(0, number * CHUNK, CHUNK))))

        with w.when((own_row < m) & ((group + 1) * kind.depth <= k)):
            read(here.inside(ROWS, COLUMNS))
        with w.otherwise():
            read(here)
        kind.write_record(records.at(group * rows + row, 0), chunks)
    summary = f"Rewrites a strip of {rows} rows of a as records of {kind.depth} elements, with zeros past its edges."
    return w.finish(f"records_{operand.dtype}_{kind.compute}_{rows}x{kind.depth}", summary)
