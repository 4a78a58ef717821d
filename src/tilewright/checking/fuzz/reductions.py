"""Puts indices and reductions round a drawn epilogue. They have their own streams, so other cases stay as they were."""

import ast
from math import prod
from typing import NamedTuple

from tilewright.checking.fuzz.case import Arithmetic
from tilewright.checking.fuzz.rng import Rng
from tilewright.compiler.ir.types import BOOL, F32, I32, I64, U32, DType
from tilewright.compiler.target import Target
from tilewright.gemm.epilogue.expression import PRODUCT
from tilewright.gemm.epilogue.reductions import MAX_K, REDUCTIONS, Along, AxisArgument

Shape = tuple[int, ...]

_WEIGHTS = {"sum": 5, "max": 2, "min": 1, "logsumexp": 3, "argmax": 2, "argmin": 2, "topk": 5}
_WITH_COLUMNS = ("{} + column_index(acc) % 5", "where(column_index(acc) % 7 == 3, {}, 0)")
_WITH_ROWS = ("{} + row_index(acc) % 3", "where(column_index(acc) <= row_index(acc), {}, 0)")


class _Item(NamedTuple):
    """Of the tuple that an epilogue returns. A top-k is two results."""

    text: str
    dtypes: tuple[DType, ...]
    shape: Shape


def with_reductions(
    rng: Rng, arithmetic: Arithmetic, shape: Shape, batch_rank: int, target: Target, may_reduce: bool
) -> tuple[Arithmetic, list[Shape]]:
    """And the shape of each result. `shape` is the product's."""
    reduces, counts = rng.chance(0.3) and may_reduce, rng.chance(0.12) and bool(shape)
    if not (reduces or counts):
        return arithmetic, [shape] * len(arithmetic.results)
    root = ast.parse(arithmetic.epilogue or PRODUCT, mode="eval").body
    texts = map(ast.unparse, root.elts if isinstance(root, ast.Tuple) else [root])
    items = [_Item(text, (dtype,), shape) for text, dtype in zip(texts, arithmetic.results, strict=True)]
    if counts:
        form = rng.pick(_WITH_COLUMNS + _WITH_ROWS * 2 * (len(shape) > 1))
        items[0] = items[0]._replace(text=form.format(f"({items[0].text})"))
    if reduces:
        kept = items[: int(rng.chance(0.3) or arithmetic.in_place)]
        reduced = [*items[len(kept) :], rng.pick(items)][: max(len(items) - len(kept) + rng.chance(0.4), 1)]
        usual, items = _draw_axis(rng, len(shape), batch_rank), kept
        for number, item in enumerate(reduced):
            own = rng.fork(number)
            axis = usual if own.chance(0.7) else _draw_axis(own, len(shape), batch_rank)
            items.append(_reduced(own, item, axis, target))
    epilogue, dtypes = ", ".join(item.text for item in items), tuple(x for item in items for x in item.dtypes)
    shapes = [item.shape for item in items for _ in item.dtypes]
    return arithmetic._replace(epilogue=epilogue, results=dtypes, reduces=reduces), shapes


def _draw_axis(rng: Rng, rank: int, batch_rank: int) -> AxisArgument:
    sides = range(batch_rank, rank)
    weights: dict[AxisArgument, int] = {None: 2}
    for side in sides:
        weights |= {side: 2, side - rank: 3, (*range(batch_rank), side): 1}
    return rng.weighted(weights | {tuple(sides): 1} if sides else weights)


def _reduced(rng: Rng, item: _Item, axis: AxisArgument, target: Target) -> _Item:
    name, k = rng.weighted(_WEIGHTS), rng.pick([1, 2, 3, 5, 10, MAX_K])
    axes = Along(axis).axes(item.shape, "sum")
    length = prod(item.shape[each] for each in axes)
    if not (length or REDUCTIONS[name].has_identity):
        name = "sum"
    elif name == "topk" and not isinstance(axis, int):
        name = "argmax"
    index = rng.weighted({I64 if target.has_i64 else I32: 6, U32: 1, F32: 1} | {I32: 4})
    result = REDUCTIONS[name].result
    value = F32 if item.dtypes[0] is BOOL and result != "element" else item.dtypes[0]
    if name != "topk":
        along = Along(axis, keepdims=rng.chance(0.25))
        text = f"{name}({item.text}, {axis}{', keepdims=True' * along.keepdims})"
        return _Item(text, (index if result == "index" else value,), along.result_shape(item.shape, axes))
    along = Along(axis, k=min(k, length), largest=rng.chance(0.6))
    part, dtypes = rng.weighted({("", (value, index)): 4, (".values", (value,)): 1, (".indices", (index,)): 1})
    return _Item(f"topk({item.text}, {along}){part}", dtypes, along.result_shape(item.shape, axes))
