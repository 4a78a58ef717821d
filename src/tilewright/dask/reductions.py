"""Reductions across blocks: what each block's kernel leaves, and how those partial results are merged."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from dask.array.utils import asarray_safe

from tilewright.api.arrays.lookup import view_of
from tilewright.compiler.ir.types import I32, I64, DType
from tilewright.gemm.epilogue import host
from tilewright.gemm.epilogue.formula import Epilogue, Node
from tilewright.gemm.epilogue.reductions import REDUCTIONS, Along

_VALUES_OF = {"argmax": "max", "argmin": "min", "topk_indices": "topk"}


@dataclass(frozen=True)
class Block:
    """Where one lies in the product."""

    spans: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    def indices(self, axis: int) -> Any:
        """The product's own, as an epilogue operand. `axis` is negative."""
        span = self.spans[axis]
        return np.arange(span.start, span.stop, dtype=_index_type(span.stop).numpy).reshape(-1, *(1,) * (-1 - axis))


class State(NamedTuple):
    """The kept axes, and a last one that holds a top-k's candidates, or else has one element."""

    values: Any
    indices: Any = None


@dataclass(frozen=True)
class BlockReduction:
    """A top-k's values and indices have equal ones, and so share their tasks."""

    value_op: str
    index_op: str | None
    """An index is merged by its value, so a kernel gives both."""
    argument: int
    along: Along
    axes: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the whole product."""
    dtype: DType
    """Of the partial values: the epilogue's own, so that only the final result is rounded."""

    @staticmethod
    def of(epilogue: Epilogue, result: int, axes: tuple[int, ...], shape: tuple[int, ...]) -> BlockReduction:
        number = epilogue.formula.uncast(result)
        op, (argument,), along = epilogue.formula.nodes[number]
        index_op = "topk_indices" if along.k else op if op in _VALUES_OF else None
        dtype = epilogue.dtypes[argument if index_op else number]
        return BlockReduction(_VALUES_OF.get(op, op), index_op, argument, along, axes, shape, dtype)

    def reduced(self, items: tuple[Any, ...], instead: Any) -> tuple[Any, ...]:
        """From an item for each axis of the product, one for each of the result's. A reduced axis may stay."""
        if self.along.k or self.along.keepdims:
            return tuple(instead if axis in self.axes else item for axis, item in enumerate(items))
        return tuple(item for axis, item in enumerate(items) if axis not in self.axes)

    def partials(self, block: Block) -> list[tuple[Node, DType]]:
        """The results that the block's kernel must give."""
        length = prod(block.shape[axis] for axis in self.axes)
        along = self.along._replace(keepdims=False, k=min(self.along.k, length))
        ops = [(self.value_op, self.dtype), (self.index_op, _index_type(length))]
        return [(Node(op, (self.argument,), along), dtype) for op, dtype in ops if op]

    def state(self, block: Block, *partials: Any) -> State:
        on_host = (view_of(each, "a partial result").to_host() for each in partials)
        state = State(*(np.moveaxis(x, self.axes[0], -1) if self.along.k else x[..., None] for x in on_host))
        if state.indices is None:
            return state
        # A block's elements are in the same order in it as in the product, so its ties were broken rightly.
        local, indices, step = state.indices.astype(np.int64), np.zeros(state.indices.shape, np.int64), 1
        for axis in reversed(self.axes):
            local, place = np.divmod(local, block.shape[axis])
            indices += (block.spans[axis].start + place) * step
            step *= self.shape[axis]
        return State(state.values, indices)

    @np.errstate(all="ignore")
    def merge(self, *states: State) -> State:
        values = np.concatenate([each.values for each in states], -1)
        if self.index_op is None:
            return State(np.asarray(REDUCTIONS[self.value_op].reference(values, self.along))[..., None])
        indices = np.concatenate([each.indices for each in states], -1)
        by_index = indices.argsort(-1)  # The top-k is stable, so ties then go to the first index.
        top = Along(-1, k=self.along.k or 1, largest=self.along.largest and self.value_op != "min")
        ranks = REDUCTIONS["topk_indices"].reference(np.take_along_axis(values, by_index, -1), top)
        best = np.take_along_axis(by_index, ranks, -1)
        return State(np.take_along_axis(values, best, -1), np.take_along_axis(indices, best, -1))

    def result(self, is_index: bool, dtype: DType, like: Any, state: State) -> Any:
        """A block of a result, of the same kind as `like`."""
        x = host.cast(state.indices if is_index else state.values, dtype)
        if self.along.k:
            return asarray_safe(np.moveaxis(x, -1, self.axes[0]), like)
        return asarray_safe(np.expand_dims(x[..., 0], self.axes if self.along.keepdims else ()), like)


def _index_type(count: int) -> DType:
    """Not every device has 64 bits."""
    return I32 if count <= I32.limits[1] else I64
