"""The activations that go by a name."""

from typing import Any

from tilewright.gemm.epilogue.operations import Function, gelu, leaky_relu, relu, sigmoid, silu, softplus, tanh, where


def hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    """Unlike `clip`, it has no slope at its bounds."""
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def hardsigmoid(x: Any) -> Any:
    return hardtanh(x + 3.0, 0.0, 6.0) / 6.0


NAMED: dict[str, Function] = {
    "relu": relu,
    "leaky_relu": leaky_relu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
    "silu": silu,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu2": lambda x: relu(x) ** 2,
    "relu6": lambda x: hardtanh(x, 0.0, 6.0),
    "hardswish": lambda x: x * hardsigmoid(x),
    "mish": lambda x: x * tanh(softplus(x)),
}
ALIASES = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"),
}
"""As Hugging Face's configurations spell them."""


def named(name: str) -> Function:
    if (function := NAMED.get(ALIASES.get(name, name))) is None:
        raise unknown(name)
    return function


def unknown(activation: Any) -> Exception:
    error = ValueError if isinstance(activation, str) else TypeError
    names = ", ".join(map(repr, NAMED))
    return error(f"activation must be one of {names}, or an elementwise function or module, but is {activation!r}")
