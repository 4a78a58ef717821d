"""tw.quantize."""

from math import prod
from typing import Any

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import PackedView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import in_order_with
from tilewright.compiler.ir.types import F32, F64, U32
from tilewright.compiler.program import Program, Slot
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.quantised import layout
from tilewright.gemm.quantised.codes import stored_group
from tilewright.gemm.quantised.format import CHUNK, PANEL_ROWS
from tilewright.gemm.quantised.named import named_format
from tilewright.gemm.quantised.scales import scaled_for, scaling
from tilewright.runtimes.base import DEFAULT_STREAM
from tilewright.runtimes.registry import get_device
from tilewright.schedules.quantised.rounding import encode_program, extremes_program


def quantize(weight: Any, format: str, group: int | tuple[int, int] | None = None, device: Any = None) -> Packed:
    """Rounds a [..., N, K] matrix of floats to the nearest values of `format`. It runs where `weight` lives.

    Args:
        weight: An array of any kind and any strides, laid out as in `nn.Linear`. Groups run along K.
        format: "int8", "int4", "uint4" (with zero points), "nf4", "mxfp4", "nvfp4" or "fp8".
        group: The weights that share a scale: a length along K, -1 for a whole row, or a pair of rows and a length.
            By default it is the format's usual one.
        device: Where the result lives. By default where `weight` does.

    Raises:
        ValueError: The format or the group is not valid, or a weight is NaN or infinite.
        TypeError: The weights are not floats.
    """
    named = named_format(format)
    view = view_of(weight.detach() if getattr(weight, "requires_grad", False) else weight, "weight")
    if len(view.shape) < 2:
        raise ValueError(f"weight must be a matrix, [..., N, K], but has shape {view.shape}")
    if not view.dtype.is_float:
        raise TypeError(f"weight must be of floats, but is {view.dtype}; tw.Packed.from_codes takes integer codes")
    target = view.device if device is None else get_device(device)
    extents = named.group(group, view.shape)
    if isinstance(view, PackedView) or not _fits_one_launch(view):
        view = Strided.from_numpy(view.to_host(), "weight")
    with in_order_with([view], view.device, DEFAULT_STREAM):
        return Packed(_round_to_nearest(view, format, extents), format)._on(target)


def _fits_one_launch(weight: Strided) -> bool:
    """One that a small GPU cannot bind whole, or whose type it lacks, goes through the host."""
    if not isinstance(target := weight.device.target, GpuTarget):
        return True
    (*batch, n, k), (first, end) = weight.shape, weight.span
    padded_bytes = F32.size * prod(batch) * round_up(n, PANEL_ROWS) * round_up(k, CHUNK)  # More than any other array's.
    return max(2 * (end - first), padded_bytes) <= target.reach_bytes and (target.has_f64 or weight.dtype is not F64)


def _round_to_nearest(weight: Strided, format: str, group: tuple[int, int]) -> PackedView:
    device, batch, (n, k) = weight.device, weight.shape[:-2], weight.shape[-2:]
    strides, rows = (weight.strides[-2], weight.strides[-1]), prod(batch) * n
    source = Operand("weight", Role.B, weight.dtype, (n, k), strides, weight.strides[:-2], Slot("weight"))

    def run(program: Program, *arrays: Strided) -> None:
        device.load(program)(tuple(each.address for each in (weight, *arrays)), DEFAULT_STREAM)()

    span = stored_group(group[1], k)
    extremes = Strided.empty((*batch, n, ceil_div(k, span), 2), F32, device, DEFAULT_STREAM)
    if rows and k:
        run(extremes_program(source, batch, span, device.target), extremes)
    matrix = scaled_for(extremes.to_host(), weight.shape, weight.dtype, format, group)

    quantisation = matrix.quantisation
    words = Strided.empty((layout.word_count(quantisation, weight.shape),), U32, device, DEFAULT_STREAM)
    if rows and k:
        fields = {name: values.reshape(rows, -1) for name, values in matrix.fields.items()}
        tables = layout.header_words(quantisation, fields, rows, ceil_div(k, quantisation.block_depth)), scaling(matrix)
        copies = (Strided.from_numpy(each.ravel(), "").copy_to(device, DEFAULT_STREAM) for each in tables)
        run(encode_program(source, batch, quantisation, device.target), *copies, words)
    return QuantisedView.of(words, quantisation, weight.shape)
