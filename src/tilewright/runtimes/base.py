"""What every device offers."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.printers.languages import print_in
from tilewright.compiler.program import Launch, LaunchArgument, Program, Slot, TensorShape
from tilewright.compiler.sizes import evaluator
from tilewright.compiler.target import GpuTarget, Target

Launcher: TypeAlias = Callable[[], None]


class Binder(Protocol):
    def __call__(self, words: tuple[int, ...], stream: int, size: int = 0) -> Launcher:
        """Takes a program's words, and the size that its expressions are in. Any thread may call the launcher."""


Runner: TypeAlias = Callable[[tuple[int, ...], int], None]
"""Takes a program's words, and the limit on threads if the caller has just read that, or else 0."""


class HostBinder(ABC):
    """On the host, arguments are quicker to pack than to look up. So its programs can also run without being bound."""

    _latest: tuple[int, Runner] | None = None

    @abstractmethod
    def runner(self, size: int) -> Runner: ...

    def __call__(self, words: tuple[int, ...], stream: int, size: int = 0) -> Launcher:
        if (latest := self._latest) is None or latest[0] != size:
            self._latest = latest = size, self.runner(size)
        return partial(latest[1], words, 0)


DEFAULT_STREAM = 0
FORKED = "does not survive a fork; start worker processes with the 'spawn' method"
KERNELS_LOADED = 512
"""How many compiled kernels a device keeps for plans to come."""
BEFORE_EVICTION: list[Callable[[], None]] = []
_Value = TypeVar("_Value")
_FILL_BYTES = 1 << 22


def install_hint(extra: str) -> str:
    return f'install the {extra} extra, with `pip install ".[{extra}]"` in a clone of Tilewright'


def keeping_loaded(load: Callable[..., _Value]) -> Callable[..., _Value]:
    """Remembers the latest `KERNELS_LOADED` results. Whoever else caches them must let go before one is evicted."""

    @lru_cache(KERNELS_LOADED)
    def cached(*key: Hashable) -> _Value:
        if cached.cache_info().currsize >= KERNELS_LOADED:
            for forget in BEFORE_EVICTION:
                forget()
        return load(*key)

    return cached


class BoundedDict(dict[Hashable, _Value]):
    """The oldest entries go first, however often they are used. That costs a hit nothing, and needs no lock."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def put(self, key: Hashable, value: _Value) -> _Value:
        self[key] = value
        if len(self) > self.limit:
            with contextlib.suppress(KeyError, RuntimeError):  # Another thread may be changing it too.
                # Finding the oldest means walking past all that have gone before it, so many go at a time.
                for oldest in list(islice(self, len(self) - self.limit + self.limit // 16)):
                    del self[oldest]
        return value


class Allocation(NamedTuple):
    address: int
    owner: object
    """The memory lives as long as this does."""


class Device(ABC):
    """`name` is what `device=` takes, and `description` is for people."""

    name: str
    description: str
    target: Target
    index = 0
    is_host = False
    has_streams = False
    follows_thread_limits = False
    """Whether its target's thread count changes with the process's limits."""
    native: Any = None
    """The PyOpenCL queue or the wgpu device that it works through."""
    shares_buffers = True
    """Whether one launch may write a buffer that it also reaches through another parameter."""
    max_multiply_adds: int | None = None
    """In one product, if it is too slow for more."""
    compilers = 2
    """How many threads it is worth loading programs on. Behind a lock, one can print while the other compiles."""

    @property
    def model(self) -> str:
        """The same for all devices that tuning results can be shared between."""
        return self.target.name

    def __repr__(self) -> str:
        return f"<device {self.name}: {self.description}>"

    def target_on(self, stream: int) -> Target:
        """A stream may have only a part of the device."""
        return self.target

    def capture_on(self, stream: int) -> int:
        """A number for the graph that the stream's work is being captured into, or 0."""
        return 0

    def source(self, kernel: Kernel) -> str:
        api = self.target.api if isinstance(self.target, GpuTarget) else "llvm"
        return print_in("wgsl" if api == "webgpu" else api, kernel)

    @abstractmethod
    def load(self, program: Program) -> Binder: ...

    @abstractmethod
    def allocate(self, size: int, stream: int) -> Allocation: ...

    @abstractmethod
    def upload(self, address: int, source: NDArray[Any], stream: int) -> None:
        """Copies a contiguous array, and returns when it has arrived."""

    @abstractmethod
    def download(self, target: NDArray[Any], address: int, stream: int) -> None:
        """Fills a contiguous array, after the stream's earlier work."""

    def time(self, work: Callable[[], object]) -> float:
        """The seconds that the device spends on what `work` queues on the default stream."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def time_launches(self, bind: Binder, calls: Sequence[tuple[int, ...]]) -> float:
        """The seconds for a program to run once with each of these sets of words, less the host's work to queue it."""
        launchers = [bind(words, DEFAULT_STREAM) for words in calls]
        return self.time(lambda: [launch() for launch in launchers])

    def fill(self, address: int, size: int, byte: int, stream: int) -> None:
        content = np.full(min(size, _FILL_BYTES), byte, np.uint8)
        for start in range(0, size, _FILL_BYTES):
            self.upload(address + start, content[: size - start], stream)

    def order(self, earlier: int, later: int) -> None:  # noqa: B027
        """Makes what follows on the stream `later` wait for what is now on `earlier`, if it has streams."""


class ArgumentWords:
    """A 64-bit word for each of a kernel's parameters, for runtimes that have pointers."""

    def __init__(self, launch: Launch, program: Program) -> None:
        arguments = [launch.arguments[parameter.name] for parameter in launch.kernel.parameters]
        self.unfilled = evaluator([_without_address(each) for each in arguments])
        """The words at a size. A slot holds only its offset."""
        self.positions = {place: program.position(x) for place, x in enumerate(arguments) if isinstance(x, Slot)}
        """By the place of each parameter that takes one of the program's words, that word's."""
        self._latest: tuple[int | None, list[int]] = None, []
        """A size, and the words at that size before any address is added. A model's addresses change more often."""

    def filled(self, words: tuple[int, ...], size: int) -> list[int]:
        known_size, values = self._latest
        if size != known_size:
            values = self.unfilled(size)
            self._latest = size, values
        values = values.copy()
        for place, position in self.positions.items():
            values[place] += words[position]
        return values


def _without_address(argument: LaunchArgument) -> int:
    match argument:
        case Slot():
            return argument.offset
        case TensorShape():  # It is passed apart from the words.
            return 0
        case _:  # An expression is never negative.
            return argument % 2**64 if isinstance(argument, int) else argument


def in_sequence(binders: list[Binder]) -> Binder:
    if len(binders) == 1:
        return binders[0]

    def bind(words: tuple[int, ...], stream: int, size: int = 0) -> Launcher:
        launchers = [binder(words, stream, size) for binder in binders]

        def launch() -> None:
            for launcher in launchers:
                launcher()

        return launch

    return bind
