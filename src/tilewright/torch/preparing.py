"""tilewright.torch.prepare."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from tilewright.api.call import Call
from tilewright.api.prepare import checked_range, prepare_calls
from tilewright.torch import kernels
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.blocks import kernels as block_kernels
from tilewright.torch.blocks.fusion import operands_of
from tilewright.torch.blocks.members import block_at, down_after
from tilewright.torch.blocks.module import is_fused, sites_in
from tilewright.torch.blocks.patterns import Site
from tilewright.torch.blocks.program import Frame
from tilewright.torch.gating import Hidden
from tilewright.torch.layers import is_accelerated, parameters_of, why_left
from tilewright.torch.models import require_module
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.quantised.operators import quantised_call


def prepare(model: nn.Module, *, max_m: int, min_m: int = 1) -> None:
    """As `tw.prepare`, for the forward pass of every accelerated layer and block. M counts the rows of their input.

    Call it once the model has its device and its type, under any autocast or `torch.no_grad` that it will use.
    """
    require_module(model)
    ms = checked_range(min_m, max_m)
    layers = [each for each in model.modules() if is_accelerated(each) and not why_left(each)]
    if not layers:
        raise ValueError("model has no accelerated layer; call tilewright.torch.accelerate first")
    sites = [each for module in filter(is_fused, model.modules()) for each in sites_in(module)]
    records = torch.is_grad_enabled()
    with torch.no_grad():
        # Reading a parametrised weight may advance its state.
        calls = (_layer_call(each) for each in layers if not parametrize.is_parametrized(each))
        block_calls = (call for each in sites for call in _block_calls(*each, records))
        prepare_calls(chain(calls, block_calls), ms)


def _layer_call(layer: Any) -> Call:
    x = _example_input(layer)
    if isinstance(layer, Quantised):
        x, bias = autocast_inputs(x, layer.bias)
        return quantised_call(x, layer.words, bias, layer.description_text, False, layer.batch_invariant)
    x, weight, bias = autocast_inputs(x, *parameters_of(layer))
    return kernels.linear_call(x, weight, bias, None, None, layer.batch_invariant)


def _block_calls(site: Site, frame: Frame, records: bool) -> Iterator[Call]:
    if isinstance(block := block_at(site, frame), str) or isinstance(operands := operands_of(block), str):
        return
    (x,) = autocast_inputs(_example_input(block.layers[0]))
    yield block_kernels.hidden_call(x, operands, Hidden(block.activation, False, site.is_gated))
    if records and operands.description is None:
        yield block_kernels.hidden_call(x, operands, Hidden(block.activation, True, site.is_gated))
        if (down := down_after(site, frame)[0]) is not None:
            hidden, weight, bias = autocast_inputs(_example_input(down), *parameters_of(down))
            yield block_kernels.down_call(hidden.new_empty(len(hidden), len(weight)), hidden, weight, bias)


def _example_input(layer: Any) -> Any:
    if isinstance(layer, Quantised):
        return layer.float_type.new_empty(2, layer.in_features)
    weight, _ = parameters_of(layer)
    return weight.new_empty(2, weight.shape[1])
