"""tw.KernelWriter: users' own kernels, on every device."""

import operator
import pickle
import re
import runpy
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from kernels import copier

import tilewright as tw
from tilewright.runtimes.cuda.nvrtc import compile_cuda

EXAMPLE_FILE = Path(__file__).resolve().parents[2] / "examples" / "tile_kernel.py"
EXAMPLE = runpy.run_path(str(EXAMPLE_FILE))
EMULATOR = "emulator:sm_90"
LANGUAGES = ("cuda", "hip", "opencl", "wgsl", "llvm")
MMA, MFMA = tw.instruction("mma.m16n8k16.f32.f16", "sm_80"), tw.instruction("v_mfma_f32_16x16x4_f32", "gfx942")


def integers(*shape, dtype=np.int32, seed=0, low=-9):
    return np.random.default_rng(seed).integers(low, 10, shape).astype(dtype)


def test_a_tiled_matmul_with_ragged_edges(device):
    a, b = integers(21, 37, dtype=np.float32), integers(35, 37, dtype=np.float32, seed=1)
    assert np.array_equal(EXAMPLE["multiply"](EXAMPLE["tiled_matmul"](), a, b, device), a @ b.T)


def test_the_example_runs_and_shows_its_race_and_bank_conflicts(capsys):
    EXAMPLE["main"]()
    output = capsys.readouterr().out
    assert "emulator:gfx942: right" in output and "8-way bank conflicts" in output
    race = output.partition("Without the second barrier:")[2].partition("With rows")[0]
    lines = EXAMPLE_FILE.read_text().splitlines()
    blamed = [lines[int(number) - 1] for number in re.findall(r"tile_kernel\.py:(\d+)", race)]
    assert "race" in race and "w.store(a_tile" in blamed[0] and "w.load(a_tile" in blamed[1]


def test_operators(anywhere):
    functions = [
        lambda w, x, y: (x + y) * (3 - x) - -y + abs(x) + np.int32(2) * y,
        lambda w, x, y: abs(x) // (abs(y) + 1) + 100 % (abs(y) + 1),
        lambda w, x, y: (x & 6 | 1 & y) ^ ~x ^ (abs(x) << 3) ^ (y >> 1),
        lambda w, x, y: w.where((x == y) | ~(x != 3) | (x < y) & (y >= 2) ^ (x > 0) & (y <= 0), 1, 0),
        lambda w, x, y: w.minimum(x, y) * 100 + w.maximum(x, 2),
    ]
    w = tw.KernelWriter("operators", 64)
    x, y = (w.load(w.input(name, "i32"), w.thread_id) for name in "xy")
    results = w.output("results", "i32")
    for row, function in enumerate(functions):
        w.store(results, row * 64 + w.thread_id, function(w, x, y))
    w.store(results, 5 * 64 + w.thread_id, w.fma(x, y, 7) + w.cast(w.cast(x, "f32") / 4, "i32"))
    x, y, results = integers(64), integers(64, seed=1), np.zeros((6, 64), np.int32)
    w.finish().run(1, anywhere, x=x, y=y, results=results)
    assert np.array_equal(results, [*(function(np, x, y) for function in functions), x * y + 7 + np.rint(x / 4)])


def test_a_value_keeps_what_it_was_when_a_variable_changes(anywhere):
    w = tw.KernelWriter("values", 1)
    results, count = w.output("results", "i32"), w.variable("count", 3)
    double, copy = count * 2, w.let("copy", count)
    with w.loop("i", 0, count):
        w.assign(count, count + double)
    later = count + 1
    w.assign(count, 0)
    power = w.load(results, 3)
    for _ in range(60):
        power = power * power
    w.store(results, 0, [double, copy, later, power])
    results = np.full(4, -1, np.int32)
    w.finish().run(1, anywhere, results=results)
    assert results.tolist() == [6, 3, 22, 1]


