"""The tile language of tw.KernelWriter: tiles, views, products, functions and reductions, on every device."""

import functools
import operator
import pickle
import re
import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from amd_tools import build
from ptxas import ptxas_warnings

import tilewright as tw
from tilewright.compiler.target import FLAGSHIPS
from tilewright.gemm.epilogue.operations import FUNCTIONS

FOLDER = Path(__file__).resolve().parents[2] / "examples"
NAMES = ("direct_matmul", "matrix_core_matmul", "softmax", "layer_norm")
DIRECT, MATRIX_CORES, SOFTMAX, LAYER_NORM = (runpy.run_path(str(FOLDER / f"{name}.py")) for name in NAMES)
EMULATOR = "emulator:sm_90"
ARCHITECTURES = [f"emulator:{name}" for name in ("sm_80", "gfx90a", "gfx942", "gfx1100", "gfx1200")]


def integers(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype)


def results_of(function, device, *arrays, threads=32, per="block", vector=1, **others):
    """What `function(w, *tiles)` returns, with each array loaded whole."""
    w = tw.KernelWriter("tiles", threads)
    views = [
        w.view(w.input(f"x{at}", x.dtype), x.shape, vector=np.gcd(vector, x.shape[1])) for at, x in enumerate(arrays)
    ]
    tiles = function(w, *(view.load(0, 0, x.shape, per) for view, x in zip(views, arrays, strict=True)))
    # One output, as WebGPU binds few.
    out, ends = w.output("out", "f32"), np.cumsum([0, *(np.prod(each.shape) for each in tiles)])
    for tile, start in zip(tiles, ends, strict=False):
        w.view(out, tile.shape, offset=start).store(0, 0, w.cast(tile, "f32"))
    flat = np.full(ends[-1], -77, np.float32)
    w.finish().run(1, device, out=flat, **others, **{f"x{at}": x for at, x in enumerate(arrays)})
    return [part.reshape(tile.shape) for part, tile in zip(np.split(flat, ends[1:-1]), tiles, strict=True)]


# ---- The examples


def test_the_direct_matmul_has_leftovers_on_every_axis(anywhere):
    a, b = integers(35, 23), integers(23, 41, seed=1)
    assert np.array_equal(DIRECT["multiply"](a, b, np.empty((35, 41), np.float32), anywhere, 3, 4, 5), a @ b)


def check_matrix_core_matmul(device):
    a, b = integers(70, 24, dtype=np.float16), integers(24, 72, dtype=np.float16, seed=1)
    assert np.array_equal(
        MATRIX_CORES["multiply"](a, b, np.empty((70, 72), np.float16), device, (32, 64, 16), 128), a @ b
    )


def test_the_matrix_core_matmul(anywhere):
    check_matrix_core_matmul(anywhere)


@pytest.mark.parametrize("device", ARCHITECTURES)
def test_the_matrix_core_matmul_on_each_architecture(device):
    check_matrix_core_matmul(device)


@pytest.mark.parametrize(("width", "dtype", "threads"), [(301, "f32", 96), (1024, "f16", 64)])
def test_softmax_and_layer_norm(anywhere, width, dtype, threads):
    own, random = {"f32": np.float32, "f16": np.float16}[dtype], np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(shape).astype(own) for shape in [(3, width), width, width])
    x += np.array([[0], [100], [-100]], own)
    wide, y, tolerance = x.astype(np.float64), np.empty_like(x), 2e-3 if dtype == "f16" else 1e-4
    SOFTMAX["softmax_kernel"](width, dtype, threads).run(3, anywhere, x=x, y=y)
    np.testing.assert_allclose(y, np.exp(wide - tw.logsumexp(wide, 1, keepdims=True)), tolerance, 1e-7)
    LAYER_NORM["layer_norm_kernel"](width, dtype, threads).run(3, anywhere, x=x, weight=weight, bias=bias, y=y)
    normalised = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y, normalised * weight + bias, tolerance, tolerance)


