"""The loss's products, and what each fuses."""

from dataclasses import dataclass
from math import e, inf, log2
from typing import Any, NamedTuple

from torch import Tensor

import tilewright as tw
from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.gemm.epilogue.operations import call
from tilewright.torch.kernels import precision_for
from tilewright.torch.requests import traced_request


@dataclass(frozen=True)
class Terms:
    """Gives the target's logit, and the log-sum-exp of the others. Apart, they lose no digits of a small loss.

    With a type to be `stored_as`, it first gives the logits. The others are then summed as they are stored, so that
    the softmax made from them adds up to one.
    """

    stored_as: Any = None

    def __call__(self, acc: Any, target: Any, bias: Any = None) -> tuple[Any, ...]:
        logits, is_target = acc if bias is None else acc + bias, tw.column_index(acc) == target
        rounded = logits if self.stored_as is None else tw.cast(logits, self.stored_as)
        terms = tw.sum(tw.where(is_target, logits, 0), -1), tw.logsumexp(tw.where(is_target, -inf, rounded), -1)
        return terms if self.stored_as is None else (logits, *terms)


@dataclass(frozen=True)
class LogitsGradient:
    """`scale * (softmax - one_hot)`. Its last operand is the logits if they are stored, and otherwise any bias."""

    is_stored: bool

    def __call__(self, acc: Any, target: Any, normaliser: Any, at_target: Any, scale: Any, last: Any = None) -> Any:
        logits = last if self.is_stored else acc if last is None else acc + last
        softmax = call("exp2", (logits - normaliser) * log2(e))  # One instruction on a GPU, where `tw.exp` is twenty.
        return tw.where(tw.column_index(acc) == target, at_target, softmax) * scale


def add(acc: Any, earlier: Any) -> Any:
    return acc + earlier


def times(_: Any, values: Any, scale: Any) -> Any:
    return values * scale


class _Epilogue(NamedTuple):
    function: Any

    def options(self) -> dict[str, Any]:
        return {"epilogue": self.function}


def product(a: Tensor, b: Tensor, epilogue: Any = None, *operands: Tensor | None, out: Any) -> None:
    """As `tw.matmul`. An operand that is None is left out."""
    inputs = (a, b, *[each for each in operands if each is not None])
    variant = _Epilogue(epilogue), len(inputs) - 2, precision_for(a)
    request = traced_request(*variant)
    if PLANS.run(variant, inputs, request.scalars, out) is None:
        Call(request._replace(inputs=inputs), out).run(variant)


def elementwise(epilogue: Any, *operands: Tensor, out: Tensor) -> None:
    """A product with an empty K is the map kernel."""
    product(out[:, :0], out[:0], epilogue, *operands, out=out)
