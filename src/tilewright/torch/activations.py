"""Recognises activations. An operator takes no functions, so each goes by a name, or else by its formula as text."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilewright as tw
from tilewright.gemm.epilogue.activations import ALIASES, NAMED, unknown
from tilewright.gemm.epilogue.encoding import decode
from tilewright.gemm.epilogue.formula import Formula, Node
from tilewright.gemm.epilogue.from_torch import constant_when_compiled
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.rewriting import replay
from tilewright.gemm.epilogue.trace import trace
from tilewright.torch.fused.tracing import text_of, traced
from tilewright.torch.fused.unfused import evaluate

_LEAK = 0.01


class Activation(NamedTuple):
    fused: Callable[[Any], Any]
    """For the epilogue."""
    unfused: Callable[[Tensor], Tensor]


def _in_pytorch(fused: Callable[[Any], Any], x: Tensor) -> Tensor:
    formula, arrays, _, scalars = trace(1, 1, None, fused, ())
    return evaluate(formula, [x], arrays, scalars)[0].to(x.dtype)


def _is_pointwise(formula: Formula) -> bool:
    """Whether it has one result, which only the first product and some numbers decide."""
    others = [x for x in formula.nodes if x.op not in OPERATIONS and x.op != "scalar" and x != Node("product", (), 0)]
    return len(formula.results) == 1 and not others


@lru_cache(256)
def _from_text(text: str) -> Activation:
    """It is a JSON list: the numbers, and then an encoded formula of one product."""
    try:
        scalars, encoded = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise unknown(text) from None
    formula = decode(encoded)
    if not _is_pointwise(formula) or any(number >= len(scalars) for number, _ in formula.leaves("scalar").values()):
        raise unknown(text)

    def fused(x: Any) -> Any:
        return replay(formula, [x], [], [x.tracer.lift(each) for each in scalars])[formula.results[0]]

    return Activation(fused, partial(_in_pytorch, fused))


class _Activations(dict[str | None, Activation]):
    def __missing__(self, text: str) -> Activation:
        return _from_text(text)


ACTIVATIONS = _Activations({name: Activation(function, function) for name, function in NAMED.items()})
ACTIVATIONS[None] = Activation(lambda x: x, lambda x: x)

_NAMES = {name: name for name in NAMED} | ALIASES
_FUNCTIONS = [(getattr(each, name), name) for name in NAMED for each in (functional, tw, torch) if hasattr(each, name)]
_GELU_NAMES = {"none": "gelu", "tanh": "gelu_tanh"}
_MODULE_NAMES = {
    "ReLU": "relu",
    "ReLU6": "relu6",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
    "Mish": "mish",
    "Hardswish": "hardswish",
    "MishActivation": "mish",
    "SiLUActivation": "silu",
    "QuickGELUActivation": "quick_gelu",
    "ReLUSquaredActivation": "relu2",
    **dict.fromkeys(("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"), "gelu_tanh"),
}
_WRAPPERS = {"GELUActivation": "gelu", "GELUTanh": "gelu_tanh", "PytorchGELUTanh": "gelu_tanh"}
"""Each calls its `act`, which is a function, or else its own method for that activation."""
_PURE_MODULES = (
    *("LeakyReLU", "ELU", "Hardtanh", "Hardsigmoid", "Softplus", "Softsign", "LogSigmoid"),
    *("LaplaceActivation", "SqrtSoftplusActivation"),
)
"""Calling these has no other effect, so it is safe to trace them unasked."""
_LIBRARIES = ("torch.nn.modules.activation", "transformers.activations")


def name_of(activation: Any) -> str | None:
    """The key in `ACTIVATIONS` of a name, or of any function or module that can be traced. None is no activation."""
    if name := known_name(activation):
        return name
    if not callable(activation):
        raise unknown(activation)
    return _traced_name(activation)


def known_name(activation: Any) -> str | None:
    """As `name_of`, but it runs nobody's code to find out. None if that would take."""
    kind = type(activation)
    if kind is partial:
        is_gelu = _function_name(activation.func) == "gelu" and not activation.args and len(activation.keywords) == 1
        return _GELU_NAMES.get(activation.keywords.get("approximate")) if is_gelu else None
    if not isinstance(activation, nn.Module):
        return _NAMES.get(activation) if isinstance(activation, str) else _function_name(activation)
    if kind.__module__ not in _LIBRARIES:
        return None
    if kind is nn.GELU:
        return _GELU_NAMES.get(activation.approximate)
    if kind is nn.LeakyReLU and activation.negative_slope == _LEAK:
        return "leaky_relu"
    if kind.__name__ in _WRAPPERS:
        is_own = getattr(activation.act, "__self__", None) is activation
        return _WRAPPERS[kind.__name__] if is_own else known_name(activation.act)
    if kind.__name__ in _PURE_MODULES:
        return _traced_name(partial(kind.forward, activation))
    return _MODULE_NAMES.get(kind.__name__)


def _function_name(function: Any) -> str | None:
    for known, name in _FUNCTIONS:  # Dynamo cannot hash a lambda.
        if known is function:
            return name
    return None


def _traced_name(activation: Callable[[Any], Any]) -> str | None:
    formula, arrays, _, scalars = traced(activation, ())
    if arrays:
        raise TypeError(
            f"activation: {activation!r} reads a tensor; pass it to tilewright.torch.matmul as the epilogue"
        )
    if formula.returns_tuple or not _is_pointwise(formula):
        raise TypeError(f"activation: {activation!r} must give one value for each element, from that element alone")
    if formula.results == (0,):
        return None
    if torch.compiler.is_dynamo_compiling():  # The numbers become part of the text, so the graph must guard on them.
        scalars = tuple(map(torch.fx.experimental.symbolic_shapes.guard_scalar, scalars))
    return _with_numbers(scalars, text_of(formula))


@constant_when_compiled
def _with_numbers(scalars: tuple[Any, ...], formula: str) -> str:
    return json.dumps([scalars, formula])
