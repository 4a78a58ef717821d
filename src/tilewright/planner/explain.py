"""A choice, told to people."""

from tilewright.planner.choose import Choice
from tilewright.planner.roofline import roofline
from tilewright.runtimes.base import Device

_CANDIDATES_SHOWN = 8


def _against_roofline(choice: Choice, device: Device) -> str:
    arithmetic, memory = floors = roofline(choice.problem, device.target)
    estimate, bound = choice.ranking[0][0], "arithmetic" if arithmetic > memory else "memory"
    return (
        f"Roofline: {arithmetic * 1e6:,.2f} µs of arithmetic and {memory * 1e6:,.2f} µs of memory traffic at nominal "
        f"rates, so {bound} is the limit. The estimate is {estimate * 1e6:,.2f} µs, {estimate / max(floors):.2f}× that."
    )


def explain(choice: Choice, device: Device) -> list[str]:
    lines = [f"Chosen: {choice.ranking[0][1]}, because {choice.reason}.", _against_roofline(choice, device)]
    for launch in choice.program.launches:
        kernel = launch.kernel
        shape = f"on {launch.workers} threads" if device.is_host else f"of {kernel.threads} threads"
        lines.append(f"Launch {kernel.name}: {launch.blocks} blocks {shape}, {kernel.shared_bytes:,} bytes each")
    lines += [f"Workspace: {choice.program.workspace_bytes:,} bytes", "Candidates, by estimated time:"]
    lines += [f"  {cost * 1e6:10.1f} µs  {schedule}" for cost, schedule in choice.ranking[:_CANDIDATES_SHOWN]]
    return lines + [f"Not {family}, because {fault}." for family, fault in choice.refusals.items()]
