"""The epilogues on either side of an MLP's hidden value. Blocks and experts share them.

The hidden value is `activation(gate) * up`, or `activation(gate)` if there is no up. Those two are its preactivations.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.gemm.epilogue import reductions
from tilewright.gemm.epilogue.derivative import with_slope
from tilewright.gemm.epilogue.encoding import encode
from tilewright.gemm.epilogue.from_torch import constant_when_compiled
from tilewright.gemm.epilogue.trace import Scalar, trace
from tilewright.torch.activations import ACTIVATIONS
from tilewright.torch.fused.autograd import fused, without_k


class Hidden(NamedTuple):
    """Gives the hidden value. If it `keeps` them, the preactivations come first. Its operands are their biases."""

    activation: str
    keeps: bool
    is_gated: bool = True

    def options(self) -> dict[str, Any]:
        function = ACTIVATIONS[self.activation].fused

        def epilogue(acc: Any, *biases: Any) -> Any:
            # A gated `acc` has already multiplied the two products, so it goes unused.
            products = [acc.tracer.record("product", (), each) for each in (0, 1)] if self.is_gated else [acc]
            gate, *up = [each + bias for each, bias in zip(products, biases, strict=True)] if biases else products
            hidden = function(gate) * up[0] if up else function(gate)
            return (gate, *up, hidden) if self.keeps else hidden

        return {"activation": (lambda gate: gate) if self.is_gated else None, "epilogue": epilogue}


def through_gate(activation: str, gradient: Any, gate: Any, up: Any = None) -> tuple[list[Any], Any]:
    """From the hidden value's gradient, the preactivations' gradients; and the hidden value again."""
    activated, slope = with_slope(ACTIVATIONS[activation].fused, gate)
    if up is None:
        return [gradient * slope], activated
    return [gradient * up * slope, gradient * activated], activated * up


def gate_gradients(
    activation: str,
    gradient: Tensor,
    preactivations: Sequence[Tensor],
    with_sums: bool = False,
    with_hidden: bool = False,
) -> list[Tensor]:
    """`through_gate` as a differentiable operator: the gradients, any sums of their rows, and any hidden value."""
    like, count = preactivations[0], len(preactivations)
    shape, summed = tuple(like.shape), tuple(range(like.ndim - 1)) if with_sums else ()
    formula, scalars = _constant_formula(activation, count, summed, with_hidden)
    empties = without_k((*shape[:-1], 0), (0, *shape[-1:]), like.dtype, like.device)
    dtypes = (like.dtype,) * (count * (1 + with_sums) + with_hidden)
    return fused(*empties, (gradient, *preactivations), formula, scalars, dtypes)


@constant_when_compiled  # Compiled autograd would look past the cache, into the tracer.
def _constant_formula(*variant: Any) -> tuple[str, tuple[Scalar, ...]]:
    return _formula(*variant)


@lru_cache(256)
def _formula(activation: str, count: int, summed: tuple[int, ...], with_hidden: bool) -> tuple[str, tuple[Scalar, ...]]:
    def epilogue(_: Any, *operands: Any) -> tuple[Any, ...]:
        gradients, hidden = through_gate(activation, *operands)
        sums = [reductions.sum(each, summed) for each in gradients] if summed else []
        return *gradients, *sums, *[hidden] * with_hidden

    found = trace(1, 1, None, epilogue, [object() for _ in range(1 + count)])
    return encode(found.formula), found.scalars
