"""Runs an epilogue on stand-in values, and records what it does.

Numbers and arrays that the function mentions become run-time inputs of the formula. The function is
traced on every call, so a changed closure or global is always seen, and compiles nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tilewright.errors import warn
from tilewright.gemm.epilogue.formula import Formula, Node, flattened
from tilewright.gemm.epilogue.from_torch import TORCH_FUNCTIONS, torch_name
from tilewright.gemm.epilogue.operations import FUNCTIONS, OPERATIONS, UFUNCS, Symbolic, as_scalar, clip, where
from tilewright.gemm.epilogue.reductions import REDUCING_FUNCTIONS, REDUCTIONS, TopK

Scalar = bool | int | float

_MAX_NODES = 2000


class Trace(NamedTuple):
    formula: Formula
    arrays: tuple[Any, ...]
    names: tuple[str, ...]
    """What an error should call each array."""
    scalars: tuple[Scalar, ...]


class Tracer:
    times_alpha: int | None = None
    times_beta: int | None = None

    def __init__(self, subject: str = "it") -> None:
        self.subject = subject
        """What an error should call the trace."""
        self.nodes: list[Node] = []
        self.arrays: list[Any] = []
        self.names: list[str] = []
        self.scalars: list[Scalar] = []
        self.reduced: dict[int, str] = {}
        """The reduction behind each node that has one."""

    def record(self, op: str, args: Sequence[Any] = (), detail: Any = None) -> Traced:
        node = Node(op, tuple([self.lift(arg).node for arg in args]), detail)
        if len(self.nodes) >= _MAX_NODES:
            raise ValueError(
                f"epilogue: {self.subject} has more than {_MAX_NODES} operations, which is too many to fuse"
            )
        if self.reduced and (used := next(filter(None, map(self.reduced.get, node.args)), None)):
            if op != "cast" or self.nodes[node.args[0]].op == "cast":
                raise _used_again(used)
            self.reduced[len(self.nodes)] = used
        elif op in REDUCTIONS:
            self.reduced[len(self.nodes)] = op.removesuffix("_indices")
        self.nodes.append(node)
        return Traced(self, len(self.nodes) - 1)

    def require_unreduced(self, value: Traced) -> None:
        if name := self.reduced.get(value.node):
            raise _used_again(name)

    def index(self, value: Traced, axis: int) -> Traced:
        self.require_unreduced(value)
        return self.record("index", (), axis)

    def array(self, value: Any, name: str) -> Traced:
        self.arrays.append(value)
        self.names.append(name)
        return self.record("array", (), len(self.arrays) - 1)

    def lift(self, value: Any) -> Traced:
        if type(value) is Traced:
            if value.tracer is not self:
                raise TypeError("epilogue: it uses a traced value that was kept from an earlier call")
            return value
        scalar = as_scalar(value)
        if scalar is not None:
            self.scalars.append(scalar)
            return self.record("scalar", (), (len(self.scalars) - 1, type(scalar).__name__))
        if not (isinstance(value, list) or hasattr(value, "shape")):
            raise TypeError(f"epilogue: expected a traced value, a real number or an array, but got {value!r}")
        return self.array(value, "an array that the epilogue captures")

    def finish(self, returned: Any, has_epilogue: bool) -> Trace:
        several = isinstance(returned, tuple)
        if isinstance(returned, list):
            raise TypeError("epilogue: it returned a list; for several results, return a tuple")
        if several and not returned:
            raise ValueError("epilogue: it returned an empty tuple")
        pairs = tuple([place for place, each in enumerate(returned) if type(each) is TopK]) if several else ()
        if several and any(isinstance(each, tuple) and type(each) is not TopK for each in returned):
            raise TypeError("epilogue: it returned a tuple inside a tuple; return one flat tuple")
        results = tuple([self.lift(each).node for each in flattened(returned)])
        nodes, is_pair = tuple(self.nodes), type(returned) is TopK
        formula = Formula(nodes, results, several, has_epilogue, self.times_alpha, self.times_beta, pairs, is_pair)
        return Trace(formula, tuple(self.arrays), tuple(self.names), tuple(self.scalars))


def _unsupported(what: str) -> TypeError:
    functions = ", ".join(f"tw.{name}" for name in sorted(FUNCTIONS | REDUCING_FUNCTIONS) if name != "abs")
    supported = f"arithmetic, comparisons, abs, and {functions}"
    return TypeError(
        f"epilogue: {what} cannot be fused. An epilogue is elementwise, up to a last reduction. It may use {supported}"
    )


def _used_again(name: str) -> TypeError:
    return TypeError(
        f"epilogue: it computes with the result of tw.{name}, but a reduction must be a result's last step, because no "
        f"tile sees the whole of it. Return tw.{name}(...) itself, and do the rest on what tw.matmul returns; or pass "
        "that to a second product, as in operands=(reduced[:, None],)"
    )


def _no_mean(what: str) -> TypeError:
    return TypeError(f"epilogue: {what} cannot be fused; write tw.sum(x / n, axis), where n is the axis's length")


_INSTEAD = {"dim": "write axis=", "keepdim": "write keepdims=", "dtype": "write tw.cast(..., dtype) around it"}
_INSTEAD |= {"out": "pass out= to tw.matmul", "where": "mask its argument with tw.where"}


def _as_in_numpy(name: str) -> Callable[..., Any]:
    """A reduction as NumPy's function or method, whose other arguments are refused by name."""

    def reduce(a: Any, axis: Any = None, *others: Any, keepdims: bool = False, **options: Any) -> Any:
        if given := [option for option, value in options.items() if value is not None]:
            advice = _INSTEAD.get(given[0], "it takes axis= and keepdims=")
            raise TypeError(f"epilogue: {name} takes no {given[0]}= here; {advice}")
        if any(each is not None for each in others):
            raise TypeError(f"epilogue: {name} takes nothing after its axis here, but for keepdims=")
        return REDUCING_FUNCTIONS[name](a, axis, keepdims=keepdims)

    return reduce


