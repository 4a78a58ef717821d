"""A block's fused products, on tensors that have memory. Weights are [N, K]."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

import tilewright as tw
from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.torch import rules
from tilewright.torch.gating import Hidden, through_gate
from tilewright.torch.kernels import linear_call, precision_for
from tilewright.torch.quantised.words import Description
from tilewright.torch.requests import traced_request
from tilewright.torch.shortcuts import Shortcuts


class Operands(NamedTuple):
    """Of the first product. The gate's come before the up's."""

    weights: list[Tensor]
    biases: list[Tensor]
    description: str | None = None
    """If the weights are quantised words."""


class Backward(NamedTuple):
    """For `dy @ down`, with the preactivations as its operands. With no down layer, K is 0 and `dy` comes before them.

    It gives their gradients; those summed over the rows, `for_biases`; and the hidden value, `for_down`.
    """

    activation: str
    has_down: bool
    for_biases: bool
    for_down: bool

    def options(self) -> dict[str, Any]:
        def epilogue(acc: Any, *operands: Any) -> tuple[Any, ...]:
            gradients, hidden = through_gate(self.activation, *[acc] * self.has_down, *operands)
            sums = [tw.sum(each, -2) for each in gradients] if self.for_biases else []
            return *gradients, *sums, *[hidden] * self.for_down

        return {"epilogue": epilogue}


def hidden(x: Tensor, operands: Operands, fused: Hidden, only_cached: bool = False) -> Any:
    """With `only_cached`, it gives None for layouts that it has not run before."""
    (weights, biases, description), precision = operands, precision_for(x)
    key, inputs = (fused, len(biases), precision, description), (x, *weights, *biases)
    result = PLANS.run(key, inputs, traced_request(fused, len(biases), precision).scalars, None, fused.is_gated)
    if result is not None or only_cached:
        return result
    call = hidden_call(x, operands, fused)
    call.arrays = inputs  # The cache is to know the weights as they come, neither transposed nor wrapped.
    return call.run(key)


@lru_cache(256)
def hidden_shortcuts(activation: str, is_gated: bool, biases: int) -> Shortcuts:
    """To `hidden`, for dense weights, when nothing is kept. Its inputs are x, the weights and then the biases."""
    fused = Hidden(activation, False, is_gated)
    scalars = traced_request(fused, biases, "full").scalars
    return Shortcuts(lambda x, *_: (fused, biases, precision_for(x), None), scalars=scalars)


def hidden_call(x: Tensor, operands: Operands, fused: Hidden) -> Call:
    (weights, biases, description), matrices = operands, list[Any]()
    for weight, bias in zip(weights, biases or [None] * len(weights), strict=True):
        if description is None:
            rules.linear_shape(x, weight, bias, None, None)
            matrices.append(weight.t())
        else:
            rules.quantised_linear_shape(x, weight, Description.parse(description).shape, bias)
            matrices.append(Description.parse(description).packed(weight).T)
    request = traced_request(fused, len(biases), "full" if description else precision_for(x))
    return Call(request.with_options(out_dtype=x.dtype)._replace(inputs=(x, *matrices, *biases)), None)


def down_into(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    key = "block.down", bias is None, precision_for(hidden)
    inputs = (hidden, weight) if bias is None else (hidden, weight, bias)
    if PLANS.run(key, inputs, (), out) is None:
        call = down_call(out, hidden, weight, bias)
        call.arrays = *inputs, out
        call.run(key)


def down_call(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    return Call(linear_call(hidden, weight, bias, None, None, False).request, out)


def backward(dy: Tensor, down: Tensor | None, preactivations: Sequence[Tensor], fused: Backward) -> tuple[Tensor, ...]:
    multiplied = (dy.new_empty(len(dy), 0), dy.new_empty(0, dy.shape[1]), dy) if down is None else (dy, down)
    inputs = (*multiplied, *preactivations)
    key = fused, len(inputs) - 2, precision_for(dy)
    request = traced_request(*key)
    results: tuple[Tensor, ...] | None = PLANS.run(key, inputs, request.scalars, None)
    return results or Call(request.with_options(out_dtype=dy.dtype)._replace(inputs=inputs), None).run(key)
