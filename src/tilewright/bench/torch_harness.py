"""PyTorch as a peer: cuBLAS on an NVIDIA GPU, and its own libraries on the CPU."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.api.arrays.torch_kind import torch_dtype
from tilewright.bench.cases import Case, Inputs, OperandSpec
from tilewright.bench.cpu_harness import CpuHarness
from tilewright.bench.harness import SMALL_KERNEL_ELEMENTS, Harness, Implementation, peer_functions
from tilewright.compiler.ir.types import BF16, BOOL, F16, F32, I8, DType
from tilewright.gemm.epilogue import tensors
from tilewright.gemm.epilogue.expression import PRODUCT, TILEWRIGHT, Term
from tilewright.runtimes.base import Device
from tilewright.tuning.samples import Random

_COPY_BYTES = 1 << 29
_GRAPH_CALLS = 200
"""Enough to hide the gap between replays. Capturing more would only cost time."""
_ACC = Term("name", PRODUCT)
_USES_GELU = {Term("call", "relu", (_ACC,)): False, Term("call", "gelu", (_ACC, Term("constant", "tanh"))): True}
"""For each activation that cuBLASLt can fuse."""


def _reduce(function: Callable[..., Any], x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return function(x, tuple(range(x.ndim)) if axis is None else axis, keepdims)


def _find(name: str, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """PyTorch's own takes neither several axes nor bools."""
    if isinstance(axis, int) and x.dtype is not torch.bool:
        return getattr(torch, name)(x, axis, keepdims)
    return TILEWRIGHT[name](x, axis, keepdims=keepdims)


_FUNCTIONS = peer_functions(
    "PyTorch",
    torch.nn.functional,
    torch,
    gelu=lambda x, approximate="none": torch.nn.functional.gelu(x, approximate=approximate),
    maximum=tensors.maximum,
    minimum=tensors.minimum,
    cast=lambda x, dtype: x.to(torch_dtype(dtype)),
    sum=partial(_reduce, torch.sum),
    max=partial(_reduce, torch.amax),
    min=partial(_reduce, torch.amin),
    logsumexp=partial(_reduce, torch.logsumexp),
    argmax=partial(_find, "argmax"),
    argmin=partial(_find, "argmin"),
    topk=lambda x, k, axis=-1, largest=True: torch.topk(x, k, axis, largest),
    row_index=lambda x: torch.arange(x.shape[-2], device=x.device)[:, None].expand(x.shape),
    column_index=lambda x: torch.arange(x.shape[-1], device=x.device).expand(x.shape),
)


def _with_bias_folded(case: Case) -> tuple[Case, int] | None:
    """If the product is only used as `acc + row`: the case with `acc` for that sum, and the row's number."""
    if case.epilogue is None or case.gate or case.out_dtype or case.batch > 1 or case.groups:
        return None
    if not case.dtype.is_float or case.dtype.size == 1:
        return None
    root = case.epilogue.root
    for number, (name, spec) in enumerate(zip(case.epilogue.operands, case.operands, strict=True)):
        row = Term("name", name)
        biased = [Term("operator", operator.add, addends) for addends in ((_ACC, row), (row, _ACC))]
        if spec == OperandSpec("row") and sum(term in biased for term in root.walk()) == root.walk().count(_ACC):
            return replace(case, epilogue=replace(case.epilogue, root=_replaced(root, biased, _ACC))), number
    return None


def _replaced(term: Term, old: list[Term], new: Term) -> Term:
    return new if term in old else replace(term, args=tuple(_replaced(arg, old, new) for arg in term.args))


def _eager(case: Case, multiply: Callable[[Any, Any], Any]) -> Implementation:
    if (folded := _with_bias_folded(case)) is None:
        return partial(case.evaluate, multiply, _FUNCTIONS)
    unbiased, bias_number = folded
    return lambda inputs: unbiased.evaluate(partial(torch.addmm, inputs.operands[bias_number]), _FUNCTIONS, inputs)


class TorchCpuHarness(CpuHarness):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        torch.set_num_threads(self.threads)

    def random(self) -> Random:
        make = super().random()

        def tensor(shape: tuple[int, ...], dtype: DType, deviation: float) -> Any:
            return torch.from_numpy(make(shape, dtype, deviation).view(f"i{dtype.size}")).view(torch_dtype(dtype))

        return tensor

    def peers(self, case: Case, compiled: bool) -> dict[str, Implementation]:
        """Only where it gives the same type: other products of narrow types would overflow or round."""
        dtype = case.dtype
        if case.groups:  # On a CPU this is a loop of `torch.mm`.
            has_it = dtype in (F32, F16, BF16) and case.out_dtype in (None, dtype)
            return {"PyTorch": _eager(case, torch._grouped_mm)} if has_it else {}
        if dtype.size >= 4 or (dtype in (F16, BF16) and case.out_dtype in (None, dtype)):
            return {"PyTorch": _eager(case, torch.matmul)} if dtype.is_float else {}
        return {"PyTorch": _eager(case, torch._int_mm)} if dtype is I8 and case.batch == 1 else {}


