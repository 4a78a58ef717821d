"""One record is all that a new epilogue function needs."""

from unittest.mock import patch

import numpy as np
import pytest
from browser import browse
from exports import Export
from support import F32, assert_close, normal, product

import tilewright as tw
from tilewright.checking.fuzz.draw import draw_case
from tilewright.checking.fuzz.run import run_case
from tilewright.compiler.writer import elementary
from tilewright.compiler.writer.values import select
from tilewright.gemm.epilogue import operations
from tilewright.gemm.epilogue.expression import parse
from tilewright.runtimes.registry import get_device

A, B = normal((13, 19)), normal((19, 37))
EXPECTED = np.log1p(np.exp(product(A, B)))


def smooth_relu(x):
    return operations.call("smooth_relu", x)


def lower_smooth_relu(w, x):
    """max(x, 0) + log(1 + e), with e = exp(-|x|). The logarithm is the series for 2 atanh(e / (2 + e))."""
    e = w.let("small", elementary.exp(w, -abs(x)))
    ratio, series = w.let("ratio", e / (2 + e)), 0
    for n in reversed(range(8 if x.dtype.size == 4 else 17)):
        series = w.let("series", ratio * ratio * series + 2 / (2 * n + 1))
    return select(x < 0, 0, x) + ratio * series


@pytest.fixture(autouse=True)
def defined():
    record = operations.Operation(
        "smooth_relu", 1, "real", lambda x: np.logaddexp(x, 0), lower_smooth_relu, smooth_relu, cost=20, ulps=8
    )
    with patch.dict(operations.OPERATIONS), patch.dict(operations.FUNCTIONS):
        operations.define(record)
        yield


def test_it_runs_and_is_checked_on_every_device(device):
    same = {"epilogue": smooth_relu, "device": device}
    result = tw.matmul(A, B, **same)
    assert_close(result, EXPECTED)
    assert_close(tw.reference(A, B, **same), EXPECTED, 1e-12)
    assert tw.check(result, A, B, **same)
    assert not tw.check(np.maximum(product(A, B), 0).astype(F32), A, B, **same)


def test_it_makes_floats_of_integers_and_works_on_arrays():
    ones = np.ones((1, 2), np.int8)
    result = tw.matmul(ones, ones.T, epilogue=smooth_relu)
    assert result.dtype == F32
    assert_close(result, smooth_relu(np.array([[2.0]])))


def test_text_may_call_it_and_messages_list_it():
    assert_close(tw.matmul(A, B, epilogue=parse("smooth_relu(acc) * 2")), EXPECTED * 2)
    with pytest.raises(ValueError, match="smooth_relu takes 1 argument"):
        parse("smooth_relu(acc, 2)")
    with pytest.raises(ValueError, match=r"not allowed.*smooth_relu"):
        parse("tan(acc)")
    with pytest.raises(TypeError, match=r"numpy\.tan.*tw\.smooth_relu"):
        tw.matmul(A, B, epilogue=np.tan)


def test_the_fuzzer_draws_it():
    cpu = get_device("cpu")
    cases = (draw_case(0, index, cpu) for index in range(0, 10_000, 5))
    case = next(case for case in cases if "smooth_relu" in (case.arithmetic.epilogue or "") and min(case.sizes[1:]) > 1)
    assert run_case(case, cpu).failure is None


@pytest.mark.slow
def test_an_exported_page_checks_it(tmp_path):
    same = {"target": "wgsl", "schedule": tw.schedules.Direct(m0=1, n0=1, k0=1), "epilogue": smooth_relu}
    assert Export(tmp_path / "right", A, B, **same).manifest["computes"] == ["d = smooth_relu((a @ b))"]
    operations.define(operations.OPERATIONS["smooth_relu"]._replace(reference=lambda x: np.maximum(x, 0)))
    Export(tmp_path / "wrong", A, B, **same)
    report = browse(tmp_path, {"pages": ["right", "wrong"]})
    assert report["right"]["result"] == "passed" and "481 elements" in report["right"]["check"], report
    assert report["wrong"]["result"] == "failed" and "but should be" in report["wrong"]["check"], report
