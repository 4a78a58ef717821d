"""What a fused call keeps for its backward pass, and the epilogue that runs there. Both follow from the formula alone.

Whatever is kept is one more result of the forward kernel. So it has a gradient too, and higher derivatives follow.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from tilewright.gemm.epilogue.derivative import dependents, gradients, record_expanded
from tilewright.gemm.epilogue.encoding import encode
from tilewright.gemm.epilogue.formula import Formula, Node
from tilewright.gemm.epilogue.reductions import REDUCTIONS, Along
from tilewright.gemm.epilogue.rewriting import merged, replay
from tilewright.gemm.epilogue.trace import Scalar, Traced, Tracer
from tilewright.torch.fused.operator import decoded

Axes = tuple[int, ...]
_EXAMPLES = {"bool": False, "int": 0, "float": 0.0}


class Inputs(NamedTuple):
    """Of a forward epilogue."""

    products: int
    operands: int
    scalars: int
    wanted: tuple[bool, ...]
    """Whether each product, and then each operand, needs a gradient."""


class Forward(NamedTuple):
    formula: str
    """The caller's results come first."""
    dtypes: tuple[Any, ...]
    inputs: Inputs
    stand_ins: tuple[int, ...]
    """The results that the derivative may read, in place of computing them again."""
    choices: tuple[tuple[int, int], ...]
    """For each extreme or top-k: its place among the results, and that of its indices."""
    read: frozenset[int]
    """Those of the operands, and then of the results, that must be saved."""
    recomputes: bool


class Backward(NamedTuple):
    formula: str | None
    """None if there is nothing to compute."""
    arrays: tuple[int, ...]
    """Its operands, by their places among the forward pass's operands, then its results, and then their gradients."""
    constants: tuple[Scalar, ...]
    """They follow the forward pass's scalars."""
    dtypes: tuple[Any, ...]
    recomputes: bool
    computed: dict[int, int]
    """For some products and operands, the result that is its gradient."""
    passed_on: dict[int, int]
    """For others, the array that is its gradient already, but for broadcasting."""


@lru_cache(1024)
def plan_forward(text: str, dtypes: tuple[Any, ...], inputs: Inputs, usual: Any, real: Any, may_store: bool) -> Forward:
    """`usual` is the product's type, and `real` its accumulators'."""
    formula, types = decoded(text), list(dtypes)
    nodes, results = list(formula.nodes), list(formula.results)

    def keep(node: Node, dtype: Any) -> int:
        """Its place among the results."""
        for place, result in enumerate(results):
            if nodes[result] == node and types[place] is dtype:
                return place
        nodes.append(node)
        results.append(len(nodes) - 1)
        types.append(dtype)
        return len(results) - 1

    def plan(stand_ins: Sequence[int]) -> Forward:
        extended = formula._replace(nodes=tuple(nodes), results=tuple(results))
        present = tuple(dtype.is_floating_point for dtype in types)
        derivative = _differentiate(extended, inputs, stand_ins, present, [()] * len(inputs.wanted)).formula
        read = {x for x in derivative.leaves("array").values() if x < inputs.operands + len(results)}
        read |= {inputs.operands + place for _, place in choices}
        recomputes = bool(derivative.leaves("product"))
        return Forward(
            encode(extended), tuple(types), inputs, tuple(stand_ins), tuple(choices), frozenset(read), recomputes
        )

    whole: list[int] = []  # The results that are as precise as a stored product would be.
    choices: list[tuple[int, int]] = []
    for place, (result, dtype) in enumerate(zip(formula.results, dtypes, strict=True)):
        reduction = formula.reduction(result)
        if not dtype.is_floating_point:
            continue
        if reduction is None:
            if dtype.itemsize >= usual.itemsize:
                whole.append(place)
        elif chooser := REDUCTIONS[reduction.op].chooser:
            choices.append((place, keep(reduction._replace(op=chooser), torch.int64)))
        elif reduction.op == "logsumexp" and dtype.itemsize < real.itemsize:  # An exponential magnifies its rounding.
            results[place], types[place] = formula.uncast(result), real

    for stand_ins in ([], whole):
        if not (cheap := plan(stand_ins)).recomputes:
            return cheap
    if not may_store or len(formula.reductions) == len(formula.results):
        return plan([])
    return plan([keep(Node("product", (), number), usual) for number in range(inputs.products)])


