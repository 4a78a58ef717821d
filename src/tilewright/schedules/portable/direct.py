"""The kernel for mobile GPUs, whose shared memory is only their cache: each thread reads for itself."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Literal, Self

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, minimum
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation, why_not_sizes
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.portable.costs import launch_seconds
from tilewright.schedules.portable.patch import Patch, widest_run
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import TileScheduler, num_tiles

_LARGEST = 16


@dataclass(frozen=True, kw_only=True)
class Direct(Schedule[GpuTarget]):
    """The GPU kernel with no shared memory.

    Attributes:
        m0, n0, k0: A thread's tile, and its step along K: each at most 16, and clamped to the problem.
        threads_m, threads_n: The threads of a block.
        edges: "partial" masks the stores of a tile that an edge cuts. "overlap" moves that tile back
            inside, so that some results are made twice; where the product might be in place, that
            would be wrong, and stores are partial after all.
    """

    family: ClassVar[str] = "direct"

    m0: int = 4
    n0: int = 4
    k0: int = 4
    threads_m: int = 8
    threads_n: int = 8
    edges: Literal["partial", "overlap"] = "partial"

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        yield cls(edges="overlap")
        if target.device_class == "cpu" and min(problem.m, problem.n) >= 128:
            yield cls(m0=8, n0=8, edges="overlap")

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if reason := why_not_sizes(self, "m0", "n0", "k0", "threads_m", "threads_n"):
            return reason
        if max(self.m0, self.n0, self.k0) > _LARGEST or self.edges not in ("partial", "overlap"):
            return f'm0, n0 and k0 must be at most {_LARGEST}, and edges "partial" or "overlap"'
        if (threads := self.threads_m * self.threads_n) > target.max_threads:
            return f"it needs {threads} threads in a block, and the device allows {target.max_threads}"
        return None

    @property
    def _tile(self) -> tuple[int, int]:
        return self.m0 * self.threads_m, self.n0 * self.threads_n

    def summation(self, problem: Problem, target: GpuTarget) -> Summation:
        return Summation(accumulator_type(problem.acc))

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        columns, load = self.n0 * problem.products, 1 if target.device_class in ("mobile", "cpu") else 6
        instructions = (problem.k + 2 * self.k0) * (self.m0 * columns + load * (self.m0 + columns))
        blocks, threads = num_tiles(problem, *self._tile), self.threads_m * self.threads_n
        round_trips = 1 + problem.k / self.k0 / (4 if target.device_class == "mobile" else 1)
        return launch_seconds(problem, target, blocks, threads, instructions, round_trips)

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        fitted = replace(
            self,
            m0=int(min(self.m0, problem.m)),
            n0=int(min(self.n0, problem.n)),
            k0=min(self.k0, max(problem.k, 1)),
            edges=self.edges if problem.may_overlap("m", "n") else "partial",
        )
        kernel = _kernel(fitted, problem.signature, target)
        for piece, arguments in launches(builder, problem, target, Cell(fitted.m0, fitted.n0)):
            arguments |= list_group_tiles(builder, piece, target, fitted._tile)
            layers = 1 if piece.grouped_axis == "m" else piece.batches
            builder.launch(kernel, num_tiles(piece, *fitted._tile) // layers, arguments, layers=layers)


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Direct, signature: Signature, target: GpuTarget) -> Kernel:
    w = KernelWriter(target, schedule.threads_m * schedule.threads_n)
    gemm = Gemm(w, signature, I32)
    m0, n0, k0, overlap = schedule.m0, schedule.n0, schedule.k0, schedule.edges == "overlap"
    row_run, run = widest_run(m0, gemm.acc), widest_run(n0, gemm.acc)
    layout = Layout.spread((m0, n0), (1, 1), run)

    work = TileScheduler.of(gemm, *schedule._tile).own_tile(matrix=w.block_ids[2])
    row = w.let("own_row", work.row + w.thread_id // schedule.threads_n * m0)
    column = w.let("own_column", work.column + w.thread_id % schedule.threads_n * n0)

    with w.when((row < gemm.extent("m", work.batch)) & (column < gemm.n)):
        a, bs = gemm.a(work.batch).transposed, gemm.bs(work.batch)
        if overlap:
            w.comment("A tile that an edge cuts moves back inside.")
            row, column = w.let("top", minimum(row, gemm.m - m0)), w.let("left", minimum(column, gemm.n - n0))
            a, bs = a.inside(COLUMNS), [b.inside(COLUMNS) for b in bs]
        accumulators = [gemm.accumulators(layout) for _ in bs]

        def add_products(first_k: Value | int, last_k: Value, depth: int) -> None:
            def patches(source: Input, first: Value, extent: int, width: int) -> dict[int, Patch]:
                return {at: Patch(source, 0, first + at, depth, width) for at in range(0, extent, width)}

            def fetch(group: dict[int, Patch]) -> dict[int, list[Value]]:
                return {at: list(map(each.source.decode, each.fetch(k, checked=False))) for at, each in group.items()}

            a_patches, b_patches = patches(a, row, m0, row_run), [patches(b, column, n0, run) for b in bs]
            with w.loop("step_k", first_k, last_k, depth) as k:
                lefts = fetch(a_patches)
                for rights, tile in zip(map(fetch, b_patches), accumulators, strict=True):
                    for step in range(depth):
                        for i, j, total in tile.items():
                            left = lefts[i - i % row_run][step][i % row_run]
                            w.assign(total, w.multiply_add(left, rights[j][step], total))

        whole = w.let("whole_k", work.k_length // k0 * k0)
        add_products(0, whole, k0)
        if k0 > 1:
            w.comment("What the steps leave over of K.")
            add_products(whole, work.k_length, 1)

        w.comment("Apply the epilogue, and store.")
        output = Output.open(gemm, work.batch)
        (output.inside(ROWS, COLUMNS) if overlap else output).at(row, column).finish_each(accumulators)

    method = f"Each thread makes {m0}x{n0} results in steps of {k0} along k. The grid's third axis is the batch."
    shape = f"{m0}x{n0}x{k0}_overlap" if overlap else f"{m0}x{n0}x{k0}"
    return w.finish(gemm.name("direct", shape), gemm.summary(method))
