"""How WGSL sees a buffer. It has no pointer casts, and no element narrower than 32 bits but an optional f16."""

import re

from tilewright.compiler.ir import nodes as ir


def f16_to_f32(bits: str) -> str:
    """Either half of a word converts in place, with no need to extract it."""
    if half := re.fullmatch(r"extractBits\(([\w\[\]]+), (0|16)u, 16u\)", bits):
        return f"unpack2x16float({half[1]}).{'x' if half[2] == '0' else 'y'}"
    return f"unpack2x16float({bits}).x"


def _quotient(index: str, divisor: int) -> str:
    return index if divisor == 1 else f"{index} / {divisor}u"


class Storage:
    """A buffer as an array of units, each `lanes` elements wide.

    Writing part of a unit could race with a neighbour's write, so a unit is as narrow as the narrowest
    store. Narrow elements are packed in words; if a store is less than a word, the words are atomic.
    """

    def __init__(self, buffer: ir.Buffer, statements: list[ir.Statement], scalar: str) -> None:
        """`scalar` is the type that an element has in registers."""
        self.name, self.bits, self.scalar = buffer.name, buffer.dtype.bits, scalar
        stores = [x.value.type.lanes for x in statements if isinstance(x, ir.Store) and x.target.buffer is buffer]
        loads = [x.var.type.lanes for x in statements if isinstance(x, ir.Load) and x.source.buffer is buffer]
        width = min(stores) if stores else max(loads)
        self.packed = self.bits < 32 and scalar != "f16" and buffer.space != "registers"
        self._per_word = 32 // self.bits if self.packed else 1
        self.atomic = bool(stores) and width < self._per_word
        self.lanes = max(width, self._per_word)
        self._words = self.lanes // self._per_word
        word = "u32" if self.packed else scalar
        self.unit_type = word if self._words == 1 else f"vec{self._words}<{word}>"
        if self.atomic:
            self.unit_type = "atomic<u32>"

    def unit(self, array: str, index: str) -> str:
        """The unit that holds an element. Indices are u32 expressions that need no parentheses."""
        return f"{array}[{_quotient(index, self.lanes)}]"

    def _field(self, word: str, first_bit: str) -> str:
        source = f"bitcast<i32>({word})" if self.scalar == "i32" else word
        return f"extractBits({source}, {first_bit}, {self.bits}u)"

    def element(self, array: str, index: str) -> str:
        """One element, anywhere in its unit."""
        word = f"atomicLoad(&{self.unit(array, index)})" if self.atomic else self.unit(array, index)
        if self._words > 1:
            word += f"[{_quotient(index, self._per_word)} % {self._words}u]"
        return self._field(word, f"{index} % {self._per_word}u * {self.bits}u") if self.packed else word

    def unpack(self, unit: str) -> list[str]:
        words = [unit] if self._words == 1 else [f"{unit}[{place}]" for place in range(self._words)]
        return [self._field(word, f"{first}u") for word in words for first in range(0, 32, self.bits)]

    def pack(self, elements: list[str]) -> str:
        words = []
        for first in range(0, len(elements), self._per_word):
            word = f"u32({elements[first]})" if self.packed else elements[first]
            for place in range(1, self._per_word):
                word = f"insertBits({word}, u32({elements[first + place]}), {place * self.bits}u, {self.bits}u)"
            words.append(word)
        return words[0] if len(words) == 1 else f"{self.unit_type}({', '.join(words)})"

    def atomic_store_function(self) -> str:
        mask = f"{(1 << self.bits) - 1:#x}u"
        return (
            "// Neighbours share a word, so each clears and sets only its own bits.\n"
            f"fn store_{self.name}(index: u32, value: {self.scalar}) {{\n"
            f"  let shift = index % {self._per_word}u * {self.bits}u;\n"
            f"  atomicAnd(&{self.unit(self.name, 'index')}, ~({mask} << shift));\n"
            f"  atomicOr(&{self.unit(self.name, 'index')}, (u32(value) & {mask}) << shift);\n}}"
        )
