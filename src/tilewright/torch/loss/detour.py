"""A fused loss never makes the logits' gradient. If a program asks for that, the backward pass goes by the logits."""

import weakref
from typing import Any

import torch
from torch import Tensor

from tilewright.torch.functions import linear
from tilewright.torch.rules import accumulator_dtype


class Watch:
    """Follows the logits that a program has been given, without keeping them alive."""

    def __init__(self) -> None:
        self._logits: list[weakref.ref[Tensor]] = []
        self._hooks: list[dict[int, Any]] = []

    def add(self, logits: Tensor) -> None:
        if (node := logits.grad_fn) is None:
            return
        self._logits.append(weakref.ref(logits))
        for register in (logits.register_hook, node.register_prehook, node.register_hook):
            with register(lambda *_: None) as handle:  # Later hooks join its table, which outlives the tensor.
                self._hooks.append(handle.hooks_dict_ref())

    def may_want_gradient(self) -> bool:
        """In the backward pass that is now running."""
        if torch.compiler.is_compiling():  # Compiled autograd cannot tell.
            return len(self._logits) > 0
        alive = [logits for each in self._logits if (logits := each()) is not None]
        has_chosen_inputs = not torch.autograd._is_checkpoint_valid()  # As in `torch.autograd.grad`.
        return any(self._hooks) or any(has_chosen_inputs or each.retains_grad for each in alive)


class Detour(torch.autograd.Function):  # type: ignore[misc]
    """Passes a fused loss on. Its gradient goes back the same way, or to the `logits`, whose values are not read."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, watch: Watch, inputs: tuple[Any, ...], options: tuple[int, str]
    ) -> Tensor:
        """`inputs` and `options` are the arguments of `linear_cross_entropy`."""
        ctx.logits, ctx.watch, ctx.options = logits, watch, options  # A hook on saved tensors would expand the logits.
        ctx.save_for_backward(*[each if each is None else each.detach() for each in inputs])
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.watch.may_want_gradient():
            return gradient, None, None, None, None
        x, weight, target, bias = ctx.saved_tensors
        logits = linear(x, weight, bias).to(gradient.dtype)  # The program may have edited its own.
        if torch.is_grad_enabled():  # A second derivative must pass through the program's.
            values, logits = logits, ctx.logits.view(logits.shape)
            logits.data = values
        for_loss = torch.zeros_like(gradient) if torch.compiler.is_compiling() else None  # It cannot add None.
        return for_loss, _logits_gradient(gradient, logits, target, *ctx.options), None, None, None


def _logits_gradient(gradient: Tensor, logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    is_counted = target != ignore_index
    scale = (gradient / is_counted.sum() if reduction == "mean" else gradient).where(is_counted, 0)
    is_target = torch.arange(logits.shape[1], device=logits.device) == target[:, None]
    wide = accumulator_dtype(logits.dtype)
    return (logits.softmax(-1, dtype=wide) - is_target.to(wide)) * scale[:, None]
