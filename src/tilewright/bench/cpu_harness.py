"""The CPU, against NumPy and PyTorch on the same number of threads."""

import importlib
import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from tilewright.bench.cases import Case, Inputs
from tilewright.bench.harness import Harness, Implementation, import_peer, peer_functions
from tilewright.compiler.ir.types import F32, DType
from tilewright.compiler.sizes import ceil_div
from tilewright.compiler.target import CpuTarget
from tilewright.gemm.epilogue.expression import TILEWRIGHT, Term
from tilewright.runtimes.base import Device
from tilewright.tuning.samples import Random, numpy_random

_POLL_SECONDS, _MAX_POLLS = 0.01, 200
_LINE_BYTES = 64
_PERIOD = 1_048_573
"""Of the random values. It is prime, so rows do not repeat."""


def _erf(x: Any) -> Any:
    return importlib.import_module("scipy.special").erf(x)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + _erf(x * math.sqrt(0.5)))


def _needs_erf(case: Case) -> bool:
    """By name, or for the exact GELU. NumPy has none, and its users take SciPy's."""
    terms = [term for each in (case.epilogue, case.gate) if each for term in each.root.walk()]
    return any(term.head in ("erf", "gelu") and Term("constant", "tanh") not in term.args for term in terms)


def _logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    peak = x.max(axis, keepdims=True)
    result = np.log(np.exp(x - peak).sum(axis, keepdims=True)) + peak
    return result if keepdims else result.squeeze(axis)


def _topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> tuple[Any, Any]:
    places = range(-1, -k - 1, -1) if largest else range(k)
    best = np.argpartition(x, places[-1], axis).take(places, axis)
    order = np.take_along_axis(x, best, axis).argsort(axis).take(places, axis)
    indices = np.take_along_axis(best, order, axis)
    return np.take_along_axis(x, indices, axis), indices


# As a NumPy user would write them, in the array's own type.
_NOT_IN_NUMPY: dict[str, Any] = {
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope=0.01: np.where(x < 0, x * slope, x),
    "gelu": _gelu,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": _erf,
    "cast": lambda x, dtype: x.astype(dtype.numpy, copy=False),
    "logsumexp": _logsumexp,
    "topk": _topk,
    **{name: TILEWRIGHT[name] for name in ("argmax", "argmin", "row_index", "column_index")},  # Plain NumPy inside.
}


def _in_groups(dtype: np.dtype[Any], a: NDArray[Any], b: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    """A loop over the groups, which converts only what it multiplies, and stores straight into the result."""
    cuts_k = b.ndim == 2
    result = np.empty((len(ends),) * cuts_k + (len(a), b.shape[-1]), dtype)
    for group, own in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))):
        x, y, out = (a[:, own], b[own], result[group]) if cuts_k else (a[own], b[group], result[own])
        if out.size:
            np.matmul(x.astype(dtype, copy=False), y.astype(dtype, copy=False), out=out)
    return result


def _in_f32(a: NDArray[Any], b: NDArray[Any]) -> Any:
    return a.astype(np.float32) @ b.astype(np.float32)


class _Stock:
    """Random values that one case after another takes its inputs from. Making them would take longer than timing."""

    def __init__(self, dtype: DType, deviation: float) -> None:
        self._period = numpy_random()((_PERIOD,), dtype, deviation)
        self._values = self._period[:0]

    def take(self, start: int, count: int) -> NDArray[Any]:
        if start + count > len(self._values):
            periods = ceil_div(max(start + count, 2 * len(self._values)) + _LINE_BYTES, _PERIOD)
            values = np.tile(self._period, periods)
            self._values = values[-values.ctypes.data % _LINE_BYTES // values.itemsize :]
        return self._values[start : start + count]  # type: ignore[no-any-return]


_stock = lru_cache(3)(_Stock)


class CpuHarness(Harness):
    """Tilewright and its peers share the cores, the caches and the inputs' memory."""

    _calls: ClassVar = itertools.count()
    """One rotation serves all, so that none finds in the cache what another has just read."""
    _latest: ClassVar[Implementation | None] = None

    @property
    def threads(self) -> int:
        assert isinstance(self.device.target, CpuTarget)
        return self.device.target.threads

    def random(self) -> Random:
        taken: dict[_Stock, int] = {}

        def make(shape: tuple[int, ...], dtype: DType, deviation: float) -> NDArray[Any]:
            stock, count = _stock(dtype, deviation), math.prod(shape)
            start = taken.get(stock, 0)
            taken[stock] = start + ceil_div(count, _LINE_BYTES) * _LINE_BYTES
            return stock.take(start, count).reshape(shape)

        return make

    def timer(self, run: Implementation, sets: Sequence[Inputs], calls: int) -> Callable[[], float]:
        def work() -> None:
            for call in itertools.islice(self._calls, calls):
                run(sets[call % len(sets)])

        return lambda: self.device.time(work) / calls

    def settle(self, run: Implementation, inputs: Inputs) -> None:
        """Lets the other side's threads go to sleep, and wakes this side's. OpenBLAS's spin for no fixed time."""
        quiet_polls = 0
        for _ in range(0 if run is CpuHarness._latest else _MAX_POLLS):
            before = time.process_time()
            time.sleep(_POLL_SECONDS)
            quiet_polls = quiet_polls + 1 if time.process_time() - before < _POLL_SECONDS / 10 else 0
            if quiet_polls == 2:  # Some systems count a thread's time only every 16 ms.
                break
        CpuHarness._latest = run
        run(inputs)


class NumpyHarness(CpuHarness):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        threadpool_limits(self.threads, "blas")

    def peers(self, case: Case, compiled: bool) -> dict[str, Implementation]:
        if _needs_erf(case) and import_peer("scipy.special") is None:
            return {}
        dtype, functions = case.dtype, peer_functions("NumPy", np, **_NOT_IN_NUMPY)
        if dtype.size >= 4 or (dtype.is_integer and dtype.size > 1):
            multiply = partial(_in_groups, dtype.numpy) if case.groups else np.matmul
            return {"NumPy": partial(case.evaluate, multiply, functions)}

        def through_f32(inputs: Inputs) -> Any:
            result = case.evaluate(partial(_in_groups, F32.numpy) if case.groups else _in_f32, functions, inputs)
            is_narrowed = dtype.size == 2 and not case.out_dtype and not isinstance(result, tuple)
            return result.astype(dtype.numpy) if is_narrowed and result.dtype.kind == "f" else result

        return {"NumPy via f32": through_f32}
