"""tilewright.torch.matmul, tilewright.torch.gated_matmul and tilewright.torch.linear."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from tilewright.api.arrays.packed import Packed
from tilewright.gemm.epilogue.activations import NAMED, unknown
from tilewright.gemm.epilogue.operations import silu
from tilewright.torch import kernels
from tilewright.torch.activations import known_name, name_of
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import product
from tilewright.torch.dispatch import is_direct, is_recorded, is_transforming
from tilewright.torch.fused.autograd import fused
from tilewright.torch.fused.tracing import as_argument, text_of, traced
from tilewright.torch.linear_gradient import AFFINE, record_linear
from tilewright.torch.operators import LINEAR
from tilewright.torch.rules import is_plain

_NO_PACKED = "this takes no tw.Packed; use tw.matmul, or accelerate(model, weights=...) for layers with gradients"


def matmul(a: Tensor, b: Tensor, epilogue: Callable[..., Any] | None = None, operands: Sequence[Any] = ()) -> Any:
    """Computes `epilogue(torch.matmul(a, b), *operands)` in one kernel, and records it for autograd.

    Args:
        a, b: Of one type: f64, f32, f16 or bf16.
        epilogue: As for `tw.matmul`. It may return a tuple, and a result may end in a reduction.
        operands: Tensors or numbers, which broadcast to the product. Tensors get gradients, as do those that the
            epilogue captures.
    """
    if type(a) is Packed or type(b) is Packed:
        raise TypeError(f"{'a' if type(a) is Packed else 'b'}: {_NO_PACKED}")
    if epilogue is None and type(operands) is tuple and not operands:
        return product(a, b)
    return _with_epilogue({"a": a, "b": b}, epilogue, operands)


def gated_matmul(
    a: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: Any = silu,
    *,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
) -> Any:
    """Computes `activation(a @ gate) * (a @ up)` in one kernel, and records it for autograd.

    `activation` is as for `linear`, and may also capture tensors. `epilogue` and `operands` are as for `matmul`, with
    the gated value in the place of the product.
    """
    activation = NAMED.get(known_name(activation) or "", activation)
    if not callable(activation):
        raise unknown(activation)
    return _with_epilogue({"a": a, "gate": gate, "up": up}, epilogue, operands, activation)


def _with_epilogue(multiplied: dict[str, Any], epilogue: Any, operands: Sequence[Any], activation: Any = None) -> Any:
    for name, each in multiplied.items():
        if not isinstance(each, Tensor):
            reason = f": {_NO_PACKED}" if type(each) is Packed else f" must be a tensor, but is a {type(each).__name__}"
            raise TypeError(name + reason)
    if torch.jit.is_tracing():
        raise TypeError("epilogue: torch.jit.trace cannot record one; use torch.export or torch.compile")
    a, b, up = (*multiplied.values(), None)[:3]
    formula, arrays, _, scalars = traced(epilogue, operands, activation)
    return formula.returned(tuple(fused(a, b, up, list(arrays), text_of(formula), as_argument(scalars), [])))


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
        activation: A name, such as "gelu" or "silu"; or an elementwise function or module of Tilewright's, PyTorch's,
            Hugging Face's or your own.
        residual: It broadcasts to the result, whose type it widens if it is wider than `x`.
        batch_invariant: As for `tw.matmul`. It holds for the result, and not for the gradients.
    """
    is_affine = activation is None and residual is None and not batch_invariant
    if is_affine and (result := AFFINE.take((x, weight) if bias is None else (x, weight, bias))) is not None:
        return result
    if type(weight) is Packed:
        raise TypeError(f"weight: {_NO_PACKED}")
    name = None if activation is None else name_of(activation)
    if is_transforming():
        import tilewright.torch.transforms as transforms

        refuse_transform(batch_invariant)
        return transforms.linear(x, weight, bias, name, residual)
    if not is_direct(x, weight, bias, residual):
        return LINEAR(x, weight, bias, name, residual, batch_invariant)
    return direct_linear(x, weight, bias, name, residual, batch_invariant)


def direct_linear(
    x: Tensor, weight: Tensor, bias: Any, name: str | None = None, residual: Any = None, batch_invariant: bool = False
) -> Tensor:
    """Does what the dispatcher would for autocast and autograd."""
    if _is_any_autocast_enabled():
        x, weight, bias = autocast_inputs(x, weight, bias, names=("x", "weight", "bias"))
    run = record_linear if is_recorded(x, weight, bias, residual) else kernels.linear
    return run(x, weight, bias, name, residual, batch_invariant)


def refuse_transform(batch_invariant: bool) -> None:
    if batch_invariant:
        raise ValueError("batch_invariant: it does not hold under torch.func or forward-mode differentiation")


def require_plain(*tensors: Any) -> None:
    """For a batch-invariant layer, which cannot leave a product to PyTorch."""
    if others := [type(each).__name__ for each in tensors if each is not None and not is_plain(each)]:
        raise TypeError(f"batch_invariant: it needs plain, dense tensors of floats, and this {others[0]} is not one")
