"""Tiles that go from global to shared memory by cp.async, and so take no registers."""

from tilewright.compiler.ir.types import I32
from tilewright.compiler.isa import ampere
from tilewright.compiler.layout import COLUMNS, Layout
from tilewright.compiler.target import GpuTarget
from tilewright.compiler.writer.kernel import KernelWriter, element
from tilewright.compiler.writer.tiles import View
from tilewright.compiler.writer.values import constant, select


def has_cp_async(w: KernelWriter) -> bool:
    return isinstance(w.target, GpuTarget) and w.target.has_cp_async


def can_copy_async(source: View, target: View, layout: Layout) -> bool:
    """It moves whole vectors of 16 bytes. Past the source's edge it writes zeros, but it cannot skip a write."""
    lanes = ampere.CP_ASYNC_BYTES // source.buffer.dtype.size
    in_vectors = layout.run == lanes and all(x.is_contiguous(COLUMNS) and x.vector == lanes for x in (source, target))
    has_no_edge = all(extent is None for extent in target.extents)
    return has_cp_async(source.w) and in_vectors and has_no_edge and not any(source.clamps)


def copy_async(source: View, target: View, layout: Layout) -> None:
    """Starts this thread's share, from the views' origins, as one group."""
    w, whole = source.w, constant(ampere.CP_ASYNC_BYTES, I32)
    for place in layout.offsets:
        inside = source.mask(*place, layout.run)
        there, here = (element(view.buffer, view.index(*place)) for view in (target, source))
        w.call(ampere.CP_ASYNC, there, here, whole if inside is None else select(inside, whole, 0))
    w.call(ampere.CP_ASYNC_COMMIT)
