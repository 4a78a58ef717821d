"""A ring of shared-memory stages between a producer and its consumers, guarded by mbarriers."""

from tilewright.ir import nodes as ir
from tilewright.ir.types import I32, U32, U64
from tilewright.isa import hopper as isa
from tilewright.writer.kernel import KernelWriter, element
from tilewright.writer.values import Value, constant


class Ring:
    """Each stage has a `full` barrier, which its copies complete, and an `empty` one, which its readers do.

    Either side names a stage by its position: how many stages went through the ring before it. In a
    cluster the producers write into each other's stages, so a reader reports to every block.
    """

    def __init__(self, w: KernelWriter, stages: int, reading_warps: int) -> None:
        self.w = w
        self.stages = stages
        self.arrivals = reading_warps * w.cluster
        self.full = w.shared("full", U64, stages, alignment=8)
        self.empty = w.shared("empty", U64, stages, alignment=8)

    def initialise(self) -> None:
        """For one thread. The whole cluster must meet before anyone uses the ring."""
        for stage in range(self.stages):
            self.w.call(isa.MBARRIER_INIT, element(self.full, stage), 1)
            self.w.call(isa.MBARRIER_INIT, element(self.empty, stage), self.arrivals)
        self.w.call(isa.MBARRIER_PUBLISH)

    def start(self) -> Value:
        """A position variable, at the start."""
        return self.w.variable("position", constant(0, U32))

    def acquire(self, position: Value, expected_bytes: int) -> tuple[Value, ir.Element]:
        """Producer: waits for a free stage. Gives its number, and the barrier that its copies must name."""
        stage = self._await_empty(position)
        self.w.call(isa.MBARRIER_EXPECT, element(self.full, stage), expected_bytes)
        return stage, element(self.full, stage)

    def drain(self, position: Value) -> None:
        """Producer: keeps the block alive until no other block will touch its barriers."""
        if self.w.cluster > 1:
            self.w.comment("Stay until the other blocks have sent their last arrivals here.")
            with self.w.loop("unreleased", position, position + self.stages) as unreleased:
                self._await_empty(unreleased)

    def wait(self, position: Value) -> Value:
        """Consumer: waits for a stage's data, and gives its number."""
        stage = self._stage(position)
        self.w.call(isa.MBARRIER_WAIT, element(self.full, stage), position // self.stages & 1)
        return stage

    def release(self, position: Value, lane: Value) -> None:
        """Consumer: this warp has finished with a stage."""
        barrier = element(self.empty, self._stage(position))
        with self.w.when(lane < self.w.cluster):
            if self.w.cluster > 1:
                self.w.call(isa.MBARRIER_ARRIVE_AT, barrier, lane)
            else:
                self.w.call(isa.MBARRIER_ARRIVE, barrier)

    def _stage(self, position: Value) -> Value:
        return self.w.let("stage", (position % self.stages).cast(I32))

    def _await_empty(self, position: Value) -> Value:
        # On the first lap this names the phase before the first, which counts as complete.
        stage = self._stage(position)
        self.w.call(isa.MBARRIER_WAIT, element(self.empty, stage), position // self.stages & 1 ^ 1)
        return stage
