"""Loads programs ahead of their calls. One thread plans and writes, which is Python's work, while others compile."""

import gc
import heapq
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from operator import itemgetter

from tilewright.compiler.ir.nodes import Kernel
from tilewright.planner.planner import Planner
from tilewright.runtimes.base import Device

_FULL_COLLECTION_NEAR = 10
"""Python starts none until it has collected the middle generation more times than this."""
_FROZEN_BY_PYTHON = 1000
"""Python 3.12 freezes some hundreds of its own objects. A program's `gc.freeze()` takes many thousands."""


def load_ahead(work: Iterable[tuple[Planner, range]]) -> None:
    """Each planner comes with its values of M."""
    work = list(work)
    started: set[tuple[Device, Kernel]] = set()
    compilers, to_keep = ThreadPoolExecutor(max((planner.device.compilers for planner, _ in work), default=1)), []
    try:
        # Every planner's large Ms come first, so that only quick kernels are left to wait for at the end.
        each_planners = (zip(repeat(planner), planner.representatives(ms)) for planner, ms in work)
        for planner, m in heapq.merge(*each_planners, key=itemgetter(1), reverse=True):
            if planner.has_kept(m):
                continue
            to_keep.append((planner, m))
            programs = planner.range_of(m).programs
            program = programs.general or programs.at(m)
            for launch in program.launches:
                if (planner.device, launch.kernel) not in started:
                    started.add((planner.device, launch.kernel))
                    compilers.submit(planner.device.load, program._replace(launches=(launch,)))
            if gc.get_count()[2] >= _FULL_COLLECTION_NEAR:
                _put_off_full_collection()
        compilers.shutdown()
    finally:
        compilers.shutdown(wait=False, cancel_futures=True)
    # A kernel that failed fails again here, where the planner may know of another.
    for planner, m in to_keep:
        planner.keep(m)
    if to_keep:
        _put_off_full_collection()


def _put_off_full_collection() -> None:
    """So many new objects make one due. With PyTorch loaded it takes 0.1 s, and would stall a later call."""
    if gc.get_freeze_count() > _FROZEN_BY_PYTHON:
        gc.collect()  # What the program has frozen must stay so, and is not walked.
    else:  # This restarts the collector's counts, as a collection would, and walks nothing.
        gc.freeze()
        gc.unfreeze()
