"""What a kernel's views need of their sizes."""

import math

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.writer.values import Index


class SizeRules:
    """A constant is checked at once, and a scalar at each run. Any other value is the emulator's to catch."""

    def __init__(self) -> None:
        self.multiples: dict[str, int] = {}
        self.minimums: dict[str, int] = {}
        """Both are by the scalars' names in the source."""

    def require(self, number: Index, argument: str, multiple: int = 1, least: int | None = None) -> None:
        if isinstance(number, int):
            check_size(number, argument, multiple, least)
            return
        match number.expr:
            case ir.Const(_, value):
                check_size(int(value), argument, multiple, least)
            case ir.Var(_, name) | ir.Op(_, "cast", (ir.Var(_, name),)):
                self.multiples[name] = math.lcm(self.multiples.get(name, 1), multiple)
                if least is not None:
                    self.minimums[name] = max(self.minimums.get(name, least), least)


def check_size(number: int, argument: str, multiple: int, least: int | None) -> None:
    if number % multiple:
        raise ValueError(f"{argument} must be a multiple of {multiple}, for a view's vectors, but is {number}")
    if least is not None and number < least:
        raise ValueError(
            f"{argument} must be at least {least}, for a view's clamped or overlapping edge, but is {number}"
        )
