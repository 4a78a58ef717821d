"""Recognises modules that only pass their input from member to member, and the activations among those members."""

import dis
import re
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from tilewright.torch.activations import known_name

_CALLS_ALONE = re.compile(r"RESUME|NOP|PUSH_NULL|(PRE)?CALL|(LOAD|STORE)_FAST.*|LOAD_(ATTR|METHOD)|RETURN_VALUE")
HUGGING_FACE_NAMES = {"NewGELUActivation": "gelu_tanh", "SiLUActivation": "silu"}


def steps_of(module: nn.Module, forward: Any) -> list[Any] | None:
    """What `forward` calls in turn, if that is all that it does."""
    if forward is nn.Sequential.forward:
        return list(module)
    names = _names_called(forward) if type(forward) is FunctionType else None
    return names and [getattr(module, name, None) for name in names]


@lru_cache(256)
def _names_called(forward: FunctionType) -> list[str] | None:
    """With no global, constant, branch or store in its code, it is safe to run on stand-ins, and one run shows all."""
    names: list[str] = []
    values = [object()]

    class StandIn:
        def __getattribute__(self, name: str) -> Callable[[object], object]:
            def step(value: object, /) -> object:
                if value is not values[-1]:
                    raise TypeError
                names.append(name)
                values.append(object())
                return values[-1]

            return step

    if not all(_CALLS_ALONE.fullmatch(each.opname) for each in dis.get_instructions(forward)):
        return None
    try:
        is_chain = not (forward.__defaults__ or forward.__kwdefaults__) and forward(StandIn(), values[0]) is values[-1]
    except (AttributeError, TypeError):
        return None
    return names if is_chain else None


def is_unwatched(module: nn.Module) -> bool:
    """Whether calling it would only run its class's `forward`."""
    has_hooks = module._forward_hooks or module._forward_pre_hooks
    has_global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    is_patched = "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__
    return not (has_hooks or has_global_hooks or is_patched)


def activation_of(step: Any) -> str | None:
    """Its key in `ACTIVATIONS`, if it is one that nobody would miss the call to."""
    if not isinstance(step, nn.Module):
        return known_name(step) if callable(step) else None
    if not is_unwatched(step):
        return None
    kind = type(step)
    if kind.__module__ == "transformers.activations" and kind.__name__ in HUGGING_FACE_NAMES:
        return HUGGING_FACE_NAMES[kind.__name__]
    if name := known_name(step):
        return name
    inner = steps_of(step, kind.forward)
    return activation_of(inner[0]) if inner and len(inner) == 1 else None
