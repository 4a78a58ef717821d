"""pandas and xarray match elements by label. A kernel matches them by position, so the two must agree."""

from typing import Any

from tilewright.api.arrays.strided import Strided
from tilewright.api.request import Request
from tilewright.gemm.operand import Role


def _labels(array: Any) -> list[dict[str, Any]]:
    """For each axis, whichever it has of a name and an index."""
    libraries = {base.__module__.partition(".")[0] for base in type(array).__mro__}
    if "pandas" in libraries:
        return [{"labels": index} for index in getattr(array, "axes", ())]
    if "xarray" in libraries:
        indexes = getattr(array, "indexes", {})
        return [{"names": name} | ({"labels": indexes[name]} if name in indexes else {}) for name in array.dims]
    return []


def require_same_labels(request: Request, inputs: list[Strided]) -> None:
    """For a request whose shapes are known to fit."""
    labelled = [_labels(array) for array in request.inputs]
    if sum(map(bool, labelled)) < 2 or request.options.lookups:
        return
    a_rank, b_rank = (len(view.shape) for view in inputs[:2])
    m, n = ["M"] if a_rank > 1 else [], ["N"] if b_rank > 1 else []
    inner_axes = {Role.A: [*m, "K"], Role.B: ["K", *n], Role.EPILOGUE: m + n}
    seen: dict[tuple[str, str], tuple[str, Any]] = {}
    for name, role, axes in zip(request.names, request.roles, labelled, strict=True):
        titles = [*inner_axes[role][::-1], *(f"batch axis {-number}" for number in range(1, len(axes) + 1))]
        for title, axis in zip(titles, axes[::-1], strict=False):
            for what, own in axis.items():
                other_name, other = seen.setdefault((title, what), (name, own))
                is_broadcast = what == "labels" and len(own) != len(other)
                if not (is_broadcast or (own.equals(other) if what == "labels" else own == other)):
                    raise ValueError(
                        f"{other_name} and {name} have different {what} along {title}; "
                        "align them first, or pass .to_numpy() to match them by position"
                    )
