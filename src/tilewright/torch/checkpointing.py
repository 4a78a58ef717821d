"""A checkpoint runs its function again in the backward pass, and that must save the same tensors as the first run.

What is fused saves other tensors. So the second run must fuse what the first did, though a hook or a mode may have come
or gone in between.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch._C._autograd import _top_saved_tensors_default_hooks

_Answer = TypeVar("_Answer")
_Answers = dict[Hashable, list[Any]]

_GIVEN: WeakKeyDictionary[Any, _Answers] = WeakKeyDictionary()
"""By each checkpoint's frame: its first run's answers."""
_TO_REPEAT: WeakKeyDictionary[Any, _Answers] = WeakKeyDictionary()
"""By each later run's hook: the answers that it has yet to ask for."""


def as_in_first_run(subject: Any, decide: Callable[..., _Answer], *arguments: Any) -> _Answer:
    """`decide(*arguments)`; but while a checkpoint is recomputed, what that gave for this subject at first."""
    if (pack := _pack_hook()) is None:
        return decide(*arguments)
    key = id(subject), decide
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    if "frame" in cells:
        answer = decide(*arguments)
        _GIVEN.setdefault(cells["frame"].cell_contents, {}).setdefault(key, []).append(answer)
        return answer
    if pack not in _TO_REPEAT:
        given = _GIVEN.get(cells["target_frame_ref"].cell_contents(), {})
        _TO_REPEAT[pack] = {each: [*answers] for each, answers in given.items()}
    answers: list[_Answer] = _TO_REPEAT[pack].get(key, [])
    return answers.pop(0) if answers else decide(*arguments)


def is_checkpointed() -> bool:
    return _pack_hook() is not None


def _pack_hook() -> Any:
    hooks = None if torch.compiler.is_compiling() else _top_saved_tensors_default_hooks(True)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    return inspect.unwrap(hooks[0])
