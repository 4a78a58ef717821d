"""The tasks of a blocked product.

A block's sum over K is made in chains, which hold one partial sum at a time, and the chains' sums are added in a tree.
Both depend only on the chunks, so the bits do not depend on the cluster, or on the order in which tasks run.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from tilewright.dask.blocks import BlockProduct, add
from tilewright.dask.chunks import Axis, Chunks, Labelled
from tilewright.dask.reductions import Block, BlockReduction

_MAX_CHAIN_LENGTH = 8
_MIN_CHAINS = 32
"""Where there are that many block products: a small result with a long K must still occupy a cluster."""
_FAN_IN = 8

Key = tuple[Any, ...]


def tasks(
    name: str, product: BlockProduct, arrays: Sequence[Labelled], axes: tuple[Axis, ...], chunks: Chunks
) -> dict[Key, Any]:
    """Each block of the result, or each tuple of blocks, has the key `(name, *index)`."""
    a, b, *operands = arrays
    counts, steps = [len(chunks[axis]) for axis in axes], len(chunks["k"])
    length = max(1, min(_MAX_CHAIN_LENGTH, prod(counts) * steps // _MIN_CHAINS))
    token = name.rpartition("-")[2]
    # Bound once, so that each is pickled once.
    whole, accumulate, finish = product.whole, product.accumulate, product.finish
    edges = [itertools.accumulate(chunks[axis], initial=0) for axis in axes]
    spans = [[range(*ends) for ends in itertools.pairwise(each)] for each in edges]

    graph: dict[Key, Any] = {}
    for index in itertools.product(*map(range, counts)):
        place = Block(tuple(own[at] for own, at in zip(spans, index, strict=True)))
        block = dict(zip(axes, index, strict=True))
        pairs = [(a.key(block | {"k": step}), b.key(block | {"k": step})) for step in range(steps)]
        operand_keys = [each.key(block) for each in operands]
        if steps == 1:
            graph[name, *index] = (whole, place, *pairs[0], *operand_keys)
            continue

        partials: list[Key] = []
        for step, pair in enumerate(pairs):
            earlier = [partials.pop()] if step % length else []
            partials.append((f"tilewright-product-{token}", *index, step))
            graph[partials[-1]] = (accumulate, *pair, *earlier)
        total = _fold(graph, add, partials, (f"tilewright-sum-{token}", *index))
        graph[name, *index] = (finish, place, total, *operand_keys) if product.needs_finishing else graph.pop(total)
    return graph


def merging_tasks(name: str, reduction: BlockReduction, blocks: Any, item: int) -> dict[Key, Any]:
    """Merges the states that are that item of each of the `blocks`, into one for each block of the result."""
    token, merge, pick = name.rpartition("-")[2], reduction.merge, operator.itemgetter(item)
    graph: dict[Key, Any] = {}
    lines: dict[Key, list[Key]] = {}
    for index in itertools.product(*map(range, blocks.numblocks)):
        # A task of its own, so that a block's full results need not travel to the merge.
        graph[key := (f"tilewright-state-{token}", *index)] = (pick, (blocks.name, *index))
        lines.setdefault(reduction.reduced(index, 0), []).append(key)
    for index, states in lines.items():
        graph[name, *index] = graph.pop(_fold(graph, merge, states, (f"tilewright-merge-{token}", *index)))
    return graph


def _fold(graph: dict[Key, Any], combine: Callable[..., Any], partials: list[Key], key: Key, first: int = 0) -> Key:
    """Adds tasks that combine neighbours, and gives the last. `first` is the place of `partials[0]` among them all."""
    if len(partials) == 1:
        return partials[0]
    width = 1
    while width * _FAN_IN < len(partials):  # Full tasks at the leaves make the fewest.
        width *= _FAN_IN
    starts = range(0, len(partials), width)
    parts = [_fold(graph, combine, partials[at : at + width], key, first + at) for at in starts]
    total = (*key, first, len(partials))
    graph[total] = (combine, *parts)
    return total
