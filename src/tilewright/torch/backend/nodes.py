"""Reading and editing the nodes of an FX graph. Sizes may be symbols, and nothing here adds a guard on one."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import prod
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true

aten, prims = torch.ops.aten, torch.ops.prims

Shape: TypeAlias = Sequence[Any]
"""Of integers and SymInts."""

CONVERT = prims.convert_element_type.default
RESHAPES = {aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.alias.default}
RESHAPES |= {aten.unsqueeze.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}


def value(node: Node) -> Any:
    """A fake tensor, a symbolic number, or several of those."""
    return node.meta.get("val")


def is_tensor(node: Node) -> bool:
    """Whether it is a dense tensor, whose sizes do not depend on data."""
    tensor = value(node)
    return isinstance(tensor, Tensor) and tensor.layout is torch.strided and not has_free_unbacked_symbols(tensor)


def argument(node: Node, name: str) -> Any:
    """By its name in the operator's schema."""
    place, declared = next(each for each in enumerate(node.target._schema.arguments) if each[1].name == name)
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, declared.default_value)


def is_view(node: Node) -> bool:
    return node.target in RESHAPES or (isinstance(node.target, OpOverload) and node.target.is_view)


def is_pointwise(node: Node) -> bool:
    return node.target is CONVERT or (isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags)


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_returned(node: Node) -> bool:
    """A forward graph also returns what the backward pass needs."""
    return any(is_returned(user) if is_view(user) else user.op == "output" for user in node.users)


def is_widening(node: Node) -> bool:
    return node.target is CONVERT and value(node).itemsize > value(node.args[0]).itemsize


def origin(node: Node) -> Node:
    """The first node that has the same elements in the same order."""
    while node.target in RESHAPES or node.target is aten.clone.default or is_widening(node):
        node = node.args[0]
    return node


# ---- Sizes


def equal(first: Any, second: Any) -> bool:
    """Whether two sizes are equal for every input."""
    return bool(statically_known_true(first == second))


def same_shape(first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(equal, first, second))


def is_contiguous(tensor: Tensor) -> bool:
    axes = enumerate(zip(tensor.shape, tensor.stride(), strict=True))
    return all(equal(size, 1) or equal(stride, prod(tensor.shape[axis + 1 :])) for axis, (size, stride) in axes)


def hints(sizes: Shape) -> tuple[int, ...]:
    """What they are in the call that is being compiled."""
    return tuple(size if isinstance(size, int) else int(size.node.hint) for size in sizes)


def distinct_bytes(node: Node) -> int:
    if not is_tensor(node):
        return 0
    axes = zip(hints(value(node).shape), hints(value(node).stride()), strict=True)
    return int(value(node).itemsize) * prod(size for size, stride in axes if stride)


# ---- Editing


def insert_call(before: Node, target: Any, *args: Any) -> Node:
    """The new node has its value, and the annotations of the one that it precedes."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta |= {key: before.meta[key] for key in ("custom", "stack_trace", "nn_module_stack") if key in before.meta}
    mode = detect_fake_mode(value(before))
    # A fake reshape asks questions of its sizes, whose answers change nothing here.
    with mode, enable_python_dispatcher(), mode.shape_env.suppress_guards() if mode.shape_env else nullcontext():
        node.meta["val"] = target(*torch.fx.map_arg(args, value))
    return node


def may_precede(node: Node, place: Node) -> bool:
    """Whether it comes before that place, or `hoist` may put it there. Nothing costly moves, and nothing random."""
    return all(_is_light(each) for each in _later_ancestors(node, place))


def hoist(node: Node, place: Node) -> None:
    for each in sorted(_later_ancestors(node, place)):
        place.prepend(each)


def _later_ancestors(node: Node, place: Node) -> set[Node]:
    """With the node itself. The search stops at those that cannot move."""
    found, pending = set(), [node]
    while pending:
        if (each := pending.pop()) not in found and not each < place:
            found.add(each)
            pending += each.all_input_nodes if _is_light(each) else ()
    return found


def _is_light(node: Node) -> bool:
    is_constant = node.op == "get_attr" or node.target in (aten.full.default, aten.scalar_tensor.default)
    is_size = isinstance(value(node), torch.SymInt) and not has_free_unbacked_symbols(value(node))
    return is_constant or is_size or is_view(node) or is_pointwise(node) or node.target is prims.iota.default


def erase_unused(nodes: Sequence[Node]) -> None:
    """With all the tensors that only they used."""
    pending = set(nodes)
    while pending:
        node = pending.pop()
        if not node.users and node.op == "call_function" and not node.is_impure():
            pending.update(each for each in node.all_input_nodes if not isinstance(value(each), torch.SymInt))
            node.graph.erase_node(node)
