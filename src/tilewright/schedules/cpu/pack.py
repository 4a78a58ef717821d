"""Copies a block into scratch, as the words that are multiplied. This is where strides, types and edges end."""

from collections.abc import Callable

from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.writer.tiles import View, transpose
from tilewright.compiler.writer.values import Value, select
from tilewright.schedules.cpu.arithmetic import Words

_MASKED_BYTES = 4
"""AVX2 has no masked loads of narrower elements."""


def pack(
    source: Words, target: Callable[[Value, Value], View], shape: tuple[Value, Value], lanes: int, width: int
) -> None:
    """Fills `shape`, rounded up to whole vectors, with zeros past the source's edges.

    `target(row, column)` is where a word goes; it is contiguous across each run of `width` columns.
    """
    view, inner = source.view, source.inside(ROWS, COLUMNS)
    w, (rows, columns) = view.w, shape
    transposing = view.is_contiguous(ROWS) and not view.is_contiguous(COLUMNS)
    steps = (lanes, lanes) if transposing else (1, width if view.is_contiguous(COLUMNS) else lanes)
    inner_rows, inner_columns = (
        w.let(name, source.whole_words(axis, shape[axis]) // steps[axis] * steps[axis])
        for axis, name in ((ROWS, "inner_rows"), (COLUMNS, "inner_columns"))
    )

    if transposing:
        with w.loop("pack_column", 0, inner_columns, lanes) as column, w.loop("pack_row", 0, inner_rows, lanes) as row:
            here, there = inner.at(row, column).transposed, target(row, column)
            for line, vector in enumerate(transpose(w, [here.read(line, 0, lanes) for line in range(lanes)])):
                there.write(line, 0, vector)
    else:
        step = steps[COLUMNS]
        with w.loop("pack_row", 0, inner_rows) as row, w.loop("pack_column", 0, inner_columns, step) as column:
            here, there = inner.at(row, column), target(row, column)
            for offset in range(0, step, lanes):
                there.write(0, offset, here.read(0, offset, lanes))

    if transposing and view.buffer.dtype.size >= _MASKED_BYTES:
        # A matrix with few rows or columns is all edge.
        with (
            w.loop("edge_column", 0, columns, lanes) as column,
            w.loop("edge_row", select(column < inner_columns, inner_rows, 0), rows, lanes) as row,
        ):
            here, there = source.at(row, column).transposed, target(row, column)
            for line, vector in enumerate(transpose(w, [here.read(line, 0, lanes) for line in range(lanes)])):
                with w.when(row + line < rows):
                    there.write(line, 0, vector)
        return

    first_row = select(inner_columns < columns, 0, inner_rows)
    with (
        w.loop("edge_row", first_row, rows) as row,
        w.loop("edge_column", select(row < inner_rows, inner_columns, 0), columns, lanes) as column,
    ):
        target(row, column).write(0, 0, source.read(row, column, lanes))
