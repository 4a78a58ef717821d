"""Which problems the matrix-core kernel takes, what each tiling should cost, and the launches that it needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, Self

from tilewright.compiler.ir.types import BF16, F32
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.gemm.operand import VECTOR_BYTES, Role
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation, splits_to_fill
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.mma.arithmetic import FP8, Arithmetic, arithmetic_for, rate
from tilewright.schedules.mma.epilogue import warp_cell
from tilewright.schedules.mma.kernel import Tiling, mma_kernel
from tilewright.schedules.mma.stage import BANKS_BYTES
from tilewright.schedules.portable.costs import copies_that_fit, launch_seconds, per_second, slowest
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.repack import SPLIT_PAIRS, Packing, Repacking
from tilewright.schedules.tile_scheduler import MAX_INDEX, num_tiles

# A block's tile and its warps, for 32-bit accumulators and for f64. A warp's share fills its registers.
_NVIDIA_TILES = {4: ((128, 256, 2, 4), (128, 128, 2, 2), (64, 64, 2, 2)), 8: ((128, 128, 2, 4), (64, 64, 2, 2))}
_CDNA_TILES = {4: ((128, 128, 2, 2), (64, 64, 2, 2)), 8: ((64, 128, 2, 2), (64, 64, 2, 2))}
_RDNA_TILES = {4: ((128, 128, 4, 2), (64, 64, 2, 2))}
_LEAN_TILES = ((128, 128, 2, 4), (64, 64, 2, 2))
"""With half the accumulators to a warp, which leaves registers for fresh sums and for converted fragments."""
_MAX_STAGES = 4
_DECODED_PER_CYCLE = 40


def peak_rate(problem: Problem, target: GpuTarget) -> float:
    """Multiply-adds a second, or 0 if it has no instruction for them."""
    if (arithmetic := arithmetic_for(problem, target)) is None:
        return 0
    return per_second(target, rate(arithmetic.dtype, target) / (len(SPLIT_PAIRS) if arithmetic.parts > 1 else 1))


def _tiles(problem: Problem, arithmetic: Arithmetic, target: GpuTarget) -> tuple[tuple[int, int, int, int], ...]:
    tiles = _NVIDIA_TILES if target.has_cp_async else _CDNA_TILES if target.warp_lanes == 64 else _RDNA_TILES
    usual = tiles[arithmetic.instruction.acc_dtype.itemsize]
    if _is_lean(arithmetic):
        return _LEAN_TILES
    if arithmetic.dtype is F32 and target.has_cp_async:  # With tf32 the largest spills, unless ldmatrix reads both.
        fits = problem.products == 1 and problem.a[0].is_k_major and problem.b[0].is_k_major
        return (usual[0], *_LEAN_TILES) if fits else _LEAN_TILES
    return usual


def _is_lean(arithmetic: Arithmetic) -> bool:
    """Whether ptxas keeps sums of its own, or ours, for much of a step. The step must then be short too."""
    return arithmetic.parts > 1 or arithmetic.dtype in FP8


@dataclass(frozen=True, kw_only=True)
class Mma(Tiling, Schedule[GpuTarget]):
    family: ClassVar[str] = "mma"

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if (arithmetic := arithmetic_for(problem, target)) is None:
            yield cls(instruction="", tile_m=64, tile_n=64, tile_k=32, warps_m=2, warps_n=2, stages=2)
            return
        instruction, parts = arithmetic
        narrowest = min(each.dtype.size for each in problem.a + problem.b)
        deep_k, shallow_k = 128 // instruction.dtype.itemsize, 64 // narrowest
        for tile_m, tile_n, warps_m, warps_n in _tiles(problem, arithmetic, target):
            tile_n = max(tile_n // problem.products, warps_n * max(instruction.n, 16))
            shape = {"tile_m": tile_m, "tile_n": tile_n, "warps_m": warps_m, "warps_n": warps_n}
            if not target.has_cp_async:
                yield cls(instruction=instruction.name, tile_k=shallow_k, stages=2, **shape)
                continue
            # Small blocks leave room for a second one, which hides their first and last steps.
            budget = target.shared_bytes if warps_m * warps_n > 4 else min(target.shared_bytes, 96 << 10)
            for tile_k in (deep_k // 2,) if _is_lean(arithmetic) else (deep_k, shallow_k):
                one_stage = cls(instruction=instruction.name, tile_k=tile_k, stages=1, parts=parts, **shape)
                stages = min(_MAX_STAGES, budget // _shared_bytes(one_stage, problem.signature, target))
                if stages >= 3:  # Otherwise a smaller tile, with a stage more, is faster.
                    yield replace(one_stage, stages=stages)
                    break
            else:
                if tile_m == _LEAN_TILES[-1][0]:  # There is none smaller.
                    yield replace(one_stage, stages=2)

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if not target.matrix_cores:
            return f"{target.name} has no matrix cores that it can use"
        if (arithmetic := arithmetic_for(problem, target)) is None:
            return f"{target.matrix_cores} has no full-precision matrix instruction for these operands and accumulators"
        if (self.instruction, self.parts) != (arithmetic.instruction.name, arithmetic.parts):
            return f"these operands and this precision need {arithmetic.instruction.name}, and parts={arithmetic.parts}"
        if problem.k == 0 or max(problem.m, problem.n, self.parts * problem.k) > MAX_INDEX:
            return "K must not be empty, and M, N and K (or 3K, if f32 is split) must be at most 2^30"
        has_bytes = any(each.dtype.size == 1 for each in problem.a + problem.b)
        if problem.grouped_axis == "k" and (has_bytes or self.parts > 1):
            return "it reads bytes and split f32 in vectors along K, so groups cannot cut that"
        repacking = _estimated_repacking(problem, self.parts)
        reaches = [each.reach(problem.batch) for each in problem.a + problem.b]
        if max(end - first for first, end in reaches) + repacking.copied_bytes > target.reach_bytes // 4:
            return "its operands, or their padded copies, stretch further than one launch can address"
        if (needed := _shared_bytes(self, problem.signature, target)) > target.shared_bytes:
            return f"it needs {needed:,} bytes of shared memory, and the device has {target.shared_bytes:,}"
        return repacking.why_invalid()

    def _blocks(self, problem: Problem) -> int:
        return num_tiles(problem, self.tile_m, self.tile_n)

    def split_counts(self, problem: Problem, target: GpuTarget, tuning: bool) -> Iterable[int]:
        return splits_to_fill(problem.k, copies_that_fit(target, self._blocks(problem), self.warps * target.warp_lanes))

    def summation(self, problem: Problem, target: GpuTarget) -> Summation:
        return Summation(self.instruction)

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        steps, threads = ceil_div(problem.k, self.tile_k), self.warps * target.warp_lanes
        results = self.tile_m * self.tile_n * problem.products
        dtype = Arithmetic(instructions(target.matrix_cores)[self.instruction]).dtype
        size, depth = dtype.size, steps * self.tile_k * len(self.pairs)
        cycles = results * depth / rate(dtype, target)
        if target.has_cp_async:  # Small warp tiles keep shared memory as busy as the matrix cores.
            lines = self.tile_m * (1 + self.warps_n) + self.tile_n * problem.products * (1 + self.warps_m)
            cycles = slowest(cycles, lines * steps * self.tile_k * self.parts * size / BANKS_BYTES)
        cycles += results * (4 + problem.epilogue.work) / 64
        # Each warp decodes its own fragments, so an element is decoded by every warp that multiplies it.
        decoded = {Role.A: self.tile_m * self.warps_n, Role.B: self.tile_n * self.warps_m}
        narrow = (each for each in problem.a + problem.b if each.dtype.size < size)
        cycles += sum(decoded[each.role] for each in narrow) * steps * self.tile_k / _DECODED_PER_CYCLE
        # Most of what a block streams comes from L2, at twice the rate of memory.
        streamed = steps / self.stages * _shared_bytes(self, problem.signature, target) / 2
        round_trips = 2 + steps / self.stages
        per_thread = cycles * 128 / threads
        seconds = launch_seconds(problem, target, self._blocks(problem), threads, per_thread, round_trips, streamed)
        return seconds + _estimated_repacking(problem, self.parts).seconds(target)

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        repacking = _repacking(problem, self.parts, builder)
        repacking.launch(target)
        problem = repacking.problem
        # A repacked line ends in zeros, up to a whole vector.
        arrays = (
            each._replace(vector=VECTOR_BYTES // each.dtype.size) if each.role.is_multiplied else each
            for each in problem.signature.arrays
        )
        kernel = mma_kernel(self, replace(problem.signature, arrays=tuple(arrays)), target)
        cell = warp_cell(instructions(target.matrix_cores)[self.instruction], self.warp_shape)
        for piece, arguments in launches(builder, problem, target, cell):
            arguments |= list_group_tiles(builder, piece, target, (self.tile_m, self.tile_n))
            builder.launch(kernel, self._blocks(piece), arguments)


@lru_cache(KERNELS_KEPT)
def _shared_bytes(tiling: Tiling, signature: Signature, target: GpuTarget) -> int:
    tiling.allocate_stages(w := KernelWriter(target), signature)
    return w.shared_bytes


def _repacking(problem: Problem, parts: int, builder: ProgramBuilder | None = None) -> Repacking:
    """cp.async moves aligned vectors. Bytes cannot be transposed on their way out of shared memory."""
    operands = problem.a + problem.b
    if parts > 1:
        return Repacking(problem, {x.name: Packing(x.role.k_axis, BF16, parts) for x in operands}, builder)
    axes = {each: each.role.k_axis if each.dtype.size == 1 else each.nearest_axis for each in operands}
    packings = {
        each.name: Packing(axis, each.dtype)
        for each, axis in axes.items()
        if each.contiguous_axis != axis or each.type.vector == 1
    }
    return Repacking(problem, packings, builder)


_estimated_repacking = lru_cache(64)(_repacking)
"""Once, for all the tilings that are ranked."""
