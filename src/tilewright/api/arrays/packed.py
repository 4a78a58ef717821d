"""tw.Packed: a constant matrix, quantised or only laid out for its device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.array import Array, capturing_stream
from tilewright.api.arrays.packed_views import DenseView, PackedView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir.types import F32, U32
from tilewright.gemm.formats import element_type
from tilewright.gemm.quantised.format import E8M0, Quantisation
from tilewright.lazy import LazyModule
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.machine import require_host_memory
from tilewright.runtimes.registry import get_device

if TYPE_CHECKING:
    from tilewright.gemm.quantised import checkpoints, codes, gguf, layout, plain
    from tilewright.gemm.quantised.codes import Codes
else:
    checkpoints, codes, gguf, layout, plain = (
        LazyModule(f"tilewright.gemm.quantised.{name}") for name in ("checkpoints", "codes", "gguf", "layout", "plain")
    )

_PICKLE_VERSION = 2
"""Version 1 had only quantised weights."""


class Packed:
    """A constant [..., N, K] matrix, laid out for one device. If it is quantised, its groups run along K.

    `tw.pack`, `tw.quantize`, `tw.load_weights` and the `from_` methods make one. Multiply by it as `tw.matmul(x, w.T)`.
    """

    __array_ufunc__ = None  # So that `ndarray @ Packed` comes here.

    def __init__(self, memory: PackedView, format: str) -> None:
        if not isinstance(memory, PackedView):
            raise TypeError("tw.Packed is not called; make one with tw.quantize, tw.pack or tw.load_weights")
        self._memory, self._format = replace(memory, stream=DEFAULT_STREAM), format
        quantisation = memory.quantisation if isinstance(memory, QuantisedView) else None
        self._order = quantisation and quantisation.permutation
        encoding = _Interned.of(quantisation.in_any_order if quantisation else memory.encoding, memory.place)
        self._layout: tuple[Hashable, ...] = (memory.shape, memory.strides, encoding)

    @staticmethod
    def from_gguf(data: Any, type: Any, *, device: Any = None) -> Packed:
        """From a `gguf.ReaderTensor`'s `.data`, and its `.tensor_type` or that type's name, such as "Q4_K"."""
        name = str(getattr(type, "name", type)).upper()
        return Packed._of(gguf.from_gguf(**_on_host(data=data), name=name), name, _home(data, "data", device))

    @staticmethod
    def from_gptq(
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        bits: int = 4,
        version: int = 1,
        *,
        device: Any = None,
    ) -> Packed:
        """From a GPTQ layer's tensors. `version` is 2 if its `checkpoint_format` is "gptq_v2"."""
        tensors = _on_host(qweight=qweight, qzeros=qzeros, scales=scales, g_idx=g_idx)
        matrix = checkpoints.from_gptq(**tensors, bits=bits, version=version)
        return Packed._of(matrix, "gptq", _home(qweight, "qweight", device))

    @staticmethod
    def from_awq(qweight: Any, qzeros: Any, scales: Any, *, device: Any = None) -> Packed:
        """From the tensors of a 4-bit AWQ layer, in its usual GEMM version."""
        matrix = checkpoints.from_awq(**_on_host(qweight=qweight, qzeros=qzeros, scales=scales))
        return Packed._of(matrix, "awq", _home(qweight, "qweight", device))

    @staticmethod
    def from_codes(
        codes: Any, scales: Any, zeros: Any = None, *, format: str, group: Any, device: Any = None
    ) -> Packed:
        """From [..., N, K] codes, with a scale for each group. `format` and `group` are as in `tw.quantize`.

        Codes are signed values for "int8" and "int4", e4m3 values or their bytes for "fp8", and otherwise 0 to 15.
        "uint4" needs `zeros`, in the shape of `scales`.
        """
        matrix = plain.from_codes(**_on_host(codes=codes, scales=scales, zeros=zeros), format=format, group=group)
        return Packed._of(matrix, format, _home(codes, "codes", device))

    @staticmethod
    def _of(matrix: Codes, format: str, device: Any = None) -> Packed:
        quantisation, shape = matrix.quantisation, matrix.codes.shape
        words = Strided.empty((layout.word_count(quantisation, shape),), U32, get_device("cpu"), DEFAULT_STREAM)
        layout.pack(matrix, words.to_host())
        packed = Packed(QuantisedView.of(words, quantisation, shape), format)
        return packed if device is None else packed._on(get_device(device))

    def _on(self, device: Device) -> Packed:
        if device is self._memory.device or (device.is_host and self._memory.place is None):
            return self
        return Packed(self._view().copy_to(device, capturing_stream(device)), self._format)

    def _view(self) -> PackedView:
        stream = capturing_stream(self._memory.place)
        return replace(self._memory, stream=stream) if stream else self._memory

    @property
    def shape(self) -> tuple[int, ...]:
        return self._memory.shape

    @property
    def format(self) -> str:
        """Such as "int4" or "Q4_K". From `tw.pack` it is the type's name, such as "bf16"."""
        return self._format

    @property
    def nbytes(self) -> int:
        """What it takes on its device, with its scales."""
        return self._memory.span[1]

    @property
    def device(self) -> str:
        """Its device's name, as `device=` takes it."""
        return self._memory.device.name

    @cached_property
    def T(self) -> Packed:  # noqa: N802
        """A view with the last two axes swapped."""
        return Packed(self._memory.transposed, self._format)

    def dequantize(self) -> NDArray[Any]:
        """Its values, on the host, in f32. Only a type that f32 cannot hold, such as f64 or i32, stays as it is."""
        view = self._view()
        if isinstance(view, QuantisedView):
            return view.to_host()
        dtype = max(view.dtype, F32, key=lambda each: each.size)
        require_host_memory(dtype.size * prod(view.shape), "the unpacked matrix")
        return view.to_host().astype(dtype.numpy)

    def __matmul__(self, other: Any) -> Any:
        return Array._matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return Array._matmul(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError("a tw.Packed is no array; call .dequantize() for its values")

    def __copy__(self) -> Self:
        """Being constant, it is its own copy."""
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Callable[..., Packed], tuple[Any, ...]]:
        view = self._view()
        state = {"format": self._format, "shape": view.stored_shape, "is_transposed": view.is_transposed}
        if isinstance(view, QuantisedView):
            state |= {"quantisation": view.quantisation.record(), "words": view.words.to_host()}
        else:  # Plain rows of unsigned integers, which any device and any NumPy can take.
            values = np.ascontiguousarray((view.transposed if view.is_transposed else view).to_host())
            state |= {"dtype": view.dtype.name, "bits": values.view(f"u{view.dtype.size}")}
        return restore, (_PICKLE_VERSION, state)

    def __repr__(self) -> str:
        return f"tilewright.Packed(shape={self.shape}, format={self.format!r}, device={self.device!r})"


