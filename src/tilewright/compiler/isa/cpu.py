"""The CPUs' table look-ups, and their dot products, which add up the elements that share a 32-bit lane.

None saturates, and those for bf16 take subnormal inputs and sums as zero.
Each is spelt a second time in plain arithmetic, for a processor that lacks it.
"""

import re
from functools import cache

from tilewright.compiler.ir.nodes import Call, Instruction, Kernel, walk
from tilewright.compiler.ir.types import BF16, F32, I8, I16, I32, U8, DType, Type
from tilewright.compiler.isa.common import define

PLAIN_LLVM = "plain llvm"
"""Avoids the instructions that only some processors have. LLVM aborts on one that it cannot select."""
POOLED_LLVM = "pooled llvm"
"""For a kernel that runs on our thread pool, as an exported one does not."""

RETURN_IF_INTERRUPTED = define(
    "return_if_interrupted()",
    "Ends the block if Ctrl-C has abandoned the launch.",
    {
        "llvm": "",
        POOLED_LLVM: "$abandoned = call i1 @tilewright_is_abandoned(ptr %.scratch)\n"
        "br i1 $abandoned, label $stop, label $resume\n$stop:\nret void\n$resume:",
    },
)

_EXTENSIONS: dict[str, tuple[str, ...]] = {
    "avx512bf16": ("vdpbf16ps", "vcvtne2ps2bf16"),
    "amx-bf16": ("tdpbf16ps",),
    "amx-int8": ("tdpbssd", "tdpbsud", "tdpbusd", "tdpbuud"),
    "i8mm": ("smmla", "ummla", "usmmla"),
    "bf16": ("bfmmla",),
}


def extensions_used(kernel: Kernel) -> set[str]:
    """By their names in `CpuTarget.extensions`."""
    names = {each.instruction.name for each in walk(kernel.body) if isinstance(each, Call)}
    return {extension for extension, own in _EXTENSIONS.items() if any(name.startswith(own) for name in names)}


@cache
def reinterpret(old: Type, new: Type) -> Instruction:
    """For integers, or vectors of them."""
    source, result = (f"<{x.lanes} x i{x.dtype.bits}>" if x.lanes > 1 else f"i{x.dtype.bits}" for x in (old, new))
    spelling = f"bitcast {source} $old to {result}"
    return define(f"reinterpret(out {new} new, {old} old)", "The same bits, in other lanes.", {"llvm": spelling})


