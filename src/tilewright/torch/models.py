"""tilewright.torch.accelerate and tilewright.torch.restore."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn import functional

from tilewright.errors import warn
from tilewright.torch import layers
from tilewright.torch.blocks import module as blocks
from tilewright.torch.loss import head
from tilewright.torch.moe import hugging_face as experts
from tilewright.torch.quantised.layer import Quantised, dequantise
from tilewright.torch.quantised.model import quantise

Model = TypeVar("Model", bound=nn.Module)


def accelerate(
    model: Model,
    weights: str | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    batch_invariant: bool = False,
    *,
    group: int | tuple[int, int] | None = None,
) -> Model:
    """Moves the model's linear layers, MLP blocks, experts and head to Tilewright's kernels, and returns the model.

    Each `nn.Linear` and Hugging Face `Conv1D` changes its class, to a subclass. So does a module whose `forward`
    provably holds an MLP block of such layers, which is then fused; and a transformers language model, whose head is
    fused with its loss. Without `weights`, the parameters, ties, hooks and state dict stay as they are. `report` says
    what was changed and what was left, and `restore` undoes it.

    Args:
        weights: A format of `tw.quantize`, such as "int4". Each layer's weight is quantised, and the dense one freed.
            One that another module holds too, such as a tied embedding, stays dense.
        filter: Given a layer's name and the layer, it says whether to change it. Blocks and heads follow theirs.
        batch_invariant: As for `tw.matmul`, in the forward pass of each layer that is changed. Those are not fused.
        group: As for `tw.quantize`.

    Raises:
        ValueError: A layer cannot be quantised, as with a NaN weight. The model is then unchanged.
    """
    require_module(model)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a layer's name and the layer, but is {filter!r}")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be True or False, but is {batch_invariant!r}")
    if weights is None and group is not None:
        raise ValueError("group is for quantised weights; pass their format too, such as weights='int4'")
    chosen = {
        name: each for name, each in model.named_modules() if layers.is_linear(each) and not layers.why_left(each)
    }
    chosen = {name: each for name, each in chosen.items() if filter is None or filter(name, each)}
    chosen_experts = experts.chosen_experts(model, filter, batch_invariant)
    if weights is not None:
        quantise(model, chosen, weights, group)
    for layer in chosen.values():
        layers.swap(layer)
        if batch_invariant:
            layer.batch_invariant = True
    experts.select_for(model, chosen_experts)
    for module in model.modules():
        blocks.swap(module)
        if _bypasses_what_must_be_called(module):
            module.activation_relu_or_gelu = 0
    head.fuse(model)
    return model


def restore(model: Model) -> Model:
    """Undoes `accelerate`, and returns the model.

    Quantising cannot be undone. Such a layer gets a frozen, dense weight of its rounded values, with a warning.
    """
    require_module(model)
    head.restore(model)
    for module in filter(_bypasses_what_must_be_called, model.modules()):
        module.activation_relu_or_gelu = _fast_path_of(module.activation)
    if quantised := [each for each in model.modules() if isinstance(each, Quantised)]:
        warn(
            f"quantising cannot be undone: {len(quantised)} of the layers get frozen weights of their rounded values; "
            "load a state dict to have the first ones again"
        )
    for layer in quantised:
        dequantise(layer)
        layers.swap_back(layer)
    for module in model.modules():
        if layers.is_accelerated(module):
            layers.swap_back(module)
        blocks.swap_back(module)
    experts.restore(model)
    return model


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")


def _bypasses_what_must_be_called(module: nn.Module) -> bool:
    """The encoder layer has a fused path of PyTorch's own, which reads its layers' weights."""
    must_be_called = (isinstance(x, Quantised) or getattr(x, "batch_invariant", False) for x in module.children())
    return isinstance(module, nn.TransformerEncoderLayer) and any(must_be_called)


def _fast_path_of(activation: Any) -> int:
    """As the encoder layer's constructor numbers them."""
    if activation is functional.relu or isinstance(activation, nn.ReLU):
        return 1
    return 2 if activation is functional.gelu or isinstance(activation, nn.GELU) else 0
