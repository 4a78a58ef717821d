"""Element types, and the (element type, lanes) pair that types every value."""

import importlib
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

Kind = Literal["bool", "int", "uint", "float"]


class DType:
    """An element type. Each exists once, so they compare by identity."""

    def __init__(self, name: str, kind: Kind, numpy_name: str, size: int, fraction_bits: int = 0) -> None:
        self.name, self.kind, self.size, self.fraction_bits = name, kind, size, fraction_bits
        self.numpy_name = numpy_name
        """In NumPy or ml_dtypes, and in PyTorch."""
        self.bits: int = 8 * self.size
        self.is_float = kind == "float"
        self.is_integer = kind in ("int", "uint")
        self.is_narrow_integer = self.is_integer and self.size < 4
        self.is_narrow_float = self.is_float and self.size < 4
        """Narrow floats are for storage: kernels widen them to f32 before any arithmetic."""
        self.exponent_bias: int = (1 << (self.bits - fraction_bits - 2)) - 1
        least = -(1 << (self.bits - 1)) if kind == "int" else 0
        self.limits = least, least + (1 << self.bits) - 1
        """The least and the greatest value of an integer type."""

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        """ml_dtypes is imported only for a type of its own, as it can take several times as long as NumPy."""
        library = np if hasattr(np, self.numpy_name) else importlib.import_module("ml_dtypes")
        return np.dtype(getattr(library, self.numpy_name))  # type: ignore[no-any-return]

    def bits_of(self, number: int | float) -> int:
        return int(np.array(number).astype(self.numpy).view(f"u{self.size}"))

    def __reduce__(self) -> str:
        """Its name in this module, so that a copy or a pickle is the same object."""
        return self.name.upper()

    def __repr__(self) -> str:
        return self.name


BOOL = DType("bool", "bool", "bool", 1)
I8, I16, I32, I64 = (DType(f"i{bits}", "int", f"int{bits}", bits // 8) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", "uint", f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64))
E4M3 = DType("e4m3", "float", "float8_e4m3fn", 1, fraction_bits=3)
E5M2 = DType("e5m2", "float", "float8_e5m2", 1, fraction_bits=2)
BF16 = DType("bf16", "float", "bfloat16", 2, fraction_bits=7)
F16 = DType("f16", "float", "float16", 2, fraction_bits=10)
F32 = DType("f32", "float", "float32", 4, fraction_bits=23)
F64 = DType("f64", "float", "float64", 8, fraction_bits=52)

DTYPES = (F64, F32, F16, BF16, E4M3, E5M2, I8, U8, I16, U16, I32, U32, I64, U64, BOOL)
UNSIGNED = {dtype.bits: dtype for dtype in (U8, U16, U32, U64)}
SIGNED = {dtype.bits: dtype for dtype in (I8, I16, I32, I64)}

_BY_NAME = {name: dtype for dtype in DTYPES for name in (dtype.name, dtype.numpy_name)}


def as_dtype(spec: Any, argument: str) -> DType:
    """The type that `spec` names: a short name such as "bf16", or a NumPy or PyTorch dtype."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, np.dtype) and spec.type.__name__ in _BY_NAME:  # Its own name is slow to work out.
        return _BY_NAME[spec.type.__name__]
    name = str(spec).removeprefix("torch.")
    if name not in _BY_NAME and spec is not None:
        try:
            name = np.dtype(spec).name
        except (TypeError, ValueError, SyntaxError):
            name = repr(spec)
    if name not in _BY_NAME:
        name = repr(spec) if isinstance(spec, str) else name
        supported = ", ".join(dtype.name for dtype in DTYPES if dtype is not BOOL)
        raise TypeError(f"{argument}: the type {name} is not supported; use one of {supported}")
    return _BY_NAME[name]


class Type(NamedTuple):
    dtype: DType
    lanes: int = 1

    def __repr__(self) -> str:
        return self.dtype.name if self.lanes == 1 else f"{self.dtype}x{self.lanes}"
