"""A block in training: two products forward, and the activation's derivative inside the first one back.

It keeps only the preactivations. The hidden value, which the down layer's gradient needs, is made again from them.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright.torch.autograd import as_rows, weight_gradient
from tilewright.torch.blocks import kernels
from tilewright.torch.functions import linear, matmul
from tilewright.torch.gating import Hidden, gate_gradients
from tilewright.torch.observers import is_eager, is_real


def recorded(x: Tensor, operands: kernels.Operands, fused: Hidden, down: Any, down_bias: Any) -> Tensor:
    """The down layer's result, or if `down` is None the hidden value."""
    result, hidden, *_ = _Block.apply(fused, x, down, down_bias, *operands.weights, *operands.biases)
    if down is not None:
        # Checkpointing stops its second run once the last tensor is saved. So, as in PyTorch, it skips this product.
        with torch.no_grad():
            kernels.down_into(result, hidden, down, down_bias)
    return result


class _Block(torch.autograd.Function):  # type: ignore[misc]
    """Gives the result, yet to be filled if there is a down layer; the hidden value for that; and the preactivations.

    As outputs, those have second derivatives.
    """

    @staticmethod
    def forward(ctx: Any, fused: Hidden, x: Tensor, down: Any, down_bias: Any, *parameters: Tensor) -> Any:
        count = 1 + fused.is_gated
        weights, biases = [*parameters[:count]], [*parameters[count:]]
        *preactivations, hidden = kernels.hidden(x, kernels.Operands(weights, biases), fused)
        for_x, for_weights = ctx.needs_input_grad[1], any(ctx.needs_input_grad[4 : 4 + count])
        ctx.save_for_backward(x if for_weights else None, down, *preactivations, *(weights if for_x else ()))
        ctx.fused, ctx.x_shape, ctx.strides = fused, x.shape, [x.stride() for x in (*weights, down) if x is not None]
        ctx.set_materialize_grads(False)
        if down is None:
            return hidden, None, *preactivations
        ctx.mark_non_differentiable(hidden)
        return x.new_empty(*x.shape[:-1], len(down)), hidden, *preactivations

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, _: None, *second_order: Tensor | None) -> tuple[Tensor | None, ...]:
        activation, count = ctx.fused.activation, len(second_order)
        x, down, *saved = ctx.saved_tensors
        preactivations, weights = [as_rows(each) for each in saved[:count]], saved[count:]
        _, _, for_down, for_down_bias, *for_parameters = ctx.needs_input_grad
        for_weights, for_biases = for_parameters[:count], for_parameters[count:]

        is_first_order = not torch.is_grad_enabled() and all(each is None for each in second_order)
        if dy is None:  # Only a second derivative has reached it, through the preactivations.
            dy = saved[0].new_zeros(*saved[0].shape[:-1], saved[0].shape[-1] if down is None else len(down))
        dy = as_rows(dy)
        if is_first_order and is_eager() and is_real(dy):
            fused = kernels.Backward(activation, down is not None, any(for_biases), for_down)
            results = list(kernels.backward(dy, down, preactivations, fused))
            hidden = results.pop() if for_down else None
            gradients, bias_gradients = results[:count], results[count:] or [None] * len(for_biases)
        else:
            grad_hidden = dy if down is None else matmul(dy, down)
            *gradients, hidden = gate_gradients(activation, grad_hidden, preactivations, with_hidden=True)
            gradients = [
                x if more is None else x + as_rows(more) for x, more in zip(gradients, second_order, strict=True)
            ]
            bias_gradients = gradients[: len(for_biases)]  # Autograd sums their rows.

        grad_down = weight_gradient(dy, hidden, ctx.strides[-1]) if for_down else None
        del hidden
        grad_x = None
        for gradient, weight in zip(gradients, weights, strict=False):
            grad_x = linear(gradient, weight.t(), residual=grad_x)
        weight_gradients = [
            weight_gradient(gradient, x, strides) if is_wanted else None
            for gradient, strides, is_wanted in zip(gradients, ctx.strides, for_weights, strict=False)
        ]
        grad_x = None if grad_x is None else grad_x.view(ctx.x_shape)
        return None, grad_x, grad_down, dy if for_down_bias else None, *weight_gradients, *bias_gradients
