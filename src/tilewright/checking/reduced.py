"""Judges the results that are reduced, a whole line at a time."""

import math
from concurrent.futures import Executor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.checking.blocks import Block, Blocks, Region
from tilewright.checking.comparison import Finding, Types, compare
from tilewright.checking.lines import Lines, Summaries
from tilewright.checking.rounding import SumBounds
from tilewright.compiler.ir.types import BOOL, E4M3, F64
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator
from tilewright.gemm.epilogue.summaries import Order, Ranking, Summary

_TERMS_FOLLOWED = 1 << 18
"""Of a line that misses the usual bound."""


class Result(NamedTuple):
    """Its arrays are `by_line`."""

    got: NDArray[Any]
    types: Types
    claims: NDArray[Any] | None
    """If it holds indices: those, with -1 for any that is out of range."""
    places: NDArray[Any]
    """Each element's flat index in the caller's array."""
    shape: tuple[int, ...]


class LineJudge:
    """For the results that reduce one set of axes."""

    def __init__(
        self, lines: Lines, blocks: Blocks, bounds: SumBounds | None, evaluator: Evaluator, keeps_answer: bool
    ) -> None:
        """There are no `bounds` if the product's sums are exact."""
        self.lines, self._blocks, self._bounds, self._evaluator = lines, blocks, bounds, evaluator
        self._keeps_answer = keeps_answer
        self._kept: dict[Region, tuple[Any, dict[Region, Summaries]]] = {}
        self._sources = {number: self._source(number) for number in lines.reductions}

    def _source(self, number: int) -> int:
        """The result whose summary this one uses. An extreme's value takes that of its index, if there is one."""
        own = self.lines.reductions[number]
        if own.is_index or own.op in ("sum", "logsumexp"):
            return number
        indices = ((other, node) for other, node in self.lines.reductions.items() if node.is_index)
        return next((other for other, x in indices if (x.args, Order.of(x)) == (own.args, Order.of(own))), number)

    @np.errstate(all="ignore")
    def result(self, number: int, got: NDArray[Any], types: Types) -> Result:
        by_line, claims = self.lines.by_line(number, got), None
        if self.lines.reductions[number].is_index:
            wide = by_line.astype(np.float64)
            claims = np.where((wide >= 0) & (wide < self.lines.length) & (wide % 1 == 0), wide, -1).astype(np.int64)
        places = self.lines.by_line(number, np.arange(got.size).reshape(got.shape))
        return Result(by_line, types, claims, places, got.shape)

    def findings(self, results: dict[int, Result], samples: list[Region], threads: Executor) -> list[Finding]:
        """They fail only once a line has missed the bound that its own terms give. The rest are taken to be alike."""
        findings: list[Finding] = []
        growth, has_failed = 1.0, False
        for band in (band for sample in samples for band in self.lines.bands(sample)):
            while True:
                groups = self._summaries(band, results, growth, threads).items()
                judged = [self._judge(n, results, *group) for group in groups for n in self.lines.reductions]
                worst, line = max(judged, key=lambda each: each[0].severity)
                if worst.severity <= 1 or has_failed:
                    break
                if has_failed := (needed := self._growth(line)) <= growth:
                    break
                growth = needed
            findings += [finding for finding, _ in judged]
        return findings

    def _summaries(
        self, band: Region, results: dict[int, Result], growth: float, threads: Executor
    ) -> dict[Region, Summaries]:
        claims = {number: results[number].claims for number in self._sources.values()}
        key = growth, [each[self.lines.place(band)].tobytes() for each in claims.values() if each is not None]
        if band in self._kept and self._kept[band][0] == key:
            return self._kept[band][1]
        summaries = self.lines.summaries(band, partial(self._of_piece, claims, growth), threads)
        if self._keeps_answer:
            self._kept[band] = key, summaries
        return summaries

    @np.errstate(all="ignore")
    def _of_piece(self, claims: dict[int, NDArray[Any] | None], growth: float, piece: Block) -> Summaries:
        products = list(map(Bounded.exactly, piece.sums))
        if bounds := self._bounds:
            errors = [bounds.usual(*pair) for pair in zip(piece.sums, piece.magnitudes, strict=True)]
            if growth > 1:
                errors = [np.minimum(x * growth, bounds.cap(y)) for x, y in zip(errors, piece.magnitudes, strict=True)]
            products = self._blocks.products(piece, errors)
        elements = self._evaluator.results(products, piece.arrays, self._blocks.indices(piece))
        return {number: self.lines.summary(number, piece, elements[number], own) for number, own in claims.items()}

    @np.errstate(all="ignore")
    def _growth(self, line: Region) -> float:
        """How many times the usual bound some of its sums may need, going by their own terms."""
        growth, bounds = 1.0, self._bounds
        if bounds is None:
            return growth
        for block in self._blocks.walk(line):
            for number, (sums, magnitudes) in enumerate(zip(block.sums, block.magnitudes, strict=True)):
                count = math.ceil(_TERMS_FOLLOWED / self._blocks.k * sums.size / self.lines.length)
                at = np.unravel_index(np.argsort(-magnitudes, axis=None)[:count], sums.shape)
                own = bounds.from_terms(self._blocks.terms(block, number, at), magnitudes[at])
                ratios = own / bounds.usual(sums[at], magnitudes[at])
                growth = float(ratios.max(initial=growth, where=np.isfinite(ratios)))
        return growth

    @np.errstate(all="ignore")
    def _judge(
        self, number: int, results: dict[int, Result], group: Region, summaries: Summaries
    ) -> tuple[Finding, Region]:
        """And the line that has the worst element."""
        result, source = results[number], self._sources[number]

        def own(array: Any) -> Any:
            return array[self.lines.place(group)].reshape(-1, array.shape[-1])

        got, summary = own(result.got), summaries[source]
        if result.claims is None:
            finding, at = self._judge_values(number, got, result.types, summary)
        else:
            assert isinstance(summary, Ranking)
            finding, at = self._judge_indices(got, own(result.claims), summary)
        index = list(map(int, np.unravel_index(own(result.places)[at], result.shape)))
        return finding._replace(result=number, at=index), self.lines.line(group, at[0])

    def _judge_values(self, number: int, got: NDArray[Any], types: Types, summary: Summary) -> tuple[Finding, Any]:
        evaluator = self._evaluator
        finished = partial(evaluator.finished, evaluator.epilogue.formula.results[number])
        # One NaN spoils its whole line, so any number of lines may have one.
        comparison = compare(got, finished(summary.answer(self.lines.length, evaluator)), types, got.size)
        faults = {}
        if isinstance(summary, Ranking):
            faults["is out of order"] = _is_out_of_order(got, types, summary)
            if summary.claimed:
                is_another = compare(got, finished(summary.claimed), types, got.size).severity > 1
                faults["is not the element that its index names"] = is_another & summary.is_seen
        severity, in_bounds = comparison.severity, comparison.severity <= 1
        for is_wrong in faults.values():
            severity[is_wrong & in_bounds] = 1.001
        finding, at = comparison.finding(np.True_)
        if reason := next((reason for reason, is_wrong in faults.items() if is_wrong[at] and in_bounds[at]), None):
            finding = finding._replace(worst=f"is {got[at].item():.9g}, which {reason}")
        return finding, at

    def _judge_indices(self, got: NDArray[Any], claims: NDArray[Any], ranking: Ranking) -> tuple[Finding, Any]:
        assert ranking.claimed
        is_repeated = np.tril(claims[:, :, None] == claims[:, None, :], -1).any(-1)
        wrong = (claims < 0) | is_repeated | ranking.is_outranked(claims)
        at = np.unravel_index(np.argmax(2 * wrong + (claims != ranking.indices)), got.shape)
        value, right = (each[at].item() for each in (ranking.claimed.value, ranking.ranked.value.values))
        said = f"where the value is {value:.9g}"
        said = "which is out of range" if claims[at] < 0 else "which is repeated" if is_repeated[at] else said
        worst = f"is index {got[at].item():.15g}, {said}; the reference has {ranking.indices[at]}, with {right:.9g}"
        # An index is judged only as closely as its element is.
        elements = compare(ranking.claimed.value.astype(np.float64), ranking.claimed, Types(F64, F64))
        totals = (int(wrong.sum()), elements.totals(~wrong)[1], wrong.size, 0.0, 0.0)
        return Finding(math.inf if wrong[at] else 0.0, worst, totals), at


def _is_out_of_order(got: NDArray[Any], types: Types, ranking: Ranking) -> Any:
    """Rounding keeps the order, but for bools, for e4m3's overflow to NaN, and for a NaN that becomes an integer."""
    wrong, values = np.zeros(got.shape, bool), got.astype(np.float64) if types.actual.is_float else got
    keys = ranking.order.keys(values)
    wrong[:, 1:] = keys[:, 1:] < keys[:, :-1]
    if types.actual is E4M3:
        wrong[:, 1:] &= ~np.isnan(values[:, 1:])
    elif not types.actual.is_float:
        wrong &= np.logical_not(ranking.doubtful) & ~np.isnan(ranking.ranked.value.values[:, :1])
    return wrong & (types.actual is not BOOL)
