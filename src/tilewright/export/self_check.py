"""What an exported page must find: its test data, and bounds on a sample of the results.

A and B are small integers times a power of two, so the accumulators are exact in any order. Quantised weights are the
exported ones, and their sums get a margin for rounding. The epilogue is evaluated on intervals, as `tw.check` does it.
A reduced result is sampled by whole lines.
"""

import base64
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.types import BOOL, E4M3, UNSIGNED, DType
from tilewright.compiler.layout import COLUMNS, dense_strides
from tilewright.compiler.sizes import ceil_div
from tilewright.export.manifest import Contents, Json
from tilewright.export.piecewise import value_at
from tilewright.export.product import Product
from tilewright.export.text import as_json, fill
from tilewright.gemm.epilogue import host
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator, unit_roundoff
from tilewright.gemm.epilogue.formula import Node
from tilewright.gemm.epilogue.reductions import INDEX_NAMES
from tilewright.gemm.epilogue.summaries import Entries, Order, Ranking, summarise
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import QUANTISING_PRECISIONS, Problem

_PERIOD = 65521
"""Each array repeats after this many elements, and so do the terms of a sum, however long. It is a prime."""
_MAX_RESULTS, _MAX_INPUTS = 1 << 14, 1 << 22
"""The elements in the sample for one M, and those of A and B that it takes."""
_GATHERED_ROWS = 64
_MAX_REDUCED = 1 << 18
"""The elements that are evaluated at a time for a reduced result. Its sample has that many, if its lines are short."""
_LONGEST_LINE, _MAX_LINE_INPUTS = 1 << 23, 1 << 27
"""Beyond these, an export would take minutes, so the result goes unchecked."""


def write_reference(contents: Contents) -> str:
    products = {own["name"]: _reference(x, own) for _, x, own in contents.entries if isinstance(x, Product)}
    return fill("reference.js", contents.name, period=_PERIOD, products=as_json(products))


