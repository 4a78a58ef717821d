"""The matrix-multiply algorithms. A schedule sees a problem and a target, never a device or source text."""

from typing import TYPE_CHECKING

from tilewright.lazy import lazy_names

if TYPE_CHECKING:
    from tilewright.schedules.portable.direct import Direct
    from tilewright.schedules.portable.simt import Simt
else:
    __getattr__, __dir__ = lazy_names(globals(), Direct="portable.direct", Simt="portable.simt")

__all__ = ["Direct", "Simt"]
