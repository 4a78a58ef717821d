"""tw.reference and tw.check on reductions and indices: right answers pass, and wrong ones fail."""

import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tilewright.checking import blocks, verdict
from tilewright.gemm.epilogue.formula import flattened


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def integers(*shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-2, 3, shape).astype(np.int8) for shape in shapes]


def of_operand(x):
    """Arguments under which an epilogue's second argument is exactly `x`."""
    return {"a": np.zeros((x.shape[0], 1), np.float32), "b": np.zeros((1, x.shape[1]), np.float32), "operands": (x,)}


@pytest.fixture
def small_blocks(monkeypatch):
    for name, value in (("_HOST_SIDE", 10), ("_PIECE", 60), ("_MIN_PIECE_WIDTH", 3)):
        monkeypatch.setattr(blocks, name, value)


def everything(axis, keepdims=False):
    def epilogue(acc):
        x = acc + tw.column_index(acc) % 3
        functions = (tw.sum, tw.max, tw.min, tw.logsumexp, tw.argmax, tw.argmin)
        ranked = (tw.topk(x, 3, axis), tw.topk(x, 2, axis, largest=False)) if isinstance(axis, int) else ()
        return x, *(each(x, axis, keepdims=keepdims) for each in functions), *ranked, tw.sum(x > 0)

    return epilogue


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "axis"),
    [
        *[((19, 5), (5, 21), axis) for axis in (-1, 0, None)],
        *[((2, 2, 9, 5), (2, 5, 11), axis) for axis in (3, -2, (-2, -1), (0, 1, 2), (0, 1, 3), None)],
        *[((5,), (4, 5, 11), axis) for axis in (-1, None)],
        *[((4, 11, 5), (5,), axis) for axis in (-1, None)],
        ((5,), (5, 11), 0),
    ],
    ids=str,
)
def test_the_reference_is_numpys_answer_and_passes(small_blocks, a_shape, b_shape, axis):
    (a, b), epilogue = integers(a_shape, b_shape), everything(axis, keepdims=len(a_shape) % 4 == 0)
    found, wanted = tw.reference(a, b, epilogue=epilogue), epilogue(a.astype(int) @ b)
    assert [isinstance(each, tuple) for each in found] == [isinstance(each, tuple) for each in wanted]
    for own, right in zip(flattened(found), flattened(wanted), strict=True):
        np.testing.assert_allclose(own, right, rtol=1e-14, strict=False)
        assert own.shape == np.shape(right)
    assert tw.check(found, a, b, epilogue=epilogue).ok
    wrong = [np.array(each) for each in flattened(found)]
    for result in wrong[1:]:
        result.reshape(-1)[-1] += 1
    assert not any(
        tw.check(wrong[number], a, b, epilogue=lambda x: flattened(epilogue(x))[number]).ok  # noqa: B023
        for number in range(1, len(wrong), 2 if a.ndim > 3 else 1)
    )


def test_beside_a_vector_a_row_index_counts_along_the_batch():
    a, b = integers((2, 4, 6, 5), (5,))
    assert np.array_equal(tw.reference(a, b, epilogue=tw.row_index), tw.row_index(a @ b))
    assert tw.reference(b, b, epilogue=tw.argmax) == 0


def test_kernels_pass_on_real_data(device):
    a, b = normal((150, 70), (70, 1100))

    def epilogue(acc):
        causal = tw.where(tw.column_index(acc) <= tw.row_index(acc), acc, -np.inf)
        return tw.topk(acc, 4), tw.cast(tw.sum(acc * acc, 0), "f16"), tw.logsumexp(causal, -1)

    report = tw.check(tw.matmul(a, b, epilogue=epilogue, device=device), a, b, epilogue=epilogue, device=device)
    assert report.ok and not report.loose and not report.sampled, report


def test_gated_and_packed_products_pass():
    a, gate, up = normal((9, 128), (70, 128), (70, 128))
    gate, up = tw.quantize(gate, "int4").T, tw.pack(up).T
    same = {"epilogue": lambda x: (tw.topk(x, 2), x.sum(0)), "activation": tw.silu}
    assert tw.check(tw.gated_matmul(a, gate, up, **same), a, gate, up=up, **same).ok
    assert not tw.check(tw.gated_matmul(a, up, gate, **same), a, gate, up=up, **same).ok


