"""The shortest way to a launch, for an eager call that differs from an earlier one only in its addresses.

On the long way, a dozen functions each check something, and together take longer than a small product. Here one native
guard stands for them all, but for the few things that it cannot see.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import _profiler_enabled, forward_ad
from torch.compiler import is_dynamo_compiling

from tilewright.api.arrays.lookup import KINDS
from tilewright.api.arrays.torch_kind import PLAIN_TYPES, addresses_of, extents_of, guard_for, never_compiled
from tilewright.api.cache import PLANS, Key
from tilewright.api.launch_plan import LaunchPlan, UnfitError
from tilewright.api.lowering import alignments_of
from tilewright.gemm.epilogue.trace import Scalar
from tilewright.runtimes.cpu.threads import CALLER
from tilewright.torch.dispatch import is_transforming

Launch: TypeAlias = Callable[[tuple[Any, ...]], Tensor]
"""Gives the product of some inputs, and records nothing."""

_MOST_ALIKE = 4
"""Shortcuts for tensors of the same sizes. They may differ in strides or flags, as in training and inference."""


class Shortcuts:
    """To one product. `key_of` takes its inputs, and gives the key of their plan. `scalars` are its epilogue's.

    Where autograd must see a call, `record` takes a `Launch`, A, B and the bias. Or else it goes the long way.
    """

    def __init__(
        self,
        key_of: Callable[..., Hashable],
        record: Callable[..., Tensor] | None = None,
        scalars: tuple[Scalar, ...] = (),
    ) -> None:
        self._key_of, self._record, self._scalars = key_of, record, scalars

    def take(self, inputs: tuple[Any, ...]) -> Tensor | None:
        """A and B come first. It gives None if the call must go the long way."""
        if (
            is_dynamo_compiling()
            or _is_torch_function_mode_enabled()
            or _len_torch_dispatch_stack()
            or _is_any_autocast_enabled()
            or _is_tracing()
            or _profiler_enabled()
            or forward_ad._current_level >= 0
        ):
            return None
        for x in inputs:
            if type(x) not in PLAIN_TYPES or x.is_nested:
                return None
        sizes = self, inputs[0].numel(), inputs[1].numel(), len(inputs)
        for matches, launch, is_tracked in PLANS.shortcuts.get(sizes, ()):
            if matches(*inputs):
                try:
                    if is_tracked and is_grad_enabled():
                        a, b, bias = (*inputs, None)[:3]
                        return self._record(launch, a, b, bias) if self._record else None
                    return launch(inputs)
                except UnfitError:
                    PLANS.shortcuts.pop(sizes, None)
                    return None
        self._learn(sizes, inputs)
        return None

    @never_compiled
    def _learn(self, sizes: Hashable, inputs: tuple[Tensor, ...]) -> None:
        """If these layouts have run before, and so have passed the operator's rules."""
        if is_transforming():
            return
        with torch.no_grad():
            probe = KINDS[Tensor].probe(inputs)
        plan = probe and PLANS.find(Key(self._key_of(*inputs), probe[0], alignments_of(probe[1])))
        if plan and not plan.template.alignments and (matches := guard_for(inputs)):
            shortcut = matches, self._launch_for(plan, inputs), any(x.requires_grad for x in inputs)
            PLANS.shortcuts.put(sizes, (shortcut, *PLANS.shortcuts.get(sizes, ()))[:_MOST_ALIKE])

    def _launch_for(self, plan: LaunchPlan, inputs: tuple[Tensor, ...]) -> Launch:
        extents, (allocate,), key_of = extents_of(inputs), plan.allocators, self._key_of
        direct, threads, scalar_words = plan.direct, plan.threads, plan.template.scalar_words(self._scalars)
        # PyTorch's permission to use tf32 may come and go.
        key = key_of(*inputs) if inputs[0].is_cuda and inputs[0].dtype is torch.float32 else None

        @never_compiled
        def launch(inputs: tuple[Tensor, ...]) -> Tensor:
            addresses = addresses_of(inputs, extents)
            if addresses is None or plan.is_stale() or (key and key != key_of(*inputs)):
                raise UnfitError
            result, address = allocate()
            addresses += (address,)
            if direct is None:
                plan.launch(addresses, self._scalars)
                return result
            if threads:
                CALLER.uses_pytorch = True
            direct(addresses + scalar_words, threads)  # The plan is not stale, so that is the limit.
            return result

        return launch