def test_the_examples_are_short_and_run(capsys):
    lines = [len((FOLDER / f"{name}.py").read_text().splitlines()) for name in NAMES]
    assert lines[0] < 40 and lines[1] < 80
    for name in NAMES:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    assert capsys.readouterr().out.count("ok: ") == 4


def test_a_product_compiles_to_each_vendors_matrix_instruction(tmp_path):
    kernel = MATRIX_CORES["matrix_core_matmul"](128, 256, 32, 256)
    assert all(name in kernel.source("cuda") for name in ("cp.async.cg", "ldmatrix", "mma.sync"))
    assert not ptxas_warnings(kernel._for(FLAGSHIPS["sm_90"]), FLAGSHIPS["sm_90"])
    small = MATRIX_CORES["matrix_core_matmul"](64, 128, 16, 128)
    assert "mfma" in small.source("gfx942") and "mfma" not in small.source("hip")
    assert "v_mfma_f32_32x32x8_f16" in build(small._for(FLAGSHIPS["gfx942"]), FLAGSHIPS["gfx942"], tmp_path)


# ---- Tiles


@pytest.mark.parametrize(("per", "threads"), [("thread", 1), ("block", 32), ("block", 24)])
def test_arithmetic_broadcasts(anywhere, per, threads):
    def function(w, x, row, column):
        total = w.variable("total", x)
        total *= row
        return (
            total - column,
            tw.where(row > column, x, 2.5),
            -abs(column) / 2,
            tw.row_index(x) * 8 + tw.column_index(x),
        )

    x, row, column = integers(6, 8), integers(1, 8, seed=1), integers(6, 1, seed=2)
    expected = x * row - column, np.where(row > column, x, 2.5), -abs(column) / 2, np.arange(48).reshape(6, 8)
    results = results_of(function, anywhere, x, row, column, threads=threads, per=per, vector=4)
    assert all(map(np.array_equal, results, expected))


def test_a_threads_tile_can_be_indexed_transposed_and_printed(capsys):
    def function(w, x):
        power = w.variable("power", x @ x.T)
        before = power.T
        with w.loop("i", 0, 2):
            power @= before
        w.print(w.tile((2, 1), dtype="i32"))
        return x.T * x[-1, 1], power

    x = integers(3, 4)
    expected = x.T * x[-1, 1], np.linalg.matrix_power(x @ x.T, 3)
    assert all(map(np.array_equal, results_of(function, EMULATOR, x, threads=1, per="thread", vector=4), expected))
    assert capsys.readouterr().out.endswith(": [ 0 ] [ 0 ]\n")


@pytest.mark.parametrize(("per", "threads"), [("thread", 1), ("block", 24)])
def test_tiles_transpose_and_a_column_meets_two_shapes(per, threads):
    def function(_, x, y):
        peak = tw.max(x, 1, keepdims=True)
        return x.T, x - peak, tw.where(peak > 3, y, peak), peak + peak.T

    x, y = integers(6, 8), integers(6, 4, seed=1)
    results = results_of(function, EMULATOR, x, y, threads=threads, per=per, vector=4)
    assert all(map(np.array_equal, results, function(None, x, y)))


@pytest.mark.parametrize("device", [EMULATOR, "emulator:gfx942"])
def test_an_online_softmax_between_two_products(device):
    def function(w, q):
        keys, values = (w.view(w.input(name, "f16"), (64, 16), vector=8) for name in ("keys", "values"))
        peak, total = (w.variable("line", w.tile((32, 1), start, per="block")) for start in (-np.inf, 0.0))
        acc = w.variable("acc", w.tile((32, 16), per="block"))
        with w.loop("step", 0, 64, 32) as step:
            scores = q @ keys.T.load(0, step, (16, 32), "block") / 16
            higher = tw.maximum(peak, tw.max(scores, 1))
            powers, rescale = tw.exp(scores - higher), tw.exp(peak - higher)
            w.assign(peak, higher)
            w.assign(total, total * rescale + tw.sum(powers, 1))
            w.assign(acc, acc * rescale + w.cast(powers, "f16") @ values.load(step, 0, (32, 16), "block"))
        return [acc / total]

    q, keys, values = (integers(rows, 16, dtype=np.float16, seed=seed) for seed, rows in enumerate((32, 64, 64)))
    scores = q.astype(float) @ keys.T / 16
    (got,) = results_of(function, device, q, threads=64, keys=keys, values=values)
    np.testing.assert_allclose(got, np.exp(scores - tw.logsumexp(scores, 1, keepdims=True)) @ values, atol=4e-3)


