"""tilewright.torch.Linear, and the classes that other layers take on when they are accelerated.

Pickled models name this module's `Linear`, `blank_layer`, `blank_quantised_layer`, `blank_chain`, `layer_forward` and
`invariant_forward`, so those must stay here.
"""

import sys
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import is_scripting
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from tilewright.torch.dispatch import is_direct, is_transforming, needs_pytorchs_operators
from tilewright.torch.functions import direct_linear, linear, require_plain
from tilewright.torch.linear_gradient import AFFINE
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.rules import is_plain
from tilewright.torch.subclasses import derive, set_class


def layer_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It hands PyTorch what we do not support: a model that worked must go on working."""
    if not is_scripting():  # TorchScript skips only what this test alone guards.
        result = AFFINE.take((x, weight) if bias is None else (x, weight, bias))
        if result is not None:
            return result
        if is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias)):
            if is_direct(x, weight, bias) and not is_transforming():
                return direct_linear(x, weight, bias)
            if not needs_pytorchs_operators():
                return linear(x, weight, bias)
    return functional.linear(x, weight, bias)


torch.fx.wrap(layer_forward)  # A symbolic trace then holds the choice, which it cannot make without tensors.


@torch.fx.wrap  # type: ignore[untyped-decorator]
def invariant_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if needs_pytorchs_operators():
        raise ValueError("batch_invariant: ONNX and torch.func.functionalize would leave the product to other kernels")
    require_plain(x, weight, bias)
    return linear(x, weight, bias, batch_invariant=True)


class Linear(nn.Linear):  # type: ignore[misc]
    """`nn.Linear` on Tilewright's kernels. Its arguments, parameters and state dict are the same."""

    batch_invariant = False

    def forward(self, input: Tensor) -> Tensor:
        if not is_scripting():  # TorchScript skips only what this test alone guards.
            weight, bias = parameters_of(self)
            return (invariant_forward if self.batch_invariant else layer_forward)(input, weight, bias)
        return functional.linear(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return f"tilewright.{type(self).__name__}"


class _Conv1D(nn.Module):  # type: ignore[misc]
    """For Hugging Face's `Conv1D`: a linear layer whose weight is (K, N)."""

    batch_invariant = False

    def forward(self, x: Tensor) -> Tensor:
        if not is_scripting():
            weight, bias = parameters_of(self)
            return (invariant_forward if self.batch_invariant else layer_forward)(x, weight, bias)
        return functional.linear(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"tilewright.{type(self).__name__}(nf={self.nf}, nx={self.weight.shape[0]})"


_FORWARDS = (Linear.forward, _Conv1D.forward, Quantised.forward)


def is_accelerated(module: Any) -> bool:
    return getattr(type(module), "forward", None) in _FORWARDS


def is_linear(module: Any) -> bool:
    """Whether it is an `nn.Linear` or a `Conv1D`, of any subclass."""
    return isinstance(module, (nn.Linear, _conv1d() or nn.Linear))


def parameters_of(layer: Any) -> tuple[Tensor, Tensor | None]:
    """A dense accelerated layer's weight, as [N, K], and its bias."""
    own = layer._parameters
    if type(layer) is Linear and "weight" in own and "bias" in own:  # `nn.Module.__getattr__` is a sixth of a call.
        return own["weight"], own["bias"]
    return layer.weight.t() if isinstance(layer, _Conv1D) else layer.weight, layer.bias


def why_left(layer: nn.Module) -> str | None:
    """Why a linear layer cannot run on our kernels, if it cannot."""
    kind = parametrize.type_before_parametrizations(layer)
    if isinstance(layer, Quantised):
        return None
    if kind is NonDynamicallyQuantizableLinear:
        return "nn.MultiheadAttention reads its weight, and never calls it"
    if "forward" in vars(layer) or not (is_accelerated(layer) or _accelerated(kind)):
        return "it has a forward of its own"
    # Reading a parametrised weight would compute it, which may advance the parametrisation's state.
    tensors = layer.parameters() if parametrize.is_parametrized(layer) else (layer.weight, layer.bias)
    if not all(is_plain(each) for each in tensors if each is not None):
        return "its weights are not plain, dense tensors of floats, on a CPU or an NVIDIA GPU"
    return None


def swap(layer: nn.Module) -> None:
    if not is_accelerated(layer):
        set_class(layer, _accelerated(parametrize.type_before_parametrizations(layer)))


def swap_back(layer: nn.Module) -> None:
    vars(layer).pop("batch_invariant", None)
    kind = parametrize.type_before_parametrizations(layer)
    if original := nn.Linear if kind is Linear else vars(kind).get("_original"):
        set_class(layer, original)


def quantised_class(original: type) -> type:
    return _derive(original, (Quantised, original))


def _conv1d() -> Any:
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _accelerated(original: Any) -> type | None:
    """The subclass that runs on our kernels, if `original` computes just what `nn.Linear` or `Conv1D` does."""
    if original is nn.Linear:
        return Linear  # type: ignore[no-any-return, unused-ignore]
    if issubclass(original, nn.Linear) and original.forward is nn.Linear.forward:
        return _derive(original, (original, Linear))
    if (conv1d := _conv1d()) and issubclass(original, conv1d) and original.forward is conv1d.forward:
        return _derive(original, (_Conv1D, original))
    return None


@cache
def _derive(original: type, bases: tuple[type, ...]) -> type:
    blank = blank_quantised_layer if Quantised in bases else blank_layer
    return derive(original, bases, blank, __module__=__name__, _original=original)


def blank_layer(original: type) -> Any:
    """For pickle, which cannot find a derived class by its name."""
    return object.__new__(_accelerated(original) or original)


def blank_quantised_layer(original: type) -> Any:
    return object.__new__(quantised_class(original))


def blank_chain(original: type) -> Any:
    """Earlier pickles' name for `blank_block`."""
    from tilewright.torch.blocks.module import blank_block

    return blank_block(original)
