"""From arrays of any rank to a `Problem`: matrices under as few batch axes as will do."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.api.arrays.packed_views import DenseView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.rules import Resolved
from tilewright.compiler.ir.types import I32, I64
from tilewright.compiler.layout import COLUMNS, ROWS, dense_strides
from tilewright.compiler.program import Slot
from tilewright.gemm.epilogue.reductions import INDEX_NAMES
from tilewright.gemm.operand import VECTOR_BYTES, Axis, Gather, Operand, Reduced, Role
from tilewright.gemm.problem import Groups, Problem


def alignments_of(addresses: Sequence[int]) -> tuple[int, ...]:
    """Empty in the usual case, that all are aligned."""
    if math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
        return ()
    return tuple([math.gcd(address, VECTOR_BYTES) for address in addresses])


def as_operand(resolved: Resolved, role: Role, view: Strided, name: str = "", alignment: int = VECTOR_BYTES) -> Operand:
    """With every batch axis, and with the axis that a vector lacks."""
    a_is_vector, b_is_vector = resolved.vectors
    lacks_rows, lacks_columns = a_is_vector and role is not Role.B, b_is_vector and role is not Role.A
    own = [0 if extent == 1 else stride for extent, stride in zip(view.shape, view.strides, strict=True)]
    own += {Role.OFFSETS: [0, 0], Role.ROW_IDS: [0]}.get(role, [])
    if lacks_columns:
        own.append(0)
    if lacks_rows and own:
        own.insert(-1, 0)
    *batch_strides, row_stride, column_stride = [0] * (len(resolved.batch) + 2 - len(own)) + own
    rows, columns = (getattr(resolved, str(axis)) for axis in role.axes)
    strides = (row_stride, column_stride)
    operand = Operand(name, role, view.dtype, (rows, columns), strides, tuple(batch_strides), Slot(name), alignment)
    if isinstance(view, DenseView) and view.in_panels:
        return operand._replace(strides=(view.strides[-2], view.strides[-1]), in_panels=True)
    if not isinstance(view, QuantisedView):
        return operand
    operand = operand._replace(strides=(view.strides[-2], view.strides[-1]), quantisation=view.quantisation)
    return operand.moved(view.quantisation.permutation_words(view.stored_shape[-1]))


def lower(resolved: Resolved, roles: Sequence[Role], views: Sequence[Strided], alignments: Sequence[int]) -> Problem:
    names = {
        Role.A: iter(["a"]),
        Role.B: iter(["gate", "up"] if roles.count(Role.B) > 1 else ["b"]),
        Role.EPILOGUE: (f"operand{number}" for number in range(len(views))),
        Role.OFFSETS: iter(["offsets"]),
        Role.ROW_IDS: iter(["row_ids"]),
        Role.OUTPUT: (f"d{number}" if len(resolved.dtypes) > 1 else "d" for number in range(len(views))),
    }
    inputs = len(views) - len(resolved.dtypes)
    arrays = []
    for number, (role, view, alignment) in enumerate(zip(roles, views, alignments, strict=True)):
        if role is Role.OUTPUT and resolved.reduced_axes[number - inputs] is not None:
            arrays.append(_as_reduced(resolved, number - inputs, view, next(names[role]), alignment))
        else:
            arrays.append(as_operand(resolved, role, view, next(names[role]), alignment))
    problem = Problem(
        (*arrays, *_indices(resolved)), resolved.acc, resolved.epilogue, resolved.batch, resolved.precision
    )
    if resolved.groups:
        problem = _in_groups(problem, resolved.groups, rows_of_a=views[0].shape[ROWS])
    else:
        problem = _fold_batch_into_rows(_merge_batch_axes(problem))
    # A broadcast operand's zero strides save loads and edge checks. One shaped like the result may be the
    # result, and then threads past the edge must not read it.
    broadcast = {x.name for x, view in zip(arrays, views, strict=True) if view.shape != resolved.shape}
    return problem.map(lambda x: x if x.role is Role.EPILOGUE and x.name in broadcast else x.without_idle_strides())


def _in_groups(problem: Problem, groups: Groups, rows_of_a: int) -> Problem:
    axis: Axis = "k" if groups.cut_k else "m"

    def cut(operand: Operand) -> Operand:
        if operand.role is Role.A and problem.row_ids:
            operand = operand._replace(gather=Gather(ROWS, rows_of_a))
        return operand._replace(ragged_axis=operand.role.axes.index(axis)) if axis in operand.role.axes else operand

    return replace(problem.map(cut), groups=groups)


def _as_reduced(resolved: Resolved, number: int, view: Strided, name: str, alignment: int) -> Operand:
    formula, axes, rank = resolved.epilogue.formula, resolved.reduced_axes[number], len(resolved.batch)
    reduction = formula.reduction(formula.results[number])
    assert reduction and axes is not None
    strides = list(view.strides)
    if len(view.shape) < len(resolved.shape):
        for axis in axes:
            strides.insert(axis, 0)
    shape = reduction.detail.result_shape(resolved.shape, axes, keepdims=True)
    view = replace(view, shape=shape, strides=tuple(strides))
    a_is_vector, b_is_vector = resolved.vectors
    rows = not a_is_vector and rank in axes
    # A dot product has neither axis, and counts as one row.
    columns = not rows if b_is_vector else len(resolved.shape) - 1 in axes
    reduced = Reduced(rows, columns, batch=rank > 0 and 0 in axes, ranks=reduction.detail.k or 1)
    return as_operand(resolved, Role.REDUCED, view, name, alignment)._replace(reduced=reduced)


def _indices(resolved: Resolved) -> Iterator[Operand]:
    """Those that the epilogue asks for, and one for each result whose reduction ranks its elements."""
    formula, shape = resolved.epilogue.formula, resolved.shape
    counted: dict[str, tuple[int, ...]] = {
        INDEX_NAMES[axis]: (len(shape) + axis,) for axis in formula.leaves("index").values()
    }
    reduced_axes = (axes for axes in resolved.reduced_axes if axes is not None)
    for number, (reduction, axes) in enumerate(zip(formula.reductions, reduced_axes, strict=True)):
        if reduction.is_index or reduction.detail.k:
            counted[f"index{number}"] = axes
    for name, axes in counted.items():
        own_shape = tuple(extent if axis in axes else 1 for axis, extent in enumerate(shape))
        dtype = I32 if math.prod(own_shape) <= I32.limits[1] else I64
        if dtype.size > resolved.epilogue.integer.size:
            raise ValueError(f"epilogue: the indices of {shape} need 64 bits, which the device does not have")
        yield as_operand(resolved, Role.INDEX, Strided(None, 0, own_shape, dense_strides(own_shape), dtype, None), name)


def _without_axis(problem: Problem, axis: int) -> Problem:
    def without(values: tuple[int, ...]) -> tuple[int, ...]:
        return values[:axis] + values[axis + 1 :]

    arrays = tuple(each._replace(batch_strides=without(each.batch_strides)) for each in problem.arrays)
    return replace(problem, arrays=arrays, batch=without(problem.batch))


def _merge_batch_axes(problem: Problem) -> Problem:
    for axis in reversed(range(len(problem.batch))):
        size, inner = problem.batch[axis], problem.batch[axis + 1 :]
        if size == 1:
            problem = _without_axis(problem, axis)
        elif inner and all(
            each.batch_strides[axis] == inner[0] * each.batch_strides[axis + 1] for each in problem.arrays
        ):
            merged = (*problem.batch[: axis + 1], size * inner[0], *inner[1:])
            problem = _without_axis(replace(problem, batch=merged), axis)
    return problem


def _fold_batch_into_rows(problem: Problem) -> Problem:
    """A stack of matrices times one matrix is one tall product, if the stack's rows are evenly spaced."""
    if not (problem.batch and problem.m) or problem.a[0].is_packed or any(b.batch_strides[-1] for b in problem.b):
        return problem
    if any(each.reduced and each.reduced.rows != each.reduced.batch for each in problem.reduced):
        return problem
    m, stacked = problem.m, [each for each in problem.arrays if each.role is not Role.B]
    if m > 1 and any(each.batch_strides[-1] != m * each.strides[ROWS] for each in stacked):
        return problem

    def tall(operand: Operand) -> Operand:
        strides = (operand.batch_strides[-1] // m, operand.strides[COLUMNS])
        return operand._replace(shape=(m * problem.batch[-1], operand.shape[COLUMNS]), strides=strides)

    return _without_axis(problem.map(lambda each: tall(each) if each in stacked else each), len(problem.batch) - 1)
