"""The parser of epilogues that are given as text."""

import numpy as np
import pytest
from support import F16, assert_close, normal

import tilewright as tw
from tilewright.gemm.epilogue.expression import parse


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" -acc ** 2 + x / 4 - x // 2 % 3", lambda acc, x: -(acc**2) + x / 4 - x // 2 % 3),
        ("where((acc > 0) & ~(x >= 1), abs(x), 1e-3)", lambda acc, x: np.where((acc > 0) & (x < 1), abs(x), 1e-3)),
        ("tw.gelu(acc, approximate='tanh') * gelu(x)", lambda acc, x: tw.gelu(acc, "tanh") * tw.gelu(x)),
        ("leaky_relu(acc, negative_slope=x)", lambda acc, x: np.where(acc < 0, acc * x, acc)),
        ("cast(clip(acc, -1, 2**1), 'f16') + round(x)", lambda acc, x: acc.clip(-1, 2).astype(F16) + np.rint(x)),
    ],
    ids=["arithmetic", "logic", "gelu", "keyword", "cast"],
)
def test_an_expression_means_what_it_would_in_python(text, expected):
    acc, x = normal((2, 50), np.float64)
    assert_close(parse(text)(acc, x), expected(acc, x), 1e-12)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sum(acc*acc, axis=-1), tw.max(acc, None)", lambda x: ((x * x).sum(-1), x.max())),
        ("acc.argmax(1), (-acc).min((0, -1), keepdims=True)", lambda x: (x.argmax(1), -x.max((0, 2), keepdims=True))),
        ("topk(acc, 2, largest=False)", lambda x: (np.sort(x)[..., :2], x.argsort()[..., :2])),
        ("tw.topk(acc, k=1, axis=1).indices,", lambda x: (x.argmax(1, keepdims=True),)),
        ("row_index(acc), column_index(acc)", lambda x: np.indices(x.shape)[1:]),
    ],
    ids=["functions", "methods", "top-k", "its indices", "indices"],
)
def test_reductions_mean_what_they_would_in_python(text, expected):
    acc = normal((2, 3, 5), np.float64)
    for own, right in zip(parse(text)(acc), expected(acc), strict=True):
        np.testing.assert_allclose(own, right, strict=True)


def test_an_operand_may_have_the_name_of_a_later_function():
    expression = parse("sum(sign(acc) * sign + floor - max + sum)")
    assert expression.operands == ("sign", "floor", "max", "sum") and expression(-2.0, 3, 10, 1, 100) == 106


def test_operands_are_in_order_of_first_appearance():
    assert parse("z * cast(acc + a, bf16), z + m").operands == ("z", "a", "m")


@pytest.mark.parametrize(
    "text",
    [
        *["", "acc +", "x = 1", "acc; acc", "acc\0", "acc.real", "tw.matmul(acc, acc)", "np.exp(acc)", "tan(acc)"],
        *["relu", "relu(acc)(acc)", "(lambda: acc)()", "acc[0]", "[acc]", "[x for x in acc]", "(x := acc)", "f'{acc}'"],
        *["'text'", "None", "1j", str(2**63), "acc @ acc", "acc << 1", "not acc", "acc and acc", "0 < acc < 1"],
        *["acc if acc else 0", "(acc, acc), acc", "relu()", "relu(acc, 1)", "relu(*acc)", "relu(x=acc)"],
        *["gelu(acc, **x)", "gelu(acc, 'fast')", "cast(acc, 3)", "cast(dtype=f16)"],
        *[
            "sum()",
            "sum(acc, 1, True)",
            "sum(acc, dim=1)",
            "sum(*acc)",
            "sum(acc, **x)",
            "sum(acc, 1.0)",
            "max(acc, x)",
        ],
        *["sum(acc, True)", "sum(acc, keepdims=1)", "sum(acc, (0, x))", "np.sum(acc)", "acc.mean()", "acc.sum", "True"],
        *[
            "topk(acc)",
            "topk(acc, 2, None)",
            "topk(acc, 2) * 9",
            "topk(acc, 2).real",
            "acc.values",
            "row_index(acc, 1)",
        ],
    ],
)
def test_anything_outside_the_grammar_is_refused(text):
    with pytest.raises(ValueError, match=r"^epilogue: "):
        parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("acc" + " " * 998, "1001 characters"),
        ("relu(" * 32 + "acc" + ")" * 32, "32 deep"),
        ("-" * 990 + "acc", "32 deep"),
        ("(" * 490 + "acc" + ")" * 490, "not an expression"),
        ("[" + "-" * 990 + "1]", "not allowed"),
    ],
    ids=["long", "calls", "signs", "parentheses", "deep and refused"],
)
def test_text_too_long_or_too_deep_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)
