"""A layer whose weight holds both the gate's and the up's, as in Phi-3, seen as the two products of a gated kernel."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Node, map_arg

from tilewright.torch.backend.frame import Frame
from tilewright.torch.backend.nodes import RESHAPES, aten, equal, erase_unused, insert_call, value
from tilewright.torch.backend.products import Product


def halves_of(frame: Frame) -> list[Node]:
    """The two halves of a product's columns, if nothing else uses it. Otherwise none."""
    product = frame.product
    source, (user, *others) = product.node, product.node.users
    while not others and user.target in RESHAPES and user.users:
        source, (user, *others) = user, user.users
    if others or user.target not in (aten.split.Tensor, aten.split_with_sizes.default):
        return []
    halves, shape = sorted(user.users, key=lambda each: each.args[1]), value(source).shape
    if len(halves) != 2 or len(value(user)) != 2 or any(each.target is not operator.getitem for each in halves):
        return []
    is_even = isinstance(shape[-1], int) and all(equal(2 * value(each).shape[-1], shape[-1]) for each in halves)
    are_distinct = len({product.a, product.b, *product.addends}) == 2 + len(product.addends)
    return halves if is_even and are_distinct and frame.holds(shape) and not product.node.kwargs else []


@contextmanager
def as_two_products(frame: Frame, halves: list[Node]) -> Iterator[list[Node]]:
    """In here, each half comes from a product of its own. Unless those have been fused by the end, it is undone."""
    products = [_half(frame.product, number) for number in range(2)]
    copies = [frame.reshape(each, value(half).shape) for each, half in zip(products, halves, strict=True)]
    for half, copy in zip(halves, copies, strict=True):
        half.replace_all_uses_with(copy)
    yield products
    if products[0].users:
        for half, copy in zip(halves, copies, strict=True):
            copy.replace_all_uses_with(half)
        erase_unused(copies)
    else:
        erase_unused(halves)


def _half(product: Product, number: int) -> Node:
    node, width = product.node, product.result.shape[-1] // 2
    axes = {each: -1 for each in product.addends if value(each).ndim and not equal(value(each).shape[-1], 1)}
    axes[product.b] = -2 if product.transposes_b else -1
    bounds = number * width, (number + 1) * width
    parts = {each: insert_call(node, aten.slice.Tensor, each, axis, *bounds) for each, axis in axes.items()}
    return insert_call(node, node.target, *map_arg(node.args, lambda each: parts.get(each, each)))
