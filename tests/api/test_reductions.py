"""Reductions as a user meets them: repeated calls, plans, `out`, types, other libraries and errors."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support import BF16, F16, F32, F64, I8, I32, I64, host, integers, launches, normal, operand_pair, product

import tilewright as tw
from tilewright.api import call
from tilewright.gemm.epilogue.formula import flattened

A, B = operand_pair()
WHOLE = product(A, B).astype(F32)
(M, K), N = A.shape, B.shape[1]


def assert_same(found, wanted):
    for own, right in zip(flattened(found), flattened(wanted), strict=True):
        assert tuple(own.shape) == right.shape
        np.testing.assert_array_equal(host(own), right)


def nearest(acc):
    return tw.argmin(acc, -1)


def best(acc):
    return tw.topk(acc, 3)


def best_and_total(acc):
    return tw.topk(acc, 3), tw.sum(acc, -1)


def like(results):
    """Arrays to hold them, nested alike."""
    return tuple(map(like, results)) if isinstance(results, tuple) else np.full_like(results, 99)


@pytest.fixture
def general_calls(monkeypatch):
    """Those that missed the hot path."""
    calls, run = [], call.Call.run
    monkeypatch.setattr(call.Call, "run", lambda self, options: (calls.append(self), run(self, options))[1])
    return calls


# ---- Repeated calls


@pytest.mark.parametrize("epilogue", [nearest, best, best_and_total, tw.sum])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_repeated_call_takes_the_hot_path(general_calls, epilogue, has_out):
    for seed in range(3):
        a, before = integers(A.shape, seed=seed), len(general_calls)
        wanted = epilogue(product(a, B).astype(F32))
        found = tw.matmul(a, B, epilogue=epilogue, out=like(wanted) if has_out else None)
        assert_same(found, wanted)
        assert has_out or type(found) is type(wanted)
        assert not seed or len(general_calls) == before


def test_a_top_k_has_named_parts():
    for _ in range(2):
        top, _ = tw.matmul(A, B, epilogue=best_and_total)
        assert_same((top.values, top.indices), best(WHOLE))
    assert tw.matmul(A, B, epilogue=best, out=top).indices is top.indices


@pytest.mark.parametrize("axis", [-1, 1, 0, -2])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_new_m_and_a_new_rank(axis, has_out):
    for rows in [(13,), (14,), (N,), (2, 7), (3, 5), (13,), (1,)]:
        a = integers((*rows, K))
        if len(rows) == 2 and axis == 0:
            continue
        wanted = product(a, B).argmin(axis)
        assert_same(tw.matmul(a, B, epilogue=lambda x: x.argmin(axis), out=like(wanted) if has_out else None), wanted)


@pytest.mark.parametrize("epilogue", [nearest, best_and_total, lambda acc: acc.argmin(1)])
@pytest.mark.parametrize("has_out", [False, True])
def test_a_new_m_needs_no_planning(general_calls, epilogue, has_out):
    for m in (13, 14, 15):
        a = integers((m, K))
        wanted = epilogue(product(a, B).astype(F32))
        assert_same(tw.matmul(a, B, epilogue=epilogue, out=like(wanted) if has_out else None), wanted)
    assert all(each.resolved.m == 13 for each in general_calls)


@pytest.mark.parametrize("epilogue", [nearest, best])
def test_an_out_for_the_last_m_is_refused(epilogue):
    out = like(epilogue(WHOLE))
    tw.matmul(A, B, epilogue=epilogue, out=out)
    for a in (integers((M + 1, K)), integers((2, M, K))):
        with pytest.raises(ValueError, match="out has shape"):
            tw.matmul(a, B, epilogue=epilogue, out=out)


def test_row_indices_start_again_in_each_matrix():
    def diagonal(acc):
        return tw.sum(tw.where(tw.row_index(acc) == tw.column_index(acc), acc, 0), -1)

    for rows in [(14,), (2, 7), (15,)]:
        a = integers((*rows, K))
        assert_same(tw.matmul(a, B, epilogue=diagonal), np.diagonal(product(a, B), axis1=-2, axis2=-1))


def test_a_product_with_itself():
    x = integers((70, K))
    for epilogue in (nearest, lambda acc: acc + tw.row_index(acc)):
        assert_same(tw.matmul(x, x.T, epilogue=epilogue), epilogue(product(x, x.T)))


# ---- Plans


def test_a_plan():
    plan, wanted = tw.plan(A, B, epilogue=best_and_total), best_and_total(WHOLE)
    for out in (None, None, like(wanted), like(wanted), like(flattened(wanted))):
        top, total = plan(A, B, out=out)
        assert_same((top, total), wanted)
    assert_same(plan(np.asfortranarray(A), B), wanted)
    assert "merge" not in plan.name and plan.name in plan.source and "merge" in plan.source
    assert any("merge" in name for name in launches(plan))
    with pytest.raises(ValueError, match="this plan is for"):
        plan(A[1:], B)


def test_a_plan_sees_a_changed_k_and_axis():
    k, axis = 3, -1
    plan = tw.plan(A, B, epilogue=lambda acc: tw.topk(acc, k, axis))
    k, axis = 2, 0
    assert_same(plan(A, B), tw.topk(WHOLE, 2, 0))


def test_a_plan_of_nothing():
    plan = tw.plan(A[:0], B, epilogue=nearest)
    assert plan(A[:0], B).shape == (0,) and plan.name == "empty"
    assert_same(tw.plan(A[:0], B, epilogue=lambda acc: acc.sum(0))(A[:0], B), np.zeros(N))


# ---- out


def test_strided_outs():
    values, indices, total = np.zeros((3, M), F32).T, np.zeros((M, 6), I32)[:, ::2], np.zeros(2 * M, F32)[::-2]
    tw.matmul(A, B, epilogue=best_and_total, out=((values, indices), total))
    assert_same((values, indices, total), best_and_total(WHOLE))


def test_outs_may_be_columns_of_one_array():
    both = np.zeros((M, 2), F32)
    for _ in range(2):
        tw.matmul(A, B, epilogue=lambda acc: (acc.min(1), acc.max(1)), out=(both[:, 0], both[:, 1]))
        assert_same(both, np.stack([WHOLE.min(1), WHOLE.max(1)], 1))


def test_outs_that_share_memory_are_refused():
    def extremes(acc):
        return acc.min(1), acc.max(1)

    memory = np.zeros(2 * M, F32)
    tw.matmul(A, B, epilogue=extremes, out=(memory[:M], memory[M:]))
    with pytest.raises(ValueError, match="share memory"):
        tw.matmul(A, B, epilogue=extremes, out=(memory[:M], memory[M - 1 : -1]))


def test_out_may_overlap_an_input(device):
    a, scale = tw.to_device(A.copy(), device), tw.to_device(integers((M, 1)), device)
    wanted = (WHOLE * host(scale)).sum(1, keepdims=True)
    tw.matmul(a, B, epilogue=lambda acc, s: tw.sum(acc * s, -1, keepdims=True), operands=(scale,), out=scale)
    assert_same(scale, wanted)


def test_indices_may_overwrite_an_input(device):
    last = tw.to_device(integers((M, 1), I32), device)
    wanted = (WHOLE * host(last)).argmax(1, keepdims=True)
    tw.matmul(A, B, epilogue=lambda acc, x: (acc * x).argmax(1, keepdims=True), operands=(last,), out=last)
    assert_same(last, wanted)


def test_out_may_be_part_of_a():
    for overlaps in (False, True):
        a = A.copy()
        out = (a if overlaps else a.copy())[:, 0]
        assert_same(tw.matmul(a, B, epilogue=lambda acc: acc.sum(1), out=out), WHOLE.sum(1))


def test_a_total_goes_into_an_array_without_axes():
    out = np.zeros((), F32)
    assert tw.matmul(A, B, epilogue=tw.sum, out=out) is out and out == WHOLE.sum()


# ---- Types


@pytest.mark.parametrize(
    ("dtype", "epilogue", "out_dtype", "wanted"),
    [
        (BF16, best_and_total, None, [BF16, I64, BF16]),
        (BF16, best_and_total, "f32", [F32, I64, F32]),
        (F32, best_and_total, (("f16", "u8"), "f64"), [F16, np.uint8, F64]),
        (F32, nearest, "i32", [I32]),
        (F32, lambda acc: (tw.cast(acc.sum(1), "f16"), tw.cast(nearest(acc), "i8")), "f64", [F16, I8]),
        (F32, lambda x: ((x > 0).sum(1), (x > 0).max(1), tw.column_index(x).max(1)), None, [I64, bool, I64]),
        (I8, lambda acc: (acc.sum(1), acc.max(1), (acc / 2).max(1)), None, [I64, I32, F32]),
    ],
)
def test_types(dtype, epilogue, out_dtype, wanted):
    found = flattened(tw.matmul(A.astype(dtype), B.astype(dtype), epilogue=epilogue, out_dtype=out_dtype))
    assert [each.dtype for each in found] == wanted
    assert_same(found, tuple(x.astype(own) for x, own in zip(flattened(epilogue(WHOLE)), wanted, strict=True)))


def test_a_narrow_float_is_rounded_only_after_its_sum():
    a, b = np.ones((2, 1), BF16), np.ones((1, 1024), BF16)
    assert (tw.matmul(a, b, epilogue=lambda acc: acc.sum(1)) == 1024).all()


@pytest.mark.parametrize(("alpha", "beta"), [(2, -3), (0, 1), (1, 0)])
def test_c_alpha_and_beta_come_first(alpha, beta):
    c = integers((M, N), seed=5)
    assert_same(tw.matmul(A, B, c=c, alpha=alpha, beta=beta, epilogue=best), best(alpha * WHOLE + beta * c))


def test_an_argument_is_broadcast_to_the_products_shape():
    column = integers((M, 1))
    assert_same(tw.matmul(A, B, epilogue=lambda _, x: x.sum(1), operands=(column,)), N * column[:, 0])


# ---- Other libraries


def test_tensors(place):
    torch = pytest.importorskip("torch")
    a, b = torch.tensor(A, device=place), torch.tensor(B, device=place)
    for _ in range(3):
        (top, total), whole = tw.matmul(a, b, epilogue=best_and_total), tw.matmul(a, b, epilogue=tw.sum)
        assert (top.indices.dtype, top.indices.device, whole.device) == (torch.int64, a.device, a.device)
        assert_same((top, total, whole), (*best_and_total(WHOLE), WHOLE.sum()))
    for _ in range(3):
        out = (torch.zeros_like(top.values), torch.zeros_like(top.indices)), torch.zeros_like(total)
        tw.matmul(a, b, epilogue=best_and_total, out=out)
        assert_same(out, best_and_total(WHOLE))
    with pytest.raises(TypeError, match="requires gradients"):
        tw.matmul(a.requires_grad_(), b, epilogue=best_and_total)
    with torch.no_grad():
        assert_same(tw.matmul(a, b, epilogue=best_and_total), best_and_total(WHOLE))


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_torch_compile_breaks_its_graph_around_the_call():
    torch = pytest.importorskip("torch")
    compiled = torch.compile(lambda a, b: tw.matmul(a * 2, b, epilogue=best).values + 1, backend="eager")
    for _ in range(2):
        assert_same(compiled(torch.tensor(A), torch.tensor(B)), best(2 * WHOLE).values + 1)


def test_jax_gets_32_bit_indices():
    jnp = pytest.importorskip("jax.numpy")
    a, b = jnp.asarray(A), jnp.asarray(B)
    plain, stated = (tw.matmul(a, b, epilogue=best, out_dtype=each) for each in (None, "f32"))
    for found in (plain, stated, tw.plan(a, b, epilogue=best)(a, b)):
        assert type(found.indices) is type(a) and found.indices.dtype == I32
        assert_same(tuple(map(np.asarray, found)), best(WHOLE))
    assert tw.matmul(a, b, epilogue=tw.sum) == WHOLE.sum()
    with pytest.raises(TypeError, match="JAX would narrow i64"):
        tw.matmul(a, b, epilogue=lambda acc: tw.cast(nearest(acc), "i64"))


def test_arrays_stay_on_their_device(device):
    b = tw.to_device(B, device)
    for m in (13, 13, 14):
        a = integers((m, K))
        found = flattened(tw.matmul(tw.to_device(a, device), b, epilogue=best_and_total))
        assert {each.device for each in found} == {b.device}
        assert found[1].dtype == (I32 if device == "webgpu" else I64)
        assert_same(found, best_and_total(product(a, B)))


def test_a_data_frame_gives_positions():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(B, columns=[f"centre {number}" for number in range(N)])
    assert_same(tw.matmul(pandas.DataFrame(A), frame, epilogue=nearest), nearest(WHOLE))


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda x: (np.sum(x, axis=1), np.max(x, 0), np.amin(x), np.argmax(x, axis=-1, keepdims=True)),
        lambda x: (x.sum(axis=(0, 1), dtype=None), x.min(0, keepdims=True), x.argmin(), np.argmin(a=x, axis=0)),
        lambda x: (np.where(x > 0, x, 1).max(1), np.clip(x, -2, 5).sum(1), x.clip(max=3), np.clip(x, None, 0)),
    ],
)
def test_numpys_spellings(epilogue):
    assert_same(tw.matmul(A, B, epilogue=epilogue), epilogue(WHOLE))


# ---- On plain arrays and tensors


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    return np.asarray if request.param == "numpy" else pytest.importorskip("torch").tensor


@pytest.mark.parametrize("dtype", [F32, I8, bool])
def test_the_functions_agree_with_numpy(convert, dtype):
    x = integers((3, 4, 5)).astype(dtype)
    if dtype == F32:
        x[1, 2, [1, 3]] = np.nan
    for name in ("sum", "max", "min", "argmax", "argmin"):
        for axis in (None, 0, -1, *[(0, 2)] * (not name.startswith("arg"))):
            for keepdims in (False, True):
                found = np.asarray(getattr(tw, name)(convert(x), axis, keepdims=keepdims))
                np.testing.assert_array_equal(found, getattr(np, name)(x, axis, keepdims=keepdims), strict=True)


def test_logsumexp_agrees_with_scipy(convert):
    special = pytest.importorskip("scipy.special")
    x = normal((6, 7))
    x[0], x[1, 2], x[2, 3], x[3], x[4, :6] = -np.inf, np.inf, np.nan, 3e38, -np.inf
    for each, axis in ((x, -1), (x, 0), (x[4:], None), (x[:, :0], 1), (integers((3, 4), I8), 1)):
        wanted = special.logsumexp(each.astype(F64), axis)
        np.testing.assert_allclose(host(tw.logsumexp(convert(each), axis)), wanted, rtol=1e-6)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_agrees_with_torch_and_orders_ties_and_nan(convert, largest):
    torch, x = pytest.importorskip("torch"), normal((4, 9, 5))
    for axis in (0, 1, -1):
        wanted = torch.topk(torch.tensor(x), 3, axis, largest)
        assert_same(tw.topk(convert(x), 3, axis, largest), tuple(map(host, wanted)))
    indices = tw.topk(convert([1, 0, np.nan, 1, -0.0, np.nan]), 6, largest=largest).indices
    assert indices.tolist() == ([2, 5, 0, 3, 1, 4] if largest else [2, 5, 1, 4, 0, 3])


def test_indices_of_an_array(convert):
    x = convert(np.zeros((2, 3, 4)))
    assert_same((tw.row_index(x), tw.column_index(x)), tuple(np.indices((2, 3, 4))[1:]))


def test_a_tensors_reductions_have_gradients():
    x = pytest.importorskip("torch").tensor([[1.0, 3.0, 2.0]], requires_grad=True)
    (tw.topk(x, 2).values.sum() + tw.sum(tw.max(x, -1))).backward()
    assert x.grad.tolist() == [[0, 2, 1]]


# ---- Examples


def test_the_k_means_example(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "kmeans.py"))
    assert example["main"](["--points=500", "--clusters=8", "--features=16"]) == 0
    assert ", 0 moved" in capsys.readouterr().out


# ---- Errors

LAST_STEP = "a reduction must be a result's last step"


@pytest.mark.parametrize(
    ("epilogue", "error", "message"),
    [
        (lambda x: x - tw.max(x, -1, keepdims=True), TypeError, f"result of tw.max, but {LAST_STEP}"),
        (lambda x: tw.sqrt(x.sum(1)), TypeError, LAST_STEP),
        (lambda x: x.sum(1).sum(), TypeError, LAST_STEP),
        (lambda x: x.max(1)[:, None], TypeError, LAST_STEP),
        (lambda x: tw.topk(x, 2).indices + 1, TypeError, "result of tw.topk,"),
        (lambda x: tw.cast(x.sum(1), "f16") * 2, TypeError, LAST_STEP),
        (lambda x: tw.cast(tw.cast(x.sum(1), "f16"), "f32"), TypeError, LAST_STEP),
        (lambda x: tw.column_index(x.sum(0)), TypeError, LAST_STEP),
        (lambda x: x.sum(2), np.exceptions.AxisError, "tw.sum: axis 2 is out of bounds"),
        (lambda x: tw.topk(x, 2, -3), np.exceptions.AxisError, "tw.topk: axis -3 is out of bounds"),
        (lambda x: x.sum((1, -1)), ValueError, "repeated axis"),
        (lambda x: x.sum(()), ValueError, "cannot be fused"),
        (lambda x: x.sum(1.0), TypeError, "axis must be an integer"),
        (lambda x: tw.topk(x, 2, None), TypeError, "k and axis must be integers"),
        (lambda x: tw.topk(x, 2.0), TypeError, "k and axis must be integers"),
        (lambda x: tw.topk(x, 0), ValueError, "k must be from 1 to 32, but is 0"),
        (lambda x: tw.topk(x, 33), ValueError, "k must be from 1 to 32, but is 33"),
        (lambda x: tw.topk(x, M + 1, 0), ValueError, f"has only {M} elements"),
        (lambda x: x.sum(dim=1), TypeError, "sum takes no dim= here; write axis="),
        (lambda x: x.max(1, keepdim=True), TypeError, "write keepdims="),
        (lambda x: np.sum(x, 1, dtype=F64), TypeError, r"takes no dtype= here; write tw\.cast"),
        (lambda x: np.sum(x, 1, F64), TypeError, "nothing after its axis"),
        (lambda x: np.max(x, 1, initial=0), TypeError, "max takes no initial="),
        (lambda x: np.sum(x, where=x > 0), TypeError, r"tw\.where"),
        (lambda x: tw.sum(x, dim=1), TypeError, "unexpected keyword argument 'dim'"),
        (lambda x: x.mean(1), TypeError, r"write tw\.sum\(x / n, axis\)"),
        (lambda x: np.mean(x, 1), TypeError, r"write tw\.sum\(x / n, axis\)"),
        (sum, TypeError, r"Python's sum\(x\).*tw\.sum"),
        (np.add.reduce, TypeError, r"numpy\.add\.reduce cannot be fused.*tw\.sum"),
        (lambda x: x.topk(3), TypeError, r"x\.topk cannot be fused.*tw\.topk"),
        (lambda x: (x, (x.sum(0), x.sum(1))), TypeError, "a tuple inside a tuple"),
    ],
)
def test_bad_epilogues(epilogue, error, message):
    with pytest.raises(error, match=message):
        tw.matmul(A, B, epilogue=epilogue)


@pytest.mark.parametrize(
    ("shapes", "same", "error", "message"),
    [
        (((3, 4), (4, 0)), {"epilogue": nearest}, ValueError, "tw.argmin has no identity"),
        (((0, 4), (4, 3)), {"epilogue": tw.max}, ValueError, "tw.max has no identity"),
        (((3, 4), (4, 0)), {"epilogue": best}, ValueError, "has only 0 elements"),
        (((2, 3, 4), (4, 5)), {"epilogue": lambda x: x.sum(0)}, ValueError, "Reduce the rows, the columns or both"),
        (((2, 2, 3, 4), (4, 5)), {"epilogue": lambda x: x.sum((1, 2))}, ValueError, "all of the batch axes"),
        (((4,), (4, 5)), {"epilogue": tw.row_index}, ValueError, "tw.column_index counts along a vector"),
        (((3, 4), (4, 300)), {"epilogue": nearest, "out_dtype": "u8"}, TypeError, "indices up to 299"),
        (((3, 4), (4, 5)), {"epilogue": nearest, "out_dtype": bool}, TypeError, "bool"),
        (((3, 4), (4, 5)), {"epilogue": best, "out_dtype": ("f32",)}, ValueError, "2 results, but 1 types"),
        (((3, 4), (4, 5)), {"epilogue": best, "out": np.zeros((3, 3))}, ValueError, "2 results, but 1 arrays"),
        (((3, 4), (4, 5)), {"epilogue": nearest, "out": np.zeros((3, 5))}, ValueError, r"the result's is \(3,\)"),
    ],
)
def test_bad_shapes_and_types(shapes, same, error, message):
    with pytest.raises(error, match=message):
        tw.matmul(*map(integers, shapes), **same)