def test_values_of_every_kind_live_across_barriers_in_loops_and_branches(anywhere):
    w = tw.KernelWriter("rotate", 8)
    data, turns, ring = w.output("data", "f32"), w.input("turns", "i32"), w.shared("ring", "f32", 32)
    index = w.let("index", (w.block_id * 8 + w.thread_id) * 4)
    first = w.load(data, index, lanes=4)
    vector, odd, positive = w.variable("vector", first), w.let("odd", w.thread_id % 2 == 1), w.let("up", first > 0)
    with w.loop("turn", 0, w.load(turns, w.block_id)) as turn:
        w.store(ring, w.thread_id * 4, vector)
        w.barrier()
        with w.when(turn % 2 == 0):
            w.assign(vector, w.load(ring, (w.thread_id + 1) % 8 * 4, lanes=4))
            w.barrier()
        with w.otherwise():
            w.barrier()
            with w.when(odd):
                w.assign(vector, vector + vector[-1])
            with w.otherwise():
                w.assign(vector, w.where(positive, vector, w.cast(w.block_count, "f32")))
    w.store(data, index, vector - first)

    data, turns = integers(3, 8, 4, dtype=np.float32), np.array([5, 0, 2], np.int32)
    expected = []
    for first, count in zip(data, turns, strict=True):
        vector = first
        for turn in range(count):
            changed = np.where(np.arange(8)[:, None] % 2, vector + vector[:, 3:], np.where(first > 0, vector, 3))
            vector = changed if turn % 2 else np.roll(vector, -1, axis=0)
        expected.append(vector - first)
    w.finish().run(3, anywhere, data=data, turns=turns)
    assert np.array_equal(data, expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.int8])
def test_narrow_types_through_shared_memory(anywhere, dtype):
    w = tw.KernelWriter("narrow", 7)
    x, narrow, wide = w.input("x", "f32"), w.output("narrow", dtype), w.output("wide", "f32")
    stage = w.shared("stage", dtype, 7)
    w.store(stage, w.thread_id, w.cast(w.load(x, w.thread_id), dtype))
    w.barrier()
    value = w.load(stage, 6 - w.thread_id)
    w.store(narrow, w.thread_id, w.where(w.thread_id == 3, 2, value))
    w.store(wide, w.thread_id, w.cast(value, "f32"))
    x = np.array([2.5, -3.5, 1e-6, 2, 300.7, -1e3, 0.3], np.float32)
    narrow, wide = np.ones(9, dtype), np.zeros(7, np.float32)
    w.finish().run(1, anywhere, x=x, narrow=narrow, wide=wide)
    expected = (np.clip(np.rint(x), -128, 127) if dtype is np.int8 else x).astype(dtype)[::-1].astype(np.float32)
    assert np.array_equal(wide, expected) and np.array_equal(narrow.astype(np.float32), [*expected, 1, 1])


def test_arrays_on_the_device_stay_there(anywhere):
    x = integers(4, 8, dtype=np.float32)
    y = tw.to_device(np.zeros_like(x), anywhere)
    copier(lanes=2).run(2, x=x, y=y, scale=np.float32(-0.5))
    assert np.array_equal(y.numpy(), x * -0.5)


def test_no_blocks_write_nothing_and_an_empty_k_writes_zeros(anywhere):
    a, b = np.zeros((3, 0), np.float32), np.zeros((2, 0), np.float32)
    kernel, d = EXAMPLE["tiled_matmul"](), np.ones((3, 2), np.float32)
    kernel.run(0, anywhere, a=a, b=b, d=d, m=3, n=2, k=0)
    assert d.all()
    kernel.run(1, anywhere, a=a, b=b, d=d, m=3, n=2, k=0)
    assert not d.any()


def awkward_kernel():
    w = tw.KernelWriter("main", 4)
    x, base, out = w.input("float", "i32"), w.scalar("float_base", "i32"), w.output("self", "i32")
    w.input("unused", "f16")
    total = w.variable("float", base)
    for name in ("for", "fn", "half", "threadIdx", "INLINE", "args", "l", "float", "main", "NAN", "value"):
        with w.loop(name, 0, 1):
            w.assign(total, w.let(name, total + w.load(x, w.thread_id)))
    for text in ("a\nb", "a\r\u2028b\0", "a \\", "a ??/", "a ?\\?/ ", "*/ a /*", "3×4"):
        w.comment(text)
        w.assign(total, total + 1)
    w.store(out, w.thread_id, total)
    return w.finish()


def test_keywords_and_comments_are_harmless(anywhere):
    x, out = integers(4), np.zeros(4, np.int32)
    awkward_kernel().run(1, anywhere, float=x, float_base=-5, self=out, unused=np.zeros(1, np.float16))
    assert np.array_equal(out, 11 * x + 2)


@pytest.mark.parametrize("language", LANGUAGES)
def test_source_keeps_names_and_comments(language):
    source = EXAMPLE["tiled_matmul"]().source(language)
    assert "tw_tiled_matmul" in source and "tw_a_tile" in source and "Each thread fetches" in source


