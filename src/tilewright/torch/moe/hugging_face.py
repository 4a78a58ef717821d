"""`experts_implementation="tilewright"`, for the experts of transformers 5."""

import copy
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.errors import warn
from tilewright.torch.activations import known_name
from tilewright.torch.autocast import autocast_inputs
from tilewright.torch.checkpointing import as_in_first_run
from tilewright.torch.dispatch import is_transforming, needs_pytorchs_operators
from tilewright.torch.moe.function import experts, unfused_experts
from tilewright.torch.moe.sort import MAX_EXPERTS
from tilewright.torch.observers import is_unwatched
from tilewright.torch.on_import import on_import
from tilewright.torch.rules import is_plain

_NAME, _INTEGRATION = "tilewright", "transformers.integrations.moe"


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The gate is fused if it is the default. Any other runs as the module wrote it, between our two products."""
    if reason := _why_unsupported(module) or _why_not_now(hidden_states):
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            warn(f"{type(module).__name__} is left to PyTorch: {reason}")
        return _their_default(module, hidden_states, top_k_index, top_k_weights)
    up, down, *biases = autocast_inputs(*_parameters(module))
    x = hidden_states.to(up.dtype)
    up, down = (up.mT, down.mT) if module.is_transposed else (up, down)
    if activation := as_in_first_run(module, _fusible_activation, module):
        result = experts(x, up, down, top_k_index, top_k_weights, activation)
    else:
        between = module._apply_gate if _has_gate(module) else module.act_fn
        result = unfused_experts(x, up, down, top_k_index, top_k_weights, between, (biases[0], biases[1]))
    return result.to(hidden_states.dtype)


def chosen_experts(
    model: nn.Module, filter: Callable[[str, nn.Module], bool] | None, batch_invariant: bool
) -> list[nn.Module]:
    """Those that `accelerate` is to take. It warns of any that it is asked for and cannot."""
    chosen, left = [], dict[tuple[str, str], list[str]]()
    for name, module in model.named_modules():
        if not _is_experts(module) or not (filter is None or _passes(filter, name, module)):
            continue
        if reason := "grouped products are not batch-invariant" if batch_invariant else _why_unsupported(module):
            stays = batch_invariant and module.config._experts_implementation == _NAME
            owner = "Tilewright, as chosen earlier" if stays else "PyTorch"
            left.setdefault((owner, reason), []).append(f"{name or 'model'} ({type(module).__name__})")
        else:
            chosen.append(module)
    for (owner, reason), (first, *others) in left.items():
        warn(f"{first}{f' and {len(others)} more are' if others else ' is'} left to {owner}: {reason}")
    return chosen


def select_for(model: nn.Module, chosen: list[nn.Module]) -> None:
    """The choice is in a configuration that modules share. They get a copy, unless it is for a whole model's."""
    owned = {id(each.config) for each in model.modules() if hasattr(each, "set_experts_implementation")}
    owned -= {id(each.config) for each in model.modules() if _is_experts(each) and each not in chosen}
    for module in chosen:
        vars(module).setdefault("_tilewright_before", (module.config, module.config._experts_implementation_internal))
    for module in chosen:
        if id(module.config) not in owned:
            module.config = copy.copy(module.config)
        module.config._experts_implementation_internal = _NAME  # The property would also set every sub-configuration.
        module._tilewright_forward = forward  # Loading a pickle then imports this file, which registers the name.


def restore(model: nn.Module) -> None:
    """Undoes `select_for`, but not a choice that the user has made since."""
    for module in model.modules():
        vars(module).pop("_tilewright_forward", None)
        config, implementation = vars(module).pop("_tilewright_before", (None, None))
        if config is not None and module.config._experts_implementation == _NAME:
            module.config._experts_implementation_internal = implementation
            module.config = config


def survey(model: nn.Module) -> dict[str, str | None]:
    """For each module of experts: None if it runs on our kernels, or else why not."""

    def why_left(module: nn.Module) -> str | None:
        chosen = module.config._experts_implementation
        return _why_unsupported(module) or (None if chosen == _NAME else f"its experts_implementation is {chosen!r}")

    return {name: why_left(module) for name, module in model.named_modules() if _is_experts(module)}


def _is_experts(module: nn.Module) -> bool:
    """Whether `use_experts_implementation` has decorated its class."""
    return hasattr(type(module), "_apply_gate") and hasattr(vars(module).get("config"), "_experts_implementation")


def _passes(filter: Callable[[str, nn.Module], bool], name: str, module: nn.Module) -> bool:
    try:
        return filter(name, module)
    except AttributeError as error:
        if error.obj is not module:
            raise
        return False  # It was written for linear layers, as `layer.out_features > 10` is.


def _has_gate(module: Any) -> bool:
    return getattr(module, "has_gate", True)


def _parameters(module: Any) -> list[Any]:
    """The two weights, and then their biases or None."""
    names = ["gate_up_proj" if _has_gate(module) else "up_proj", "down_proj"]
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    return [*(getattr(module, name) for name in names), *biases]


def _why_unsupported(module: Any) -> str | None:
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's result"
    parameters = [each for each in _parameters(module) if each is not None]
    if not all(is_plain(each) and each.dtype == parameters[0].dtype for each in parameters):
        return "its weights are not plain, dense tensors of one float type, on a CPU or an NVIDIA GPU"
    return f"it has more than {MAX_EXPERTS:,} experts" if parameters[0].shape[0] > MAX_EXPERTS else None


def _why_not_now(x: Tensor) -> str | None:
    if is_transforming() or needs_pytorchs_operators():
        return "torch.func, forward-mode differentiation and ONNX need PyTorch's operators"
    return None if is_plain(x) else "its input is not a plain, dense tensor of floats"


def _fusible_activation(module: Any) -> str | None:
    gate = vars(module).get("_apply_gate", type(module)._apply_gate)
    if gate is not sys.modules[_INTEGRATION]._default_apply_gate or module.has_bias or not _has_gate(module):
        return None
    activation = module.act_fn
    if isinstance(activation, nn.Module) and not is_unwatched(activation):
        return None
    return known_name(activation)


def _their_default(*arguments: Any) -> Tensor:
    functions = sys.modules[_INTEGRATION].ALL_EXPERTS_FUNCTIONS
    return functions["auto" if "auto" in functions else "grouped_mm"](*arguments)


def _register(integration: ModuleType) -> None:
    integration.ALL_EXPERTS_FUNCTIONS.register(_NAME, forward)


on_import(_INTEGRATION, _register)  # Importing it here would take seconds, from those who never use it.
