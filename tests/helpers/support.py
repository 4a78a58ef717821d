"""Data, layouts and oracles that the tests share. The oracle is always NumPy, in f64 or int64."""

import ctypes.util
import functools
import importlib.util
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.api.arrays.dlpack import _open
from tilewright.checking import guards
from tilewright.compiler.layout import dense_strides
from tilewright.runtimes.registry import get_device

F64, F32, F16, BF16 = map(np.dtype, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))
E4M3, E5M2 = np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)
I8, I16, I32, I64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
BOOL = np.dtype(bool)
NARROW_FLOATS = (F16, BF16, E4M3, E5M2)
FLOATS = (F64, F32, *NARROW_FLOATS)
INTEGERS = (I8, U8, I16, U16, I32, U32, I64, U64)

WITHOUT_64_BITS = ("webgpu",)
WEBGPU_DEFAULTS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroups-per-dimension": 65535,
}

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits or signals")


def require(device, *dtypes):
    """Skips the test if the device lacks one of these types."""
    if device in WITHOUT_64_BITS and any(np.dtype(each).itemsize == 8 for each in dtypes):
        pytest.skip(f"{device} has no 64-bit types")


def new_native(runtime):
    """A new PyOpenCL queue in a context of its own, or a new wgpu device with WebGPU's default limits."""
    usual = get_device(runtime).native
    if runtime == "opencl":
        import pyopencl as cl

        return cl.CommandQueue(cl.Context([usual.device]))
    return usual.adapter.request_device_sync(required_limits=WEBGPU_DEFAULTS)


@functools.cache
def pretending(runtime, **changes):
    """The usual hardware as a device of its own, whose description has these changes."""
    usual = get_device(runtime)
    device = type(usual)(usual.native, f"{runtime}:changed")
    device.target = replace(usual.target, **changes)
    return device


def forbid_planning(monkeypatch):
    monkeypatch.setattr("tilewright.planner.planner.choose", lambda *_, **__: pytest.fail("it planned again"))
    monkeypatch.setattr("tilewright.planner.tuned.choose", lambda *_, **__: pytest.fail("it planned again"))
    monkeypatch.setattr("tilewright.runtimes.cache._read", lambda _: pytest.fail("it compiled again"))


def launches(plan):
    return [line.split()[1].rstrip(":") for line in plan.explain().splitlines() if line.startswith("Launch ")]


def integers(shape, dtype=F32, seed=0):
    """Small whole numbers: every type holds them, and their sums are exact in any order."""
    shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
    low, high = {"b": (0, 2), "u": (0, 5)}.get(dtype.kind, (-4, 5))
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def ones(shape, dtype=F32):
    return np.ones(shape, dtype)


def normal(shape, dtype=F32, seed=0):
    shape = np.broadcast_shapes(shape)
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def operand_pair(m=13, n=37, k=19, dtype=F32, seed=0):
    """A [M, K] and B [K, N], of small whole numbers."""
    return integers((m, k), dtype, seed + 100), integers((k, n), dtype, seed + 200)


def host(x):
    if isinstance(x, tw.Array):
        return x.numpy()
    if type(x).__module__ == "torch":
        return x.cpu().double().numpy()
    return np.asarray(x)


def wide(x):
    x = host(x)
    with np.errstate(invalid="ignore"):
        return x if x.dtype == U64 else x.astype(I64 if x.dtype.kind in "iub" else F64)


def product(a, b):
    return wide(a) @ wide(b)


def assert_equal(result, expected, dtype=None):
    """The same shape and values, with NaN equal to NaN. `dtype` is the type that the result must have."""
    assert dtype is None or result.dtype == dtype
    result, expected = wide(result), wide(expected)
    assert result.shape == expected.shape
    np.testing.assert_array_equal(result, expected)


def assert_close(result, expected, tolerance=1e-5):
    result = wide(result)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=tolerance, atol=tolerance)


