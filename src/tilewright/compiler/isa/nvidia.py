"""NVIDIA's matrix instructions: mma.sync, and wgmma as the table shows it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tilewright.compiler.ir.types import BF16, E4M3, E5M2, F16, F32, F64, I8, I32, U8, DType
from tilewright.compiler.isa.arithmetic import Aligned, Array, Rule, chained, rounded_once
from tilewright.compiler.isa.common import ptx_type
from tilewright.compiler.isa.matrix import Fragment, MatrixInstruction
from tilewright.compiler.layout import COLUMNS, ROWS, Digit

FP8_SUM_BITS = 13
"""The fraction bits that Hopper's wgmma and Ada's mma.sync keep when they add products of fp8."""
FP8_RULES = {89: Aligned(16, FP8_SUM_BITS, FP8_SUM_BITS), 90: Aligned(32, FP8_SUM_BITS, FP8_SUM_BITS)}
"""Of those two, by compute capability."""
_TYPES = {"f16": F16, "bf16": BF16, "tf32": F32, "f32": F32, "f64": F64, "s8": I8, "u8": U8, "s32": I32}
_TYPES |= {"e4m3": E4M3, "e5m2": E5M2}
# m, k, and the types of the accumulators and of A and B. n is always 8.
_AMPERE = (
    *((16, k, "f32", ab) for k in (16, 8) for ab in ("f16", "bf16")),
    *((16, k, "f16", "f16") for k in (16, 8)),
    *((16, k, "f32", "tf32") for k in (8, 4)),
    *((16, k, "s32", ab) for k in (32, 16) for ab in ("s8", "u8")),
    (8, 4, "f64", "f64"),
)
_ADA = tuple((16, 32, "f32", ab) for ab in ("e4m3", "e5m2", "e4m3.e5m2", "e5m2.e4m3"))
_HOPPER = tuple((16, k, "f64", "f64") for k in (8, 16, 4))


def _fp8_as_f16(a: Array, b: Array, c: Array) -> Array:
    """What ptxas makes of fp8 for Hopper and the B200: an f16 mma for each half of the words, and then an addition."""
    order = np.argsort(np.arange(a.shape[-1]) & 2, kind="stable")
    halves = a[..., order].astype(np.float16), b[..., order, :].astype(np.float16)
    return np.asarray(c + Aligned(16, 25)(*halves, np.zeros_like(c)))


def _rule(capability: int, dtype: DType) -> Rule:
    """Of mma.sync."""
    if dtype.is_integer:
        return rounded_once
    if dtype is F64:
        return chained
    if dtype.size == 1 and capability < 120:
        return FP8_RULES[capability] if capability == 89 else _fp8_as_f16
    return Aligned(32 // dtype.size, 25) if capability >= 90 else Aligned(16 // dtype.size, 24)


def _fragments(m: int, n: int, k: int, dtype: DType, acc: DType) -> dict[str, Fragment]:
    """Four neighbouring lanes share a row of A, or a column of B, a word each. A warp has at most 16 rows."""
    run = max(1, 4 // dtype.size)
    rows, halves = Digit(ROWS, 8, 1), Digit(ROWS, min(m, 16) // 8, 8)
    warps = Digit(ROWS, max(1, m // 16), 16)

    def along_k(axis: int) -> tuple[Digit, Digit, Digit]:
        return Digit(axis, run, 1), Digit(axis, 4, run), Digit(axis, k // (4 * run), 4 * run)

    (a_word, a_lanes, a_rest), (b_word, b_lanes, b_rest) = along_k(COLUMNS), along_k(ROWS)
    d_slots = (Digit(COLUMNS, 2, 1), halves, Digit(COLUMNS, n // 8, 8))
    return {
        "a": Fragment(dtype.numpy, (a_lanes, rows, warps), (a_word, halves, a_rest)),
        "b": Fragment(dtype.numpy, (b_lanes, Digit(COLUMNS, 8, 1)), (b_word, b_rest)),
        "d": Fragment(acc.numpy, (Digit(COLUMNS, 4, 2), rows, warps), d_slots),
    }


def _with_operands_as_bits(text: str, fragments: dict[str, Fragment]) -> str:
    """tf32 is held in f32 values, but PTX takes it only from untyped registers."""
    for name in "ab":
        slots = range(fragments[name].size)
        moves = "".join(f"mov.b32 {name}{slot}, ${name}[{slot}];\n" for slot in slots)
        registers = ", ".join(f"{name}{slot}" for slot in slots)
        text = f".reg .b32 {registers};\n{moves}" + text.replace(f"{{${name}}}", f"{{{registers}}}")
    return f"{{\n{text}\n}}"


def instructions(arch: str) -> Iterator[MatrixInstruction]:
    """For each type, the fastest comes first."""
    capability = int(arch.removeprefix("sm_"))
    # Later cards keep Hopper's shapes for f64, but not their rate.
    for m, k, acc, ab in _HOPPER * (capability == 90) + _AMPERE + _ADA * (capability >= 89):
        a, b = ab.split(".") if "." in ab else (ab, ab)
        shape, dtype = f"m{m}n8k{k}", _TYPES[a]
        text = f"mma.sync.aligned.{shape}.row.col.{acc}.{a}.{b}.{acc}\n{{$d}}, {{$a}}, {{$b}}, {{$d}};"
        fragments = _fragments(m, 8, k, dtype, _TYPES[acc])
        fragments["b"] = replace(fragments["b"], dtype=_TYPES[b].numpy)
        text = _with_operands_as_bits(text, fragments) if ab == "tf32" else text
        name = f"mma.{shape}.{acc}.{ab}"
        yield MatrixInstruction(name, arch, m, 8, k, fragments, {"ptx": text}, _rule(capability, dtype))
    if arch == "sm_90":
        yield from _wgmmas(arch)


def _wgmmas(arch: str) -> Iterator[MatrixInstruction]:
    """Being asynchronous, they are spelled in `tilewright.compiler.isa.hopper`, beside their fences."""
    for dtype in (F16, BF16, F32, E4M3, E5M2, I8, U8):
        acc, k = I32 if dtype.is_integer else F32, 32 // dtype.size
        rule = FP8_RULES[90] if dtype in (E4M3, E5M2) else _rule(90, dtype)
        for n in (n for n in range(8, 257, 8) if dtype.is_float or n <= 32 or n % 16 == 0):
            fragments = _fragments(64, n, k, dtype, acc)
            del fragments["b"]
            name = f"wgmma.m64n{n}k{k}.{ptx_type(acc, is_accumulator=True)}.{ptx_type(dtype)}"
            yield MatrixInstruction(name, arch, 64, n, k, fragments, {}, rule)
