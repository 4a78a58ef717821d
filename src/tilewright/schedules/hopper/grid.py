"""How a launch meets the card: how many clusters run at once, in which order, and what they leave in L2."""

from __future__ import annotations

from math import ceil
from typing import NamedTuple

from tilewright.compiler.sizes import ceil_div, derive
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.hopper.prepared import Prepared
from tilewright.schedules.hopper.tiling import Tiling

L2_RESIDENT_BYTES = 40 << 20
_GPC_SMS, _WHOLE_GPCS = 16, 7.5
"""Clusters can use only half of one of the eight."""
_USABLE_SHARES = {1: 1, 2: 1, 3: 0.9, 5: 0.84, 6: 0.78}
_MOST_COLUMNS_SIDE_BY_SIDE, _MOST_COLUMNS_IN_A_WAVE = 5, 16
_RESULTS_HIDING_A_LINE, _LINES_WORTH_PDL = 58, 1800
"""For blocks that share nothing: a step's results hide so many of its loads, and the rest must repay PDL's saving."""
_FEWEST_STREAMED_BYTES, _MOST_STREAMING_ROWS = 2 << 20, 512


def max_active_clusters(tiling: Tiling, target: GpuTarget) -> int:
    """With an SM for each block. A cluster lies within one GPC, which leaves some SMs over."""
    cluster = tiling.cluster
    return max(1, int(target.num_sms * _USABLE_SHARES.get(cluster, 0.91)) // cluster)


def tile_counts(tiling: Tiling, problem: Problem) -> tuple[int, int]:
    """Of clusters' tiles, down and across one matrix."""
    rows, columns = tiling.cluster_tile(problem.products)
    return ceil_div(problem.m, rows), ceil_div(problem.n, columns)


class Walk(NamedTuple):
    """How clusters go through a matrix of `down` by `across` tiles.

    A GPC takes a run of 16 lone blocks, and fetches a line once for them all. So they had best form a square.
    """

    tiling: Tiling
    down: int
    across: int
    raster_group: int
    """How many rows of tiles are visited together."""

    @staticmethod
    def of(tiling: Tiling, problem: Problem, target: GpuTarget, raster_rows: int, down: int, across: int) -> Walk:
        """It ignores the problem's own M and N, which may be expressions."""
        rows, columns, cluster = tiling.tile_m * tiling.cluster_m, tiling.tile_n * tiling.cluster_n, tiling.cluster
        tallest, b_tile_bytes = max(1, raster_rows // rows), columns * problem.k * problem.b[0].dtype.size
        is_one_wave = problem.batches * down * across <= max_active_clusters(tiling, target)
        reads_a_once = across <= min(down, max(_MOST_COLUMNS_IN_A_WAVE, L2_RESIDENT_BYTES // 4 // b_tile_bytes))
        if across <= min(down, _MOST_COLUMNS_SIDE_BY_SIDE // cluster):
            group = 1  # Blocks that stream the same rows of A stay in step only as next neighbours.
        elif is_one_wave or reads_a_once:
            group = 2 if tiling.cluster_k > 1 and cluster > 2 else 4
        else:  # A wave should be square too, for memory's sake.
            group = tallest if cluster > 1 else 4 * max(2, tiling.tile_n // 64)
        return Walk(tiling, down, across, min(group, tallest))

    def busiest_gpc(self, busy_clusters: float) -> tuple[int, float, float]:
        """How many of its SMs are at work. Then the shares of their As, and of their Bs, that differ."""
        tiling, down, across, raster_group = self
        clusters = min(ceil(busy_clusters / _WHOLE_GPCS), _GPC_SMS // tiling.cluster)
        together = min(clusters, down * across)
        if tiling.cluster > 1:  # They are seldom neighbours.
            return clusters * tiling.cluster, min(1, down / together), min(1, across / together)
        rows = min(down, together, max(raster_group, together / across))
        return clusters, rows / together, 1 / rows

    def needs_its_order(self, prepared: Prepared) -> bool:
        """Under PDL, blocks take SMs as those come free. Small tiles then lose more in L2 than PDL saves."""
        tiling = self.tiling
        if tiling.cluster > 1 or min(self.down, self.across) == 1 or prepared.arithmetic.register_a:
            return False  # They share nothing by their order, or decoding hides the wait.
        exposed_lines = tiling.tile_m + tiling.tile_n - tiling.tile_m * tiling.tile_n / _RESULTS_HIDING_A_LINE
        return prepared.num_steps * exposed_lines > _LINES_WORTH_PDL


def streams_b(problem: Problem, tile_m: int, tiles: int, clusters: int) -> int:
    """Whether a large B is read only once: by one row of tiles, or by one wave. The counts may be expressions in M.

    L2 then need not keep it, and keeps A and the results, which gains up to 5% where memory is the limit. Over several
    waves the blocks drift apart, and lose as much by it.
    """
    b = problem.b[0]
    batch_strides = b.batch_strides[1:] if problem.splits_k else b.batch_strides  # Splits read different parts.
    is_shared = problem.batches > problem.splits and 0 in batch_strides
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
