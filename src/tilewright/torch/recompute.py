"""Gradients by autograd itself, for where a fused backward pass will not do: second derivatives and batched ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def recomputed_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Any], wanted: Sequence[bool], gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """Those of `function(*inputs)`. Aliases keep out the paths from one input to another, as from a tied weight."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = [None if each is None else each.view_as(each) for each in inputs]
        result = function(*aliases)
    leaves = [each for each, is_wanted in zip(aliases, wanted, strict=True) if is_wanted]
    gradients = iter(torch.autograd.grad(result, leaves, gradient, create_graph=create_graph))
    return tuple([next(gradients) if is_wanted else None for is_wanted in wanted])
