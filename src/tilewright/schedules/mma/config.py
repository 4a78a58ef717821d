"""The choices that shape a matrix-core kernel."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tiling:
    instruction: str
    tile_m: int
    tile_n: int
    """Of each product, if there are two."""
    tile_k: int
    warps_m: int
    warps_n: int
    stages: int
    """Steps of K in shared memory at one time. Without asynchronous copies, two is all that helps."""

    @property
    def warps(self) -> int:
        return self.warps_m * self.warps_n
