"""The public functions on PyTorch's tensors, by PyTorch's own operators. It is imported when a tensor is first met."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from tilewright.compiler.ir.types import E4M3, DType
from tilewright.gemm.epilogue import host


def _extreme(pairwise: Callable[..., Any], bound: str, x: Any, y: Any) -> Any:
    """`torch.maximum` and `torch.minimum` take no numbers."""
    x, y = (x, y) if torch.is_tensor(x) else (y, x)
    return pairwise(x, y) if torch.is_tensor(y) else x.clamp(**{bound: y})


def _where(condition: Any, x: Any, y: Any) -> Any:
    if not torch.is_tensor(condition):
        condition = torch.tensor(bool(condition), device=(x if torch.is_tensor(x) else y).device)
    return torch.where(condition.bool(), x, y)


maximum, minimum = partial(_extreme, torch.maximum, "min"), partial(_extreme, torch.minimum, "max")

_UNLIKE_TORCH: dict[str, Callable[..., Any]] = {
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "normal_cdf": torch.special.ndtr,
    "normal_pdf": lambda x: torch.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    "silu": functional.silu,
    "softplus": partial(functional.softplus, threshold=40),  # The default of 20 is too low for f64.
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
    "leaks": torch.le,
    "maximum": maximum,
    "minimum": minimum,
    "where": _where,
}
"""The operations that are not the function of their name in `torch`."""


def compute(name: str, is_real: bool, *args: Any) -> Any:
    """At least one argument is a tensor. A real operation makes floats of integers and bools."""
    tensor = next(arg for arg in args if torch.is_tensor(arg))
    if is_real and not tensor.is_floating_point():
        args = (tensor.to(torch.get_default_dtype()),)
    elif tensor.dtype is torch.bool and name in ("relu", "round", "floor", "ceil"):  # PyTorch would refuse.
        return tensor.clone()
    args = tuple(torch.tensor(arg, device=tensor.device) if isinstance(arg, np.ndarray) else arg for arg in args)
    return (_UNLIKE_TORCH.get(name) or getattr(torch, name))(*args)


def reduce(name: str, x: Any, k: int, largest: bool) -> Any:
    """Over the last axis."""
    if not k:
        x = x.to(torch.uint8) if x.dtype is torch.bool and name.startswith("arg") else x
        return getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))(x, -1)
    # `torch.topk` breaks ties in any order, and ranks NaN only as the largest.
    keys = x if largest else -x if x.is_floating_point() else ~x
    indices = keys.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return x.gather(-1, indices) if name == "topk" else indices


def cast(x: Any, dtype: DType) -> Any:
    if dtype is E4M3:  # PyTorch would saturate what rounds past 448.
        x = torch.where(x.double().abs() > 464, torch.nan, x.double())
    if not dtype.is_integer:
        return x.to(getattr(torch, dtype.numpy_name))
    # PyTorch would truncate and wrap.
    values = x.detach().cpu()
    rounded = host.cast((values.double() if x.is_floating_point() else values).numpy(), dtype)
    return torch.from_numpy(np.asarray(rounded)).to(x.device)
