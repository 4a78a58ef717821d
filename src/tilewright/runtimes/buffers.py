"""Memory for interfaces that give handles rather than pointers: OpenCL, WebGPU and the emulator.

Each buffer gets a range of made-up addresses, so that views, alignment and overlap work as everywhere.
"""

import os
import threading
import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

from tilewright.errors import UnavailableError
from tilewright.ir import nodes as ir
from tilewright.program import Launch, Program, Slot, TensorShape
from tilewright.runtimes.base import FORKED, KERNELS_LOADED, Allocation, Binder, Device

_OFFSET_BITS = 44
SAME_BUFFER = 1 << (_OFFSET_BITS - 1)
"""Addresses closer than this are in one buffer."""
_POOL_BYTES, _POOL_BUFFERS = 256 << 20, 64


class Range(NamedTuple):
    """A launch's argument for a buffer parameter."""

    buffer: Any
    offset: int
    reach: tuple[int, int]
    tensor: TensorShape | None = None


@dataclass(eq=False)
class _Entry:
    buffer: Any
    size: int
    reusable: bool
    """Whether it is ours alone, so that it can serve again when its arrays are gone."""
    owner: Callable[[], object] = lambda: None


class _Owner:
    """A buffer is released when its owner is collected."""


def numbered(found: Sequence[Any], runtime: str, index: int, advice: str) -> Any:
    """One of the devices that an interface has found. `advice` is for when there are none."""
    if index >= len(found):
        reason = f"there are {len(found)}" if found else advice
        raise UnavailableError(f"device: there is no {runtime}:{index}; {reason}")
    return found[index]


