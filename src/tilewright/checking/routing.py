"""A grouped product's offsets and rows, read on the host. Each group is then checked as an ordinary product."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.gemm.operand import LOOKUPS
from tilewright.runtimes.machine import require_host_memory


class Routing:
    """Sees the product as a batch with a matrix for each group, of which only some rows, or some of K, count.

    Attributes:
        ranges: Each group's rows, or its range of K.
        tail: The rows that are in no group.
        visited: The groups that `parts` gives.
    """

    def __init__(self, call: Call, max_visited: int | None = None) -> None:
        resolved, (offsets, *rows) = call.resolved, call.request.with_role(call.inputs, *LOOKUPS)
        assert resolved.groups
        self.cuts_k, self._rows = resolved.groups.cut_k, rows[0] if rows else None
        stated = offsets.to_host().astype(np.int64)
        edges = [0, *np.maximum.accumulate(stated.clip(0, resolved.k if self.cuts_k else resolved.m)).tolist()]
        self.ranges = [range(start, end) for start, end in pairwise(edges)]
        self.tail = range(0) if self.cuts_k else range(edges[-1], resolved.m)
        self.visited = [group for group, own in enumerate(self.ranges) if own or self.cuts_k]
        self.is_sampled = max_visited is not None and len(self.visited) > max_visited
        if max_visited and self.is_sampled:
            extremes = (pick(self.visited, key=lambda group: len(self.ranges[group])) for pick in (min, max))
            spaced = np.linspace(0, len(self.visited) - 1, max_visited - 2, dtype=int)
            self.visited = sorted({*extremes, *(self.visited[place] for place in spaced)})

    def gathered(self, a: Strided) -> Strided:
        if self._rows is None:
            return a
        require_host_memory(self._rows.shape[0] * a.shape[1] * a.dtype.size, "the gathered rows")
        return Strided.from_numpy(a.to_host().take(self._rows.to_host(), axis=0, mode="clip"), "a")

    def parts(self, rows: range, columns: range) -> Iterator[tuple[range, range, range]]:
        """Each group's share of those rows and columns."""
        for group in self.visited:
            own = self.ranges[group]
            share = rows if self.cuts_k else rows[bisect_left(rows, own.start) : bisect_left(rows, own.stop)]
            yield range(group, group + 1), share, columns