def elementwise(function, *arrays, device, dtype=None, **options):
    """Runs `function` on vectors, as the epilogue of an empty product of `dtype` operands."""
    dtype = arrays[0].dtype if dtype is None else dtype
    a, b = np.zeros(0, dtype), np.zeros((0, len(arrays[0])), dtype)
    return tw.matmul(a, b, epilogue=lambda _, *xs: function(*xs), operands=arrays, device=device, **options)


LAYOUTS = ("rows", "columns", "offset", "padded", "padded columns", "stepped", "reversed")


def _strides(shape, layout):
    *batch, rows, columns = shape
    if layout.endswith("columns"):
        *outer, down, across = _strides((*batch, columns, rows), layout.replace("columns", "").strip() or "rows")
        return (*outer, across, down)
    pitch = columns // 16 * 16 + 32
    size, *inner = {
        "padded": ((rows + 2) * pitch, pitch, 1),
        "stepped": (6 * rows * columns, 6 * columns, 3),
        "reversed": (rows * columns, -columns, -1),
    }.get(layout, (rows * columns, columns, 1))
    return (*(size * stride for stride in dense_strides(batch)), *inner)


class Guarded(guards.Guarded):
    """Matrices on a device in one of `LAYOUTS`."""

    def __init__(self, values, device, layout="rows"):
        super().__init__(values, device, _strides(values.shape, layout), offset=int(layout == "offset"))

    @classmethod
    def blank(cls, shape, dtype, device, layout="rows"):
        return cls(guards.poison(shape, dtype), device, layout)


def put(values, device, layout="rows"):
    return Guarded(values, device, layout).array


def check_product(a, b, device, layouts=("rows", "rows", "rows"), dtype=None, **options):
    """Multiplies whole numbers between guard bands, and expects the exact answer, rounded to `dtype`."""
    expected, dtype = product(a, b), a.dtype if dtype is None else dtype
    out = Guarded.blank(expected.shape, dtype, device, layouts[2])
    tw.matmul(put(a, device, layouts[0]), put(b, device, layouts[1]), out=out.array, device=device, **options)
    assert_equal(out.numpy(), expected.astype(dtype))


def libgomp():
    """The path of PyTorch's copy, which is far quicker to load than PyTorch, or else of the system's."""
    package = importlib.util.find_spec("torch")
    copies = Path(package.origin).parent.glob("lib/libgomp*") if package else iter(())
    return str(next(copies, None) or ctypes.util.find_library("gomp") or pytest.skip("there is no libgomp"))


def in_openmp_region(function, threads):
    member = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: function())
    ctypes.CDLL(libgomp()).GOMP_parallel(member, None, threads, 0)


def python_environment(**variables):
    """For a process that imports the helpers, with these variables set."""
    paths = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in variables.items()}


def start_python(script, **environment):
    """A fresh interpreter, which can import this module."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=python_environment(**environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    """What it printed. It must end, and succeed."""
    try:
        output, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def every_value(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def rounding_cases(source, dtype):
    """Each value of a narrow float, each tie and its two neighbours in `source`; and what they round to."""
    values = wide(every_value(dtype))
    values = values[np.isfinite(values) & ~np.signbit(values)]
    beyond = np.nan if dtype == E4M3 else np.inf
    above = np.append(values[1:], beyond)
    ties = (values + np.diff(values, append=2 * values[-1] - values[-2]) / 2).astype(source)
    even = np.where(np.arange(len(values)) % 2, above, values)
    limits = np.finfo(source)
    extremes = np.array([limits.smallest_subnormal, limits.max, np.inf, np.nan], source)
    x = np.concatenate([values.astype(source), np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), extremes])
    expected = np.concatenate([values, values, even, above, [0, beyond, beyond, np.nan]])
    return np.concatenate([x, -x]), np.concatenate([expected, -expected])


class Producer:
    """An array known only through DLPack. `change` may rewrite what its capsule says."""

    def __init__(self, array, change=None):
        self.array, self.change = array, change

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        capsule = self.array.__dlpack__(**options)
        if self.change:
            self.change(_open(capsule))
        return capsule


def require_software(runtime):
    if get_device(runtime).target.device_class != "cpu":
        pytest.skip("needs a software device")
