"""Evaluates a formula exactly, with the interval in which a correct kernel's value must lie."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tilewright.compiler.ir.types import BOOL, E4M3, F64, DType
from tilewright.gemm.epilogue.formula import Epilogue, Node
from tilewright.gemm.epilogue.operations import OPERATIONS, Function, Operation
from tilewright.gemm.epilogue.reductions import REDUCTIONS

_E4M3_RANGE = (-448, 448)


def unit_roundoff(dtype: DType) -> float:
    return 2.0 ** -(dtype.fraction_bits + 1)


def tiniest(dtype: DType, flushed: bool = False) -> float:
    """The most that underflow can lose."""
    return 2.0 ** (1 - dtype.exponent_bias - (0 if flushed else dtype.fraction_bits))


class Bounded(NamedTuple):
    value: Any
    low: Any
    high: Any
    may_be_nan: Any = False
    """Where the interval of some argument reaches outside its function's domain."""

    @staticmethod
    def exactly(value: Any) -> "Bounded":
        return Bounded(value, value, value)

    def widened(self, error: Any) -> "Bounded":
        error = np.where(np.isfinite(error), error, 0)
        return self._replace(low=self.low - error, high=self.high + error)


@dataclass(frozen=True)
class Evaluator:
    epilogue: Epilogue
    scalars: Sequence[Any] | Mapping[int, Any]
    with_bounds: bool = True
    flushes_subnormals: bool = False
    is_fast_math: bool = False
    """For a driver that is not known. It gets four times the ulps, may regroup additions, and may give any number for
    a NaN or at a pole."""

    def results(
        self, products: Sequence[Bounded], arrays: Sequence[Any], indices: Mapping[int, Any] | None = None
    ) -> list[Bounded]:
        """For a result that is reduced, the elements that go into its reduction. They may need broadcasting.

        `indices` has the values of `row_index` and `column_index`, by their axes: -2 and -1.
        """
        formula, nodes = self.epilogue.formula, dict[int, Bounded]()
        for number in formula.live():
            node, dtype = formula.nodes[number], self.epilogue.dtypes[number]
            if node.op == "product":
                nodes[number] = products[node.detail]
            elif node.op == "array":
                nodes[number] = Bounded.exactly(_as_wide(arrays[node.detail], dtype))
            elif node.op == "scalar":
                exact = Bounded.exactly(_as_wide(self.scalars[node.detail[0]], dtype))
                nodes[number] = self._as_real(exact) if dtype.is_float else exact
            elif node.op == "index":
                nodes[number] = Bounded.exactly(_as_wide((indices or {})[node.detail], dtype))
            elif node.op in REDUCTIONS:
                elements = nodes[node.args[0]]
                nodes[number] = elements if node.is_index else self._converted(elements, dtype)
            elif formula.reduction(number):  # Its cast comes after it, in `finished`.
                nodes[number] = nodes[node.args[0]]
            else:
                nodes[number] = self._apply(node, dtype, [nodes[arg] for arg in node.args])
        return [nodes[result] for result in formula.results]

    def finished(self, result: int, reduced: Bounded) -> Bounded:
        """A reduction's value after the final cast, if that result's node has one."""
        formula, dtype = self.epilogue.formula, self.epilogue.dtypes[result]
        return self._apply(formula.nodes[result], dtype, [reduced]) if formula.final_cast(result) else reduced

    def _apply(self, node: Node, dtype: DType, args: list[Bounded]) -> Bounded:
        operation, real = OPERATIONS[node.op], self.epilogue.real
        settings = [node.detail] if node.op == "cast" else []
        if dtype is not BOOL and node.op != "cast":
            first = len(args) - len(node.values)  # A condition keeps its type.
            args[first:] = [self._converted(arg, dtype) for arg in args[first:]]

        def apply(*values: Any) -> Any:
            return _as_wide(operation.reference(*values, *settings), dtype)

        value = apply(*(arg.value for arg in args))
        if not self.with_bounds:
            return Bounded.exactly(value)
        if operation.is_sigmoidal:
            args = [self.rounded(args[0], 2)]
        # Between these points every operation is monotonic, but for the cases below.
        points = [_ends(arg) for arg in args]
        turns = _E4M3_RANGE if node.detail is E4M3 else operation.turning_points
        points[0] += [_nearest(args[0], turn) for turn in turns]
        if operation.pole is not None:
            points[operation.pole].append(_nearest(args[operation.pole], 0))
        if node.op == "pow":  # A negative base has only whole powers.
            points[1].append(args[1].value)
        corners = [value, *itertools.starmap(apply, itertools.product(*points)), *_jumps(operation, dtype, args, value)]
        if operation.is_wave and operation.derivative:
            corners += _crests(partial(operation.derivative, 1, None), args[0], value)
        if node.op in ("eq", "ne"):
            nearest = np.clip(args[1].low, args[0].low, args[0].high)
            corners.append(apply(nearest, np.clip(nearest, args[1].low, args[1].high)))
        result = Bounded(value, reduce(np.fmin, corners), reduce(np.fmax, corners))
        if not dtype.is_float:
            return result

        result = result._replace(may_be_nan=reduce(np.logical_or, map(np.isnan, corners)))
        if self.is_fast_math:
            unknown = result.may_be_nan if operation.pole is None else result.may_be_nan | np.isinf(value)
            low, high = np.where(unknown, -np.inf, result.low), np.where(unknown, np.inf, result.high)
            result = Bounded(value, low, high, unknown)
        terms = args if self.is_fast_math and node.op in ("add", "sub") else []
        result = self.rounded(result, operation.ulps, *terms)
        if node.op == "pow":  # The exponential magnifies the rounding of the logarithm.
            return result.widened(np.abs(value * np.log(np.abs(value))) * 8 * unit_roundoff(real))
        if operation.is_sigmoidal:
            return result.widened(2.0 ** (3 - real.exponent_bias) * (1 + np.abs(args[0].value)))
        return result

    def _converted(self, x: Bounded, dtype: DType) -> Bounded:
        value = _as_wide(x.value, dtype)
        if value.dtype == x.value.dtype:
            return x
        converted = Bounded(value, _as_wide(x.low, dtype), _as_wide(x.high, dtype), x.may_be_nan)
        return self._as_real(converted) if dtype.is_float else converted

    def _as_real(self, x: Bounded) -> Bounded:
        """A scalar or an integer in the epilogue's type, which may hold it exactly."""
        is_exact = all(np.array_equal(end, end.astype(self.epilogue.real.numpy)) for end in (x.low, x.high))
        return x if is_exact else self.rounded(x, 1)

    def rounded(self, x: Bounded, ulps: int, *terms: Bounded) -> Bounded:
        """Allows for overflow, and for that many ulps of it or of any of the terms, in the kernel's arithmetic."""
        if not ulps or not self.with_bounds:
            return x
        real = self.epilogue.real
        size = reduce(np.maximum, (np.abs(end) for each in (x, *terms) for end in (each.low, each.high)))
        ulp = 2 * (unit_roundoff(real) * size + tiniest(real, self.flushes_subnormals))
        x = x.widened((4 * ulps if self.is_fast_math else ulps) * ulp)
        low, high = (np.asarray(end).astype(real.numpy).astype(np.float64) for end in (x.low, x.high))
        return x._replace(low=low, high=high)


