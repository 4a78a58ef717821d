"""`w.print` as a call that only the emulator sees."""

from collections.abc import Sequence
from dataclasses import replace

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.rewrite import substitute
from tilewright.compiler.ir.types import Type

_RULE = "print_values"


def print_instruction(parts: Sequence[str | Type]) -> ir.Instruction:
    """It takes an argument for each part that is not text."""
    texts = tuple(part if isinstance(part, str) else None for part in parts)
    formals = tuple(ir.Formal("value", part, "in") for part in parts if isinstance(part, Type))
    return ir.Instruction("print", "Prints a line for each thread.", formals, {}, "thread", (_RULE, texts))


def _is_print(node: object) -> bool:
    return isinstance(node, ir.Call) and node.instruction.effect[0] == _RULE


def without_prints(kernel: ir.Kernel) -> ir.Kernel:
    if not any(map(_is_print, ir.walk(kernel.body))):
        return kernel
    comment = ir.Comment("Only the emulator prints here.")
    return replace(kernel, body=substitute(kernel.body, _is_print, lambda _: comment))
