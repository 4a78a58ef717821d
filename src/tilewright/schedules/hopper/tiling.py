"""What a Hopper kernel is specialised on, and the shared memory that follows from it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from tilewright.compiler.ir.nodes import WARPGROUP_THREADS
from tilewright.compiler.ir.types import F32, U16, U32, DType
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.hopper import WARPGROUP_WARPS, WGMMA_M
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.ring import Ring
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.hopper.cluster_reduction import ClusterReduction
from tilewright.schedules.hopper.epilogue import SLOT_LENGTH, staged_outputs
from tilewright.schedules.hopper.panels import ScaleBox, Strip
from tilewright.schedules.hopper.tma import allocate_stages, has_only_slabs
from tilewright.schedules.quantised.input import allocate_levels

_MAX_STAGES = 16
_DRIVER_BYTES = 1024
"""The shared memory that each block is charged besides its own."""


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    """The columns of accumulators. A gated product splits them between its two products."""
    consumers: int = 2
    pingpong: bool = False
    """Consumers take whole tiles in turn, so one's epilogue hides behind the other's main loop.
    Otherwise they cooperate on each tile, by rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Blocks in a cluster lie side by side. Each multicasts a share of the operand that they have in common."""
    cluster_k: int = 1
    """So many layers of those split K, and add up their accumulators in distributed shared memory."""
    deferred: bool = False
    """Rounded results wait in registers, and leave during the next tile's first steps."""
    blocks_per_sm: int = 1
    """The second may be the next launch's."""
    store_slots: int = 2
    """How many chunks each warp can have on their way out."""
    stages_columns: bool = False
    """Results that are stored by columns leave through shared memory too. That pays unless it costs a stage."""

    @property
    def multicast_blocks(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        return self.multicast_blocks * self.cluster_k

    @property
    def consumers_per_tile(self) -> int:
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.tile_m // self.consumers_per_tile

    @property
    def strips(self) -> range:
        """Where each of a consumer's wgmmas starts in its rows."""
        return range(0, self.consumer_rows, WGMMA_M)

    @property
    def accumulator_registers(self) -> int:
        return self.consumer_rows * self.tile_n // WARPGROUP_THREADS

    @property
    def registers(self) -> tuple[int, int]:
        """The budgets of a producer thread and a consumer thread."""
        if self.consumers == 3:
            return 32, 160
        return (24, 240) if self.accumulator_registers > 128 else (40, 232)

    def cluster_tile(self, products: int) -> tuple[int, int]:
        """The rows and columns of the result that a cluster takes at a time."""
        return self.tile_m * self.cluster_m, self.tile_n // products * self.cluster_n

    def stage_extents(self, signature: Signature) -> tuple[int, int]:
        """A stage's rows of A, and its columns of B, which are one wgmma's. Two As lie one above the other."""
        return self.tile_m * len(signature.a), self.tile_n // len(signature.a)


class Arithmetic(NamedTuple):
    """What the matrix cores multiply, and how."""

    a: DType
    b: DType
    promotes: bool = False
    """Each step is accumulated from zero, and then added in f32: the matrix cores' own sums would lose too much."""
    pairs: tuple[tuple[int, int], ...] = ((0, 0),)
    """If f32 is split into parts, which of A's meets which of B's. Each pair is a step."""
    register_a: bool = False
    """A is staged as raw bytes or quantised words, and decoded into wgmma's register operand."""
    register_depth: int = isa.SWIZZLE_BYTES

    @property
    def depth(self) -> int:
        """The elements of K in a step: one swizzled row of A, unless that is quantised."""
        return self.register_depth if self.register_a else isa.SWIZZLE_BYTES // self.a.size

    @property
    def is_scaled(self) -> bool:
        """Both operands are 8-bit codes, and each group's sums are scaled as they are promoted."""
        return self.promotes and self.register_a

    @property
    def parts(self) -> int:
        return 1 + max(map(max, self.pairs))


def trims_k(tiling: Tiling, arithmetic: Arithmetic, signature: Signature) -> bool:
    """Whether a tile's first step is cut short, so that its last ends at the wgmma in which K does.

    That is for weight gradients, whose K is any number of tokens. A K-major operand's steps would straddle lines.
    """
    is_plain = not (arithmetic.promotes or arithmetic.register_a or signature.grouped_axis)
    is_split = signature.splits_k or tiling.cluster_k > 1
    return is_plain and not is_split and has_only_slabs(signature)


class SharedStorage:
    """All of a block's shared memory."""

    def __init__(
        self, w: KernelWriter, tiling: Tiling, arithmetic: Arithmetic, signature: Signature, stages: int
    ) -> None:
        slots = tiling.consumers * WARPGROUP_WARPS * tiling.store_slots if staged_outputs(signature, tiling) else 0
        (rows, columns), depth, a = tiling.stage_extents(signature), arithmetic.depth, signature.a[0]
        self.staging = w.shared("staging", U16, slots * SLOT_LENGTH, isa.SWIZZLE_ATOM_BYTES)
        if a.quantisation:
            strip, strips = Strip(a.quantisation, depth), rows // WGMMA_M
            self.a = w.shared(f"{a.name}_stages", U32, stages * strips * strip.length, isa.SWIZZLE_ATOM_BYTES)
            self.stage_bytes = strips * strip.copied_bytes
        else:
            self.a = allocate_stages(w, a, rows, depth, stages)
            self.stage_bytes = self.a.length * self.a.dtype.size // stages
        self.b = allocate_stages(w, signature.b[0], columns, depth, stages)
        self.stage_bytes += self.b.length * self.b.dtype.size // stages
        """Those that TMA brings."""
        if gathered := signature.gathered_role:
            copied = self.a if gathered is Role.A else self.b
            self.stage_bytes -= copied.length * copied.dtype.size // stages
        if a.quantisation and arithmetic.is_scaled:
            self.scale_box = ScaleBox.of(a.quantisation, columns, depth)
            self.scales = w.shared("scale_stages", F32, stages * self.scale_box.length, isa.SWIZZLE_ATOM_BYTES)
            self.stage_bytes += self.scale_box.copied_bytes
        self.levels = allocate_levels(w, a.quantisation) if a.quantisation else None
        self.reduction = ClusterReduction(w, signature, tiling, self.a) if tiling.cluster_k > 1 else None
        is_read_only_by_wgmma = not arithmetic.register_a and signature.grouped_axis != "m"
        self.is_released_by_warpgroups = tiling.multicast_blocks > 1 and is_read_only_by_wgmma
        """Otherwise by each warp. In a cluster of eight, so many arrivals from other blocks cost a seventh."""
        readers = tiling.consumers_per_tile * (1 if self.is_released_by_warpgroups else WARPGROUP_WARPS)
        grid = tiling.cluster_m, tiling.cluster_n
        self.ring = Ring(w, stages, readers, grid, tiling.cluster, WARPGROUP_THREADS if gathered else 0)


@lru_cache(4 * KERNELS_KEPT)
def num_stages(tiling: Tiling, arithmetic: Arithmetic, signature: Signature, target: GpuTarget) -> int:
    """As many as fit."""
    one, two = KernelWriter(target), KernelWriter(target)
    SharedStorage(one, tiling, arithmetic, signature, stages=1)
    SharedStorage(two, tiling, arithmetic, signature, stages=2)
    budget = (target.shared_bytes + _DRIVER_BYTES) // tiling.blocks_per_sm - _DRIVER_BYTES
    return min(_MAX_STAGES, 1 + (budget - one.shared_bytes) // (two.shared_bytes - one.shared_bytes))
