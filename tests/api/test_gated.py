"""tw.gated_matmul: activation(a @ gate) * (a @ up)."""

import numpy as np
import pytest
from support import (
    BF16,
    F16,
    F32,
    F64,
    I8,
    I32,
    Guarded,
    assert_close,
    assert_equal,
    integers,
    operand_pair,
    product,
    put,
    require,
)

import tilewright as tw


def weights(m=67, n=45, k=19, dtype=F32):
    return *operand_pair(m, n, k, dtype), integers((k, n), dtype, seed=3)


def gated_relu(a, gate, up):
    return np.maximum(product(a, gate), 0) * product(a, up)


def test_the_default_is_silu(device):
    a, gate, up = (each / 4 for each in weights())
    x = product(a, gate)
    assert_close(tw.gated_matmul(a, gate, up, device=device), x / (1 + np.exp(-x)) * product(a, up))


@pytest.mark.parametrize(("dtype", "promoted"), [(F32, F32), (F64, F64), (BF16, BF16), (I8, I32)], ids=str)
def test_types_and_sizes(device, dtype, promoted):
    require(device, dtype)
    edges = [(67, 1, 19), (67, 45, 19), (67, 45, 0), (0, 45, 19)] if dtype in (F32, BF16) else []
    for sizes in [(1, 45, 19), (131, 264, 520), *edges]:
        arrays = weights(*sizes, dtype)
        result = tw.gated_matmul(*arrays, tw.relu, device=device)
        assert_equal(result, gated_relu(*arrays).astype(promoted), promoted)


@pytest.mark.parametrize(
    "layouts",
    [
        ("rows", "columns", "columns", "rows"),
        ("columns", "rows", "columns", "columns"),
        ("offset", "stepped", "padded", "padded"),
    ],
    ids="-".join,
)
def test_the_weights_are_taken_as_they_lie(device, layouts):
    for m in (1, 72):
        arrays, out = weights(m, 136, 40, F16), Guarded.blank((m, 136), F16, device, layouts[3])
        there = [put(each, device, layout) for each, layout in zip(arrays, layouts, strict=False)]
        tw.gated_matmul(*there, tw.relu, out=out.array)
        assert_equal(out.numpy(), gated_relu(*arrays).astype(F16))


def test_two_halves_of_one_weight(device):
    a, both = integers((67, 19)), integers((19, 90))
    for gate, up in [(both[:, :45], both[:, 45:]), (both[:, ::2], both[:, 1::2])]:
        assert_equal(tw.gated_matmul(a, gate, up, tw.relu, device=device), gated_relu(a, gate, up))


@pytest.mark.parametrize("shapes", [((7,), (7, 5)), ((3, 7), (7,)), ((2, 3, 7), (7, 5)), ((3, 7), (2, 7, 5))], ids=str)
def test_vectors_and_batches(device, shapes):
    arrays = integers(shapes[0]), integers(shapes[1]), integers(shapes[1], seed=1)
    assert_equal(tw.gated_matmul(*arrays, tw.relu, device=device), gated_relu(*arrays))


def test_weights_of_different_types(device):
    a, gate, up = weights()
    result = tw.gated_matmul(a.astype(F16), gate.astype(I8), up, tw.relu, device=device)
    assert_equal(result, gated_relu(a, gate, up), F32)


def test_the_other_arguments_apply_to_the_gated_value(device):
    (a, gate, up), c, row = weights(), integers((67, 45)), integers(45)
    options = {"c": c, "beta": 3, "epilogue": np.subtract, "operands": (row,), "device": device}
    assert_equal(tw.gated_matmul(a, gate, up, tw.relu, alpha=2, **options), 2 * gated_relu(a, gate, up) + 3 * c - row)
    assert_equal(tw.gated_matmul(a * np.nan, gate, up, tw.log, alpha=0, **options), 3 * c - row)


def test_out_may_be_up(device):
    arrays = weights(70, 45, 70)
    a, gate, up = (put(each, device) for each in arrays)
    assert_equal(tw.gated_matmul(a, gate, up, tw.relu, out=up), gated_relu(*arrays))


def test_a_gated_plan_is_one_launch_with_no_workspace(device):
    a, gate, up = weights(72, 136, 40, BF16)
    plan = tw.plan(a, gate, up=up, activation=tw.relu, device=device)
    assert_equal(plan(a, up, gate), gated_relu(a, up, gate).astype(BF16))
    assert plan.explain().count("Launch ") == 1
    assert "Workspace: 0 bytes" in plan.explain()


def test_a_bad_gate_up_or_activation_is_refused():
    a, gate, up = weights()
    with pytest.raises(ValueError, match=r"gate has shape \(19, 45\) and up has \(19, 44\)"):
        tw.gated_matmul(a, gate, up[:, 1:])
    with pytest.raises(ValueError, match=r"gate has \(18, 45\)"):
        tw.gated_matmul(a, gate[1:], up[1:])
    with pytest.raises(ValueError, match=r"activation must be one of 'relu'.*'sulu'"):
        tw.gated_matmul(a, gate, up, "sulu")
    with pytest.raises(TypeError, match=r"activation`, not 1"):
        tw.gated_matmul(a, gate, up, 1)
    with pytest.raises(TypeError, match=r"^up: bool"):
        tw.gated_matmul(a, gate, up > 0)
