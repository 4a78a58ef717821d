"""Defines `torch.ops.tilewright`: each operator's kernel, fake, flops and autocast rule. `autograd` adds gradients.

Exported programs name these operators, so a schema may only gain arguments, with defaults.
"""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.torch import kernels, rules
from tilewright.torch.autocast import autocast_inputs

Multiply = Callable[[Tensor, Tensor], Tensor]
LIBRARY = torch.library.Library("tilewright", "DEF")
_LINEAR_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias=None, str? activation=None, Tensor? residual=None, "
    "bool batch_invariant=False"
)


def define(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.tilewright, name).default
    torch.library.register_kernel(operator, None, kernel, lib=LIBRARY)
    torch.library.register_fake(operator, fake, lib=LIBRARY)
    return operator


def define_product(name: str, schema: str, kernel: Any, fake: Any) -> Any:
    operator = define(name, schema, kernel, fake)
    register_flop_formula(operator.overloadpacket, get_raw=True)(_flops)
    register_autocast(operator)
    return operator


def register_autocast(operator: Any) -> None:
    """For its first three arguments."""
    for device_type in ("cpu", "cuda"):
        LIBRARY.impl(operator, partial(_autocast, operator, device_type), f"Autocast{device_type.upper()}")


def _flops(a: Tensor, *_: Any, out_val: Any) -> Any:
    """As PyTorch counts its own: the product alone, and not the epilogue."""
    result = out_val[0] if isinstance(out_val, tuple) else out_val
    return 2 * prod(result.shape) * a.shape[-1]


def _autocast(operator: Any, device_type: str, *arguments: Any) -> Any:
    # torch.library.register_autocast would fix the type for good, and narrow the residual.
    names = [argument.name for argument in operator._schema.arguments]
    arguments = (*autocast_inputs(*arguments[:3], names=names), *arguments[3:])
    torch.set_autocast_enabled(device_type, False)
    try:
        return operator(*arguments)
    finally:
        torch.set_autocast_enabled(device_type, True)


def _fake_matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(rules.matmul_shape(a, b))


def _fake_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    shape = rules.linear_shape(x, weight, bias, activation, residual)
    return x.new_empty(shape, dtype=rules.linear_dtype(x, weight, residual))


def _fake_linear_with_preactivation(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    result = _fake_linear(x, *others)
    return result, x.new_empty(result.shape)


MATMUL = define_product("matmul", "(Tensor a, Tensor b) -> Tensor", kernels.matmul, _fake_matmul)
LINEAR = define_product("linear", f"({_LINEAR_ARGUMENTS}) -> Tensor", kernels.linear, _fake_linear)
LINEAR_WITH_PREACTIVATION = define_product(
    "linear_with_sums",
    f"({_LINEAR_ARGUMENTS}) -> (Tensor, Tensor)",
    partial(kernels.linear, with_preactivation=True),
    _fake_linear_with_preactivation,
)
"""Gives the activation's input too, which saves the backward pass a product."""


def mapped_product(
    multiply: Multiply, info: Any, axes: tuple[int | None, int | None], a: Tensor, b: Tensor
) -> tuple[Tensor, int]:
    """For `torch.vmap`. The mapped axis becomes the first batch axis."""
    a, b = (x.unsqueeze(0) if axis is None else x.movedim(axis, 0) for x, axis in zip((a, b), axes, strict=True))
    vector_axes = [axis for x, axis in ((a, -2), (b, -1)) if x.ndim == 2]
    a = a.unsqueeze(-2) if a.ndim == 2 else a
    b = b.unsqueeze(-1) if b.ndim == 2 else b
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape(x.shape[:1] + (1,) * (rank - x.ndim) + x.shape[1:]) for x in (a, b))
    return multiply(a, b).squeeze(vector_axes), 0


torch.library.register_vmap(MATMUL, partial(mapped_product, MATMUL), lib=LIBRARY)
