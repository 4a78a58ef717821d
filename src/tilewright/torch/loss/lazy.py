"""A head's logits as a tensor that is computed at its first use, unless that use is `F.cross_entropy`.

To autograd they are an ordinary result of the head. The laziness lies below it, in `__torch_dispatch__`. So views,
in-place edits, hooks and custom Functions, such as `DistributedDataParallel`'s, keep their gradients.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import functional
from torch.utils import _pytree

from tilewright.api.arrays.torch_kind import never_compiled
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import as_rows, weight_gradient
from tilewright.torch.functions import linear, matmul
from tilewright.torch.loss.function import REDUCTIONS, linear_cross_entropy
from tilewright.torch.rules import linear_shape

_aten = torch.ops.aten
_READ_MEMORY = {
    *(Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__cuda_array_interface__.__get__),
    *(Tensor.data_ptr, Tensor.storage, Tensor.untyped_storage, Tensor.is_shared, Tensor.share_memory_),
    *(Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.apply_, Tensor.map_),
}
"""These bypass the dispatcher."""
_WATCH_GRADIENT = (Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)
_PASS_GRADIENT_ON = ("ViewBackward0", "ToCopyBackward0", "CloneBackward0")


class HeadCall:
    """One call of a head, while its model runs."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._given: Any = weight, bias
        x, weight, bias = autocast_inputs(x, weight, bias)
        linear_shape(x, weight, bias, None, None)
        self.inputs: Any = x, weight, bias
        """What a fused loss takes. It is None once the model has returned."""
        self.is_watched = False
        """Whether anyone has asked for the logits' gradient, which a fused loss never makes."""
        self.has_fused = False

    def logits(self) -> Tensor:
        _watch_data_assignments()
        x, *parameters = self.inputs
        operands = _Operands(x.detach().clone(), [each for each in parameters if each is not None])
        self._operands = weakref.ref(operands)
        return _Head.apply(*self.inputs, self, _Memory(operands, x.dtype))

    def close(self) -> None:
        """Logits that are still lazy must outlast an optimiser's step, which may not even change a version counter.

        The copy waits until now, when the loss has freed its chunk of logits. Autocast has made one already.
        """
        if operands := self._operands():
            pairs = zip(operands.parameters, self._given, strict=False)
            operands.keep([x.detach().clone() if x is given and x.requires_grad else x.detach() for x, given in pairs])
        self.inputs = None


class _Operands:
    """What the logits are computed from."""

    def __init__(self, x: Tensor, parameters: list[Tensor]) -> None:
        self.x = x
        self.keep(parameters)

    def keep(self, parameters: list[Tensor]) -> None:
        self.parameters, self._versions = parameters, [each._version for each in parameters]

    def multiply(self) -> Tensor:
        if [each._version for each in self.parameters] != self._versions:
            raise RuntimeError(
                "these logits had not been computed yet, and their head's weight or bias has since changed in place; "
                "read them before changing it"
            )
        with torch.no_grad(), torch.autocast(self.x.device.type, enabled=False):
            return linear(self.x, *self.parameters)


@dataclass
class _Memory:
    """What the logits share with their views. The values replace the operands."""

    operands: _Operands | None
    dtype: Any
    _values: Any = None

    def values(self) -> Tensor:
        if self.operands:
            with torch.inference_mode(False):  # They may be used again outside it.
                self._values, self.operands = self.operands.multiply().to(self.dtype), None
        return self._values


