"""The pass: for each product in turn, the cut of its region that gains most, if any gains."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from torch.fx import Graph, Node

from tilewright.torch.backend import costs
from tilewright.torch.backend.frame import Frame, size_sources
from tilewright.torch.backend.halves import as_two_products, halves_of
from tilewright.torch.backend.kernel import Kernel
from tilewright.torch.backend.nodes import hints, is_mutation, may_precede
from tilewright.torch.backend.products import Product, product_at
from tilewright.torch.backend.region import Region

_log = logging.getLogger("tilewright.torch.backend")


class _Choice(NamedTuple):
    gain: float = 0
    kernel: Kernel | None = None


def fuse_products(graph: Graph) -> None:
    # A graph is functional until it writes to its inputs, at its end. Nothing may move across such a write.
    functional = takewhile(lambda node: not is_mutation(node), graph.nodes)
    products = [product for product in map(product_at, functional) if product]
    sources, siblings = size_sources(graph), _next_siblings(products)
    for node in [each.node for each in products]:
        # An earlier rewrite may have replaced its inputs, or taken it whole.
        if not node.users or (product := product_at(node)) is None:
            continue
        if halves := halves_of(frame := Frame(product, sources)):
            with as_two_products(frame, halves) as pair:
                _fuse_best([Region([each for each in map(product_at, pair) if each], sources)])
        if node.users:
            up = _gated_partner(product, siblings.get(node))
            _fuse_best([Region([product], sources), *([Region([product, up], sources)] if up else [])])


def _fuse_best(regions: Sequence[Region]) -> None:
    choice = max((each for region in regions for each in _choices(region)), key=lambda each: each.gain)
    _report(regions[0].products[0], choice)
    if choice.kernel:
        choice.kernel.rewrite()


def _next_siblings(products: Sequence[Product]) -> dict[Node, Node]:
    families = defaultdict[Hashable, list[Node]](list)
    for each in products:
        families[each.family].append(each.node)
    return {first: second for family in families.values() for first, second in pairwise(family)}


def _gated_partner(gate: Product, sibling: Node | None) -> Product | None:
    up = product_at(sibling) if sibling and sibling.users else None
    return up if up and all(may_precede(each, gate.node) for each in (up.b, *up.addends)) else None


def _choices(region: Region) -> Iterator[_Choice]:
    yield _Choice()
    if region.has_saved_extreme:
        return
    cuts = list(region.cuts())
    for cut in filter(region.is_connected, cuts):
        kernel = Kernel(region, cut.results)
        yield _Choice(costs.gain(kernel, cuts[0], cut), kernel)


def _report(product: Product, choice: _Choice) -> None:
    name = f"{product.node.name} {list(hints(product.result.shape))}"
    if choice.kernel is None:
        _log.info("%s stays with Inductor", name)
    else:
        results = ", ".join(each.name for each in choice.kernel.results)
        _log.info("%s is fused, to give %s and save about %.0f us", name, results, choice.gain * 1e6)
