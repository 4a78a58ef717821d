"""What a kernel may multiply in the place of a product's operands. docs/accuracy.md has the rules."""

from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.packed_views import PackedView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.compiler.ir.types import BF16, E4M3
from tilewright.compiler.target import CpuTarget, GpuTarget
from tilewright.gemm.operand import Role

Operands: TypeAlias = list[Strided]
"""A, and each B."""


def approximations(call: Call) -> list[Operands]:
    """The exact operands as plain arrays, and then each permitted approximation of them."""
    given = call.request.with_role(call.inputs, Role.A, Role.B)
    packed = {place: view for place, view in enumerate(given) if isinstance(view, QuantisedView)}
    exact = [_host(view.to_host()) if isinstance(view, PackedView) else view for view in given]
    found, target = [exact], call.device.target
    if isinstance(target, CpuTarget) and target.flushes_bf16 and (flushed := list(map(_flushed, exact))) != exact:
        found.append(flushed)
    if not packed or not call.resolved.k:
        return found
    weights_place = max(packed)
    other_place = 0 if weights_place else 1
    if isinstance(target, GpuTarget) and target.matrix_cores and (dtype := given[other_place].dtype).is_narrow_float:
        with np.errstate(over="ignore"):
            rounded = {place: _host(exact[place].to_host().astype(dtype.numpy)) for place in packed}
        found.append([rounded.get(place, view) for place, view in enumerate(exact)])
        if packed[weights_place].quantisation.levels == "nf4":  # 16 bits hold every other format's levels.
            rounded = {place: _as_given(view, view.codes().dequantize(dtype.numpy)) for place, view in packed.items()}
            found.append([rounded.get(place, view) for place, view in enumerate(exact)])
    if call.resolved.precision != "full":
        other = exact[other_place].to_host()
        k_axis = -2 if other_place and other.ndim > 1 else -1
        coarse = _quantised(np.moveaxis(other, k_axis, -1), packed[weights_place], call.resolved.precision)
        found.append([_host(np.moveaxis(coarse, -1, k_axis)) if x is exact[other_place] else x for x in exact])
    return found


def offsets(call: Call, exact: Operands) -> Operands | None:
    """The operands, with the weights' offsets in their place. Kernels may sum those apart, so both parts round."""
    given, found = call.request.with_role(call.inputs, Role.A, Role.B), list(exact)
    for place in range(1, len(given)) if isinstance(given[-1], QuantisedView) else (0,):
        if isinstance(view := given[place], QuantisedView) and view.quantisation.offsets:
            matrix = view.codes()
            values = replace(
                matrix, fields=matrix.fields | {"scales": np.zeros_like(matrix.fields["scales"])}
            ).dequantize()
            found[place] = _as_given(view, values)
    return None if found == exact else found


def _as_given(view: QuantisedView, stored: NDArray[Any]) -> Strided:
    return _host(stored.mT if view.is_transposed else stored)


def _host(values: NDArray[Any]) -> Strided:
    return Strided.from_numpy(values, "")


def _flushed(view: Strided) -> Strided:
    """With zeros for its bf16 subnormals. If it has none, it is not copied."""

    def are_subnormal(bits: Any) -> Any:
        return (bits & 0x7FFF) - 1 < 0x7F

    if view.dtype is not BF16:
        return view
    bits = view.to_host().view(np.uint16)
    chunks = np.nditer(bits, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 16)
    if not any(are_subnormal(chunk).any() for chunk in chunks):
        return view
    return _host(np.where(are_subnormal(bits), 0, bits).view(BF16.numpy))


@np.errstate(all="ignore")
def _quantised(values: NDArray[Any], weights: QuantisedView, precision: str) -> NDArray[Any]:
    """Each group along the last axis is scaled to fill the type, and rounded to nearest."""
    k, group = values.shape[-1], weights.quantisation.activation_group
    is_permuted = weights.quantisation.permutation and weights.stored_shape[-1] == k
    order = weights.words.to_host()[:k] if is_permuted else np.arange(k)
    stored, largest = values[..., order].astype(np.float32), np.float32(127 if precision == "int8" else 448)
    scales = (np.maximum.reduceat(np.abs(stored), range(0, k, group), axis=-1) / largest).repeat(group, -1)[..., :k]
    scaled = (stored / np.where(scales > 0, scales, 1)).clip(-largest, largest)
    codes = np.rint(scaled) if precision == "int8" else scaled.astype(E4M3.numpy).astype(np.float32)
    return (codes * scales)[..., np.argsort(order)]
