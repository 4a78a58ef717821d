"""Products of tiles: on the matrix cores where the target has an instruction that fits, or else by multiply-adds."""

from collections.abc import Callable
from typing import NamedTuple

from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.matrix import MatrixInstruction
from tilewright.compiler.isa.table import full_precision
from tilewright.compiler.layout import COLUMNS, ROWS, Digit, Layout, position
from tilewright.compiler.target import GpuTarget, Target
from tilewright.compiler.writer.convert import convert
from tilewright.compiler.writer.fragments import FragmentReader
from tilewright.compiler.writer.kernel import KernelWriter
from tilewright.compiler.writer.tiles import Tile, View
from tilewright.compiler.writer.values import Index, Value, join


class WarpGrid(NamedTuple):
    """A block's accumulators, cut among its warps, and each warp's share into a matrix instruction's results."""

    instruction: MatrixInstruction
    warps: tuple[Digit, Digit]
    """Along the columns, and then along the rows."""

    @staticmethod
    def fitting(
        target: Target, threads: int, sizes: tuple[int, int, int], dtype: DType, acc: DType
    ) -> "WarpGrid | None":
        """The fastest instruction that fits M, N and K, and for it the warps' shares that read the least."""
        m, n, k = sizes
        for each in full_precision(target.matrix_cores) if isinstance(target, GpuTarget) else ():
            if (each.dtype, each.acc_dtype) != (dtype.numpy, acc.numpy) or k % each.k or threads % each.lanes:
                continue
            warps = threads // each.lanes
            cuts = [(down, warps // down) for down in range(1, warps + 1) if warps % down == 0]
            shares = [
                (m // down, n // across) for down, across in cuts if m % (down * each.m) == n % (across * each.n) == 0
            ]
            if shares:
                # Of equals, the widest: then fewer reductions of a row leave their warp.
                rows, columns = min(shares, key=lambda share: (sum(share), share[ROWS]))
                return WarpGrid(each, (Digit(COLUMNS, n // columns, columns), Digit(ROWS, m // rows, rows)))
        return None

    @property
    def layout(self) -> Layout:
        (across, down), each = self.warps, self.instruction
        one = each.fragments["d"].tile_layout
        repeats = Digit(COLUMNS, across.step // each.n, each.n), Digit(ROWS, down.step // each.m, each.m)
        return Layout(one.threads + self.warps, one.registers + repeats, one.run)

    def multiply(self, w: KernelWriter, a: View, b: View, depth: int, start: Tile) -> Tile:
        """start + a @ b."""
        each, (across, down) = self.instruction, self.warps
        lane = w.let("lane", w.thread_id % each.lanes)
        top, left = position(self.warps, w.let("warp", w.thread_id // each.lanes))

        def fragments(view: View, name: str, first: Index, lines: int) -> Callable[[int], list[Value]]:
            layout = each.fragments["a"] if name == "a" else each.fragments["b"].transposed
            vector = view.vector if view.is_contiguous(ROWS) or view.is_contiguous(COLUMNS) else 1
            reader = FragmentReader(w, view.buffer, layout, lines, view.is_contiguous(COLUMNS), vector)
            own = view.at(*reader.origin(first, lane))
            return lambda k: reader.read([own.index(line, k + ahead) for line, ahead in reader.places])

        lefts, rights = fragments(a, "a", top, down.step), fragments(b.transposed, "b", left, across.step)
        count = len(each.fragments["d"].tile_layout.offsets)
        totals = [
            w.variable("acc", join(start.registers[at : at + count])) for at in range(0, len(start.registers), count)
        ]
        for k in range(0, depth, each.k):
            of_a, of_b = [w.let("a", x) for x in lefts(k)], [w.let("b", x) for x in rights(k)]
            for number, total in enumerate(totals):
                w.call(each.in_place, total, of_a[number // len(of_b)], of_b[number % len(of_b)])
        return Tile.split(start.layout, join(totals))


def multiply_views(w: KernelWriter, a: View, b: View, depth: int, start: Tile) -> Tile:
    """start + a @ b, by multiply-adds. The views begin at this thread's first row and column."""
    totals = start.map(lambda register: w.variable("acc", register))
    with w.loop("inner", 0, depth) as k:
        _add_outer_product(w, totals, lambda row: a.read(row, k), lambda column, lanes: b.read(k, column, lanes))
    return totals


def multiply_tiles(w: KernelWriter, a: Tile, b: Tile, start: Tile) -> Tile:
    """start + a @ b, of tiles that one thread holds whole."""
    totals = start.map(lambda register: w.variable("acc", register))

    def add(k: int) -> None:
        _add_outer_product(w, totals, lambda row: a.read(row, k), lambda column, lanes: b.read(k, column, lanes))

    for k in range(a.layout.shape[COLUMNS]):
        add(k)
    return totals


def _add_outer_product(
    w: KernelWriter, totals: Tile, left: Callable[[int], Value], right: Callable[[int, int], Value]
) -> None:
    acc, run = totals.registers[0].dtype, totals.layout.run

    def widened(x: Value) -> Value:
        return x if x.dtype is acc else w.let("widened", convert(w, x, acc))

    rows, columns = (dict.fromkeys(offset[axis] for offset in totals.layout.offsets) for axis in (ROWS, COLUMNS))
    lefts, rights = (
        {row: widened(left(row)) for row in rows},
        {column: widened(right(column, run)) for column in columns},
    )
    for row, column, total in totals.items():
        w.assign(total, w.multiply_add(lefts[row], rights[column], total))
