"""The class that a module takes on when it holds a block. Pickled models name `blank_block`."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

from torch import nn
from torch.compiler import is_compiling
from torch.nn.utils import parametrize

from tilewright.torch.blocks.fusion import fuse
from tilewright.torch.blocks.members import activation_name
from tilewright.torch.blocks.patterns import Site
from tilewright.torch.blocks.program import Frame, program_of
from tilewright.torch.blocks.whole import run_whole
from tilewright.torch.checkpointing import as_in_first_run
from tilewright.torch.layers import is_accelerated
from tilewright.torch.observers import is_eager
from tilewright.torch.subclasses import derive_in_disguise, set_class, standing_in_for, why_underivable


def sites_in(module: nn.Module) -> Iterator[tuple[Site, Frame]]:
    """Each with a frame in which to look up its members."""
    kind: Any = type(module)
    program, parameters = program_of(module, kind._without_blocks.forward if is_fused(module) else _forward_of(module))
    for path in program.paths() if program else ():
        frame = Frame(path, parameters)
        for site in path.sites:
            try:
                for link in (*site.layers, site.activation, *site.tail):
                    frame.look_up(link.callee)
            except Exception:  # This module lacks a member, so it cannot take that path yet.
                continue
            yield site, frame


def is_fused(module: nn.Module) -> bool:
    return hasattr(_forward_of(module), "_fuses")


def _forward_of(module: nn.Module) -> Any:
    return getattr(type(module), "forward", None)  # A scripted module's class has none.


def swap(module: nn.Module) -> None:
    """If it holds a block. Hooks may come and go, so they do not count."""

    def is_block(site: Site, frame: Frame) -> bool:
        *layers, activation = (frame.look_up(link.callee) for link in (*site.layers, site.activation))
        return all(map(is_accelerated, layers)) and activation_name(activation, site.activation) is not None

    kind = parametrize.type_before_parametrizations(module)
    if not is_fused(module) and any(is_block(*each) for each in sites_in(module)) and not why_underivable(kind):
        set_class(module, _fused(kind))


def swap_back(module: nn.Module) -> None:
    if original := vars(parametrize.type_before_parametrizations(module)).get("_without_blocks"):
        set_class(module, original)


@cache
def _fused(original: Any) -> type:
    def forward(self: nn.Module, *arguments: Any, **named: Any) -> Any:
        if is_compiling():  # Dynamo need not read further.
            return original.forward(self, *arguments, **named)
        if len(arguments) == 1 and not named and (result := run_whole(self, original.forward, *arguments)) is not None:
            return result
        if as_in_first_run(self, is_eager):
            program, parameters = program_of(self, original.forward)
            if program is not None:
                parameters += arguments
                if named or len(parameters) != program.parameters:
                    parameters = _bound(original.forward, self, *arguments, **named)
                if len(parameters) == program.parameters:
                    return Frame(program, parameters).run(fuse)
        return original.forward(self, *arguments, **named)

    method = standing_in_for(original.forward, forward)
    method._fuses = True
    return derive_in_disguise(original, blank_block, forward=method, _without_blocks=original)


def _bound(function: Any, /, *arguments: Any, **named: Any) -> tuple[Any, ...]:
    """A value for each of its parameters; or none, if it would refuse these."""
    if function is nn.Sequential.forward:
        return ()
    try:
        bound = _signature(function).bind(*arguments, **named)
    except TypeError:
        return ()
    bound.apply_defaults()
    return bound.args


_signature = cache(inspect.signature)


def blank_block(original: type) -> Any:
    """For pickle, which cannot find a derived class by its name."""
    return object.__new__(_fused(original))
