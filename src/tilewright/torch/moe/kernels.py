"""The layer's stages and their gradients, on tensors that have memory.

`expand` takes tokens to slots, and `contract` takes slots back to tokens. With an `activation` they are a gated layer's
two halves: `expand` applies the gate, and `contract`'s gradient goes back through it, to the preactivation.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.api.arrays.torch_kind import require_fit
from tilewright.gemm.formats import element_type
from tilewright.torch.gating import Hidden
from tilewright.torch.moe import weights as stored
from tilewright.torch.moe.combine import Combine
from tilewright.torch.moe.launch import launch
from tilewright.torch.moe.products import Affine, Backward, grouped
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
        fused, operands = Affine(has_bias=bias is not None), _for_each_expert(bias)
        return grouped(x, stored.transposed(weight, description), offsets, fused, rows=tokens, operands=operands), None
    gate, up = stored.halves(weight, description)
    gated = partial(grouped, x, gate, offsets, Hidden(activation, keeps), rows=tokens, up=up)
    if not keeps:
        return None, gated()
    preactivation, hidden = (x.new_empty(len(tokens), parts * gate.shape[-1]) for parts in (2, 1))
    gated(out=(*preactivation.chunk(2, 1), hidden))
    return preactivation, hidden


def contract(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor, routing: Routing, description: str | None
) -> Tensor:
    offsets, _, slots = routing
    fused, operands = Affine(has_bias=bias is not None, has_scale=True), (*_for_each_expert(bias), scales)
    rows = grouped(hidden, stored.transposed(weight, description), offsets, fused, operands=operands)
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
        _combine(grouped(gradient, stored.whole(weight, description), offsets), slots) if for_x else None,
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
    gradient, grad_source = gradient.contiguous(), source.new_empty(source.shape)
    parts, grad_parts = (each.chunk(2 if activation else 1, 1) for each in (source, grad_source))
    extras = [source.new_empty(parts[0].shape) for _ in range(for_weight + for_scales)]
    fused, operands, out = Backward(activation, for_weight, for_scales), (scales, *parts), (*grad_parts, *extras)
    grouped(gradient, stored.whole(weight, description), offsets, fused, rows=tokens, operands=operands, out=out)

    grad_scales = extras.pop().sum(1, keepdim=True, dtype=scales.dtype) if for_scales else None
    if grad_scales is not None and bias is not None:
        grad_scales += grouped(gradient, bias[:, :, None], offsets, rows=tokens)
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
    return grouped(inputs.T, gradient, offsets).mT if is_transposed(weight) else grouped(gradient.T, inputs, offsets)


def _bias_gradient(gradient: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    return grouped(scales.T, gradient, offsets).squeeze(1)


def _for_each_expert(bias: Tensor | None) -> tuple[Tensor, ...]:
    return () if bias is None else (bias[:, None],)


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
