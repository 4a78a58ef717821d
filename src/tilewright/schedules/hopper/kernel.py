"""The Hopper kernel. A producer copies steps of K into a ring by TMA; consumers multiply them by wgmma."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from tilewright.compiler.ir.nodes import WARPGROUP_THREADS, Kernel
from tilewright.compiler.ir.types import F32, I32, Type
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.ampere import cp_async_wait
from tilewright.compiler.isa.hopper import WARP_LANES, WARP_ROWS, WARPGROUP_WARPS
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, join, maximum, minimum
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.hopper.epilogue import Epilogue, WarpTile, output_maps
from tilewright.schedules.hopper.gather import Gatherer
from tilewright.schedules.hopper.panels import PanelLoader, ScaleLoader, StagedRow, WeightFragments, code_fragment
from tilewright.schedules.hopper.tiling import Arithmetic, SharedStorage, Tiling, num_stages, trims_k
from tilewright.schedules.hopper.tma import Loader, TmaLoader
from tilewright.schedules.quantised.input import store_levels
from tilewright.schedules.tile_scheduler import ClusterScheduler, WorkTile

_INITIALISING_WARP = 2
"""Of the producer's four. The first starts the loads, and the second prefetches."""
_SCALING_REGISTERS = 40
"""For a step's 8-bit fragments, and for addresses."""
_FENCED_COLUMNS = 128
"""From here on, ptxas may put a step's scales off until after its wait, which costs a tenth. With fewer columns it
does better unfenced."""


