"""tw.reference gives the exact answer; tw.check passes what is right, and names what is wrong."""

import re
import sys

import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    I64,
    U8,
    U64,
    assert_close,
    assert_equal,
    integers,
    normal,
    operand_pair,
    product,
    put,
    wide,
)

import tilewright as tw
from tilewright.checking import blocks, verdict
from tilewright.checking.answer import stage
from tilewright.checking.blocks import Blocks
from tilewright.cli import main
from tilewright.compiler.program import Slot
from tilewright.gemm.operand import Operand, Role
from tilewright.runtimes.registry import get_device
from tilewright.schedules.exact import exact_program

MIXES = [(F64, F64), (F32, F32), (F16, F16), (BF16, F32), (E4M3, E5M2), (F16, I8), (U8, I8), (I32, I64)]
SHAPES = [
    ((19,), (19,)),
    ((19,), (3, 19, 7)),
    ((2, 5, 19), (19,)),
    ((2, 1, 5, 19), (3, 19, 7)),
    ((5, 0), (0, 7)),
    ((0, 19), (19, 7)),
    ((0, 5, 19), (19, 7)),
]


def data(shape, dtype):
    return integers(shape, dtype) if dtype.kind in "iu" else normal(shape, dtype)


def assert_passes(report):
    assert report.ok and report, report.text


@pytest.mark.parametrize(("a_type", "b_type"), MIXES, ids=str)
def test_type_mixes(a_type, b_type):
    a, b = data((13, 300), a_type), data((300, 37), b_type)
    answer, result = tw.reference(a, b), tw.matmul(a, b)
    assert answer.dtype == product(a, b).dtype
    assert_close(answer, product(a, b), 1e-13)
    assert_passes(tw.check(result, a, b))
    result[12, 36] += 1
    assert not tw.check(result, a, b)


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
def test_vectors_batches_and_empty_products(a_shape, b_shape):
    a, b = integers(a_shape), integers(b_shape, seed=1)
    result = np.array(product(a, b), F32)
    assert_equal(tw.reference(a, b), result, F64)
    assert_passes(tw.check(result, a, b))
    if result.size:
        last = tuple(extent - 1 for extent in result.shape)
        result[last] += 1
        report = tw.check(result, a, b)
        assert not report and f"1 of {result.size} " in report.text and f"{list(last)} is" in report.text


def test_wide_integers_are_exact():
    a, b = np.array([[2**31 + 1, 3]]), np.array([[2**31 + 1], [1]])
    assert tw.reference(a, b).item() == (2**31 + 1) ** 2 + 3
    assert tw.check(a @ b, a, b) and not tw.check(a @ b + 1, a, b)
    assert tw.reference(a.astype(U64) * 2, b.astype(U64)).item() == 2 * ((2**31 + 1) ** 2 + 3)


def test_the_blas_rules():
    (a, b), c = operand_pair(), integers((13, 37))
    assert_equal(tw.reference(a, b, c=c, alpha=0.5, beta=-2), product(a, b) / 2 - 2 * c)
    assert_equal(tw.reference(a, b, c=c * np.nan, beta=0), product(a, b))
    assert_equal(tw.reference(a * np.nan, b, c=c, alpha=0), c)
    before = c.copy()
    assert_equal(tw.reference(a, b, c=c, out=c), product(a, b) + before)
    assert_equal(c, before)


def test_blocks_of_any_size_give_the_same_answer(monkeypatch):
    for module, name, value in [(blocks, "_HOST_SIDE", 8), (blocks, "_HOST_DEPTH", 5), (blocks, "_PIECE", 20)]:
        monkeypatch.setattr(module, name, value)
    a, b, c = integers((2, 1, 13, 19)), integers((3, 19, 37)), integers((13, 1))
    result = (product(a, b) + c).astype(F32)
    assert_equal(tw.reference(a, b, c=c), result)
    result[1, 2, 11, 35] += 1
    assert re.match(r"FAILED: 1 of 2,886 .*\[1, 2, 11, 35\] is", tw.check(result, a, b, c=c).text)


