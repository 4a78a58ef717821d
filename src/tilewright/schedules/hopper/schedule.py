"""Which problems the Hopper kernel takes, what each tiling should cost, and the launches that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from tilewright.ir.types import BF16, F16, F32
from tilewright.isa.hopper import WGMMA_M
from tilewright.problem import Matrix, Problem
from tilewright.program import Launch, Program
from tilewright.schedules.base import Schedule
from tilewright.schedules.gemm import sum_type
from tilewright.schedules.hopper.config import CHUNK, TILE_K, Tiling
from tilewright.schedules.hopper.feed import tensor_shape
from tilewright.schedules.hopper.kernel import hopper_kernel
from tilewright.schedules.hopper.stores import staged_outputs
from tilewright.schedules.repack import nearest_axis, with_repacked_factors
from tilewright.target import GpuTarget
from tilewright.writer.values import ceil_div

_LARGEST_INDEX = 2**30
_MOST_BATCH_AXES = 3
_CYCLES_PER_SECOND = 1.6e9


@dataclass(frozen=True)
class Hopper(Tiling, Schedule[GpuTarget]):
    family: ClassVar[str] = "hopper"

    band_rows: int = 2048
    """Tiles are visited in bands of this many rows of the result."""

    @classmethod
    def candidates(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        yield cls(128, 256, cluster_m=2, deferred=True)
        yield cls(128, 256, deferred=True)
        if _has_lean_epilogue(problem):
            yield cls(128, 192, pingpong=True, cluster_m=2)
        yield cls(128, 128, pingpong=True)
        yield cls(64, 128, consumers=1)
        yield cls(64, 64, consumers=1)

    def fault(self, problem: Problem, target: GpuTarget) -> str | None:
        dtypes = {matrix.dtype for matrix in (problem.a, *problem.bs)}
        if target.capability != 90:
            return f"it needs compute capability 9.0, and this device is {target.name}"
        if dtypes not in ({F16}, {BF16}) or sum_type(problem.acc) is not F32:
            return "its inputs must be all f16 or all bf16, with f32 sums"
        if problem.k == 0 or max(problem.m, problem.n, problem.k, self._tiles(problem)) > _LARGEST_INDEX:
            return "K must not be empty, and M, N, K and the number of tiles must be at most 2^30"
        if len(problem.batch) > _MOST_BATCH_AXES:
            return f"a tensor map has room for {_MOST_BATCH_AXES} batch axes that cannot be merged"
        if self.consumer_rows % WGMMA_M or self.tile_n % (CHUNK * len(problem.bs)) or self.tile_n > 256:
            return "each consumer's rows and each product's columns must be multiples of 64, with tile_n at most 256"
        if self.sum_registers > self.registers[1] - 32 or (self.pingpong and self.consumers != 2):
            return "its sums do not fit the registers, or it has no second consumer to take turns with"
        return None

    def _tiles(self, problem: Problem) -> int:
        """How many tiles there are for clusters to take."""
        width = self.tile_n // len(problem.bs) * self.cluster_n
        return problem.batches * ceil_div(problem.m, self.tile_m * self.cluster_m) * ceil_div(problem.n, width)

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        rounds = ceil_div(self._tiles(problem), target.multiprocessors // self.cluster)
        # A step is bound by the matrix cores, or by the 60 bytes a cycle that a multiprocessor can load.
        step = max(self.tile_m * self.tile_n * TILE_K / 2048, (self.tile_m + self.tile_n) * TILE_K * 2 / 60)
        main_loop = ceil_div(problem.k, TILE_K) * (step + (12 if self.cluster > 1 else 14))
        results = self.tile_m * self.tile_n / len(problem.bs)
        arithmetic, storing = results * problem.epilogue.work / 80, 300 + results / 24
        if self.pingpong:
            # The other consumer's arithmetic delays the issue of wgmmas, and narrow ones have less slack.
            each = max(main_loop + arithmetic * (0.1 if self.tile_n > 128 else 0.5), arithmetic + storing)
        else:
            each = (
                main_loop + arithmetic + (300 if self.deferred and staged_outputs(problem.signature(True)) else storing)
            )
        return ((rounds - 1) * each + main_loop + arithmetic + storing) / _CYCLES_PER_SECOND

    def program(self, problem: Problem, target: GpuTarget) -> Program:
        # The matrices of a gated product share one wgmma, so they must be contiguous along the same axis.
        axes = [nearest_axis(problem.a)] + [nearest_axis(problem.bs[0])] * len(problem.bs)
        problem, launches, workspace = with_repacked_factors(problem, axes, _suits_tma, target)

        signature, tiles = problem.signature(alignment_matters=True), self._tiles(problem)
        mapped = [problem.a, *problem.bs, *(problem.outputs[number] for number in staged_outputs(signature))]
        arguments = problem.arguments() | {f"{each.name}_map": tensor_shape(each, problem.batch) for each in mapped}
        arguments |= {"tiles": tiles, "band_tiles": max(1, self.band_rows // (self.tile_m * self.cluster_m))}
        blocks = min(tiles, target.multiprocessors // self.cluster) * self.cluster
        launches.append(Launch(hopper_kernel(self, signature, target), blocks, arguments))
        return Program(problem.slots, tuple(launches), workspace)


def _has_lean_epilogue(problem: Problem) -> bool:
    """Whether it fits the few registers that 192 sums leave."""
    signature = problem.signature(alignment_matters=True)
    all_staged = len(staged_outputs(signature)) == len(signature.outputs)
    simple = len(signature.operands) <= 2 and all(form.vector > 1 or 0 in form.steps for form in signature.operands)
    return all_staged and simple and problem.epilogue.work <= 24


def _suits_tma(matrix: Matrix, axis: int) -> bool:
    return (
        matrix.contiguous_axis == axis and matrix.has_aligned_lines and matrix.strides[1 - axis] >= matrix.shape[axis]
    )
