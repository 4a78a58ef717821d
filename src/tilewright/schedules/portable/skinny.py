"""A few vectors times a matrix on a GPU. Memory is the limit, so threads split K to keep many loads in flight."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import ClassVar, Self, TypeAlias

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32
from tilewright.compiler.layout import ROWS, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, most
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value, constant
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS, QUAD_KS, QUADS
from tilewright.schedules.base import KERNELS_KEPT, Schedule, splits_to_fill
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.output import Output
from tilewright.schedules.portable.costs import RESIDENT_THREADS, copies_that_fit, decode_instructions, launch_seconds
from tilewright.schedules.portable.patch import MAX_LANES, Patch, widest_run
from tilewright.schedules.portable.quantised import QuantisedStrip, clamped_columns, open_quantised
from tilewright.schedules.quantised.input import allocate_levels
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import TileScheduler, num_tiles

_Accumulators: TypeAlias = list[list[Value]]
"""For each B, a vector of columns for each row."""
_LIGHT_ACCUMULATORS, _LIGHT_LINES = 2, 12
"""A thread with no more vectors than these, of sums and of codes in flight, fits 128 registers."""
_DECODING_ISSUE_SHARE = 0.7
"""Of the cycles that the costs count, in how many an H100 issues an instruction of the quantised loop."""


@dataclass(frozen=True)
class Skinny(Schedule[GpuTarget]):
    family: ClassVar[str] = "skinny"

    rows: int
    """How many vectors share each pass over the matrix."""
    columns: int = 16
    """A block's share of the matrix."""
    threads: int = 256
    loads: int = 8
    """How many loads of the matrix a thread starts before it uses the first. If it is quantised, of quads."""

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        threads = min(target.max_threads, 32 if target.device_class == "cpu" else 256)
        if problem.quantisation and target.device_class == "cpu":
            yield from (cls(rows, 8, threads, loads=1) for rows in (1, 2, 4))
        elif problem.quantisation:
            # A whole panel's loads fill their cache lines. Half a panel makes more blocks of a small N.
            heights = [rows for rows in (1, 2, 4, 8) if rows < 2 * most(problem.m)]
            for rows, columns in product(heights, (PANEL_ROWS, PANEL_ROWS // 2)):
                large, small = (cls(rows, columns, min(threads, size), len(QUADS)) for size in (256, 128))
                has_work = problem.k >= large._quantised_step
                fitting = (large, small) if has_work else (small, large)
                yield next((each for each in fitting if each.why_invalid(problem, target) is None), small)
        else:
            columns = 8 if problem.widened.b[0].contiguous_axis == ROWS else 16
            loads = 2 if target.device_class == "cpu" else 8
            yield from (cls(rows, columns, threads, max(2, loads // rows)) for rows in (1, 4))

    @classmethod
    def tuning_configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if problem.quantisation and target.device_class != "cpu":
            for each in cls.configs(problem, target):
                yield replace(each, threads=each.threads // 2)
                if each.rows == 1:
                    yield replace(each, loads=2 * each.loads)

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if self.columns % MAX_LANES or self.threads % self.columns or self.threads < self.rows * self.columns:
            return "columns must be a multiple of 4, and threads a multiple of columns with one for each result"
        w = KernelWriter(target)
        if problem.quantisation:
            if self.strip_depth >= CHUNK and self._quantised_step % problem.quantisation.block_depth:
                return "its threads must together take whole blocks of the quantised weights"
            allocate_levels(w, problem.quantisation)
        _allocate_partials(w, self, _widened(problem).signature)
        return "its partial sums do not fit the shared memory" if w.shared_bytes > target.shared_bytes else None

    @property
    def strip_depth(self) -> int:
        """How many quantised weights of a column a thread takes at once. Short of a chunk, it loops over quads."""
        return self.loads // len(QUADS) * CHUNK or HALF

    @property
    def _quantised_step(self) -> int:
        return self.threads * MAX_LANES // self.columns * self.strip_depth

    def _blocks(self, problem: Problem) -> int:
        return num_tiles(_widened(problem), self.rows, self.columns)

    def split_counts(self, problem: Problem, target: GpuTarget, tuning: bool) -> Iterable[int]:
        return splits_to_fill(problem.k, copies_that_fit(target, self._blocks(problem), self.threads))

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        problem = _widened(problem)
        elements = problem.k * self.columns * problem.products
        a, b = problem.signature.a[0], problem.signature.b[0]
        if quantisation := problem.quantisation:
            steps: float = ceil_div(problem.k, self._quantised_step)
            share = steps * self.strip_depth * MAX_LANES * problem.products
            # The fewer threads share a load of A, the more cache lines a warp's load touches.
            loading = 1 if target.device_class == "cpu" else 1 + PANEL_ROWS / self.columns
            per_row = 1 + (loading + a.format.decode_instructions) / MAX_LANES
            per_element = self.rows * per_row + decode_instructions(quantisation, self.strip_depth)
            per_element /= 1 if target.device_class == "cpu" else _DECODING_ISSUE_SHARE
            streamed = elements * quantisation.bits / 8
        else:
            share, size = elements / self.threads, accumulator_type(problem.acc).size
            decoding = b.format.decode_instructions + self.rows * a.format.decode_instructions
            per_element = (1 + 2 * self.rows) * size / 4 + decoding
            steps, streamed = share / MAX_LANES / self.loads, elements * b.dtype.size
        # Starting, adding up the splits and storing each take about as long as a trip to memory.
        instructions, round_trips = 100 + share * per_element, 3 + steps
        return launch_seconds(problem, target, self._blocks(problem), self.threads, instructions, round_trips, streamed)

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        problem = _widened(problem)
        for piece, arguments in launches(builder, problem, target, Cell(1, 1)):
            arguments |= list_group_tiles(builder, piece, target, (self.rows, self.columns))
            builder.launch(
                _kernel(self, problem.signature, target), num_tiles(piece, self.rows, self.columns), arguments
            )

    def patch_shape(self, signature: Signature) -> tuple[int, int]:
        """One load's worth of B: a vector along the contiguous axis, if they are aligned."""
        b = signature.b[0]
        if b.quantisation:
            return CHUNK, MAX_LANES
        if b.vector == 1:
            return 1, 1
        if b.is_k_major:
            return min(b.vector, MAX_LANES), 1
        return 1, widest_run(self.columns, accumulator_type(signature.acc))


def _widened(problem: Problem) -> Problem:
    """Only B can be decoded, so quantised weights stay there."""
    return problem if problem.quantisation else problem.widened


def _allocate_partials(w: KernelWriter, schedule: Skinny, signature: Signature) -> list[View]:
    """For each product, a row of results from each split of K."""
    (_, width), acc = schedule.patch_shape(signature), accumulator_type(signature.acc)
    buffers = [w.shared("partials", acc, schedule.threads * width * schedule.rows, 16) for _ in signature.b]
    return [View(w, buffer, (schedule.rows * schedule.columns, 1), vector=width) for buffer in buffers]


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Skinny, signature: Signature, target: GpuTarget) -> Kernel:
    return _SkinnyWriter(schedule, signature, target).kernel()


class _SkinnyWriter:
    def __init__(self, schedule: Skinny, signature: Signature, target: GpuTarget) -> None:
        self.schedule = schedule
        self.w = w = KernelWriter(target, schedule.threads)
        self.gemm = Gemm(w, signature, I32)
        self.depth, self.width = schedule.patch_shape(signature)
        across = schedule.columns // self.width
        self.splits = splits = schedule.threads // across
        # Neighbouring threads read neighbours in memory.
        along_k, thread = signature.b[0].is_k_major and not signature.quantisation, w.thread_id
        self.own_split = w.let("own_split", thread % splits if along_k else thread // across)
        self.own_column = w.let("own_column", (thread // splits if along_k else thread % across) * self.width)
        self.work = TileScheduler.of(self.gemm, schedule.rows, schedule.columns).own_tile()

    def kernel(self) -> Kernel:
        w, gemm, work, thread = self.w, self.gemm, self.work, self.w.thread_id
        rows, columns = self.schedule.rows, self.schedule.columns
        accumulators = self._multiply_quantised() if gemm.signature.quantisation else self._multiply_dense()

        w.comment("Add up the splits of K, in a fixed order: one thread for each result.")
        partials = _allocate_partials(w, self.schedule, gemm.signature)
        for view, totals in zip(partials, accumulators, strict=True):
            for row, total in enumerate(totals):
                view.write(self.own_split, row * columns + self.own_column, total)
        w.barrier()
        with w.when(thread < rows * columns):
            gathered: list[Value] = [w.variable("total", constant(0, gemm.acc)) for _ in partials]
            with w.loop("split", 0, self.splits, unroll=8) as number:
                for total, view in zip(gathered, partials, strict=True):
                    w.assign(total, total + view.read(number, thread))
            output = Output.open(gemm, work.batch).at(work.row + thread // columns, work.column + thread % columns)
            output.finish([Tile(Layout((), ()), (total,)) for total in gathered])

        method = f"Each block makes {rows}x{columns} results. Its threads cut k into {self.splits} interleaved splits."
        kernel = w.finish(gemm.name("skinny", f"{rows}x{columns}"), gemm.summary(method))
        return replace(kernel, blocks_per_sm=max(1, RESIDENT_THREADS // w.threads)) if self._is_light() else kernel

    def _is_light(self) -> bool:
        """Whether to bound its registers. A compiler would spend them on decoding far ahead, and leave few warps."""
        quantisation, products = self.gemm.signature.quantisation, self.gemm.signature.products
        if quantisation is None:
            return False
        lines = products * self.schedule.strip_depth * quantisation.bits // CHUNK
        return products * self.schedule.rows <= _LIGHT_ACCUMULATORS and lines <= _LIGHT_LINES

    def _vectors(self, k: Index, depth: int) -> list[Patch]:
        a = self.gemm.a(self.work.batch).transposed
        return [Patch(a, k, self.work.row + row, depth, 1) for row in range(self.schedule.rows)]

    def _accumulators(self) -> _Accumulators:
        zeros = constant(0, self.gemm.acc, self.width)
        return [[self.w.variable("acc", zeros) for _ in range(self.schedule.rows)] for _ in self.gemm.signature.b]

    def _add(self, accumulators: _Accumulators, vectors: list[list[Value]], matrices: list[list[Value]]) -> None:
        """The products of some steps along K."""
        for totals, rights in zip(accumulators, matrices, strict=True):
            for total, lefts in zip(totals, vectors, strict=True):
                for x, y in zip(lefts, rights, strict=True):
                    self.w.assign(total, self.w.multiply_add(x, y, total))

    def _multiply_dense(self) -> _Accumulators:
        w, gemm, depth, loads = self.w, self.gemm, self.depth, self.schedule.loads
        own_k, column = self.own_split * depth, self.work.column + self.own_column
        vectors = self._vectors(own_k, depth)
        matrices = [Patch(b, own_k, column, depth, self.width) for b in gemm.bs(self.work.batch)]
        accumulators, patches = self._accumulators(), matrices + vectors

        def add_products(ks: list[Index], checked: bool) -> None:
            for fetched in [[patch.fetch(k, checked) for patch in patches] for k in ks]:
                steps = [list(patch.decode(raw).values()) for patch, raw in zip(patches, fetched, strict=True)]
                self._add(accumulators, steps[len(matrices) :], steps[: len(matrices)])

        step = self.splits * depth
        whole = w.let("whole_k", self.work.k_length // (step * loads) * (step * loads))
        with w.loop("step_k", 0, whole, step * loads) as k:
            add_products([k + load * step for load in range(loads)], checked=False)
        w.comment("What the whole steps leave over of K.")
        with w.loop("rest_k", whole, self.work.k_length, step) as k:
            add_products([k], checked=True)
        return accumulators

    def _multiply_quantised(self) -> _Accumulators:
        """A thread takes whole chunks of four columns, so fields and activations each serve many weights."""
        w, gemm, depth, column = self.w, self.gemm, self.schedule.strip_depth, self.work.column + self.own_column
        matrices = [clamped_columns(b, column, gemm.n) for b in open_quantised(gemm, self.work.batch)]
        accumulators, pairs = self._accumulators(), self._vectors(0, 2)

        def add_run(vectors: list[Patch], k: Index, weights: list[dict[int, Value]], first: int, checked: bool) -> None:
            """For as many weights from `first` on as a patch of A is deep."""
            lefts = [list(patch.decode(patch.fetch(k + first, checked)).values()) for patch in vectors]
            rights = [[each[first + step] for step in range(vectors[0].depth)] for each in weights]
            self._add(accumulators, lefts, rights)

        whole: Index = 0
        if depth >= CHUNK:
            whole = w.let("whole_k", gemm.k // depth * depth)
            own_k = w.let("own_k", self.own_split * depth)
            runs = self._vectors(own_k, MAX_LANES)
            with w.loop("step_k", 0, whole - own_k, self.splits * depth) as k:
                strips = [QuantisedStrip(b.after(k), own_k, depth) for b in matrices]
                for first in range(0, depth, MAX_LANES):
                    add_run(runs, k, [strip.weights(first, MAX_LANES) for strip in strips], first, checked=False)
            w.comment("What the whole steps leave over of K, a quad at a time.")
        with w.loop("half_k", whole + self.own_split * HALF, gemm.k, self.splits * HALF) as k:
            scalings = [b.scaling(b.fetch_fields(k), k) for b in matrices]
            with w.loop("quad", 0, len(QUADS)) as quad:
                weights = [
                    b.weights(b.fetch_quads(k, quad, [k % CHUNK // HALF])[0], scaling)
                    for b, scaling in zip(matrices, scalings, strict=True)
                ]
                for first in QUAD_KS[:2]:
                    add_run(pairs, k + 2 * quad, weights, first, checked=True)
        return accumulators
