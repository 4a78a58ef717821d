"""How long a tiling should take: waves of tiles, each of steps, each as slow as its slowest resource."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from tilewright.compiler.isa.hopper import SWIZZLE_BYTES, WARP_ROWS, WGMMA_M
from tilewright.compiler.layout import ROWS
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem
from tilewright.gemm.quantised.format import Quantisation
from tilewright.schedules.hopper.epilogue import CHUNK, defers, staged_outputs, stores_by_tma
from tilewright.schedules.hopper.grid import Walk, max_active_clusters
from tilewright.schedules.hopper.lines import stores_lines
from tilewright.schedules.hopper.panels import Strip
from tilewright.schedules.hopper.prepared import Prepared, arithmetic_for
from tilewright.schedules.hopper.tiling import Arithmetic, Tiling, num_stages
from tilewright.schedules.hopper.tma import has_only_slabs, pitch_bytes, splits_sectors, swizzled_rows
from tilewright.schedules.portable.costs import slowest
from tilewright.schedules.quantised.fragments import scale_parts

_CYCLES_PER_SECOND = 1.83e9
_RESULTS_PER_CYCLE = 32
"""128 bytes of K, of any type, take the matrix cores a cycle for this many results."""
_RESULT_BYTES_LEFT_IN_L2 = 20 << 20


@dataclass(frozen=True)
class Costs:
    """Fitted to drawn shapes in context, by benchmarks/fit_hopper_costs.py, with most weight on the ranking of each
    shape's tilings. docs/architecture.md says on which cards, and how well."""

    launch_cycles: float = 3200
    second_block_saves_cycles: float = 120
    cluster_launch_cycles: float = 370
    lost_pdl_cycles: float = 700
    """Part of what PDL saves, since only some launches follow one of ours."""
    next_turn_cycles: float = 190
    next_tile_cycles: float = 320
    ramp_cycles: float = 1200
    """The most that is lost while memory and arithmetic do not yet overlap, or no longer do."""

    # A step
    load_latency_cycles: float = 1530
    tma_cycles_per_line: float = 1.42
    straddling_tma_share: float = 0.58
    """What is added for a line that lies across two of the cache's."""
    tma_cycles_per_empty_line: float = 5.7
    multicast_cycles: float = 29
    two_way_multicast_cycles: float = 17
    """Instead, where a block asks for only a share of both operands."""
    slab_multicast_cycles: float = 56
    """Besides, where both operands come in slabs."""
    gpc_cycles_per_line: float = 0.183
    """On its way from L2."""
    missed_sharing: float = 0.21
    cluster_missed_sharing: float = 0.56
    """How often blocks of a GPC that want the same line are too far out of step to share it."""
    slab_missed_sharing: float = 0.71
    """The same, where neighbours' slabs overlap. Where rows split sectors, nothing is shared."""
    straddling_l2_share: float = 0.11
    split_sector_l2_share: float = 0.48
    l2_cycles_per_empty_line: float = 7
    """For when every SM asks for as many. An empty line lies past the edge."""
    drift_risk: float = 0.89
    drift_onset_steps: float = 210
    """The greatest risk that blocks drift apart, and the steps that bring half of it."""
    drift_free_demand: float = 1.19
    """If their lines, unshared, would take no more than this many times a step, drifting costs them nothing."""
    promotion_extra_share: float = 0.072
    lone_promotion_extra_share: float = 0.49
    """With no second consumer to hide it."""
    decode_cycles_per_row: float = 9
    decode_exposed_share: float = 0.2
    """Of an A of integers, in registers, and how much of that adds to the wgmmas' time."""
    fp8_decode_share: float = 0.7
    """One instruction widens a pair of those."""
    second_block_decode_share: float = 0.79
    """A second block on the SM decodes while the first waits."""
    cycles_per_decode_instruction: float = 1.32
    quantised_exposed_share: float = 0.47
    lone_quantised_exposed_share: float = 0.45
    quantised_wgmma_share: float = 0.96
    """For quantised weights, from an H100. The shares are of the wgmmas' time: what adds to the decoding of all the
    consumers, what adds to that of one, and what is the least for a step."""
    scaled_wait_cycles: float = 120
    cycles_per_scaling_instruction: float = 1.45
    cycles_per_shared_line: float = 0.97
    """For 8-bit wgmmas: what a consumer idles round each group, its instructions, and its reads of shared memory."""
    throttling_extra_share: float = 0.19

    # The epilogue. A staged result counts once for each 16 bits.
    cycles_per_operation: float = 1 / 80
    tma_store_cycles: float = 0.087
    lane_store_cycles: float = 0.085
    lane_store_exposed_share: float = 0.15
    direct_store_cycles: float = 0.345
    line_store_cycles: float = 0.27
    column_store_cycles: float = 0.092
    direct_column_store_cycles: float = 0.31
    pingpong_exposed_share: float = 0.15
    reduction_exposed_share: float = 0.5
    """Of the other consumer's arithmetic, which delays the issue of wgmmas. Comparisons issue at half rate."""
    deferred_exposed_share: float = 0.31
    steady_store_share: float = 0.43
    """The stores' cycles are for when all SMs store at once. Consumers that take turns spread theirs out."""
    cluster_reduction_cycles: float = 50
    cluster_reduction_cycles_per_result: float = 0.3
    multicast_reduction_cycles: float = 790
    """Besides, if the layers multicast. Their blocks must then meet before the first load."""

    # Memory and power
    bandwidth_share: float = 0.92
    reread_extra_share: float = 0.04
    """A line that two clusters want may be fetched into both halves of L2."""
    last_wave_exposed_share: float = 0.43
    written_byte_weight: float = 1.1
    power_limit_onset_cycles: float = 150000
    loaded_line_energy_in_results: float = 4.5
    """Short timings, which share one clock, give 1.8. Work that goes on for seconds pays for all its energy."""


