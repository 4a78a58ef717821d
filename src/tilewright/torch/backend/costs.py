"""Estimates of time: the planner's for a kernel of ours, and one from its bytes for a kernel of Inductor's."""

from functools import lru_cache
from math import inf, prod
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.api.arrays.strided import Strided
from tilewright.api.lowering import lower
from tilewright.api.request import Options, Request
from tilewright.api.rules import resolve
from tilewright.compiler.layout import dense_strides
from tilewright.compiler.target import CpuTarget, Target
from tilewright.gemm.formats import element_type
from tilewright.gemm.operand import VECTOR_BYTES, Role
from tilewright.planner.choose import choose
from tilewright.runtimes.registry import get_device
from tilewright.schedules.cpu import costs as cpu
from tilewright.torch.backend.kernel import Input, Kernel
from tilewright.torch.backend.nodes import distinct_bytes, hints, value
from tilewright.torch.backend.traffic import Traffic
from tilewright.torch.kernels import precision_for

_MARGIN = 0.01
"""For the estimates' errors, as a share of the product's time."""
_CPU_CALL_SECONDS, _GPU_CALL_SECONDS = 10e-6, 3e-6
"""For what calling our operator takes the host beyond PyTorch's. A GPU usually has work in its queue meanwhile."""

# From models' profiles on an H200.
_LAUNCH_SECONDS, _BANDWIDTH_SHARE = 2e-6, 0.85
"""Of Inductor's kernels."""
_EPILOGUE_READ_FACTOR = 1.25
"""The least that an epilogue's operands add, over the time to stream them. The planner leaves it out, since no tiling
avoids it."""
_CUBLAS_EXPOSED_STORE_SHARE = 0.8
"""On Hopper, we hide a 16-bit product's stores behind its next tile. cuBLAS takes longer by so much of the time to
stream them. Elsewhere the two count as level."""


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any


class _Estimate(NamedTuple):
    seconds: float
    operations: int
    """The epilogue's, for all the elements."""


def target_of(tensor: Tensor) -> Target:
    return get_device(tensor.device).target


def gain(kernel: Kernel, before: Traffic, after: Traffic) -> float:
    """The seconds that fusing saves, less a margin."""
    if (inputs := kernel.inputs()) is None:
        return -inf
    first, count = kernel.frame.product, len(kernel.region.products)
    target, precision = target_of(first.result), precision_for(value(first.a))
    layouts = [_layout(each) for each in inputs]
    if first.transposes_b:
        layouts[1 : 1 + count] = [_Layout(x.shape[::-1], x.strides[::-1], x.dtype) for x in layouts[1 : 1 + count]]
    options = Options(tuple(kernel.dtypes), precision=precision, formula=kernel.trace.formula, is_gated=count > 1)
    fused = _planned(options, tuple(layouts), target)
    bare = _planned(Options(first.result.dtype, precision=precision), tuple(layouts[:2]), target)

    saved_bytes = before.moved_bytes - after.moved_bytes
    ours, theirs = fused.seconds, count * bare.seconds
    if isinstance(target, CpuTarget):  # There, Inductor's arithmetic is not hidden behind memory.
        cycles = saved_bytes * cpu.CACHE_CYCLES_PER_BYTE + fused.operations / (target.vector_bytes // 4)
        saved = cycles / cpu.useful_threads(cycles, target) / cpu.CYCLES_PER_SECOND - _CPU_CALL_SECONDS
    else:
        bandwidth = _BANDWIDTH_SHARE * target.memory_bandwidth
        saved = saved_bytes / bandwidth + (before.launches - after.launches) * _LAUNCH_SECONDS - _GPU_CALL_SECONDS
        read_bytes = sum(distinct_bytes(each.node) for each in inputs[1 + count :])
        ours = max(ours, theirs + _EPILOGUE_READ_FACTOR * read_bytes / bandwidth)
        if target.capability == 90 and layouts[0].dtype.itemsize == 2 and first.node.target.namespace == "aten":
            theirs += _CUBLAS_EXPOSED_STORE_SHARE * count * distinct_bytes(first.node) / target.memory_bandwidth
    return saved + theirs * (1 - _MARGIN) - ours


def _layout(each: Input) -> _Layout:
    tensor, shape = value(each.node), hints(each.shape)
    own_shape, strides = hints(tensor.shape), hints(tensor.stride())
    if shape != own_shape:  # Only a transposed matrix is told from a dense one.
        is_transposed = len(own_shape) > 1 and shape[-2:] == own_shape[-2:] and strides[-2] == 1
        strides = (*dense_strides(shape)[:-2], 1, shape[-2]) if is_transposed else dense_strides(shape)
    return _Layout(shape, strides, tensor.dtype)


@lru_cache(1024)  # A model's layers are alike.
def _planned(options: Options, layouts: tuple[_Layout, ...], target: Target) -> _Estimate:
    inputs = [Strided(None, 0, x.shape, x.strides, element_type(x.dtype, "an input"), None) for x in layouts]
    request = Request(options, tuple(inputs), ("an input",) * len(inputs))
    resolved = resolve(request, inputs, None)
    results = zip(resolved.shapes, resolved.dtypes, strict=True)
    views = inputs + [Strided(None, 0, shape, dense_strides(shape), dtype, None) for shape, dtype in results]
    problem = lower(resolved, request.roles + (Role.OUTPUT,) * len(resolved.dtypes), views, [VECTOR_BYTES] * len(views))
    return _Estimate(min(choose(problem, target).costs.values()), prod(resolved.shape) * resolved.epilogue.work)
