"""The cores and the memory that this process may use. What a system does not report sets no limit."""

import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_SURELY_FITS_BYTES = 64 << 20
"""Asking the system takes longer than many a product."""


def usable_cores(others: Iterable[int] = ()) -> int:
    """Those of the main thread and these others, within any quota."""
    cores = (
        len({*os.sched_getaffinity(os.getpid()), *others}) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for folder in _control_groups("cpu"):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota, period] if quota and period:
                cores = min(cores, math.ceil(quota / period))
    return cores


def require_host_memory(size: int, what: str) -> None:
    """Linux and macOS may grant memory that does not exist, and kill the process once it has filled what does."""
    if size > _SURELY_FITS_BYTES and size > (limit := _memory_bytes()):
        raise MemoryError(f"{what} needs {size:,} bytes, and this process can have at most {limit:,}")


def _memory_bytes() -> int:
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):  # Windows grants only what it can supply.
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            limits.append(pages * os.sysconf("SC_PAGE_SIZE"))
    for folder in _control_groups("memory"):
        limits += _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")
    swap = sum(int(line.split()[1]) << 10 for line in _lines(_PROC / "meminfo") if line.startswith("SwapTotal:"))
    return min(min(limits) + swap, sys.maxsize)


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders, of either version, that hold a container's or a job's limits: this process's and those above it."""
    for line in _lines(_PROC / "self" / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            group = PurePosixPath(path.lstrip("/"))
            yield from (root / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Without the "max" or the -1 that stands for no limit."""
    return [int(word) for file in files for line in _lines(file) for word in line.split() if word.isdecimal()]


def _lines(file: Path) -> list[str]:
    try:
        return os.fsdecode(file.read_bytes()).splitlines()
    except OSError:
        return []