FITTED_COSTS = Costs()


def peak_rate(problem: Problem, target: GpuTarget) -> float:
    """Multiply-adds a second by the data sheet, or 0 if wgmma cannot take them."""
    if target.capability != 90 or (arithmetic := arithmetic_for(problem)) is None:
        return 0
    return target.num_sms * _CYCLES_PER_SECOND * _RESULTS_PER_CYCLE * arithmetic.depth / len(arithmetic.pairs)


def seconds(walk: Walk, prepared: Prepared, target: GpuTarget, costs: Costs = FITTED_COSTS) -> float:
    tiling, problem = walk.tiling, prepared.problem
    tiles, active = problem.batches * walk.down * walk.across, max_active_clusters(tiling, target)
    num_waves = ceil_div(tiles, active)
    # Blocks with a tile fewer leave their power and bandwidth to the rest.
    step_cycles = _step_cycles(walk, prepared, target, tiles / num_waves, costs)
    main_loop_cycles = ceil_div(prepared.num_steps, tiling.cluster_k) * step_cycles

    staged, width = staged_outputs(prepared.signature, tiling), tiling.tile_n // problem.products
    bytes_per_result: float = sum(each.dtype.size for each in problem.outputs)
    by_columns = any(each.contiguous_axis == ROWS for each in problem.outputs)
    store_cycles = costs.direct_column_store_cycles if by_columns else costs.direct_store_cycles
    if all(stores_lines(each, tiling, prepared.arithmetic) for each in prepared.signature.outputs):
        store_cycles = costs.line_store_cycles
    if staged:
        # A narrow last chunk stores some a second time.
        bytes_per_result *= round_up(width, WARP_ROWS if by_columns else CHUNK) / width
        store_cycles = costs.column_store_cycles if by_columns else costs.tma_store_cycles
        store_cycles = store_cycles if stores_by_tma(staged) else costs.lane_store_cycles
    computing_cycles = tiling.tile_m * width * problem.epilogue.work * costs.cycles_per_operation
    storing_cycles = tiling.tile_m * width * (bytes_per_result / 2 if staged else len(problem.outputs)) * store_cycles

    # From one tile to the next, and after the last one's main loop.
    tail_cycles = computing_cycles + storing_cycles
    if tiling.cluster_k > 1:
        per_result = (
            costs.cluster_reduction_cycles_per_result * tiling.tile_m * tiling.tile_n * (1 - 1 / tiling.cluster_k)
        )
        tail_cycles = costs.cluster_reduction_cycles + per_result + tail_cycles / tiling.cluster_k
        tail_cycles += costs.multicast_reduction_cycles * (tiling.multicast_blocks > 1)
        tile_cycles = main_loop_cycles + tail_cycles + costs.launch_cycles
    elif tiling.pingpong:
        exposed_share = costs.reduction_exposed_share if problem.reduced else costs.pingpong_exposed_share
        exposed_cycles = costs.next_turn_cycles + computing_cycles * exposed_share
        if not stores_by_tma(staged):  # Its lanes take L1 from the wgmmas.
            exposed_cycles += storing_cycles * costs.lane_store_exposed_share
        finishing_cycles = computing_cycles + storing_cycles * (costs.steady_store_share if staged else 1)
        tile_cycles = slowest(main_loop_cycles + exposed_cycles, finishing_cycles)
    else:
        exposed_share = costs.deferred_exposed_share if defers(prepared.signature, tiling) else 1
        tile_cycles = main_loop_cycles + costs.next_tile_cycles + computing_cycles + storing_cycles * exposed_share

    # A long kernel meets the power limit. It then also pays for the energy of the lines that it loads.
    working_cycles = (num_waves - 1) * tile_cycles + main_loop_cycles
    lines_per_result = 1 / (tiling.tile_m * tiling.cluster_m) + 1 / (tiling.tile_n * tiling.cluster_n)
    limited_share = working_cycles / (working_cycles + costs.power_limit_onset_cycles)
    working_cycles *= 1 + costs.loaded_line_energy_in_results * lines_per_result * limited_share

    result_bytes = problem.batches * problem.m * problem.n * bytes_per_result
    written_bytes = costs.written_byte_weight * max(0, result_bytes - _RESULT_BYTES_LEFT_IN_L2)
    cycles_per_byte = _CYCLES_PER_SECOND / (costs.bandwidth_share * target.memory_bandwidth)
    is_reread = tiling.cluster > 1 and min(walk.down, walk.across) > 1
    read_bytes = prepared.read_bytes * (1 + costs.reread_extra_share * is_reread)
    memory_cycles = (read_bytes + written_bytes) * cycles_per_byte
    if num_waves > 1 and tiling.blocks_per_sm == 1:  # A last wave with few tiles cannot keep memory busy.
        last_share = 1 - (num_waves - 1) * active / tiles
        memory_cycles += costs.last_wave_exposed_share * max(0, main_loop_cycles - last_share * memory_cycles)

    # With few steps of K, memory falls behind with the earlier waves' results. It is then still busy during the tail.
    backlog_cycles = max(0, written_bytes * cycles_per_byte * (1 - 1 / num_waves) - working_cycles)
    tail_cycles -= min(tail_cycles, backlog_cycles)

    start_cycles = costs.launch_cycles - (costs.second_block_saves_cycles if tiling.blocks_per_sm > 1 else 0)
    start_cycles += costs.cluster_launch_cycles if tiling.cluster > 1 else 0
    start_cycles += costs.lost_pdl_cycles if walk.needs_its_order(prepared) else 0
    ramp_cycles = costs.ramp_cycles / (1 + costs.ramp_cycles / min(working_cycles, memory_cycles))
    return (start_cycles + slowest(working_cycles, memory_cycles) + ramp_cycles + tail_cycles) / _CYCLES_PER_SECOND


