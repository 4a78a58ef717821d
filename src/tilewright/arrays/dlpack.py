"""DLPack in both directions, with no Python callback for a consumer to call at a bad moment.

An imported capsule is kept unconsumed, so its own destructor frees it. An exported one is made by NumPy,
and then given our device and type.
"""

import ctypes
from typing import Any

from tilewright.arrays.strided import Strided
from tilewright.ir.types import BF16, BOOL, DTYPES, E4M3, E5M2, DType
from tilewright.layout import dense_strides
from tilewright.runtimes.base import DEFAULT_STREAM
from tilewright.runtimes.buffers import BufferDevice
from tilewright.runtimes.registry import get_device

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13
_LEGACY_STREAM, _NO_ORDERING = 1, -1
_READ_ONLY = 1
_SPECIAL_CODES = {BF16: 4, BOOL: 6, E4M3: 10, E5M2: 12}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _code(dtype: DType) -> int:
    return _SPECIAL_CODES.get(dtype) or ("int", "uint", "float").index(dtype.kind)


def _open(capsule: Any) -> tuple[_Tensor, int]:
    """A capsule's tensor and flags."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(_pointer_of(capsule, name)), 0
    versioned = _Versioned.from_address(_pointer_of(capsule, b"dltensor_versioned"))
    return versioned.tensor, versioned.flags


def from_dlpack(producer: Any, argument: str) -> Strided:
    device_type, index = producer.__dlpack_device__()
    if device_type not in (_CPU, _CUDA_PINNED, _CUDA, _CUDA_MANAGED):
        raise TypeError(f"{argument}: it is on a device of DLPack type {int(device_type)}, not on the CPU or CUDA")
    place = get_device(f"cuda:{index}") if device_type in (_CUDA, _CUDA_MANAGED) else None
    options = {"stream": _LEGACY_STREAM} if place else {}
    try:
        capsule = producer.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # A producer from before version 1.
        capsule = producer.__dlpack__(**options)
    tensor, flags = _open(capsule)
    found = [each for each in DTYPES if (_code(each), each.bits, 1) == (tensor.code, tensor.bits, tensor.lanes)]
    if not found:
        raise TypeError(f"{argument}: the type {getattr(producer, 'dtype', tensor.code)} is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    return Strided(place, tensor.data + tensor.byte_offset, shape, strides, found[0], capsule, not flags & _READ_ONLY)


def dlpack_device(memory: Strided) -> tuple[int, int]:
    if isinstance(memory.place, BufferDevice):
        raise BufferError(f"arrays on {memory.place.name} have no DLPack form; use .buffer, or .numpy()")
    return (_CPU, 0) if memory.place is None else (_CUDA, memory.place.index)


def to_dlpack(memory: Strided, stream: int | None, max_version: tuple[int, int] | None) -> Any:
    device = dlpack_device(memory)
    if memory.place is not None and stream != _NO_ORDERING:
        memory.place.order(memory.stream, DEFAULT_STREAM if stream in (None, _LEGACY_STREAM) else stream or 0)
    alias = memory.alias()
    capsule = alias.__dlpack__() if max_version is None else alias.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code = _code(memory.dtype)
    tensor.device_type, tensor.device_id = device
    return capsule