class TorchHarness(Harness):
    """Both sides are replayed from CUDA graphs."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        torch.cuda.set_device(device.index)

    def random(self) -> Random:
        generator = torch.Generator(self.device.name).manual_seed(0)
        where = {"generator": generator, "device": self.device.name}

        def make(shape: tuple[int, ...], dtype: DType, deviation: float) -> Any:
            if dtype.is_float:
                return torch.randn(shape, **where).mul_(deviation).to(torch_dtype(dtype))
            least, greatest = (0, 1) if dtype is BOOL else dtype.limits
            return torch.randint(max(least, -100), min(greatest, 100) + 1, shape, **where).to(torch_dtype(dtype))

        return make

    def peers(self, case: Case, compiled: bool) -> dict[str, Implementation]:
        multiply, folded = self._product(case), _with_bias_folded(case)
        if multiply is None:
            return {}
        eager = _eager(case, multiply)
        bare_name = "torch._grouped_mm" if case.groups else "cuBLAS"
        peers: dict[str, Implementation] = {"eager PyTorch" if case.epilogue or case.gate else bare_name: eager}
        if folded and folded[0].epilogue and folded[0].epilogue.root in _USES_GELU:
            fused = partial(torch._addmm_activation, use_gelu=_USES_GELU[folded[0].epilogue.root])
            peers["cuBLASLt fused"] = lambda inputs: fused(inputs.operands[0], inputs.a, inputs.bs[0])
        if compiled:
            peers["torch.compile"] = _compiled(eager)
        return {name: partial(_with_tf32, case.precision == "tf32", peer) for name, peer in peers.items()}

    def _product(self, case: Case) -> Callable[[Any, Any], Any] | None:
        """PyTorch's way into cuBLAS for this case, if it has one."""
        (m, n, k), dtype = case.shape, case.dtype
        if case.groups:  # Without a kernel for it, PyTorch reads the offsets on the host, which no graph can capture.
            has_kernel = dtype is BF16 and torch.cuda.get_device_capability()[0] in (9, 10)
            return torch._grouped_mm if has_kernel and case.out_dtype in (None, dtype) else None
        if dtype.is_float and dtype.size > 1:
            multiply = torch.bmm if case.batch > 1 else torch.mm
            widens = dtype in (F16, BF16) and case.out_dtype is F32
            return partial(multiply, out_dtype=torch.float32) if widens else multiply
        if case.layout != "nt" or case.batch > 1:
            return None
        if dtype is I8 and m > 16 and n % 8 == k % 8 == 0:
            return partial(torch._int_mm)
        if torch_dtype(dtype) is torch.float8_e4m3fn and n % 16 == k % 16 == 0:
            one = torch.ones((), device=self.device.name)
            result = case.out_dtype if case.out_dtype and case.out_dtype in (F16, BF16, dtype) else F32
            return partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch_dtype(result))
        return None

    def copy_bandwidth(self) -> float:
        source, target = (torch.empty(_COPY_BYTES, dtype=torch.uint8, device=self.device.name) for _ in range(2))
        seconds = min(self.device.time(lambda: [target.copy_(source) for _ in range(8)]) / 8 for _ in range(3))
        return 2 * _COPY_BYTES / seconds

    def small_kernel(self) -> Callable[[], object]:
        return partial(torch.neg_, torch.ones(SMALL_KERNEL_ELEMENTS, device=self.device.name))

    def timer(self, run: Implementation, sets: Sequence[Inputs], calls: int) -> Callable[[], float]:
        captured = list(sets) * math.ceil(min(calls, _GRAPH_CALLS) / len(sets))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for inputs in captured:
                run(inputs)
        graph.replay()
        replays = max(1, round(calls / len(captured)))
        return lambda: self.device.time(lambda: [graph.replay() for _ in range(replays)]) / (len(captured) * replays)


def _with_tf32(allowed: bool, run: Implementation, inputs: Inputs) -> Any:
    settings = torch.backends.cuda.matmul
    before, settings.allow_tf32 = settings.allow_tf32, allowed
    try:
        return run(inputs)
    finally:
        settings.allow_tf32 = before


def _compiled(eager: Implementation) -> Implementation:
    """Max-autotune. It is traced to plain operators first, so the expression's walker cannot break the graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    optimised: list[Any] = []

    def run(inputs: Inputs) -> Any:
        if not optimised:
            graph = make_fx(lambda *fields: eager(Inputs(*fields)))(*inputs)
            optimised.append(torch.compile(graph, mode="max-autotune-no-cudagraphs", dynamic=False))
        return optimised[0](*inputs)

    return run