@lru_cache(1024)
def plan_backward(
    forward: Forward, present: tuple[bool, ...], summed: tuple[Axes, ...], dtypes: tuple[Any, ...]
) -> Backward:
    """`present` says which results have a gradient. The others are for each product and each operand."""
    formula = decoded(forward.formula)
    derivative, owners, constants = _differentiate(formula, forward.inputs, forward.stand_ins, present, summed)
    nodes = derivative.nodes
    elements = [nodes[x].args[0] if derivative.reduction(x) else x for x in derivative.results]
    # Sums come almost free with a kernel that must run anyway. Alone, they are left to autograd.
    has_work = any(nodes[x].op != "array" for x in elements)
    outputs: dict[tuple[int, Any], int] = {}
    computed, passed_on = {}, {}
    for owner, result in zip(owners, derivative.results if has_work else elements, strict=True):
        if nodes[result].op == "array":
            passed_on[owner] = nodes[result].detail
        else:
            computed[owner] = outputs.setdefault((result, dtypes[owner]), len(outputs))
    derivative = derivative._replace(results=tuple(result for result, _ in outputs))
    arrays = derivative.leaves("array")
    derivative = merged(derivative, {node: Node("array", (), place) for place, node in enumerate(arrays)})
    text, types = encode(derivative) if outputs else None, tuple(dtype for _, dtype in outputs)
    recomputes = bool(derivative.leaves("product"))
    return Backward(text, tuple(arrays.values()), constants, types, recomputes, computed, passed_on)


class _Derivative(NamedTuple):
    formula: Formula
    """Its arrays are the forward pass's operands, then its results, and then their gradients."""
    owners: list[int]
    """The product or operand whose gradient each result is."""
    constants: tuple[Scalar, ...]


def _differentiate(
    formula: Formula, inputs: Inputs, stand_ins: Sequence[int], present: Sequence[bool], summed: Sequence[Axes]
) -> _Derivative:
    tracer, count = Tracer("with its derivative, it"), len(formula.results)
    products = [tracer.record("product", (), number) for number in range(inputs.products)]
    operands, results, upstream = ([tracer.array(None, "") for _ in range(n)] for n in (inputs.operands, count, count))
    kinds = dict(formula.leaves("scalar").values())
    scalars = [tracer.lift(_EXAMPLES[kinds.get(number, "float")]) for number in range(inputs.scalars)]
    values = replay(formula, products, operands, scalars, record_expanded)

    seeds = [
        _seed(formula, result, values, results[place], upstream[place])
        for place, result in enumerate(formula.results)
        if present[place]
    ]
    wanted = {owner: x for owner, x in enumerate([*products, *operands]) if inputs.wanted[owner]}
    totals = {
        owner: tracer.record("sum", (x,), Along(summed[owner], keepdims=True)) if summed[owner] else x
        for owner, x in zip(wanted, gradients(filter(None, seeds), list(wanted.values())), strict=True)
        if x is not None
    }

    # A rounded float may stand in for its node. An index that was stored as a float may not.
    floats = {each.node for each in products}
    floats.update(dependents(tracer.nodes, floats))
    stored = {values[formula.uncast(formula.results[place])].node: results[place] for place in stand_ins}
    replacements = {node: tracer.nodes[array.node] for node, array in stored.items() if node in floats}
    derivative = Formula(tuple(tracer.nodes), tuple(total.node for total in totals.values()))
    derivative = merged(derivative, replacements | _equal_constants(tracer, inputs.scalars))
    return _Derivative(derivative, list(totals), tuple(tracer.scalars[inputs.scalars :]))


def _seed(
    formula: Formula, result: int, values: dict[int, Traced], stored: Traced, gradient: Traced
) -> tuple[Traced, Any] | None:
    """The elementwise value behind a result, and its gradient. An index has none."""
    if (reduction := formula.reduction(result)) is None:
        return values[formula.uncast(result)], gradient
    element, rule = values[reduction.args[0]], REDUCTIONS[reduction.op].derivative
    return (element, rule(gradient, stored, element)) if rule else None


def _equal_constants(tracer: Tracer, first: int) -> dict[int, Node]:
    """For each scalar from the `first` on, the earliest of those that equals it. The caller's may yet change."""
    earliest: dict[str, Node] = {}
    constants = ((number, x) for number, x in enumerate(tracer.nodes) if x.op == "scalar" and x.detail[0] >= first)
    return {number: earliest.setdefault(repr(tracer.scalars[x.detail[0]]), x) for number, x in constants}
