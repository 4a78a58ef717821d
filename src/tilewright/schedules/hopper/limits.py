"""Which tilings make a kernel. No size of a problem comes into it, so each answer serves every M."""

from functools import lru_cache

from tilewright.compiler.ir.nodes import WARPGROUP_THREADS
from tilewright.compiler.isa.hopper import WGMMA_M
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT, why_not_sizes
from tilewright.schedules.hopper.cluster_reduction import MAX_SPLIT_TILE
from tilewright.schedules.hopper.epilogue import CHUNK, defers
from tilewright.schedules.hopper.tiling import Arithmetic, Tiling, num_stages

_SIZES = "tile_m", "tile_n", "consumers", "cluster_m", "cluster_n", "cluster_k", "blocks_per_sm", "store_slots"
_REGISTERS_BESIDE_A_WGMMA = 26
"""Those that ptxas wants besides its accumulators."""
_GATHER_REGISTERS = 40


def why_misshapen(tiling: Tiling, products: int, max_cluster: int) -> str | None:
    if reason := why_not_sizes(tiling, *_SIZES):
        return reason
    if tiling.consumers > 3 or (tiling.pingpong and tiling.consumers != 2):
        return "it has at most three consumers, and exactly two if they take turns"
    if tiling.tile_m % (WGMMA_M * tiling.consumers_per_tile) or tiling.tile_n % (8 * products):
        return "each consumer's rows must be a multiple of 64, and a product's columns of 8"
    if max(tiling.tile_m, tiling.tile_n) > 256 or tiling.multicast_blocks not in (1, 2, 4, 8):
        return "tiles are at most 256 on a side, and 1, 2, 4 or 8 blocks lie side by side"
    if tiling.cluster > max_cluster:
        return f"it needs clusters of {tiling.cluster} blocks, and the device allows {max_cluster}"
    is_too_large = tiling.tile_m * tiling.tile_n > MAX_SPLIT_TILE // tiling.blocks_per_sm
    if tiling.cluster_k > 1 and (tiling.pingpong or is_too_large):
        return "blocks that split K have one tile, whose accumulators must fit shared memory"
    return None


@lru_cache(4 * KERNELS_KEPT)
def why_no_kernel(tiling: Tiling, arithmetic: Arithmetic, signature: Signature, target: GpuTarget) -> str | None:
    """For a tiling that is not misshapen."""
    _, columns = tiling.stage_extents(signature)
    if len(signature.b) > 1 and not signature.b[0].is_k_major and columns // 2 % CHUNK:
        return "gated matrices that are stored [K, N] need widths that are multiples of 64"
    if arithmetic.a.is_integer and columns > 32 and columns % 16:
        return "for integers, the width of a wgmma must be a multiple of 16"
    if _live_registers(tiling, arithmetic, signature) > tiling.registers[1] - 32:
        return "its accumulators do not fit the registers"
    launch_registers = min(255, 65536 // (WARPGROUP_THREADS * (1 + tiling.consumers)) // 8 * 8)
    if columns // 2 > launch_registers - _REGISTERS_BESIDE_A_WGMMA:
        return "one wgmma's accumulators must fit the registers that a thread starts with"
    if (tiling.pingpong and arithmetic.promotes) or (arithmetic.register_a and (tiling.pingpong or tiling.deferred)):
        return "a main loop that promotes or decodes needs its consumers to cooperate"
    if signature.grouped_axis == "k" and (arithmetic.a.size != 2 or arithmetic.parts > 1 or arithmetic.register_a):
        return "groups can cut K only across the lines of 16-bit operands"
    if signature.grouped_axis and arithmetic.is_scaled:
        return "quantised tokens lie in panels, and groups do not start where those do"
    if signature.gathered_role and tiling.registers[0] < _GATHER_REGISTERS:
        return "it leaves the producer too few registers to gather"
    if num_stages(tiling, arithmetic, signature, target) < 3:
        return "its ring would have under three stages"
    return None


def _live_registers(tiling: Tiling, arithmetic: Arithmetic, signature: Signature) -> int:
    registers = tiling.accumulator_registers
    if arithmetic.is_scaled:  # One strip at a time has fragments and fresh sums.
        return registers + tiling.stage_extents(signature)[1] // 2 + 8
    if defers(signature, tiling):
        registers += tiling.accumulator_registers // 2
    if arithmetic.promotes:
        registers += tiling.tile_n // 2
    if arithmetic.register_a:
        registers += arithmetic.depth // 4 * len(tiling.strips) * len(signature.a)
    return registers
