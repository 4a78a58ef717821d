"""An operand's way through shared memory, where it lies as [K, M or N] decoded to the accumulators' type."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from math import gcd, prod
from typing import Any, NamedTuple

from tilewright.compiler.ir.nodes import Buffer
from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, position
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.values import Index, Value, join, minimum
from tilewright.gemm.quantised.format import HALF, QUADS
from tilewright.schedules.input import Input
from tilewright.schedules.portable.patch import MAX_LANES, Patch, widest_run
from tilewright.schedules.portable.quantised import QuantisedPatch, clamped_columns
from tilewright.schedules.quantised.input import QuantisedInput

_BANKS = 32


def allocate_stage(w: KernelWriter, name: str, acc: DType, shape: tuple[int, int], halves: int, padded: bool) -> Buffer:
    """The halves lie side by side. One vector of padding spreads a transposing copy's stores over the banks."""
    depth, width = shape
    pitch = halves * width + (widest_run(width, acc) if padded else 0)
    return w.shared(f"{name}_stage", acc, depth * pitch, alignment=16, pitch=pitch)


class Cut(NamedTuple):
    """A tile as patches: where each number's lies, and the reader for a place along K and across."""

    digits: tuple[Digit, ...]
    patch: Callable[[Index, Index], Patch | QuantisedPatch]


def cut_dense(source: Input, shape: tuple[int, int], vectors: bool, clamped: bool) -> Cut:
    w, (depth, width), is_k_major = source.w, shape, source.is_k_major
    assert isinstance(w.target, GpuTarget)
    # A patch is as wide as a store to shared memory. If that must be a vector, and the source runs
    # along K, the patch is a square that the thread transposes in its registers.
    run = widest_run(width, source.compute) if vectors else 1
    patch_width = run if w.target.stores_whole_vectors or (not is_k_major and source.vector > 1) else 1
    share = max(1, depth * width // (w.threads * patch_width))  # Every thread should have a patch.
    patch_depth = gcd(depth, source.vector, MAX_LANES, 1 << share.bit_length() - 1) if is_k_major and vectors else 1
    down, across = depth // patch_depth, width // patch_width
    if is_k_major:
        # Neighbours cover a 32-byte sector of K, and then as many lines as fill the banks once.
        near = gcd(down, 8 // patch_depth)
        lines = gcd(across, max(1, _BANKS // near // patch_width))
        order = [(ROWS, near, 1), (COLUMNS, lines, 1), (ROWS, down // near, near), (COLUMNS, across // lines, lines)]
    else:
        order = [(COLUMNS, across, 1), (ROWS, down, 1)]
    digits = tuple(Digit(axis, size, step * (patch_depth, patch_width)[axis]) for axis, size, step in order)
    return Cut(digits, partial(Patch, source, depth=patch_depth, width=patch_width, clamped=clamped))


def quantised_patch_depth(shape: tuple[int, int], threads: int) -> int:
    """A quad, unless a step is too short for one or threads would be idle: then a pair."""
    return 4 if shape[ROWS] >= HALF and prod(shape) >= 4 * MAX_LANES * threads else 2


def cut_quantised(source: QuantisedInput, shape: tuple[int, int], left: Value, n: Value) -> Cut:
    depth, width = shape
    patch_depth = quantised_patch_depth(shape, source.w.threads)
    span = len(QUADS) * patch_depth
    digits = Digit(COLUMNS, width // MAX_LANES, MAX_LANES), Digit(ROWS, len(QUADS), 2), Digit(ROWS, depth // span, span)
    return Cut(digits, lambda k, line: QuantisedPatch(clamped_columns(source, left + line, n), k, patch_depth))


class Stage:
    """The tile is cut into patches, which the threads take in turn. Past `max_unrolled` turns, only `copy` works."""

    def __init__(
        self, w: KernelWriter, shared: Buffer, width: int, cut: Cut, max_unrolled: int | None, vectors: bool
    ) -> None:
        self.w, self.shared, self.width = w, shared, width
        self.run = widest_run(width, shared.dtype) if vectors else 1
        self.digits, self._patch = cut
        self.count = prod(digit.size for digit in self.digits)
        self.firsts = range(0, self.count, w.threads)
        self.unroll = min(4, max_unrolled or 1)
        self.places: list[tuple[Index, Index]] = []
        if max_unrolled is None or len(self.firsts) <= max_unrolled:
            own = self._position(minimum(w.thread_id, self.count - 1) if self.count < w.threads else w.thread_id)
            self.places = [self._place(own, first) for first in self.firsts]
        self.patches = [self._patch(*place) for place in self.places]

    def _position(self, number: Value) -> tuple[Index, Index]:
        k, line = position(self.digits, number)
        return self.w.let("patch_k", k), self.w.let("patch_line", line)

    def _place(self, own: tuple[Index, Index], first: int) -> tuple[Index, Index]:
        """Where a thread's patch number `first + thread` lies: if possible, at a fixed distance from its first."""
        w, (down, across) = self.w, position(self.digits, first)
        nearby = (position(self.digits, thread) for thread in range(min(w.threads, self.count)))
        shifted = [(k + down, line + across) for k, line in nearby]
        whole_turn = not first or first + w.threads <= self.count
        if whole_turn and shifted == [position(self.digits, first + thread) for thread in range(len(shifted))]:
            return own[ROWS] + down, own[COLUMNS] + across
        return self._position(minimum(w.thread_id + first, self.count - 1))

    def _if_taking_part(self, first: int) -> AbstractContextManager[None]:
        left = self.count - first
        return self.w.when(self.w.thread_id < left) if left < self.w.threads else nullcontext()

    def fetch(self, k: Index, checked: bool) -> list[Any]:
        """Threads with no patch left fetch the last one again, which is cheaper than a branch."""
        return [patch.fetch(k, checked) for patch in self.patches]

    def put(self, half: Index, fetched: list[Any]) -> None:
        for first, place, patch, raw in zip(self.firsts, self.places, self.patches, fetched, strict=True):
            with self._if_taking_part(first):
                self._store(half, place, patch, raw)

    def copy(self, k: Index, checked: bool) -> None:
        """`fetch` and `put` at once, into the first half."""
        if self.patches:
            self.put(0, self.fetch(k, checked))
            return
        with self.w.loop("patch", self.w.thread_id, self.count, self.w.threads, unroll=self.unroll) as number:
            place = self._position(number)
            patch = self._patch(*place)
            self._store(0, place, patch, patch.fetch(k, checked))

    def _store(self, half: Index, place: tuple[Index, Index], patch: Patch | QuantisedPatch, raw: Any) -> None:
        for step, vector in patch.decode(raw).items():
            self.w.store(self.shared, half * self.width + place[COLUMNS], vector, row=place[ROWS] + step)

    def start(self, half: Index, first: Value) -> Value:
        """Where a thread's first line is, in the half that is being multiplied."""
        return self.w.let(f"in_{self.shared.name}", half * self.width + first)

    def read(self, k: Index, line: Index, lanes: int) -> Value:
        piece = gcd(lanes, self.run)
        return join([self.w.load(self.shared, line + lane, piece, row=k) for lane in range(0, lanes, piece)])
