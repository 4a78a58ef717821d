"""Inference through a module that is one dense block and nothing else: a look at its members, and two shortcuts.

Interpreting its program takes longer than a few rows' products, as every function on the way is cold in a model.
"""

from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_torch_function_mode_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks

from tilewright.torch.activations import known_name
from tilewright.torch.blocks.kernels import hidden_shortcuts
from tilewright.torch.blocks.members import does_nothing, obstacle_in
from tilewright.torch.blocks.program import Program, program_for
from tilewright.torch.layers import Linear, layer_forward, parameters_of
from tilewright.torch.observers import is_unwatched


class _Whole(NamedTuple):
    members_of: Callable[[Any], tuple[Any, ...]]
    """The one or two first layers, the activation, any members that may do nothing, and the down layer."""
    layers: int


def run_whole(module: nn.Module, forward: Any, x: Any) -> Tensor | None:
    """None, if the call must go the long way."""
    # A checkpoint's two runs have to choose alike, and a mode would see an activation being traced for its name.
    if is_grad_enabled() or _top_saved_tensors_default_hooks(True) or _is_torch_function_mode_enabled():
        return None
    if (whole := _whole(forward)) is None:
        return None
    members_of, count = whole
    if len(members := members_of(module)) < count + 2:
        return None
    layers, activation, between, down = members[:count], members[count], members[count + 1 : -1], members[-1]
    for layer in (*layers, down):
        if type(layer) is not Linear or obstacle_in(layer):
            return None
    if (between and not all(map(does_nothing, between))) or not callable(activation):
        return None
    if (isinstance(activation, nn.Module) and not is_unwatched(activation)) or not (name := known_name(activation)):
        return None
    weights: tuple[Tensor, ...] = ()
    biases: tuple[Tensor, ...] = ()
    for layer in layers:
        weight, bias = parameters_of(layer)
        weights += (weight,)
        if bias is not None:
            biases += (bias,)
    if 0 < len(biases) < count:
        return None
    hidden = hidden_shortcuts(name, count == 2, len(biases)).take((x, *weights, *biases))
    return None if hidden is None else layer_forward(hidden, *parameters_of(down))


@lru_cache(1024)
def _whole(forward: Any) -> _Whole | None:
    if forward is nn.Sequential.forward:
        return _Whole(tuple, 1)
    if (program := program_for(forward)) is None or program.branches or program.parameters != 2:
        return None
    for site in program.sites:
        if site.halves or site.activation.keywords or not site.tail or site.tail[-1].result != program.result:
            continue
        callees = [link.callee for link in (*site.layers, site.activation, *site.tail)]
        steps = {*callees, *site.steps, *(link.result for link in site.tail)}
        names = [name for callee in callees if (name := _member_name(program, callee))]
        is_all = steps == {instruction.number for instruction in program.instructions}
        if is_all and len(names) == len(callees) and site.layers[0].argument == 1:
            return _Whole(attrgetter(*names), len(site.layers))
    return None


def _member_name(program: Program, number: int) -> str | None:
    """If this step is `self.name`."""
    function, arguments = program.steps[number]
    if function is not getattr or arguments[0] != 0:
        return None
    name: str = program.blank[arguments[1]]
    return name
