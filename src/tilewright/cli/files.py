"""Reading and writing .npy files, and the product that some files describe."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright.bench.cases import as_number, operand_settings
from tilewright.epilogue.expression import parse
from tilewright.ir.types import DType, as_dtype


def read_array(path: Path, raw_type: DType | None) -> NDArray[Any]:
    """The format has no name for bf16 or fp8, and stores them as raw bytes, which are taken as `raw_type`."""
    with path.open("rb") as file:
        if file.read(len(np.lib.format.MAGIC_PREFIX)) != np.lib.format.MAGIC_PREFIX:
            raise ValueError(f"{path} is not a .npy file; numpy.save writes one")
        file.seek(0)
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
            raise ValueError(f"{path} cannot be read: {error}") from None
    if array.dtype.kind == "V" and array.dtype.names is None:
        if raw_type is None or raw_type.size != array.itemsize:
            raise ValueError(f"{path} holds raw {array.itemsize}-byte elements; name their type, as in --dtype bf16")
        return array.view(raw_type.numpy)
    as_dtype(array.dtype, str(path))
    return array


def write_array(path: Path, array: NDArray[Any]) -> None:
    if array.dtype.name.startswith(("bfloat", "float8")):
        array = array.view(f"V{array.itemsize}")
    with replacing(path) as file:
        np.save(file, array, allow_pickle=False)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """An existing file is replaced only by a complete one."""
    draft = path if path.exists() and not path.is_file() else path.with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("wb") as file:
            yield file
        if draft is not path:
            draft.replace(path)
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}") from None
    finally:
        if draft is not path:
            draft.unlink(missing_ok=True)


def read_product(
    a: Path, b: Path, dtype: DType | None, epilogue: str | None, settings: Sequence[str]
) -> tuple[NDArray[Any], NDArray[Any], dict[str, Any]]:
    """A and B, converted to `dtype` if there is one, and the epilogue's arguments."""
    expression = None if epilogue is None else parse(epilogue)
    given, operands = operand_settings(expression, settings), []
    for name in expression.operands if expression else ():
        if name not in given:
            raise ValueError(f"--operand: give {name} a value, with {name}=FILE.npy or a number")
        number = as_number(given[name])
        operands.append(read_array(Path(given[name]), dtype) if number is None else number)
    factors = [read_array(path, dtype) for path in (a, b)]
    left, right = (each if dtype is None or each.dtype == dtype.numpy else tw.cast(each, dtype) for each in factors)
    return left, right, {"epilogue": expression, "operands": operands}
