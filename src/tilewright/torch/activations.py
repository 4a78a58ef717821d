"""The activations that `linear` and `experts` can fuse. An operator takes no functions, so each goes by a name."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilewright as tw

_aten = torch.ops.aten
_LEAK = 0.01


class Activation(NamedTuple):
    fused: Callable[[Any], Any]
    """For the epilogue."""
    unfused: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]
    """From its output's gradient and its input, to its input's gradient. It is differentiable in turn."""


def _silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _aten.silu_backward(gradient, x)  # One kernel, but it has no derivative.
    gate = x.sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    None: Activation(lambda x: x, lambda x: x, lambda gradient, x: gradient),
    "relu": Activation(tw.relu, torch.relu, lambda gradient, x: _aten.threshold_backward(gradient, x, 0)),
    "leaky_relu": Activation(
        tw.leaky_relu, functional.leaky_relu, lambda gradient, x: _aten.leaky_relu_backward(gradient, x, _LEAK, False)
    ),
    "gelu": Activation(tw.gelu, functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(
        *(partial(function, approximate="tanh") for function in (tw.gelu, functional.gelu, _aten.gelu_backward))
    ),
    "silu": Activation(tw.silu, functional.silu, _silu_backward),
    "sigmoid": Activation(tw.sigmoid, torch.sigmoid, lambda gradient, x: _aten.sigmoid_backward(gradient, x.sigmoid())),
    "tanh": Activation(tw.tanh, torch.tanh, lambda gradient, x: _aten.tanh_backward(gradient, x.tanh())),
}

_KEYS = [name for name in ACTIVATIONS if name]
_NAMES: dict[Any, str] = {
    **{getattr(library, name, name): name for library in (tw, torch, functional) for name in _KEYS},
    **{name: name for name in _KEYS},
    # As Hugging Face's configurations spell them.
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_MODULE_NAMES = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_HUGGING_FACE_NAMES = {"NewGELUActivation": "gelu_tanh", "SiLUActivation": "silu"}
_GELU_NAMES = {"none": "gelu", "tanh": "gelu_tanh"}


def name_of(activation: Any) -> str | None:
    """The key in `ACTIVATIONS` of a name, a function or a module. None stands for no activation."""
    if (name := known_name(activation)) is None and type(activation) is not nn.Identity:
        raise unknown(activation)
    return name


def known_name(activation: Any) -> str | None:
    kind, name = type(activation), None
    if kind is nn.GELU:
        name = _GELU_NAMES.get(activation.approximate)
    elif kind is nn.LeakyReLU:
        name = "leaky_relu" if activation.negative_slope == _LEAK else None
    elif kind is partial:
        if _NAMES.get(activation.func) == "gelu" and not activation.args and len(activation.keywords) == 1:
            name = _GELU_NAMES.get(activation.keywords.get("approximate"))
    elif kind.__module__ == "transformers.activations":  # Its GELUs only call their `act`.
        is_wrapper = kind.__name__ in ("GELUActivation", "GELUTanh")
        name = known_name(activation.act) if is_wrapper else _HUGGING_FACE_NAMES.get(kind.__name__)
    elif isinstance(activation, nn.Module):
        name = _MODULE_NAMES.get(kind)
    elif isinstance(activation, str) or (callable(activation) and isinstance(activation, Hashable)):
        name = _NAMES.get(activation)
    return name


def unknown(activation: Any) -> Exception:
    error = ValueError if isinstance(activation, str) else TypeError
    return error(
        f"activation must be one of {', '.join(map(repr, _KEYS))}, or Tilewright's or PyTorch's function or "
        f"module for one of those, but is {activation!r}; apply any other to the result"
    )
