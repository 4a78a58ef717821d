"""Packs a launch's arguments once, so that running it again is a single driver call."""

import ctypes
import struct
from ctypes import c_char_p, c_int, c_void_p
from functools import cache, partial
from typing import Any

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.program import Launch, Program, TensorShape
from tilewright.compiler.sizes import evaluator
from tilewright.runtimes.base import ArgumentWords, BoundedDict, Launcher
from tilewright.runtimes.cuda.driver import LEGACY_STREAM, Context, checked, cu, handle
from tilewright.runtimes.cuda.pdl import may_be_capturing, pdl_pays
from tilewright.runtimes.cuda.tensor_map import SETTINGS, data_type

_MAP_BYTES = 128
_PDL = cu.CUlaunchAttribute()
_PDL.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PDL.value.programmaticStreamSerializationAllowed = 1


class CudaLaunch:
    """The packed block holds the tensor maps, a word for each parameter, and the pointers to both."""

    def __init__(self, launch: Launch, program: Program, function: Any, context: Context) -> None:
        self._launch, self._function, self._context = launch, int(function), context
        parameters = launch.kernel.parameters
        self._arguments = ArgumentWords(launch, program)
        self._maps = [_TensorMap(each, launch, program) for each in parameters if isinstance(each, ir.TensorMap)]
        self._grid = evaluator([launch.blocks, launch.layers, launch.in_order])
        self._words_at = _MAP_BYTES * len(self._maps)
        self._pointers_at = self._words_at + 8 * len(parameters)
        # A kernel's tensor maps are its first parameters.
        self._offsets = [
            *range(0, self._words_at, _MAP_BYTES),
            *range(self._words_at, self._pointers_at, 8)[len(self._maps) :],
        ]
        self._pack_into = struct.Struct(f"{2 * len(parameters)}Q").pack_into
        self._block_type = ctypes.c_char * (self._pointers_at + 8 * len(parameters) + _MAP_BYTES)
        self._configs = BoundedDict[Any](256)

    def bind(self, words: tuple[int, ...], stream: int, size: int = 0) -> Launcher:
        block = self._block_type()
        skip = -ctypes.addressof(block) % _MAP_BYTES
        start = ctypes.addressof(block) + skip
        context = self._context
        addresses = [start + offset for offset in self._offsets]
        self._pack_into(block, skip + self._words_at, *self._arguments.filled(words, size), *addresses)
        for tensor_map, address in zip(self._maps, addresses, strict=False):
            if tensor_map.encode(address, words, size):  # This thread may have no context.
                with context.current():
                    checked((cu.CUresult(tensor_map.encode(address, words, size)),))
        blocks, layers, in_order = self._grid(size)
        launcher, uses_pdl = partial(self._launcher, block, start + self._pointers_at), self._launch.kernel.uses_pdl
        launch = launcher((stream, blocks, layers, uses_pdl and not in_order))
        if not uses_pdl or handle(stream) == LEGACY_STREAM:
            return launch

        def perhaps_captured() -> None:
            if not may_be_capturing(stream):
                return launch()
            with context.current(), pdl_pays(stream) as pays:
                return launch() if pays else launcher((stream, blocks, layers, False))()

        return perhaps_captured

    def _launcher(self, block: object, pointers: int, settings: tuple[int, int, int, bool]) -> Launcher:
        context = self._context
        config = self._configs.get(settings) or self._configs.put(settings, self._config(*settings))
        arguments = map(c_void_p.from_param, (config.getPtr(), self._function, pointers, None))
        launch_kernel = partial(_launch_kernel(), *arguments)

        def in_context(_alive: object = (block, config, self)) -> None:
            with context.current():
                checked((cu.CUresult(launch_kernel()),))

        def at_once() -> None:
            # With no context, or not the kernel's own, the launch fails and does nothing.
            if launch_kernel():
                in_context()

        def checking() -> None:
            return at_once() if context.is_current() else in_context()

        return at_once if context.is_only_gpu else checking

    def _config(self, stream: int, blocks: int, layers: int, uses_pdl: bool) -> Any:
        kernel, config = self._launch.kernel, cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, self._launch.height, layers
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, cu.CUstream(handle(stream))
        if uses_pdl:
            config.attrs, config.numAttrs = [_PDL], 1
        return config


@cache
def _launch_kernel() -> Any:
    """The driver's own function, for arguments that are converted once. It releases the GIL, as it may block."""
    address = checked(cu.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0))
    return ctypes.CFUNCTYPE(c_int)(int(address))


@cache
def _encode_tiled() -> Any:
    """The driver's own function. The bindings would wrap each extent in an object, on every new M."""
    address = checked(cu.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0))
    arrays, settings = (c_char_p,) * 4, (c_int,) * len(SETTINGS)
    return ctypes.PYFUNCTYPE(c_int, c_void_p, c_int, c_int, c_void_p, *arrays, *settings)(int(address))


class _TensorMap:
    def __init__(self, parameter: ir.TensorMap, launch: Launch, program: Program) -> None:
        shape, rank, size = launch.arguments[parameter.name], len(parameter.box), parameter.dtype.size
        assert isinstance(shape, TensorShape)
        self._position = program.position(shape.base)
        self._sizes = evaluator([shape.base.offset, *shape.extents, *(stride * size for stride in shape.strides[1:])])
        self._pack, self._rank = struct.Struct(f"{2 * rank - 1}Q").pack, rank
        self._dtype = int(getattr(cu.CUtensorMapDataType, data_type(size, parameter.rounds_to_tf32)))
        settings = (int(getattr(getattr(cu, enum), name)) for enum, name in SETTINGS.items())
        self._fixed = struct.pack(f"{rank}I", *parameter.box), struct.pack("I", 1) * rank, *settings

    def encode(self, target: int, words: tuple[int, ...], size: int) -> int:
        """Gives the driver's status."""
        (offset, *numbers), rank = self._sizes(size), self._rank
        base, sizes = words[self._position] + offset, self._pack(*numbers)
        return int(_encode_tiled()(target, self._dtype, rank, base, sizes, sizes[8 * rank :], *self._fixed))
