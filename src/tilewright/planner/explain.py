"""A choice, told to people."""

from tilewright.planner.choose import Choice
from tilewright.runtimes.base import Device

_CANDIDATES_SHOWN = 8


def explain(choice: Choice, device: Device) -> list[str]:
    lines = [f"Chosen: {choice.ranking[0][1]}, because {choice.reason}."]
    for launch in choice.program.launches:
        kernel = launch.kernel
        shape = f"on {launch.workers} threads" if device.is_host else f"of {kernel.threads} threads"
        lines.append(f"Launch {kernel.name}: {launch.blocks} blocks {shape}, {kernel.shared_bytes:,} bytes each")
    lines += [f"Workspace: {choice.program.workspace_bytes:,} bytes", "Candidates, by estimated time:"]
    lines += [f"  {cost * 1e6:10.1f} µs  {schedule}" for cost, schedule in choice.ranking[:_CANDIDATES_SHOWN]]
    return lines + [f"Not {family}, because {fault}." for family, fault in choice.refusals.items()]
