"""Shorthand for the records of instructions that are spelled in PTX."""

from collections.abc import Hashable

from tilewright.ir.nodes import Instruction, Operand, Scope
from tilewright.ir.types import I32, Type


def ptx(
    name: str, summary: str, text: str, *operands: Operand, scope: Scope = "thread", effect: tuple[Hashable, ...] = ()
) -> Instruction:
    return Instruction(name, summary, operands, {"ptx": text}, scope, effect or (name,))


def integer(name: str) -> Operand:
    return Operand(name, Type(I32))
