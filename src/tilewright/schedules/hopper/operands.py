"""The epilogue's operands, from global memory into the layout of a warp's accumulators.

A thread's accumulators lie in pairs. Loading a 16-bit matrix in pairs takes L1 a pass for each 16 bytes, which it
cannot spare while wgmmas read shared memory. So threads load whole vectors, and then trade their pairs by shuffles.
"""

from tilewright.compiler.ir.types import U16
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.isa.hopper import WARP_LANES, WARP_ROWS
from tilewright.compiler.layout import COLUMNS, ROWS, Layout
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.writer.convert import pack_words
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.shuffle import transpose_between_threads
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Value, join

_LINE_BYTES = 128
_VECTOR, _QUAD = 8, 4
"""The 16-bit elements in a vector, and the threads that share a row."""


def prefetch(view: View, row: Value, column: Value, strips: range, width: int, lane: Value) -> None:
    """A warp's part of a tile: of a row into L1, and of a matrix into L2."""
    line = _LINE_BYTES // view.buffer.dtype.size
    if view.is_contiguous(COLUMNS) and view.is_broadcast(ROWS):
        view.prefetch(0, column + lane * ceil_div(width, WARP_LANES), into_l1=True)
    elif view.is_contiguous(COLUMNS):
        lines = view.at(row + lane % WARP_ROWS, column + lane // WARP_ROWS * line)
        for down in strips:
            for across in range(0, width, line * WARP_LANES // WARP_ROWS):
                lines.prefetch(down, across)


def registers(view: View, columns: int) -> int:
    """How many `fetch` fills."""
    size = view.buffer.dtype.size
    in_pairs = view.is_contiguous(COLUMNS) and view.vector > 1 and size <= 2
    per_row = 1 if view.is_broadcast(COLUMNS) else columns // 8 * (1 if in_pairs else 2)
    return per_row * (1 if view.is_broadcast(ROWS) else 2) * max(1, size // 4)


def fetch(view: View, columns: int, lane: Value) -> Tile:
    """Starts the loads for a warp's chunk. The view starts at this thread's first accumulator."""
    pairs = isa.warp_accumulator_layout(columns)
    is_matrix_of_vectors = view.is_contiguous(COLUMNS) and not view.is_broadcast(ROWS) and view.vector == _VECTOR
    if not is_matrix_of_vectors or columns % (_QUAD * _VECTOR):
        return view.load(pairs)
    vectors = Layout.spread((WARP_ROWS, columns), (WARP_LANES // _QUAD, _QUAD), _VECTOR)
    return view.at(*vectors.origin_from(pairs, lane)).load(vectors)


def as_accumulators(w: KernelWriter, fetched: Tile) -> Tile:
    """What `fetch` gave, in their layout."""
    if fetched.layout.run != _VECTOR:
        return fetched
    dtype, pairs = fetched.registers[0].dtype, {}
    for row, column, vector in fetched.items():
        words = w.let("words", pack_words(vector))
        for number, word in enumerate(transpose_between_threads(w, [words[at] for at in range(_QUAD)], (1, 2))):
            pairs[row, column + number * _VECTOR] = join([word.cast(U16), (word >> 16).cast(U16)]).bitcast(dtype)
    layout = isa.warp_accumulator_layout(fetched.layout.shape[COLUMNS])
    return Tile(layout, tuple(pairs[offset] for offset in layout.offsets))
