"""A choice, told to people."""

from itertools import islice
from typing import TYPE_CHECKING

from tilewright.compiler.program import Program
from tilewright.compiler.target import CpuTarget, Target
from tilewright.gemm.problem import Problem
from tilewright.lazy import LazyModule
from tilewright.planner.choose import Choice
from tilewright.schedules.cpu.costs import peaks
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import dense_slabs

if TYPE_CHECKING:
    from tilewright.schedules import gpu
else:
    gpu = LazyModule("tilewright.schedules.gpu")

_CANDIDATES_SHOWN = 8


def roofline(problem: Problem, target: Target) -> tuple[float, float]:
    """The least seconds that a device's nominal arithmetic, and its memory, allow for a product."""
    if isinstance(target, CpuTarget):
        rate, bandwidth = peaks(problem, target)
    else:
        dense = next(iter(dense_slabs(problem, target))) if problem.is_quantised and problem.k else problem
        rate, bandwidth = gpu.peaks(dense, target)
    multiply_adds = problem.batches * problem.products * problem.m * problem.n * problem.k
    multiply_adds //= 2 if problem.triangular else 1
    return multiply_adds / rate, problem.distinct_bytes / bandwidth


def explain(choice: Choice, program: Program, m: int, target: Target) -> list[str]:
    problem = after_prologue(choice.problem.with_rows(m), target)
    lines = [f"Chosen: {choice.schedule}, because {choice.reason}."]
    arithmetic, memory = floors = roofline(problem, target)
    estimate, bound = choice.schedule.cost(problem, target), "arithmetic" if arithmetic > memory else "memory"
    lines.append(
        f"Roofline: {arithmetic * 1e6:,.2f} µs of arithmetic and {memory * 1e6:,.2f} µs of memory traffic at nominal "
        f"rates, so {bound} is the limit. The estimate is {estimate * 1e6:,.2f} µs, {estimate / max(floors):.2f}× that."
    )
    for launch in program.launches:
        kernel = launch.kernel
        shape = f"on {launch.workers} threads" if isinstance(target, CpuTarget) else f"of {kernel.threads} threads"
        lines.append(f"Launch {kernel.name}: {launch.blocks} blocks {shape}, {kernel.shared_bytes:,} bytes each")
    planned_m = choice.problem.n if problem.swapped else choice.problem.m
    where = "" if planned_m == m else f" at M = {planned_m}, which ends this M's range"
    lines += [f"Workspace: {program.workspace_bytes:,} bytes", f"Candidates, by estimated time{where}:"]
    lines += [f"  {cost * 1e6:10.1f} µs  {each}" for each, cost in islice(choice.costs.items(), _CANDIDATES_SHOWN)]
    return lines + [f"Not {family}, because {reason}." for family, reason in choice.refusals.items()]