def test_products_reuse_their_shared_memory():
    x = np.roll(np.eye(32, dtype=np.float32), 1, 0)
    (got,) = results_of(lambda _, x: [functools.reduce(operator.matmul, [x] * 9)], "emulator:gfx942", x, threads=64)
    assert np.array_equal(got, np.linalg.matrix_power(x, 9))


def test_a_long_kernel_pickles():
    w = tw.KernelWriter("long", 1)
    total = 0.0
    for _ in range(400):
        total = w.tile((1, 1), 1.0) + total
    w.view(w.output("y", "f32"), (1, 1)).store(0, 0, total)
    assert repr(pickle.loads(pickle.dumps(kernel := w.finish()))) == repr(kernel)


def test_a_finding_inside_a_function_quotes_the_users_line():
    def function(w, x):
        with w.when(w.thread_id < 5):
            tw.sum(x)
        return [x]

    with pytest.raises(tw.KernelError, match=r"(?s)test_tiles.py:\d+: divergent.*tw.sum\(x\)"):
        results_of(function, EMULATOR, integers(1, 32))


def test_every_epilogue_function(anywhere):
    calls = {"where": lambda f, x: f(x > 1, x, 3), "cast": lambda f, x: f(x, "bf16"), "clip": lambda f, x: f(x, 1, 2)}
    calls |= dict.fromkeys(("maximum", "minimum"), lambda f, x: f(x, 1.25))

    def function(_, x):
        powers = [x**3, x**1.7, 2**x, tw.gelu(x, "tanh")]
        return powers + [calls.get(name, lambda f, x: f(x))(each, x) for name, each in FUNCTIONS.items()]

    x = np.linspace(0.1, 3, 32, dtype=np.float32)[None]
    for got, expected in zip(results_of(function, anywhere, x), function(None, x), strict=True):
        np.testing.assert_allclose(got, np.asarray(expected, np.float32), 1e-5)


@pytest.mark.parametrize(
    ("shape", "threads", "per"), [((3, 8), 1, "thread"), ((12, 16), 96, "block"), ((2, 4), 64, "block")]
)
def test_reductions_of_a_tile(anywhere, shape, threads, per):
    def function(_, x):
        ways = [
            (tw.sum, 0),
            (tw.sum, 1),
            (tw.max, None),
            (tw.min, -1),
            (tw.argmax, 1),
            (tw.argmin, None),
            (tw.logsumexp, 0),
        ]
        return [each(x, axis, keepdims=True) for each, axis in ways] + [x - tw.max(x, 1, keepdims=True) + tw.sum(x)]

    x = integers(*shape)
    for got, expected in zip(
        results_of(function, anywhere, x, threads=threads, per=per, vector=4), function(None, x), strict=True
    ):
        np.testing.assert_allclose(got, expected, 1e-6, 1e-6)


def test_a_reduction_keeps_nan_and_infinity(anywhere):
    x = np.array([[1, np.nan, 3, np.nan], [-np.inf] * 4], np.float32)
    got = results_of(lambda _, x: [each(x, 1) for each in (tw.max, tw.argmin, tw.logsumexp)], anywhere, x)
    np.testing.assert_array_equal(np.hstack(got), [[np.nan, 1, np.nan], [-np.inf, 0, -np.inf]])


