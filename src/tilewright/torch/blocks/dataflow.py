"""A small `forward` as a graph of steps, found by running its code on stand-ins.

Its arguments and its globals are all stand-ins, so the run touches nothing real, and the graph holds for every module
and input. Code that could do something unseen by a stand-in, such as a loop, a store or an `is`, has no graph.
"""

from __future__ import annotations

import builtins
import dis
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import EllipsisType, FunctionType, NoneType
from typing import Any, NamedTuple, NoReturn

_OBSERVABLE = re.compile(
    r"RESUME|NOP|NOT_TAKEN|EXTENDED_ARG|PUSH_NULL|POP_TOP|COPY|SWAP|(PRE)?CALL|CALL_KW|KW_NAMES|RETURN_(VALUE|CONST)"
    r"|(LOAD|STORE)_FAST.*|LOAD_(ATTR|METHOD|GLOBAL|CONST|SMALL_INT)|BUILD_(TUPLE|SLICE)|UNPACK_SEQUENCE|COMPARE_OP"
    r"|BINARY_(OP|SUBSCR|SLICE)|UNARY_(NEGATIVE|NOT)|TO_BOOL|JUMP_FORWARD|(POP_)?JUMP_(FORWARD_)?IF_(TRUE|FALSE).*"
)
_BUILTINS = {"isinstance", "hasattr", "getattr", "len", "int", "float", "bool", "abs", "min", "max"}
"""Some of the others, such as `locals`, read the frame that calls them."""
_MAX_BRANCHES = 6
"""On one path. Each doubles the runs."""


