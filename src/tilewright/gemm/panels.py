"""Where the elements of a dense [N, K] matrix lie once it is packed for a CPU. It is the quantised layout, undecoded.

Memory is a run of panels of 32 rows. A panel is a run of lines, each of one word from every row. A word is 32 bits of
neighbours along K, or one 64-bit element. Zeros pad N to whole panels, and K to a multiple of 16 lines.

So a line is a step of a vector microkernel, in the order that VNNI wants, and 16 lines are two of AMX's B tiles.
"""

from typing import Any

from numpy.typing import NDArray

from tilewright.compiler.ir.types import I32, DType
from tilewright.compiler.sizes import ceil_div, round_up

PANEL_ROWS = 32
LINE_GRAIN = 16


def word_type(dtype: DType) -> DType:
    return dtype if dtype.size >= I32.size else I32


def word_length(dtype: DType) -> int:
    """In elements."""
    return word_type(dtype).size // dtype.size


def depth_grain(dtype: DType) -> int:
    """K is padded to a multiple of this, and may be cut only at one."""
    return LINE_GRAIN * word_length(dtype)


def panel_length(dtype: DType, k: int) -> int:
    """In elements."""
    return PANEL_ROWS * round_up(k, depth_grain(dtype))


def matrix_length(dtype: DType, n: int, k: int) -> int:
    return ceil_div(n, PANEL_ROWS) * panel_length(dtype, k)


def unpack(elements: NDArray[Any], dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    """The [..., N, K] matrix whose panels these elements are."""
    *batch, n, k = shape
    panels, depth, word = ceil_div(n, PANEL_ROWS), round_up(k, depth_grain(dtype)), word_length(dtype)
    rows = elements.reshape(*batch, panels, depth // word, PANEL_ROWS, word).swapaxes(-2, -3)
    return rows.reshape(*batch, panels * PANEL_ROWS, depth)[..., :n, :k]
