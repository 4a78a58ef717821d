"""tw.check."""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.checking.answer import stage
from tilewright.checking.blocks import Block, Blocks, Region, comparing_threads
from tilewright.checking.comparison import Comparison, Finding, Types, compare, compare_with_zero
from tilewright.checking.lines import Lines, lines_of
from tilewright.checking.reduced import LineJudge
from tilewright.checking.rounding import SumBounds
from tilewright.compiler.ir.types import DType
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator
from tilewright.gemm.epilogue.formula import flattened
from tilewright.gemm.operand import Role

# What a full check may cost, in multiply-adds or results: some seconds' worth.
_MAX_ON_HOST, _MAX_IN_INTEGERS, _MAX_ON_GPU, _MAX_RESULTS = 2**36, 2**31, 2**42, 2**28
QUICK = 2**-7
"""The share of that for a check that is one of many, as in a benchmark."""
_LINE_EFFORT = 64
"""A line cannot be sampled, so a quick check may spend this many times its share on one."""
_QUICK_GROUPS = 16
"""However small a group is, it is a product of its own, with its own B."""
NOT_CHECKED = "NOT CHECKED"
_WORTH_GATHERING = 1 << 23
_TERMS_FOLLOWED = 1 << 15
"""At a time, for the elements of a piece that miss the usual bound."""


