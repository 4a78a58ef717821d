"""Which tilings are worth considering. Each that a program meets is a kernel to compile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.hopper.epilogue import CHUNK, staged_outputs, stores_by_tma
from tilewright.schedules.hopper.grid import L2_RESIDENT_BYTES, max_active_clusters
from tilewright.schedules.hopper.prepared import Prepared
from tilewright.schedules.hopper.tiling import Tiling
from tilewright.schedules.hopper.tma import splits_sectors
from tilewright.schedules.reduction.state import reductions_of

_NARROW_WIDTHS, _NARROWEST_WITH_FEW_STAGES = (8, 16, 32, 48), 32
_FEWEST_SPLIT_STEPS, _FEWEST_STEPS_FOR_TWO_LAUNCHES = 12, 48
_FEWEST_STEPS_TO_HIDE_A_REDUCTION = 8
_FINE_STEP, _FITTED_STEP, _SLAB_STEP = 8, 16, 32
_WIDEST_FINE, _WIDEST_FITTED = 208, 224
_TALLEST = 256
_LARGEST_DOUBLE_SLOTTED = 128 * 256
"""Results. A larger tile's second store slot would cost its ring a stage."""

# The kinds of tile that are fitted to a product, each at its widest: those that gained most on drawn shapes.
_ONE_WAVE, _SOME_WAVES, _SEVERAL_WAVES = range(1, 2), range(1, 9), range(2, 9)
"""With more, one of the usual tiles wastes little."""
_FITTED = {
    Tiling(128, 256, deferred=True): _SOME_WAVES,
    Tiling(256, 176): _ONE_WAVE,
    Tiling(64, 256, 1): _ONE_WAVE,
    Tiling(64, 256, 1, cluster_m=4): _ONE_WAVE,
    Tiling(64, 192, 1, cluster_k=2): _ONE_WAVE,
    Tiling(64, 192, 1, cluster_m=2, cluster_n=2, cluster_k=2): _ONE_WAVE,
}
_SWAPPED_FITTED = {
    **{Tiling(128, width, pingpong=True, stages_columns=True): _SOME_WAVES for width in (104, 136, 168, 208)},
    Tiling(256, 160, stages_columns=True): _SOME_WAVES,
    Tiling(128, 256, deferred=True, stages_columns=True): _SEVERAL_WAVES,
    Tiling(128, 256, stages_columns=True): _ONE_WAVE,
    Tiling(192, 192, 3, stages_columns=True): _ONE_WAVE,
    Tiling(64, 208, 1, stages_columns=True): _ONE_WAVE,
    Tiling(64, 128, 1, cluster_m=4, cluster_n=2, stages_columns=True): _ONE_WAVE,
    Tiling(64, 176, 1, cluster_m=4, cluster_k=2): _ONE_WAVE,
    Tiling(64, 176, 1, cluster_n=4, cluster_k=2): _ONE_WAVE,
    Tiling(64, 128, 1, cluster_k=3): _ONE_WAVE,
    Tiling(64, 192, 1, cluster_k=4): _ONE_WAVE,
}
_SWAPPED_SPLITS = Tiling(64, 112, 1), Tiling(64, 176, 1), Tiling(128, 176)
_FOR_SPLIT_SECTORS = Tiling(128, 192, pingpong=True, cluster_m=2), Tiling(64, 192, 1, cluster_m=2, cluster_n=2)
_NARROWEST_PINGPONG = Tiling(128, 128, pingpong=True)
_STAGING_ANYTHING = Tiling(64, CHUNK, 1, stages_columns=True)


def narrow(prepared: Prepared, target: GpuTarget) -> list[Tiling]:
    """For a result with few columns, with ever larger clusters. Memory is the limit, so blocks are small."""
    problem, clusters = prepared.problem, [blocks for blocks in (1, 2, 3, 4, 8) if blocks <= target.max_cluster]
    widths = [width * problem.products for width in _NARROW_WIDTHS if width >= problem.n]
    return [Tiling(64, width, 1, cluster_k=blocks, blocks_per_sm=2) for width in widths[:1] for blocks in clusters]


def fullest_narrow(prepared: Prepared, target: GpuTarget) -> list[Tiling]:
    """The one with the most blocks that have an SM and two steps each. A short K does not repay a cluster's launch."""
    tilings, tiles = narrow(prepared, target), prepared.problem.batches * ceil_div(prepared.problem.m, 64)
    most_blocks = prepared.num_steps // 2 if prepared.num_steps >= _FEWEST_SPLIT_STEPS else 1
    fitting = [x for x in tilings if tiles <= max_active_clusters(x, target) and x.cluster_k <= most_blocks]
    return fitting[-1:] or tilings[:1]


