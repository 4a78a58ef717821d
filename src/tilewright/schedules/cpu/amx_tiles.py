"""Tiles of 16×16 words in memory: where AMX loads them from, how they get there, and asking for them early."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.types import I64
from tilewright.compiler.isa.amx import TILE_ROWS, TILE_SIZE, TILE_WORDS
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join, minimum, select
from tilewright.schedules.cpu.arithmetic import Words


class Run(NamedTuple):
    """The tiles of 16 rows of A or columns of B: one for each step along K."""

    first: View
    pitch: int
    """From one tile to the next, in the buffer's elements."""

    @staticmethod
    def in_scratch(w: KernelWriter, buffer: Buffer, number: Index, steps: Value) -> Run:
        return Run(View(w, buffer, (TILE_WORDS, 1), number * steps * TILE_SIZE).at(0, 0), TILE_SIZE)

    def tile(self, step: Value) -> View:
        return self.first.at(0, step * self.pitch)


def copy_runs(
    source: Words,
    target: Callable[[Value], Run],
    shape: tuple[Index, Value],
    in_vnni_order: bool,
    meanwhile: Callable[[Value, Value], None] | None = None,
) -> None:
    """Fills so many runs and steps, with zeros past the edges. `source` has K along its columns.

    `meanwhile` is called with each tile's run and step.
    """
    w, (runs, steps) = source.view.w, shape
    by_rows = source.view.is_contiguous(COLUMNS) or not source.view.is_contiguous(ROWS)
    counts = (runs, steps) if by_rows else (steps, runs)
    with w.loop("outer", 0, counts[0]) as outer, w.loop("inner", 0, counts[1]) as inner:
        run, step = (outer, inner) if by_rows else (inner, outer)
        here, there = source.at(run * TILE_ROWS, step * TILE_WORDS), target(run).tile(step)
        _copy_tile(here if by_rows else here.transposed, there)
        if meanwhile:
            meanwhile(run, step)
        if source.view.is_contiguous(COLUMNS) and not isinstance(runs, int):
            with w.when(run + 1 < runs), w.loop("line", 0, TILE_ROWS, unroll=4) as line:
                here.prefetch(TILE_ROWS + line, 0)
        if by_rows == in_vnni_order:
            columns = [each for left in range(0, TILE_WORDS, 4) for each in four_columns(there.at(0, left))]
            for row, column in enumerate(columns):
                there.write(row, 0, column)


def _copy_tile(source: Words, target: View) -> None:
    w, side = target.w, constant(TILE_ROWS, I64)
    is_whole = source.whole_words(ROWS, side).equals(side) & source.whole_words(COLUMNS, side).equals(side)
    with w.when(is_whole), w.loop("line", 0, side, unroll=4 if source.view.is_contiguous(COLUMNS) else 1) as line:
        target.write(line, 0, source.inside(ROWS, COLUMNS).read(line, 0, TILE_WORDS))
    with w.otherwise(), w.loop("line", 0, side) as line:
        target.write(line, 0, source.read(line, 0, TILE_WORDS))


def four_columns(tile: View) -> list[Value]:
    """A tile's first four. Loads do half of the transposing, which spares the one port that shuffles."""
    w = tile.w

    def interleaved(x: Value, y: Value, low: tuple[int, ...], shift: int) -> Value:
        return w.let("mixed", join([x, y])[[quad + lane + shift for quad in range(0, TILE_WORDS, 4) for lane in low]])

    rows = [w.let("quads", join([tile.read(row, 0, 4) for row in range(top, TILE_ROWS, 4)])) for top in range(4)]
    pairs = [[interleaved(rows[top], rows[top + 1], (0, 16, 1, 17), shift) for top in (0, 2)] for shift in (0, 2)]
    return [interleaved(x, y, (0, 1, 16, 17), shift) for x, y in pairs for shift in (0, 2)]


class StripPrefetcher:
    """Asks for a strip of B, evenly over several passes through its steps."""

    def __init__(self, views: list[View], lines: int, pitch: int, shape: tuple[Value, Value], is_wanted: Value) -> None:
        """Each step takes so many `lines` of each view: the same rows, `pitch` further along, or with 0 the next rows.

        `shape` is the number of passes, and of steps.
        """
        self._views, self._lines, self._pitch = [each.inside(ROWS, COLUMNS) for each in views], lines, pitch
        passes, self._steps = shape
        self._share = select(is_wanted, ceil_div(constant(lines, I64), passes), 0)
        if views:
            self._share = views[0].w.let("lines_each", self._share)

    def step(self, pass_number: Value, step: Value) -> None:
        if not self._views:
            return
        w, first = self._views[0].w, pass_number * self._share
        count = w.let("lines", minimum(self._lines - first, self._share))
        origin = (first, step * self._pitch) if self._pitch else (first * self._steps + step * count, 0)
        starts = [view.at(*origin) for view in self._views]
        with w.loop("line", 0, count) as line:
            for start in starts:
                start.prefetch(line, 0, into_l1=True)  # Most will have left L1 by then, but this hint is the quicker.
