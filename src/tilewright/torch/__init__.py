"""Tilewright's kernels as PyTorch operators and layers. The names in `__all__` are public."""

from tilewright.runtimes.extras import importing

with importing("torch", "torch"):
    import torch  # noqa: F401

from tilewright.torch import autograd  # noqa: F401, as importing it registers the gradients.
from tilewright.torch.functions import linear, matmul
from tilewright.torch.layers import Linear, accelerate, prepare
from tilewright.torch.moe.function import experts

__all__ = ["Linear", "accelerate", "experts", "linear", "matmul", "prepare"]
