"""Any dense schedule on quantised weights: they are decoded into the workspace, a bounded slab at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import lcm, prod
from typing import Any, ClassVar

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, I32, DType
from tilewright.compiler.layout import ROWS
from tilewright.compiler.program import LaunchArgument, ProgramBuilder, Slot
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, minimum
from tilewright.gemm.operand import Axis, Operand, OperandType, Role, stack_strides
from tilewright.gemm.problem import Problem, batch_arguments
from tilewright.gemm.quantised.format import CHUNK, HALF, PANEL_ROWS, QUADS
from tilewright.schedules.base import KERNELS_KEPT, Schedule, Summation
from tilewright.schedules.cpu import costs as cpu
from tilewright.schedules.gemm import begin_with_pdl, operand_view
from tilewright.schedules.portable.costs import streaming_seconds
from tilewright.schedules.quantised.input import QuantisedInput, fill_levels
from tilewright.schedules.tile_scheduler import batch_indices

_GPU_SLAB_BYTES, _CPU_SLAB_BYTES = 32 << 20, 8 << 20
"""A slab should still be in the last cache when it is multiplied."""
_SLAB_GRAIN = 256
_WIDTH = 8 * PANEL_ROWS
"""A block decodes one chunk of this many rows."""
_GPU_LANES = 4


@dataclass(frozen=True)
class Unpack(Schedule[Any]):
    """It suits many rows of A, and is the only way to sum over a matrix's rows rather than along its groups."""

    family: ClassVar[str] = "unpack"

    inner: Schedule[Any]

    @property
    def innermost(self) -> Schedule[Any]:
        return self.inner.innermost

    def for_groups(self, problem: Problem) -> Unpack | None:
        inner = self.inner.for_groups(problem)
        return None if inner is None else Unpack(inner)

    def why_invalid(self, problem: Problem, target: Target) -> str | None:
        reasons = (self.inner.why_invalid(slab, target) for slab in dense_slabs(problem, target))
        return next(filter(None, reasons), None)

    def summation(self, problem: Problem, target: Target) -> Summation | None:
        first, *others = {self.inner.summation(slab, target) for slab in dense_slabs(problem, target)}
        return None if others else first

    def cost(self, problem: Problem, target: Target) -> float:
        decoded = {each.name for each in problem.b if each.quantisation}

        def seconds(slab: Problem) -> float:
            moved_bytes = 1.25 * sum(each.distinct_bytes(slab.batch) for each in slab.arrays if each.name in decoded)
            if isinstance(target, GpuTarget):
                return streaming_seconds(target, moved_bytes) + self.inner.expected_cost(slab, target)
            cycles = cpu.launch_cycles(target.threads) + moved_bytes * cpu.MEMORY_CYCLES_PER_BYTE / target.threads
            return cycles / cpu.CYCLES_PER_SECOND + self.inner.expected_cost(slab, target)

        return sum(count * seconds(slab) for slab, count in dense_slabs(problem, target).items())

    def expected_cost(self, problem: Problem, target: Target) -> float:
        """It decodes every group's weights, whether that has rows or not."""
        return self.cost(problem, target)

    def build(self, builder: ProgramBuilder, problem: Problem, target: Target) -> None:
        build_unpacked(builder, problem, target, lambda slab: self.inner.build(builder, slab, target))


def build_unpacked(builder: ProgramBuilder, problem: Problem, target: Target, build: Callable[[Problem], None]) -> None:
    for slab in _slabs(problem, target):
        with builder.scope():
            build(_dense(slab, target, builder))


@lru_cache(16)
def dense_slabs(problem: Problem, target: Target) -> dict[Problem, int]:
    """For estimates: one of each shape, as the inner schedule sees it, and how many have that shape."""
    by_shape: dict[object, list[Problem]] = {}
    for slab in _slabs(problem, target):
        by_shape.setdefault((slab.batch, slab.n), []).append(slab)
    return {_dense(alike[0], target, None): len(alike) for alike in by_shape.values()}


def decoded_type(problem: Problem, target: Target) -> DType:
    """Matrix cores need the weights in A's type. Everything else gets them exactly."""
    return problem.a[0].dtype if isinstance(target, GpuTarget) and target.matrix_cores else F32


def _slabs(problem: Problem, target: Target) -> Iterator[Problem]:
    """Equal cuts of B's batch, and then of N. They never cut K, so none needs another's sums."""
    own_axes = [axis for axis, extent in enumerate(problem.batch) if extent > 1 and problem.b[0].batch_strides[axis]]
    weights = prod(problem.batch[axis] for axis in own_axes) * problem.products * problem.k * problem.n
    limit = _CPU_SLAB_BYTES if isinstance(target, CpuTarget) else _GPU_SLAB_BYTES
    axis: Axis = own_axes[0] if own_axes else "n"
    extent, grain = problem.extent(axis), 1 if own_axes else lcm(_SLAB_GRAIN, problem.grain("n"))
    length = round_up(ceil_div(extent, ceil_div(weights * decoded_type(problem, target).size, limit)), grain)
    if length >= extent:
        yield problem
        return
    for start in range(0, extent, length):
        yield from _slabs(problem.part(axis, start, min(length, extent - start)), target)


