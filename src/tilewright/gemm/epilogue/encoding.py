"""A formula as JSON, for operators that take only text. Saved programs hold it, so it is versioned and never trusted.

In version 1, each node is `[operation, [its arguments' places], detail]`.
"""

import json
from typing import Any

from tilewright.compiler.ir.types import DType, as_dtype
from tilewright.gemm.epilogue.formula import Formula
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.reductions import INDEX_NAMES, MAX_K, REDUCTIONS, Along
from tilewright.gemm.epilogue.trace import Traced, Tracer

VERSION = 1


def encode(formula: Formula) -> str:
    """It keeps the nodes and the flat results, and not how the epilogue arranged those."""
    nodes = [(op, args, detail.name if isinstance(detail, DType) else detail) for op, args, detail in formula.nodes]
    return json.dumps({"version": VERSION, "nodes": nodes, "results": formula.results}, separators=(",", ":"))


def decode(text: str) -> Formula:
    """Its results are always a tuple."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"version": version} if version != VERSION:
            raise ValueError(f"formula: it has version {version!r}, and this Tilewright reads {VERSION}; upgrade it")
        case {"version": _, "nodes": list(nodes), "results": list(results)}:
            tracer = Tracer()
            for node in nodes:
                _record(tracer, node)
            return tracer.finish(tuple(_values(tracer, results)), has_epilogue=True).formula
    raise ValueError(f"formula: {text[:60]!r} is not an encoded epilogue")


def _values(tracer: Tracer, places: list[Any]) -> list[Traced]:
    if not all(type(place) is int and 0 <= place < len(tracer.nodes) for place in places):
        raise ValueError(f"formula: {places} are not all among the {len(tracer.nodes)} nodes before them")
    return [Traced(tracer, place) for place in places]


def _record(tracer: Tracer, node: Any) -> None:
    detail: Any
    match node:
        case ["product", [], int(detail)] if detail in (0, 1):
            pass
        case ["array", [], int(detail)] if detail >= 0:
            pass
        case ["index", [], int(detail)] if detail in INDEX_NAMES:
            pass
        case ["scalar", [], [int(number), "bool" | "int" | "float" as kind]] if number >= 0:
            detail = number, kind
        case ["cast", [_], str(name)]:
            detail = as_dtype(name, "formula: cast")
        case [str(op), list(args), None] if op != "cast" and op in OPERATIONS and len(args) == OPERATIONS[op].arity:
            detail = None
        case [str(op), [_], [axis, bool(keepdims), int(k), bool(largest)]] if _is_reduction(op, axis, k):
            detail = Along(tuple(axis) if type(axis) is list else axis, keepdims, k, largest)
        case _:
            raise ValueError(f"formula: {str(node)[:60]} is not an operation")
    tracer.record(node[0], _values(tracer, node[1]), detail)


def _is_reduction(op: str, axis: Any, k: int) -> bool:
    if op not in REDUCTIONS:
        return False
    if op.startswith("topk"):
        return type(axis) is int and 1 <= k <= MAX_K
    return k == 0 and (axis is None or all(type(each) is int for each in (axis if type(axis) is list else [axis])))