class LazyLogits(Tensor):  # type: ignore[misc]
    """Its views, clones and conversions to a wider type are lazy too. Anything else gives a plain tensor."""

    _call: HeadCall
    _memory: _Memory

    @staticmethod
    def __new__(cls, call: HeadCall, memory: _Memory, shape: tuple[int, ...], device: Any) -> Any:
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=memory.dtype, device=device)
        logits._call, logits._memory = call, memory
        torch._C._set_throw_on_mutable_data_ptr(logits)  # Or a C++ extension would get a null pointer.
        return logits

    @classmethod
    @never_compiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is functional.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if function in _READ_MEMORY:
                with unset_fake_temporarily():  # The compiler asks for the storage of an input's base.
                    args = _pytree.tree_map_only(cls, cls._plain_view, args)
            elif function == Tensor.data.__set__:
                args = args[0], args[1].detach()
                args[0]._memory = _Memory(None, args[1].dtype, args[1])
            elif function in _WATCH_GRADIENT:
                for each in _pytree.tree_leaves((args, kwargs)):
                    if isinstance(each, cls):
                        each._call.is_watched = True
            return function(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and (lazy := first._derived(function, *args[1:], **kwargs)) is not None:
            return lazy
        args, kwargs = _pytree.tree_map_only(cls, cls._values, (args, kwargs))
        result = function(*args, **kwargs)
        if isinstance(first, cls) and torch.Tag.inplace_view in function.tags:  # Such as `squeeze_` and `set_`.
            first._memory = _Memory(None, result.dtype, result)
            with torch._C._DisableTorchDispatch():
                first.set_(result)
        return result

    def _derived(self, function: Any, /, *args: Any, **kwargs: Any) -> Tensor | None:
        """The function's result, if it can be lazy."""
        memory, shape = self._memory, self.shape
        if not (memory.operands and self.is_contiguous()):
            return None
        if function is _aten.view.default:
            shape = torch.empty(shape, device="meta").view(*args).shape
        elif function in (_aten.clone.default, _aten._to_copy.default):
            dtype = kwargs.pop("dtype", self.dtype)
            if kwargs or dtype not in (self.dtype, torch.promote_types(self.dtype, torch.float32)):
                return None
            memory = _Memory(memory.operands, dtype)
        else:
            return None
        return LazyLogits(self._call, memory, shape, self.device)

    def _values(self) -> Tensor:
        return self._memory.values().as_strided(self.shape, self.stride(), self.storage_offset())

    def _plain_view(self) -> Tensor:
        """Unlike its values, this has its place in autograd's graph."""
        return _aten.alias.default(self)


@cache
def _watch_data_assignments() -> Any:
    """`other.data = logits` would take their null pointer. It calls one operator first, which no subclass is shown.

    This kernel runs only for subclasses and modes, and gives PyTorch's own answer. It lasts as long as the result.
    """
    operator = _aten._has_compatible_shallow_copy_type.default

    def are_compatible(tensor: Tensor, data: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            if isinstance(data, LazyLogits):
                values = data._values()
                with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
                    data.set_(values)
            return operator.decompose(tensor, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(operator, are_compatible, "PythonTLSSnapshot")
    return library


class _Head(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: HeadCall, memory: _Memory) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.weight_strides = weight.stride()
        return LazyLogits(call, memory, (*x.shape[:-1], len(weight)), x.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:  # Only the fused loss has used them.
            return (None,) * 5
        (x, weight), rows = ctx.saved_tensors, as_rows(gradient)
        grad_x = None if weight is None else matmul(gradient, weight)
        grad_weight = None if x is None else weight_gradient(rows, x, ctx.weight_strides)
        return grad_x, grad_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None


def _fused_loss(
    logits: Any, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    """None unless this is the plain cross-entropy of a running head's own logits."""
    if not isinstance(logits, LazyLogits) or not logits._memory.operands or not _comes_from_head(logits):
        return None
    call = logits._call
    if call.inputs is None or call.is_watched or not logits.is_contiguous():
        return None
    x, weight, bias = call.inputs
    has_options = label_smoothing or reduction not in REDUCTIONS or any(each is not None for each in others.values())
    has_classes = type(target) is Tensor and target.dtype is torch.int64 and target.device == x.device
    if has_options or not has_classes or target.ndim != 1 or logits.shape != (len(target), len(weight)):
        return None
    with torch.autocast(x.device.type, enabled=False):  # The head may have run outside it.
        loss = linear_cross_entropy(as_rows(x), weight, target, bias, ignore_index, reduction)
    loss = loss if torch.is_autocast_enabled(x.device.type) else loss.to(logits.dtype)
    call.has_fused = True
    return _EitherWay.apply(loss, logits.clone(), target, {"ignore_index": ignore_index, "reduction": reduction})


def _comes_from_head(logits: Tensor) -> bool:
    """Whether its gradient would reach the head as it is, and not be cut off or changed on the way."""
    node = logits.grad_fn
    while type(node).__name__ in _PASS_GRADIENT_ON:
        node = node.next_functions[0][0]
    return isinstance(node, _Head._backward_cls)


class _EitherWay(torch.autograd.Function):  # type: ignore[misc]
    """Passes a fused loss on. Its gradient goes back the same way; or through the logits, if theirs is wanted."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, logits: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor:
        ctx.logits, ctx.options = logits, options  # A hook on saved tensors would compute the logits.
        ctx.save_for_backward(target)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (target,), logits, create_graph = ctx.saved_tensors, ctx.logits, torch.is_grad_enabled()
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            del ctx.logits
        if not logits._call.is_watched:
            return gradient, None, None, None
        with torch.enable_grad():
            plain = logits._plain_view()
            loss = functional.cross_entropy(plain.to(gradient.dtype), target, **ctx.options)
        return None, *torch.autograd.grad(loss, plain, gradient, create_graph=create_graph), None, None
