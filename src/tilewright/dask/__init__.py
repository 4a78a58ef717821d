"""Tilewright's kernels for Dask arrays. The names in `__all__` are public."""

from tilewright.errors import MissingExtraError
from tilewright.runtimes.base import install_hint

try:
    import dask.array  # noqa: F401
except ImportError as error:
    raise MissingExtraError(f"Dask is missing; {install_hint('dask')}") from error

from tilewright.dask.product import matmul

__all__ = ["matmul"]
