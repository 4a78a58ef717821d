"""How a call sees a tw.Packed: as quantised weights, or as a dense matrix in its device's order."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from tilewright.api.arrays.strided import Strided
from tilewright.compiler.ir.types import F32, U32, DType
from tilewright.compiler.layout import dense_strides
from tilewright.compiler.program import ProgramBuilder, Slot
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import CpuTarget
from tilewright.gemm import panels
from tilewright.gemm.operand import VECTOR_BYTES, Operand, Role
from tilewright.gemm.quantised.format import Quantisation
from tilewright.lazy import LazyModule
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.machine import require_host_memory
from tilewright.runtimes.registry import get_device
from tilewright.schedules.cpu.prepack import launch_pack


class PackedView(Strided, ABC):
    """A [..., N, K] matrix or its transpose, which fills a run of words. Its stride along K is 1."""

    @property
    @abstractmethod
    def word_count(self) -> int: ...

    @property
    def transposed(self) -> Self:
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    @property
    def is_transposed(self) -> bool:
        return self.strides[-1] != 1

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.transposed.shape if self.is_transposed else self.shape

    @property
    def words(self) -> Strided:
        return Strided(self.place, self.address, (self.word_count,), (1,), U32, self.owner, False, self.stream)

    @property
    def span(self) -> tuple[int, int]:
        return self.words.span

    def in_words(self, words: Strided) -> Self:
        """The same matrix, in other memory."""
        return replace(self, place=words.place, address=words.address, owner=words.owner, stream=words.stream)

    def compacted(self) -> Strided:
        return replace(self, address=0, owner=None)

    def copy_to(self, device: Device, stream: int) -> Self:
        return self.in_words(Strided.from_numpy(self.words.to_host(), "").copy_to(device, stream))


if TYPE_CHECKING:
    from tilewright.gemm.quantised import layout
    from tilewright.gemm.quantised.codes import Codes
else:
    layout = LazyModule("tilewright.gemm.quantised.layout")


@dataclass(frozen=True, eq=False, kw_only=True)
class QuantisedView(PackedView):
    """Its type is that of its values. Its stride along N is a panel's words."""

    quantisation: Quantisation

    @staticmethod
    def of(words: Strided, quantisation: Quantisation, shape: tuple[int, ...]) -> QuantisedView:
        """`words` is any dense array that holds the layout of a [..., N, K] matrix."""
        *batch, n, k = shape
        strides = [stride * quantisation.matrix_words(n, k) for stride in dense_strides(batch)]
        strides += [quantisation.panel_lines(k) * panels.PANEL_ROWS, 1]
        memory = (words.place, words.address, tuple(shape), tuple(strides), F32, words.owner, False, words.stream)
        return QuantisedView(*memory, quantisation=quantisation)

    @property
    def encoding(self) -> Hashable:
        return self.quantisation

    @property
    def word_count(self) -> int:
        return layout.word_count(self.quantisation, self.stored_shape)

    def codes(self) -> Codes:
        return layout.unpack(self.quantisation, self.stored_shape, self.words.to_host())

    def to_host(self) -> NDArray[Any]:
        """Its values."""
        require_host_memory(F32.size * prod(self.shape), "the dequantised matrix")
        values = self.codes().dequantize()
        return values.mT if self.is_transposed else values


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseView(PackedView):
    """For a CPU it is in panels, and its stride along N is a panel's elements. Elsewhere it has aligned rows."""

    in_panels: bool

    @staticmethod
    def of(matrix: Strided, in_panels: bool) -> DenseView:
        """A copy of a [..., N, K] matrix. Both are in host memory."""
        view = DenseView._laid_out(matrix.shape, matrix.dtype, in_panels)
        words = Strided.empty((view.word_count,), U32, get_device("cpu"), DEFAULT_STREAM)
        if view.word_count and in_panels:
            _pack_panels(matrix, words)
        elif view.word_count:
            bits, k = matrix.alias(), matrix.shape[-1]
            rows = words.to_host().view(bits.dtype).reshape(*matrix.shape[:-1], -1)
            rows[..., :k], rows[..., k:] = bits, 0
        return view.in_words(words)

    @staticmethod
    def _laid_out(shape: tuple[int, ...], dtype: DType, in_panels: bool) -> DenseView:
        *batch, n, k = shape
        pitch, length = _pitch_and_length(dtype, n, k, in_panels)
        strides = (*(stride * length for stride in dense_strides(batch)), pitch, 1)
        return DenseView(None, 0, shape, strides, dtype, None, False, in_panels=in_panels)

    @property
    def encoding(self) -> Hashable:
        return f"packed {self.dtype}"

    @property
    def word_count(self) -> int:
        *batch, n, k = self.stored_shape
        return prod(batch) * _pitch_and_length(self.dtype, n, k, self.in_panels)[1] * self.dtype.size // U32.size

    def to_host(self) -> NDArray[Any]:
        """Its values, in their own type."""
        require_host_memory(self.span[1], "the unpacked matrix")
        elements, (*batch, n, k) = self.words.to_host().view(self.dtype.numpy), self.stored_shape
        if self.in_panels:
            values = panels.unpack(elements, self.dtype, self.stored_shape)
        else:
            values = elements.reshape(*batch, n, max(self.strides[-2:]) if k else 0)[..., :k]
        return values.mT if self.is_transposed else values

    def compacted(self) -> Strided:
        """Only a copy to another device is asked about, so it has rows."""
        rows = DenseView._laid_out(self.stored_shape, self.dtype, in_panels=False)
        return rows.transposed if self.is_transposed else rows

    def for_device(self, device: Device) -> DenseView:
        """In that device's order. If this is not, it is a copy in host memory."""
        if self.in_panels == device.is_host:
            return self
        if self.is_transposed:
            return self.transposed.for_device(device).transposed
        return DenseView.of(Strided.from_numpy(self.to_host(), ""), device.is_host)

    def copy_to(self, device: Device, stream: int) -> DenseView:
        return super(DenseView, self.for_device(device)).copy_to(device, stream)


def _pitch_and_length(dtype: DType, n: int, k: int, in_panels: bool) -> tuple[int, int]:
    """In elements: the stride along N, and that from one matrix to the next."""
    if in_panels:
        return panels.panel_length(dtype, k), panels.matrix_length(dtype, n, k)
    pitch = round_up(k, VECTOR_BYTES // dtype.size)
    return pitch, n * pitch


def _pack_panels(matrix: Strided, words: Strided) -> None:
    device = words.device
    assert isinstance(device.target, CpuTarget)
    (*batch, n, k), (*batch_strides, n_stride, k_stride) = matrix.shape, matrix.strides
    b = Operand("b", Role.B, matrix.dtype, (k, n), (k_stride, n_stride), tuple(batch_strides), Slot("weight"))
    builder = ProgramBuilder(("weight", "panels"))
    launch_pack(builder, b, tuple(batch), matrix.dtype, Slot("panels"), device.target)
    device.load(builder.finish())((matrix.address, words.address), DEFAULT_STREAM)()
