"""The parameters that every family's kernels share, and views of the operands behind them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.hopper import PDL_LAUNCH_DEPENDENTS, PDL_WAIT
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value, constant
from tilewright.gemm.operand import Axis, OperandType, Role
from tilewright.gemm.problem import Signature, accumulator_type
from tilewright.schedules.input import Input


class Group(list[Value]):
    """A grouped product's batch index. It comes with the range of the grouped axis that is being worked on."""

    def __init__(self, index: Value, start: Value, end: Value) -> None:
        super().__init__([index])
        self.start, self.end = start, end


def begin_with_pdl(w: KernelWriter) -> bool:
    """Hides the gap before and after a short kernel by programmatic dependent launch. Says whether the target can."""
    if w.target.has_pdl:
        w.call(PDL_WAIT)
        w.call(PDL_LAUNCH_DEPENDENTS)
    return w.target.has_pdl


def operand_view(
    w: KernelWriter, operand: OperandType, batch: Sequence[Value], extents: tuple[Value | None, Value | None]
) -> View:
    name, offset_type = operand.name, w.target.offset_type
    buffer = w.buffer(name, operand.format.storage, writable=operand.role.is_result)
    row_stride, column_stride = (
        w.scalar(f"{name}_{axis}_stride", offset_type) if step is None else step
        for axis, step in zip(("row", "column"), operand.steps, strict=True)
    )
    offset: Index = 0
    for axis, index in enumerate(batch):
        offset += index * w.scalar(f"{name}_batch{axis}_stride", offset_type)
    names = {Role.A: ("rows", "k"), Role.B: ("k", "columns")}.get(operand.role, ("rows", "columns"))
    return View(w, buffer, (row_stride, column_stride), offset, extents, operand.vector, names)


def open_input(view: View, operand: OperandType, compute: DType, row_ids: OperandType | None, lines: Value) -> Input:
    """If it is gathered, `lines` says how many ids there are."""
    source = Input.of(view, operand, compute)
    if operand.gathered_axis is None or row_ids is None:
        return source
    return source.gathered(operand.gathered_axis, operand_view(view.w, row_ids, (), (None, None)), lines)


class Gemm:
    """A product as its kernel sees it. Sizes have the type `index`, and accumulators the type `acc`."""

    def __init__(self, w: KernelWriter, signature: Signature, index: DType, acc: DType | None = None) -> None:
        self.w = w
        self.signature = signature
        self.acc = acc or accumulator_type(signature.acc)
        self.m, self.n, self.k = (w.scalar(name, index) for name in "mnk")

    def extent(self, axis: Axis, batch: Sequence[Value]) -> Value:
        """Of one matrix. A group's rows keep their numbers, and end early. Its K is counted from its own start."""
        if axis != self.signature.grouped_axis:
            return self.m if axis == "m" else self.n if axis == "n" else self.k
        assert isinstance(batch, Group)
        return self.w.let("group_k", batch.end - batch.start) if axis == "k" else batch.end

    def view(self, operand: OperandType, batch: Sequence[Value]) -> View:
        """A broadcast operand of the epilogue has no edge to check."""
        rows, columns = (
            None if step == 0 and operand.role is Role.EPILOGUE else self.extent(axis, batch)
            for axis, step in zip(operand.role.axes, operand.steps, strict=True)
        )
        view = operand_view(self.w, operand, batch, (rows, columns))
        if isinstance(batch, Group) and self.signature.grouped_axis == "k" and operand.role.is_multiplied:
            return replace(view, offset=view.offset + batch.start * view.strides[operand.role.k_axis])
        return view

    def input(self, operand: OperandType, batch: Sequence[Value], compute: DType | None = None) -> Input:
        """By default it decodes to the accumulators' type."""
        lines = self.m if operand.role is Role.A else self.n
        return open_input(self.view(operand, batch), operand, compute or self.acc, self.signature.row_ids, lines)

    def a(self, batch: Sequence[Value], compute: DType | None = None) -> Input:
        """For the families that never swap a gated product, and so have one A."""
        (only,) = self.signature.a
        return self.input(only, batch, compute)

    def bs(self, batch: Sequence[Value], compute: DType | None = None) -> list[Input]:
        return [self.input(each, batch, compute) for each in self.signature.b]

    def accumulators(self, layout: Layout) -> Tile:
        zeros = constant(0, self.acc, layout.run)
        return Tile(layout, tuple(self.w.variable("acc", zeros) for _ in layout.offsets))

    def name(self, family: str, shape: str) -> str:
        """Such as hopper_bf16_nt_128x256x64. `n` is row-major, `t` column-major and `s` neither."""
        signature = self.signature
        inputs = signature.a + signature.b
        types = "_".join(dict.fromkeys(each.type_name for each in inputs + signature.results))
        majors = "".join({COLUMNS: "n", ROWS: "t", None: "s"}[each.contiguous_axis] for each in inputs)
        fusion = "_gated" if signature.products > 1 else "_fused" if signature.epilogue.work else ""
        grouping = "_grouped" * bool(signature.grouped_axis) + "_gathered" * bool(signature.gathered_role)
        return f"{family}_{types}_{majors}_{shape}{grouping}{fusion}"

    def summary(self, method: str) -> str:
        formulas = "; ".join(self.signature.formulas())
        types = ", ".join(f"{each.name} is {each.type_name}" for each in self.signature.supplied)
        if self.signature.a[0].name != "a":
            types += ". A and B are swapped: it sees every array transposed, and its m is the caller's N"
        if axis := self.signature.grouped_axis:
            types += f". Groups cut {axis}, as `group_tiles` lists them"
        return f"Computes {formulas}, for an m by n result over k. Accumulators are {self.acc}; {types}.\n{method}"
