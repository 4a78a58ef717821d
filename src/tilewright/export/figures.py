"""Numbers that depend on M. Each is fitted to its value at every M, so the fit is exact whatever produced it."""

from collections.abc import Mapping
from typing import Any, TypeAlias

Figure: TypeAlias = int | dict[str, list[list[int]]]
"""A constant, or {"pieces": [[last_m, base, per_m], ...]}: `base + per_m * m`, by the first piece that reaches m."""


def fit(values: Mapping[int, int]) -> Figure:
    """`values` is by M, in rising order."""
    pieces: list[list[int]] = []
    slope_is_open = False
    for m, value in values.items():
        if pieces:
            last, base, per_m = pieces[-1]
            if slope_is_open:
                per_m = (value - base) // (m - last)
                base -= per_m * last
            if base + per_m * m == value:
                pieces[-1], slope_is_open = [m, base, per_m], False
                continue
        pieces.append([m, value, 0])
        slope_is_open = True
    return pieces[0][1] if len(pieces) == 1 and not pieces[0][2] else {"pieces": pieces}


def fit_tree(trees: Mapping[int, Any]) -> Any:
    """From lists and dicts that differ only in their integers, one whose integers are figures."""
    first = next(iter(trees.values()))
    if all(tree == first for tree in trees.values()):
        return first
    if isinstance(first, int):
        return fit(trees)
    if isinstance(first, list):
        return [fit_tree({m: tree[place] for m, tree in trees.items()}) for place in range(len(first))]
    return {key: fit_tree({m: tree[key] for m, tree in trees.items()}) for key in first}


def value_at(figure: Figure, m: int) -> int:
    if isinstance(figure, int):
        return figure
    return next(base + per_m * m for last, base, per_m in figure["pieces"] if m <= last)


def formula(figure: Figure) -> str | None:
    """As an expression in `m`, unless it needs a table."""
    if isinstance(figure, int):
        return str(figure)
    (_, base, per_m), *others = figure["pieces"]
    slope = "m" if per_m == 1 else f"{per_m} * m"
    return None if others else f"{slope} {'-' if base < 0 else '+'} {abs(base)}" if base else slope
