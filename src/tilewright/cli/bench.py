"""tilewright bench."""

import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Annotated, Any

from typer import Exit, Option

from tilewright.bench.benchmark import CPU_PEERS, Benchmark, Result, harnesses_for
from tilewright.bench.harness import import_peer
from tilewright.bench.overheads import measure_overheads
from tilewright.bench.timing import Timeline
from tilewright.cli import display
from tilewright.cli.display import print_json, print_table, scaled
from tilewright.cli.files import require_extension
from tilewright.cli.options import AsJson, Options, Texts, TraceFile, best_device, is_software, with_options
from tilewright.gemm.problem import QUANTISING_PRECISIONS
from tilewright.runtimes.base import Device

_CPU_SHAPES = ("256x256x256", "1024x1024x1024", "2048x2048x2048", "128x3072x768", "16x4096x4096", "1x4096x4096")
_SOFTWARE_SHAPES = ("256x256x256", "128x768x192", "1x1024x1024")
_GPU_SHAPES = ("4096x8192x4096", "4096x4096x4096", "8192x8192x8192", "4096x14336x4096")
_QUANTISED_SHAPES = ("1x4096x4096", "16x4096x4096", "256x4096x4096")
_QUANTISED_SOFTWARE_SHAPES = ("1x1024x1024", "128x768x256")
_SKINNY = 16
_ALIGNED = "geometric_mean_n_multiple_of_8"
_FASTEST = "the fastest peer"


@with_options()
def bench(
    options: Options,
    rounds: Annotated[int, Option(min=1, help="How many turns each side gets.")] = 6,
    turn: Annotated[float, Option(min=0, max=60, help="The seconds in each turn.")] = 0.04,
    peers: Annotated[Texts, Option("--peer", metavar="|".join(CPU_PEERS), help="On the CPU: only this peer.")] = None,
    seed: Annotated[int, Option(min=0, help="Of drawn shapes, and of groups' sizes.")] = 0,
    back_to_back: Annotated[bool, Option("--back-to-back", help="On a GPU: no other kernel between products.")] = False,
    packed: Annotated[bool, Option("--pack", help="Give Tilewright B as tw.pack lays it out.")] = False,
    compiled: Annotated[bool, Option("--compile", help="Also time torch.compile's max-autotune.")] = False,
    overheads: Annotated[bool, Option("--overheads", help="Measure first calls, host cost and memory.")] = False,
    trace: TraceFile = None,
    as_json: AsJson = False,
) -> None:
    """Check each product, then time it beside the best peer installed."""
    require_extension(trace, "--trace", ".json")
    device = best_device(options.device)
    if device.max_multiply_adds:
        raise ValueError(f"--device: {device.name} has no clock; `tilewright check` runs kernels there")
    for peer in peers or ():
        _require_peer(peer, device)
    rows = options.rows(_usual_shapes(device, bool(options.formats)), seed, device)
    cases = [replace(case, is_packed=packed) for case in options.cases(rows, options.usual_dtypes(device))]
    if packed and (overheads or options.formats):
        raise ValueError("--pack times dense weights, and goes with neither --format nor --overheads")
    if packed and (gradients := [case.name for case in cases if case.cuts_k]):
        raise ValueError(f"--pack: {gradients[0]} has no weights to pack; add --only forward")
    if overheads and len({dtype for case in cases for dtype in case.dtypes}) > 1:
        raise ValueError("--overheads measures one --dtype at a time")
    if options.precision.lower() in QUANTISING_PRECISIONS and not options.formats:
        raise ValueError(f"--precision: {options.precision} needs quantised weights, so give a --format")
    if overheads and options.formats:
        raise ValueError("--overheads measures dense products, and takes no --format")
    if not as_json:
        print(display.title(device))
    if overheads:
        dtype, found = cases[0].dtype.name, measure_overheads(device, cases[0].dtype)
        if as_json:
            print_json(display.describe_device(device) | {"dtype": dtype, "overheads": [x._asdict() for x in found]})
        else:
            print_table((dtype, "measured"), ((x.what, f"{x.value:.3g} {x.unit}") for x in found), ("measured",))
        return
    if empty := [case for case in cases if not case.flops]:
        raise ValueError(f"--shape: {empty[0].shape} is empty, so there is nothing to time")

    harnesses, in_context = harnesses_for(device, peers or CPU_PEERS), not (back_to_back or device.is_host)
    benchmark = Benchmark(harnesses, rounds, turn, compiled, Timeline(device), in_context)
    benchmark.compile_ahead(cases)
    results = [benchmark.run(case) for case in display.with_progress(cases)]
    skinny = [(each.case, each.seconds) for each in results if each.seconds and min(each.case.shape[:2]) <= _SKINNY]
    bandwidth = benchmark.harnesses[-1].copy_bandwidth() if skinny else None
    if as_json:
        content = {"copy_bandwidth": bandwidth, "results": list(map(_describe, results)), "summary": _summary(results)}
        groups = [{"suite": x, "dtype": y, "summary": _summary(each)} for (x, y), each in _groups(results).items()]
        layouts = {layout: _summary(members) for layout, members in _by_layout(results).items()}
        settings = {"packed": packed, "in_context": in_context}
        print_json(display.describe_device(device) | content | settings | {"groups": groups, "layouts": layouts})
    else:
        _print(results)
        if in_context:
            print("Each time includes a small unrelated kernel before the product; --back-to-back leaves it out.")
    if bandwidth and not as_json:
        for case, seconds in skinny:
            rate = case.input_bytes / seconds
            print(f"{case} reads {scaled(rate, 'B/s')}: {rate / bandwidth:.2f} of a copy's {scaled(bandwidth, 'B/s')}.")
    if trace:
        benchmark.timeline.write(trace)
    raise Exit(not all(result.report.ok for result in results))


