"""Makes new formulas from old ones."""

from collections.abc import Callable, Mapping, Sequence

from tilewright.gemm.epilogue.formula import Formula, Node
from tilewright.gemm.epilogue.trace import Traced, Tracer

Recorder = Callable[[Tracer, Node, Sequence[Traced]], Traced]


def _as_it_is(tracer: Tracer, node: Node, args: Sequence[Traced]) -> Traced:
    return tracer.record(node.op, args, node.detail)


def replay(
    formula: Formula,
    products: Sequence[Traced],
    arrays: Sequence[Traced],
    scalars: Sequence[Traced],
    record: Recorder = _as_it_is,
) -> dict[int, Traced]:
    """Traces it again on other values, up to its reductions. It gives each live node's new value."""
    values: dict[int, Traced] = {}
    for number in formula.live():
        op, args, detail = node = formula.nodes[number]
        if op in ("product", "array"):
            values[number] = (products if op == "product" else arrays)[detail]
        elif op == "scalar":
            values[number] = scalars[detail[0]]
        elif not formula.reduction(number):
            values[number] = record(products[0].tracer, node, [values[arg] for arg in args])
    return values


def merged(formula: Formula, replacements: Mapping[int, Node]) -> Formula:
    """With some nodes replaced by leaves, equal nodes merged, and dead ones gone."""
    nodes = tuple(replacements.get(number, node) for number, node in enumerate(formula.nodes))
    numbers: dict[Node, int] = {}
    moved: dict[int, int] = {}
    for number in formula._replace(nodes=nodes).live():
        node = nodes[number]._replace(args=tuple(moved[arg] for arg in nodes[number].args))
        moved[number] = numbers.setdefault(node, len(numbers))
    return Formula(tuple(numbers), tuple(moved[each] for each in formula.results), True, True)
