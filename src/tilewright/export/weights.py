"""A tw.Packed, which an export ships as a file beside its kernels."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.gemm.quantised import layout
from tilewright.gemm.quantised.codes import Codes
from tilewright.gemm.quantised.format import Quantisation


@dataclass(frozen=True, eq=False)
class Weights(ABC):
    format: str
    shape: tuple[int, ...]
    """As it is stored, with K as the last axis."""
    words: NDArray[np.uint32]
    """As the kernels read them, so these are the file."""

    def describe(self, file: str) -> dict[str, Any]:
        """For the manifest."""
        return {"format": self.format, "shape": [*self.shape], "file": file}

    @abstractmethod
    def rows(self, matrix_starts: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        """The values of some rows, of the matrices that start so far after the first, in their strides' unit."""


@dataclass(frozen=True, eq=False)
class DenseWeights(Weights):
    values: NDArray[Any]

    def rows(self, matrix_starts: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        stack = self.values.reshape(-1, *self.shape[-2:])
        matrix_length = self.words.nbytes // stack.itemsize // len(stack)
        return np.asarray(stack[(matrix_starts // matrix_length)[..., None], rows])


@dataclass(frozen=True, eq=False)
class QuantisedWeights(Weights):
    quantisation: Quantisation

    def describe(self, file: str) -> dict[str, Any]:
        """A pickle may call its format anything, and the name ends up in comments."""
        name = self.format if re.fullmatch(r"[A-Za-z0-9_-]{1,32}", self.format) else self.quantisation.name
        return super().describe(file) | {"format": name}

    def rows(self, matrix_starts: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
        codes, (*batch, n, k) = self._codes, self.shape
        index = (matrix_starts // self.quantisation.matrix_words(n, k))[..., None] * n + rows

        def chosen(values: NDArray[Any]) -> NDArray[Any]:
            return np.asarray(values.reshape(prod(batch) * n, -1)[index])

        fields = {name: chosen(values) for name, values in codes.fields.items()}
        return replace(codes, codes=chosen(codes.codes), fields=fields).dequantize()

    @cached_property
    def _codes(self) -> Codes:
        return layout.unpack(self.quantisation, self.shape, self.words)