def test_arrays_on_a_device(device):
    a, b = normal((2, 13, 19)), normal((19, 37))
    left, right = put(a, device, "columns"), put(b, device, "reversed")
    answer = tw.reference(left, right)
    assert isinstance(answer, tw.Array) and answer.device == left.device
    assert_close(answer, product(a, b), 1e-13)
    assert_passes(tw.check(left @ right, left, right))
    assert not tw.check(put(-product(a, b).astype(F32), device), left, right)


EPILOGUES = {
    "activations": lambda acc, x: (tw.gelu(acc + x), tw.gelu(acc * x, "tanh"), tw.silu(acc - x), tw.sigmoid(acc * 9)),
    "domains": lambda acc, x: (tw.log(acc), tw.sqrt(acc + x), x / acc, tw.tanh(acc)),
    "growth": lambda acc, x: (tw.exp(acc * 9), tw.exp(x * 30), abs(acc) ** x, acc**3),
    "steps": lambda acc, x: (tw.round(acc * 99), acc // 0.01, acc % x, (x * 99) % 0.1),
    "choices": lambda acc, x: (tw.where(acc > x, acc, -x), acc <= x, tw.clip(acc, -1, x), tw.leaky_relu(acc)),
    "casts": lambda acc, x: (tw.cast(acc * 30, "i8"), tw.cast(acc * 99, E4M3), tw.cast(acc, "bf16") + x, tw.relu(acc)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogues_raise_no_false_alarm_and_hide_no_error(device, name):
    a, b = normal((61, 19)), normal((19, 131))
    same = {"epilogue": EPILOGUES[name], "operands": (normal((61, 131)),), "device": device}
    results = tw.matmul(a, b, **same)
    assert_passes(tw.check(results, a, b, **same))
    for number, result in enumerate(results):
        report = tw.check((*results[:number], np.roll(result, 1, 0), *results[number + 1 :]), a, b, **same)
        assert not report and f"result {number} at [" in report.text


def test_functions_of_exact_operands_raise_no_false_alarm(device):
    """With no rounding before them, the whole tolerance is the function's own."""
    a, b, x = np.zeros(0, F32), np.zeros((0, 4000), F32), normal(4000) * 30
    same = {"epilogue": lambda _, x: (tw.exp(x), tw.log(x), tw.gelu(x), x % 0.75), "operands": (x,), "device": device}
    assert_passes(tw.check(tw.matmul(a, b, **same), a, b, **same))


def test_the_reference_applies_the_epilogue_without_rounding_to_the_output():
    a, b, bias = normal((13, 19), F16), normal((19, 37), F16), normal(37, F16)
    answers = tw.reference(a, b, epilogue=lambda acc, x: (tw.tanh(acc + x), acc > 0), operands=(bias,))
    assert_close(answers[0], np.tanh(product(a, b) + wide(bias)), 1e-13)
    assert_equal(answers[1], product(a, b) > 0)


def test_an_integer_epilogue(device):
    a, b = operand_pair(dtype=I8)
    same = {"epilogue": lambda acc: (acc * 1000 // 7, tw.cast(acc * 0.37, "i8")), "device": device}
    exact, quantised = tw.matmul(a, b, **same)
    assert_passes(tw.check((exact, quantised), a, b, **same))
    assert not tw.check((exact + 1, quantised), a, b, **same)
    assert not tw.check((exact, quantised + 1), a, b, **same)


def test_a_gated_product_passes_and_its_swapped_weights_fail():
    a, gate, up = normal((13, 70)), normal((70, 37)), normal((70, 37), seed=1)
    same = {"up": up, "activation": tw.silu}
    expected = product(a, gate) / (1 + np.exp(-product(a, gate))) * product(a, up)
    assert_close(tw.reference(a, gate, **same), expected, 1e-12)
    assert_passes(tw.check(tw.gated_matmul(a, gate, up), a, gate, **same))
    assert not tw.check(tw.gated_matmul(a, up, gate), a, gate, **same)


@pytest.mark.parametrize("value", [np.nan, np.inf, 0])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_a_result_that_was_never_written_fails(dtype, value):
    a, b = normal((13, 19), dtype), normal((19, 37), dtype)
    assert tw.check(np.full((13, 37), value, dtype), a, b).text.startswith("FAILED: 481 of 481 ")


def test_nan_and_infinity_must_be_where_they_belong():
    a, b = normal((13, 19)), normal((19, 37))
    a[2, 0], a[3, 1] = np.nan, np.inf
    result = tw.matmul(a, b)
    assert_passes(tw.check(result, a, b))
    for index, value in [((2, 5), 0), ((3, 5), -result[3, 5]), ((3, 5), np.nan), ((3, 5), 1e38)]:
        wrong = result.copy()
        wrong[index] = value
        assert re.match(rf"FAILED: 1 of .*{re.escape(str(list(index)))}", tw.check(wrong, a, b).text)


def test_overflow_of_a_narrow_result_is_right():
    a, b = np.full((3, 8), 100, F16), np.full((8, 5), 100, F16)
    assert_passes(tw.check(np.full((3, 5), np.inf, F16), a, b))
    assert not tw.check(np.full((3, 5), 65504, F16), a, b)


def test_the_report_names_the_worst_element():
    a, b = operand_pair()
    result = product(a, b).astype(F32)
    right = result[7, 21]
    result[7, 21] += 100
    result[1, 2] += 1
    report = tw.check(result, a, b)
    assert (report.ok, report.sampled, str(report)) == (False, False, report.text)
    assert "2 of 481" in report.text and f"[7, 21] is {right + 100:g} and should be {right:g} ±" in report.text
    assert report.relative_error == pytest.approx(np.hypot(100, 1) / np.linalg.norm(product(a, b)))


@pytest.mark.parametrize("dtype", [F64, F32, F16, BF16], ids=str)
@pytest.mark.parametrize("positive", [False, True])
def test_one_dropped_k_step_is_caught(dtype, positive):
    a, b = (abs(each) if positive else each for each in (normal((13, 4096), dtype), normal((4096, 37), dtype)))
    assert_passes(tw.check(tw.matmul(a, b), a, b))
    assert not tw.check(product(a[:, 16:], b[16:]).astype(dtype), a, b)


def test_less_precision_passes_only_with_permission():
    a, b = normal((13, 64)), normal((64, 37))
    rough = product(a.astype(F16), b.astype(F16)).astype(F32)
    assert not tw.check(rough, a, b) and not tw.check(rough, a, b, precision="split")
    assert_passes(tw.check(rough, a, b, precision="tf32"))
    a, b = a.astype(F16), b.astype(F16)
    in_f16 = np.cumsum(a[:, :, None] * b, axis=1, dtype=F16)[:, -1]
    assert not tw.check(in_f16, a, b)
    assert_passes(tw.check(in_f16, a, b, acc_dtype="f16"))


def test_a_result_of_the_wrong_form_fails():
    a, b = operand_pair()
    result = product(a, b).astype(F32)
    assert "shape (37, 13), and should have (13, 37)" in tw.check(result.T, a, b).text
    assert "is f32, and should be f16" in tw.check(result, a, b, out_dtype="f16").text
    assert not tw.check((result, result), a, b)
    with pytest.raises(ValueError, match="K is"):
        tw.check(result, a, a)


@pytest.mark.parametrize("budget", ["_MAX_ON_HOST", "_MAX_RESULTS"])
def test_sampling_says_so_and_covers_every_edge(monkeypatch, budget):
    monkeypatch.setattr(verdict, budget, 30_000)
    a, b = operand_pair(200, 302, 3)
    result = product(a, b).astype(F32)
    report = tw.check(result, a, b)
    assert report.ok and report.sampled and "sampled" in report.text
    for index in [(0, 17), (199, 17), (23, 0), (23, 301)]:
        wrong = result.copy()
        wrong[index] += 1
        report = tw.check(wrong, a, b)
        assert not report and str(list(index)) in report.text


def test_a_sample_counts_a_wrong_element_once(monkeypatch):
    monkeypatch.setattr(verdict, "_MAX_ON_HOST", 30_000)
    a, b = operand_pair(200, 302, 3)
    result = product(a, b).astype(F32)
    result[0, 0] += 1
    assert tw.check(result, a, b).text.startswith("FAILED: 1 of ")


@pytest.mark.parametrize("runtime", ["opencl", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("a_type", "b_type"), [(F32, BF16), (F16, E4M3), (U8, I8)], ids=str)
def test_the_reference_kernel_agrees_with_the_host(request, runtime, a_type, b_type):
    device = get_device(request.getfixturevalue("opencl") if runtime == "opencl" else runtime)
    if not device.target.has_f64:
        pytest.skip("it accumulates in f64")
    a, b = data((2, 67, 19), a_type), data((2, 131, 19), b_type).swapaxes(1, 2)
    exact = Blocks(stage(a, b, {})).exact_type
    left, right = (
        Operand(name, Role[name.upper()], view.dtype, view.shape[1:], view.strides[1:], view.strides[:1], Slot(name))
        for name, view in zip("ab", stage(a, b, {}).inputs, strict=True)
    )
    arrays = [tw.to_device(x, device) for x in (a, b, np.zeros((2, 67, 131), exact.numpy), np.zeros((2, 67, 131)))]
    program = exact_program(left, right, 2, exact, device.target)
    for name in ("sums", "magnitudes"):  # It is written for CUDA, which needs no ranges to bind.
        program.launches[0].arguments[name] = Slot(name, reach=(0, 2 * 67 * 131 * 8))
    bind = device.load(program)
    bind(tuple(each._memory.address for each in arrays), 0)()
    assert_close(arrays[2], product(a, b), 1e-13)
    assert_close(arrays[3], abs(wide(a)) @ abs(wide(b)), 1e-13)


@pytest.mark.gpu
@pytest.mark.parametrize(("a_type", "b_type"), MIXES, ids=str)
def test_cudas_reference_in_blocks(monkeypatch, a_type, b_type):
    monkeypatch.setattr(blocks, "_GPU_RESULTS", 5000)
    monkeypatch.setattr(blocks, "_GPU_COLUMNS", 100)
    a, b = data((2, 1, 67, 300), a_type), data((3, 300, 131), b_type)
    left, right = put(a, "cuda", "columns"), put(b, "cuda", "reversed")
    assert_close(tw.reference(left, right), tw.reference(a, b), 1e-12)
    result = tw.matmul(a, b)
    assert_passes(tw.check(result, left, right))
    result[1, 2, 66, 130] += 1
    assert "[1, 2, 66, 130] is" in tw.check(result, left, right).text


def test_the_loose_bound_of_f16_accumulators_does_not_pass_zeros():
    a, b = normal((8, 4096), F16), normal((4096, 8), F16)
    assert tw.check(tw.matmul(a, b), a, b, acc_dtype="f16")
    assert not tw.check(np.zeros((8, 8), F16), a, b, acc_dtype="f16")
    assert not tw.check(F16.type(2048), np.ones(4096, F16), np.ones(4096, F16), acc_dtype="f16")


@pytest.mark.parametrize("dtype", [F16, I8, E5M2], ids=str)
def test_f16_accumulators_raise_no_false_alarm_in_a_coarse_or_a_tiny_result(dtype):
    a, b = (normal((24, 4096)) / 8).astype(F16), (normal((4096, 40)) / 8).astype(F16)
    acc = np.zeros((24, 40), F16)
    for column, row in zip(a.T, b, strict=True):
        acc += column[:, None] * row
    result = (np.rint(acc) if dtype == I8 else acc).astype(dtype)
    assert tw.check(result, a, b, acc_dtype="f16", out_dtype=dtype)
    i, j = np.unravel_index(np.argmin(np.abs(product(a, b))), acc.shape)
    assert tw.check(result[i, j], a[i], b[:, j], acc_dtype="f16", out_dtype=dtype)


def test_check_and_its_command_fail_a_nan_result(device, tmp_path, monkeypatch):
    def verdicts(result):
        paths = [str(tmp_path / f"{name}.npy") for name in "abd"]
        for path, array in zip(paths, (a, b, result), strict=True):
            np.save(path, array)
        monkeypatch.setattr(sys, "argv", ["tilewright", "check", "--device", device, *paths])
        with pytest.raises(SystemExit) as stop:
            main()
        return tw.check(*(put(each, device) for each in (result, a, b))).ok, stop.value.code

    a, b = operand_pair()
    right = product(a, b).astype(F32)
    assert verdicts(right) == (True, 0)
    assert verdicts(right * np.nan) == (False, 1)
    for error in (1, np.nan):
        wrong = right.copy()
        wrong[12, 36] += error
        assert verdicts(wrong) == (False, 1)
