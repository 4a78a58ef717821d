"""Checks of the plain Python arguments that a user gives a writer or a kernel."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.compiler.ir.types import BOOL, DType, Type
from tilewright.gemm.epilogue import host

MAX_VECTOR_BYTES = 16


def check_vector(type_: Type, argument: str) -> None:
    """These are the vectors that every language has."""
    if type_.lanes not in (1, 2, 4) or type_.lanes * type_.dtype.size > MAX_VECTOR_BYTES:
        raise ValueError(f"{argument}: a vector has 2 or 4 lanes and at most 16 bytes, but this is {type_}")


def pair(given: Any, argument: str) -> Sequence[Any]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise TypeError(f"{argument} must be a pair, for the rows and the columns, but is {given!r}")
    return given


def whole_number(given: object, argument: str, least: int, greatest: int) -> int:
    if not isinstance(given, int | np.integer):
        raise TypeError(f"{argument} must be a Python integer, but is {given!r}")
    if not least <= given <= greatest:
        raise ValueError(f"{argument} must be from {least} to {greatest:,}, but is {given:,}")
    return int(given)


def number_of(given: object, dtype: DType, argument: str) -> int | float:
    """A Python number that `dtype` can hold."""
    number = given.item() if isinstance(given, np.generic) else given
    if not isinstance(number, int | float) or (isinstance(number, float) and not dtype.is_float):
        raise TypeError(f"{argument}: expected {dtype}, but got {given!r}")
    if dtype.is_float:
        if isinstance(number, int) and abs(number) > sys.float_info.max:
            raise ValueError(f"{argument}: this integer is too large for any float")
        return float(host.cast(float(number), dtype))
    least, greatest = (0, 1) if dtype is BOOL else dtype.limits
    if not least <= number <= greatest:
        raise ValueError(f"{argument}: {number} does not fit in {dtype}")
    return int(number)


def require_arithmetic(symbol: str, dtype: DType) -> None:
    if dtype.is_narrow_float:
        raise TypeError(f"{symbol}: {dtype} is only for storage; convert it with w.cast(x, 'f32')")
