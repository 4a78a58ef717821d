"""The operators' gradients, as further products.

`torch.library.register_autograd` would add several times a launch's cost to each call, and cannot keep a second
result of the kernel, as the activation's derivative needs.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.api.arrays.torch_kind import has_tangent
from tilewright.torch import kernels
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.functions import is_unobserved, matmul
from tilewright.torch.operators import LIBRARY, LINEAR, LINEAR_WITH_PREACTIVATION, MATMUL, Multiply


class _Layout(NamedTuple):
    """All that an operand's own gradient needs of it. Only the other operand's gradient needs its values."""

    shape: tuple[int, ...]
    is_column_major: bool


def layouts_of(*operands: Tensor) -> list[_Layout]:
    return [_Layout(tuple(each.shape), each.ndim > 1 and bool(each.stride(-2) == 1)) for each in operands]


def operand_gradients(
    multiply: Multiply, gradient: Tensor, layouts: list[_Layout], a: Tensor | None, b: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of `a` and `b` in `a @ b`. Each is computed if the other operand is given."""
    a_is_vector, b_is_vector = (len(layout.shape) == 1 for layout in layouts)
    gradient = gradient.unsqueeze(-1) if b_is_vector else gradient
    gradient = gradient.unsqueeze(-2) if a_is_vector else gradient
    grad_a = grad_b = None
    if b is not None:
        grad_a = _summed_product(multiply, gradient, b.unsqueeze(0) if b_is_vector else b.mT, layouts[0])
    if a is not None:
        grad_b = _summed_product(multiply, a.unsqueeze(1) if a_is_vector else a.mT, gradient, layouts[1])
    return grad_a, grad_b


def _summed_product(multiply: Multiply, left: Tensor, right: Tensor, layout: _Layout) -> Tensor:
    """`left @ right` in an operand's layout, summed over the batch axes along which that operand was broadcast.

    Those axes join K, so the sum is made in the accumulator, and no product is stored for each of their indices.
    """
    rank = max(left.ndim, right.ndim) - 2
    own_batch = (1,) * (rank - len(layout.shape[:-2])) + layout.shape[:-2]
    if summed := [axis for axis in range(rank) if own_batch[axis] == 1]:
        left, right = (x.reshape((1,) * (rank + 2 - x.ndim) + x.shape) for x in (left, right))
        kept = [axis for axis in range(rank) if axis not in summed]
        k = prod([left.shape[axis] for axis in (*summed, -1)])
        left, right = left.permute(*kept, -2, *summed, -1), right.permute(*kept, *summed, -2, -1)
        left = left.reshape(*left.shape[: len(kept) + 1], k)
        right = right.reshape(*right.shape[: len(kept)], k, right.shape[-1])
    # Autograd would copy a gradient whose layout is not its parameter's.
    product = multiply(right.mT, left.mT).mT if layout.is_column_major else multiply(left, right)
    return product.reshape(layout.shape)


def needed_operands(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """An operand is kept only for the other's gradient, so the input of a frozen layer can be freed."""
    for_a, for_b = ctx.needs_input_grad[:2]
    return a if for_b else None, b if for_a else None


class _Matmul(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.layouts = layouts_of(a, b)
        ctx.save_for_backward(*needed_operands(ctx, a, b))
        return matmul(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return operand_gradients(matmul, gradient, ctx.layouts, *ctx.saved_tensors)


class _Linear(torch.autograd.Function):  # type: ignore[misc]
    """Gives the result, and the preactivation or None. As an output, the preactivation has a second derivative."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        x, weight, bias, activation, residual, _, with_preactivation = arguments
        if is_unobserved(x, weight, bias, residual):
            outputs = kernels.linear(*arguments)
        else:
            outputs = (LINEAR_WITH_PREACTIVATION if with_preactivation else LINEAR)(*arguments[:-1])
        result, preactivation = outputs if with_preactivation else (outputs, None)
        ctx.layouts, ctx.activation, ctx.dtype = layouts_of(x, weight.t()), activation, x.dtype
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*needed_operands(ctx, x, weight), preactivation)
        return result, preactivation

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, preactivation = ctx.saved_tensors
        if grad_result is not None and any(ctx.needs_input_grad[:3]):
            passed = ACTIVATIONS[ctx.activation].backward(grad_result.to(ctx.dtype), preactivation)
            grad_pre = passed if grad_pre is None else grad_pre + passed
        grad_x = grad_b = None
        if grad_pre is not None:
            grad_x, grad_b = operand_gradients(matmul, grad_pre, ctx.layouts, x, None if weight is None else weight.t())
        # Autograd sums an addend's gradient over the axes along which it was broadcast.
        gradients = (grad_x, None if grad_b is None else grad_b.t(), grad_pre, None, grad_result, None, None)
        return tuple(each if wanted else None for each, wanted in zip(gradients, ctx.needs_input_grad, strict=True))


def _record_linear(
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


def register_gradient(operator: Any, record: Callable[..., Any]) -> None:
    def record_if_needed(*arguments: Any) -> Any:
        records = torch.is_grad_enabled()
        # A Function refuses a tangent, which would be lost below autograd.
        if any(isinstance(x, Tensor) and ((records and x.requires_grad) or has_tangent(x)) for x in arguments):
            return record(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    LIBRARY.impl(operator, record_if_needed, "Autograd")


register_gradient(MATMUL, _Matmul.apply)
register_gradient(LINEAR, partial(_record_linear, False))
register_gradient(LINEAR_WITH_PREACTIVATION, partial(_record_linear, True))