class BufferDevice(Device):
    """All work goes to one in-order queue, so a freed buffer can be handed out again at once."""

    largest_buffer: int
    reuses_buffers = True
    process: ClassVar[int | None] = None
    """The one that loaded its driver, if it has a driver. A forked child lacks the driver's threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, _Entry] = {}
        self._numbers: dict[Hashable, int] = {}
        self._free_numbers: list[int] = []
        self._released: deque[tuple[int, _Entry]] = deque()
        self._pool: list[_Entry] = []
        self._recording = threading.local()
        self._compiled = lru_cache(KERNELS_LOADED)(self.compile)

    # ---- What an interface supplies

    @abstractmethod
    def create_buffer(self, size: int) -> Any: ...

    @abstractmethod
    def inspect(self, buffer: Any) -> tuple[Any, Hashable, int, int]:
        """Checks a caller's buffer. Gives the whole buffer, its identity, and where and how long this part is."""

    def is_writable(self, buffer: Any) -> bool:
        return True

    @abstractmethod
    def compile(self, kernel: ir.Kernel) -> Any: ...

    @abstractmethod
    def command(self, compiled: Any, launch: Launch, arguments: list[int | Range]) -> Any:
        """A launch, ready to be submitted."""

    @abstractmethod
    def submit(self, commands: list[Any]) -> None: ...

    @abstractmethod
    def submit_timed(self, commands: list[Any]) -> float:
        """Runs them, and gives the seconds that the device took."""

    # ---- Memory

    def allocate(self, size: int, stream: int) -> Allocation:
        self.check_process()
        size = max(-(-size // 16), 1) * 16
        if size > self.largest_buffer:
            raise MemoryError(f"{self.name} allows {self.largest_buffer:,} bytes in one array, and this needs {size:,}")
        with self._lock:
            self._collect()
            entry = next((each for each in self._pool if each.size == size), None)
            if entry is None:
                entry = _Entry(self._new_buffer(size), size, self.reuses_buffers)
            else:
                self._pool.remove(entry)
            return self._register(entry)

    def _new_buffer(self, size: int) -> Any:
        try:
            return self.create_buffer(size)
        except MemoryError:
            self._pool.clear()
        return self.create_buffer(size)

    def adopt(self, buffer: Any) -> tuple[Allocation, int]:
        """A caller's own buffer, and its size. Adopting it twice gives the same address."""
        self.check_process()
        whole, identity, start, size = self.inspect(buffer)
        with self._lock:
            self._collect()
            number = self._numbers.get(identity)
            owner = None if number is None else self._entries[number].owner()
            if number is None or owner is None:
                address, owner = self._register(_Entry(whole, size, reusable=False))
                number = self._numbers[identity] = address >> _OFFSET_BITS
        # The caller's object may own what the buffer lies in: host memory, or a place in a pool.
        return Allocation((number << _OFFSET_BITS) + start, (owner, buffer)), size

    def expose(self, address: int) -> tuple[Any, int]:
        """The buffer at an address, and the offset in it. The caller may keep it."""
        self.check_process()
        with self._lock:
            entry = self._entries[address >> _OFFSET_BITS]
            entry.reusable = False
            self._numbers[self.inspect(entry.buffer)[1]] = address >> _OFFSET_BITS
        return self.resolve(address)

    def resolve(self, address: int) -> tuple[Any, int]:
        return self._entries[address >> _OFFSET_BITS].buffer, address % (1 << _OFFSET_BITS)

    def is_shared(self, address: int) -> bool:
        """Whether the caller can reach the buffer too, and so may have done anything to it."""
        return not self._entries[address >> _OFFSET_BITS].reusable

    def _register(self, entry: _Entry) -> Allocation:
        number = self._free_numbers.pop() if self._free_numbers else len(self._entries) + 1
        owner = _Owner()
        self._entries[number], entry.owner = entry, weakref.ref(owner)
        weakref.finalize(owner, self._release, number, entry).atexit = False
        return Allocation(number << _OFFSET_BITS, owner)

    def _release(self, number: int, entry: _Entry) -> None:
        if self._is_forked():
            return
        if not entry.reusable or entry.size > _POOL_BYTES:
            entry.buffer, entry.reusable = None, False
        self._released.append((number, entry))
        # The garbage collector may call this in the middle of any method, and then the note has to wait.
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._released:
            number, entry = self._released.popleft()
            del self._entries[number]
            self._free_numbers.append(number)
            if entry.reusable:
                self._pool.append(entry)
            else:
                self._numbers = {identity: each for identity, each in self._numbers.items() if each != number}
        while sum(entry.size for entry in self._pool) > _POOL_BYTES or len(self._pool) > _POOL_BUFFERS:
            del self._pool[0]

    # ---- Running

    def load(self, program: Program) -> Binder:
        self.check_process()
        compiled = [self._compiled(launch.kernel) for launch in program.launches]
        # A launcher holds only addresses, so keeping one keeps no buffer alive.
        return lambda words, stream: partial(self._run, program, compiled, words)

    def _run(self, program: Program, compiled: list[Any], words: tuple[int, ...]) -> None:
        def argument(launch: Launch, parameter: ir.Parameter) -> int | Range:
            given = launch.arguments[parameter.name]
            if isinstance(given, int):
                return given
            given, tensor = (given, None) if isinstance(given, Slot) else (given.base, given)
            word = words[program.position(given)]
            if isinstance(parameter, ir.Var):
                return word
            if given.reach == (0, 0):  # An empty matrix, which may have no memory at all.
                return Range(self._placeholder, 0, (0, 16))
            buffer, offset = self.resolve(word)
            return Range(buffer, offset + given.offset, given.reach, tensor)

        self.check_process()
        self.enqueue(
            [
                self.command(each, launch, [argument(launch, parameter) for parameter in launch.kernel.parameters])
                for each, launch in zip(compiled, program.launches, strict=True)
            ]
        )

    @cached_property
    def _placeholder(self) -> Any:
        return self.create_buffer(16)

    @classmethod
    def _is_forked(cls) -> bool:
        return cls.process not in (None, os.getpid())

    @classmethod
    def check_process(cls) -> None:
        if cls._is_forked():
            raise UnavailableError(f"device: a GPU's driver {FORKED}")

    def enqueue(self, commands: list[Any]) -> None:
        if (recorded := getattr(self._recording, "commands", None)) is not None:
            recorded.extend(commands)
        else:
            self.submit(commands)

    def time(self, work: Callable[[], object]) -> float:
        """The launches are prepared first and then submitted together, so that the host leaves no gaps."""
        self._recording.commands = commands = list[Any]()
        try:
            work()
        finally:
            self._recording.commands = None
        return self.submit_timed(commands)

    def order(self, earlier: int, later: int) -> None:
        """There is only one queue."""
