"""A product described without its data. Its `Signature` is the part that kernels are compiled for."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import exp, lcm, prod, sqrt
from typing import Generic, Literal, NamedTuple, TypeVar

from tilewright.compiler.ir.types import F16, F32, DType
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import LaunchArgument, Slot
from tilewright.compiler.sizes import UndecidedError, ceil_div, most
from tilewright.gemm.epilogue.formula import Epilogue
from tilewright.gemm.operand import LOOKUPS, Axis, Operand, OperandType, Role
from tilewright.gemm.quantised.format import Quantisation

_Array = TypeVar("_Array", Operand, OperandType)

QUANTISING_PRECISIONS = ("int8", "fp8")
"""They permit quantising the array that meets a quantised operand."""
_GRAINS = (256, 16, 1)
"""Halves meet on the largest of these that fits, which keeps tiles whole and vectors aligned."""
_GROUP_SPREAD, _LARGE_GROUP = 0.25, 16
"""Routing is skewed beyond chance: groups differ by this share of their mean, and however few rows there are, some
group may have this many."""


def accumulator_type(acc: DType) -> DType:
    """What accumulators usually are. Asking for f16 only permits it, and few kernels gain by it."""
    return F32 if acc is F16 else acc


class Groups(NamedTuple):
    """The one batch axis counts groups. Each has its own range of the caller's M, or of K, which a kernel looks up."""

    cut_k: bool
    total: int
    first: int = 0
    """A piece of the problem has as many of them as its batch, from this one on."""


@dataclass(frozen=True, eq=False)
class _Product(Generic[_Array]):
    """`outputs = epilogue(each A times each B, *epilogue_operands)`. A gated product has two Bs, or swapped, two As."""

    arrays: tuple[_Array, ...]
    acc: DType
    epilogue: Epilogue

    def _with_role(self, role: Role) -> list[_Array]:
        return [each for each in self.arrays if each.role is role]

    @cached_property
    def a(self) -> list[_Array]:
        return self._with_role(Role.A)

    @cached_property
    def b(self) -> list[_Array]:
        return self._with_role(Role.B)

    @cached_property
    def epilogue_operands(self) -> list[_Array]:
        return self._with_role(Role.EPILOGUE)

    @cached_property
    def outputs(self) -> list[_Array]:
        """The results that have the product's shape."""
        return self._with_role(Role.OUTPUT)

    @cached_property
    def reduced(self) -> list[_Array]:
        return self._with_role(Role.REDUCED)

    @cached_property
    def results(self) -> list[_Array]:
        """Of both sorts, in the epilogue's order."""
        return [each for each in self.arrays if each.role.is_result]

    @cached_property
    def supplied(self) -> list[_Array]:
        """The arrays whose addresses a call gives, in order."""
        return [each for each in self.arrays if each.role.is_supplied]

    @property
    def offsets(self) -> _Array:
        (only,) = self._with_role(Role.OFFSETS)
        return only

    @property
    def row_ids(self) -> _Array | None:
        return next(iter(self._with_role(Role.ROW_IDS)), None)

    @cached_property
    def named(self) -> dict[str, _Array]:
        return {each.name: each for each in self.arrays}

    @property
    def stores_by_rows(self) -> bool:
        """Whether the first output is row-major, if there is one."""
        return not self.outputs or self.outputs[0].contiguous_axis == COLUMNS

    @cached_property
    def products(self) -> int:
        return len(self.a) * len(self.b)

    @cached_property
    def is_quantised(self) -> bool:
        return any(each.quantisation for each in self.arrays)

    @cached_property
    def quantisation(self) -> Quantisation | None:
        """That of the Bs, if they share one whose groups run along K. Only those can be decoded in a main loop."""
        first, *others = {each.quantisation if each.is_k_major else None for each in self.b}
        return None if others else first

    @cached_property
    def has_panels(self) -> bool:
        return any(each.in_panels for each in self.arrays)

    @cached_property
    def in_panels(self) -> bool:
        """Whether the Bs are dense panels of one type, which run along K. Only those can be read in a main loop."""
        return all(each.in_panels and each.is_k_major and each.dtype is self.b[0].dtype for each in self.b)

    def formulas(self) -> list[str]:
        """What each output is, for people."""
        products = [f"({a.name} @ {b.name})" for a in self.a for b in self.b]
        texts = self.epilogue.describe(products, [each.name for each in self.epilogue_operands])
        return [f"{output.name} = {text}" for output, text in zip(self.results, texts, strict=True)]

    @cached_property
    def input_types(self) -> tuple[tuple[DType, ...], tuple[DType, ...]]:
        return tuple(each.dtype for each in self.a), tuple(each.dtype for each in self.b)


