"""The rules for shapes and types: what a call means, whatever the device."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright.api.arrays.packed_views import PackedView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.group_rules import grouped_shape
from tilewright.api.reduction_rules import reduced_axes, require_indices_fit, result_shapes
from tilewright.api.request import Request
from tilewright.compiler.ir.types import BF16, BOOL, F16, F32, F64, I32, I64, U32, U64, DType, as_dtype
from tilewright.errors import MissingTypeError
from tilewright.gemm.epilogue.formula import Epilogue
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.gemm.operand import LOOKUPS, Role
from tilewright.gemm.problem import QUANTISING_PRECISIONS, Groups
from tilewright.runtimes.base import Device

PRECISIONS = ("full", "split", "tf32", *QUANTISING_PRECISIONS)
_SMALLEST_TILE = 64


class Resolved(NamedTuple):
    """A call's arguments, checked and completed."""

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    """0 when alpha is, or when an empty product is reduced, so that A and B go unread."""
    shape: tuple[int, ...]
    """Of the product: without M if A is a vector, and without N if B is."""
    reduced_axes: tuple[tuple[int, ...] | None, ...]
    """Of that shape, for each result that is reduced."""
    vectors: tuple[bool, bool]
    """Whether A is one, and whether B is."""
    acc: DType
    dtypes: tuple[DType, ...]
    epilogue: Epilogue
    precision: str
    """As asked for, if it applies to these types, and otherwise full."""
    groups: Groups | None = None
    """If there are any, they are the batch. Unless they cut K, the result has no axis for them."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return result_shapes(self.epilogue.formula, self.shape)


def resolve(
    request: Request, inputs: Sequence[Strided], outs: Sequence[Strided] | None, integer: DType = I64
) -> Resolved:
    """Checks every argument, and raises an error that names the wrong one. `integer` is for indices and counts."""
    options, formula = request.options, request.formula
    if options.precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(map(repr, PRECISIONS))}, but is {options.precision!r}")
    if not isinstance(options.batch_invariant, bool | np.bool_):
        raise TypeError(f"batch_invariant must be True or False, but is {options.batch_invariant!r}")
    multiplied = request.with_role(inputs, Role.A, Role.B)
    operands = request.with_role(list(zip(request.names, inputs, strict=True)), Role.EPILOGUE)
    batch, m, n, k, shape = _product_shape(multiplied, request.names)
    groups = None
    if lookups := request.with_role(inputs, *LOOKUPS):
        _require_groupable(request)
        batch, m, shape = grouped_shape(multiplied, lookups, request.names)
        groups = Groups(cut_k=len(shape) == 3, total=batch[0])
    for name, operand in operands:
        if isinstance(operand, PackedView):
            raise TypeError(f"{name}: a tw.Packed can only be multiplied; pass its .dequantize()")
        if not _broadcasts(operand.shape, (*batch, m, n) if groups else shape):
            advice = f"; one for each group has shape ({batch[0]}, 1, {n}) or ({batch[0]}, 1, 1)" if groups else ""
            raise ValueError(
                f"{name} has shape {operand.shape}, which does not broadcast to the result's {shape}{advice}"
            )
    for name, view in (*operands, *(("out", out) for out in outs or ())):
        as_dtype(view.dtype.numpy, name)  # It refuses the formats that can only be multiplied.
    axes = reduced_axes(formula, shape, len(batch))
    if outs is not None:
        _check_outs(outs, result_shapes(formula, shape))

    is_quantised = any(isinstance(each, QuantisedView) for each in multiplied)
    input_types = _beside_packed(multiplied, request) if is_quantised else [each.dtype for each in multiplied]
    operand_types = [each.dtype for _, each in operands]
    promoted = _promote(input_types, request.names)
    acc = _accumulator(input_types, promoted, options.acc_dtype)
    dtypes = result_types(request, _usual_result(multiplied, promoted), acc, operand_types, outs, integer)
    require_indices_fit(formula, shape, axes, dtypes)
    epilogue = Epilogue.typed(formula.with_blas_rules(acc, operand_types, k), acc, operand_types, dtypes)
    if options.precision in QUANTISING_PRECISIONS:
        if not is_quantised:
            raise ValueError(
                f"precision: {options.precision!r} is for a product with a tw.Packed that is quantised; see tw.quantize"
            )
        precision = options.precision
    else:
        precision = options.precision if {acc, *input_types} == {F32} and not is_quantised else "full"
    vectors = len(multiplied[0].shape) == 1, len(multiplied[1].shape) == 1
    reads_a_and_b = options.reads_a_and_b and not (0 in shape and formula.reductions)
    k = k if reads_a_and_b else 0
    return Resolved(batch, m, n, k, shape, axes, vectors, acc, dtypes, epilogue, precision, groups)


def _require_groupable(request: Request) -> None:
    if request.formula.reductions:
        raise TypeError("epilogue: a grouped product cannot reduce; return the whole result, and reduce that")
    if request.options.batch_invariant:
        raise ValueError("batch_invariant: a grouped product chooses its kernel by M, so it cannot promise that")


def _broadcasts(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], wanted[::-1], strict=False)
    return len(shape) <= len(wanted) and all(extent in (1, whole) for extent, whole in pairs)


def fit_to_device(
    resolved: Resolved, request: Request, inputs: Sequence[Strided], outs: Sequence[Strided] | None, device: Device
) -> Resolved:
    """Refuses the types that the device lacks. Where it has no 64-bit arithmetic, the epilogue runs in 32."""
    target = device.target
    if target.has_f64 and target.has_i64:
        return resolved
    if not target.has_i64 and request.formula.reductions:
        resolved = resolve(request, inputs, outs, I32)
    epilogue = resolved.epilogue
    used = [(name, view.dtype) for name, view in zip(request.names, inputs, strict=True)]
    used += [("the result", dtype) for dtype in resolved.dtypes]
    used += [("epilogue: a cast", dtype) for dtype in epilogue.formula.leaves("cast").values()]
    for name, dtype in [*used, ("acc_dtype", resolved.acc)]:
        if dtype.size == 8 and not (target.has_f64 if dtype.is_float else target.has_i64):
            narrower = "f32" if dtype.is_float else "i32"
            raise MissingTypeError(f"{name} is {dtype}, which {device.name} does not have; use {narrower}, or the CPU")
    for name, dtype in request.with_role(used[: len(inputs)], Role.EPILOGUE):
        if dtype is U32 and not target.has_i64:
            raise MissingTypeError(f"{name} is u32, but epilogues on {device.name} compute in i32; use i32 or f32")
    real, integer = epilogue.real if target.has_f64 else F32, epilogue.integer if target.has_i64 else I32
    return resolved._replace(epilogue=epilogue.retyped(real, integer))


def require_scalars_fit(epilogue: Epilogue, scalars: Sequence[Scalar]) -> None:
    for number, dtype in epilogue.scalars.items():
        if dtype.is_integer and not dtype.limits[0] <= scalars[number] <= dtype.limits[1]:
            name, value = epilogue.formula.scalar_name(number), scalars[number]
            advice = "; subtract in an epilogue instead" if dtype is U64 and value < 0 else ""
            raise ValueError(f"{name}: the integer {value} does not fit in {dtype.bits} bits, as {dtype}{advice}")


def require_affordable(resolved: Resolved, request: Request, device: Device) -> None:
    # However short a side is, a tile's worth of it is worked on.
    sides = [max(side, _SMALLEST_TILE) for side in (resolved.m, resolved.n, resolved.k)]
    matrices = prod(resolved.batch)
    if resolved.groups:
        axis = 2 if resolved.groups.cut_k else 0
        sides[axis], matrices = sides[axis] + (matrices - 1) * _SMALLEST_TILE, 1
    work = matrices * prod(sides) * request.roles.count(Role.B) * (0 not in resolved.shape)
    if device.max_multiply_adds and work > device.max_multiply_adds:
        shape = "×".join(map(str, (*resolved.batch, resolved.m, resolved.n, resolved.k)))
        raise ValueError(
            f"{shape} is too large for {device.name}, which takes about {device.max_multiply_adds:,} multiply-adds; "
            "sizes are run-time arguments, so a smaller product with the same schedule runs the same kernel"
        )


def _product_shape(
    multiplied: Sequence[Strided], names: Sequence[str]
) -> tuple[tuple[int, ...], int, int, int, tuple[int, ...]]:
    for name, view in zip(names, multiplied, strict=False):
        if not view.shape:
            raise ValueError(f"{name} is a scalar, with shape (); it needs at least one axis")
    a, b = multiplied[0].shape, multiplied[1].shape
    if multiplied[-1].shape != b:
        raise ValueError(f"gate has shape {b} and up has {multiplied[-1].shape}; they must be the same")
    shapes = f"a has shape {a} and {names[1]} has {b}"
    rows, columns = a[-2:-1], b[1:][-1:]
    if a[-1] != b[-2:][0]:
        raise ValueError(f"{shapes}: K is {a[-1]} in one and {b[-2:][0]} in the other")
    # numpy.broadcast_shapes would give the same error for a batch that is merely too large.
    pairs = list(zip_longest(a[:-2][::-1], b[:-2][::-1], fillvalue=1))[::-1]
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise ValueError(f"{shapes}: the batch axes {a[:-2]} and {b[:-2]} do not broadcast")
    batch = tuple(right if left == 1 else left for left, right in pairs)
    return batch, (*rows, 1)[0], (*columns, 1)[0], a[-1], batch + rows + columns


def _check_outs(outs: Sequence[Strided], shapes: Sequence[tuple[int, ...]]) -> None:
    if len(outs) != len(shapes):
        raise ValueError(f"out: there are {len(shapes)} results, but {len(outs)} arrays to hold them")
    for out, shape in zip(outs, shapes, strict=True):
        if out.shape != shape:
            raise ValueError(f"out has shape {out.shape}, but the result's is {shape}")
        if not out.writable:
            raise ValueError("out is read-only")
        reach = 0
        for stride, extent in sorted((abs(stride), extent) for stride, extent in zip(out.strides, shape, strict=True)):
            if extent > 1 and stride <= reach and 0 not in shape:
                raise ValueError(f"out has strides {out.strides} for shape {shape}, so its elements may overlap")
            reach += stride * (extent - 1)


def _beside_packed(multiplied: Sequence[Strided], request: Request) -> list[DType]:
    """The types that decide the result's. Packed weights take that of the other operand."""
    arrays = {name: x.dtype for name, x in zip(request.names, multiplied, strict=False) if type(x) is not QuantisedView}
    for name, dtype in arrays.items():
        if dtype not in (F32, F16, BF16):
            raise TypeError(f"{name} is {dtype}, but a tw.Packed multiplies only f32, f16 and bf16; convert it")
    if (wanted := request.options.acc_dtype) is not None and as_dtype(wanted, "acc_dtype") is not F32:
        raise TypeError(f"acc_dtype: products with a tw.Packed are accumulated in f32, but it is {wanted!r}")
    return list(arrays.values()) or [F32]


