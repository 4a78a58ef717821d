"""Which tilings are worth considering, and how long each should take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from tilewright.compiler.ir.types import BF16, E4M3, E5M2, F16, F32, I8, I32, U8
from tilewright.compiler.isa.hopper import SWIZZLE_BYTES, WGMMA_M
from tilewright.compiler.layout import ROWS
from tilewright.compiler.program import ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.formats import compute_types
from tilewright.gemm.operand import Operand
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.gemm.quantised.format import Quantisation
from tilewright.schedules.hopper.epilogue import CHUNK, defers, staged_outputs, stores_by_tma
from tilewright.schedules.hopper.panels import Strip
from tilewright.schedules.hopper.tiling import Arithmetic, Tiling, num_stages
from tilewright.schedules.hopper.tma import suits_tma, swizzled_rows
from tilewright.schedules.portable.costs import slowest
from tilewright.schedules.quantised.activations import Quantising
from tilewright.schedules.quantised.fragments import scale_parts
from tilewright.schedules.repack import SPLIT_PAIRS, Packing, Repacking

_L2_RESIDENT_BYTES = 40 << 20

# ---- What the kernel is given

_WGMMA_TYPES = {
    I32: [(a, b) for a in (I8, U8) for b in (I8, U8)],
    F32: [(a, b) for a in (E4M3, E5M2) for b in (E4M3, E5M2)] + [(F16, F16), (BF16, BF16)],
}
_BY_PRECISION = {"tf32": Arithmetic(F32, F32), "split": Arithmetic(BF16, BF16, promotes=True, pairs=SPLIT_PAIRS)}


@lru_cache(64)
def arithmetic_for(problem: Problem) -> Arithmetic | None:
    if problem.precision in _BY_PRECISION:
        return _BY_PRECISION[problem.precision]
    types = compute_types(*problem.input_types, _WGMMA_TYPES.get(accumulator_type(problem.acc), ()))
    return types and Arithmetic(*types, promotes=types[0] in (E4M3, E5M2))


class Prepared:
    """A problem as the kernel sees it. An operand that TMA cannot read, or wgmma cannot take, is repacked first."""

    def __init__(self, problem: Problem, arithmetic: Arithmetic, builder: ProgramBuilder | None = None) -> None:
        self.arithmetic = arithmetic
        self.repacking: Repacking | Quantising
        if arithmetic.is_scaled:
            self.repacking = Quantising(problem, arithmetic.b, builder)
        else:
            self.repacking = Repacking(problem, self._packings(problem), builder)
        self.problem, self.signature = self.repacking.problem, self.repacking.problem.signature
        self.num_steps = ceil_div(self.problem.k, arithmetic.depth * arithmetic.parts) * len(arithmetic.pairs)

    def _packings(self, problem: Problem) -> dict[str, Packing]:
        arithmetic, packings = self.arithmetic, dict[str, Packing]()
        staged_types = problem.a[0].dtype if arithmetic.register_a else arithmetic.a, arithmetic.b
        for operands, dtype in zip((problem.a, problem.b), staged_types, strict=True):
            if operands[0].quantisation:
                continue
            # Two As, or two Bs, share a stage, so they must be contiguous along the same axis.
            may_be_mn_major = dtype.size == 2 and arithmetic.parts == 1
            axis = operands[0].nearest_axis if may_be_mn_major else operands[0].role.k_axis
            unfit = (each for each in operands if each.dtype is not dtype or not suits_tma(each, axis))
            packings |= {each.name: Packing(axis, dtype, arithmetic.parts) for each in unfit}
            # cp.async copies whole vectors along K, and does not round to tf32.
            if (only := operands[0]).gather and (only.type.vector == 1 or not only.is_k_major or dtype is F32):
                packings[only.name] = Packing(axis, dtype, arithmetic.parts)
        return packings

    @cached_property
    def read_bytes(self) -> int:
        inputs = (each for each in self.problem.arrays if not each.role.is_result)
        return sum(each.distinct_bytes(self.problem.batch) for each in inputs)


@lru_cache(64)
def prepare(problem: Problem, swapped: bool, arithmetic: Arithmetic | None = None) -> Prepared:
    """Once, for all the tilings that are ranked."""
    problem = problem.transposed if swapped else problem
    arithmetic = arithmetic or arithmetic_for(problem)
    assert arithmetic
    return Prepared(problem, arithmetic)


def max_active_clusters(tiling: Tiling, target: GpuTarget) -> int:
    """With an SM for each block. A cluster lies within one GPC, which leaves some SMs over."""
    usable_share = {1: 1, 2: 1, 3: 0.9}.get(tiling.cluster, 0.91)
    return max(1, int(target.num_sms * usable_share) // tiling.cluster)


def raster_group(tiles_m: int, tiles_n: int, clusters: int, tallest: int, b_tile_bytes: int) -> int:
    """How many rows of tiles are visited together. Neighbouring blocks should share the operand that has more tiles,
    which is the one that streams from memory. The counts may be expressions in M."""
    kept_tiles = max(8, _L2_RESIDENT_BYTES // 4 // b_tile_bytes)
    # In a single wave there is no L2 to keep warm.
    single = derive(lambda across, most: min(most, 2 if across <= 3 else 4), tiles_n, tallest)
    several = derive(
        lambda down, across: min(tallest, 2) if across <= min(down, kept_tiles) else tallest, tiles_m, tiles_n
    )
    is_single = derive(lambda tiles, clusters: int(tiles <= clusters), tiles_m * tiles_n, clusters)
    group: int = is_single * single + (1 - is_single) * several
    return group


# ---- Configs. The usual ones are few, since each that a program meets is a kernel to compile.

_NARROW_WIDTHS = (8, 16, 32, 48)
_FEWEST_SPLIT_STEPS = 12
_FITTED_STEP, _WIDEST_FITTED = 16, 224
_FITTED = (
    Tiling(64, 96, 1),
    Tiling(64, 96, 1, cluster_m=4, cluster_n=2),
    Tiling(128, 96, cluster_m=2, cluster_n=2, cluster_k=2),
    *(Tiling(128, width, cluster_k=4) for width in (64, 112)),
    *(Tiling(128, width, stages_columns=True) for width in (64, 80)),
    *(Tiling(128, width, pingpong=True, stages_columns=True) for width in (144, 160, 208)),
    Tiling(128, 224, deferred=True, stages_columns=True),
    *(Tiling(192, width, 3, stages_columns=True) for width in (96, 144)),
    *(Tiling(256, width, store_slots=1, stages_columns=True) for width in (144, 160)),
)
"""Those that gained most on drawn shapes."""
_FITTED_FINELY = (
    Tiling(64, 80, 1),
    *(Tiling(128, width, pingpong=True, stages_columns=True) for width in (96, 112, 176)),
    Tiling(128, 240, deferred=True, stages_columns=True),
)
"""Unless an operand streams from memory, they gain too little to be worth their kernels."""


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


def fitted(prepared: Prepared, finely: bool = False) -> Iterator[Tiling]:
    """For a swapped product. Its M is then a wgmma's width, whose fine steps can fill the last wave."""
    problem = prepared.problem
    has_only_vectors = all(0 in each.steps for each in prepared.signature.epilogue_operands)
    if problem.products > 1 or problem.reduced or prepared.arithmetic.promotes or problem.n <= _NARROW_WIDTHS[-1]:
        return
    if not (_has_lean_epilogue(problem) and has_only_vectors and staged_outputs(prepared.signature, _FITTED[-1])):
        return
    most_registers = 256 if problem.epilogue.work <= 1 else 160
    streams = any(each.distinct_bytes(problem.batch) > _L2_RESIDENT_BYTES for each in problem.a + problem.b)
    tilings = (x for x in _FITTED + _FITTED_FINELY * (finely or streams) if x.accumulator_registers <= most_registers)
    # Of those that are alike and take as many tiles, only the narrowest.
    widest_first = sorted(tilings, key=lambda each: -each.tile_n)
    yield from {(x.tile_m, x.cluster, x.cluster_k, ceil_div(problem.n, x.tile_n)): x for x in widest_first}.values()


