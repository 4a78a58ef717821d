"""The rules for an epilogue's reductions and indices, once the product's shape is known."""

from collections.abc import Sequence
from math import prod

from tilewright.compiler.ir.types import DType
from tilewright.gemm.epilogue.formula import Formula, Node
from tilewright.gemm.epilogue.reductions import require_index_axis

Shape = tuple[int, ...]


def reduced_axes(formula: Formula, shape: Shape, batch_rank: int) -> tuple[Shape | None, ...]:
    """For each result: the axes of the product that it reduces, or None if it is whole."""
    for axis in formula.leaves("index").values():
        require_index_axis(shape, axis)
    reductions = map(formula.reduction, formula.results)
    return tuple(node and _fusable_axes(node, shape, batch_rank) for node in reductions)


def result_shapes(formula: Formula, shape: Shape) -> list[Shape]:
    reductions = map(formula.reduction, formula.results)
    return [node.detail.result_shape(shape, _axes(node, shape)) if node else shape for node in reductions]


def require_indices_fit(formula: Formula, shape: Shape, axes: Sequence[Shape | None], dtypes: Sequence[DType]) -> None:
    for result, own_axes, dtype in zip(formula.results, axes, dtypes, strict=True):
        if (node := formula.reduction(result)) and node.is_index:
            last = prod(shape[axis] for axis in own_axes or ()) - 1
            if last > (dtype.limits[1] if dtype.is_integer else 2 ** (dtype.fraction_bits + 1)):
                raise TypeError(f"tw.{_name(node)} gives indices up to {last}, which its result's {dtype} cannot hold")


def _name(reduction: Node) -> str:
    return reduction.op.removesuffix("_indices")


def _axes(reduction: Node, shape: Shape) -> Shape:
    axes: Shape = reduction.detail.axes(shape, _name(reduction))
    return axes


def _fusable_axes(reduction: Node, shape: Shape, batch_rank: int) -> Shape:
    axes = _axes(reduction, shape)
    in_batch = sum(axis < batch_rank for axis in axes)
    if in_batch not in (0, batch_rank) or (in_batch == len(axes) and shape):
        raise ValueError(
            f"tw.{_name(reduction)}: axis={reduction.detail.axis} of {shape} cannot be fused. Reduce the rows, the "
            "columns or both, with all of the batch axes or with none"
        )
    return axes