def _view_of(array: Any, argument: str) -> Strided:
    from tilewright.api.arrays.lookup import view_of  # It imports this module.

    if isinstance(array, Packed):
        raise TypeError(f"{argument} must be an array, but is a tw.Packed already")
    return view_of(array.detach() if hasattr(array, "detach") else array, argument)


def _on_host(**arrays: Any) -> dict[str, Any]:
    """An importer's tensors, of any library and device, as NumPy arrays. Only `zeros` and `g_idx` may be None."""

    def values(array: Any, argument: str) -> NDArray[Any] | None:
        if array is None and argument in ("zeros", "g_idx"):
            return None
        library, _, dtype = str(getattr(array, "dtype", "")).rpartition(".")
        if dtype == E8M0.numpy_name:  # No product takes this type, so no kind of array reads it.
            return _view_of(array.view(sys.modules[library or "numpy"].uint8), argument).to_host().view(E8M0.numpy)
        return _view_of(array, argument).to_host()

    return {argument: values(array, argument) for argument, array in arrays.items()}


def _home(codes: Any, argument: str, device: Any) -> Any:
    """An imported matrix goes where its codes were, unless the caller says otherwise."""
    return _view_of(codes, argument).place if device is None else device


class _Interned:
    """Stands for a format on a device in the cache's keys, where hashing the two would be a tenth of a call."""

    _known: ClassVar[dict[Hashable, _Interned]] = {}

    @classmethod
    def of(cls, *key: Hashable) -> _Interned:
        return cls._known.setdefault(key, cls())


def restore(version: int, state: dict[str, Any]) -> Packed:
    """Pickles name this function, so it must stay here. They open on the host."""
    if version > _PICKLE_VERSION:
        raise ValueError(f"this tw.Packed was saved in format {version}, by a later release; upgrade Tilewright")
    view = _quantised_from(state) if "quantisation" in state else _dense_from(state)
    packed = Packed(view, state["format"])
    return packed.T if state["is_transposed"] else packed


def _quantised_from(state: dict[str, Any]) -> PackedView:
    quantisation, shape, words = Quantisation.from_record(state["quantisation"]), state["shape"], state["words"]
    require_words(quantisation, shape, words)
    memory = Strided.from_numpy(words, "words").copy_to(get_device("cpu"), DEFAULT_STREAM)
    return QuantisedView.of(memory, quantisation, shape)


def _dense_from(state: dict[str, Any]) -> PackedView:
    bits, dtype = Strided.from_numpy(state["bits"], "bits"), element_type(state["dtype"], "dtype")
    if (bits.shape, bits.dtype.size) != (state["shape"], dtype.size):
        raise ValueError(f"a tw.Packed of {state['shape']} {dtype} is damaged: it has {bits.shape} {bits.dtype}")
    return DenseView.of(replace(bits, dtype=dtype), in_panels=True)


def require_words(quantisation: Quantisation, shape: tuple[int, ...], words: NDArray[np.uint32]) -> None:
    """For words from a file. Kernels would read past the end of too few, or of a wrong order of columns."""
    if words.shape != (count := layout.word_count(quantisation, shape),):
        raise ValueError(f"a tw.Packed of shape {shape} takes {count:,} words, but has {words.size:,}")
    if quantisation.permutation and codes.digest(words[: shape[-1]].astype(np.int32)) != quantisation.permutation:
        raise ValueError("the order of this tw.Packed's columns is damaged")
