"""A product's exact sums, computed in blocks of bounded size."""

import itertools
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.api.lowering import as_operand
from tilewright.checking.approximations import approximations, offsets
from tilewright.checking.rounding import Terms
from tilewright.checking.routing import Routing
from tilewright.compiler.ir.types import F64, I64, U64
from tilewright.compiler.program import Slot
from tilewright.gemm.epilogue.bounds import Bounded
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import QUANTISING_PRECISIONS
from tilewright.schedules.exact import exact_program

Region: TypeAlias = tuple[range, ...]
"""Some indices along each axis of `Blocks.shape`."""

_HOST_SIDE, _HOST_DEPTH = 1024, 2048
_GPU_RESULTS, _GPU_COLUMNS = 1 << 24, 1 << 16
_PIECE = 1 << 16
"""Elements worked on at a time, so that the temporaries stay in L2."""
_MIN_PIECE_WIDTH = 64


def comparing_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 16))


class Block(NamedTuple):
    outer: tuple[int, ...]
    ranges: tuple[range, ...]
    """Along the last batch axis, the rows and the columns: the axes of each array below."""
    sums: list[NDArray[Any]]
    magnitudes: list[NDArray[Any]]
    """|a| @ |b| for each product, which bounds the error of its sums."""
    slacks: list[NDArray[Any]]
    """For each product, how far the permitted approximations of its operands move its sums."""
    arrays: list[NDArray[Any]]
    """The epilogue's operands, and then the results to check."""

    @property
    def place(self) -> tuple[Any, ...]:
        return (*self.outer, *map(as_slice, self.ranges))

    @property
    def region(self) -> Region:
        return (*(range(index, index + 1) for index in self.outer), *self.ranges)

    def piece_shape(self, is_tall: bool = False) -> tuple[int, int, int]:
        """Pieces have whole rows of the block; or if tall, as much of its columns as will do."""
        _, rows, columns = map(len, self.ranges)
        width = min(columns, max(_MIN_PIECE_WIDTH, _PIECE // rows)) if is_tall else columns
        height = max(1, min(rows, _PIECE // width))
        return max(1, _PIECE // (height * width)), height, width

    def pieces(self, shape: tuple[int, int, int]) -> Iterator["Block"]:
        for place in itertools.product(*map(_slices, self.ranges, shape)):
            groups = ([each[place] for each in group] for group in self[2:])
            yield Block(self.outer, tuple(x[part] for x, part in zip(self.ranges, place, strict=True)), *groups)


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _slices(indices: range, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, len(indices), length)]


class Blocks:
    """Walks a product, giving each block's exact sums and its epilogue's operands on the host."""

    def __init__(self, call: Call, with_slack: bool = True, max_groups: int | None = None) -> None:
        resolved = self._resolved = call.resolved
        self._device, self._stream = call.device, call.stream
        self.on_gpu = self._device.name.startswith("cuda")
        integer = U64 if resolved.acc is U64 else I64
        self.exact_type = F64 if resolved.acc.is_float else integer
        self.shape = (*(resolved.batch or (1,)), resolved.m, resolved.n)
        self.k, rank = resolved.k, len(self.shape)
        sides = [axis for axis, is_vector in zip((rank - 2, rank - 1), resolved.vectors, strict=True) if not is_vector]
        self.axes = [*range(len(resolved.shape) - len(sides)), *sides]
        """Where each axis of the caller's product is in `shape`."""
        self.routing = Routing(call, max_groups) if resolved.groups else None
        self._counted = set(resolved.epilogue.formula.leaves("index").values())
        variants = approximations(call)[: None if with_slack else 1]
        parts = (offsets(call, variants[0]) if with_slack else None) or []
        roles = {x: role for each in (*variants, parts) for x, role in zip(each, call.request.roles, strict=False)}
        stacks = {view: self.as_stack(role, self._resident(role, view)) for view, role in roles.items()}
        (self._a, *self._bs), *self._approximations = ([stacks[view] for view in each] for each in variants)
        self._offsets = [stacks[view] for view in parts]
        is_flushed = self._device.is_host and len(variants) > 1
        self._infinity_may_be_nan = bool(parts) or resolved.precision in QUANTISING_PRECISIONS or is_flushed
        """An infinity spoils its group's scale, and may meet a flushed zero, or codes and offsets of opposite signs."""
        operands = call.request.with_role(call.inputs, Role.EPILOGUE)
        self._operands = [self.as_stack(Role.EPILOGUE, view) for view in operands]
        self._downloads: list[NDArray[Any]] = []
        self._downloading = threading.Lock()

    def _resident(self, role: Role, view: Strided) -> Strided:
        if self.routing and role is Role.A:
            view = self.routing.gathered(view)
        if view.place is None:
            return view.copy_to(self._device, self._stream) if self.on_gpu else view
        self._device.order(view.stream, self._stream)
        return view

    def as_stack(self, role: Role, view: Strided) -> Strided:
        """With at least one batch axis, and then rows and columns. Only CUDA's memory is left where it is."""
        if view.place and not self.on_gpu:
            view = Strided.from_numpy(view.to_host(), "")
        operand = as_operand(self._resolved, role, view)
        strides = (operand.batch_strides or (0,)) + operand.strides
        return replace(view, shape=self.shape[:-2] + operand.shape, strides=strides)

    def depth(self, stack: range) -> range:
        """The part of K that these matrices of the batch sum over."""
        return self.routing.ranges[stack.start] if self.routing and self.routing.cuts_k else range(self.k)

    @property
    def mean_depth(self) -> float:
        return self.k / max(self.shape[0], 1) if self.routing and self.routing.cuts_k else self.k

    def terms(self, block: Block, product: int, at: tuple[NDArray[Any], ...]) -> Terms:
        """Of some elements of a block. A GPU's operands are downloaded whole, when first asked for."""
        with self._downloading:
            self._downloads = self._downloads or [view.to_host() for view in (self._a, *self._bs)]
        a, b = self._downloads[0][block.outer], self._downloads[1 + product][block.outer].mT
        a, b = (each[..., as_slice(self.depth(block.ranges[0]))] for each in (a, b))
        stack, rows, columns = (each.start + each.step * places for each, places in zip(block.ranges, at, strict=True))
        return lambda ks: (a[stack, rows, ks], b[stack, columns, ks])

    def products(self, block: Block, errors: list[NDArray[Any]]) -> list[Bounded]:
        """The intervals of its sums, if rounding may move them that far."""
        margins = (error + slack for error, slack in zip(errors, block.slacks, strict=True))
        return [
            Bounded(sums, sums - by, sums + by, self._infinity_may_be_nan and np.isinf(sums))
            for sums, by in zip(block.sums, margins, strict=True)
        ]

    def indices(self, block: Block) -> dict[int, NDArray[Any]]:
        """The epilogue's `row_index` and `column_index`. Beside a vector, they count along other axes."""
        grids = np.ix_(*(np.arange(each.start, each.stop, each.step) for each in block.ranges)) if self._counted else ()
        return {axis: grids[self.axes[axis] - len(self.shape)] for axis in self._counted}

    def region(self, rows: range, columns: range) -> Region:
        """Those rows and columns of every matrix in the batch."""
        return (*map(range, self.shape[:-2]), rows, columns)

    def cuts(self, region: Region) -> list[list[range]]:
        """For each axis, the ranges of the region's blocks."""
        rows, columns, depth = (max(1, each) for each in (*map(len, region[-2:]), self.k))
        if self.on_gpu:
            width = min(columns, _GPU_COLUMNS)
            height = min(rows, _GPU_RESULTS // width)
            stack = _GPU_RESULTS // (height * width)
        else:
            height, width = min(rows, _HOST_SIDE), min(columns, _HOST_SIDE)
            stack = max(1, _HOST_SIDE**2 // max(height * width, (height + width) * min(depth, _HOST_DEPTH)))
        lengths = (*(1 for _ in region[:-3]), stack, height, width)
        return [[x[part] for part in _slices(x, length)] for x, length in zip(region, lengths, strict=True)]

    def walk(self, region: Region) -> Iterator[Block]:
        for part in filter(all, self.routing.parts(*region[-2:]) if self.routing else [region]):
            for ranges in itertools.product(*self.cuts(part)):
                yield self._block(tuple(each.start for each in ranges[:-3]), ranges[-3:])

    def _block(self, outer: tuple[int, ...], ranges: tuple[range, ...]) -> Block:
        stack, rows, columns, depth = map(as_slice, (*ranges, self.depth(ranges[0])))

        def part(view: Strided, *index: slice) -> Strided:
            place: tuple[Any, ...] = (*outer, stack, *index)
            return view.like(view.alias()[place])

        def multiply(a: Strided, b: Strided) -> tuple[NDArray[Any], NDArray[Any]]:
            run = self._on_gpu if self.on_gpu else self._on_host
            return run(part(a, rows, depth), part(b, depth, columns))

        sums, magnitudes = map(list, zip(*(multiply(self._a, b) for b in self._bs), strict=True))
        for own, b in zip(magnitudes, self._offsets[1:], strict=False):
            own += 2 * multiply(self._offsets[0], b)[1]
        slacks = [np.broadcast_to(0.0, each.shape) for each in sums]
        with np.errstate(invalid="ignore"):
            for a, *bs in self._approximations:
                moves = (np.abs(multiply(a, b)[0] - exact) for b, exact in zip(bs, sums, strict=True))
                slacks = [np.fmax(slack, move) for slack, move in zip(slacks, moves, strict=True)]
        arrays = [part(view, rows, columns).to_host() for view in self._operands]
        return Block(outer, ranges, sums, magnitudes, slacks, arrays)

    @property
    def needs_integer_loops(self) -> bool:
        """Whether f64, and so NumPy's fast product, could lose a digit of these integers."""
        a, b = self._a, self._bs[0]
        return self.exact_type is not F64 and 2 ** (a.dtype.bits + b.dtype.bits) * _HOST_DEPTH > 2**53

    def _on_host(self, a: Strided, b: Strided) -> tuple[NDArray[Any], NDArray[Any]]:
        left, right = a.to_host(), b.to_host()
        shape, exact = (*left.shape[:2], right.shape[2]), self.exact_type.numpy
        sums, magnitudes = np.zeros(shape, exact), np.zeros(shape)
        work = exact if self.needs_integer_loops else F64.numpy
        with np.errstate(all="ignore"):
            for start in range(0, left.shape[2], _HOST_DEPTH):
                x = left[:, :, start : start + _HOST_DEPTH].astype(work)
                y = right[:, start : start + _HOST_DEPTH].astype(work)
                sums += np.matmul(x, y).astype(exact, copy=False)
                if self.exact_type is F64:
                    magnitudes += np.matmul(np.abs(x, out=x), np.abs(y, out=y))
        return sums, magnitudes

    def _on_gpu(self, a: Strided, b: Strided) -> tuple[NDArray[Any], NDArray[Any]]:
        def operand(name: str, role: Role, x: Any) -> Operand:
            return Operand(name, role, x.dtype, x.shape[1:], x.strides[1:], x.strides[:1], Slot(name))

        left, right = operand("a", Role.A, a), operand("b", Role.B, b)
        shape = (*a.shape[:2], b.shape[2])
        sums, magnitudes = (Strided.empty(shape, each, self._device, self._stream) for each in (self.exact_type, F64))
        bind = self._device.load(exact_program(left, right, shape[0], self.exact_type, self._device.target))
        bind((a.address, b.address, sums.address, magnitudes.address), self._stream)()
        return sums.to_host(), magnitudes.to_host()