@pytest.mark.parametrize(
    "device", [EMULATOR, "emulator:gfx942", "emulator:gfx1100", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.int8, np.float32, np.float64])
def test_a_blocks_tiles_multiply_and_go_on_through_an_epilogue(device, dtype):
    def function(w, a, b, bias):
        product = w.cast(a @ b, "f32") + bias
        return product, tw.max(product, axis=1), tw.sum(product, axis=0)

    a, b, bias = integers(16, 32, dtype=dtype), integers(32, 32, dtype=dtype, seed=1), integers(1, 32)
    product = a.astype(np.float32) @ b.astype(np.float32) + bias
    expected = product, product.max(1, keepdims=True), product.sum(0, keepdims=True)
    assert all(map(np.array_equal, results_of(function, device, a, b, bias, threads=64), expected))


@pytest.mark.parametrize(("n", "vector"), [(8, 8), (16, 8), (16, 1), (5, 1)])
def test_a_product_of_transposed_views_can_be_added_and_still_used(n, vector):
    w = tw.KernelWriter("transposed", 32)
    memory = w.shared("stages", "f16", 2 * 16 * 16)
    a, b = (w.view(memory, (16, 16), offset=offset, vector=vector) for offset in (0, 256))
    for stage, name in ((a, "x"), (b, "y")):
        stage.store(0, 0, w.view(w.input(name, "f16"), (16, 16)).load(0, 0, (16, 16), "block"))
    w.barrier()
    acc = w.variable("acc", w.tile((16, n), 1.0, per="block"))
    product = a.T @ w.view(memory, (n, 16), offset=256, vector=vector).T
    acc += product
    w.view(w.output("d", "f32"), (16, n)).store(0, 0, acc + product)
    x, y, d = (
        integers(16, 16, dtype=np.float16),
        integers(16, 16, dtype=np.float16, seed=1),
        np.zeros((16, n), np.float32),
    )
    pickle.loads(pickle.dumps(w.finish())).run(1, EMULATOR, x=x, y=y, d=d)
    assert np.array_equal(d, 1 + 2 * x.T @ y[:n].T)


def test_f32_is_never_rounded_to_tf32():
    a, b = np.full((16, 8), 1024.5, np.float32), np.eye(8, dtype=np.float32)
    assert np.array_equal(results_of(lambda _, a, b: [a @ b], EMULATOR, a, b)[0], a)


# ---- Views


@pytest.mark.parametrize(("per", "threads"), [("thread", 1), ("block", 8)])
def test_each_edge_policy(anywhere, per, threads):
    w = tw.KernelWriter("edges", threads)
    m, n, source, loaded = w.scalar("m", "i32"), w.scalar("n", "i32"), w.input("x", "f32"), w.output("loaded", "f32")
    policies = ("masked", "clamped", "overlapping", ("clamped", "masked"))
    for number, edges in enumerate(policies):
        tile = w.view(source, (m, n), edges=edges, vector=2).load(3, 4, (4, 4), per)
        w.view(loaded, (16, 4)).store(4 * number, 0, tile)
    stored = w.output("stored", "f32")
    for number, edges in enumerate(policies[:3]):
        w.view(stored, (m, n), offset=number * 30, edges=edges, vector=2).store(3, 4, w.tile((4, 4), 1.0, per=per))
    x, tiles, marks = integers(5, 6), np.zeros((4, 4, 4), np.float32), np.zeros((3, 5, 6), np.float32)
    w.finish().run(1, anywhere, m=5, n=6, x=x, loaded=tiles, stored=marks)
    corner, both = x[3:, 4:], [(0, 2), (0, 2)]
    mixed = np.pad(np.pad(corner, [(0, 2), (0, 0)], "edge"), [(0, 0), (0, 2)])
    assert np.array_equal(tiles, [np.pad(corner, both), np.pad(corner, both, "edge"), x[1:, 2:], mixed])
    expected = np.zeros_like(marks)
    expected[:2, 3:, 4:] = expected[2, 1:, 2:] = 1
    assert np.array_equal(marks, expected)


