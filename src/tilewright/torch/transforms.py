"""`torch.func` and forward-mode differentiation, which a registered operator's gradient formula does not serve.

Only the product has rules here. Under a transform, what follows it is left to PyTorch. This module is imported
at its first use.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.torch import rules
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import layouts_of, needed_operands, operand_gradients
from tilewright.torch.operators import MATMUL, mapped_product


class _Product(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(a: Tensor, b: Tensor) -> Tensor:
        return MATMUL(a, b)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        return operand_gradients(_Product.apply, gradient, layouts_of(a, b), *needed_operands(ctx, a, b))

    @staticmethod
    def jvp(ctx: Any, a_tangent: Tensor, b_tangent: Tensor) -> Tensor:
        # PyTorch calls this with forward mode off, which would make every enclosing jvp's derivative of it zero.
        with forward_ad._set_fwd_grad_enabled(True):
            # There is only one level, and compiled code enters it without telling `forward_ad`.
            a, b = (forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors)
            return _Product.apply(a_tangent, b) + _Product.apply(a, b_tangent)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, int | None], a: Tensor, b: Tensor) -> tuple[Tensor, int]:
        return mapped_product(_Product.apply, info, axes, a, b)


# Dynamo would trace through the Function, and lose its rules. Saying so loads Dynamo, which takes a second or two.
torch.compiler.allow_in_graph(_Product)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    a, b = autocast_inputs(a, b)
    rules.matmul_shape(a, b)
    return _Product.apply(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None) -> Tensor:
    x, weight, bias = autocast_inputs(x, weight, bias)
    rules.linear_shape(x, weight, bias, activation, residual)
    result = _Product.apply(x, weight.t())
    result = result if bias is None else result + bias
    result = ACTIVATIONS[activation].unfused(result)
    return result if residual is None else result + residual
