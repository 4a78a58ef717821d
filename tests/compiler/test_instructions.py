"""The instruction table. Lane maps and arithmetic are stated a second time here, from the vendors' manuals."""

import math
from fractions import Fraction

import numpy as np
import pytest
from support import F16, F32, F64, assert_equal, integers

import tilewright as tw
from tilewright.compiler.isa.arithmetic import fused_multiply_add
from tilewright.compiler.isa.table import ARCHITECTURES, instructions

EVERY = [each for arch in ARCHITECTURES for each in instructions(arch).values() if each.n in (8, 16, 32, 112, 256)]


def mfma_maps(side, run):
    d = {16: lambda x, s: (4 * (x // 16) + s, x % 16), 32: lambda x, s: (8 * (s // 4) + 4 * (x // 32) + s % 4, x % 32)}
    return lambda x, s: (x % side, run * (x // side) + s), lambda x, s: (run * (x // side) + s, x % side), d[side]


def mma_maps(run):
    return (
        lambda x, s: (x // 4 + 8 * (s // run % 2), x % 4 * run + s % run + 4 * run * (s // run // 2)),
        lambda x, s: (x % 4 * run + s % run + 4 * run * (s // run), x // 4),
        lambda x, s: (x // 4 + 8 * (s // 2), x % 4 * 2 + s % 2),
    )


def maps(instruction):
    """For a, b and d: the row and column in lane x, slot s."""
    name = instruction.name
    if name.startswith("wgmma"):
        a = mma_maps(4 // instruction.dtype.itemsize)[0]
        return (
            lambda x, s: (16 * (x // 32) + a(x % 32, s)[0], a(x % 32, s)[1]),
            None,
            lambda x, s: (16 * (x // 32) + x % 32 // 4 + 8 * (s // 2 % 2), 8 * (s // 4) + x % 4 * 2 + s % 2),
        )
    if name.startswith("mma"):
        return mma_maps(max(1, 4 // instruction.dtype.itemsize))
    if name == "v_mfma_f64_16x16x4_f64":
        return *mfma_maps(16, 1)[:2], lambda x, s: (4 * s + x // 16, x % 16)
    if name.startswith("v_mfma"):
        return mfma_maps(instruction.m, instruction.m * instruction.k // 64)
    if instruction.arch == "gfx1100":
        return lambda x, s: (x % 16, s), lambda x, s: (s, x % 16), lambda x, s: (2 * s + x // 16, x % 16)
    return (
        lambda x, s: (x % 16, 8 * (s // 4) + 4 * (x // 16) + s % 4),
        lambda x, s: (8 * (s // 4) + 4 * (x // 16) + s % 4, x % 16),
        lambda x, s: (8 * (x // 16) + s, x % 16),
    )


def slots(instruction, operand, matrix):
    if operand == "b" and instruction.name.startswith("wgmma"):
        return matrix
    return matrix[*np.moveaxis(instruction.layout(operand), -1, 0)]


@pytest.mark.parametrize("instruction", EVERY, ids=lambda each: f"{each.arch}-{each.name}")
def test_layouts_and_products(instruction):
    m, n, k = instruction.m, instruction.n, instruction.k
    copies = 2 if instruction.arch == "gfx1100" else 1
    for operand, place, size in zip("abd", maps(instruction), (m * k * copies, k * n * copies, m * n), strict=True):
        if place:
            expected = [[place(x, s) for s in range(size // instruction.lanes)] for x in range(instruction.lanes)]
            assert_equal(instruction.layout(operand), np.array(expected))
    a, b, c = (integers(shape, np.uint8, seed).astype(int) for seed, shape in enumerate([(m, k), (k, n), (m, n)]))
    result = instruction(*(slots(instruction, operand, each) for operand, each in zip("abc", (a, b, c), strict=True)))
    assert_equal(result, slots(instruction, "d", a @ b + c), instruction.acc_dtype)


def dot(name, arch, x, y, c=0.0):
    instruction = tw.instruction(name, arch)
    a, b = np.zeros((instruction.m, instruction.k)), np.zeros((instruction.k, instruction.n))
    a[0, : len(x)], b[: len(y), 0] = x, y
    return instruction(slots(instruction, "a", a), slots(instruction, "b", b), c)[0, 0]


def aligned_sum(x, y, c):
    """Hopper's rule for f16, in exact fractions."""

    def exponent(value, least):
        return max(math.frexp(value)[1] - 1, least)

    pairs = [(float(p), float(q)) for p, q in zip(x, y, strict=True) if p and q]
    unit = Fraction(2) ** (max([exponent(p, -14) + exponent(q, -14) for p, q in pairs] + [exponent(c, -126)]) - 25)
    total = sum(math.trunc(Fraction(term) / unit) for term in [p * q for p, q in pairs] + [c]) * unit
    last_place = Fraction(2) ** (exponent(total, -126) - 23)
    return float(math.trunc(total / last_place) * last_place)


def test_hopper_aligns_truncates_and_rounds_toward_zero():
    generator = np.random.default_rng(0)
    for _ in range(200):
        x, y = (generator.standard_normal((2, 16)) * 2.0 ** generator.integers(-18, 4, (2, 16))).astype(F16)
        c = float(np.float32(generator.standard_normal() * 2.0 ** generator.integers(-20, 4)))
        assert dot("mma.m16n8k16.f32.f16", "sm_90", x, y, c) == aligned_sum(x, y, c)


def test_hopper_keeps_one_bit_more_than_ampere():
    x, y = [1] + [2**-12] * 4, [1] + [2**-13] * 4
    assert [dot("mma.m16n8k16.f32.f16", arch, x, y) for arch in ("sm_90", "sm_80")] == [1 + 2**-23, 1]


def test_special_values():
    name = "mma.m16n8k16.f32.bf16"
    assert dot(name, "sm_90", [np.inf, 1], [1, 1]) == dot(name, "sm_90", [2.0**100], [2.0**100]) == np.inf
    assert np.isnan([dot(name, "sm_90", [np.inf], [0]), dot(name, "sm_90", [np.inf, np.inf], [1, -1])]).all()
    assert dot("mma.m16n8k8.f32.tf32", "sm_90", [1 + 2**-10 + 2**-11], [1]) == 1 + 2**-10
    assert dot("v_mfma_i32_16x16x32_i8", "gfx942", [-128], [-128], 2**31 - 1) == -(2**31) + 16383
    assert dot("v_mfma_f32_16x16x32_fp8_fp8", "gfx942", [240], [2**-10]) == 240 / 1024


def test_mfma_in_f32_is_a_chain_in_the_order_of_k():
    assert dot("v_mfma_f32_16x16x4_f32", "gfx942", [2**24, 1, 1, -(2**24)], [1] * 4) == 0
    assert dot("v_mfma_f32_16x16x4_f32", "gfx942", [1, 1, 2**24, -(2**24)], [1] * 4) == 2


@pytest.mark.parametrize("dtype", [F16, F32, F64], ids=str)
def test_a_fused_multiply_add_rounds_once(dtype):
    bits, generator = np.finfo(dtype).nmant, np.random.default_rng(0)
    x, y, z = generator.standard_normal((3, 300)).astype(dtype)
    # Products a hair to either side of half an ulp of z, and products that z nearly cancels.
    hair = 2.0 ** -generator.integers(bits // 2, bits + 1, 100)
    x[:100], y[:100], z[:100] = 1 + hair, (1 - hair) / 2, 2**bits + generator.integers(0, 9, 100)
    z[100:200] = -x[100:200] * y[100:200]
    for *each, result in zip(x, y, z, fused_multiply_add(x, y, z), strict=True):
        exact = Fraction(float(each[0])) * Fraction(float(each[1])) + Fraction(float(each[2]))
        neighbours = [np.nextafter(result, dtype.type(end)) for end in (-np.inf, np.inf)]
        assert all(abs(Fraction(float(result)) - exact) <= abs(Fraction(float(other)) - exact) for other in neighbours)


def test_an_instruction_is_found_by_name_or_the_nearest_is_suggested():
    assert tw.instruction("V_MFMA_F32_16X16X4_F32", "cdna3") is tw.instruction("v_mfma_f32_16x16x4_f32", "gfx942")
    assert len(instructions("gfx942")) == 10
    with pytest.raises(ValueError, match=r"gfx90a has no v_mfma_i32_16x16x32_i8; it exists on gfx942"):
        tw.instruction("v_mfma_i32_16x16x32_i8", "gfx90a")
    with pytest.raises(ValueError, match=r"nearest are mma\.m16n8k16\.f32\.f16"):
        tw.instruction("m16n8k16.f32.f16", "sm_80")
    with pytest.raises(ValueError, match=r"arch: .*gfx1200, but is 'sm_70'"):
        tw.instruction("mma.m16n8k16.f32.f16", "sm_70")


@pytest.mark.parametrize(
    ("arch", "vendors", "ours"),
    [
        ("gfx90a", "v_mfma_f32_16x16x4f32", "v_mfma_f32_16x16x4_f32"),
        ("gfx90a", "V_MFMA_F32_32X32X8BF16_1K", "v_mfma_f32_32x32x8_bf16"),
        ("gfx942", "v_mfma_f32_16x16x16bf16", "v_mfma_f32_16x16x16_bf16"),
        ("gfx942", "__builtin_amdgcn_mfma_f64_16x16x4f64", "v_mfma_f64_16x16x4_f64"),
        ("gfx942", "mfma_i32_16x16x32_i8", "v_mfma_i32_16x16x32_i8"),
        ("gfx1100", "__builtin_amdgcn_wmma_f32_16x16x16_bf16_w32", "v_wmma_f32_16x16x16_bf16"),
        ("sm_80", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "mma.m16n8k8.f32.tf32"),
        ("sm_90", "mma.sync.aligned.m16n8k32.row.col.s32.u8.u8.s32", "mma.m16n8k32.s32.u8"),
        ("sm_90", "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3", "wgmma.m64n256k32.f32.e4m3"),
    ],
)
def test_the_vendors_names_are_accepted(arch, vendors, ours):
    assert tw.instruction(vendors, arch) is tw.instruction(ours, arch)


@pytest.mark.parametrize(
    ("arch", "name", "message"),
    [
        ("sm_80", "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32", "nearest are mma.m16n8k32.s32.s8,"),
        ("sm_80", "mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32", "no instruction"),
        ("gfx90a", "v_mfma_f32_32x32x4bf16", "no instruction"),
        ("gfx1100", "__builtin_amdgcn_wmma_f32_16x16x16_f16_w64", "no instruction"),
        ("gfx1200", "__builtin_amdgcn_wmma_f32_16x16x16_f16_w32", "it exists on gfx1100"),
    ],
)
def test_a_similar_instruction_with_other_layouts_or_arithmetic_is_refused(arch, name, message):
    with pytest.raises(ValueError, match=message):
        tw.instruction(name, arch)


def test_bad_operands_are_refused():
    wmma, a = tw.instruction("v_wmma_f32_16x16x16_f16", "gfx1100"), np.ones((32, 16))
    with pytest.raises(ValueError, match=r"b has shape \(16, 16\), but .* takes \(32, 16\)"):
        wmma(a, a[:16], 0)
    with pytest.raises(ValueError, match=r"a: .* both halves of the wave"):
        wmma(a * np.arange(32)[:, None], a, 0)
    with pytest.raises(TypeError, match="real numbers"):
        wmma(a * 1j, a, 0)
    with pytest.raises(ValueError, match="cannot hold these values"):
        dot("mma.m16n8k32.s32.s8", "sm_80", [200], [1])
    with pytest.raises(ValueError, match="from shared memory"):
        tw.instruction("wgmma.m64n8k16.f32.f16", "sm_90").layout("b")
    wmma.layout("a")[...] = 0
    assert wmma.layout("a").any()
