"""Tables, progress and JSON."""

import json
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from tilewright.bench.cases import Case
from tilewright.checking.verdict import NOT_CHECKED, Report
from tilewright.runtimes.base import Device
from tilewright.tuning.tune import progress_bar

_UNBOUNDED_WIDTH = 400
_Item = TypeVar("_Item")


def with_progress(items: Sequence[_Item], label: Callable[[_Item], str] = str) -> Generator[_Item, None, None]:
    with progress_bar() as show:
        for done, item in enumerate(items):
            show(label(item), done / len(items))
            yield item


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    width = None if Console().is_terminal else _UNBOUNDED_WIDTH
    Console(markup=False, emoji=False, highlight=False, width=width).print(table)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def is_unchecked(report: Report) -> bool:
    return report.text.startswith(NOT_CHECKED)


def error_and_verdict(report: Report) -> tuple[str, str]:
    caveats = [f"({name})" for name in ("sampled", "loose") if getattr(report, name)]
    verdict = "not checked" if is_unchecked(report) else " ".join(["ok" if report.ok else "FAILED", *caveats])
    return f"{report.relative_error:.1e}", verdict


def print_caveats(reports: Sequence[Report]) -> None:
    if skipped := sum(map(is_unchecked, reports)):
        print(f"{skipped} of {len(reports)} cases have a reduction too long to check, which was not checked.")
    if sampled := sum(report.sampled and not is_unchecked(report) for report in reports):
        print(f"{sampled} of {len(reports)} checks sampled rows and columns, every edge included.")
    if loose := sum(report.loose for report in reports):
        print(f"{loose} of {len(reports)} checks had bounds so loose that only a gross error would have failed.")


def title(device: Device) -> str:
    return f"{device.name}: {device.description}"


def describe_device(device: Device) -> dict[str, Any]:
    return {"device": device.name, "description": device.description}


def describe_case(case: Case) -> dict[str, Any]:
    fusion = {"epilogue": case.epilogue and case.epilogue.text, "gated": case.gate and case.gate.text}
    types = {"dtype": case.dtype_name, "out_dtype": case.out_dtype and case.out_dtype.name, "precision": case.precision}
    weights = {"format": case.format and case.format.name, "group": case.format and case.format.group}
    sizes = {
        "name": case.name,
        "batch": case.batch,
        **case.shape._asdict(),
        "groups": case.groups and case.groups.total,
    }
    return {**sizes, **types, **weights, "layout": case.layout, **fusion, "batch_invariant": case.batch_invariant}


def describe_report(report: Report) -> dict[str, Any]:
    error = report.relative_error if math.isfinite(report.relative_error) else None
    return {"ok": report.ok, "error": error, "sampled": report.sampled, "loose": report.loose, "report": report.text}


def scaled(value: float, unit: str) -> str:
    """With a metric prefix, and three or four digits."""
    power = min(5, max(-3, math.floor(math.log10(value) / 3))) if value > 0 else 0
    mantissa, prefix = value / 1000**power, "nµm kMGTP"[power + 3].strip()
    return f"{mantissa:.{1 if mantissa >= 10 else 2}f} {prefix}{unit}"
