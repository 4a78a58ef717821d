"""The general kernel's innermost loop: a strip of A times a sliver of B, in vector registers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Value, maximum, select
from tilewright.schedules.cpu.arithmetic import Accumulators, Arithmetic
from tilewright.schedules.cpu.packed_b import Sliver
from tilewright.schedules.cpu.sweep import Sweep

PASS_WORDS = 4
"""Of K, between two turns of the sweeps."""


class Legs(NamedTuple):
    """How the loop over K is cut. The last leg also takes what the others leave."""

    number: Value
    words: Value

    @staticmethod
    def of(w: KernelWriter, depth: Value, wanted: Value) -> "Legs":
        words = w.let("leg_words", maximum(depth // (wanted * PASS_WORDS), 1) * PASS_WORDS)
        return Legs(w.let("legs", depth // words), words)


class Microkernel:
    """Making one starts its accumulators. Multiply by `swept` or by `streamed`, and then take the `sums`."""

    def __init__(self, arithmetic: Arithmetic, rows: int, vectors: int, a: View, b: Sliver, depth: Value) -> None:
        self.w, self.arithmetic, self.a, self.b = a.w, arithmetic, a, b
        w, zeros, lanes = a.w, [arithmetic.zeros()] * vectors, arithmetic.lanes
        self._lines, self._excesses = w.let("lines", depth // b.words), []
        if (starts := b.starts() if arithmetic.flips_a else zeros) is None:
            w.comment("A is packed with its top bits flipped. One more row of accumulators sums what that adds.")
            starts, self._excesses = zeros, [w.variable("excess", each) for each in zeros]
        self._sums = {(row, at * lanes): w.variable("acc", starts[at]) for row in range(rows) for at in range(vectors)}

    def swept(self, legs: Legs, sweeps: Sequence[Sweep], unroll: int, begin: Callable[[Value], None]) -> Accumulators:
        """`unroll` is in words of K. `begin` is told the number of each leg."""
        w, words, side = self.w, self.b.words, self.arithmetic.side
        lines = PASS_WORDS // words
        whole = w.let("whole_lines", self._lines // lines * lines)
        with w.loop("leg", 0, legs.number) as leg:
            begin(leg)
            for sweep in sweeps:
                sweep.begin_leg()
            first = w.let("first_line", leg * legs.words // words)
            end = w.let("end_line", select(leg + 1 < legs.number, first + legs.words // words, whole))
            with w.loop("line", first, end, lines) as line:
                with w.loop("own", 0, lines, side, unroll=1 if words > 1 else max(1, unroll // side)) as own:
                    self._multiply(line + own)
                for sweep in sweeps:
                    sweep.ask(PASS_WORDS)
        return self._finish(whole)

    def streamed(self, streams: int) -> Accumulators:
        w, side = self.w, self.arithmetic.side
        w.comment("The processor fetches B unasked, and faster from several places at once.")
        each = w.let("stream_lines", self._lines // (streams * side) * side)
        with w.loop("line", 0, each, side) as line:
            for stream in range(streams):
                self._multiply(line + stream * each)
        return self._finish(each * streams)

    def _finish(self, done: Value) -> Accumulators:
        w, arithmetic = self.w, self.arithmetic
        with w.loop("line", done, self._lines, arithmetic.side) as line:
            self._multiply(line)
        arithmetic.restore_rows(w, self._sums)
        for (_, column), total in self._sums.items() if self._excesses else ():
            w.assign(total, total - self._excesses[column // arithmetic.lanes])
        return self._sums

    def _multiply(self, line: Value) -> None:
        w, arithmetic = self.w, self.arithmetic
        for word, rights in enumerate(self.b.read(line)):
            arithmetic.add_products(w, self._sums, self.a.at(0, line * self.b.words + word), rights)
            for excess, right in zip(self._excesses, rights[0], strict=False):
                arithmetic.add_product(w, excess, arithmetic.zeros_of_a(), right)
