"""Finds the kind of an array, without importing any library that the caller has not."""

import sys
from collections.abc import Sequence
from typing import Any

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.kinds import (
    ArrayKind,
    CupyKind,
    DlpackKind,
    Kind,
    NumpyKind,
    PackedKind,
    Probe,
    PyopenclKind,
)
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.strided import Strided

NUMPY, ARRAY = NumpyKind(), ArrayKind()


class _Kinds(dict[type, Kind]):
    def __missing__(self, array_type: type) -> Kind:
        def belongs_to(library: str, name: str) -> bool:
            return issubclass(array_type, getattr(sys.modules.get(library), name, ()))

        kind: Kind = NUMPY
        has_dlpack = hasattr(array_type, "__dlpack__") and not belongs_to("numpy", "ndarray")
        if belongs_to("torch", "Tensor") or belongs_to("torch.fx", "Proxy"):
            from tilewright.api.arrays.torch_kind import TorchKind

            kind = TorchKind()
        elif belongs_to("cupy", "ndarray"):
            kind = CupyKind()
        elif belongs_to("pyopencl.array", "Array"):
            kind = PyopenclKind()
        elif belongs_to("jax.core", "Tracer") or has_dlpack:
            kind = DlpackKind()
        self[array_type] = kind
        return kind


KINDS = _Kinds({Array: ARRAY, Packed: PackedKind()})
"""By the array's type."""


def view_of(array: Any, argument: str) -> Strided:
    return KINDS[type(array)].view(array, argument)


def leading(inputs: Sequence[Any]) -> int:
    """The place of the input whose kind and device the results have: A, unless only B is an array."""
    return int(type(inputs[0]) is Packed and type(inputs[1]) is not Packed)


def probe_with_packed(kind: Kind, arrays: Sequence[Any]) -> Probe | None:
    """As `kind.probe`, for arrays of which some, after the first, are packed."""
    plain = [array for array in arrays if type(array) is not Packed]
    if len(plain) == len(arrays) or type(arrays[0]) is Packed or (probe := kind.probe(plain)) is None:
        return None
    (layouts, addresses), width = probe, len(probe[0]) // len(plain)
    earlier_order = None
    for place, array in enumerate(arrays):
        if type(array) is Packed:
            at, own, order = place * width, array._layout, array._order
            if order and order == earlier_order:  # Only then can a gate and an up share A's gathered columns.
                own = (*own[:-1], (own[-1], "in the same order"))
            earlier_order = order
            layouts = (*layouts[:at], *own, *(None,) * (width - len(own)), *layouts[at:])
            addresses = (*addresses[:place], array._memory.address, *addresses[place:])
    return layouts, addresses
