"""The exceptions that Tilewright adds to Python's own, and its warnings."""

import inspect
import traceback
import warnings
from itertools import takewhile


def warn(message: str) -> None:
    """Blames the line that called into Tilewright."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    ours = list(takewhile(lambda module: module.partition(".")[0] == "tilewright", modules))
    warnings.warn(message, stacklevel=len(ours) + 1)


class UnavailableError(RuntimeError):
    """A device, driver or feature is missing. The message says what to install."""


class KernelError(RuntimeError):
    """A kernel is malformed, or failed to compile or to run."""


class TooManyThreadsError(KernelError):
    """A kernel's registers allow a block only `max_threads`, which only compiling it shows."""

    def __init__(self, message: str, max_threads: int = 0) -> None:
        super().__init__(message)
        self.max_threads = max_threads


class MissingExtraError(UnavailableError, ImportError):
    """An extra's library is missing or broken, which programs test for with `except ImportError`."""


class MissingTypeError(UnavailableError, TypeError):
    """The device has no such type, so the type and the device are to blame alike."""


class FreedStorageError(TypeError, RuntimeError):
    """A tensor's storage is too small for it. That is a bad argument here, and a `RuntimeError` to PyTorch."""
