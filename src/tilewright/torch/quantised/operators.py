"""The operators on a quantised weight, with their kernels, fakes and gradients. The weight itself is constant."""

from typing import Any

import torch
from torch import Tensor

from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.torch import kernels, rules
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import register_gradient
from tilewright.torch.dispatch import is_transforming, is_unobserved
from tilewright.torch.functions import refuse_transform
from tilewright.torch.operators import define, define_product
from tilewright.torch.quantised.words import Description


def quantised_linear(
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    description: str,
    backward: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`; or with `backward`, `x @ weight + bias`."""
    if is_transforming():
        refuse_transform(batch_invariant)
        x, bias = autocast_inputs(x, bias)
        result = _Transformed.apply(x, words, description, backward)
        return result if bias is None else result + bias
    run = _kernel if is_unobserved(x, words, bias) else QUANTISED_LINEAR
    return run(x, words, bias, description, backward, batch_invariant)


def _kernel(
    x: Tensor,
    words: Tensor,
    bias: Tensor | None,
    description: str,
    backward: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    key = description, backward, bias is None, batch_invariant
    inputs = (x, words) if bias is None else (x, words, bias)
    if (result := PLANS.run(key, inputs, (), None)) is not None:
        return result
    call = quantised_call(x, words, bias, description, backward, batch_invariant)
    call.arrays = inputs  # The cache knows the words as a plain tensor, so a repeated call wraps nothing.
    return call.run(key)


def quantised_call(
    x: Tensor, words: Tensor, bias: Tensor | None, description: str, backward: bool, batch_invariant: bool
) -> Call:
    _result_shape(x, words, bias, description, backward)
    weight = Description.parse(description).packed(words)
    request = kernels.trace_linear(bias is not None, None, False, False, "full", batch_invariant)
    inputs = (x, weight if backward else weight.T, *([] if bias is None else [bias]))
    return Call(request.with_options(out_dtype=x.dtype)._replace(inputs=inputs), None)


def _result_shape(x: Tensor, words: Tensor, bias: Tensor | None, description: str, backward: bool) -> tuple[int, ...]:
    """Checks the arguments too."""
    weight = Description.parse(description)
    weight.require_words(words)
    return rules.quantised_linear_shape(x, words, weight.shape[::-1] if backward else weight.shape, bias)


def _fake(x: Tensor, words: Tensor, bias: Tensor | None, description: str, backward: bool = False, *_: Any) -> Tensor:
    return x.new_empty(_result_shape(x, words, bias, description, backward))


def _dequantize(words: Tensor, description: str, dtype: Any) -> Tensor:
    return torch.from_numpy(Description.parse(description).packed(words.cpu()).dequantize()).to(words.device, dtype)


def _fake_dequantize(words: Tensor, description: str, dtype: Any) -> Tensor:
    return words.new_empty(Description.parse(description).shape, dtype=dtype)


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    """It keeps no activation for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, words: Tensor, bias: Any, description: str, backward: bool = False, *options: Any
    ) -> Tensor:
        # Saving the words would let hooks offload them, and fail once DDP has broadcast the buffers again.
        ctx.words, ctx.reverse = words, (description, not backward)
        return quantised_linear(x, words, bias, description, backward, *options)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        for_x, _, for_bias = ctx.needs_input_grad[:3]
        grad_x = quantised_linear(gradient, ctx.words, None, *ctx.reverse) if for_x else None
        return grad_x, None, gradient if for_bias else None, None, None, None  # Autograd sums the bias's rows.


class _Transformed(torch.autograd.Function):  # type: ignore[misc]
    """For `torch.func` and forward mode. The product is linear in `x`, so each rule is one more product."""

    @staticmethod
    def forward(x: Tensor, words: Tensor, description: str, backward: bool) -> Tensor:
        return QUANTISED_LINEAR(x, words, None, description, backward)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.words, ctx.description, ctx.is_backward = inputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Transformed.apply(gradient, ctx.words, ctx.description, not ctx.is_backward), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        with torch.autograd.forward_ad._set_fwd_grad_enabled(True):  # As in `transforms`, for an enclosing jvp.
            return _Transformed.apply(tangent, ctx.words, ctx.description, ctx.is_backward)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], x: Tensor, *weight: Any) -> tuple[Tensor, int]:
        if axes[1] is not None:
            raise ValueError("vmap cannot map over quantised weights, only over a layer's input")
        return _Transformed.apply(x.movedim(axes[0], 0), *weight), 0


_ARGUMENTS = "Tensor x, Tensor words, Tensor? bias, str description, bool backward=False, bool batch_invariant=False"
QUANTISED_LINEAR = define_product("quantised_linear", f"({_ARGUMENTS}) -> Tensor", _kernel, _fake)
register_gradient(QUANTISED_LINEAR, _Recorded.apply)
DEQUANTIZE = define(
    "dequantize", "(Tensor words, str description, ScalarType dtype) -> Tensor", _dequantize, _fake_dequantize
)
