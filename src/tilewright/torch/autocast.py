"""Converts operands as autocast does, which converts a weight only once in each `torch.autocast` block.

Python cannot reach PyTorch's own cache of those copies, and it misses updates in place. So this keeps another, and
makes PyTorch's its only owner: whatever clears that one clears both.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _has_storage, _is_tracing, _len_torch_dispatch_stack
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd.graph import saved_tensors_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright.api.arrays.torch_kind import PLAIN_TYPES, require_fit
from tilewright.torch.dispatch import is_transforming


class _Step:
    token: object = None
    """It stands for the time until an optimiser next steps, on any thread. A fused one changes no weight's version."""


_STEP = _Step()


class _Copy(NamedTuple):
    tensor: Tensor
    weight: Tensor
    """Held, so that no other tensor takes its id."""
    version: int
    address: int
    step: object

    def is_good_as(self, dtype: Any) -> bool:
        tensor, weight, version, address, step = self
        # One that was made without gradients does not lead back to its weight.
        is_linked = not torch.is_grad_enabled() or (tensor.requires_grad and weight.requires_grad)
        is_current = step is _STEP.token and weight._version == version and weight.data_ptr() == address
        return is_linked and is_current and tensor.dtype is dtype


class _Copies(dict[int, _Copy]):
    """By each weight's id. Unlike a plain dict, it can have weak references."""


class _Thread(threading.local):
    copies: Callable[[], _Copies | None] = staticmethod(lambda: None)
    """A weak reference, once there have been any."""


_THREAD = _Thread()


def autocast_inputs(*tensors: Any, names: Sequence[str] = ()) -> Any:
    """As autocast would convert the arguments of `F.linear`, if it is on. `names` are for errors."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return tensors
    dtype, converted = torch.get_autocast_dtype(device_type), list(tensors)
    is_traced = torch.compiler.is_compiling() or _is_tracing()
    # Whatever watches operators must see each conversion.
    may_cache = (
        not (is_traced or _len_torch_dispatch_stack() or is_transforming()) and torch.is_autocast_cache_enabled()
    )
    copies = _THREAD.copies() if may_cache else None
    for place, tensor in enumerate(tensors):
        if copies and (copy := copies.get(id(tensor))) and copy.is_good_as(dtype):
            converted[place] = copy.tensor
        elif isinstance(tensor, Tensor) and tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point():
            is_in_memory = (
                not is_traced and type(tensor) in PLAIN_TYPES and _has_storage(tensor) and not tensor.is_nested
            )
            if is_in_memory:  # PyTorch would convert it without looking.
                require_fit(tensor, names[place] if names else "an input under autocast")
            converted[place] = _converted(tensor, dtype) if is_in_memory and may_cache else tensor.to(dtype)
    return converted


def _converted(tensor: Tensor, dtype: Any) -> Tensor:
    # An inference tensor has no version to show an update.
    if tensor.requires_grad and tensor.dtype is torch.float32 and not tensor.is_inference():
        if (base := tensor._base) is None and tensor.is_leaf:
            return _cached(tensor, dtype)
        if not torch.is_grad_enabled() and _is_weight_transposed(tensor, base):  # Else the view needs its gradient.
            return _cached(base, dtype).t()
    return tensor.to(dtype)


def _is_weight_transposed(view: Tensor, base: Any) -> bool:
    if base is None or not (base.is_leaf and base.ndim == 2 and base.dtype is view.dtype) or view.is_neg():
        return False
    has_its_layout = (view.shape, view.stride()) == (base.shape[::-1], base.stride()[::-1])
    return has_its_layout and view.storage_offset() == base.storage_offset()


def _cached(weight: Tensor, dtype: Any) -> Tensor:
    if (copies := _THREAD.copies()) is None:
        _THREAD.copies = weakref.ref(copies := _new_copies(weight, dtype))
    if (copy := copies.get(id(weight))) is None or not copy.is_good_as(dtype):
        copy = copies[id(weight)] = _Copy(weight.to(dtype), weight, weight._version, weight.data_ptr(), _step())
    return copy.tensor


def _step() -> object:
    if _STEP.token is None:
        _watch_optimisers()
        _STEP.token = object()
    return _STEP.token


@cache
def _watch_optimisers() -> None:
    def end_step(*_: Any) -> None:
        _STEP.token = None  # A compiled optimiser would guard on a count, and compile again at each step.

    register_optimizer_step_post_hook(end_step)


def _new_copies(weight: Tensor, dtype: Any) -> _Copies:
    """They hang on an empty weight. PyTorch caches a copy of that, whose graph alone keeps it alive."""
    is_hooked = _top_saved_tensors_default_hooks(True)  # Checkpointing counts the saved tensors.
    unhooked = saved_tensors_hooks(lambda x: None, lambda x: x) if is_hooked else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        anchor = weight.new_empty(0).requires_grad_()
        anchor.copies = copies = _Copies()
        torch.prelu(anchor, weight.new_empty(1, dtype=dtype))  # Any operator that autocast narrows would do.
    return copies
