"""Imports that wait until they are needed. Type checkers are shown the real ones, under `TYPE_CHECKING`."""

import importlib
from collections.abc import Callable
from typing import Any


class LazyModule:
    """Stands for a module, which is imported when one of its names is first read."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools such as `inspect` ask these of every object that they meet.
            raise AttributeError(name)
        return getattr(importlib.import_module(self.__name__), name)


def lazy_names(package: dict[str, Any], **homes: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for a package, from its globals and the module within it that defines each name."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        package[name] = getattr(importlib.import_module(f"{package['__name__']}.{homes[name]}"), name)
        return package[name]

    return find, lambda: sorted({*package, *homes})
