"""The matrix-multiply algorithms. A schedule sees a problem and a target, never a device or source text."""

from tilewright.schedules.portable.direct import Direct
from tilewright.schedules.portable.simt import Simt

__all__ = ["Direct", "Simt"]
