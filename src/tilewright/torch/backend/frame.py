"""A product's elements, under the shapes in which a graph sees them.

`F.linear` multiplies a [B·S, N] matrix, and its users see [B, S, N]. A bias, a residual or a scale for each row fits
either shape, and the kernel then takes the product's own. A gate of [B, 1, N] fits only one.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.fx import Graph, Node

from tilewright.torch.backend.nodes import Shape, aten, equal, insert_call, is_tensor, same_shape, value
from tilewright.torch.backend.products import Product

Sources = dict[Any, tuple[Node, int | None]]
"""For each symbolic size, a node that is that size, or that has it on an axis."""


def size_sources(graph: Graph) -> Sources:
    return _sources([x for x in graph.nodes if x.op == "placeholder" or isinstance(value(x), torch.SymInt)])


def _sources(nodes: Sequence[Node]) -> Sources:
    """The first source of each size."""
    sources: Sources = {}
    for node in nodes:
        for axis, size in enumerate(value(node).shape) if is_tensor(node) else [(None, value(node))]:
            if isinstance(size, torch.SymInt):
                sources.setdefault(size.node.expr, (node, axis))
    return sources


class Frame:
    def __init__(self, product: Product, sources: Sources) -> None:
        self.product, self.shape = product, tuple(product.result.shape)
        self._sources = {size: source for size, source in sources.items() if source[0] < product.node}
        self._sources = _sources([product.a, product.b]) | self._sources

    def groups(self, shape: Shape) -> list[range]:
        """The axes of a shape that make up the batch, if there is one; the rows; and the columns."""
        last = len(shape) - 1
        leading = [range(last - 1), range(last - 1, last)] if self.product.is_batched else [range(last)]
        return [*leading, range(last, last + 1)]

    def holds(self, shape: Shape) -> bool:
        """Whether the product could be computed in that shape."""
        if len(shape) < 2 + self.product.is_batched:
            return False
        return self.knows(shape) and same_shape(self._extents(shape), self._extents(self.shape))

    def knows(self, shape: Shape) -> bool:
        """Whether the graph has all of its sizes before the product."""
        return all(isinstance(size, int) or size.node.expr in self._sources for size in shape)

    def _extents(self, shape: Shape) -> Shape:
        return [prod(shape[axis] for axis in group) for group in self.groups(shape)]

    def whole_groups(self, axes: Sequence[int], shape: Shape) -> list[bool] | None:
        """For each group, whether the axes cover it. None if they cover a part of one."""
        covered = []
        for group in self.groups(shape):
            inside = {axis in axes for axis in group if not equal(shape[axis], 1)}
            if len(inside) > 1:
                return None
            covered.append(inside.pop() if inside else group[-1] in axes)
        return covered

    def broadcast(self, operand: Shape, seen_in: Shape, wanted: Shape) -> Shape | None:
        """An operand that broadcasts to one of the product's shapes, for another. None if it fits only its own."""
        padded = (1,) * (len(seen_in) - len(operand)) + tuple(operand)
        spanned = self.whole_groups([axis for axis, size in enumerate(padded) if not equal(size, 1)], seen_in)
        if same_shape(seen_in, wanted):
            return operand
        if spanned is None:
            return None
        groups = zip(self.groups(wanted), spanned, strict=True)
        return [wanted[axis] if spans else 1 for group, spans in groups for axis in group]

    def reshape(self, node: Node, shape: Shape) -> Node:
        """Before the product, where all of its sizes are known."""
        if same_shape(value(node).shape, shape):
            return node
        return insert_call(self.product.node, aten.reshape.default, node, [self._size(each) for each in shape])

    def _size(self, size: Any) -> Any:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        node, axis = self._sources[size.node.expr]
        return node if axis is None else insert_call(self.product.node, aten.sym_size.int, node, axis)
