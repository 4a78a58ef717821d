"""The product's gradients, as further products, and how an operator gets its gradient.

`torch.library.register_autograd` would add several times a launch's cost to each call, and cannot keep a second
result of the kernel, as the activation's derivative needs.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.api.arrays.torch_kind import has_tangent
from tilewright.torch import kernels
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.dispatch import is_direct, is_recorded, is_transforming
from tilewright.torch.operators import LIBRARY, MATMUL, Multiply
from tilewright.torch.shortcuts import Shortcuts

_SHORTCUTS = Shortcuts(kernels.matmul_key)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, by the shortest route that all who are watching can follow."""
    if (result := _SHORTCUTS.take((a, b))) is not None:
        return result
    if is_transforming():
        import tilewright.torch.transforms as transforms

        return transforms.matmul(a, b)
    if not is_direct(a, b):
        return MATMUL(a, b)
    if _is_any_autocast_enabled():
        a, b = autocast_inputs(a, b, names=("a", "b"))
    return _record_matmul(a, b) if is_recorded(a, b) else kernels.matmul(a, b)


def as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])


def weight_gradient(gradient: Tensor, x: Tensor, weight_strides: tuple[int, ...]) -> Tensor:
    """From that of `x @ weight.T`. It has the weight's layout, or autograd would copy it."""
    gradient, x = as_rows(gradient), as_rows(x)
    return product(gradient.t(), x) if weight_strides[1] == 1 else product(x.t(), gradient).t()


def recorder(function: Any) -> Callable[..., Any]:
    """A Function's `apply`, without the Python around it. That is for `torch.func`, and costs as much as a launch."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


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
        return kernels.matmul(a, b) if is_direct(a, b) else MATMUL(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return operand_gradients(product, gradient, ctx.layouts, *ctx.saved_tensors)


def register_gradient(operator: Any, record: Callable[..., Any]) -> None:
    def record_if_needed(*arguments: Any) -> Any:
        flat = [x for each in arguments for x in (each if isinstance(each, list) else (each,))]
        tensors = [x for x in flat if isinstance(x, Tensor)]
        # A Function refuses a tangent, which would be lost below autograd.
        if is_recorded(*tensors) or any(map(has_tangent, tensors)):
            return record(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    LIBRARY.impl(operator, record_if_needed, "Autograd")


_record_matmul = recorder(_Matmul)
register_gradient(MATMUL, _Matmul.apply)
