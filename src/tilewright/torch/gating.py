"""The epilogues on either side of an MLP's hidden value. Blocks and experts share them.

The hidden value is `activation(gate) * up`, or `activation(gate)` if there is no up. Those two are its preactivations.
"""

from typing import Any, NamedTuple

from tilewright.gemm.epilogue.derivative import with_slope
from tilewright.torch.activations import ACTIVATIONS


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
