"""Each operation's derivative, and formulas as text."""

import json

import numpy as np
import pytest

import tilewright as tw
from tilewright.gemm.epilogue import operations
from tilewright.gemm.epilogue.activations import NAMED
from tilewright.gemm.epilogue.derivative import with_slope
from tilewright.gemm.epilogue.encoding import decode, encode
from tilewright.gemm.epilogue.operations import OPERATIONS
from tilewright.gemm.epilogue.trace import trace

STEP = 1e-6
X, Y = np.array([[-7.3, -2.1, -0.6, -0.2, 0.3, 0.8, 1.7, 4.4], [1.3, 0.9, -1.9, 0.45, 2.2, -0.35, 0.7, 1.6]])


def run(epilogue, x, *operands):
    """The epilogue at each of `x`."""
    return tw.matmul(np.ones((1, 1)), x[None], epilogue=epilogue, operands=operands)


def partial_functions():
    """Each operation that can give a float, as a function of each of its arguments in turn."""
    for name, operation in OPERATIONS.items():
        if name == "cast":
            yield name, lambda x, y: tw.cast(x, "f64")
        elif name == "where":
            yield name, lambda x, y: tw.where(y > 0, x * 2, x * y)
        elif operation.result not in ("comparison", "logical"):
            yield name, lambda x, y, each=operation: operations.call(each.name, *(x, y)[: each.arity])
            if operation.arity == 2:
                yield f"{name}'s second", lambda x, y, each=operation: operations.call(each.name, y, x)
    for name, function in NAMED.items():
        yield f"the activation {name}", lambda x, y, function=function: function(x)


def test_every_record_against_finite_differences():
    names, functions = zip(*partial_functions(), strict=True)

    def epilogue(x, y):
        return tuple(each for function in functions for each in with_slope(lambda x, f=function: f(x, y), x))

    here, above, below = (np.concatenate(run(epilogue, X + step, Y)) for step in (0, STEP, -STEP))
    plain = run(lambda x, y: tuple(function(x, y) for function in functions), X, Y)
    differences = (above - below)[::2] / (2 * STEP)
    for name, value, expected, slope, difference in zip(names, here[::2], plain, here[1::2], differences, strict=True):
        defined = np.isfinite(difference)
        assert defined.sum() >= 4, name
        np.testing.assert_allclose(value, expected[0], 1e-13, err_msg=name)
        np.testing.assert_allclose(slope[defined], difference[defined], 1e-6, 1e-8, err_msg=name)


@pytest.mark.parametrize("name", ["silu", "gelu_tanh", "sigmoid", "tanh", "quick_gelu"])
def test_a_value_and_its_slope_share_their_exponential(name):
    formula = trace(1, 1, None, lambda x: with_slope(NAMED[name], x), ()).formula
    ops = [formula.nodes[number].op for number in formula.live()]
    assert sum(OPERATIONS[op].cost > 1 for op in ops if op in OPERATIONS) == 1


def test_what_a_function_captures_is_constant_and_integers_end_a_path():
    def epilogue(x):
        doubled = 2 * x
        functions = [lambda x: x * doubled, lambda x: doubled, lambda x: x * (x > 0), lambda x: tw.cast(x, "i32") * 1.5]
        return tuple(with_slope(function, x)[1] for function in functions)

    np.testing.assert_array_equal(np.concatenate(run(epilogue, X)), [2 * X, 0 * X, X > 0, 0 * X])


def test_an_operation_without_a_rule_is_refused_by_name(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "sin", OPERATIONS["sin"]._replace(derivative=None))
    with pytest.raises(TypeError, match="sin has no derivative"):
        run(lambda x: with_slope(tw.sin, x), X)


def test_a_formula_survives_as_text():
    def epilogue(acc, bias):
        masked = tw.where(tw.row_index(acc) < 3, acc * 0.5 + bias, False)
        return tw.cast(masked, "bf16"), *tw.topk(masked, 2, 0, False), tw.sum(acc, (0, 1), keepdims=True), acc.max()

    formula = trace(1, 1, None, epilogue, (X,), tw.silu).formula
    assert decode(encode(formula)) == formula


@pytest.mark.parametrize(
    ("nodes", "results", "message"),
    [
        ([["exec", [0], None]], [1], "is not an operation"),
        ([["add", [0], None]], [1], "is not an operation"),
        ([["product", [], 2]], [1], "is not an operation"),
        ([["scalar", [], ["x); y", "float"]]], [1], "is not an operation"),
        ([["topk", [0], [-1, False, 99, True]]], [1], "is not an operation"),
        ([["sum", [0], ["x", False, 0, True]]], [1], "is not an operation"),
        ([["cast", [0], "f128"]], [1], "formula: cast"),
        ([["exp", [1], None]], [1], "nodes before them"),
        ([], [-1], "nodes before them"),
        ([], [], "empty"),
        ([["sum", [0], [None, False, 0, True]], ["exp", [1], None]], [2], "last step"),
    ],
)
def test_bad_text_is_refused(nodes, results, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decode(json.dumps({"version": 1, "nodes": [["product", [], 0], *nodes], "results": results}))


def test_other_versions_and_other_text_are_refused():
    with pytest.raises(ValueError, match="version 2"):
        decode('{"version": 2}')
    with pytest.raises(ValueError, match="not an encoded epilogue"):
        decode("acc + 1")
