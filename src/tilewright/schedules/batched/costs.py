"""The time that a batch of small matrices should take: that of memory, unless L1, issue or latency is slower."""

from math import prod
from typing import NamedTuple

from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import SECTOR_BYTES, GpuTarget
from tilewright.gemm.operand import Axis, Operand, Role
from tilewright.gemm.problem import Problem, Signature
from tilewright.schedules.batched.teams import Share, Team, Tiling
from tilewright.schedules.portable.costs import bandwidth, lanes_per_cycle, per_second, slowest
from tilewright.schedules.tile_scheduler import num_tiles

_WARP = 32
_LINE_BYTES = 128
_SM_REGISTERS, _SM_THREADS = 65536, 2048


class Costs(NamedTuple):
    """Estimates for an H100, from its data sheet and the kernels' machine code."""

    launch_seconds: float = 2e-6
    memory_share: float = 0.85
    setup_instructions: float = 100
    access_instructions: float = 4
    line_cycles: float = 1
    stored_sector_cycles: float = 1
    round_trip_cycles: float = 900
    other_registers: float = 24
    mma_instructions: float = 16


H100_COSTS = Costs()


def registers(team: Team, products: int) -> int:
    """For a thread's accumulators, and a step's operands."""
    m, n, k = (len(team.shares[axis].offsets) for axis in ("m", "n", "k"))
    results = len(team.stored["m"].offsets) * len(team.stored["n"].offsets)
    return ((m + n * products) * k * team.compute.size + results * products * max(team.compute.size, 4)) // 4


def seconds(
    tiling: Tiling, problem: Problem, signature: Signature, target: GpuTarget, costs: Costs = H100_COSTS
) -> float:
    team, steps = tiling.team(signature, target), ceil_div(problem.k, tiling.tile_k)
    warps = num_tiles(problem, tiling.tile_m, tiling.tile_n) * team.size / _WARP
    results = prod(len(each.offsets) for each in team.stored.values())
    if tiling.instruction:
        multiplying = costs.mma_instructions * results * tiling.tile_k * team.compute.size / 128
    else:
        multiplying = results * len(team.shares["k"].offsets) * max(1, team.compute.size / 4)
    shuffles = 0 if tiling.instruction else team.size.bit_length() - 1
    instructions = costs.setup_instructions + results * (1 + problem.epilogue.work + 4 * shuffles)
    instructions += steps * problem.products * multiplying
    l1_cycles = 0.0
    for operand in (each for each in problem.supplied if not each.reduced):
        shares, times = (team.shares, steps) if operand.role.is_multiplied else (team.stored, 1)
        access = _Access(operand, signature.named[operand.name].vector, shares, _lanes(tiling, problem, shares))
        instructions += times * access.count * costs.access_instructions
        if operand.role.is_multiplied and (operand.dtype is not team.compute or access.is_shuffled):
            instructions += times * access.elements * (1 + operand.type.format.decode_instructions)
        cycles = max(access.lane_bytes * _WARP / _LINE_BYTES, costs.line_cycles * access.touched(_LINE_BYTES))
        if operand.role is Role.OUTPUT:
            cycles = max(cycles, costs.stored_sector_cycles * access.touched(SECTOR_BYTES))
        l1_cycles += times * access.count * cycles

    per_sm = max(warps / target.num_sms, 1)
    issuing = max(per_sm * _WARP / lanes_per_cycle(target), 1) * instructions
    resident = min(_SM_THREADS, _SM_REGISTERS / (registers(team, problem.products) + costs.other_registers)) / _WARP
    waiting = max(per_sm / resident, 1) * (steps + 1) * costs.round_trip_cycles
    cycle = target.num_sms / per_second(target, 1)
    if target.device_class == "cpu":
        return issuing * cycle
    memory = problem.distinct_bytes / (costs.memory_share * bandwidth(target))
    return costs.launch_seconds + slowest(memory, issuing * cycle, per_sm * l1_cycles * cycle, waiting * cycle)


def _lanes(tiling: Tiling, problem: Problem, shares: dict[Axis, Share]) -> dict[Axis, float]:
    """How many of a warp's lanes lie along each axis. Those that one matrix leaves over go on through the batch."""
    lanes: dict[Axis, float] = {axis: share.lanes for axis, share in shares.items()}
    if not tiling.instruction:
        left = _WARP / tiling.threads_k
        lanes["n"] = min(left, ceil_div(problem.n, tiling.tile_n))
        lanes["m"] = min(left / lanes["n"], ceil_div(problem.m, tiling.tile_m))
        lanes[0] = left / lanes["n"] / lanes["m"]
    return lanes


class _Access:
    """A warp's loads or stores of one operand."""

    def __init__(self, operand: Operand, vector: int, shares: dict[Axis, Share], lanes: dict[Axis, float]) -> None:
        size, axes, contiguous = operand.dtype.size, operand.role.axes, operand.contiguous_axis
        run = 1 if contiguous is None else min(vector, shares[axes[contiguous]].run)
        self.elements = prod(len(shares[axis].offsets) for axis in axes)
        self.count, self.lane_bytes = self.elements / run, run * size
        self.is_shuffled = size < 4 and (run == 1 or contiguous is None or axes[contiguous] != "k")
        self._steps = [
            (abs(stride) * size * shares[axis].run, lanes[axis])
            for axis, stride in zip(axes, operand.strides, strict=True)
        ]
        self._steps += [(abs(stride) * size, lanes.get(0, 1)) for stride in operand.batch_strides[-1:]]

    def touched(self, unit_bytes: int) -> float:
        """How many cache lines, or sectors, one of them touches."""
        span, pieces = float(self.lane_bytes), 1.0
        for step, lanes in sorted(self._steps):
            if step >= span + unit_bytes:
                pieces *= lanes
            else:
                span += (lanes - 1) * step
        return min(_WARP, pieces * max(1, span / unit_bytes))
