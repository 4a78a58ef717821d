"""The matrix-core kernel. A block stages steps of K in shared memory, and each warp keeps a grid of results."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice, product
from typing import TypeAlias

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import I32, as_dtype
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, select
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.mma.epilogue import finish
from tilewright.schedules.mma.fragments import Fragments
from tilewright.schedules.mma.loader import CpAsyncLoader, RegisterLoader
from tilewright.schedules.mma.stage import BANKS_BYTES, Stages
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler

_Operands: TypeAlias = list[list[Value]]
"""For A and for each B, a warp's fragments at one depth."""
_RASTER_GROUP_ROWS = 2048


@dataclass(frozen=True, kw_only=True)
class Tiling:
    instruction: str
    tile_m: int
    tile_n: int
    """Of each product, if there are two."""
    tile_k: int
    warps_m: int
    warps_n: int
    stages: int
    """Steps of K in shared memory at one time. Without cp.async, two is all that helps."""

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile_m // self.warps_m, self.tile_n // self.warps_n

    def allocate_stages(self, w: KernelWriter, signature: Signature) -> list[Buffer]:
        """They hold raw words, which are decoded on their way into fragments."""
        lines, depth = {Role.A: self.tile_m, Role.B: self.tile_n}, self.stages * self.tile_k
        return [
            w.shared(f"{each.name}_stages", each.format.storage, lines[each.role] * depth, BANKS_BYTES)
            for each in signature.a + signature.b
        ]


@lru_cache(KERNELS_KEPT)
def mma_kernel(tiling: Tiling, signature: Signature, target: GpuTarget) -> Kernel:
    return _MmaWriter(tiling, signature, target).kernel()


class _MmaWriter:
    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.tiling, self.instruction = tiling, instructions(target.matrix_cores)[tiling.instruction]
        self.w = w = KernelWriter(target, tiling.warps * target.warp_lanes)
        self.gemm = gemm = Gemm(w, signature, I32)
        scheduler = TileScheduler(gemm, tiling.tile_m, tiling.tile_n, _RASTER_GROUP_ROWS // tiling.tile_m)
        self.work = work = scheduler.tile(w.block_id)
        height, width = tiling.warp_shape
        warp = w.let("warp", w.thread_id // target.warp_lanes)
        self.lane = w.let("lane", w.thread_id & target.warp_lanes - 1)
        top = w.let("warp_top", warp % tiling.warps_m * height)
        left = w.let("warp_left", warp // tiling.warps_m * width)
        self.corner = work.row + top, work.column + left

        compute = as_dtype(self.instruction.dtype, "dtype")
        a = gemm.a(work.batch, compute).at(work.row, 0)
        bs = [b.transposed.at(work.column, 0) for b in gemm.bs(work.batch, compute)]
        a_shared, *b_shared = tiling.allocate_stages(w, signature)
        stages = [Stages(a, a_shared, tiling.tile_m, tiling.tile_k)]
        stages += [Stages(b, shared, tiling.tile_n, tiling.tile_k) for b, shared in zip(bs, b_shared, strict=True)]
        self.loader = (CpAsyncLoader if target.has_cp_async else RegisterLoader)(stages, tiling.tile_k, tiling.stages)
        layouts = self.instruction.fragments
        self.fragments = [Fragments(stages[0], layouts["a"], top, height, self.lane)]
        self.fragments += [Fragments(b, layouts["b"].transposed, left, width, self.lane) for b in stages[1:]]
        zeros = constant(0, *layouts["d"].registers)
        grid = product(range(height // self.instruction.m), range(width // self.instruction.n))
        self.accumulators = {place: [w.variable("acc", zeros) for _ in bs] for place in grid}

    def kernel(self) -> Kernel:
        w, gemm, tiling, loader = self.w, self.gemm, self.tiling, self.loader
        w.comment("Fill the stages, and read the first fragments.")
        loader.start()
        w.barrier()
        first = [[w.variable("fragment", each) for each in group] for group in self._read(0, 0)]
        stage = w.variable("stage", constant(0, I32))
        with w.loop("step_k", 0, gemm.k, tiling.tile_k) as k:
            loader.enter_step(k)
            operands = first
            w.comment("Each depth's fragments are read while the depth before is multiplied.")
            for depth in range(self.instruction.k, tiling.tile_k, self.instruction.k):
                following = self._read(stage, depth)
                self._multiply(operands, iter(()))
                operands = following
            w.comment("Past this barrier the next stage is whole, and nobody reads this one any more.")
            next_stage = w.let("next_stage", select(stage.equals(tiling.stages - 1), 0, stage + 1))
            loader.complete(next_stage)
            w.barrier()
            following = self._read(next_stage, 0)
            self._multiply(operands, loader.refill(stage, k))
            for variable, value in zip(chain(*first), chain(*following), strict=True):
                w.assign(variable, value)
            w.assign(stage, next_stage)
        loader.leave()
        w.comment("Apply the epilogue, and store.")
        output = Output.open(gemm, self.work.batch).at(*self.corner)
        finish(output, self.instruction, tiling.warp_shape, self.accumulators, self.lane)

        shape = f"{tiling.tile_m}x{tiling.tile_n}x{tiling.tile_k}"
        method = (
            f"Each block makes {shape} steps through {tiling.stages} stages of shared memory. Its "
            f"{tiling.warps_m}x{tiling.warps_n} warps of {self.instruction.lanes} lanes use {tiling.instruction}."
        )
        return w.finish(gemm.name("mma", shape), gemm.summary(method))

    def _read(self, stage: Index, depth: int) -> _Operands:
        return [each.read(stage, depth) for each in self.fragments]

    def _multiply(self, operands: _Operands, copies: Iterator[None]) -> None:
        """Goes down one column of results and up the next, so that an operand always stays where it is."""
        order = sorted(self.accumulators, key=lambda place: (place[1], -place[0] if place[1] % 2 else place[0]))
        for number, (down, across) in enumerate(order):
            for total, rights in zip(self.accumulators[down, across], operands[1:], strict=True):
                self.w.call(self.instruction.in_place, total, operands[0][down], rights[across])
            list(islice(copies, number % 2))
        list(copies)
