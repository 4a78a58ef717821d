"""Tables, progress and JSON."""

import json
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.table import Table

from tilewright.bench.cases import Case
from tilewright.checking.verdict import Report

_UNBOUNDED_WIDTH = 400
_Item = TypeVar("_Item")


def with_progress(cases: Sequence[_Item], label: Callable[[_Item], str] = str) -> Generator[_Item, None, None]:
    """The bar is redrawn only between cases: a thread to animate it would disturb the timings."""
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=label(case), completed=done, refresh=True)
            yield case


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        table.add_column(header, justify="right" if header in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    Console(
        markup=False, emoji=False, highlight=False, width=None if Console().is_terminal else _UNBOUNDED_WIDTH
    ).print(table)


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def describe_case(case: Case) -> dict[str, Any]:
    fusion = {"epilogue": case.epilogue and case.epilogue.text, "gated": case.gate and case.gate.text}
    types = {"dtype": case.dtype.name, "out_dtype": case.out_dtype and case.out_dtype.name, "precision": case.precision}
    return {"name": case.name, "batch": case.batch} | case.shape._asdict() | types | {"layout": case.layout} | fusion


def describe_report(report: Report) -> dict[str, Any]:
    error = report.relative_error if math.isfinite(report.relative_error) else None
    return {"ok": report.ok, "error": error, "sampled": report.sampled, "report": report.text}


def scaled(value: float, unit: str) -> str:
    """With a metric prefix, and three or four digits."""
    power = min(5, max(-3, math.floor(math.log10(value) / 3))) if value > 0 else 0
    mantissa = value / 1000**power
    return f"{mantissa:.{1 if mantissa >= 10 else 2}f} {'nµm kMGTP'[power + 3].strip()}{unit}"
