"""Every operation of an epilogue, as one record, and the public functions that apply them.

Tracing, the text parser, typing, kernels, gradients, `tw.check`, the fuzzer and exports all read these records. So a
new function needs its docstring and its record here, and its name in `tilewright/__init__.py`.
"""

import math
import numbers
import operator
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tilewright.compiler.ir.types import BOOL, as_dtype
from tilewright.compiler.writer import elementary, trigonometry
from tilewright.compiler.writer.values import Value, apply, constant, select
from tilewright.gemm.epilogue import host

Function: TypeAlias = Callable[..., Any]
KindRule: TypeAlias = Literal["comparison", "logical", "selection", "exact", "real"]
"""A comparison gives a bool, and a real operation a float. The rest give the widest of their arguments' kinds (bool,
int, float), but an exact one at least an int. A logical one takes no floats."""

_MAX_UNROLLED_POWER = 64


class Operation(NamedTuple):
    name: str
    """It is part of the keys in the tuning store."""
    arity: int
    result: KindRule
    reference: Function
    """On NumPy arrays. It checks `lower`, so they must share no code."""
    lower: Callable[..., Value] | None = None
    """Takes the kernel's writer, and the arguments in one type. None is the IR's operation of this name."""
    function: Function | None = None
    """The public one, which text calls by its name."""
    python_operator: Function | None = None
    symbol: str = ""
    """Between its two arguments, in text and in descriptions."""
    ufunc: np.ufunc | None = None
    cost: int = 1
    """Roughly, in instructions."""
    is_signed: bool = False
    """Whether it can make a negative number of unsigned ones."""
    ulps: int = 0
    """The error that it may add to a float."""
    turning_points: tuple[float, ...] = ()
    """The first arguments at which it stops being monotonic, or its domain ends."""
    pole: int | None = None
    """The argument at whose zero it is unbounded."""
    is_sigmoidal: bool = False
    """Whether it scales its argument first, so that its tails magnify a rounding, and may flush a tiny factor."""
    is_wave: bool = False
    """Whether it swings between -1 and 1, with turning points that are π apart and too many to list."""
    derivative: Function | None = None
    """From the result's gradient, the result and the arguments, to the argument's gradient, or a tuple of several.
    It is written in traced arithmetic, and follows PyTorch at kinks and ties."""
    expansion: Function | None = None
    """In place of a derivative: the same function in other operations, whose work its derivative can then share."""


class Symbolic:
    """An epilogue's traced value, or a written kernel's. Its `tracer` records what the functions do to it."""

    __slots__ = ("node", "tracer")
    tracer: Any

    def __pow__(self, exponent: Any) -> Any:
        power = as_scalar(exponent)
        if power == 0.5:
            return self.tracer.record("sqrt", (self,))
        if power is None or not 1 <= abs(power) <= _MAX_UNROLLED_POWER or power != int(power):
            return self.tracer.record("pow", (self, exponent))
        base: Any = self.tracer.record("float", (self,)) if isinstance(power, float) or power < 0 else self
        product = base
        for bit in f"{abs(int(power)):b}"[1:]:  # Square and multiply, after the leading one.
            product = product * product * base if bit == "1" else product * product
        return product if power > 0 else 1 / product


def as_scalar(value: Any) -> int | float | None:
    """`value` as a Python number or bool, or None if it is not a real scalar."""
    if type(value) in (float, int, bool):
        return value  # type: ignore[no-any-return]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return None


def has_tensor(*args: Any) -> bool:
    torch = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    return torch is not None and any(isinstance(arg, torch.Tensor) for arg in args)


def call(name: str, *args: Any) -> Any:
    """Records the operation if an argument is traced. Given arrays, tensors or numbers, it computes at once."""
    for arg in args:
        if isinstance(arg, Symbolic):
            return arg.tracer.record(name, args)
    if has_tensor(*args):
        from tilewright.gemm.epilogue import tensors

        return tensors.compute(name, OPERATIONS[name].result == "real", *args)
    return OPERATIONS[name].reference(*args)


# ---- The public functions


