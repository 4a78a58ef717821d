"""What a schedule may know of a device: plain data, so kernels can be made with no device present."""

from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from tilewright.compiler.ir.types import BF16, F16, I32, I64, DType

DeviceClass: TypeAlias = Literal["discrete", "integrated", "mobile", "cpu"]
IntegerDot: TypeAlias = Literal["", "pmaddwd", "vnni", "sdot"]
Extension: TypeAlias = Literal["avx512bf16", "amx-bf16", "amx-int8", "i8mm", "bf16"]
"""A processor's matrix instructions, by LLVM's names. The last two are Arm's."""
AMX: frozenset[Extension] = frozenset(("amx-bf16", "amx-int8"))
SECTOR_BYTES = 32
"""The least that a GPU moves between its caches."""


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
    integer_dot: IntegerDot = ""
    """Its best way to multiply 8-bit integers, if it has one besides widening them to 32 bits."""
    extensions: frozenset[Extension] = frozenset()
    has_slow_vdpbf16ps: bool = False
    """On Intel's cores it takes longer than the two multiply-adds that it replaces."""

    has_f64: ClassVar[bool] = True
    has_i64: ClassVar[bool] = True
    has_pdl: ClassVar[bool] = False
    offset_type: ClassVar[DType] = I64
    fast_functions: ClassVar[bool] = False
    reassociates: ClassVar[bool] = False
    flushes_subnormals: ClassVar[bool] = False
    masks_lanes: ClassVar[bool] = True
    """Vector accesses need no alignment, and take a mask for each lane."""

    @property
    def flushes_bf16(self) -> bool:
        """Whether it has instructions for bf16, which all take subnormal inputs and sums as zero."""
        return any(each.endswith("bf16") for each in self.extensions)


@dataclass(frozen=True, kw_only=True)
class GpuTarget:
    """A device of any GPU interface. The defaults are the least that WebGPU promises."""

    name: str
    api: Literal["cuda", "hip", "opencl", "webgpu"]
    device_class: DeviceClass = "discrete"
    num_sms: int = 16
    memory_bandwidth: float = 4e11
    """In bytes a second, by the data sheet."""
    shared_bytes: int = 16 << 10
    """The most that one block may use."""
    max_threads: int = 256
    max_blocks: int = 65535
    max_layers: int = 65535
    max_cluster: int = 1
    max_buffers: int = 8
    reach_bytes: int = 128 << 20
    """How much of a buffer one launch can address."""
    max_k: int = 1 << 30
    """The K whose loops are sure to run to their end."""
    has_fma: bool = True
    has_f16: bool = False
    """Whether it has f16 arithmetic. Storing f16 never needs that."""
    has_f64: bool = False
    lacks_subnormals: bool = False
    """In f32, where OpenCL leaves them optional."""
    native_floats: tuple[DType, ...] = ()
    """As for a CPU. Every GPU can also widen f16."""
    capability: int = 0
    """90 for CUDA's compute capability 9.0."""
    matrix_cores: str = ""
    """The architecture whose matrix instructions it has, if any."""

    masks_lanes: ClassVar[bool] = False

    def __hash__(self) -> int:
        """Of a few fields, since it is in the key of every cache that the cost models consult."""
        return hash((self.name, self.num_sms))

    @property
    def has_cp_async(self) -> bool:
        """Whether it has cp.async, and with that ldmatrix."""
        return self.matrix_cores.startswith("sm_")

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.capability >= 90

    @property
    def warp_lanes(self) -> int:
        return 64 if self.matrix_cores.startswith("gfx9") else 32

    @property
    def has_i64(self) -> bool:
        return self.api != "webgpu"

    @property
    def offset_type(self) -> DType:
        """For strides and offsets. With 32 bits, larger work is cut into pieces."""
        return I64 if self.api in ("cuda", "hip") else I32

    @property
    def fast_functions(self) -> bool:
        return self.api == "cuda"

    @property
    def reassociates(self) -> bool:
        """Whether its compiler may reorder float arithmetic."""
        return self.api == "webgpu"

    @property
    def flushes_subnormals(self) -> bool:
        """Whether its arithmetic may take subnormal numbers as zero."""
        return self.api == "webgpu" or self.lacks_subnormals

    @property
    def stores_whole_vectors(self) -> bool:
        """Whether shared memory that is read as vectors must also be written as vectors."""
        return self.api == "webgpu"


def nvidia_matrix_cores(capability: int) -> str:
    """The latest architecture that is no later than the card."""
    return next((f"sm_{each}" for each in (120, 100, 90, 89, 86, 80) if each <= capability), "")


def amd_matrix_cores(name: str) -> str:
    """From a name such as "gfx942:sramecc+:xnack-". A generation's chips share their instructions."""
    generations = {"gfx90a": "gfx90a", "gfx94": "gfx942", "gfx95": "gfx942", "gfx11": "gfx1100", "gfx120": "gfx1200"}
    return next((architecture for start, architecture in generations.items() if start in name), "")


def cuda_target(capability: int, num_sms: int, shared_bytes: int, memory_bandwidth: float) -> GpuTarget:
    return GpuTarget(
        name="sm_90a" if capability == 90 else f"sm_{capability}",
        api="cuda",
        num_sms=num_sms,
        memory_bandwidth=memory_bandwidth,
        shared_bytes=shared_bytes,
        max_threads=1024,
        max_blocks=2**31 - 1,
        max_cluster=min(8, num_sms) if capability == 90 else 1,
        max_buffers=256,
        reach_bytes=1 << 62,
        has_f16=True,
        has_f64=True,
        native_floats=(F16, BF16) if capability >= 80 else (F16,),
        capability=capability,
        matrix_cores=nvidia_matrix_cores(capability),
    )


def hip_target(architecture: str, num_sms: int) -> GpuTarget:
    return GpuTarget(
        name=architecture,
        api="hip",
        num_sms=num_sms,
        shared_bytes=64 << 10,
        max_threads=1024,
        max_blocks=2**21,  # HIP counts the threads of a launch in 32 bits.
        max_buffers=256,
        reach_bytes=1 << 62,
        has_f64=True,
        native_floats=(F16,),
        matrix_cores=architecture,
    )


Target: TypeAlias = CpuTarget | GpuTarget

H100 = cuda_target(90, num_sms=132, shared_bytes=227 * 1024, memory_bandwidth=3.35e12)
FLAGSHIPS = {
    "sm_80": cuda_target(80, num_sms=108, shared_bytes=163 * 1024, memory_bandwidth=2.04e12),
    "sm_86": cuda_target(86, num_sms=82, shared_bytes=99 * 1024, memory_bandwidth=9.36e11),
    "sm_89": cuda_target(89, num_sms=128, shared_bytes=99 * 1024, memory_bandwidth=1.008e12),
    "sm_90": H100,
    "sm_100": cuda_target(100, num_sms=148, shared_bytes=227 * 1024, memory_bandwidth=8e12),
    "sm_120": cuda_target(120, num_sms=170, shared_bytes=99 * 1024, memory_bandwidth=1.792e12),
    "gfx90a": hip_target("gfx90a", 110),
    "gfx942": hip_target("gfx942", 304),
    "gfx1100": hip_target("gfx1100", 96),
    "gfx1200": hip_target("gfx1200", 32),
}
"""A card of each architecture: A100, RTX 3090, RTX 4090, H100, B200 and RTX 5090; and half an MI250X, MI300X,
RX 7900 XTX and RX 9060 XT."""
