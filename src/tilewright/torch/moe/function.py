"""tilewright.torch.experts, and the same layer with any elementwise step between its products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.api.arrays.packed import Packed
from tilewright.gemm.epilogue.activations import unknown
from tilewright.torch.activations import ACTIVATIONS, name_of
from tilewright.torch.dispatch import is_recorded, is_transforming, is_unobserved
from tilewright.torch.moe import rules
from tilewright.torch.moe.operators import contract, expand, route
from tilewright.torch.moe.weights import as_argument, can_halve, shape_of
from tilewright.torch.operators import LIBRARY, register_autocast
from tilewright.torch.rules import accumulator_dtype


def experts(
    x: Tensor, gate_up: Tensor | Packed, down: Tensor | Packed, ids: Tensor, weights: Tensor, activation: Any = "silu"
) -> Tensor:
    """A mixture-of-experts layer, with gradients. The host never waits for the routing.

    Token t gives the sum over j of `weights[t, j] * down[e] @ (activation(gate[e] @ x[t]) * (up[e] @ x[t]))`, where e
    is `ids[t, j]`.

    Args:
        x: Of shape (T, H), in f64, f32, f16 or bf16.
        gate_up: Of shape (E, 2I, H), with the gate's rows first. A tensor of `x`'s type, or a quantised `tw.Packed`.
        down: Of shape (E, H, I), and likewise.
        ids: Of shape (T, top), in int32 or int64. One that is negative or past the last expert is skipped.
        weights: Of shape (T, top), in any float type.
        activation: As for `linear`, but not None.
    """
    if (name := name_of(activation)) is None:
        raise unknown(activation)
    if is_transforming():
        raise ValueError("experts does not work under torch.func or forward-mode differentiation")
    first, first_description = as_argument(gate_up, "gate_up")
    second, second_description = as_argument(down, "down")
    tensors = {"x": x, "gate_up": first, "down": second, "ids": ids, "weights": weights}
    for argument, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{argument} must be a tensor, but is a {type(tensor).__name__}")
    run = _experts if is_unobserved(*tensors.values()) else EXPERTS
    return run(x, first, second, ids, weights, name, first_description, second_description)


def unfused_experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    between: Callable[[Tensor], Tensor],
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    descriptions: tuple[str | None, str | None] = (None, None),
) -> Tensor:
    """`between` gets a row for each choice, in the order of the experts. The caller has checked the parameters."""
    *routing, scales = _route(x, ids, weights, shape_of(up, descriptions[0])[0])
    preactivation, _ = expand(x, up, biases[0], routing, descriptions[0], None, True)
    return contract(between(preactivation).to(x.dtype), None, down, biases[1], scales, routing, descriptions[1], None)


def _experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    activation: str = "silu",
    gate_up_description: str | None = None,
    down_description: str | None = None,
) -> Tensor:
    function = ACTIVATIONS[activation].unfused
    rules.check_weight(x, "gate_up", gate_up, gate_up_description)
    rules.check_weight(x, "down", down, down_description)
    rules.check_shapes(x, shape := shape_of(gate_up, gate_up_description), shape_of(down, down_description))
    if not can_halve(shape, gate_up_description):

        def gated(preactivation: Tensor) -> Tensor:
            gate, up = preactivation.chunk(2, 1)
            return function(gate) * up

        descriptions = gate_up_description, down_description
        return unfused_experts(x, gate_up, down, ids, weights, gated, descriptions=descriptions)
    keeps = is_recorded(x, gate_up, down, weights)
    *routing, scales = _route(x, ids, weights, shape[0])
    preactivation, hidden = expand(x, gate_up, None, routing, gate_up_description, activation, keeps)
    return contract(hidden, preactivation, down, None, scales, routing, down_description, activation)


def _route(x: Tensor, ids: Tensor, weights: Tensor, count: int) -> Any:
    rules.check_routing(x, ids, weights, count)
    return route(ids, weights, count, accumulator_dtype(x.dtype))


# It stays whole in an exported program, which can then decide at each call what to keep for the gradients.
LIBRARY.define(
    "experts(Tensor x, Tensor gate_up, Tensor down, Tensor ids, Tensor weights, str activation='silu', "
    "str? gate_up_description=None, str? down_description=None) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
EXPERTS = torch.ops.tilewright.experts.default
LIBRARY.impl(EXPERTS, _experts, "CompositeImplicitAutograd")
register_autocast(EXPERTS)
