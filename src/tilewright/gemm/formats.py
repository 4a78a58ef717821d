"""How A and B may be stored. A format is one record, and adding one edits no kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.compiler.ir import types
from tilewright.compiler.ir.types import BF16, E4M3, E5M2, F16, F32, I8, I16, U8, U16, U32, DType
from tilewright.compiler.isa.ampere import WIDEN_E4M3
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Value, join


@dataclass(frozen=True, eq=False)
class Format:
    dtype: DType
    """The elements of the caller's array. NumPy's conversion from this type is the reference for `decode`."""
    storage: DType
    """The raw words that kernels fetch."""
    exact_in: tuple[DType, ...] = ()
    """Other types that hold each of its values, so that it can reach their matrix and dot-product instructions."""
    decode: Callable[[KernelWriter, Value, DType], Value] = convert
    """From raw words to one of those types, or to that of the accumulators."""
    decode_instructions: int = 0
    """For one element, on the way to an accumulator's type, beyond the one conversion that cost models allow for."""


def _decode_integer_byte(w: KernelWriter, raw: Value, compute: DType) -> Value:
    """To feed matrix cores, the byte is planted in the last bits of 2^23: a GPU's own conversion is too slow."""
    if compute not in (F16, BF16):
        return convert(w, raw, compute)
    offset = -raw.dtype.limits[0]
    planted = (raw.bitcast(U8).cast(U32) ^ (0x4B000000 + offset)).bitcast(F32)
    return convert(w, planted - (2.0**23 + offset), compute)


def _decode_e4m3(w: KernelWriter, raw: Value, compute: DType) -> Value:
    """To feed matrix cores before Ada, it is read as an f16 that is 256 times too small, which needs no branch."""
    if compute not in (F16, BF16):
        return convert(w, raw, compute)
    if isinstance(w.target, GpuTarget) and w.target.capability >= 89 and raw.lanes % 2 == 0:
        wide = raw.bitcast(U8).cast(U16)
        words = [w.result("halves", WIDEN_E4M3, wide[at] | wide[at + 1] << 8) for at in range(0, raw.lanes, 2)]
        return convert(w, join([(word >> low).cast(U16).bitcast(F16) for word in words for low in (0, 16)]), compute)
    bits = w.let("bits", raw.bitcast(U8).cast(U32))
    magnitude = w.let("magnitude", bits & 0x7F)
    is_nan = (magnitude + 1) & 0x80
    half = ((bits & 0x80) << 8 | (magnitude | is_nan) << 7).cast(U16).bitcast(F16)
    return convert(w, convert(w, half, F32) * 256, compute)


_RECORDS = (
    Format(I8, I8, (F16, BF16, I16), _decode_integer_byte),
    Format(U8, U8, (F16, BF16, I16), _decode_integer_byte),
    Format(E4M3, E4M3, (F16, BF16), _decode_e4m3, decode_instructions=8),
    Format(E5M2, E5M2, (F16, BF16)),
    Format(types.BOOL, U8),
)
FORMATS = {dtype: Format(dtype, storage=dtype) for dtype in types.DTYPES} | {each.dtype: each for each in _RECORDS}
"""One that the IR has no type for can only be multiplied: no result or epilogue operand can have it."""


def element_type(spec: Any, argument: str) -> DType:
    """The type of an array whose dtype, in NumPy or PyTorch, is `spec`."""
    try:
        return types.as_dtype(spec, argument)
    except TypeError:
        for dtype in FORMATS:
            if dtype.numpy_name == str(spec).removeprefix("torch."):
                return dtype
        raise


def compute_types(
    a: Sequence[DType], b: Sequence[DType], offered: Iterable[tuple[DType, DType]]
) -> tuple[DType, DType] | None:
    """The first pair of types, of those that some instruction multiplies, that As and Bs decode to exactly."""

    def all_fit(dtypes: Sequence[DType], compute: DType) -> bool:
        return all(dtype is compute or compute in FORMATS[dtype].exact_in for dtype in dtypes)

    return next((pair for pair in offered if all_fit(a, pair[0]) and all_fit(b, pair[1])), None)