def fitted_pairs(prepared: Prepared) -> Iterator[Tiling]:
    """For a result of up to some hundreds of columns: pairs of blocks that share A, and take half of those each.

    A tile of the usual kind would reach past the edge, or several low ones would each fetch the large operand.
    """
    problem, width = prepared.problem, _fitted_width(prepared.problem, 2)
    # Unless one operand streams from memory, they gain too little to be worth a kernel for every few sizes.
    if 64 < problem.n <= problem.m // 4 and prepared.read_bytes > _L2_RESIDENT_BYTES and width <= _WIDEST_FITTED:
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


# ---- The cost model: waves of tiles, each of steps, each as slow as its slowest resource

_CYCLES_PER_SECOND = 1.83e9
_RESULTS_PER_CYCLE = 32
"""128 bytes of K, of any type, take the matrix cores a cycle for this many results."""


@dataclass(frozen=True)
class Costs:
    """Fitted in context on an H100, to 2,300 timings of drawn shapes: half of the estimates are within 4%, and nine in
    ten within 12%. Those for edges, stores, promotion and power are an H200's.
    benchmarks/fit_hopper_costs.py fits them."""

    launch_cycles: float = 3300
    second_block_saves_cycles: float = 120
    cluster_launch_cycles: float = 530
    next_turn_cycles: float = 440
    next_tile_cycles: float = 100
    ramp_cycles: float = 700
    """The most that is lost while memory and arithmetic do not yet overlap, or no longer do."""

    # A step
    load_latency_cycles: float = 1600
    tma_cycles_per_line: float = 1.3
    tma_cycles_per_empty_line: float = 6.5
    multicast_cycles: float = 43
    l2_cycles_per_line: float = 1.8
    l2_cycles_per_empty_line: float = 11
    l2_cycles_per_multicast_line: float = 2.5
    """All are for when every SM asks for as much. An empty line lies past the edge. Neighbouring SMs that want the same
    line are served together, but not if they multicast it."""
    unshared_extra_share: float = 0.8
    """In a cluster, an SM's neighbours want other lines."""
    straddling_extra_lines: float = 0.76
    tall_extra_share: float = 0.046
    """For tiles of over 128 rows, unless their results are stored lane by lane. No drawn shape's are, and the one such
    product that was timed on an H100 was faster with a tall tile."""
    promotion_extra_share: float = 0.072
    lone_promotion_extra_share: float = 0.49
    """With no second consumer to hide it."""
    decode_cycles_per_row: float = 7.5
    decode_exposed_share: float = 0.49
    """Of A, in registers, and how much of that adds to the wgmmas' time. From an H100: between i8's and e4m3's."""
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
    throttling_extra_share: float = 0.27

    # The epilogue. A stored result counts once for each 16 bits.
    cycles_per_operation: float = 1 / 80
    tma_store_cycles: float = 0.039
    lane_store_cycles: float = 0.085
    direct_store_cycles: float = 0.12
    column_store_cycles: float = 0.042
    direct_column_store_cycles: float = 0.19
    deferred_exposed_share: float = 0.37
    cluster_reduction_cycles: float = 110
    cluster_reduction_cycles_per_result: float = 0.33

    # Memory and power
    bandwidth_share: float = 0.88
    reread_extra_share: float = 0.0084
    written_byte_weight: float = 1.1
    power_limit_onset_cycles: float = 64000
    energy_exponent: float = 0.32
    loaded_line_energy_in_results: float = 10


