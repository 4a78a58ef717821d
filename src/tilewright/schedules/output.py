"""From finished accumulators to memory: the one routine by which every schedule applies the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

from tilewright.compiler.ir.types import BOOL, I32, I64, DType
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.writer.convert import as_stored, convert
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value, apply, constant, counting, join, maximum, minimum
from tilewright.gemm.epilogue.formula import Node
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import INDEX_NAMES
from tilewright.gemm.problem import accumulator_type
from tilewright.lazy import LazyModule
from tilewright.schedules.gemm import Gemm
from tilewright.schedules.place import Place
from tilewright.schedules.reduction.state import Cell, Reduction, reductions_of

if TYPE_CHECKING:
    from tilewright.schedules.reduction import partial
else:
    partial = LazyModule("tilewright.schedules.reduction.partial")

Operands: TypeAlias = dict[int, Tile]

_LINE_BYTES = 64


@dataclass(frozen=True)
class Output:
    """The epilogue's operands and the results, as views that move together."""

    gemm: Gemm
    operands: dict[int, View]
    results: tuple[View | None, ...]
    """Those with the product's shape. None for one that the schedule stores by other means."""
    place: Place
    partials: Mapping[Reduction, partial.Partial] = field(default_factory=dict)
    """The reductions whose state is being kept from one tile to the next."""

    @staticmethod
    def open(gemm: Gemm, batch: Sequence[Value], stored_elsewhere: Sequence[int] = ()) -> Output:
        signature, used = gemm.signature, gemm.signature.epilogue.formula.leaves("array").values()
        operands = {number: gemm.view(signature.epilogue_operands[number], batch) for number in used}
        results = tuple(
            None if number in stored_elsewhere else gemm.view(output, batch)
            for number, output in enumerate(signature.outputs)
        )
        return Output(gemm, operands, results, Place(gemm, batch))

    def _moved(self, move: Callable[[Any], Any]) -> Output:
        operands = {number: move(view) for number, view in self.operands.items()}
        results = tuple(view and move(view) for view in self.results)
        return replace(self, operands=operands, results=results, place=move(self.place))

    def at(self, row: Index, column: Index) -> Output:
        return self._moved(lambda view: view.at(row, column))

    @property
    def transposed(self) -> Output:
        return self._moved(lambda view: view.transposed)

    def inside(self, *axes: int) -> Output:
        return self._moved(lambda view: view.inside(*axes))

    def prefetch(self, rows: int, columns: int) -> None:
        """Asks a CPU for the lines that finishing so many results will touch."""
        for view in (*self.results, *self.operands.values()):
            if view is not None and view.is_contiguous(COLUMNS) and not view.is_broadcast(ROWS):
                for row in range(rows):
                    for column in (*range(0, columns, _LINE_BYTES // view.buffer.dtype.size), columns - 1):
                        view.prefetch(row, column)

    def in_cell(self, cell: Cell) -> AbstractContextManager[Output]:
        """The tiles that are finished in here, at constant distances from this origin, are reduced together."""
        return self._gathering(reductions_of(self.gemm.signature), cell)

    @contextmanager
    def _gathering(self, reductions: list[Reduction], cell: Cell) -> Iterator[Output]:
        if not reductions:
            yield self
            return
        place = self.place.anchored()
        partials = {each: partial.Partial.start(each, place, cell) for each in reductions}
        yield replace(self, place=place, partials=partials)
        for each in partials.values():
            each.commit()

    def finish(self, accumulators: Sequence[Tile]) -> None:
        """Applies the epilogue to a tile of each product, and stores the results."""
        for number, result in enumerate(self.evaluate(accumulators, self.fetch(accumulators[0].layout))):
            self.store(number, result)

    def finish_each(self, accumulators: Sequence[Tile]) -> None:
        """`finish`, one register at a time, for languages whose vectors are short."""
        layout = accumulators[0].layout
        with self.in_cell(Cell.of(layout)) as output:
            for number, (row, column) in enumerate(layout.offsets):
                registers = [Tile(Layout((), (), layout.run), (tile.registers[number],)) for tile in accumulators]
                output.at(row, column).finish(registers)

    def finish_rows(self, accumulators: Sequence[View], rows: Value, columns: Value, lanes: int, vectors: int) -> None:
        """`finish` for `rows`×`columns` results whose accumulators are in a CPU's L1.

        A rolled loop leaves the epilogue every register, and keeps its code, and so its compile time, small.
        """
        w, width = self.gemm.w, lanes * vectors
        whole = w.let("whole_columns", columns // width * width)
        along_rows = [x for x in reductions_of(self.gemm.signature) if x.reduced.columns and not x.is_top_k]
        with (
            w.loop("out_row", 0, rows) as row,
            self.inside(ROWS).at(row, 0)._gathering(along_rows, Cell(1, width)) as line,
        ):
            for total in line.partials.values():
                assert isinstance(total, partial.Total)
                total.carry(lanes)
            for unchecked, first, last, step in (((COLUMNS,), 0, whole, width), ((), whole, columns, lanes)):
                layout = Layout.spread((1, step), (1, 1), lanes)
                with w.loop("out_column", first, last, step) as column:
                    here = line.inside(*unchecked).at(0, column)
                    here.finish([view.at(row, column).load(layout) for view in accumulators])

    # `finish` in three steps, for a schedule that fetches ahead or stores in its own way.

    def fetch(self, layout: Layout) -> Operands:
        return {number: view.load(layout) for number, view in self.operands.items()}

    def evaluate(self, accumulators: Sequence[Tile], operands: Operands) -> list[Tile]:
        """The results that have the product's shape, not yet rounded to their types. It reduces the others."""
        w, epilogue = self.gemm.w, self.gemm.signature.epilogue
        formula, layout, lanes = epilogue.formula, accumulators[0].layout, accumulators[0].joined().lanes
        values: dict[int, Value] = {}
        for number in formula.live():
            node = formula.nodes[number]
            if node.op == "product":
                product = w.let("product", accumulators[node.detail].joined())
                values[number] = self._as(product, accumulator_type(self.gemm.signature.acc))
            elif node.op == "array":
                values[number] = self._as(w.let("operand", operands[node.detail].joined()), epilogue.dtypes[number])
            elif node.op == "scalar":
                scalar = w.scalar(f"scalar{node.detail[0]}", epilogue.scalars[node.detail[0]])
                values[number] = convert(w, scalar, epilogue.dtypes[number]).splat(lanes)
            elif node.op == "index":
                values[number] = w.let("index", self._indices(INDEX_NAMES[node.detail], layout))
            elif not formula.reduction(number):
                values[number] = w.let(f"{node.op}_result", self._lower(number, node, values))
        for reduction in reductions_of(self.gemm.signature):
            self._reduce(reduction, Tile.split(layout, self._as(values[reduction.argument], reduction.reducer.dtype)))
        # The store rounds to a final cast's type anyway.
        return [Tile.split(layout, values[formula.uncast(x)]) for x in formula.results if not formula.reduction(x)]

    def store(self, number: int, result: Tile) -> None:
        w, view, dtype = self.gemm.w, self.results[number], self.gemm.signature.outputs[number].dtype
        assert view is not None
        view.store(Tile.split(result.layout, as_stored(w, result.joined(), dtype)))

    def _reduce(self, reduction: Reduction, tile: Tile) -> None:
        """Outside `in_cell`, the tile is a cell by itself."""
        with self._gathering([] if reduction in self.partials else [reduction], Cell.of(tile.layout)) as output:
            output.partials[reduction].add(output.place, tile)

    def _indices(self, name: str, layout: Layout) -> Value:
        rows = join([constant(row, I32, layout.run) for row, _ in layout.offsets])
        columns = join([counting(column, layout.run, I32) for _, column in layout.offsets])
        return self.place.index_value(name, rows, columns).splat(rows.lanes)

    def _lower(self, number: int, node: Node, values: dict[int, Value]) -> Value:
        w, epilogue, operation = self.gemm.w, self.gemm.signature.epilogue, OPERATIONS[node.op]
        dtype = epilogue.compared_in(node) if operation.result == "comparison" else epilogue.dtypes[number]
        if node.op == "cast":
            return self._as(w.let("rounded", convert(w, values[node.args[0]], node.detail)), dtype)
        indices = [values[arg] for arg in node.args if epilogue.formula.nodes[arg].op == "index"]
        if operation.result == "comparison" and dtype is I64 and len(indices) == 1 and indices[0].dtype is I32:
            # No index is negative or I32's greatest, so clamping the other side keeps the answer.
            narrow = (x if x is indices[0] else _clamped(self._as(x, I64)) for x in (values[arg] for arg in node.args))
            return apply(node.op, *narrow)
        types = (BOOL, dtype, dtype) if operation.result == "selection" else (dtype,) * operation.arity
        args = [self._as(values[arg], wanted) for arg, wanted in zip(node.args, types, strict=True)]
        return operation.lower(w, *args) if operation.lower else apply(node.op, *args)

    def _as(self, value: Value, dtype: DType) -> Value:
        """Between integers this wraps, so that sums of signed and unsigned ones come out right."""
        if value.dtype is dtype:
            return value
        integers = value.dtype.is_integer and dtype.is_integer
        return self.gemm.w.let("widened", value.cast(dtype) if integers else convert(self.gemm.w, value, dtype))


def _clamped(x: Value) -> Value:
    return minimum(maximum(x, -1), I32.limits[1]).cast(I32)
