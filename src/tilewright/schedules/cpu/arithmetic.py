"""How a CPU multiplies two types: what it packs them as, and the instruction that takes them from there."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

from tilewright.compiler.ir.nodes import Instruction
from tilewright.compiler.ir.types import BF16, F32, I8, I16, I32, U8, DType
from tilewright.compiler.isa.cpu import as_words, mmla, neon_dot, pmaddwd, vdpbf16ps, vpdpbusd, zip_words
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.target import CpuTarget
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value, constant, join, minimum
from tilewright.gemm.formats import compute_types
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.input import Input

Accumulators: TypeAlias = dict[tuple[int, int], Value]
"""A microkernel's vectors, by their row and first column."""

_TOP_BITS = 0x80808080


@dataclass(frozen=True)
class Arithmetic:
    """A and B are packed as words as wide as an accumulator. A word holds `group` neighbours along K."""

    acc: DType
    lanes: int
    compute: tuple[DType, DType]
    """What A and B are decoded to."""
    dot: Instruction | None = None
    flips_a: bool = False
    """Whether `dot` wants A with the other sign, which flipping each top bit gives: that moves it by 128."""
    rate: float = 2
    """How many times a cycle `dot`, or a multiply-add, can run."""
    side: int = 1
    """With 2, `dot` multiplies squares: 2 rows by 2 words of A, with 2 columns of B."""

    @staticmethod
    def of(signature: Signature, target: CpuTarget, in_microkernel: bool = True) -> Arithmetic:
        """Only a microkernel repays flipping A, and has the rows for squares."""
        acc, inputs = accumulator_type(signature.acc), signature.a + signature.b
        dots: dict[tuple[DType, DType], Arithmetic] = {}
        if acc is I32 and all(each.dtype.size == 1 for each in inputs):
            dots = {each.compute: each for each in _integer_dots(target, in_microkernel)}
        elif acc is F32 and all(each.dtype is BF16 for each in inputs):
            dots = {each.compute: each for each in _bf16_dots(target, in_microkernel)}
        if compute := compute_types(*signature.input_types, dots):
            return dots[compute]
        return Arithmetic.plain(acc, target)

    @staticmethod
    def plain(acc: DType, target: CpuTarget) -> Arithmetic:
        """Multiply-adds in the accumulators' own type."""
        rate = (2 if target.has_fma else 1) if acc.is_float else 2 / acc.size
        return Arithmetic(acc, target.vector_bytes // acc.size, (acc, acc), rate=rate)

    @property
    def group(self) -> int:
        return self.acc.size // self.compute[0].size

    @property
    def word(self) -> DType:
        return self.acc if self.group == 1 else I32

    @property
    def multiply_adds(self) -> float:
        """In a cycle."""
        return self.rate * self.lanes * self.group * self.side

    @property
    def is_fused(self) -> bool:
        """If not, LLVM regroups the integer additions of an unrolled loop, and runs out of registers."""
        return self.acc.is_float or self.group == 4

    def a(self, gemm: Gemm, batch: list[Value]) -> Words:
        return Words(gemm.a(batch, self.compute[0]), self.group, self.flips_a)

    def bs(self, gemm: Gemm, batch: list[Value]) -> list[Words]:
        return [Words(b, self.group) for b in gemm.bs(batch, self.compute[1])]

    def zeros(self) -> Value:
        return constant(0, self.acc, self.lanes)

    def zeros_of_a(self) -> Value:
        """As packed. Their product with B is what the flip adds to every accumulator."""
        return constant(_TOP_BITS, self.acc, self.lanes)

    def add_product(self, w: KernelWriter, accumulator: Value, a: Value, b: Value) -> None:
        if self.dot is None:
            w.assign(accumulator, w.multiply_add(a, b, accumulator))
        else:
            w.call(self.dot, accumulator, a, b)

    def add_products(self, w: KernelWriter, accumulators: Accumulators, a: View, b: Sequence[Sequence[Value]]) -> None:
        """A microkernel's step through `side` words of K. `b` has its vectors, as `squares` gives them."""
        rows = sorted({row for row, _ in accumulators})
        if self.side == 1:
            for row in rows:
                left = w.let("left", a.read(row, 0).splat(self.lanes))
                for number, right in enumerate(b[0]):
                    self.add_product(w, accumulators[row, number * self.lanes], left, right)
            return
        # The accumulators of two rows hold their two squares instead, side by side.
        lefts = {top: w.let("left", join([a.read(top, 0, 2), a.read(top + 1, 0, 2)])) for top in rows[::2]}
        for square, rights in enumerate(b):
            for (number, right), (top, left) in product(enumerate(rights), lefts.items()):
                operands = (right, left) if self._transposes_squares else (left, right)
                self.add_product(w, accumulators[top + square, number * self.lanes], *operands)

    def squares(self, w: KernelWriter, lines: Sequence[Sequence[Value]]) -> Sequence[Sequence[Value]]:
        """From B's vectors for `side` words of K: the first square of each vector's columns, and then the second."""
        if self.side == 1:
            return lines
        return [[w.result("square", zip_words(half), *words) for words in zip(*lines, strict=True)] for half in (0, 1)]

    def restore_rows(self, w: KernelWriter, accumulators: Accumulators) -> None:
        """After the last `add_products`."""
        for top, column in (place for place in accumulators if self.side == 2 and place[ROWS] % 2 == 0):
            squares = w.let("squares", join([accumulators[top + square, column] for square in range(2)]))
            for row in range(2):
                lanes = range(row, 8, 2) if self._transposes_squares else (2 * row + lane for lane in (0, 1, 4, 5))
                w.assign(accumulators[top + row, column], squares[lanes])

    @property
    def _transposes_squares(self) -> bool:
        """Of mixed signs, the unsigned operand comes first."""
        return self.compute == (I8, U8)


def _bf16_dots(target: CpuTarget, in_microkernel: bool) -> Iterator[Arithmetic]:
    lanes = target.vector_bytes // F32.size
    # Even a slow one saves widening B, which a microkernel does only once.
    if "avx512bf16" in target.extensions and not (target.has_slow_vdpbf16ps and in_microkernel):
        yield Arithmetic(F32, lanes, (BF16, BF16), vdpbf16ps(lanes), rate=0.6 if target.has_slow_vdpbf16ps else 2)
    if "bf16" in target.extensions and in_microkernel:
        yield Arithmetic(F32, lanes, (BF16, BF16), mmla(BF16, BF16), side=2)


def _integer_dots(target: CpuTarget, in_microkernel: bool) -> Iterator[Arithmetic]:
    """The target's ways to multiply 8-bit integers, the fastest first."""
    lanes = target.vector_bytes // I32.size
    for a, b in product((I8, U8), repeat=2):
        if target.integer_dot == "vnni" and (in_microkernel or a is not b):
            yield Arithmetic(I32, lanes, (a, b), vpdpbusd(lanes, U8 if b is I8 else I8), flips_a=a is b)
        if "i8mm" in target.extensions and in_microkernel:
            yield Arithmetic(I32, lanes, (a, b), mmla(*((b, a) if b is U8 else (a, b))), side=2)
        elif target.integer_dot == "sdot" and (in_microkernel or a is b):
            yield Arithmetic(I32, lanes, (a, b), neon_dot(b), flips_a=a is not b)
    if target.integer_dot in ("vnni", "pmaddwd"):
        yield Arithmetic(I32, lanes, (I16, I16), pmaddwd(lanes), rate=1.5)


@dataclass(frozen=True)
class Words:
    """An input that counts in packed words, and reads them."""

    view: Input
    group: int
    flipped: bool = False

    @property
    def transposed(self) -> Words:
        return replace(self, view=self.view.transposed)

    def whole_words(self, axis: int, wanted: Value) -> Value:
        """How many of those wanted lie wholly before the edge."""
        if (extent := self.view.extents[axis]) is None:
            return wanted
        return minimum(wanted, extent // self.group if axis == self.view.k_axis else extent)

    def at_element(self, row: Index, column: Index) -> Words:
        return replace(self, view=self.view.at(row, column))

    def at(self, row: Index, column: Index) -> Words:
        return self.at_element(*self._elements(row, column))

    def inside(self, *axes: int) -> Words:
        return replace(self, view=self.view.inside(*axes))

    def prefetch(self, row: Index, column: Index) -> None:
        self.view.prefetch(*self._elements(row, column))

    def read(self, row: Index, column: Index, lanes: int) -> Value:
        w, view, (row, column) = self.view.w, self.view, self._elements(row, column)
        if self.group == 1 or view.k_axis == COLUMNS:
            raw = view.read(row, column, lanes * self.group)
        else:
            rows = join([view.read(row + place, column, lanes) for place in range(self.group)])
            raw = rows[[place * lanes + lane for lane in range(lanes) for place in range(self.group)]]
        elements = view.decode(w.let("raw", raw))
        if self.group == 1:
            return elements
        words = w.result("words", as_words(elements.type), elements)
        return w.let("words", words ^ _TOP_BITS if self.flipped else words)

    def _elements(self, row: Index, column: Index) -> tuple[Index, Index]:
        return (row * self.group, column) if self.view.k_axis == ROWS else (row, column * self.group)
