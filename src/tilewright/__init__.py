"""Generated matrix-multiply kernels with fused epilogues. The names in `__all__` are the public interface."""

from tilewright import schedules
from tilewright.api.functions import gated_matmul, matmul, to_device
from tilewright.api.plans import Plan, plan
from tilewright.arrays.array import Array
from tilewright.checking.answer import reference
from tilewright.checking.verdict import Report, check
from tilewright.emulator.lanes import run_lanes
from tilewright.emulator.traffic import watch_memory
from tilewright.epilogue.functions import (
    cast,
    clip,
    exp,
    gelu,
    leaky_relu,
    log,
    maximum,
    minimum,
    relu,
    round,
    sigmoid,
    silu,
    sqrt,
    tanh,
    where,
)
from tilewright.errors import KernelError, UnavailableError
from tilewright.isa.table import instruction
from tilewright.runtimes.registry import devices
from tilewright.tuning.tune import tune
from tilewright.user_kernels.writer import KernelWriter

__version__ = "0.1.0"

__all__ = [
    "Array",
    "KernelError",
    "KernelWriter",
    "Plan",
    "Report",
    "UnavailableError",
    "cast",
    "check",
    "clip",
    "devices",
    "exp",
    "gated_matmul",
    "gelu",
    "instruction",
    "leaky_relu",
    "log",
    "matmul",
    "maximum",
    "minimum",
    "plan",
    "reference",
    "relu",
    "round",
    "run_lanes",
    "schedules",
    "sigmoid",
    "silu",
    "sqrt",
    "tanh",
    "to_device",
    "tune",
    "watch_memory",
    "where",
]
