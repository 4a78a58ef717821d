"""The steps of `kernels` as operators, with their fakes and flops, and the gradient that joins them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import register_flop_formula

from tilewright.torch.dispatch import is_recorded
from tilewright.torch.functions import linear
from tilewright.torch.loss import kernels
from tilewright.torch.loss.kernels import Gradients, empty_gradients, headroom
from tilewright.torch.operators import define
from tilewright.torch.recompute import recomputed_gradients
from tilewright.torch.rules import accumulator_dtype

_NO_GRADIENTS = (False, False, False)


def cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    """`x` is [T, H], and `target` is [T]."""
    if is_recorded(x, weight, bias):
        return _CrossEntropy.apply(x, weight, bias, target, ignore_index, reduction)
    losses, *_ = _FORWARD(x, weight, bias, target, ignore_index, _NO_GRADIENTS)
    return _reduced(losses, target, ignore_index, reduction)


def unfused_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    """It holds all the logits, and has derivatives of every order and kind."""
    logits = linear(x, weight, bias).to(accumulator_dtype(x.dtype))
    return functional.cross_entropy(logits, target.long(), ignore_index=ignore_index, reduction=reduction)


def _reduced(losses: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / (target != ignore_index).sum()


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    """A sum's gradients are made in the forward pass, while the logits are at hand, and only scaled in the backward.

    They are saved tensors, so autograd frees them straight after that, unless the graph is retained.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, target, ctx.ignore_index, ctx.reduction = arguments
        is_sum = ctx.reduction != "none"
        wanted = ctx.needs_input_grad[:3] if is_sum else _NO_GRADIENTS
        losses, normalisers, *gradients = _FORWARD(*inputs, target, ctx.ignore_index, wanted)
        # The caller may edit its losses in place.
        ctx.save_for_backward(*inputs, target, *(gradients if is_sum else (losses.clone(), normalisers)))
        return _reduced(losses, target, ctx.ignore_index, ctx.reduction)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, target, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():
            loss = partial(unfused_cross_entropy, target=target, ignore_index=ctx.ignore_index, reduction=ctx.reduction)
            return *recomputed_gradients(loss, (x, weight, bias), ctx.needs_input_grad[:3], grad_loss), None, None, None
        # What is ignored has no gradient, even if the loss's own is NaN, as after a division by no tokens.
        is_counted = target != ctx.ignore_index
        if ctx.reduction == "none":
            grad_losses = grad_loss.where(is_counted, 0)
            gradients = _BACKWARD(x, weight, bias, target, *kept, grad_losses, ctx.needs_input_grad[:3])
            return *gradients, None, None, None  # Autograd rounds them.
        count = is_counted.sum()
        scale = (grad_loss / count if ctx.reduction == "mean" else grad_loss).where(count > 0, 0) / headroom(x.dtype)
        return *[None if each is None else _SCALED(each, scale, x.dtype) for each in kept], None, None, None


def _fake_forward(x: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor | None, ...]:
    losses, normalisers = (x.new_empty(x.shape[0], dtype=accumulator_dtype(x.dtype)) for _ in range(2))
    return losses, normalisers, *empty_gradients(x, weight, others[-1])


def _fake_backward(x: Tensor, weight: Tensor, *others: Any) -> Gradients:
    return empty_gradients(x, weight, others[-1])


def _flops(x: Tensor, weight: Tensor, *others: Any, out_val: Any) -> Any:
    for_x, for_weight, _ = others[-1]
    return 2 * x.shape[0] * weight.numel() * (1 + for_x + for_weight)


_INPUTS, _GRADIENTS = "Tensor x, Tensor weight, Tensor? bias, Tensor target", "Tensor?, Tensor?, Tensor?"
_FORWARD = define(
    "cross_entropy_forward",
    f"({_INPUTS}, int ignore_index, bool[] wanted) -> (Tensor, Tensor, {_GRADIENTS})",
    kernels.forward,
    _fake_forward,
)
_BACKWARD = define(
    "cross_entropy_backward",
    f"({_INPUTS}, Tensor losses, Tensor normalisers, Tensor grad_losses, bool[] wanted) -> ({_GRADIENTS})",
    kernels.backward,
    _fake_backward,
)
_SCALED = define(
    "cross_entropy_scaled",
    "(Tensor gradient, Tensor scale, ScalarType dtype) -> Tensor",
    kernels.scaled,
    lambda gradient, scale, dtype: gradient.new_empty(gradient.shape, dtype=dtype),
)
register_flop_formula([_FORWARD.overloadpacket, _BACKWARD.overloadpacket], get_raw=True)(_flops)
