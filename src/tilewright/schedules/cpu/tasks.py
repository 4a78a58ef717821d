"""Launches a CPU kernel whose tasks are rectangles of the result."""

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I64
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, minimum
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
    portion: int | None = None,
    /,
    **more: LaunchArgument,
) -> None:
    """Each block takes a `run` of tasks of that shape; or only a `portion` of one, as `own_tasks` describes."""
    portion = portion or run
    for piece, arguments in launches(builder, problem, target, Cell(*shape)):
        tasks = num_tiles(piece, *shape)
        runs = ceil_div(tasks, run)
        arguments |= more | {"task_rows": shape[0], "task_columns": shape[1], "tasks": tasks}
        arguments |= {"runs": runs, "run": run, "tasks_each": portion}
        arguments |= list_group_tiles(builder, piece, target, shape)
        blocks = runs * ceil_div(run, portion)
        builder.launch(kernel, blocks, arguments, workers=derive(min, threads, blocks))


def own_tasks(w: KernelWriter, tasks: Value) -> tuple[Value, Value, Value]:
    """This block's first task, the end of its tasks, and the end of their run.

    Blocks take their portions from each run in turn. With a run for each thread, a thread then keeps to its own, and
    finds there what it has prefetched. But one that falls behind, as on a shared core, is helped by the others.
    """
    runs, run, each = (w.scalar(name, I64) for name in ("runs", "run", "tasks_each"))
    start = w.let("run_start", w.block_id % runs * run)
    first, run_end = w.let("first", start + w.block_id // runs * each), w.let("run_end", minimum(start + run, tasks))
    return first, w.let("end", minimum(first + each, run_end)), run_end
