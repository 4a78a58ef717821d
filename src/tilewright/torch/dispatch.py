"""Whether a call may skip PyTorch's dispatcher, whose detour costs more than a launch."""

from typing import Any

import torch
from torch._C import (
    _are_functorch_transforms_active,
    _functorch,
    _has_storage,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import _profiler_enabled, forward_ad

from tilewright.api.arrays.torch_kind import PLAIN_TYPES


def is_transforming() -> bool:
    """Whether this is inside a function of `torch.func`, or forward-mode differentiation."""
    return bool(_are_functorch_transforms_active() or forward_ad._current_level >= 0)


def needs_pytorchs_operators() -> bool:
    """ONNX's exporters know no others, and `torch.func.functionalize` takes no autograd Function."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if (_is_tracing() or torch.compiler.is_exporting()) and torch.onnx.is_in_onnx_export():
        return True
    transforms = _functorch.get_interpreter_stack() if _are_functorch_transforms_active() else None
    return transforms is not None and _functorch.TransformType.Functionalize in [each.key() for each in transforms]


def is_direct(*tensors: Any) -> bool:
    """Whether these are plain tensors or None, and nothing but autograd and autocast would see an operator on them."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        # Those that vmap makes are of the plain type, but have no storage.
        if tensor is not None and (type(tensor) not in PLAIN_TYPES or not _has_storage(tensor)):
            return False
    if tensors[0].is_meta:  # The kernels refuse any other that is not on its device.
        return False
    return not (
        _is_torch_function_mode_enabled() or _len_torch_dispatch_stack() or _is_tracing() or _profiler_enabled()
    )


def is_recorded(*tensors: Any) -> bool:
    """Whether autograd would record an operator on these tensors or None."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def is_unobserved(*tensors: Any) -> bool:
    """Whether the dispatcher would only pass them on to an operator's kernel."""
    return is_direct(*tensors) and not (is_recorded(*tensors) or _is_any_autocast_enabled())
