"""Where the elements of a matrix are: in memory, and in the registers of a tile's threads."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

ROWS, COLUMNS = 0, 1


def span(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[int, int]:
    """The bytes that a strided array of `size`-byte elements reaches, as offsets from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(extent - 1) * stride * size for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + size


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for extent in reversed(shape):
        strides.append(stride)
        stride *= max(extent, 1)
    return tuple(strides[::-1])


class Digit(NamedTuple):
    """One digit of a mixed-radix number: each of its `size` values moves `step` along `axis`."""

    axis: int
    size: int
    step: int


def _merged(digits: tuple[Digit, ...]) -> list[Digit]:
    """A digit that goes on where the one before ends needs no division of its own."""
    merged: list[Digit] = []
    for digit in (each for each in digits if each.size > 1):
        if merged and (merged[-1].axis, merged[-1].size * merged[-1].step) == (digit.axis, digit.step):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * digit.size)
        else:
            merged.append(digit)
    return merged


def position(digits: tuple[Digit, ...], number: Any) -> tuple[Any, Any]:
    """The row and column that `number` stands for."""
    place: list[Any] = [0, 0]
    weight, total = 1, prod(digit.size for digit in digits)
    for axis, size, step in digits if isinstance(number, int) else _merged(digits):
        if size > 1:
            value = number // weight
            weight *= size
            place[axis] += (value % size if weight < total else value) * step
    return place[ROWS], place[COLUMNS]


@dataclass(frozen=True)
class Layout:
    """An element's position is the sum of a thread's part and a register's part.

    Both numbers are read as digits, least significant first. Each register is a vector of `run`
    neighbours in a row.
    """

    threads: tuple[Digit, ...]
    registers: tuple[Digit, ...]
    run: int = 1

    def __post_init__(self) -> None:
        for axis in (ROWS, COLUMNS):
            covered = self.run if axis == COLUMNS else 1
            digits = [each for each in self.threads + self.registers if each.axis == axis and each.size > 1]
            for digit in sorted(digits, key=lambda each: each.step):
                if digit.step != covered:
                    raise ValueError(f"{self} leaves a gap, or holds an element twice, at {digit}")
                covered *= digit.size

    @staticmethod
    def spread(shape: tuple[int, int], threads: tuple[int, int], run: int, row_run: int = 1) -> Layout:
        """A grid of threads, each holding `row_run`×`run` patches, repeated until it covers `shape`."""
        height, width = threads[ROWS] * row_run, threads[COLUMNS] * run
        if shape[ROWS] % height or shape[COLUMNS] % width:
            raise ValueError(f"a {shape[ROWS]}×{shape[COLUMNS]} tile is no multiple of {height}×{width}")
        return Layout(
            (Digit(COLUMNS, threads[COLUMNS], run), Digit(ROWS, threads[ROWS], row_run)),
            (
                Digit(COLUMNS, shape[COLUMNS] // width, width),
                Digit(ROWS, row_run, 1),
                Digit(ROWS, shape[ROWS] // height, height),
            ),
            run,
        )

    @cached_property
    def shape(self) -> tuple[int, int]:
        digits = self.threads + self.registers
        rows, columns = (prod(each.size for each in digits if each.axis == axis) for axis in (ROWS, COLUMNS))
        return rows, columns * self.run

    @cached_property
    def offsets(self) -> tuple[tuple[int, int], ...]:
        """Where each register starts, from its thread's origin."""
        count = prod(digit.size for digit in self.registers)
        return tuple(position(self.registers, register) for register in range(count))

    @property
    def num_threads(self) -> int:
        return prod(digit.size for digit in self.threads)

    def threads_along(self, axis: int) -> list[tuple[int, int]]:
        """For each digit that moves along it: how far apart those threads' numbers are, and how many there are."""
        sizes = [digit.size for digit in self.threads]
        return [(prod(sizes[:place]), digit.size) for place, digit in enumerate(self.threads) if digit.axis == axis]

    def collapsed(self, axes: Container[int]) -> Layout:
        """Of what is left when those axes are reduced. It gives the registers, but no longer the threads' origins."""
        threads, registers = (tuple(x for x in each if x.axis not in axes) for each in (self.threads, self.registers))
        return Layout(threads, registers, 1 if COLUMNS in axes else self.run)

    def origin(self, thread: Any) -> tuple[Any, Any]:
        """A thread's first row and column. `thread` may be an int, an array or a kernel's value."""
        return position(self.threads, thread)

    def origin_from(self, other: Layout, thread: Any) -> tuple[Any, Any]:
        """How far a thread's origin here lies from its origin in `other`."""
        (row, column), (other_row, other_column) = self.origin(thread), other.origin(thread)
        return row - other_row, column - other_column
