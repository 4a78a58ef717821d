"""How to read, and how to make, each library's arrays. PyTorch's are in `torch_kind`."""

import ctypes
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, TypeAlias, cast

import numpy as np

from tilewright.api.arrays.array import Array, capturing_stream
from tilewright.api.arrays.dlpack import from_dlpack
from tilewright.api.arrays.strided import Strided, require_aligned
from tilewright.compiler.ir.types import DType
from tilewright.gemm.formats import element_type
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.registry import get_device

Probe: TypeAlias = tuple[tuple[Any, ...], tuple[int, ...]]
"""A hashable description of some arrays' layouts, and their addresses."""
Recogniser: TypeAlias = Callable[[tuple[Any, ...]], tuple[int, ...] | None]
"""Gives the arrays' addresses if they have the layouts that it was made for."""
Allocator: TypeAlias = Callable[[], tuple[Any, int]]
"""Makes a dense array, and gives it with its address."""


class Kind(ABC):
    recognises = False
    """Whether it has a `recogniser`."""

    @abstractmethod
    def view(self, array: Any, argument: str) -> Strided: ...

    @abstractmethod
    def allocator(self, shape: tuple[int, ...], dtype: DType, place: Device | None) -> Allocator: ...

    def view_to_write(self, array: Any) -> Strided:
        return self.view(array, "out")

    def probe(self, arrays: Sequence[Any]) -> Probe | None:
        """Runs on every call, so it does the least that tells layouts apart. None if an array needs more."""
        return None

    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        """For a library that can tell, faster than `probe`, that as many arrays have these same layouts."""
        return lambda _: None

    def stream_reader(self, place: Device | None) -> Callable[[], int]:
        """A function that gives the caller's current stream."""
        return lambda: DEFAULT_STREAM

    def keeps_memory_for(self, capture: int, place: Device) -> bool:
        """Whether what it allocates during this capture stays reserved for the graph, even once it is freed."""
        return False

    def check_results(self, like: Any, stated: Sequence[DType]) -> None:  # noqa: B027
        """Refuses new results that it could not hand back. `stated` are their types, if the caller chose those."""

    def written(self, arrays: Sequence[Any]) -> None:  # noqa: B027
        """Told of the caller's own arrays after a product was stored in them."""

    def present(self, result: Any, like: Any) -> Any:
        """What the caller gets, for an array from `allocator` when `a` was `like`."""
        return result


_AFTER_HEADER, _WORD_BYTES = (
    ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t)),
    ctypes.sizeof(ctypes.c_size_t),
)
"""Indexed by an object's address in words, it gives the word that follows that object's header."""
_IS_CPYTHON = sys.implementation.name == "cpython"