def test_an_unchecked_edge_is_the_emulators_to_find():
    w = tw.KernelWriter("unchecked", 1)
    tile = w.view(w.input("x", "f32"), (2, 4), edges="none").load(1, 0, (2, 4))
    w.view(w.output("y", "f32"), (2, 4)).store(0, 0, tile)
    with pytest.raises(tw.KernelError, match=r'(?s)test_tiles.py:\d+: out-of-bounds.*edges="none"'):
        w.finish().run(1, EMULATOR, x=integers(8), y=integers(8))


def test_a_threads_tile_takes_vectors_down_a_column():
    w = tw.KernelWriter("columns", 1)
    n = w.scalar("n", "u32")
    x, y = (w.view(array, (2, n), vector=4).T for array in (w.input("x", "f32"), w.output("y", "f32")))
    y.store(0, 0, x.load(4, 0, (4, 2)))
    kernel, x, y = w.finish(), integers(2, 8), np.zeros((2, 8), np.float32)
    kernel.run(1, EMULATOR, x=x, y=y, n=8)
    assert np.array_equal(y, np.pad(x[:, 4:], [(0, 0), (0, 4)])) and kernel.source("opencl").count("float4*") == 4
    with pytest.raises(ValueError, match="n must be a multiple of 4"):
        kernel.run(1, EMULATOR, x=x, y=y, n=6)


@pytest.mark.parametrize("is_scalar", [False, True])
def test_a_view_reaches_past_32_bits(is_scalar):
    w = tw.KernelWriter("far", 3)
    stride = w.scalar("stride", "i32")
    place = ((stride, 1), w.cast(0, "i64")) if is_scalar else ((1 << 30, 1), 0)
    tile = w.view(w.input("x", "u8"), (3, 1), *place).load(0, 0, (3, 1), "block")
    w.view(w.output("y", "u8"), (3, 1)).store(0, 0, tile)
    x, y = np.zeros(2**31 + 1, np.uint8), np.zeros(3, np.uint8)  # Only three of its pages are ever touched.
    x[:: 1 << 30] = 1, 2, 3
    w.finish().run(1, "cpu", x=x, y=y, stride=1 << 30)
    assert y.tolist() == [1, 2, 3]


def test_a_run_refuses_sizes_that_a_view_cannot_take():
    with pytest.raises(ValueError, match="n must be a multiple of 8"):
        MATRIX_CORES["multiply"](
            *(np.ones(shape, np.float16) for shape in [(8, 8), (8, 12), (8, 12)]), "cpu", (16, 16, 16), 32
        )
    with pytest.raises(ValueError, match="m must be at least 4"):
        DIRECT["multiply"](integers(3, 8), integers(8, 8), integers(3, 8), "cpu")


# ---- Between threads, and within one


@pytest.mark.parametrize("dtype", [np.int32, np.int8])
def test_shuffles_and_reductions_over_threads(anywhere, dtype):
    check_shuffles(anywhere, dtype, 96)


@pytest.mark.parametrize(
    ("device", "dtype"), [("emulator:gfx942", np.int64), (EMULATOR, np.float64), ("cpu", np.int64)]
)
def test_shuffles_of_64_bits(device, dtype):
    check_shuffles(device, dtype, 128)


