"""The costs besides device time: first calls, the host's share of a repeated call, and memory.

First calls and memory are measured in a new process, which runs this module.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.bench.benchmark import harnesses_for
from tilewright.bench.cases import Case, Shape
from tilewright.bench.harness import torch_with_cuda
from tilewright.bench.timing import in_turns, median_ratio
from tilewright.compiler.ir.types import DType, as_dtype
from tilewright.gemm.epilogue.expression import parse
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import get_device

_ROUNDS, _CALLS = 41, 200
_MEMORY_SIDE = 4096
_PEAK_RESET = Path("/proc/self/clear_refs")
_PLAIN = "acc"


class Overhead(NamedTuple):
    what: str
    value: float
    unit: str


def measure_overheads(device: Device, dtype: DType) -> list[Overhead]:
    with tempfile.TemporaryDirectory() as cache:
        # NVRTC has a cache of its own, which would hide its time.
        environment = os.environ | {"TILEWRIGHT_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}

        def in_new_process(task: str) -> Any:
            command = [sys.executable, "-m", __name__, task, dtype.name]
            return json.loads(subprocess.check_output(command, env=environment))

        cold, warm = in_new_process(device.name), in_new_process(device.name)
        found = [
            Overhead("first call in a process, empty cache", cold.pop(_PLAIN), "s"),
            Overhead("first call in a process, warm cache", warm[_PLAIN], "s"),
            *(Overhead(f"first call with {text}", seconds, "s") for text, seconds in cold.items()),
        ]
        if device.is_host and _PEAK_RESET.exists():
            what = f"memory beyond operands and result, {_MEMORY_SIDE}³"
            found.append(Overhead(what, in_new_process("memory"), "MiB"))
    return found + _host_costs(device, dtype)


def _host_costs(device: Device, dtype: DType) -> list[Overhead]:
    """Of a product so small that the device is never the one waited for."""

    def microseconds(call: Callable[[], Any]) -> float:
        device.time(call)  # Empties the queue.
        return timeit.timeit(call, "gc.enable()", number=_CALLS) / _CALLS * 1e6

    side = 8 if device.is_host else 64
    a, (b,), *_ = Case(Shape(side, side, side), (dtype,)).inputs(harnesses_for(device, ["numpy"])[0].random())
    out = tw.matmul(a, b)
    plan = tw.plan(a, b, out=out)
    ours = {"Plan with out=": lambda: plan(a, b, out=out), "tw.matmul": lambda: tw.matmul(a, b)}
    theirs = {}
    if device.is_host or (type(a).__name__ == "Tensor" and dtype.size > 1):
        peer, multiply = ("numpy.matmul", np.matmul) if device.is_host else ("torch.mm", sys.modules["torch"].mm)
        theirs = {peer: lambda: multiply(a, b), f"{peer} with out=": lambda: multiply(a, b, out=out)}
    times = in_turns({name: partial(microseconds, call) for name, call in (ours | theirs).items()}, _ROUNDS)
    costs = [Overhead(f"host cost of {name}", statistics.median(each), "µs") for name, each in times.items()]
    if theirs:
        costs += [Overhead(f"host cost of {x}, over {peer}", median_ratio(times[x], times[peer]), "×") for x in ours]
    return costs


def _resident_mib(field: str) -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1024


def _first_calls(name: str, dtype: DType) -> dict[str, float]:
    """The arrays, and so a GPU's context, exist before the clock starts."""
    m, n, k = (1024, 1024, 1024) if name == "cpu" else (8192, 3072, 768)
    torch = torch_with_cuda() if name.startswith("cuda") else None

    def ones(*shape: int) -> Any:
        if torch is not None:
            return torch.ones(shape, device=name).to(getattr(torch, dtype.numpy_name))
        return np.ones(shape, dtype.numpy) if name == "cpu" else tw.to_device(np.ones(shape, dtype.numpy), name)

    a, b, bias, matrix = ones(m, k), ones(n, k).T, ones(n), ones(m, n)
    found = {}
    epilogues = {_PLAIN: (), "gelu(acc + bias, tanh)": (bias,), "silu(acc + bias) * matrix": (bias, matrix)}
    for text, operands in epilogues.items():
        start = time.perf_counter()
        tw.matmul(a, b, epilogue=parse(text) if operands else None, operands=operands)
        get_device(name).time(lambda: None)  # Waits for the result.
        found[text] = time.perf_counter() - start
    return found


def _memory(dtype: DType) -> float:
    """How far the process's first large product raises its peak, less the result. The compiler is loaded before."""
    a, b = (np.ones((_MEMORY_SIDE, _MEMORY_SIDE), dtype.numpy) for _ in range(2))
    tw.plan(a, b, device="cpu")
    _PEAK_RESET.write_text("5")
    before = _resident_mib("VmRSS")
    result = tw.matmul(a, b, device="cpu")
    return float(_resident_mib("VmHWM") - before - result.nbytes / 2**20)


if __name__ == "__main__":
    task, chosen = sys.argv[1], as_dtype(sys.argv[2], "dtype")
    print(json.dumps(_memory(chosen) if task == "memory" else _first_calls(task, chosen)))
