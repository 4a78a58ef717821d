"""tilewright check."""

import contextlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import tilewright as tw
from tilewright.bench.benchmark import checked
from tilewright.bench.harness import Harness
from tilewright.checking.answer import stage
from tilewright.checking.fuzz.case import Case, Quantised
from tilewright.checking.fuzz.draw import draw_case
from tilewright.checking.fuzz.run import Outcome, run_case, still_works
from tilewright.cli.display import (
    describe_case,
    describe_report,
    error_and_verdict,
    print_json,
    print_table,
    title,
    with_progress,
)
from tilewright.cli.files import read_product, read_results
from tilewright.cli.options import INTERRUPTED, AsJson, Options, best_device, parse_dtype, with_options
from tilewright.runtimes.base import Device

_SHAPES = ("1x515x300", "67x131x301", "520x392x264")
_WHOLE_BLOCK_SHAPES = ("1x515x768", "67x131x512", "520x392x256")
_FLOATS = ("f32", "f16", "bf16")
_FEATURES: dict[str, Callable[[Case], object]] = {
    "act-order": lambda case: any(isinstance(each, Quantised) and each.act_order for each in case.multiplied),
    "batch": lambda case: case.sizes.batch and not case.groups,
    "epilogue": lambda case: case.arithmetic.epilogue,
    "gated": lambda case: case.arithmetic.activation,
    "gathered": lambda case: case.groups and case.groups.rows,
    "grouped": lambda case: case.groups,
    "in place": lambda case: case.arithmetic.in_place,
    "real data": lambda case: not case.arithmetic.whole,
    "reduction": lambda case: case.arithmetic.reduces,
}


