"""OpenCL and WebGPU. OpenCL's peer is CLBlast on the same queue, if that library is installed."""

import ctypes.util
from collections.abc import Iterator
from ctypes import c_double, c_float, c_int, c_size_t, c_void_p
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.strided import Strided
from tilewright.bench.cases import Case, Inputs, Shape
from tilewright.bench.harness import Harness, Implementation
from tilewright.compiler.ir.types import F32, F64
from tilewright.errors import KernelError
from tilewright.runtimes.base import DEFAULT_STREAM
from tilewright.runtimes.buffers import BufferDevice

_ROW_MAJOR = 101
_TRANSPOSES = {"n": 111, "t": 112}
_ROUTINES: dict[Any, tuple[str, Any]] = {F32: ("CLBlastSgemm", c_float), F64: ("CLBlastDgemm", c_double)}


class _Product(NamedTuple):
    """One call, with each matrix's offset in elements."""

    shape: Shape
    a: int = 0
    b: int = 0
    c: int = 0


def _products(case: Case) -> Iterator[_Product]:
    """One for each group. CLBlast refuses an empty one, so it is spared clearing that group's matrix."""
    m, n, k = case.shape
    if not case.groups:
        yield _Product(case.shape)
    for group, (start, end) in enumerate(pairwise([0, *case.ends])):
        if start < end and case.cuts_k:
            yield _Product(Shape(m, n, end - start), start * m, start * n, group * m * n)
        elif start < end:
            yield _Product(Shape(end - start, n, k), start * k, group * n * k, start * n)


class PortableHarness(Harness):
    device: BufferDevice
    max_calls = 128  # Preparing a launch takes far longer than a small one runs.

    def peers(self, case: Case, compiled: bool) -> dict[str, Implementation]:
        path = self.device.name.startswith("opencl") and ctypes.util.find_library("clblast")
        if not path or case.dtype not in _ROUTINES or case.epilogue or case.gate or case.out_dtype or case.batch > 1:
            return {}
        name, real = _ROUTINES[case.dtype]
        gemm, matrix = getattr(ctypes.CDLL(path), name), (c_void_p, c_size_t, c_size_t)
        gemm.argtypes = (*[c_int] * 3, *[c_size_t] * 3, real, *matrix, *matrix, real, *matrix, c_void_p, c_void_p)
        return {"CLBlast": partial(self._multiply, gemm, case, list(_products(case)))}

    def _multiply(self, gemm: Any, case: Case, products: list[_Product], inputs: Inputs) -> Array:
        device, (m, n, k) = self.device, case.shape
        batch = inputs.lookups[0].shape if case.cuts_k else ()
        result = Strided.empty((*batch, m, n), case.dtype, device, DEFAULT_STREAM)
        a, b, c = (device.resolve(each.address)[0] for each in (inputs.a._memory, inputs.bs[0]._memory, result))
        lda = k if case.layout[0] == "n" else m
        ldb = n if case.layout[1] == "n" else k
        layout = (_ROW_MAJOR, *(_TRANSPOSES[each] for each in case.layout))
        queue = ctypes.byref(c_void_p(device.native.int_ptr))

        def enqueue() -> None:
            for shape, a_at, b_at, c_at in products:
                operands = a.int_ptr, a_at, lda, b.int_ptr, b_at, ldb
                if status := gemm(*layout, *shape, 1, *operands, 0, c.int_ptr, c_at, n, queue, None):
                    raise KernelError(f"CLBlast failed with status {status}")

        device.enqueue([enqueue])
        return Array(result)
