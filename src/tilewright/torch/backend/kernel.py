"""One cut of a region as a call of `torch.ops.tilewright.fused`, and the rewrite that puts it in the graph."""

import operator
from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Node

import tilewright as tw
from tilewright.gemm.epilogue.encoding import encode
from tilewright.gemm.epilogue.reductions import Along
from tilewright.torch.backend import pointwise
from tilewright.torch.backend.algebra import Simplifier
from tilewright.torch.backend.nodes import (
    CONVERT,
    RESHAPES,
    Shape,
    aten,
    erase_unused,
    hoist,
    insert_call,
    same_shape,
    value,
)
from tilewright.torch.backend.region import Region
from tilewright.torch.fused.operator import FUSED

_IDENTITIES = {"sum": 0.0, "max": -inf, "argmax": -inf, "logsumexp": -inf, "min": inf, "argmin": inf}
_EQUALITIES = (aten.eq.Tensor, aten.ne.Tensor)
"""Inductor computes these again in its own arithmetic, in which it found the maximum that they look for."""


class Input(NamedTuple):
    node: Node
    shape: Shape
    """To which it is reshaped."""


class Kernel:
    def __init__(self, region: Region, results: Sequence[Node]) -> None:
        self.region, self.frame, self.results = region, region.frame, results
        self._tracer, self._traced = Simplifier(), dict[tuple[Node, str], Any]()
        self._products = {each.node: number for number, each in enumerate(region.products)}
        reductions = [region.reductions[each] for each in results if each in region.reductions]
        members = [each for each in region.members if not results[-1] < each]
        # A softmax or an argmax must agree with the values that are stored beside it, and so must a mask.
        self._rounds_results = any(x.op != "sum" for x in reductions) or any(map(pointwise.is_comparison, members))

        elements = [self._elements(each) for each in results]
        self.shape = self._shape()
        self.trace = self._tracer.finish(tuple(map(self._result, results, elements)), has_epilogue=True)
        self.dtypes = [self._dtype(each) for each in results]

    # ---- The formula

    def _elements(self, result: Node) -> Any:
        """Those that it stores or reduces."""
        if not (reduction := self.region.reductions.get(result)):
            return self._compute(result, value(result).shape)
        elements = self._read(reduction.source, value(reduction.source).shape) * reduction.scale
        if reduction.columns is None:
            return elements
        return tw.where(tw.column_index(elements) < reduction.columns, elements, _IDENTITIES[reduction.op])

    def _result(self, result: Node, elements: Any) -> Any:
        if not (reduction := self.region.reductions.get(result)):
            return elements
        covered = self.frame.whole_groups(reduction.axes, value(reduction.source).shape)
        assert covered
        groups = zip(self.frame.groups(self.shape), covered, strict=True)
        axes = tuple(axis - len(self.shape) for group, is_reduced in groups if is_reduced for axis in group)
        return self._tracer.record(reduction.op, (elements,), Along(axes if len(axes) > 1 else axes[0]))

    def _dtype(self, result: Node) -> Any:
        reduction, dtype = self.region.reductions.get(result), value(result).dtype
        return torch.promote_types(dtype, torch.float32) if reduction and reduction.shift else dtype

    def _read(self, node: Node, shape: Shape) -> Any:
        """Its value, for a user that has that shape."""
        traced, dtype = self._compute(node, shape), value(node).dtype
        is_rounded = config.emulate_precision_casts or (self._rounds_results and node in self.results)
        return tw.cast(traced, dtype) if is_rounded and dtype.itemsize == 2 else traced

    def _compute(self, node: Node, shape: Shape) -> Any:
        if (key := (node, str(tuple(shape)))) not in self._traced:
            self._traced[key] = self._tracer.lift(self._translate(node, shape))
        return self._traced[key]

    def _translate(self, node: Node, shape: Shape) -> Any:
        if node in self._products:
            product = self.region.products[self._products[node]]
            acc = self._tracer.record("product", (), self._products[node])
            return product.finish(acc, *(self._read(each, shape) for each in product.addends))
        if (constant := pointwise.constant_at(node)) is not None:
            return constant
        if node.target is aten.expand.default:
            return self._read(node.args[0], shape)
        is_whole = same_shape(value(node).shape, shape)
        if node.target in RESHAPES and is_whole and self.frame.holds(source_shape := value(node.args[0]).shape):
            return self._read(node.args[0], source_shape)
        if node in self.region.members or ((is_whole or node.target is CONVERT) and self._recomputes(node)):
            return pointwise.translate(node, lambda each: self._read(each, shape))
        return self._tracer.array((node, shape), node.name)

    def _recomputes(self, node: Node) -> bool:
        """What Inductor would never have stored, such as an activation in the backward pass, is computed here too."""
        is_translatable = pointwise.is_translatable(node, self.frame.product.result)
        return is_translatable and node.target not in _EQUALITIES and self.region.consumers.is_inlined(node)

    # ---- The call

    def _shape(self) -> Shape:
        """The product's own, unless an operand fits only another."""
        for node, seen_in in self._tracer.arrays:
            if self.frame.broadcast(value(node).shape, seen_in, self.frame.shape) is None:
                return tuple(seen_in)
        return self.frame.shape

    def inputs(self) -> list[Input] | None:
        """A, each B, and the operands. None if no one shape suits all of those."""
        first = self.frame.product
        inputs = [Input(first.a, (*self.shape[:-1], value(first.a).shape[-1]))]
        batch = self.shape[:-2] if first.is_batched else ()
        inputs += [Input(each.b, (*batch, *value(each.b).shape[-2:])) for each in self.region.products]
        for node, seen_in in self.trace.arrays:
            if (shape := self.frame.broadcast(value(node).shape, seen_in, self.shape)) is None:
                return None
            inputs.append(Input(node, shape))
        return inputs

    def rewrite(self) -> None:
        first, inputs, count = self.frame.product, self.inputs(), len(self.region.products)
        assert inputs
        for each in inputs:
            hoist(each.node, first.node)
        a, *others = [self.frame.reshape(*each) for each in inputs]
        bs, operands = others[:count], others[count:]
        if first.transposes_b:
            bs = [insert_call(first.node, aten.permute.default, each, [1, 0]) for each in bs]
        epilogue = operands, encode(self.trace.formula), list(self.trace.scalars), self.dtypes
        call = insert_call(first.node, FUSED, a, bs[0], bs[1] if count > 1 else None, *epilogue)
        replacements: dict[Node, Node] = {}
        for place, result in enumerate(self.results):
            stored = insert_call(first.node, operator.getitem, call, place)
            if (reduction := self.region.reductions.get(result)) and (shift := reduction.shift):
                replacements[result] = self._shifted_sum(result, stored, replacements.get(shift, shift))
            else:
                replacements[result] = self.frame.reshape(stored, value(result).shape)
            result.replace_all_uses_with(replacements[result])
        erase_unused(self.results)

    def _shifted_sum(self, result: Node, log_sum_exp: Node, shift: Node) -> Node:
        excess = insert_call(result, aten.sub.Tensor, self.frame.reshape(log_sum_exp, value(shift).shape), shift)
        total = insert_call(result, CONVERT, insert_call(result, aten.exp.default, excess), value(result).dtype)
        return total if value(total).ndim == value(result).ndim else insert_call(result, aten.squeeze.dim, total, -1)
