"""The general way to run a request: arrays of any kinds, anywhere, and overlapping in any way."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.kinds import Kind
from tilewright.api.arrays.lookup import ARRAY, KINDS, NUMPY, leading, probe_with_packed, view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.packed_views import PackedView
from tilewright.api.arrays.strided import Strided
from tilewright.api.cache import PLANS, Key, PlanCache
from tilewright.api.labels import require_same_labels
from tilewright.api.launch_plan import LaunchPlan, OverlapError, Template, default_device
from tilewright.api.lowering import alignments_of, lower
from tilewright.api.memory import result_allocators
from tilewright.api.request import Options, Request, make_request
from tilewright.api.rules import fit_to_device, require_affordable, resolve
from tilewright.compiler.ir.types import I32, U8, U32
from tilewright.compiler.layout import dense_strides
from tilewright.gemm.epilogue.formula import flattened
from tilewright.gemm.operand import VECTOR_BYTES, Role
from tilewright.planner.planner import Planner
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.runtimes.registry import get_device


def choose_device(wanted: Any, views: Sequence[Strided], names: Sequence[str]) -> Device:
    """Where the GPU arrays are, if there are any. Otherwise `wanted`, or the default."""
    places = {view.place: name for view, name in zip(views[::-1], names[::-1], strict=True) if view.place}
    if len(places) > 1:
        raise ValueError(" but ".join(f"{name} is on {place.name}" for place, name in places.items()))
    if not places:
        return get_device(default_device(), "TILEWRIGHT_DEVICE") if wanted is None else get_device(wanted)
    ((place, name),) = places.items()
    if wanted is not None and str(wanted) != place.name.partition(":")[0] and get_device(wanted) is not place:
        raise ValueError(f"device is {wanted!r}, but {name} is on {place.name}, and GPU arrays are never moved")
    return place


@contextmanager
def in_order_with(views: Iterable[Strided], device: Device, stream: int) -> Iterator[None]:
    """What is queued on `stream` in here follows the work on the arrays' own streams, and they then wait for it."""
    others = {view.stream for view in views if view.place} - {stream}
    for other in others:
        device.order(other, stream)
    yield
    for other in others:
        device.order(stream, other)


def run(request: Request, out: Any, cache: PlanCache = PLANS, options: Hashable = None) -> Any:
    """`options` stands for the request's own in the cache, if something is quicker to hash."""
    options = options or request.options
    try:
        hash(options)
    except TypeError:
        given = ", ".join(f"{name}={getattr(request.options, name)!r}" for name in Options._fields[:6])
        raise TypeError(f"an option has the wrong type, among {given}") from None
    result = cache.run(options, request.inputs, request.scalars, out, request.options.is_gated)
    return Call(request, out, cache).run(options) if result is None else result


