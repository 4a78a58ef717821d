"""tw.pack: what it keeps, and every place in a product that it can take."""

import pickle

import numpy as np
import pytest
from exports import Export
from quantised import random_packed
from support import BF16, BOOL, E4M3, F16, F32, F64, I8, I32, assert_equal, integers, launches, normal, product, put

import tilewright as tw


def words(packed):
    return packed._view().words.to_host()


@pytest.mark.parametrize(("dtype", "layout"), [(BF16, "rows"), (F64, "columns"), (E4M3, "reversed")], ids=str)
def test_every_bit_is_kept_in_the_documented_place(dtype, layout):
    bits = np.random.default_rng(0).integers(0, 256, (2, 45, 70 * dtype.itemsize), np.uint8).view(f"u{dtype.itemsize}")
    packed, word = tw.pack(put(bits.view(dtype), "cpu", layout)), max(1, 4 // dtype.itemsize)
    padded = np.pad(bits, [(0, 0), (0, -45 % 32), (0, -70 % (16 * word))])
    assert words(packed).tobytes() == padded.reshape(2, 2, 32, -1, word).swapaxes(2, 3).tobytes()
    assert (packed.shape, packed.T.shape, packed.nbytes) == ((2, 45, 70), (2, 70, 45), padded.nbytes)
    assert words(pickle.loads(pickle.dumps(packed.T))).tobytes() == words(packed).tobytes()


def test_it_dequantises_to_f32_unless_that_would_lose_something():
    for dtype, name, kept in [(BF16, "bf16", F32), (I32, "i32", I32), (F64, "f64", F64)]:
        packed = tw.pack(weight := integers((2, 5, 7), dtype))
        assert packed.format == name
        assert_equal(packed.T.dequantize(), weight.mT, kept)


def test_on_each_device_and_between_them(device):
    x, weight = integers((5, 19)), integers((37, 19), seed=1)
    packed = tw.pack(tw.to_device(weight, device))
    assert packed.device == tw.to_device(x, device).device
    assert words(tw.to_device(tw.pack(weight).T, device)).tobytes() == words(packed).tobytes()
    assert words(tw.to_device(packed, "cpu")).tobytes() == words(tw.pack(weight)).tobytes()
    assert_equal(pickle.loads(pickle.dumps(packed.T)).dequantize(), weight.T)
    for each in (packed, tw.pack(weight)):
        assert_equal(result := tw.matmul(x, each.T, device=device), product(x, weight.T))
        assert tw.check(result, x, each.T, device=device)


def test_a_float_that_meets_it_keeps_its_type():
    x, weight = integers((5, 19)), integers((37, 19), seed=1)
    assert_equal(x.astype(F16) @ tw.pack(weight).T, product(x, weight.T), F16)
    assert_equal(x.astype(I8) @ tw.pack(weight.astype(I8)).T, product(x, weight.T), I32)


def test_any_place_in_a_product():
    x, w, v = integers((5, 40)), integers((40, 40), seed=1), integers((40, 40), seed=2)
    packed, other, quantised = tw.pack(w), tw.pack(v), random_packed("int4", (40, 40))
    assert_equal(packed @ x.T, product(w, x.T))
    assert_equal(x @ packed, product(x, w))
    assert_equal(packed.T @ other.T, product(w.T, v.T))
    for up in (other.T, v.T):
        assert_equal(tw.gated_matmul(x, packed.T, up, tw.relu), np.maximum(product(x, w.T), 0) * product(x, v.T))
    assert tw.check(packed @ quantised.T, w, quantised.T)
    assert_equal(tw.reference(x, packed.T), product(x, w.T))


def test_empty_matrices():
    assert_equal(np.ones((3, 0), F32) @ tw.pack(np.ones((4, 0), F32)).T, np.zeros((3, 4)))
    assert (np.ones((3, 5), F32) @ tw.pack(np.ones((0, 5), F32)).T).shape == (3, 0)
    assert tw.pack(np.ones((4, 0), F32), "emulator:sm_80").T.dequantize().shape == (0, 4)


def test_a_plan_reads_it_in_place_and_takes_only_its_like():
    x, weight = integers((5, 19)), integers((37, 19), seed=1)
    plan = tw.plan(x, tw.pack(weight).T)
    assert len(launches(plan)) == 1 and "panels" in plan.name
    assert_equal(plan(x, tw.pack(2 * weight).T), product(x, 2 * weight.T))
    with pytest.raises(TypeError, match="b is f32, but this plan is for packed f32"):
        plan(x, weight.T)


def test_an_export_for_a_gpu_ships_aligned_rows(tmp_path):
    weight = normal((2, 5, 7), F16)
    export = Export(tmp_path, normal((3, 7), F16), tw.pack(weight).T, target="wgsl")
    assert export.arrays["b"]["weights"] == {"format": "f16", "shape": [2, 5, 7], "file": "matmul_b.bin"}
    assert (tmp_path / "matmul_b.bin").read_bytes() == np.pad(weight, [(0, 0), (0, 0), (0, 1)]).tobytes()


def test_what_is_refused():
    x, packed = integers((5, 19)), tw.pack(integers((37, 19)))
    _, (version, state) = packed.__reduce__()
    for error, message, attempt in [
        (ValueError, "must be a matrix", lambda: tw.pack(x[0])),
        (TypeError, "bool cannot be multiplied", lambda: tw.pack(x.astype(BOOL))),
        (TypeError, "packed already", lambda: tw.pack(random_packed("int4", (40, 96)))),
        (ValueError, "does not read the panels", lambda: tw.matmul(x, packed.T, schedule="skinny")),
        (ValueError, "that is quantised", lambda: tw.matmul(x, packed.T, precision="int8")),
        (ValueError, "is damaged", lambda: packed.__reduce__()[0](version, state | {"dtype": "f64"})),
    ]:
        with pytest.raises(error, match=message):
            attempt()
