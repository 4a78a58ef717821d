"""Between a `tw.Packed`, and the tensor and the text that stand for it in a layer, a graph or a state dict."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import QuantisedView
from tilewright.api.quantize import quantize
from tilewright.compiler.ir.types import I32
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.gemm.quantised.format import PANEL_ROWS, Quantisation
from tilewright.gemm.quantised.layout import word_count

_VERSION = 1


class Description(NamedTuple):
    """Of a [..., N, K] weight. As text it is an operator's argument, and a constant to `torch.compile`."""

    format: str
    shape: tuple[int, ...]
    quantisation: Quantisation

    @property
    def text(self) -> str:
        record = {"version": _VERSION, **self._asdict(), "quantisation": self.quantisation.record()}
        return json.dumps(record, separators=(",", ":"))

    @staticmethod
    @lru_cache(4096)
    def parse(text: str) -> Description:
        try:
            record = json.loads(text)
            if (version := record["version"]) <= _VERSION:
                *batch, n, k = map(int, record["shape"])
                return Description(record["format"], (*batch, n, k), Quantisation.from_record(record["quantisation"]))
        except (ValueError, TypeError, LookupError):
            raise ValueError("the description of a quantised weight is damaged") from None
        raise ValueError(f"this weight was saved in format {version}, by a later release; upgrade Tilewright")

    def __str__(self) -> str:
        return f"{self.format} ({self.quantisation}) of shape {self.shape}"

    @property
    def words_shape(self) -> tuple[int, int]:
        """A row for each line of the layout. The cache of plans takes any M only beside a matrix."""
        return word_count(self.quantisation, self.shape) // PANEL_ROWS, PANEL_ROWS

    def require_words(self, words: Tensor) -> None:
        """Kernels would read past the end of too few."""
        if words.dtype is not torch.int32 or words.shape != self.words_shape:
            found = f"{words.dtype} of shape {tuple(words.shape)}"
            raise ValueError(f"{self} takes words of torch.int32 and shape {self.words_shape}, but has {found}")

    @property
    def half(self) -> Description | None:
        """Of each half of its rows, if the halves of its words are those."""
        *batch, n, k = self.shape
        is_whole_panels = not batch and n % (2 * PANEL_ROWS) == 0 and not self.quantisation.permutation
        return self._replace(shape=(n // 2, k)) if is_whole_panels else None

    def packed(self, words: Tensor) -> Packed:
        """It shares their memory."""
        self.require_words(words)
        view = view_of(words, "words")
        if not words.is_contiguous() or view.address % VECTOR_BYTES:
            raise ValueError(f"the words of {self} must be contiguous and aligned; pass a clone")
        return Packed(QuantisedView.of(view, self.quantisation, self.shape), self.format)


def quantised_words(weight: Tensor, format: str, group: Any) -> tuple[Tensor, Description]:
    """On the weight's device, in memory that PyTorch owns."""
    if weight.is_meta:  # It has no values, so one row of zeros gives the format.
        _, description = quantised_words(torch.zeros_like(weight[:1], device="cpu"), format, group)
        description = description._replace(shape=tuple(weight.shape))
        return weight.new_empty(description.words_shape, dtype=torch.int32), description
    words, description = words_of(quantize(weight, format, group))
    return words.clone(), description


def words_of(weight: Packed) -> tuple[Tensor, Description]:
    """For one that is quantised and not transposed. They share its memory."""
    memory = weight._memory
    assert isinstance(memory, QuantisedView)
    description = Description(weight.format, weight.shape, memory.quantisation)
    words = torch.from_dlpack(Array(replace(memory.words, dtype=I32, writable=True)))
    return words.view(description.words_shape), description