def _step_cycles(walk: Walk, prepared: Prepared, target: GpuTarget, busy_clusters: float, costs: Costs) -> float:
    tiling, problem, arithmetic = walk.tiling, prepared.problem, prepared.arithmetic
    width, busy_share = tiling.tile_n // problem.products, busy_clusters * tiling.cluster / target.num_sms
    rows, columns = tiling.stage_extents(prepared.signature)
    if arithmetic.is_scaled:
        multiplying = rows // WGMMA_M * _scaled_strip_cycles(tiling, prepared, columns, costs)
    elif arithmetic.register_a:
        wgmmas = columns * rows / _RESULTS_PER_CYCLE * arithmetic.depth * arithmetic.b.size / SWIZZLE_BYTES
        if quantisation := problem.a[0].quantisation:
            multiplying = _quantised_cycles(tiling, rows, wgmmas, _decode_instructions(quantisation, arithmetic), costs)
        else:
            decoding = costs.decode_cycles_per_row * rows
            decoding *= costs.fp8_decode_share if problem.a[0].dtype.is_float else 1
            decoding *= costs.second_block_decode_share if tiling.blocks_per_sm > 1 else 1
            multiplying = slowest(wgmmas + costs.decode_exposed_share * decoding, decoding)
            multiplying += costs.multicast_cycles * (tiling.multicast_blocks > 1)  # Every warp tells every block.
    else:  # A wgmma takes as long as its arithmetic, or as reading its operands from shared memory.
        multiplying = slowest(columns, 32 + columns / 2) * rows / _RESULTS_PER_CYCLE
    if arithmetic.promotes and not arithmetic.is_scaled:
        multiplying *= 1 + (costs.promotion_extra_share if tiling.consumers > 1 else costs.lone_promotion_extra_share)
    # The card slows its clock to stay within its power.
    multiplying *= 1 + costs.throttling_extra_share * busy_share

    a = _lines(problem.a, arithmetic.depth, tiling.tile_m)
    b = _lines(problem.b, arithmetic.depth, width)
    tma_lines = a.for_tma(tiling.cluster_n, costs) + b.for_tma(tiling.cluster_m, costs)
    tma_cycles = costs.tma_cycles_per_line * tma_lines + costs.tma_cycles_per_empty_line * (a.empty + b.empty)
    if tiling.multicast_blocks > 1:
        is_two_way = tiling.cluster_m > 1 and tiling.cluster_n > 1
        tma_cycles += costs.two_way_multicast_cycles if is_two_way else costs.multicast_cycles
        if has_only_slabs(prepared.signature):
            tma_cycles += costs.slab_multicast_cycles

    sms, a_share, b_share = walk.busiest_gpc(busy_clusters)
    stays_in_step = tiling.cluster == 1 or (tiling.cluster_k == 1 and min(walk.down, walk.across) == 1)
    missed = costs.missed_sharing if stays_in_step else costs.cluster_missed_sharing
    if a.splits_sectors or b.splits_sectors:
        missed = 1
    elif b.overlaps:
        missed = costs.slab_missed_sharing
    a_cycles = costs.gpc_cycles_per_line * sms * a.for_l2(costs) / tiling.cluster_n
    b_cycles = costs.gpc_cycles_per_line * sms * b.for_l2(costs) / tiling.cluster_m
    l2_cycles = missed * (a_cycles + b_cycles) + (1 - missed) * (a_cycles * a_share + b_cycles * b_share)
    l2_cycles += costs.l2_cycles_per_empty_line * (a.empty + b.empty) * busy_share
    latency_cycles = costs.load_latency_cycles / (num_stages(tiling, arithmetic, prepared.signature, target) - 1)
    in_step = slowest(multiplying, tma_cycles, l2_cycles, latency_cycles)
    return in_step + _drift_cycles(walk, prepared, in_step, a_cycles + b_cycles, costs)


