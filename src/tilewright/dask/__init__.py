"""Tilewright's kernels for Dask arrays. The names in `__all__` are public."""

from tilewright.dask.product import matmul

__all__ = ["matmul"]