def _dense(problem: Problem, target: Target, builder: ProgramBuilder | None) -> Problem:
    dtype = decoded_type(problem, target)
    dense = problem.map(lambda x: unpacked(x, problem.batch, dtype, target, builder) if x.quantisation else x)
    return dense.oriented


def unpacked(
    operand: Operand, batch: tuple[int, ...], dtype: DType, target: Target, builder: ProgramBuilder | None
) -> Operand:
    """Its values, in the workspace, with neighbouring rows side by side. With no builder, nothing is launched."""
    source = operand if operand.contiguous_axis == ROWS else operand.transposed
    k, n = source.shape
    batch, pitch = source.distinct_batch(batch), round_up(n, PANEL_ROWS)
    base = (builder or ProgramBuilder(())).temporary(prod(batch) * k * pitch * dtype.size)
    copy = Operand(source.name, source.role, dtype, (k, n), (pitch, 1), stack_strides(batch, k * pitch), base)
    if builder:
        arguments: dict[str, LaunchArgument] = {"k": k, "n": n, "order": order_slot(source), **batch_arguments(batch)}
        arguments |= source._replace(name="source").arguments(batch)
        arguments |= copy._replace(name="copy", is_padded=True).arguments(batch)
        kernel = _kernel(_without_digest(source.type), dtype, len(batch), target)
        blocks = prod(batch) * ceil_div(k, CHUNK) * ceil_div(n, _WIDTH)
        workers = min(blocks, target.threads) if isinstance(target, CpuTarget) else 1
        builder.launch(kernel, blocks, arguments, workers=workers, assists=True)
    return copy if source is operand else copy.transposed


def order_slot(operand: Operand) -> Slot:
    """The column that each stored one is, which is at the start of the operand's memory."""
    assert operand.quantisation and operand.contiguous_axis is not None
    words = operand.quantisation.permutation_words(operand.shape[operand.contiguous_axis])
    return Slot(operand.base.name, reach=(0, words * I32.size))


def _without_digest(operand: OperandType) -> OperandType:
    """One kernel serves every order of columns."""
    assert operand.quantisation
    return operand._replace(name="source", role=Role.B, quantisation=operand.quantisation.in_any_order)


@lru_cache(KERNELS_KEPT)
def _kernel(operand: OperandType, dtype: DType, batch_rank: int, target: Target) -> Kernel:
    quantisation = operand.quantisation
    assert quantisation
    on_cpu = isinstance(target, CpuTarget)
    lanes = target.vector_bytes // F32.size if isinstance(target, CpuTarget) else _GPU_LANES
    w = KernelWriter(target, 1 if on_cpu else _WIDTH // lanes * len(QUADS))
    levels, uses_pdl = fill_levels(w, quantisation), begin_with_pdl(w)
    k, n = w.scalar("k", I32), w.scalar("n", I32)
    chunks, across = w.let("chunks", ceil_div(k, CHUNK)), w.let("across", ceil_div(n, _WIDTH))
    batch = batch_indices(w, w.block_id // (chunks * across), batch_rank)
    first_k, left = w.let("first_k", w.block_id % chunks * CHUNK), w.let("left", w.block_id // chunks % across * _WIDTH)
    source = QuantisedInput.open(w, operand, batch, lanes, levels)
    copy = operand_view(w, OperandType("copy", Role.OUTPUT, dtype, (None, 1), lanes), batch, (None, None))

    def decode(row: Value, quad: Index) -> None:
        here = source.at(row)
        for half, raw in enumerate(here.fetch_quads(first_k, quad)):
            if half * HALF % quantisation.group == 0:
                scaling = here.scaling(here.fetch_fields(first_k + half * HALF), first_k + half * HALF)
            for step, weights in here.weights(raw, scaling).items():
                own_k = w.let("own_k", first_k + 2 * quad + (half * HALF + step))
                with w.when(own_k < k):
                    line = w.load(w.buffer("order", I32), own_k) if quantisation.permutation else own_k
                    copy.write(line, row, w.let("rounded", convert(w, weights, dtype)))

    w.comment("The last panel is decoded whole: its rows past the edge are zeros, and land in the padding.")
    if on_cpu:
        end = minimum(left + _WIDTH, round_up(n, PANEL_ROWS))
        with w.loop("row", left, end, lanes) as row, w.loop("quad", 0, len(QUADS)) as quad:
            decode(row, quad)
    else:
        row = w.let("row", left + w.thread_id % (_WIDTH // lanes) * lanes)
        with w.when(row < round_up(n, PANEL_ROWS)):
            decode(row, w.let("quad", w.thread_id // (_WIDTH // lanes)))
    summary = f"Decodes n rows of k weights in {quantisation} into {dtype}, with neighbouring rows side by side."
    return w.finish(f"unpack_{quantisation}_{dtype}", summary, uses_pdl)
