"""AMD's matrix instructions: MFMA on CDNA's wavefronts of 64 lanes, and WMMA on RDNA's of 32."""

from collections.abc import Iterator

import ml_dtypes
import numpy as np

from tilewright.compiler.ir.types import BF16, F16, F32, F64, I8, I32
from tilewright.compiler.isa.arithmetic import chained, rounded_once
from tilewright.compiler.isa.common import define
from tilewright.compiler.isa.matrix import Fragment, MatrixInstruction
from tilewright.compiler.layout import COLUMNS, ROWS, Digit

_TYPES = {dtype.name: dtype.numpy for dtype in (F64, F32, F16, BF16, I8, I32)}
_TYPES["fp8_fp8"] = np.dtype(ml_dtypes.float8_e4m3fnuz)
_C_TYPES = {F64.numpy: "double", F32.numpy: "float", F16.numpy: "HALF", BF16.numpy: "short", I32.numpy: "int"}
# The side of the result, k, the types of the accumulators and of A and B, and how the builtin's name ends.
_CDNA2 = (
    (32, 2, "f32", "f32", "f32"),
    (16, 4, "f32", "f32", "f32"),
    (32, 8, "f32", "f16", "f16"),
    (16, 16, "f32", "f16", "f16"),
    (32, 8, "f32", "bf16", "bf16_1k"),
    (16, 16, "f32", "bf16", "bf16_1k"),
    (16, 4, "f64", "f64", "f64"),
)
_CDNA3 = ((32, 16, "i32", "i8", "_i8"), (16, 32, "i32", "i8", "_i8"), (16, 32, "f32", "fp8_fp8", "_fp8_fp8"))


DS_BPERMUTE = define(
    "ds_bpermute(out u32 d, u32 value, i32 lane)",
    "The value of another lane of the wave.",
    {"amdgcn": "$d = __builtin_amdgcn_ds_bpermute(4 * $lane, $value);"},
    scope="warp",
    effect=("shuffle_indexed",),
)


def _typedef(name: str, element: str, count: int) -> str:
    vector = f" __attribute__((ext_vector_type({count})))" if count > 1 else ""
    return f"typedef {element} {name}{vector};"


def _instruction(name: str, arch: str, k: int, a: Fragment, d: Fragment, call: str) -> MatrixInstruction:
    """`call` is the builtin's, with {} for its first three arguments."""
    element, count = (_C_TYPES[a.dtype], a.size) if a.dtype in _C_TYPES else ("long", 1)
    lines = (
        _typedef("Operand", element, count),
        _typedef("Acc", _C_TYPES[d.dtype], d.size),
        f"const Acc acc = __builtin_amdgcn_{call.format('AS(Operand, $a), AS(Operand, $b), AS(Acc, $d)')};",
        "$d = AS(__typeof__($d), acc);",
    )
    side, fragments = a.lanes[0].size, {"a": a, "b": a.transposed, "d": d}
    rule = chained if a.dtype.itemsize >= 4 else rounded_once
    return MatrixInstruction(name, arch, side, side, k, fragments, {"amdgcn": "\n".join(lines)}, rule)


def _mfma(arch: str, side: int, k: int, acc: str, ab: str, ending: str) -> MatrixInstruction:
    groups, shape = 64 // side, f"{acc}_{side}x{side}x{k}"
    run, height = k // groups, 1 if acc == "f64" else 4
    a = Fragment(_TYPES[ab], (Digit(ROWS, side, 1), Digit(COLUMNS, groups, run)), (Digit(COLUMNS, run, 1),))
    slots = (Digit(ROWS, height, 1), Digit(ROWS, side // (groups * height), groups * height))
    d = Fragment(_TYPES[acc], (Digit(COLUMNS, side, 1), Digit(ROWS, groups, height)), slots)
    return _instruction(f"v_mfma_{shape}_{ab}", arch, k, a, d, f"mfma_{shape}{ending}({{}}, 0, 0, 0)")


def _wmma(arch: str, ab: str) -> MatrixInstruction:
    rows, columns, shape = Digit(ROWS, 16, 1), Digit(COLUMNS, 16, 1), f"f32_16x16x16_{ab}"
    if arch == "gfx1100":  # Each half of the wavefront holds all of A and of B.
        a = Fragment(_TYPES[ab], (rows, Digit(COLUMNS, 2, 0)), (columns,))
        d = Fragment(F32.numpy, (columns, Digit(ROWS, 2, 1)), (Digit(ROWS, 8, 2),))
    else:
        a = Fragment(_TYPES[ab], (rows, Digit(COLUMNS, 2, 4)), (Digit(COLUMNS, 4, 1), Digit(COLUMNS, 2, 8)))
        d = Fragment(F32.numpy, (columns, Digit(ROWS, 2, 8)), (Digit(ROWS, 8, 1),))
    call = f"wmma_{shape}_w32_gfx12({{}})" if arch == "gfx1200" else f"wmma_{shape}_w32({{}})"
    return _instruction(f"v_wmma_{shape}", arch, 16, a, d, call)


def instructions(arch: str) -> Iterator[MatrixInstruction]:
    """For each type, the one that reads the least for its work comes first."""
    if arch in ("gfx1100", "gfx1200"):
        return (_wmma(arch, ab) for ab in ("f16", "bf16"))
    return (_mfma(arch, *row) for row in _CDNA2 + (_CDNA3 if arch == "gfx942" else ()))
