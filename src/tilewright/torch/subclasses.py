"""`accelerate` changes a module's class to a subclass, and leaves all else about it as it is."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


def derive(original: type, bases: tuple[type, ...], blank: Callable[[type], Any], **members: Any) -> type:
    """A class of the same name. Pickle cannot find it by that, so it calls `blank(original)` for an empty module."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return blank, (original,), module.__getstate__()

    return type(original.__name__, bases, {"__reduce_ex__": reduce, **members})


def derive_in_disguise(original: type, blank: Callable[[type], Any], **members: Any) -> type:
    """transformers finds a model's source, and some of its settings, by its class's module and name."""
    names = {"__module__": original.__module__, "__qualname__": original.__qualname__, "__doc__": original.__doc__}
    return derive(original, (original,), blank, **names, **members)


def set_class(module: nn.Module, kind: Any) -> None:
    if parametrize.is_parametrized(module):
        # Parametrising made a subclass, which copies of the module share, and is undone by taking its base.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
