"""Converts operands as autocast does, which converts a weight only once in each `torch.autocast` block.

Python cannot reach PyTorch's own cache of those copies, and it misses updates in place. So this keeps another, and
makes PyTorch's its only owner: whatever clears that one clears both.
"""

import threading
import weakref
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _has_storage, _is_tracing, _len_torch_dispatch_stack

from tilewright.api.arrays.torch_kind import PLAIN_TYPES, require_fit
from tilewright.torch.dispatch import is_transforming


class _Copy(NamedTuple):
    tensor: Tensor
    weight: Tensor
    """Held, so that no other tensor takes its id."""
    state: tuple[Any, ...]
    """What the copy depends on."""


class _Copies(dict[int, _Copy]):
    """By each weight's id. Unlike a plain dict, it can have weak references."""


_UNNAMED = "an input under autocast"
_THREAD = threading.local()


def autocast_inputs(*tensors: Any, names: Sequence[str] = ()) -> Any:
    """For a call that does not pass through an operator's own rule. `names` are for errors."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device_type is None or not torch.is_autocast_enabled(device_type):
        return tensors
    return [autocast_input(x, device_type, name) for x, name in zip_longest(tensors, names, fillvalue=_UNNAMED)]


def autocast_input(tensor: Any, device_type: str, name: str = _UNNAMED) -> Any:
    """As autocast converts an argument of `F.linear`."""
    dtype = torch.get_autocast_dtype(device_type)
    if not isinstance(tensor, Tensor) or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    if not _is_in_memory(tensor):
        return tensor.to(dtype)
    if tensor.requires_grad and tensor.dtype is torch.float32 and _may_cache():
        if (base := tensor._base) is None and tensor.is_leaf:
            return _cached(tensor, dtype, name)
        if not torch.is_grad_enabled() and _is_weight_transposed(tensor, base):  # Else the view needs its gradient.
            return _cached(base, dtype, name).t()
    require_fit(tensor, name)  # PyTorch would convert it without looking.
    return tensor.to(dtype)


def _is_in_memory(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or _is_tracing():
        return False
    return type(tensor) in PLAIN_TYPES and _has_storage(tensor) and not tensor.is_nested


def _may_cache() -> bool:
    """A tracer must see each conversion."""
    return bool(torch.is_autocast_cache_enabled()) and not (_len_torch_dispatch_stack() or is_transforming())


def _is_weight_transposed(view: Tensor, base: Any) -> bool:
    if base is None or not (base.is_leaf and base.ndim == 2 and base.dtype is view.dtype) or view.is_neg():
        return False
    has_its_layout = (view.shape, view.stride()) == (base.shape[::-1], base.stride()[::-1])
    return has_its_layout and view.storage_offset() == base.storage_offset()


def _cached(weight: Tensor, dtype: Any, name: str) -> Tensor:
    copies = getattr(_THREAD, "copies", lambda: None)()
    if copies is None:
        _THREAD.copies = weakref.ref(copies := _new_copies(weight, dtype))
    copy, state = copies.get(id(weight)), (weight._version, weight.data_ptr(), dtype)
    # One that was made without gradients does not lead back to its weight.
    if copy is None or copy.state != state or (torch.is_grad_enabled() and not copy.tensor.requires_grad):
        require_fit(weight, name)
        copy = copies[id(weight)] = _Copy(weight.to(dtype), weight, state)
    return copy.tensor


def _new_copies(weight: Tensor, dtype: Any) -> _Copies:
    """They hang on an empty weight. PyTorch caches a copy of that, whose graph alone keeps it alive."""
    unhooked = torch.autograd.graph.saved_tensors_hooks(lambda x: None, lambda x: x)  # Checkpointing counts these.
    with torch.inference_mode(False), torch.enable_grad(), unhooked:
        anchor = weight.new_empty(0).requires_grad_()
        anchor.copies = copies = _Copies()
        torch.prelu(anchor, weight.new_empty(1, dtype=dtype))  # Any operator that autocast narrows would do.
    return copies
