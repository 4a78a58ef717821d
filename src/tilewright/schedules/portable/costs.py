"""A coarse model of a GPU's time, enough to rank kernels of very different shapes."""

from tilewright.target import GpuTarget
from tilewright.writer.values import ceil_div

_CYCLES_PER_SECOND = 1.5e9
_LANES = {"discrete": 128, "integrated": 64, "mobile": 32, "cpu": 8}
_RESIDENT_THREADS = 512
_ROUND_TRIP_CYCLES = 500
_BYTES_PER_CYCLE = 20


def launch_seconds(
    target: GpuTarget, blocks: int, threads: int, instructions: float, round_trips: float, streamed_bytes: float = 0
) -> float:
    """`instructions`, and `round_trips` to memory one after another, are each thread's; the bytes are a block's."""
    rounds = ceil_div(blocks, target.multiprocessors)
    issuing = rounds * instructions * max(1.0, threads / _LANES[target.device_class])
    if target.device_class == "cpu":
        return issuing / _CYCLES_PER_SECOND
    waiting = ceil_div(rounds * threads, max(threads, _RESIDENT_THREADS)) * round_trips * _ROUND_TRIP_CYCLES
    return max(issuing, waiting, rounds * streamed_bytes / _BYTES_PER_CYCLE) / _CYCLES_PER_SECOND
