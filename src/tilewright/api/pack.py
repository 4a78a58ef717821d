"""tw.pack."""

from typing import Any

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import DenseView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir.types import BOOL
from tilewright.runtimes.registry import get_device


def pack(weight: Any, device: Any = None) -> Packed:
    """A copy of a [..., N, K] matrix, bit for bit, in the order that a device's kernels read fastest.

    Args:
        weight: An array of any kind, type and strides, laid out as in `nn.Linear`. Multiply as `x @ packed.T`.
        device: Where the result lives. By default where `weight` does.

    Raises:
        ValueError: It is no matrix.
        TypeError: Its type cannot be multiplied, or it is quantised.
    """
    view = view_of(weight.detach() if getattr(weight, "requires_grad", False) else weight, "weight")
    if len(view.shape) < 2:
        raise ValueError(f"weight must be a matrix, [..., N, K], but has shape {view.shape}")
    if view.dtype is BOOL:
        raise TypeError("weight: bool cannot be multiplied; convert it to int8 or a float")
    if isinstance(view, QuantisedView):
        raise TypeError("weight is quantised, and so packed already; tw.to_device moves it")
    target = view.device if device is None else get_device(device)
    on_host = DenseView.of(Strided.from_numpy(view.to_host(), "weight"), in_panels=target.is_host)
    return Packed(on_host, view.dtype.name)._on(target)
