"""Operators and the epilogue's functions, on a written kernel's values and tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.api.user_kernels.arguments import check_vector, require_arithmetic
from tilewright.api.user_kernels.products import multiply
from tilewright.api.user_kernels.reductions import reduce
from tilewright.api.user_kernels.scopes import Scopes, spread
from tilewright.api.user_kernels.tiles import Lowering, Tile
from tilewright.api.user_kernels.values import Elementwise, Operand, common_dtype
from tilewright.compiler.emulator.overflow import MAY_OVERFLOW
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import type_mismatch
from tilewright.compiler.ir.types import BOOL, F64, DType, Type
from tilewright.compiler.writer import values as inner
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import REDUCTIONS


class Functions:
    """What `+`, `@`, `tw.exp` and `tw.sum` call, in place of an epilogue's tracer."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self.signed_operations: list[tuple[ir.Op, ir.Line]] = []
        """The user's own that may overflow. Those inside a conversion are the library's, and may wrap."""

    def record(self, name: str, args: Sequence[Operand], detail: Any = None) -> Elementwise:
        if name in REDUCTIONS:
            tile = _tile(args[0], name.removesuffix("_indices"), advice="; to reduce over threads, use w.reduce")
            return reduce(name, tile, detail)
        if name == "cast":
            return self.cast(args[0], detail)
        if name == "where":
            return self.where(*args)
        operation, dtype, label = OPERATIONS[name], common_dtype(*args), "**" if name in ("pow", "float") else name
        require_arithmetic(label, dtype)
        if dtype is BOOL or (operation.result == "real" and not dtype.is_float):
            raise TypeError(f"{label} does not take {dtype}; convert it with w.cast(x, 'f32')")
        lower = operation.lower or (lambda _, *values: inner.apply(name, *values))
        result = BOOL if operation.result == "comparison" else dtype
        return self.compute(label, lower, args, [dtype] * len(args), result)

    def cast(self, value: Operand, new: DType) -> Elementwise:
        old = common_dtype(value)
        if old.size == 8 and new.is_narrow_float:
            self._scopes.dtypes.add(F64)
        return self.compute("cast", lambda w, x: convert(w, w.let("original", x), new), [value], [old], new)

    multiply = staticmethod(multiply)

    def index(self, value: Operand, axis: int) -> Tile:
        return _tile(value, "row_index" if axis == -2 else "column_index")._indices(axis % 2)

    def compute(
        self, label: str, lower: Lowering, operands: Sequence[Operand], dtypes: Sequence[DType], result: DType
    ) -> Elementwise:
        """For what each target does in its own way."""
        scopes = self._scopes
        name = f"{label}_result" if label.isidentifier() else "value"
        if (tile := _first_tile(operands)) is not None:
            return tile._map(label, name, lower, operands, dtypes, result)
        values = spread([scopes.lower(x, label, dtype) for x, dtype in zip(operands, dtypes, strict=True)], label)
        check_vector(type_ := Type(result, values[0].lanes), label)
        return scopes.here(scopes.writer.later_value(name, type_, lambda w: lower(w, *(w.let("x", x) for x in values))))

    def where(self, condition: Operand, x: Operand, y: Operand) -> Elementwise:
        scopes = self._scopes
        if _first_tile((condition, x, y)) is not None:
            dtype = common_dtype(x, y)
            return self.compute(
                "where", lambda _, *args: inner.select(*args), (condition, x, y), (BOOL, dtype, dtype), dtype
            )
        chooser = scopes.lower(condition, "condition", BOOL)
        return scopes.result(inner.select(chooser, *scopes.alike((x, y), "where", chooser.lanes)), condition, x, y)

    def apply(self, symbol: str, name: str, *operands: Operand) -> Elementwise:
        """One of the IR's operations."""
        scopes = self._scopes
        if _first_tile(operands) is None:
            values = scopes.alike(operands, symbol)
            return scopes.result(self._watched(scopes.writer, _checked(symbol, name, values), values), *operands)
        dtype = common_dtype(*operands)
        element = inner.Value(ir.Var(Type(dtype), "element"))
        stand_ins = [element if isinstance(x, Elementwise) else scopes.scalar(x, symbol, dtype) for x in operands]

        def lower(w: KernelWriter, *values: inner.Value) -> inner.Value:
            return self._watched(w, inner.apply(name, *values), values)

        return self.compute(symbol, lower, operands, [dtype] * len(operands), _checked(symbol, name, stand_ins).dtype)

    def _watched(self, w: KernelWriter, result: inner.Value, args: Sequence[inner.Value]) -> inner.Value:
        op = result.expr
        if result.dtype.kind == "int" and isinstance(op, ir.Op) and op.name in MAY_OVERFLOW and result not in args:
            self.signed_operations.append((op, w.line))
        return result


def _first_tile(operands: Sequence[Operand]) -> Tile | None:
    return next((each for each in operands if isinstance(each, Tile)), None)


def _tile(value: Operand, function: str, advice: str = "") -> Tile:
    if not isinstance(value, Tile):
        raise TypeError(f"tw.{function} takes a tile, but got {value!r}{advice}")
    return value


def _checked(symbol: str, name: str, values: Sequence[inner.Value]) -> inner.Value:
    dtype, last = values[0].dtype, values[-1].expr
    require_arithmetic(symbol, dtype)
    if name in ("div", "rem") and dtype.is_float != (symbol == "/"):
        raise TypeError(f"{symbol} does not take {dtype}: / is for floats, and // and % are for integers")
    result = inner.apply(name, *values)
    if type_mismatch(name, result.type, *(each.type for each in values)):
        raise TypeError(f"{symbol} does not take {dtype}")
    if dtype.is_integer and isinstance(last, ir.Const):
        if name in ("div", "rem") and last.value == 0:
            raise ZeroDivisionError(f"{symbol}: the divisor is 0")
        if name in ("shl", "shr") and not 0 <= last.value < dtype.bits:
            raise ValueError(f"{symbol}: {dtype} cannot be shifted by {last.value} bits")
    return result
