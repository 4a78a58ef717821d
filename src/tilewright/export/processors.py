"""The processors that an object file can be made for, and how a program finds out that it is on one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import llvmlite.binding as llvm

from tilewright.compiler.ir.nodes import Call, Kernel, walk
from tilewright.compiler.isa.cpu import PLAIN_LLVM, extensions_used
from tilewright.compiler.target import AMX, CpuTarget
from tilewright.errors import UnavailableError
from tilewright.runtimes.cpu.host import host_features

_EAX, _EBX, _ECX, _EDX = range(4)
_EXTENDED = 0x80000001
# By LLVM's names: the leaf, subleaf, register and bit by which cpuid reports each.
_V2 = {
    **{name: (1, 0, _ECX, bit) for name, bit in (("sse3", 0), ("ssse3", 9), ("sse4.1", 19), ("sse4.2", 20))},
    "popcnt": (1, 0, _ECX, 23),
}
_V3 = {
    **{name: (1, 0, _ECX, bit) for name, bit in (("fma", 12), ("movbe", 22), ("avx", 28), ("f16c", 29))},
    **{name: (7, 0, _EBX, bit) for name, bit in (("bmi", 3), ("avx2", 5), ("bmi2", 8))},
    "lzcnt": (_EXTENDED, 0, _ECX, 5),
}
_V4 = {f"avx512{name}": (7, 0, _EBX, bit) for name, bit in (("f", 16), ("dq", 17), ("cd", 28), ("bw", 30), ("vl", 31))}
_DOTS = {"avx512vnni": (7, 0, _ECX, 11), "avxvnni": (7, 1, _EAX, 4), "avx512bf16": (7, 1, _EAX, 5)}
_TILES = {f"amx-{name}": (7, 0, _EDX, bit) for name, bit in (("bf16", 22), ("tile", 24), ("int8", 25))}
CPUID_BITS = _V2 | _V3 | _V4 | _DOTS | _TILES
XCR0_BITS = {"avx": 0x6, "avx512f": 0xE6, "amx-tile": 0x600E6}
"""By which an x86 operating system says that it saves a feature's registers."""
ARM_FEATURES = {
    "dotprod": ("__ARM_FEATURE_DOTPROD", "AT_HWCAP", 20),
    "i8mm": ("__ARM_FEATURE_MATMUL_INT8", "AT_HWCAP2", 13),
    "bf16": ("__ARM_FEATURE_BF16_VECTOR_ARITHMETIC", "AT_HWCAP2", 14),
}
"""The macro by which a compiler says that a whole program counts on each, and the bit by which Linux reports it."""

_L2_BYTES, _THREADS = 512 << 10, 8
_PLAIN_BASELINES = (
    CpuTarget("x86-64-v2", 16, 16, _L2_BYTES, _THREADS, has_fma=False, native_floats=(), integer_dot="pmaddwd"),
    CpuTarget("x86-64-v3", 32, 16, _L2_BYTES, _THREADS, integer_dot="pmaddwd"),
    CpuTarget("x86-64-v4", 64, 32, 2 * _L2_BYTES, _THREADS, integer_dot="pmaddwd"),
    CpuTarget("aarch64", 16, 32, _L2_BYTES, _THREADS),
)
BASELINES = {each.name: each for each in _PLAIN_BASELINES}
BASELINES["x86-64-v4+vnni"] = replace(BASELINES["x86-64-v4"], integer_dot="vnni")
BASELINES["aarch64+dotprod"] = replace(BASELINES["aarch64"], integer_dot="sdot")
BASELINES["x86-64-v4+bf16"] = replace(BASELINES["x86-64-v4+vnni"], extensions=frozenset({"avx512bf16"}))
BASELINES["x86-64-v4+amx"] = replace(
    BASELINES["x86-64-v4+vnni"], l2_bytes=2 << 20, extensions=AMX | {"avx512bf16"}, has_slow_vdpbf16ps=True
)
BASELINES["aarch64+i8mm+bf16"] = replace(BASELINES["aarch64+dotprod"], extensions=frozenset({"i8mm", "bf16"}))
_FEATURES = {"x86-64-v4": (*_V2, *_V3, *_V4), "x86-64-v3": (*_V2, *_V3), "x86-64-v2": (*_V2,)}


class Processor(NamedTuple):
    triple: str
    model: str
    features: tuple[str, ...]
    """Those that must be checked for at run time."""


def processor_for(target: CpuTarget, kernels: Sequence[Kernel]) -> Processor:
    """For a baseline, or for this machine. The operating system is always this machine's."""
    machine, _, system = llvm.get_process_triple().partition("-")
    is_baseline, uses_dots = target.name in BASELINES, any(map(_uses_dots, kernels))
    extensions = sorted({each for kernel in kernels for each in extensions_used(kernel)})
    if (target.name if is_baseline else machine) in ("aarch64", "arm64"):
        return Processor(f"aarch64-{system}", "generic", (*(("dotprod",) if uses_dots else ()), *extensions))
    present = _FEATURES[target.name] if is_baseline else tuple(filter(host_features().get, _FEATURES["x86-64-v4"]))
    model = next((model for model, features in _FEATURES.items() if {*features} <= {*present}), None)
    if model is None:
        raise UnavailableError(f"this processor meets none of {', '.join(BASELINES)}; export for one of those")
    if uses_dots and target.integer_dot == "vnni":
        present += ("avx512vnni" if "avx512bw" in present else "avxvnni",)
    if AMX.intersection(extensions):
        present += ("amx-tile",)
    return Processor(f"x86_64-{system}", model, (*present, *extensions))


def _uses_dots(kernel: Kernel) -> bool:
    return any(isinstance(each, Call) and PLAIN_LLVM in each.instruction.spellings for each in walk(kernel.body))
