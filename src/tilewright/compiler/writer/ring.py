"""A ring of shared-memory stages between a producer and its consumers, guarded by mbarriers."""

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.types import I32, U32, U64
from tilewright.compiler.isa import hopper as isa
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.values import Value, constant, select


class Cursor:
    """One side's stage and phase. It counts, because a division at each step would hold up the matrix cores."""

    def __init__(self, w: KernelWriter, stages: int) -> None:
        self.w, self.stages = w, stages
        self.stage = w.variable("stage", constant(0, I32))
        self.phase = w.variable("phase", constant(0, U32))
        """It flips each time that the ring wraps."""

    def take(self) -> Value:
        """Gives the stage, and moves on to the next."""
        w = self.w
        taken, wraps = w.let("taken", self.stage), w.let("wraps", self.stage.equals(self.stages - 1))
        w.assign(self.stage, select(wraps, 0, taken + 1))
        w.assign(self.phase, self.phase ^ wraps.cast(U32))
        return taken

    def skip(self, count: Value) -> None:
        ahead = self.w.let("ahead", self.stage + count)
        self.w.assign(self.stage, ahead % self.stages)
        self.w.assign(self.phase, self.phase ^ (ahead // self.stages & 1).cast(U32))


class Ring:
    """Each stage has a `full` mbarrier, which its TMA loads complete, and an `empty` one, which its consumers do.

    Under multicast, the blocks of a `grid` write to the stages of all in their row and column, so each of the `readers`
    arrives at the `empty` of all those. The grid's ranks run down its columns, in a `cluster` that may have more.
    A stage is not full until any `copying_threads` have arrived too.
    """

    def __init__(
        self, w: KernelWriter, stages: int, readers: int, grid: tuple[int, int], cluster: int, copying_threads: int = 0
    ) -> None:
        self.w, self.stages, self.grid, self.cluster = w, stages, grid, cluster
        self.writers = sum(grid) - 1
        self.arrivals, self.copying_threads = readers * self.writers, copying_threads
        self.full = w.shared("full", U64, stages, alignment=8)
        self.empty = w.shared("empty", U64, stages, alignment=8)

    def initialise(self) -> None:
        """For one thread. The whole cluster must synchronise before anyone uses the ring."""
        for stage in range(self.stages):
            self.w.call(isa.MBARRIER_INIT, element(self.full, stage), 1 + self.copying_threads)
            self.w.call(isa.MBARRIER_INIT, element(self.empty, stage), self.arrivals)
        self.w.call(isa.FENCE_MBARRIER_INIT)

    def start(self) -> Cursor:
        return Cursor(self.w, self.stages)

    def acquire(self, cursor: Cursor) -> tuple[Value, ir.Element]:
        """Producer: waits for a free stage. Gives its number, and the mbarrier for its loads."""
        # On the first pass this waits for phase -1, which counts as complete.
        self.w.call(isa.MBARRIER_WAIT, element(self.empty, cursor.stage), cursor.phase ^ 1)
        stage = cursor.take()
        return stage, element(self.full, stage)

    def drain(self, cursor: Cursor) -> None:
        """Producer: keeps the block alive until no other block will touch its mbarriers."""
        if self.writers > 1:
            self.w.comment("Stay until the other blocks have sent their last arrivals here.")
            with self.w.loop("unreleased", 0, self.stages):
                self.acquire(cursor)

    def wait(self, cursor: Cursor) -> None:
        """Consumer: waits for the data of the stage that it will take next."""
        self.w.call(isa.MBARRIER_WAIT, element(self.full, cursor.stage), cursor.phase)

    def release(self, stage: Value, thread: Value) -> None:
        """Consumer: a reader has finished with a stage. Its first few threads, by this number, tell a block each."""
        with self.w.when(thread < self.writers):
            if self.writers > 1:
                self.w.call(isa.MBARRIER_ARRIVE_REMOTE, element(self.empty, stage), self._writer(thread))
            else:
                self.w.call(isa.MBARRIER_ARRIVE, element(self.empty, stage))

    def _writer(self, number: Value) -> Value:
        """The rank of a block that writes to this one's stages: those of its column, and then the rest of its row."""
        (rows, columns), rank = self.grid, self.w.block_id % self.cluster
        blocks = rows * columns
        first = rank // blocks * blocks if self.cluster > blocks else 0
        if self.writers == blocks:
            return first + number
        in_row = first + (rank + (number - rows + 1) * rows) % blocks
        return select(number < rows, rank // rows * rows + number, in_row)
