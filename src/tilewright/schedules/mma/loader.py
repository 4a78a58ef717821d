"""From global memory into the stages: by cp.async where there is one, or else through registers."""

from collections.abc import Iterator, Sequence

from tilewright.compiler.ir.types import I32
from tilewright.compiler.isa import ampere
from tilewright.compiler.writer.kernel import element
from tilewright.compiler.writer.values import Index, Value, constant, select
from tilewright.schedules.mma.stage import Stages
from tilewright.schedules.repack import SPLIT_LINE


class RegisterLoader:
    """The next step is loaded when this one starts, and stored just before its barrier."""

    def __init__(self, operands: Sequence[Stages], tile_k: int) -> None:
        self.w, self.operands, self.tile_k = operands[0].w, operands, tile_k

    def start(self) -> None:
        self.enter_step(-self.tile_k)
        self.complete(0)

    def enter_step(self, k: Index) -> None:
        self._fetched = [each.source(k + self.tile_k).load(each.copy_layout) for each in self.operands]

    def complete(self, stage: Index) -> None:
        for each, tile in zip(self.operands, self._fetched, strict=True):
            for row, column, vector in tile.items():
                self.w.store(each.shared, each.copy_cursor.index(stage, row, column), vector)

    def refill(self, stage: Value, k: Value) -> Iterator[None]:
        return iter(())

    def leave(self) -> None:
        pass


class CpAsyncLoader:
    """Every stage but the one being multiplied is on its way. Past the end of K, copies bring only zeros."""

    def __init__(self, operands: Sequence[Stages], tile_k: int, stages: int, parts: int) -> None:
        self.w, self.operands, self.tile_k, self.stages, self.parts = operands[0].w, operands, tile_k, stages, parts

    def start(self) -> None:
        for stage in range(self.stages):
            list(self._copy(stage, stage * self.tile_k))
        self.w.call(ampere.cp_async_wait(self.stages - 1))

    def enter_step(self, k: Index) -> None:
        pass

    def complete(self, stage: Index) -> None:
        self.w.call(ampere.cp_async_wait(self.stages - 2))

    def refill(self, stage: Value, k: Value) -> Iterator[None]:
        """Writes one copy each time that it is advanced, so that they can go between the products."""
        return self._copy(stage, k + self.stages * self.tile_k)

    def leave(self) -> None:
        self.w.call(ampere.cp_async_wait(0))

    def _copy(self, stage: Index, k: Index) -> Iterator[None]:
        """The parts of a split f32 take turns along K, a line at a time."""
        if self.parts > 1:
            k = k + k // SPLIT_LINE * (SPLIT_LINE * (self.parts - 1))
        return copy_step(self.operands, stage, k)


def copy_step(operands: Sequence[Stages], stage: Index, k: Index) -> Iterator[None]:
    """Starts to fill a stage by cp.async, as one group. It writes one copy each time that it is advanced."""
    w = operands[0].w
    for each in operands:
        source = each.source(k)
        for row, column in each.copy_layout.offsets:
            inside = source.mask(row, column, each.vector)
            assert inside is not None
            target = element(each.shared, each.copy_cursor.index(stage, row, column))
            size = select(inside, constant(ampere.CP_ASYNC_BYTES, I32), 0)
            w.call(ampere.CP_ASYNC, target, element(source.buffer, source.index(row, column)), size)
            yield
    w.call(ampere.CP_ASYNC_COMMIT)
