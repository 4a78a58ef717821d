"""What to run: a product's sizes, types and layout, its epilogue, and seeded random data for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.packed import Packed
from tilewright.api.pack import pack
from tilewright.bench.formats import WeightFormat, copy_of, random_weights
from tilewright.bench.groups import Groups
from tilewright.checking.answer import beside
from tilewright.compiler.ir.types import F32, DType
from tilewright.gemm.epilogue.expression import Expression
from tilewright.gemm.problem import QUANTISING_PRECISIONS
from tilewright.runtimes.base import Device
from tilewright.tuning.samples import Random

LAYOUTS = ("nn", "nt", "tn", "tt")
"""A's and then B's: `n` is row-major, and `t` is stored transposed."""


class Shape(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Row(NamedTuple):
    """Of a suite, or of a user's file of shapes."""

    name: str
    shape: Shape
    batch: int = 1
    layouts: tuple[str, ...] = ("nt",)
    layout_is_fixed: bool = False
    """If it is not, `--layout` replaces `layouts`."""
    is_gram: bool = False
    """Whether B is the transpose of A, in the same memory, as in `x.T @ x`."""
    suite: str = ""
    groups: Groups | None = None


class OperandSpec(NamedTuple):
    shape: str | float
    """"row", "column", "matrix" or "scalar"; or the number itself."""
    dtype: DType | None = None


class Inputs(NamedTuple):
    a: Any
    bs: tuple[Any, ...]
    operands: tuple[Any, ...]
    lookups: tuple[Any, ...] = ()
    """A grouped product's offsets."""


def _transposed(array: Any) -> Any:
    if isinstance(array, Array):
        return Array(array._memory.like(array._memory.alias().swapaxes(-1, -2)))
    return array.swapaxes(-1, -2)


