"""tilewright tune."""

import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.strided import Strided
from tilewright.bench.cases import Case
from tilewright.bench.shape_files import printable
from tilewright.cli.display import describe_case, describe_device, print_json, print_table, scaled
from tilewright.cli.files import require_extension, write_files
from tilewright.cli.options import INTERRUPTED, AsJson, Options, best_device, with_options
from tilewright.planner import store
from tilewright.planner.tuned import is_key, record_of
from tilewright.runtimes.base import DEFAULT_STREAM, Device
from tilewright.tuning.tune import search


@with_options()
def tune(
    options: Options,
    budget: Annotated[float, Option(metavar="SECONDS", help="For each case.")] = 30,
    imports: Annotated[list[Path] | None, Option("--import", metavar="FILE", help="Add these results first.")] = None,
    export: Annotated[Path | None, Option("--export", metavar="FILE", help="Write all the results, last.")] = None,
    listing: Annotated[bool, Option("--list", help="Show the stored results.")] = False,
    as_json: AsJson = False,
) -> None:
    """Find the fastest kernel for each product, and store it for later calls."""
    has_shapes = options.shapes or options.suites or options.shape_files or options.only
    if not (has_shapes or imports or export or listing):
        raise ValueError("give --shape, --suite or --shapes to tune; or --list, --export or --import")
    require_extension(export, "--export", ".json")
    if export and (export.is_dir() or not export.parent.is_dir()):  # Better now than after hours of tuning.
        raise ValueError(f"--export: {export} must be a file in a folder that exists")
    device = best_device(options.device) if has_shapes else None
    cases = options.cases(options.rows(device=device), options.usual_dtypes(device)) if device else []
    if empty := [case for case in cases if not case.flops]:
        raise ValueError(f"--shape: {empty[0].shape} is empty, so there is nothing to tune")

    content: dict[str, Any] = {}
    if imports:
        content["imported"] = _import(imports)
    if device:
        content |= _tune_all(cases, device, budget)
    if export or listing:
        entries, damaged = store.all_entries()
        for path in damaged:
            print(f"tilewright: {path} is damaged, and is left out", file=sys.stderr)
        if export:
            write_files({export: lambda file: file.write(store.render(entries))})
            content["exported"] = len(entries)
        if listing:
            content["entries"] = [{name: each[name] for name in each if name != "trials"} for each in entries]
    if as_json:
        print_json(content)
    else:
        _print(content)
    raise Exit(INTERRUPTED if content.get("interrupted") else 0)


def _import(paths: list[Path]) -> int:
    """Nothing is added unless every file can be read."""
    entries = []
    for path in paths:
        try:
            entries += store.parse(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"--import: {path} cannot be used: {error}") from None
    for entry in entries:
        store.merge(entry)
    if unused := sum(not is_key(entry["key"]) for entry in entries):
        print(f"tilewright: no call can match the key of {unused} of the entries; they are only kept", file=sys.stderr)
    return len(entries)


def _tune_all(cases: list[Case], device: Device, budget: float) -> dict[str, Any]:
    results, interrupted = [], False
    try:
        for number, case in enumerate(cases, 1):
            results.append(_tune_one(case, device, budget, f"{number}/{len(cases)} {case}"))
    except KeyboardInterrupt:
        interrupted = True
    ratios = [each["ratio"] for each in results if each["ratio"]]
    summary = {"mean_ratio": statistics.mean(ratios), "highest_ratio": max(ratios)} if ratios else {}
    unfinished = sum(each["tried"] < each["candidates"] for each in results)
    content = {"results": results, "summary": summary, "unfinished": unfinished, "interrupted": interrupted}
    return describe_device(device) | content


def _tune_one(case: Case, device: Device, budget: float, title: str) -> dict[str, Any]:
    # The tuner needs only their layouts, and makes its own data.
    inputs = case.inputs(lambda shape, dtype, _: Array(Strided.empty(shape, dtype, device, DEFAULT_STREAM)), device)
    trials = search(title, budget=budget, device=device, **case.arguments(inputs))
    assert trials is not None
    untuned, tuned = trials.times.get(trials.untuned), trials.winner and trials.times.get(trials.winner)
    return describe_case(case) | {
        "case": str(case),
        "untuned": record_of(trials.untuned),
        "winner": trials.winner and record_of(trials.winner),
        "untuned_seconds": untuned,
        "seconds": tuned,
        "ratio": untuned and tuned and untuned / tuned,
        "candidates": len(trials.estimates),
        "tried": trials.tried,
        "rejected": [{"schedule": record_of(each), "fault": why} for each, why in trials.failures.items()],
    }


def _time(seconds: object) -> str:
    return scaled(value, "s") if (value := store.positive(seconds)) else ""


def _text(value: Any) -> str:
    """Of any JSON, since stored entries may come from anywhere."""
    if isinstance(value, dict) and "family" in value:
        fields = ", ".join(f"{name}={_text(each)}" for name, each in value.items() if name != "family")
        return printable(f"{value['family']}({fields})")
    if isinstance(value, dict):
        return printable(", ".join(f"{name} {each}" for name, each in value.items()))
    return "" if value is None else printable(str(value))


def _print(content: dict[str, Any]) -> None:
    if "imported" in content:
        print(f"Imported {content['imported']} into {store.store_folder()}")
    if "results" in content:
        _print_results(content)
    if content.get("entries"):
        numeric = ("untuned", "tuned")
        print_table(("device", "shape", "arrays", "winner", *numeric), map(_entry_cells, content["entries"]), numeric)
    if "entries" in content:
        print(f"{len(content['entries'])} stored in {store.store_folder()}")
    if "exported" in content:
        print(f"Exported {content['exported']}.")


def _entry_cells(entry: store.Entry) -> list[str]:
    fields = (entry["key"].get("device"), entry["shape"], entry["key"].get("arrays"), entry.get("winner"))
    return [*map(_text, fields), _time(entry.get("untuned_seconds")), _time(entry.get("seconds"))]


def _result_cells(result: dict[str, Any]) -> list[str]:
    times = (_time(result["untuned_seconds"]), _time(result["seconds"]))
    ratio = f"{result['ratio']:.3f}×" if result["ratio"] else ""
    return [result["case"], *times, ratio, f"{result['tried']}/{result['candidates']}", _text(result["winner"])]


def _print_results(content: dict[str, Any]) -> None:
    print(f"{content['device']}: {content['description']}")
    numeric = ("untuned", "tuned", "ratio", "tried")
    print_table(("case", *numeric, "winner"), map(_result_cells, content["results"]), numeric)
    for each in content["results"]:
        for rejected in each["rejected"]:
            print(f"{each['case']}: rejected {_text(rejected['schedule'])}: {_text(rejected['fault'])}")
    if summary := content["summary"]:
        print(f"Untuned time over tuned: mean {summary['mean_ratio']:.3f}×, highest {summary['highest_ratio']:.3f}×.")
    if content["unfinished"]:
        print(f"The budget ran out in {content['unfinished']} of {len(content['results'])} cases; tune again to go on.")
    if content["interrupted"]:
        print("Interrupted. What was measured is stored, and the same command goes on from there.")
