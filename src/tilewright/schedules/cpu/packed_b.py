"""Where the general kernel's microkernel finds B: in a block that its task has packed, or in panels where they lie."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from math import gcd
from typing import TypeAlias

from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value
from tilewright.gemm.panels import LINE_GRAIN, PANEL_ROWS, word_length
from tilewright.schedules.cpu.arithmetic import Arithmetic
from tilewright.schedules.cpu.pack import pack
from tilewright.schedules.cpu.panels import Panels, read_line
from tilewright.schedules.cpu.sweep import Block
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input
from tilewright.schedules.tile_scheduler import WorkTile

BLOCK_BYTES = 1 << 20
"""The most that a block may take."""

Steps: TypeAlias = Iterator[Sequence[Sequence[Value]]]
"""What `Arithmetic.add_products` takes of B, for each word of K that a line holds. Squares take two lines."""


class Sliver(ABC):
    """A block's part for one microkernel."""

    words = 1
    """In a line."""

    @abstractmethod
    def read(self, line: Index) -> Steps: ...

    def starts(self) -> list[Value] | None:
        """Minus what a flipped A adds to each vector of accumulators, if that is known."""
        return None


class _StagedSliver(Sliver):
    """Its line -1 has the `starts`."""

    def __init__(self, view: View, offsets: range, side: int) -> None:
        self.view, self._offsets, self._side = view, offsets, side

    def read(self, line: Index) -> Steps:
        yield [self.vectors(line + each) for each in range(self._side)]

    def vectors(self, line: Index) -> list[Value]:
        return [self.view.read(line, offset, self._offsets.step) for offset in self._offsets]

    def write(self, first: Index, lines: Sequence[Sequence[Value]]) -> None:
        for line, vectors in enumerate(lines):
            for offset, vector in zip(self._offsets, vectors, strict=True):
                self.view.write(first + line, offset, vector)

    def starts(self) -> list[Value]:
        return self.vectors(-1)


class _SliverInPanels(Sliver):
    def __init__(self, vectors: list[Input], arithmetic: Arithmetic) -> None:
        self._vectors, self._arithmetic = vectors, arithmetic
        self.words = word_length(vectors[0].format.dtype) // arithmetic.group

    def read(self, line: Index) -> Steps:
        for lines in zip(*(self._words(line + each) for each in range(self._arithmetic.side)), strict=True):
            yield self._arithmetic.squares(self._vectors[0].w, lines)

    def _words(self, line: Index) -> Iterator[Sequence[Value]]:
        lanes, group = self._arithmetic.lanes, self._arithmetic.group
        return zip(*(read_line(each, line, lanes, group) for each in self._vectors), strict=True)


class InPlaceB:
    def __init__(self, gemm: Gemm, arithmetic: Arithmetic, vectors: int) -> None:
        self.gemm, self.arithmetic, signature = gemm, arithmetic, gemm.signature
        self.width = vectors * arithmetic.lanes // signature.products
        """A sliver has this many columns of each product, side by side."""
        self.line_words = word_length(signature.b[0].dtype) // arithmetic.group if signature.in_panels else 1

    def prepare(self, work: WorkTile, depth: Value, slivers: Value) -> None:
        """Makes a block ready to be read."""

    def sliver(self, work: WorkTile, number: Value) -> Sliver:
        lanes, run, first = self.arithmetic.lanes, gcd(self.width, PANEL_ROWS), work.column + number * self.width
        runs = [(b, b.lines(work.k_start, first + at)) for b in self._panels(work) for at in range(0, self.width, run)]
        vectors = [lines.at(0, at * b.word_length) for b, lines in runs for at in range(0, run, lanes)]
        return _SliverInPanels(vectors, self.arithmetic)

    def memory(self, work: WorkTile, depth: Value, columns: Value) -> list[Block]:
        """What a block takes of each B, for prefetching."""
        if self.gemm.signature.in_panels:
            shape = ceil_div(columns, PANEL_ROWS), depth * PANEL_ROWS
            return [Block(b.runs(work.k_start, work.column), shape) for b in self._panels(work)]
        return [Block(b.at(work.k_start, work.column), (depth, columns)) for b in self.gemm.bs(work.batch)]

    def _panels(self, work: WorkTile) -> list[Panels]:
        return [Panels.open(self.gemm, b, work.batch, self.arithmetic.compute[1]) for b in self.gemm.signature.b]


class StagedB(InPlaceB):
    def __init__(self, gemm: Gemm, arithmetic: Arithmetic, vectors: int, block_depth: Value) -> None:
        super().__init__(gemm, arithmetic, vectors)
        w, word = gemm.w, arithmetic.word
        self._offsets = range(0, vectors * arithmetic.lanes, arithmetic.lanes)
        # The extra line also keeps slivers from falling into the same cache sets.
        self._pitch = w.let("sliver_pitch", (block_depth + 1) * self._offsets.stop)
        self._buffer = w.shared("packed_b", word, BLOCK_BYTES // word.size * (LINE_GRAIN + 1) // LINE_GRAIN)

    def sliver(self, work: WorkTile, number: Value) -> _StagedSliver:
        view = View(self.gemm.w, self._buffer, (self._offsets.stop, 1), number * self._pitch).at(1, 0)
        return _StagedSliver(view, self._offsets, self.arithmetic.side)

    def prepare(self, work: WorkTile, depth: Value, slivers: Value) -> None:
        self.gemm.w.comment("Pack this block of B as slivers, each one microkernel wide.")
        (self._decode_panels if self.gemm.signature.in_panels else self._pack)(work, depth, slivers)
        if self.arithmetic.flips_a:
            self._find_starts(work, depth, slivers)

    def _pack(self, work: WorkTile, depth: Value, slivers: Value) -> None:
        w, width, side = self.gemm.w, self.width, self.arithmetic.side
        for product, b in enumerate(self.arithmetic.bs(self.gemm, work.batch)):

            def place(row: Value, column: Value, start: int = product * width) -> View:
                return self.sliver(work, column // width).view.at(row, start + column % width)

            pack(b.at_element(work.k_start, work.column), place, (depth, slivers * width), self.arithmetic.lanes, width)
        if side > 1:
            w.comment("Turn each pair of lines into the squares that the instruction takes.")
            with w.loop("sliver", 0, slivers) as number, w.loop("line", 0, depth, side) as line:
                sliver = self.sliver(work, number)
                sliver.write(line, self.arithmetic.squares(w, next(sliver.read(line))))

    def _decode_panels(self, work: WorkTile, depth: Value, slivers: Value) -> None:
        w = self.gemm.w
        with w.loop("sliver", 0, slivers) as number:
            source, copy = super().sliver(work, number), self.sliver(work, number)
            with w.loop("line", 0, depth // source.words, self.arithmetic.side) as line:
                for word, vectors in enumerate(source.read(line)):
                    copy.write(line * source.words + word, vectors)

    def _find_starts(self, work: WorkTile, depth: Value, slivers: Value) -> None:
        w, arithmetic = self.gemm.w, self.arithmetic
        w.comment("A is packed with its top bits flipped. Accumulators start from minus what that adds.")
        with w.loop("sliver", 0, slivers) as number:
            sliver = self.sliver(work, number)
            excesses = [w.variable("excess", arithmetic.zeros()) for _ in self._offsets]
            with w.loop("p", 0, depth) as p:
                for excess, vector in zip(excesses, sliver.vectors(p), strict=True):
                    arithmetic.add_product(w, excess, arithmetic.zeros_of_a(), vector)
            sliver.write(-1, [[-excess for excess in excesses]])
