"""The backend: Inductor, with one more pass over each forward and backward graph."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, GraphModule

import tilewright
from tilewright.torch.backend.fusion import fuse_products

_HOOK = "post_grad_custom_pre_pass"
"""It comes after autograd and the decompositions, and before Inductor's own patterns hide any product."""


class FusionPass(CustomGraphPass):  # type: ignore[misc]
    """It runs the user's own passes first, which so see the graph that they were written for."""

    def __init__(self, earlier: Any = None) -> None:
        self.earlier = [] if earlier is None else list(earlier) if isinstance(earlier, list | tuple) else [earlier]

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        fuse_products(graph)

    def uuid(self) -> Any:
        """A part of the keys in Inductor's caches. None turns them off, as a user's pass with no uuid must."""
        earlier = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return None if None in earlier else (_hash_of_source(), *earlier)


@cache
def _hash_of_source() -> Any:
    """Cached code holds formulas and the planner's verdicts, so any of the source may have shaped it."""
    return get_hash_for_files(tuple(sorted(map(str, Path(tilewright.__file__).parent.rglob("*.py")))))


def compile_graph(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    inductor = torch._TorchCompileInductorWrapper(mode, options, None)
    # It does not escape an operator's text, and crashes on a list of one result.
    if inductor.config.get("cpp_wrapper", config.cpp_wrapper):
        raise ValueError("cpp_wrapper: Inductor's C++ wrapper cannot call Tilewright's fused kernels; turn it off")
    inductor.config[_HOOK] = FusionPass(inductor.config.get(_HOOK, getattr(config, _HOOK)))
    return inductor(module, inputs)


def _reset() -> None:
    """`torch.compiler.reset` asks each backend to drop its CUDA graphs."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


compile_graph.reset = _reset  # type: ignore[attr-defined]
