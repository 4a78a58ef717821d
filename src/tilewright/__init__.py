"""Generated matrix-multiply kernels with fused epilogues. The names in `__all__` are the public interface."""

from typing import TYPE_CHECKING

from tilewright import schedules
from tilewright.api.arrays.array import Array
from tilewright.api.arrays.packed import Packed
from tilewright.api.functions import gated_matmul, grouped_matmul, matmul, to_device
from tilewright.api.plans import Plan, plan
from tilewright.errors import KernelError, UnavailableError
from tilewright.gemm.epilogue.operations import (
    cast,
    ceil,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
    gelu,
    isnan,
    leaky_relu,
    log,
    log1p,
    maximum,
    minimum,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    tanh,
    where,
)
from tilewright.gemm.epilogue.reductions import argmax, argmin, column_index, logsumexp, max, min, row_index, sum, topk
from tilewright.lazy import lazy_names
from tilewright.runtimes.cpu.threads import get_num_threads, set_num_threads
from tilewright.runtimes.registry import devices

if TYPE_CHECKING:
    from tilewright.api.bundles import export_bundle
    from tilewright.api.pack import pack
    from tilewright.api.prepare import prepare, preparing
    from tilewright.api.quantize import quantize
    from tilewright.api.user_kernels.writer import KernelWriter
    from tilewright.api.weights.load import load_weights
    from tilewright.checking.answer import reference
    from tilewright.checking.verdict import Report, check
    from tilewright.compiler.emulator.lanes import run_lanes
    from tilewright.compiler.emulator.traffic import watch_memory
    from tilewright.compiler.isa.table import instruction
    from tilewright.tuning.tune import tune
else:  # A product needs none of these.
    __getattr__, __dir__ = lazy_names(
        globals(),
        export_bundle="api.bundles",
        pack="api.pack",
        prepare="api.prepare",
        preparing="api.prepare",
        quantize="api.quantize",
        KernelWriter="api.user_kernels.writer",
        load_weights="api.weights.load",
        reference="checking.answer",
        Report="checking.verdict",
        check="checking.verdict",
        run_lanes="compiler.emulator.lanes",
        watch_memory="compiler.emulator.traffic",
        instruction="compiler.isa.table",
        tune="tuning.tune",
    )

__version__ = "0.1.0"

__all__ = [
    "Array",
    "KernelError",
    "KernelWriter",
    "Packed",
    "Plan",
    "Report",
    "UnavailableError",
    "argmax",
    "argmin",
    "cast",
    "ceil",
    "check",
    "clip",
    "column_index",
    "cos",
    "devices",
    "erf",
    "exp",
    "expm1",
    "export_bundle",
    "floor",
    "gated_matmul",
    "gelu",
    "get_num_threads",
    "grouped_matmul",
    "instruction",
    "isnan",
    "leaky_relu",
    "load_weights",
    "log",
    "log1p",
    "logsumexp",
    "matmul",
    "max",
    "maximum",
    "min",
    "minimum",
    "pack",
    "plan",
    "prepare",
    "preparing",
    "quantize",
    "reference",
    "relu",
    "round",
    "row_index",
    "rsqrt",
    "run_lanes",
    "schedules",
    "set_num_threads",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "to_device",
    "topk",
    "tune",
    "watch_memory",
    "where",
]
