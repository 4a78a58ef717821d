"""How long a tiling should take: waves of resident blocks, each of steps, each as slow as its slowest resource."""

from dataclasses import dataclass

from tilewright.compiler.ir.types import F16, U32
from tilewright.compiler.isa.ampere import CP_ASYNC_BYTES
from tilewright.compiler.isa.hopper import WARP_LANES
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import H100, GpuTarget
from tilewright.gemm.problem import Problem
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS
from tilewright.schedules.mma.arithmetic import rate
from tilewright.schedules.mma.quantised.kernel import Tiling
from tilewright.schedules.mma.quantised.panel import LANE_ROWS, step_loads
from tilewright.schedules.mma.quantised.product import TOKENS
from tilewright.schedules.portable.costs import slowest
from tilewright.schedules.quantised.fragments import exact_span, scale_parts

_CYCLES_PER_SECOND = 1.83e9
_SCHEDULERS = 4

# A thread's instructions, from the machine code for sm_80 and sm_90.
_FOR_A_LEVEL = {"nibble": 1.3, "uniform": 2, "e2m1": 2.1, "e4m3": 2.5, "table": 2.9}
_FOR_A_PACKED_FACTOR, _FOR_A_WIDE_WEIGHT, _FOR_A_FINE_SCALE = 0.5, 2, 4
_FOR_A_FIELD, _FOR_A_DIVISION = 1.5, 25
_FOR_A_STEP, _FOR_A_LOAD, _FOR_A_COPY = 35, 7, 3
_FOR_AN_MMA = 4
"""It holds its scheduler for as long as so many others on an H100, and for longer on slower matrix cores."""


@dataclass(frozen=True)
class Costs:
    """Fitted on an H100, to the likely tilings of 150 shapes: half of the estimates are within 4%, and nine in ten
    within 14%. benchmarks/fit_hopper_costs.py fits them."""

    launch_cycles: float = 1270
    wave_cycles: float = 3130
    """The first loads and the last stores, which nothing hides."""
    cycles_per_partial: float = 1.4
    """For each slice and token, to add up."""
    cycles_per_instruction: float = 1.39
    lone_cycles_per_instruction: float = 1.74
    """When its scheduler always has another warp, and when it has none."""
    load_latency_cycles: float = 1030
    l2_cycles_per_byte: float = 0.02
    crowding_extra_share: float = 0.1
    """Under PDL, blocks start wherever there is room. So if there is room for two, some SMs get two and others none."""
    bandwidth_share: float = 0.98
    overlap: float = 2.7
    """The norm that combines the SMs' time with memory's: 1 would add them, and infinity take the longer."""


H100_COSTS = Costs()


def _step_instructions(tiling: Tiling, problem: Problem, target: GpuTarget) -> float:
    """A warp's. A lane decodes `step` weights of each product, in four rows."""
    quantisation, dtype, step, tiles = problem.quantisation, problem.a[0].dtype, tiling.step, tiling.tile_m // TOKENS
    assert quantisation
    kind = "nibble" if (quantisation.levels, quantisation.bits) == ("uniform", 4) else quantisation.levels
    decoding = step * _FOR_A_LEVEL.get(kind, _FOR_A_LEVEL["table"])
    for_fields = _FOR_A_FIELD * len(quantisation.fields) + _FOR_A_DIVISION * quantisation.coarse_divides
    groups, mmas = LANE_ROWS * ceil_div(step, quantisation.group), 2.0 * tiles * step // HALF
    if tiling.scales_sums:
        spans, terms = LANE_ROWS * ceil_div(step, exact_span(quantisation)), 1 + bool(quantisation.offsets)
        decoding += spans * (for_fields + 2 * tiles * terms) + (groups - spans) * _FOR_A_FINE_SCALE
        mmas *= 1.5 if quantisation.offsets else 1
    else:
        wide = _FOR_A_WIDE_WEIGHT if quantisation.levels == "uniform" else 1
        decoding += step * (scale_parts(quantisation, dtype) * _FOR_A_PACKED_FACTOR or wide) + groups * for_fields
    loading = _FOR_A_LOAD * len(step_loads(quantisation, step))
    copies = tiling.tile_m * step * dtype.size // (tiling.slice_threads * CP_ASYNC_BYTES)
    staging = _FOR_A_COPY * copies + tiles * step // CHUNK
    multiplying = mmas * _FOR_AN_MMA * rate(dtype, H100) / rate(dtype, target)
    return _FOR_A_STEP + staging + problem.products * (loading + decoding + multiplying)


def seconds(tiling: Tiling, blocks: int, problem: Problem, target: GpuTarget, costs: Costs) -> float:
    assert problem.quantisation
    instructions, tokens = _step_instructions(tiling, problem, target), min(problem.m, tiling.tile_m)
    weight_bytes = problem.products * problem.quantisation.matrix_words(PANEL_ROWS, problem.k) * U32.size
    block_bytes = tiling.warps_n * weight_bytes + tokens * problem.k * F16.size
    steps = ceil_div(problem.k, tiling.step)
    alone = slowest(costs.load_latency_cycles, instructions * costs.lone_cycles_per_instruction)
    finishing = tokens * problem.products * (costs.cycles_per_partial * tiling.warps_k + problem.epilogue.work)

    def wave_cycles(resident: int) -> float:
        warps = resident * tiling.threads // WARP_LANES
        warp_steps = ceil_div(warps, _SCHEDULERS) * steps / tiling.warps_k
        issuing = warp_steps * instructions * costs.cycles_per_instruction
        loading = resident * block_bytes * costs.l2_cycles_per_byte
        return slowest(issuing, loading, ceil_div(steps, tiling.warps_k) * alone) + costs.wave_cycles + finishing

    room = tiling.blocks_per_sm(problem.signature, target)
    whole_waves, rest = divmod(ceil_div(blocks, target.num_sms), room)
    cycles = whole_waves * wave_cycles(room) + (wave_cycles(rest) if rest else 0)
    if not whole_waves and target.capability >= 90:
        cycles += costs.crowding_extra_share * (wave_cycles(room) - cycles)
    memory_cycles = problem.distinct_bytes / (costs.bandwidth_share * target.memory_bandwidth) * _CYCLES_PER_SECOND
    together = float((cycles**costs.overlap + memory_cycles**costs.overlap) ** (1 / costs.overlap))
    return (costs.launch_cycles + together) / _CYCLES_PER_SECOND
