"""Epilogues written as text. The text is parsed against a fixed list of operations, and never evaluated."""

import ast
import inspect
import operator
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.compiler.ir.types import as_dtype
from tilewright.gemm.epilogue.operations import FUNCTIONS, OPERATIONS, Function
from tilewright.gemm.epilogue.reductions import REDUCING_FUNCTIONS, REDUCTIONS

_MAX_CHARACTERS, _MAX_DEPTH = 1000, 32
PRODUCT = "acc"
TILEWRIGHT: Mapping[str, Function] = ChainMap(FUNCTIONS, REDUCING_FUNCTIONS)
_RESERVED = {
    *("abs", "cast", "clip", "exp", "gelu", "leaky_relu", "log", "maximum", "minimum", "relu", "round", "sigmoid"),
    *("silu", "sqrt", "tanh", "where"),
}
"""No operand may have these names. Later functions never join them, since released text may name an operand so."""
_METHODS = ("sum", "max", "min", "argmax", "argmin")
_TOP_K_PARTS = {"values": operator.itemgetter(0), "indices": operator.itemgetter(1)}


def _power(x: Any, y: Any) -> Any:
    # Python's integers have no limit, and 9**9**9 must overflow, not fill the memory.
    too_wide = isinstance(x, int) and isinstance(y, int) and abs(float(x) ** y) >= 2**64
    return float(x) ** y if too_wide else x**y


def _invert(x: Any) -> Any:
    """A comparison of two numbers is Python's bool, whose `~` would give -1 or -2."""
    return not x if isinstance(x, bool) else ~x


def _syntax_of(symbol: str) -> type:
    node: Any = ast.parse(f"x {symbol} y", mode="eval").body
    return type(node.ops[0] if isinstance(node, ast.Compare) else node.op)


_OPERATORS = {_syntax_of(each.symbol): each.python_operator for each in OPERATIONS.values() if each.symbol}
_OPERATORS |= {ast.Pow: _power, ast.Invert: _invert, ast.USub: operator.neg, ast.UAdd: operator.pos}


@dataclass(frozen=True)
class Term:
    """A name, a constant, a call of a listed function, an operator, or a tuple of results."""

    sort: str
    head: Any
    args: tuple["Term", ...] = ()
    settings: tuple[tuple[str, Any], ...] = ()
    """A reduction's other arguments, by name."""

    def evaluate(self, values: Mapping[str, Any], library: Mapping[str, Function]) -> Any:
        if self.sort in ("name", "constant"):
            return values[self.head] if self.sort == "name" else self.head
        args = [arg.evaluate(values, library) for arg in self.args]
        if self.sort == "tuple":
            return tuple(args)
        constants = self.sort == "operator" and all(isinstance(arg, int | float) for arg in args)
        try:
            return (library[self.head] if self.sort == "call" else self.head)(*args, **dict(self.settings))
        except (OverflowError, ZeroDivisionError, TypeError) as error:
            if isinstance(error, TypeError) and not constants:
                raise
            raise ValueError(f"epilogue: its constants cannot be computed ({error})") from None

    def walk(self) -> list["Term"]:
        return [self, *(term for arg in self.args for term in arg.walk())]


@dataclass(frozen=True)
class Expression:
    text: str
    root: Term
    operands: tuple[str, ...]
    """The names that it uses besides `acc`, in order of appearance."""

    def apply(self, library: Mapping[str, Function], acc: Any, *operands: Any) -> Any:
        return self.root.evaluate({PRODUCT: acc, **dict(zip(self.operands, operands, strict=True))}, library)

    def __call__(self, acc: Any, *operands: Any) -> Any:
        return self.apply(TILEWRIGHT, acc, *operands)


def parse(text: str) -> Expression:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"epilogue: it has {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"epilogue: {text!r} is not an expression ({getattr(error, 'msg', error)})") from None
    if isinstance(tree, ast.Tuple):
        root = Term("tuple", None, tuple(_term(each, 1, is_result=True) for each in tree.elts))
    else:
        root = _term(tree, 1, is_result=True)
    names = (term.head for term in root.walk() if term.sort == "name" and term.head != PRODUCT)
    return Expression(text, root, tuple(dict.fromkeys(names)))