class Call:
    """A request, resolved: its arguments are checked, and its device and stream are found."""

    def __init__(self, request: Request, out: Any, cache: PlanCache = PLANS, runs: bool = True) -> None:
        """What is only planned, and never `runs`, may be of any size."""
        self.request, self._cache = request, cache
        self.inputs = [view_of(array, name) for array, name in zip(request.inputs, request.names, strict=True)]
        self.out_arrays = () if out is None else flattened(out)
        self.outs = [KINDS[type(array)].view_to_write(array) for array in self.out_arrays]
        given_outs = None if out is None else self.outs
        resolved = resolve(request, self.inputs, given_outs)
        require_same_labels(request, self.inputs)
        for pair in itertools.combinations(zip(self.out_arrays, self.outs, strict=True), 2):
            # The view of a NumPy array may be of a copy.
            first, second = (array if isinstance(array, np.ndarray) else view.alias() for array, view in pair)
            if pair[0][1].place is pair[1][1].place and np.shares_memory(first, second):
                raise ValueError("out: two of its arrays share memory")

        self.arrays, self.views = request.inputs + self.out_arrays, self.inputs + self.outs
        self.device = choose_device(request.options.device, self.views, request.names + ("out",) * len(self.outs))
        if runs:
            require_affordable(resolved, request, self.device)
        self.resolved = fit_to_device(resolved, request, self.inputs, given_outs, self.device)
        self.place = None if self.device.is_host else self.device
        arrays = (each for each in zip(self.views, self.arrays, strict=True) if type(each[1]) is not Packed)
        residents = [(view, x) for view, x in arrays if view.place is self.place]
        # A stream other than the default may be capturing a graph, which must not miss the product.
        residents.sort(key=lambda each: each[0].stream == DEFAULT_STREAM)
        self.kind: Kind = KINDS[type(residents[0][1])] if residents else ARRAY
        self.stream = self.kind.stream_reader(self.place)()

    def staged(self) -> list[Strided]:
        """The layouts and alignments that the inputs and the results would have on the device. Nothing is moved."""
        results = () if self.outs else zip(self.resolved.shapes, self.resolved.dtypes, strict=True)
        fresh = [Strided(self.place, 0, shape, dense_strides(shape), dtype, None) for shape, dtype in results]
        return [view if view.place is self.place else view.compacted() for view in self.views] + fresh

    def _key(self, views: list[Strided]) -> Key:
        setting = (self.device, self.device.target_on(self.stream), self.kind, bool(self.outs), default_device())
        layouts = tuple(each for view in views for each in (view.shape, view.strides, view.encoding))
        alignments = alignments_of([view.address for view in views]) if self.place else ()
        return Key((self.request.options, setting), layouts, alignments)

    def template(self, views: list[Strided]) -> tuple[Template, int]:
        """And its M, for the inputs and the results as they are on the device."""
        options, key = self.request.options, self._key(views)
        may_vary = self.request.formula.is_rowwise(len(self.resolved.shape)) and not isinstance(views[0], PackedView)
        may_vary &= not self.resolved.groups
        for_any_m = key.without_m(len(self.inputs), len(self.resolved.dtypes), options.is_gated) if may_vary else None

        def make() -> Template:
            roles = self.request.roles + (Role.OUTPUT,) * len(self.resolved.dtypes)
            problem = lower(self.resolved, roles, views, key.alignments or [VECTOR_BYTES] * len(views))
            target, is_named = self.device.target_on(self.stream), options.device is not None
            if options.batch_invariant:
                if target != self.device.target:
                    raise ValueError("batch_invariant: this stream has too few SMs to run all of the device's kernels")
                problem = replace(problem, batch_invariant=True)
            planner = Planner(problem, self.device, target, options.schedule, m_may_vary=for_any_m is not None)
            planner = self._cache.kept_for(planner)
            return Template(self.resolved, planner, self.kind, key.alignments, bool(self.outs), is_named)

        if for_any_m:
            return self._cache.get(for_any_m, make), prod(views[0].shape[:-1])
        template = make()
        return template, template.planner.problem.m

    def plan(self, views: list[Strided] | None = None) -> LaunchPlan:
        """Found in the cache, or else compiled. By default it is for the `staged` views."""
        views = views or self.staged()
        return self._cache.get(self._key(views), lambda: LaunchPlan(*self.template(views), self.resolved.shape))

    def learn(self, options: Hashable) -> None:
        """Opens the hot path for these layouts, if the arrays can be used as they are."""
        probe = self.kind.probe(self.arrays) or probe_with_packed(self.kind, self.arrays)
        if probe is None or self.device.target_on(self.stream) != self.device.target:
            return
        layouts, addresses = probe
        if all(view.place is self.place and view.address == at for view, at in zip(self.views, addresses, strict=True)):
            key = Key(options, layouts, () if self.kind is NUMPY else alignments_of(addresses))
            self._cache.learn(key, self.plan(), len(self.inputs), len(self.outs), self.request.options.is_gated)

    def run(self, options: Hashable) -> Any:
        lead, resolved = leading(self.request.inputs), self.resolved
        first = self.request.inputs[lead]
        home, results = KINDS[type(first)], list(self.out_arrays)
        if not results:
            home.check_results(first, self.request.stated(resolved.dtypes))
            results = [
                allocate()[0]
                for allocate in result_allocators(home, resolved.shapes, resolved.dtypes, self.inputs[lead].place)
            ]
        targets = self.outs or [view_of(result, "the result") for result in results]
        with in_order_with(self.inputs + targets, self.device, self.stream):
            self._multiply(self._resident_inputs(), targets)
        for array, view in zip(self.out_arrays, self.outs, strict=True):
            if isinstance(array, np.ndarray) and view.address != array.ctypes.data:
                array[...] = view.to_host()
            KINDS[type(array)].written((array,))
        self.learn(options)
        presented = self.out_arrays or tuple(home.present(result, first) for result in results)
        return self.request.formula.returned(presented)

    def _resident_inputs(self) -> list[Strided]:
        """What is never read is not copied."""
        request, residents = self.request, []
        operands = request.with_role(self.inputs, Role.EPILOGUE)
        read = [operands[number] for number in request.formula.leaves("array").values()]
        for view, role in zip(self.inputs, request.roles, strict=True):
            is_read = self.resolved.k if role.is_multiplied else role is not Role.EPILOGUE or view in read
            if view.place is not self.place:
                view = view.copy_to(self.device, self.stream) if is_read else view.compacted()
            residents.append(view)
        return residents

    def _multiply(self, inputs: list[Strided], targets: list[Strided]) -> None:
        def temporary(target: Strided) -> Strided:
            return Strided.empty(target.shape, target.dtype, self.device, self.stream)

        outs = [target if target.place is self.place else temporary(target) for target in targets]
        try:
            self._launch(inputs + outs)
        except OverlapError:
            outs = list(map(temporary, targets))
            self._launch(inputs + outs)
        for out, target in zip(outs, targets, strict=True):
            if out is not target and target.place is None:
                np.copyto(target.to_host(), out.to_host())
            elif out is not target:
                self.copy_on_device(out, target)

    def _launch(self, views: list[Strided]) -> None:
        self.plan(views).launch(tuple(view.address for view in views), self.request.scalars)

    def copy_on_device(self, source: Strided, target: Strided) -> None:
        """A strided copy is the map kernel, with an epilogue that returns its operand."""
        if source.dtype is U32:  # Not every device has a wider type to carry it in.
            source, target = replace(source, dtype=I32), replace(target, dtype=I32)
        shape, dtype = source.shape, source.dtype if source.dtype.is_float or source.dtype.size == 8 else U8
        empties = [(*shape[:-1], 0), (0, *shape[-1:])]
        a, b = (Array(replace(source, shape=each, strides=(0,) * len(each), dtype=dtype)) for each in empties)
        request = make_request(a, b, epilogue=lambda _, x: x, operands=(Array(source),), device=self.device)
        copy = Call(request, Array(target))
        copy.kind, copy.stream = self.kind, self.stream
        copy._launch(copy.views)