def matrix_kernel(instruction, waves=2, steps=2):
    """Each wave multiplies its own matrices, in several steps along K."""
    m, n, k = instruction.m, instruction.n, instruction.k * steps
    dtype = np.uint8 if "fnuz" in instruction.dtype.name else instruction.dtype
    w = tw.KernelWriter("matrix", waves * instruction.lanes)
    a, b, d = w.input("a", dtype), w.input("b", dtype), w.output("d", instruction.acc_dtype)
    wave = w.thread_id // instruction.lanes
    places = [(wave * m + row) * n + column for row, column in w.places(instruction, "d")]
    acc = [w.variable("acc", w.load(d, place)) for place in places]
    with w.loop("step", 0, k, instruction.k) as step:
        own_a = [w.load(a, (wave * m + row) * k + step + column) for row, column in w.places(instruction, "a")]
        own_b = [w.load(b, (wave * k + step + row) * n + column) for row, column in w.places(instruction, "b")]
        for variable, value in zip(acc, w.execute(instruction, own_a, own_b, acc), strict=True):
            w.assign(variable, value)
    for place, value in zip(places, acc, strict=True):
        w.store(d, place, value)
    return w.finish()


NVIDIA = ["m16n8k16.f32.f16", "m16n8k8.f16.f16", "m16n8k8.f32.tf32", "m16n8k32.s32.s8", "m8n8k4.f64.f64"]


@pytest.mark.parametrize(
    ("name", "arch", "where"),
    [
        *((f"mma.{name}", "sm_80", EMULATOR) for name in NVIDIA),
        *(pytest.param(f"mma.{name}", "sm_80", "cuda", marks=pytest.mark.gpu) for name in NVIDIA),
        ("v_mfma_f32_16x16x4_f32", "gfx90a", "emulator:gfx942"),
        ("v_mfma_f32_32x32x8_bf16", "gfx90a", "emulator:gfx90a"),
        ("v_mfma_f32_16x16x32_fp8_fp8", "gfx942", "emulator:gfx942"),
        ("v_wmma_f32_16x16x16_f16", "gfx1100", "emulator:gfx1100"),
        ("v_wmma_f32_16x16x16_bf16", "gfx1200", "emulator:gfx1200"),
    ],
)
def test_matrix_instructions(name, arch, where):
    each = tw.instruction(name, arch)
    a, b = integers(2, each.m, 2 * each.k, dtype=each.dtype), integers(2, 2 * each.k, each.n, dtype=each.dtype, seed=1)
    d = integers(2, each.m, each.n, dtype=each.acc_dtype, seed=2)
    expected = a.astype(float) @ b.astype(float) + d
    if "fp8" in name:
        a, b = a.view(np.uint8), b.view(np.uint8)
    matrix_kernel(each).run(1, where, a=a, b=b, d=d)
    assert np.array_equal(d, expected)


@pytest.mark.skipif(sys.platform == "darwin", reason="there is no NVRTC for macOS")
def test_cuda_source_compiles():
    for kernel in (awkward_kernel(), *(matrix_kernel(tw.instruction(f"mma.{name}", "sm_80")) for name in NVIDIA)):
        assert compile_cuda(kernel.source("cuda"), "sm_80").cubin


def test_a_finding_names_the_line_and_leaves_the_output():
    y = np.ones(16, np.float32)
    with pytest.raises(tw.KernelError, match=r"(?s)helpers.kernels\.py:\d+.*out-of-bounds.*w\.load\(x"):
        copier().run(2, EMULATOR, x=np.zeros(12, np.float32), y=y, scale=1)
    assert y.all()


def test_wrong_arguments_are_refused():
    kernel, x, y = copier(), np.zeros(8, np.float32), np.ones(8, np.float32)
    for error, message, changes in [
        (TypeError, "z is not one of them", {"z": 1}),
        (TypeError, "x: the kernel takes f32, but this array holds f64", {"x": np.zeros(8)}),
        (TypeError, "y must be an array", {"y": [0.0] * 8}),
        (TypeError, "scale: expected f32", {"scale": x}),
        (ValueError, "x must be C-contiguous", {"x": np.zeros(16, np.float32)[::2]}),
        (ValueError, "byte order", {"y": y.astype(y.dtype.newbyteorder())}),
        (ValueError, "read-only", {"y": np.frombuffer(bytes(32), np.float32)}),
        (ValueError, "x and y share memory", {"x": y[4:]}),
        (ValueError, "blocks must be from 0", {"blocks": -1}),
        (ValueError, "never moved", {"x": tw.to_device(x, EMULATOR), "device": "cpu"}),
    ]:
        with pytest.raises(error, match=message):
            kernel.run(**{"blocks": 1, "x": x, "y": y, "scale": 1} | changes)
    with pytest.raises(TypeError, match="scale is missing"):
        kernel.run(1, x=x, y=y)
    with pytest.raises(ValueError, match="does not fit in i32"):
        copier("i32").run(1, x=integers(8), y=integers(8), scale=2**31)
    assert y.all()


