"""The matrix-core kernel. A block stages steps of K in shared memory, and each warp keeps a grid of results."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice, product
from typing import TypeAlias

from tilewright.compiler.ir.nodes import Buffer, Kernel
from tilewright.compiler.ir.types import BF16, F32, I32, U32, as_dtype
from tilewright.compiler.isa.nvidia import FP8_RULES
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, select
from tilewright.gemm.operand import OperandType, Role
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.mma.epilogue import finish
from tilewright.schedules.mma.fragments import Fragments
from tilewright.schedules.mma.loader import CpAsyncLoader, RegisterLoader
from tilewright.schedules.mma.stage import BANKS_BYTES, Stages
from tilewright.schedules.output import Output
from tilewright.schedules.repack import SPLIT_LINE, SPLIT_PAIRS
from tilewright.schedules.tile_scheduler import TileScheduler

_Operands: TypeAlias = list[list[Value]]
"""For each part of A, and then of each B, a warp's fragments at one depth."""
_RASTER_GROUP_ROWS = 2048
_FRESH_SUMS = 4
"""So many chains of instructions take turns, to hide each other's latency."""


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
    parts: int = 1
    """If f32 is split, into how many bf16. A stage has them all, so each fragment serves several instructions."""

    @property
    def pairs(self) -> tuple[tuple[int, int], ...]:
        return SPLIT_PAIRS if self.parts > 1 else ((0, 0),)

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n

    @property
    def warp_shape(self) -> tuple[int, int]:
        return self.tile_m // self.warps_m, self.tile_n // self.warps_n

    def allocate_stages(self, w: KernelWriter, signature: Signature) -> list[list[Buffer]]:
        """For each part of each operand. They hold raw words, which are decoded on their way into fragments."""
        lines, depth = {Role.A: self.tile_m, Role.B: self.tile_n}, self.stages * self.tile_k

        def allocate(operand: OperandType) -> Buffer:
            dtype = BF16 if self.parts > 1 else operand.format.storage
            return w.shared(f"{operand.name}_stages", dtype, lines[operand.role] * depth, BANKS_BYTES)

        return [[allocate(each) for _ in range(self.parts)] for each in signature.a + signature.b]


@lru_cache(KERNELS_KEPT)
def mma_kernel(tiling: Tiling, signature: Signature, target: GpuTarget) -> Kernel:
    return _MmaWriter(tiling, signature, target).kernel()


class _MmaWriter:
    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.tiling, self.instruction = tiling, instructions(target.matrix_cores)[tiling.instruction]
        self.w = w = KernelWriter(target, tiling.warps * target.warp_lanes)
        self.gemm = gemm = Gemm(w, signature, I32)
        scheduler = TileScheduler.of(gemm, tiling.tile_m, tiling.tile_n, _RASTER_GROUP_ROWS // tiling.tile_m)
        self.work = work = scheduler.own_tile()
        height, width = tiling.warp_shape
        warp = w.let("warp", w.thread_id // target.warp_lanes)
        self.lane = w.let("lane", w.thread_id & target.warp_lanes - 1)
        top = w.let("warp_top", warp % tiling.warps_m * height)
        left = w.let("warp_left", warp // tiling.warps_m * width)
        self.corner = work.row + top, work.column + left

        def staged(source: Input, buffers: list[Buffer], lines: int) -> list[Stages]:
            # A line's parts are inside or outside together, so they share their edge checks.
            parts = (replace(source, offset=source.offset + part * SPLIT_LINE) for part in range(tiling.parts))
            return [Stages(part, shared, lines, tiling.tile_k) for part, shared in zip(parts, buffers, strict=True)]

        layouts = self.instruction.fragments
        a = gemm.a(work.batch, as_dtype(layouts["a"].dtype, "a")).at(work.row, 0)
        bs = [b.transposed.at(work.column, 0) for b in gemm.bs(work.batch, as_dtype(layouts["b"].dtype, "b"))]
        a_shared, *b_shared = tiling.allocate_stages(w, signature)
        a_stages = staged(a, a_shared, tiling.tile_m)
        b_stages = [x for b, shared in zip(bs, b_shared, strict=True) for x in staged(b, shared, tiling.tile_n)]
        self.loader = (
            CpAsyncLoader(a_stages + b_stages, tiling.tile_k, tiling.stages, tiling.parts)
            if target.has_cp_async
            else RegisterLoader(a_stages + b_stages, tiling.tile_k)
        )
        self.fragments = [Fragments(each, layouts["a"], top, height, self.lane) for each in a_stages]
        self.fragments += [Fragments(each, layouts["b"].transposed, left, width, self.lane) for each in b_stages]
        self.promotes = tiling.parts > 1 or self.instruction.rule in FP8_RULES.values()
        """Whether each depth is summed from zero, and then added in f32: the matrix cores' sums would lose too much."""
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
        with w.loop("step_k", 0, self.work.k_length // tiling.parts, tiling.tile_k) as k:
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
        trait = "_split" if tiling.parts > 1 else "_tf32" if "tf32" in tiling.instruction else ""
        return w.finish(gemm.name("mma", shape + trait), gemm.summary(method))

    def _read(self, stage: Index, depth: int) -> _Operands:
        operands = [each.read(stage, depth) for each in self.fragments]
        if "tf32" in self.tiling.instruction:
            return [[_rounded_for_tf32(self.w, each.bitcast(F32)) for each in group] for group in operands]
        return operands

    def _multiply(self, operands: _Operands, copies: Iterator[None]) -> None:
        """Goes down one column of results and up the next, so that an operand always stays where it is."""
        order = sorted(self.accumulators, key=lambda place: (place[1], -place[0] if place[1] % 2 else place[0]))
        together = _FRESH_SUMS // self.gemm.signature.products if self.promotes else 2
        for first in range(0, len(order), together):
            self._add_products(operands, order[first : first + together])
            list(islice(copies, self.tiling.parts))
        list(copies)

    def _add_products(self, operands: _Operands, places: list[tuple[int, int]]) -> None:
        w, parts = self.w, self.tiling.parts
        totals = {(*place, b): total for place in places for b, total in enumerate(self.accumulators[place])}
        sums = {at: w.variable("fresh", constant(0, *x.type)) for at, x in totals.items()} if self.promotes else totals
        for a_part, b_part in self.tiling.pairs:
            lefts, rights = operands[a_part], operands[parts + b_part :: parts]
            for (down, across, b), total in sums.items():
                w.call(self.instruction.in_place, total, lefts[down], rights[b][across])
        if self.promotes:
            for at, total in totals.items():
                w.assign(total, total + sums[at])


def _rounded_for_tf32(w: KernelWriter, x: Value) -> Value:
    """The instruction truncates, so half of tf32's last place is added first. Infinity and NaN stay as they are."""
    x = w.let("unrounded", x)
    power_of_two = (x.bitcast(U32) & 0xFF800000).bitcast(F32)
    return w.let("tf32", w.multiply_add(power_of_two, 2.0**-11, x))
