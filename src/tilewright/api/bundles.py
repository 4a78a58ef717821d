"""tw.export_bundle: several plans and written kernels in one export."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.api.plans import Plan
from tilewright.api.user_kernels.kernel import Kernel
from tilewright.errors import UnavailableError
from tilewright.export.bundle import export
from tilewright.export.manifest import Source
from tilewright.export.targets import named_target


def export_bundle(
    folder: str | os.PathLike[str],
    target: str | None,
    entries: Mapping[str, Plan | Kernel],
    *,
    name: str = "bundle",
    min_m: int | Mapping[str, int] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Writes plans and written kernels into `folder`, with one header or module, one workspace and one set of threads.

    Args:
        folder: It is made if need be. After an error it is as it was.
        target: Such as "wgsl", "sm_90" or "cpu:aarch64". With None, the plans' one device and their own kernels.
        entries: By the names that their callers will use.
        name: The prefix of every file and symbol.
        min_m: Lets every plan, or those that it names, take any M from this up to its own.
        force: Replaces files of the same names. Without it, they raise `FileExistsError`.

    Returns:
        The manifest.
    """
    plans = _plans(entries)
    least = min_m if isinstance(min_m, Mapping) else dict.fromkeys(plans, min_m)
    if unknown := [each for each in least if each not in plans]:
        raise ValueError(f"min_m: {unknown[0]!r} is not the name of a plan among the entries")
    devices = {plan._device.name for plan in plans.values()}
    if target is None and len(devices) != 1:
        found = f"are on {' and '.join(sorted(devices))}" if devices else "are missing"
        raise ValueError(f"target may be None only if the plans are on one device, but they {found}")
    chosen = None if target is None else named_target(target, argument="target")

    sources: dict[str, Source] = {}
    for own, entry in (plans | dict(entries)).items():  # The plans come first, as they may decide the target.
        try:
            if isinstance(entry, Plan):
                sources[own] = product = entry._exported(target, least.get(own))
                chosen = chosen or product.target
                _ = product.programs  # It may refuse, and here that can be given a name.
            else:
                assert chosen
                sources[own] = entry._exported(chosen)
        except (TypeError, ValueError, UnavailableError) as error:
            error.args = (f"entries[{own!r}]: {error}",)
            raise
    return export({own: sources[own] for own in entries}, Path(folder), name, force)


def _plans(entries: Mapping[str, Plan | Kernel]) -> dict[str, Plan]:
    if not isinstance(entries, Mapping):
        raise TypeError(f"entries must map names to plans and kernels, but is a {type(entries).__name__}")
    if not entries:
        raise ValueError("entries is empty, so there is nothing to export")
    for own, entry in entries.items():
        if not isinstance(entry, Plan | Kernel):
            raise TypeError(
                f"entries[{own!r}] must come from tw.plan or KernelWriter.finish, but is a {type(entry).__name__}"
            )
    return {own: entry for own, entry in entries.items() if isinstance(entry, Plan)}
