"""Operations on the parts of a word: its bits, its bytes, and its two 16-bit floats. And extremes of floats."""

import numpy as np

from tilewright.compiler.emulator.team import Team
from tilewright.compiler.ir.nodes import Expr, Var
from tilewright.compiler.ir.types import DType
from tilewright.compiler.isa.arithmetic import narrow_multiply_add


def lop3(team: Team, table: int, result: Var, *operands: Expr) -> None:
    """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
    a, b, c = (team.each(each) for each in operands)
    rows = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8) if table >> row & 1
    ]
    team.give(result, np.bitwise_or.reduce(rows))


def permute_bytes(team: Team, result: Var, low: Expr, high: Expr, selector: Expr) -> None:
    source = np.hstack([team.each(low), team.each(high)]).view(np.int8)
    nibbles = team.each(selector) >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(source, nibbles & 7, axis=1)
    team.give(result, np.where(nibbles & 8, picked >> 7, picked).view(np.uint32))


def spread_half(team: Team, half: int, pair: Var, word: Expr) -> None:
    team.give(pair, (team.each(word) >> 16 * half & 0xFFFF) * 0x10001)


def fma_pairs(team: Team, dtype: DType, result: Var, *operands: Expr) -> None:
    """Subnormal numbers are kept."""
    x, y, z = (np.ascontiguousarray(team.each(each)).view(dtype.numpy) for each in operands)
    team.give(result, narrow_multiply_add(x, y, z).view(np.uint32))


def extreme_or_nan(team: Team, largest: bool, result: Var, x: Expr, y: Expr) -> None:
    team.give(result, (np.maximum if largest else np.minimum)(team.each(x), team.each(y)))
