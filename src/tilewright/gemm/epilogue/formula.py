"""The graph that an epilogue is traced into, and the types in which it runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tilewright.compiler.ir.types import BOOL, F32, F64, I64, U64, DType
from tilewright.gemm.epilogue.operations import OPERATIONS, KindRule
from tilewright.gemm.epilogue.reductions import INDEX_NAMES, REDUCTIONS, TopK

_KINDS = ("bool", "int", "float")
"""From the narrowest to the widest."""


class Node(NamedTuple):
    """An operation on earlier nodes. The leaves are "product", "array", "scalar" and "index"."""

    op: str
    args: tuple[int, ...] = ()
    detail: Any = None
    """A product's or an array's number, a scalar's (number, kind), an index's axis, a cast's type, or a reduction's
    `Along`."""

    @property
    def values(self) -> tuple[int, ...]:
        """The arguments that are brought to one type: all but a condition."""
        return self.args[1:] if self.op == "where" else self.args

    def stated_dtype(self, acc: DType, arrays: Sequence[DType]) -> DType | None:
        """Its type, unless that follows from the nodes around it."""
        if self.op == "array":
            return arrays[int(self.detail)]
        return I64 if self.is_index else {"product": acc, "cast": self.detail}.get(self.op)

    @property
    def is_index(self) -> bool:
        return self.op == "index" or (self.op in REDUCTIONS and REDUCTIONS[self.op].result == "index")


class Formula(NamedTuple):
    """Holds no array and no scalar's value, so functions that trace alike give equal formulas."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]
    returns_tuple: bool = False
    has_epilogue: bool = False
    """False if there is only `alpha`, `beta` and `c`, which never change the result's type."""
    times_alpha: int | None = None
    times_beta: int | None = None
    """The nodes that multiply by those, if any do. Each one's second argument is the scalar."""
    pairs: tuple[int, ...] = ()
    """The places in the returned tuple that hold a whole top-k, which is two results."""
    is_pair: bool = False
    """Whether the returned tuple is itself a top-k."""

    def returned(self, results: tuple[Any, ...]) -> Any:
        """One item for each result, arranged as the epilogue returned them."""
        if not self.returns_tuple:
            return results[0]
        for place in self.pairs:
            results = (*results[:place], TopK(*results[place : place + 2]), *results[place + 2 :])
        return TopK(*results) if self.is_pair else results

    def with_blas_rules(self, acc: DType, arrays: Sequence[DType], k: int) -> "Formula":
        """Where `alpha` and `beta` differ from an epilogue's numbers, which tracing could not know."""
        nodes = list(self.nodes)
        if self.times_beta is not None and acc.is_float:  # Else an integer `c` times a whole `beta` could overflow.
            beta = nodes[self.times_beta].args[1]
            nodes[beta] = nodes[beta]._replace(detail=(nodes[beta].detail[0], "float"))
        is_empty_sum = k == 0 and self.leaves("product")
        if self.times_alpha is not None and is_empty_sum and self.kinds(acc, arrays)[self.times_alpha] == "float":
            nodes[self.times_alpha] = Node("float", nodes[self.times_alpha].args[:1])  # Zero, even times infinity.
        return self._replace(nodes=tuple(nodes))

    def scalar_name(self, number: int) -> str:
        """The argument that gave it, for errors."""
        for name, product in (("alpha", self.times_alpha), ("beta", self.times_beta)):
            if product is not None and self.nodes[self.nodes[product].args[1]].detail[0] == number:
                return name
        return "epilogue" if self.has_epilogue else "c"

    def live(self) -> list[int]:
        """The nodes that the results depend on, in order."""
        needed = set(self.results)
        for number in reversed(range(len(self.nodes))):
            if number in needed:
                needed.update(self.nodes[number].args)
        return sorted(needed)

    def leaves(self, op: str) -> dict[int, Any]:
        """The detail of each live leaf of one sort, by node."""
        return {number: self.nodes[number].detail for number in self.live() if self.nodes[number].op == op}

    def final_cast(self, result: int) -> DType | None:
        node = self.nodes[result]
        return node.detail if node.op == "cast" else None

    def uncast(self, result: int) -> int:
        """The node before a result's final cast, if it has one."""
        return self.nodes[result].args[0] if self.final_cast(result) else result

    def reduction(self, result: int) -> Node | None:
        """The one that a result ends with, but for a cast."""
        node = self.nodes[self.uncast(result)]
        return node if node.op in REDUCTIONS else None

    @property
    def reductions(self) -> list[Node]:
        """One for each result that is reduced."""
        return [node for node in map(self.reduction, self.results) if node]

    def is_rowwise(self, rank: int) -> bool:
        """Whether a row's results are the same wherever it lies, in a product with that many axes."""
        last_axis = (-1, rank - 1, (-1,), (rank - 1,))
        return -2 not in self.leaves("index").values() and all(x.detail.axis in last_axis for x in self.reductions)

    def kinds(self, acc: DType, arrays: Sequence[DType]) -> list[str]:
        kinds: list[str] = []
        for node in self.nodes:
            if dtype := node.stated_dtype(acc, arrays):
                kinds.append("int" if dtype.is_integer else dtype.kind)
            elif node.op == "scalar":
                kinds.append(node.detail[1])
            elif node.op in REDUCTIONS:
                narrowest = {"real": "float", "total": "int"}.get(REDUCTIONS[node.op].result, "bool")
                kinds.append(max(narrowest, kinds[node.args[0]], key=_KINDS.index))
            else:
                kinds.append(_result_kind(OPERATIONS[node.op].result, [kinds[arg] for arg in node.values]))
        return kinds