_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: where,
    np.clip: lambda a, a_min=None, a_max=None, *, min=None, max=None: clip(clip(a, a_min, a_max), min, max),
    np.amax: _as_in_numpy("max"),
    np.amin: _as_in_numpy("min"),
    **{getattr(np, name): _as_in_numpy(name) for name in ("sum", "max", "min", "argmax", "argmin")},
}


def _refusal(what: str) -> Any:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise _unsupported(what)

    return refuse


class Traced(Symbolic):
    """Stands for every element of a tile at once. Its other operators are added below, from the records."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]
    tracer: Tracer

    def __init__(self, tracer: Tracer, node: int) -> None:
        self.tracer = tracer
        self.node = node

    @property
    def is_number(self) -> bool:
        return self.tracer.nodes[self.node].op == "scalar"

    def __pos__(self) -> Traced:
        return self

    def __round__(self, digits: int | None = None) -> Traced:
        if digits:
            raise TypeError("epilogue: round takes no digits; write tw.round(x * 100) / 100")
        return self.tracer.record("round", (self,))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "epilogue: Python cannot branch on a traced value. Write tw.where(x > 0, y, z) for `if`, "
            "tw.maximum and tw.minimum for max and min, and &, | and ~ for and, or and not"
        )

    __float__ = __int__ = __index__ = _refusal("float(), int() or a function of the math module")
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = _refusal("a shift (write x * 2**n or x // 2**n)")
    __matmul__ = __rmatmul__ = _refusal("a second product")
    __array__ = _refusal("a conversion to an array")
    __iter__ = _refusal("iteration, as by Python's sum(x) or max(x),")

    def __getitem__(self, _: Any) -> NoReturn:
        self.tracer.require_unreduced(self)
        raise _unsupported("indexing (give the operand its shape before the call, as in scale[:, None])")

    def __divmod__(self: Any, other: Any) -> tuple[Traced, Traced]:
        return self // other, self % other

    def __getattr__(self, name: str) -> Any:
        if name in TORCH_FUNCTIONS and name != "where":  # As a method, that takes its condition second.
            return partial(TORCH_FUNCTIONS[name], self)
        if name.startswith("_") or name == "shape":
            raise AttributeError(f"a traced value has no {name}: it stands for one element at a time")
        raise _no_mean("x.mean") if name == "mean" else _unsupported(f"x.{name}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options or ufunc not in UFUNCS:
            raise _unsupported(f"numpy.{ufunc.__name__}.{method}".removesuffix(".__call__"))
        if ufunc is np.power and isinstance(inputs[0], Traced):
            return inputs[0] ** inputs[1]
        return self.tracer.record(UFUNCS[ufunc], inputs)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function not in _ARRAY_FUNCTIONS or (function is np.where and len(args) == 1):
            raise (_no_mean if function is np.mean else _unsupported)(f"numpy.{function.__name__}")
        return _ARRAY_FUNCTIONS[function](*args, **options)

    sum, max, min, argmax, argmin = map(_as_in_numpy, ("sum", "max", "min", "argmax", "argmin"))
    clip = _ARRAY_FUNCTIONS[np.clip]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, options = torch_name(function), kwargs or {}
        if name not in TORCH_FUNCTIONS:
            raise _unsupported(f"torch.{name}")
        if refused := [key for key in options if key in ("out", "rounding_mode", "decimals")]:
            raise _unsupported(f"torch.{name} with {refused[0]}=")
        return TORCH_FUNCTIONS[name](*args, **options)


def _add_operator(op: str, stem: str, arity: int) -> None:
    if arity == 1:
        setattr(Traced, f"__{stem}__", lambda x: x.tracer.record(op, (x,)))
        return
    setattr(Traced, f"__r{stem}__", lambda y, x: y.tracer.record(op, (x, y)))
    if op != "pow":
        setattr(Traced, f"__{stem}__", lambda x, y: x.tracer.record(op, (x, y)))


for _each in OPERATIONS.values():
    if _each.python_operator:
        _add_operator(_each.name, _each.python_operator.__name__.rstrip("_"), _each.arity)


def _coefficient(value: Any, name: str) -> Scalar:
    scalar = as_scalar(value[()] if isinstance(value, np.ndarray) else value)
    if scalar is None:
        raise TypeError(f"{name} must be a real number, but is {value!r}; pass an array through operands=")
    if isinstance(scalar, int) and abs(scalar) > sys.float_info.max:
        raise ValueError(f"{name} is too large for any float")
    # A small whole number keeps an integer product exact.
    return int(scalar) if abs(scalar) < 2**31 and scalar == int(scalar) else scalar


def trace(
    alpha: Any,
    beta: Any,
    c: Any,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Any],
    activation: Callable[[Any], Any] | None = None,
) -> Trace:
    """Traces `epilogue(alpha * product + beta * c, *operands)`.

    With an `activation`, the product is `activation(first product) * second product`.
    """
    if not isinstance(operands, (tuple, list)):
        raise TypeError(f"operands must be a tuple, but is a {type(operands).__name__}; write operands=(x,)")
    tracer = Tracer()
    value: Any = tracer.record("product", (), 0)
    if activation is not None:
        value = tracer.record("mul", (tracer.lift(activation(value)), tracer.record("product", (), 1)))
    alpha, beta = _coefficient(alpha, "alpha"), _coefficient(beta, "beta")
    if alpha == 0 and activation is not None:
        value = tracer.lift(0)
    elif alpha not in (0, 1):  # With alpha=0 the caller empties K, and the product is zero.
        value = value * alpha
        tracer.times_alpha = value.node
    if c is not None:
        scalar = as_scalar(c)
        addend: Any = tracer.array(c, "c") if scalar is None else tracer.lift(scalar)
        if beta not in (0, 1):
            addend = addend * beta
            tracer.times_beta = addend.node
        if beta != 0:
            value = value + addend
    elif beta not in (0, 1):
        warn(f"beta={beta} is ignored, since it scales c and there is none; to add a scalar, pass c=1 as well")
    if epilogue is None:
        if len(operands):
            raise ValueError(f"operands: {len(operands)} given, but there is no epilogue to take them")
        return tracer.finish(value, activation is not None)
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function, but is {epilogue!r}")
    stand_ins = []
    for number, operand in enumerate(operands):
        scalar = as_scalar(operand)
        stand_ins.append(tracer.array(operand, f"operands[{number}]") if scalar is None else scalar)
    return tracer.finish(epilogue(value, *stand_ins), True)
