"""Which part of the product a block works on next. Every family asks here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.compiler.ir.types import I32, U32
from tilewright.compiler.program import LaunchArgument
from tilewright.compiler.sizes import ceil_div, derive, derive_within, round_up
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, clamp, constant, maximum, minimum, select
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem
from tilewright.schedules.gemm import Gemm, Group

MAX_INDEX = 2**30
GROUP_TILES = "group_tiles"
"""The table that `schedules/groups.py` writes. Its first entry counts the others, which are each a `Group`."""
ENTRY_WORDS = 4
"""One is spare, so that an entry is one load."""
GPCS = 8
"""The groups of SMs on a Hopper card. Each has one path to L2, which carries a line once for all that wait for it."""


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
    """For a grouped product, the most that any offsets can give."""
    tiles_m, tiles_n = ceil_div(problem.m, tile_m), ceil_div(problem.n, tile_n)
    if problem.grouped_axis == "m":
        return max_entries(problem, tile_m) * tiles_n
    if problem.grouped_axis == "n":
        return max_entries(problem, tile_n) * tiles_m
    return problem.batches * tiles_n * tiles_m


def max_entries(problem: Problem, tile: int) -> int:
    """Of `GROUP_TILES`. At worst, each group's last tile has one row."""
    rows = problem.n if problem.swapped else problem.m
    return problem.batches if problem.grouped_axis == "k" else min(rows, (rows + problem.batches * (tile - 1)) // tile)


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

    @staticmethod
    def of(gemm: Gemm, tile_m: Index, tile_n: Index, raster_group: Index = 1) -> TileScheduler:
        """The variant that the product needs."""
        signature = gemm.signature
        variant = (
            GroupScheduler if signature.grouped_axis else TriangleScheduler if signature.triangular else TileScheduler
        )
        return variant(gemm, tile_m, tile_n, raster_group)

    def count(self, launched: Value) -> Value:
        """How many tiles there are, of those that the launch has allowed for."""
        return launched

    def own_tile(self, matrix: Value | None = None) -> WorkTile:
        """On a plain grid."""
        return self.tile(self.w.block_id, matrix)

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
        group, group_rows = self._raster_group(number, tiles_m, tiles_n)
        in_group = w.let("in_group", number - group * (tiles_n * height))
        across = w.let("across", in_group // group_rows)
        down = group * height + in_group - across * group_rows
        return down, select((group & 1).equals(0), across, tiles_n - 1 - across)

    def _raster_group(self, number: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
        """A tile's, and how many rows of tiles that has."""
        group = self.w.let("group_index", number // (tiles_n * self.raster_group))
        return group, self.w.let("group_rows", minimum(tiles_m - group * self.raster_group, self.raster_group))


class EvenScheduler(TileScheduler):
    """A last raster group that is at most half full joins the one before it. Alone, its tiles would share little."""

    def __init__(self, gemm: Gemm, tile_m: Index, tile_n: Index, raster_group: Value) -> None:
        super().__init__(gemm, tile_m, tile_n, raster_group.cast(U32))

    def _rasterise(self, number: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
        """Unsigned divisions are a third shorter, and a short kernel waits for them."""
        down, across = super()._rasterise(number.cast(U32), tiles_m.cast(U32), tiles_n.cast(U32))
        return down.cast(I32), across.cast(I32)

    def _raster_group(self, number: Value, tiles_m: Value, tiles_n: Value) -> tuple[Value, Value]:
        w, height = self.w, self.raster_group
        last, last_rows = (w.scalar(name, I32).cast(U32) for name in ("last_group", "last_group_rows"))
        group = w.let("group_index", minimum(number // (tiles_n * height), last))
        return group, w.let("group_rows", select(group < last, height, last_rows))

    @staticmethod
    def arguments(tiles_m: int, raster_group: int) -> dict[str, LaunchArgument]:
        def last_group(rows: int, height: int) -> int:
            return max(0, (rows - height // 2 - 1) // height)

        def last_group_rows(rows: int, height: int) -> int:
            return rows - height * last_group(rows, height)

        last = derive_within(0, MAX_INDEX, last_group, tiles_m, raster_group)
        last_rows = derive_within(1, MAX_INDEX, last_group_rows, tiles_m, raster_group)
        return {"raster_group": raster_group, "last_group": last, "last_group_rows": last_rows}


class TriangleScheduler(TileScheduler):
    """Cuts each tile down to the rectangle around its part of the lower triangle. One above the diagonal is empty."""

    def tile(self, number: Value, matrix: Value | None = None) -> WorkTile:
        w, whole = self.w, super().tile(number, matrix)
        bottom = w.let("bottom", whole.row + whole.rows)
        row = w.let("lower_row", minimum(maximum(whole.row, whole.column), bottom))
        columns = clamp(whole.columns, bottom - whole.column)
        return whole._replace(row=row, rows=bottom - row, columns=columns)


class GroupScheduler(TileScheduler):
    """Looks each tile's group up in `GROUP_TILES`, which an earlier launch has made from the offsets.

    Where groups cut the result, an entry is a row of tiles. Where they cut K, it is a whole matrix.
    """

    def count(self, launched: Value) -> Value:
        axis = self.gemm.signature.grouped_axis
        return launched if axis == "k" else self.w.let("listed_tiles", self._entries() * self._tiles_in_entry())

    def own_tile(self, matrix: Value | None = None) -> WorkTile:
        if self.gemm.signature.grouped_axis != "k":
            self.w.comment("The grid is large enough for any offsets. Blocks that these leave no tile end here.")
            self.w.return_unless(self.w.block_id < self.count(self.w.block_count))
        return self.tile(self.w.block_id, matrix)

    def tile(self, number: Value, matrix: Value | None = None) -> WorkTile:
        w, gemm, axis = self.w, self.gemm, self.gemm.signature.grouped_axis
        if axis == "k":
            whole = super().tile(number, matrix)
            group = self._entry(whole.batch[0])
            return whole._replace(batch=group, k_length=gemm.extent("k", group))
        entry, across = self._rasterise(number.cast(gemm.m.dtype), self._entries(), self._tiles_in_entry())
        group = self._entry(w.let("entry", entry))
        row = group.start if axis == "m" else w.let("row", across * self.tile_m)
        column = group.start if axis == "n" else w.let("column", across * self.tile_n)
        rows = minimum(self.tile_m, gemm.extent("m", group) - row)
        columns = minimum(self.tile_n, gemm.extent("n", group) - column)
        return WorkTile(group, row, column, rows, columns, constant(0, gemm.k.dtype), gemm.k)

    def _tiles_in_entry(self) -> Value:
        if self.gemm.signature.grouped_axis == "m":
            return self.w.let("tiles_n", ceil_div(self.gemm.n, self.tile_n))
        return self.w.let("tiles_m", ceil_div(self.gemm.m, self.tile_m))

    def _entries(self) -> Value:
        return self.w.let("entries", self._read(0)[0])

    def _entry(self, number: Value) -> Group:
        words = self._read(number + 1)
        return Group(*(self.w.let(name, words[at]) for at, name in enumerate(("group", "group_start", "group_end"))))

    def _read(self, entry: Index) -> Value:
        return self.w.load(self.w.buffer(GROUP_TILES, I32), entry * ENTRY_WORDS, ENTRY_WORDS).cast(self.gemm.m.dtype)


class ClusterScheduler:
    """A persistent grid, whose clusters stride through the tiles.

    A cluster's blocks lie side by side, `cluster_m` by `cluster_n`. `cluster_k` such layers split K.
    """

    def __init__(
        self, gemm: Gemm, tile: tuple[int, int, int], cluster: tuple[int, int, int], gathers_by_gpc: bool
    ) -> None:
        self.gemm, self.w = gemm, gemm.w
        (self.tile_m, self.tile_n, self.tile_k), (self.cluster_m, self.cluster_n, self.layers) = tile, cluster
        w, blocks = gemm.w, self.cluster_m * self.cluster_n * self.layers
        self.rank_m = w.let("rank_m", w.block_id % self.cluster_m)
        self.rank_n = w.let("rank_n", w.block_id // self.cluster_m % self.cluster_n)
        self.rank_k = w.let("rank_k", w.block_id // (self.cluster_m * self.cluster_n) % self.layers)
        self.num_tiles = w.scalar("num_tiles", I32)
        self.stride = w.let("num_clusters", w.block_count // blocks)
        cluster_id = w.block_id // blocks
        self.first = w.let("first_tile", self._gathered_by_gpc(cluster_id) if gathers_by_gpc else cluster_id)
        self._fixed_steps = None if gemm.signature.splits_k else self._own_steps(0, w.scalar("total_steps", I32))
        whole = self.tile_m * self.cluster_m, self.tile_n * self.cluster_n
        self.is_grouped = gemm.signature.grouped_axis is not None
        self._clusters = (GroupScheduler if self.is_grouped else EvenScheduler)(
            gemm, *whole, w.scalar("raster_group", I32)
        )
        names = [] if self.is_grouped else ["row", "column", *["batch"] * gemm.signature.batch_rank]
        self._place = [w.variable(f"next_{name}", constant(0, I32)) for name in names]

    def _own_steps(self, first: Index, count: Value) -> tuple[Value, Value]:
        """This block's share of its cluster's steps: the first, and how many."""
        start, end = count * self.rank_k // self.layers, count * (self.rank_k + 1) // self.layers
        return self.w.let("first_step", first + start), self.w.let("num_steps", end - start)

    def _steps_of(self, batch: list[Value]) -> tuple[Value, Value]:
        """Where splits cannot have as many steps each, the first ones have one more."""
        if self._fixed_steps:
            return self._fixed_steps
        split, steps, longer = batch[0], self.w.scalar("split_steps", I32), self.w.scalar("longer_splits", I32)
        return self._own_steps(split * steps + minimum(split, longer), steps + (split < longer).cast(I32))

    def _gathered_by_gpc(self, cluster_id: Value) -> Value:
        """Lone blocks fill one GPC after another, but clusters are dealt round them. This gives each a run of tiles."""
        gpc = self.w.let("gpc", cluster_id % GPCS)
        return gpc * (self.stride // GPCS) + minimum(gpc, self.stride % GPCS) + cluster_id // GPCS

    @staticmethod
    def arguments(
        problem: Problem, tile: tuple[int, int], tiles: int, steps: int, grains: tuple[int, int]
    ) -> dict[str, LaunchArgument]:
        """A tile that an edge would cut moves back, to a multiple of its grain, if tiles may overlap."""
        last_row, last_column = (
            round_up(derive(max, problem.extent(axis) - size, 0), grain) if problem.may_overlap(axis) else MAX_INDEX
            for axis, size, grain in zip(Role.OUTPUT.axes, tile, grains, strict=True)
        )
        shares = {"total_steps": steps, "split_steps": steps // problem.splits, "longer_splits": steps % problem.splits}
        return {"num_tiles": tiles, **shares, "last_row": last_row, "last_column": last_column}

    def start(self) -> None:
        """Once the previous kernel's writes can be read, and before any tile is asked for."""
        self.num_tiles = self._clusters.count(self.num_tiles)

    @contextmanager
    def tiles(self, turn: Index = 0, takers: int = 1) -> Iterator[Value]:
        """A loop over the numbers of this cluster's tiles. If several warpgroups take turns, over one's share."""
        with self.w.loop("tile", self.first + turn * self.stride, self.num_tiles, takers * self.stride) as number:
            yield number

    def tile(self, number: Value) -> WorkTile:
        """This block's part of a cluster's tile. It may lie wholly past the edge."""
        w, whole = self.w, self._clusters.tile(number)
        row = w.let("block_row", minimum(whole.row + self.rank_m * self.tile_m, w.scalar("last_row", I32)))
        column = w.let("block_column", minimum(whole.column + self.rank_n * self.tile_n, w.scalar("last_column", I32)))
        first_step, steps = self._steps_of(whole.batch)
        if self.gemm.signature.grouped_axis == "k":  # An empty group takes one step of zeros.
            steps = w.let("group_steps", maximum(ceil_div(whole.k_length, self.tile_k), 1))
        return self._tile_at(whole.batch, row, column, first_step, steps)

    def locate_ahead(self, number: Value) -> WorkTile:
        """Keeps a tile's place for `tile_located_ahead`. Not for groups, whose places are yet to be written."""
        work = self.tile(number)
        for kept, value in zip(self._place, (work.row, work.column, *work.batch), strict=True):
            self.w.assign(kept, value)
        return work

    def tile_located_ahead(self, number: Value) -> WorkTile:
        """As `tile`, for threads that have located the first one ahead."""
        if self.is_grouped:
            return self.tile(number)
        with self.w.when(number > self.first):
            self.locate_ahead(number)
        row, column, *batch = self._place
        return self._tile_at(batch, row, column, *self._steps_of(batch))

    def _tile_at(self, batch: list[Value], row: Value, column: Value, first_step: Value, steps: Value) -> WorkTile:
        rows = minimum(self.gemm.extent("m", batch) - row, self.tile_m)
        columns = minimum(self.gemm.extent("n", batch) - column, self.tile_n)
        return WorkTile(batch, row, column, rows, columns, first_step, steps)

    def steps(self, number: Value) -> Value:
        """Those of a tile, which may lie past the last."""
        if self._fixed_steps and self.gemm.signature.grouped_axis != "k":
            return self._fixed_steps[1]
        return self.tile(self.w.let("later_tile", minimum(number, self.num_tiles - 1))).k_length
