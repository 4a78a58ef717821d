"""PyTorch's reductions, as an epilogue's."""

import operator
from math import prod
from typing import NamedTuple

import torch
from torch.fx import Node

from tilewright.torch.backend.nodes import argument, aten, is_tensor, origin, same_shape, value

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
    columns: int | None = None
    """If it takes only so many of the source's first columns, as after Inductor has padded a product."""


def axes_of(node: Node) -> tuple[int, ...]:
    """Of a reduction's input."""
    rank = value(node.args[0]).ndim
    axes = None if node.target in _OF_ALL else argument(node, "dim")
    axes = [axes] if isinstance(axes, int) else axes or range(rank)
    return tuple(sorted(axis % max(rank, 1) for axis in axes))


def reduction_at(node: Node) -> Reduction | None:
    reduction = _as_written(node)
    return reduction and (_before_trimming(reduction) or reduction)


def _as_written(node: Node) -> Reduction | None:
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
    if total.source.target is not aten.exp.default or total.axes != (value(total.source).ndim - 1,):
        return None
    difference = total.source.args[0]
    if difference.target is not aten.sub.Tensor or difference.kwargs:
        return None
    logits, shift = difference.args
    if not all(isinstance(each, Node) and is_tensor(each) for each in (logits, shift)):
        return None
    is_shift = same_shape(value(shift).shape, (*value(logits).shape[:-1], 1))
    return Reduction("logsumexp", logits, total.axes, shift=shift) if is_shift else None


def _before_trimming(reduction: Reduction) -> Reduction | None:
    if not is_tensor(reduction.source) or reduction.axes != (value(reduction.source).ndim - 1,):
        return None
    source, columns = origin(reduction.source), value(reduction.source).shape[-1]
    if source.target is not aten.slice.Tensor or not isinstance(columns, int):
        return None
    whole, last = source.args[0], value(source).ndim - 1
    keeps_rows = same_shape(value(source).shape, (*value(whole).shape[:-1], columns))
    keeps_first = argument(source, "start") in (0, None) and argument(source, "step") == 1
    return reduction._replace(source=whole, axes=(last,), columns=columns) if keeps_rows and keeps_first else None