def check_shuffles(device, dtype, threads):
    w = tw.KernelWriter("between", threads)
    x, out = w.load(w.input("x", dtype), w.thread_id), w.output("out", dtype)
    results = w.shuffle(x, w.thread_id * 3 + 1), w.reduce(tw.sum, x), w.reduce(tw.max, x, 32), w.reduce(tw.argmin, x, 8)
    for row, each in enumerate(results):
        w.store(out, row * threads + w.thread_id, w.cast(each, dtype))
    x, out, ids = integers(threads, dtype=dtype), np.zeros((4, threads), dtype), np.arange(threads)
    w.finish().run(1, device, x=x, out=out)
    groups = x.sum().repeat(threads), x.reshape(-1, 32).max(1).repeat(32), x.reshape(-1, 8).argmin(1).repeat(8)
    assert np.array_equal(out, [x[ids // 32 * 32 + (ids * 3 + 1) % 32], *groups])


@pytest.mark.parametrize(("old", "new"), [(np.float32, np.int32), (np.int16, np.float16), (np.int8, np.uint8)])
def test_bit_casts(anywhere, old, new):
    w = tw.KernelWriter("bits", 32)
    w.store(w.output("y", new), w.thread_id, w.bitcast(w.load(w.input("x", old), w.thread_id), new))
    x, y = integers(32, dtype=old), np.zeros(32, new)
    w.finish().run(1, anywhere, x=x, y=y)
    assert y.tobytes() == x.tobytes()


def histogram(length=4, cleared=4):
    w = tw.KernelWriter("histogram", 4)
    x, counts = w.input("x", "i32"), w.registers("counts", "i16", length)
    with w.loop("i", 0, cleared) as i:
        w.store(counts, i, 0)
    with w.loop("i", 0, 10) as i:
        w.barrier()
        value = w.load(x, w.thread_id * 10 + i)
        w.store(counts, value, w.load(counts, value) - 1)
    out = w.output("y", "i32")
    for value in range(length):
        w.store(out, w.thread_id * length + value, w.cast(w.load(counts, value), "i32"))
    return w.finish()


def test_a_register_array_is_each_threads_own(anywhere):
    x, y = abs(integers(4, 10, dtype=np.int32)) % 4, np.zeros((4, 4), np.int32)
    histogram().run(1, anywhere, x=x, y=y)
    assert np.array_equal(-y, [np.bincount(row, minlength=4) for row in x])


@pytest.mark.parametrize(("sizes", "finding"), [((3, 3), "out-of-bounds"), ((4, 3), "uninitialised read")])
def test_the_emulator_checks_a_register_array(sizes, finding):
    with pytest.raises(tw.KernelError, match=rf"{finding}.*tw_counts\[3\]"):
        histogram(*sizes).run(1, EMULATOR, x=np.full(40, 3, np.int32), y=np.zeros(16, np.int32))


def test_a_grid_of_three_axes(anywhere):
    w = tw.KernelWriter("grid", 2)
    (x, y, z), (width, height, layers) = w.block_ids, w.block_counts
    w.store(
        w.output("out", "i32"), (z * height + y) * width + x, layers * 1000 + z * 100 + y * 10 + x, w.thread_id == 0
    )
    out, (z, y, x) = np.zeros((2, 3, 4), np.int32), np.indices((2, 3, 4))
    w.finish().run((4, 3, 2), anywhere, out=out)
    assert np.array_equal(out, 2000 + z * 100 + y * 10 + x)


@pytest.mark.parametrize(
    ("blocks", "message"), [((1, 2), "never reads"), ((1, 1, 1, 1), "one to three axes"), ((1, -1), "from 0")]
)
def test_a_bad_grid_is_refused(blocks, message):
    with pytest.raises(ValueError, match=message):
        histogram().run(blocks, "cpu", x=np.zeros(40, np.int32), y=np.zeros(16, np.int32))


def leaked(w, make):
    with w.when(w.thread_id == 0):
        return make()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w, x: w.tile((2, 3)) + w.tile((3, 3)), "do not broadcast"),
        (lambda w, x: w.tile((2, 3)) + w.tile((2, 3), per="block"), "same `per`"),
        (lambda w, x: w.tile((2, 2)) + w.tile((2, 2), 0), "expected f32, but got i32"),
        (lambda w, x: w.tile((2, 2), 0, "f16") * 2, "only for storage"),
        (lambda w, x: w.tile((2, 2), 0) // 0, "divisor is 0"),
        (lambda w, x: w.tile((2, 3)) @ w.tile((2, 3)), "must have 3 rows"),
        (lambda w, x: w.tile((2, 2)) @ w.tile((2, 2), 0), "one type"),
        (lambda w, x: w.tile((2, 2)) @ w.view(x, (2, 2)), "two of a thread's tiles"),
        (lambda w, x: w.view(x, (w.block_id, 2)) @ w.view(x, (2, 2)), "Python integers"),
        (lambda w, x: w.tile((1 << 20, 1 << 20)), "may hold 1,024"),
        (lambda w, x: w.tile((1, 4099), per="block"), "multiple of the block's threads"),
        (lambda w, x: w.tile(4), "must be a pair"),
        (lambda w, x: w.tile((2, 2), per="warp"), "per must be"),
        (lambda w, x: w.tile((2, 2))[2, 0], "has no element"),
        (lambda w, x: w.tile((2, 2), per="block")[0, 0], "thread's own tile"),
        (lambda w, x: w.assign(w.variable("v", 0.0), w.tile((1, 1))), "must start as one"),
        (lambda w, x: w.reduce(tw.max, w.tile((2, 2))), "call tw.max on it"),
        (lambda w, x: tw.exp(w.view(x, (2, 2))), "load a tile from it"),
        (lambda w, x: tw.matmul(w.tile((2, 2)), w.tile((2, 2))), "use @"),
        (lambda w, x: w.view(x, (2, 8), vector=4).T.load(2, 0, (4, 1)), "row must be a multiple of 4"),
        (lambda w, x: w.assign(w.variable("v", w.tile((1, 2))), w.tile((2, 2))), "cannot take a tile of shape"),
        (lambda w, x: w.store(w.output("y", "f32"), 0, w.tile((1, 1))), "a view loads and stores tiles"),
        (lambda w, x: leaked(w, lambda: w.tile((2, 2))) + 1, "block that has ended"),
        (lambda w, x: leaked(w, lambda: w.view(x, (2, 2))).load(0, 0, (1, 1)), "block that has ended"),
        (lambda w, x: w.tile((2, 2)) + tw.KernelWriter("other").tile((2, 2)), "another KernelWriter"),
        (lambda w, x: w.view(x, (2, 2)).store(0, 0, w.tile((2, 2))), "cannot be written"),
        (lambda w, x: w.view(x, (2, 2), edges="wrapped"), "edges must be one of"),
        (lambda w, x: w.view(x, (2, 6), vector=4), "multiple of 4"),
        (lambda w, x: w.view(x, (2, 8), vector=8), "at most 4"),
        (lambda w, x: w.view(x, (2, 8), vector=4).load(0, 2, (1, 4)), "column must be a multiple of 4"),
        (lambda w, x: w.view(x, (2, 8), edges="overlapping").load(0, 0, (4, 4)), "at least 4"),
        (lambda w, x: tw.exp(w.thread_id), "does not take i32"),
        (lambda w, x: tw.sum(w.thread_id), "use w.reduce"),
        (lambda w, x: tw.topk(w.tile((2, 2)), 1), "repeat tw.argmax"),
        (lambda w, x: w.reduce(sum, 1.0), "must be one of tw.sum"),
        (lambda w, x: w.reduce(tw.sum, 1.0, 5), "must divide"),
        (lambda w, x: w.bitcast(w.thread_id, "f16"), "one size"),
        (lambda w, x: w.load(w.registers("r", "f32", 8), 0, 4), "one element at a time"),
    ],
)
def test_a_mistake_is_refused_where_it_is_made(mistake, message):
    w = tw.KernelWriter("mistaken", 32)
    with pytest.raises(
        (TypeError, ValueError, IndexError, ZeroDivisionError, tw.KernelError), match=re.escape(message)
    ):
        mistake(w, w.input("x", "f32"))
