"""Compiled code on disk. A damaged, missing, unwritable or untrustworthy entry only ever costs a compilation."""

import contextlib
import hashlib
import os
import re
import stat
import warnings
from collections.abc import Callable
from pathlib import Path

from tilewright.runtimes.folder import DRAFT, cache_folder, user_id, write_atomically

_FOLDER = "kernels-v1"
"""An entry is the SHA-256 of the code, then the code. Its name is a hash of all that the code depends on."""
_DIGEST_BYTES = 32
_OURS = re.compile(rf"[0-9a-f]{{64}}|tmp\w+{re.escape(DRAFT)}")
_MOST_BYTES = 256 << 20
_LEAST_ENTRY_BYTES = 32 << 10
"""What even a small one counts for, which bounds their number too."""


class _SharedFolderError(OSError):
    pass


def compiled(source: str, toolchain: str, compile_source: Callable[[], bytes]) -> bytes:
    """The code for `source`, from the cache if it is there."""
    path = cache_folder() / _FOLDER / hashlib.sha256(f"{toolchain}\0{source}".encode()).hexdigest()
    try:
        entry = _read(path)
    except _SharedFolderError:
        text = f"other users can write to {path.parent}, so compiled code is neither loaded from it nor kept"
        warnings.warn(f"{text}; delete it, or set TILEWRIGHT_CACHE to a folder of your own", stacklevel=1)
        return compile_source()
    except OSError:
        entry = b""
    if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
        return entry[_DIGEST_BYTES:]
    code = compile_source()
    with contextlib.suppress(OSError):
        write_atomically(path, hashlib.sha256(code).digest() + code)
        if path.name.endswith("0"):  # One in sixteen, since a full folder takes a while to list.
            _evict(path.parent)
    return code


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (user_id(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _read(path: Path) -> bytes:
    """The digest only shows damage: whoever can write an entry can write its digest too.

    So owners are checked, and on what has been opened, since a name may be given to something else in between.
    """
    if user_id() is None:
        return path.read_bytes()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, folder := os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY))
        if not _is_private(os.fstat(folder)):
            raise _SharedFolderError
        cleanup.callback(os.close, entry := os.open(path.name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=folder))
        status = os.fstat(entry)
        is_sound = _is_private(status) and stat.S_ISREG(status.st_mode) and status.st_size <= _MOST_BYTES
        return os.read(entry, status.st_size) if is_sound else b""


def _evict(folder: Path) -> None:
    """Keeps those that were used last, or written last where the file system does not note reads."""
    found = []
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # Another process may be evicting too.
            if _OURS.fullmatch(path.name):
                status = path.lstat()
                found.append((max(status.st_atime, status.st_mtime), max(status.st_size, _LEAST_ENTRY_BYTES), path))
    total = 0
    for _, size, path in sorted(found, reverse=True):
        if (total := total + size) > _MOST_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
