"""Tilewright's kernels as PyTorch operators and layers. The names in `__all__` are public."""

from tilewright.errors import MissingExtraError
from tilewright.runtimes.base import install_hint

try:
    import torch  # noqa: F401
except ImportError as error:
    raise MissingExtraError(f"PyTorch is missing; {install_hint('torch')}") from error

from tilewright.torch.functions import linear, matmul
from tilewright.torch.layers import Linear, accelerate

__all__ = ["Linear", "accelerate", "linear", "matmul"]