def _drift_cycles(walk: Walk, prepared: Prepared, in_step: float, unshared: float, costs: Costs) -> float:
    """Over a long K, blocks may drift apart and stop sharing lines. If L2 cannot then keep up, they stay apart.

    That cannot be foreseen, so this is a step's expected loss. With two rows of tiles there is little to lose.
    """
    if min(walk.down, walk.across) <= 2:
        return 0
    risk = costs.drift_risk / (1 + (costs.drift_onset_steps * walk.tiling.cluster_k / prepared.num_steps) ** 2)
    return risk * max(0, unshared - costs.drift_free_demand * in_step)


def _quantised_cycles(tiling: Tiling, rows: int, wgmmas: float, strip_instructions: float, costs: Costs) -> float:
    """A step is as slow as the matrix cores, as issuing every consumer's instructions, or as one consumer alone."""
    decoding = rows // WGMMA_M * strip_instructions * costs.cycles_per_decode_instruction
    alone = (decoding + costs.lone_quantised_exposed_share * wgmmas) / tiling.consumers
    return slowest(wgmmas * costs.quantised_wgmma_share, decoding + costs.quantised_exposed_share * wgmmas, alone)


def _scaled_strip_cycles(tiling: Tiling, prepared: Prepared, columns: int, costs: Costs) -> float:
    """A consumer multiplies and scales by turns, so only the other consumers can hide its scaling."""
    quantisation, arithmetic = prepared.problem.a[0].quantisation, prepared.arithmetic
    assert quantisation
    groups, wgmmas = arithmetic.depth // quantisation.activation_group, columns * WGMMA_M / _RESULTS_PER_CYCLE
    for_an_accumulator = (1.5 if quantisation.is_blockwise else 2) + arithmetic.a.is_integer
    instructions = (70 if quantisation.bits == 8 else 120) + groups * for_an_accumulator * columns / 2
    issuing = instructions * costs.cycles_per_scaling_instruction
    # The matrix cores wait while the warps read shared memory: the weights' codes, and the tokens' scales.
    lines = quantisation.bits * 8 + groups * columns
    alone = (wgmmas + issuing + groups * costs.scaled_wait_cycles) / tiling.consumers
    return slowest(wgmmas + lines * costs.cycles_per_shared_line, issuing, alone)


