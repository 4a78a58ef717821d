"""The operators on tensors that have memory. Each variant of a call is traced once, and each layout checked once.

Their plans have keys of their own in the cache, so a call finds only layouts that have passed the operators' rules.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.api.request import Request, make_request
from tilewright.torch import rules
from tilewright.torch.activations import ACTIVATIONS


def matmul(a: Tensor, b: Tensor) -> Tensor:
    key = matmul_key(a, b)
    if (result := PLANS.run(key, (a, b), (), None)) is not None:
        return result
    rules.matmul_shape(a, b)
    return Call(make_request(a, b, out_dtype=a.dtype, precision=precision_for(a)), None).run(key)


def matmul_key(a: Tensor, b: Tensor) -> Hashable:
    return "torch.matmul", precision_for(a)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
    with_preactivation: bool = False,
) -> Any:
    key = linear_key(x, weight, bias, activation, residual, batch_invariant, with_preactivation)
    inputs = (x, weight) if bias is None else (x, weight, bias)
    if residual is not None:
        inputs += (residual,)
    if (result := PLANS.run(key, inputs, trace_linear(*key).scalars, None)) is not None:
        return result
    call = linear_call(x, weight, bias, activation, residual, batch_invariant, with_preactivation)
    call.arrays = inputs  # The cache is to know the weight as it comes: transposing it would be a tenth of a call.
    return call.run(key)


def linear_key(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    batch_invariant: bool = False,
    with_preactivation: bool = False,
) -> tuple[bool, str | None, bool, bool, str, bool]:
    """It is also what `trace_linear` takes."""
    return bias is not None, activation, residual is not None, with_preactivation, precision_for(x), batch_invariant


def linear_call(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    batch_invariant: bool,
    with_preactivation: bool = False,
) -> Call:
    rules.linear_shape(x, weight, bias, activation, residual)
    dtype = rules.linear_dtype(x, weight, residual)
    request = trace_linear(*linear_key(x, weight, bias, activation, residual, batch_invariant, with_preactivation))
    request = request.with_options(out_dtype=(dtype, x.dtype) if with_preactivation else dtype)
    return Call(
        request._replace(inputs=(x, weight.t(), *(each for each in (bias, residual) if each is not None))), None
    )


@lru_cache(1024)
def trace_linear(
    has_bias: bool,
    activation: str | None,
    has_residual: bool,
    with_preactivation: bool,
    precision: str,
    invariant: bool,
) -> Request:
    def epilogue(acc: Any, *addends: Any) -> Any:
        preactivation = acc + addends[0] if has_bias else acc
        result = ACTIVATIONS[activation].fused(preactivation)
        result = result + addends[-1] if has_residual else result
        return (result, preactivation) if with_preactivation else result

    addends = [name for name, is_given in (("bias", has_bias), ("residual", has_residual)) if is_given]
    fused = epilogue if addends or activation or with_preactivation else None
    request = make_request(None, None, epilogue=fused, operands=[object() for _ in addends], precision=precision)
    return request._replace(names=("x", "weight", *addends)).with_options(batch_invariant=invariant)


def precision_for(x: Tensor) -> str:
    """tf32 where the user has told PyTorch that it may use it."""
    permitted = x.dtype is torch.float32 and x.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if permitted else "full"
