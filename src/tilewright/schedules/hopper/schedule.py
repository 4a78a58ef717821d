"""Which problems the Hopper kernel takes, and the launches that each needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from math import lcm
from typing import ClassVar, Self

from tilewright.compiler.isa.hopper import WGMMA_K
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, derive_within, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem
from tilewright.gemm.quantised.format import PANEL_ROWS
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation, splits_to_fill
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.hopper import configs, grid
from tilewright.schedules.hopper.costs import FITTED_COSTS, Costs, seconds
from tilewright.schedules.hopper.epilogue import output_shapes, warp_cell
from tilewright.schedules.hopper.gather import ROWS_AT_A_TIME
from tilewright.schedules.hopper.kernel import hopper_kernel
from tilewright.schedules.hopper.limits import why_misshapen, why_no_kernel
from tilewright.schedules.hopper.panels import panel_maps, scale_map
from tilewright.schedules.hopper.prepared import Prepared, arithmetic_for, prepare
from tilewright.schedules.hopper.tiling import Arithmetic, Tiling
from tilewright.schedules.hopper.tma import STREAMED, dense_maps, ragged_map
from tilewright.schedules.quantised.activations import Quantising
from tilewright.schedules.reduction.launches import Arguments, launches
from tilewright.schedules.tile_scheduler import MAX_INDEX, ClusterScheduler, EvenScheduler, num_tiles

_MAX_BATCH_AXES = 3
_PREFETCH_STEPS, _LARGEST_PREFETCHING_TILE = 4, 64 * 128
_IDLE_SAVING_SHARE = 0.3
"""Of the time of rows that are sat out, since their tile is still loaded."""
_BOX_GRAIN = 8
"""The 16-bit elements in the 16 bytes on which a box must start."""
_WITH_KNOWN_ORDER = (
    *("tile_m", "tile_n", "consumers", "pingpong", "cluster_m", "cluster_n", "cluster_k", "deferred", "blocks_per_sm"),
    *("store_slots", "stages_columns", "swapped", "raster_rows", "prefetch_steps", "register_a", "eight_bit"),
)
"""The fields that `summation` accounts for. A config that sets any other is never used under `batch_invariant`."""


@dataclass(frozen=True)
class Hopper(Tiling, Schedule[GpuTarget]):
    family: ClassVar[str] = "hopper"
    order_fields: ClassVar[Mapping[str, object]] = {"cluster_k": 1}

    swapped: bool = False
    """It computes the transpose, so that a small M is the wgmma's width, which can be as little as 8."""
    raster_rows: int = 2048
    """The greatest height of a raster group, in rows of the result."""
    prefetch_steps: int = 0
    """How many steps of A are prefetched into L2 while the previous kernel may still be running."""
    register_a: bool = False
    """An A of bytes is decoded in the main loop. Otherwise what needs decoding is repacked first."""

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if target.capability != 90 or arithmetic_for(problem) is None:
            yield cls(64, 64, 1)  # It says why there is none.
            return
        plain, tall = prepare(problem, False), prepare(problem, swapped := problem.m <= problem.n)
        yield from cls._of(configs.fullest_narrow(tall, target), plain, swapped, prefetches=True)
        yield from cls._of(configs.for_a_fixed_order(tall, target), plain, swapped, prefetches=True)
        yield from cls._of(configs.usual(plain), plain)
        yield from cls._of(configs.for_split_sectors(plain), plain)
        yield from cls._of(configs.fitted(plain, target), plain)
        fitted = cls._of(configs.fitted(prepare(problem, True), target), plain, True)
        yield from fitted or cls._of(configs.fitted_pairs(tall), plain, swapped)
        yield from cls._of(configs.for_split_k(prepare(problem, True), target), plain, True)
        if _has_bytes_to_decode(problem.transposed if swapped else problem):
            raw = cls(64, 64, swapped=swapped, register_a=True)._prepared(problem)
            for each in cls._of(configs.decoding(raw, target), raw, swapped, prefetches=True):
                yield replace(each, register_a=True)

    @classmethod
    def tuning_configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        if target.capability == 90 and arithmetic_for(problem):
            plain, tall = prepare(problem, False), prepare(problem, swapped := problem.m <= problem.n)
            tilings = *configs.narrow(tall, target), *configs.fitted_alone(tall), *configs.fitted_pairs(tall)
            others = cls._of(tilings, plain, swapped)
            others += cls._of(configs.tuning_only(plain), plain)
            yield from others
            yield from (each._with_other_prefetch() for each in (*others, *cls.configs(problem, target)))

    @classmethod
    def _of(
        cls, tilings: Iterable[Tiling], prepared: Prepared, swapped: bool = False, prefetches: bool = False
    ) -> list[Self]:
        """Prefetching pays for a short kernel. A long one before it would push those lines out of L2.

        It is for blocks that each stream their own rows. Those that share them lost up to a quarter by it.
        """
        steps = _PREFETCH_STEPS if prefetches and prepared.read_bytes <= (16 if swapped else 56) << 20 else 0
        return [cls._with_tiling(each, swapped, steps) for each in tilings]

    @classmethod
    @lru_cache(4 * KERNELS_KEPT)
    def _with_tiling(cls, tiling: Tiling, swapped: bool, prefetch_steps: int) -> Self:
        is_small = tiling.tile_m * tiling.tile_n <= _LARGEST_PREFETCHING_TILE
        return cls(**vars(tiling), swapped=swapped, prefetch_steps=prefetch_steps * is_small)

    def for_groups(self, problem: Problem) -> Self:
        """Its tiles are known only once the previous kernel has ended, and then how many there are."""
        config = replace(self, cluster_k=1, prefetch_steps=0)
        if problem.row_ids is None:
            return config
        width = round_up(self.tile_n, ROWS_AT_A_TIME * problem.products) if self.swapped else self.tile_n
        return replace(config, tile_n=width, cluster_m=1, cluster_n=1)

    def _with_other_prefetch(self) -> Self:
        return replace(self, prefetch_steps=0 if self.prefetch_steps else _PREFETCH_STEPS)

    def _arithmetic(self, problem: Problem) -> Arithmetic:
        arithmetic = arithmetic_for(problem.transposed if self.swapped else problem)
        assert arithmetic
        return arithmetic._replace(register_a=True) if self.register_a else arithmetic

    def _prepared(self, problem: Problem) -> Prepared:
        return prepare(problem, self.swapped, self._arithmetic(problem))

    def why_invalid(self, problem: Problem, target: GpuTarget) -> str | None:
        if target.capability != 90:
            return f"it needs compute capability 9.0, and this device is {target.name}"
        if reason := self._why_unsuited(problem) or why_misshapen(self, problem.products, target.max_cluster):
            return reason
        largest_index = max(problem.m, problem.n, 3 * problem.k, self._tiles(problem) * self.cluster_k)
        if problem.k == 0 or largest_index > MAX_INDEX:
            return "K must not be empty, and M, N, 3K and the number of tiles must be at most 2^30"
        prepared = self._prepared(problem)
        if reason := why_no_kernel(self, prepared.arithmetic, prepared.signature, target):
            return reason
        if prepared.num_steps < self.cluster_k:
            return "K is too short to give each block of the cluster a step"
        return prepared.repacking.why_invalid()

    def _why_unsuited(self, problem: Problem) -> str | None:
        if problem.is_quantised or arithmetic_for(problem) is None:
            return "its inputs must be 8-bit, one 16-bit float type (also with 8-bit), or f32 with a lesser precision"
        if self.register_a and not _has_bytes_to_decode(problem.transposed if self.swapped else problem):
            return "only an A of bytes that meets a 16-bit B is decoded in registers"
        if len(problem.batch) > _MAX_BATCH_AXES:
            return f"a tensor map takes only {_MAX_BATCH_AXES} batch axes that cannot be merged"
        return None

    def _tiles(self, problem: Problem) -> int:
        """How many there are for clusters to take."""
        return num_tiles(problem.transposed if self.swapped else problem, *self.cluster_tile(problem.products))

    def split_counts(self, problem: Problem, target: GpuTarget, tuning: bool) -> Iterable[int]:
        if self.cluster_k > 1 and not tuning:  # Split twice, its blocks would share nothing in L2.
            return ()
        clusters = [grid.max_active_clusters(self, target)]
        if tuning and self.cluster > 2:  # Stored winners may have counted on so many, and must stay candidates.
            clusters.append(target.num_sms * 10 // 11 // self.cluster)
        tiles = self._tiles(problem)
        return dict.fromkeys(splits for each in clusters for splits in splits_to_fill(problem.k, each / tiles))

    def can_split_k(self, problem: Problem, splits: int) -> bool:
        if self._why_unsuited(problem):
            return False
        return problem.k >= splits * self.cluster_k * self._arithmetic(problem).depth

    def summation(self, problem: Problem, target: GpuTarget) -> Summation | None:
        """A wgmma's sums depend neither on its width, nor on which operand is its A, nor on where that lies."""
        if any(getattr(self, x.name) != x.default for x in fields(self) if x.name not in _WITH_KNOWN_ORDER):
            return None
        prepared = self._prepared(problem)
        arithmetic, steps, blocks = prepared.arithmetic, prepared.num_steps, self.cluster_k
        # The parts of a split f32 meet in an order that tells A from B.
        promotion = arithmetic.promotes and (arithmetic.is_scaled, arithmetic.parts > 1 and self.swapped)
        cuts = tuple(steps * rank // blocks * arithmetic.depth for rank in range(1, blocks))
        return Summation(("wgmma", frozenset((arithmetic.a, arithmetic.b)), promotion), cuts)

    def cost(self, problem: Problem, target: GpuTarget, costs: Costs = FITTED_COSTS) -> float:
        prepared = self._prepared(problem)
        repacking_seconds = prepared.repacking.seconds(target)
        oriented = prepared.problem
        walk = grid.Walk.of(self, oriented, target, self.raster_rows, *grid.tile_counts(self, oriented))
        return repacking_seconds + seconds(walk, prepared, target, costs)

    def expected_cost(self, problem: Problem, target: GpuTarget) -> float:
        """Consumers whose rows lie past a group's end sit its last tile out. Small groups wait for memory anyway."""
        whole = super().expected_cost(problem, target)
        rows = problem.m / problem.groups.total if problem.groups and problem.grouped_axis == "m" else 0
        if self.swapped or rows < self.tile_m:
            return whole
        idle_rows = (self.tile_m - self.consumer_rows) / 2
        return whole * (1 - _IDLE_SAVING_SHARE * idle_rows / (rows + self.tile_m / 2))

    def build(self, builder: ProgramBuilder, problem: Problem, target: GpuTarget) -> None:
        oriented, cell = problem.transposed if self.swapped else problem, warp_cell(self, problem.products)
        for piece, arguments in launches(builder, oriented, target, cell):
            self._launch(builder, Prepared(piece, self._arithmetic(problem), builder), arguments, target)

    def _launch(self, builder: ProgramBuilder, prepared: Prepared, arguments: Arguments, target: GpuTarget) -> None:
        problem = prepared.problem
        unswapped = problem.transposed if self.swapped else problem
        tiles, active = self._tiles(unswapped), grid.max_active_clusters(self, target)
        clusters = tiles if self.cluster_k > 1 else derive(min, tiles, active)
        if self.blocks_per_sm > 1 and not problem.groups:  # A last wave of few blocks could not keep memory busy.
            clusters = ceil_div(tiles, ceil_div(tiles, clusters))
        rows, columns = self.cluster_tile(problem.products)
        raster_group, in_order = self._order(prepared, target)

        prepared.repacking.launch(target)
        arguments |= list_group_tiles(builder, problem, target, (rows, columns))
        tile = self.tile_m, self.tile_n // problem.products
        arguments |= problem.arguments() | {"prefetch_steps": self.prefetch_steps}
        arguments["trimmed_k"] = -problem.k % prepared.arithmetic.depth // WGMMA_K * WGMMA_K
        streams_a = grid.streams_b(unswapped, columns, tiles, active) if self.swapped else 0
        streams_b = 0 if self.swapped else grid.streams_b(problem, rows, tiles, active)
        arguments |= {STREAMED[Role.A]: streams_a, STREAMED[Role.B]: streams_b}
        # TMA is slow over rows past the edge, so the last tiles move back, as far as keeps their boxes aligned.
        grains = lcm(_BOX_GRAIN, problem.grain("m")), PANEL_ROWS if prepared.arithmetic.is_scaled else _BOX_GRAIN
        arguments |= ClusterScheduler.arguments(problem, tile, tiles, prepared.total_steps, grains)
        arguments |= EvenScheduler.arguments(ceil_div(problem.m, rows), raster_group)
        arguments |= output_shapes(problem, self)
        for each in problem.a + problem.b:
            if problem.grouped_axis == "k":
                arguments |= ragged_map(each, prepared.arithmetic.depth, is_stored=False)
            else:
                arguments |= (panel_maps if each.quantisation else dense_maps)(each, problem.batch)
        if isinstance(prepared.repacking, Quantising):
            arguments |= scale_map(prepared.repacking.scales, problem.batch)
        tiling = Tiling(**{field.name: getattr(self, field.name) for field in fields(Tiling)})
        kernel = hopper_kernel(tiling, prepared.arithmetic, prepared.signature, target)
        builder.launch(kernel, clusters * self.cluster, arguments, in_order=in_order)

    def _order(self, prepared: Prepared, target: GpuTarget) -> tuple[int, int]:
        """The raster group, and whether the blocks must be placed in order. Either may be an expression in M."""
        problem = prepared.problem
        if (axis := problem.grouped_axis) == "m" or axis == "n":  # Tiles share weights only within a group.
            rows, columns = self.cluster_tile(problem.products)
            return ceil_div(min(problem.sample.extent(axis), self.raster_rows), rows if axis == "m" else columns), 0
        walk, counts = partial(grid.Walk.of, self, problem, target, self.raster_rows), grid.tile_counts(self, problem)
        raster_group = derive_within(1, self.raster_rows, lambda *each: walk(*each).raster_group, *counts)
        return raster_group, derive_within(0, 1, lambda *each: int(walk(*each).needs_its_order(prepared)), *counts)


def _has_bytes_to_decode(problem: Problem) -> bool:
    arithmetic, (first, *others) = arithmetic_for(problem), {each.dtype for each in problem.a}
    return arithmetic is not None and not others and first.size == 1 and arithmetic.a.size == 2
