"""Runs a function on another library's module, whichever of that library and this one is imported first."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def on_import(name: str, use: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        use(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, use))


class _Watcher(MetaPathFinder):
    """It finds nothing itself, and only adds a step to the loader that the later finders give."""

    def __init__(self, name: str, use: Callable[[ModuleType], None]) -> None:
        self._name, self._use = name, use

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in later)), None)
        if spec is not None:
            spec.loader = _Loader(spec.loader, self._use)
        return spec  # type: ignore[no-any-return]


class _Loader:
    def __init__(self, loader: Any, use: Callable[[ModuleType], None]) -> None:
        self._loader, self._use = loader, use

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._use(module)
