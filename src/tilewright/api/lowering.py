"""From arrays of any rank to a `Problem`: matrices under as few batch axes as will do."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.api.arrays.packed_views import DenseView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.rules import Resolved
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import Slot
from tilewright.gemm.operand import VECTOR_BYTES, Operand, Role
from tilewright.gemm.problem import Problem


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
        Role.OUTPUT: (f"d{number}" if len(resolved.dtypes) > 1 else "d" for number in range(len(views))),
    }
    arrays = tuple(
        as_operand(resolved, role, view, next(names[role]), alignment)
        for role, view, alignment in zip(roles, views, alignments, strict=True)
    )
    problem = Problem(arrays, resolved.acc, resolved.epilogue, resolved.batch, resolved.precision)
    problem = _fold_batch_into_rows(_merge_batch_axes(problem))
    # A broadcast operand's zero strides save loads and edge checks. One shaped like the result may be the
    # result, and then threads past the edge must not read it.
    return problem.with_arrays(
        each if each.role is Role.EPILOGUE and view.shape != resolved.shape else each.without_idle_strides()
        for each, view in zip(problem.arrays, views, strict=True)
    )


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
    m, stacked = problem.m, [each for each in problem.arrays if each.role is not Role.B]
    if m > 1 and any(each.batch_strides[-1] != m * each.strides[ROWS] for each in stacked):
        return problem

    def tall(operand: Operand) -> Operand:
        strides = (operand.batch_strides[-1] // m, operand.strides[COLUMNS])
        return operand._replace(shape=(m * problem.batch[-1], operand.shape[COLUMNS]), strides=strides)

    return _without_axis(problem.map(lambda each: tall(each) if each in stacked else each), len(problem.batch) - 1)
