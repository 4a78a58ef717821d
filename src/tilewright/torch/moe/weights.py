"""The experts' weights, [E, N, K]. An operator takes quantised ones as a tensor of words, and a description."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import QuantisedView
from tilewright.compiler.ir.types import U32
from tilewright.gemm.epilogue.from_torch import constant_when_compiled
from tilewright.gemm.panels import PANEL_ROWS
from tilewright.runtimes.base import BoundedDict
from tilewright.torch.quantised.words import Description, words_of


class Operands(NamedTuple):
    """Views of a quantised weight. They own no memory, so keeping them frees it no later."""

    whole: Packed
    halves: tuple[Packed, Packed]


_OPERANDS = BoundedDict[Operands](1024)


def as_argument(weight: Any, name: str) -> tuple[Any, str | None]:
    if type(weight) is not Packed:
        return weight, None
    packed: Any = weight
    packed._keep_words(name)
    return packed._words  # type: ignore[no-any-return]


@constant_when_compiled
def _keep_words(weight: Any, name: str) -> None:
    if "_words" in vars(weight):
        return
    if not isinstance(weight._memory, QuantisedView):
        raise TypeError(f"{name}: a tw.Packed must be quantised here; pass dense weights as a tensor")
    if weight._memory.is_transposed:
        raise ValueError(f"{name}: pass the tw.Packed itself, and not its .T")
    if weight.device.partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {weight.device}, where PyTorch has no tensors; move it with tw.to_device")
    with torch.inference_mode(False), _disable_current_modes():  # It is kept for calls under any mode.
        words, description = words_of(weight)
    weight._words = words, description.text


def _words_for_a_guard(weight: Any) -> Any:
    _keep_words(weight, "a weight")
    return weight._words


# Dynamo cannot trace the making of a tensor from a tw.Packed. It runs a marked method as it is, and then finds the
# tensor among the attributes, as an input of the graph. Its guards read that attribute of other weights too.
_WORDS = cached_property(_words_for_a_guard)
_WORDS.__set_name__(Packed, "_words")
Packed._keep_words, Packed._words = _keep_words, _WORDS  # type: ignore[attr-defined]


def shape_of(weight: Tensor, description: str | None) -> tuple[int, ...]:
    return tuple(weight.shape) if description is None else Description.parse(description).shape


def can_halve(shape: tuple[int, ...], description: str | None) -> bool:
    """Whether the gate and the up are matrices of their own. Quantised ones must each be whole panels."""
    return description is None or shape[1] % (2 * PANEL_ROWS) == 0


def whole(weight: Tensor, description: str | None) -> Any:
    """[E, N, K], as a backward product takes it."""
    return weight if description is None else _operands(weight, description).whole


def transposed(weight: Tensor, description: str | None) -> Any:
    return weight.mT if description is None else _operands(weight, description).whole.T


def halves(weight: Tensor, description: str | None) -> Any:
    """The gate and the up, each [E, K, N / 2]."""
    return weight.mT.chunk(2, -1) if description is None else _operands(weight, description).halves


def _operands(words: Tensor, description: str) -> Operands:
    key = description, words.device, words.data_ptr(), words.shape
    if (known := _OPERANDS.get(key)) is not None:
        return known
    packed = Description.parse(description).packed(words)
    memory, (experts, n, k) = replace(packed._memory, owner=None), packed.shape
    gate = replace(memory, shape=(experts, n // 2, k))
    up = replace(gate, address=gate.address + n // 2 // PANEL_ROWS * gate.strides[1] * U32.size)
    both, *parts = (Packed(each, packed.format) for each in (memory, gate, up))
    return _OPERANDS.put(key, Operands(both, (parts[0].T, parts[1].T)))