FITTED_COSTS = Costs()


def peak_rate(problem: Problem, target: GpuTarget) -> float:
    """Multiply-adds a second by the data sheet, or 0 if wgmma cannot take them."""
    if target.capability != 90 or (arithmetic := arithmetic_for(problem)) is None:
        return 0
    return target.num_sms * _CYCLES_PER_SECOND * _RESULTS_PER_CYCLE * arithmetic.depth / len(arithmetic.pairs)


def seconds(tiling: Tiling, tiles: int, prepared: Prepared, target: GpuTarget, costs: Costs = FITTED_COSTS) -> float:
    problem, num_waves = prepared.problem, ceil_div(tiles, max_active_clusters(tiling, target))
    # Blocks with a tile fewer leave their power and bandwidth to the rest.
    busy_share = tiles / num_waves * tiling.cluster / target.num_sms
    step_cycles = _step_cycles(tiling, prepared, target, busy_share, costs)
    main_loop_cycles = ceil_div(prepared.num_steps, tiling.cluster_k) * step_cycles

    staged, width = staged_outputs(prepared.signature, tiling), tiling.tile_n // problem.products
    bytes_per_result: float = sum(each.dtype.size for each in problem.outputs)
    by_columns = any(each.contiguous_axis == ROWS for each in problem.outputs)
    store_cycles = costs.direct_column_store_cycles if by_columns else costs.direct_store_cycles
    if staged:
        bytes_per_result *= round_up(width, CHUNK) / width  # A narrow last chunk stores some a second time.
        store_cycles = costs.column_store_cycles if by_columns else costs.tma_store_cycles
        store_cycles = store_cycles if stores_by_tma(staged) else costs.lane_store_cycles
    computing_cycles = tiling.tile_m * width * problem.epilogue.work * costs.cycles_per_operation
    storing_cycles = tiling.tile_m * width * bytes_per_result / 2 * store_cycles

    # From one tile to the next, and after the last one's main loop.
    tail_cycles = computing_cycles + storing_cycles
    if tiling.cluster_k > 1:
        per_result = (
            costs.cluster_reduction_cycles_per_result * tiling.tile_m * tiling.tile_n * (1 - 1 / tiling.cluster_k)
        )
        tail_cycles = costs.cluster_reduction_cycles + per_result + tail_cycles / tiling.cluster_k
        tile_cycles = main_loop_cycles + tail_cycles + costs.launch_cycles
    elif tiling.pingpong:
        # The other consumer's arithmetic delays the issue of wgmmas, and narrow ones have less slack.
        # A reduction's comparisons issue at half rate, and on an H100 next to none of them were hidden.
        exposed_share = 1 if problem.reduced else 0.1 if tiling.tile_n > 128 else 0.5
        exposed_cycles = costs.next_turn_cycles + computing_cycles * exposed_share
        tile_cycles = slowest(main_loop_cycles + exposed_cycles, tail_cycles)
    else:
        exposed_share = costs.deferred_exposed_share if defers(prepared.signature, tiling) else 1
        tile_cycles = main_loop_cycles + costs.next_tile_cycles + computing_cycles + storing_cycles * exposed_share

    # A long kernel meets the power limit. Its time then follows its energy: its work, and the operands moved for it.
    working_cycles = (num_waves - 1) * tile_cycles + main_loop_cycles
    energy = busy_share * (1 + costs.loaded_line_energy_in_results * (1 / tiling.tile_m + 1 / tiling.tile_n))
    limited_share = working_cycles / (working_cycles + costs.power_limit_onset_cycles)
    working_cycles *= energy ** (costs.energy_exponent * limited_share)

    # A line that two clusters want at once may be fetched into both halves of L2.
    is_reread = problem.m > tiling.tile_m * tiling.cluster_m and problem.n > tiling.tile_n * tiling.cluster_n
    read_bytes = prepared.read_bytes * (1 + costs.reread_extra_share if is_reread else 1)
    written_bytes = costs.written_byte_weight * problem.batches * problem.m * problem.n * bytes_per_result
    cycles_per_byte = _CYCLES_PER_SECOND / (costs.bandwidth_share * target.memory_bandwidth)
    memory_cycles = (read_bytes + written_bytes) * cycles_per_byte

    # With few steps of K, memory falls behind with the earlier waves' results. It is then still busy during the tail,
    # which so overlaps the ramp.
    backlog_cycles = max(0, written_bytes * cycles_per_byte * (1 - 1 / num_waves) - working_cycles)
    tail_cycles -= min(tail_cycles, backlog_cycles, costs.ramp_cycles)

    start_cycles = costs.launch_cycles - (costs.second_block_saves_cycles if tiling.blocks_per_sm > 1 else 0)
    start_cycles += costs.cluster_launch_cycles if tiling.cluster > 1 else 0
    ramp_cycles = costs.ramp_cycles / (1 + costs.ramp_cycles / min(working_cycles, memory_cycles))
    return (start_cycles + slowest(working_cycles, memory_cycles) + ramp_cycles + tail_cycles) / _CYCLES_PER_SECOND


