"""A reduction inside the product's kernel: from a thread's results to a slot of partial states."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from math import prod

from tilewright.compiler.ir.types import BOOL, I32, I64
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.shuffle import shuffle_xor
from tilewright.compiler.writer.tiles import Tile, any_lane
from tilewright.compiler.writer.values import Index, Value, constant, counting, minimum, select
from tilewright.schedules.place import Place, as_type
from tilewright.schedules.reduction.reducers import (
    Element,
    Ranking,
    State,
    across_lanes,
    assign,
    beats,
    either,
    inserted,
    variables,
)
from tilewright.schedules.reduction.state import CPU_CHAIN, Cell, Reduction, StateView

_WORTH_A_BRANCH = 16
"""So many elements are masked only if an edge cuts them. Fewer are masked always."""
_NOWHERE = I32.limits[1]


class Partial(ABC):
    """Gathers tiles that lie in one cell, at constant distances from `place`, and then commits them to its slots.

    A GPU's elements are scalars. A CPU's are vectors along a row: of positions if the columns are reduced, and
    otherwise of lines.
    """

    def __init__(self, reduction: Reduction, place: Place, cell: Cell) -> None:
        self.reduction, self.reducer, self.place, self.cell = reduction, reduction.reducer, place, cell
        self.w, self.axis = place.gemm.w, reduction.reduced.own_axis
        self.on_cpu = isinstance(self.w.target, CpuTarget)

    @staticmethod
    def start(reduction: Reduction, place: Place, cell: Cell) -> Partial:
        assert not place.is_transposed
        return (TopK if reduction.is_top_k else Total)(reduction, place, cell)

    @abstractmethod
    def add(self, place: Place, tile: Tile) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    def _lines(self, place: Place, tile: Tile) -> dict[int, list[Element]]:
        """By each line's distance from `place`. Elements past the edge are neutral."""
        w, found = self.w, []
        for row, column, register in tile.items():
            parts = [register] if self.on_cpu else [register[lane] for lane in range(register.lanes)]
            found += [((row, column + lane), part) for lane, part in enumerate(parts)]
        positions, values = [at[self.axis] for at, _ in found], [value for _, value in found]
        if (remaining := self._remaining(place)) is not None:
            branches = not self.on_cpu and len(values) >= _WORTH_A_BRANCH
            values = [w.variable("element", value) for value in values]
            with w.when(remaining <= max(positions)) if branches else nullcontext():
                for position, value in zip(positions, values, strict=True):
                    is_inside = self._spread(constant(position, I32, value.lanes)) < remaining
                    w.assign(value, select(is_inside, value, self.reducer.neutral))
        lines = defaultdict(list)
        for (at, _), value in sorted(zip(found, values, strict=True), key=lambda each: each[0][0]):
            lines[at[1 - self.axis]].append((at[self.axis], value))
        return lines

    def _remaining(self, place: Place) -> Value | None:
        """In 32 bits, as positions are."""
        remaining = place.remaining(self.axis)
        if remaining is None or remaining.dtype is not I64:
            return remaining
        return self.w.let("remaining", minimum(remaining, _NOWHERE).cast(I32))

    def _spread(self, position: Value) -> Value:
        """From that of a vector to that of each lane."""
        is_along_lanes = self.axis == COLUMNS and position.lanes > 1
        return position + counting(0, position.lanes, I32) if is_along_lanes else position

    def _index(self, place: Place, line: int, position: Value) -> Value:
        """Padding gets the last index of all, so that it loses every tie."""
        distances = (line, position) if self.axis == COLUMNS else (position, line)
        index, remaining = place.index_value(f"index{self.reduction.number}", *distances), self._remaining(place)
        index = index.splat(position.lanes)
        if remaining is not None:
            index = select(position < remaining, index, index.dtype.limits[1])
        return self.w.let("index", index)

    def _slots(self, own: Index = 0) -> tuple[StateView, Value | None]:
        """This cell's slot, or the thread's `own` among them; and whether the cell is inside the product."""
        w, place, axis = self.w, self.place, self.axis
        length: Index = w.scalar(("cell_rows", "cell_columns")[axis], I64) if self.on_cpu else self.cell.length(axis)
        cell = w.let("cell", as_type(place.origin[axis], place.extent(axis).dtype) // length)
        slots, ranks = self.cell.slots_and_ranks(self.reduction, self.on_cpu)
        view = StateView.open(w, self.reduction, "partial", place.batch, self._line_extent(), writable=True)
        is_inside = None if self.on_cpu else w.let("is_inside", cell * length < place.extent(axis))
        slot = cell * slots + own
        if self.on_cpu and self.reduction.rounds:
            slot += place.origin[axis] // CPU_CHAIN
        return view.at(slot * ranks, place.origin[1 - axis]), is_inside

    def _line_extent(self) -> Value | None:
        return None if 1 - self.axis in self.place.unchecked else self.place.extent(1 - self.axis)

    def _thread_bits(self) -> Iterator[int]:
        """Those of `thread_id` in which the threads along a line differ."""
        for number, digit in enumerate(self.cell.threads):
            weight = prod(each.size for each in self.cell.threads[:number])
            if digit.axis == self.axis:
                yield from (weight << bit for bit in range(digit.size.bit_length() - 1))


class Total(Partial):
    """Any reduction whose state has a fixed size. Each tile joins the states as it comes."""

    def __init__(self, reduction: Reduction, place: Place, cell: Cell) -> None:
        super().__init__(reduction, place, cell)
        self.states: dict[Index, State] = {}
        """By each line's distance from the origin."""
        self.is_carried = False

    def carry(self, lanes: int) -> None:
        """Keeps one line's state in variables, so that tiles may be added in a loop."""
        self.states[0], self.is_carried = variables(self.w, "state", self.reducer.identity(lanes)), True

    def add(self, place: Place, tile: Tile) -> None:
        w, reducer = self.w, self.reducer
        for own, elements in self._lines(place, tile).items():
            line = place.moved[1 - self.axis] + own
            state = reducer.of(w, elements, lambda position: self._index(place, own, self._spread(position)))  # noqa: B023
            if self.is_carried:
                assign(w, self.states[line], reducer.combine(w, self.states[line], state))
            else:
                self.states[line] = reducer.combine(w, self.states[line], state) if line in self.states else state

    def commit(self) -> None:
        if self.on_cpu:
            self._update_slots()
        else:
            self._shuffle_and_store()

    def _update_slots(self) -> None:
        combine, (slots, _) = partial(self.reducer.combine, self.w), self._slots()
        for line, state in self.states.items():
            total = across_lanes(combine, state) if self.axis == COLUMNS else state
            slot = slots.at(0, line)
            slot.write(0, combine(slot.read(0, total[0].lanes), total))

    def _shuffle_and_store(self) -> None:
        """Each step halves a thread's lines: it sends half to its partner, and so needs half the shuffles."""
        w, lines, stores = self.w, list(self.states.items()), constant(1, BOOL)
        w.comment("Reduce across lanes, and store the partial states.")
        for bit in self._thread_bits():
            is_upper = w.let("is_upper", (w.thread_id & bit).differs(0))
            if len(lines) % 2:
                stores &= ~is_upper
                lines = [(line, self._exchange(state, state, bit)) for line, state in lines]
                continue
            pairs, lines = zip(lines[::2], lines[1::2], strict=True), []
            for (low_line, low), (high_line, high) in pairs:
                kept_line = w.let("line", select(is_upper, as_type(high_line, I32), low_line))
                kept, sent = either(w, is_upper, high, low), either(w, is_upper, low, high)
                lines.append((kept_line, self._exchange(kept, sent, bit)))
        slots, is_inside = self._slots()
        assert is_inside is not None
        with w.when(stores & is_inside):
            for line, state in lines:
                slots.at(0, line).write(0, state)

    def _exchange(self, kept: State, sent: State, bit: int) -> State:
        return self.reducer.combine(self.w, kept, tuple(shuffle_xor(self.w, each, bit) for each in sent))


class TopK(Partial):
    """Most tiles hold nothing that beats the k-th best of the earlier pieces, and then cost only a maximum.

    The others give up their elements best first, each by one more pass over the registers.
    """

    reducer: Ranking

    def __init__(self, reduction: Reduction, place: Place, cell: Cell) -> None:
        super().__init__(reduction, place, cell)
        self.lines: dict[int, list[Element]] = defaultdict(list)
        self.ranks = cell.slots_and_ranks(reduction, self.on_cpu)[1]

    def add(self, place: Place, tile: Tile) -> None:
        along, across = place.moved[self.axis], place.moved[1 - self.axis]
        assert isinstance(along, int) and isinstance(across, int)
        for line, elements in self._lines(place, tile).items():
            self.lines[across + line] += [(along + position, value) for position, value in elements]

    def commit(self) -> None:
        w, place, k = self.w, self.place, self.reduction.reduced.ranks
        bits = [(w.thread_id & bit).differs(0).cast(I32) << number for number, bit in enumerate(self._thread_bits())]
        slots, is_inside = self._slots(sum(bits))
        running = StateView.open(w, self.reduction, "running", place.batch, self._line_extent(), writable=False)
        follows = w.scalar(f"follows{self.reduction.number}", I32)
        floors = running.fields[0].at(k - 1, place.origin[1 - self.axis])
        floors = replace(floors, extents=(follows, floors.extents[COLUMNS]))  # The first piece has none to read.
        is_first = w.let("is_first", follows.equals(0))
        w.comment("Keep the elements that beat the k-th best so far.")
        with nullcontext() if is_inside is None else w.when(is_inside):
            line_floors = {line: floors.read(0, line, self._line_lanes(each)) for line, each in self.lines.items()}
            for line, elements in self.lines.items():
                in_order = sorted(elements, key=lambda each: each[0])
                self._select(line, in_order, slots.at(0, line), line_floors[line], is_first)

    def _line_lanes(self, elements: list[Element]) -> int:
        return elements[0][1].lanes if self.axis == ROWS else 1

    def _select(self, line: int, elements: list[Element], slot: StateView, floor: Value, is_first: Value) -> None:
        """A GPU's slot ends at its first empty entry. A CPU's is whole, and earlier tiles may have filled it."""
        w, reducer, lanes = self.w, self.reducer, self._line_lanes(elements)

        def qualifies(key: Value) -> Value:
            passes = (key > floor) | is_first
            return passes & (key >= slot.fields[0].read(self.ranks - 1, 0, lanes)) if self.on_cpu else passes

        has_more = w.variable("has_more", any_lane(w, qualifies(reducer.key(w, reducer.peak(w, elements)))))
        with w.when(has_more):
            keys = [(position, reducer.key(w, value)) for position, value in elements]
            unbeatable = constant(reducer.key_type.limits[1], reducer.key_type, lanes), constant(-1, I32, lanes)
            previous = variables(w, "previous", unbeatable)
            with w.loop("rank", 0, self.ranks) as rank, w.when(has_more):
                key, position = self._next_best(keys, previous)
                assign(w, previous, (key, position))
                index, empty = self._index(self.place, line, position), reducer.identity(lanes)
                is_kept = qualifies(key) & position.differs(_NOWHERE) & index.differs(empty[1])
                if self.on_cpu:
                    is_kept &= beats((key, index), slot.read(self.ranks - 1, lanes))
                is_kept = w.let("is_kept", is_kept)
                entry = either(w, is_kept, (key, index), empty)
                w.assign(has_more, any_lane(w, is_kept))
                if self.on_cpu:
                    with w.when(has_more):
                        self._insert(slot, entry)
                else:
                    slot.write(rank, entry)
        if not self.on_cpu:
            with w.otherwise():
                slot.write(0, reducer.identity(lanes))

    def _next_best(self, keys: list[Element], previous: State) -> State:
        """The key and position that come after `previous`. Going backwards gives a tie to the first."""
        w, lanes = self.w, keys[0][1].lanes
        best: State = self.reducer.identity(lanes)[0], constant(_NOWHERE, I32, lanes)
        for position, key in reversed(keys):
            own = key, self._spread(constant(position, I32, lanes))
            best = either(w, w.let("is_next", beats(previous, own) & (key >= best[0])), own, best)
        return across_lanes(partial(self.reducer.combine, w), best) if self.axis == COLUMNS else best

    def _insert(self, slot: StateView, entry: State) -> None:
        ranked = [slot.read(rank, entry[0].lanes) for rank in range(self.ranks)]
        for rank, each in enumerate(inserted(self.w, ranked, entry)):
            slot.write(rank, each)
