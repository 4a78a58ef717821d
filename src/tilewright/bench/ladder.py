"""The ladder: from a naive GPU kernel to the tuned one, one idea at a time.

Steps 1 to 11 follow the matmul example of gpu.cpp, and keep its numbers. Each is a preset of our schedules.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import tilewright as tw
from tilewright.bench.cases import Shape
from tilewright.bench.timing import Timeline
from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F16, F32, I32, DType
from tilewright.compiler.program import Launch, Program
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.schedules import Direct, Simt
from tilewright.schedules.portable.rolled import RolledSimt

SIZES = (Shape(32, 32, 32), Shape(256, 512, 128), Shape(4096, 8192, 4096))
DISPATCHES = 30


@dataclass(frozen=True)
class Step:
    number: int
    idea: str
    builds_on: int | None
    schedule: Any
    """None is the planner's choice."""
    b_is_row_major: bool = False
    """Whether B is stored [K, N], rather than [N, K]."""
    dtype: DType = F32
    """Of the operands and of the accumulators."""


_SHARED = Simt(
    tile_m=16,
    tile_n=16,
    tile_k=16,
    thread_m=1,
    thread_n=1,
    buffering="single",
    unroll=1,
    vector_sums=False,
    vector_loads=False,
    warp_tiles=False,
    edges="masked",
    band=1,
)
_TILES_1D = replace(_SHARED, tile_m=64, tile_n=64, tile_k=4, thread_m=16)
_TILES_2D = replace(_TILES_1D, tile_k=8, thread_m=8, thread_n=8)
_VECTORS = replace(_TILES_2D, unroll=8, vector_sums=True)
_WIDE_LOADS = replace(_VECTORS, vector_loads=True, edges="clamped")
_LARGE = replace(_WIDE_LOADS, tile_m=128, tile_n=128, thread_m=16, warp_tiles=True)
_DOUBLE = replace(_LARGE, buffering="double")

STEPS = (
    Step(1, "no-op: the cost of a launch", None, None),
    Step(2, "naive: one result a thread", None, Direct(m0=1, n0=1, k0=1, threads_m=16, threads_n=16)),
    Step(3, "shared 16×16 tiles", 2, _SHARED),
    Step(4, "1D block tiling: 16 results a thread", 3, RolledSimt(**asdict(_TILES_1D))),
    Step(5, "2D block tiling: 8×8 a thread", 4, RolledSimt(**asdict(_TILES_2D))),
    Step(6, "step 4, unrolled", 4, replace(_TILES_1D, unroll=4)),
    Step(7, "step 5, unrolled", 5, replace(_TILES_2D, unroll=8)),
    Step(8, "vec4 accumulators and stores", 7, _VECTORS),
    Step(9, "B stored [K, N]", 8, _VECTORS, True),
    Step(10, "step 8 in f16, with f16 accumulators", 8, _VECTORS, dtype=F16),
    Step(11, "step 9 in f16, with f16 accumulators", 9, _VECTORS, True, dtype=F16),
    Step(12, "vector loads, no masks, no conflicts", 9, _WIDE_LOADS, True),
    Step(13, "128×128 tiles, 16×8 a thread", 12, _LARGE, True),
    Step(14, "prefetch, and double buffers", 13, _DOUBLE, True),
    Step(15, "fragments read across the barrier", 14, replace(_DOUBLE, lookahead=True), True),
    Step(16, "tuned: what tw.matmul picks", 15, None, True),
)


class StepResult(NamedTuple):
    step: Step
    kernel: str = ""
    seconds: float | None = None
    """None if it could not run here, or gave a wrong answer."""
    report: tw.Report | None = None
    remark: str = ""


def _gpu_target(device: Device) -> GpuTarget:
    if not isinstance(device.target, GpuTarget):
        raise ValueError("--device: the ladder is for cuda, opencl or webgpu, and none was found or chosen")
    return device.target


def _idle_kernel(target: GpuTarget) -> Kernel:
    w = KernelWriter(target)
    with w.when(w.scalar("k", I32) < 0):  # Some interfaces refuse a kernel with no parameter.
        w.barrier()
    return w.finish("idle", "Does nothing.")


def source_of(step: Step, device: Device, shape: Shape) -> str:
    """It touches no memory, so the device may be absent."""
    target, (m, n, k) = _gpu_target(device), shape
    header = f"// Step {step.number} of the ladder: {step.idea}.\n//\n"
    if step.number == 1:
        return header + device.source(_idle_kernel(target))
    a, b = np.empty((m, k), step.dtype.numpy), np.empty((k, n), step.dtype.numpy, "C" if step.b_is_row_major else "F")
    return header + tw.plan(a, b, acc_dtype=step.dtype, schedule=step.schedule, device=device).source


class Ladder:
    def __init__(self, device: Device, shape: Shape) -> None:
        self.device, self.target, self.shape = device, _gpu_target(device), shape
        generator, (m, n, k) = np.random.default_rng(0), shape
        self._host = generator.standard_normal((m, k), np.float32), generator.standard_normal((k, n), np.float32)
        self._operands = lru_cache(1)(self._upload)

    def _upload(self, dtype: DType, b_is_row_major: bool) -> tuple[tw.Array, tw.Array]:
        a, b = self._host[0].astype(dtype.numpy), self._host[1].astype(dtype.numpy, "C" if b_is_row_major else "F")
        return tw.to_device(a, self.device), tw.to_device(b, self.device)

    def _plan(self, step: Step) -> tw.Plan:
        return tw.plan(*self._operands(step.dtype, step.b_is_row_major), acc_dtype=step.dtype, schedule=step.schedule)

    def run(self, step: Step, timeline: Timeline) -> StepResult:
        """Checks the step, and then times it."""
        if step.number == 1:
            program = Program((), (Launch(_idle_kernel(self.target), 1, {"k": self.shape.k}),))
            launch = self.device.load(program)((), DEFAULT_STREAM)
            launch()
            return StepResult(step, "idle", self._time(step, launch, timeline))
        try:
            plan = self._plan(step)
        except ValueError as refusal:
            return StepResult(step, remark=str(refusal).removeprefix("schedule: "))
        a, b = self._operands(step.dtype, step.b_is_row_major)
        # The result starts as NaN, so that an element that is never written fails.
        out = tw.to_device(np.full(self.shape[:2], np.nan, step.dtype.numpy), self.device)
        report = tw.check(plan(a, b, out=out), a, b, acc_dtype=step.dtype)
        is_widened = step.dtype is F16 and not self.target.has_f16
        remark = "this device has no f16 arithmetic, so the accumulators are f32" if is_widened else ""
        seconds = self._time(step, lambda: plan(a, b, out=out), timeline) if report.ok else None
        return StepResult(step, plan.name, seconds, report, remark)

    def _time(self, step: Step, dispatch: Callable[[], object], timeline: Timeline) -> float:
        seconds = self.device.time(lambda: [dispatch() for _ in range(DISPATCHES)]) / DISPATCHES
        timeline.add("ladder", f"{step.number}: {step.idea}", seconds, DISPATCHES)
        return seconds
