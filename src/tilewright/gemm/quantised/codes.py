"""A quantised matrix as plain NumPy arrays. Importers make one, and `layout` turns it into words."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from math import gcd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.sizes import ceil_div
from tilewright.gemm.quantised.format import (
    COARSE_GROUP,
    E8M0,
    FIELD_TYPES,
    LEVELS,
    LONGEST_GROUP,
    PANEL_ROWS,
    SHORTEST_GROUP,
    Quantisation,
)

_TYPES = {dtype.numpy: dtype for dtype in FIELD_TYPES.values()}


def stored_group(group: int, k: int) -> int:
    """The span at which kernels find a scale. That of a longer or an odder group is stored several times."""
    if group >= k:
        return min(LONGEST_GROUP, max(SHORTEST_GROUP, 1 << (group - 1).bit_length()))
    if group % SHORTEST_GROUP:
        raise ValueError(f"group must be a multiple of {SHORTEST_GROUP} or a whole row, but is {group} where K is {k}")
    return gcd(group, LONGEST_GROUP)


@dataclass(frozen=True, eq=False)
class Codes:
    quantisation: Quantisation
    codes: NDArray[np.uint8]
    """[..., N, K], in the order in which they are stored."""
    fields: dict[str, NDArray[Any]]
    """For each of the format's, [..., N, ⌈K / span⌉]."""
    permutation: NDArray[np.int32] | None = None
    """The column that each stored one is."""

    @staticmethod
    def of(
        codes: NDArray[np.uint8],
        scales: NDArray[Any],
        *,
        bits: int,
        group: int | tuple[int, int],
        levels: str = "uniform",
        zeros: int | NDArray[np.uint8] = 0,
        offsets: NDArray[Any] | None = None,
        coarse_scales: NDArray[Any] | None = None,
        coarse_offsets: NDArray[Any] | None = None,
        coarse_divides: bool = False,
        permutation: NDArray[Any] | None = None,
    ) -> Codes:
        """Checks that the parts fit together. Each array keeps its type, so no value changes.

        `scales`, `zeros` and `offsets` have an element for each group: a length along K, or rows and a length. The
        coarse ones broadcast to [..., N, ⌈K / 256⌉], so a row's or a whole tensor's scale is one of them.
        """
        *batch, n, k = codes.shape
        rows, length = (1, group) if isinstance(group, int) else group
        span = stored_group(length, k)
        for name, largest in {"codes": codes.max(initial=0), "zeros": np.max(zeros, initial=0)}.items():
            if int(largest) >> bits:
                raise ValueError(f"{name} must fit in {bits} bits, but one is {largest}")

        def by_span(name: str, values: NDArray[Any]) -> NDArray[Any]:
            if values.shape != (wanted := (*batch, ceil_div(n, rows), ceil_div(k, length))):
                groups = f"groups of {min(rows, n)}×{min(length, k)}"
                raise ValueError(f"{name} has shape {values.shape}, but {codes.shape} in {groups} needs {wanted}")
            return values[..., np.arange(n)[:, None] // rows, np.arange(0, k, span) // length]

        grouped = {"scales": scales, "offsets": offsets, "zeros": None if isinstance(zeros, int) else zeros}
        fields = {name: by_span(name, values) for name, values in grouped.items() if values is not None}
        if "zeros" in fields and fields["zeros"].size and np.ptp(fields["zeros"]) == 0:  # As in symmetric GPTQ.
            zeros = int(fields.pop("zeros").flat[0])
        for name, values in {"coarse_scales": coarse_scales, "coarse_offsets": coarse_offsets}.items():
            if values is not None:
                fields[name] = np.broadcast_to(values, (*batch, n, ceil_div(k, COARSE_GROUP)))
        for name, values in fields.items():
            if values.dtype not in _TYPES:
                raise TypeError(f"{name} must be one of {', '.join(FIELD_TYPES)}, but is {values.dtype}")

        order = _checked_permutation(permutation, codes.shape)
        description: dict[str, Any] = {name: _TYPES[values.dtype] for name, values in fields.items()}
        description |= {"zero": zeros if isinstance(zeros, int) else 0, "permutation": digest(order)}
        description["is_blockwise"] = rows % PANEL_ROWS == 0 and coarse_scales is None
        quantisation = Quantisation(bits=bits, group=span, levels=levels, coarse_divides=coarse_divides, **description)
        return Codes(quantisation, codes, fields, order)

    @np.errstate(all="ignore")
    def dequantize(self, level_type: Any = np.float32) -> NDArray[np.float32]:
        """The reference for every kernel's decoding. It rounds where the formats' own libraries do."""
        quantisation, k = self.quantisation, self.codes.shape[-1]
        # GGUF takes the largest e8m0 as 2^128, which f32 lacks.
        exact: Any = np.float64 if quantisation.scales is E8M0 else np.float32

        def by_group(name: str) -> NDArray[Any]:
            values, span = self.fields[name], quantisation.fields[name].span
            if values.dtype == E8M0.numpy:
                values = np.exp2(values.view(np.uint8) - 127.0)
            return values.astype(exact)[..., np.arange(0, k, quantisation.group) // span]

        def by_weight(values: NDArray[Any]) -> NDArray[Any]:
            return values.repeat(quantisation.group, axis=-1)[..., :k]

        scales = by_group("scales")
        if quantisation.coarse_scales:
            scales = (np.divide if quantisation.coarse_divides else np.multiply)(scales, by_group("coarse_scales"))
        weights: NDArray[Any] = LEVELS[quantisation.levels].astype(level_type).astype(exact)[self.codes]
        weights -= by_weight(by_group("zeros")) if quantisation.zeros else quantisation.zero
        weights *= by_weight(scales)
        if quantisation.offsets:
            weights += by_weight(
                by_group("offsets") * (by_group("coarse_offsets") if quantisation.coarse_offsets else 1)
            )
        if self.permutation is not None:
            weights = weights[..., np.argsort(self.permutation)]
        return weights.astype(np.float32, copy=False)


def digest(permutation: NDArray[np.int32] | None) -> str:
    return "" if permutation is None else hashlib.sha256(permutation.tobytes()).hexdigest()[:32]


def _checked_permutation(permutation: NDArray[Any] | None, shape: tuple[int, ...]) -> NDArray[np.int32] | None:
    """Kernels index by it unchecked. One that moves nothing is dropped."""
    columns = np.arange(shape[-1])
    if permutation is None or np.array_equal(permutation, columns):
        return None
    if len(shape) > 2 or not np.array_equal(np.sort(permutation), columns):
        raise ValueError(f"the order of the columns must name each of one matrix's {shape[-1]} once")
    return permutation.astype(np.int32)
