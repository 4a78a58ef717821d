"""Compiled code on disk. A damaged, missing or unwritable entry only ever costs a compilation."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

_FOLDER = "kernels-v1"
"""An entry is the SHA-256 of the code, then the code. Its name is a hash of all that the code depends on."""
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright", False)).expanduser()


def compiled(source: str, toolchain: str, compile_source: Callable[[], bytes]) -> bytes:
    """The code for `source`, from the cache if it is there."""
    path = cache_folder() / _FOLDER / hashlib.sha256(f"{toolchain}\0{source}".encode()).hexdigest()
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            return entry[_DIGEST_BYTES:]
    code = compile_source()
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(code).digest() + code)
    return code


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, suffix=".draft")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
