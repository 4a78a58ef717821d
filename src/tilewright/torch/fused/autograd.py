"""The fused operator's gradients. The derivative runs as an epilogue, and products carry it on to A and B."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from tilewright.gemm.epilogue.trace import Scalar
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.autograd import layouts_of, operand_gradients, product, register_gradient
from tilewright.torch.dispatch import is_direct, is_recorded, is_transforming
from tilewright.torch.fused import unfused
from tilewright.torch.fused.operator import FUSED, checked_shape, decoded, kernel, result_dtypes
from tilewright.torch.fused.planning import Axes, Forward, Inputs, plan_backward, plan_forward
from tilewright.torch.rules import accumulator_dtype

Shape = tuple[int, ...]

_SHORT_K = 32
"""Up to this length, repeating a product costs less than writing it to memory and reading it back."""


def fused(
    a: Tensor,
    b: Tensor,
    up: Tensor | None,
    operands: Sequence[Tensor],
    formula: str,
    scalars: Sequence[Scalar],
    dtypes: Sequence[Any],
) -> list[Tensor]:
    """`FUSED`, by the shortest route that all who are watching can follow."""
    if is_transforming() or are_batched_gradients(operands):
        run = _transformed
    elif is_direct(a, b, up, *operands):
        run = _record if is_recorded(a, b, up, *operands) else kernel
    else:
        return FUSED(a, b, up, operands, formula, scalars, dtypes)  # type: ignore[no-any-return]
    a, b, up = autocast_inputs(a, b, up, names=("a", "b", "up"))
    return run(a, b, up, operands, formula, scalars, dtypes)


def without_k(a: Shape, b: Shape, dtype: Any, device: Any) -> tuple[Tensor, Tensor, None]:
    """Stands in for A, B and the up, under a formula that reads no product."""
    shapes = (*a[:-1], 0), (0,) if len(b) == 1 else (*b[:-2], 0, b[-1])
    return torch.empty(shapes[0], dtype=dtype, device=device), torch.empty(shapes[1], dtype=dtype, device=device), None


def _summed_axes(own: Shape, shape: Shape, batch_rank: int) -> Axes:
    """Of the axes along which an operand was broadcast, those that a kernel can reduce. Autograd sums any others."""
    own = (1,) * (len(shape) - len(own)) + own
    in_matrix = tuple([axis for axis in range(batch_rank, len(shape)) if own[axis] == 1 and shape[axis] != 1])
    is_shared = all(extent == 1 for extent in own[:batch_rank])
    return (*range(batch_rank), *in_matrix) if in_matrix and is_shared else in_matrix


def are_batched_gradients(operands: Sequence[Tensor]) -> bool:
    """`is_grads_batched=True` has a vmap of its own, which cannot loop over an operator that takes a list."""
    return not torch.compiler.is_compiling() and any(map(is_legacy_batchedtensor, operands))


def _transformed(a: Tensor, b: Tensor, up: Any, operands: Any, formula: str, scalars: Any, dtypes: Any) -> list[Tensor]:
    checked_shape(a, b, up, operands, formula, scalars, dtypes)
    products = [product(a, each) for each in (b, up) if each is not None]
    results = unfused.evaluate(decoded(formula), products, operands, scalars)
    return _converted(results, result_dtypes(a, operands, formula, dtypes))


def _converted(results: Sequence[Tensor], dtypes: Sequence[Any]) -> list[Tensor]:
    """Any results past the last type were only kept for the gradients."""
    return [x if x.dtype is dtype else x.to(dtype) for x, dtype in zip(results, dtypes, strict=False)]


def _record(a: Tensor, b: Tensor, up: Any, operands: Any, formula: str, scalars: Any, dtypes: Any) -> list[Tensor]:
    shape = checked_shape(a, b, up, operands, formula, scalars, dtypes)
    dtypes = result_dtypes(a, operands, formula, dtypes)
    for_products = [a.requires_grad or each.requires_grad for each in (b, up) if each is not None]
    wanted = (*for_products, *[each.requires_grad for each in operands])
    inputs = Inputs(len(for_products), len(operands), len(scalars), wanted)
    plan = plan_forward(formula, dtypes, inputs, a.dtype, accumulator_dtype(a.dtype), bool(a.shape[-1] > _SHORT_K))
    return _converted(_Fused.apply(_Call(plan, shape, tuple(scalars)), a, b, up, *operands), dtypes)


class _Call(NamedTuple):
    plan: Forward
    shape: Shape
    """The product's."""
    scalars: tuple[Scalar, ...]


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, call: _Call, a: Tensor, b: Tensor, up: Tensor | None, *operands: Tensor) -> Any:
        plan, run = call.plan, kernel if is_direct(a, b, up, *operands) else FUSED
        results = run(a, b, up, operands, plan.formula, call.scalars, plan.dtypes)
        for_a, for_b, for_up = ctx.needs_input_grad[1:4]
        ctx.save_for_backward(
            a if plan.recomputes or for_b or for_up else None,
            *[each if plan.recomputes or for_a else None for each in (b, up)],
            *[each if place in plan.read else None for place, each in enumerate((*operands, *results))],
        )
        ctx.call, ctx.dtype, ctx.device = call, a.dtype, a.device
        ctx.layouts = layouts_of(a, b, b if up is None else up)
        ctx.operands = [(tuple(each.shape), each.dtype) for each in operands]
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, up, *kept = ctx.saved_tensors
        gradients = _through_epilogue(ctx, a, b, up, kept, upstream)
        for_a, *for_bs = ctx.needs_input_grad[1:4]
        grad_a, grad_bs = None, [None, None]
        for number, weight in enumerate((b, up)[: ctx.call.plan.inputs.products]):
            if (gradient := gradients.pop(0)) is not None:
                layouts = [ctx.layouts[0], ctx.layouts[1 + number]]
                operands = a if for_bs[number] else None, weight if for_a else None
                share, grad_bs[number] = operand_gradients(product, gradient, layouts, *operands)
                grad_a = share if grad_a is None else grad_a + share
        return None, grad_a, *grad_bs, *gradients


