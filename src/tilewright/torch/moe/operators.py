"""The stages of `kernels` as operators, with their fakes, flops and gradients."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.torch.autograd import register_gradient
from tilewright.torch.dispatch import is_unobserved
from tilewright.torch.fused.autograd import are_batched_gradients
from tilewright.torch.moe import kernels, looped
from tilewright.torch.moe.kernels import Gradients, Routing
from tilewright.torch.moe.weights import shape_of
from tilewright.torch.operators import define


def _define(name: str, schema: str, kernel: Any, fake: Any, record: Any = None, flops: Any = None) -> Any:
    """Gives a function that calls the operator, or its kernel if the dispatcher would only pass the call on."""
    operator = define(f"experts_{name}", schema, kernel, fake)
    if record:
        register_gradient(operator, record)
    if flops:
        register_flop_formula(operator.overloadpacket, get_raw=True)(flops)

    def call(*arguments: Any) -> Any:
        is_direct = is_unobserved(*[each for each in arguments if isinstance(each, Tensor)])
        return (kernel if is_direct else operator)(*arguments)

    return call


class _Route(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        offsets, tokens, slots, scales = route(*arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(slots)
        return offsets, tokens, slots, scales

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        (slots,), grad_scales = ctx.saved_tensors, gradients[-1]
        unsorted = None if grad_scales is None else grad_scales.index_select(0, slots.flatten()).view(slots.shape)
        return None, unsorted, None, None


class _Expand(torch.autograd.Function):  # type: ignore[misc]
    """Only the preactivation has a gradient. `_Contract` takes the gated value's back to it, in its own product."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Gradients:
        x, weight, _, routing, ctx.description, *_ = arguments
        preactivation, hidden = expand(*arguments)
        if hidden is not None:
            ctx.mark_non_differentiable(hidden)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, *routing)
        return preactivation, hidden

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> Gradients:
        if gradient is None:
            return (None,) * 7
        x, weight, *routing = ctx.saved_tensors
        backward = looped.expand_backward if _needs_loop(gradient) else _expand_backward
        gradients = backward(gradient, x, weight, routing, ctx.description, ctx.needs_input_grad[:3])
        return *gradients, None, None, None, None


class _Contract(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        hidden, preactivation, weight, bias, scales, routing, ctx.description, ctx.activation = arguments
        ctx.save_for_backward(preactivation if ctx.activation else hidden, weight, bias, scales, *routing)
        return contract(*arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        source, weight, bias, scales, *routing = ctx.saved_tensors
        wanted = any(ctx.needs_input_grad[:2]), *ctx.needs_input_grad[2:5]
        arguments = source, weight, bias, scales, routing, ctx.description, ctx.activation, wanted
        backward = looped.contract_backward if _needs_loop(gradient) else _contract_backward
        grad_source, *others = backward(gradient, *arguments)
        return *((None, grad_source) if ctx.activation else (grad_source, None)), *others, None, None, None


def _needs_loop(gradient: Tensor) -> bool:
    """The backward kernels have no derivative of their own, and no rule for vmap."""
    return bool(torch.is_grad_enabled()) or are_batched_gradients([gradient])


def _fake_expand(
    x: Tensor, weight: Tensor, _: Any, routing: Routing, description: str | None, activation: str | None, keeps: bool
) -> Gradients:
    slots, width = routing[1].shape[0], shape_of(weight, description)[1]
    preactivation = x.new_empty(slots, width) if keeps or not activation else None
    return preactivation, x.new_empty(slots, width // 2) if activation else None


def _fake_contract(hidden: Tensor, _: Any, weight: Tensor, *others: Any) -> Tensor:
    _, _, (_, _, slots), description, _ = others
    return hidden.new_empty(slots.shape[0], shape_of(weight, description)[1])


def _fake_expand_backward(
    gradient: Tensor, _: Any, weight: Tensor, routing: Routing, description: str | None, wanted: Sequence[bool]
) -> Gradients:
    grad_x = gradient.new_empty(routing[2].shape[0], shape_of(weight, description)[2]) if wanted[0] else None
    return grad_x, *_fake_parameter_gradients(gradient, weight, description, *wanted[1:])


def _fake_contract_backward(gradient: Tensor, source: Tensor, weight: Tensor, *others: Any) -> Gradients:
    _, scales, _, description, _, (for_source, for_weight, for_bias, for_scales) = others
    return (
        source.new_empty(source.shape) if for_source else None,
        *_fake_parameter_gradients(gradient, weight, description, for_weight, for_bias),
        scales.new_empty(scales.shape) if for_scales else None,
    )


def _fake_parameter_gradients(
    gradient: Tensor, weight: Tensor, description: str | None, for_weight: bool, for_bias: bool
) -> Gradients:
    (experts, n, k), grad_weight = shape_of(weight, description), None
    if for_weight:
        is_transposed = kernels.is_transposed(weight)
        grad_weight = weight.new_empty(experts, k, n).mT if is_transposed else weight.new_empty(experts, n, k)
    return grad_weight, gradient.new_empty(experts, n) if for_bias else None


def _flops(weight_at: int, routing_at: int, products: Callable[[Any], int] = lambda _: 1) -> Callable[..., int]:
    """Skipped choices count too, as only the device knows them. `products` is given the last argument."""

    def count(*arguments: Any, out_val: Any) -> int:
        (_, tokens, _), description = arguments[routing_at : routing_at + 2]
        matrix = shape_of(arguments[weight_at], description)[1:]
        return 2 * products(arguments[-1]) * tokens.shape[0] * prod(matrix)  # type: ignore[no-any-return]

    return count


_WEIGHT, _ROUTING = "Tensor weight, Tensor? bias", "Tensor[] routing, str? description"
route = _define(
    "route",
    "(Tensor ids, Tensor weights, int experts, ScalarType dtype) -> (Tensor, Tensor, Tensor, Tensor)",
    kernels.route,
    kernels.empty_routing,
    _Route.apply,
)
expand = _define(
    "expand",
    f"(Tensor x, {_WEIGHT}, {_ROUTING}, str? activation, bool keeps) -> (Tensor?, Tensor?)",
    kernels.expand,
    _fake_expand,
    _Expand.apply,
    _flops(1, 3),
)
contract = _define(
    "contract",
    f"(Tensor hidden, Tensor? preactivation, {_WEIGHT}, Tensor scales, {_ROUTING}, str? activation) -> Tensor",
    lambda hidden, preactivation, *others: kernels.contract(hidden, *others[:-1]),  # Those two are for the gradient.
    _fake_contract,
    _Contract.apply,
    _flops(2, 5),
)
_expand_backward = _define(
    "expand_backward",
    f"(Tensor gradient, Tensor? x, Tensor weight, {_ROUTING}, bool[] wanted) -> (Tensor?, Tensor?, Tensor?)",
    kernels.expand_backward,
    _fake_expand_backward,
    flops=_flops(2, 3, lambda wanted: wanted[0] + wanted[1]),
)
_contract_backward = _define(
    "contract_backward",
    f"(Tensor gradient, Tensor source, {_WEIGHT}, Tensor scales, {_ROUTING}, str? activation, bool[] wanted) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?)",
    kernels.contract_backward,
    _fake_contract_backward,
    flops=_flops(2, 5, lambda wanted: 1 + wanted[1]),
)
