"""What `accelerate` mixes into a layer whose weight it quantises.

A state dict has two tensors in the weight's place: `words`, and `format`, which is their description as bytes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilewright.api.arrays.packed import Packed
from tilewright.compiler.ir.types import BF16, F16, U8
from tilewright.gemm.quantised.named import NAMED_FORMATS
from tilewright.torch.functions import require_plain
from tilewright.torch.quantised.operators import DEQUANTIZE, quantised_linear
from tilewright.torch.quantised.weight import QuantisedWeight
from tilewright.torch.quantised.words import Description, quantised_words
from tilewright.torch.rules import is_plain

torch.fx.wrap("quantised_linear")


class Quantised(nn.Module):  # type: ignore[misc]
    words: Tensor
    float_type: Tensor
    """Empty. It has the type that `.half()` and the like would have given the dense weight."""
    description_text: str
    group: Any
    is_transposed: bool
    """Whether the dense weight was (K, N), as in Hugging Face's `Conv1D`."""
    batch_invariant = False

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Tensor) and not is_plain(input):
            if self.batch_invariant:
                require_plain(input)
            return functional.linear(input, self.weight.t() if self.is_transposed else self.weight, self.bias)
        return quantised_linear(input, self.words, self.bias, self.description_text, False, self.batch_invariant)

    @property
    def description(self) -> Description:
        return Description.parse(self.description_text)

    @property
    def packed(self) -> Packed:
        """The [N, K] weight, for `tw.matmul`. It shares the layer's memory."""
        return self.description.packed(self.words)

    @property
    def weight(self) -> Tensor:
        # Dynamo cannot make the stand-in. Where only the type or the shape is read, the compiler drops this copy.
        return self.dense_weight() if torch.compiler.is_compiling() else QuantisedWeight(self)

    def dense_weight(self) -> Tensor:
        weight = DEQUANTIZE(self.words, self.description_text, self.float_type.dtype)
        return weight.t().contiguous() if self.is_transposed else weight

    def __repr__(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"tilewright.{type(self).__name__}({sizes}, weights={self.description.format!r})"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        text = bytearray(self.description_text.encode())
        destination[prefix + "format"] = torch.frombuffer(text, dtype=torch.uint8).clone()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *lists: Any) -> None:
        """`state` is this layer's own copy. The last of `lists` collects errors, which PyTorch raises together."""
        dense, words, text = (state.pop(prefix + name, None) for name in ("weight", "words", "format"))
        assigns = metadata.get("assign_to_params_buffers", False)
        try:
            if dense is not None:
                self._take(*self._from_dense(dense, assigns), assigns)
            elif words is not None or text is not None:
                self._take(words, self._checked(words, text), assigns)
        except (TypeError, ValueError) as error:
            lists[-1].append(f"{prefix}weight: {error}")
        if not (dense is words is text is None):
            state[prefix + "words"] = self.words  # So that PyTorch does not report it missing.
        super()._load_from_state_dict(state, prefix, metadata, *lists)

    def _from_dense(self, dense: Tensor, assigns: bool) -> tuple[Tensor, Description]:
        if dense.shape != self.weight.shape:
            raise ValueError(f"it has shape {tuple(dense.shape)}, but the layer's has {tuple(self.weight.shape)}")
        dense = dense.detach() if assigns else dense.detach().to(self.float_type)
        loaded = quantised_words(dense.t() if self.is_transposed else dense, self.description.format, self.group)
        self.float_type = dense.new_empty(0)
        return loaded

    def _checked(self, words: Tensor | None, text: Tensor | None) -> Description:
        if words is None or text is None:
            raise ValueError("the state dict has only one of its words and its format")
        saved, own = Description.parse(text.cpu().numpy().tobytes().decode(errors="replace")), self.description
        if saved not in _variants(own):
            raise ValueError(f"the state dict has {saved}, but the layer has {own}")
        saved.require_words(words)
        return saved

    def _take(self, words: Tensor, description: Description, assigns: bool) -> None:
        if assigns:
            self.words = words.clone(memory_format=torch.contiguous_format)  # A mapped file's may not be aligned.
            self.float_type = self.float_type.new_empty(0, device=words.device)
        elif words.shape == self.words.shape:
            self.words.copy_(words)
        else:
            self.words = self.words.new_empty(words.shape).copy_(words)
        self.description_text = description.text


def _variants(own: Description) -> list[Description]:
    """The weights' values decide the type of 16-bit scales, and whether all groups have one zero point."""
    quantisation = own.quantisation
    types = (F16, BF16) if quantisation.scales in (F16, BF16) else (quantisation.scales,)
    found = [replace(quantisation, scales=each) for each in types]
    if NAMED_FORMATS[own.format].zero is None:
        zeros = [(U8, 0), *((None, zero) for zero in range(1 << quantisation.bits))]
        found = [replace(each, zeros=dtype, zero=zero) for each in found for dtype, zero in zeros]
    return [own._replace(quantisation=each) for each in found]


def convert(layer: Any, to: type, words: Tensor, description: Description, group: Any) -> None:
    """Drops the dense weight. `to` is the layer's class with `Quantised` mixed in."""
    float_type = layer.weight.new_empty(0)
    del layer.weight
    layer.is_transposed, layer.group, layer.description_text = not isinstance(layer, nn.Linear), group, description.text
    layer.out_features, layer.in_features = description.shape
    layer.register_buffer("words", words)
    layer.register_buffer("float_type", float_type, persistent=False)
    layer.__class__ = to


def dequantise(layer: Any) -> None:
    """Undoes `convert`, but for the class. The dense weight has the rounded values, and is still frozen."""
    others = dict(layer._parameters)
    layer._parameters.clear()
    layer._parameters.update(weight=nn.Parameter(layer.dense_weight(), requires_grad=False), **others)
    if layer.is_transposed:
        del layer.in_features, layer.out_features
    del layer.words, layer.float_type, layer.is_transposed, layer.group, layer.description_text