def as_words(elements: Type) -> Instruction:
    return reinterpret(elements, Type(I32, elements.lanes * elements.dtype.size // 4))


@cache
def permute(lanes: int, native: bool = False) -> Instruction:
    """LLVM recognises the plain steps as a variable shuffle, but keeps their mask. `native` is AVX-512's own."""
    wrapping = f"$wrapped = and <{lanes} x i32> $indices, splat (i32 {lanes - 1})\n"
    spelling = wrapping + _lane_by_lane("$table", "$wrapped", lanes, "float", "i32").replace("$found = ", "")
    signature = f"permute(out f32x{lanes} entries, f32x{lanes} table, u32x{lanes} indices)"
    own = "call <16 x float> @llvm.x86.avx512.permvar.sf.512(<16 x float> $table, <16 x i32> $indices)"
    spellings = {"llvm": own, PLAIN_LLVM: spelling} if native else {"llvm": spelling}
    return define(signature, "The table's entries, at the low bits of each index.", spellings)


def _lane_by_lane(table: str, indices: str, lanes: int, element: str, index: str) -> str:
    """Lines that end by naming the table's entries `$found`."""
    lines, vector, so_far = [], f"<{lanes} x {element}>", "poison"
    for lane in range(lanes):
        more = "$found" if lane == lanes - 1 else f"$first{lane}"
        lines.append(f"$index{lane} = extractelement <{lanes} x {index}> {indices}, i32 {lane}")
        lines.append(f"$entry{lane} = extractelement {vector} {table}, {index} $index{lane}")
        lines.append(f"{more} = insertelement {vector} {so_far}, {element} $entry{lane}, i32 {lane}")
        so_far = more
    return "\n".join(lines)


@cache
def pmaddwd(lanes: int) -> Instruction:
    words, halves = f"<{lanes} x i32>", f"<{2 * lanes} x i16>"
    intrinsic = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}[lanes]
    spelling = (
        f"$0 = bitcast {words} $x to {halves}\n"
        f"$1 = bitcast {words} $y to {halves}\n"
        f"$2 = call {words} @llvm.x86.{intrinsic}({halves} $0, {halves} $1)\n"
        f"add {words} $acc, $2"
    )
    return _dot("pmaddwd", lanes, I16, I16, spelling)


@cache
def pmaddubsw(lanes: int) -> Instruction:
    """The one that could overflow: its sums are the two halves of each lane."""
    words, halves, octets = (f"<{lanes * 32 // bits} x i{bits}>" for bits in (32, 16, 8))
    intrinsic = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[lanes]
    wide = f"<{4 * lanes} x i16>"
    even, odd = (", ".join(f"i32 {at}" for at in range(first, 4 * lanes, 2)) for first in (0, 1))
    products = {
        "llvm": f"$pairs = call {halves} @llvm.x86.{intrinsic}({octets} $unsigned, {octets} $signed)",
        PLAIN_LLVM: f"$0 = zext {octets} $unsigned to {wide}\n$1 = sext {octets} $signed to {wide}\n"
        f"$2 = mul {wide} $0, $1\n$even = shufflevector {wide} $2, {wide} poison, <{2 * lanes} x i32> <{even}>\n"
        f"$odd = shufflevector {wide} $2, {wide} poison, <{2 * lanes} x i32> <{odd}>\n"
        f"$pairs = add {halves} $even, $odd",
    }
    before = f"$signed = bitcast {words} $x to {octets}\n$unsigned = bitcast {words} $y to {octets}\n"
    after = (
        f"\n$old = bitcast {words} $acc to {halves}\n$new = add {halves} $old, $pairs\nbitcast {halves} $new to {words}"
    )
    signature = f"pmaddubsw(inout i32x{lanes} acc, i32x{lanes} x, i32x{lanes} y)"
    spellings = {language: before + text + after for language, text in products.items()}
    return define(signature, "Adds 2 products of i8 and u8 to each half of each lane.", spellings)


@cache
def shuffle_bytes(lanes: int, neon: bool) -> Instruction:
    words, octets = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    x86 = {4: "ssse3.pshuf.b.128", 8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}[lanes]
    intrinsic = "aarch64.neon.tbl1.v16i8" if neon else f"x86.{x86}"
    found = {
        "llvm": f"$found = call {octets} @llvm.{intrinsic}({octets} $from, {octets} $at)",
        PLAIN_LLVM: _lane_by_lane("$from", "$at", 4 * lanes, "i8", "i8"),
    }
    before = f"$from = bitcast {words} $table to {octets}\n$at = bitcast {words} $indices to {octets}\n"
    spellings = {language: f"{before}{text}\nbitcast {octets} $found to {words}" for language, text in found.items()}
    signature = f"shuffle_bytes(out u32x{lanes} entries, u32x{lanes} table, u32x{lanes} indices)"
    return define(signature, "Looks each byte up in a table of 16, which fills each 16 bytes of `table`.", spellings)


@cache
def vpdpbusd(lanes: int, x: DType) -> Instruction:
    """`y` has the other sign than `x`."""
    words = f"<{lanes} x i32>"
    unsigned, signed = ("$x", "$y") if x is U8 else ("$y", "$x")
    intrinsic = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
    spelling = f"call {words} @{intrinsic}({words} $acc, {words} {unsigned}, {words} {signed})"
    return _dot("vpdpbusd", lanes, x, I8 if x is U8 else U8, spelling)


@cache
def neon_dot(both: DType) -> Instruction:
    name = "udot" if both is U8 else "sdot"
    spelling = (
        "$0 = bitcast <4 x i32> $x to <16 x i8>\n"
        "$1 = bitcast <4 x i32> $y to <16 x i8>\n"
        f"call <4 x i32> @llvm.aarch64.neon.{name}.v4i32.v16i8(<4 x i32> $acc, <16 x i8> $1, <16 x i8> $0)"
    )
    return _dot(name, 4, both, both, spelling)


@cache
def vdpbf16ps(lanes: int) -> Instruction:
    floats, words, halves = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    spelling = (
        f"$0 = bitcast {words} $x to {halves}\n$1 = bitcast {words} $y to {halves}\n"
        f"call {floats} @llvm.x86.avx512bf16.dpbf16ps.{32 * lanes}({floats} $acc, {halves} $0, {halves} $1)"
    )
    return _dot("vdpbf16ps", lanes, BF16, BF16, spelling)


@cache
def mmla(x: DType, y: DType) -> Instruction:
    """Arm's product of two matrices of 2 rows by 2 words. The second is transposed. There is none for i8 with u8."""
    name = {(BF16, BF16): "bfmmla", (I8, I8): "smmla", (U8, U8): "ummla", (U8, I8): "usmmla"}[x, y]
    acc, sums, elements = (F32, "<4 x float>", "<8 x bfloat>") if x is BF16 else (I32, "<4 x i32>", "<16 x i8>")
    own = (
        f"$0 = bitcast <4 x i32> $x to {elements}\n$1 = bitcast <4 x i32> $y to {elements}\n"
        f"call {sums} @llvm.aarch64.neon.{name}{'' if x is BF16 else '.v4i32.v16i8'}"
        f"({sums} $acc, {elements} $0, {elements} $1)"
    )
    lines = []
    for word, before in enumerate(("$acc", "$sum_0")):  # A dot product for each word, in names of its own.
        for operand, rows in (("x", (0, 0, 2, 2)), ("y", (0, 2, 0, 2))):
            chosen = ", ".join(f"i32 {row + word}" for row in rows)
            lines.append(
                f"${operand}_{word} = shufflevector <4 x i32> ${operand}, <4 x i32> poison, <4 x i32> <{chosen}>"
            )
        lines.append(re.sub(r"\$\w+", rf"\g<0>_{word}", plain_dot(4, x, y)).replace(f"$acc_{word}", before))
    spellings = {"llvm": own, PLAIN_LLVM: "\n".join(lines).replace("$sum_1 = ", "")}
    summary = f"Adds a 2×2 product of {x} and {y}, row by row."
    return define(f"{name}(inout {acc}x4 acc, i32x4 x, i32x4 y)", summary, spellings)


@cache
def zip_words(half: int) -> Instruction:
    """Written as a pick from two vectors, this takes LLVM three instructions."""
    chosen = ", ".join(f"i32 {2 * half + lane}" for lane in (0, 4, 1, 5))
    spelling = f"shufflevector <4 x i32> $x, <4 x i32> $y, <4 x i32> <{chosen}>"
    signature = f"zip{half + 1}(out i32x4 words, i32x4 x, i32x4 y)"
    return define(signature, "Interleaves one half of each vector.", {"llvm": spelling})


def _dot(name: str, lanes: int, x: DType, y: DType, spelling: str) -> Instruction:
    signature = f"{name}(inout {Type(F32 if x.is_float else I32, lanes)} acc, i32x{lanes} x, i32x{lanes} y)"
    summary = f"Adds {4 // x.size} products of {x} and {y} to each lane."
    return define(signature, summary, {"llvm": spelling, PLAIN_LLVM: plain_dot(lanes, x, y).replace("$sum = ", "")})


def plain_dot(lanes: int, x: DType, y: DType) -> str:
    """Lines that add the products in each lane of `$x` and `$y` to `$acc`, and end by naming that `$sum`."""
    return _plain_bf16_dot(lanes) if x is BF16 else _plain_integer_dot(lanes, x, y)


def _plain_integer_dot(lanes: int, x: DType, y: DType) -> str:
    group, words = 4 // x.size, f"<{lanes} x i32>"
    narrow, wide = (f"<{lanes * group} x i{bits}>" for bits in (x.bits, 32))
    lines = []
    for name, dtype in (("x", x), ("y", y)):
        lines.append(f"${name}_narrow = bitcast {words} ${name} to {narrow}")
        lines.append(f"${name}_wide = {'s' if dtype.kind == 'int' else 'z'}ext {narrow} ${name}_narrow to {wide}")
    lines.append(f"$products = mul {wide} $x_wide, $y_wide")
    total = "$acc"
    for place in range(group):
        chosen = ", ".join(f"i32 {lane * group + place}" for lane in range(lanes))
        lines.append(f"$part{place} = shufflevector {wide} $products, {wide} poison, {words} <{chosen}>")
        lines.append(f"$total{place} = add {words} {total}, $part{place}")
        total = f"$total{place}"
    return "\n".join(lines).replace(f"{total} = ", "$sum = ")


def _plain_bf16_dot(lanes: int) -> str:
    """The high halves first, with one rounding for each half."""
    floats, words = f"<{lanes} x float>", f"<{lanes} x i32>"

    def flushed(name: str, value: str) -> str:
        return (
            f"{name}_size = call {floats} @llvm.fabs.v{lanes}f32({floats} {value})\n"
            f"{name}_tiny = fcmp olt {floats} {name}_size, splat (float 0x3810000000000000)\n"
            f"{name} = select <{lanes} x i1> {name}_tiny, {floats} zeroinitializer, {floats} {value}"
        )

    lines, before = [], "$acc"
    for half, opcode, operand, after in (("high", "and", -0x10000, "$half"), ("low", "shl", 16, "$sum")):
        for source, name in (("$x", f"$x_{half}"), ("$y", f"$y_{half}")):
            lines.append(f"{name}_bits = {opcode} {words} {source}, splat (i32 {operand})")
            lines += [f"{name}_raw = bitcast {words} {name}_bits to {floats}", flushed(name, f"{name}_raw")]
        terms = ", ".join(f"{floats} {each}" for each in (f"$x_{half}", f"$y_{half}", before))
        lines += [f"${half} = call {floats} @llvm.fmuladd.v{lanes}f32({terms})", flushed(after, f"${half}")]
        before = after
    return "\n".join(lines)


@cache
def any_subnormal(lanes: int) -> Instruction:
    spelling = (
        f"$each = call <{lanes} x i1> @llvm.is.fpclass.v{lanes}f32(<{lanes} x float> $x, i32 144)\n"
        f"call i1 @llvm.vector.reduce.or.v{lanes}i1(<{lanes} x i1> $each)"
    )
    return define(f"any_subnormal(out bool found, f32x{lanes} x)", "Whether any lane is subnormal.", {"llvm": spelling})


VCVTNE2PS2BF16 = define(
    "vcvtne2ps2bf16(out bf16x32 rounded, f32x16 low, f32x16 high)",
    "Rounds two vectors to nearest even, and takes subnormals as zero.",
    {
        "llvm": "$0 = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512"
        "(<16 x float> $high, <16 x float> $low)\nbitcast <32 x bfloat> $0 to <32 x i16>",
        PLAIN_LLVM: "$x = shufflevector <16 x float> $low, <16 x float> $high, "
        f"<32 x i32> <{', '.join(f'i32 {lane}' for lane in range(32))}>\n"
        "$bits = bitcast <32 x float> $x to <32 x i32>\n$top = lshr <32 x i32> $bits, splat (i32 16)\n"
        "$odd = and <32 x i32> $top, splat (i32 1)\n$half = add <32 x i32> $odd, splat (i32 32767)\n"
        "$sum = add <32 x i32> $bits, $half\n$near = lshr <32 x i32> $sum, splat (i32 16)\n"
        "$nan = fcmp uno <32 x float> $x, $x\n$quiet = or <32 x i32> $top, splat (i32 64)\n"
        "$normal = select <32 x i1> $nan, <32 x i32> $quiet, <32 x i32> $near\n"
        "$tiny = call <32 x i1> @llvm.is.fpclass.v32f32(<32 x float> $x, i32 144)\n"
        "$zero = and <32 x i32> $top, splat (i32 32768)\n"
        "$wide = select <32 x i1> $tiny, <32 x i32> $zero, <32 x i32> $normal\ntrunc <32 x i32> $wide to <32 x i16>",
    },
)
