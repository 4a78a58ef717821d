"""The Hopper kernel. A producer copies steps of K into a ring; consumers multiply them and finish tiles."""

from functools import lru_cache

from tilewright.ir.nodes import WARPGROUP_THREADS, Kernel
from tilewright.ir.types import F32, I32, U32, Type
from tilewright.isa import hopper as isa
from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.hopper.config import TILE_K, WARP, WARP_ROWS, WARPS, Tiling
from tilewright.schedules.hopper.drain import Drain
from tilewright.schedules.hopper.feed import Feed
from tilewright.target import GpuTarget
from tilewright.writer.kernel import KernelWriter
from tilewright.writer.ring import Ring
from tilewright.writer.values import Value, ceil_div

_MOST_STAGES = 8
_BARRIER_BYTES = 256


@lru_cache(KERNELS_KEPT)
def hopper_kernel(tiling: Tiling, signature: Signature, target: GpuTarget) -> Kernel:
    return _HopperWriter(tiling, signature, target).kernel()


class _HopperWriter:
    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.tiling = tiling
        self.w = w = KernelWriter(target, WARPGROUP_THREADS * (1 + tiling.consumers), tiling.cluster)
        self.gemm = Gemm(w, signature, I32)
        self.drain = Drain(self.gemm, tiling)
        self.stage_bytes = (tiling.tile_m + tiling.tile_n) * TILE_K * signature.a.dtype.size
        stages = min(_MOST_STAGES, (target.shared_bytes - w.shared_bytes - _BARRIER_BYTES) // self.stage_bytes)
        self.a = Feed(w, [signature.a], COLUMNS, tiling.tile_m, tiling.cluster_n, stages, signature.batch_rank)
        self.b = Feed(w, signature.bs, ROWS, tiling.tile_n, tiling.cluster_m, stages, signature.batch_rank)
        self.ring = Ring(w, stages, reading_warps=tiling.sharers * WARPS)

        self.tiles = w.scalar("tiles", I32)
        self.steps = w.let("steps", ceil_div(self.gemm.k, TILE_K))
        self.warp = w.result("warp", isa.FROM_FIRST_LANE, w.thread_id // WARP)
        self.lane = w.let("lane", w.thread_id & WARP - 1)
        self.first_tile = w.let("first_tile", w.block_id // tiling.cluster)
        self.clusters = w.let("clusters", w.block_count // tiling.cluster)
        self.rank_m = w.let("rank_m", w.block_id % tiling.cluster_m)
        self.rank_n = w.let("rank_n", w.block_id // tiling.cluster_m % tiling.cluster_n)

    def kernel(self) -> Kernel:
        w, tiling, gemm = self.w, self.tiling, self.gemm
        w.comment("Set up. None of this touches the operands, so it may overlap the previous kernel.")
        with w.when(w.thread_id.equals(0)):
            for tensor_map in (*self.a.maps, *self.b.maps, *self.drain.stores.maps.values()):
                w.call(isa.PREFETCH_TENSOR_MAP, tensor_map)
            self.ring.initialise()
        if tiling.cluster > 1:
            w.call(isa.CLUSTER_SYNC)
        else:
            w.barrier()
        w.call(isa.AWAIT_PREVIOUS_GRID)
        w.call(isa.ADMIT_NEXT_GRID)

        warpgroup = w.let("warpgroup", self.warp // WARPS)
        producer_registers, consumer_registers = tiling.registers
        with w.role("Producer: one thread keeps the ring full.", warpgroup, 1, producer_registers):
            elected = w.result("elected", isa.ELECT).differs(0)
            with w.when(self.warp.equals(0) & elected):
                self._produce()
        with w.role("Consumers: multiply, then finish.", warpgroup, tiling.consumers, consumer_registers):
            self._consume(w.let("consumer", warpgroup - 1))

        shape = f"{tiling.tile_m}x{tiling.tile_n}x{TILE_K}"
        teamwork = "take tiles in turn" if tiling.pingpong else "share each tile"
        method = (
            f"Blocks are persistent: clusters of {tiling.cluster_m}x{tiling.cluster_n} walk through `tiles` "
            f"cluster tiles, in bands of `band_tiles` rows. A block makes {shape} steps through a ring of "
            f"{self.ring.stages} stages. Its consumers {teamwork}."
        )
        variant = "_pingpong" * tiling.pingpong + f"_c{tiling.cluster_m}x{tiling.cluster_n}" * (tiling.cluster > 1)
        return w.finish(gemm.name("hopper", shape + variant), gemm.summary(method), starts_early=True)

    def _locate(self, tile: Value) -> tuple[list[Value], Value, Value]:
        """This block's part of a cluster's tile. It may lie wholly past the edge, where TMA reads zeros."""
        w, tiling, width = self.w, self.tiling, self.drain.width
        band = w.scalar("band_tiles", I32)
        batch, row, column = self.gemm.locate(tile, tiling.tile_m * tiling.cluster_m, width * tiling.cluster_n, band)
        return (batch, w.let("top", row + self.rank_m * tiling.tile_m), w.let("left", column + self.rank_n * width))

    def _produce(self) -> None:
        w, tiling = self.w, self.tiling
        same_rows = sum(1 << rank for rank in range(0, tiling.cluster, tiling.cluster_m)) << self.rank_m
        same_columns = ((1 << tiling.cluster_m) - 1) << self.rank_n * tiling.cluster_m
        position = self.ring.start()
        with w.loop("tile", self.first_tile, self.tiles, self.clusters) as tile:
            batch, row, column = self._locate(tile)
            a_batch, b_batches = self.a.batch_coordinates(batch), self.b.batch_coordinates(batch)
            with w.loop("step_k", 0, self.gemm.k, TILE_K) as k:
                stage, barrier = self.ring.acquire(position, self.stage_bytes)
                self.a.load(stage, barrier, row, k, a_batch, self.rank_n, same_rows)
                self.b.load(stage, barrier, column, k, b_batches, self.rank_m, same_columns)
                w.assign(position, position + 1)
        self.ring.drain(position)

    def _consume(self, consumer: Value) -> None:
        w, tiling, drain = self.w, self.tiling, self.drain
        own_rows = consumer * (0 if tiling.pingpong else tiling.consumer_rows)
        descriptors = self.a.descriptor(own_rows), self.b.descriptor(0)
        drain.enter(self.warp - WARPS, self.lane)
        position, first, stride = self.ring.start(), self.first_tile, self.clusters
        if tiling.pingpong:
            w.assign(position, (consumer * self.steps).cast(U32))
            first, stride = first + consumer * stride, 2 * stride

        with w.loop("tile", first, self.tiles, stride) as tile:
            if tiling.pingpong:
                w.comment("Wait for the other consumer to start its last step.")
                with w.when(tile > self.first_tile):
                    w.call(isa.NAMED_SYNC, 1 + consumer, 2 * WARPGROUP_THREADS)

            w.comment("Multiply. One step stays in flight while the one before it is handed back.")
            sums = [
                w.variable("sums", Type(F32, tiling.tile_n // 2)) for _ in range(tiling.consumer_rows // isa.WGMMA_M)
            ]
            self._multiply(position, descriptors, sums, first_step=True)
            batch, row, column = self._locate(tile)
            drain.aim(batch, w.let("warp_top", row + own_rows + self.warp % WARPS * WARP_ROWS), column)
            with w.loop("step", 1, self.steps) as step:
                w.assign(position, position + 1)
                self._multiply(position, descriptors, sums, first_step=False)
                w.call(isa.wgmma_wait(1))
                self.ring.release(position - 1, self.lane)
                drain.stores.send_held(lambda number: step.equals(number + 1))
            if tiling.pingpong:
                with w.when(tile + self.clusters < self.tiles):
                    w.call(isa.NAMED_ARRIVE, 2 - consumer, 2 * WARPGROUP_THREADS)
            drain.stores.send_held(lambda number: self.steps <= number + 1)
            drain.fetch_ahead()
            w.call(isa.wgmma_wait(0))
            for total in sums:
                w.call(isa.take_back(total.type), total)
            self.ring.release(position, self.lane)
            w.assign(position, position + ((self.steps + 1).cast(U32) if tiling.pingpong else 1))
            drain.finish(sums)
        drain.stores.leave()

    def _multiply(self, position: Value, descriptors: tuple[Value, Value], sums: list[Value], first_step: bool) -> None:
        w, a, b = self.w, self.a, self.b
        stage = self.ring.wait(position)
        w.call(isa.WGMMA_FENCE)
        for k in range(0, TILE_K, isa.WGMMA_K):
            wgmma = isa.wgmma(
                self.tiling.tile_n, a.stages.dtype, a.along_k, b.along_k, accumulate=k > 0 or not first_step
            )
            for place, total in enumerate(sums):
                rows = a.advance(descriptors[0], stage, place * isa.WGMMA_M, k)
                w.call(wgmma, total, rows, b.advance(descriptors[1], stage, 0, k))
        w.call(isa.WGMMA_COMMIT)
