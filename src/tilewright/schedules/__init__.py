"""The matrix-multiply algorithms. A schedule sees a problem and a target, never a device or source text."""
