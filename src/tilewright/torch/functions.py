"""tilewright.torch.matmul and tilewright.torch.linear.

They bypass PyTorch's dispatcher when it would only pass the call to its kernel. That detour costs more than a launch.
"""

from typing import Any

import torch
from torch import Tensor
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

from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.torch_kind import PLAIN_TYPES
from tilewright.torch import kernels
from tilewright.torch.activations import name_of
from tilewright.torch.operators import LINEAR, MATMUL
from tilewright.torch.rules import is_plain

_NO_PACKED = "this takes no tw.Packed; use tw.matmul, or accelerate(model, weights=...) for layers with gradients"


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul(a, b)` on Tilewright's kernels, as are its gradients."""
    if type(a) is Packed or type(b) is Packed:
        raise TypeError(f"{'a' if type(a) is Packed else 'b'}: {_NO_PACKED}")
    if is_transforming():
        import tilewright.torch.transforms as transforms

        return transforms.matmul(a, b)
    return kernels.matmul(a, b) if is_unobserved(a, b) else MATMUL(a, b)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    residual: Tensor | None = None,
    *,
    batch_invariant: bool = False,
) -> Tensor:
    """Computes `activation(x @ weight.T + bias) + residual` in one kernel, and records it for autograd.

    Args:
        x: Of shape (..., K), in f64, f32, f16 or bf16.
        weight: Of shape (N, K), and of `x`'s type.
        bias: Of `x`'s type. It broadcasts to the result.
        activation: "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh"; or a function or
            module that means one of them, such as `tw.gelu`, `F.gelu` or `nn.GELU()`.
        residual: It broadcasts to the result, whose type it widens if it is wider than `x`.
        batch_invariant: As for `tw.matmul`. It holds for the result, and not for the gradients.
    """
    if type(weight) is Packed:
        raise TypeError(f"weight: {_NO_PACKED}")
    name = None if activation is None else name_of(activation)
    if is_transforming():
        import tilewright.torch.transforms as transforms

        refuse_transform(batch_invariant)
        return transforms.linear(x, weight, bias, name, residual)
    if is_unobserved(x, weight, bias, residual):
        return kernels.linear(x, weight, bias, name, residual, batch_invariant)
    return LINEAR(x, weight, bias, name, residual, batch_invariant)


def refuse_transform(batch_invariant: bool) -> None:
    if batch_invariant:
        raise ValueError("batch_invariant: it does not hold under torch.func or forward-mode differentiation")


def require_plain(*tensors: Any) -> None:
    """For a batch-invariant layer, which cannot leave a product to PyTorch."""
    if others := [type(each).__name__ for each in tensors if each is not None and not is_plain(each)]:
        raise TypeError(f"batch_invariant: it needs plain, dense tensors of floats, and this {others[0]} is not one")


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


def is_unobserved(*tensors: Any) -> bool:
    """Whether these are plain tensors or None, and nothing is recording, converting or compiling their operators."""
    if torch.compiler.is_compiling():
        return False
    records = torch.is_grad_enabled()
    for tensor in tensors:
        if tensor is None:
            continue
        # Those that vmap makes are of the plain type, but have no storage.
        if type(tensor) not in PLAIN_TYPES or (records and tensor.requires_grad) or not _has_storage(tensor):
            return False
    if tensors[0].is_meta:  # The kernels refuse any other that is not on its device.
        return False
    has_mode = _is_torch_function_mode_enabled() or _len_torch_dispatch_stack()
    return not (has_mode or _is_any_autocast_enabled() or _is_tracing() or _profiler_enabled())
