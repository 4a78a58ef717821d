"""The layer's grouped products, and what each fuses."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.api.request import make_request
from tilewright.torch.gating import Hidden, through_gate
from tilewright.torch.kernels import precision_for
from tilewright.torch.requests import traced_request


@dataclass(frozen=True)
class Affine:
    """Its operands are a bias for each expert, and then a scale for each slot, if it has them."""

    has_bias: bool = False
    has_scale: bool = False

    def options(self) -> dict[str, Any]:
        def epilogue(acc: Any, *operands: Any) -> Any:
            acc = acc + operands[0] if self.has_bias else acc
            return acc * operands[-1] if self.has_scale else acc

        return {"epilogue": epilogue} if self.has_bias or self.has_scale else {}


@dataclass(frozen=True)
class Backward:
    """For `dy @ down`. Its operands are the scales, and then the gate and the up, or with no activation `down`'s input.

    It gives their gradients; the scaled input, from which `down`'s follows; and the terms of each scale's.
    """

    activation: str | None
    for_weight: bool
    for_scales: bool

    def options(self) -> dict[str, Any]:
        def epilogue(acc: Any, scale: Any, *parts: Any) -> tuple[Any, ...]:
            scaled = acc * scale
            if self.activation is None:
                hidden, gradients = parts[0], [scaled]
            else:
                gradients, hidden = through_gate(self.activation, scaled, *parts)
            return *gradients, *[hidden * scale] * self.for_weight, *[hidden * acc] * self.for_scales

        return {"epilogue": epilogue}


_PLAIN = Affine()


def grouped(
    a: Tensor,
    b: Any,
    offsets: Tensor,
    fused: Affine | Hidden | Backward = _PLAIN,
    *,
    rows: Tensor | None = None,
    up: Any = None,
    operands: tuple[Tensor, ...] = (),
    out: tuple[Tensor, ...] | None = None,
) -> Any:
    """As `tw.grouped_matmul`."""
    precision = precision_for(a)
    variant, scalars = (fused, rows is None, precision), traced_request(fused, len(operands), precision).scalars
    inputs = tuple([each for each in (a, b, up, *operands, offsets, rows) if each is not None])
    if (result := PLANS.run(variant, inputs, scalars, out, up is not None)) is not None:
        return result
    arrays = {"offsets": offsets, "rows": rows, "up": up, "operands": operands}
    return Call(make_request(a, b, precision=precision, **arrays, **fused.options()), out).run(variant)