def _through_epilogue(ctx: Any, a: Any, b: Any, up: Any, kept: list[Any], upstream: Sequence[Any]) -> list[Any]:
    """The gradient of each product and each operand, or None."""
    forward, shape, scalars = ctx.call
    a_shape, b_shape = (layout.shape for layout in ctx.layouts[:2])
    shapes, dtypes = zip(*[(shape, ctx.dtype)] * forward.inputs.products, *ctx.operands, strict=True)
    batch_rank = max(len(a_shape), len(b_shape), 2) - 2
    summed = tuple([_summed_axes(each, shape, batch_rank) for each in shapes])
    plan = plan_backward(forward, tuple([each is not None for each in upstream]), summed, dtypes)

    arrays = _broadcastable(forward, shape, kept, upstream)
    gradients: list[Any] = [None] * len(shapes)
    for owner, place in plan.passed_on.items():
        whole = arrays[place].expand(shape)
        gradients[owner] = whole.to(ctx.dtype) if owner < forward.inputs.products else whole
    if plan.formula is not None:
        if not plan.recomputes:
            a, b, up = without_k(a_shape, b_shape, ctx.dtype, ctx.device)
        operands = [arrays[place] for place in plan.arrays]
        results = fused(a, b, up, operands, plan.formula, scalars + plan.constants, plan.dtypes)
        for owner, place in plan.computed.items():
            is_complete = results[place].numel() == prod(shapes[owner])
            gradients[owner] = results[place].view(shapes[owner]) if is_complete else results[place]
    return gradients


def _broadcastable(forward: Forward, shape: Shape, kept: list[Any], upstream: Sequence[Any]) -> list[Any]:
    """The operands, the results and the results' gradients, in shapes that broadcast to the product's."""
    formula, first = decoded(forward.formula), forward.inputs.operands
    results, gradients, choices = kept[first:], list(upstream), dict(forward.choices)
    for place, result in enumerate(formula.results):
        if gradients[place] is None or (reduction := formula.reduction(result)) is None:
            continue
        axes = reduction.detail.axes(shape, reduction.op)
        with_axes = reduction.detail.result_shape(shape, axes, keepdims=True)
        gradients[place] = gradients[place].reshape(with_axes)
        if place in choices:
            indices = kept[first + choices[place]].reshape(with_axes)
            gradients[place] = _scattered(gradients[place], indices, shape, axes)
        elif results[place] is not None:
            results[place] = results[place].reshape(with_axes)
    return [*kept[:first], *results, *gradients]


def _scattered(gradient: Tensor, indices: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """Zeros, but for the gradient at the elements that were chosen."""
    if len(axes) == 1:
        return gradient.new_zeros(shape).scatter_(axes[0], indices, gradient)
    lines = [extent for axis, extent in enumerate(shape) if axis not in axes]
    reduced = [shape[axis] for axis in axes]
    flat = gradient.new_zeros((*lines, prod(reduced)))
    flat.scatter_(-1, indices.reshape(*lines, 1), gradient.reshape(*lines, 1))
    return flat.view((*lines, *reduced)).movedim(tuple(range(len(lines), len(shape))), axes)


register_gradient(FUSED, _record)
