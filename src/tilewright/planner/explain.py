"""A choice, told to people."""

from itertools import islice
from typing import TYPE_CHECKING

from tilewright.compiler.program import Launch, Program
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
    multiply_adds = problem.multiply_adds // (2 if problem.triangular else 1)
    return multiply_adds / rate, problem.distinct_bytes / bandwidth


def _describe_launch(launch: Launch, target: Target) -> str:
    kernel = launch.kernel
    if isinstance(target, CpuTarget):
        work, memory = f"{launch.blocks:,} tasks on {launch.workers} threads", "scratch memory"
    else:
        work, memory = f"{launch.blocks * launch.layers:,} blocks of {kernel.threads} threads", "shared memory"
    return f"Launch {kernel.name}: {work}, which use {kernel.shared_bytes:,} bytes each of {memory}"


def explain(choice: Choice, program: Program, m: int, target: Target) -> list[str]:
    problem = after_prologue(choice.problem.with_rows(m), target)
    lines = [f"Chosen: {choice.schedule}, because {choice.reason}."]
    arithmetic, memory = floors = roofline(problem, target)
    estimate, bound = choice.schedule.expected_cost(problem, target), "arithmetic" if arithmetic > memory else "memory"
    lines += [
        f"Roofline: at the device's nominal rates, the multiply-adds take {arithmetic * 1e6:,.2f} µs, and moving each "
        f"array once ({problem.distinct_bytes:,} bytes) takes {memory * 1e6:,.2f} µs, so {bound} is the limit.",
        f"Estimate: {estimate * 1e6:,.2f} µs a call, which is {estimate / max(floors):.2f}× that limit. It comes from "
        "the cost model, and is not a measurement.",
        *(_describe_launch(launch, target) for launch in program.launches),
        f"Workspace: {program.workspace_bytes:,} bytes of temporary memory for each call, besides the result",
    ]
    planned_m = choice.problem.n if problem.swapped else choice.problem.m
    where = "" if planned_m == m else f" at M = {planned_m}, the largest M that shares this choice"
    costs = choice.all_costs(target)
    shown = min(_CANDIDATES_SHOWN, len(costs))
    lines.append(f"Candidates ({shown} of {len(costs)}), each with its estimated time for a call{where}:")
    lines += [f"  {cost * 1e6:13,.2f} µs  {each}" for each, cost in islice(costs.items(), shown)]
    return lines + [f"Not {family}, because {reason}." for family, reason in choice.refusals.items()]
