"""The operators that multiply matrices, each as operands and a first few steps of an epilogue."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Node

from tilewright.torch import rules
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.backend.nodes import CONVERT, RESHAPES, argument, aten, hints, is_tensor, same_shape, value
from tilewright.torch.operators import LINEAR, MATMUL


class Product(NamedTuple):
    node: Node
    a: Node
    b: Node
    transposes_b: bool = False
    addends: tuple[Node, ...] = ()
    finish: Callable[..., Any] = lambda acc: acc
    """From the accumulators and the addends to the node's value."""

    @property
    def result(self) -> Tensor:
        return value(self.node)

    @property
    def is_batched(self) -> bool:
        return bool(value(self.b).ndim > 2)

    @property
    def is_empty(self) -> bool:
        return 0 in hints((*value(self.a).shape, *value(self.b).shape))

    @property
    def family(self) -> Hashable:
        """Equal for two that could be one gated product: they have one A, and Bs that are alike."""
        # An inference graph repeats the reshape of an input, and its conversion under autocast, for each layer.
        source, steps = self.a, []
        while source.target in RESHAPES or source.target is CONVERT:
            steps.append(value(source).dtype)
            source = source.args[0]
        return source, *steps, str(value(self.a).shape), str(value(self.b).shape), self.transposes_b


def _plain(node: Node) -> Product | None:
    a, b = node.args
    a_shape, b_shape = value(a).shape, value(b).shape
    are_matrices = min(len(a_shape), len(b_shape)) >= 2
    return (
        Product(node, a, b) if are_matrices and (len(b_shape) == 2 or same_shape(a_shape[:-2], b_shape[:-2])) else None
    )


def _scaled(node: Node) -> Product | None:
    (c, a, b), alpha, beta = node.args, argument(node, "alpha"), argument(node, "beta")
    if not all(isinstance(each, int | float) and each != 0 for each in (alpha, beta)):  # Zero also drops NaNs.
        return None
    return Product(node, a, b, addends=(c,), finish=lambda acc, c: acc * float(alpha) + c * float(beta))


def _linear(node: Node) -> Product | None:
    x, weight, bias, activation, residual, batch_invariant = (
        argument(node, name) for name in ("x", "weight", "bias", "activation", "residual", "batch_invariant")
    )

    def finish(acc: Any, *addends: Any) -> Any:
        result = ACTIVATIONS[activation].fused(acc if bias is None else acc + addends[0])
        return result if residual is None else result + addends[-1]

    if batch_invariant or value(x).ndim < 2 or value(weight).ndim < 2:
        return None
    return Product(node, x, weight, True, tuple(each for each in (bias, residual) if each is not None), finish)


_READERS = {
    aten.mm.default: _plain,
    aten.bmm.default: _plain,
    aten.addmm.default: _scaled,
    aten.baddbmm.default: _scaled,
    MATMUL: _plain,
    LINEAR: _linear,
}


def product_at(node: Node) -> Product | None:
    """None unless it is a product that the kernels can run."""
    if node.target not in _READERS or not is_tensor(node):
        return None
    if not all(is_tensor(each) and rules.is_plain(value(each)) for each in node.all_input_nodes):
        return None
    product = _READERS[node.target](node)
    return product if product and not product.result.is_meta and not product.is_empty else None
