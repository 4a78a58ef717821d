"""Copies a block into scratch in the type of the sums. This is where strides, types and edges end."""

from collections.abc import Callable

from tilewright.layout import COLUMNS, ROWS
from tilewright.schedules.cpu.common import LINE_BYTES
from tilewright.writer.convert import convert
from tilewright.writer.tiles import View, transpose
from tilewright.writer.values import Value, minimum, select

_ROWS_AHEAD = 4


def pack(
    source: View,
    target: Callable[[Value, Value], View],
    shape: tuple[Value, Value],
    lanes: int,
    width: int,
    prefetch: bool,
) -> None:
    """Fills `shape`, rounded up to whole vectors, with zeros past the source's edges.

    `target(row, column)` is where an element goes; it is contiguous across each run of `width` columns.
    """
    w, (rows, columns) = source.w, shape
    inner = source.inside(ROWS, COLUMNS)
    transposing = source.is_contiguous(ROWS) and not source.is_contiguous(COLUMNS)
    steps = (lanes, lanes) if transposing else (1, width if source.is_contiguous(COLUMNS) else lanes)
    inner_rows, inner_columns = (
        w.let(name, (wanted if present is None else minimum(wanted, present)) // step * step)
        for name, wanted, present, step in zip(
            ("inner_rows", "inner_columns"), shape, source.extents, steps, strict=True
        )
    )

    if transposing:
        with w.loop("pack_column", 0, inner_columns, lanes) as column, w.loop("pack_row", 0, inner_rows, lanes) as row:
            here, there = inner.at(row, column).transposed, target(row, column)
            square = [w.let("line", convert(w, here.read(line, 0, lanes), there.buffer.dtype)) for line in range(lanes)]
            for line, vector in enumerate(transpose(w, square)):
                here.prefetch(lanes + line, 0)
                there.write(line, 0, vector)
    else:
        step, line_elements = steps[COLUMNS], LINE_BYTES // source.buffer.dtype.size
        with w.loop("pack_row", 0, inner_rows) as row, w.loop("pack_column", 0, inner_columns, step) as column:
            here, there = inner.at(row, column), target(row, column)
            for offset in range(0, step if prefetch else 0, line_elements):
                here.prefetch(_ROWS_AHEAD, offset)
            for offset in range(0, step, lanes):
                there.write(0, offset, convert(w, here.read(0, offset, lanes), there.buffer.dtype))

    first_row = select(inner_columns < columns, 0, inner_rows)
    with (
        w.loop("edge_row", first_row, rows) as row,
        w.loop("edge_column", select(row < inner_rows, inner_columns, 0), columns, lanes) as column,
    ):
        there = target(row, column)
        there.write(0, 0, convert(w, w.let("edge", source.read(row, column, lanes)), there.buffer.dtype))
