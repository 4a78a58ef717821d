"""Which quantised problems the kernel takes, what each tiling should cost, and the launches that it needs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, Self

from tilewright.compiler.ir.types import BF16, F16, F32
from tilewright.compiler.isa.ampere import CP_ASYNC_BYTES
from tilewright.compiler.layout import COLUMNS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.operand import VECTOR_BYTES, Role
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.base import Schedule, Summation, splits_to_fill
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.mma.quantised.costs import H100_COSTS, Costs, seconds
from tilewright.schedules.mma.quantised.kernel import SM_REGISTERS, Tiling, quantised_kernel
from tilewright.schedules.mma.quantised.product import RESULTS, TOKENS
from tilewright.schedules.portable.costs import copies_that_fit
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.repack import Packing, Repacking
from tilewright.schedules.tile_scheduler import MAX_INDEX, num_tiles

_TILE_MS = (8, 16, 32, 64)
_STEPS = (128, 64)
# warps_n and warps_k. Slices fill the card when N is small, and wider tiles read the activations less often.
_WARPS = ((1, 4), (1, 8), (1, 12), (1, 16), (2, 2), (2, 6), (2, 8))
_WIDE_WARPS = ((4, 1), (4, 3))
_TUNING_WARPS = ((1, 2), (1, 6), (2, 4), (4, 2), (4, 4), (8, 1), (8, 2))
_MAX_K = MAX_INDEX // 8
"""Words are counted in 32 bits from the start of their panel."""
_MAX_REGISTERS = 255


@dataclass(frozen=True, kw_only=True)
class QuantisedMma(Tiling, Schedule[GpuTarget]):
    family: ClassVar[str] = "mma"
    order_fields: ClassVar[Mapping[str, object]] = {"warps_k": 1, "step": _STEPS[0], "scales_sums": False}

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        """Each shape has its cheapest valid step and way of scaling."""
        warps = _WARPS + _WIDE_WARPS if problem.m > 2 * TOKENS or problem.batches > 1 else _WARPS
        shapes = list(cls._variants(problem, target, warps))
        for variants in shapes:
            yield min(variants, key=lambda each: each.cost(problem, target))
        if not shapes:  # To say why.
            yield cls(tile_m=TOKENS, warps_n=1, warps_k=4)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for variants in cls._variants(problem, target, _WARPS + _WIDE_WARPS + _TUNING_WARPS):
            yield from variants

    @classmethod
    def _variants(cls, problem: Problem, target: GpuTarget, warps: Iterable[tuple[int, int]]) -> Iterator[list[Self]]:
        """The valid ones of each shape. A tile holds all the tokens, or at least 32."""
        fitting = next((each for each in _TILE_MS if each >= problem.m), _TILE_MS[-1])
        tile_ms = [each for each in _TILE_MS if min(fitting, 32) <= each <= fitting]
        for tile_m, (warps_n, warps_k) in product(tile_ms, warps):
            shape = cls(tile_m=tile_m, warps_n=warps_n, warps_k=warps_k)
            variants = (replace(shape, step=step, scales_sums=sums) for step in _STEPS for sums in (True, False))
            if valid := [each for each in variants if not each._why_no_kernel(problem, target)]:
                yield valid

    def for_groups(self, problem: Problem) -> Self:
        return self

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if reason := self._why_bad_fields() or self._why_no_kernel(problem, target):
            return reason
        if not 0 < problem.k <= _MAX_K or max(problem.m, problem.n) > MAX_INDEX:
            return "K must be from 1 to 2^27, and M and N at most 2^30"
        return _repacking(problem).why_invalid()

    def _why_bad_fields(self) -> str | None:
        allowed = {"tile_m": _TILE_MS, "warps_n": (1, 2, 4, 8), "warps_k": (1, 2, 4, 6, 8, 12, 16), "step": _STEPS}
        for name, values in allowed.items():
            if (value := getattr(self, name)) not in values:
                return f"{name} must be one of {', '.join(map(str, values))}, but is {value!r}"
        return None

    def _why_no_kernel(self, problem: Problem, target: GpuTarget) -> str | None:
        quantisation, signature = problem.quantisation, problem.signature
        if target.api != "cuda" or not target.has_cp_async:
            return "it needs CUDA, and compute capability 8.0 or later"
        if not quantisation or problem.a[0].dtype not in (F16, BF16) or accumulator_type(problem.acc) is not F32:
            return "it multiplies f16 or bf16 by quantised weights, with f32 accumulators"
        if self.slice_threads * CP_ASYNC_BYTES > self.tile_m * self.step * F16.size:
            return "a slice has more threads than a step has vectors of activations"
        (needed, wanted), limit = self.registers(signature), min(_MAX_REGISTERS, SM_REGISTERS // self.threads)
        if needed > limit or wanted > _MAX_REGISTERS:
            return f"a thread could take {max(needed, wanted)} registers, and can have {limit}"
        if (needed := self.shared_bytes(signature, target)) > target.shared_bytes:
            return f"it needs {needed:,} bytes of shared memory, and the device has {target.shared_bytes:,}"
        return None

    def split_counts(self, problem: Problem, target: GpuTarget, tuning: bool) -> Iterable[int]:
        return splits_to_fill(problem.k // self.warps_k, copies_that_fit(target, self._blocks(problem), self.threads))

    def summation(self, problem: Problem, target: GpuTarget) -> Summation:
        """With one slice and rounded weights, it sums as the dense kernel does."""
        instruction = f"mma.m16n8k16.f32.{problem.a[0].dtype}"
        is_plain = self.warps_k == 1 and not self.scales_sums
        return Summation(instruction if is_plain else (instruction, self.warps_k, self.step, self.scales_sums))

    def cost(self, problem: Problem, target: GpuTarget, costs: Costs = H100_COSTS) -> float:
        return seconds(self, self._blocks(problem), problem, target, costs) + _repacking(problem).seconds(target)

    def _blocks(self, problem: Problem) -> int:
        return num_tiles(problem, self.tile_m, self.tile_n)

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        repacking = _repacking(problem, builder)
        repacking.launch(target)
        problem = repacking.problem
        # A repacked line ends in zeros, up to a whole vector.
        vector = VECTOR_BYTES // problem.a[0].dtype.size
        arrays = (each._replace(vector=vector) if each.role is Role.A else each for each in problem.signature.arrays)
        kernel = quantised_kernel(self, replace(problem.signature, arrays=tuple(arrays)), target)
        cell = Cell.of(RESULTS) if self.warps_k == 1 else Cell(1, RESULTS.run)
        for piece, arguments in launches(builder, problem, target, cell):
            arguments |= list_group_tiles(builder, piece, target, (self.tile_m, self.tile_n))
            builder.launch(kernel, self._blocks(piece), arguments)


def _repacking(problem: Problem, builder: ProgramBuilder | None = None) -> Repacking:
    """cp.async moves aligned vectors along K."""
    (a,) = problem.a
    is_ready = a.is_k_major and a.type.vector > 1
    return Repacking(problem, {} if is_ready else {a.name: Packing(COLUMNS, a.dtype)}, builder)
