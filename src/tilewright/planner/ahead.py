"""Loads programs ahead of their calls. One thread plans and writes, which is Python's work, while others compile."""

import gc
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from tilewright.compiler.ir.nodes import Kernel
from tilewright.planner.planner import Planner
from tilewright.runtimes.base import Device


def load_ahead(work: Iterable[tuple[Planner, range]]) -> None:
    """Each planner comes with its values of M."""
    work = list(work)
    started: set[tuple[Device, Kernel]] = set()
    compilers, to_keep = ThreadPoolExecutor(max((planner.device.compilers for planner, _ in work), default=1)), []
    try:
        for planner, ms in work:
            for m in planner.representatives(ms):
                to_keep.append((planner, m))
                programs = planner.range_of(m).programs
                program = programs.general or programs.at(m)
                for launch in program.launches:
                    if (planner.device, launch.kernel) not in started:
                        started.add((planner.device, launch.kernel))
                        compilers.submit(planner.device.load, program._replace(launches=(launch,)))
        compilers.shutdown()
    finally:
        compilers.shutdown(wait=False, cancel_futures=True)
    # A kernel that failed fails again here, where the planner may know of another.
    for planner, m in to_keep:
        planner.keep(m)
    # So many new objects make a full collection due. It takes 0.1 s, and would otherwise fall in a later call.
    gc.collect()
