"""The reductions of a product, and their states in the workspace.

A line is what one element of a reduced result stands for: a row, if the columns are reduced. An array of states has a
matrix for each field. Its columns are the lines. Its rows are slots, and for a top-k each slot has a row for each rank.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from tilewright.compiler.ir.types import BOOL, I32
from tilewright.compiler.layout import COLUMNS, Digit, Layout
from tilewright.compiler.program import LaunchArgument, ProgramBuilder
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import Index, Value
from tilewright.gemm.epilogue.formula import Epilogue, Node
from tilewright.gemm.operand import Operand, OperandType, Reduced, Role, stack_strides
from tilewright.gemm.problem import Problem, Signature, accumulator_type
from tilewright.lazy import LazyModule
from tilewright.schedules.gemm import operand_view

if TYPE_CHECKING:
    from tilewright.schedules.reduction import reducers
else:
    reducers = LazyModule("tilewright.schedules.reduction.reducers")

CPU_CHAIN = 512
"""A CPU's cell may be millions long. So a sum of floats moves on to a fresh slot at each multiple of this."""


class Reduction(NamedTuple):
    """One state. Results that differ only in what they take from it share it, as a top-k's values and indices do."""

    number: int
    """That of its first result among the reduced ones."""
    argument: int
    """The node that it reduces."""
    reducer: reducers.Reducer
    reduced: Reduced
    is_top_k: bool
    results: tuple[tuple[str, bool], ...]
    """The name of each, and whether it takes the index."""

    @property
    def slot_bytes(self) -> int:
        """For one rank."""
        return sum(dtype.size for dtype, _ in self.reducer.fields.values())

    @property
    def rounds(self) -> bool:
        """Whether its error grows with each element that joins one state."""
        return "sum" in self.reducer.fields and self.reducer.dtype.is_float

    def names(self, array: str) -> list[str]:
        return [f"{array}{self.number}_{field}" for field in self.reducer.fields]


def reductions_of(product: Problem | Signature) -> list[Reduction]:
    found: dict[object, Reduction] = {}
    for number, node in enumerate(product.epilogue.formula.reductions):
        result = product.reduced[number]
        assert result.reduced
        new = Reduction(number, node.args[0], _reducer(product, node, number), result.reduced, node.detail.k > 0, ())
        known = found.setdefault(key := (new.argument, new.reducer, new.reduced, new.is_top_k), new)
        found[key] = known._replace(results=(*known.results, (result.name, node.is_index)))
    return list(found.values())


def _reducer(product: Problem | Signature, node: Node, number: int) -> reducers.Reducer:
    epilogue: Epilogue = product.epilogue
    dtype = epilogue.dtypes[node.args[0]]
    if node.op == "logsumexp":
        return reducers.LogSumExp(epilogue.real)
    if node.op == "sum":
        return reducers.Sum(epilogue.integer if dtype is BOOL else dtype)
    if epilogue.formula.nodes[node.args[0]].op == "product":  # Comparing needs no wider type.
        dtype = accumulator_type(product.acc)
    dtype, largest = I32 if dtype is BOOL else dtype, node.detail.largest and node.op not in ("min", "argmin")
    if node.op in ("max", "min"):
        return reducers.Extreme(dtype, largest)
    return reducers.Ranking(dtype, largest, product.named[f"index{number}"].dtype)


class Cell(NamedTuple):
    """Results that are reduced together. Cells tile the product from its corner, and each gives its lines a slot.

    On a GPU a cell is written once, by threads that shuffle; but for a top-k each keeps a slot of its own. On a CPU one
    thread has a cell to itself, and updates its slots as often as it likes.
    """

    rows: int
    columns: int
    threads: tuple[Digit, ...] = ()

    @staticmethod
    def of(layout: Layout) -> Cell:
        return Cell(*layout.shape, layout.threads)

    def length(self, axis: int) -> int:
        return self.columns if axis == COLUMNS else self.rows

    def threads_along(self, axis: int) -> int:
        return prod(digit.size for digit in self.threads if digit.axis == axis)

    def slots_and_ranks(self, reduction: Reduction, on_cpu: bool) -> tuple[int, int]:
        """What it gives each line."""
        axis, ranks = reduction.reduced.own_axis, reduction.reduced.ranks
        if on_cpu or not reduction.is_top_k:
            return 1, ranks
        return self.threads_along(axis), min(ranks, self.length(axis) // self.threads_along(axis))


class States(NamedTuple):
    """As a launch gives them."""

    fields: tuple[Operand, ...]
    batch: tuple[int, ...]
    slots: int
    ranks: int

    @staticmethod
    def allocate(
        builder: ProgramBuilder, reduction: Reduction, batch: tuple[int, ...], slots: int, ranks: int, lines: int
    ) -> States:
        fields, length = [], slots * ranks * lines
        for dtype, _ in reduction.reducer.fields.values():
            base, strides = builder.temporary(prod(batch) * length * dtype.size), stack_strides(batch, length)
            fields.append(Operand("", Role.OUTPUT, dtype, (slots * ranks, lines), (lines, 1), strides, base))
        return States(tuple(fields), batch, slots, ranks)

    @staticmethod
    def running(problem: Problem, reduction: Reduction) -> States:
        """The one slot that outlives the problem's pieces."""
        fields = (by_lines(problem.named[name]) for name in reduction.names("running"))
        return States(tuple(fields), problem.batch, 1, reduction.reduced.ranks)

    @property
    def lines(self) -> int:
        return self.fields[0].shape[COLUMNS]

    def arguments(self, names: Sequence[str]) -> dict[str, LaunchArgument]:
        named = (field._replace(name=name) for field, name in zip(self.fields, names, strict=True))
        return {name: value for field in named for name, value in field.arguments(self.batch).items()}


def by_lines(operand: Operand) -> Operand:
    """A reduced array, with its lines as columns."""
    assert operand.reduced
    return operand.transposed if operand.reduced.own_axis == COLUMNS else operand


class StateView(NamedTuple):
    """As a kernel sees them."""

    fields: tuple[View, ...]

    @staticmethod
    def open(
        w: KernelWriter, reduction: Reduction, array: str, batch: Sequence[Value], lines: Value | None, writable: bool
    ) -> StateView:
        role, fields = Role.OUTPUT if writable else Role.EPILOGUE, reduction.reducer.fields.values()
        types = (
            OperandType(name, role, x, (None, 1), 1)
            for name, (x, _) in zip(reduction.names(array), fields, strict=True)
        )
        return StateView(tuple(operand_view(w, each, batch, (None, lines)) for each in types))

    def at(self, row: Index, line: Index) -> StateView:
        return StateView(tuple(each.at(row, line) for each in self.fields))

    def read(self, row: Index, lanes: int) -> reducers.State:
        return tuple(each.read(row, 0, lanes) for each in self.fields)

    def write(self, row: Index, state: reducers.State) -> None:
        for view, value in zip(self.fields, state, strict=True):
            view.write(row, 0, value)
