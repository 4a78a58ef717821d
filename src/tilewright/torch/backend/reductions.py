"""PyTorch's reductions, as an epilogue's."""

import operator
from math import prod
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright.torch.backend.nodes import argument, aten, equal, is_tensor, value

_OF_AXES = {aten.sum.dim_IntList: "sum", aten.mean.dim: "sum", aten.amax.default: "max", aten.amin.default: "min"}
_OF_AXES |= {aten.argmax.default: "argmax", aten.argmin.default: "argmin"}
_OF_ALL = {aten.sum.default: "sum", aten.mean.default: "sum", aten.max.default: "max", aten.min.default: "min"}
_OF_PAIRS = {aten.max.dim: ("max", "argmax"), aten.min.dim: ("min", "argmin")}
_UNFUSED = {aten.var_mean.correction, aten.var.correction, aten.any.dim, aten.any.dims}
REDUCTIONS = {*_OF_AXES, *_OF_ALL, *_OF_PAIRS, *_UNFUSED}
"""The usual ones that Inductor fuses."""


class Reduction(NamedTuple):
    op: str
    source: Node
    axes: tuple[int, ...]
    scale: float = 1.0
    shift: Node | None = None
    """A softmax's `sum(exp(source - shift))` is fused as the log-sum-exp of the source, from which it follows."""


def axes_of(node: Node) -> tuple[int, ...]:
    """Of a reduction's input."""
    rank = value(node.args[0]).ndim
    axes = None if node.target in _OF_ALL else argument(node, "dim")
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted(axis % max(rank, 1) for axis in axes))


def reduction_at(node: Node) -> Reduction | None:
    if node.target is operator.getitem and (pair := node.args[0]).target in _OF_PAIRS:
        return Reduction(_OF_PAIRS[pair.target][node.args[1]], pair.args[0], axes_of(pair))
    op = _OF_AXES.get(node.target) or _OF_ALL.get(node.target)
    if op is None or not is_tensor(source := node.args[0]) or not value(source).is_floating_point():
        return None
    reduction = Reduction(op, source, axes_of(node))
    if node.target.overloadpacket is aten.mean:
        count = prod(value(source).shape[axis] for axis in reduction.axes)
        return None if isinstance(count, torch.SymInt) else reduction._replace(scale=1 / max(count, 1))
    return (op == "sum" and _as_log_sum_exp(reduction)) or reduction


def _as_log_sum_exp(total: Reduction) -> Reduction | None:
    if total.source.target is not aten.exp.default:
        return None
    difference = total.source.args[0]
    if difference.target is not aten.sub.Tensor or difference.kwargs:
        return None
    logits, shift = difference.args
    if not all(isinstance(each, Node) and is_tensor(each) for each in (logits, shift)):
        return None
    shape = value(shift).shape
    is_shift = len(shape) == value(logits).ndim and all(equal(shape[axis], 1) for axis in total.axes)
    return Reduction("logsumexp", logits, total.axes, shift=shift) if is_shift else None
