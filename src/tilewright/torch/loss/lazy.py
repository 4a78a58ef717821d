"""A head's logits as a tensor that is computed at its first use, unless that use is `F.cross_entropy`.

To autograd they are an ordinary result of the head, but their memory is one NaN. To be computed, the same object takes
its data and becomes a plain tensor, as an `UninitializedParameter` does. So it keeps its place in the graph.

Whatever bypasses `__torch_function__` would read the NaN, so `head` and `output` keep lazy logits from users' code.
"""

from math import nan
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree

from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import as_rows
from tilewright.torch.linear_gradient import through_product
from tilewright.torch.loss.detour import Detour, Watch
from tilewright.torch.loss.function import REDUCTIONS, linear_cross_entropy
from tilewright.torch.operators import LINEAR
from tilewright.torch.rules import accumulator_dtype, linear_shape

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad", "grad_fn")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
}
_VIEWS = (Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.flatten)
_COPIES = (Tensor.float, Tensor.to, Tensor.contiguous, Tensor.clone)


class HeadCall:
    """What one call's logits share with their views and copies."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._given: Any = x, weight, bias
        self.inputs: Any = autocast_inputs(x, weight, bias)
        linear_shape(self.inputs[0], self.inputs[1], self.inputs[2], None, None)
        self.watch = Watch()
        self.has_fused = False

    def logits(self) -> Tensor:
        return _made_lazy(_Head.apply(*self.inputs), self)

    def values(self) -> Tensor:
        with torch.no_grad(), torch.autocast(self.inputs[0].device.type, enabled=False):
            return LINEAR(*self.inputs)  # Unlike the function, it ignores the transforms of `torch.func`.

    def copy_inputs(self) -> None:
        """For logits that outlast their model's call, and perhaps an optimiser's step. Autocast's copies will do."""
        pairs = zip(self.inputs, self._given, strict=True)
        self.inputs = [x.detach().clone() if x is not None and x is given else x for x, given in pairs]
        del self._given


class LazyLogits(Tensor):  # type: ignore[misc]
    """Its views, clones and conversions to a wider type are lazy too. Any other use computes it."""

    _call: HeadCall

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function in _METADATA:
                return function(*args, **kwargs)
            if function is functional.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if function in _VIEWS + _COPIES and (lazy := _derived(function, *args, **kwargs)) is not None:
                return lazy
        compute((args, kwargs))
        return function(*args, **kwargs)


def compute(tree: Any) -> None:
    """Turns the lazy logits in it into plain tensors."""
    for logits in _pytree.tree_leaves(tree):
        if type(logits) is LazyLogits:
            # They outlast the modes in which they are first read.
            with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(False), torch._C._DisableFuncTorch():
                compute(base := logits._base)
                values = logits._call.values().to(logits.dtype) if base is None else base.detach()
                logits.data = values.view(logits.shape)
                logits._call.watch.add(logits)
                del logits._call
                logits.__class__ = Tensor


def _made_lazy(placeholder: Tensor, call: HeadCall) -> Tensor:
    placeholder.__class__, placeholder._call = LazyLogits, call
    return placeholder


def _is_untouched(logits: Any) -> bool:
    """A view's base may have been computed, and edited."""
    return type(logits) is LazyLogits and type(logits._base) is not Tensor


def _derived(function: Any, logits: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
    """The function's result, if it can be lazy."""
    if not _is_untouched(logits) or "memory_format" in kwargs:
        return None
    if function in _VIEWS:
        is_reinterpreted = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
        return None if is_reinterpreted else _made_lazy(function(logits, *args, **kwargs), logits._call)
    result = function(sample := logits.new_empty(0), *args, **kwargs)
    if result is sample:
        return logits
    is_exact = result.dtype in (logits.dtype, accumulator_dtype(logits.dtype))
    if not is_exact or result.device != logits.device:
        return None
    return _made_lazy(_Copy.apply(logits, result.dtype), logits._call)


def _placeholder(shape: tuple[int, ...], dtype: Any, device: Any) -> Tensor:
    """It is no view, as autograd would forbid editing one that a Function had made."""
    return torch.full((), nan, dtype=dtype, device=device).expand(shape).data


class _Head(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.weight_strides, ctx.dtype, ctx.device = weight.stride(), x.dtype, x.device
        ctx.shapes = tuple(x.shape), tuple(weight.shape), (len(weight),)
        return _placeholder((*x.shape[:-1], len(weight)), x.dtype, x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:  # Only the fused loss has used them.
            if not torch.compiler.is_compiling():
                return None, None, None
            # Compiled autograd cannot add None to the loss's gradients.
            zero, wanted = torch.zeros((), dtype=ctx.dtype, device=ctx.device), ctx.needs_input_grad
            return tuple([zero.expand(shape) if wanted[place] else None for place, shape in enumerate(ctx.shapes)])
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = through_product(gradient, x, weight, ctx.weight_strides)
        return grad_x, grad_weight, as_rows(gradient).sum(0) if ctx.needs_input_grad[2] else None


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return _placeholder(logits.shape, dtype, logits.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None  # Autograd rounds it.


def _fused_loss(
    logits: Any, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    """None unless this is the first plain cross-entropy of a head's own logits."""
    if not _is_untouched(logits) or logits._call.has_fused or not _comes_from_head(logits):
        return None
    call = logits._call
    x, weight, bias = call.inputs
    has_options = label_smoothing or reduction not in REDUCTIONS or any(each is not None for each in others.values())
    has_classes = type(target) is Tensor and target.dtype is torch.int64 and target.device == x.device
    if has_options or not has_classes or target.ndim != 1 or logits.shape != (len(target), len(weight)):
        return None
    inputs, options = (as_rows(x), weight, target, bias), (ignore_index, reduction)
    with torch.autocast(x.device.type, enabled=False):  # The head may have run outside it.
        loss = linear_cross_entropy(*inputs, *options)
    loss = loss if torch.is_autocast_enabled(x.device.type) else loss.to(logits.dtype)
    call.has_fused = True
    stand_in = _Copy.apply(logits, logits.dtype)  # Unlike lazy logits, it keeps no copy of the weight alive.
    return Detour.apply(loss, stand_in, call.watch, inputs, options)


def _comes_from_head(logits: Tensor) -> bool:
    """Whether its gradient would reach the head as it is, and not be cut off or changed on the way."""
    node = logits.grad_fn
    while type(node).__name__ == "ViewBackward0" or isinstance(node, _Copy._backward_cls):
        node = node.next_functions[0][0]
    return isinstance(node, _Head._backward_cls)
