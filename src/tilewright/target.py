"""What a schedule may know of a device: plain data, so kernels can be made with no device present."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tilewright.ir.types import BF16, F16, DType


@dataclass(frozen=True)
class CpuTarget:
    name: str
    vector_bytes: int
    vector_registers: int
    l2_bytes: int
    threads: int
    has_fma: bool = True
    native_floats: tuple[DType, ...] = (F16,)
    """The narrow floats that it converts to and from f32 in one instruction."""

    fast_functions: ClassVar[bool] = False
    masks_lanes: ClassVar[bool] = True
    """Vector accesses need no alignment, and take a mask for each lane."""


@dataclass(frozen=True)
class CudaTarget:
    capability: int
    """90 for compute capability 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most that one block may use."""

    has_fma: ClassVar[bool] = True
    fast_functions: ClassVar[bool] = True
    masks_lanes: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def native_floats(self) -> tuple[DType, ...]:
        return (F16, BF16) if self.capability >= 80 else (F16,)


Target: TypeAlias = CpuTarget | CudaTarget

H100 = CudaTarget(capability=90, multiprocessors=132, shared_bytes=227 * 1024)
