"""What the operators take and give. These run on real tensors and on fake ones, whose sizes may be symbols."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewright.api.arrays.torch_kind import PLAIN_TYPES
from tilewright.torch.activations import ACTIVATIONS

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)
"""With the tracers' stand-ins for plain tensors."""


def is_plain(tensor: Any) -> bool:
    """Whether it is a dense tensor of floats, on a device that has a runtime."""
    return (
        type(tensor) in _TYPES
        and tensor.dtype in FLOATS
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip) or tensor.is_meta)
    )


def matmul_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """Checks the arguments too."""
    check_tensors(a=a, b=b)
    if not (a.ndim and b.ndim):
        raise ValueError(f"{_shapes(a=a, b=b)}: each needs at least one axis")
    k, *columns = b.shape[-2:]
    if a.shape[-1] != k:
        raise ValueError(f"{_shapes(a=a, b=b)}: K is {a.shape[-1]} in one and {k} in the other")
    batch = []
    for first, second in zip_longest(reversed(a.shape[:-2]), reversed(b.shape[:-2]), fillvalue=1):
        if first != 1 and second != 1 and first != second:
            raise ValueError(f"{_shapes(a=a, b=b)}: the batch axes do not broadcast")
        batch.append(second if first == 1 else first)
    return (*reversed(batch), *a.shape[-2:-1], *columns)


def accumulator_dtype(dtype: Any) -> Any:
    return torch.float64 if dtype is torch.float64 else torch.float32


def batch_rank(a: Tensor, b: Tensor) -> int:
    return int(max(a.ndim, b.ndim, 2) - 2)


def operand_names(operands: Sequence[Any]) -> list[str]:
    return [f"operands[{number}]" for number in range(len(operands))]


def fused_shape(a: Tensor, b: Tensor, up: Tensor | None, operands: Sequence[Tensor]) -> tuple[int, ...]:
    """That of the product. Checks the arguments too."""
    if up is not None:
        check_tensors(a=a, gate=b, up=up)
        if b.shape != up.shape:
            raise ValueError(f"{_shapes(gate=b, up=up)}: they must be the same")
    shape = matmul_shape(a, b)
    for name, operand in zip(operand_names(operands), operands, strict=True):
        _require_dense(name, operand)
        _require_beside(name, operand, "a", a)
        _require_broadcast(name, operand, shape)
    return shape


def linear_shape(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> tuple[int, ...]:
    """Checks the arguments too."""
    check_tensors(x=x, weight=weight, bias=bias, residual=residual)
    ACTIVATIONS[activation]  # It refuses an unknown one.
    return _linear_shape(x, tuple(weight.shape), bias=bias, residual=residual)


def quantised_linear_shape(x: Tensor, words: Tensor, weight: tuple[int, ...], bias: Tensor | None) -> tuple[int, ...]:
    """Checks the arguments too."""
    check_tensors(x=x, bias=bias)
    if x.dtype is torch.float64:
        raise TypeError(f"x is {x.dtype}, but a quantised layer takes f32, f16 or bf16")
    if words.device != x.device:
        raise ValueError(f"x is on {x.device} but the weight is on {words.device}")
    return _linear_shape(x, weight, bias=bias)


def _linear_shape(x: Tensor, weight: tuple[int, ...], **addends: Tensor | None) -> tuple[int, ...]:
    if not x.ndim or len(weight) not in (1, 2) or x.shape[-1] != weight[-1]:
        raise ValueError(f"{_shapes(x=x)} and weight has shape {weight}: they must be (..., K) and (N, K)")
    shape = (*x.shape[:-1], *weight[:-1])
    for name, addend in addends.items():
        if addend is not None:
            _require_broadcast(name, addend, shape)
    return shape


def linear_dtype(x: Tensor, weight: Tensor, residual: Tensor | None) -> Any:
    """A wider residual widens the result, as in `F.linear(...) + residual`: under autocast its stream stays f32."""
    if residual is None or (residual.ndim == 0 and x.ndim + weight.ndim > 2):  # To PyTorch, that is only a number.
        return x.dtype
    return torch.promote_types(x.dtype, residual.dtype)


def check_tensors(**tensors: Tensor | None) -> None:
    given = [(name, tensor) for name, tensor in tensors.items() if tensor is not None]
    first_name, first = given[0]
    for name, tensor in given:
        _require_dense(name, tensor)
        if tensor.dtype not in FLOATS:
            raise TypeError(f"{name} is {tensor.dtype}, but must be f64, f32, f16 or bf16; tw.matmul takes other types")
        if tensor.dtype != first.dtype and name != "residual":
            raise TypeError(f"{first_name} is {first.dtype} but {name} is {tensor.dtype}; convert one, or use autocast")
        _require_beside(name, tensor, first_name, first)


def _require_dense(name: str, tensor: Tensor) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name}: sparse and nested tensors are not supported; pass a dense one")


def _require_beside(name: str, tensor: Tensor, first_name: str, first: Tensor) -> None:
    if tensor.device != first.device:
        raise ValueError(f"{first_name} is on {first.device} but {name} is on {tensor.device}")


def _require_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    pairs = zip(tensor.shape[::-1], shape[::-1], strict=False)
    if tensor.ndim > len(shape) or not all(extent == 1 or extent == wanted for extent, wanted in pairs):
        raise ValueError(f"{_shapes(**{name: tensor})}, which does not broadcast to the result's {shape}")


def _shapes(**tensors: Tensor) -> str:
    return " and ".join(f"{name} has shape {tuple(tensor.shape)}" for name, tensor in tensors.items())
