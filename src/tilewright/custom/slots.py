"""Between the slots of a matrix instruction and its registers, where narrow elements share a word."""

import operator
from collections.abc import Sequence
from functools import reduce

from tilewright.ir.types import DTYPES, U8, U32, UNSIGNED, DType
from tilewright.isa.matrix import Fragment
from tilewright.writer.values import Value, join


def slot_dtype(fragment: Fragment) -> DType:
    """AMD's own fp8 is no type of ours, so it is given as its bits."""
    return next((dtype for dtype in DTYPES if dtype.numpy == fragment.dtype), U8)


def pack(slots: Sequence[Value]) -> Value:
    bits = slots[0].dtype.bits
    if bits >= 32:
        return join(slots)
    each_word = 32 // bits
    fields = [slot.bitcast(UNSIGNED[bits]).cast(U32) << at % each_word * bits for at, slot in enumerate(slots)]
    return join([reduce(operator.or_, fields[at : at + each_word]) for at in range(0, len(fields), each_word)])


def unpack(registers: Value, dtype: DType) -> list[Value]:
    words = [registers[lane] for lane in range(registers.lanes)]
    if dtype.bits >= 32:
        return words
    shifts = range(0, 32, dtype.bits)
    return [(word >> shift).cast(UNSIGNED[dtype.bits]).bitcast(dtype) for word in words for shift in shifts]
