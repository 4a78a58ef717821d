"""Every matrix instruction, by architecture and name."""

import difflib
import re
from collections.abc import Iterable, Mapping
from functools import cache

from tilewright.compiler.isa import amd, nvidia
from tilewright.compiler.isa.matrix import MatrixInstruction

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", "gfx90a", "gfx942", "gfx1100", "gfx1200")
_ALIASES = {"sm_90a": "sm_90", "cdna2": "gfx90a", "cdna3": "gfx942", "rdna3": "gfx1100", "rdna4": "gfx1200"}


def architecture(name: object, argument: str = "arch") -> str:
    arch = _ALIASES.get(str(name).lower(), str(name).lower())
    if arch not in ARCHITECTURES:
        raise ValueError(f"{argument}: the architecture must be one of {', '.join(ARCHITECTURES)}, but is {name!r}")
    return arch


@cache
def instructions(arch: str) -> Mapping[str, MatrixInstruction]:
    return {each.name: each for each in (nvidia if arch.startswith("sm_") else amd).instructions(arch)}


def full_precision(arch: str) -> list[MatrixInstruction]:
    """Those that a warp executes, fastest first; but tf32 rounds its operands, and NVIDIA's fp8 may cut its sums.

    `arch` may be empty.
    """
    every = instructions(arch).values() if arch else ()
    return [each for each in every if each.spellings and not each.name.endswith(("tf32", "e4m3", "e5m2"))]


def vendor_names(each: MatrixInstruction) -> list[str]:
    """Its full name in PTX; or clang's builtin, with and without its prefix, and the older names in AMD's assembler."""
    if each.name.startswith("wgmma."):
        return [f"{each.name.replace('wgmma', 'wgmma.mma_async.sync.aligned')}.{each.name.rpartition('.')[2]}"]
    if "ptx" in each.spellings:
        return re.findall(r"mma\.sync\S+", each.spellings["ptx"])
    (builtin,) = re.findall(r"__builtin_amdgcn_(\w+)", each.spellings["amdgcn"])
    names = [f"__builtin_amdgcn_{builtin}", builtin]
    if builtin.startswith("mfma"):  # The builtins keep gfx90a's names. Later cards also take those without "_1k".
        names += [f"v_{builtin}", f"v_{builtin.removesuffix('_1k')}"]
    return names


@cache
def _by_any_name(arch: str) -> Mapping[str, MatrixInstruction]:
    return {name: each for each in instructions(arch).values() for name in (each.name, *vendor_names(each))}


def nearest(name: str, archs: Iterable[str]) -> str:
    """To suggest: the instructions that have a name like this one."""
    own_names = {alias: each.name for arch in archs for alias, each in _by_any_name(arch).items()}
    matches = difflib.get_close_matches(name.lower(), own_names, n=12, cutoff=0)
    return ", ".join(list(dict.fromkeys(own_names[match] for match in matches))[:3])


def instruction(name: str, arch: str) -> MatrixInstruction:
    """A matrix instruction, such as `instruction("v_mfma_f32_16x16x4_f32", "gfx942")`.

    AMD's go by their name on any card, or by their builtin's. NVIDIA's go by their full name in PTX, or by shape, the
    type of the accumulators and that of A and B: "mma.m16n8k16.f32.f16". If B's differs, it follows A's.
    """
    arch, text = architecture(arch), str(name).lower().replace(".i32.i8", ".s32.s8")
    if text in _by_any_name(arch):
        return _by_any_name(arch)[text]
    if others := [each for each in ARCHITECTURES if text in _by_any_name(each)]:
        owners = " and ".join(others) if len(others) <= 2 else ", ".join(others)
        raise ValueError(f"name: {arch} has no {text}; it exists on {owners}")
    raise ValueError(f"name: {arch} has no instruction {name!r}; the nearest are {nearest(text, [arch])}")