@pytest.mark.parametrize("values", [[0.7] * 3 + [-0.3] * 7, [0.1]], ids=["cancelling", "constant"])
def test_sums_whose_roundings_all_go_one_way_pass(values):
    x = np.tile(np.repeat(np.float32(values), 20_000 // len(values))[:, None], 5)
    same = of_operand(x) | {"epilogue": lambda _, x: (x, x.sum(0), tw.logsumexp(x, 0))}
    assert tw.check(tw.matmul(**same, schedule="tiny"), **same).ok


def test_sorted_terms_get_their_second_bound():
    a, b = np.tile(np.repeat(np.float32([0.7, -0.3]), [3000, 7000]), (2, 1)), np.ones((10_000, 3), np.float32)
    in_order = a.cumsum(1)[:, -1]
    assert tw.check(in_order, a, b, epilogue=lambda acc: acc.max(1)).ok
    assert not tw.check(in_order + 5, a, b, epilogue=lambda acc: acc.max(1)).ok


@pytest.mark.parametrize("times", [0, 2], ids=["dropped", "doubled"])
@pytest.mark.parametrize("epilogue", [lambda x: x.sum(1), lambda x: (x * x).sum(1), lambda x: tw.logsumexp(x / 8, 1)])
def test_an_element_that_is_not_counted_once_fails(epilogue, times):
    a, b = normal((3, 64), (64, 2000))
    product = a.astype(np.float64) @ b
    typical = np.argsort(abs(product[1]))[1000]
    result = epilogue(product).astype(np.float32)
    assert tw.check(result, a, b, epilogue=epilogue).ok
    result[1] = epilogue(np.repeat(product[1:2], np.where(np.arange(2000) == typical, times, 1), 1))[0]
    assert "FAILED: 1 of 3 elements are wrong. The worst element: [1]" in tw.check(result, a, b, epilogue=epilogue).text


def test_an_index_may_name_any_element_that_could_be_the_extreme():
    a, b = np.ones((1, 64), np.float32), np.ones((64, 4), np.float32)
    b[0] = 1, 1 + 2**-20, 0.9, 1
    passes = [tw.check(np.array([index]), a, b, epilogue=lambda x: x.argmax(1)).ok for index in range(-1, 5)]
    assert passes == [False, True, True, False, True, False]


@pytest.mark.parametrize("largest", [True, False])
def test_exact_ties_go_to_the_first_index_and_nan_comes_first(small_blocks, largest):
    x = np.zeros((3, 30), np.float32)
    x[0, [4, 25]], x[1, [9, 20]], x[1, :2], x[2, ::2] = 1 if largest else -1, np.nan, (np.inf, -np.inf), -0.0
    same = of_operand(x) | {"epilogue": lambda _, x: tw.topk(x, 2, largest=largest).indices}
    right = np.array([[4, 25], [9, 20], [0, 1]])
    assert np.array_equal(tw.reference(**same), right) and tw.check(right, **same).ok
    for row, wrong in ((0, [25, 4]), (1, [20, 9]), (1, [9, 0]), (1, [9, 1]), (2, [0, 2]), (2, [1, 0])):
        assert not tw.check(np.where(np.arange(3)[:, None] == row, wrong, right), **same).ok


@pytest.mark.parametrize(
    ("values", "indices", "message"),
    [
        ([64, 64, 60], [1, 0, 2], "ok: "),
        ([64, 64, 60], [0, 0, 2], "is index 0, which is repeated"),
        ([64, 64, 60], [0, 1, 5], "is index 5, which is out of range"),
        ([64, 64, 50], [0, 1, 3], "is index 3, where the value is 50; the reference has 2, with 60"),
        ([64, 60, 64], [0, 2, 1], "FAILED"),
        ([64, 64.00001, 60], [0, 1, 2], "is out of order"),
    ],
)
def test_a_top_k_must_be_distinct_in_range_and_sorted(values, indices, message):
    a, b = np.ones(64, np.float32), np.ones((64, 5), np.float32)
    b[0] = 1, 1, -3, -13, -20
    assert message in tw.check((np.float32(values), np.array(indices)), a, b, epilogue=lambda x: tw.topk(x, 3)).text


def test_a_value_must_be_that_of_its_index():
    """The first element is exact. The second has a wide bound, so it may be the greater."""
    a, b = np.ones(2, np.float32), np.float32([[0, 1e6], [0, -1e6]])
    passes = [
        tw.check((np.array(0.1, np.float32), np.array(index)), a, b, epilogue=lambda x: (x.max(), x.argmax())).ok
        for index in (0, 1)
    ]
    assert passes == [False, True]


def test_an_element_that_rounding_may_make_nan_may_come_first():
    a, b = np.ones(2, np.float32), np.float32([[4, 1, 9], [0, -1, 0]])

    def passes(values, indices):
        return tw.check((np.float32(values), np.array(indices)), a, b, epilogue=lambda x: tw.topk(tw.sqrt(x), 2)).ok

    assert passes([3, 2], [2, 0]) and passes([np.nan, 3], [1, 2])
    assert not passes([np.nan, 2], [1, 0]) and not passes([np.nan, 3], [0, 2])


@pytest.mark.parametrize("shape", [(3, 0, 4), (0, 3, 4), (3, 5, 0), (0, 0, 0)], ids=str)
def test_empty_axes(shape):
    m, n, k = shape
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)

    def epilogue(acc):
        return acc, tw.sum(acc + 1, -1), tw.logsumexp(acc, 0), tw.sum(acc > -1)

    for own, right in zip(tw.reference(a, b, epilogue=epilogue), wanted := epilogue(a @ b), strict=True):
        np.testing.assert_allclose(own, right, rtol=1e-6)
    assert tw.check(wanted, a, b, epilogue=epilogue).ok
    assert not tw.check((*wanted[:3], wanted[3] + 1), a, b, epilogue=epilogue).ok


@pytest.mark.parametrize(("batch", "axis"), [((), -1), ((), 0), ((50,), (1, 2)), ((7, 9), -1)], ids=str)
def test_a_large_product_is_sampled_by_whole_lines(monkeypatch, batch, axis):
    monkeypatch.setattr(verdict, "_MAX_RESULTS", 1000)
    a, b = integers((*batch, 8 if batch else 200, 3), (3, 100))
    result = (a.astype(int) @ b).sum(axis)
    report = tw.check(result, a, b, epilogue=lambda x: x.sum(axis))
    assert report.ok and report.sampled and "sampled whole lines" in report.text
    assert int(report.text.split()[1]) < result.size / 10
    for end in (0, -1):
        wrong = result.copy()
        wrong.reshape(-1)[end] += 1
        assert not tw.check(wrong, a, b, epilogue=lambda x: x.sum(axis)).ok


def test_a_line_too_long_to_check_does_not_pass(monkeypatch):
    monkeypatch.setattr(verdict, "_MAX_RESULTS", 1000)
    a, b = integers((40, 3), (3, 50))
    for epilogue in (tw.sum, lambda x: (x.max(1), x.sum())):
        result = epilogue(a.astype(int) @ b)
        report = tw.check(result, a, b, epilogue=epilogue)
        assert not report.ok and report.text.startswith("NOT CHECKED: ") and "2,000 elements" in report.text
        assert verdict.quick_check(result, a, b, epilogue=epilogue).ok


def test_the_matrix_is_never_held(monkeypatch):
    monkeypatch.setattr(blocks, "_HOST_SIDE", 128)
    a, b = normal((1500, 2), (2, 1500))
    tracemalloc.start()
    try:
        result = tw.reference(a, b, epilogue=lambda x: tw.topk(x, 2, 0))
        assert tw.check(result, a, b, epilogue=lambda x: tw.topk(x, 2, 0)).ok
        assert tracemalloc.get_traced_memory()[1] < 1500 * 1500 * 2
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "epilogue"),
    [((1_000_000, 4096, 128), lambda x: x.argmax(1)), ((1024, 1_000_000, 384), lambda x: tw.topk(x, 10))],
    ids=["argmax", "topk"],
)
def test_a_gpus_largest_products_are_sampled(torch, shape, epilogue):
    m, n, k = shape
    generator = torch.Generator("cuda").manual_seed(0)
    a, w = (torch.randn(rows, k, device="cuda", generator=generator).bfloat16() for rows in (m, n))
    result = tw.matmul(a, w.T, epilogue=epilogue)
    report = tw.check(result, a, w.T, epilogue=epilogue)
    assert report.ok and report.sampled, report
    flattened(result)[-1][-1] ^= 1
    assert not tw.check(result, a, w.T, epilogue=epilogue).ok
