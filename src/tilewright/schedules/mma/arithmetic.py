"""Which instruction multiplies a problem's operands, and how fast each card runs it."""

from functools import cache, lru_cache
from itertools import product
from typing import NamedTuple

from tilewright.compiler.ir.types import BF16, DTYPES, E4M3, E5M2, F16, F32, F64, I8, U8, DType, as_dtype
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.isa.table import full_precision, instructions
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.formats import compute_types
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.repack import SPLIT_PARTS

FP8 = (E4M3, E5M2)
_BY_PRECISION = {"tf32": ("mma.m16n8k8.f32.tf32", 1), "split": ("mma.m16n8k16.f32.bf16", SPLIT_PARTS)}
_RATE_COLUMNS = {I8: 0, U8: 0, E4M3: 1, E5M2: 1, F16: 2, BF16: 2, F32: 3, F64: 4}
_GEFORCE_RATES = (1024, 512, 256, 128, 2)
_RATES = {
    "sm_80": (1700, 0, 850, 425, 60),
    "sm_86": _GEFORCE_RATES,
    "sm_89": _GEFORCE_RATES,
    "sm_90": (2560, 1100, 1280, 560, 128),
    "sm_100": (2048, 900, 1024, 450, 64),
    "sm_120": _GEFORCE_RATES,
}
"""The multiply-adds that an SM sustains in a cycle: of 8-bit integers, fp8, 16-bit floats, 32-bit floats and f64.

Only sm_90's for integers, 16-bit floats and f64 are measured. Workstation cards have up to twice GeForce's rates for
floats, which changes few choices.
"""
_AMD_RATES = (2560, 0, 1280, 256, 128)


class Arithmetic(NamedTuple):
    instruction: MatrixInstruction
    parts: int = 1
    """Each f32 is split into so many bf16."""

    @property
    def dtype(self) -> DType:
        return as_dtype(self.instruction.dtype, "dtype")


@cache
def _by_types(arch: str, acc: DType) -> dict[tuple[DType, DType], MatrixInstruction]:
    """The fastest at full precision, by the types that it multiplies."""
    usable = [each for each in full_precision(arch) if each.acc_dtype == acc.numpy]
    narrowest_first = sorted(DTYPES, key=lambda dtype: dtype.size)
    by_type = {dtype: [each for each in usable if each.dtype == dtype.numpy] for dtype in narrowest_first}
    return {(dtype, dtype): found[0] for dtype, found in by_type.items() if found}


def exact_instruction(problem: Problem, target: GpuTarget) -> MatrixInstruction | None:
    offered = _by_types(target.matrix_cores, accumulator_type(problem.acc))
    compute = compute_types(*problem.input_types, offered)
    return compute and offered[compute]


@lru_cache(64)
def arithmetic_for(problem: Problem, target: GpuTarget) -> Arithmetic | None:
    if problem.precision in _BY_PRECISION and target.has_cp_async:
        name, parts = _BY_PRECISION[problem.precision]
        return Arithmetic(instructions(target.matrix_cores)[name], parts)
    # Not under OpenCL, whose compiler may be too old: a failed trial would cost every matrix instruction.
    has_fp8 = target.capability >= 89 and target.has_cp_async and accumulator_type(problem.acc) is F32
    if has_fp8 and (types := compute_types(*problem.input_types, product(FP8, FP8))):
        name = ".".join(dict.fromkeys(each.name for each in types))
        return Arithmetic(instructions(target.matrix_cores)[f"mma.m16n8k32.f32.{name}"])
    instruction = exact_instruction(problem, target)
    return Arithmetic(instruction) if instruction else None


def rate(dtype: DType, target: GpuTarget) -> int:
    """Multiply-adds in an SM's cycle."""
    return _RATES.get(target.matrix_cores, _AMD_RATES)[_RATE_COLUMNS[dtype]]