def _ends(x: Bounded) -> list[Any]:
    ends = [x.low] if x.low is x.high else [x.low, x.high]
    return [*ends, np.where(x.may_be_nan, np.nan, x.value)] if np.any(x.may_be_nan) else ends


def _nearest(x: Bounded, point: float) -> Any:
    return np.clip(point, x.low, x.high)


def _crests(slope: Function, x: Bounded, value: Any) -> list[Any]:
    """A wave's 1 and -1, where the interval may hold them. Its slope finds them even where multiples of π round."""
    is_wide, first, last = x.high - x.low >= np.pi, slope(x.low), slope(x.high)
    return [np.where(is_wide | ((first * crest > 0) & (last * crest < 0)), crest, value) for crest in (1, -1)]


def _jumps(operation: Operation, dtype: DType, args: list[Bounded], value: Any) -> list[Any]:
    """The values on both sides of a pole or of a remainder's step, where the intervals hold one."""
    if operation.pole is None:
        return []
    x = args[operation.pole]
    jumps = (x.low < x.high) & (_nearest(x, 0) == 0)
    sides = [-np.inf, np.inf] if dtype.is_float else [*dtype.limits]
    if operation.name == "pow":
        jumps = jumps & (args[1].low < 0)
    if operation.name == "mod":
        quotients = [dividend // divisor for dividend in (args[0].low, args[0].high) for divisor in (x.low, x.high)]
        jumps = jumps | (reduce(np.fmin, quotients) < reduce(np.fmax, quotients))
        sides = [0, x.low, x.high]
    return [np.where(jumps, side, value) for side in sides]


def _as_wide(x: Any, dtype: DType) -> Any:
    return np.asarray(x).astype((F64 if dtype.is_float else dtype).numpy, copy=False)
