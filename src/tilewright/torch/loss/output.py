"""A model's output while it holds lazy logits.

Its class is then a subclass. As soon as a program could reach the logits, they are computed, and the output has its own
class again.
"""

import inspect
import sys
from collections import OrderedDict
from functools import cache
from typing import Any

from torch.compiler import is_compiling

from tilewright.api.arrays.torch_kind import never_compiled
from tilewright.torch.loss.lazy import LazyLogits, compute

_REBUILDERS = {("torch.nn.parallel.distributed", "_post_forward"), ("accelerate.utils.operations", "convert_to_fp32")}
"""Each takes an output apart only to make another, with clones or conversions to f32. They may have lazy logits."""
_REACH_ALL = {"items", "values", "copy", "popitem", "clear", "__dict__", "__reduce__", "__reduce_ex__"}
"""These reach the values without `__getitem__`."""
_GIVEN_TO_DYNAMO: set[type] = set()
"""It cannot trace a concealing class, so outputs of these classes are no longer concealed."""


def conceal(output: Any) -> bool:
    """Computes the lazy logits that it cannot hide, as in a tuple. Gives whether any are left."""
    if (
        not isinstance(output, sys.modules["transformers.utils.generic"].ModelOutput)
        or type(output) in _GIVEN_TO_DYNAMO
    ):
        compute(output)
        return False
    compute([each for each in _values(output) if type(each) is not LazyLogits])
    if is_lazy := LazyLogits in map(type, _values(output)):
        kind: Any = type(output)
        output.__class__ = _concealing(kind)
    return is_lazy


def _values(output: Any) -> tuple[Any, ...]:
    return tuple(OrderedDict.values(output))


def _reveal(output: Any) -> None:
    compute(_values(output))
    _restore_class(output)


def _restore_class(output: Any) -> None:
    object.__setattr__(output, "__class__", getattr(type(output), "_original", type(output)))


def _is_being_rebuilt() -> bool:
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _REBUILDERS:
        frame = frame.f_back
    return frame is not None


class _Concealing:
    """A method that was bound earlier may run when the output has its own class again, so none uses `super()`."""

    @never_compiled
    def __init__(self, *arguments: Any, **named: Any) -> None:
        _restore_class(self)
        type(self).__init__(self, *arguments, **named)
        conceal(self)

    @never_compiled
    def __getattribute__(self, name: str) -> Any:
        if is_compiling():
            _reveal(self)
            _GIVEN_TO_DYNAMO.add(type(self))
        elif name in _REACH_ALL and not _is_being_rebuilt():
            _reveal(self)
        return _taken(self, object.__getattribute__(self, name))

    @never_compiled
    def __getitem__(self: Any, key: Any) -> Any:
        """`ModelOutput`'s own would ask for all the items."""
        if isinstance(key, int):
            return _taken(self, _values(self)[key])
        if isinstance(key, str) and (value := OrderedDict.get(self, key)) is not None:
            return _taken(self, value)
        _reveal(self)
        return self[key]

    def get(self: Any, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _taken(output: Any, value: Any) -> Any:
    if type(value) is LazyLogits:
        _reveal(output)
    return value


class _EqualToOriginal(type):
    """So that `tree_map` pairs a concealed output with a plain one. Registries still tell the classes apart."""

    _original: type
    __hash__ = type.__hash__

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls._original

    def __repr__(cls) -> str:
        return repr(cls._original)


@cache
def _concealing(original: type) -> Any:
    """It keeps this module's name, or it would replace the original among the serialised names of pytrees."""
    metaclass: Any = type(_EqualToOriginal.__name__, (_EqualToOriginal, type(original)), {})
    return metaclass(original.__name__, (_Concealing, original), {"__module__": __name__, "_original": original})
