"""Tells Dynamo the backend's name. An installed package's entry point does too, but a source tree has none."""

from typing import Any

from tilewright.torch.on_import import on_import


def _register(registry: Any) -> None:
    from importlib.metadata import EntryPoint

    # Not `register_backend`: Dynamo calls that after loading the entry point, and refuses a name the second time.
    entry_point = EntryPoint("tilewright", "tilewright.torch.backend.compiler:compile_graph", "torch_dynamo_backends")
    registry._BACKENDS.setdefault(entry_point.name, entry_point)


on_import("torch._dynamo.backends.registry", _register)
