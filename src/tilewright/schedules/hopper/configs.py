"""Which tilings are worth considering. Each that a program meets is a kernel to compile."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache

from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.hopper.epilogue import CHUNK, staged_outputs
from tilewright.schedules.hopper.grid import L2_RESIDENT_BYTES, max_active_clusters
from tilewright.schedules.hopper.prepared import Prepared
from tilewright.schedules.hopper.tiling import Tiling

_NARROW_WIDTHS = (8, 16, 32, 48)
_FEWEST_SPLIT_STEPS = 12
_FITTED_STEP, _FINE_STEP, _WIDEST_FITTED = 16, 8, 224
_FITTED = (
    Tiling(64, 96, 1, stages_columns=True),
    Tiling(64, 96, 1, cluster_m=4, cluster_n=2),
    Tiling(128, 96, cluster_m=2, cluster_n=2, cluster_k=2),
    *(Tiling(128, width, cluster_k=4) for width in (64, 112)),
    *(Tiling(128, width, stages_columns=True) for width in (64, 80)),
    *(Tiling(128, width, pingpong=True, stages_columns=True) for width in (96, 112, 144, 160, 176, 208)),
    *(Tiling(128, width, deferred=True, stages_columns=True) for width in (224, 240)),
    *(Tiling(192, width, 3, stages_columns=True) for width in (96, 144)),
    *(Tiling(256, width, store_slots=1, stages_columns=True) for width in (144, 160)),
)
"""Those that gained most on drawn shapes."""
_ONE_WAVE = Tiling(64, 192, 1), Tiling(64, 192, 1, cluster_k=2), Tiling(128, 240, deferred=True)
_SWAPPED_ONE_WAVE = Tiling(64, 224, 1, stages_columns=True), Tiling(192, 160, 3, stages_columns=True)
"""The widest of each kind."""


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


def fitted(prepared: Prepared) -> Iterator[Tiling]:
    """For a swapped product. Its M is then a wgmma's width, whose fine steps can fill the last wave."""
    problem = prepared.problem
    # Of those that are alike and take as many tiles, only the narrowest.
    widest_first = sorted(_affordable(prepared, _FITTED), key=lambda each: -each.tile_n)
    distinct = {(x.tile_m, x.cluster, x.cluster_k, ceil_div(problem.n, x.tile_n)): x for x in widest_first}
    for (*_, across), tiling in distinct.items():
        yield _with_width(tiling, _narrowest(prepared, across)) if tiling.cluster == 1 else tiling


def one_wave(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    """For each of a few heights, the narrowest tile that leaves no block a second one."""
    problem = prepared.problem
    for widest in _affordable(prepared, _SWAPPED_ONE_WAVE if problem.swapped else _ONE_WAVE):
        across = max_active_clusters(widest, target) // (problem.batches * ceil_div(problem.m, widest.tile_m))
        if across and (width := _narrowest(prepared, across)) <= widest.tile_n:
            yield _with_width(widest, width)


@cache
def _with_width(tiling: Tiling, width: int) -> Tiling:
    return replace(tiling, tile_n=width)


def _affordable(prepared: Prepared, tilings: Iterable[Tiling]) -> list[Tiling]:
    """Tiles are fitted only to the plain 16-bit products that the cost model knows best."""
    problem, signature = prepared.problem, prepared.signature
    has_only_vectors = all(0 in each.steps for each in signature.epilogue_operands)
    if problem.products > 1 or problem.reduced or prepared.arithmetic.promotes or problem.n <= _NARROW_WIDTHS[-1]:
        return []
    if not (_has_lean_epilogue(problem) and has_only_vectors and staged_outputs(signature, _FITTED[-1])):
        return []
    most_registers = 256 if problem.epilogue.work <= 1 else 160
    return [each for each in tilings if each.accumulator_registers <= most_registers]


def _narrowest(prepared: Prepared, across: int) -> int:
    """The width of so many tiles. Only a swapped product gains enough by the finest steps to be worth their kernels."""
    is_fine = prepared.problem.swapped and not prepared.arithmetic.a.is_integer
    return max(CHUNK, round_up(ceil_div(prepared.problem.n, across), _FINE_STEP if is_fine else _FITTED_STEP))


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
    yield from (Tiling(64, 128, 1, cluster_m=2), Tiling(64, 128, 1, cluster_m=2, cluster_n=4))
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
    yield Tiling(128, 256, deferred=True)


def tuning_only(prepared: Prepared, target: GpuTarget) -> Iterator[Tiling]:
    yield from (Tiling(128, width, deferred=True) for width in range(128, 256, 16))
    yield from (Tiling(64, 32, 1, blocks_per_sm=2), Tiling(128, 64), Tiling(128, 64, cluster_k=4))
    yield from (Tiling(64, 192, 1), Tiling(64, 192, 1, cluster_k=4))
    whole_k = (replace(each, cluster_m=1, cluster_n=1) for each in usual(prepared, target) if each.cluster_k == 1)
    for tiling in (*whole_k, Tiling(128, 96, pingpong=True)):
        yield from (tiling, replace(tiling, cluster_m=2), replace(tiling, cluster_n=2))


def _has_lean_epilogue(problem: Problem) -> bool:
    """Whether it fits the few registers that the largest tiles leave."""
    operands = problem.signature.epilogue_operands
    simple = len(operands) <= 2 and all(each.vector > 1 or 0 in each.steps for each in operands)
    return simple and len(problem.outputs) <= 1 and problem.epilogue.work <= 24
