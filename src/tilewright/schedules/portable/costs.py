"""A coarse model of a GPU's time, enough to rank kernels of very different shapes."""

from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.gemm.quantised.format import Quantisation

_CYCLES_PER_SECOND = 1.5e9
_LAUNCH_SECONDS = 2e-6
_MEMORY_SHARE = 0.75
_SHARPNESS = 5.5
_LANES = {"discrete": 128, "integrated": 64, "mobile": 32, "cpu": 8}
RESIDENT_THREADS = 512
_ROUND_TRIP_CYCLES = 500
_BYTES_PER_CYCLE = 20
_LEVEL_INSTRUCTIONS = {"uniform": 2.25, "e4m3": 6}
_LOOKUP_INSTRUCTIONS, _FIELD_INSTRUCTIONS = 3, 3


def slowest(*times: float) -> float:
    """A soft maximum: resources that are all nearly saturated delay each other."""
    return float(sum([time**_SHARPNESS for time in times]) ** (1 / _SHARPNESS))


def lanes_per_cycle(target: GpuTarget) -> int:
    """For how many threads an SM issues an instruction."""
    return _LANES[target.device_class]


def peak_rate(problem: Problem, target: GpuTarget) -> float:
    """Multiply-adds a second, without matrix cores."""
    return per_second(target, _LANES[target.device_class] * 4 / accumulator_type(problem.acc).size)


def per_second(target: GpuTarget, per_cycle: float) -> float:
    """For the whole device, from an SM's rate."""
    return per_cycle * target.num_sms * _CYCLES_PER_SECOND


def bandwidth(target: GpuTarget) -> float:
    """Only CUDA tells it."""
    return target.memory_bandwidth if target.api == "cuda" else per_second(target, _BYTES_PER_CYCLE)


def copies_that_fit(target: GpuTarget, blocks: int, threads: int) -> float:
    """How many such grids fill the device. One that runs blocks on a CPU's threads is full with one for each."""
    blocks_per_sm = 1 if target.device_class == "cpu" else max(1, RESIDENT_THREADS // threads)
    return target.num_sms * blocks_per_sm / blocks


def decode_instructions(quantisation: Quantisation, depth: int) -> float:
    """For each weight, where a thread decodes a group's fields once for every `depth` weights of a row."""
    level = _LEVEL_INSTRUCTIONS.get(quantisation.levels, _LOOKUP_INSTRUCTIONS) + len(quantisation.bit_planes) - 1
    return level + 1 + _FIELD_INSTRUCTIONS * len(quantisation.fields) / min(depth, quantisation.group)


def streaming_seconds(target: GpuTarget, moved_bytes: float) -> float:
    """For a launch that does little but read and write."""
    return _LAUNCH_SECONDS + moved_bytes / (_MEMORY_SHARE * bandwidth(target))


def launch_seconds(
    problem: Problem,
    target: GpuTarget,
    blocks: int,
    threads: int,
    instructions: float,
    round_trips: float,
    streamed_bytes: float = 0,
) -> float:
    """`instructions`, and `round_trips` to memory one after another, are each thread's; the bytes are a block's."""
    waves = ceil_div(blocks, target.num_sms)
    issuing = waves * instructions * max(1.0, threads / _LANES[target.device_class])
    if target.device_class == "cpu":
        return issuing / _CYCLES_PER_SECOND
    waiting = ceil_div(waves * threads, max(threads, RESIDENT_THREADS)) * round_trips * _ROUND_TRIP_CYCLES
    working = max(issuing, waiting, waves * streamed_bytes / _BYTES_PER_CYCLE) / _CYCLES_PER_SECOND
    return _LAUNCH_SECONDS + slowest(working, problem.distinct_bytes / (_MEMORY_SHARE * bandwidth(target)))
