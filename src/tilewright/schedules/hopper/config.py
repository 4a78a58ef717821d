"""The choices that shape a Hopper kernel, and what follows from them."""

from dataclasses import dataclass

CHUNK = 64
"""The columns that are finished and stored at a time: one swizzled row of 16-bit results."""
SQUARE = 16
"""The side of what one stmatrix stores."""
WARP_ROWS = 16
WARP = 32
WARPS = 4
"""In a warpgroup."""


@dataclass(frozen=True)
class Tiling:
    tile_m: int
    tile_n: int
    """The columns of sums. A gated product splits them between its two products."""
    consumers: int = 2
    pingpong: bool = False
    """Consumers take whole tiles in turn, so one's epilogue hides behind the other's main loop.
    Otherwise they share each tile by rows."""
    cluster_m: int = 1
    cluster_n: int = 1
    """Blocks in a cluster lie side by side. Each loads a share of the operand that they have in common."""
    cluster_k: int = 1
    """Or they share one tile: each takes a stretch of K, and they add up their sums in shared memory."""
    deferred: bool = False
    """Rounded results wait in registers, and leave during the next tile's first steps."""
    residents: int = 1
    """How many blocks a multiprocessor should have room for. The second may be the next launch's."""
    store_slots: int = 2
    """How many chunks each warp can have on their way out."""

    @property
    def neighbours(self) -> int:
        """How many blocks feed each other's rings."""
        return self.cluster_m * self.cluster_n

    @property
    def cluster(self) -> int:
        return self.neighbours * self.cluster_k

    @property
    def sharers(self) -> int:
        """How many consumers work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.tile_m // self.sharers

    @property
    def sum_registers(self) -> int:
        return self.consumer_rows * self.tile_n // (WARPS * WARP)

    def stage_extents(self, all_as: int) -> tuple[int, int]:
        """A stage's rows of A, and its columns of B, which are one wgmma's. Two As lie one above the other."""
        return self.tile_m * all_as, self.tile_n // all_as

    @property
    def launch_registers(self) -> int:
        """What each thread has until the roles share them out."""
        return min(255, 65536 // (WARPS * WARP * (1 + self.consumers)) // 8 * 8)

    @property
    def registers(self) -> tuple[int, int]:
        """The budgets of a producer thread and a consumer thread."""
        if self.consumers == 3:
            return 32, 160
        return (24, 240) if self.sum_registers > 128 else (40, 232)
