"""The layer's stages and their gradients, on tensors that have memory.

`expand` takes tokens to slots, and `contract` takes slots back to tokens. With an `activation` they are a gated layer's
two halves: `expand` applies the gate, and `contract`'s gradient goes back through it, to the preactivation.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.api.arrays.torch_kind import require_fit
from tilewright.gemm.formats import element_type
from tilewright.torch.activations import ACTIVATIONS, SLOPES
from tilewright.torch.kernels import precision_for
from tilewright.torch.moe import weights as stored
from tilewright.torch.moe.combine import Combine
from tilewright.torch.moe.launch import launch
from tilewright.torch.moe.sort import Sort

Gradients = tuple[Tensor | None, ...]
Routing = Sequence[Tensor]
"""Where each expert's slots end, [E]; each slot's token, [T * top]; and each choice's slot, [T, top]."""


def empty_routing(ids: Tensor, weights: Tensor, experts: int, dtype: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    offsets, tokens, slots = (ids.new_empty(shape, dtype=torch.int32) for shape in (experts, ids.numel(), ids.shape))
    return offsets, tokens, slots, weights.new_empty(ids.numel(), 1, dtype=dtype)


def route(ids: Tensor, weights: Tensor, experts: int, dtype: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A `Routing`, and the scales: each slot's routing weight, as a column of `dtype`."""
    offsets, tokens, slots, scales = results = empty_routing(ids, weights, experts, dtype)
    if not (choices := ids.numel()):
        offsets.zero_()
        return results
    ids, weights = _dense(ids, "ids"), _dense(weights, "weights")
    sort = Sort.of(choices, experts, *(element_type(each.dtype, "ids") for each in (ids, weights, scales)))
    launch(sort, ids.shape[1], choices, ids, weights, tokens, slots, scales, offsets)
    return results


def expand(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    description: str | None,
    activation: str | None,
    keeps: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Gives the preactivation, unless it is gated and nobody `keeps` it; and the gated value, if there is one."""
    offsets, tokens, _ = routing
    if activation is None:
        added = {} if bias is None else {"epilogue": lambda acc, bias: acc + bias, "operands": (bias[:, None],)}
        return _product(x, stored.transposed(weight, description), offsets, rows=tokens, **added), None
    (gate, up), function = stored.halves(weight, description), ACTIVATIONS[activation].fused
    if not keeps:
        return None, _product(x, gate, offsets, rows=tokens, up=up, activation=function)
    preactivation, hidden = (x.new_empty(len(tokens), parts * gate.shape[-1]) for parts in (2, 1))
    gated = _with_both(lambda gate, up: (gate, up, function(gate) * up))
    _product(x, gate, offsets, rows=tokens, up=up, out=(*preactivation.chunk(2, 1), hidden), **gated)
    return preactivation, hidden


def contract(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, routing: Routing, description: str | None
) -> Tensor:
    def epilogue(acc: Any, scale: Any, bias: Any = None) -> Any:
        return (acc if bias is None else acc + bias) * scale

    offsets, _, slots = routing
    operands = (scales,) if bias is None else (scales, bias[:, None])
    rows = _product(hidden, stored.transposed(weight, description), offsets, epilogue=epilogue, operands=operands)
    return _combine(rows, slots)


def expand_backward(
    gradient: Tensor,
    x: Tensor | None,
    weight: Tensor,
    routing: Routing,
    description: str | None,
    wanted: Sequence[bool],
) -> Gradients:
    """From the preactivation's gradient, those of `x`, the weight and the bias."""
    (offsets, tokens, slots), (for_x, for_weight, for_bias) = routing, wanted
    gradient = gradient.contiguous()
    return (
        _combine(_product(gradient, stored.whole(weight, description), offsets), slots) if for_x else None,
        _weight_gradient(gradient, x.index_select(0, tokens), offsets, weight)
        if for_weight and x is not None
        else None,
        _bias_gradient(gradient, gradient.new_ones(len(tokens), 1), offsets) if for_bias else None,
    )


def contract_backward(
    gradient: Tensor,
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scales: Tensor,
    routing: Routing,
    description: str | None,
    activation: str | None,
    wanted: Sequence[bool],
) -> Gradients:
    """Those of `source`, the weight, the bias and the scales. With an `activation`, `source` is the preactivation.

    The experts' results are never needed: a scale's gradient, dy · (W h), is also (dy W) · h. As in SonicMoE.
    """
    (offsets, tokens, _), (for_source, for_weight, for_bias, for_scales) = routing, wanted

    def epilogue(acc: Any, scale: Any, *parts: Any) -> tuple[Any, ...]:
        if activation is None:
            hidden, gradients = parts[0], [acc * scale]
        else:
            (gate, up), scaled = parts, acc * scale
            activated = ACTIVATIONS[activation].fused(gate)
            hidden, gradients = activated * up, [scaled * up * SLOPES[activation](gate), scaled * activated]
        return *gradients, *[hidden * scale] * for_weight, *[hidden * acc] * for_scales

    gradient, grad_source = gradient.contiguous(), source.new_empty(source.shape)
    parts, grad_parts = (each.chunk(2 if activation else 1, 1) for each in (source, grad_source))
    extras = [source.new_empty(parts[0].shape) for _ in range(for_weight + for_scales)]
    fused = {"epilogue": epilogue, "operands": (scales, *parts), "out": (*grad_parts, *extras)}
    _product(gradient, stored.whole(weight, description), offsets, rows=tokens, **fused)

    grad_scales = extras.pop().sum(1, keepdim=True, dtype=scales.dtype) if for_scales else None
    if grad_scales is not None and bias is not None:
        grad_scales += _product(gradient, bias[:, :, None], offsets, rows=tokens)
    gathered = gradient.index_select(0, tokens) if for_weight or for_bias else gradient
    return (
        grad_source if for_source else None,
        _weight_gradient(gathered, extras.pop(), offsets, weight) if for_weight else None,
        _bias_gradient(gathered, scales.to(gradient.dtype), offsets) if for_bias else None,
        grad_scales,
    )


def is_transposed(weight: Tensor) -> bool:
    """Its gradient is then stored so too. Autograd would copy one whose layout is not its parameter's."""
    return bool(weight.stride(1) == 1 and weight.stride(2) != 1)


def _weight_gradient(gradient: Tensor, inputs: Tensor, offsets: Tensor, weight: Tensor) -> Tensor:
    return _product(inputs.T, gradient, offsets).mT if is_transposed(weight) else _product(gradient.T, inputs, offsets)


def _bias_gradient(gradient: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    return _product(scales.T, gradient, offsets).squeeze(1)


def _product(a: Tensor, b: Any, offsets: Tensor, **options: Any) -> Any:
    return tw.grouped_matmul(a, b, offsets, precision=precision_for(a), **options)


def _with_both(function: Callable[[Any, Any], Any]) -> dict[str, Any]:
    """Options for a gated product whose epilogue sees the gate and the up apart."""
    gates = []

    def keep(gate: Any) -> int:
        gates.append(gate)
        return 1

    return {"activation": keep, "epilogue": lambda up: function(gates[-1], up)}


def _combine(rows: Tensor, slots: Tensor) -> Tensor:
    (tokens, top), width = slots.shape, rows.shape[1]
    if not rows.numel():
        return rows.new_zeros(tokens, width)
    sums = rows.new_empty(tokens, width)
    launch(Combine(element_type(rows.dtype, "x"), width), top, tokens, rows, slots.contiguous(), sums)
    return sums


def _dense(tensor: Tensor, name: str) -> Tensor:
    require_fit(tensor, name)
    return tensor.resolve_neg().contiguous()
