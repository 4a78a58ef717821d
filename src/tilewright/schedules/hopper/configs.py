"""Which tilings are worth considering. Each that a program meets is a kernel to compile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.hopper.epilogue import CHUNK, staged_outputs, stores_by_tma
from tilewright.schedules.hopper.grid import L2_RESIDENT_BYTES, max_active_clusters
from tilewright.schedules.hopper.prepared import Prepared
from tilewright.schedules.hopper.tiling import Tiling

_NARROW_WIDTHS = (8, 16, 32, 48)
_FEWEST_SPLIT_STEPS = 12
_FINE_STEP, _FITTED_STEP, _SLAB_STEP = 8, 16, 32
_WIDEST_FINE, _WIDEST_FITTED = 208, 224
_MOST_FITTED_WAVES = 6
"""With more, one of the usual tiles wastes little."""
_LARGEST_DOUBLE_SLOTTED = 128 * 256
"""Results. A larger tile's second store slot would cost its ring a stage."""

# The widest tiles of each kind that is fitted to a product: those that gained most on drawn shapes.
_ANY_WAVES = (Tiling(128, 256, deferred=True),)
_ONE_WAVE = Tiling(64, 256, 1), Tiling(64, 256, 1, cluster_m=4), Tiling(64, 192, 1, cluster_k=2)
_SWAPPED_ANY_WAVES = (
    *(Tiling(128, width, pingpong=True, stages_columns=True) for width in (112, 160, 176, 208)),
    Tiling(128, 256, deferred=True, stages_columns=True),
)
_SWAPPED_ONE_WAVE = (
    Tiling(64, 208, 1, stages_columns=True),
    Tiling(64, 128, 1, cluster_m=4, cluster_n=2, stages_columns=True),
    *(Tiling(64, 160, 1, cluster_m=down, cluster_n=4 // down, cluster_k=2) for down in (1, 4)),
    *(Tiling(64, 128, 1, cluster_k=blocks) for blocks in (3, 4)),
    Tiling(192, 192, 3, stages_columns=True),
)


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


def fitted(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    """Of each kind, the narrowest tile that takes no more waves than the widest. So it fills the last wave."""
    problem = prepared.problem
    any_waves, one_wave = (_SWAPPED_ANY_WAVES, _SWAPPED_ONE_WAVE) if problem.swapped else (_ANY_WAVES, _ONE_WAVE)
    for widest in _affordable(prepared, any_waves + one_wave):
        clusters = max_active_clusters(widest, target)
        down = problem.batches * ceil_div(problem.m, widest.tile_m * widest.cluster_m)
        waves = ceil_div(down * ceil_div(problem.n, widest.tile_n * widest.cluster_n), clusters)
        if waves <= (_MOST_FITTED_WAVES if widest in any_waves else 1):
            across = waves * clusters // down * widest.cluster_n
            yield _with_width(widest, _rounded_width(ceil_div(problem.n, across), prepared, widest))


@cache
def _with_width(tiling: Tiling, width: int) -> Tiling:
    return replace(tiling, tile_n=width, store_slots=1 if tiling.tile_m * width > _LARGEST_DOUBLE_SLOTTED else 2)


def _affordable(prepared: Prepared, tilings: Iterable[Tiling]) -> list[Tiling]:
    """Tiles are fitted only to the plain 16-bit products that the cost model knows best."""
    problem, signature = prepared.problem, prepared.signature
    has_only_vectors = all(0 in each.steps for each in signature.epilogue_operands)
    if problem.products > 1 or problem.reduced or prepared.arithmetic.promotes or problem.n <= _NARROW_WIDTHS[-1]:
        return []
    staged = staged_outputs(signature, _SWAPPED_ONE_WAVE[0])
    if not (_has_lean_epilogue(problem) and has_only_vectors and staged and stores_by_tma(staged)):
        return []
    most_registers = 256 if problem.epilogue.work <= 1 else 160
    return [each for each in tilings if each.accumulator_registers <= most_registers]


def _rounded_width(width: int, prepared: Prepared, tiling: Tiling) -> int:
    """Each width is a kernel. Only a swapped product's narrower tiles gain enough by the finest steps."""
    if not prepared.signature.b[0].is_k_major:  # Its slabs would straddle lines, which the lowest tiles cannot afford.
        step = CHUNK if tiling.tile_m == 64 and tiling.cluster_m == 1 else _SLAB_STEP
    elif prepared.problem.swapped and width <= _WIDEST_FINE and not prepared.arithmetic.a.is_integer:
        step = _FINE_STEP
    else:
        step = _FITTED_STEP
    return min(max(CHUNK, round_up(width, step)), tiling.tile_n)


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


def usual(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    problem = prepared.problem
    yield from (Tiling(64, width, 1) for width in (64, 96, 128))
    yield from (Tiling(64, width, 1, cluster_m=2) for width in (64, 96, 128))
    yield Tiling(64, 128, 1, cluster_m=2, cluster_n=4)
    yield from (Tiling(64, width, 1, cluster_k=blocks) for width in (64, 128) for blocks in (2, 3, 4))
    yield from (Tiling(64, width, 1, cluster_m=2, cluster_k=4) for width in (64, 96))
    if problem.products > 1:
        yield Tiling(64, 256, 1)
    if problem.n <= 64:
        yield from (Tiling(128, 64), Tiling(128, 64, cluster_k=4))
    yield Tiling(256, 128)
    if prepared.arithmetic.promotes:
        yield from (Tiling(128, 64), Tiling(128, 128))
        return
    yield Tiling(192, 64, 3)
    yield Tiling(128, 128, pingpong=True)
    yield Tiling(192, 128, 3)
    if _has_lean_epilogue(problem):
        yield from (Tiling(128, width, pingpong=True) for width in (144, 160, 192))
        yield from (Tiling(192, 192, 3, store_slots=1), Tiling(256, 160, store_slots=1))
    else:
        yield Tiling(128, 192, deferred=True)
    if problem.products > 1 and _fits_few_registers(problem):  # Each product's half is one whole chunk.
        yield Tiling(192, 128, pingpong=True)
    yield from (Tiling(128, 256, deferred=True, cluster_m=blocks) for blocks in (1, 2))


def tuning_only(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    yield from (Tiling(128, width, deferred=True) for width in range(128, 256, 16))
    yield from (Tiling(64, 32, 1, blocks_per_sm=2), Tiling(128, 64), Tiling(128, 64, cluster_k=4))
    yield from (Tiling(64, 192, 1), Tiling(64, 192, 1, cluster_k=4))
    whole_k = (replace(each, cluster_m=1, cluster_n=1) for each in usual(prepared, target) if each.cluster_k == 1)
    for tiling in (*whole_k, Tiling(128, 96, pingpong=True)):
        yield from (tiling, replace(tiling, cluster_m=2), replace(tiling, cluster_n=2))


def _has_lean_epilogue(problem: Problem) -> bool:
    """Whether it fits the few registers that the largest tiles leave."""
    return _fits_few_registers(problem) and len(problem.outputs) <= 1


def _fits_few_registers(problem: Problem) -> bool:
    operands = problem.signature.epilogue_operands
    simple = len(operands) <= 2 and all(each.vector > 1 or 0 in each.steps for each in operands)
    return simple and problem.epilogue.work <= 24
