"""Reverse-mode differentiation of a trace. The derivative is recorded in the same trace, so it is an epilogue too."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright.gemm.epilogue.formula import Node
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.trace import Traced, Tracer


def with_slope(function: Callable[[Any], Any], x: Any) -> tuple[Any, Any]:
    """`function(x)` and its derivative, which share their work. `x` is a traced value of any epilogue."""
    tracer: Tracer = x.tracer
    first = len(tracer.nodes)
    value = tracer.lift(function(x))
    tracer.require_unreduced(value)
    expanded: dict[int, Traced] = {}
    for number, node in enumerate(tracer.nodes[first:], first):
        if node.args:
            args = [expanded.get(arg, Traced(tracer, arg)) for arg in node.args]
            expanded[number] = record_expanded(tracer, node, args)
    value = expanded.get(value.node, value)
    (slope,) = gradients([(value, 1.0)], [x], first)
    return value, tracer.lift(0.0) if slope is None else slope


def record_expanded(tracer: Tracer, node: Node, args: Sequence[Traced]) -> Traced:
    """Records an operation in the form that can be differentiated."""
    expansion = OPERATIONS[node.op].expansion if args else None
    return expansion(*args) if expansion else tracer.record(node.op, args, node.detail)


def gradients(seeds: Iterable[tuple[Traced, Any]], inputs: Sequence[Traced], first: int = 0) -> list[Traced | None]:
    """Each input's gradient, given those of some values; or None where none of them depends on it.

    The inputs are floats, and the other nodes before `first` count as constants.
    """
    if not inputs:
        return []
    tracer = inputs[0].tracer
    path = dependents(tracer.nodes, {each.node for each in inputs}, first)
    totals: dict[int, Any] = {}

    def add(number: int, gradient: Any) -> None:
        totals[number] = totals[number] + gradient if number in totals else tracer.lift(gradient)

    for value, gradient in seeds:
        add(value.node, gradient)
    for number in reversed(path):
        if number in totals:
            op, args, _ = tracer.nodes[number]
            if (rule := OPERATIONS[op].derivative) is None:
                raise TypeError(f"epilogue: {op} has no derivative")
            shares = rule(totals[number], *(Traced(tracer, each) for each in (number, *args)))
            for arg, share in zip(args, shares if len(args) > 1 else (shares,), strict=True):
                if share is not None:
                    add(arg, share)
    return [totals.get(each.node) for each in inputs]


def dependents(nodes: Sequence[Node], inputs: set[int], first: int = 0) -> list[int]:
    """The floats that vary with the inputs, in order. A bool or an integer ends a path."""
    varying = set(inputs)
    for number, node in enumerate(nodes[first:], first):
        if node.op in OPERATIONS and not varying.isdisjoint(node.values):
            is_float = node.detail.is_float if node.op == "cast" else OPERATIONS[node.op].result != "comparison"
            if is_float:
                varying.add(number)
    return sorted(varying - inputs)
