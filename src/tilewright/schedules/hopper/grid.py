"""How a launch meets the card: how many clusters run at once, in which order, and what they leave in L2."""

from __future__ import annotations

from tilewright.compiler.sizes import derive
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.hopper.tiling import Tiling

L2_RESIDENT_BYTES = 40 << 20
_FEWEST_STREAMED_BYTES, _MOST_STREAMING_ROWS = 2 << 20, 512


def max_active_clusters(tiling: Tiling, target: GpuTarget) -> int:
    """With an SM for each block. A cluster lies within one GPC, which leaves some SMs over."""
    usable_share = {1: 1, 2: 1, 3: 0.9}.get(tiling.cluster, 0.91)
    return max(1, int(target.num_sms * usable_share) // tiling.cluster)


def raster_group(tiles_m: int, tiles_n: int, clusters: int, tallest: int, b_tile_bytes: int) -> int:
    """How many rows of tiles are visited together. Neighbouring blocks should share the operand that has more tiles,
    which is the one that streams from memory. The counts may be expressions in M."""
    kept_tiles = max(8, L2_RESIDENT_BYTES // 4 // b_tile_bytes)
    single = derive(min, derive(_group_in_one_wave, tiles_m, tiles_n), tallest)
    several = derive(
        lambda down, across: min(tallest, 2) if across <= min(down, kept_tiles) else tallest, tiles_m, tiles_n
    )
    is_single = _is_at_most(tiles_m * tiles_n, clusters)
    group: int = is_single * single + (1 - is_single) * several
    return group


def _group_in_one_wave(down: int, across: int) -> int:
    """There is no L2 to keep warm. But a fifth or sixth row, left to itself, would fetch a streamed B once more."""
    return 2 if across <= 3 else 6 if down <= 6 else 4


def streams_b(problem: Problem, tile_m: int, tiles: int, clusters: int) -> int:
    """Whether a large B is read only once: by one row of tiles, or by one wave. The counts may be expressions in M.

    L2 then need not keep it, and keeps A and the results, which gains up to 5% where memory is the limit. Over several
    waves the blocks drift apart, and lose as much by it.
    """
    b = problem.b[0]
    is_shared = problem.batches > 1 and 0 in b.batch_strides
    if is_shared or problem.grouped_axis == "k" or b.distinct_bytes(problem.batch) < _FEWEST_STREAMED_BYTES:
        return 0
    if problem.groups:
        return int(2 * problem.m <= tile_m * problem.groups.total)  # Even the larger groups fit one tile.
    is_one_wave = _is_at_most(tiles, clusters)
    most_rows = derive(min, derive(max, tile_m, is_one_wave * _MOST_STREAMING_ROWS), problem.n)
    return _is_at_most(problem.m, most_rows)


def _is_at_most(count: int, limit: int) -> int:
    """1 or 0, as an expression in M if either is one."""
    answer: int = derive(lambda count, limit: int(count <= limit), count, limit)
    return answer
