"""tw.tune."""

import numbers
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.api.call import Call
from tilewright.api.plans import Plan
from tilewright.api.request import make_request
from tilewright.tuning.search import Search
from tilewright.tuning.trials import Trials


def tune(a: Any, b: Any, *, budget: float = 30, out: Any = None, **same: Any) -> Plan:
    """As `tw.plan`, but first it measures schedules for about `budget` seconds at most, and remembers the fastest.

    Later calls use the winner, in any process. No array is written to. Ctrl-C keeps what has been measured, and
    tuning again goes on from there. With the name of a family as `schedule`, only that family is searched.
    A grouped product is timed with the `offsets` and `rows` that are given, so they should be typical.
    """
    search("Tuning", a, b, budget, out, **same)
    return Plan(a, b, out, same)


def search(title: str, /, a: Any, b: Any, budget: float, out: Any = None, **same: Any) -> Trials | None:
    """None if there is nothing to choose."""
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget must be a number of seconds, but is {budget!r}")
    if not float(budget) >= 0:
        raise ValueError(f"budget must be 0 or more seconds, but is {budget}")
    call = Call(make_request(a, b, **same), out)
    is_empty = 0 in call.resolved.shape or not call.resolved.k
    if is_empty or not isinstance(same.get("schedule"), str | None):
        return None

    def report(trials: Trials) -> None:
        state = f"{title}: {trials.tried} of {len(trials.estimates)} tried"
        if trials.times:
            state += f", best {min(trials.times.values()) * 1e6:,.1f} µs"
        spent = (time.monotonic() - start) / budget if budget else 1
        show(state, max(trials.tried / len(trials.estimates), spent))

    with progress_bar() as show:
        start = time.monotonic()
        show(title, 0)
        running = Search(call, budget)
        running.run(report)
    return running.trials


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Gives a function of a label and the share done. Only that redraws the bar: a thread would disturb the timings."""
    # Importing rich takes longer than many a program's first product.
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    is_hidden = not console.is_terminal
    with Progress(*columns, console=console, transient=True, auto_refresh=False, disable=is_hidden) as bar:
        task = bar.add_task("", total=1)
        yield lambda label, done: bar.update(task, description=label, completed=min(done, 1), refresh=True)