@with_options()
def check(
    files: Annotated[list[Path] | None, Argument(metavar="[A.npy B.npy D.npy...]")] = None,
    *,
    options: Options,
    count: Annotated[
        int | None, Option("--random", metavar="N", min=1, max=10**12, help="Run N random cases of every kind.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="S", help="With --random: which cases. 0 by default.")] = None,
    start: Annotated[int | None, Option(metavar="I", min=0, help="With --random: the first case.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check a device's kernels on random data; or, given files, that D is the product of A and B."""
    if count is not None:
        if files or options != Options(options.device, only=options.only):
            raise ValueError(
                "--random draws its own cases, and takes only --seed, --start, --only, --device and --json"
            )
        if unknown := [name for name in options.only or () if name not in _FEATURES]:
            raise ValueError(f"--only: with --random, expected one of {', '.join(_FEATURES)}, but got {unknown[0]!r}")
        raise Exit(
            _check_random(best_device(options.device), seed or 0, start or 0, count, options.only or [], as_json)
        )
    if seed is not None or start is not None:
        raise ValueError("--seed and --start need --random")
    is_right = _check_files(files, options, as_json) if files else _check_kernels(options, as_json)
    raise Exit(not is_right)


def _check_files(files: list[Path], options: Options, as_json: bool) -> bool:
    for_random_data = ("shapes", "suites", "shape_files", "only", "layouts", "gated", "schedule", "formats", "group")
    if len(files) < 3 or len(options.dtypes or ()) > 1 or any(getattr(options, name) for name in for_random_data):
        raise ValueError("with files, give A, B and the result, at most one --dtype, and no options for random data")
    dtype = parse_dtype(options.dtypes[0], "--dtype") if options.dtypes else None
    a, b, same = read_product(files[0], files[1], dtype, options)
    report = tw.check(read_results(files[2:], stage(a, b, same).resolved.dtypes, dtype), a, b, **same)
    if as_json:
        print_json(describe_report(report))
    else:
        print(report)
    return report.ok


def _check_kernels(options: Options, as_json: bool) -> bool:
    device = best_device(options.device)
    takes_one_type = options.suites or options.shape_files or options.precision != "full"
    dtypes = options.usual_dtypes(device) if takes_one_type else _FLOATS if options.formats else (*_FLOATS, "i8")
    has_blocks = any(format.block > 1 for format in options.parse_formats())
    cases = options.cases(options.rows(_WHOLE_BLOCK_SHAPES if has_blocks else _SHAPES, device=device), dtypes)
    random = Harness(device).random
    results = [checked(case, case.inputs(random(), device), device, tw.check)[0] for case in with_progress(cases)]
    failures = [result for result in results if not result.report.ok]
    if as_json:
        rows = [describe_case(each.case) | {"kernel": each.kernel} | describe_report(each.report) for each in results]
        print_json({"device": device.name, "ok": not failures, "results": rows})
        return not failures
    print(title(device))
    cells = ((str(x.case), x.kernel, *error_and_verdict(x.report)) for x in results)
    print_table(("case", "kernel", "error", "verdict"), cells)
    for result in failures:
        print(f"{result.case}: {result.report}")
    print(f"{len(results) - len(failures)} of {len(results)} cases are right.")
    return not failures


def _check_random(device: Device, seed: int, start: int, count: int, only: list[str], as_json: bool) -> int:
    """Gives the exit status. Only failures are kept whole, so that a run may be of any length."""
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    failures: list[dict[str, Any]] = []
    cases, next_index, stopped = 0, start, None
    drawn = (draw_case(seed, index, device) for index in itertools.count(start))
    wanted = (case for case in drawn if not only or any(_FEATURES[name](case) for name in only))

    def label(_: int) -> str:
        return f"case {next_index}, {len(failures)} failed"

    try:
        with contextlib.closing(with_progress(range(count), label)) as bar:
            for _ in bar:
                outcome = run_case(next(wanted), device)
                cases, next_index = cases + 1, outcome.case.index + 1
                for group, name in _categories(outcome):
                    counts[group][name].update(cases=1, failed=1 if outcome.failure else 0)
                if outcome.failure:
                    failures.append(_describe_failure(outcome, device))
                    if not still_works(device):
                        stopped = "the device no longer works"
                        break
    except KeyboardInterrupt:
        stopped = "it was interrupted"

    if as_json:
        run = {"device": device.name, "seed": seed, "start": start, "cases": cases, "stopped": stopped}
        print_json(run | {"ok": not failures, "counts": counts, "failures": failures})
    else:
        print(title(device))
        groups = [(group, *row) for group, rows in counts.items() for row in sorted(rows.items())]
        rows = ((group, name, f"{tally['cases']:,}", f"{tally['failed']:,}") for group, name, tally in groups)
        print_table(("by", "which", "cases", "failed"), rows, numeric=("cases", "failed"))
        for failure in failures:
            print("\nCase {index} FAILED: {fault}\n  {case}\n  schedule: {schedule}\n  {command}".format_map(failure))
        print(f"\n{cases - len(failures):,} of {cases:,} cases are right.")
        if stopped:
            print(f"The run stopped because {stopped}. To go on, use --start {next_index}.")
    if failures:
        return 1
    return INTERRUPTED if stopped else 0


def _categories(outcome: Outcome) -> list[tuple[str, str]]:
    arithmetic = outcome.case.arithmetic
    quantised = [each for each in outcome.case.multiplied if isinstance(each, Quantised)]
    features = {name: has(outcome.case) for name, has in _FEATURES.items()} | {"split K": outcome.splits_k}
    dtype, *others = set(arithmetic.inputs)
    present = [("feature", name) for name, is_present in features.items() if is_present]
    formats = [("format", kind) for kind in {each.kind for each in quantised}]
    type_name = "quantised" if quantised else "mixed" if others else dtype.name
    return [("schedule", outcome.family), ("type", type_name), *present, *formats]


def _describe_failure(outcome: Outcome, device: Device) -> dict[str, Any]:
    case, schedule = outcome.case, outcome.schedule and repr(outcome.schedule)
    command = f"tilewright check --random 1 --seed {case.seed} --start {case.index} --device {device.name}"
    return {"index": case.index, "fault": outcome.failure, "case": str(case), "schedule": schedule, "command": command}
