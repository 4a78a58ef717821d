"""What surrounds `mma.sync`, from Ampere on: cp.async, ldmatrix, shuffles, packed arithmetic and Ada's fp8."""

from functools import cache, partial

from tilewright.compiler.ir.nodes import Instruction
from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.common import ptx, wait_group

CP_ASYNC_BYTES = 16
CP_ASYNC = ptx(
    "cp_async(shared target, global source, i32 bytes)",
    "Starts to fill 16 bytes of shared memory: the first `bytes` from the source, and the rest with zeros.",
    "cp.async.cg.shared.global.L2::128B [$target], [$source], 16, $bytes;",
)
CP_ASYNC_COMMIT = ptx("cp_async_commit()", "Commits this thread's copies as a group.", "cp.async.commit_group;")
cp_async_wait = partial(wait_group, "cp_async_wait", "cp.async.wait_group", "cp.async groups are in flight")
LOAD_STREAMING = ptx(
    "load_streaming(inout u32x4 words, global source, i32 remaining)",
    "If anything remains, loads 16 bytes that will not be needed again, so they are the first to leave L1 and L2.",
    "{\n.reg .pred inside;\nsetp.gt.s32 inside, $remaining, 0;\n@inside ld.global.cs.v4.u32 {$words}, [$source];\n}",
)
SHUFFLE_INDEXED = ptx(
    "shuffle_indexed(out f32 result, f32 value, u32 lane)",
    "The value of the lane that the five low bits of `lane` name.",
    "shfl.sync.idx.b32 $result, $value, $lane, 31, 0xffffffff;",
    scope="warp",
)
NAMED_BARRIERS = 16
WARPS_SYNC = ptx(
    "warps_sync(i32 id, i32 threads)",
    "Synchronises the warps that name the same barrier, which have this many threads between them.",
    "bar.sync $id, $threads;",
    scope="warp",
)
WIDEN_E4M3 = ptx("widen_e4m3(out u32 halves, u16 pair)", "Two e4m3 as two f16.", "cvt.rn.f16x2.e4m3x2 $halves, $pair;")
ROUND_E4M3 = ptx(
    "round_e4m3(out u32 codes, f32x4 values)",
    "Rounds four values to e4m3, saturating. The first takes the low byte.",
    "{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, $values[1], $values[0];\n"
    "cvt.rn.satfinite.e4m3x2.f32 high, $values[3], $values[2];\nmov.b32 $codes, {low, high};\n}",
)


@cache
def extreme_or_nan(largest: bool) -> Instruction:
    name, word = ("max", "greater") if largest else ("min", "lesser")
    signature, text = f"{name}_or_nan(out f32 result, f32 x, f32 y)", f"{name}.NaN.f32 $result, $x, $y;"
    return ptx(signature, f"The {word} of two floats, or NaN if either is.", text, effect=("extreme_or_nan", largest))


@cache
def shuffle_xor(dtype: DType, distance: int = 1) -> Instruction:
    return ptx(
        f"shuffle_xor_{distance}_{dtype}(out {dtype} result, {dtype} value)",
        f"Exchanges values between lanes i and i ^ {distance}.",
        f"shfl.sync.bfly.b32 $result, $value, {distance}, 31, 0xffffffff;",
        scope="warp",
        effect=("shuffle_xor", distance),
    )


@cache
def ldmatrix(transposed: bool) -> Instruction:
    name, modifier = ("ldmatrix_transposed", ".trans") if transposed else ("ldmatrix", "")
    return ptx(
        f"{name}(out u32x4 words, shared row)",
        "Loads four 8x8 matrices of b16. Lane i points at row i % 8 of matrix i / 8, and gets a word of each.",
        f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{$words}}, [$row];",
        scope="warp",
        effect=("ldmatrix", transposed),
    )


# ---- Two 16-bit floats in a word, and the bit operations that build them

PERMUTE_BYTES = ptx(
    "permute_bytes(out u32 result, u32 low, u32 high, u32 selector)",
    "Each of the selector's four low nibbles picks one of the eight bytes; its top bit spreads that byte's sign.",
    "prmt.b32 $result, $low, $high, $selector;",
)
_AND_OR = 0xF0 & 0xCC | 0xAA
AND_OR = ptx(
    "and_or(out u32 result, u32 x, u32 mask, u32 y)",
    "x & mask | y. Given two constants, the compiler would take two instructions.",
    f"lop3.b32 $result, $x, $mask, $y, {_AND_OR:#x};",
    effect=("lop3", _AND_OR),
)


@cache
def fma_pairs(dtype: DType) -> Instruction:
    """It also adds and multiplies, for which bf16 has no instructions before Hopper."""
    return ptx(
        f"fma_{dtype}x2(out u32 result, u32 x, u32 y, u32 z)",
        f"x * y + z in each half of the words, rounded once to {dtype}.",
        f"fma.rn.{dtype}x2 $result, $x, $y, $z;",
        effect=("fma_pairs", dtype),
    )


@cache
def spread_half(half: int) -> Instruction:
    name = ("low", "high")[half]
    return ptx(
        f"spread_{name}_half(out u32 pair, u32 word)",
        f"A word's {name} half, twice. Packed arithmetic can do that to an operand for free.",
        f"{{\n.reg .b16 low, high;\nmov.b32 {{low, high}}, $word;\nmov.b32 $pair, {{{name}, {name}}};\n}}",
        effect=("spread_half", half),
    )


@cache
def round_pair(dtype: DType) -> Instruction:
    return ptx(
        f"round_pair_{dtype}(out u32 pair, f32x2 values)",
        f"Rounds two values to {dtype}. The first takes the low half.",
        f"cvt.rn.{dtype}x2.f32 $pair, $values[1], $values[0];",
        effect=("round_pairs", dtype),
    )
