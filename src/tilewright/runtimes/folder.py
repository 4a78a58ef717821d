"""The folder that holds compiled code and tuning results, and how files get into it."""

import os
import tempfile
from pathlib import Path

import platformdirs

DRAFT = ".draft"


def user_id() -> int | None:
    """None on Windows, where access lists keep each user's folders private."""
    return os.geteuid() if hasattr(os, "geteuid") else None


def cache_folder() -> Path:
    try:
        folder = os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright", False)
        return Path(folder).expanduser()
    except RuntimeError:  # A container may be run by a user who has no home.
        return Path(tempfile.gettempdir(), f"tilewright-{user_id()}")


def write_atomically(path: Path, content: bytes, durably: bool = False) -> None:
    """Only this user can read the file, or enter a folder made for it. `durably` is proof against a power cut."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    handle, draft = tempfile.mkstemp(dir=path.parent, suffix=DRAFT)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
            if durably:
                file.flush()
                os.fsync(handle)
        if path.is_dir():
            path.rmdir()  # Unless it is empty this fails, and what it holds is safe.
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