def relu(x: Any) -> Any:
    """max(x, 0)."""
    return call("relu", x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    """x, times `negative_slope` where it is not above zero."""
    return where(call("leaks", x, 0), x * negative_slope, x)


def gelu(x: Any, approximate: Literal["none", "tanh"] = "none") -> Any:
    """x times the normal distribution function of x, or its usual tanh approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", but is {approximate!r}')
    return call("gelu" if approximate == "none" else "gelu_tanh", x)


def silu(x: Any) -> Any:
    """x * sigmoid(x)."""
    return call("silu", x)


def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x))."""
    return call("sigmoid", x)


def softplus(x: Any) -> Any:
    """log(1 + exp(x)), which never overflows."""
    return call("softplus", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent."""
    return call("tanh", x)


def exp(x: Any) -> Any:
    """e to the power of x."""
    return call("exp", x)


def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near zero."""
    return call("expm1", x)


def log(x: Any) -> Any:
    """The natural logarithm."""
    return call("log", x)


def log1p(x: Any) -> Any:
    """log(1 + x), accurate near zero."""
    return call("log1p", x)


def sqrt(x: Any) -> Any:
    """The square root."""
    return call("sqrt", x)


def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return call("rsqrt", x)


def sin(x: Any) -> Any:
    """The sine of x radians."""
    return call("sin", x)


def cos(x: Any) -> Any:
    """The cosine of x radians."""
    return call("cos", x)


def erf(x: Any) -> Any:
    """The error function."""
    return call("erf", x)


def maximum(x: Any, y: Any) -> Any:
    """The greater of the two; NaN if either is."""
    return call("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The lesser of the two; NaN if either is."""
    return call("minimum", x, y)


def clip(x: Any, low: Any = None, high: Any = None) -> Any:
    """x, kept within the bounds that are not None."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def where(condition: Any, x: Any, y: Any) -> Any:
    """x where the condition holds, and y elsewhere."""
    if (isinstance(x, Symbolic) or isinstance(y, Symbolic)) and as_scalar(condition) is not None:
        return x if condition else y
    return call("where", condition, x, y)


def round(x: Any) -> Any:
    """The nearest whole number; ties go to the even one."""
    return call("round", x)


def floor(x: Any) -> Any:
    """The greatest whole number that is at most x."""
    return call("floor", x)


def ceil(x: Any) -> Any:
    """The least whole number that is at least x."""
    return call("ceil", x)


def sign(x: Any) -> Any:
    """-1, 0 or 1; NaN if x is."""
    return call("sign", x)


def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return call("isnan", x)


def cast(x: Any, dtype: Any) -> Any:
    """x rounded to `dtype`; integers saturate. As an epilogue's last step, it sets that result's type."""
    target = as_dtype(dtype, "dtype")
    if has_tensor(x):
        from tilewright.gemm.epilogue import tensors

        return tensors.cast(x, target)
    return x.tracer.record("cast", (x,), target) if isinstance(x, Symbolic) else host.cast(x, target)[()]


# ---- The records

OPERATIONS: dict[str, Operation] = {}
UFUNCS: dict[np.ufunc, str] = {}
FUNCTIONS: dict[str, Function] = {"clip": clip, "leaky_relu": leaky_relu}
"""All that text may call. These two are made of other operations."""


def define(*operations: Operation) -> None:
    for each in operations:
        OPERATIONS[each.name] = each
        if each.ufunc:
            UFUNCS[each.ufunc] = each.name
        if each.function:
            FUNCTIONS[each.function.__name__] = each.function


def _infix(name: str, symbol: str, python: Function, ufunc: np.ufunc, result: KindRule, **rest: Any) -> Operation:
    return Operation(name, 2, result, python, python_operator=python, symbol=symbol, ufunc=ufunc, **rest)


def _floored(name: str, symbol: str, python: Function, ufunc: np.ufunc, part: int, **rest: Any) -> Operation:
    def lower(w: Any, x: Value, y: Value) -> Value:
        return elementary.floor_divmod(w, x, y)[part]

    return _infix(name, symbol, python, ufunc, "exact", lower=lower, ulps=1, turning_points=(0,), pole=1, **rest)


def _prefix(name: str, python: Function, ufunc: np.ufunc, result: KindRule, **rest: Any) -> Operation:
    return Operation(name, 1, result, python, lambda _, x: python(x), python_operator=python, ufunc=ufunc, **rest)


def _extreme(function: Function, ufunc: np.ufunc, wins: Function) -> Operation:
    def lower(_: Any, x: Value, y: Value) -> Value:
        return select(wins(x, y) | x.differs(x) if x.dtype.is_float else wins(x, y), x, y)

    def share(gradient: Any, own: Any, other: Any) -> Any:
        """A tie is split as by `torch.maximum`. A number takes no share, as in `torch.clamp`."""
        kept = gradient if other.is_number else where(own == other, gradient * 0.5, gradient)
        return where(wins(other, own), 0.0, kept)

    def derivative(gradient: Any, _: Any, x: Any, y: Any) -> tuple[Any, Any]:
        return share(gradient, x, y), share(gradient, y, x)

    return Operation(function.__name__, 2, "exact", ufunc, lower, function, ufunc=ufunc, derivative=derivative)


def _elementary(
    function: Function, formula: Function, lower: Function | None, derivative: Function, **rest: Any
) -> Operation:
    reference = host.in_f64(formula)  # NumPy would compute those of 8-bit integers in f16.
    usual: dict[str, Any] = {"ufunc": formula if isinstance(formula, np.ufunc) else None, "cost": 10, "ulps": 4}
    return Operation(function.__name__, 1, "real", reference, lower, function, derivative=derivative, **usual | rest)


def _rounding(function: Function, ufunc: np.ufunc, of_float: Callable[[Value], Value]) -> Operation:
    def reference(x: Any) -> Any:
        return x if np.asarray(x).dtype.kind in "iub" else ufunc(x)

    def lower(_: Any, x: Value) -> Value:
        return of_float(x) if x.dtype.is_float else x

    return Operation(function.__name__, 1, "exact", reference, lower, function, ufunc=ufunc, derivative=_flat)


def _activation(name: str, reference: Function, lower: Function, minimum_at: float | None, **rest: Any) -> Operation:
    turns = () if minimum_at is None else (minimum_at, -1e30)  # x times a sigmoid is NaN at minus infinity.
    rest |= {"cost": 10, "ulps": 8, "turning_points": turns, "is_sigmoidal": True}
    return Operation(name, 1, "real", host.in_f64(reference), lower, **rest)


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _normal_cdf(x: Any) -> Any:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(-x / math.sqrt(2)), np.float64) / 2


def _normal_pdf(x: Any) -> Any:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(x: Any) -> Any:
    return x * _sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, [np.float64])(x)


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, 0)


def _relu(x: Any) -> Any:
    return np.maximum(x, np.zeros((), np.asarray(x).dtype))


def _sign(x: Any) -> Any:
    return x if np.asarray(x).dtype.kind == "b" else np.sign(x)


def _lower_relu(_: Any, x: Value) -> Value:
    return select(x < 0, 0, x)


def _lower_rsqrt(_: Any, x: Value) -> Value:
    return 1 / apply("sqrt", x)


def _lower_sign(_: Any, x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def _lower_isnan(_: Any, x: Value) -> Value:
    return x.differs(x) if x.dtype.is_float else constant(0, BOOL, x.lanes)


def _flat(gradient: Any, result: Any, *args: Any) -> Any:
    return 0.0 if len(args) == 1 else (0.0, 0.0)


def _pow_derivative(gradient: Any, result: Any, x: Any, y: Any) -> tuple[Any, Any]:
    along_x = where(y == 0, 0.0, gradient * y * x ** (y - 1.0))
    return along_x, gradient * where((x == 0) & (y >= 0), 0.0, result * log(x))


def _erf_derivative(gradient: Any, result: Any, x: Any) -> Any:
    return gradient * math.sqrt(8) * call("normal_pdf", x * math.sqrt(2))


def _expanded_gelu_tanh(x: Any) -> Any:
    linear = math.sqrt(8 / math.pi)
    return x * sigmoid(x * (linear + 0.044715 * linear * call("square", x)))


# In the derivatives, `g` is the result's gradient and `r` is the result.
define(
    _infix("add", "+", operator.add, np.add, "exact", ulps=1, derivative=lambda g, r, x, y: (g, g)),
    _infix("sub", "-", operator.sub, np.subtract, "exact", ulps=1, is_signed=True, derivative=lambda g, *_: (g, -g)),
    _infix("mul", "*", operator.mul, np.multiply, "exact", ulps=1, derivative=lambda g, r, x, y: (g * y, g * x)),
    _infix("div", "/", operator.truediv, np.divide, "real", cost=10, ulps=4, turning_points=(0,), pole=1)._replace(
        derivative=lambda g, r, x, y: (g / y, -(g / y) * r)
    ),
    _floored("floordiv", "//", operator.floordiv, np.floor_divide, part=0, derivative=_flat),
    _floored("mod", "%", operator.mod, np.remainder, part=1, derivative=lambda g, r, x, y: (g, -g * (x // y))),
    _infix("pow", "**", operator.pow, np.power, "real", cost=10, ulps=8, pole=0, derivative=_pow_derivative)._replace(
        reference=np.float_power, lower=elementary.power
    ),
    _infix("lt", "<", operator.lt, np.less, "comparison"),
    _infix("le", "<=", operator.le, np.less_equal, "comparison"),
    # `leaky_relu`'s own `<=`, which gives zero PyTorch's slope. The tuning store knows it as `<`.
    Operation("leaks", 2, "comparison", operator.le, lambda _, x, y: x <= y),
    _infix("gt", ">", operator.gt, np.greater, "comparison"),
    _infix("ge", ">=", operator.ge, np.greater_equal, "comparison"),
    _infix("eq", "==", operator.eq, np.equal, "comparison"),
    _infix("ne", "!=", operator.ne, np.not_equal, "comparison"),
    _infix("and", "&", operator.and_, np.bitwise_and, "logical"),
    _infix("or", "|", operator.or_, np.bitwise_or, "logical"),
    _infix("xor", "^", operator.xor, np.bitwise_xor, "logical"),
    _prefix("invert", operator.invert, np.invert, "logical"),
    _prefix("neg", operator.neg, np.negative, "exact", is_signed=True, derivative=lambda g, r, x: -g),
    _prefix("abs", operator.abs, np.absolute, "exact", function=abs, turning_points=(0,))._replace(
        derivative=lambda g, r, x: g * sign(x)
    ),
    _extreme(maximum, np.maximum, operator.gt),
    _extreme(minimum, np.minimum, operator.lt),
    _elementary(exp, np.exp, elementary.exp, lambda g, r, x: g * r),
    _elementary(log, np.log, elementary.log, lambda g, r, x: g / x, turning_points=(0,)),
    _elementary(sqrt, np.sqrt, None, lambda g, r, x: g / (r + r), turning_points=(0,)),
    _elementary(tanh, np.tanh, elementary.tanh, lambda g, r, x: g * (1.0 - r * r)),
    _elementary(expm1, np.expm1, elementary.expm1, lambda g, r, x: g * (r + 1.0)),
    _elementary(log1p, np.log1p, elementary.log1p, lambda g, r, x: g / (x + 1.0), turning_points=(-1,)),
    _elementary(rsqrt, lambda x: 1 / np.sqrt(x), _lower_rsqrt, lambda g, r, x: -0.5 * g * r**3, pole=0),
    _elementary(sin, np.sin, trigonometry.sin, lambda g, r, x: g * cos(x), cost=20, is_wave=True),
    _elementary(cos, np.cos, trigonometry.cos, lambda g, r, x: -g * sin(x), cost=20, is_wave=True),
    _elementary(erf, _erf, elementary.erf, _erf_derivative, cost=20),
    _elementary(softplus, _softplus, elementary.softplus, lambda g, r, x: g * sigmoid(x), cost=20, ulps=8),
    _activation("sigmoid", _sigmoid, elementary.sigmoid, minimum_at=None, function=sigmoid)._replace(
        derivative=lambda g, r, x: g * (r * (1.0 - r))
    ),
    _activation("exp2", np.exp2, elementary.exp2, minimum_at=None, derivative=lambda g, r, x: g * r * math.log(2)),
    _activation("normal_cdf", _normal_cdf, elementary.normal_cdf, minimum_at=None)._replace(
        derivative=lambda g, r, x: g * call("normal_pdf", x)
    ),
    _activation("normal_pdf", _normal_pdf, elementary.normal_pdf, minimum_at=None)._replace(
        turning_points=(0,), derivative=lambda g, r, x: -g * x * r
    ),
    _activation("silu", lambda x: x * _sigmoid(x), elementary.silu, minimum_at=-1.278464543, function=silu)._replace(
        expansion=lambda x: x * sigmoid(x)
    ),
    _activation("gelu", lambda x: x * _normal_cdf(x), elementary.gelu, minimum_at=-0.751791525, function=gelu)._replace(
        expansion=lambda x: x * call("normal_cdf", x)
    ),
    _activation("gelu_tanh", _gelu_tanh, elementary.gelu_tanh, minimum_at=-0.752461422, expansion=_expanded_gelu_tanh),
    Operation("relu", 1, "exact", _relu, _lower_relu, relu, derivative=lambda g, r, x: where(r <= 0.0, 0.0, g)),
    _rounding(round, np.rint, lambda x: apply("round", x)),
    _rounding(floor, np.floor, lambda x: apply("floor", x)),
    _rounding(ceil, np.ceil, lambda x: -apply("floor", -x)),
    Operation("sign", 1, "exact", _sign, _lower_sign, sign, ufunc=np.sign, derivative=_flat),
    Operation("isnan", 1, "comparison", np.isnan, _lower_isnan, isnan, ufunc=np.isnan),
    Operation("square", 1, "exact", np.square, lambda _, x: x * x, ufunc=np.square, ulps=1)._replace(
        turning_points=(0,), derivative=lambda g, r, x: g * (x + x)
    ),
    Operation("where", 3, "selection", np.where, lambda _, *args: select(*args), where)._replace(
        derivative=lambda g, r, condition, x, y: (None, where(condition, g, 0.0), where(condition, 0.0, g))
    ),
    Operation("float", 1, "real", lambda x: x * 1.0, lambda _, x: x, cost=10, ulps=1, derivative=lambda g, r, x: g),
    # Its node states the type, and `Output` converts to that.
    Operation("cast", 1, "exact", host.cast, function=cast, derivative=lambda g, r, x: g),
)
