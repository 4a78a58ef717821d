"""The tiled kernel: a block stages its operands in shared memory, and each thread keeps a tile of accumulators."""

from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain
from math import gcd
from typing import ClassVar, Literal, Self, TypeAlias

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import F16, I32, DType
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget, Target
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, maximum
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.gemm.quantised.format import CHUNK, HALF
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation, splits_to_fill, why_not_sizes
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.portable.costs import copies_that_fit, decode_instructions, launch_seconds
from tilewright.schedules.portable.patch import MAX_LANES, widest_run
from tilewright.schedules.portable.quantised import open_quantised
from tilewright.schedules.portable.stage import (
    Cut,
    Stage,
    allocate_stage,
    cut_dense,
    cut_quantised,
    quantised_patch_depth,
)
from tilewright.schedules.quantised.input import allocate_levels
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import TileScheduler, num_tiles

_Fragments: TypeAlias = list[list[Value]]
"""For A and for each B, the vectors that one outer product takes."""
_WARP, _WARP_COLUMNS = 32, 8
_MAX_ACCUMULATORS, _MAX_STAGED = 256, 512
"""For one thread. Beyond these, registers would spill and compilers crawl."""


@dataclass(frozen=True, kw_only=True)
class Simt(Schedule[GpuTarget]):
    """The tiled GPU kernel. A block of (tile_m / thread_m) × (tile_n / thread_n) threads makes one tile.

    Attributes:
        tile_m, tile_n, tile_k: A block's tile, and its step along K.
        thread_m, thread_n: The results that each thread keeps.
        buffering: "single" stages a step after the last is done. "prefetch" loads it into registers
            meanwhile. "double" also has a second half of shared memory, which saves a barrier.
        unroll: How many of a step's outer products are written out, at most. The rest is a loop.
        lookahead: Whether each outer product's operands are read one ahead, even across the barrier,
            so that no thread ever waits for shared memory. It takes more registers.
        vector_sums: Whether accumulators and stores are vectors.
        vector_loads: Whether operands move as vectors, through memory padded against bank conflicts.
        warp_tiles: Whether 32 neighbouring threads form a 4×8 patch, which reads the least, or a row.
        edges: "masked" checks every load, and fills with zeros. "clamped" checks only the first step.
        band: Tiles are visited in raster groups of this many rows of tiles, for L2's sake.
    """

    family: ClassVar[str] = "simt"

    tile_m: int = 64
    tile_n: int = 64
    tile_k: int = 16
    thread_m: int = 4
    thread_n: int = 4
    buffering: Literal["single", "prefetch", "double"] = "prefetch"
    unroll: int = 16
    lookahead: bool = False
    vector_sums: bool = True
    vector_loads: bool = True
    warp_tiles: bool = True
    edges: Literal["masked", "clamped"] = "clamped"
    band: int = 8

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if target.device_class == "cpu":  # Its threads are the lanes of a few vectors, and its compiler is slow.
            yield cls(tile_m=32, tile_n=32, tile_k=16, buffering="single", unroll=1)
            return
        sizes = [(64, 64, 16, 4, 4), (32, 32, 16, 2, 4)]
        if min(problem.m, problem.n) <= 48:
            sizes.append((16, 128, 16, 4, 4) if problem.m < problem.n else (128, 16, 16, 4, 4))
        if target.device_class != "mobile" and accumulator_type(problem.acc).size == 4:
            # 128 accumulators a thread need a discrete GPU's 255 registers.
            sizes.insert(0, (128, 128, 8, 16, 8) if target.device_class == "discrete" else (64, 64, 8, 8, 8))
        if problem.quantisation and target.device_class == "discrete":
            # Each decoded weight serves twice the rows. Unless they are padding, an H100 runs this a fifth faster.
            is_full = round_up(problem.m, 256) == round_up(problem.m, 128)
            sizes[: 1 if is_full else 0] = [(256, 128, HALF, 16, 8)]
        for tile_m, tile_n, tile_k, thread_m, thread_n in sizes:
            split = problem.products if thread_n > 4 else 1
            tile = cls(
                tile_m=tile_m, tile_n=tile_n // split, tile_k=tile_k, thread_m=thread_m, thread_n=thread_n // split
            )
            best = replace(tile, buffering="double", lookahead=target.device_class == "discrete")
            leaner = [best, replace(best, buffering="prefetch"), replace(best, buffering="prefetch", tile_k=8)]
            yield next((each for each in leaner if each.why_invalid(problem, target) is None), best)

    @property
    def threads(self) -> int:
        return (self.tile_m // self.thread_m) * (self.tile_n // self.thread_n)

    @property
    def halves(self) -> int:
        return 2 if self.buffering == "double" else 1

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if reason := why_not_sizes(self, "tile_m", "tile_n", "tile_k", "thread_m", "thread_n", "unroll", "band"):
            return reason
        if self.buffering not in ("single", "prefetch", "double") or self.edges not in ("masked", "clamped"):
            return 'buffering must be "single", "prefetch" or "double", and edges "masked" or "clamped"'
        if self.tile_m % self.thread_m or self.tile_n % self.thread_n:
            return (
                f"a thread's {self.thread_m}×{self.thread_n} results must divide the {self.tile_m}×{self.tile_n} tile"
            )
        if self.threads > target.max_threads:
            return f"it needs {self.threads} threads in a block, and the device allows {target.max_threads}"
        staged = (self.tile_m + self.tile_n * problem.products) * self.tile_k
        if self.thread_m * self.thread_n * problem.products > _MAX_ACCUMULATORS or staged > _MAX_STAGED * self.threads:
            return f"a thread may keep {_MAX_ACCUMULATORS} accumulators, and stage {_MAX_STAGED} elements of a step"
        self._allocate_stages(w := KernelWriter(target, self.threads), problem.signature)
        if problem.reduced:
            if self.threads.bit_count() > 1:
                return "reductions shuffle, so its threads must number a power of two"
            _ = w.exchange  # Asking for it allocates it.
        if problem.quantisation:
            if self.tile_k not in (HALF // 2, HALF, CHUNK) or self.tile_n % MAX_LANES:
                return f"for quantised weights, tile_k must be 8, 16 or 32, and tile_n a multiple of {MAX_LANES}"
            allocate_levels(w, problem.quantisation)
        if w.shared_bytes > target.shared_bytes:
            return f"it needs {w.shared_bytes:,} bytes of shared memory, and the device has {target.shared_bytes:,}"
        return None

    def _allocate_stages(self, w: KernelWriter, signature: Signature) -> list[Buffer]:
        acc, widths = _accumulator_type(signature, w.target), {Role.A: self.tile_m, Role.B: self.tile_n}
        return [
            allocate_stage(w, each.name, acc, (self.tile_k, widths[each.role]), self.halves, self.vector_loads)
            for each in signature.a + signature.b
        ]

    def _blocks(self, problem: Problem) -> int:
        return num_tiles(problem, self.tile_m, self.tile_n)

    def split_counts(self, problem: Problem, target: GpuTarget, tuning: bool) -> Iterable[int]:
        return splits_to_fill(problem.k, copies_that_fit(target, self._blocks(problem), self.threads))

    def summation(self, problem: Problem, target: GpuTarget) -> Summation:
        """The last step of quantised weights goes first."""
        acc = _accumulator_type(problem.signature, target)
        return Summation((acc, self.tile_k, self.edges) if problem.quantisation else acc)

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        columns = self.thread_n * problem.products
        # For each element of K a thread multiplies, and reads its fragments at a quarter of that rate.
        per_k = (self.thread_m * columns + 2 * (self.thread_m + columns)) * accumulator_type(problem.acc).size / 4
        if problem.quantisation:
            weights = self.tile_n * problem.products / self.threads
            depth = quantised_patch_depth((self.tile_k, self.tile_n), self.threads)
            per_k += weights * decode_instructions(problem.quantisation, depth)
        steps = ceil_div(problem.k, self.tile_k) + 2
        return launch_seconds(
            problem, target, self._blocks(problem), self.threads, steps * self.tile_k * per_k, round_trips=steps
        )

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        # A raster group's tiles are counted in 32 bits. The order of tiles matters only to the cache.
        fitted = self if self.band * ceil_div(problem.n, self.tile_n) <= I32.limits[1] else replace(self, band=1)
        cell = Cell.of(self.layout(_accumulator_type(problem.signature, target)))
        for piece, arguments in launches(builder, problem, target, cell):
            builder.launch(_kernel(fitted, problem.signature, target), self._blocks(piece), arguments)

    def layout(self, acc: DType) -> Layout:
        run = widest_run(self.thread_n, acc) if self.vector_sums else 1
        row_run = widest_run(self.thread_m, acc) if self.vector_loads else 1
        down, across = self.tile_m // self.thread_m, self.tile_n // self.thread_n
        layout = Layout.spread((self.tile_m, self.tile_n), (down, across), run, row_run)
        rows, columns = _WARP // _WARP_COLUMNS, _WARP_COLUMNS
        if not self.warp_tiles or down % rows or across % columns:
            return layout
        lanes = Digit(COLUMNS, columns, run), Digit(ROWS, rows, row_run)
        warps = Digit(COLUMNS, across // columns, columns * run), Digit(ROWS, down // rows, rows * row_run)
        return replace(layout, threads=lanes + warps)


LOCAL64 = Simt(
    tile_m=64,
    tile_n=64,
    tile_k=64,
    thread_m=16,
    thread_n=8,
    buffering="single",
    unroll=1,
    vector_loads=False,
    warp_tiles=False,
    edges="masked",
    band=1,
)
"""The classic OpenCL SGEMM."""


def _accumulator_type(signature: Signature, target: Target) -> DType:
    all_f16 = all(each.dtype is F16 for each in signature.a + signature.b)
    has_f16 = isinstance(target, GpuTarget) and target.has_f16
    return F16 if signature.acc is F16 and all_f16 and has_f16 else accumulator_type(signature.acc)


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Simt, signature: Signature, target: GpuTarget) -> Kernel:
    return _SimtWriter(schedule, signature, target).kernel()


class _SimtWriter:
    def __init__(self, schedule: Simt, signature: Signature, target: GpuTarget) -> None:
        acc = _accumulator_type(signature, target)
        if acc is F16:
            target = replace(target, native_floats=(F16, *target.native_floats))
        self.schedule = schedule
        self.w = w = KernelWriter(target, schedule.threads)
        self.gemm = Gemm(w, signature, I32, acc)
        self.layout = schedule.layout(acc)
        self.row_run = widest_run(schedule.thread_m, acc) if schedule.vector_loads else 1
        rows, columns = (sorted({offset[axis] for offset in self.layout.offsets}) for axis in (ROWS, COLUMNS))
        self.fragments = [(rows[:: self.row_run], self.row_run)] + [(columns, self.layout.run)] * signature.products
        """For each stage, the offsets of the vectors that a thread reads for an outer product, and their lanes."""
        own_row, own_column = self.layout.origin(w.thread_id)
        self.own_row, self.own_column = w.let("own_row", own_row), w.let("own_column", own_column)

    def kernel(self) -> Kernel:
        w, gemm, schedule = self.w, self.gemm, self.schedule
        tile_m, tile_n, tile_k, masked = schedule.tile_m, schedule.tile_n, schedule.tile_k, schedule.edges == "masked"
        work = TileScheduler(gemm, tile_m, tile_n, raster_group=schedule.band).tile(w.block_id)
        batch, row, column = work.batch, work.row, work.column
        # The step that K leaves incomplete goes first, so that the loop has only whole ones.
        ragged_start = (maximum(ceil_div(gemm.k, tile_k), 1) - 1) * tile_k
        first_k: Index
        if gemm.signature.quantisation and not masked:  # Steps must not straddle chunks, so that one is at K's end.
            first_k = stop = w.let("last_k", ragged_start)
            second: Index = 0
        else:
            first_k, second, stop = 0, tile_k if masked else w.let("second", gemm.k - ragged_start), gemm.k

        def dense(source: Input, width: int) -> Cut:
            source = source if isinstance(second, int) else replace(source, extents=(second, source.extents[COLUMNS]))
            return cut_dense(source, (tile_k, width), schedule.vector_loads, clamped=not masked)

        def stage(cut: Cut, shared: Buffer, width: int) -> Stage:
            return Stage(w, shared, width, cut, schedule.buffering != "single", schedule.vector_loads)

        a_shared, *b_shared = schedule._allocate_stages(w, gemm.signature)
        self.stages = [stage(dense(gemm.a(batch).transposed.at(0, row), tile_m), a_shared, tile_m)]
        if gemm.signature.quantisation:
            cuts = (cut_quantised(b, (tile_k, tile_n), column, gemm.n) for b in open_quantised(gemm, batch))
        else:
            cuts = (dense(b.at(0, column), tile_n) for b in gemm.bs(batch))
        self.stages += [stage(cut, shared, tile_n) for cut, shared in zip(cuts, b_shared, strict=True)]
        self.accumulators = [gemm.accumulators(self.layout) for _ in b_shared]

        w.comment("Stage the first step.")
        self._copy(first_k, checked=True)
        behind = None
        if schedule.lookahead:
            w.comment("The operands of each step's last outer product wait here, until after the next barrier.")
            behind = [
                [w.variable("behind", constant(0, gemm.acc, lanes)) for _ in offsets]
                for offsets, lanes in self.fragments
            ]
        half: Index = w.variable("half", constant(0, I32)) if schedule.halves == 2 else 0
        with w.loop("next_k", second, stop, tile_k) as next_k:
            if schedule.buffering != "single":
                # Ahead of the barrier, or the compiler would save registers by starting the loads late.
                w.comment("Fetch the next step into registers, to arrive while this one is multiplied.")
                fetched = [each.fetch(next_k, masked) for each in self.stages]
            w.barrier()
            self._multiply(half, schedule.unroll, behind)
            if isinstance(half, Value):
                w.comment("Stage the next step in the other half, which every thread had left by the barrier.")
                w.assign(half, half ^ 1)
            else:
                w.comment("Stage the next step, once every thread is done with this one.")
                w.barrier()
            if schedule.buffering == "single":
                self._copy(next_k, masked)
            else:
                for each, patches in zip(self.stages, fetched, strict=True):
                    each.put(half, patches)
        w.barrier()
        if behind:
            self._add(behind)
        self._multiply(half, unroll=1)

        w.comment("Apply the epilogue, and store.")
        Output.open(gemm, batch).at(row + self.own_row, column + self.own_column).finish_each(self.accumulators)

        tile, own = f"{tile_m}x{tile_n}", f"{schedule.thread_m}x{schedule.thread_n}"
        method = (
            f"Each block makes one {tile} tile, staging steps of {tile_k} along k in shared memory "
            f"({schedule.buffering} buffering). Each thread keeps {own} accumulators in registers."
        )
        name = gemm.name("local64" if schedule == LOCAL64 else "simt", f"{tile}x{tile_k}_{own}")
        return w.finish(name, gemm.summary(method))

    def _copy(self, k: Index, checked: bool) -> None:
        for stage in self.stages:
            stage.copy(k, checked)

    def _multiply(self, half: Index, unroll: int, behind: _Fragments | None = None) -> None:
        w = self.w
        w.comment("Add the outer products of the staged step.")
        firsts = [self.own_row] + [self.own_column] * len(self.accumulators)
        starts = [stage.start(half, first) for stage, first in zip(self.stages, firsts, strict=True)]

        def read(k: Index) -> _Fragments:
            return [
                [w.let("fragment", stage.read(k, start + offset, lanes)) for offset in offsets]
                for stage, start, (offsets, lanes) in zip(self.stages, starts, self.fragments, strict=True)
            ]

        depth = self.schedule.tile_k
        unroll = depth if unroll >= depth else gcd(depth, unroll)
        with w.loop("inner", 0, depth, unroll) if unroll < depth else nullcontext(0) as first:
            earlier = behind
            for inner in range(unroll):
                fragments = read(first + inner)
                self._add(earlier or fragments)
                earlier = earlier and fragments
            for variable, value in zip(chain(*behind or ()), chain(*fragments), strict=False):
                w.assign(variable, value)

    def _add(self, fragments: _Fragments) -> None:
        """One outer product for each matrix B."""
        w, lefts = self.w, [vector[lane] for vector in fragments[0] for lane in range(vector.lanes)]
        for rights, accumulators in zip(fragments[1:], self.accumulators, strict=True):
            for row, left in enumerate(lefts):
                for right, total in zip(rights, accumulators.registers[row * len(rights) :], strict=False):
                    w.assign(total, w.multiply_add(left, right, total))
