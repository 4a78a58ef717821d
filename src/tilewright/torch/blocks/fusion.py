"""Runs a block as fused kernels, if its tensors allow."""

from contextlib import nullcontext
from functools import lru_cache

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import _profiler_enabled

from tilewright.api.arrays.torch_kind import PLAIN_TYPES
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.blocks import kernels
from tilewright.torch.blocks.function import recorded
from tilewright.torch.blocks.kernels import Operands
from tilewright.torch.blocks.members import Block, block_at, down_after
from tilewright.torch.blocks.patterns import Site
from tilewright.torch.blocks.program import Frame
from tilewright.torch.checkpointing import as_in_first_run
from tilewright.torch.dispatch import is_recorded
from tilewright.torch.gating import Hidden
from tilewright.torch.layers import parameters_of
from tilewright.torch.observers import is_real
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.quantised.words import Description


def fuse(site: Site, frame: Frame) -> None:
    """If it does nothing, the site's steps run one by one."""
    x, first = frame.look_up(site.layers[0].argument), frame.look_up(site.layers[0].callee)
    if type(x) not in PLAIN_TYPES or isinstance(block := as_in_first_run(first, block_at, site, frame), str):
        return
    fused, stored = Hidden(block.activation, False, site.is_gated), _as_stored(block)
    if isinstance(stored, str):
        return
    # Layouts that ran before have passed the later checks, and the cache refuses what autograd must record.
    is_as_stored = not (block.halves or _is_any_autocast_enabled() or _profiler_enabled())
    if is_as_stored and (hidden := kernels.hidden(x, stored, fused, only_cached=True)) is not None:
        frame.skip(site.steps, hidden)
    elif is_real(x) and not x.is_meta and not isinstance(operands := _for_the_kernel(stored, block.halves), str):
        _run(site, frame, autocast_inputs(x)[0], operands, fused)


def _run(site: Site, frame: Frame, x: Tensor, operands: Operands, fused: Hidden) -> None:
    if not is_recorded(x, *operands.weights, *operands.biases):
        with torch.profiler.record_function("tilewright::block") if _profiler_enabled() else nullcontext():
            frame.skip(site.steps, kernels.hidden(x, operands, fused))
    elif operands.description is None:
        down, steps = as_in_first_run(frame.look_up(site.layers[0].callee), down_after, site, frame)
        parameters = (None, None) if down is None else autocast_inputs(*parameters_of(down))
        frame.skip(steps, recorded(x, operands, fused._replace(keeps=True), *parameters))


def operands_of(block: Block) -> Operands | str:
    """Or why one kernel cannot take them. That follows the words "it has"."""
    stored = _as_stored(block)
    return stored if isinstance(stored, str) else _for_the_kernel(stored, block.halves)


def _as_stored(block: Block) -> Operands | str:
    weights, biases, descriptions = [], [], set()
    for layer in block.layers:
        is_quantised = isinstance(layer, Quantised)
        weight, bias = (layer.words, layer.bias) if is_quantised else parameters_of(layer)
        weights.append(weight)
        descriptions.add(layer.description_text if is_quantised else None)
        if bias is not None:
            biases.append(bias)
    if len(descriptions) > 1 or 0 < len(biases) < len(weights):
        return "a gate and an up that differ in their formats, or in having a bias"
    return Operands(weights, biases, *descriptions)


def _for_the_kernel(stored: Operands, halves: tuple[int, ...]) -> Operands | str:
    weights, biases, description = stored
    if not all(map(is_real, biases if description else weights + biases)):
        return "weights that are not plain tensors"
    if weights[0].shape != weights[-1].shape or weights[0].ndim != 2:
        return "a gate and an up of different shapes"
    converted = list(autocast_inputs(*weights, *biases))
    weights, biases = converted[: len(weights)], converted[len(weights) :]
    if not halves:
        return Operands(weights, biases, description)
    half = _halved(description) if description else None
    if len(weights[0]) % 2 or (description and not half):
        return "a weight that cannot be cut in halves"
    return Operands(_halves(weights, halves), _halves(biases, halves), half)


def _halves(tensors: list[Tensor], order: tuple[int, ...]) -> list[Tensor]:
    return [halves[each] for halves in (tensor.chunk(2) for tensor in tensors) for each in order]


@lru_cache(256)
def _halved(description: str) -> str | None:
    half = Description.parse(description).half
    return half.text if half else None
