"""Which instruction multiplies a problem's operands, and how fast each card runs it."""

from functools import cache
from typing import NamedTuple

from tilewright.compiler.ir.types import BF16, DTYPES, E4M3, E5M2, F16, F32, F64, I8, U8, DType, as_dtype
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.formats import compute_types
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.schedules.repack import SPLIT_PARTS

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

Only sm_90's are measured. Workstation cards have up to twice GeForce's rates for floats, which changes few choices.
"""
_AMD_RATES = (2560, 0, 1280, 256, 128)


class Arithmetic(NamedTuple):
    instruction: MatrixInstruction
    parts: int = 1
    """Each f32 is split into so many bf16."""


@cache
def _full_precision(arch: str, acc: DType, fp8: bool) -> dict[tuple[DType, DType], MatrixInstruction]:
    """The fastest, by the types that it multiplies. The narrowest come first."""
    known, found = {each.numpy: each for each in DTYPES}, dict[tuple[DType, DType], MatrixInstruction]()
    for each in sorted(instructions(arch).values() if arch else (), key=lambda each: each.dtype.itemsize):
        if each.acc_dtype == acc.numpy and each.spellings and "tf32" not in each.name and each.dtype in known:
            types = known[each.dtype], known[each.fragments["b"].dtype]
            if fp8 or types[0] not in (E4M3, E5M2):
                found.setdefault(types, each)
    return found


def exact_instruction(problem: Problem, target: GpuTarget, fp8: bool = False) -> MatrixInstruction | None:
    """One that takes the operands' exact values. Unless `fp8`, those go to an instruction for f16."""
    offered = _full_precision(target.matrix_cores, accumulator_type(problem.acc), fp8)
    compute = compute_types(*problem.input_types, offered)
    return compute and offered[compute]


def arithmetic_for(problem: Problem, target: GpuTarget) -> Arithmetic | None:
    if problem.precision in _BY_PRECISION and target.has_cp_async:
        name, parts = _BY_PRECISION[problem.precision]
        return Arithmetic(instructions(target.matrix_cores)[name], parts)
    # OpenCL's compiler may be too old for fp8, and failing its trial would cost every matrix instruction.
    instruction = exact_instruction(problem, target, fp8=target.api == "cuda")
    return Arithmetic(instruction) if instruction else None


def rate(instruction: MatrixInstruction, target: GpuTarget) -> int:
    """Multiply-adds in an SM's cycle."""
    return _RATES.get(target.matrix_cores, _AMD_RATES)[_RATE_COLUMNS[as_dtype(instruction.dtype, "dtype")]]
