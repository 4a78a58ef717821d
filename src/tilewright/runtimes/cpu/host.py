"""Describes the processor that this process runs on."""

from pathlib import Path

import llvmlite.binding as llvm

from tilewright.compiler.ir.types import F16
from tilewright.compiler.target import CpuTarget, IntegerDot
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
        return CpuTarget(name, 16, 32, l2_bytes, threads, integer_dot=integer_dots(16)[0])
    width, registers = (32 if features.get("avx") else 16), 16
    if features.get("avx512bw"):
        width, registers = 64, 32
    has_fma, native = bool(features.get("fma")), (F16,) if features.get("f16c") else ()
    return CpuTarget(name, width, registers, l2_bytes, threads, has_fma, native, integer_dots(width)[0])


def integer_dots(vector_bytes: int) -> list[IntegerDot]:
    """Those that this processor has for such vectors, the best first."""
    features = host_features()
    found = [dot for dot, widths, feature in _INTEGER_DOTS if vector_bytes in widths and features.get(feature)]
    return [*dict.fromkeys(found), ""]


def _l2_bytes() -> int:
    """One thread's share of L2."""
    cache = Path("/sys/devices/system/cpu/cpu0/cache/index2")
    try:
        size = int((cache / "size").read_text("ascii").strip().removesuffix("K")) << 10
        sharers = int((cache / "shared_cpu_map").read_text("ascii").replace(",", ""), 16).bit_count()
    except (OSError, ValueError):
        return _USUAL_L2_BYTES
    return min(max(size // max(sharers, 1), 256 << 10), 2 << 20)