def for_a_fixed_order(prepared: Prepared, target: GpuTarget) -> list[Tiling]:
    """It may leave many SMs idle, and too few loads in flight. A block alone on its SM has twice the stages."""
    tilings = narrow(prepared, target)[:1] if prepared.problem.batch_invariant else []
    return [replace(each, blocks_per_sm=1) for each in tilings if each.tile_n >= _NARROWEST_WITH_FEW_STAGES]


def fitted(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    """Of each kind, the narrowest tile that takes no more waves than the widest. So it fills the last wave."""
    problem, most_registers = prepared.problem, _registers_to_fit(prepared)
    for widest, wave_counts in (_SWAPPED_FITTED if problem.swapped else _FITTED).items() if most_registers else ():
        clusters = max_active_clusters(widest, target)
        down = problem.batches * ceil_div(problem.m, widest.tile_m * widest.cluster_m)
        waves = ceil_div(down * ceil_div(problem.n, widest.tile_n * widest.cluster_n), clusters)
        if waves in wave_counts and widest.accumulator_registers <= most_registers:
            yield _cut_evenly(widest, waves * clusters // down * widest.cluster_n, prepared)


def for_split_k(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    """Where a deep K has few tiles, those that cut the columns evenly. Split-K around them then fills the card."""
    problem = prepared.problem
    for widest in _SWAPPED_SPLITS if prepared.num_steps >= _FEWEST_STEPS_FOR_TWO_LAUNCHES else ():
        down, across = problem.batches * ceil_div(problem.m, widest.tile_m), ceil_div(problem.n, widest.tile_n)
        if 2 * down * across <= target.num_sms and _registers_to_fit(prepared):
            yield _cut_evenly(widest, across, prepared)


def for_split_sectors(prepared: Prepared) -> list[Tiling]:
    """L2 is then the limit even for wide tiles, so they multicast."""
    if not any(map(splits_sectors, prepared.problem.a + prepared.problem.b)):
        return []
    return [each for each in _FOR_SPLIT_SECTORS if each.accumulator_registers <= _registers_to_fit(prepared)]


def _registers_to_fit(prepared: Prepared) -> int:
    """For accumulators. Tiles are fitted only to the plain 16-bit products that the cost model knows best."""
    problem, signature = prepared.problem, prepared.signature
    has_only_vectors = all(0 in each.steps for each in signature.epilogue_operands)
    is_slight = problem.n <= _NARROW_WIDTHS[-1] or prepared.num_steps == 1
    if problem.products > 1 or problem.reduced or prepared.arithmetic.promotes or is_slight:
        return 0
    staged = staged_outputs(signature, _STAGING_ANYTHING)
    if not (_has_lean_epilogue(signature) and has_only_vectors and staged and stores_by_tma(staged)):
        return 0
    return 256 if problem.epilogue.work <= 1 else 160


def _cut_evenly(widest: Tiling, across: int, prepared: Prepared) -> Tiling:
    """Each width is a kernel. Only a swapped product's narrower tiles gain enough by the finest steps."""
    width, is_integer = ceil_div(prepared.problem.n, across), prepared.arithmetic.a.is_integer
    if not prepared.signature.b[0].is_k_major:  # Its slabs would straddle lines, which low tiles cannot afford.
        is_lowest = widest.tile_m == 64 and (widest.cluster_m == 1 or widest.cluster_k > 1)
        step = CHUNK if is_lowest else _FITTED_STEP if widest.tile_m == _TALLEST else _SLAB_STEP
    elif prepared.problem.swapped and width <= _WIDEST_FINE and not is_integer and widest not in _SWAPPED_SPLITS:
        step = _FINE_STEP
    else:
        step = _FITTED_STEP
    most = round_up(widest.tile_n, min(step, _FITTED_STEP))  # Or slabs would straddle sectors too, which costs a sixth.
    return _with_width(widest, min(max(CHUNK, round_up(width, step)), most))


@cache
def _with_width(tiling: Tiling, width: int) -> Tiling:
    return replace(tiling, tile_n=width, store_slots=1 if tiling.tile_m * width > _LARGEST_DOUBLE_SLOTTED else 2)


def fitted_pairs(prepared: Prepared) -> Iterator[Tiling]:
    """For a result of up to some hundreds of columns: pairs of blocks that share A, and take half of those each.

    A tile of the usual kind would reach past the edge, or several low ones would each fetch the large operand.
    """
    problem, width = prepared.problem, _fitted_width(prepared.problem, 2)
    # Unless one operand streams from memory, they gain too little to be worth a kernel for every few sizes.
    if 64 < problem.n <= problem.m // 4 and prepared.read_bytes > L2_RESIDENT_BYTES and width <= _WIDEST_FITTED:
        yield from (Tiling(64, width, 1, cluster_n=2), Tiling(128, width, cluster_n=2))
        if width <= 128:
            yield Tiling(192, width, 3, cluster_n=2)


def fitted_alone(prepared: Prepared) -> Iterator[Tiling]:
    """As wide as the whole result. They sometimes win, but the cost model cannot tell when."""
    if prepared.problem.n > _NARROW_WIDTHS[-1] and (width := _fitted_width(prepared.problem, 1)) <= _WIDEST_FITTED:
        yield from (Tiling(rows, width, rows // 64, cluster_k=blocks) for rows in (64, 128) for blocks in (1, 2, 3, 4))


def decoding(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    """For an A that is decoded in registers. The wider the tile, the more each decoded element is used."""
    yield from (*narrow(prepared, target), *fitted_pairs(prepared), *fitted_alone(prepared))
    if _fitted_width(prepared.problem, 1) > _WIDEST_FITTED:
        yield from (Tiling(128, 128), Tiling(128, 192))


def _fitted_width(problem: Problem, parts: int) -> int:
    return ceil_div(problem.n, parts * _FITTED_STEP) * _FITTED_STEP * problem.products


def usual(prepared: Prepared) -> Sequence[Tiling]:
    """Less the tiles that have been a tenth slower than the cost model says."""
    signature, tilings = prepared.signature, list(_all_usual(prepared))
    if any(each.is_top_k for each in reductions_of(signature)):  # Its work goes by a tile's rows more than its results.
        tilings = [each for each in tilings if each.tile_m < _TALLEST]
    if signature.reduced and prepared.num_steps < _FEWEST_STEPS_TO_HIDE_A_REDUCTION:
        return [each for each in tilings if not each.pingpong]
    if _has_lean_epilogue(signature) and not stores_by_tma(staged_outputs(signature, _NARROWEST_PINGPONG)):
        return [each for each in tilings if each != _NARROWEST_PINGPONG]
    return tilings


def _all_usual(prepared: Prepared) -> tuple[Tiling, ...]:
    return _for_signature(prepared.signature, prepared.arithmetic.promotes, is_narrow=prepared.problem.n <= 64)


@lru_cache(KERNELS_KEPT)
def _for_signature(signature: Signature, promotes: bool, is_narrow: bool) -> tuple[Tiling, ...]:
    tilings = [Tiling(64, width, 1, cluster_m=blocks) for blocks in (1, 2) for width in (64, 96, 128)]
    tilings += [Tiling(64, width, 1, cluster_k=blocks) for width in (64, 128) for blocks in (2, 3, 4)]
    tilings += [Tiling(64, width, 1, cluster_m=2, cluster_k=4) for width in (64, 96)]
    if signature.products > 1:
        tilings += [Tiling(64, 256, 1)]
    if is_narrow:
        tilings += [Tiling(128, 64), Tiling(128, 64, cluster_k=4)]
    tilings += [Tiling(256, 128)]
    if promotes:
        return *tilings, Tiling(128, 64), Tiling(128, 128)
    tilings += [Tiling(192, 64, 3), _NARROWEST_PINGPONG, Tiling(192, 128, 3)]
    if _has_lean_epilogue(signature):
        tilings += [Tiling(128, width, pingpong=True) for width in (144, 160, 192)]
        tilings += [Tiling(192, 192, 3, store_slots=1), Tiling(256, 160, store_slots=1)]
    else:
        tilings += [Tiling(128, 192, deferred=True)]
    if signature.products > 1 and _fits_few_registers(signature):  # Each product's half is one whole chunk.
        tilings += [Tiling(192, 128, pingpong=True)]
    return *tilings, *(Tiling(128, 256, deferred=True, cluster_m=blocks) for blocks in (1, 2))


def tuning_only(prepared: Prepared) -> Iterator[Tiling]:
    yield from (Tiling(128, width, deferred=True) for width in range(128, 256, 16))
    yield from (Tiling(64, 32, 1, blocks_per_sm=2), Tiling(128, 64), Tiling(128, 64, cluster_k=4))
    yield from (Tiling(64, 192, 1), Tiling(64, 192, 1, cluster_k=4), Tiling(64, 128, 1, cluster_m=2, cluster_n=4))
    whole_k = (replace(each, cluster_m=1, cluster_n=1) for each in _all_usual(prepared) if each.cluster_k == 1)
    for tiling in (*whole_k, Tiling(128, 96, pingpong=True)):
        yield from (tiling, replace(tiling, cluster_m=2), replace(tiling, cluster_n=2))


def _has_lean_epilogue(signature: Signature) -> bool:
    """Whether it fits the few registers that the largest tiles leave."""
    return _fits_few_registers(signature) and len(signature.outputs) <= 1


def _fits_few_registers(signature: Signature) -> bool:
    operands = signature.epilogue_operands
    simple = len(operands) <= 2 and all(each.vector > 1 or 0 in each.steps for each in operands)
    return simple and signature.epilogue.work <= 24
