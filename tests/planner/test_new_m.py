"""Launch arguments are expressions in M, so a new M is arithmetic. It must never differ from a first call."""

import random

import numpy as np
import pytest
from kernels import problem
from support import BF16, F16, F32, I8, assert_equal, integers, normal, operand_pair, product, put

import tilewright as tw
from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.compiler.sizes import UndecidedError, any_size, ceil_div, derive, divisor, evaluate, evaluator
from tilewright.compiler.target import FLAGSHIPS, H100
from tilewright.export.targets import AbsentDevice
from tilewright.planner.choose import choose
from tilewright.planner.pieces import Programs
from tilewright.planner.planner import Planner
from tilewright.runtimes.registry import get_device


def test_an_expression_has_the_value_of_its_arithmetic():
    def formula(m):
        return derive(min, 7, ceil_div(m, 3)) * 8 + (100 - m) * 24

    expression = formula(any_size(5, 40))
    assert [evaluate(expression, m) for m in range(5, 41)] == [formula(m) for m in range(5, 41)]
    assert divisor(expression) == 8


def test_a_line_keeps_its_bounds_and_a_flat_one_is_a_number():
    m = any_size(5, 40)
    falling = 100 - m * 2
    assert (falling.least, falling.most, m * 0 + 3) == (20, 90, 3)
    assert evaluator([7, falling, ceil_div(m, 4)])(9) == [7, 82, 3]


def test_a_comparison_that_differs_within_the_range_has_no_answer():
    m = any_size(5, 40)
    assert m > 4 and not m > 40
    with pytest.raises(UndecidedError):
        min(m, 16)


@pytest.mark.parametrize("target", [H100, FLAGSHIPS["sm_80"]], ids=lambda each: each.name)
@pytest.mark.parametrize("same", [{}, {"ragged": 3}, {"gated": True, "layout": "nn"}], ids=str)
def test_a_ranges_program_is_that_of_each_m_in_it(target, same):
    work = problem(BF16, m=256, n=64, **same)
    for schedule in list(choose(work, target).costs)[::5]:
        whole = Programs(schedule, work.oriented, target, 129, work.m)
        for m in (129, 200, work.m):
            assert whole.at(m) == Programs(schedule, work.oriented, target, m, m).at(m)


@pytest.mark.parametrize("n", [6144, 320])
def test_candidates_that_fewer_rows_rule_out_would_not_have_won(n):
    work = problem(BF16, m=2048, n=n)
    planner = Planner(work, AbsentDevice("sm_90", H100), H100, None, m_may_vary=True, uses_tuning=False)
    choices = {m: planner.range_of(m).choice for m in range(128, 2049, 64)}
    assert any(each.outrun for each in choices.values())
    for m, choice in choices.items():
        unpruned = choose(work.with_rows(m), H100)
        assert choice.schedule == unpruned.schedule
        assert list(choice.all_costs(H100).values())[:3] == list(unpruned.costs.values())[:3]


def test_a_program_spans_only_the_values_of_m_that_choose_its_schedule():
    work = problem(BF16, m=1024, n=4096)
    planner = Planner(work, AbsentDevice("sm_90", H100), H100, None, m_may_vary=True, uses_tuning=False)
    served = {}
    for m in range(513, 1025):
        served.setdefault(planner.range_of(m).programs, []).append(m)
    assert 1 < len(served) < 16
    assert all((programs.least_m, programs.most_m) == (ms[0], ms[-1]) for programs, ms in served.items())


def test_every_m_is_right(device):
    b, bias = put(integers((300, 40), seed=1), device), tw.to_device(integers(40), device)
    for m in random.Random(0).sample(range(1, 140), 25):
        a, c = integers((m, 300), seed=m), integers((m, 40), seed=2)
        result = tw.matmul(put(a, device), b, c=put(c, device), epilogue=lambda x, y: x + y, operands=(bias,))
        assert_equal(result, product(a, integers((300, 40), seed=1)) + c + integers(40))


@pytest.mark.parametrize(("dtype", "k"), [(BF16, 64), (F16, 100), (I8, 1024)], ids=str)
def test_every_m_is_right_on_hopper(hopper, dtype, k):
    for m in (17, 20, 32, 65, 77, 80):
        a, b = operand_pair(m, 72, k, dtype)
        assert_equal(tw.matmul(a, b, device=hopper, out_dtype=None if dtype == I8 else F32), product(a, b))


@pytest.mark.parametrize("rows", [(), (3,), (2, 1)], ids=str)
def test_a_new_m_in_a_known_range_is_neither_resolved_nor_planned(monkeypatch, rows):
    b = integers((19, 37), seed=1)
    tw.matmul(integers((*rows, 1020 // np.prod(rows, dtype=int), 19)), b)
    monkeypatch.setattr(Call, "__init__", lambda *_: pytest.fail("it resolved the call again"))
    monkeypatch.setattr(Planner, "_choose_at", lambda *_: pytest.fail("it planned again"))
    a = integers((*rows, 900 // np.prod(rows, dtype=int), 19))
    assert_equal(tw.matmul(a, b), product(a, b))


def test_the_bits_do_not_depend_on_what_was_planned_before(device):
    a, b = put(normal((70, 3000)), device), put(normal((3000, 24), seed=1), device)
    PLANS.clear()
    first = tw.plan(a, b)(a, b)
    for m in (128, 66, 80):
        tw.matmul(put(normal((m, 3000)), device), b)
    assert_equal(tw.matmul(a, b), first if isinstance(first, np.ndarray) else first.numpy())


def test_a_known_layout_with_another_m_still_has_its_shapes_and_overlaps_checked():
    b, memory = integers((8, 8)), integers((64, 8), seed=1)
    tw.matmul(memory[:20], b, c=memory[:20].copy(), out=np.empty((20, 8), F32))
    with pytest.raises(ValueError, match="does not broadcast"):
        tw.matmul(memory[:24], b, c=memory[:20].copy(), out=np.empty((24, 8), F32))
    with pytest.raises(ValueError, match="out has shape"):
        tw.matmul(memory[:24], b, c=memory[:24].copy(), out=np.empty((20, 8), F32))
    expected = product(memory[:30], b)
    assert_equal(tw.matmul(memory[:30], b, c=np.zeros((30, 8), F32), out=memory[25:55]), expected)


@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_for_a_few_rows_a_cpu_chooses_its_kernel_at_an_m_close_by(layout):
    cpu = get_device("cpu")
    work = problem(F32, layout, m=64, n=3072)
    planner = Planner(work, cpu, cpu.target, None, m_may_vary=True, uses_tuning=False)
    for m in range(2, 65):
        assert 0 <= planner.range_of(m).choice.problem.m - m < 4
