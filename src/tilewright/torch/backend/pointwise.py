"""PyTorch's pointwise operators, in an epilogue's arithmetic. These are what Inductor's decompositions leave."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

import tilewright as tw
from tilewright.torch.backend.nodes import CONVERT, aten, is_tensor, value

Function = Callable[..., Any]


def _overloads(table: dict[str, Function], *overloads: str) -> dict[Any, Function]:
    return {getattr(getattr(aten, name), each): function for name, function in table.items() for each in overloads}


def _add(x: Any, y: Any, alpha: float = 1) -> Any:
    return x + y * float(alpha)


def _subtract(x: Any, y: Any, alpha: float = 1) -> Any:
    return x - y * float(alpha)


def _power(x: Any, exponent: Any) -> Any:
    if exponent == -0.5:
        return tw.rsqrt(x)
    return x ** (int(exponent) if float(exponent).is_integer() and abs(exponent) <= 64 else exponent)


_OWN_NAMES = "exp expm1 log log1p sqrt rsqrt sin cos erf tanh sigmoid relu maximum minimum round floor ceil"
_ARITHMETIC: dict[Any, Function] = {
    **_overloads({name: getattr(tw, name) for name in _OWN_NAMES.split()}, "default"),
    **_overloads({"add": _add, "sub": _subtract, "mul": operator.mul, "div": operator.truediv}, "Tensor", "Scalar"),
    **_overloads({"clamp_min": tw.maximum, "clamp_max": tw.minimum}, "default", "Tensor"),
    aten.abs.default: abs,
    aten.neg.default: lambda x: x * -1.0,
    aten.reciprocal.default: lambda x: 1.0 / x,
    aten.sign.default: lambda x: tw.where(x > 0.0, 1.0, tw.where(x < 0.0, -1.0, 0.0)),  # PyTorch's is 0 for a NaN.
    aten.pow.Tensor_Scalar: _power,
    aten.clone.default: lambda x, memory_format=None: x,
    CONVERT: lambda x, dtype: x,  # As in Inductor's kernels, a value is rounded only when it is stored.
}
"""From floats to a float."""
_COMPARISONS: dict[Any, Function] = {
    **_overloads({name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}, "Tensor", "Scalar"),
    aten.isnan.default: tw.isnan,
}
"""From floats to a bool."""
_LOGIC: dict[Any, Function] = {
    **_overloads({"logical_and": operator.and_, "logical_or": operator.or_, "logical_xor": operator.xor}, "default"),
    **_overloads({"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}, "Tensor"),
    **_overloads({"logical_not": operator.invert, "bitwise_not": operator.invert}, "default"),
}
"""From bools to a bool."""
_WHERE = aten.where.self
_CONSTANTS = {aten.full.default: 1, aten.scalar_tensor.default: 0}
"""With the place of the argument that fills each."""


def constant_at(node: Node) -> float | bool | None:
    if node.target not in _CONSTANTS or not isinstance(number := node.args[_CONSTANTS[node.target]], int | float):
        return None
    return bool(number) if value(node).dtype is torch.bool else float(number)


def is_comparison(node: Node) -> bool:
    return node.target in _COMPARISONS


def fits(node: Node, result: Any) -> bool:
    """Whether the epilogue of a product with that result can hold it. One f64 would widen all of its arithmetic."""
    floats = (torch.float64,) if result.dtype is torch.float64 else (torch.float32, torch.float16, torch.bfloat16)
    return is_tensor(node) and value(node).dtype in (*floats, torch.bool) and value(node).device == result.device


def is_translatable(node: Node, result: Any) -> bool:
    if not all(fits(each, result) for each in (node, *node.all_input_nodes)):
        return False
    if node.target in _LOGIC:
        return all(value(each).dtype is torch.bool for each in node.all_input_nodes)
    if value(node).dtype is torch.bool:
        return node.target in _COMPARISONS
    return node.target in _ARITHMETIC or node.target is _WHERE


def translate(node: Node, traced: Callable[[Node], Any]) -> Any:
    """`traced` gives the value of each of its inputs."""

    def as_float(arg: Any) -> Any:
        if not isinstance(arg, Node):
            return float(arg) if isinstance(arg, int) else arg
        return tw.where(traced(arg), 1.0, 0.0) if value(arg).dtype is torch.bool else traced(arg)

    if node.target in _LOGIC:
        return _LOGIC[node.target](*map(traced, node.args))
    if node.target is _WHERE:
        return tw.where(traced(node.args[0]), *map(as_float, node.args[1:]))
    function = _ARITHMETIC.get(node.target) or _COMPARISONS[node.target]
    return function(*map(as_float, node.args), **node.kwargs)
