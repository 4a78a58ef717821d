"""The kernel for small matrices. It has no shared memory: a step's loads all start at once, and L1 shares them."""

from contextlib import nullcontext
from functools import lru_cache
from itertools import product

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.ir.types import I32
from tilewright.compiler.layout import COLUMNS, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, join, minimum
from tilewright.gemm.problem import Signature
from tilewright.schedules.base import KERNELS_KEPT
from tilewright.schedules.batched.teams import Elements, Origin, Share, Team, Tiling
from tilewright.schedules.gemm import Gemm, begin_with_pdl
from tilewright.schedules.input import Input
from tilewright.schedules.output import Output
from tilewright.schedules.tile_scheduler import TileScheduler


@lru_cache(KERNELS_KEPT)
def batched_kernel(tiling: Tiling, has_one_step: bool, signature: Signature, target: GpuTarget) -> Kernel:
    w, team = KernelWriter(target, tiling.threads), tiling.team(signature, target)
    gemm, tiles, shares = Gemm(w, signature, I32), w.scalar("num_tiles", I32), team.shares
    number = w.let("tile", w.block_id * (w.threads // team.size) + (w.thread_id >> team.size.bit_length() - 1))
    lane = w.let("lane", w.thread_id & team.size - 1)
    w.comment("Teams past the end make the last tile again, and store nothing.")
    work = TileScheduler(gemm, tiling.tile_m, tiling.tile_n).tile(w.let("own_tile", minimum(number, tiles - 1)))
    origins = team.start(gemm, work, lane)
    a = gemm.a(work.batch, team.compute).at(origins["m"].first, origins["k"].first)
    bs = [b.transposed.at(origins["n"].first, origins["k"].first) for b in gemm.bs(work.batch, team.compute)]
    uses_pdl = begin_with_pdl(w)

    # With no loop, the accumulators can take the registers of the addresses.
    with nullcontext(0) if has_one_step else w.loop("step_k", 0, gemm.k, tiling.tile_k) as k:
        lefts = _read(a.at(0, k), origins["m"], shares["m"], shares["k"])
        team.multiply(lefts, [_read(b.at(0, k), origins["n"], shares["n"], shares["k"]) for b in bs])

    rows, columns, results = team.finish()
    w.comment("Apply the epilogue, and store.")
    with w.when((number < tiles) & lane.equals(0) if tiling.threads_k > 1 else number < tiles):
        _store(Output.open(gemm, work.batch), team, rows, columns, results)

    shape = f"{tiling.tile_m}x{tiling.tile_n}x{tiling.tile_k}"
    maker = (
        f"warp uses {tiling.instruction}" if tiling.instruction else f"team of {team.size} threads uses multiply-adds"
    )
    method = f"Each {maker} to make one of `num_tiles` tiles, in steps of {shape}. The tiles run on through the batch."
    method += f" K must be at most {tiling.tile_k}." * has_one_step
    return w.finish(gemm.name("batched", f"{shape}_t{team.size}"), gemm.summary(method), uses_pdl)


def _read(source: Input, origin: Origin, lines: Share, ks: Share) -> Elements:
    """Decoded, from an input whose axes are [M or N, K]. Its vectors lie along whichever axis is contiguous."""
    elements: Elements = {}
    if source.is_contiguous(COLUMNS):
        run = min(ks.run, source.vector)
        for line, k in product(lines.offsets, ks.offsets[::run]):
            vector = source.decode(source.read(origin.distance(lines, line), k, run))
            elements |= {(line, k + lane): vector[lane] for lane in range(run)}
    else:
        run = min(lines.run, source.vector)
        for k, line in product(ks.offsets, lines.offsets[::run]):
            vector = source.decode(source.transposed.read(k, origin.distance(lines, line), run))
            elements |= {(line + lane, k): vector[lane] for lane in range(run)}
    return elements


def _store(output: Output, team: Team, rows: Origin, columns: Origin, results: list[Elements]) -> None:
    """Every operand is fetched before the first store, which a compiler could not move it past."""
    run, shares = team.stored["n"].run, team.stored
    layout, places = Layout((), (), run), list(product(shares["m"].offsets, shares["n"].starts))
    with output.at(rows.first, columns.first).in_cell(team.cell) as own:
        outputs = [own.at(rows.distance(shares["m"], i), columns.distance(shares["n"], j)) for i, j in places]
        fetched = [each.fetch(layout) for each in outputs]
        for (row, column), each, operands in zip(places, outputs, fetched, strict=True):
            vectors: list[Value] = [join([x[row, column + lane] for lane in range(run)]) for x in results]
            for number, result in enumerate(each.evaluate([Tile(layout, (x,)) for x in vectors], operands)):
                each.store(number, result)
