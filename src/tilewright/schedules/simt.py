"""The register-tiled kernel for a GPU's ordinary cores. It takes every type and every stride."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Self

from tilewright.ir.nodes import Kernel
from tilewright.ir.types import I64, DType
from tilewright.layout import COLUMNS, ROWS, Layout
from tilewright.problem import VECTOR_BYTES, Problem, Signature
from tilewright.program import Launch, Program
from tilewright.schedules.base import KERNELS_KEPT, MOST_BLOCKS, Schedule
from tilewright.schedules.gemm import Gemm, sum_type
from tilewright.schedules.output import Output
from tilewright.target import CudaTarget
from tilewright.writer.convert import convert
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.tiles import Tile, View
from tilewright.writer.values import Index, Value, ceil_div, constant, join

_SIDE = 16
"""A block is a square of threads with this side."""
_BAND = 8


@dataclass(frozen=True)
class Simt(Schedule[CudaTarget]):
    family: ClassVar[str] = "simt"

    tile_m: int
    tile_n: int
    tile_k: int

    @classmethod
    def candidates(cls, problem: Problem, target: CudaTarget) -> Iterator[Self]:
        if sum_type(problem.acc).size == 4:
            yield cls(128, 128 // len(problem.bs), 8)
        yield cls(64, 64, 16)
        yield cls(32, 32, 32)

    def _blocks(self, problem: Problem) -> int:
        return problem.batches * ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)

    def fault(self, problem: Problem, target: CudaTarget) -> str | None:
        if any(size & (size - 1) or size < _SIDE for size in (self.tile_m, self.tile_n, 2 * self.tile_k)):
            return "its tile sizes must be powers of two: M and N at least 16, and K at least 8"
        if min(self.tile_m, self.tile_n) * self.tile_k < _SIDE**2:
            return f"a step of each operand must have at least {_SIDE**2} elements, one for each thread"
        return "it would need too many blocks" if self._blocks(problem) > MOST_BLOCKS else None

    def cost(self, problem: Problem, target: CudaTarget) -> float:
        width, size = self.tile_n * len(problem.bs), sum_type(problem.acc).size
        # For each element of K: 128 multiply-adds a cycle, and the loads that feed them.
        cycles = (self.tile_m * width / 128 + (self.tile_m + width) / 5) * size / 4
        rounds = ceil_div(self._blocks(problem), target.multiprocessors)
        return rounds * (ceil_div(problem.k, self.tile_k) + 2) * self.tile_k * cycles / 1.7e9

    def program(self, problem: Problem, target: CudaTarget) -> Program:
        kernel = _kernel(self, problem.signature(alignment_matters=True), target)
        return Program(problem.slots, (Launch(kernel, self._blocks(problem), problem.arguments()),))


class _Stage:
    """An operand's way through shared memory, where it lies as [K, width] in the type of the sums."""

    def __init__(self, w: KernelWriter, source: View, depth: int, width: int, acc: DType) -> None:
        self.w, self.acc, self.depth = w, acc, depth
        vector = VECTOR_BYTES // acc.size
        pitch = width + vector  # The padding spreads transposing stores over the banks.
        self.shared = View(
            w, w.shared(f"{source.buffer.name}_stages", acc, 2 * depth * pitch), (pitch, 1), vector=vector
        )
        # Neighbouring threads fetch neighbours in memory, whichever axis that is.
        self.along_k = source.is_contiguous(ROWS) and not source.is_contiguous(COLUMNS)
        shape = (width, depth) if self.along_k else (depth, width)
        run = min(source.vector, depth * width // w.threads, shape[COLUMNS])
        across = min(shape[COLUMNS] // run, w.threads)
        self.layout = Layout.spread(shape, (w.threads // across, across), run)
        origin = self.layout.origin(w.thread_id)
        self.origin = origin[::-1] if self.along_k else origin
        self.source = source.at(*self.origin)

    def _oriented(self, view: View) -> View:
        return view.transposed if self.along_k else view

    def fetch(self, k: Index) -> Tile:
        return self._oriented(self.source.at(k, 0)).load(self.layout)

    def put(self, half: Index, fetched: Tile) -> None:
        target = self.shared.at(half * self.depth + self.origin[ROWS], self.origin[COLUMNS])
        self._oriented(target).store(fetched.map(lambda register: convert(self.w, register, self.acc)))

    def fragments(self, half: Value, k: int, first: Value, offsets: list[int], run: int) -> Value:
        return join([self.shared.read(half * self.depth + k, first + offset, run) for offset in offsets])


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Simt, signature: Signature, target: CudaTarget) -> Kernel:
    w = KernelWriter(target, threads=_SIDE**2)
    gemm = Gemm(w, signature, I64)
    tile_m, tile_n, tile_k = schedule.tile_m, schedule.tile_n, schedule.tile_k
    row_run, run = (min(VECTOR_BYTES // gemm.acc.size, extent // _SIDE) for extent in (tile_m, tile_n))
    layout = Layout.spread((tile_m, tile_n), (_SIDE, _SIDE), run, row_run)
    strip = Layout.spread((1, tile_n), (1, _SIDE), run)
    rows, columns = (sorted({offset[axis] for offset in layout.offsets}) for axis in (ROWS, COLUMNS))

    batch, row, column = gemm.locate(w.block_id, tile_m, tile_n, _BAND)
    own_row, own_column = (
        w.let(*each) for each in zip(("own_row", "own_column"), layout.origin(w.thread_id), strict=True)
    )
    a = _Stage(w, gemm.a(batch).transposed.at(0, row), tile_k, tile_m, gemm.acc)
    bs = [_Stage(w, b.at(0, column), tile_k, tile_n, gemm.acc) for b in gemm.bs(batch)]
    zeros = constant(0, gemm.acc, tile_n // _SIDE)
    sums = [[w.variable("sums", zeros) for _ in rows] for _ in bs]

    w.comment("Stage the first step.")
    for stage in (a, *bs):
        stage.put(0, stage.fetch(0))
    half = w.variable("half", constant(0, own_row.dtype))
    with w.loop("step_k", 0, gemm.k, tile_k) as k:
        w.barrier()
        w.comment("Fetch the next step into registers, to arrive while this one is multiplied.")
        fetched = [stage.fetch(k + tile_k) for stage in (a, *bs)]
        for inner in range(tile_k):
            w.comment(f"Outer product {inner}.")
            left = w.let("left", a.fragments(half, inner, own_row, rows[::row_run], row_run))
            for b, totals in zip(bs, sums, strict=True):
                right = w.let("right", b.fragments(half, inner, own_column, columns, run))
                for place, total in enumerate(totals):
                    w.assign(total, w.multiply_add(left[place], right, total))
        w.comment("Stage the next step in the other half, which all threads had left by the barrier.")
        w.assign(half, half ^ 1)
        for stage, tile in zip((a, *bs), fetched, strict=True):
            stage.put(half, tile)

    w.comment("Finish this thread's rows.")
    output = Output.open(gemm, batch).at(row + own_row, column + own_column)
    for place, offset in enumerate(rows):
        output.at(offset, 0).finish([Tile.split(strip, totals[place]) for totals in sums])

    method = (
        f"Each block makes one {tile_m}x{tile_n} tile, stepping through k by {tile_k} in double-buffered shared "
        f"memory. Each thread keeps {len(rows)}x{tile_n // _SIDE} sums in registers."
    )
    return w.finish(gemm.name("simt", f"{tile_m}x{tile_n}x{tile_k}"), gemm.summary(method))
