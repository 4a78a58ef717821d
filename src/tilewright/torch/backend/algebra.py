"""A tracer that simplifies as it records.

Inductor spells activations out in `exp`, `tanh`, `erf` and division. Those are costly in an epilogue, since they must
be accurate everywhere. A sigmoid is a few instructions, and an activation shares it with its derivative.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

from tilewright.gemm.epilogue.operations import as_scalar, call, sigmoid
from tilewright.gemm.epilogue.trace import Traced, Tracer


class Simplifier(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Hashable, Traced] = {}

    def lift(self, value: Any) -> Traced:
        if (number := as_scalar(value)) is None:
            return super().lift(value)
        if (key := repr(number)) not in self._seen:  # As text, 0.0, -0.0 and False all differ.
            self._seen[key] = super().lift(number)
        return self._seen[key]

    def record(self, op: str, args: Sequence[Any] = (), detail: Any = None) -> Traced:
        args = [self.lift(arg) for arg in args]
        if op in ("add", "mul") and self._number(args[0]) is not None:
            args.reverse()
        rule = {"mul": self._multiply, "div": self._divide, "add": self._add, "sub": self._subtract}.get(op)
        if rule and (simpler := rule(*args)) is not None:
            return self.lift(simpler)
        if (key := (op, *(arg.node for arg in args), detail)) not in self._seen:
            self._seen[key] = super().record(op, args, detail)
        return self._seen[key]

    # Each rule gives an equal value, or None.

    def _multiply(self, x: Any, y: Any) -> Any:
        (unscaled_x, x_scale), (unscaled_y, y_scale) = self._unscaled(x), self._unscaled(y)
        if (factor := self._number(y)) is None:
            return unscaled_x * unscaled_y if x_scale != 1 and _is_one(x_scale * y_scale) else None
        if _is_one(x_scale * factor):
            return unscaled_x
        return unscaled_x * (x_scale * factor) if x_scale != 1 and _is_moderate(x_scale * factor) else None

    def _divide(self, x: Any, y: Any) -> Any:
        if (divisor := self._number(y)) and _is_moderate(divisor):
            return x * (1 / divisor)
        if (terms := self._args(y, "add")) and self._number(terms[1]) == 1 and (power := self._args(terms[0], "exp")):
            return x * sigmoid(power[0] * -1.0)
        return None

    def _add(self, x: Any, y: Any) -> Any:
        if self._number(y) == 1 and (inner := self._args(x, "tanh")):
            return sigmoid(inner[0] * 2.0) * 2.0
        if self._number(y) == 1 and (inner := self._args(x, "erf")):
            return call("normal_cdf", inner[0] * math.sqrt(2)) * 2.0
        return None

    def _subtract(self, x: Any, y: Any) -> Any:
        factors = self._args(y, "mul") if self._number(x) == 1 else []
        if factors and factors[0].node == factors[1].node and (inner := self._args(factors[0], "tanh")):
            gate = sigmoid(inner[0] * 2.0)
            return gate * (1.0 - gate) * 4.0
        return None

    def _args(self, x: Traced, op: str) -> list[Any]:
        """Empty unless it is that operation."""
        node = self.nodes[x.node]
        return [Traced(self, arg) for arg in node.args] if node.op == op else []

    def _number(self, x: Traced) -> float | None:
        node = self.nodes[x.node]
        return self.scalars[node.detail[0]] if node.op == "scalar" else None

    def _unscaled(self, x: Traced) -> tuple[Any, float]:
        """As a value times a number."""
        factors = self._args(x, "mul")
        scale = self._number(factors[1]) if factors else None
        return (factors[0], scale) if scale is not None and _is_moderate(scale) else (x, 1)


def _is_one(scale: float) -> bool:
    return math.isclose(scale, 1, rel_tol=2**-51)


def _is_moderate(scale: float) -> bool:
    """Others may be there to overflow, or to avoid it."""
    return 2**-32 < abs(scale) < 2**32