def _reference(product: Product, manifest: Json) -> Json:
    problem = product.problem
    arrays = {}
    for operand, described in zip(problem.supplied, manifest["arrays"], strict=True):
        if "weights" in described:
            continue
        dtype = operand.dtype
        storage = UNSIGNED[dtype.bits] if dtype.is_narrow_float or dtype is BOOL else dtype
        arrays[operand.name] = {
            "storage": f"{storage.numpy.name.capitalize()}Array",
            "signBit": 2 ** (dtype.bits - 1) if dtype.is_narrow_float else None,
            "length": value_at(described["bytes"], problem.m) // dtype.size,
            "patterns": _patterns(problem, operand).view(storage.numpy).tolist(),
        }
    evaluator = Evaluator(problem.epilogue, product.scalars, flushes_subnormals=True, is_fast_math=True)
    if problem.groups:  # Each sample is of one group.
        ranges, offsets = _group_ranges(problem), problem.offsets
        arrays[offsets.name]["values"] = [own.stop for own in ranges for _ in range(max(1, offsets.batch_strides[0]))]
        busy = [group for group, own in enumerate(ranges) if own] or [0]
        groups = sorted({busy[0], busy[len(busy) // 2], busy[-1]})
        return {"arrays": arrays, "samples": [_sample(product, problem.m, evaluator, each) for each in groups]}
    # The least M, and the greatest for each list of launches.
    ms = range(manifest["shape"]["min_m"], problem.m + 1)
    greatest = {value_at(manifest["program"], m): m for m in ms}
    samples = [_sample(product, m, evaluator) for m in sorted({ms[0], *greatest.values()})]
    return {"arrays": arrays, "samples": samples}


def _hash(numbers: NDArray[Any]) -> NDArray[Any]:
    """As in reference.js."""
    x = numbers.astype(np.uint32)
    for _ in range(2):
        x = (x ^ (x >> 16)) * 0x45D9F3B
    return x ^ (x >> 16)


def _group_ranges(problem: Problem) -> list[range]:
    """Uneven ones, which together take the whole axis. Broadcast offsets can only give it all to the first."""
    assert problem.grouped_axis
    extent, inner = problem.extent(problem.grouped_axis), np.arange(1, problem.batches)
    ends = _hash(inner) % (extent + 1) if problem.offsets.batch_strides[0] else np.full_like(inner, extent)
    return list(itertools.starmap(range, itertools.pairwise([0, *sorted(ends.tolist()), extent])))


def _patterns(problem: Problem, operand: Operand) -> NDArray[Any]:
    """The few values that fill an array. B's are scaled so that the accumulators reach an activation's bends."""
    dtype = operand.dtype
    if operand.role is Role.ROW_IDS and (gather := problem.a[0].gather):
        return _indices(gather.extent, min(gather.extent, _GATHERED_ROWS)).astype(dtype.numpy)
    numbers = {"bool": [0, 1], "uint": [0, 1, 2, 3]}.get(dtype.kind, [-3, -2, -1, 1, 2, 3])
    if operand.role.is_multiplied and problem.precision in QUANTISING_PRECISIONS:
        numbers = [-1, 1]  # Quantising these loses nothing.
    halvings = min(math.ceil(math.log2(16 * problem.k + 1) / 2), 6 if dtype is E4M3 else 12)
    scale = {Role.A: 1, Role.B: 2.0**-halvings}.get(operand.role, 0.25) if dtype.is_float else 1
    return np.array([number * scale for number in numbers], dtype.numpy)


def _elements(product: Product, operand: Operand, *indices: NDArray[Any]) -> Any:
    """What the page puts at these indices along each axis of an array."""
    problem = product.problem
    if weights := product.weights.get(operand.name):
        *batch, rows, columns = indices
        starts = np.asarray(sum(map(np.multiply, np.ix_(*batch), operand.batch_strides)))
        if operand.contiguous_axis == COLUMNS:
            return weights.rows(starts, rows)[..., columns].astype(np.float64)
        return weights.rows(starts, columns)[..., rows].mT.astype(np.float64)
    patterns, seed = _patterns(problem, operand), problem.arrays.index(operand) * _PERIOD
    period = patterns[_hash(np.arange(_PERIOD) + seed) % len(patterns)].astype(np.float64)
    return period[_offsets(operand.batch_strides + operand.strides, indices) % _PERIOD]


def _offsets(strides: Sequence[int], indices: Sequence[NDArray[Any]]) -> Any:
    return sum(index * stride for index, stride in zip(np.ix_(*indices), strides, strict=True))


def _indices(extent: int, count: int) -> NDArray[Any]:
    """Both ends, and a random index from each of `count` equal parts. Even spacing could miss most places in a tile."""
    edges = np.arange(count + 1) * extent // count
    indices: NDArray[Any] = edges[:-1] + _hash(edges[:-1]) % np.diff(edges)
    indices[[0, -1]] = 0, extent - 1
    return indices


@np.errstate(all="ignore")
def _sample(product: Product, m: int, evaluator: Evaluator, group: int | None = None) -> Json:
    problem, results = product.problem, {}
    ranges = [*map(range, (*problem.batch, m, problem.n))]
    if group is not None:
        ranges[:2] = range(group, group + 1), _group_ranges(problem)[group] if problem.grouped_axis == "m" else range(m)
    extents = list(map(len, ranges))
    counts = _within_budget(product, extents, range(len(extents)), 2, _MAX_RESULTS)
    indices = [own.start + _indices(len(own), count) for own, count in zip(ranges, counts, strict=True)]
    answers = _evaluate(product, indices, evaluator)
    for number, d in enumerate(problem.results):
        if not d.reduced:
            results[d.name] = _described(indices, answers[number], d.dtype, counts)
        elif lines := _Lines(product, extents, number, evaluator).sample():
            results[d.name] = lines
    return {"m": m, "results": results}


def _depth(product: Product) -> int:
    """How many of a sum's terms differ."""
    return product.problem.k if product.weights else min(product.problem.k, _PERIOD)


def _inputs(product: Product, counts: Sequence[int]) -> int:
    return math.prod(counts[:-2]) * sum(counts[-2:]) * _depth(product)


def _within_budget(product: Product, extents: list[int], axes: Sequence[int], least: int, elements: int) -> list[int]:
    """Halves the longest of those axes until so many elements are cheap to evaluate, or none exceeds `least`."""
    counts = extents.copy()
    while math.prod(counts) > elements or _inputs(product, counts) > _MAX_INPUTS:
        if not (long := [axis for axis in axes if counts[axis] > least]):
            break
        longest = max(long, key=counts.__getitem__)
        counts[longest] = ceil_div(counts[longest], 2)
    return counts


def _evaluate(product: Product, indices: Sequence[NDArray[Any]], evaluator: Evaluator) -> list[Bounded]:
    """At the crossings of the indices: each result, or what goes into its reduction."""
    problem, (*batch, rows, columns) = product.problem, indices
    own_k = _group_ranges(problem)[batch[0].item()] if problem.grouped_axis == "k" else range(problem.k)
    ks = np.array(own_k[: _depth(product)], np.int64)
    if problem.row_ids:
        rows = _elements(product, problem.row_ids, *batch, rows, columns[:1]).ravel().astype(np.int64)
    a = _elements(product, problem.a[0], *batch, rows, ks) * ceil_div(own_k.stop - ks, max(len(ks), 1))
    products = [_sums(product, a, _elements(product, b, *batch, ks, columns)) for b in problem.b]
    counted = {axis: problem.named[name] for axis, name in INDEX_NAMES.items() if name in problem.named}
    places = {axis: _offsets(x.batch_strides + x.strides, indices) for axis, x in counted.items()}
    return evaluator.results(products, [_elements(product, x, *indices) for x in problem.epilogue_operands], places)


class _Lines:
    """Those that one result reduces."""

    def __init__(self, product: Product, extents: list[int], number: int, evaluator: Evaluator) -> None:
        self.product, self.extents, self.number, self.evaluator = product, extents, number, evaluator
        problem = product.problem
        self.result, self.node = problem.results[number], problem.epilogue.formula.results[number]
        reduced = self.result.reduced
        assert reduced
        self.axes = [at for at, axis in enumerate(problem.result_axes) if reduced.covers(axis)]
        self.kept = [at for at in range(len(extents)) if at not in self.axes]
        self.length, self.ranks = math.prod(extents[at] for at in self.axes), reduced.ranks

    def sample(self) -> Json | None:
        product, extents, axes = self.product, self.extents, self.axes
        one_line = [extent if at in axes else 1 for at, extent in enumerate(extents)]
        if self.length > _LONGEST_LINE or _inputs(product, one_line) > _MAX_LINE_INPUTS:
            return None
        counts = _within_budget(product, extents, self.kept, 2, min(_MAX_REDUCED, _MAX_RESULTS * self.length))
        indices = [np.arange(x) if at in axes else _indices(x, counts[at]) for at, x in enumerate(extents)]
        answer = self._answer(self._pieces(indices, _within_budget(product, counts, axes, 1, _MAX_REDUCED)))

        # A top-k's ranks lie along its axis. The page counts elements in the order of the axes.
        shape = [*(counts[at] for at in self.kept), *(1 for _ in axes[1:]), self.ranks]
        order = np.argsort([*self.kept, *axes])
        lines = (math.prod(shape[:-1]), self.ranks)
        answer = Bounded(*(np.broadcast_to(x, lines).reshape(shape).transpose(order) for x in answer))
        own = [np.arange(answer.low.shape[at]) if at in axes else each for at, each in enumerate(indices)]
        return _described(own, answer, self.result.dtype, answer.low.shape)

    def _pieces(self, indices: list[NDArray[Any]], counts: list[int]) -> Iterator[tuple[Bounded, NDArray[Any]]]:
        """The elements of each, as [lines, length], and their indices in a line."""
        strides = dense_strides(tuple(self.extents[at] for at in self.axes))
        cuts = (np.split(each, range(count, len(each), count)) for each, count in zip(indices, counts, strict=True))
        for piece in itertools.product(*cuts):
            places = np.ravel(_offsets(strides, [piece[at] for at in self.axes]))
            elements = _evaluate(self.product, piece, self.evaluator)[self.number]
            whole = (np.broadcast_to(x, [*map(len, piece)]).transpose(*self.kept, *self.axes) for x in elements)
            yield Bounded(*(x.reshape(-1, len(places)) for x in whole)), places

    def _answer(self, pieces: Iterator[tuple[Bounded, NDArray[Any]]]) -> Bounded:
        """As [lines, ranks]."""
        reduction = self.product.problem.epilogue.formula.reduction(self.node)
        assert reduction
        if reduction.is_index:
            return _index_bounds(reduction, pieces, self.length)
        summary = reduce(lambda x, y: x.merged(y), (summarise(reduction, *piece, None) for piece in pieces))
        return self.evaluator.finished(self.node, summary.answer(self.length, self.evaluator))


def _index_bounds(reduction: Node, pieces: Iterator[tuple[Bounded, NDArray[Any]]], length: int) -> Bounded:
    """One index where no rounding could change it, and otherwise any in the line."""
    largest, ranks = Order.of(reduction)
    order = Order(largest, ranks + 1)
    ranking = reduce(Ranking.merged, (Ranking.of(order, *piece, None) for piece in pieces))
    _, low, high, _ = ranking.ranked
    at_worst, at_best = (low, high) if largest else (high, low)
    # The first few are settled if the last of them at its worst still precedes the next at its best.
    is_settled = order.precedes(Entries(*(x[:, :-1] for x in at_worst)), Entries(*(x[:, 1:] for x in at_best)))
    is_settled = np.pad(is_settled, [(0, 0), (1, int(ranks == length))], constant_values=True)
    has_nan = np.logical_or(ranking.doubtful, np.isnan(low.values[:, :1]))
    is_sure, indices = is_settled[:, :-1] & is_settled[:, 1:] & ~has_nan, ranking.indices[:, :ranks]
    return Bounded(indices, np.where(is_sure, indices, 0), np.where(is_sure, indices, length - 1), has_nan)


def _sums(product: Product, a: NDArray[Any], b: NDArray[Any]) -> Bounded:
    sums, acc = a @ b, product.problem.acc
    if not product.weights:
        return Bounded.exactly(sums if acc.is_float else sums.astype(np.int64))
    # The terms have random signs, so each of the K partial sums is about 1/√K of their total magnitude.
    margin = 4 * (4 + math.sqrt(product.problem.k)) * unit_roundoff(acc) * (np.abs(a) @ np.abs(b))
    return Bounded(sums, sums - margin, sums + margin)


def _described(indices: list[NDArray[Any]], answer: Bounded, dtype: DType, shape: Sequence[int]) -> Json:
    return {"indices": [each.tolist() for each in indices], "bounds": _stored_bounds(answer, dtype, shape)}


def _stored_bounds(answer: Bounded, dtype: DType, shape: Sequence[int]) -> list[str]:
    """The least and the greatest permitted results, as bytes in base64. They cross where anything is permitted."""
    nearest_zero = np.clip(0, answer.low, answer.high)  # A cast to bool turns there.
    ends = [host.cast(end, dtype) for end in (answer.low, answer.high, nearest_zero)]
    low, high = reduce(np.minimum, ends), reduce(np.maximum, ends)
    unknown = np.broadcast_to(answer.may_be_nan | np.isnan(low), shape)
    stored = np.where(unknown, 1, low), np.where(unknown, 0, high)
    return [base64.b64encode(each.astype(dtype.numpy).tobytes()).decode() for each in stored]
