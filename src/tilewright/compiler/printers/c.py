"""What CUDA, HIP and OpenCL C share: each instruction is a function around inline PTX or an AMD builtin."""

import re
import textwrap
from abc import abstractmethod
from functools import lru_cache
from typing import ClassVar

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import F32, F64, DType, Type
from tilewright.compiler.printers.cstyle import CStylePrinter

MATH_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod", "min": "fmin", "max": "fmax"}
"""The operations on floats that C names differently."""
_CONSTRAINT_PREFIXES = {"in": "", "out": "=", "inout": "+"}


def constraint(dtype: DType) -> str:
    return {F32: "f", F64: "d"}.get(dtype) or {2: "h", 4: "r", 8: "l"}[dtype.size]


class CPrinter(CStylePrinter):
    inline: ClassVar[str]
    reference: ClassVar[str]
    """How an argument is passed to be written."""

    def __init__(self, kernel: ir.Kernel, *preamble: str) -> None:
        super().__init__(kernel, *preamble)
        self._defined: set[ir.Instruction] = set()

    @abstractmethod
    def can_spell(self, instruction: ir.Instruction) -> bool: ...

    @abstractmethod
    def formal(self, formal: ir.Formal) -> str: ...

    @abstractmethod
    def register(self, formal: ir.Formal, lane: int) -> str:
        """A lane of a parameter, for `asm`. For one in memory it is the address, which if shared has 32 bits."""

    def place(self, element: ir.Element) -> str:
        return f"{element.buffer.name}[{self.whole(element.flat)}]"

    def special(self, statement: ir.Call | ir.Roles) -> None:
        if not isinstance(statement, ir.Call) or not self.can_spell(statement.instruction):
            return super().special(statement)
        instruction = statement.instruction
        if instruction not in self._defined:
            self._defined.add(instruction)
            self.need(*self._definition(instruction))
        arguments = map(self._argument, instruction.formals, statement.args)
        return self.line(f"{instruction.name}({', '.join(arguments)});")

    @classmethod
    @lru_cache(1024)
    def _definition(cls, instruction: ir.Instruction) -> tuple[str, ...]:
        """Its function, after the helpers that that needs. They are the same in every kernel."""
        blank = cls(ir.Kernel("", "", (), (), ()))
        formals = ", ".join(map(blank.formal, instruction.formals)) or "void"
        body = blank.builtin(instruction) if "amdgcn" in instruction.spellings else blank.asm(instruction)
        opening = f"// {instruction.summary}\n{cls.inline} void {instruction.name}({formals})"
        return *blank.helpers, f"{opening} {{\n{textwrap.indent(body, '  ')}\n}}"

    def _argument(self, formal: ir.Formal, arg: ir.Argument) -> str:
        if isinstance(arg, ir.Element):
            return f"&{self.place(arg)}"
        if isinstance(arg, ir.TensorMap):
            return arg.name
        return self.whole(arg) if formal.mode == "in" else self.reference + self.whole(arg)

    def builtin(self, instruction: ir.Instruction, half: str = "_Float16", result: str = "d") -> str:
        """`half` is the language's f16, and `result` how it names the parameter `d`."""
        self.need("#define AS(Type, value) __builtin_bit_cast(Type, value)")
        return instruction.spellings["amdgcn"].replace("HALF", half).replace("$d", result).replace("$", "")

    def asm(self, instruction: ir.Instruction, keyword: str = "asm") -> str:
        outputs: list[str] = []
        inputs: list[str] = []
        numbers: dict[str, list[str]] = {}
        # The operands of `asm` are numbered from the outputs on.
        for formal in sorted(instruction.formals, key=lambda each: each.mode == "in"):
            if isinstance(formal.kind, Type):
                letters, lanes = _CONSTRAINT_PREFIXES[formal.mode] + constraint(formal.kind.dtype), formal.kind.lanes
            else:
                letters, lanes = "r" if formal.kind == "shared" else "l", 1
            numbers[formal.name] = [f"%{len(outputs) + len(inputs) + lane}" for lane in range(lanes)]
            group = inputs if formal.mode == "in" else outputs
            group += [f'"{letters}"({self.register(formal, lane)})' for lane in range(lanes)]

        def numbered(found: re.Match[str]) -> str:
            name, lane = found.groups()
            return numbers[name][int(lane)] if lane else ", ".join(numbers[name])

        text = re.sub(r"\$(\w+)(?:\[(\d+)\])?", numbered, instruction.spellings["ptx"])
        parts = [part for line in text.split("\n") for part in textwrap.wrap(line, 96, break_long_words=False)]
        lines = [f'"{part}\\n"' for part in parts] or ['""']
        for group in (outputs, inputs, ['"memory"']):
            lines += textwrap.wrap(f": {', '.join(group)}", 100, subsequent_indent="  ", break_on_hyphens=False)
        body = " ".join(lines) if sum(map(len, lines)) < 90 else "".join(f"\n  {line}" for line in lines)
        return f"{keyword} volatile({body});"
