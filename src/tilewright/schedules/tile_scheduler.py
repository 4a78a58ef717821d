"""Which part of the product a block works on next. Every family asks here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.compiler.ir.types import I32
from tilewright.compiler.program import LaunchArgument
from tilewright.compiler.sizes import ceil_div, derive, round_up
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, constant, maximum, minimum, select
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem
from tilewright.schedules.gemm import Gemm

MAX_INDEX = 2**30


class WorkTile(NamedTuple):
    batch: list[Value]
    row: Value
    column: Value
    rows: Value
    columns: Value
    """Its extents, as far as the result's edges."""
    k_start: Value
    k_length: Value
    """In elements; from a `ClusterScheduler`, in steps of the main loop."""


def num_tiles(problem: Problem, tile_m: int, tile_n: int) -> int:
    return problem.batches * ceil_div(problem.n, tile_n) * ceil_div(problem.m, tile_m)


def batch_indices(w: KernelWriter, flat: Value, rank: int) -> list[Value]:
    """The index along each batch axis."""
    indices = []
    for axis in reversed(range(1, rank)):
        size = w.scalar(f"batch{axis}_size", flat.dtype)
        indices.append(w.let(f"batch{axis}", flat % size))
        flat = w.let("outer", flat // size)
    return [w.let("batch0", flat), *reversed(indices)] if rank else []


class TileScheduler:
    """Numbers the tiles, each with the whole of K. A plain grid gives block i tile i.

    The numbers go down a raster group of so many rows of tiles before moving across, and back along the next group,
    so that the tiles in flight together share their rows of A and columns of B in L2.
    """

    def __init__(self, gemm: Gemm, tile_m: Index, tile_n: Index, raster_group: Index = 1) -> None:
        self.gemm, self.w = gemm, gemm.w
        self.tile_m, self.tile_n, self.raster_group = tile_m, tile_n, raster_group

    def tile(self, number: Value, matrix: Value | None = None) -> WorkTile:
        """The numbers run on through the batch, unless `matrix` says which of it is meant."""
        w, gemm, rank = self.w, self.gemm, self.gemm.signature.batch_rank
        number = number.cast(gemm.m.dtype)
        tiles_m = w.let("tiles_m", ceil_div(gemm.m, self.tile_m))
        tiles_n = w.let("tiles_n", ceil_div(gemm.n, self.tile_n))
        batch = batch_indices(w, number // (tiles_m * tiles_n) if matrix is None else matrix, rank)
        if rank and matrix is None:
            number = w.let("in_matrix", number % (tiles_m * tiles_n))
        down, across = self._rasterise(number, tiles_m, tiles_n)
        row, column = w.let("row", down * self.tile_m), w.let("column", across * self.tile_n)
        rows, columns = minimum(self.tile_m, gemm.m - row), minimum(self.tile_n, gemm.n - column)
        return WorkTile(batch, row, column, rows, columns, constant(0, gemm.k.dtype), gemm.k)

    def _rasterise(self, number: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
        w, height = self.w, self.raster_group
        if isinstance(height, int) and height == 1:
            return number // tiles_n, number % tiles_n
        group = w.let("group_index", number // (tiles_n * height))
        in_group = w.let("in_group", number - group * (tiles_n * height))
        group_rows = w.let("group_rows", minimum(tiles_m - group * height, height))
        across = w.let("across", in_group // group_rows)
        down = group * height + in_group - across * group_rows
        return down, select((group & 1).equals(0), across, tiles_n - 1 - across)


class TriangleScheduler(TileScheduler):
    """Cuts each tile down to the rectangle around its part of the lower triangle. One above the diagonal is empty."""

    def tile(self, number: Value, matrix: Value | None = None) -> WorkTile:
        w, whole = self.w, super().tile(number, matrix)
        bottom = w.let("bottom", whole.row + whole.rows)
        row = w.let("lower_row", minimum(maximum(whole.row, whole.column), bottom))
        columns = maximum(minimum(whole.columns, bottom - whole.column), 0)
        return whole._replace(row=row, rows=bottom - row, columns=columns)


class ClusterScheduler:
    """A persistent grid, whose clusters stride through the tiles.

    A cluster's blocks lie side by side, `cluster_m` by `cluster_n`. `cluster_k` such layers split K.
    """

    def __init__(self, gemm: Gemm, tile: tuple[int, int], cluster: tuple[int, int, int]) -> None:
        self.gemm, self.w = gemm, gemm.w
        (self.tile_m, self.tile_n), (self.cluster_m, self.cluster_n, splits) = tile, cluster
        w, blocks = gemm.w, self.cluster_m * self.cluster_n * splits
        self.rank_m = w.let("rank_m", w.block_id % self.cluster_m)
        self.rank_n = w.let("rank_n", w.block_id // self.cluster_m % self.cluster_n)
        self.rank_k = w.let("rank_k", w.block_id // (self.cluster_m * self.cluster_n) % splits)
        self.num_tiles = w.scalar("num_tiles", I32)
        self.first = w.let("first_tile", w.block_id // blocks)
        self.stride = w.let("num_clusters", w.block_count // blocks)
        total_steps = w.scalar("total_steps", I32)
        self.first_step = w.let("first_step", total_steps * self.rank_k // splits)
        self.num_steps = w.let("num_steps", total_steps * (self.rank_k + 1) // splits - self.first_step)

    @staticmethod
    def arguments(
        problem: Problem, tile: tuple[int, int], tiles: int, steps: int, raster_group: int, grains: tuple[int, int]
    ) -> dict[str, LaunchArgument]:
        """A tile that an edge would cut moves back, to a multiple of its grain, if tiles may overlap."""
        last_row, last_column = (
            round_up(derive(max, problem.extent(axis) - size, 0), grain) if problem.may_overlap(axis) else MAX_INDEX
            for axis, size, grain in zip(Role.OUTPUT.axes, tile, grains, strict=True)
        )
        walk = {"num_tiles": tiles, "total_steps": steps, "raster_group": raster_group}
        return {**walk, "last_row": last_row, "last_column": last_column}

    @contextmanager
    def tiles(self, turn: Index = 0, takers: int = 1) -> Iterator[Value]:
        """A loop over the numbers of this cluster's tiles. If several warpgroups take turns, over one's share."""
        with self.w.loop("tile", self.first + turn * self.stride, self.num_tiles, takers * self.stride) as number:
            yield number

    def tile(self, number: Value) -> WorkTile:
        """This block's part of a cluster's tile. It may lie wholly past the edge."""
        w, gemm, tile_m, tile_n = self.w, self.gemm, self.tile_m, self.tile_n
        clusters = TileScheduler(gemm, tile_m * self.cluster_m, tile_n * self.cluster_n, w.scalar("raster_group", I32))
        whole = clusters.tile(number)
        row = w.let("block_row", minimum(whole.row + self.rank_m * tile_m, w.scalar("last_row", I32)))
        column = w.let("block_column", minimum(whole.column + self.rank_n * tile_n, w.scalar("last_column", I32)))
        rows, columns = minimum(gemm.m - row, tile_m), minimum(gemm.n - column, tile_n)
        return WorkTile(whole.batch, row, column, rows, columns, self.first_step, self.num_steps)
