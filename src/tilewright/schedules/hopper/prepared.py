"""A problem as the kernel sees it: its arithmetic, and what is repacked first."""

from __future__ import annotations

from functools import cached_property, lru_cache

from tilewright.compiler.ir.types import BF16, E4M3, E5M2, F16, F32, I8, I32, U8
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div
from tilewright.gemm.formats import compute_types
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.hopper.tiling import Arithmetic
from tilewright.schedules.hopper.tma import suits_tma
from tilewright.schedules.quantised.activations import Quantising
from tilewright.schedules.repack import SPLIT_PAIRS, Packing, Repacking

_WGMMA_TYPES = {
    I32: [(a, b) for a in (I8, U8) for b in (I8, U8)],
    F32: [(a, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2)] + [(F16, F16), (BF16, BF16)],
}
_BY_PRECISION = {"tf32": Arithmetic(F32, F32), "split": Arithmetic(BF16, BF16, promotes=True, pairs=SPLIT_PAIRS)}


@lru_cache(64)
def arithmetic_for(problem: Problem) -> Arithmetic | None:
    if problem.precision in _BY_PRECISION:
        return _BY_PRECISION[problem.precision]
    types = compute_types(*problem.input_types, _WGMMA_TYPES.get(accumulator_type(problem.acc), ()))
    return types and Arithmetic(*types, promotes=types[0] in (E4M3, E5M2))


class Prepared:
    """A problem as the kernel sees it. An operand that TMA cannot read, or wgmma cannot take, is repacked first."""

    def __init__(self, problem: Problem, arithmetic: Arithmetic, builder: ProgramBuilder | None = None) -> None:
        self.arithmetic = arithmetic
        self.repacking: Repacking | Quantising
        if arithmetic.is_scaled:
            self.repacking = Quantising(problem, arithmetic.b, builder)
        else:
            self.repacking = Repacking(problem, self._packings(problem), builder)
        self.problem, self.signature = self.repacking.problem, self.repacking.problem.signature
        self.total_steps = ceil_div(self.problem.k, arithmetic.depth * arithmetic.parts) * len(arithmetic.pairs)
        self.num_steps = ceil_div(self.total_steps, problem.splits)
        """Of the longest split."""

    def _packings(self, problem: Problem) -> dict[str, Packing]:
        arithmetic, packings = self.arithmetic, dict[str, Packing]()
        staged_types = problem.a[0].dtype if arithmetic.register_a else arithmetic.a, arithmetic.b
        for operands, dtype in zip((problem.a, problem.b), staged_types, strict=True):
            if operands[0].quantisation:
                continue
            # Two As, or two Bs, share a stage, so they must be contiguous along the same axis.
            may_be_mn_major = dtype.size == 2 and arithmetic.parts == 1
            axis = operands[0].nearest_axis if may_be_mn_major else operands[0].role.k_axis
            unfit = (each for each in operands if each.dtype is not dtype or not suits_tma(each, axis))
            packings |= {each.name: Packing(axis, dtype, arithmetic.parts) for each in unfit}
            # cp.async copies whole vectors along K, and does not round to tf32.
            if (only := operands[0]).gather and (only.type.vector == 1 or not only.is_k_major or dtype is F32):
                packings[only.name] = Packing(axis, dtype, arithmetic.parts)
        return packings

    @cached_property
    def read_bytes(self) -> int:
        inputs = (each for each in self.problem.arrays if not each.role.is_result)
        return sum(each.distinct_bytes(self.problem.batch) for each in inputs)


_prepared = lru_cache(64)(Prepared)


def prepare(problem: Problem, swapped: bool, arithmetic: Arithmetic | None = None) -> Prepared:
    """Once, for all the tilings that are ranked."""
    problem = problem.transposed if swapped else problem
    arithmetic = arithmetic or arithmetic_for(problem)
    assert arithmetic
    return _prepared(problem, arithmetic)
