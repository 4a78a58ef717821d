"""The locks that a fork waits for, or the child would wait for ever for a thread that it does not have."""

import logging  # noqa: F401 (a fork takes its lock too, which must come after ours: drivers log as they are imported)
import os
import threading

OPENING_DEVICES, USING_LLVM = threading.RLock(), threading.RLock()

if hasattr(os, "register_at_fork"):
    for _lock in (USING_LLVM, OPENING_DEVICES):  # A fork takes the last that was registered first.
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
