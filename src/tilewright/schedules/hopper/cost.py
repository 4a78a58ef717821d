"""How long a tiling should take: rounds of tiles, each of steps, each as slow as its slowest resource.

The constants were fitted to the times of some hundred tilings on 150 shapes, on an H200. Times are in cycles.
"""

from typing import NamedTuple

from tilewright.isa.hopper import SWIZZLE_BYTES
from tilewright.layout import COLUMNS, ROWS
from tilewright.problem import Matrix, Problem
from tilewright.schedules.hopper.arithmetic import arithmetic_for
from tilewright.schedules.hopper.config import Tiling
from tilewright.schedules.hopper.feed import stage_lines
from tilewright.schedules.hopper.job import Job
from tilewright.schedules.hopper.room import clusters_at_once, ring_size
from tilewright.schedules.hopper.stores import are_aligned, staged_outputs
from tilewright.schedules.portable.costs import slowest
from tilewright.target import GpuTarget
from tilewright.writer.values import ceil_div

_HERTZ = 1.83e9
_RESULTS_PER_CYCLE = 32
"""A step of any type takes the matrix cores a cycle for this many results."""

_LAUNCH = 3500
_SECOND_RESIDENT_SAVES = 260
_EXCHANGE = 720
_EXCHANGE_PER_RESULT = 0.24
_SHORTEST_STEP = 120
_LATENCY = 1200
_REREAD = 0.037
_LINE = 0.97
_LINE_PAST_EDGE = 4.0
_LINE_OF_ALL = 2.0
_STRADDLING = 0.83
_MULTICAST = 38
_SHARED_K = 0.44
_THROTTLE = 0.14
_PROMOTION = 0.1
_LONE_PROMOTION = 0.5
_NEXT_TILE = 170
_STORE_STAGED = 0.023
_STORE_BY_LANES = 0.11
_STORE_DIRECT = 0.078
_STORE_SCATTERED = 0.14
_DEFERRED_SHARE = 0.78
_MEMORY_SHARE = 0.99
_WRITE_SHARE = 1.2
_MEMORY_POWER = 2.5


def peak_rate(problem: Problem, target: GpuTarget) -> float:
    """Multiply-adds a second by the data sheet, or 0 if wgmma cannot take them."""
    if target.capability != 90 or (arithmetic := arithmetic_for(problem)) is None:
        return 0
    return target.multiprocessors * _HERTZ * _RESULTS_PER_CYCLE * arithmetic.depth / len(arithmetic.pairs)


def seconds(tiling: Tiling, tiles: int, job: Job, target: GpuTarget) -> float:
    problem, arithmetic = job.problem, job.arithmetic
    steps = ceil_div(ceil_div(problem.k, arithmetic.depth * arithmetic.parts) * len(arithmetic.pairs), tiling.cluster_k)
    at_once = clusters_at_once(tiling, target) * (tiling.residents if tiling.cluster_k > 1 else 1)
    rounds = ceil_div(tiles, at_once)
    # Blocks with a tile fewer leave their power and bandwidth to the rest.
    busy = tiles / rounds * tiling.cluster / target.multiprocessors
    main_loop = steps * _step(tiling, job, target, busy)
    computing, storing = _epilogue(tiling, job)
    if tiling.cluster_k > 1:
        last = (
            _EXCHANGE + _EXCHANGE_PER_RESULT * tiling.tile_m * tiling.tile_n + (computing + storing) / tiling.cluster_k
        )
        each = main_loop + last + _LAUNCH
    elif tiling.pingpong:
        # The other consumer's arithmetic delays the issue of wgmmas, and narrow ones have less slack.
        last = computing + storing
        each = slowest(main_loop + computing * (0.1 if tiling.tile_n > 128 else 0.5), last)
    else:
        last, hidden = computing + storing, tiling.deferred and len(staged_outputs(job.signature, tiling)) == 1
        each = main_loop + _NEXT_TILE + computing + storing * (_DEFERRED_SHARE if hidden else 1)

    written = problem.batches * problem.m * problem.n * job.result_bytes
    # A line that two clusters want at once may be fetched into both halves of the level-2 cache.
    reread = problem.m > tiling.tile_m * tiling.cluster_m and problem.n > tiling.tile_n * tiling.cluster_n
    memory = (
        (job.read_bytes * (1 + _REREAD * reread) + _WRITE_SHARE * written)
        / (_MEMORY_SHARE * target.memory_bandwidth)
        * _HERTZ
    )
    start = _LAUNCH - _SECOND_RESIDENT_SAVES * (tiling.residents > 1)
    return (start + slowest((rounds - 1) * each + main_loop, memory, power=_MEMORY_POWER) + last) / _HERTZ


