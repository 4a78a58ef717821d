"""Prefetches a block that will be needed later, evenly, from inside a microkernel's loop.

A core can wait for only a dozen or so lines at once. Asked for in a burst they stall it; spread out, they are free. So
is asking for a line twice. The loop therefore has no branch: it just moves a pointer along, at whatever pace is needed.
It is cut into legs, each of which stays within one of the block's contiguous runs.
"""

from typing import NamedTuple

from tilewright.compiler.ir.types import I64
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, maximum, minimum, select

_FRACTION_BITS = 8
"""A pace may be less than an element."""


class Block(NamedTuple):
    """So much of a view, or as much of that as lies inside it."""

    view: View
    shape: tuple[Index, Index]

    def legs_needed(self, calls: Value) -> Index:
        """In each of so many calls of the microkernel, for every run to get one."""
        axis = next((axis for axis in (ROWS, COLUMNS) if self.view.is_contiguous(1 - axis)), None)
        return constant(1, calls.dtype) if axis is None else ceil_div(self.shape[axis], maximum(calls, 1))


class Sweep:
    def __init__(self, block: Block, legs: Value, leg_words: Value, spacing: int) -> None:
        """So many legs, of so many words of K each, cover the block. It asks for a line every `spacing` words."""
        view, shape = block if block.view.is_contiguous(COLUMNS) else (block.view.transposed, block.shape[::-1])
        w, name, self._view = view.w, view.buffer.name, view
        runs, length = (minimum(x, x if edge is None else edge) for x, edge in zip(shape, view.extents, strict=True))
        self._length, self._last_run = w.let(f"{name}_run", maximum(length, 0)), w.let(f"{name}_last_run", runs - 1)
        self._leg = w.let(f"{name}_leg", ceil_div(self._length, maximum(legs // maximum(runs, 1), 1)))
        # The last hint lands on the leg's end, which may be in one more line than its length suggests.
        pace = (maximum(self._leg - 1, 0) << _FRACTION_BITS) // maximum(leg_words - spacing, 1)
        self._pace, self._spacing = w.let(f"{name}_pace", pace), spacing
        self._gap = w.let(f"{name}_gap", self._pace * spacing >> _FRACTION_BITS)
        self._run, self._place = (w.variable(f"{name}_{each}_ahead", constant(0, I64)) for each in ("run", "place"))

    def begin_leg(self) -> None:
        w, run, place = self._view.w, self._run, self._place
        self._next = w.variable("ahead", (self._view.index(run, place) + constant(0, I64)) << _FRACTION_BITS)
        ends = w.let("run_ends", place + self._leg >= self._length)
        w.assign(run, select(ends, minimum(run + 1, self._last_run), run))
        w.assign(place, select(ends, 0, place + self._leg))

    def ask(self, words: int) -> None:
        """For a pass through the loop that takes so many words of K."""
        if (view := self._view).is_contiguous(COLUMNS):
            w, memory = view.w, View(view.w, view.buffer, (0, 1))
            # The branch also keeps hints out of the multiply-adds' basic block, where they make LLVM spill.
            with w.when(self._pace > 0):
                first = w.let("first_ahead", self._next >> _FRACTION_BITS)
                for hint in range(ceil_div(words, self._spacing)):
                    memory.prefetch(0, first + hint * self._gap)
                w.assign(self._next, self._next + words * self._pace)
