"""tilewright bench."""

import statistics
from dataclasses import asdict
from typing import Annotated, Any

import typer

from tilewright.bench.arena import arena_for
from tilewright.bench.overheads import measure_overheads
from tilewright.bench.race import Outcome, race
from tilewright.bench.timeline import Timeline
from tilewright.cli import options
from tilewright.cli.display import describe_case, describe_report, print_json, print_table, scaled, with_progress
from tilewright.ir.types import DType
from tilewright.runtimes.base import Device

_CPU_SHAPES = ("256x256x256", "1024x1024x1024", "2048x2048x2048", "128x3072x768", "16x4096x4096", "1x4096x4096")
_SOFTWARE_SHAPES = ("256x256x256", "128x768x192", "1x1024x1024")
_SKINNY = 16
_GPU_SHAPES = ("4096x8192x4096", "4096x4096x4096", "8192x8192x8192", "4096x14336x4096")


def bench(
    device: options.DeviceName = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    layouts: options.Layouts = None,
    epilogue: options.EpilogueText = None,
    operands: options.Operands = None,
    gate: options.Gate = None,
    schedule: options.ScheduleName = None,
    rounds: Annotated[int, typer.Option(min=1, help="How many turns each side gets.")] = 6,
    turn: Annotated[float, typer.Option(min=0, max=60, help="The seconds in each turn.")] = 0.04,
    compiled: Annotated[bool, typer.Option("--compile", help="Also time torch.compile's max-autotune.")] = False,
    overheads: Annotated[bool, typer.Option("--overheads", help="Measure first calls, host cost and memory.")] = False,
    trace: options.TraceFile = None,
    as_json: options.AsJson = False,
) -> None:
    """Check each product, then time it beside the best peer installed."""
    chosen = options.best_device(device)
    if chosen.most_multiply_adds:
        raise ValueError(f"--device: {chosen.name} has no clock; `tilewright check` runs kernels there")
    usual_shapes, usual_dtype = _usual(chosen)
    cases = options.make_cases(
        shapes or usual_shapes, dtypes or (usual_dtype,), layouts or ("nn", "nt"), epilogue, operands, gate, schedule
    )
    heading = {"device": chosen.name, "description": chosen.description}
    if not as_json:
        print(f"{chosen.name}: {chosen.description}")
    if overheads:
        _overheads(chosen, cases[0].dtype, heading if as_json else None)
        return
    if empty := [case for case in cases if not case.flops]:
        raise ValueError(f"--shape: {empty[0].shape} is empty, so there is nothing to time")

    arena, timeline = arena_for(chosen), Timeline(chosen)
    outcomes = [race(case, arena, rounds, turn, compiled, timeline) for case in with_progress(cases)]
    skinny = [outcome for outcome in outcomes if outcome.seconds and min(outcome.case.shape[:2]) <= _SKINNY]
    bandwidth = arena.copy_bandwidth() if skinny else None
    if as_json:
        print_json(
            heading
            | {"copy_bandwidth": bandwidth, "results": list(map(_describe, outcomes)), "summary": _summary(outcomes)}
        )
    else:
        _print(outcomes)
        for outcome in skinny if bandwidth else ():
            rate, copy = _bytes_per_second(outcome) or 0, bandwidth or 1
            print(f"{outcome.case} reads {scaled(rate, 'B/s')}: {rate / copy:.2f} of a copy's {scaled(copy, 'B/s')}.")
    if trace:
        timeline.write(trace)
    raise typer.Exit(not all(outcome.report.ok for outcome in outcomes))


def _usual(device: Device) -> tuple[tuple[str, ...], str]:
    """Shapes and a type that take well under a minute there."""
    if device.target.name == "sm_90a":
        return _GPU_SHAPES, "bf16"
    return _SOFTWARE_SHAPES if options.is_software(device) else _CPU_SHAPES, "f32"


def _overheads(device: Device, dtype: DType, json_heading: dict[str, str] | None) -> None:
    found = measure_overheads(device, dtype)
    if json_heading:
        print_json(json_heading | {"dtype": dtype.name, "overheads": [each._asdict() for each in found]})
    else:
        print_table(
            (dtype.name, "measured"), ((what, f"{value:.3g} {unit}") for what, value, unit in found), ("measured",)
        )


def _bytes_per_second(outcome: Outcome) -> float | None:
    return outcome.seconds and outcome.case.input_bytes / outcome.seconds


def _describe(outcome: Outcome) -> dict[str, Any]:
    rate = outcome.seconds and outcome.case.flops / outcome.seconds
    timing = {
        "seconds": outcome.seconds,
        "flops": rate,
        "bytes_per_second": _bytes_per_second(outcome),
        "peers": list(map(asdict, outcome.peers)),
    }
    return describe_case(outcome.case) | {"kernel": outcome.kernel} | describe_report(outcome.report) | timing


def _summary(outcomes: list[Outcome]) -> dict[str, dict[str, float]]:
    ratios: dict[str, list[float]] = {}
    for outcome in outcomes:
        for peer in outcome.peers:
            ratios.setdefault(peer.name, []).append(peer.ratio)
    return {
        name: {"geometric_mean": statistics.geometric_mean(each), "lowest": min(each)} for name, each in ratios.items()
    }


def _print(outcomes: list[Outcome]) -> None:
    rows = []
    for outcome in outcomes:
        case, seconds = outcome.case, outcome.seconds
        own = [str(case), *((scaled(seconds, "s"), scaled(case.flops / seconds, "")) if seconds else ("FAILED", ""))]
        error = f"{outcome.report.relative_error:.1e}"
        for peer in [(each.name, scaled(each.seconds, "s"), f"{each.ratio:.3f}×") for each in outcome.peers] or [
            ("none", "", "")
        ]:
            rows.append([*own, *peer, error])
            own, error = [""] * len(own), ""
    headers = ("MxNxK", "time", "FLOP/s", "peer", "its time", "ratio", "error")
    print_table(headers, rows, numeric=("time", "FLOP/s", "its time", "ratio"))
    for name, ratios in _summary(outcomes).items():
        print(f"Speed over {name}: geometric mean {ratios['geometric_mean']:.3f}×, lowest {ratios['lowest']:.3f}×.")
    for outcome in outcomes:
        if not outcome.report.ok or outcome.report.sampled:
            print(f"{outcome.case}: {outcome.report}")
