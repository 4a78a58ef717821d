"""A warp's accumulators on their way to the epilogue."""

from collections.abc import Mapping, Sequence

from tilewright.compiler.isa import ampere
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile
from tilewright.compiler.writer.values import Value, join, select
from tilewright.schedules.output import Output
from tilewright.schedules.reduction.state import Cell

_SHUFFLED = Layout((Digit(COLUMNS, 2, 8), Digit(COLUMNS, 2, 4), Digit(ROWS, 8, 1)), (Digit(ROWS, 2, 8),), run=4)
"""Two of NVIDIA's 16×8 results side by side, after neighbouring lanes have shuffled half of each."""


def warp_cell(instruction: MatrixInstruction, shape: tuple[int, int]) -> Cell:
    """Shuffling halves first leaves the same lanes along each axis."""
    return Cell(*shape, instruction.fragments["d"].tile_layout.threads)


def finish(
    output: Output,
    instruction: MatrixInstruction,
    shape: tuple[int, int],
    accumulators: Mapping[tuple[int, int], Sequence[Value]],
    lane: Value,
) -> None:
    """`accumulators` has each product's result for each place in the warp's grid of instructions."""
    w, layout = output.gemm.w, instruction.fragments["d"].tile_layout
    narrow = any(each.dtype.size <= 2 and each.vector > 1 for each in output.gemm.signature.outputs)
    shuffles = narrow and instruction.arch.startswith("sm_") and instruction.acc_dtype.itemsize == 4
    if shuffles:
        w.comment("Neighbouring lanes shuffle halves first, so that stores fill whole sectors.")
    with output.at(*(_SHUFFLED if shuffles else layout).origin(lane)).in_cell(warp_cell(instruction, shape)) as own:
        for (down, across), totals in accumulators.items():
            tiles = [Tile.split(layout, total) for total in totals]
            if shuffles and across % 2:
                continue
            if shuffles:
                rights = (Tile.split(layout, total) for total in accumulators[down, across + 1])
                tiles = [_shuffled(w, left, right, lane) for left, right in zip(tiles, rights, strict=True)]
            own.at(down * instruction.m, across * instruction.n).finish(tiles)


def _shuffled(w: KernelWriter, left: Tile, right: Tile, lane: Value) -> Tile:
    """An even lane ends with four neighbours from the left result, and an odd lane with four from the right."""
    odd, registers = (lane & 1).equals(1), []
    for x, y in zip(left.registers, right.registers, strict=True):
        given = [select(odd, x[at], y[at]) for at in range(x.lanes)]
        got = join([w.result("shuffled", ampere.shuffle_xor(x.dtype), each) for each in given])
        registers.append(w.let("run", join([select(odd, got, x), select(odd, y, got)])))
    return Tile(_SHUFFLED, tuple(registers))
