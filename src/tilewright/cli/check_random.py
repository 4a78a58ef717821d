"""tilewright check --random."""

import contextlib
from collections import Counter, defaultdict
from typing import Any

from tilewright.checking.fuzz.draw import draw_case
from tilewright.checking.fuzz.run import Outcome, run_case, still_works
from tilewright.cli.display import print_json, print_table, with_progress
from tilewright.runtimes.base import Device

_INTERRUPTED = 130


class _Tally:
    """Only failures are kept whole, so that a run may be of any length."""

    def __init__(self, device: Device) -> None:
        self._device, self.cases = device, 0
        self.counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self.failures: list[dict[str, Any]] = []

    def add(self, outcome: Outcome) -> None:
        case, arithmetic = outcome.case, outcome.case.arithmetic
        features = {
            "batch": case.sizes.batch,
            "epilogue": arithmetic.epilogue,
            "gated": arithmetic.activation,
            "in place": arithmetic.in_place,
            "real data": not arithmetic.whole,
            "split K": outcome.splits_k,
        }
        dtype, *others = set(arithmetic.factors)
        rows = [("schedule", outcome.family), ("type", "mixed" if others else dtype.name)]
        for group, name in rows + [("feature", name) for name, present in features.items() if present]:
            self.counts[group][name].update(cases=1, failed=int(bool(outcome.fault)))
        self.cases += 1
        if outcome.fault:
            command = (
                f"tilewright check --random 1 --seed {case.seed} --start {case.index} --device {self._device.name}"
            )
            schedule = outcome.schedule and repr(outcome.schedule)
            self.failures.append(
                {
                    "index": case.index,
                    "fault": outcome.fault,
                    "case": str(case),
                    "schedule": schedule,
                    "command": command,
                }
            )

    def print(self) -> None:
        groups = [(group, *row) for group, rows in self.counts.items() for row in sorted(rows.items())]
        rows = ((group, name, f"{counts['cases']:,}", f"{counts['failed']:,}") for group, name, counts in groups)
        print_table(("by", "which", "cases", "failed"), rows, numeric=("cases", "failed"))
        for failure in self.failures:
            print("\nCase {index} FAILED: {fault}\n  {case}\n  schedule: {schedule}\n  {command}".format_map(failure))
        print(f"\n{self.cases - len(self.failures):,} of {self.cases:,} cases are right.")


def check_random(device: Device, seed: int, indices: range, as_json: bool) -> int:
    """Gives the exit status."""
    tally, stopped = _Tally(device), None
    try:
        with contextlib.closing(with_progress(indices, lambda at: f"case {at}, {len(tally.failures)} failed")) as bar:
            for index in bar:
                tally.add(outcome := run_case(draw_case(seed, index, device), device))
                if outcome.fault and not still_works(device):
                    stopped = "the device no longer works"
                    break
    except KeyboardInterrupt:
        stopped = "it was interrupted"

    if as_json:
        run = {"device": device.name, "seed": seed, "start": indices.start, "cases": tally.cases, "stopped": stopped}
        print_json(run | {"ok": not tally.failures, "counts": tally.counts, "failures": tally.failures})
    else:
        print(f"{device.name}: {device.description}")
        tally.print()
        if stopped:
            print(f"The run stopped because {stopped}. To go on, use --start {indices.start + tally.cases}.")
    return 1 if tally.failures else _INTERRUPTED if stopped else 0
