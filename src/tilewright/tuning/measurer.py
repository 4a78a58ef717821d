"""Where candidates are checked and timed: on stand-ins that are laid out as the caller's arrays are.

The caller's own would not do. Its `out` and `c` must be left alone, and zeros or ones hide errors and run faster.
"""

import contextlib
import itertools
import time
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.packed_views import PackedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.checking.answer import reference
from tilewright.checking.verdict import QUICK, Judge
from tilewright.compiler.ir.types import U8, UNSIGNED
from tilewright.gemm.operand import LOOKUPS, Role
from tilewright.planner.planner import Planned
from tilewright.runtimes.base import DEFAULT_STREAM, Allocation
from tilewright.tuning.samples import numpy_random, sets_to_rotate

_LINE_BYTES = 64
_CHUNK = 1 << 19
"""Elements. Large arrays are filled with windows onto twice as many random ones."""
_MAX_GAP_BYTES = 256 << 20
_MAX_DOWNLOADED_BYTES = 4 << 20
_NAN_BYTE = 0xFF


def _bytes_spanned(view: Strided) -> int:
    first, end = view.span
    return end - first


class Measurer:
    def __init__(self, call: Call, ready_by: float) -> None:
        """Fewer sets of inputs are rotated if memory runs out, or if the clock passes `ready_by`."""
        self.device, self._call = call.device, call
        self.require_clock()
        layouts = call.staged()
        self.template, self.m = call.template(layouts)
        inputs = layouts[: len(call.inputs)]
        self._outputs = [self._stand_in(each) for each in layouts[len(inputs) :]]

        self._windows, self._noise = np.random.default_rng(0), dict[int, NDArray[Any]]()
        self._sets = [[self._input(each, number) for number, each in enumerate(inputs)]]
        options = call.request.options._replace(device=self.device, out_dtype=call.resolved.dtypes)
        request = call.request._replace(options=options, inputs=tuple(map(Array, self._sets[0])))
        self._judge = Judge(Call(request, None), QUICK / 4, keeps_answer=True)
        wanted = sets_to_rotate(self.device, sum(map(_bytes_spanned, inputs)))
        with contextlib.suppress(MemoryError):
            while len(self._sets) < wanted and time.monotonic() < ready_by:
                self._sets.append([self._input(each, number) for number, each in enumerate(inputs)])
        if len(self._sets) < wanted:  # Leaves memory for workspaces.
            del self._sets[1 + len(self._sets) * 3 // 4 :]
        self._turns = itertools.cycle(self._sets)

    def require_clock(self) -> None:
        """Raises an error if the device cannot time its work, or has stopped working."""
        self.device.time(lambda: None)

    def seconds(self, candidate: Planned, calls: int) -> float:
        """For each of so many calls in a row."""
        workspace = self._workspace(candidate)
        words = [self._words(next(self._turns), workspace) for _ in range(calls)]
        return max(self.device.time_launches(candidate.bind, words) / calls, 1e-9)

    def finding(self, candidate: Planned) -> str | None:
        """What is wrong with its results, if anything.

        A large result is only sampled. But the whole of it must come out the same over two different poisons, which
        it cannot if any element goes unwritten, or depends on what was in the workspace.
        """
        digests = []
        for poison in (0, _NAN_BYTE):
            workspace = self._workspace(candidate)
            if workspace:
                self.device.fill(workspace.address, candidate.program.workspace_bytes, poison, DEFAULT_STREAM)
            for output in self._outputs:
                self.device.fill(*self._extent(output), poison, DEFAULT_STREAM)
            candidate.bind(self._words(self._sets[0], workspace), DEFAULT_STREAM)()
            digests.append([self._digest(output) for output in self._outputs])
        if not (report := self._judge.report(self._outputs)):
            return report.text
        return None if digests[0] == digests[1] else "its result depends on what was in the memory before"

    def _digest(self, output: Strided) -> bytes:
        """Exact sums of its bits, taken on the GPU where that saves a long download."""
        bits = replace(output, dtype=UNSIGNED[output.dtype.bits])
        is_large = len(bits.shape) > 1 and _bytes_spanned(bits) > _MAX_DOWNLOADED_BYTES
        if is_large and self.device.name.startswith("cuda"):
            ones = Strided.from_numpy(np.ones(bits.shape[-2], U8.numpy), "").copy_to(self.device, DEFAULT_STREAM)
            return bytes(reference(Array(ones), Array(bits)).numpy().tobytes())
        return bytes(np.atleast_1d(bits.to_host()).sum(axis=-1, dtype=np.uint64).tobytes())

    def _workspace(self, candidate: Planned) -> Allocation | None:
        size = candidate.program.workspace_bytes
        return self.device.allocate(size, DEFAULT_STREAM) if size else None

    def _words(self, inputs: list[Strided], workspace: Allocation | None) -> tuple[int, ...]:
        addresses = tuple(each.address for each in (*inputs, *self._outputs))
        words = addresses + self.template.scalar_words(self._call.request.scalars)
        return (*words, workspace.address) if workspace else words

    def _stand_in(self, layout: Strided) -> Strided:
        """With the same strides, and at the same place in a cache line."""
        first, end = layout.span
        lead = (layout.address + first) % _LINE_BYTES
        address, owner = self.device.allocate(lead + end - first, DEFAULT_STREAM)
        return Strided(self._call.place, address + lead - first, layout.shape, layout.strides, layout.dtype, owner)

    @staticmethod
    def _extent(stand_in: Strided) -> tuple[int, int]:
        """The address and the size of its memory. Not every interface can write from the middle of a word."""
        first, end = (stand_in.address + each for each in stand_in.span)
        start = first - first % _LINE_BYTES + first % stand_in.dtype.size
        return start, end - start

    def _input(self, layout: Strided, number: int) -> Strided:
        own, dtype = self._call.inputs[number], layout.dtype
        if isinstance(own, PackedView):  # Random words would make scales of any size.
            return own.copy_to(self.device, DEFAULT_STREAM)
        if self._call.request.roles[number] in LOOKUPS:  # They decide what work there is.
            if own.place is not self._call.place:
                return own.copy_to(self.device, DEFAULT_STREAM)
            self.device.order(own.stream, DEFAULT_STREAM)
            return own
        if own.place is self._call.place and _bytes_spanned(own) > own.alias().nbytes + _MAX_GAP_BYTES:
            self.device.order(own.stream, DEFAULT_STREAM)
            return own  # A slice of something huge, which is only read.
        stand_in = self._stand_in(layout)
        address, size = self._extent(stand_in)
        count = size // dtype.size
        if number not in self._noise:
            # B is scaled as a model's weights are, so that no activation saturates. In fp8 it would underflow.
            is_scaled = self._call.request.roles[number] is Role.B and dtype.size > 1
            deviation = self._call.resolved.k**-0.5 if is_scaled else 1.0
            self._noise[number] = numpy_random(number)((2 * min(count, _CHUNK),), dtype, deviation)
        for start in range(0, count, _CHUNK):
            length, noise = min(count - start, _CHUNK), self._noise[number]
            window = noise[self._windows.integers(len(noise) - length) :][:length]
            self.device.upload(address + start * dtype.size, window, DEFAULT_STREAM)
        return stand_in
