"""tw.reference: the exact answer, computed in blocks of bounded size."""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.lookup import KINDS, leading
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.api.lowering import as_operand
from tilewright.api.request import make_request
from tilewright.api.rules import require_scalars_fit
from tilewright.checking.approximations import approximations, offsets
from tilewright.checking.rounding import Terms
from tilewright.compiler.ir.types import F64, I64, U64
from tilewright.compiler.program import Slot
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import QUANTISING_PRECISIONS
from tilewright.runtimes.machine import require_host_memory
from tilewright.schedules.exact import exact_program

Selection: TypeAlias = tuple[range, range]
"""Some rows and some columns, of every matrix in the batch."""

_HOST_SIDE, _HOST_DEPTH = 1024, 2048
_GPU_RESULTS, _GPU_COLUMNS = 1 << 24, 1 << 16


def stage(a: Any, b: Any, same: dict[str, Any]) -> Call:
    """Checks the arguments as `tw.matmul` would. `out` is allowed, and left alone."""
    call = Call(make_request(a, b, **{name: value for name, value in same.items() if name != "out"}), None)
    require_scalars_fit(call.resolved.epilogue, call.request.scalars)
    return call


def reference(a: Any, b: Any, **same: Any) -> Any:
    """What `tw.matmul(a, b, **same)` should give, in f64, or in int64 where all is integer.

    It is not rounded to `out_dtype`. On the host NumPy computes it; on a CUDA GPU the sums come from a
    deliberately simple kernel. With `up=` and `activation=`, it is the answer for `tw.gated_matmul`.
    """
    call = stage(a, b, same)
    resolved, epilogue, blocks = call.resolved, call.resolved.epilogue, Blocks(call, with_slack=False)
    dtypes = [F64 if epilogue.dtypes[each].is_float else epilogue.dtypes[each] for each in epilogue.formula.results]
    require_host_memory(prod(blocks.shape) * sum(dtype.size for dtype in dtypes), "the reference")
    answers = [np.empty(blocks.shape, dtype.numpy) for dtype in dtypes]
    evaluator = Evaluator(epilogue, call.request.scalars, with_bounds=False)
    for block in blocks.walk((range(resolved.m), range(resolved.n))):
        with np.errstate(all="ignore"):
            results = evaluator.results(list(map(Bounded.exactly, block.sums)), block.arrays)
        for answer, result in zip(answers, results, strict=True):
            answer[block.place] = result.value

    like, home, presented = call.request.inputs[lead := leading(call.request.inputs)], call.inputs[lead], []
    kind, place = KINDS[type(like)], home.place
    for answer, dtype in zip(answers, dtypes, strict=True):
        array, address = kind.allocator(resolved.shape, dtype, place)()
        if answer.size:
            home.device.upload(address, answer, kind.stream_reader(place)())
        presented.append(kind.present(array, like))
    return tuple(presented) if epilogue.formula.returns_tuple else presented[0]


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
        return (*self.outer, *map(_as_slice, self.ranges))

    def pieces(self, max_elements: int) -> Iterator["Block"]:
        stack, rows, columns = self.ranges
        height = max(1, min(len(rows), max_elements // len(columns)))
        depth = max(1, max_elements // (height * len(columns)))
        for matrices, lines in itertools.product(_slices(stack, depth), _slices(rows, height)):
            groups = ([each[matrices, lines] for each in group] for group in self[2:])
            yield Block(self.outer, (stack[matrices], rows[lines], columns), *groups)


def _as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _slices(indices: range, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, len(indices), length)]


class Blocks:
    """Walks a product, giving each block's exact sums and its epilogue's operands on the host."""

    def __init__(self, call: Call, with_slack: bool = True) -> None:
        resolved = self._resolved = call.resolved
        self._device, self._stream = call.device, call.stream
        self.on_gpu = self._device.name.startswith("cuda")
        integer = U64 if resolved.acc is U64 else I64
        self.exact_type = F64 if resolved.acc.is_float else integer
        self.shape = (*(resolved.batch or (1,)), resolved.m, resolved.n)
        variants = approximations(call)[: None if with_slack else 1]
        parts = (offsets(call, variants[0]) if with_slack else None) or []
        roles = {x: role for each in (*variants, parts) for x, role in zip(each, call.request.roles, strict=False)}
        stacks = {view: self.as_stack(role, self._resident(view)) for view, role in roles.items()}
        (self._a, *self._bs), *self._approximations = ([stacks[view] for view in each] for each in variants)
        self._offsets = [stacks[view] for view in parts]
        is_flushed = self._device.is_host and len(variants) > 1
        self.infinity_may_be_nan = bool(parts) or resolved.precision in QUANTISING_PRECISIONS or is_flushed
        """An infinity spoils its group's scale, and may meet a flushed zero, or codes and offsets of opposite signs."""
        operands = call.request.with_role(call.inputs, Role.EPILOGUE)
        self._operands = [self.as_stack(Role.EPILOGUE, view) for view in operands]
        self._downloads: list[NDArray[Any]] = []
        self._downloading = threading.Lock()

    def _resident(self, view: Strided) -> Strided:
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

    def terms(self, block: Block, product: int, at: tuple[NDArray[Any], ...]) -> Terms:
        """Of some elements of a block. A GPU's operands are downloaded whole, when first asked for."""
        with self._downloading:
            self._downloads = self._downloads or [view.to_host() for view in (self._a, *self._bs)]
        a, b = self._downloads[0][block.outer], self._downloads[1 + product][block.outer].mT
        stack, rows, columns = (each.start + each.step * places for each, places in zip(block.ranges, at, strict=True))
        return lambda ks: (a[stack, rows, ks], b[stack, columns, ks])

    def walk(self, selection: Selection) -> Iterator[Block]:
        rows, columns = selection
        if not prod(self.shape):
            return
        depth = max(1, self._a.shape[-1])
        if self.on_gpu:
            width = min(len(columns), _GPU_COLUMNS)
            height = min(len(rows), _GPU_RESULTS // width)
            stack = _GPU_RESULTS // (height * width)
        else:
            height, width = min(len(rows), _HOST_SIDE), min(len(columns), _HOST_SIDE)
            stack = max(1, _HOST_SIDE**2 // max(height * width, (height + width) * min(depth, _HOST_DEPTH)))
        axes = zip((range(self.shape[-3]), rows, columns), (stack, height, width), strict=True)
        pieces = [[indices[each] for each in _slices(indices, length)] for indices, length in axes]
        for outer in np.ndindex(self.shape[:-3]):
            for ranges in itertools.product(*pieces):
                yield self._block(outer, ranges)

    def _block(self, outer: tuple[int, ...], ranges: tuple[range, ...]) -> Block:
        stack, rows, columns = map(_as_slice, ranges)

        def part(view: Strided, *index: slice) -> Strided:
            place: tuple[Any, ...] = (*outer, stack, *index)
            return view.like(view.alias()[place])

        def multiply(a: Strided, b: Strided) -> tuple[NDArray[Any], NDArray[Any]]:
            run = self._on_gpu if self.on_gpu else self._on_host
            return run(part(a, rows, slice(None)), part(b, slice(None), columns))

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
