"""tilewright.torch.linear_cross_entropy."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.dispatch import is_transforming
from tilewright.torch.loss.operators import cross_entropy, unfused_cross_entropy
from tilewright.torch.operators import LIBRARY, register_autocast
from tilewright.torch.rules import check_tensors

REDUCTIONS = ("mean", "sum", "none")


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of the logits `x @ weight.T + bias`, with exact gradients, and without holding all the logits.

    The result is f32, or f64 for f64. The host never waits for the device.

    Args:
        x: Of shape (..., H), in f64, f32, f16 or bf16.
        weight: Of shape (V, H), and of `x`'s type.
        target: Of shape (...), in int64 or int32. Each is a class below V, or `ignore_index`.
        bias: Of shape (V,), and of `x`'s type.
        ignore_index: A token with this target has no loss and no gradient, and the mean does not count it.
        reduction: "mean", "sum", or "none" for each token's loss.

    Raises:
        IndexError: A target on the CPU is out of range. On a GPU, its loss and its gradients are NaN instead.
    """
    for name, tensor in (("x", x), ("weight", weight), ("target", target), ("bias", x if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but is {reduction!r}")
    if is_transforming():
        x, weight, bias = autocast_inputs(x, weight, bias)
        return _over_tokens(unfused_cross_entropy, x, weight, bias, target, ignore_index, reduction)
    return LINEAR_CROSS_ENTROPY(x, weight, bias, target, ignore_index, reduction)


def _over_tokens(
    loss_of: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    reduction: str,
) -> Tensor:
    _check(x, weight, bias, target)
    loss = loss_of(x.reshape(target.numel(), x.shape[-1]), weight, bias, target.flatten(), ignore_index, reduction)
    return loss.view(target.shape) if reduction == "none" else loss


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> None:
    """This runs on fake tensors too, whose sizes may be symbols."""
    check_tensors(x=x, weight=weight, bias=bias)
    if target.dtype not in (torch.int64, torch.int32) or target.layout is not torch.strided or target.is_nested:
        raise TypeError(f"target must be a dense tensor of int64 or int32, but is {target.layout} and {target.dtype}")
    if target.device != x.device:
        raise ValueError(f"x is on {x.device} but target is on {target.device}")
    if weight.ndim != 2 or x.shape != (*target.shape, weight.shape[1]):
        shapes = f"x has shape {tuple(x.shape)}, weight has {tuple(weight.shape)} and target has {tuple(target.shape)}"
        raise ValueError(f"{shapes}: they must be (..., H), (V, H) and (...)")
    if weight.shape[0] == 0:
        raise ValueError("weight has no rows, so there are no classes")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}, but must have one element for each of weight's rows")


# It stays whole in an exported program, which can then decide at each call whether to make gradients.
LIBRARY.define(
    "linear_cross_entropy(Tensor x, Tensor weight, Tensor? bias, Tensor target, int ignore_index, str reduction) "
    "-> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LINEAR_CROSS_ENTROPY = torch.ops.tilewright.linear_cross_entropy.default
LIBRARY.impl(LINEAR_CROSS_ENTROPY, partial(_over_tokens, cross_entropy), "CompositeImplicitAutograd")
register_autocast(LINEAR_CROSS_ENTROPY)
