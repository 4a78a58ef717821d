"""tw.plan decides once, and its calls follow the same rules as tw.matmul's."""

import copy
import pickle

import numpy as np
import pytest
from support import F16, F32, assert_equal, integers, operand_pair, product, put

import tilewright as tw


def test_a_plan_runs_on_new_data(device):
    plan = tw.plan(*operand_pair(), device=device)
    for seed in range(3):
        (a, b), out = operand_pair(seed=seed), np.empty((13, 37), F32)
        assert_equal(plan(a, b), product(a, b), F32)
        assert_equal(plan(put(a, device), put(b, device)), product(a, b), F32)
        assert plan(a, b, out=out) is out
        assert_equal(out, product(a, b))


def test_planning_runs_nothing(device):
    ones, out = np.ones((64, 64), F32), put(np.ones((64, 64), F32), device)
    plan = tw.plan(ones, ones, c=out, out=out)
    assert_equal(out, ones)
    assert_equal(plan(ones, ones, c=out, out=out), 65 * ones)


def test_other_strides_are_planned_again(device):
    a, b = operand_pair()
    plan = tw.plan(put(a, device), put(b, device))
    for layout in ("columns", "offset", "rows"):
        assert_equal(plan(put(a, device, layout), put(b, device, layout)), product(a, b))


def test_a_plan_keeps_its_options(device):
    (a, b), c = operand_pair(), integers((13, 37))
    plan = tw.plan(a, b, alpha=2, beta=-3, c=c, out_dtype=F16, device=device)
    assert_equal(plan(a, b, c=c + 1), 2 * product(a, b) - 3 * (c + 1), F16)
    plan = tw.plan(a, b, alpha=0.5, device=device)
    for _ in range(2):
        assert_equal(plan(a, b), product(a, b) / 2)


def test_a_plan_takes_new_operands_and_sees_its_closure_change(device):
    (a, b), shift = operand_pair(), 1
    plan = tw.plan(a, b, epilogue=lambda x, y, z: x * z + y + shift, operands=(integers(37), 2), device=device)
    for shift in (1, 5):
        bias = integers(37, seed=shift)
        assert_equal(plan(a, b, bias, 3 - shift), product(a, b) * (3 - shift) + bias + shift)


def test_a_plan_sees_a_change_in_an_alpha_that_is_an_array():
    (a, b), alpha = operand_pair(), np.array(2.0)
    plan = tw.plan(a, b, alpha=alpha)
    alpha[...] = 3
    assert_equal(plan(a, b), 3 * product(a, b))


def test_a_plan_with_several_results(device):
    a, b = operand_pair()
    first, second = tw.plan(a, b, epilogue=lambda x: (x, tw.cast(-x, F16)), device=device)(a, b)
    assert_equal(first, product(a, b), F32)
    assert_equal(second, -product(a, b), F16)


def test_a_plan_notices_overlap(device):
    a, b = integers((70, 70)), integers((70, 70), seed=1)
    x, y, out = (put(each, device) for each in (a, b, a))
    plan = tw.plan(x, y, out=out)
    assert_equal(plan(x, y, out=out), product(a, b))
    assert_equal(plan(x, y, out=y), product(a, b))


def test_a_plan_refuses_other_problems():
    a, b = operand_pair()
    plan = tw.plan(a, b)
    tw.matmul(a[1:], b)
    with pytest.raises(ValueError, match=r"a has shape \(12, 19\).*\(13, 19\)"):
        plan(a[1:], b)
    with pytest.raises(TypeError, match=r"b is f16.*f32"):
        plan(a, b.astype(F16))
    with pytest.raises(TypeError, match=r"operands: .*0 .*1"):
        plan(a, b, 2.0)
    with pytest.raises(ValueError, match="out has shape"):
        plan(a, b, out=a)
    with pytest.raises(TypeError, match=r"^c: "):
        tw.plan(a, b, c=1)(a, b)
    with pytest.raises(TypeError, match="alfa"):
        tw.plan(a, b, alfa=2)


def test_a_plan_describes_itself(device):
    plan = tw.plan(*operand_pair(), device=device)
    assert plan.name.isidentifier()
    assert all(plan.name in text for text in (plan.source, plan.explain(), repr(plan)))
    assert "13×37×19" in plan.explain()


def test_a_new_m_needs_no_new_kernel(device):
    assert len({tw.plan(*operand_pair(m, 2048, 512), device=device).source for m in (4000, 4001, 4096)}) == 1


def test_an_empty_plan(device):
    a, b = operand_pair(m=0)
    plan = tw.plan(a, b, device=device)
    assert_equal(plan(a, b), np.zeros((0, 37)), F32)
    assert "empty" in plan.explain()


def test_explain_gives_a_reason_and_the_roofline(device):
    text = tw.plan(*operand_pair(1, 1024, 1024), device=device).explain()
    assert "because it has the least estimated time" in text
    assert f"({4 * (1024 * 1024 + 2 * 1024):,} bytes)" in text and "so memory is the limit" in text
    assert f"bytes each of {'scratch' if device == 'cpu' else 'shared'} memory" in text and "not a measurement" in text
    assert "so arithmetic is the limit" in tw.plan(*operand_pair(512, 512, 512), device=device).explain()


def test_a_plan_can_be_copied_but_not_pickled(device):
    a, b = operand_pair()
    plan = tw.plan(a, b, device=device)
    for twin in (copy.copy(plan), copy.deepcopy([plan])[0]):
        assert_equal(twin(a, b), product(a, b))
    with pytest.raises(TypeError, match="in each process"):
        pickle.dumps(plan)


@pytest.mark.parametrize(
    ("first", "later"), [(1, 0.1), (np.ones(5, np.int8), np.full(5, 0.1, np.float32))], ids=["scalar", "array"]
)
def test_an_integer_plan_never_rounds_what_has_become_a_float(first, later):
    a, b = np.ones((3, 4), np.int8), np.ones((4, 5), np.int8)
    scale = first
    captured = tw.plan(a, b, epilogue=lambda acc: acc * scale)
    passed = tw.plan(a, b, epilogue=lambda acc, scale: acc * scale, operands=(first,))
    assert captured(a, b)[0, 0] == passed(a, b, first)[0, 0] == 4
    scale = later
    for call in (lambda: captured(a, b), lambda: passed(a, b, later)):
        with pytest.raises(TypeError, match="now gives f32, but this plan is for i32"):
            call()
    floats = tw.plan(a, b, epilogue=lambda acc, scale: acc * scale, operands=(later,))
    assert floats(a, b, first).dtype == np.float32
