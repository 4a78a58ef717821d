"""The cache of plans by layout, and the hot path through it: from arrays to a launch, with the least work."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from math import prod
from typing import Any, NamedTuple, TypeVar

from tilewright.api.arrays.lookup import KINDS, NUMPY, probe_with_packed
from tilewright.api.launch_plan import LAUNCHERS, LaunchPlan, OverlapError, Template, UnfitError
from tilewright.api.lowering import alignments_of
from tilewright.gemm.epilogue.formula import flattened
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.planner.planner import Planner
from tilewright.runtimes.base import BEFORE_EVICTION, BoundedDict

_Entry = TypeVar("_Entry", LaunchPlan, Template)


class Key(NamedTuple):
    options: Hashable
    layouts: tuple[Any, ...]
    """For each array in turn: its shape, its strides, and whatever else its library needs to tell it apart."""
    alignments: tuple[int, ...]

    def without_m(self, inputs: int, outs: int, is_gated: bool) -> Key | None:
        """The key that is the same for every M. There is none unless the rows that meet one B are evenly spaced."""
        layouts, width = list(self.layouts), len(self.layouts) // (inputs + outs)
        rows, b_shape = layouts[0][:-1], layouts[width]
        if prod(rows) < 2 or len(b_shape) != 2 or min(b_shape) < 2:
            return None
        for at in (0, *range(width * (3 if is_gated else 2), len(layouts), width)):
            shape, strides = layouts[at : at + 2]
            is_out = at >= inputs * width
            if shape[:-1] == rows or (is_out and shape == rows):  # A result may have one element for each row.
                if (row_stride := _row_stride(shape, strides, len(rows))) is None:
                    return None
                layouts[at : at + 2] = (None, *shape[len(rows) :]), (row_stride, *strides[len(rows) :])
            elif is_out or prod(shape[:-1]) != 1 or len(shape) > len(rows) + 1:
                return None
        return Key(self.options, tuple(layouts), self.alignments)


def _row_stride(shape: tuple[int, ...], strides: tuple[int, ...], row_axes: int) -> int | None:
    """None unless each row lies the same distance after the last, and clear of it."""
    axes = list(zip(shape, strides, strict=True))
    (extent, row_stride), *outer = [axis for axis in axes[row_axes - 1 :: -1] if axis[0] > 1]
    for outer_extent, stride in outer:
        if stride != row_stride * extent:
            return None
        extent *= outer_extent
    row_length = abs(strides[-1]) * (shape[-1] - 1) if len(shape) > row_axes else 0
    return row_stride if row_stride == 0 or row_stride > row_length else None


class PlanCache:
    """It holds a `LaunchPlan` by its key, a `Template` by its key without M, and the latest plan by its options."""

    def __init__(self, takes_any_m: bool = True) -> None:
        self._entries = BoundedDict[Any](4096)
        self._prepared = BoundedDict[Planner](1024)
        """Apart from the entries, so that they outlast any number of values of M."""
        self.shortcuts = BoundedDict[Any](1024)
        """Whatever callers have made of its plans. It is cleared with them."""
        self._takes_any_m = takes_any_m

    def run(
        self, options: Hashable, inputs: tuple[Any, ...], scalars: tuple[Scalar, ...], out: Any, is_gated: bool = False
    ) -> Any:
        """Runs a product whose layouts are known, if only for another M. Otherwise it does nothing, and gives None."""
        outs = () if out is None else flattened(out) if isinstance(out, tuple) and out else (out,)
        arrays, kind = inputs + outs, KINDS[type(inputs[0])]
        plan = latest = None
        if kind.recognises:  # A model's layers take turns, so each shape of weight has a latest plan.
            shortcut = (options, len(outs), self._takes_any_m and getattr(inputs[1], "shape", None))
            plan = latest = self._entries.get(shortcut)
        if plan is None or (addresses := plan.recognise(arrays)) is None:
            if (probe := (plain := kind.probe(arrays)) or probe_with_packed(kind, arrays)) is None:
                return None
            layouts, addresses = probe
            key = (options, layouts, () if kind is NUMPY else alignments_of(addresses))
            if (plan := self._entries.get(key)) is None:
                if (plan := self._for_new_m(Key(*key), len(inputs), len(outs), is_gated)) is None:
                    return None
            elif plain and kind.recognises and not plan.template.alignments:
                if plan is latest or not plan.recognise:  # It also tells apart training, inference and autocast.
                    plan.recognise = kind.recogniser(arrays)
                self._entries.put(shortcut, plan)
        try:
            if plan.is_stale(self._takes_any_m):  # A `tw.Plan` keeps its cut.
                raise UnfitError
            if outs:
                plan.launch(addresses, scalars)
                kind.written(outs)
                return plan.returned(outs) if plan.returned else outs[0]
            for allocate in plan.allocators:
                result, address = allocate()
                addresses += (address,)
                outs += (result,)
            plan.launch(addresses, scalars)
            if plan.has_scalar_result:
                outs = tuple(kind.present(result, inputs[0]) for result in outs)
            return plan.returned(outs) if plan.returned else outs[0]
        except UnfitError as error:
            if plan is not latest or isinstance(error, OverlapError):
                return None
        self._entries.pop(shortcut, None)  # It stands for the layouts alone.
        return self.run(options, inputs, scalars, out, is_gated)

    def _for_new_m(self, key: Key, inputs: int, outs: int, is_gated: bool) -> LaunchPlan | None:
        template = self._entries.get(key.without_m(inputs, outs, is_gated)) if self._takes_any_m else None
        rows = key.layouts[0][:-1]
        # The key does not show A's rank, which decides what `axis=1` means.
        if template is None or (template.reduces and not template.resolved.epilogue.formula.is_rowwise(len(rows) + 1)):
            return None
        plan = LaunchPlan(template, prod(rows), (*rows, template.resolved.n))
        self._entries.put(key, plan)
        return plan

    def find(self, key: Key) -> LaunchPlan | None:
        return self._entries.get(key)

    def get(self, key: Key, make: Callable[[], _Entry]) -> _Entry:
        found: _Entry = self._entries.get(key) or self._entries.put(key, make())
        return found

    def learn(self, key: Key, plan: LaunchPlan, inputs: int, outs: int, is_gated: bool) -> None:
        """From now on, `run` finds the plan."""
        self._entries.put(key, plan)
        planner = plan.template.planner
        may_vary = planner.m_may_vary and not planner.device.max_multiply_adds
        if may_vary and (for_any_m := key.without_m(inputs, outs, is_gated)):
            self._entries.put(for_any_m, plan.template)

    def keep(self, planner: Planner) -> Planner:
        return self._prepared.put(planner.key, planner)

    def kept_for(self, planner: Planner) -> Planner:
        """The one that `tw.prepare` has put to work on the same problem, or else this one."""
        return self._prepared.get(planner.key, planner) if self._prepared else planner

    def clear(self) -> None:
        self._prepared.clear()
        self.clear_unprepared()

    def clear_unprepared(self) -> None:
        """What was prepared keeps its kernels loaded, as a `tw.Plan` does."""
        self._entries.clear()
        self.shortcuts.clear()
        LAUNCHERS.clear()


PLANS = PlanCache()
"""For every call but a `tw.Plan`'s. It is cleared when tuning has learnt something, and when a kernel is evicted."""
BEFORE_EVICTION.append(PLANS.clear_unprepared)
