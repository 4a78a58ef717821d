"""PyTorch's tensors, read directly: going through DLPack would cost more than a launch."""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.api.arrays.kinds import Allocator, Kind, Probe, Recogniser
from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir.types import DType
from tilewright.compiler.layout import dense_strides, span
from tilewright.errors import FreedStorageError, UnavailableError
from tilewright.gemm.formats import element_type
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.cpu.threads import CALLER
from tilewright.runtimes.registry import get_device

_Function = TypeVar("_Function", bound=Callable[..., Any])

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_KEYS = torch._C.DispatchKey
_FUNCTIONALIZE = torch._C.DispatchKeySet(_KEYS.Functionalize)
_TRACING_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
"""The dispatch modes of make_fx and torch.export: proxy, fake and functional."""
_CANNOT_TRACE = "PyTorch cannot trace this kernel; call tilewright.torch.matmul or tilewright.torch.linear"
_guards = torch._C._dynamo.guards
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_inference = torch.Tensor.is_inference
_is_below_autograd = partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _KEYS.AutogradFunctionality)


def has_tangent(tensor: Any) -> bool:
    """Whether it carries a derivative forwards, which `requires_grad` does not show."""
    # Below autograd, the tangent has been dealt with, and asking for it is an error.
    if forward_ad._current_level < 0 or _is_below_autograd():
        return False
    return forward_ad.unpack_dual(tensor).tangent is not None


def never_compiled(function: _Function) -> _Function:
    """After a graph break, torch.compile would try to compile it and all that it calls, with warnings.

    `torch.compiler.disable` would take a second to import, and add to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def _is_traced() -> bool:
    """Whether PyTorch is recording operators, or only pretending to run them. A launch is not one of them."""
    if is_dynamo_compiling():
        torch._dynamo.graph_break(msg=_CANNOT_TRACE)
    if _is_jit_tracing():
        return True
    if _dispatch_modes() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return not torch._C._dispatch_tls_is_dispatch_key_excluded(_KEYS.Python)
    # Tracing ahead of autograd has a stack of its own, and always comes with a function mode.
    return bool(_has_function_mode() and torch._C._dispatch_tls_is_dispatch_key_included(_KEYS.PreDispatch))


def _plain_clone(tensor: Any) -> Any:
    """A mode or a transform could give the clone another type, or no memory."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._ExcludeDispatchKeyGuard(_FUNCTIONALIZE),
    ):
        return tensor.clone()


@lru_cache(4096)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> tuple[int, int]:
    """The bytes of one element, and those from the first to the end of the last."""
    return dtype.itemsize, span(shape, strides, dtype.itemsize)[1]


def extents_of(tensors: Sequence[Any]) -> list[tuple[int, int]]:
    return [_extent(x.shape, x.stride(), x.dtype) for x in tensors]


def guard_for(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """One of torch.compile's, which compares type, device, shape, strides and flags in one native call.

    It compares dispatch keys too, and those show every tracer that is not a dispatch mode. On a nested tensor, it
    aborts the process.
    """
    try:
        check: Callable[..., bool]
        check = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):  # They are private, so another version may lack them.
        return None
    return check


def addresses_of(tensors: Sequence[Any], extents: list[tuple[int, int]]) -> tuple[int, ...] | None:
    """None if one does not fit its storage, which can be resized under it at any time."""
    addresses: tuple[int, ...] = ()
    for tensor in tensors:
        itemsize, reach = extents[len(addresses)]  # zip would cost a twentieth of a call.
        storage, offset = tensor.untyped_storage(), tensor.storage_offset() * itemsize
        if offset + reach > len(storage) or (not (base := storage.data_ptr()) and reach):
            return None
        addresses += (base + offset,)
    return addresses


def _require_memory(tensor: Any, argument: str) -> None:
    try:
        storage = tensor.untyped_storage()
        is_real = storage.device.type != "meta" and (storage.data_ptr() or not storage.nbytes())
    except RuntimeError:
        is_real = False
    if not is_real:
        raise TypeError(
            f"{argument}: this {type(tensor).__name__} has no memory of its own; pass a plain tensor, "
            "or call tilewright.torch.matmul or tilewright.torch.linear, which work under torch.func"
        )
    require_fit(tensor, argument)


def require_fit(tensor: Any, argument: str) -> None:
    """For a dense tensor that has a storage."""
    itemsize, reach = _extent(tensor.shape, tensor.stride(), tensor.dtype)
    if reach and tensor.storage_offset() * itemsize + reach > (size := tensor.untyped_storage().nbytes()):
        raise FreedStorageError(
            f"{argument}: this tensor has no memory for some of its elements, "
            f"as its storage was resized to {size:,} bytes"
        )


@cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy_name)


