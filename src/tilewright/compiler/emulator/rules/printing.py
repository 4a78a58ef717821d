"""Printing from a kernel, which only the emulator does."""

from tilewright.compiler.emulator.findings import Array
from tilewright.compiler.emulator.team import Team
from tilewright.compiler.ir.nodes import Expr


def print_values(team: Team, texts: tuple[str | None, ...], *values: Expr) -> None:
    """A line for each active thread. The values take the places of the texts that are None."""
    columns = [team.each(value) for value in values]
    block = team.clocks.block(team.block.rank)
    for row, lane in enumerate(team.acting - team.block.threads[0]):
        own = (_as_text(column[row]) for column in columns)
        print(f"block {block}, lane {lane}:", *(next(own) if text is None else text for text in texts))


def _as_text(vector: Array) -> str:
    return str(vector[0]) if len(vector) == 1 else f"[{', '.join(map(str, vector))}]"
