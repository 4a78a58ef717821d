"""The bound on the caches that make a repeated call cheap."""

from collections import deque
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


class Allowance:
    """So many entries, shared by any number of dictionaries: a limit on each would multiply where they nest.

    The oldest entry goes first, however often it is used. That costs a hit nothing, and needs no lock.
    """

    def __init__(self, most: int) -> None:
        self.most = most
        self._entries = deque[tuple[dict[Any, Any], Any]]()

    def remember(self, cache: dict[_Key, _Value], key: _Key, value: _Value) -> _Value:
        self._entries.append((cache, key))
        cache[key] = value
        if len(self._entries) > self.most:
            holder, oldest = self._entries.popleft()
            holder.pop(oldest, None)
        return value


OPTIONS, LAYOUTS, CALLS, LAUNCHERS = Allowance(256), Allowance(4096), Allowance(4096), Allowance(8192)
