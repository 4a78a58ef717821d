"""tilewright.torch.matmul and tilewright.torch.linear."""

from typing import Any

from torch import Tensor

from tilewright.torch import autograd, kernels
from tilewright.torch.activations import name_of
from tilewright.torch.operators import LINEAR
from tilewright.torch.shortcut import is_transforming, is_unobserved

autograd.register()


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul(a, b)` on Tilewright's kernels, as are its gradients."""
    return autograd.multiply(a, b)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, residual: Tensor | None = None
) -> Tensor:
    """Computes `activation(x @ weight.T + bias) + residual` in one kernel, and records it for autograd.

    Args:
        x: Of shape (..., K), in f64, f32, f16 or bf16.
        weight: Of shape (N, K), and of `x`'s type.
        bias: Of `x`'s type. It broadcasts to the result.
        activation: "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh"; or a function or
            module that means one of them, such as `tw.gelu`, `F.gelu` or `nn.GELU()`.
        residual: It broadcasts to the result, whose type it widens if it is wider than `x`.
    """
    name = None if activation is None else name_of(activation)
    if is_transforming():
        import tilewright.torch.transforms as transforms

        return transforms.linear(x, weight, bias, name, residual)
    if is_unobserved(x, weight, bias, residual):
        return kernels.linear(x, weight, bias, name, residual)
    return LINEAR(x, weight, bias, name, residual)
