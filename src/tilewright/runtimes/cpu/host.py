"""Describes the processor that this process runs on."""

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import get_args

import llvmlite.binding as llvm

from tilewright.compiler.ir.types import F16
from tilewright.compiler.target import AMX, CpuTarget, Extension, IntegerDot
from tilewright.runtimes.cpu.threads import get_num_threads

_USUAL_L2_BYTES = 512 << 10
_INTEGER_DOTS: list[tuple[IntegerDot, tuple[int, ...], str]] = [
    ("vnni", (16, 32, 64), "avx512vnni"),
    ("vnni", (16, 32), "avxvnni"),
    ("sdot", (16,), "dotprod"),
    ("pmaddwd", (64,), "avx512bw"),
    ("pmaddwd", (32,), "avx2"),
    ("pmaddwd", (16,), "sse2"),
]
"""Each with the vectors' bytes for which a feature brings it."""
_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def host_architecture() -> str:
    """Such as "x86_64" or "aarch64". Where x86 programs are emulated, `platform.machine` may name the real chip."""
    architecture: str = llvm.get_process_triple().partition("-")[0]
    return "aarch64" if architecture.startswith("arm64") else architecture


def host_features() -> dict[str, bool]:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on every system; the processor's name then implies them.
        features = {}
    is_apple_silicon = host_architecture() == "aarch64" and "-apple-" in llvm.get_process_triple()
    return features | {"dotprod": True} if is_apple_silicon else features


def host_target() -> CpuTarget:
    features, name = host_features(), llvm.get_host_cpu_name()
    l2_bytes, threads = _l2_bytes(), get_num_threads()
    if host_architecture() == "aarch64":
        return CpuTarget(name, 16, 32, l2_bytes, threads, integer_dot=integer_dots(16)[0], extensions=extensions())
    width, registers = (32 if features.get("avx") else 16), 16
    if features.get("avx512bw"):
        width, registers = 64, 32
    has_fma, native = bool(features.get("fma")), (F16,) if features.get("f16c") else ()
    dot, is_amd = integer_dots(width)[0], features.get("sse4a")
    is_slow = "avx512bf16" in extensions() and not is_amd
    return CpuTarget(name, width, registers, l2_bytes, threads, has_fma, native, dot, extensions(), is_slow)


def integer_dots(vector_bytes: int) -> list[IntegerDot]:
    """Those that this processor has for such vectors, the best first."""
    features = host_features()
    found = [dot for dot, widths, feature in _INTEGER_DOTS if vector_bytes in widths and features.get(feature)]
    return [*dict.fromkeys(found), ""]


def extensions() -> frozenset[Extension]:
    """Those that this processor has. AMX counts only on Linux, where we know how to ask for it."""
    found = frozenset(filter(host_features().get, get_args(Extension)))
    return found if sys.platform == "linux" and host_features().get("avx512bw") else found - AMX


@cache
def request_amx() -> bool:
    """Says whether Linux lets this process use the tiles. It then demands larger signal stacks, so we ask late."""
    words = map(ctypes.c_long, (_SYS_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)


def _l2_bytes() -> int:
    """One thread's share of L2."""
    cache = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    try:
        size = int((cache / "size").read_text("ascii").strip().removesuffix("K")) << 10
        sharers = int((cache / "shared_cpu_map").read_text("ascii").replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return _USUAL_L2_BYTES
    return min(max(size // max(sharers, 1), 256 << 10), 2 << 20)
