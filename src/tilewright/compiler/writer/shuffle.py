"""A shuffle for every GPU: the warp's own instruction where it reaches, and otherwise a trip through shared memory."""

from tilewright.compiler.ir.types import U32, U64
from tilewright.compiler.isa import amd, ampere
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value


def shuffle_xor(w: KernelWriter, value: Value, distance: int) -> Value:
    """The scalar of 32 or 64 bits that thread `thread_id ^ distance` gives.

    The whole warp must call it; or the whole block, if `_shuffles_in_warp` says no.
    """
    if value.dtype.size == 8:
        bits = w.let("bits", value.bitcast(U64))
        low, high = (shuffle_xor(w, half.cast(U32), distance).cast(U64) for half in (bits, bits >> 32))
        return w.let("shuffled", (high << 32 | low).bitcast(value.dtype))
    assert isinstance(w.target, GpuTarget)
    if not _shuffles_in_warp(w.target, w.threads, distance):
        w.barrier()
        w.store(w.exchange, w.thread_id, value.bitcast(U32))
        w.barrier()
        return w.load(w.exchange, w.thread_id ^ distance).bitcast(value.dtype)
    if w.target.matrix_cores.startswith("gfx"):
        lane = (w.thread_id ^ distance) & w.target.warp_lanes - 1
        return w.result("shuffled", amd.DS_BPERMUTE, value.bitcast(U32), lane).bitcast(value.dtype)
    return w.result("shuffled", ampere.shuffle_xor(value.dtype, distance), value)


def _shuffles_in_warp(target: GpuTarget, threads: int, distance: int) -> bool:
    has_warps = target.api == "cuda" or bool(target.matrix_cores)
    return has_warps and threads % target.warp_lanes == 0 and distance < target.warp_lanes
