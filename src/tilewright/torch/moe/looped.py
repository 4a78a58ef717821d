"""The stages' gradients from a loop over the experts, which autograd can differentiate again. The host waits for it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.functions import linear
from tilewright.torch.moe.kernels import Gradients, Routing
from tilewright.torch.recompute import recomputed_gradients


def expand_backward(
    gradient: Tensor,
    x: Tensor | None,
    weight: Tensor,
    routing: Routing,
    description: str | None,
    wanted: Sequence[bool],
) -> Gradients:
    """As that of `kernels`. No gradient depends on what was not saved, so zeros stand in for it."""
    _require_dense(description)
    (offsets, tokens, slots), (experts, n, k) = routing, weight.shape
    x = weight.new_zeros(len(slots), k, requires_grad=True) if x is None else x
    bias = weight.new_zeros(experts, n, requires_grad=True) if wanted[2] else None
    ends = offsets.tolist()

    def expand(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _padded(_by_expert(x[tokens[: ends[-1]]], weight, bias, ends), len(tokens))

    return recomputed_gradients(expand, (x, weight, bias), wanted, gradient)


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
    """As that of `kernels`."""
    _require_dense(description)
    offsets, tokens, slots = routing
    ends = offsets.tolist()

    def contract(source: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor) -> Tensor:
        hidden = source[: ends[-1]]
        if activation:
            gate, up = hidden.chunk(2, 1)
            hidden = ACTIVATIONS[activation].unfused(gate) * up
        rows = _by_expert(hidden, weight, bias, ends) * scales[: ends[-1]]
        return _padded(rows, len(tokens))[slots].sum(1).to(source.dtype)

    return recomputed_gradients(contract, (source, weight, bias, scales), wanted, gradient)


def _require_dense(description: str | None) -> None:
    if description is not None:
        raise RuntimeError("quantised experts have no second derivative, and no batched gradients")


def _by_expert(rows: Tensor, weight: Tensor, bias: Any, ends: list[int]) -> Tensor:
    biases = [None] * len(weight) if bias is None else bias
    return torch.cat([linear(*each) for each in zip(rows.tensor_split(ends[:-1]), weight, biases, strict=True)])


def _padded(rows: Tensor, slots: int) -> Tensor:
    """The slots of skipped choices come last."""
    return functional.pad(rows, (0, 0, 0, slots - len(rows)))
