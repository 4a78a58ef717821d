"""A formula in PyTorch's own operators, for `torch.func` and forward mode, which have rules only for those."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.api.arrays.torch_kind import torch_dtype
from tilewright.compiler.ir.types import F32, F64
from tilewright.gemm.epilogue import operations, reductions
from tilewright.gemm.epilogue.formula import Epilogue, Formula, Node
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import REDUCTIONS
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.gemm.formats import element_type


def evaluate(
    formula: Formula, products: Sequence[Tensor], operands: Sequence[Tensor], scalars: Sequence[Scalar]
) -> list[Tensor]:
    """Each result, in the type in which a kernel would compute it."""
    like = products[0]
    arrays = [element_type(each.dtype, "operands") for each in operands]
    epilogue = Epilogue.typed(formula, F64 if like.dtype is torch.float64 else F32, arrays, ())
    values: dict[int, Any] = {}
    for number in formula.live():
        op, args, detail = node = formula.nodes[number]
        dtype = torch_dtype(epilogue.dtypes[number])
        if op in ("product", "array"):
            value = (products if op == "product" else operands)[detail]
        elif op == "scalar":
            value = torch.full((), scalars[detail[0]], dtype=dtype, device=like.device)
        elif op == "index":
            value = (reductions.row_index if detail == -2 else reductions.column_index)(like)
        elif op in REDUCTIONS:
            value = _reduce(node, values[args[0]].expand(like.shape))
        elif op in ("maximum", "minimum"):  # A number takes no share of a tie's gradient.
            x, y = sorted(args, key=lambda arg: formula.nodes[arg].op == "scalar")
            other = scalars[formula.nodes[y].detail[0]] if formula.nodes[y].op == "scalar" else values[y]
            value = operations.call(op, values[x].to(dtype), other)
        else:
            value = _apply(node, [values[arg] for arg in args], dtype)
        values[number] = value.to(dtype)
    return [values[x] if formula.reduction(x) else values[x].expand(like.shape) for x in formula.results]


def _apply(node: Node, args: list[Tensor], dtype: Any) -> Any:
    operation = OPERATIONS[node.op]
    if node.op == "cast":
        return operations.cast(args[0], node.detail)
    if operation.result in ("exact", "real"):
        args = [arg.to(dtype) for arg in args]
    if operation.python_operator:
        return operation.python_operator(*args)
    return args[0] if node.op == "float" else operations.call(node.op, *args)


def _reduce(node: Node, x: Tensor) -> Any:
    axes = node.detail.axes(tuple(x.shape), node.op)
    if node.op == "sum":  # Batched gradients need it, and their vmap cannot move axes.
        return x.sum(axes, node.detail.keepdims)
    if node.op not in ("max", "min"):
        return reductions.reduce(node.op, x, node.detail)
    # The first extreme takes the whole gradient, which `torch.amax` would share among ties.
    lines = x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)) if axes else x[None]
    return getattr(lines, node.op)(-1).values.reshape(node.detail.result_shape(x.shape, axes))
