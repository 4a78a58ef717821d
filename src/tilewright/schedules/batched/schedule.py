"""Which problems count as many small matrices, the tilings that suit them, and what each should cost."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from math import gcd
from typing import ClassVar, Self

from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, divisor, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.operand import VECTOR_BYTES, Operand
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.base import Schedule
from tilewright.schedules.batched import costs
from tilewright.schedules.batched.kernel import batched_kernel
from tilewright.schedules.batched.teams import Tiling, widest_vector
from tilewright.schedules.mma.arithmetic import exact_instruction
from tilewright.schedules.portable.patch import MAX_LANES
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.tile_scheduler import MAX_INDEX, num_tiles

_SMALL, _TALL = 128, 4096
_MAX_REGISTERS = 128
"""For a thread's accumulators and one step's operands."""


@dataclass(frozen=True, kw_only=True)
class Batched(Tiling, Schedule[GpuTarget]):
    family: ClassVar[str] = "batched"

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if not _has_many_small_matrices(problem):
            yield cls(tile_m=1, tile_n=1, tile_k=1)  # It says why there is none.
            return
        threads = min(target.max_threads, cls.threads)
        yield from (replace(each, threads=threads) for each in cls._scalar(problem, _signature(problem, target)))
        # OpenCL's matrix cores would need a trial first.
        if target.api != "opencl" and (instruction := exact_instruction(problem, target)):
            yield from cls._matrix(problem, instruction)

    @classmethod
    def _scalar(cls, problem: Problem, signature: Signature) -> Iterator[Self]:
        m_run, n_run, k_run = (min(widest_vector(signature, axis), 8) for axis in ("m", "n", "k"))
        heights = {_fitted(problem.m, most, m_run) for most in (1, 2, 4, 8)}
        widths = {_fitted(problem.n, most, n_run) for most in (1, 4)}
        depths = {_fitted(problem.k, most, k_run) for most in (4, 8)}
        for tile_m, tile_n, depth in product(sorted(heights), sorted(widths), sorted(depths)):
            yield cls(tile_m=tile_m, tile_n=tile_n, tile_k=depth)
            # With few results to a matrix, only lanes along K can fill a cache line.
            if min(problem.m, problem.n) <= MAX_LANES:
                splits = (each for each in (4, 16) if each * depth < 2 * problem.k)
                yield from (cls(tile_m=tile_m, tile_n=tile_n, tile_k=depth * each, threads_k=each) for each in splits)

    @classmethod
    def _matrix(cls, problem: Problem, instruction: MatrixInstruction) -> Iterator[Self]:
        def doublings(extent: int, least: int, counts: tuple[int, ...]) -> list[int]:
            return [least * count for count in counts if count == 1 or least * count < 2 * extent]

        heights, widths = doublings(problem.m, instruction.m, (1, 2)), doublings(problem.n, instruction.n, (1, 2, 4, 8))
        for tile_m, tile_n, tile_k in product(
            heights, widths[-2:], doublings(problem.k, instruction.k, (1, 2, 4))[-2:]
        ):
            yield cls(tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, instruction=instruction.name)

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if not _has_many_small_matrices(problem):
            return f"it needs a batch or {_TALL:,} rows, and two of M, N and K to be at most {_SMALL}"
        if max(self._tiles(problem), problem.k) > MAX_INDEX:
            return "K and the number of tiles must be at most 2^30"
        if self.threads > target.max_threads:
            return f"it needs {self.threads} threads in a block, and the device allows {target.max_threads}"
        if costs.registers(self.team(_signature(problem, target), target), problem.products) > _MAX_REGISTERS:
            return "a tile and a step do not fit the registers"
        return None

    def _tiles(self, problem: Problem) -> int:
        return num_tiles(problem, self.tile_m, self.tile_n)

    def cost(self, problem: Problem, target: GpuTarget) -> float:
        return costs.seconds(self, problem, _signature(problem, target), target)

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        signature = _signature(problem, target)
        kernel = batched_kernel(self, problem.k <= self.tile_k, signature, target)
        team = self.team(signature, target)
        for piece, arguments in launches(builder, problem, target, team.cell):
            tiles = self._tiles(piece)
            builder.launch(kernel, ceil_div(tiles, self.threads // team.size), arguments | {"num_tiles": tiles})


def _has_many_small_matrices(problem: Problem) -> bool:
    """A stack of matrices times one matrix arrives as a tall product."""
    is_many = problem.batches > 1 or max(problem.m, problem.n) >= _TALL
    return is_many and sorted((problem.m, problem.n, problem.k))[1] <= _SMALL


def _fitted(extent: int, most: int, run: int) -> int:
    """The least length, in whole runs, that cuts `extent` into as few parts as `most` does."""
    return round_up(ceil_div(max(extent, 1), ceil_div(max(extent, 1), most)), run)


@lru_cache(16)
def _signature(problem: Problem, target: GpuTarget) -> Signature:
    """A small matrix's rows are often too short or too odd for 16-byte vectors, but not for shorter ones."""
    limit = MAX_LANES if target.api == "webgpu" else VECTOR_BYTES
    vectors = {each.name: min(_aligned_run(each), limit) for each in problem.supplied if not each.reduced}
    arrays = (each._replace(vector=vectors.get(each.name, 1)) for each in problem.signature.arrays)
    return replace(problem.signature, arrays=tuple(arrays))


def _aligned_run(operand: Operand) -> int:
    if (axis := operand.contiguous_axis) is None or any(each < 0 for each in operand.strides + operand.batch_strides):
        return 1
    lengths = (operand.shape[axis], operand.strides[1 - axis], *operand.batch_strides)
    return gcd(max(1, operand.alignment // operand.dtype.size), *map(divisor, lengths))