@dataclass(frozen=True)
class Case:
    shape: Shape
    dtypes: tuple[DType, ...]
    """That of both A and B; or A's and then B's."""
    layout: str = "nn"
    epilogue: Expression | None = None
    operands: tuple[OperandSpec, ...] = ()
    gate: Expression | None = None
    """The activation of a gated product."""
    schedule: str | None = None
    name: str = ""
    batch: int = 1
    precision: str = "full"
    out_dtype: DType | None = None
    format: WeightFormat | None = None
    """B's, if it is quantised."""
    is_packed: bool = False
    """Whether B is dense, and has been through `tw.pack`."""
    is_gram: bool = False
    suite: str = ""
    batch_invariant: bool = False
    groups: Groups | None = None

    def __str__(self) -> str:
        sizes = f"{self.batch}*{self.shape}" if self.batch > 1 else str(self.shape)
        sizes += f" in {self.groups.total} groups" if self.groups else ""
        inputs = f"{self.dtype_name}x{self.format}" if self.format else self.dtype_name
        types = f"{inputs}>{self.out_dtype}" if self.out_dtype else inputs
        precision = "" if self.precision == "full" else self.precision
        traits = "packed" * self.is_packed, "invariant" * self.batch_invariant
        return " ".join(filter(None, (self.name, sizes, types, precision, self.layout, *traits)))

    @property
    def dtype(self) -> DType:
        """Of mixed types, the float or else the wider."""
        return max(self.dtypes, key=lambda each: (each.is_float, each.size))

    @property
    def dtype_name(self) -> str:
        return "x".join(each.name for each in self.dtypes)

    @property
    def products(self) -> int:
        return 2 if self.gate else 1

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.shape.m * self.shape.n * self.shape.k * self.products

    @property
    def dense(self) -> "Case":
        """As a peer runs it: none multiplies mixed types, or reads a `tw.Packed`."""
        precision = "full" if self.precision in QUANTISING_PRECISIONS else self.precision
        dense = replace(self, dtypes=(self.dtype,), precision=precision, format=None, is_packed=False)
        return replace(dense, schedule=None, batch_invariant=False)

    def shrunk_to(self, flops: int) -> "Case":
        """Its largest sizes are halved until it has no more."""
        sizes = [self.batch, *self.shape]
        while 2 * self.products * prod(sizes) > flops:
            sizes[sizes.index(max(sizes))] //= 2
        return replace(self, batch=sizes[0], shape=Shape(*sizes[1:]), is_gram=False)

    @property
    def cuts_k(self) -> bool:
        return bool(self.groups and self.groups.cut_k)

    @property
    def ends(self) -> list[int]:
        """Of its groups."""
        return self.groups.ends(self.shape.k if self.cuts_k else self.shape.m) if self.groups else []

    @property
    def stored_b_shape(self) -> tuple[int, ...]:
        _, n, k = self.shape
        batch = (self.groups.total,) if self.groups and not self.cuts_k else (self.batch,) * (self.batch > 1)
        return batch + ((k, n) if self.layout[1] == "n" else (n, k))

    @property
    def weight_bytes(self) -> int:
        """Of every B, with its scales. That of a group with no rows is not read, and does not count."""
        shape, dtype = self.stored_b_shape, self.dtypes[-1]
        if self.groups and not self.cuts_k:
            shape = (len(set(self.ends) - {0}), *shape[1:])
        return self.products * (self.format.nbytes(shape, dtype) if self.format else prod(shape) * dtype.size)

    @property
    def input_bytes(self) -> int:
        m, n, k = self.shape
        matrices = sum(spec.shape == "matrix" for spec in self.operands)
        a_row_bytes = 0 if self.is_gram else k * self.dtypes[0].size
        return self.weight_bytes + self.batch * m * (a_row_bytes + matrices * n * self.dtype.size)

    def inputs(self, random: Random, device: Device | None = None) -> Inputs:
        """Quantised weights have the same values each time. With a `device`, they are a new copy there."""
        m, n, k = self.shape
        batch = (self.batch,) if self.batch > 1 else ()

        def matrix(stored_shape: tuple[int, ...], dtype: DType, layout: str, deviation: float) -> Any:
            stored = random(stored_shape, dtype, deviation)
            return stored if layout == "n" else _transposed(stored)

        def quantised(format: WeightFormat, deviation: float, seed: int) -> Packed:
            stored = random_weights(format, self.stored_b_shape, self.dtype, deviation, seed)
            stored = copy_of(stored, device) if device else stored
            return stored if self.layout[1] == "n" else stored.T

        def operand(spec: OperandSpec) -> Any:
            if not isinstance(spec.shape, str):
                return spec.shape
            shape = {"row": (n,), "column": (m, 1), "matrix": (*batch, m, n), "scalar": ()}[spec.shape]
            return random(shape, spec.dtype or (self.dtype if self.dtype.size > 1 else F32), 1.0)

        # Weights scaled as a model's are keep an activation in its interesting range.
        deviation = max(k, 1) ** -0.5 if self.epilogue or self.gate else 1.0
        if self.format:
            bs = tuple(quantised(self.format, deviation, seed) for seed in range(1, 1 + self.products))
        else:
            b_shape = self.stored_b_shape
            bs = tuple(matrix(b_shape, self.dtypes[-1], self.layout[1], deviation) for _ in range(self.products))
        a_shape = batch + ((m, k) if self.layout[0] == "n" else (k, m))
        a = _transposed(bs[0]) if self.is_gram else matrix(a_shape, self.dtypes[0], self.layout[0], 1.0)
        if self.is_packed:
            bs = tuple(pack(_transposed(b), device).T for b in bs)
        lookups = (beside(a, np.array(self.ends, np.int32)),) if self.groups else ()
        return Inputs(a, bs, tuple(map(operand, self.operands)), lookups)

    def arguments(self, inputs: Inputs) -> dict[str, Any]:
        """For `tw.plan` and `tw.check`."""
        arrays = {"a": inputs.a, "b": inputs.bs[0], "operands": inputs.operands}
        arrays |= {"offsets": inputs.lookups[0]} if self.groups else {}
        gating = {"up": inputs.bs[1], "activation": self.gate} if self.gate else {}
        options = ("epilogue", "schedule", "precision", "out_dtype", "batch_invariant")
        return arrays | gating | {name: getattr(self, name) for name in options}

    def evaluate(self, multiply: Callable[..., Any], functions: Mapping[str, Any], inputs: Inputs) -> Any:
        """The same computation, step by step, with another library's functions."""
        value = multiply(inputs.a, inputs.bs[0], *inputs.lookups)
        if self.gate:
            value = self.gate.apply(functions, value) * multiply(inputs.a, inputs.bs[1], *inputs.lookups)
        if self.epilogue:
            value = self.epilogue.apply(functions, value, *inputs.operands)
        return functions["cast"](value, self.out_dtype) if self.out_dtype and not isinstance(value, tuple) else value
