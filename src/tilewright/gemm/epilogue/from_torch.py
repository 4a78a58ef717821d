"""PyTorch's elementwise functions in the operations of an epilogue, so that code for tensors can be traced."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from tilewright.gemm.epilogue.activations import NAMED, hardsigmoid, hardtanh
from tilewright.gemm.epilogue.operations import (
    FUNCTIONS,
    OPERATIONS,
    Function,
    Symbolic,
    call,
    clip,
    expm1,
    minimum,
    softplus,
    where,
)

_Function = TypeVar("_Function", bound=Function)


def constant_when_compiled(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def torch_name(function: Callable[..., Any]) -> str:
    """An operator, as in `tensor + acc`, arrives as a method of the tensor."""
    name = function.__name__.strip("_")
    is_method = function.__qualname__.startswith("Tensor")
    return "Tensor.where" if is_method and name == "where" else name  # That takes its condition second.


def _binary(op: str) -> Function:
    return lambda input, other: call(op, input, other)


def _never_in_place(function: Function) -> Function:
    def without_flag(*args: Any, inplace: bool = False, **options: Any) -> Any:
        return function(*[arg for arg in args if type(arg) is not bool], **options)

    return without_flag


def _elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(minimum(x, 0.0)))  # An overflow, though unselected, would make NaN gradients.


def _softplus(x: Any, beta: Any = 1, threshold: Any = 20) -> Any:
    scaled = x if beta == 1 else x * beta
    return where(scaled > threshold, x, softplus(x) if beta == 1 else softplus(scaled) / beta)


TORCH_FUNCTIONS: dict[str, Function] = {
    **{name: function for name, function in FUNCTIONS.items() if name != "cast"},
    **{name: _binary(name) for name, operation in OPERATIONS.items() if operation.arity == 2},
    **{name: _never_in_place(NAMED[name]) for name in ("relu", "leaky_relu", "silu", "relu6", "hardswish", "mish")},
    "hardtanh": _never_in_place(hardtanh),
    "hardsigmoid": _never_in_place(hardsigmoid),
    "elu": _never_in_place(_elu),
    **{name: partial(call, name) for name in ("neg", "square")},
    **dict.fromkeys(("clamp", "clip"), lambda x, min=None, max=None: clip(x, min, max)),
    "clamp_min": lambda x, min: clip(x, low=min),
    "clamp_max": lambda x, max: clip(x, high=max),
    "truediv": _binary("div"),
    "floor_divide": _binary("floordiv"),
    "remainder": _binary("mod"),
    "pow": lambda x, exponent: x**exponent if isinstance(x, Symbolic) else call("pow", x, exponent),
    "reciprocal": lambda x: 1 / x,
    "log_sigmoid": lambda x: -softplus(-x),
    "softsign": lambda x: x / (abs(x) + 1),
    "softplus": _softplus,
}
"""By their names in `torch` and `torch.nn.functional`, with their arguments there."""
