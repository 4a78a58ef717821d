"""What a product fuses is a hashable record, so it is traced once and not at every call."""

from functools import lru_cache
from typing import Any, Protocol

from tilewright.api.request import Request, make_request


class Fusion(Protocol):
    def __hash__(self) -> int: ...

    def options(self) -> dict[str, Any]:
        """Its `epilogue`, and its `activation` if it is gated."""


@lru_cache(1024, typed=True)  # Named tuples of two classes can be equal.
def traced_request(fused: Fusion, operands: int, precision: str) -> Request:
    """Its inputs are stand-ins."""
    options = fused.options()
    up, arrays = object() if options.get("activation") else None, [object() for _ in range(operands)]
    return make_request(None, None, up=up, operands=arrays, precision=precision, **options)
