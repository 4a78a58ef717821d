"""tilewright.torch.Linear and tilewright.torch.accelerate.

Pickled models name this module's `Linear`, `blank_layer`, `blank_quantised_layer`, `blank_chain`, `layer_forward` and
`invariant_forward`, so those must stay here.
"""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from tilewright.api.call import Call
from tilewright.api.prepare import checked_range, prepare_calls
from tilewright.gemm.quantised.named import named_format
from tilewright.torch import kernels
from tilewright.torch.chains import activation_of, is_unwatched, steps_of
from tilewright.torch.functions import is_transforming, is_unobserved, linear, needs_pytorchs_operators, require_plain
from tilewright.torch.moe import hugging_face
from tilewright.torch.operators import autocast_inputs
from tilewright.torch.quantised.layer import Quantised, convert
from tilewright.torch.quantised.operators import quantised_call
from tilewright.torch.quantised.words import quantised_words
from tilewright.torch.rules import is_plain

Model = TypeVar("Model", bound=nn.Module)


def layer_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It hands PyTorch what we do not support: a model that worked must go on working."""
    if not torch.jit.is_scripting():  # TorchScript skips only what this test alone guards.
        if is_unobserved(x, weight, bias) and not is_transforming():
            result = kernels.linear(x, weight, bias, only_cached=True)  # Layouts that ran before are of plain tensors.
            if result is not None:
                return result
        if is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias)) and not needs_pytorchs_operators():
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
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only what this test alone guards)
            if self.batch_invariant:
                return invariant_forward(input, self.weight, self.bias)
        return layer_forward(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return f"tilewright.{type(self).__name__}"


class _Conv1D(nn.Module):  # type: ignore[misc]
    """For Hugging Face's `Conv1D`: a linear layer whose weight is (K, N)."""

    batch_invariant = False

    def forward(self, x: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self.batch_invariant:
                return invariant_forward(x, self.weight.t(), self.bias)
        return layer_forward(x, self.weight.t(), self.bias)

    def __repr__(self) -> str:
        return f"tilewright.{type(self).__name__}(nf={self.nf}, nx={self.weight.shape[0]})"


def _run_chain(steps: list[Any], x: Any) -> Any:
    """Calls each step in turn, but an activation goes into the kernel of a layer just before it."""
    pending = steps[::-1]
    while pending:
        step = pending.pop()
        if pending and (activation := _fusible(step, pending[-1])) and (y := _fused(step, activation, x)) is not None:
            x = y
            pending.pop()
        else:
            x = step(x)
    return x


def _fusible(layer: Any, follower: Any) -> str | None:
    is_ours = getattr(type(layer), "forward", None) in (Linear.forward, _Conv1D.forward)
    # Training never fuses, and a batch-invariant layer is to give it the same bits as inference.
    return activation_of(follower) if is_ours and is_unwatched(layer) and not layer.batch_invariant else None


def _fused(layer: nn.Module, activation: str, x: Any) -> Any:
    """None unless it is inference on plain tensors."""
    if not isinstance(x, Tensor) or parametrize.is_parametrized(layer):  # Reading its weight may advance its state.
        return None
    weight, bias = layer.weight, layer.bias
    if not is_unobserved(x, weight, bias) or is_transforming():
        return None
    weight = weight.t() if isinstance(layer, _Conv1D) else weight
    result = kernels.linear(x, weight, bias, activation, only_cached=True)
    if result is None and is_plain(x) and _has_plain_weights(layer):
        return kernels.linear(x, weight, bias, activation)
    return result


def accelerate(
    model: Model,
    weights: str | None = None,
    filter: Callable[[str, nn.Module], bool] | None = None,
    batch_invariant: bool = False,
    *,
    group: int | tuple[int, int] | None = None,
) -> Model:
    """Moves the model's `nn.Linear` and Hugging Face `Conv1D` layers to Tilewright's kernels, and returns the model.

    Each layer's class changes, to a subclass. Without `weights` that is all, so parameters, ties, hooks and the state
    dict stay as they are. A layer with a `forward` of its own, or whose weights are not plain floats, is left alone.
    A module that only calls a layer and then an activation, as in an `nn.Sequential`, gets a subclass too, which fuses
    the two for inference on the CPU. Hugging Face's experts get `experts_implementation="tilewright"`.

    Args:
        weights: A format of `tw.quantize`, such as "int4". Each layer's weight is quantised, and the dense one freed.
            One that another module holds too, such as a tied embedding, stays dense.
        filter: Given a layer's name and the layer, it says whether to change it.
        batch_invariant: As for `tw.matmul`, in the forward pass of each layer that is changed.
        group: As for `tw.quantize`.

    Raises:
        ValueError: A layer cannot be quantised, as with a NaN weight. The model is then unchanged.
    """
    _require_module(model)
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of a layer's name and the layer, but is {filter!r}")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be True or False, but is {batch_invariant!r}")
    if weights is None and group is not None:
        raise ValueError("group is for quantised weights; pass their format too, such as weights='int4'")
    layers = {name: each for name, each in model.named_modules() if _is_layer(each)}
    layers = {name: each for name, each in layers.items() if filter is None or filter(name, each)}
    experts = hugging_face.chosen_experts(model, filter, batch_invariant)
    if weights is not None:
        _quantise(model, layers, weights, group)
    for layer in layers.values():
        if accelerated := _accelerated(parametrize.type_before_parametrizations(layer)):
            if parametrize.is_parametrized(layer):
                # Parametrising made a subclass, which copies of the layer share, and is undone by taking its base.
                accelerated = type(type(layer).__name__, (accelerated,), dict(vars(type(layer))))
            layer.__class__ = accelerated
        if batch_invariant:
            layer.batch_invariant = True
    hugging_face.select_for(model, experts)
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and any(map(_must_be_called, module.children())):
            module.activation_relu_or_gelu = 0  # Or its fused path would bypass the layers.
        kind: Any = type(module)
        steps = steps_of(module, kind.forward) or ()
        if any(_fusible(*pair) for pair in pairwise(steps)) and not parametrize.is_parametrized(module):
            module.__class__ = _chain(kind)
    return model


def prepare(model: nn.Module, *, max_m: int, min_m: int = 1) -> None:
    """As `tw.prepare`, for the forward pass of every accelerated layer. M counts the rows of a layer's input.

    Call it once the model has its device and its type, and under any autocast that it will run under.
    """
    _require_module(model)
    ms = checked_range(min_m, max_m)
    layers = [each for each in model.modules() if isinstance(each, Linear | _Conv1D | Quantised) and _is_layer(each)]
    if not layers:
        raise ValueError("model has no accelerated layer; call tilewright.torch.accelerate first")
    chains = (steps_of(each, inspect.unwrap(type(each).forward)) or () for each in model.modules())
    fused = [(pair[0], name) for steps in chains for pair in pairwise(steps) if (name := _fusible(*pair))]
    uses = [(layer, None) for layer in layers] + [x for x in fused if x[0] in layers and next(x[0].parameters()).is_cpu]
    with torch.no_grad():
        # Reading a parametrised weight may advance its state.
        prepare_calls((_example_call(*each) for each in uses if not parametrize.is_parametrized(each[0])), ms)


def _example_call(layer: Any, activation: str | None) -> Call:
    if isinstance(layer, Quantised):
        x, bias = autocast_inputs(layer.float_type.new_empty(2, layer.in_features), layer.bias)
        return quantised_call(x, layer.words, bias, layer.description_text, False, layer.batch_invariant)
    weight = layer.weight.t() if isinstance(layer, _Conv1D) else layer.weight
    x, weight, bias = autocast_inputs(weight.new_empty(2, weight.shape[1]), weight, layer.bias)
    return kernels.linear_call(x, weight, bias, activation, None, layer.batch_invariant)


def _require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but is a {type(model).__name__}")


def _quantise(model: nn.Module, layers: dict[str, nn.Module], format: str, group: Any) -> None:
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
        convert(layer, _quantised(getattr(layer, "_original", type(layer))), words, description, group)


def _must_be_called(layer: nn.Module) -> bool:
    return isinstance(layer, Quantised) or getattr(layer, "batch_invariant", False)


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


def _is_layer(module: nn.Module) -> bool:
    """Whether it runs on our kernels, or could."""
    kind = parametrize.type_before_parametrizations(module)
    if isinstance(module, Quantised):
        return True
    is_ours = kind.forward in (Linear.forward, _Conv1D.forward)
    return (is_ours or _accelerated(kind) is not None) and "forward" not in vars(module) and _has_plain_weights(module)


def _has_plain_weights(layer: nn.Module) -> bool:
    # Reading a parametrised weight would compute it, which may advance the parametrisation's state.
    tensors = layer.parameters() if parametrize.is_parametrized(layer) else (layer.weight, layer.bias)
    return all(is_plain(each) for each in tensors if each is not None)


def _accelerated(original: Any) -> type | None:
    """The subclass that runs on our kernels, if `original` computes just what `nn.Linear` or `Conv1D` does."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    if original is nn.Linear:
        return Linear  # type: ignore[no-any-return, unused-ignore]
    if original is NonDynamicallyQuantizableLinear:  # Attention's own, whose `forward` is never called.
        return None
    if issubclass(original, nn.Linear) and original.forward is nn.Linear.forward:
        return _derive(original, (original, Linear))
    if conv1d and issubclass(original, conv1d) and original.forward is conv1d.forward:
        return _derive(original, (_Conv1D, original))
    return None


def _quantised(original: type) -> type:
    return _derive(original, (Quantised, original))


@cache
def _derive(original: type, bases: tuple[type, ...]) -> type:
    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_quantised_layer if Quantised in bases else blank_layer, (original,), layer.__getstate__()

    return type(original.__name__, bases, {"__module__": __name__, "__reduce_ex__": reduce, "_original": original})


@cache
def _chain(original: Any) -> type:
    @wraps(original.forward)  # TorchScript then compiles the original.
    def forward(self: nn.Module, *arguments: Any, **named: Any) -> Any:
        x: Any = arguments[0] if len(arguments) == 1 and not named else None
        may_fuse = not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cpu
        if may_fuse and (steps := steps_of(self, original.forward)):
            return _run_chain(steps, x)
        return original.forward(self, *arguments, **named)

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank_chain, (original,), module.__getstate__()

    return type(original.__name__, (original,), {"__module__": __name__, "__reduce_ex__": reduce, "forward": forward})


def blank_chain(original: type) -> Any:
    return object.__new__(_chain(original))


def blank_layer(original: type) -> Any:
    """For pickle, which cannot find a derived class by its name."""
    return object.__new__(_accelerated(original) or original)


def blank_quantised_layer(original: type) -> Any:
    return object.__new__(_quantised(original))
