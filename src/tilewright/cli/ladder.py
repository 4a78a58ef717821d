"""tilewright ladder."""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from tilewright.bench.ladder import SIZES, STEPS, Ladder, StepResult, source_of
from tilewright.bench.timing import Timeline
from tilewright.cli import display
from tilewright.cli.files import require_extension
from tilewright.cli.options import AsJson, DeviceName, TraceFile, best_device, is_software
from tilewright.compiler.target import GpuTarget
from tilewright.errors import UnavailableError
from tilewright.export.targets import AbsentDevice, named_target
from tilewright.runtimes.base import Device
from tilewright.runtimes.extras import importing

_FIRST_OF_OURS = 12
_STAND_INS = {"cuda": "sm_90", "opencl": "opencl", "webgpu": "wgsl"}
"""For each interface, the target whose source is printed if it has no device here."""
_LEAST_SHARED_BYTES = 32 << 10
"""Double buffering needs more than the 16 KiB that WebGPU promises."""
_HEADERS = ("step", "idea", "ms", "GFLOP/s", "gain", "error", "verdict")
_SIZE_HELP = ", ".join(f"{number}: {shape}" for number, shape in enumerate(SIZES))


def ladder(
    device: DeviceName = None,
    step: Annotated[
        int | None, Option(min=1, max=len(STEPS), envvar="MATMUL_VERSION", help="Run only this step.")
    ] = None,
    size: Annotated[int | None, Option(min=0, max=2, envvar="MATMUL_SIZE", help=_SIZE_HELP)] = None,
    source: Annotated[bool, Option("--source", help="Print the step's source. It needs no device.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw a chart: .png, .svg or .pdf.")] = None,
    trace: TraceFile = None,
    as_json: AsJson = False,
) -> None:
    """Climb from a naive GPU kernel to the tuned one, checking and timing each step."""
    if source and step is None:
        raise ValueError("--source: say which step to print, with --step")
    require_extension(trace, "--trace", ".json")
    if plot:
        _require_drawable(plot)
    chosen = _device_to_print_for(device) if source else best_device(device, or_software=True)
    if size is None:
        size = 1 if is_software(chosen) else 2
    shape = SIZES[size]
    steps = STEPS if step is None else STEPS[step - 1 : step]
    if source:
        print(source_of(steps[0], chosen, shape))
        return

    runner, timeline = Ladder(chosen, shape), Timeline(chosen)
    results = [runner.run(each, timeline) for each in display.with_progress(steps, lambda each: each.idea)]
    rows = [_describe(result, results, 2 * math.prod(shape)) for result in results]
    reports = [result.report for result in results if result.report is not None]
    title = f"{display.title(chosen)}, {shape}"
    if as_json:
        display.print_json(display.describe_device(chosen) | shape._asdict() | {"steps": rows})
    else:
        print(title)
        display.print_table(_HEADERS, map(_cells, rows, results), numeric=("step", "ms", "GFLOP/s"))
        for row in rows:
            if remark := row["remark"] if row.get("ok", True) else row["report"]:
                print(f"Step {row['step']}: {remark}")
        display.print_caveats(reports)
    if trace:
        timeline.write(trace)
    if plot:
        _draw(title, [row for row in rows if row["gflops"]], plot)
    raise Exit(not all(reports))


def _device_to_print_for(name: str | None) -> Device:
    name = name or os.environ.get("TILEWRIGHT_DEVICE")
    try:
        device = best_device(name, or_software=True)
    except UnavailableError:
        return _stand_in(str(name).partition(":")[0])
    if device.name.startswith("emulator"):  # It refuses large products.
        return AbsentDevice(device.name, device.target)
    return _stand_in("webgpu") if device.is_host and not name else device


def _stand_in(interface: str) -> Device:
    target = named_target(name := _STAND_INS[interface])
    assert isinstance(target, GpuTarget)
    print(f"No such {interface} device is here, so this source is for a stand-in ({name}).", file=sys.stderr)
    return AbsentDevice(name, replace(target, shared_bytes=max(target.shared_bytes, _LEAST_SHARED_BYTES)))


def _describe(result: StepResult, results: list[StepResult], flops: int) -> dict[str, Any]:
    step, kernel, seconds, report, remark = result
    before = next((each.seconds for each in results if each.step.number == step.builds_on), None)
    return {
        "step": step.number,
        "idea": step.idea,
        "kernel": kernel,
        "ms": seconds and seconds * 1e3,
        "gflops": flops / seconds / 1e9 if seconds and report else None,
        "builds_on": step.builds_on,
        "gain": before / seconds if before and seconds else None,
        "remark": remark,
    } | ({} if report is None else display.describe_report(report))


def _cells(row: dict[str, Any], result: StepResult) -> list[str]:
    figures = [_three_digits(row[name]) if row[name] else "" for name in ("ms", "gflops")]
    gain = f"{_three_digits(row['gain'])}× of {row['builds_on']}" if row["gain"] else ""
    unchecked = "", "cannot run" if row["ms"] is None else "no result"
    checked = unchecked if result.report is None else display.error_and_verdict(result.report)
    return [str(row["step"]), row["idea"], *figures, gain, *checked]


def _three_digits(figure: float) -> str:
    """At least three significant digits, however small it is, and no exponent."""
    decimals = max(0, 2 - math.floor(math.log10(figure)))
    return f"{figure:,.{decimals}f}"


def _require_drawable(path: Path) -> None:
    """Better now than after every step has run."""
    with importing("matplotlib", "plot", "--plot"):
        import matplotlib
        import matplotlib.figure
    formats = matplotlib.backend_bases.FigureCanvasBase.get_supported_filetypes()
    if path.suffix and path.suffix[1:].lower() not in formats:
        raise ValueError(f"--plot: expected a name such as chart.png, chart.svg or chart.pdf, but got {path}")


def _draw(title: str, rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.2 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    colours = ["#d9662b" if row["step"] >= _FIRST_OF_OURS else "#6b7f99" for row in rows]
    bars = axes.barh([f"{row['step']}  {row['idea']}" for row in rows], [row["gflops"] for row in rows], color=colours)
    axes.bar_label(bars, fmt=_three_digits, padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.01)
    axes.set_xlabel("GFLOP/s")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.savefig(path, dpi=150)
