"""What a benchmark needs of a device: how its data is made, who the peers are, and how calls are timed."""

import importlib.util
import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import numpy as np

import tilewright as tw
from tilewright.bench.cases import Case, Inputs
from tilewright.gemm.epilogue.expression import TILEWRIGHT
from tilewright.runtimes.base import Device
from tilewright.tuning.samples import Random, numpy_random

Implementation: TypeAlias = Callable[[Inputs], Any]
"""Of a case: ours, or a peer's."""
SMALL_KERNEL_ELEMENTS = 1024


class Harness:
    """Any device, with no peer. Subclasses add the peers that they know."""

    max_calls = 4096
    """In one turn."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def random(self) -> Random:
        make = numpy_random()
        return lambda *request: tw.to_device(make(*request), self.device)

    def peers(self, case: Case, compiled: bool) -> dict[str, Implementation]:
        return {}

    def copy_bandwidth(self) -> float | None:
        """Bytes read and written each second by a large copy, if a peer can measure it."""
        return None

    def small_kernel(self) -> Callable[[], object]:
        """Launches a kernel that has nothing to do with the product."""
        x = tw.to_device(np.ones((1, SMALL_KERNEL_ELEMENTS), np.float32), self.device)
        a, b = (tw.to_device(np.ones(shape, np.float32), self.device) for shape in ((1, 0), (0, x.shape[1])))
        return partial(tw.plan(a, b, c=x, out=x), a, b, c=x, out=x)

    def timer(self, run: Implementation, sets: Sequence[Inputs], calls: int) -> Callable[[], float]:
        """A function that makes `calls` calls, rotating through `sets`, and gives the seconds for each."""
        rotation = itertools.cycle(sets)

        def work() -> None:
            for inputs in itertools.islice(rotation, calls):
                run(inputs)

        return lambda: self.device.time(work) / calls

    def settle(self, run: Implementation, inputs: Inputs) -> None:
        """Runs before each timed turn."""


def peer_functions(peer: str, *modules: Any, **overrides: Callable[..., Any]) -> dict[str, Any]:
    """For each epilogue function, its override, or else the first of the same name in the peer's modules."""

    def refuse(name: str, *_: Any) -> NoReturn:
        raise ValueError(f"epilogue: {peer} has no function called {name}, so it cannot be timed beside Tilewright")

    def find(name: str) -> Any:
        return next((getattr(each, name) for each in modules if hasattr(each, name)), partial(refuse, name))

    return {name: find(name) for name in TILEWRIGHT} | overrides


def import_peer(module: str) -> Any:
    """None if it is absent; or, with a warning, if it is broken."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return None
    try:
        return importlib.import_module(module)
    except Exception as error:
        warnings.warn(f"{module} is installed, but cannot be loaded, so it is no peer: {error}", stacklevel=1)
        return None


def torch_with_cuda() -> Any:
    torch = import_peer("torch")
    return torch if torch and torch.cuda.is_available() else None
