"""What comes before any schedule of a quantised product, so that they all see a dense A and columns in order."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import prod

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, I32
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.sizes import ceil_div, derive, round_up
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, join
from tilewright.gemm.operand import Operand, OperandType, Role, stack_strides
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.gemm.quantised.format import CHUNK
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.cpu.prepack import without_stray_panels
from tilewright.schedules.gemm import begin_with_pdl, operand_view
from tilewright.schedules.quantised.unpack import order_slot, unpacked
from tilewright.schedules.tile_scheduler import batch_indices

_THREADS, _RUN = 256, 4
_ELEMENTS_WORTH_A_THREAD = 1 << 14


def after_prologue(problem: Problem, target: Target, builder: ProgramBuilder | None = None) -> Problem:
    """With no builder, nothing is launched, and it is only for estimates."""
    if problem.has_panels and isinstance(target, CpuTarget):
        problem = without_stray_panels(problem, target, builder)
    if not problem.is_quantised:
        return problem
    if not problem.k:
        return problem.map(lambda each: each._replace(quantisation=None))
    (a,), quantisation = problem.a, problem.quantisation
    if a.quantisation:
        a = unpacked(a, problem.batch, F32, target, builder)
    if quantisation and quantisation.permutation:
        a = _gathered(a, problem, target, builder)
        in_order = replace(quantisation, permutation="")
        problem = problem.map(lambda each: each._replace(quantisation=in_order) if each.role is Role.B else each)
    return problem.map(lambda each: a if each.role is Role.A else each)


def _gathered(a: Operand, problem: Problem, target: Target, builder: ProgramBuilder | None) -> Operand:
    """A, with its columns in the order in which B's are stored."""
    batch, (m, k), pitch = a.distinct_batch(problem.batch), a.shape, round_up(problem.k, CHUNK)
    elements = prod(batch) * pitch * m
    base = (builder or ProgramBuilder(())).temporary(elements * a.dtype.size)
    copy = Operand(a.name, a.role, a.dtype, (m, k), (pitch, 1), stack_strides(batch, pitch * m), base)
    if builder:
        arguments: dict[str, LaunchArgument] = {"m": m, "pitch": pitch, "runs": elements // _RUN}
        arguments |= batch_arguments(batch) | {"order": order_slot(problem.b[0])}
        arguments |= a._replace(name="source").arguments(batch)
        arguments |= copy._replace(name="copy", is_padded=True).arguments(batch)
        threads = target.threads if isinstance(target, CpuTarget) else 1
        kernel = _kernel(a.type._replace(name="source", vector=1), len(batch), target)
        workers = derive(min, threads, ceil_div(elements, _ELEMENTS_WORTH_A_THREAD))
        builder.launch(kernel, ceil_div(elements, _THREADS * _RUN), arguments, workers=workers, assists=True)
    return copy


@lru_cache(KERNELS_KEPT)
def _kernel(operand: OperandType, batch_rank: int, target: Target) -> Kernel:
    w = KernelWriter(target, 1 if isinstance(target, CpuTarget) else _THREADS)
    uses_pdl, index = begin_with_pdl(w), target.offset_type
    m, pitch, runs = w.scalar("m", index), w.scalar("pitch", index), w.scalar("runs", index)

    def gather(run: Value) -> None:
        row, k = w.let("row", run * _RUN // pitch), w.let("k", run * _RUN % pitch)
        batch = batch_indices(w, row // m, batch_rank)
        source = operand_view(w, operand, batch, (None, None)).at(row % m, 0)
        copy = operand_view(w, OperandType("copy", Role.OUTPUT, operand.dtype, (None, 1), _RUN), batch, (None, None))
        columns = w.load(w.buffer("order", I32), k, _RUN)
        copy.write(row % m, k, join([source.read(0, columns[lane]) for lane in range(_RUN)]))

    first = w.let("first", w.block_id.cast(index) * _THREADS)
    with w.loop("run", first + w.thread_id, first + _THREADS, w.threads) as run, w.when(run < runs):
        gather(run)
    summary = "Copies each row of a matrix with its columns in the given order: copy[row, k] = source[row, order[k]]."
    return w.finish(f"gather_columns_{operand.dtype}", summary, uses_pdl)
