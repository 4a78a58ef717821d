"""Launches a CPU kernel whose tasks are rectangles of the result."""

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.problem import Problem
from tilewright.schedules.groups import list_group_tiles
from tilewright.schedules.reduction.launches import launches
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import num_tiles


def launch_tasks(
    builder: ProgramBuilder,
    kernel: Kernel,
    problem: Problem,
    target: CpuTarget,
    shape: tuple[int, int],
    threads: int,
    run: int = 1,
    /,
    **more: LaunchArgument,
) -> None:
    """Each block takes a `run` of tasks of that shape."""
    for piece, arguments in launches(builder, problem, target, Cell(*shape)):
        tasks = num_tiles(piece, *shape)
        arguments |= more | {"task_rows": shape[0], "task_columns": shape[1], "tasks": tasks, "tasks_each": run}
        arguments |= list_group_tiles(builder, piece, target, shape)
        blocks = ceil_div(tasks, run)
        builder.launch(kernel, blocks, arguments, workers=derive(min, threads, blocks))