def _step_cycles(tiling: Tiling, prepared: Prepared, target: GpuTarget, busy_share: float, costs: Costs) -> float:
    problem, arithmetic = prepared.problem, prepared.arithmetic
    width = tiling.tile_n // prepared.problem.products
    rows, columns = tiling.stage_extents(prepared.signature)
    if arithmetic.is_scaled:
        multiplying = rows // WGMMA_M * _scaled_strip_cycles(tiling, prepared, columns, costs)
    elif arithmetic.register_a:
        wgmmas = columns * rows / _RESULTS_PER_CYCLE * arithmetic.depth * arithmetic.b.size / SWIZZLE_BYTES
        if quantisation := problem.a[0].quantisation:
            multiplying = _quantised_cycles(tiling, rows, wgmmas, _decode_instructions(quantisation, arithmetic), costs)
        else:
            decoding = costs.decode_cycles_per_row * rows
            multiplying = slowest(wgmmas + costs.decode_exposed_share * decoding, decoding)
    else:  # A wgmma takes as long as its arithmetic, or as reading its operands from shared memory.
        multiplying = slowest(columns, 32 + columns / 2) * rows / _RESULTS_PER_CYCLE
    if arithmetic.promotes and not arithmetic.is_scaled:
        multiplying *= 1 + (costs.promotion_extra_share if tiling.consumers > 1 else costs.lone_promotion_extra_share)
    if rows > 128 and not (arithmetic.register_a or arithmetic.promotes):
        multiplying *= 1 + costs.tall_extra_share * stores_by_tma(staged_outputs(prepared.signature, tiling))
    # The card slows its clock to stay within its power.
    multiplying *= 1 + costs.throttling_extra_share * busy_share**2

    a_lines, a_empty = _lines(problem.a, arithmetic.depth, tiling.tile_m, tiling.cluster_n, costs)
    b_lines, b_empty = _lines(problem.b, arithmetic.depth, width, tiling.cluster_m, costs)
    lines, empty = a_lines + b_lines, a_empty + b_empty
    tma_cycles = costs.tma_cycles_per_line * lines + costs.tma_cycles_per_empty_line * empty
    if tiling.multicast_blocks > 1:
        tma_cycles += costs.multicast_cycles
    a_cycles = _l2_cycles_per_line(tiling, tiling.cluster_n, problem.n > width, costs)
    b_cycles = _l2_cycles_per_line(tiling, tiling.cluster_m, problem.m > tiling.tile_m, costs)
    l2_cycles = busy_share * (a_cycles * a_lines + b_cycles * b_lines + costs.l2_cycles_per_empty_line * empty)
    latency_cycles = costs.load_latency_cycles / (num_stages(tiling, arithmetic, prepared.signature, target) - 1)
    return slowest(multiplying, tma_cycles, l2_cycles, latency_cycles)