def _usual_result(multiplied: Sequence[Strided], promoted: DType) -> DType:
    """Floats that meet a tw.Packed keep their type, whatever its own is."""
    arrays = {each.dtype for each in multiplied if not isinstance(each, PackedView)}
    has_packed = any(isinstance(each, PackedView) for each in multiplied)
    return arrays.pop() if has_packed and len(arrays) == 1 and arrays <= {F64, F32, F16, BF16} else promoted


def _promote(dtypes: Sequence[DType], names: Sequence[str]) -> DType:
    """NumPy's promoted type; but 8-bit integers give i32, fp8 counts as f32, and bf16 with f16 gives f32."""
    if BOOL in dtypes:
        raise TypeError(f"{names[dtypes.index(BOOL)]}: bool cannot be multiplied; convert it to int8 or a float")
    if all(dtype.is_integer and dtype.size == 1 for dtype in dtypes):
        return I32
    stand_ins = [F16 if dtype is BF16 else F32 if dtype.is_float and dtype.size == 1 else dtype for dtype in dtypes]
    promoted = as_dtype(np.result_type(*(dtype.numpy for dtype in stand_ins)), "a and b")
    return promoted if promoted is not F16 or BF16 not in dtypes else F32 if F16 in dtypes else BF16


def _accumulator(dtypes: Sequence[DType], promoted: DType, wanted: Any) -> DType:
    widest = max(dtype.size for dtype in dtypes)
    if promoted.is_float:
        allowed = [F64] if promoted is F64 else [F32, F64, F16]
    else:
        integers = [I32, I64] if widest == 1 else [U64 if promoted in (U32, U64) else I64]
        if widest in (2, 4):
            integers.append(I32)
        allowed = [*integers, F32, F64]
    if wanted is None:
        return allowed[0]
    if (acc := as_dtype(wanted, "acc_dtype")) not in allowed:
        multiplied, choices = " and ".join(map(str, dtypes)), ", ".join(map(str, allowed))
        raise TypeError(f"acc_dtype: products of {multiplied} cannot be accumulated in {acc}; use one of {choices}")
    return acc