@never_compiled
def _allocate(gpu: int | None, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> tuple[Any, int]:
    """As torch.compile's own code does. That saves the dispatcher's detour, on which a mode could change the tensor."""
    if gpu is None:
        tensor = _guards._empty_strided_cpu(shape, strides, dtype)
    elif gpu == torch._C._cuda_getDevice():
        tensor = _guards._empty_strided_cuda(shape, strides, dtype)
    else:
        with torch.cuda.device(gpu):
            return _allocate(gpu, shape, strides, dtype)
    return tensor, tensor.data_ptr()


@lru_cache(16)
def _has_private_pool(capture: int, place: Device) -> bool:
    """PyTorch allocates from one during its own captures, but knows nothing of another library's."""
    _tensor, address = _allocate(place.index, (1,), (1,), torch.uint8)
    segments = (each for each in torch.cuda.memory_snapshot() if 0 <= address - each["address"] < each["total_size"])
    return any(any(each["segment_pool_id"]) for each in segments)


def _host_stream() -> int:
    """The host has no streams. But every launch asks, so here the pool learns which threads have OpenMP teams."""
    CALLER.uses_pytorch = True
    return DEFAULT_STREAM


class TorchKind(Kind):
    @property
    def recognises(self) -> bool:  # type: ignore[override]
        if is_dynamo_compiling():  # Every call asks this first. Dynamo must stop before it meets the cache.
            torch._dynamo.graph_break(msg=_CANNOT_TRACE)
        return True

    @never_compiled
    def view(self, array: Any, argument: str) -> Strided:
        if _is_traced() or isinstance(array, torch.fx.Proxy):
            raise TypeError(f"{argument}: {_CANNOT_TRACE}")
        if array.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{argument}: this tensor requires gradients, which only tilewright.torch.matmul and "
                "tilewright.torch.linear record, and for quantised weights accelerate(model, weights=...); "
                "call those, pass tensor.detach(), or use torch.no_grad()"
            )
        if has_tangent(array):
            raise TypeError(
                f"{argument}: this tensor has a tangent for forward-mode gradients, which only "
                "tilewright.torch.matmul and tilewright.torch.linear carry on; call those, or pass tensor.detach()"
            )
        if array.device.type not in ("cpu", "cuda") or (array.is_cuda and torch.version.hip):
            raise UnavailableError(f"{argument}: there is no runtime for tensors on {array.device}; move it to the CPU")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"{argument}: sparse and nested tensors are not supported; pass a dense one")
        dtype = element_type(array.dtype, argument)
        # Autograd makes zero tensors, with no memory, for gradients that it knows to be zero.
        if not array._is_zerotensor():
            _require_memory(array, argument)
        if array._is_zerotensor() or array.is_neg():
            array = _plain_clone(array)
        place = get_device(array.device) if array.is_cuda else None
        stream = self.stream_reader(place)()
        return Strided(place, array.data_ptr(), tuple(array.shape), array.stride(), dtype, array, True, stream)

    def view_to_write(self, array: Any) -> Strided:
        view = self.view(array, "out")
        if array.is_neg():
            raise TypeError("out: this tensor is a lazily negated view; pass a plain one")
        if array.is_inference() and not torch.is_inference_mode_enabled():
            raise TypeError("out: an inference tensor can be written only under torch.inference_mode(); pass a clone")
        return view

    @never_compiled
    def allocator(self, shape: tuple[int, ...], dtype: DType, place: Device | None) -> Allocator:
        gpu = place.index if place else None
        return partial(_allocate, gpu, tuple(shape), dense_strides(shape), torch_dtype(dtype))

    def keeps_memory_for(self, capture: int, place: Device) -> bool:
        return _has_private_pool(capture, place)

    @never_compiled
    def probe(self, arrays: Sequence[Any]) -> Probe | None:
        if _is_traced() or forward_ad._current_level >= 0:  # A layout does not show a tangent: `view` must look.
            return None
        layouts: tuple[Any, ...] = ()
        extents, may_write_any = [], torch.is_inference_mode_enabled()
        try:
            for x in arrays:
                if type(x) not in PLAIN_TYPES or x.is_neg() or (x.requires_grad and torch.is_grad_enabled()):
                    return None
                shape, strides, dtype = x.shape, x.stride(), x.dtype
                # No call is learnt whose `out` is read-only, so none is found for one.
                layouts += (shape, strides, dtype, x.device, may_write_any or not x.is_inference())
                extents.append((dtype.itemsize, x.nbytes) if x.is_contiguous() else _extent(shape, strides, dtype))
            addresses = addresses_of(arrays, extents)
        except RuntimeError:  # It has no strides or no storage, and `view` will say so.
            return None
        return None if addresses is None else (layouts, addresses)

    @never_compiled
    def recogniser(self, arrays: Sequence[Any]) -> Recogniser:
        if (matches := guard_for(arrays)) is None:
            return super().recogniser(arrays)
        extents, tracked = extents_of(arrays), any(array.requires_grad for array in arrays)
        # Dispatch keys show an inference tensor only where these tensors have autograd's.
        may_be_inference = _is_below_autograd() or any(array.is_inference() for array in arrays)

        @never_compiled
        def recognise(arrays: tuple[Any, ...]) -> tuple[int, ...] | None:
            if is_dynamo_compiling() or _dispatch_modes() or forward_ad._current_level >= 0:
                return None
            for x in arrays:
                if type(x) not in PLAIN_TYPES or x.is_nested:
                    return None
            if not matches(*arrays) or (tracked and torch.is_grad_enabled()):
                return None
            if may_be_inference and not torch.is_inference_mode_enabled() and any(map(_is_inference, arrays)):
                return None
            return addresses_of(arrays, extents)

        return recognise

    def stream_reader(self, place: Device | None) -> Callable[[], int]:
        if place is None:
            return _host_stream
        return partial(torch._C._cuda_getCurrentRawStream, place.index)

    # Autograd then refuses to use an old value that it had saved.
    written = staticmethod(torch._C._increment_version)