def _term(node: ast.expr, depth: int, is_result: bool = False) -> Term:
    if depth > _MAX_DEPTH:
        raise ValueError(f"epilogue: it is nested more than {_MAX_DEPTH} deep")
    syntax: ast.AST
    match node:
        case ast.Name(name) if name not in _RESERVED:
            return Term("name", name)
        case ast.Constant(value) if type(value) is float or (type(value) is int and value < 2**63):
            return Term("constant", value)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("tw"), name)) if name in TILEWRIGHT:
            if name == "topk" and not is_result:
                raise ValueError("epilogue: topk gives two results; return both, or take its .values or .indices")
            return (_reduction if name in REDUCTIONS else _call)(name, node, depth)
        case ast.Call(ast.Attribute(x, name), args, keywords) if name in _METHODS and not _is_numpy(x):
            return _reduction(name, ast.Call(node.func, [x, *args], keywords), depth)
        case ast.Attribute(ast.Call(ast.Name("topk") | ast.Attribute(ast.Name("tw"), "topk")) as call, part) if (
            part in _TOP_K_PARTS
        ):
            return Term("operator", _TOP_K_PARTS[part], (_reduction("topk", call, depth),))
        case ast.BinOp(left, syntax, right) | ast.Compare(left, [syntax], [right]) if type(syntax) in _OPERATORS:
            return Term("operator", _OPERATORS[type(syntax)], (_term(left, depth + 1), _term(right, depth + 1)))
        case ast.UnaryOp(syntax, operand) if type(syntax) in _OPERATORS:
            return Term("operator", _OPERATORS[type(syntax)], (_term(operand, depth + 1),))
    raise ValueError(
        f"epilogue: {_quote(node)} is not allowed. Use {PRODUCT}, operands' names, numbers, arithmetic, "
        f"single comparisons, & | ^ ~, and the functions {', '.join(sorted(TILEWRIGHT))}"
    )


def _is_numpy(node: ast.expr) -> bool:
    """`np.sum(acc)` is no method of an operand."""
    return isinstance(node, ast.Name) and node.id in ("np", "numpy", "torch")


def _quote(node: ast.expr) -> str:
    try:
        return repr(ast.unparse(node)[:60])
    except RecursionError:
        return "a part of it"


def _call(name: str, call: ast.Call, depth: int) -> Term:
    """Only the last argument may be named, and only if it is a type or has a default value."""
    *others, last = inspect.signature(TILEWRIGHT[name]).parameters.values()
    is_optional = last.default not in (last.empty, None)
    keyword = last.name if is_optional or last.name == "dtype" else None
    counts = [len(others), len(others) + 1] if is_optional else [len(others) + 1]
    nodes = call.args + [each.value for each in call.keywords]
    misnamed = any(each.arg is None or each.arg != keyword or len(call.args) != len(others) for each in call.keywords)
    if misnamed or len(nodes) not in counts:
        count = " or ".join(map(str, counts)) + (" arguments" if others else " argument")
        raise ValueError(f"epilogue: {name} takes {count}" + (f"; the last is {keyword}" if keyword else ""))
    if name in ("gelu", "cast") and len(nodes) == 2:
        match nodes[1]:
            case ast.Name(word) | ast.Constant(str(word)) if name == "cast" or word in ("none", "tanh"):
                setting = as_dtype(word, "epilogue: cast") if name == "cast" else word
                return Term("call", name, (_term(nodes[0], depth + 1), Term("constant", setting)))
        raise ValueError(f"epilogue: {name} cannot take {_quote(nodes[1])} as its {keyword}")
    return Term("call", name, tuple(_term(each, depth + 1) for each in nodes))


def _reduction(name: str, call: ast.Call, depth: int) -> Term:
    signature = inspect.signature(TILEWRIGHT[name])
    try:
        keywords = {each.arg or "**": each.value for each in call.keywords}
        arguments = signature.bind(*call.args, **keywords).arguments
    except TypeError as error:
        raise ValueError(f"epilogue: {name} takes {', '.join(signature.parameters)} ({error})") from None
    x = _term(arguments.pop("x"), depth + 1)
    return Term("call", name, (x,), tuple((key, _setting(name, key, node)) for key, node in arguments.items()))


def _setting(function: str, name: str, node: ast.expr) -> Any:
    is_flag = name in ("keepdims", "largest")
    is_axes = name == "axis" and function != "topk"
    match node:
        case ast.Constant(bool(flag)) if is_flag:
            return flag
        case ast.Constant(None) if is_axes:
            return None
        case ast.Tuple(items) if is_axes and None not in (axes := tuple(map(_integer, items))):
            return axes
    if not is_flag and (number := _integer(node)) is not None:
        return number
    wanted = "True or False" if is_flag else "an integer, a tuple of them or None" if is_axes else "an integer"
    advice = f"; {function}imum compares two values" if is_axes and function in ("max", "min") else ""
    raise ValueError(f"epilogue: {function}'s {name} must be {wanted}, but is {_quote(node)}{advice}")


def _integer(node: ast.expr) -> int | None:
    match node:
        case ast.Constant(value) | ast.UnaryOp(ast.USub(), ast.Constant(value)) if type(value) is int and value < 2**31:
            return -value if isinstance(node, ast.UnaryOp) else value
    return None
