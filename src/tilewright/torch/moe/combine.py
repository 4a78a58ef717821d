"""Sums each token's rows, in the order of its choices. It gathers them, so it needs no atomics."""

from functools import reduce
from math import gcd
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import F32, F64, I32, I64, DType
from tilewright.compiler.layout import COLUMNS
from tilewright.compiler.program import Program, ProgramBuilder, Slot
from tilewright.compiler.sizes import any_size, ceil_div, derive
from tilewright.compiler.target import CpuTarget, Target
from tilewright.compiler.writer.convert import as_stored, convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Value, minimum
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.schedules.gemm import begin_with_pdl
from tilewright.torch.moe.sort import MAX_CHOICES

_GPU_THREADS = 128
_CPU_BLOCK_BYTES = 128 << 10
"""Reading so much is worth waking a thread."""


class Combine(NamedTuple):
    """What its program is specialised on. The size is the number of tokens. All arrays are dense and aligned."""

    dtype: DType
    width: int

    def program(self, top: int, target: Target) -> Program:
        tokens, row_bytes = any_size(1, MAX_CHOICES // top), self.width * self.dtype.size
        sizes = {"rows": top * row_bytes, "slots": top * I32.size, "sums": row_bytes}
        builder = ProgramBuilder(tuple(sizes))
        arguments = {name: Slot(name, reach=(0, tokens * size)) for name, size in sizes.items()}
        scalars = {"tokens": tokens, "width": self.width}
        if isinstance(target, CpuTarget):
            scalars["run"] = run = ceil_div(_CPU_BLOCK_BYTES, top * row_bytes)
            kernel, blocks = _cpu_kernel(self.dtype, top, target), ceil_div(tokens, run)
            builder.launch(kernel, blocks, arguments | scalars, workers=derive(min, blocks, target.threads))
        else:
            lanes = gcd(self.width, VECTOR_BYTES // self.dtype.size)
            scalars["blocks_per_token"] = per_token = ceil_div(self.width, _GPU_THREADS * lanes)
            builder.launch(_gpu_kernel(self.dtype, top, lanes, target), tokens * per_token, arguments | scalars)
        return builder.finish()


def _gpu_kernel(dtype: DType, top: int, lanes: int, target: Target) -> Kernel:
    w = KernelWriter(target, _GPU_THREADS)
    uses_pdl = begin_with_pdl(w)
    per_token, width = w.scalar("blocks_per_token", I32), w.scalar("width", I64)
    column = w.let("column", (w.block_id % per_token * _GPU_THREADS + w.thread_id).cast(I64) * lanes)
    with w.when(column < width):
        _sum([each.inside(COLUMNS) for each in _rows(w, dtype, top, w.block_id // per_token, lanes)], column, lanes)
    return w.finish(f"combine_{dtype}_top{top}", f"Sums each token's {top} rows, a vector in each thread.", uses_pdl)


def _cpu_kernel(dtype: DType, top: int, target: CpuTarget) -> Kernel:
    w, lanes = KernelWriter(target), target.vector_bytes // max(dtype.size, F32.size)
    run, width = w.scalar("run", I32), w.scalar("width", I64)
    whole = w.let("whole", width // lanes * lanes)
    with w.loop("token", w.block_id * run, minimum((w.block_id + 1) * run, w.scalar("tokens", I32))) as token:
        rows = _rows(w, dtype, top, token, lanes)
        with w.loop("column", 0, whole, lanes) as column:
            _sum([each.inside(COLUMNS) for each in rows], column, lanes)
        with w.when(whole < width):
            _sum(rows, whole, lanes)
    return w.finish(f"combine_{dtype}_top{top}", f"Sums each token's {top} rows, a run of tokens in each block.")


def _rows(w: KernelWriter, dtype: DType, top: int, token: Value, lanes: int) -> list[View]:
    """The token's rows, and last the one for their sum."""
    token, width = w.let("token", token), w.scalar("width", I64)
    rows, sums = (
        View(w, buffer, (width, 1), extents=(None, width), vector=lanes)
        for buffer in (w.buffer("rows", dtype), w.buffer("sums", dtype, writable=True))
    )
    slots = [w.load(w.buffer("slots", I32), token * top + choice) for choice in range(top)]
    return [*(rows.at(slot, 0) for slot in slots), sums.at(token, 0)]


def _sum(rows: list[View], column: Value, lanes: int) -> None:
    *terms, result = rows
    w, dtype = result.w, result.buffer.dtype
    loaded = [each.read(0, column, lanes) for each in terms]  # All are in flight before the first is used.
    widened = (convert(w, each, F64 if dtype is F64 else F32) for each in loaded)
    result.write(0, column, as_stored(w, reduce(lambda x, y: w.let("total", x + y), widened), dtype))
