"""32-bit results, from the layout of a warp's accumulators into whole cache lines.

As they lie, a store would write one sector to each of eight lines. After threads trade them, it fills four lines,
which leave an SM sooner.
"""

from __future__ import annotations

from itertools import chain, product
from typing import TYPE_CHECKING

from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.shuffle import transpose_between_threads
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import join
from tilewright.gemm.operand import OperandType

if TYPE_CHECKING:
    from tilewright.schedules.hopper.tiling import Arithmetic, Tiling

LINE, _VECTOR = 32, 4
"""In results."""
_NARROWEST_TILE = 128
_TRADING_LANES = 1, 4
"""The distances to the threads that hold the next two columns, and the next row."""
_THREADS = Digit(COLUMNS, 2, 8), Digit(COLUMNS, 2, 4), Digit(COLUMNS, 2, 16), Digit(ROWS, 4, 2)


def stores_lines(output: OperandType, tiling: Tiling, arithmetic: Arithmetic) -> bool:
    """Narrow tiles gain nothing by it, and kernels that promote have lost up to a tenth."""
    has_vectors = output.dtype.size == 4 and output.contiguous_axis == COLUMNS and output.vector == _VECTOR
    return has_vectors and tiling.tile_n >= _NARROWEST_TILE and tiling.cluster_k == 1 and not arithmetic.promotes


def as_lines(w: KernelWriter, chunk: Tile) -> Tile:
    """Four threads have a pair in each quarter of two lines. Each gets one quarter of them all."""
    columns, vectors = chunk.layout.shape[COLUMNS], {}
    for row, line in product((0, 8), range(0, columns, LINE)):
        evens, odds = ([chunk.read(row, line + quarter + odd) for quarter in range(0, LINE, 8)] for odd in (0, 1))
        pairs = zip(*(transpose_between_threads(w, each, _TRADING_LANES) for each in (evens, odds)), strict=True)
        results = list(chain(*pairs))
        vectors[row, line], vectors[row + 1, line] = join(results[:_VECTOR]), join(results[_VECTOR:])
    layout = Layout(_THREADS, (Digit(ROWS, 2, 1), Digit(ROWS, 2, 8), Digit(COLUMNS, columns // LINE, LINE)), _VECTOR)
    return Tile(layout, tuple(vectors[offset] for offset in layout.offsets))
