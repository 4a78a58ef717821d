"""`@` on a user's tiles and views."""

from collections.abc import Callable
from math import gcd

from tilewright.api.user_kernels.arguments import MAX_VECTOR_BYTES
from tilewright.api.user_kernels.distribution import Placed, Product, Shape
from tilewright.api.user_kernels.staging import stage
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.views import View
from tilewright.compiler.ir.types import BOOL, F32, I32
from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer import tiles as inner
from tilewright.compiler.writer.draft import Replay
from tilewright.compiler.writer.product import multiply_tiles, multiply_views
from tilewright.errors import KernelError


def multiply(a: Tile | View, b: Tile | View) -> Tile:
    """Of two of a thread's tiles, a thread's tile. Of views and a block's tiles, a block's."""
    if not isinstance(b, Tile | View):
        raise TypeError(f"@ takes tiles and views, but got {b!r}")
    if a._scopes is not b._scopes:
        raise KernelError("@: its operands belong to different writers")
    product = _product(a, b)
    if isinstance(a, Tile) and isinstance(b, Tile) and not (a._is_blocks or b._is_blocks):
        left, right = a._read("@"), b._read("@")
        return Tile.product(a._scopes, product, False, lambda w, _, start: multiply_tiles(w, left(w), right(w), start))
    in_memory = _in_memory(a, b)

    def add_to(w: Replay, placed: Placed, start: inner.Tile) -> inner.Tile:
        (left, right), grid = in_memory(w), tile._distribution.warp_grid(w, product)
        if grid and grid.layout == placed.whole:
            return grid.multiply(w, left, right, product.depth, start)
        row, column = placed.origin()
        return multiply_views(w, left.at(row, 0), right.at(0, column), product.depth, start)

    tile = Tile.product(a._scopes, product, True, add_to)
    return tile


def _product(a: Tile | View, b: Tile | View) -> Product:
    dtype, a_shape, b_shape = a._dtype, _shape(a), _shape(b)
    if dtype is not b._dtype or dtype is BOOL:
        raise TypeError(f"@ takes numbers of one type, but got {dtype} and {b._dtype}; convert them with w.cast")
    if a_shape[COLUMNS] != b_shape[ROWS]:
        raise ValueError(
            f"@: a has shape {a_shape}, so b must have {a_shape[COLUMNS]} rows, but its shape is {b_shape}"
        )
    acc = dtype if dtype.size >= 4 else F32 if dtype.is_float else I32
    return Product((a_shape[ROWS], b_shape[COLUMNS]), a_shape[COLUMNS], dtype, acc)


def _shape(operand: Tile | View) -> Shape:
    operand._scopes.check_open(operand._scope, "@")
    if isinstance(operand, Tile):
        return operand.shape
    rows, columns = (axis.extent for axis in operand._axes)
    if not (isinstance(rows, int) and isinstance(columns, int)):
        raise TypeError(
            f"@ needs a view whose shape is Python integers; load tiles from {operand!r}, and multiply those"
        )
    return rows, columns


def _in_memory(*operands: Tile | View) -> Callable[[Replay], list[inner.View]]:
    """Every thread needs elements that others hold, so a block's tiles pass through shared memory."""
    tiles = [each for each in operands if isinstance(each, Tile)]
    for each in tiles:
        if not each._is_blocks:
            raise TypeError(f"@ takes two of a thread's tiles, or else views and a block's tiles, but got {each!r}")
    originals = [each if each._transpose is None else each._transpose for each in tiles]
    sources = [each._staged(gcd(each.shape[COLUMNS], MAX_VECTOR_BYTES // each._dtype.size)) for each in originals]

    def views(w: Replay) -> list[inner.View]:
        stages = iter(stage(w, [source(w) for source in sources]) if sources else ())

        def view_of(operand: Tile | View) -> inner.View:
            if isinstance(operand, View):
                return operand._whole(w)
            return next(stages) if operand._transpose is None else next(stages).transposed

        return [view_of(each) for each in operands]

    return views