@dataclass(frozen=True)
class Report:
    """The outcome of `tw.check`. It is true if the result passed, and prints as `text`."""

    ok: bool
    text: str
    """Says how much was checked, and names the worst element."""
    relative_error: float = math.nan
    """The norm of the error over the norm of the answer, leaving out infinities and NaNs that are right."""
    sampled: bool = False
    loose: bool = False
    """Whether some bounds were so wide that only a gross error would have failed."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return self.text


def check(result: Any, a: Any, b: Any, **same: Any) -> Report:
    """Compares `result` with `tw.reference(a, b, **same)`, within the error bound for its types and K.

    A product too large to check in seconds is sampled, and the report says so. A reduction is sampled by
    whole lines; if even one line is too long, the report is false and says "NOT CHECKED". If the product was
    stored in `c`, pass a copy of `c` from before.
    """
    return _check(result, stage(a, b, same), same.get("out"), 1)


def quick_check(result: Any, a: Any, b: Any, **same: Any) -> Report:
    """As `check`, but it starts to sample sooner, and a line too long to check is no failure."""
    return _check(result, stage(a, b, same), same.get("out"), QUICK)


def _check(result: Any, call: Call, out: Any, effort: float) -> Report:
    results = _views(result, "result")
    wanted = call.resolved.dtypes if out is None else tuple(each.dtype for each in _views(out, "out"))
    if mismatch := _mismatch(results, wanted, call):
        return Report(False, f"FAILED: {mismatch}")
    return Judge(call, effort).report(results, wanted)


def _views(arrays: Any, name: str) -> list[Strided]:
    return [view_of(each, name) for each in flattened(arrays)]


class Judge:
    """Compares results with one product's answer."""

    def __init__(self, call: Call, effort: float, keeps_answer: bool = False) -> None:
        """With `keeps_answer`, the sums are computed once for any number of reports."""
        self._call, self._effort = call, effort
        self._blocks = Blocks(call, max_groups=_QUICK_GROUPS if effort < 1 else None)
        resolved, target = call.resolved, call.device.target
        self._whole = [number for number, axes in enumerate(resolved.reduced_axes) if axes is None]
        self._samples = _samples(self._blocks, math.prod(resolved.shape), effort) if self._whole else []
        self._kept = [list(self._blocks.walk(each)) for each in self._samples] if keeps_answer else None
        self._evaluator = Evaluator(resolved.epilogue, call.request.scalars, True, target.flushes_subnormals)
        self._line_judges = [
            LineJudge(lines, self._blocks, self._bounds(resolved.k), self._evaluator, keeps_answer)
            for lines in lines_of(resolved, self._blocks)
        ]

    def _bounds(self, k: int) -> SumBounds | None:
        """For sums of so many terms, unless they are exact."""
        call, acc = self._call, self._call.resolved.acc
        operands = [each.dtype for each in call.request.with_role(call.inputs, Role.A, Role.B)]
        return SumBounds(acc, k, call.resolved.precision, operands, call.device.target) if k and acc.is_float else None

    def report(self, results: list[Strided], wanted: tuple[DType, ...] = ()) -> Report:
        """`wanted` has the types that were asked for, if `out` gave them."""
        wanted = wanted or self._call.resolved.dtypes
        types = [Types(*pair) for pair in zip((each.dtype for each in results), wanted, strict=True)]
        sampled = ["sampled rows and columns, every edge included"] if len(self._samples) > 1 else []
        if (routing := self._blocks.routing) and routing.is_sampled:
            sampled.append(f"sampled {len(routing.visited)} groups, the shortest and the longest included")
        skipped: list[str] = []
        with comparing_threads() as threads:
            findings = self._whole_findings(results, types, threads)
            for judge in self._line_judges:
                lines = judge.lines
                if not (samples := _line_samples(self._blocks, lines, self._effort)):
                    skipped += [f"result {n} reduces {lines.length:,} elements at a time" for n in lines.reductions]
                    continue
                if samples != lines.samples():
                    sampled.append("sampled whole lines, the first and the last included")
                own = {n: judge.result(n, self._read(results[n]), types[n]) for n in lines.reductions}
                findings += judge.findings(own, samples, threads)
        report = _report(findings, types, "; ".join(dict.fromkeys(sampled)))
        return _with_skipped(report, skipped, bool(findings), is_excused=self._effort < 1) if skipped else report

    def _whole_findings(self, results: list[Strided], types: list[Types], threads: Executor) -> list[Finding]:
        """For the results that are not reduced."""
        views = [self._blocks.as_stack(Role.OUTPUT, results[number]) for number in self._whole]
        findings: list[Finding] = []
        for number, sample in enumerate(self._samples):
            seen = [rows for *_, rows, columns in self._samples[:number] if len(columns) == self._call.resolved.n]
            compare = partial(self._compare_piece, types, seen)
            for block in self._kept[number] if self._kept else self._blocks.walk(sample):
                parts = [self._read(view.like(view.alias()[block.place])) for view in views]
                pieces = block._replace(arrays=block.arrays + parts).pieces(block.piece_shape())
                findings += [each for found in threads.map(compare, pieces) for each in found]
        return findings + list(self._tail_findings(views))

    def _tail_findings(self, views: list[Strided]) -> Iterator[Finding]:
        """For the rows past a grouped product's last group."""
        if (routing := self._blocks.routing) and routing.tail and self._call.resolved.n:
            first = routing.tail.start
            for number, view in enumerate(views):
                finding, (row, column) = compare_with_zero(self._read(view.like(view.alias()[0, first:])))
                yield finding._replace(result=number, at=[first + int(row), int(column)], group="no group")

    @np.errstate(all="ignore")
    def _compare_piece(self, types: list[Types], seen: list[range], block: Block) -> list[Finding]:
        """The rows in `seen` were checked whole before, and are not counted again."""
        is_new = np.array([not any(row in rows for rows in seen) for row in block.ranges[1]])[:, None]
        found = zip(self._whole, (each.finding(is_new) for each in self._comparisons(types, block)), strict=True)
        group = f"group {block.ranges[0].start}" if self._blocks.routing else ""
        return [finding._replace(result=n, at=self._index(block, at), group=group) for n, (finding, at) in found]

    def _index(self, block: Block, at: tuple[Any, ...]) -> list[int]:
        """Of a block's element, in the caller's result."""
        index = [*block.outer, *(indices[place] for indices, place in zip(block.ranges, at, strict=True))]
        return [index[axis] for axis in self._blocks.axes]

    def _comparisons(self, types: list[Types], block: Block) -> list[Comparison]:
        """For each whole result. It fails only once an element has missed the bound that its own terms give."""
        k, results = len(self._blocks.depth(block.ranges[0])), block.arrays[-len(self._whole) :]

        def within(products: list[Bounded]) -> list[Comparison]:
            answers = self._evaluator.results(products, block.arrays, self._blocks.indices(block))
            return [compare(got, answers[n], types[n]) for n, got in zip(self._whole, results, strict=True)]

        if (bounds := self._bounds(k)) is None:
            return within(list(map(Bounded.exactly, block.sums)))
        usual = [bounds.usual(*pair) for pair in zip(block.sums, block.magnitudes, strict=True)]
        errors, followed = list(usual), np.zeros(results[0].shape, bool)
        while True:
            comparisons = within(self._blocks.products(block, errors))
            severity = reduce(np.maximum, (each.severity for each in comparisons))
            missed = severity > 1
            if not missed.any() or missed[followed].any():
                return comparisons
            count = min(int(missed.sum()), math.ceil(_TERMS_FOLLOWED / k))
            worst = np.unravel_index(np.argpartition(-severity.ravel(), count - 1)[:count], severity.shape)
            followed[worst] = True
            for number, bound in enumerate(usual):
                terms, magnitudes = self._blocks.terms(block, number, worst), block.magnitudes[number]
                own = np.maximum(bound[worst], bounds.from_terms(terms, magnitudes[worst]))
                # Those that missed by less are taken to be like these, which saves following them all.
                alike = np.minimum(bound * np.fmax.reduce(own / bound[worst], initial=1), bounds.cap(magnitudes))
                errors[number] = np.where(missed & ~followed, np.maximum(errors[number], alike), errors[number])
                errors[number][worst] = own

    def _read(self, part: Strided) -> Any:
        """A download takes all that lies between the elements, so a sparse sample is gathered first."""
        call, (first, end) = self._call, part.span
        if part.place is not call.device or end - first < 4 * part.alias().nbytes + _WORTH_GATHERING:
            return part.to_host()
        call.device.order(part.stream, call.stream)
        dense = Strided.empty(part.shape, part.dtype, call.device, call.stream)
        call.copy_on_device(part, dense)
        return dense.to_host()


