"""The sites in a graph that have a block's shape. Only a call can tell whether their members are a block's."""

import operator
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from tilewright.torch.blocks.dataflow import Call, Constant, Graph, is_lookup, pair

_IN_HALVES = {"chunks": 2, "dim": -1}
_MAX_TAIL = 4
"""The down layer, and before it a few members that may do nothing, such as a dropout."""


class Link(NamedTuple):
    """A call that takes one value, and perhaps constants by keyword."""

    callee: int
    argument: int
    keywords: dict[str, Any]
    result: int


class Site(NamedTuple):
    """`activation(layer(x))`, or `activation(gate(x)) * up(x)`. Nothing else reads what lies between x and that."""

    layers: tuple[Link, ...]
    """One; or the gate and the up."""
    halves: tuple[int, ...]
    """If one layer gives both the gate and the up, which half of its result each is."""
    activation: Link
    steps: tuple[int, ...]
    """In order. The last gives the hidden value, and only lookups lie among them."""
    tail: tuple[Link, ...]
    """The calls that come next, each the only reader of the one before."""

    @property
    def is_gated(self) -> bool:
        return len(self.layers) == 2 or bool(self.halves)


def sites_of(graph: Graph, start: int) -> list[Site]:
    """Those that begin at step `start` or later."""
    finder = _Finder(graph)
    sites = (site for number in range(start, len(graph.steps)) for site in finder.sites_at(number))
    return [site for site in sites if site.steps[0] >= start]


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.steps = graph.steps
        self.readers = graph.readers()

    def sites_at(self, number: int) -> Iterator[Site]:
        """Those whose activation this step is. The gated one, which does more, comes first."""
        if not (activation := self.link(number)) or self.only_reader(gate := activation.argument) is None:
            return
        if (product := self.only_reader(number)) and self.steps[product].function in (operator.mul, operator.imul):
            (up,) = set(self.steps[product].arguments) - {number}
            if self.only_reader(up):
                yield from self.gated(gate, up, activation, product)
        if layer := self.layer(gate):
            yield from self.site((layer,), (), activation, gate, number)

    def gated(self, gate: int, up: int, activation: Link, product: int) -> Iterator[Site]:
        steps = gate, up, activation.result, product
        first, second = self.layer(gate), self.layer(up)
        if first and second and first.argument == second.argument:
            yield from self.site((first, second), (), activation, *steps)
        if not all(self.steps[each].function is operator.getitem for each in (gate, up)):
            return
        (items, gate_half), (other_items, up_half) = self.steps[gate].arguments, self.steps[up].arguments
        halves = self.constant(gate_half), self.constant(up_half)
        if items != other_items or halves not in ((0, 1), (1, 0)) or len(self.readers[items]) != 2:
            return
        chunks = self.steps[items].arguments[0] if self.steps[items].function is pair else items
        if (chunks == items or self.only_reader(chunks)) and (method := self.halving(chunks)):
            whole = self.steps[method].arguments[0]
            if self.only_reader(whole) and (layer := self.layer(whole)):
                yield from self.site((layer,), halves, activation, whole, method, chunks, items, *steps)

    def site(self, layers: tuple[Link, ...], halves: tuple[int, ...], activation: Link, *steps: int) -> Iterator[Site]:
        steps = tuple(sorted(set(steps)))
        if self.are_lookups(set(range(steps[0], steps[-1])) - set(steps)):
            yield Site(layers, halves, activation, steps, tuple(islice(self.tail(steps[-1]), _MAX_TAIL)))

    def tail(self, value: int) -> Iterator[Link]:
        while (reader := self.only_reader(value)) and (link := self.layer(reader)) and link.argument == value:
            if not self.are_lookups(range(value + 1, reader)):
                return
            yield link
            value = reader

    def halving(self, number: int) -> int | None:
        """If this step is `value.chunk(2, dim=-1)`, the one that looks up the method."""
        function, arguments = self.steps[number]
        if type(function) is not Call or self.steps[arguments[0]].function is not getattr:
            return None
        method, *values = arguments
        names = (*_IN_HALVES,)[: len(values) - len(function.keywords)] + function.keywords
        is_halving = len(values) == 2 and dict(zip(names, map(self.constant, values), strict=True)) == _IN_HALVES
        is_chunk = self.constant(self.steps[method].arguments[1]) == "chunk"
        return method if is_chunk and is_halving and self.only_reader(method) else None

    def link(self, number: int) -> Link | None:
        function, arguments = self.steps[number]
        if type(function) is not Call or len(arguments) != 2 + len(function.keywords):
            return None
        callee, argument, *values = arguments
        if not all(type(self.steps[each].function) is Constant for each in values):
            return None
        return Link(callee, argument, dict(zip(function.keywords, map(self.constant, values), strict=True)), number)

    def layer(self, number: int) -> Link | None:
        link = self.link(number)
        return link if link and not link.keywords else None

    def only_reader(self, value: int) -> int | None:
        readers = self.readers[value]
        return readers[0] if len(readers) == 1 else None

    def constant(self, value: int) -> Any:
        function = self.steps[value].function
        return function.value if type(function) is Constant else None

    def are_lookups(self, numbers: Iterable[int]) -> bool:
        return all(is_lookup(self.steps[each]) for each in numbers)
