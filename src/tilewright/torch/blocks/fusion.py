"""Runs a block as fused kernels, if its tensors allow."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import _profiler_enabled

from tilewright.torch.blocks import kernels
from tilewright.torch.blocks.function import recorded
from tilewright.torch.blocks.members import Block, block_at, down_after
from tilewright.torch.blocks.patterns import Site
from tilewright.torch.blocks.program import Frame
from tilewright.torch.gating import Hidden
from tilewright.torch.layers import weight_of
from tilewright.torch.observers import is_real
from tilewright.torch.operators import autocast_inputs
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.quantised.words import Description


class Operands(NamedTuple):
    """Of the first product. The gate's come before the up's."""

    weights: list[Tensor]
    biases: list[Tensor]
    description: str | None
    """If the weights are quantised words."""


def fuse(site: Site, frame: Frame) -> None:
    """If it does nothing, the site's steps run one by one."""
    x = frame.look_up(site.layers[0].argument)
    if not is_real(x) or isinstance(block := block_at(site, frame), str):
        return
    if isinstance(operands := operands_of(block), str):
        return
    (weights, biases, description), (x,) = operands, _converted(x)
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights, *biases))):
        arguments = x, weights, biases, Hidden(block.activation, False, len(weights) == 2), description
        frame.skip(site.steps, _profiled(*arguments) if _profiler_enabled() else kernels.hidden(*arguments))
    elif description is None:
        down, steps = down_after(site, frame)
        parameters = (None, None) if down is None else _converted(weight_of(down), down.bias)
        frame.skip(steps, recorded(x, weights, biases, block.activation, *parameters))


def operands_of(block: Block) -> Operands | str:
    """Or why one kernel cannot take them. That follows the words "it has"."""
    descriptions = {layer.description_text if isinstance(layer, Quantised) else None for layer in block.layers}
    description = descriptions.pop()
    if descriptions:
        return "a gate and an up of different formats"
    weights = [layer.words if description else weight_of(layer) for layer in block.layers]
    biases = [bias for layer in block.layers if (bias := layer.bias) is not None]
    if not all(map(is_real, biases if description else weights + biases)):
        return "weights that are not plain tensors in memory"
    if len(biases) not in (0, len(weights)) or weights[0].shape != weights[-1].shape or weights[0].ndim != 2:
        return "a gate and an up of different shapes"
    if _is_any_autocast_enabled():
        converted = autocast_inputs(*weights, *biases)
        weights, biases = converted[: len(weights)], converted[len(weights) :]
    if not block.halves:
        return Operands(list(weights), list(biases), description)
    half = _halved(description) if description else None
    if len(weights[0]) % 2 or (description and not half):
        return "a weight that cannot be cut in halves"
    return Operands(_halves(weights, block.halves), _halves(biases, block.halves), half)


def _halves(tensors: list[Tensor], order: tuple[int, ...]) -> list[Tensor]:
    return [halves[each] for halves in (tensor.chunk(2) for tensor in tensors) for each in order]


@lru_cache(256)
def _halved(description: str) -> str | None:
    half = Description.parse(description).half
    return half.text if half else None


def _converted(*tensors: Any) -> Any:
    return autocast_inputs(*tensors) if _is_any_autocast_enabled() else tensors


def _profiled(*arguments: Any) -> Any:
    with torch.profiler.record_function("tilewright::block"):
        return kernels.hidden(*arguments)