def test_what_a_device_or_a_language_lacks_is_refused_by_name(webgpu):
    with pytest.raises(tw.UnavailableError, match="has no f64"):
        copier("f64").run(1, webgpu, x=np.zeros(8), y=np.zeros(8), scale=1)
    w = tw.KernelWriter("large", 1)
    w.store(w.output("y", "f32"), 0, w.load(w.shared("tile", "f32", 20_000), 0))
    with pytest.raises(tw.UnavailableError, match="65,536 bytes of shared memory, but the kernel has 80,000"):
        w.finish().run(1, "emulator:gfx942", y=np.zeros(1, np.float32))
    wmma = matrix_kernel(tw.instruction("v_wmma_f32_16x16x16_f16", "gfx1100"))
    for where in ("cpu", webgpu, EMULATOR, "emulator:gfx1200"):
        with pytest.raises(tw.UnavailableError, match="lacks the v_wmma_f32_16x16x16_f16 of gfx1100"):
            wmma.run(1, where, a=np.zeros(1, np.float16), b=np.zeros(1, np.float16), d=np.zeros(1, np.float32))
    for kernel, language in ((wmma, "cuda"), (wmma, "llvm"), (matrix_kernel(MMA), "hip"), (copier("i64"), "wgsl")):
        with pytest.raises(tw.UnavailableError, match=f"{language} has no"):
            kernel.source(language)
    with pytest.raises(ValueError, match="language must be one of"):
        wmma.source("metal")


def test_more_threads_than_a_device_allows_are_refused(webgpu):
    import wgpu

    modest = wgpu.gpu.request_adapter_sync().request_device_sync(
        required_limits={"max-compute-invocations-per-workgroup": 256}
    )
    with pytest.raises(tw.UnavailableError, match="allows 256 threads in a block, but the kernel has 512"):
        copier(threads=512).run(1, modest, x=np.zeros(512, np.float32), y=np.zeros(512, np.float32), scale=1)


def test_a_view_misaligned_for_vector_loads_is_refused(opencl):
    whole = tw.to_device(np.zeros(40, np.float32), opencl)
    x = tw.Array.from_buffer(whole.buffer, (32,), np.float32, whole.native_device, offset=4)
    with pytest.raises(ValueError, match="not aligned"):
        copier(lanes=4).run(1, x=x, y=np.zeros(32, np.float32), scale=1)


def escaped(w):
    with w.when(w.thread_id < 3):
        return w.thread_id + 1


@pytest.mark.parametrize(
    ("error", "message", "mistake"),
    [
        (ValueError, "name must be", lambda w, x: w.let("a; b", 1)),
        (ValueError, "name must be", lambda w, x: w.input("a\n", "f32")),
        (ValueError, "name must be", lambda w, x: tw.KernelWriter("é")),
        (ValueError, "threads must be from 1 to 1,024", lambda w, x: tw.KernelWriter("k", 2048)),
        (ValueError, "already has a parameter 'x'", lambda w, x: w.scalar("x", "i32")),
        (ValueError, "already has a parameter 'device'", lambda w, x: w.scalar("device", "i32")),
        (TypeError, "32 or 64 bits", lambda w, x: w.scalar("s", "f16")),
        (TypeError, "an input cannot be written", lambda w, x: w.store(x, 0, 1)),
        (TypeError, "w.cast", lambda w, x: w.load(x, 0) + w.thread_id),
        (TypeError, "expected i32, but got 0.5", lambda w, x: w.thread_id * 0.5),
        (ValueError, "does not fit", lambda w, x: w.thread_id < 2**40),
        (TypeError, "/ is for floats", lambda w, x: w.thread_id / 2),
        (ZeroDivisionError, "divisor", lambda w, x: w.thread_id % 0),
        (TypeError, "& does not take f32", lambda w, x: w.load(x, 0) & 1),
        (TypeError, "only for storage", lambda w, x: w.cast(1, "f16") + 1),
        (TypeError, "index: expected an integer", lambda w, x: w.load(x, 1.0)),
        (TypeError, "mask: expected bool", lambda w, x: w.load(x, 0, mask=w.thread_id)),
        (ValueError, "2 or 4 lanes", lambda w, x: w.load(x, 0, lanes=3)),
        (IndexError, "no lane 2", lambda w, x: w.load(x, 0, lanes=2)[2]),
        (TypeError, "w.when", lambda w, x: 0 < w.thread_id < 3),
        (TypeError, "w.loop", lambda w, x: range(w.thread_id)),
        (TypeError, "w.variable", lambda w, x: w.assign(w.thread_id, 1)),
        (ValueError, "step must be positive", lambda w, x: w.loop("i", 9, 0, -1).__enter__()),
        (tw.KernelError, "directly follow", lambda w, x: w.otherwise().__enter__()),
        (tw.KernelError, "block that has ended", lambda w, x: w.load(x, escaped(w))),
        (tw.KernelError, "another KernelWriter", lambda w, x: w.load(x, tw.KernelWriter("k").thread_id)),
        (tw.KernelError, "stores to no output", lambda w, x: w.finish()),
        (ValueError, "whole warps of 64", lambda w, x: w.places(MFMA, "a")),
        (ValueError, "takes 8 slots, but got 1", lambda w, x: w.execute(MMA, 1, [1] * 4, 0)),
        (ValueError, "asynchronous", lambda w, x: w.places(tw.instruction("wgmma.m64n8k16.f32.f16", "sm_90"), "a")),
    ],
)
def test_mistakes_are_refused_where_they_are_written(error, message, mistake):
    w = tw.KernelWriter("mistaken", 32)
    with pytest.raises(error, match=message):
        mistake(w, w.input("x", "f32"))


