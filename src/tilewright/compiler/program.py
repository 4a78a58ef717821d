"""What a runtime is asked to do: a list of launches, and the workspace that they share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from tilewright.compiler.ir.nodes import Kernel
from tilewright.compiler.sizes import derive, evaluate, round_up

WORKSPACE = "workspace"
_TEMPORARY_ALIGNMENT = 256


class Slot(NamedTuple):
    """A word that each call supplies: an address (here moved by `offset` bytes) or a scalar's bits."""

    name: str
    offset: int = 0
    reach: tuple[int, int] = (0, 0)
    """The bytes around the moved address that a launch may touch, for runtimes that bind a range."""

    def at(self, size: int) -> Slot:
        name, offset, (first, end) = self
        if type(offset) is type(first) is type(end) is int:
            return self
        return Slot(name, evaluate(offset, size), (evaluate(first, size), evaluate(end, size)))


class TensorShape(NamedTuple):
    """The memory behind a tensor map. Both tuples are innermost first, and in elements."""

    base: Slot
    extents: tuple[int, ...]
    strides: tuple[int, ...]

    def at(self, size: int) -> TensorShape:
        extents, strides = [evaluate(x, size) for x in self.extents], [evaluate(x, size) for x in self.strides]
        return TensorShape(self.base.at(size), tuple(extents), tuple(strides))


LaunchArgument: TypeAlias = int | Slot | TensorShape


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    arguments: Mapping[str, LaunchArgument]
    """By parameter name."""
    workers: int = 1
    """On a CPU, how many threads are worth waking."""
    layers: int = 1
    """On a GPU, the grid's third axis."""
    assists: bool = False
    """Whether it only prepares for the main kernel, or tidies up after it."""
    height: int = 1
    """On a GPU, the grid's second axis. It is never an expression."""
    in_order: int = 0
    """1 if it should wait for an empty GPU, which places its blocks in order, although its kernel can use PDL."""

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.blocks, self.height, self.layers

    def at(self, size: int) -> Launch:
        arguments = {name: x if type(x) is int else x.at(size) for name, x in self.arguments.items()}  # type: ignore[union-attr]
        blocks, workers, layers = evaluate(self.blocks, size), evaluate(self.workers, size), evaluate(self.layers, size)
        in_order = evaluate(self.in_order, size)
        return Launch(self.kernel, blocks, arguments, workers, layers, self.assists, self.height, in_order)


class Program(NamedTuple):
    """Any of its integers may be an expression in one size. A runtime gets it `at` that size."""

    slots: tuple[str, ...]
    """The order in which a call supplies its words. The workspace's address follows, if it has one."""
    launches: tuple[Launch, ...]
    workspace_bytes: int = 0

    def at(self, size: int) -> Program:
        launches = tuple([launch.at(size) for launch in self.launches])
        return Program(self.slots, launches, evaluate(self.workspace_bytes, size))

    def position(self, slot: Slot) -> int:
        return len(self.slots) if slot.name == WORKSPACE else self.slots.index(slot.name)


class ProgramBuilder:
    def __init__(self, slots: tuple[str, ...]) -> None:
        self._slots = slots
        self._launches: list[Launch] = []
        self._taken_bytes = self._peak_bytes = 0

    def temporary(self, size: int) -> Slot:
        """So many bytes of the workspace, until the innermost `scope` ends."""
        offset = round_up(self._taken_bytes, _TEMPORARY_ALIGNMENT)
        self._taken_bytes = offset + size
        self._peak_bytes = derive(max, self._peak_bytes, self._taken_bytes)
        return Slot(WORKSPACE, offset, (0, size))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Launches run in order, so later ones may reuse the temporaries that were taken in here."""
        taken = self._taken_bytes
        yield
        self._taken_bytes = taken

    def launch(
        self,
        kernel: Kernel,
        blocks: int,
        arguments: Mapping[str, LaunchArgument],
        *,
        workers: int = 1,
        layers: int = 1,
        assists: bool = False,
        in_order: int = 0,
    ) -> None:
        """Arguments that the kernel lacks are dropped."""
        used = {parameter.name: arguments[parameter.name] for parameter in kernel.parameters}
        self._launches.append(Launch(kernel, blocks, used, workers, layers, assists, in_order=in_order))

    def attempt(self, build: Callable[[], None], fits: Callable[[Launch], bool]) -> bool:
        """Builds, and takes it all back unless every new launch fits."""
        count, peak_bytes = len(self._launches), self._peak_bytes
        with self.scope():
            build()
        if not (all_fit := all(map(fits, self._launches[count:]))):
            self._launches, self._peak_bytes = self._launches[:count], peak_bytes
        return all_fit

    def finish(self) -> Program:
        return Program(self._slots, tuple(self._launches), self._peak_bytes)