def _numpy_address(array: Any) -> int:
    """`array.ctypes.data` takes 2 µs. NumPy's ABI puts the pointer right after the object's header."""
    return _AFTER_HEADER[id(array) // _WORD_BYTES] if _IS_CPYTHON else array.ctypes.data  # type: ignore[no-any-return]


@lru_cache(256)
def _is_only_an_array(array_type: type) -> bool:
    """As `numpy.memmap` is: a subclass with no mask, whose layout reads as that of its memory."""
    if not issubclass(array_type, np.ndarray) or (
        "numpy.ma" in sys.modules and issubclass(array_type, np.ma.MaskedArray)
    ):
        return False
    layout = ("shape", "strides", "dtype", "flags", "__getattribute__")
    return all(getattr(array_type, name) is getattr(np.ndarray, name) for name in layout)


class NumpyKind(Kind):
    """NumPy's arrays, and whatever else `numpy.asarray` takes."""

    def view(self, array: Any, argument: str) -> Strided:
        if "numpy.ma" in sys.modules and np.ma.is_masked(array):
            raise TypeError(f"{argument}: its mask would be ignored; pass array.filled(0), or the value that you mean")
        try:
            array = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{argument}: {error}") from None
        return Strided.from_numpy(array, argument)

    def view_to_write(self, array: Any) -> Strided:
        """Of a copy, if the array's bytes are swapped or oddly spaced: the caller must then copy back."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"out must be an array that can be written, but is a {type(array).__name__}")
        return replace(self.view(array, "out"), writable=array.flags.writeable)

    def allocator(self, shape: tuple[int, ...], dtype: DType, place: Device | None) -> Allocator:
        empty = partial(np.empty, shape, dtype.numpy)

        def allocate() -> tuple[Any, int]:
            array = empty()
            return array, _numpy_address(array)

        return allocate

    def probe(self, arrays: Sequence[Any]) -> Probe | None:
        layouts: tuple[Any, ...] = ()
        addresses: tuple[int, ...] = ()
        for array in arrays:
            if type(array) is not np.ndarray and not _is_only_an_array(type(array)):  # type: ignore[arg-type]
                return None
            layouts += (array.shape, array.strides, array.dtype, array.flags.writeable)
            addresses += (_numpy_address(array),)
        return layouts, addresses

    def present(self, result: Any, like: Any) -> Any:
        return result if result.ndim else result[()]


class ArrayKind(Kind):
    def view(self, array: Any, argument: str) -> Strided:
        memory: Strided = array._view()
        return memory

    def allocator(self, shape: tuple[int, ...], dtype: DType, place: Device | None) -> Allocator:
        device = place or get_device("cpu")

        def allocate() -> tuple[Any, int]:
            memory = Strided.empty(shape, dtype, device, capturing_stream(place))
            return Array(memory), memory.address

        return allocate

    def probe(self, arrays: Sequence[Any]) -> Probe | None:
        layouts: tuple[Any, ...] = ()
        for array in arrays:
            if type(array) is not Array:
                return None
            view = array._memory
            layouts += (view.shape, view.strides, view.dtype, view.place, view.writable)
        return layouts, tuple([array._memory.address for array in arrays])

    def stream_reader(self, place: Device | None) -> Callable[[], int]:
        return partial(capturing_stream, place)


class PackedKind(ArrayKind):
    """Where it is the only operand on a device, or the other is packed too, results are `tw.Array`s."""

    def view_to_write(self, array: Any) -> Strided:
        raise TypeError("out: a tw.Packed is constant")

    def present(self, result: Any, like: Any) -> Any:
        return result if result._memory.place else result._memory.to_host()


class DlpackKind(ArrayKind):
    """Any other DLPack producer, such as JAX. The result goes back through its `from_dlpack`, if it has one."""

    def view(self, array: Any, argument: str) -> Strided:
        if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
            raise TypeError(
                f"{argument}: JAX cannot trace this kernel, as in jax.jit; call it through jax.pure_callback"
            )
        return from_dlpack(array, argument)

    def view_to_write(self, array: Any) -> Strided:
        if type(array).__module__.startswith("jax"):  # Its capsules do not say so.
            raise TypeError(f"out: a {type(array).__name__} is immutable")
        return self.view(array, "out")

    def check_results(self, like: Any, stated: Sequence[DType]) -> None:
        if capturing_stream(self.view(like, "a").place):
            raise ValueError(f"a CUDA graph cannot capture a new {type(like).__name__} as its result; pass out=")
        if _lacks_64_bits(like) and (wide := [dtype for dtype in stated if dtype.size == 8]):
            raise TypeError(f"out_dtype: JAX would narrow {wide[0]}, unless jax_enable_x64 is set")

    def present(self, result: Any, like: Any) -> Any:
        if _lacks_64_bits(like) and result.dtype.name in ("int64", "uint64"):
            values = result.numpy()
            if (values.astype(f"{result.dtype.kind}4") != values).any():
                raise TypeError(f"the result needs {result.dtype}, which JAX would narrow unless jax_enable_x64 is set")
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(result)
        return result if result._memory.place else result._memory.to_host()


def _lacks_64_bits(like: Any) -> bool:
    return type(like).__module__.startswith("jax") and not sys.modules["jax"].config.jax_enable_x64


class CupyKind(Kind):
    def view(self, array: Any, argument: str) -> Strided:
        dtype, place = element_type(array.dtype, argument), get_device(f"cuda:{array.device.id}")
        require_aligned(dtype, argument, array.data.ptr, *array.strides)
        strides = tuple(stride // dtype.size for stride in array.strides)
        return Strided(place, array.data.ptr, array.shape, strides, dtype, array, True, self.stream_reader(place)())

    def allocator(self, shape: tuple[int, ...], dtype: DType, place: Device | None) -> Allocator:
        cupy, index = sys.modules["cupy"], cast(Device, place).index

        def allocate() -> tuple[Any, int]:
            with cupy.cuda.Device(index):
                array = cupy.empty(shape, dtype.numpy)
            return array, array.data.ptr

        return allocate

    def probe(self, arrays: Sequence[Any]) -> Probe | None:
        layouts: tuple[Any, ...] = ()
        ndarray = sys.modules["cupy"].ndarray
        for array in arrays:
            if type(array) is not ndarray or array.data.ptr % array.itemsize:
                return None
            layouts += (array.shape, array.strides, array.dtype, array.data.device_id)
        return layouts, tuple(array.data.ptr for array in arrays)

    def stream_reader(self, place: Device | None) -> Callable[[], int]:
        current, index = sys.modules["cupy"].cuda.get_current_stream, cast(Device, place).index
        return lambda: int(current(index).ptr)


class PyopenclKind(ArrayKind):
    """`pyopencl.array.Array`, on its own queue."""

    def view(self, array: Any, argument: str) -> Strided:
        if array.queue is None:
            raise ValueError(f"{argument}: this PyOpenCL array has no queue; pass array.with_queue(queue)")
        dtype, device = element_type(array.dtype, argument), get_device(array.queue)
        if not array.size:
            return Strided.empty(array.shape, dtype, device, DEFAULT_STREAM)
        if array.events:  # They may be another queue's, which must be flushed for a wait on them to end.
            for queue in {event.command_queue for event in array.events} - {None}:
                queue.flush()
            sys.modules["pyopencl"].enqueue_barrier(array.queue, array.events)
        return Strided.from_buffer(array.base_data, array.shape, dtype, device, array.offset, array.strides)

    def written(self, arrays: Sequence[Any]) -> None:
        """PyOpenCL waits for an array's events when it uses it on another queue."""
        for array in arrays:
            array.add_event(sys.modules["pyopencl"].enqueue_marker(array.queue))
            array.queue.flush()

    def present(self, result: Any, like: Any) -> Any:
        array = type(like)(like.queue, result.shape, result.dtype, data=result.buffer)
        self.written((array,))
        return array