@pytest.mark.filterwarnings("ignore:.*non-uniform barrier")
def test_threads_count_a_loop_around_a_barrier_each_for_itself(anywhere):
    w = tw.KernelWriter("strided", 8)
    out, tile = w.output("out", "i32"), w.shared("tile", "i32", 8)
    with w.loop("at", w.thread_id, 24, 8) as at:
        w.store(tile, w.thread_id, at + w.load(tile, -1, mask=at < 0))
        w.barrier()
        w.store(out, at, w.load(tile, 7 - w.thread_id))
        w.barrier()
    w.finish().run(1, device=anywhere, out=(result := np.zeros(24, np.int32)))
    assert np.array_equal(result, np.arange(24) ^ 7)


@pytest.mark.gpu
def test_a_graph_captures_a_kernel_whose_first_array_has_no_stream():
    torch = pytest.importorskip("torch")
    x, y = tw.to_device(np.ones(8, np.float32), "cuda"), torch.zeros(8, device="cuda")
    kernel = copier("f32")
    kernel.run(1, x=x, y=y, scale=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        kernel.run(1, x=x, y=y, scale=3)
    y.zero_()
    graph.replay()
    assert y.tolist() == [3] * 8


def test_a_constant_that_no_float_holds_is_refused():
    with pytest.raises(ValueError, match=r"^value: .* too large"):
        tw.KernelWriter("constant").cast(10**400, "f32")


def test_an_unsigned_loop_counts_past_the_signed_range(anywhere):
    w = tw.KernelWriter("unsigned", 1)
    trips = w.variable("trips", 0, dtype="i32")
    with w.loop("at", w.cast(0, "u32"), w.cast(3_000_000_000, "u32"), 1_000_000_000):
        w.assign(trips, trips + 1)
    w.store(w.output("out", "i32"), 0, trips)
    w.finish().run(1, device=anywhere, out=(result := np.zeros(1, np.int32)))
    assert result[0] == 3


def test_a_kernel_can_be_sent_to_another_process():
    w = tw.KernelWriter("count", threads=4)
    w.store(w.output("y", "f32"), w.thread_id, w.cast(w.thread_id, "f32"))
    y = np.zeros(4, np.float32)
    pickle.loads(pickle.dumps(w.finish())).run(1, device=EMULATOR, y=y)
    assert y.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift"])
def test_in_place_operators_assign_a_variable(name):
    update, w, expected = getattr(operator, f"i{name}"), tw.KernelWriter("update", 1), 1001
    out, p = w.output("out", "i32"), w.variable("p", expected)
    with w.loop("turn", 0, 3):
        p = update(p, 3)
    w.store(out, 0, p)
    for _ in range(3):
        expected = update(expected, 3)
    result = np.zeros(1, np.int32)
    w.finish().run(blocks=1, device=EMULATOR, out=result)
    assert result[0] == expected


def test_an_in_place_operator_warns_where_a_loop_would_lose_it():
    w = tw.KernelWriter("lost", 1)
    p = w.thread_id
    p += 1
    with w.loop("turn", 0, 3) as turn:
        turn += 1
        with pytest.warns(UserWarning, match="w.variable"):
            p += 4