def _l2_cycles_per_line(tiling: Tiling, sharers: int, is_reread: bool, costs: Costs) -> float:
    if sharers > 1:
        return costs.l2_cycles_per_multicast_line / sharers
    return costs.l2_cycles_per_line * (1 + costs.unshared_extra_share if tiling.cluster > 1 and is_reread else 1)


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


def _lines(operands: list[Operand], depth: int, tile: int, sharers: int, costs: Costs) -> tuple[float, int]:
    """The cache lines that a step of a tile asks for, and its rows that lie past the edge."""
    operand, axis = operands[0], 1 - operands[0].role.k_axis
    if operand.quantisation:
        return len(operands) * tile // WGMMA_M * Strip(operand.quantisation, depth).copied_bytes / SWIZZLE_BYTES, 0
    is_k_major, extent, size = operand.contiguous_axis != axis, operand.shape[axis], operand.dtype.size
    rows, pitch_bytes = swizzled_rows(tile, is_k_major), operand.strides[axis if is_k_major else 1 - axis] * size
    empty, boxes = max(0, rows - swizzled_rows(extent, is_k_major)), len(operands) * depth * size // SWIZZLE_BYTES
    straddles = pitch_bytes % SWIZZLE_BYTES > 0 or tile < min(rows, extent)
    lines_per_row = 1 + costs.straddling_extra_lines / sharers**2 if straddles else 1
    return boxes * (rows - empty) * lines_per_row, boxes * empty
