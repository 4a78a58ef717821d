"""Quantises a model's layers."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from tilewright.gemm.quantised.named import named_format
from tilewright.torch.layers import quantised_class
from tilewright.torch.quantised.layer import Quantised, convert
from tilewright.torch.quantised.words import quantised_words


def quantise(model: nn.Module, layers: dict[str, nn.Module], format: str, group: Any) -> None:
    """No layer changes until every weight has been quantised."""
    named_format(format, "weights")
    holders = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    adapters, ready = set(_adapters(model)), []
    for name, layer in layers.items():
        weight = layer._parameters.get("weight")  # Not there if it is parametrised or pruned.
        try:
            if isinstance(layer, Quantised) and (own := layer.description.format) != format:
                raise ValueError(f"it is already {own}; leave it out with filter=")
            if weight is not None and holders[id(weight)] == 1 and layer not in adapters and _may_quantise(layer):
                dense = weight.detach() if isinstance(layer, nn.Linear) else weight.detach().t()
                ready.append((layer, *quantised_words(dense, format, group)))
        except ValueError as error:
            raise ValueError(f"{name or 'model'}: {error}") from None
    for layer, words, description in ready:
        convert(layer, quantised_class(getattr(layer, "_original", type(layer))), words, description, group)


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that peft has added in order to train them."""
    for module in model.modules():
        for name, child in module.named_children():
            if name in getattr(type(module), "adapter_layer_names", ()):
                yield from child.modules()


def _may_quantise(layer: nn.Module) -> bool:
    return (
        layer.weight.dtype is not torch.float64 and layer.weight.numel() > 0 and not parametrize.is_parametrized(layer)
    )
