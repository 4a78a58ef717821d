"""Tilewright's kernels as PyTorch operators and layers. The names in `__all__` are public."""

from tilewright.runtimes.extras import importing

with importing("torch", "torch"):
    import torch  # noqa: F401

from tilewright.torch.backend import registration  # noqa: F401, as importing it names the backend to Dynamo.
from tilewright.torch.functions import gated_matmul, linear, matmul
from tilewright.torch.layers import Linear
from tilewright.torch.loss.function import linear_cross_entropy
from tilewright.torch.models import accelerate, restore
from tilewright.torch.moe.function import experts
from tilewright.torch.preparing import prepare
from tilewright.torch.reporting import report

__all__ = [
    "Linear",
    "accelerate",
    "experts",
    "gated_matmul",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "prepare",
    "report",
    "restore",
]
