"""The threads that share a tile: which of its elements each holds, and how they multiply them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import NamedTuple, TypeAlias

from tilewright.compiler.ir.types import DType, as_dtype
from tilewright.compiler.isa.matrix import Fragment
from tilewright.compiler.isa.table import instructions
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, position
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.shuffle import shuffle_xor
from tilewright.compiler.writer.values import Index, Value, constant, join
from tilewright.gemm.operand import Axis
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.reduction.state import Cell
from tilewright.schedules.tile_scheduler import WorkTile

Elements: TypeAlias = dict[tuple[int, int], Value]
"""A thread's scalars of a matrix, by their offsets along two axes."""


@dataclass(frozen=True, kw_only=True)
class Tiling:
    tile_m: int
    tile_n: int
    tile_k: int
    """A team's tile, and its step along K."""
    instruction: str = ""
    """With one, the team is a warp."""
    threads_k: int = 1
    """Without, the team is this many threads, which split K."""
    threads: int = 128
    """Of a block."""

    def team(self, signature: Signature, target: GpuTarget) -> Team:
        return (MatrixTeam if self.instruction else ScalarTeam)(self, signature, target)


class Share(NamedTuple):
    """A thread's elements along one axis: runs of neighbours, with the other lanes' runs between them."""

    starts: tuple[int, ...]
    run: int
    lanes: int = 1

    @staticmethod
    def of(count: int, vector: int, lanes: int = 1) -> Share:
        run = gcd(count, vector)
        return Share(tuple(range(0, count * lanes, run * lanes)), run, lanes)

    @property
    def offsets(self) -> list[int]:
        return [start + each for start in self.starts for each in range(self.run)]


class Origin(NamedTuple):
    """Where a thread's share of an axis starts."""

    first: Index
    spread: Index = 1
    """How much further apart its runs lie than their offsets say."""

    def distance(self, share: Share, offset: int) -> Index:
        return (offset - offset % share.run) * self.spread + offset % share.run


def widest_vector(signature: Signature, axis: Axis) -> int:
    """Of the matrices that are contiguous along the axis."""
    matrices = (each for each in signature.a + signature.b + signature.outputs if each.contiguous_axis is not None)
    return max((each.vector for each in matrices if each.role.axes[each.contiguous_axis or 0] == axis), default=1)


class Team(ABC):
    size: int
    compute: DType
    cell: Cell
    shares: dict[Axis, Share]
    """Of A and B."""
    stored: dict[Axis, Share]
    """Of the results."""

    @abstractmethod
    def start(self, gemm: Gemm, work: WorkTile, lane: Value) -> dict[Axis, Origin]:
        """Zeroes the accumulators, and says where the thread reads."""

    @abstractmethod
    def multiply(self, a: Elements, bs: list[Elements]) -> None:
        """One step. The axes are [M or N, K]."""

    @abstractmethod
    def finish(self) -> tuple[Origin, Origin, list[Elements]]:
        """The thread's first row and column of the result, and its elements of each product."""