def _decode_instructions(quantisation: Quantisation, arithmetic: Arithmetic) -> float:
    """A thread's, for a step of one strip. Counted in the machine code, to within a fifth."""
    overhead, for_128_of_k = 50, {1: 140, 2: 180, 0: 250}[scale_parts(quantisation, arithmetic.a)]
    if (quantisation.levels, quantisation.bits) != ("uniform", 4):
        for_128_of_k += 45
    for_a_group = 12 * len(quantisation.fields) + 60 * quantisation.coarse_divides
    return (
        overhead + for_128_of_k * arithmetic.depth / 128 + for_a_group * ceil_div(arithmetic.depth, quantisation.group)
    )


class _Lines(NamedTuple):
    """What a step of a tile asks for."""

    lines: float
    straddling: int = 0
    """Those of them that lie across two cache lines."""
    empty: int = 0
    """Besides them, past the edge."""
    overlaps: bool = False
    """Whether its last slab reaches into the next tile."""
    splits_sectors: bool = False

    def for_tma(self, sharers: int, costs: Costs) -> float:
        """A block receives every line, but asks only for its share."""
        return self.lines + self.straddling / sharers * (1 if self.splits_sectors else costs.straddling_tma_share)

    def for_l2(self, costs: Costs) -> float:
        share = costs.split_sector_l2_share if self.splits_sectors else costs.straddling_l2_share
        return self.lines + self.straddling * share


def _lines(operands: list[Operand], depth: int, tile: int) -> _Lines:
    operand, axis = operands[0], 1 - operands[0].role.k_axis
    if operand.quantisation:
        return _Lines(len(operands) * tile // WGMMA_M * Strip(operand.quantisation, depth).copied_bytes / SWIZZLE_BYTES)
    is_k_major, extent, size = operand.contiguous_axis != axis, operand.shape[axis], operand.dtype.size
    rows = swizzled_rows(tile, is_k_major)
    empty, boxes = max(0, rows - swizzled_rows(extent, is_k_major)), len(operands) * depth * size // SWIZZLE_BYTES
    lines, overlaps = boxes * (rows - empty), tile < min(rows, extent)
    straddles = overlaps or pitch_bytes(operand) % SWIZZLE_BYTES > 0
    return _Lines(lines, lines * straddles, boxes * empty, overlaps, splits_sectors(operand))