@dataclass(frozen=True)
class Signature(_Product[OperandType]):
    """All that a kernel is specialised on, besides its schedule. Sizes are not part of it."""

    batch_rank: int
    triangular: bool = False
    grouped_axis: Literal["m", "n", "k"] | None = None
    splits_k: bool = False

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """It is in the key of every cache that the cost models consult."""
        return hash((self.arrays, self.acc, self.epilogue, self.batch_rank))

    @cached_property
    def gathered_role(self) -> Role | None:
        """A or B, if either is gathered."""
        return next((each.role for each in self.a + self.b if each.gathered_axis is not None), None)


_shared_signature = lru_cache(256)(Signature)
"""Most values of M have the same one, and an object is quickest to compare with itself."""


@dataclass(frozen=True, eq=False)
class Problem(_Product[Operand]):
    """One product for each index of `batch`. The caller's M may be an expression, which stands for a range of Ms."""

    batch: tuple[int, ...] = ()
    precision: str = "full"
    """How much less than IEEE products the operands may be given."""
    swapped: bool = False
    """Whether it is the transpose of the caller's product, so that A is the caller's B."""
    triangular: bool = False
    """Whether the results above the diagonal may be left out."""
    batch_invariant: bool = False
    """Whether a row's bits must not depend on M, on its place or on the number of threads."""
    groups: Groups | None = None
    splits_k: bool = False
    """Whether the first batch axis counts splits. Each sees all of A and B, and the kernel gives it its part of K."""

    @cached_property
    def m(self) -> int:
        return self.a[0].shape[ROWS]

    @cached_property
    def n(self) -> int:
        return self.b[0].shape[COLUMNS]

    @cached_property
    def k(self) -> int:
        return self.a[0].shape[COLUMNS]

    @cached_property
    def batches(self) -> int:
        return prod(self.batch)

    @property
    def splits(self) -> int:
        return self.batch[0] if self.splits_k else 1

    @cached_property
    def grouped_axis(self) -> Literal["m", "n", "k"] | None:
        return self.groups and ("k" if self.groups.cut_k else "n" if self.swapped else "m")

    @property
    def multiply_adds(self) -> int:
        return (1 if self.groups else self.batches) * self.products * self.m * self.n * self.k

    @property
    def typical(self) -> dict[Problem, float]:
        """What a grouped product is priced as, since only its kernels see the offsets: plain batches of groups that
        are all small, all middling or all large, each with its weight. Any other product is its own."""
        return self._typical_batches if self.groups else {self: 1}

    @cached_property
    def _typical_batches(self) -> dict[Problem, float]:
        axis = self.grouped_axis
        assert self.groups and axis
        share = self.extent(axis) / self.groups.total
        # If rows fall at random, some groups get none. Those cost nothing, unless they have a matrix of results.
        busy_share = 1 if axis == "k" else 1 - exp(-share)
        batch, mean = (max(1, round(self.batches * busy_share)),), share / busy_share
        spread = sqrt(mean) + _GROUP_SPREAD * mean
        lengths = mean - spread, mean, max(mean + spread, _LARGE_GROUP)
        # Where rows are scarce, few groups can be large.
        weights = 1, 1, ((mean + spread) / lengths[-1]) ** 2
        batches = (self._as_batch(axis, batch, max(1, min(round(x), self.extent(axis)))) for x in lengths)
        return {each: weight / sum(weights) for each, weight in zip(batches, weights, strict=True)}

    def _as_batch(self, axis: Axis, batch: tuple[int], length: int) -> Problem:
        def stacked(operand: Operand) -> Operand:
            if operand.ragged_axis is None:
                return operand._replace(gather=None)
            batch_stride = operand.batch_strides[0] or length * operand.strides[operand.ragged_axis]
            return operand._replace(gather=None, batch_strides=(batch_stride,)).part(axis, 0, length)

        arrays = (stacked(each) for each in self.arrays if each.role not in LOOKUPS)
        return replace(self, arrays=tuple(arrays), batch=batch, groups=None)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the addresses and scalars that each call supplies, in order."""
        return (*(each.name for each in self.supplied), *(f"scalar{number}" for number in self.epilogue.scalars))

    @property
    def may_be_in_place(self) -> bool:
        """Whether a result might overwrite an operand."""

        def layouts(operands: list[Operand]) -> set[object]:
            return {(each.without_idle_strides().strides, each.dtype.size) for each in operands}

        return bool(layouts(self.epilogue_operands) & layouts(self.outputs))

    def may_overlap(self, *axes: Axis) -> bool:
        """Whether tiles may overlap along these axes, so that some results are computed twice."""
        is_counted = any(each.reduced and each.reduced.covers(axis) for each in self.reduced for axis in axes)
        return not (is_counted or self.may_be_in_place or self.grouped_axis in axes)

    @property
    def may_be_symmetric(self) -> bool:
        """Whether the results are symmetric in a call that gives A and B one address, as `x.T @ x` does."""
        if self.products > 1 or self.is_quantised or self.has_panels or self.reduced or self.supplied != [*self.arrays]:
            return False
        if self.groups:
            return False
        a, b = self.a[0].transposed, self.b[0]
        is_uniform = not any(any(each.strides) for each in self.epilogue_operands)
        return is_uniform and (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout)

    @cached_property
    def distinct_bytes(self) -> int:
        return sum(each.distinct_bytes(self.batch) for each in self.arrays)

    @cached_property
    def signature(self) -> Signature:
        types = tuple(each.type for each in self.arrays if each.role is not Role.RUNNING)
        traits = len(self.batch), self.triangular, self.grouped_axis, self.splits_k
        return _shared_signature(types, self.acc, self.epilogue, *traits)

    @property
    def unaligned_signature(self) -> Signature:
        """For a target whose vectors need no alignment."""
        return replace(self.signature, arrays=tuple(each._replace(vector=1) for each in self.signature.arrays))

    @property
    def result_axes(self) -> list[Axis]:
        return [*range(len(self.batch)), "m", "n"]

    def extent(self, axis: Axis) -> int:
        return self.batch[axis] if isinstance(axis, int) else {"m": self.m, "n": self.n, "k": self.k}[axis]

    def grain(self, axis: Axis) -> int:
        """A cut along the axis must fall on a multiple of this."""
        return lcm(*(each.grain(axis) for each in self.arrays))

    def with_arrays(self, arrays: Iterable[Operand]) -> Problem:
        return replace(self, arrays=tuple(arrays))

    def map(self, change: Callable[[Operand], Operand]) -> Problem:
        return self.with_arrays(map(change, self.arrays))

    def part(self, axis: Axis, start: int, length: int) -> Problem:
        """Reductions need the parts to be built in order."""
        batch = tuple(length if place == axis else extent for place, extent in enumerate(self.batch))
        ends_early = bool(self.reduced) and axis != "k" and start + length < self.extent(axis)
        arrays = tuple(each.part(axis, start, length, ends_early) for each in self.arrays)
        triangular = self.triangular and not (axis in ("m", "n") and start)
        groups = self.groups._replace(first=self.groups.first + start) if self.groups and axis == 0 else self.groups
        return replace(self, arrays=arrays, batch=batch, triangular=triangular, groups=groups)

    def halves(self, axis: Axis) -> tuple[Problem, Problem]:
        if not isinstance(extent := self.extent(axis), int):
            raise UndecidedError
        grain = lcm(self.grain(axis), next(grain for grain in _GRAINS if extent >= 2 * grain))
        if grain >= extent:
            raise ValueError(
                f"shape: the device's limits are too small for {extent} quantised rows or columns at a time"
            )
        middle = ceil_div(extent, 2 * grain) * grain
        return self.part(axis, 0, middle), self.part(axis, middle, extent - middle)

    def with_rows(self, m: int) -> Problem:
        """With another of the caller's M."""
        return self.map(lambda each: each.part("n" if self.swapped else "m", 0, m))

    @cached_property
    def largest(self) -> Problem:
        """At the end of its range, where decisions are made."""
        if isinstance(self.m * self.n, int):
            return self
        return self.map(Operand.largest)

    @property
    def sample(self) -> Problem:
        """What a CPU's tasks are sized for: the largest M of its range, or large groups."""
        return list(self.typical)[-1].largest

    @cached_property
    def transposed(self) -> Problem:
        """The same work, seen as (b.T @ a.T).T."""
        return replace(self, arrays=tuple(each.transposed for each in self.arrays), swapped=not self.swapped)

    @property
    def oriented(self) -> Problem:
        """Swapped, if that makes B the packed one; or else the result row-major, which every family stores best."""
        if self.batch_invariant or self.groups:  # The result's layout must not decide which schedules there are.
            return self
        if self.is_quantised:
            swaps = not any(each.quantisation for each in self.b)
        elif self.in_panels or (self.a[0].in_panels and self.a[0].is_k_major):
            swaps = not self.in_panels
        elif self.outputs:
            swaps = self.outputs[0].contiguous_axis == ROWS
        else:  # A top-k wants many of a line's elements in each thread.
            swaps = not any(each.reduced and each.reduced.columns for each in self.reduced)
        return self.transposed if swaps and self.products == 1 else self

    @property
    def widened(self) -> Problem:
        """Swapped, if that leaves one A, so that M is the shorter side."""
        return self.transposed if most(self.n) < most(self.m) and self.products == 1 and not self.groups else self

    def arguments(self) -> dict[str, LaunchArgument]:
        """The values of the parameters that every schedule's kernels share."""
        return dict(self._arguments)

    @cached_property
    def _arguments(self) -> dict[str, LaunchArgument]:
        arguments: dict[str, LaunchArgument] = {"m": self.m, "n": self.n, "k": self.k}
        arguments |= batch_arguments(self.batch)
        arguments |= {f"scalar{number}": Slot(f"scalar{number}") for number in self.epilogue.scalars}
        for operand in (each for each in self.arrays if not each.reduced):
            arguments |= operand.arguments(self.batch)
        return arguments


def batch_arguments(batch: tuple[int, ...]) -> dict[str, LaunchArgument]:
    return {f"batch{axis}_size": size for axis, size in enumerate(batch)}
