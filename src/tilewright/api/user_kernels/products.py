"""`@` on a user's tiles and views."""

from math import gcd

from tilewright.api.user_kernels.distribution import Placed, Product, Shape
from tilewright.api.user_kernels.tiles import Tile
from tilewright.api.user_kernels.values import MAX_VECTOR_BYTES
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
    a_view, b_view = _in_memory(a, b)

    def add_to(w: Replay, placed: Placed, start: inner.Tile) -> inner.Tile:
        left, right, grid = a_view._whole(w), b_view._whole(w), tile._distribution.warp_grid(w, product)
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


def _in_memory(*operands: Tile | View) -> list[View]:
    """Every thread needs elements that others hold, so a block's tiles pass through shared memory."""
    views = [each if isinstance(each, View) else _stage_for(each) for each in operands]
    if staged := [(view, each) for view, each in zip(views, operands, strict=True) if isinstance(each, Tile)]:
        w = operands[0]._scopes.writer
        w.barrier()
        for view, tile in staged:
            view.store(0, 0, tile)
        w.barrier()
    return views


def _stage_for(tile: Tile) -> View:
    """A vector of padding puts neighbouring rows in different banks."""
    if not tile._is_blocks:
        raise TypeError(f"@ takes two of a thread's tiles, or else views and a block's tiles, but got {tile!r}")
    rows, columns = tile.shape
    vector = gcd(columns, MAX_VECTOR_BYTES // tile._dtype.size)
    shared = tile._scopes.writer.shared("stage", tile._dtype, rows * (columns + vector), alignment=MAX_VECTOR_BYTES)
    return View.checked(tile._scopes, shared, tile.shape, (columns + vector, 1), 0, "none", vector)
