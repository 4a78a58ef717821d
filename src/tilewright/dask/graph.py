"""The tasks of a blocked product.

A block's sum over K is made in chains, which hold one partial sum at a time, and the chains' sums are added in a tree.
Both depend only on the chunks, so the bits do not depend on the cluster, or on the order in which tasks run.
"""

import itertools
from collections.abc import Sequence
from math import prod
from typing import Any

from tilewright.dask.chunks import Axis, Chunks, Labelled
from tilewright.dask.recipe import Recipe, add

_LONGEST_CHAIN = 8
_FEWEST_CHAINS = 32
"""Where there are that many block products: a small result with a long K must still occupy a cluster."""
_FAN_IN = 8

Key = tuple[Any, ...]


def tasks(
    name: str, recipe: Recipe, arrays: Sequence[Labelled], axes: tuple[Axis, ...], chunks: Chunks
) -> dict[Key, Any]:
    """Each block of the result, or each tuple of blocks, has the key `(name, *index)`."""
    a, b, *operands = arrays
    counts, steps = [len(chunks[axis]) for axis in axes], len(chunks["k"])
    length = max(1, min(_LONGEST_CHAIN, prod(counts) * steps // _FEWEST_CHAINS))
    token = name.rpartition("-")[2]
    # Bound once, so that each is pickled once.
    whole, accumulate, finish = recipe.whole, recipe.accumulate, recipe.finish

    graph: dict[Key, Any] = {}
    for index in itertools.product(*map(range, counts)):
        block = dict(zip(axes, index, strict=True))
        factors = [(a.key(block | {"k": step}), b.key(block | {"k": step})) for step in range(steps)]
        operand_keys = [each.key(block) for each in operands]
        if steps == 1:
            graph[name, *index] = (whole, *factors[0], *operand_keys)
            continue

        sums: list[Key] = []
        for step, pair in enumerate(factors):
            earlier = [sums.pop()] if step % length else []
            sums.append((f"tilewright-product-{token}", *index, step))
            graph[sums[-1]] = (accumulate, *pair, *earlier)
        total = _add_up(graph, sums, (f"tilewright-sum-{token}", *index))
        graph[name, *index] = (finish, total, *operand_keys) if recipe.needs_finishing else graph.pop(total)
    return graph


def _add_up(graph: dict[Key, Any], sums: list[Key], key: Key, first: int = 0) -> Key:
    """Adds tasks that sum neighbours, and gives the last. `first` is the place of `sums[0]` among them all."""
    if len(sums) == 1:
        return sums[0]
    each = 1
    while each * _FAN_IN < len(sums):  # Full tasks at the leaves make the fewest.
        each *= _FAN_IN
    parts = [_add_up(graph, sums[at : at + each], key, first + at) for at in range(0, len(sums), each)]
    graph[total := (*key, first, len(sums))] = (add, *parts)
    return total
