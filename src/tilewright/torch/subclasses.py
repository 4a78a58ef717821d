"""`accelerate` changes a module's class to a subclass, and leaves all else about it as it is."""

from collections.abc import Callable
from functools import wraps
from types import FunctionType
from typing import Any, Generic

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


def why_underivable(kind: type) -> str | None:
    """Why a subclass could not pass for it, if it could not."""
    members = {name for base in kind.__mro__ if base not in (object, Generic) for name in vars(base)}
    if "__init_subclass__" in members:
        return "its class has an __init_subclass__"
    return "its class has its own way to be pickled" if members & {"__reduce__", "__reduce_ex__"} else None


def standing_in_for(original: Any, _replacement: Callable[..., Any]) -> Any:
    """TorchScript compiles the source of what a function wraps, but with the function's own globals and closure."""

    def forward(*arguments: Any, **named: Any) -> Any:
        return _replacement(*arguments, **named)

    return wraps(original)(FunctionType(forward.__code__, original.__globals__, closure=forward.__closure__))


def set_class(module: nn.Module, kind: Any) -> None:
    if parametrize.is_parametrized(module):
        # Parametrising made a subclass, which copies of the module share, and is undone by taking its base.
        kind = type(type(module).__name__, (kind,), dict(vars(type(module))))
    module.__class__ = kind
