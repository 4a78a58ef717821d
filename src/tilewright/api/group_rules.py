"""The rules that a grouped product adds: for its offsets and rows, and for its shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed_views import PackedView
from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir.types import I32, I64
from tilewright.schedules.tile_scheduler import MAX_INDEX


def checked_lookups(a: Any, b: Any, offsets: Any, rows: Any) -> dict[str, Any]:
    """The offsets and any rows, as kernels take them. Those on the host are checked, at every call."""
    if offsets is None:
        raise TypeError("rows: only a grouped product gathers, so it needs offsets too")
    a_shape, b_shape = _shape(a, "a"), _shape(b, "b")
    if len(a_shape) != 2 or len(b_shape) not in (2, 3):
        shapes = f"a has shape {a_shape} and b has {b_shape}"
        raise ValueError(f"{shapes}; a grouped product takes [M, K] with [G, K, N], or with [K, N] to cut K")
    lookups, (m, k) = {"offsets": offsets}, a_shape
    if rows is not None:
        if (ids := _on_host(rows, "rows")) is not None:
            _require_in_range(ids, m)
        lookups["rows"] = _as_integers(rows, ids)
        m = next(iter(_shape(rows, "rows")), 0)  # A scalar on a device is refused later.
    if (ends := _on_host(offsets, "offsets")) is not None:
        _require_rising(ends, *(("K", k) if len(b_shape) == 2 else ("M", m)))
    return lookups | {"offsets": _as_integers(offsets, ends)}


def _shape(array: Any, name: str) -> tuple[int, ...]:
    return tuple(array.shape) if hasattr(array, "shape") else view_of(array, name).shape


def _on_host(array: Any, name: str) -> NDArray[Any] | None:
    """Its values, unless reading them would wait for a device."""
    if getattr(array, "is_cuda", False):  # This is only quicker.
        return None
    if not isinstance(array, np.ndarray):
        if (view := view_of(array, name)).place:
            return None
        array = view.to_host()
    if array.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {array.shape}")
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must be integers, but is {array.dtype}")
    return np.asarray(array)


def _as_integers(array: Any, values: NDArray[Any] | None) -> Any:
    """Every device has i32. A tensor stays a tensor, as a call is quickest when its arrays are of one kind."""
    if values is None or values.dtype == np.int32:
        return array
    return array.int() if hasattr(array, "is_cuda") else values.astype(np.int32)


def _require_in_range(ids: NDArray[Any], m: int) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < m:
        place = int(np.argmax((ids < 0) | (ids >= m)))
        raise ValueError(f"rows[{place}] is {ids[place]}, but a has {m} rows")


def _require_rising(ends: NDArray[Any], axis: str, extent: int) -> None:
    if not ends.size:
        return
    if ends[0] < 0:
        raise ValueError(f"offsets[0] is {ends[0]}, but the first group starts at 0")
    if (falls := ends[1:] < ends[:-1]).any():
        place = int(np.argmax(falls)) + 1
        advice = "they are the groups' ends, so for sizes pass their cumulative sum"
        raise ValueError(f"offsets fall from {ends[place - 1]} to {ends[place]} at offsets[{place}]; {advice}")
    if ends[-1] > extent:
        raise ValueError(f"offsets end at {ends[-1]}, but {axis} is {extent}")


def grouped_shape(
    multiplied: Sequence[Strided], lookups: Sequence[Strided], names: Sequence[str]
) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
    """What groups change in a plain product: the batch, which counts them; M, if it gathers; the result's shape."""
    (a, b, *_), (offsets, *rows) = multiplied, lookups
    for name, view in zip(("offsets", "rows"), lookups, strict=False):
        if len(view.shape) != 1:
            raise ValueError(f"{name} must have one axis, but has shape {view.shape}")
        if view.dtype not in (I32, I64):
            raise TypeError(f"{name} is {view.dtype}, but on a device it must be i32 or i64")
    (groups,), (m,), (k, n) = offsets.shape, rows[0].shape if rows else a.shape[:1], b.shape[-2:]
    if len(b.shape) == 3 and b.shape[0] != groups:
        raise ValueError(f"{names[1]} has {b.shape[0]} matrices, but offsets has {groups} groups")
    if len(b.shape) == 3 and m and not groups:
        raise ValueError("offsets is empty, but there must be at least one group")
    if m and not a.shape[0]:
        raise ValueError("rows cannot be gathered from an a that has none")
    if max(m, k, groups, a.shape[0]) > MAX_INDEX:
        raise ValueError(f"a has shape {a.shape}, but a grouped product takes at most 2^30 rows, columns and groups")
    for name, view in zip(names, multiplied, strict=False):
        if isinstance(view, PackedView) and len(view.shape) == 2:
            raise TypeError(f"{name}: groups cannot cut a tw.Packed; pass its .dequantize()")
    return (groups,), m, (m, n) if len(b.shape) == 3 else (groups, m, n)
