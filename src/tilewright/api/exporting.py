"""What a plan exports: its own kernels, or those that it would have on another target."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import DenseView, PackedView, QuantisedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.cache import PlanCache
from tilewright.api.call import Call
from tilewright.api.launch_plan import LaunchPlan
from tilewright.api.request import Request
from tilewright.compiler.target import CpuTarget
from tilewright.export.product import Product
from tilewright.export.targets import AbsentDevice, named_target
from tilewright.export.weights import DenseWeights, QuantisedWeights, Weights
from tilewright.gemm.operand import Role
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import get_device

_APART_BYTES = 1 << 52
"""Between stand-in arrays, so that no two results seem to share memory."""


def product_of(plan: LaunchPlan, request: Request) -> Product:
    """Of the request's inputs, only each `tw.Packed` is needed."""
    planner = plan.template.planner
    return _product(plan, request, _packed_for(planner.device, request))


def product_for(target: str, request: Request, layouts: list[Strided]) -> Product:
    """Plans the request again. `layouts` are those of its inputs, and then of `out` if it had one."""
    device = AbsentDevice(target, named_target(target, argument="target"))
    packed = _packed_for(get_device("cpu") if isinstance(device.target, CpuTarget) else device, request)

    def stand_in(at: int, layout: Strided) -> Array | Packed:
        view = replace(packed.get(at, layout), place=device, address=at * _APART_BYTES + layout.address)
        return Packed(view, request.inputs[at].format) if isinstance(view, PackedView) else Array(view)

    arrays, count = tuple(stand_in(*each) for each in enumerate(layouts)), len(request.inputs)
    moved = request._replace(inputs=arrays[:count]).with_options(device=device)
    return _product(Call(moved, arrays[count:] or None, PlanCache(takes_any_m=False)).plan(), request, packed)


def _packed_for(device: Device, request: Request) -> dict[int, PackedView]:
    """By place among the inputs, and in the order that the device reads."""
    views = {at: each._view() for at, each in enumerate(request.inputs) if isinstance(each, Packed)}
    return {at: view.for_device(device) if isinstance(view, DenseView) else view for at, view in views.items()}


def _product(plan: LaunchPlan, request: Request, packed: Mapping[int, PackedView]) -> Product:
    template, planned = plan.template, plan.planned
    planner, resolved = template.planner, template.resolved
    if planned is None or 0 in resolved.shape:
        raise ValueError(f"the product has shape {resolved.shape}, so there is no kernel to export")
    weights = {
        planner.problem.arrays[at].name: _weights(view, request.inputs[at].format)
        for at, view in packed.items()
        if resolved.k
    }
    return Product(
        planner.problem.with_rows(plan.m),
        planned.choice.schedule,
        planned.program,
        planner.target,
        planner.wanted,
        template.scalar_words(request.scalars),
        tuple(request.with_role(request.names, Role.EPILOGUE)),
        weights,
    )


def _weights(view: PackedView, format: str) -> Weights:
    if isinstance(view, QuantisedView):
        return QuantisedWeights(format, view.stored_shape, view.words.to_host(), view.quantisation)
    stored = view.transposed if view.is_transposed else view
    return DenseWeights(stored.dtype.name, stored.shape, stored.words.to_host(), stored.to_host())
