"""Grouped products' oracle, and a check of one between guard bands."""

from itertools import pairwise

import numpy as np
from support import I32, Guarded, assert_equal, integers, put, wide

import tilewright as tw

ROUTINGS = {
    "uneven": ([0, 1, 70, 0, 133, 17, 0], 9),
    "all in one": ([0, 0, 230, 0, 0, 0, 0], 0),
    "none in any": ([0] * 7, 230),
    "whole tiles": ([64, 0, 128, 16, 8, 8, 6], 0),
}
"""Each has seven groups' sizes, and then how many of 230 rows are in none."""


def grouped_product(a, b, ends, epilogue=lambda x, _: x):
    """`epilogue` takes the whole product with one group's B, or its range of K, and that group's number."""
    a, b, ranges = wide(a), wide(b), list(enumerate(pairwise([0, *ends])))
    if b.ndim == 2:
        return np.stack([epilogue(a[:, start:end] @ b[start:end], group) for group, (start, end) in ranges])
    result = np.zeros((len(a), b.shape[-1]))
    for group, (start, end) in ranges:
        result[start:end] = epilogue(a @ b[group], group)[start:end]
    return result


def check_groups(device, dtype, cut, layouts=None, gathers=False, routings=ROUTINGS, sides=(72, 136), **options):
    """Multiplies whole numbers, and expects the exact answer. The offsets and rows are on the device."""
    layouts = layouts or (("rows", "columns", "rows") if cut == "m" else ("columns", "rows", "rows"))
    (m, k), n = (230, sides[1]) if cut == "m" else (sides[1], 230), sides[0]
    a, b = integers((m - 40 * gathers, k), dtype, 1), integers((7, k, n) if cut == "m" else (k, n), dtype, 2)
    rows = np.random.default_rng(0).integers(0, len(a), m, I32)
    options |= {"rows": tw.to_device(rows, device)} if gathers else {}
    there = put(a, device, layouts[0]), put(b, device, layouts[1])
    for name in routings:
        print(name, options.get("schedule"))  # So that a failure shows which it was.
        ends = np.cumsum(ROUTINGS[name][0], dtype=I32)
        expected = grouped_product(a[rows] if gathers else a, b, ends).astype(I32 if dtype.kind in "iu" else dtype)
        out = Guarded.blank(expected.shape, expected.dtype, device, layouts[2])
        tw.grouped_matmul(*there, tw.to_device(ends, device), out=out.array, device=device, **options)
        assert_equal(out.numpy(), expected)
