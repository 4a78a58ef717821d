"""The tiled GPU kernel's configs, their limits and their costs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Literal, Self

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import I32, DType
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.gemm.quantised.format import CHUNK, HALF
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation, splits_to_fill, why_not_sizes
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.portable.costs import copies_that_fit, decode_instructions, launch_seconds
from tilewright.schedules.portable.patch import MAX_LANES, widest_run
from tilewright.schedules.portable.simt_kernel import SimtWriter, simt_accumulator_type
from tilewright.schedules.portable.stage import allocate_stage, quantised_patch_depth
from tilewright.schedules.quantised.input import allocate_levels
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import num_tiles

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
    _writer: ClassVar[type[SimtWriter]] = SimtWriter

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
        if target.device_class == "discrete" and sizes[0][0] == 128 and not problem.quantisation:
            # Where a square tile would be half empty, an oblong one keeps its threads' patches.
            oblongs = {(256, 64, 8, 16, 8): problem.n, (64, 256, 8, 16, 8): problem.m}
            sizes += [each for each, extent in oblongs.items() if _is_half_empty(extent)]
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

    def for_groups(self, problem: Problem) -> Self:
        return self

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
        acc, widths = simt_accumulator_type(signature, w.target), {Role.A: self.tile_m, Role.B: self.tile_n}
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
        acc = simt_accumulator_type(problem.signature, target)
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
        cell = Cell.of(self.layout(simt_accumulator_type(problem.signature, target)))
        for piece, arguments in launches(builder, problem, target, cell):
            arguments |= list_group_tiles(builder, piece, target, (self.tile_m, self.tile_n))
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


def _is_half_empty(extent: int) -> bool:
    """Whether the last of a few tiles of 128 would be."""
    return 32 < extent <= 192 and round_up(extent, 64) < round_up(extent, 128)


@lru_cache(KERNELS_KEPT)
def _kernel(schedule: Simt, signature: Signature, target: GpuTarget) -> Kernel:
    return schedule._writer(schedule, signature, target).kernel("local64" if schedule == LOCAL64 else "simt")
