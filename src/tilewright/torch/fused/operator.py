"""Defines `torch.ops.tilewright.fused`: a product, perhaps gated, with an epilogue that is given as text.

`formula` is `encode` of a `Formula`. Its product 0 is `a @ b`, and its product 1 is `a @ up`. Its arrays are the
`operands`, and its numbers the `scalars`. `dtypes` has each result's type, or is empty for those of `tw.matmul`.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tilewright.api.arrays.torch_kind import torch_dtype
from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.api.reduction_rules import reduced_axes, result_shapes
from tilewright.api.request import Options, Request
from tilewright.api.rules import result_types
from tilewright.compiler.ir.types import DTYPES, I64, as_dtype
from tilewright.gemm.epilogue.encoding import decode
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.torch import rules
from tilewright.torch.kernels import precision_for
from tilewright.torch.operators import define, register_autocast

decoded = lru_cache(1024)(decode)
_BY_NUMBER = {torch.ops.prim.dtype(torch.empty(0, dtype=torch_dtype(each))): torch_dtype(each) for each in DTYPES}
"""PyTorch 2.11 hands an operator a list of types as their numbers."""


def kernel(
    a: Tensor,
    b: Tensor,
    up: Tensor | None,
    operands: Sequence[Tensor],
    formula: str,
    scalars: Sequence[Scalar],
    dtypes: Sequence[Any],
) -> list[Tensor]:
    is_gated, precision, scalars, dtypes = up is not None, precision_for(a), tuple(scalars), tuple(dtypes)
    inputs = (a, b, up, *operands) if is_gated else (a, b, *operands)
    key = formula, dtypes, len(scalars), is_gated, precision
    if (results := PLANS.run(key, inputs, scalars, None, is_gated)) is None:
        checked_shape(a, b, up, operands, formula, scalars, dtypes)
        options = Options(
            result_dtypes(a, operands, formula, dtypes),
            precision=precision,
            formula=decoded(formula),
            is_gated=is_gated,
        )
        names = (*(("a", "gate", "up") if is_gated else ("a", "b")), *rules.operand_names(operands))
        results = Call(Request(options, inputs, names, scalars), None).run(key)
    return list(results)


def checked_shape(
    a: Tensor,
    b: Tensor,
    up: Tensor | None,
    operands: Sequence[Tensor],
    text: str,
    scalars: Sequence[Scalar],
    dtypes: Sequence[Any],
) -> tuple[int, ...]:
    """That of the product."""
    formula, shape = decoded(text), rules.fused_shape(a, b, up, operands)
    given = {"product": 1 if up is None else 2, "array": len(operands), "scalar": len(scalars)}
    for op, _, detail in formula.nodes:
        if op in given and (number := detail[0] if op == "scalar" else detail) >= given[op]:
            raise ValueError(f"formula: it reads {op} {number}, but the call has only {given[op]}")
    if dtypes and len(dtypes) != len(formula.results):
        raise ValueError(f"dtypes: there are {len(formula.results)} results, but {len(dtypes)} types")
    reduced_axes(formula, shape, rules.batch_rank(a, b))
    return shape


def result_dtypes(a: Tensor, operands: Sequence[Tensor], formula: str, dtypes: Sequence[Any]) -> tuple[Any, ...]:
    return _result_dtypes(a.dtype, tuple([each.dtype for each in operands]), formula, tuple(dtypes))


@lru_cache(1024)
def _result_dtypes(usual: Any, operands: tuple[Any, ...], formula: str, stated: tuple[Any, ...]) -> tuple[Any, ...]:
    stated = tuple(_BY_NUMBER.get(each, each) for each in stated)
    request = Request(Options(stated or None, formula=decoded(formula)), (), ())
    arrays = [as_dtype(dtype, name) for name, dtype in zip(rules.operand_names(operands), operands, strict=True)]
    acc = as_dtype(rules.accumulator_dtype(usual), "a")
    return tuple(map(torch_dtype, result_types(request, as_dtype(usual, "a"), acc, arrays, None, I64)))


def _fake(a: Tensor, b: Tensor, up: Tensor | None, operands: list[Tensor], formula: str, *others: Any) -> list[Tensor]:
    shapes = result_shapes(decoded(formula), checked_shape(a, b, up, operands, formula, *others))
    dtypes = result_dtypes(a, operands, formula, others[-1])
    return [a.new_empty(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]


def _flops(a: Tensor, b: Tensor, up: Tensor | None, *_: Any, out_val: Any) -> Any:
    return (2 if up is None else 4) * prod(rules.matmul_shape(a, b)) * a.shape[-1]


FUSED = define(
    "fused",
    "(Tensor a, Tensor b, Tensor? up, Tensor[] operands, str formula, Scalar[] scalars, ScalarType[] dtypes) "
    "-> Tensor[]",
    kernel,
    _fake,
)
register_flop_formula(FUSED.overloadpacket, get_raw=True)(_flops)
register_autocast(FUSED)