def result_types(
    request: Request,
    promoted: DType,
    acc: DType,
    arrays: Sequence[DType],
    outs: Sequence[Strided] | None,
    integer: DType,
) -> tuple[DType, ...]:
    formula, wanted = request.formula, request.options.out_dtype
    if isinstance(wanted, tuple) and len(wanted) != len(formula.results):
        raise ValueError(f"out_dtype: there are {len(formula.results)} results, but {len(wanted)} types")
    kinds, dtypes = formula.kinds(acc, arrays), []
    for place, result in enumerate(formula.results):
        own = wanted[place] if isinstance(wanted, tuple) else wanted
        claims = {"the epilogue's cast": formula.final_cast(result), "out": outs[place].dtype if outs else None}
        reduction = formula.reduction(result)
        # One out_dtype for several results is for those that are no indices, and have no cast of their own.
        has_own_type = formula.final_cast(result) or (reduction and reduction.is_index)
        if own is not None and not (has_own_type and formula.returns_tuple and own is wanted):
            claims["out_dtype"] = as_dtype(own, "out_dtype")
        stated = {source: dtype for source, dtype in claims.items() if dtype is not None}
        if len(set(stated.values())) > 1:
            raise TypeError(" but ".join(f"{source} is {dtype}" for source, dtype in stated.items()))
        default = BOOL if kinds[result] == "bool" else promoted
        if kinds[result] == "float" and promoted.is_integer and formula.has_epilogue:
            default = F64 if acc.size == 8 else F32
        if kinds[result] == "int" and reduction and (reduction.is_index or reduction.op == "sum" or promoted.is_float):
            default = U64 if acc is U64 and not reduction.is_index else integer
        dtypes.append(next(iter(stated.values()), default))
    return tuple(dtypes)
