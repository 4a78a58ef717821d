"""From finished accumulators to memory: the one routine by which every schedule applies the epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.compiler.ir.types import BOOL, U8, DType
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value, apply
from tilewright.gemm.epilogue.formula import Node
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.problem import accumulator_type
from tilewright.schedules.gemm import Gemm

Operands: TypeAlias = dict[int, Tile]

_LINE_BYTES = 64


@dataclass(frozen=True)
class Output:
    """The epilogue's operands and the results, as views that move together."""

    gemm: Gemm
    operands: dict[int, View]
    results: tuple[View | None, ...]
    """None for a result that the schedule stores by other means."""

    @staticmethod
    def open(gemm: Gemm, batch: Sequence[Value], stored_elsewhere: Sequence[int] = ()) -> Output:
        signature, used = gemm.signature, gemm.signature.epilogue.formula.leaves("array").values()
        operands = {number: gemm.view(signature.epilogue_operands[number], batch) for number in used}
        results = tuple(
            None if number in stored_elsewhere else gemm.view(output, batch)
            for number, output in enumerate(signature.outputs)
        )
        return Output(gemm, operands, results)

    def _moved(self, move: Callable[[View], View]) -> Output:
        operands = {number: move(view) for number, view in self.operands.items()}
        return replace(self, operands=operands, results=tuple(view and move(view) for view in self.results))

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

    def finish(self, accumulators: Sequence[Tile]) -> None:
        """Applies the epilogue to a tile of each product, and stores the results."""
        for number, result in enumerate(self.evaluate(accumulators, self.fetch(accumulators[0].layout))):
            self.store(number, result)

    def finish_each(self, accumulators: Sequence[Tile]) -> None:
        """`finish`, one register at a time, for languages whose vectors are short."""
        one = Layout((), (), accumulators[0].layout.run)
        for place, (row, column) in enumerate(accumulators[0].layout.offsets):
            self.at(row, column).finish([Tile(one, (tile.registers[place],)) for tile in accumulators])

    def finish_rows(self, accumulators: Sequence[View], rows: Value, columns: Value, lanes: int, vectors: int) -> None:
        """`finish` for `rows`×`columns` results whose accumulators are in a CPU's L1.

        A rolled loop leaves the epilogue every register, and keeps its code, and so its compile time, small.
        """
        w, width = self.gemm.w, lanes * vectors
        whole = w.let("whole_columns", columns // width * width)
        with w.loop("out_row", 0, rows) as row:
            for unchecked, first, last, step in (((ROWS, COLUMNS), 0, whole, width), ((ROWS,), whole, columns, lanes)):
                layout = Layout.spread((1, step), (1, 1), lanes)
                with w.loop("out_column", first, last, step) as column:
                    here = self.inside(*unchecked).at(row, column)
                    here.finish([view.at(row, column).load(layout) for view in accumulators])

    # `finish` in three steps, for a schedule that fetches ahead or stores in its own way.

    def fetch(self, layout: Layout) -> Operands:
        return {number: view.load(layout) for number, view in self.operands.items()}

    def evaluate(self, accumulators: Sequence[Tile], operands: Operands) -> list[Tile]:
        """The results, not yet rounded to their types."""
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
            else:
                values[number] = w.let(f"{node.op}_result", self._lower(number, node, values))
        # The store rounds to a final cast's type anyway.
        uncast = [formula.nodes[each].args[0] if formula.final_cast(each) else each for each in formula.results]
        return [Tile.split(layout, values[number]) for number in uncast]

    def store(self, number: int, result: Tile) -> None:
        w, view, dtype = self.gemm.w, self.results[number], self.gemm.signature.outputs[number].dtype
        assert view is not None
        rounded = convert(w, w.let("result", result.joined()), dtype)
        view.store(Tile.split(result.layout, w.let("rounded", rounded.cast(U8) if dtype is BOOL else rounded)))

    def _lower(self, number: int, node: Node, values: dict[int, Value]) -> Value:
        w, epilogue, operation = self.gemm.w, self.gemm.signature.epilogue, OPERATIONS[node.op]
        dtype = epilogue.compared_in(node) if operation.result == "comparison" else epilogue.dtypes[number]
        if node.op == "cast":
            return self._as(w.let("rounded", convert(w, values[node.args[0]], node.detail)), dtype)
        types = (BOOL, dtype, dtype) if operation.result == "selection" else (dtype,) * operation.arity
        args = [self._as(values[arg], wanted) for arg, wanted in zip(node.args, types, strict=True)]
        return operation.lower(w, *args) if operation.lower else apply(node.op, *args)

    def _as(self, value: Value, dtype: DType) -> Value:
        """Between integers this wraps, so that sums of signed and unsigned ones come out right."""
        if value.dtype is dtype:
            return value
        integers = value.dtype.is_integer and dtype.is_integer
        return self.gemm.w.let("widened", value.cast(dtype) if integers else convert(self.gemm.w, value, dtype))
