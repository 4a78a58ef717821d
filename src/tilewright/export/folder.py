"""Writes files into a folder: all of them, or none."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path


def _replaceable(folder: Path, names: list[str], force: bool) -> list[str]:
    """Those of the names that are taken, if they may be replaced."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise NotADirectoryError(f"{folder} exists, and is not a folder")
    taken = [name for name in names if os.path.lexists(folder / name)]
    if taken and not force:
        raise FileExistsError(f"{folder} already holds {', '.join(taken)}; to replace them, use force=True or --force")
    for name in taken:
        if (folder / name).is_dir() and not (folder / name).is_symlink():
            raise IsADirectoryError(f"{folder / name} is a folder, and will not be replaced by a file")
    return taken


def write_files(folder: Path, files: Mapping[str, str | bytes], force: bool) -> None:
    taken = _replaceable(folder, list(files), force)
    try:
        with contextlib.ExitStack() as undo:
            for each in (*reversed(folder.parents), folder):
                if not each.exists():
                    each.mkdir()
                    undo.callback(each.rmdir)
            if taken:
                # If a file cannot be put back, its rmdir fails too, and the file survives here.
                aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=folder))
                undo.callback(aside.rmdir)
            for name in taken:
                (folder / name).rename(aside / name)
                undo.callback((aside / name).replace, folder / name)
            for name, content in files.items():
                with (folder / name).open("xb") as file:
                    undo.callback((folder / name).unlink)
                    file.write(content.encode() if isinstance(content, str) else content)
            undo.pop_all()
    except OSError as error:
        raise type(error)(f"{folder} cannot be written: {error.strerror or error}") from error
    for name in taken:
        (aside / name).unlink()
    if taken:
        aside.rmdir()
