"""Reading and writing .npy files, and the product that some files describe."""

import contextlib
import io
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

import tilewright as tw
from tilewright.cli.options import Options, as_number, parse_dtype
from tilewright.compiler.ir.types import E5M2, DType, as_dtype
from tilewright.runtimes.cache import DRAFT

_HEAD_BYTES = 64
_E5M2_HEAD = re.compile(rb"(?<='descr': ')[<>|]f1(?=')")
"""What numpy.save calls e5m2, and numpy.load refuses."""
_FORMATS = re.compile(
    r"\.(np[yz]|pkl|pth?|safetensors|mat|h5|hdf5|parquet|[ct]sv|xlsx|json|ya?ml|toml"
    r"|svg|png|jpe?g|gif|webp|bmp|tiff?|eps|pdf|zip|gz)"
)
"""Extensions that promise a format. Others, such as .out or .bak, promise none."""


def require_extension(path: Path | None, option: str, written: str) -> None:
    suffix = path.suffix.lower() if path else ""
    if suffix != written and _FORMATS.fullmatch(suffix):
        raise ValueError(f"{option} writes a {written} file, but {path} is named as a {suffix} file")


def read_array(path: Path, raw_type: DType | None, option: str = "--dtype") -> NDArray[Any]:
    """The format has no name for bf16 or e4m3, and stores them as raw bytes, which are taken as `raw_type`."""
    with path.open("rb") as opened:
        head, is_e5m2 = _E5M2_HEAD.subn(b"|V1", opened.read(_HEAD_BYTES), count=1)
        if not head.startswith(np.lib.format.MAGIC_PREFIX):
            raise ValueError(f"{path} is not a .npy file; numpy.save writes one")
        file = opened if opened.seekable() and not is_e5m2 else io.BytesIO(head + opened.read())
        file.seek(0)
        try:
            array = np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # A damaged header fails in Python's own parser, in many ways.
            raise ValueError(f"{path} cannot be read: {error}") from None
    if is_e5m2:
        return array.view(E5M2.numpy)
    if array.dtype.kind == "V" and array.dtype.names is None:
        if raw_type is None or raw_type.size != array.itemsize:
            raise ValueError(f"{path} holds raw {array.itemsize}-byte elements; name their type, as in {option} bf16")
        return array.view(raw_type.numpy)
    as_dtype(array.dtype, str(path))
    return array


def read_results(paths: Sequence[Path], expected: Sequence[DType], dtype: DType | None) -> tuple[NDArray[Any], ...]:
    """Raw bytes are of the result's `expected` type if that would be stored so, and otherwise of `dtype`."""
    raw_types = {place: each for place, each in enumerate(expected) if _is_nameless(each.numpy)}
    return tuple(read_array(path, raw_types.get(place, dtype), "--out-dtype") for place, path in enumerate(paths))


def _is_nameless(dtype: np.dtype[Any]) -> bool:
    return dtype.name.startswith(("bfloat", "float8"))


def write_array(array: NDArray[Any], file: BinaryIO) -> None:
    stream: Any = file if file.seekable() else SimpleNamespace(write=file.write)  # NumPy seeks in a real file.
    np.save(stream, array.view(f"V{array.itemsize}") if _is_nameless(array.dtype) else array, allow_pickle=False)


def write_files(writers: Mapping[Path, Callable[[BinaryIO], object]]) -> None:
    """No file is replaced until all are written, since one may be an input that a second try would need.

    Each new file takes over the old one's permissions and symbolic links.
    """
    drafts = {}
    try:
        with contextlib.ExitStack() as cleanup:
            for path, write in writers.items():
                if path.is_file() or not path.exists():  # Or else it is a pipe or a device, which needs no draft.
                    real = Path(os.path.realpath(path))
                    drafts[path] = real.with_name(f".{real.name}.{os.getpid()}{DRAFT}")
                    cleanup.callback(drafts[path].unlink, missing_ok=True)
                with drafts.get(path, path).open("wb") as file:
                    if path.is_file():
                        shutil.copymode(path, drafts[path])
                    write(file)
            for path, draft in drafts.items():
                draft.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(f"{path} cannot be written: {error.strerror or error}") from None


def read_product(a: Path, b: Path, dtype: DType | None, options: Options) -> tuple[Any, Any, dict[str, Any]]:
    """A and B, converted to `dtype` if there is one, and the other arguments of `tw.plan` or `tw.check`."""
    out_dtype = None if options.out_dtype is None else parse_dtype(options.out_dtype, "--out-dtype")
    epilogue, values = options.parse_epilogue()
    operands = []
    for name, value in values.items():
        if value is None:
            raise ValueError(f"--operand: give {name} a value, with {name}=FILE.npy or a number")
        number = as_number(value)
        operands.append(read_array(Path(value), dtype) if number is None else number)
    arrays = [read_array(path, dtype) for path in (a, b)]
    left, right = (each if dtype is None or each.dtype == dtype.numpy else tw.cast(each, dtype) for each in arrays)
    same = {"epilogue": epilogue, "operands": operands, "out_dtype": out_dtype, "device": options.device}
    return left, right, same | {"precision": options.precision.lower(), "batch_invariant": options.batch_invariant}
