"""The gradients of `linear`."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.gemm.epilogue import reductions
from tilewright.gemm.epilogue.derivative import with_slope
from tilewright.gemm.epilogue.encoding import encode
from tilewright.gemm.epilogue.trace import Scalar, trace
from tilewright.torch import kernels
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.autograd import layouts_of, needed_operands, operand_gradients, product, register_gradient
from tilewright.torch.dispatch import is_direct
from tilewright.torch.fused.autograd import fused, without_k
from tilewright.torch.operators import LINEAR, LINEAR_WITH_PREACTIVATION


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
        ctx.layouts, ctx.activation, ctx.dtype = layouts_of(x, weight.t()), activation, x.dtype
        ctx.bias_shape = tuple(bias.shape) if ctx.needs_input_grad[2] else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*needed_operands(ctx, x, weight), preactivation)
        return result, preactivation

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, preactivation = ctx.saved_tensors
        grad_bias = None
        if grad_result is not None and any(ctx.needs_input_grad[:3]):
            if ctx.activation is None:
                passed = grad_result.to(ctx.dtype)
            else:
                bias_shape = ctx.bias_shape if grad_pre is None else None
                passed, grad_bias = through_activation(ctx.activation, grad_result, preactivation, bias_shape)
            grad_pre = passed if grad_pre is None else grad_pre + passed
        grad_x = grad_b = None
        if grad_pre is not None:
            grad_x, grad_b = operand_gradients(
                product, grad_pre, ctx.layouts, x, None if weight is None else weight.t()
            )
        # Autograd sums an addend's gradient over the axes along which it was broadcast.
        grad_bias = grad_pre if grad_bias is None else grad_bias
        gradients = (grad_x, None if grad_b is None else grad_b.t(), grad_bias, None, grad_result, None, None)
        return tuple(each if wanted else None for each, wanted in zip(gradients, ctx.needs_input_grad, strict=True))


def through_activation(
    activation: str, gradient: Tensor, preactivation: Tensor, bias_shape: tuple[int, ...] | None
) -> tuple[Tensor, Tensor | None]:
    """The preactivation's gradient; and from the same kernel the bias's, if it can give that whole."""
    shape, dtype = tuple(preactivation.shape), preactivation.dtype
    is_row = len(shape) > 1 and bias_shape == shape[-1:]
    formula, scalars = _backward_formula(activation, tuple(range(len(shape) - 1)) if is_row else ())
    empties = without_k((*shape[:-1], 0), (0, *shape[-1:]), dtype, preactivation.device)
    results = fused(*empties, (gradient, preactivation), formula, scalars, (dtype,) * (1 + is_row))
    return results[0], results[1] if is_row else None


@lru_cache(256)
def _backward_formula(activation: str, summed: tuple[int, ...]) -> tuple[str, tuple[Scalar, ...]]:
    def epilogue(_: Any, gradient: Any, preactivation: Any) -> tuple[Any, ...]:
        passed = gradient * with_slope(ACTIVATIONS[activation].fused, preactivation)[1]
        return (passed, reductions.sum(passed, summed)) if summed else (passed,)

    found = trace(1, 1, None, epilogue, (object(), object()))
    return encode(found.formula), found.scalars


def record_linear(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    batch_invariant: bool = False,
) -> Tensor:
    return _Linear.apply(x, weight, bias, activation, residual, batch_invariant, activation is not None)[0]


def _record_both(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    batch_invariant: bool = False,
) -> Any:
    return _Linear.apply(x, weight, bias, activation, residual, batch_invariant, True)


register_gradient(LINEAR, record_linear)
register_gradient(LINEAR_WITH_PREACTIVATION, _record_both)
