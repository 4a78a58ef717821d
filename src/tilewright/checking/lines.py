"""Walks a product along the lines that some results reduce. It holds a block, and the summaries of a band of lines."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.api.rules import Resolved
from tilewright.checking.blocks import Block, Blocks, Region, as_slice
from tilewright.gemm.epilogue.bounds import Bounded
from tilewright.gemm.epilogue.formula import Node
from tilewright.gemm.epilogue.summaries import Summary, each_end, summarise

Summaries: TypeAlias = dict[int, Summary]
"""By the number of the result."""


def lines_of(resolved: Resolved, blocks: Blocks) -> list["Lines"]:
    """One for each set of axes that is reduced."""
    return [Lines(resolved, blocks, axes) for axes in dict.fromkeys(resolved.reduced_axes) if axes is not None]


class Lines:
    """A line is all the elements that make one result, or one top-k. Axes are those of `Blocks.shape`."""

    def __init__(self, resolved: Resolved, blocks: Blocks, axes: tuple[int, ...]) -> None:
        formula, self._blocks, self._own_axes = resolved.epilogue.formula, blocks, axes
        self.reductions: dict[int, Node] = {
            number: node
            for number, node in enumerate(map(formula.reduction, formula.results))
            if node and resolved.reduced_axes[number] == axes
        }
        self._reduced = [blocks.axes[axis] for axis in axes]
        self._kept = [axis for axis in range(len(blocks.shape)) if axis not in self._reduced]
        self.shape = tuple(blocks.shape[axis] for axis in self._kept)
        self.length = math.prod(blocks.shape[axis] for axis in self._reduced)

    def by_line(self, number: int, result: NDArray[Any]) -> NDArray[Any]:
        """With the lines' shape, and then the ranks. It is a view, as only axes of length 1 come and go."""
        k = self.reductions[number].detail.k
        return (np.moveaxis(result, self._own_axes[0], -1) if k else result).reshape(*self.shape, k or 1)

    def place(self, region: Region) -> tuple[slice, ...]:
        """Of its lines, in an array that is `by_line`."""
        return tuple(as_slice(region[axis]) for axis in self._kept)

    def line(self, region: Region, number: int) -> Region:
        """The whole of one of its lines."""
        places = np.unravel_index(number, [len(region[axis]) for axis in self._kept])
        return self._whole([region[axis][at : at + 1] for axis, at in zip(self._kept, places, strict=True)])

    def samples(self, share: float = 1) -> list[Region]:
        """About that share of the lines, at an odd spacing, counted from the first line and from the last."""
        steps, spacing = [1] * len(self.shape), 2 / share if share < 1 else 1
        for axis in sorted(range(len(self.shape)), key=lambda axis: -self.shape[axis]):
            steps[axis] = math.ceil(spacing) | 1 if spacing > 1 else 1
            spacing /= max(1, min(steps[axis], self.shape[axis]))
        first = [range(0, extent, step) for extent, step in zip(self.shape, steps, strict=True)]
        last = [range((extent - 1) % step, extent, step) for extent, step in zip(self.shape, steps, strict=True)]
        return list(dict.fromkeys(map(self._whole, (first, last))))

    def bands(self, region: Region) -> Iterator[Region]:
        """Whole lines, as many at a time as a block has."""
        if math.prod(self.shape):
            cuts = self._blocks.cuts(region)
            yield from map(self._whole, itertools.product(*(cuts[axis] for axis in self._kept)))

    def summaries(
        self, band: Region, of_piece: Callable[[Block], Summaries], threads: Executor
    ) -> dict[Region, Summaries]:
        """For each group of the band's lines."""
        totals: dict[Region, Summaries] = {}
        shape = None  # The first block's serves all, so that their pieces hold the same groups.
        for block in self._blocks.walk(band):
            shape = shape or block.piece_shape(is_tall=len(band) - 1 in self._kept)
            pieces = list(block.pieces(shape))
            for piece, found in zip(pieces, threads.map(of_piece, pieces), strict=True):
                group = self._whole([piece.region[axis] for axis in self._kept])
                with np.errstate(all="ignore"):
                    totals[group] = {n: x.merged(found[n]) for n, x in totals.get(group, {}).items()} or found
        if not self.length:
            nothing = np.empty((math.prod(len(band[axis]) for axis in self._kept), 0))
            with np.errstate(divide="ignore"):
                totals[band] = {
                    number: summarise(node, Bounded.exactly(nothing), nothing, None)
                    for number, node in self.reductions.items()
                }
        return totals

    def summary(self, number: int, piece: Block, elements: Bounded, claims: NDArray[Any] | None = None) -> Summary:
        """`claims` are a whole result's indices, `by_line`."""
        region = piece.region
        shape, indices = tuple(map(len, region)), np.zeros(1, np.int64)
        for axis in self._reduced:
            own = np.arange(region[axis].start, region[axis].stop)
            indices = (indices[:, None] * self._blocks.shape[axis] + own).ravel()

        def as_lines(x: Any) -> Any:
            lines = np.broadcast_to(x, shape).transpose(self._kept + self._reduced).reshape(-1, len(indices))
            return np.ascontiguousarray(lines)

        may_be_nan = as_lines(elements.may_be_nan) if np.any(elements.may_be_nan) else False
        if claims is not None:
            claims = claims[self.place(region)].reshape(-1, claims.shape[-1])
        return summarise(self.reductions[number], each_end(as_lines, elements, may_be_nan=may_be_nan), indices, claims)

    def _whole(self, kept: Any) -> Region:
        ranges = dict(zip(self._kept, kept, strict=True))
        return tuple(ranges.get(axis, range(extent)) for axis, extent in enumerate(self._blocks.shape))