class ScalarTeam(Team):
    """Multiply-adds. A matrix's tiles are interleaved, so that neighbouring threads read neighbours in memory."""

    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.size, self.compute = tiling.threads_k, accumulator_type(signature.acc)
        self.cell = Cell(tiling.tile_m, tiling.tile_n)
        self.shares = {
            "m": Share.of(tiling.tile_m, widest_vector(signature, "m")),
            "n": Share.of(tiling.tile_n, widest_vector(signature, "n")),
            "k": Share.of(tiling.tile_k // self.size, widest_vector(signature, "k"), self.size),
        }
        self.stored = {axis: self.shares[axis] for axis in ("m", "n")}

    def start(self, gemm: Gemm, work: WorkTile, lane: Value) -> dict[Axis, Origin]:
        self.w = w = gemm.w

        def origin(name: str, first: Value, extent: Value, share: Share) -> Origin:
            if gemm.signature.reduced or len(share.starts) == 1:  # A reduction's cell must be in one piece.
                return Origin(first)
            length = len(share.offsets)
            return Origin(w.let(name, first // length * share.run), w.let("spread", ceil_div(extent, length)))

        self.rows = origin("own_row", work.row, gemm.m, self.shares["m"])
        self.columns = origin("own_column", work.column, gemm.n, self.shares["n"])
        places = list(product(self.shares["m"].offsets, self.shares["n"].offsets))
        self.totals = [{at: w.variable("acc", constant(0, gemm.acc)) for at in places} for _ in gemm.signature.b]
        return {"m": self.rows, "n": self.columns, "k": Origin(lane * self.shares["k"].run)}

    def multiply(self, a: Elements, bs: list[Elements]) -> None:
        for k, (totals, b) in product(self.shares["k"].offsets, zip(self.totals, bs, strict=True)):
            for (row, column), total in totals.items():
                self.w.assign(total, self.w.multiply_add(a[row, k], b[column, k], total))

    def finish(self) -> tuple[Origin, Origin, list[Elements]]:
        w = self.w
        if self.size > 1:
            w.comment("Add up the splits of K, in a fixed order.")
        for bit, totals in product(range(self.size.bit_length() - 1), self.totals):
            for total in totals.values():
                w.assign(total, total + shuffle_xor(w, total, 1 << bit))
        return self.rows, self.columns, self.totals


class MatrixTeam(Team):
    """A warp's matrix instructions. Any order of K will do, and any order of lines that the results follow.

    So a lane takes neighbours in memory, which it can move as vectors, and gives each to another instruction.
    """

    def __init__(self, tiling: Tiling, signature: Signature, target: GpuTarget) -> None:
        self.instruction = instruction = instructions(target.matrix_cores)[tiling.instruction]
        self.size, self.compute = instruction.lanes, as_dtype(instruction.dtype, "dtype")
        self.a, self.b, self.d = (instruction.fragments[name] for name in "abd")
        self.b = self.b.transposed
        self.cell = Cell(tiling.tile_m, tiling.tile_n, self.d.tile_layout.threads)
        counts = tiling.tile_m // instruction.m, tiling.tile_n // instruction.n
        self.row_run = gcd(counts[ROWS], widest_vector(signature, "m"))
        self.run = gcd(counts[COLUMNS], widest_vector(signature, "n"))
        self.tops = Share.of(counts[ROWS], self.row_run, instruction.m).offsets
        self.lefts = Share.of(counts[COLUMNS], self.run, instruction.n).offsets
        """Where each instruction's first line goes. Its next is a run further on."""

        self.slot_ks = sorted({k for _, k in _slots(self.a)})
        k_lanes = instruction.k // len(self.slot_ks)
        self.shares = {
            "m": _lines(self.a, self.tops, self.row_run),
            "n": _lines(self.b, self.lefts, self.run),
            "k": Share.of(tiling.tile_k // k_lanes, widest_vector(signature, "k"), k_lanes),
        }
        across = self.d.tile_layout.run
        columns = Share.of(counts[COLUMNS] * across, self.run * across, instruction.n // across)
        self.stored = {"m": _lines(self.d, self.tops, self.row_run), "n": columns}

    def start(self, gemm: Gemm, work: WorkTile, lane: Value) -> dict[Axis, Origin]:
        self.w, self.work, self.lane = gemm.w, work, lane
        zeros, places = constant(0, *self.d.registers), list(product(self.tops, self.lefts))
        self.totals = [{at: self.w.variable("acc", zeros) for at in places} for _ in gemm.signature.b]
        row, column = (position(each.lanes, lane)[ROWS] for each in (self.a, self.b))
        k_run = self.shares["k"].run
        along_k = tuple(Digit(axis, size, k_run if step else 0) for axis, size, step in self.a.lanes)
        return {
            "m": Origin(work.row + row * self.row_run),
            "n": Origin(work.column + column * self.run),
            "k": Origin(position(along_k, lane)[COLUMNS]),
        }

    def multiply(self, a: Elements, bs: list[Elements]) -> None:
        w, ks, depth = self.w, self.shares["k"].offsets, len(self.slot_ks)

        def fragment(elements: Elements, layout: Fragment, first: int, run: int, step: int) -> Value:
            slots = (elements[first + line * run, ks[step + self.slot_ks.index(k)]] for line, k in _slots(layout))
            return w.let("fragment", pack_words(join(list(slots))))

        for step in range(0, len(ks), depth):
            lefts = {top: fragment(a, self.a, top, self.row_run, step) for top in self.tops}
            for totals, b in zip(self.totals, bs, strict=True):
                rights = {left: fragment(b, self.b, left, self.run, step) for left in self.lefts}
                for (top, left), total in totals.items():
                    w.call(self.instruction.in_place, total, lefts[top], rights[left])

    def finish(self) -> tuple[Origin, Origin, list[Elements]]:
        row, column = position(self.d.lanes, self.lane)
        results = [
            {
                (top + down * self.row_run, left + across * self.run): total[slot]
                for (top, left), total in totals.items()
                for slot, (down, across) in enumerate(_slots(self.d))
            }
            for totals in self.totals
        ]
        return Origin(self.work.row + row * self.row_run), Origin(self.work.column + column * self.run), results


def _slots(fragment: Fragment) -> list[tuple[int, int]]:
    return [position(fragment.slots, slot) for slot in range(fragment.size)]


def _lines(fragment: Fragment, firsts: list[int], run: int) -> Share:
    starts = {first + line * run for first in firsts[::run] for line, _ in _slots(fragment)}
    return Share(tuple(sorted(starts)), run, prod(size for axis, size, _ in fragment.lanes if axis == ROWS))