class Step(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    """A value's number is the index of the step that gives it."""


class Graph(NamedTuple):
    steps: list[Step]
    """From the function's entry, where there is one for each parameter, to its return or its next branch."""
    result: int
    """The value that is returned, or on which the code branches."""
    branches: tuple[Graph, ...] = ()
    """Where a false result leads, and a true one. Their steps start with these."""

    def readers(self, start: int = 0) -> list[list[int | None]]:
        """For each value, the steps from `start` on that read it. None is a return, a test, or a step in a branch."""
        readers: list[list[int | None]] = [[] for _ in self.steps]
        for number, step in enumerate(self.steps[start:], start):
            for value in step.arguments:
                readers[value].append(number)
        readers[self.result].append(None)
        for branch in self.branches:
            for own, later in zip(readers, branch.readers(len(self.steps)), strict=False):
                own.extend([None] * len(later))
        return readers


@dataclass(frozen=True)
class Constant:
    value: Any

    def __call__(self) -> Any:
        return self.value


@dataclass(frozen=True)
class Global:
    namespace: dict[str, Any]
    name: str

    def __call__(self) -> Any:
        if self.name not in self.namespace and self.name not in _BUILTINS:
            raise NameError(f"name {self.name!r} is not defined")
        return self.namespace[self.name] if self.name in self.namespace else getattr(builtins, self.name)


@dataclass(frozen=True)
class Call:
    """Calls its first argument with the others. The last of those have the `keywords`."""

    keywords: tuple[str, ...] = ()

    def __call__(self, function: Any, *arguments: Any) -> Any:
        if not self.keywords:
            return function(*arguments)
        count = len(self.keywords)
        return function(*arguments[:-count], **dict(zip(self.keywords, arguments[-count:], strict=True)))


def parameter() -> NoReturn:
    raise AssertionError("the caller gives a parameter's value")


def pair(iterable: Any) -> tuple[Any, Any]:
    first, second = iterable
    return first, second


def _tuple(*items: Any) -> tuple[Any, ...]:
    return items


def is_lookup(step: Step) -> bool:
    return step.function is getattr or type(step.function) in (Constant, Global)


def graph_of(forward: Any) -> Graph | None:
    if type(forward) is not FunctionType or not _is_observable(forward):
        return None
    try:
        return _trace(forward, ())
    except Exception:  # The code has done something that a stand-in cannot, or that fails for any module.
        return None


def chain_of(length: int) -> Graph:
    """`nn.Sequential`'s. Its parameters are the members, and then the input."""
    calls = [Step(Call(), (member, length + member)) for member in range(length)]
    return Graph([Step(parameter, ())] * (length + 1) + calls, 2 * length)


def _is_observable(forward: FunctionType) -> bool:
    code = forward.__code__
    if code.co_freevars or code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return False
    instructions = list(dis.get_instructions(code))
    names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    is_known = names <= forward.__globals__.keys() | _BUILTINS
    return is_known and all(_OBSERVABLE.fullmatch(each.opname) for each in instructions)


class _BranchError(Exception):
    """The code has tested a value, and the run has no answer for it."""


def _trace(forward: FunctionType, answers: tuple[bool, ...]) -> Graph:
    """The path on which the code's first tests have these answers, and all that follow from it."""
    tracer = _Tracer(forward.__globals__, answers)
    parameters = [tracer.record(parameter) for _ in range(forward.__code__.co_argcount)]
    try:
        result = tracer.number(FunctionType(forward.__code__, tracer)(*parameters))
    except _BranchError as branch:
        if len(answers) == _MAX_BRANCHES:
            raise
        branches = tuple(_trace(forward, (*answers, answer)) for answer in (False, True))
        return Graph(tracer.steps, branch.args[0], branches)
    return Graph(tracer.steps, result)


class _Tracer(dict[str, Any]):
    """It serves as the code's globals too."""

    def __init__(self, namespace: dict[str, Any], answers: tuple[bool, ...]) -> None:
        self.namespace, self.answers, self.steps = namespace, list(answers), list[Step]()

    def __missing__(self, name: str) -> _StandIn:
        return self.record(Global(self.namespace, name))

    def record(self, function: Callable[..., Any], *arguments: Any) -> _StandIn:
        self.steps.append(Step(function, tuple(map(self.number, arguments))))
        return _StandIn(self, len(self.steps) - 1)

    def number(self, value: Any) -> int:
        if type(value) is tuple:
            value = self.record(_tuple, *value)
        elif type(value) is slice:
            value = self.record(slice, value.start, value.stop, value.step)
        elif type(value) in (NoneType, EllipsisType, bool, int, float, str):
            value = self.record(Constant(value))
        return _own(value, "number")  # type: ignore[no-any-return]


_own = object.__getattribute__


class _StandIn:
    __slots__ = ("number", "tracer")

    def __init__(self, tracer: _Tracer, number: int) -> None:
        self.tracer, self.number = tracer, number

    def __getattribute__(self, name: str) -> Any:
        return _own(self, "tracer").record(getattr, self, name)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return _own(self, "tracer").record(Call(tuple(named)), self, *arguments, *named.values())

    def __iter__(self) -> Iterator[Any]:
        """Only unpacking gets here, and it fails unless it is into two names."""
        items = _own(self, "tracer").record(pair, self)
        return iter((items[0], items[1]))

    def __bool__(self) -> bool:
        if not (answers := _own(self, "tracer").answers):
            raise _BranchError(_own(self, "number"))
        return bool(answers.pop(0))

    def __repr__(self) -> NoReturn:
        raise TypeError("a stand-in has no text")


def _add_operator(method: str, function: Callable[..., Any], order: int = 1) -> None:
    def record(*operands: Any) -> Any:
        return _own(operands[0], "tracer").record(function, *operands[::order])

    setattr(_StandIn, f"__{method}__", record)


for _name in ("neg", "getitem", "eq", "ne", "lt", "le", "gt", "ge"):
    _add_operator(_name, getattr(operator, _name))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul"):
    _add_operator(_name, getattr(operator, _name))
    _add_operator(f"i{_name}", getattr(operator, f"i{_name}"))
    _add_operator(f"r{_name}", getattr(operator, _name), order=-1)