def _require_peer(name: str, device: Device) -> None:
    if name not in CPU_PEERS:
        raise ValueError(f"--peer: expected {' or '.join(CPU_PEERS)}, but got {name!r}")
    if not device.is_host:
        raise ValueError(f"--peer chooses among the CPU's peers, but the device is {device.name}")
    if import_peer(name) is None:
        raise ValueError(f"--peer: {name} is not installed")


def _usual_shapes(device: Device, is_quantised: bool) -> tuple[str, ...]:
    """They take well under a minute there."""
    if is_quantised:
        return _QUANTISED_SOFTWARE_SHAPES if is_software(device) else _QUANTISED_SHAPES
    if device.target.name == "sm_90a":
        return _GPU_SHAPES
    return _SOFTWARE_SHAPES if is_software(device) else _CPU_SHAPES


def _describe(result: Result) -> dict[str, Any]:
    case, kernel, report, seconds, peers, too_slow = result
    rates = {"flops": seconds and case.flops / seconds, "bytes_per_second": seconds and case.input_bytes / seconds}
    rates["weight_bytes_per_second"] = seconds and case.weight_bytes / seconds
    timing = {"seconds": seconds, **rates, "peers": [peer._asdict() for peer in peers], "too_slow": too_slow}
    return display.describe_case(case) | {"kernel": kernel} | display.describe_report(report) | timing


def _groups(results: list[Result]) -> dict[tuple[str, str], list[Result]]:
    """By suite and type."""
    groups = defaultdict(list)
    for result in results:
        groups[result.case.suite, result.case.dtype_name].append(result)
    return groups


def _by_layout(results: list[Result]) -> dict[str, list[Result]]:
    layouts = dict.fromkeys(result.case.layout for result in results)
    return {layout: [result for result in results if result.case.layout == layout] for layout in layouts}


def _summary(results: list[Result]) -> dict[str, dict[str, float]]:
    by_peer, summary = defaultdict(list), {}
    for result in results:
        for peer in result.peers:
            by_peer[peer.name].append((result.case.shape.n, peer.ratio))
    if len(by_peer) > 1:
        by_peer[_FASTEST] = [(x.case.shape.n, min(peer.ratio for peer in x.peers)) for x in results if x.peers]
    for name, pairs in by_peer.items():
        ratios, aligned = [ratio for _, ratio in pairs], [ratio for n, ratio in pairs if n % 8 == 0]
        summary[name] = {"geometric_mean": statistics.geometric_mean(ratios), "lowest": min(ratios)}
        if 0 < len(aligned) < len(ratios):
            summary[name][_ALIGNED] = statistics.geometric_mean(aligned)
    return summary


def _print(results: list[Result]) -> None:
    rows, rates = [], ["FLOP/s", "weights B/s"] if results[0].case.format else ["FLOP/s"]
    for case, _, report, seconds, peers, too_slow in results:
        amounts = (case.flops, case.weight_bytes)[: len(rates)]
        speeds = [scaled(amount / seconds, "") if seconds else "" for amount in amounts]
        own, error = [str(case), scaled(seconds, "s") if seconds else "FAILED", *speeds], f"{report.relative_error:.1e}"
        if not peers and not too_slow:
            rows.append([*own, "none", "", "", error, ""])
        for peer in peers:
            its_error = "" if peer.error is None else f"{peer.error:.1e}"
            rows.append([*own, peer.name, scaled(peer.seconds, "s"), f"{peer.ratio:.3f}×", error, its_error])
            own, error = [""] * len(own), ""
        for name in too_slow:
            rows.append([*own, name, "too slow", "", error, ""])
            own, error = [""] * len(own), ""
    headers = ["MxNxK", "time", *rates, "peer", "its time", "ratio", "error"]
    if any(row[-1] for row in rows):
        headers.append("its error")
    print_table(headers, (row[: len(headers)] for row in rows), numeric=("time", *rates, "its time", "ratio"))
    if len(groups := _groups(results)) > 1:
        for group, members in groups.items():
            _print_summary(members, f" ({' '.join(filter(None, group))})")
    if len(layouts := _by_layout(results)) > 1:
        for layout, members in layouts.items():
            _print_summary(members, f" ({layout})")
    _print_summary(results, "")
    display.print_caveats([result.report for result in results])
    for result in results:
        if not result.report.ok:
            print(f"{result.case}: {result.report}")


def _print_summary(results: list[Result], scope: str) -> None:
    for name, ratios in _summary(results).items():
        aligned = f" ({ratios[_ALIGNED]:.3f}× where N is a multiple of 8)" if _ALIGNED in ratios else ""
        mean, lowest = ratios["geometric_mean"], ratios["lowest"]
        print(f"Speed over {name}{scope}: geometric mean {mean:.3f}×{aligned}, lowest {lowest:.3f}×.")