def _step(tiling: Tiling, job: Job, target: GpuTarget, busy: float) -> float:
    """`busy` is the share of the multiprocessors that are at work."""
    problem, width = job.problem, tiling.tile_n // len(job.problem.bs)
    # A wgmma takes as long as its arithmetic, or as reading its operands from shared memory.
    multiplying = slowest(tiling.tile_n, 32 + tiling.tile_n / 2) * tiling.tile_m / _RESULTS_PER_CYCLE
    if job.arithmetic.promotes:
        multiplying *= 1 + (_PROMOTION if tiling.consumers > 1 else _LONE_PROMOTION)
    a = _traffic(problem.a, ROWS, tiling.tile_m, tiling.cluster_n)
    b = _traffic(problem.bs[0], COLUMNS, width, tiling.cluster_m)
    a_lines, b_lines = a.lines, b.lines * len(problem.bs)
    own = _LINE * (a_lines + b_lines) + _LINE_PAST_EDGE * (a.empty + b.empty * len(problem.bs))
    own += _MULTICAST * (tiling.neighbours > 1)
    # Neighbours that want the same lines are served together, multicast or not. Blocks that share out K want none.
    unshared = a_lines * (problem.n > width) + b_lines * (problem.m > tiling.tile_m) if tiling.cluster_k > 1 else 0
    of_all = _LINE_OF_ALL * busy * (a_lines + b_lines + _SHARED_K * unshared)
    throttled = multiplying * (1 + _THROTTLE * busy**2)  # The card slows its clock to stay within its power.
    waiting = _LATENCY / (ring_size(tiling, job.signature, target).stages - 1)
    return slowest(throttled, own, of_all, waiting, _SHORTEST_STEP)


class _Traffic(NamedTuple):
    lines: float
    """The cache lines that a step of a tile asks for."""
    empty: int
    """Its rows that lie past the edge."""


def _traffic(factor: Matrix, axis: int, tile: int, sharers: int) -> _Traffic:
    along_k = factor.contiguous_axis != axis
    rows, pitch = stage_lines(tile, along_k), factor.strides[axis if along_k else 1 - axis] * factor.dtype.size
    straddles = pitch % SWIZZLE_BYTES > 0 or tile < min(rows, factor.shape[axis])
    empty = max(0, rows - stage_lines(factor.shape[axis], along_k))
    return _Traffic((rows - empty) * (1 + _STRADDLING * straddles / sharers**2), empty)


def _epilogue(tiling: Tiling, job: Job) -> tuple[float, float]:
    """The times to compute a tile's results, and to store them."""
    problem, staged = job.problem, staged_outputs(job.signature, tiling)
    results = tiling.tile_m * tiling.tile_n / len(problem.bs)
    if staged:
        rate = _STORE_STAGED if are_aligned(staged) else _STORE_BY_LANES
    else:
        in_pairs = all(form.contiguous_axis == COLUMNS and form.vector > 1 for form in job.signature.outputs)
        rate = _STORE_DIRECT if in_pairs else _STORE_SCATTERED
    return results * problem.epilogue.work / 80, results * job.result_bytes / 2 * rate
