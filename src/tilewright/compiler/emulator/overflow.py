"""Warnings of signed overflow. Integers wrap in the IR, and kernels rely on that, so only chosen operations count."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.ir import nodes as ir

MAY_OVERFLOW = {"add": ("+", np.add), "sub": ("-", np.subtract), "mul": ("*", np.multiply), "div": ("//", np.divide)}

watched: ContextVar[dict[int, ir.Line] | None] = ContextVar("watched", default=None)
"""The line that wrote each operation, by the operation's identity. A line is dropped once it has warned."""


@contextmanager
def watch_overflow(operations: Iterable[tuple[ir.Op, ir.Line]]) -> Iterator[None]:
    token = watched.set({id(op): line for op, line in operations})
    try:
        yield
    finally:
        watched.reset(token)


def find_overflow(op: ir.Op, args: list[Array], result: Array, threads: Array, active: Array) -> FindingError | None:
    """Wrapping moves a result by at least 2 ** bits, which f64 sees even where it must round."""
    (symbol, function), dtype = MAY_OVERFLOW[op.name], op.type.dtype
    wrapped = np.abs(function(*args, dtype=np.float64) - result) > 2.0 ** (dtype.bits - 1)
    if not (wrapped := wrapped & active[:, None]).any():
        return None
    x, y = (np.broadcast_to(each, wrapped.shape)[wrapped][0] for each in args)
    text = (
        f"compute values such as {x} {symbol} {y}, which {dtype} cannot hold. The emulator wraps it, but a device's "
        f"compiler may assume that it never happens. To wrap on purpose, use u{dtype.bits}"
    )
    return FindingError("signed overflow", threads[wrapped.any(axis=1)], text)
