"""How the emulator says what went wrong, and in which lanes."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir import nodes as ir

Array: TypeAlias = NDArray[Any]

_MAX_RANGES = 6


class FindingError(Exception):
    """Raised where a kernel's bug is seen. The team that was running adds its kernel, block and line."""

    def __init__(self, kind: str, threads: Array, text: str, earlier: ir.Line = ir.NO_LINE) -> None:
        """`threads` are numbered across the cluster, and `text` goes on from their names. A race has an `earlier`."""
        self.kind, self.threads, self.text, self.earlier = kind, threads, text, earlier


def callers(line: ir.Line, kernel: ir.Kernel) -> list[ir.Line]:
    """Without the outer calls that led to the whole kernel, which tell none of its statements apart."""
    chains = {each.line.callers for each in ir.walk(kernel.body) if each.line != ir.NO_LINE} | {line.callers}
    levels = zip(*map(reversed, chains), strict=False)
    common = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return [ir.Line(*each) for each in line.callers[: len(line.callers) - common]]


def quote(line: ir.Line, kernel: ir.Kernel) -> str:
    """Its text and its callers', to follow a message."""
    return line.quote() + "".join(f"\n  called from {each}{each.quote()}" for each in callers(line, kernel))


def list_lanes(lanes: Sequence[int]) -> str:
    """Such as "lanes 0-15, 32", from rising numbers."""
    runs = np.split(np.array(lanes), np.flatnonzero(np.diff(lanes) > 1) + 1)
    ranges = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(ranges) > _MAX_RANGES:
        ranges[_MAX_RANGES:] = [f"… ({len(lanes)} in all)"]
    return f"{'lanes' if len(lanes) > 1 else 'lane'} {', '.join(ranges)}"