def _result_kind(rule: KindRule, args: list[str]) -> str:
    if rule == "logical" and "float" in args:
        raise TypeError("epilogue: &, |, ^ and ~ do not take floats; compare first, as in (x > 0) & (y > 0)")
    narrowest = {"real": "float", "exact": "int"}.get(rule, "bool")
    return "bool" if rule == "comparison" else max(narrowest, *args, key=_KINDS.index)


def _node_dtypes(formula: Formula, acc: DType, arrays: Sequence[DType], real: DType) -> tuple[DType, ...]:
    dtypes = [{"bool": BOOL, "int": I64, "float": real}[kind] for kind in formula.kinds(acc, arrays)]
    uses = Counter(arg for node in formula.nodes for arg in node.args)
    # Python's integers take the type of what they meet, which also saves the kernel a conversion.
    adaptable = {number for number in formula.leaves("scalar") if dtypes[number] is I64 and uses[number] == 1}
    for number, node in enumerate(formula.nodes):
        if stated := node.stated_dtype(acc, arrays):
            if stated is U64 or (acc is U64 and stated.kind == "uint"):
                dtypes[number] = U64
            continue
        met = {dtypes[arg] for arg in node.values if arg not in adaptable} - {BOOL}
        stays_unsigned = met == {U64} and (node.op in REDUCTIONS or not OPERATIONS[node.op].is_signed)
        integer = U64 if stays_unsigned else I64
        common = real if real in (*met, dtypes[number]) else integer
        for each in (*adaptable.intersection(node.values), number):
            dtypes[each] = common if dtypes[each] is I64 else dtypes[each]
    return tuple(dtypes)


def flattened(results: Any) -> tuple[Any, ...]:
    """The reverse of `Formula.returned`."""
    if not isinstance(results, tuple):
        return (results,)
    return tuple([each for item in results for each in (item if isinstance(item, tuple) else (item,))])


PLAIN = Formula((Node("product", (), 0),), (0,))


@dataclass(frozen=True)
class Epilogue:
    """A formula with the type of each of its nodes: bool, `real`, `integer`, or u64 for what stays unsigned."""

    formula: Formula
    dtypes: tuple[DType, ...]
    real: DType
    integer: DType = I64

    @staticmethod
    def typed(formula: Formula, acc: DType, arrays: Sequence[DType], outputs: Sequence[DType]) -> "Epilogue":
        involved = [acc, *outputs, *(arrays[number] for number in formula.leaves("array").values())]
        involved += formula.leaves("cast").values()
        # f32 would lose digits of a wide integer on its way to a wide integer output.
        values = [
            x for x, at in zip(outputs, formula.results, strict=False) if not formula.nodes[formula.uncast(at)].is_index
        ]
        wide_integers = acc.is_integer and any(each.is_integer and each.size >= 4 for each in values)
        real = F64 if F64 in involved or acc.size == 8 or wide_integers else F32
        return Epilogue(formula, _node_dtypes(formula, acc, arrays, real), real)

    def compared_in(self, comparison: Node) -> DType:
        """The type to which both of its arguments are brought."""
        dtypes = {self.dtypes[arg] for arg in comparison.args} - {BOOL}
        integer = U64 if dtypes == {U64} else self.integer
        return self.real if self.real in dtypes else integer

    def retyped(self, real: DType, integer: DType) -> "Epilogue":
        changes = {self.real: real, self.integer: integer}
        return Epilogue(self.formula, tuple(changes.get(dtype, dtype) for dtype in self.dtypes), real, integer)

    @property
    def scalars(self) -> dict[int, DType]:
        """The type in which the kernel takes each scalar that it uses, by the scalar's number."""
        leaves = self.formula.leaves("scalar").items()
        return {detail[0]: self.integer if detail[1] == "bool" else self.dtypes[node] for node, detail in leaves}

    @cached_property
    def work(self) -> int:
        """Roughly how many instructions it spends on each element."""
        ops = [self.formula.nodes[number].op for number in self.formula.live()]
        records = (OPERATIONS.get(op) or REDUCTIONS.get(op) for op in ops)
        return ops.count("array") + ops.count("index") + sum(each.cost for each in records if each)

    def describe(self, products: Sequence[str], arrays: Sequence[str]) -> list[str]:
        """Each result as a readable expression. One too long to read is cut short."""
        texts: list[str] = []
        grouped: list[str] = []
        for op, args, detail in self.formula.nodes:
            symbol = op in OPERATIONS and OPERATIONS[op].symbol
            if symbol:
                text = f" {symbol} ".join(grouped[arg] for arg in args)
            elif op == "cast" or op in REDUCTIONS:
                text = f"{op}({texts[args[0]]}, {detail})"
            elif op == "index":
                text = INDEX_NAMES[detail]
            elif args:
                text = f"{op}({', '.join(texts[arg] for arg in args)})"
            elif op == "scalar":
                text = f"scalar{detail[0]}"
            else:
                text = arrays[detail] if op == "array" else products[detail]
            texts.append(text if len(text) <= 200 else text[:197] + "...")
            grouped.append(f"({texts[-1]})" if symbol else texts[-1])
        return [texts[result] for result in self.formula.results]
