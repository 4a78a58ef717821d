"""Whether anything would miss the calls and the operators that a fused kernel stands in for."""

from types import MethodType
from typing import Any

import torch
from torch import nn
from torch._C import _has_storage, _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.nn.modules import module as _global
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from tilewright.api.arrays.torch_kind import PLAIN_TYPES
from tilewright.torch.dispatch import is_transforming
from tilewright.torch.rules import is_plain


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would only run its class's `forward`."""
    own = module.__dict__
    return not (
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or _global._global_forward_hooks
        or _global._global_forward_pre_hooks
        or _global._global_backward_hooks
        or _global._global_backward_pre_hooks
        or ("forward" in own and own["forward"] != MethodType(type(module).forward, module))
        or own.get("_compiled_call_impl")
        or type(module).__call__ is not nn.Module.__call__
    )


def is_eager() -> bool:
    """Whether operators just run: nothing compiles, traces, transforms or intercepts them."""
    if torch.compiler.is_compiling() or _is_tracing() or _len_torch_dispatch_stack() or is_transforming():
        return False
    # `torch.set_default_device` leaves a mode on for good, but it only concerns new tensors.
    modes = _get_current_function_mode_stack() if _is_torch_function_mode_enabled() else None
    return not modes or all(type(each) is DeviceContext for each in modes)


def is_real(tensor: Any) -> bool:
    """Whether it is plain, and no stand-in of a tracer's or of vmap's."""
    return type(tensor) in PLAIN_TYPES and is_plain(tensor) and _has_storage(tensor)