def _mismatch(results: list[Strided], wanted: tuple[DType, ...], call: Call) -> str | None:
    resolved = call.resolved
    if len(wanted) != len(resolved.dtypes):
        raise ValueError(f"out: there are {len(resolved.dtypes)} results, but {len(wanted)} arrays to hold them")
    if len(results) != len(wanted):
        return f"there should be {len(wanted)} results, but there are {len(results)}"
    for result, shape, dtype in zip(results, resolved.shapes, wanted, strict=True):
        if result.shape != shape:
            return f"the result has shape {result.shape}, and should have {shape}"
        if call.request.options.out_dtype is not None and result.dtype is not dtype:
            return f"the result is {result.dtype}, and should be {dtype}"
        if (result.dtype.is_float, result.dtype.is_integer) != (dtype.is_float, dtype.is_integer):
            return f"the result is {result.dtype}, and should be {dtype}; pass out_dtype if that type was meant"
    return None


def _cost(blocks: Blocks, elements: int) -> float:
    """Of checking so many elements of the product, as a share of what a full check may cost."""
    on_host = _MAX_IN_INTEGERS if blocks.needs_integer_loops else _MAX_ON_HOST
    return elements * max(blocks.mean_depth / (_MAX_ON_GPU if blocks.on_gpu else on_host), 1 / _MAX_RESULTS)


def _samples(blocks: Blocks, elements: int, effort: float) -> list[Region]:
    """Everything; or whole rows and whole columns at an odd spacing, counted from each of the four edges."""
    (m, n), excess = blocks.shape[-2:], _cost(blocks, elements) / effort
    if excess <= 1 or min(m, n) <= 4:
        return [blocks.region(range(m), range(n))]
    step = math.ceil(16 * excess) | 1
    rows = [blocks.region(range(start, m, step), range(n)) for start in sorted({0, (m - 1) % step, step // 2 % m})]
    return rows + [blocks.region(range(m), range(start, n, step)) for start in sorted({0, (n - 1) % step})]


def _line_samples(blocks: Blocks, lines: Lines, effort: float) -> list[Region]:
    """None at all, if one line costs too much."""
    excess = _cost(blocks, math.prod(blocks.shape)) / effort
    if excess <= 1:
        return lines.samples()
    return lines.samples(1 / (4 * excess)) if _cost(blocks, lines.length) <= min(1, _LINE_EFFORT * effort) else []


def _with_skipped(report: Report, skipped: list[str], has_others: bool, is_excused: bool) -> Report:
    text = f"{NOT_CHECKED}: {' and '.join(skipped)}, which is too many to check. Check a smaller product."
    if not report.ok:
        return replace(report, text=f"{report.text} {text}", sampled=True)
    if has_others:
        return replace(report, ok=is_excused, text=f"{text} The rest is {report.text}", sampled=True)
    return Report(is_excused, text, sampled=True)


def _report(findings: list[Finding], types: list[Types], sampled: str) -> Report:
    """`sampled` says how, if it was."""
    if not findings:
        return Report(True, "ok: the result is empty", 0.0)
    worst = max(findings, key=lambda finding: finding.severity)
    wrong, loose, checked, errors, answers = map(sum, zip(*(each.totals for each in findings), strict=True))
    relative = math.sqrt(errors / answers) if answers else math.sqrt(errors)
    scope = f"{checked:,} elements" + (f" ({sampled})" if sampled else "")
    sentences = [f"FAILED: {wrong:,} of {scope} are wrong." if wrong else f"ok: {scope} are within their bounds."]
    if loose:
        sentences.append(f"The bound is too loose to judge {loose:,} of them closely: only a gross error fails there.")
    for each in dict.fromkeys(types):
        if each.is_narrower:
            sentences.append(f"The result is {each.actual}, which is narrower than the product's {each.wanted}.")
    name = f"result {worst.result} at " if len(types) > 1 else ""
    place = f"{name}{list(worst.at)}" + (f", in {worst.group}," if worst.group else "")
    sentences.append(f"The worst element: {place} {worst.worst}. Relative error {relative:.2g}.")
    return Report(not wrong, " ".join(sentences), relative, bool(sampled), bool(loose))
