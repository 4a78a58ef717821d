"""Whether a site's members are a block's, and whether anything would miss the calls to them."""

from functools import partial
from typing import Any, NamedTuple

from torch import nn

from tilewright.torch.activations import known_name
from tilewright.torch.blocks.patterns import Link, Site
from tilewright.torch.blocks.program import Frame
from tilewright.torch.layers import is_accelerated
from tilewright.torch.observers import is_real, is_unwatched
from tilewright.torch.quantised.layer import Quantised


class Block(NamedTuple):
    layers: list[Any]
    halves: tuple[int, ...]
    """As a site's."""
    activation: str


def block_at(site: Site, frame: Frame) -> Block | str:
    """Or why there is none just now. That follows the words "it has"."""
    layers = [frame.look_up(link.callee) for link in site.layers]
    for layer in layers:
        if obstacle := obstacle_in(layer):
            return obstacle
    member = frame.look_up(site.activation.callee)
    if (activation := activation_name(member, site.activation)) is None:
        return f"an activation that cannot be fused, {getattr(member, '__name__', type(member).__name__)}"
    if isinstance(member, nn.Module) and not is_unwatched(member):
        return "a hook or a patch on its activation"
    return Block(layers, site.halves, activation)


def down_after(site: Site, frame: Frame) -> tuple[Any, tuple[int, ...]]:
    """The dense layer that alone reads the hidden value, or None; and the steps as far as that layer's."""
    steps = site.steps
    for link in site.tail:
        member, steps = frame.look_up(link.callee), (*steps, link.result)
        if not does_nothing(member):
            return (member, steps) if _is_plain_layer(member) else (None, site.steps)
    return None, site.steps


def activation_name(member: Any, link: Link) -> str | None:
    if not callable(member):
        return None
    return known_name(partial(member, **link.keywords) if link.keywords else member)


def obstacle_in(layer: Any) -> str | None:
    if not is_accelerated(layer):
        return f"a layer that is not accelerated, {type(layer).__name__}"
    if not is_unwatched(layer):
        return "a hook or a patch on a layer"
    if layer.batch_invariant:  # Its kernel's order of summation is the same wherever it is used.
        return "a batch-invariant layer"
    if "parametrizations" in layer._modules:  # Reading its weight may advance its state.
        return "a parametrised layer"
    return None


def _is_plain_layer(member: Any) -> bool:
    if obstacle_in(member) or isinstance(member, Quantised):
        return False
    return is_real(weight := member.weight) and weight.ndim == 2 and (member.bias is None or is_real(member.bias))


def does_nothing(member: Any) -> bool:
    kind = type(member)
    is_idle = kind is nn.Identity or (kind is nn.Dropout and not (member.training and member.p))
    return is_idle and is_unwatched(member)
