"""Fuses the head of a transformers language model with its loss.

A fused model's class changes to a subclass. While that runs with labels and gradients, its head gives lazy logits.
Whatever is not their plain cross-entropy computes them. Only transformers' own code is given them.

Pickled models name this module's `blank_model`, so that must stay here.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize

from tilewright.api.arrays.torch_kind import PLAIN_TYPES
from tilewright.torch.checkpointing import is_checkpointed
from tilewright.torch.dispatch import is_recorded
from tilewright.torch.layers import Linear
from tilewright.torch.loss.lazy import HeadCall
from tilewright.torch.loss.output import conceal
from tilewright.torch.observers import is_eager, is_real, is_unwatched
from tilewright.torch.quantised.layer import Quantised
from tilewright.torch.rules import is_plain
from tilewright.torch.subclasses import derive_in_disguise

_NEEDED_LOGITS: WeakSet[nn.Module] = WeakSet()
"""The heads whose latest lazy logits met no loss that could be fused."""


def fuse(model: nn.Module) -> None:
    """Fuses each accelerated head that can be."""
    for _, owner, head in _heads(model):
        if not (_is_fused(owner) or _why_not_owner(owner) or _why_not_head(head)):
            original: Any = type(owner)
            owner.__class__ = _fused(original)


def survey(model: nn.Module) -> dict[str, str | None]:
    """By each head's name: None if it is fused with its loss, and otherwise why not."""
    reasons: dict[str, str | None] = {}
    for name, owner, head in _heads(model):
        if reasons.get(name, "") is not None:  # A model and one inside it may share a head.
            reasons[name] = _why_not_head(head) or _why_unfused(owner, head)
    return reasons


def restore(model: nn.Module) -> None:
    for module in model.modules():
        if original := vars(type(module)).get("_unfused"):
            module.__class__ = original


def _heads(model: nn.Module) -> Iterator[tuple[str, Any, nn.Module]]:
    """Each one's name, the language model that it belongs to, and the head."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    names = {module: name for name, module in model.named_modules()}
    for owner in names:
        if isinstance(owner, pretrained) and (head := _head_of(owner)) in names:
            yield names[head], owner, head


def _head_of(owner: Any) -> Any:
    try:
        return owner.get_output_embeddings()
    except (AttributeError, NotImplementedError):  # Some pass the question on to a part that has no answer.
        return None


def _is_fused(owner: nn.Module) -> bool:
    return hasattr(type(owner), "_unfused")


def _why_unfused(owner: nn.Module, head: nn.Module) -> str | None:
    if not _is_fused(owner):
        return _why_not_owner(owner) or "its model is not accelerated"
    if reason := _why_not_private(owner, head):
        return reason
    return "its model's latest loss was not the plain cross-entropy of its logits" if head in _NEEDED_LOGITS else None


def _why_not_owner(owner: nn.Module) -> str | None:
    if "labels" not in inspect.signature(type(owner).forward).parameters:
        return "its model takes no labels"
    return "its model's forward has been replaced" if "forward" in vars(owner) else None


def _why_not_head(head: Any) -> str | None:
    if isinstance(head, Quantised):
        return "it is quantised"
    if not isinstance(head, nn.Linear):
        return f"it is a {type(head).__module__}.{type(head).__name__}, and not an nn.Linear"
    if getattr(head, "_is_fsdp_managed_module", False) or not all(map(_is_whole, head.parameters())):
        return "its weight is sharded, or not a plain tensor"
    if parametrize.is_parametrized(head):
        return "its weight is parametrised"
    if type(head).forward is not Linear.forward:
        return "it is not accelerated"
    if head.batch_invariant:
        return "it is batch-invariant"
    return None if is_unwatched(head) else "it has hooks, or its forward has been replaced"


def _why_not_private(owner: Any, head: nn.Module) -> str | None:
    """Why code other than transformers' own would meet the logits before the model returns, if it would."""
    holders = _holders(owner, head)
    if not all(_is_from("transformers", getattr(type(x), "_unfused", type(x)).forward) for x in holders):
        return "its model's forward is not transformers' own"
    # Without either of these, asking for it logs a warning, and gives transformers' default.
    losses = [x.loss_function for x in holders if getattr(x, "loss_type", None) or hasattr(x, "_loss_function")]
    if not (all(_is_from("transformers", each) for each in losses) and _is_from("torch", functional.cross_entropy)):
        return "its model's loss function has been replaced"
    return None if all(map(is_unwatched, holders[1:])) else "a module that holds it has hooks, or a replaced forward"


def _holders(module: nn.Module, head: nn.Module) -> list[nn.Module]:
    """The modules from this one down to the head's parent, or none."""
    if head in (children := list(module.children())):
        return [module]
    return next(([module, *inner] for child in children if (inner := _holders(child, head))), [])


def _is_from(package: str, function: Any) -> bool:
    """With all that it wraps. A wrapper takes the `__module__` of that, so only its globals tell."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(f"{package}."):
        return False
    return not hasattr(function, "__wrapped__") or _is_from(package, function.__wrapped__)


def _is_whole(tensor: Any) -> bool:
    return type(tensor) in PLAIN_TYPES and is_plain(tensor)


@cache
def _fused(original: Any) -> type:
    labels_at = list(inspect.signature(original.forward).parameters).index("labels") - 1

    @wraps(original.forward)  # Trainer and generate read its signature.
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        labels = arguments[labels_at] if len(arguments) > labels_at else named.get("labels")
        head = _head_of(self) if labels is not None and _is_training_eagerly() else None
        if head is None or _why_not_head(head) or _why_not_private(self, head):
            return original.forward(self, *arguments, **named)
        with _lazy_logits(head) as calls:
            output = original.forward(self, *arguments, **named)
        if conceal(output):
            for call in calls:  # Only now, when the loss has freed its chunk of logits.
                call.copy_inputs()
        return output

    return derive_in_disguise(original, blank_model, forward=forward, _unfused=original)


def blank_model(original: type) -> Any:
    """For pickle, which would find the original class by the subclass's name."""
    return object.__new__(_fused(original))


def _is_training_eagerly() -> bool:
    """A traced graph would compute the logits, as one of its results. A checkpoint's second run might."""
    return bool(torch.is_grad_enabled()) and is_eager() and not is_checkpointed()


@contextmanager
def _lazy_logits(head: nn.Module) -> Iterator[list[HeadCall]]:
    """The head keeps its class, and has another `forward` only in here."""
    calls: list[HeadCall] = []
    thread = threading.get_ident()

    def forward(input: Tensor) -> Tensor:
        if not (_is_training_eagerly() and threading.get_ident() == thread and _is_worth_deferring(input, head)):
            return Linear.forward(head, input)
        calls.append(HeadCall(input, head.weight, head.bias))
        return calls[-1].logits()

    vars(head)["forward"] = forward
    try:
        yield calls
    finally:
        vars(head).pop("forward", None)
    if calls:
        (_NEEDED_LOGITS.discard if any(call.has_fused for call in calls) else _NEEDED_LOGITS.add)(head)


def _is_worth_deferring(x: Any, head: nn.Module) -> bool:
    if not is_real(x) or x.is_meta or not x.numel():
        return False
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # A replay would leave computed logits stale.
        return False
    # Lazy logits keep a copy of the weight, so they must stand for something larger.
    return is_recorded(x, head.weight) and bool(x.numel() // x.shape[-1] >= head.in_features)
