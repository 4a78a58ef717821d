"""A model of Inductor's kernels after a product: what they fuse, and so the bytes that they move.

Taking a part of what Inductor would fuse can save nothing, as its kernel still reads one tensor and writes another.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Literal, NamedTuple

from torch.fx import Node

from tilewright.torch.backend import nodes
from tilewright.torch.backend.nodes import RESHAPES, aten, distinct_bytes, hints, is_pointwise, is_view, value
from tilewright.torch.backend.reductions import REDUCTIONS, Reduction, axes_of, reduction_at

Reader = Literal["main", "columns"] | None
"""The kernel that reads a value. With None, it is only stored, or so little of it is read."""

_MOVES = {aten.cat.default, aten.gather.default, aten.constant_pad_nd.default, aten.slice_scatter.default}
_MOST_INLINED_OPERATIONS, _MOST_INLINED_READS = 40, 3
_LONGEST_RESIDENT_ROW = 8192
"""A softmax of longer rows costs a second pass over them."""


def _is_fusible(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(node.args[0])
    return is_pointwise(node) or is_view(node) or node.target in REDUCTIONS or node.target in _MOVES


def _is_stored(node: Node) -> bool:
    return any(_is_stored(user) if is_view(user) else not _is_fusible(user) for user in node.users)


def _may_be_inlined(node: Node) -> bool:
    return not _is_stored(node) if is_pointwise(node) else node.target in RESHAPES or node.target is aten.expand.default


def _is_inlined(node: Node) -> bool:
    operations, reads, pending = set[Node](), set[Node](), [node]
    while pending and len(operations) <= _MOST_INLINED_OPERATIONS:
        if not _may_be_inlined(each := pending.pop()):
            reads.add(each)
        elif each not in operations:
            operations.add(each)
            pending += each.all_input_nodes
    large = [each for each in reads if 4 * distinct_bytes(each) >= distinct_bytes(node)]
    return node in operations and not pending and len(large) <= _MOST_INLINED_READS


class Traffic(NamedTuple):
    results: tuple[Node, ...]
    """What the product's kernel must store."""
    moved_bytes: int
    launches: int


class Consumers:
    """The nodes that Inductor would fuse with each other, and that read the results of some products."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = _fusible_after(roots)
        """In order, with the products."""
        self._root = roots[0]
        self.is_inlined = cache(_is_inlined)
        """Whether Inductor would compute an earlier node again for each user, rather than store it."""
        self._sinks = [x for x in self.nodes if any(user not in self.nodes for user in x.users)]
        reductions = [x for x in self.nodes if x.target in REDUCTIONS]
        of_columns = {x for x in reductions if value(x.args[0]).ndim - 1 not in axes_of(x)}
        # Sums of columns take a kernel of their own, unless they can join a reduction of rows.
        self._apart = of_columns if len(of_columns) == len(reductions) else set()
        softmaxes = [x for x in reductions if (reduction := reduction_at(x)) and reduction.shift]
        self._long_softmaxes = [x for x in softmaxes if hints(value(x.args[0]).shape)[-1] > _LONGEST_RESIDENT_ROW]

    def traffic(self, taken: Collection[Node], reductions: Mapping[Node, Reduction]) -> Traffic:
        """If the product's kernel computes the nodes that are `taken`, some of which may be among the reductions."""
        results: set[Node] = set()
        written: set[Node] = set()
        pending: list[tuple[Node, Reader]] = []
        for sink in self._sinks:
            while sink not in taken and is_view(sink):
                sink = sink.args[0]
            if sink in taken:
                results.add(_source(sink, may_narrow=False))
                pending += [(shift, "main") for shift in _shifts(sink, reductions)]
            else:
                written.add(sink)
                pending.append((sink, "main"))

        read: set[tuple[Node, Reader]] = set()
        seen: set[tuple[Node, Reader]] = set()
        while pending:
            if (visit := pending.pop()) in seen:
                continue
            seen.add(visit)
            node, kernel = visit
            if node in taken:
                results.add(stored := _source(node, may_narrow=True))
                read.add((stored, kernel))
                pending += [(shift, kernel) for shift in _shifts(node, reductions)]
            elif node.target is aten.gather.default and node in self.nodes:
                pending += [(node.args[0], None), (node.args[2], kernel)]
            elif node in written and kernel == "columns" and node not in self._apart:
                read.add(visit)
            elif node in self.nodes or self.is_inlined(node):
                kernel = "columns" if node in self._apart else kernel or ("main" if node.target in REDUCTIONS else None)
                pending += [(each, kernel) for each in node.all_input_nodes]
            else:
                read.add(visit)
        moved = [*written, *(node for node, kernel in read if kernel)]
        moved += [self._root for each in self._long_softmaxes if each not in taken]
        launches = len({kernel for _, kernel in read if kernel})
        return Traffic(tuple(sorted(results)), sum(map(distinct_bytes, moved)), launches)


def _shifts(node: Node, reductions: Mapping[Node, Reduction]) -> list[Node]:
    return [shift] if node in reductions and (shift := reductions[node].shift) else []


def _source(node: Node, may_narrow: bool) -> Node:
    """The value to store for it. A reshape is free, and so is widening for a kernel that reads it anyway."""
    while node.target in RESHAPES or (may_narrow and nodes.is_widening(node)):
        node = node.args[0]
    return node


def _fusible_after(roots: Sequence[Node]) -> dict[Node, None]:
    """It leaves out whatever must wait for another kernel that reads a root, as the next residual's sum does."""
    found, waiting = dict.fromkeys(roots), set[Node]()
    node, pending = roots[0], {user for root in roots for user in root.users if _is_fusible(user)}
    while pending and not nodes.is_mutation(node := node.next):
        pending.discard(node)
        inputs = node.all_input_nodes
        if not waiting.isdisjoint(inputs):
            waiting.add(node)
        elif any(each in found for each in inputs):
            if _is_fusible(node):
                found[node] = None
                pending.update(filter(_is_fusible, node.users))
            else:
                waiting.add(node)
    return found
