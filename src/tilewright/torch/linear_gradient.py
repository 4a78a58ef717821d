"""The gradients of `linear`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.torch import kernels
from tilewright.torch.autograd import product, recorder, register_gradient, weight_gradient
from tilewright.torch.dispatch import is_direct
from tilewright.torch.gating import gate_gradients
from tilewright.torch.operators import LINEAR, LINEAR_WITH_PREACTIVATION
from tilewright.torch.shortcuts import Launch, Shortcuts


class _Affine(torch.autograd.Function):  # type: ignore[misc]
    """A layer's own call, with no activation or residual. It is the commonest by far, so it does the least."""

    @staticmethod
    def forward(ctx: Any, launch: Launch, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        result = launch((x, weight) if bias is None else (x, weight, bias))
        _, for_x, for_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.weight_strides = weight.stride()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = through_product(gradient, x, weight, ctx.weight_strides)
        return None, grad_x, grad_weight, gradient if ctx.needs_input_grad[3] else None  # Autograd sums its rows.


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """Gives the result, and the preactivation or None. As an output, the preactivation has a second derivative."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, activation, residual, _, with_preactivation = arguments
        if is_direct(x, weight, bias, residual):
            outputs = kernels.linear(*arguments)
        else:
            outputs = (LINEAR_WITH_PREACTIVATION if with_preactivation else LINEAR)(*arguments[:-1])
        result, preactivation = outputs if with_preactivation else (outputs, None)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None, preactivation)
        ctx.weight_strides, ctx.activation, ctx.dtype = weight.stride(), activation, x.dtype
        ctx.bias_shape = bias.shape if for_bias else None
        ctx.set_materialize_grads(False)
        return result, preactivation

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, preactivation = ctx.saved_tensors
        grad_x = grad_weight = grad_bias = None
        if grad_result is not None and any(ctx.needs_input_grad[:3]):
            if ctx.activation is None:
                passed = grad_result.to(ctx.dtype)
            else:
                bias_shape = ctx.bias_shape if grad_pre is None else None
                passed, grad_bias = _through_activation(ctx.activation, grad_result, preactivation, bias_shape)
            grad_pre = passed if grad_pre is None else grad_pre + passed
        if grad_pre is not None:
            grad_x, grad_weight = through_product(grad_pre, x, weight, ctx.weight_strides)
        # Autograd sums an addend's gradient over the axes along which it was broadcast.
        gradients = (grad_x, grad_weight, grad_pre if grad_bias is None else grad_bias, None, grad_result, None, None)
        return tuple([each if wanted else None for each, wanted in zip(gradients, ctx.needs_input_grad, strict=True)])


def through_product(gradient: Tensor, x: Any, weight: Any, weight_strides: tuple[int, ...]) -> tuple[Any, Any]:
    """The gradients of `x` and `weight`. Each is computed if the other is given."""
    if len(weight_strides) == 1:
        grad_x, grad_weight = through_product(gradient[..., None], x, None if weight is None else weight[None], (0, 1))
        return grad_x, None if grad_weight is None else grad_weight[0]
    grad_x = None if weight is None else product(gradient, weight)
    return grad_x, None if x is None else weight_gradient(gradient, x, weight_strides)


def _through_activation(
    activation: str, gradient: Tensor, preactivation: Tensor, bias_shape: tuple[int, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """The preactivation's gradient; and from the same kernel the bias's, if it can give that whole."""
    is_row = preactivation.ndim > 1 and bias_shape == preactivation.shape[-1:]
    results = gate_gradients(activation, gradient, [preactivation], with_sums=is_row)
    return results[0], results[1] if is_row else None


_record_affine, _record_any = recorder(_Affine), recorder(_Linear)
AFFINE = Shortcuts(kernels.linear_key, _record_affine)
"""To `linear` with at most a bias."""


def record_linear(
    x: Tensor, weight: Tensor, bias: Any, activation: str | None, residual: Any, batch_invariant: bool
) -> Tensor:
    """For a call that skips the dispatcher."""
    if activation is None and residual is None and not batch_invariant:
        return _record_affine(lambda inputs: kernels.linear(*inputs), x, weight, bias)
    return _record_any(x, weight, bias, activation, residual, batch_invariant, activation is not None)[0]


def _record_operator(
    gives_both: bool,
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    batch_invariant: bool = False,
) -> Any:
    with_preactivation = gives_both or activation is not None
    outputs = _Linear.apply(x, weight, bias, activation, residual, batch_invariant, with_preactivation)
    return outputs if gives_both else outputs[0]


register_gradient(LINEAR, partial(_record_operator, False))
register_gradient(LINEAR_WITH_PREACTIVATION, partial(_record_operator, True))