@lru_cache(KERNELS_KEPT)
def hopper_kernel(tiling: Tiling, arithmetic: Arithmetic, signature: Signature, target: GpuTarget) -> Kernel:
    block = _Block(tiling, arithmetic, signature, target)
    w, (producer_registers, consumer_registers) = block.w, tiling.registers
    _set_up(block)
    warpgroup = w.let("warpgroup", block.warp // WARPGROUP_WARPS)
    who = "all threads gather, and one starts TMA" if block.gathered else "one thread keeps the ring full"
    with w.role(f"Producer: {who}.", warpgroup, 1, producer_registers):
        leads = block.warp.equals(0) & w.result("elected", isa.ELECT).differs(0)
        with nullcontext() if block.gathered else w.when(leads):
            _produce(block, leads)
        block.meet_late()
    with w.role("Consumers: multiply, then finish.", warpgroup, tiling.consumers, consumer_registers):
        _Consumer(block, w.let("consumer", warpgroup - 1)).run()
    return w.finish(*_describe(block), uses_pdl=True)


class _Block:
    """What the producer and the consumers share."""

    def __init__(self, tiling: Tiling, arithmetic: Arithmetic, signature: Signature, target: GpuTarget) -> None:
        self.tiling, self.arithmetic, depth = tiling, arithmetic, arithmetic.depth
        self.w = w = KernelWriter(target, WARPGROUP_THREADS * (1 + tiling.consumers), tiling.cluster)
        self.gemm = gemm = Gemm(w, signature, I32)
        self.warp = w.result("warp", isa.SHUFFLE_FROM_LANE_0, w.thread_id // WARP_LANES)
        self.lane = w.let("lane", w.thread_id & WARP_LANES - 1)
        tile, cluster = (tiling.tile_m, tiling.tile_n // signature.products), (tiling.cluster_m, tiling.cluster_n)
        waits_for_l2 = tiling.cluster_k > 1 and not arithmetic.register_a  # Only those have gained by a GPC's sharing.
        self.scheduler = scheduler = ClusterScheduler(gemm, (*tile, depth), (*cluster, tiling.cluster_k), waits_for_l2)
        stages = num_stages(tiling, arithmetic, signature, target)
        self.shared = shared = SharedStorage(w, tiling, arithmetic, signature, stages)
        self.output_maps = output_maps(w, signature, tiling)
        rows, columns = tiling.stage_extents(signature)
        self.a: TmaLoader | PanelLoader
        if signature.a[0].quantisation:
            self.a = PanelLoader(gemm, signature.a, shared.a, (rows, depth), shared.levels)
        else:
            self.a = TmaLoader(gemm, signature.a, shared.a, (rows, depth), tiling.cluster_n, scheduler.rank_n)
        self.b = TmaLoader(gemm, signature.b, shared.b, (columns, depth), tiling.cluster_m, scheduler.rank_m)
        self.trimmed_k = w.scalar("trimmed_k", I32) if trims_k(tiling, arithmetic, signature) else None
        role = signature.gathered_role
        self.gathered = next((x for x in (self.a, self.b) if x.role is role and isinstance(x, TmaLoader)), None)
        self.loaders: list[Loader] = [each for each in (self.a, self.b) if each is not self.gathered]
        if arithmetic.is_scaled:
            self.scales = ScaleLoader(gemm, shared.scales, shared.scale_box, depth // shared.scale_box.groups)
            self.loaders.append(self.scales)

    def meet_late(self) -> None:
        """Blocks that only split K need not wait for each other's mbarriers until they have multiplied."""
        if self.tiling.cluster > self.tiling.multicast_blocks == 1:
            self.w.call(isa.CLUSTER_WAIT)

    def k_of_step(self, step: Value) -> dict[Role, Value]:
        """Where along K a step starts in A, and in B. The parts of a split f32 take turns along K."""
        pairs, depth, parts = self.arithmetic.pairs, self.arithmetic.depth, self.arithmetic.parts
        if parts == 1:
            k = step * depth if self.trimmed_k is None else maximum(step * depth - self.trimmed_k, 0)
            return dict.fromkeys((Role.A, Role.B), self.w.let("step_k", k))
        two_bit_tables = (sum(part << 2 * at for at, part in enumerate(side)) for side in zip(*pairs, strict=True))
        own_parts = (constant(table, I32) >> step % len(pairs) * 2 & 3 for table in two_bit_tables)
        a_k, b_k = (self.w.let("step_k", (step // len(pairs) * parts + part) * depth) for part in own_parts)
        return {Role.A: a_k, Role.B: b_k}


def _set_up(block: _Block) -> None:
    w, shared, scheduler = block.w, block.shared, block.scheduler
    w.comment("Set up. None of this depends on what is in memory, so under PDL it may overlap the previous kernel.")
    with w.when(w.thread_id.equals(_INITIALISING_WARP * WARP_LANES)):
        for tensor_map in chain(*(each.maps for each in block.loaders), block.output_maps.values()):
            w.call(isa.PREFETCH_TENSOR_MAP, tensor_map)
        if shared.reduction:
            shared.reduction.initialise(scheduler.rank_k)
        shared.ring.initialise()
    if isinstance(block.a, PanelLoader):
        store_levels(w, block.a.quantisation, shared.levels)
    prefetch_steps = w.scalar("prefetch_steps", I32)
    if not scheduler.is_grouped:
        w.comment("Meanwhile the producer locates its first tile, whose divisions would hold up the first load.")
        with w.when(block.warp < _INITIALISING_WARP):
            work = scheduler.locate_ahead(scheduler.first)
            with w.when(w.thread_id.equals(WARP_LANES) & (prefetch_steps > 0)):
                _prefetch(block, work, prefetch_steps)
    if block.tiling.cluster > 1:
        w.call(isa.CLUSTER_ARRIVE)
    if block.tiling.multicast_blocks == 1 or shared.levels:
        w.barrier()
    if block.tiling.multicast_blocks > 1:
        w.call(isa.CLUSTER_WAIT)
    w.call(isa.PDL_WAIT)
    w.comment("A next launch that prefetches is let in only with the last load, or it would prefetch too early.")
    with w.when(prefetch_steps.equals(0)):
        w.call(isa.PDL_LAUNCH_DEPENDENTS)
    scheduler.start()


def _prefetch(block: _Block, work: WorkTile, steps: Value) -> None:
    w = block.w
    w.comment("Prefetch this block's own rows of A. L2 is coherent, so they may be yet to be written.")
    origins = block.a.origins(work)
    with w.loop("early_step", 0, minimum(work.k_length, steps)) as step:
        block.a.prefetch(origins, block.k_of_step(work.k_start + step)[Role.A])


def _produce(block: _Block, leads: Value) -> None:
    w, tiling, scheduler, ring = block.w, block.tiling, block.scheduler, block.shared.ring
    same_rows = sum(1 << rank for rank in range(0, tiling.multicast_blocks, tiling.cluster_m)) << scheduler.rank_m
    same_columns = ((1 << tiling.cluster_m) - 1) << scheduler.rank_n * tiling.cluster_m
    layer = scheduler.rank_k * tiling.multicast_blocks
    cursor, sharers = ring.start(), {Role.A: same_rows << layer, Role.B: same_columns << layer}
    routes = {loader: loader.route(sharers[loader.role]) for loader in block.loaders}
    with scheduler.tiles() as number:
        work = scheduler.tile_located_ahead(number)
        origins = {loader: loader.origins(work) for loader in block.loaders}
        gatherer = block.gathered and Gatherer(block.gathered, work)
        with w.loop("step", 0, work.k_length) as step:
            ks = block.k_of_step(work.k_start + step)
            stage, barrier = ring.acquire(cursor)
            with w.when(leads) if gatherer else nullcontext():
                w.call(isa.MBARRIER_EXPECT, barrier, block.shared.stage_bytes)
                for loader in block.loaders:
                    loader.load(origins[loader], ks[loader.role], stage, barrier, routes[loader])
            if gatherer:
                gatherer.copy(ks[gatherer.loader.role], stage)
                w.call(isa.MBARRIER_ARRIVE_AFTER_COPIES, barrier)
    if block.gathered:
        w.call(cp_async_wait(0))
    w.call(isa.PDL_LAUNCH_DEPENDENTS)
    ring.drain(cursor)


class _Consumer:
    def __init__(self, block: _Block, index: Value) -> None:
        self.block, self.w, self.tiling, self.ring, self.index = block, block.w, block.tiling, block.shared.ring, index
        tiling = block.tiling
        self.warp = block.warp - WARPGROUP_WARPS
        self.first_row = index * (0 if tiling.pingpong else tiling.consumer_rows)
        rows, self.columns = tiling.stage_extents(block.gemm.signature)
        self.strips = [top + row for top in range(0, rows, tiling.tile_m) for row in tiling.strips]
        """Where each wgmma starts in a stage of A, from `first_row`."""
        if isinstance(block.a, TmaLoader):
            self.a_descriptor = block.a.descriptor(self.first_row)
        self.b_descriptor = block.b.descriptor(0)
        self.epilogue = Epilogue(block.gemm, tiling, block.arithmetic, block.shared.staging, self.warp, block.lane)
        self.cursor = self.ring.start()
        self.releasing_thread = block.lane
        if block.shared.is_released_by_warpgroups:  # Its warps share the work.
            self.releasing_thread = self.w.let("releasing", block.lane * WARPGROUP_WARPS + self.warp % WARPGROUP_WARPS)

    def run(self) -> None:
        w, tiling, scheduler = self.w, self.tiling, self.block.scheduler
        if tiling.pingpong:
            self.cursor.skip(self.index * scheduler.steps(scheduler.first))
        with scheduler.tiles(self.index, takers=2) if tiling.pingpong else scheduler.tiles() as number:
            self.steps = scheduler.steps(number)
            if self.block.gemm.signature.grouped_axis == "m" and tiling.consumers_per_tile > 1:
                with w.when(scheduler.tile(number).rows > self.first_row):
                    self._make_tile(number)
                with w.otherwise():
                    self._sit_out()
            else:
                self._make_tile(number)
        self.epilogue.stores.flush()

    def _make_tile(self, number: Value) -> None:
        w, tiling, scheduler, epilogue = self.w, self.tiling, self.block.scheduler, self.epilogue
        tile, reduction = self._locate(number), self.block.shared.reduction
        self.first_step = tile.work.k_start
        if tiling.pingpong:
            w.comment("Wait for the other consumer to start its last step.")
            with w.when(number > scheduler.first):
                w.call(isa.NAMED_SYNC, 1 + self.index, 2 * WARPGROUP_THREADS)
        elif not reduction:
            epilogue.prefetch(tile)
        accumulators, last_stage = self._begin_main_loop()
        if last_stage is not None:
            self._continue_main_loop(accumulators, last_stage, number)
        if tiling.pingpong:  # Only now, since its epilogue can wait, and L2 has no room for two tiles' operands.
            epilogue.prefetch(tile)
        if not reduction:
            tile = epilogue.fetch_ahead(tile)
        if last_stage is not None:
            self._end_main_loop(accumulators, last_stage)
        if tiling.pingpong:
            self.cursor.skip(scheduler.steps(number + scheduler.stride))
        if reduction:
            self.block.meet_late()
            output = tile.output.at(tile.work.row, tile.work.column)
            reduction.finish(output, self._by_strip(accumulators), scheduler.rank_k, self.warp, self.block.lane)
        else:
            epilogue.finish(tile, self._by_strip(accumulators))

    def _locate(self, number: Value) -> WarpTile:
        self.w.comment("Locate the tile now. Left to the compiler, its divisions would hold up wgmmas, or the end.")
        work = self.block.scheduler.tile(number)
        in_strip = (self.block.warp & WARPGROUP_WARPS - 1) * WARP_ROWS
        warp_row = self.w.let("warp_row", work.row + self.first_row + in_strip)
        self.w.call(isa.PIN, warp_row, work.column)
        self.w.call(isa.SCHEDULING_FENCE)
        return self.epilogue.locate(work, warp_row)

    def _release(self, stage: Value) -> None:
        self.ring.release(stage, self.releasing_thread)

    def _sit_out(self) -> None:
        self.w.comment("The group ends above this consumer's rows, so it leaves the matrix cores to the others.")
        with self.w.loop("step", 0, self.steps):
            self.ring.wait(self.cursor)
            self.w.call(isa.WARP_SYNC)  # A lane that fell two phases behind would wait for ever.
            self._release(self.cursor.take())

    def _begin_main_loop(self) -> tuple[dict[int, Value], Value | None]:
        """Starts the first step, and gives its stage. The loops that keep no step in flight run to their end."""
        arithmetic, w = self.block.arithmetic, self.w
        if arithmetic.promotes or arithmetic.register_a:
            zeros = constant(0, self.block.gemm.acc, self.columns // 2)
            accumulators = {row: w.variable("acc", zeros) for row in self.strips}
            if arithmetic.is_scaled:
                self._scaling_main_loop(accumulators)
            elif arithmetic.promotes:
                self._promoting_main_loop(accumulators)
            else:
                self._decoding_main_loop(accumulators)
            self.epilogue.stores.send_deferred(self.steps, and_later=True)
            return accumulators, None
        w.comment("Multiply. One step stays in flight while the one before it is released.")
        accumulators = {row: w.variable("acc", Type(self.block.gemm.acc, self.columns // 2)) for row in self.strips}
        self.ring.wait(self.cursor)
        stage = w.variable("previous", self.cursor.take())
        if self.block.trimmed_k is None:
            self._multiply(stage, accumulators, from_zero=True)
        else:
            w.comment("The first step is trimmed by as much as the last would have lain past the end of K.")
            self._multiply(stage, accumulators, from_zero=True, ks=[0])
            with w.loop("first_k", isa.WGMMA_K, arithmetic.depth - self.block.trimmed_k, isa.WGMMA_K) as k:
                self._multiply(stage, accumulators, ks=[k])
        return accumulators, stage

    def _continue_main_loop(self, accumulators: dict[int, Value], previous: Value, number: Value) -> None:
        w, stores, scheduler = self.w, self.epilogue.stores, self.block.scheduler
        with w.loop("step", 1, self.steps) as step:
            self.ring.wait(self.cursor)
            stage = self.cursor.take()
            self._multiply(stage, accumulators)
            w.call(isa.wgmma_wait(1))
            self._release(previous)
            w.assign(previous, stage)
            if stores.deferred:
                with w.when(step <= len(stores.deferred)):
                    stores.send_deferred(step - 1)
        if self.tiling.pingpong:
            with w.when(number + scheduler.stride < scheduler.num_tiles):
                w.call(isa.NAMED_ARRIVE, 2 - self.index, 2 * WARPGROUP_THREADS)
        stores.send_deferred(self.steps - 1, and_later=True)

    def _end_main_loop(self, accumulators: dict[int, Value], last_stage: Value) -> None:
        self._await(*accumulators.values())
        if self.tiling.cluster_k == 1 or self.tiling.multicast_blocks > 1:  # Otherwise nobody waits for it.
            self._release(last_stage)
            self.w.comment("Or ptxas does the epilogue's arithmetic first, while the ring stands still.")
            self.w.call(isa.SCHEDULING_FENCE)

    def _promoting_main_loop(self, accumulators: dict[int, Value]) -> None:
        w = self.w
        w.comment("Multiply, and add each step in f32. Meanwhile the other consumer has the matrix cores.")
        with w.loop("step", 0, self.steps) as step:
            self.ring.wait(self.cursor)
            stage = self.cursor.take()
            for row, total in accumulators.items():
                fresh = w.variable("fresh", total.type)
                self._multiply(stage, {row: fresh}, from_zero=True)
                if row == 0:
                    self.epilogue.stores.send_deferred(step)
                self._await(fresh)
                if row == max(accumulators):
                    self._release(stage)
                w.assign(total, total + fresh)

    def _scaling_main_loop(self, accumulators: dict[int, Value]) -> None:
        w, block, arithmetic, group = self.w, self.block, self.block.arithmetic, self.block.scales.group
        sums = Type(I32 if arithmetic.a.is_integer else F32, self.columns // 2)
        # Where registers allow, the scales are worked out while the wgmmas run.
        is_early = self.tiling.accumulator_registers + self.columns + _SCALING_REGISTERS <= self.tiling.registers[1]
        w.comment("Multiply, and add each group's sums, scaled. Meanwhile another consumer has the matrix cores.")
        with w.loop("step", 0, self.steps) as step:
            self.ring.wait(self.cursor)
            stage = self.cursor.take()
            for row, total in accumulators.items():
                staged = self._fetch_quantised(stage, step, row)
                for first in range(0, arithmetic.depth, group):
                    ks, fresh = range(first, first + group, isa.WGMMA_K_BYTES), w.variable("fresh", sums)
                    fragments = {(row, k): code_fragment(staged, k) for k in ks}
                    self._issue(stage, {row: fresh}, fragments, "registers", from_zero=True)
                    if not is_early:
                        self._await(fresh)
                    scales = block.scales.of_accumulators(stage, first, staged, self.columns, block.lane)
                    if is_early and self.columns >= _FENCED_COLUMNS:
                        w.call(isa.SCHEDULING_FENCE)
                    if is_early:
                        self._await(fresh)
                    w.assign(total, w.multiply_add(fresh.cast(F32), scales, total))
            w.comment("One lane releases a stage, which every lane has read.")
            w.call(isa.WARP_SYNC)
            self._release(stage)

    def _decoding_main_loop(self, accumulators: dict[int, Value]) -> None:
        w, block, half = self.w, self.block, self.block.arithmetic.depth // 2
        w.comment("Multiply. Each half step of A is decoded into registers while the half before it is in flight.")
        warp_row = w.let("own_rows", self.first_row + block.warp % WARPGROUP_WARPS * WARP_ROWS)
        previous = w.variable("previous", constant(0, I32))
        with w.loop("step", 0, self.steps) as step:
            self.ring.wait(self.cursor)
            stage = self.cursor.take()
            decoders = {row: self._decoder(stage, step, warp_row, row) for row in accumulators}
            for first in (0, half):
                fragments = {(row, k): decoders[row](k) for k in range(first, first + half, 16) for row in decoders}
                self._issue(stage, accumulators, fragments, "registers", from_zero=False)
                w.call(isa.wgmma_wait(1))
                if first == 0:
                    with w.when(step > 0):
                        self._release(previous)
            w.comment("One lane releases a stage, which every lane has read.")
            w.call(isa.WARP_SYNC)
            w.assign(previous, stage)
        self._await(*accumulators.values())
        self._release(previous)

    def _decoder(self, stage: Value, step: Value, warp_row: Value, strip: int) -> Callable[[int], Value]:
        """Gives a strip's fragment at each k of a step."""
        a, dtype = self.block.a, self.block.arithmetic.a
        if isinstance(a, TmaLoader):
            return partial(a.fragment, stage, warp_row + strip, self.block.lane, dtype)
        return WeightFragments(self._fetch_quantised(stage, step, strip), dtype)

    def _fetch_quantised(self, stage: Value, step: Value, strip: int) -> list[StagedRow]:
        block = self.block
        assert isinstance(block.a, PanelLoader)
        own_row = self.w.let("own_row", (block.warp & WARPGROUP_WARPS - 1) * WARP_ROWS + (block.lane >> 2))
        return block.a.fetch(stage, self.first_step + step, self.first_row + strip, own_row, block.lane)

    def _multiply(
        self, stage: Value, accumulators: dict[int, Value], from_zero: bool = False, ks: Sequence[Index] = ()
    ) -> None:
        """Starts a step, or only those `ks` of it, with A in shared memory."""
        a, arithmetic = self.block.a, self.block.arithmetic
        assert isinstance(a, TmaLoader)
        ks = ks or range(0, arithmetic.depth, isa.WGMMA_K_BYTES // arithmetic.a.size)
        descriptors = {(row, k): a.advance(self.a_descriptor, stage, row, k) for k in ks for row in accumulators}
        self._issue(stage, accumulators, descriptors, a.source, from_zero)

    def _issue(
        self,
        stage: Value,
        accumulators: dict[int, Value],
        a_operands: Mapping[tuple[int, Any], Value],
        a_source: isa.OperandSource,
        from_zero: bool,
    ) -> None:
        """One group of wgmmas. `a_operands` is by strip and k, with k rising."""
        w, b, arithmetic = self.w, self.block.b, self.block.arithmetic
        w.call(isa.WGMMA_FENCE)
        for number, ((row, k), a_operand) in enumerate(a_operands.items()):
            accumulates = number >= len(accumulators) or not from_zero
            wgmma = isa.wgmma(self.columns, arithmetic.a, arithmetic.b, a_source, b.source, accumulates)
            w.call(wgmma, accumulators[row], a_operand, b.advance(self.b_descriptor, stage, 0, k))
        w.call(isa.WGMMA_COMMIT)

    def _await(self, *accumulators: Value) -> None:
        self.w.call(isa.wgmma_wait(0))
        for each in accumulators:
            self.w.call(isa.fence_accumulators(each.type), each)

    def _by_strip(self, accumulators: dict[int, Value]) -> list[Value]:
        """Two As give their accumulators one above the other. The epilogue takes them as two Bs would give them."""
        values, strips = list(accumulators.values()), len(self.tiling.strips)
        if len(values) == strips:
            return values
        return [self.w.variable("both", join(values[strip::strips])) for strip in range(strips)]


def _describe(block: _Block) -> tuple[str, str]:
    """The kernel's name, and its summary."""
    tiling, arithmetic = block.tiling, block.arithmetic
    shape, cluster = f"{tiling.tile_m}x{tiling.tile_n}x{arithmetic.depth}", f"{tiling.cluster_m}x{tiling.cluster_n}"
    traits = {
        shape: True,
        "tf32": arithmetic.a.size == 4,
        "split": arithmetic.parts > 1,
        "pingpong": tiling.pingpong,
        f"c{cluster}": tiling.multicast_blocks > 1,
        f"k{tiling.cluster_k}": tiling.cluster_k > 1,
    }
    if tiling.cluster_k > 1:
        walk = (
            f"Each of `num_tiles` tiles has a cluster, in which {tiling.cluster_k} layers of {cluster} blocks split k."
        )
    else:
        walk = f"Persistent clusters of {cluster} blocks walk through `num_tiles` tiles, `raster_group` rows at a time."
    teamwork = "take tiles in turn" if tiling.pingpong else "share each tile"
    method = f"{walk} A block makes {shape} steps through {block.shared.ring.stages} stages. Its consumers {teamwork}."
    name = "_".join(trait for trait, applies in traits.items() if applies)
    return block.gemm.name("hopper", name), block.gemm.summary(method)
