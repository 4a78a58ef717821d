"""The exceptions that Tilewright adds to Python's own."""


class UnavailableError(RuntimeError):
    """A device, driver or feature is missing. The message says what to install."""


class KernelError(RuntimeError):
    """A kernel is malformed, or failed to compile or to run."""


class MissingExtraError(UnavailableError, ImportError):
    """Raised by importing a module whose library is missing, which programs test for with `except ImportError`."""


class MissingTypeError(UnavailableError, TypeError):
    """The device has no such type, which is a fault of the type and of the device alike."""
