"""tilewright.torch.report."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

from torch import nn
from torch.nn.utils import parametrize

from tilewright.torch.blocks.fusion import operands_of
from tilewright.torch.blocks.members import Block, activation_name, block_at, down_after
from tilewright.torch.blocks.module import is_fused, sites_in
from tilewright.torch.blocks.patterns import Site
from tilewright.torch.blocks.program import Frame, Program
from tilewright.torch.layers import is_accelerated, is_linear, why_left
from tilewright.torch.loss import head
from tilewright.torch.models import require_module
from tilewright.torch.moe import hugging_face as experts
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.subclasses import why_underivable

_NOT_CHOSEN = "accelerate has not been called on it, or its filter left it out"


class Entry(NamedTuple):
    name: str
    """The module's, as in `named_modules`."""
    kind: Literal["layer", "block", "head", "experts"]
    status: Literal["swapped", "fused", "left"]
    detail: str
    """How it runs, or why it was left."""


@dataclass(frozen=True)
class Report:
    entries: tuple[Entry, ...]
    parameters: int
    """A quantised weight counts for its elements, and a shared one once."""
    reached: int
    """Those in the layers and the experts that run on Tilewright's kernels."""

    @property
    def share(self) -> float:
        return self.reached / self.parameters if self.parameters else 0.0

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __repr__(self) -> str:
        """Entries that differ only in the indices in their names share a row."""
        groups: dict[Entry, list[str]] = {}
        for entry in self.entries:
            groups.setdefault(entry._replace(name=re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.name)), []).append(
                entry.name
            )
        rows: list[tuple[str, ...]] = [("module", "count", "kind", "status", "detail")]
        for (pattern, *cells), names in groups.items():
            rows.append((pattern if len(set(names)) > 1 else names[0] or "(model)", str(len(names)), *cells))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        summary = f"{self.share:.1%} of the parameters are reached: {self.reached:,} of {self.parameters:,}"
        return "\n".join([*lines, summary])


def report(model: nn.Module) -> Report:
    """What runs on Tilewright's kernels, what does not, and why. Print it, or iterate over its entries."""
    require_module(model)
    entries, why_experts, why_heads = list[Entry](), experts.survey(model), head.survey(model)
    sizes, reached = dict[int, int](), set[int]()
    for name, module in model.named_modules():
        own = list(_blocks(name, module))
        if is_linear(module):
            own.append(_layer(name, module))
        if name in why_heads:
            reason = why_heads[name]
            own.append(Entry(name, "head", "left" if reason else "fused", reason or "with its loss, in training"))
        if name in why_experts:
            reason = why_experts[name]
            own.append(Entry(name, "experts", "left" if reason else "swapped", reason or "grouped products"))
        if any(each.status == "swapped" for each in own):
            reached.update(_sizes(module, recurse=True))
        sizes.update(_sizes(module, recurse=False))
        entries += own
    return Report(tuple(entries), sum(sizes.values()), sum(sizes.get(each, 0) for each in reached))


def _sizes(module: nn.Module, recurse: bool) -> dict[int, int]:
    sizes = {id(each): each.numel() for each in module.parameters(recurse) if not nn.parameter.is_lazy(each)}
    return sizes | ({id(module.words): prod(module.description.shape)} if isinstance(module, Quantised) else {})


def _layer(name: str, layer: nn.Module) -> Entry:
    if reason := why_left(layer) or (None if is_accelerated(layer) else _NOT_CHOSEN):
        return Entry(name, "layer", "left", reason)
    format = layer.description.format if isinstance(layer, Quantised) else "dense"
    return Entry(name, "layer", "swapped", f"{format}, batch-invariant" if layer.batch_invariant else format)


def _blocks(name: str, module: nn.Module) -> Iterator[Entry]:
    """A gated site comes before its gate's own, which is tried only if the whole cannot be fused."""
    latest: dict[tuple[Program, int], Entry] = {}
    for site, frame in sites_in(module):
        whole = latest.get(activation := (frame.program, site.activation.result))
        if _is_mlp(site, frame) and not (whole and whole.status == "fused"):
            latest[activation] = entry = _block(name, module, site, frame)
            if not whole or entry.status == "fused":
                yield entry


def _block(name: str, module: nn.Module, site: Site, frame: Frame) -> Entry:
    if isinstance(block := block_at(site, frame), str):
        return Entry(name, "block", "left", f"it has {block}")
    if isinstance(obstacle := operands_of(block), str):
        return Entry(name, "block", "left", f"it has {obstacle}")
    if "forward" in vars(module):
        return Entry(name, "block", "left", "its forward has been replaced")
    if not is_fused(module):
        reason = why_underivable(parametrize.type_before_parametrizations(module))
        return Entry(name, "block", "left", reason or "accelerate has not been called on it")
    return Entry(name, "block", "fused", _formula(block, site, frame))


def _is_mlp(site: Site, frame: Frame) -> bool:
    """Any two calls in a row make a site. Those of a layer and then a norm are not worth an entry."""
    layer, activation = frame.look_up(site.layers[0].callee), frame.look_up(site.activation.callee)
    is_activation = activation_name(activation, site.activation) or "activation" in type(activation).__module__
    return bool(is_activation) and isinstance(layer, nn.Module) and any(map(is_linear, layer.modules()))


def _formula(block: Block, site: Site, frame: Frame) -> str:
    hidden = f"{block.activation}(gate(x)) * up(x)" if site.is_gated else f"{block.activation}(up(x))"
    if isinstance(block.layers[0], Quantised):
        return f"{hidden}, in inference"
    down = down_after(site, frame)[0]
    return hidden if down is None else f"down({hidden})"
