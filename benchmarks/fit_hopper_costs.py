"""Fits the constants of the cost models in `schedules.hopper.costs` and `schedules.mma.quantised.costs`.

python benchmarks/fit_hopper_costs.py measure times.json drawn|unaligned|bytes|quantised [SHAPES] [SEED]   on a card
python benchmarks/fit_hopper_costs.py fit times.json[,more.json] hopper|mma [NAME ...]   anywhere, with SciPy

`drawn` takes the shapes of `tilewright bench --suite drawn`, from that seed on. `unaligned` has sizes that are any
multiple of 8. Measuring needs PyTorch. Files from several cards fit together.
"""

import dataclasses
import itertools
import json
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed_views import QuantisedView
from tilewright.bench.formats import FORMATS, WeightFormat, random_weights
from tilewright.bench.harness import SMALL_KERNEL_ELEMENTS
from tilewright.bench.suites import suite
from tilewright.compiler.ir.types import BF16, F32, U32, as_dtype
from tilewright.compiler.program import Slot
from tilewright.compiler.target import H100
from tilewright.gemm.epilogue.formula import PLAIN, Epilogue
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem
from tilewright.gemm.quantised.format import COARSE_GROUP, PANEL_ROWS
from tilewright.planner.choose import choose
from tilewright.runtimes.registry import get_device
from tilewright.schedules.hopper.costs import FITTED_COSTS
from tilewright.schedules.hopper.quantised import QuantisedHopper
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.mma.quantised.costs import H100_COSTS
from tilewright.schedules.mma.quantised.schedule import QuantisedMma

WIDTHS = (384, 768, 1024, 1280, 2048, 3072, 3584, 4096, 8192, 11008, 14336)
WIDE = (1024, 2048, 3072, 3584, 5120, 6144, 8192, 11008, 14336, 18944)
UNALIGNED = range(320, 3840, 8)
BYTES = [(a, b, "full") for a, b in [("bf16", "i8"), ("bf16", "e4m3"), ("f16", "e4m3"), ("e4m3", "e4m3")]]
QUANTISED = [("bf16", name, "full") for name in ("int4", "int4", "int4", "Q4_K", "Q6_K", "nf4", "mxfp4")]
QUANTISED += [("bf16", "fp8", "fp8")] * 2 + [("bf16", "int4", "int8")]
DRAWS = {"bytes": (8192, WIDTHS, BYTES), "quantised": (1024, WIDE, QUANTISED)}
"""The most rows, the other two sizes, and the types of A and B with a precision."""
SCHEDULES = {each.__name__: each for each in (Hopper, QuantisedHopper, QuantisedMma)}
ROTATED_BYTES, MOST_CALLS = 150 << 20, 16
SLOWEST_MEASURED, SLOWEST_FITTED = 1.6, 1.4
"""Times the least estimate, and the least time. The model need not be right about a config that could never win."""
SHARED_ERROR_DISCOUNT, REGRET_WEIGHT, CHOICE_SOFTNESS = 0.85, 6, 0.012
"""A shape's regret is the time that its choice loses. Estimates this close are both taken, so that it is smooth."""


@cache
def sample(format: str) -> Any:
    """A panel of one block. Any run of its copies is a valid matrix, which saves quantising large ones."""
    return random_weights(WeightFormat(format), (PANEL_ROWS, COARSE_GROUP), BF16, 1.0, 0)._view()


def linear_layer(m: int, n: int, k: int, a_type: str, b_type: str, precision: str, layout: str = "nt") -> Problem:
    a = Operand("a", Role.A, as_dtype(a_type, "a"), (m, k), (k, 1) if layout[0] == "n" else (1, m), (), Slot("a"))
    if b_type in FORMATS:
        quantisation = sample(b_type).quantisation
        strides = 1, quantisation.panel_lines(k) * PANEL_ROWS
        b = Operand("b", Role.B, F32, (k, n), strides, (), Slot("b"), quantisation=quantisation)
    else:
        b = Operand("b", Role.B, as_dtype(b_type, "b"), (k, n), (n, 1) if layout[1] == "n" else (1, k), (), Slot("b"))
    d = Operand("d", Role.OUTPUT, BF16, (m, n), (n, 1), (), Slot("d"))
    return Problem((a, b, d), F32, Epilogue.typed(PLAIN, F32, (), (BF16,)), precision=precision)


def random_matrix(rows: int, k: int, dtype: str) -> Any:
    import torch

    if dtype not in FORMATS:
        return (3 * torch.randn(rows, k, device="cuda")).to(getattr(torch, as_dtype(dtype, "dtype").numpy.name))
    block = torch.tensor(sample(dtype).words.to_host().view(np.int32), device="cuda")
    words = dataclasses.replace(view_of(block.repeat(rows * k // (PANEL_ROWS * COARSE_GROUP)), "words"), dtype=U32)
    return tw.Packed(QuantisedView.of(words, sample(dtype).quantisation, (rows, k)), dtype)


def measure_shape(*problem: Any) -> list[dict[str, Any]]:
    """In context, but less the time of the small kernel that comes before each product."""
    import torch

    (m, n, k, a_type, b_type, precision, layout), device = problem, get_device("cuda")

    def weight() -> Any:
        return random_matrix(n, k, b_type).T if layout[1] == "t" else random_matrix(k, n, b_type)

    a, weights = random_matrix(m, k, a_type) if layout[0] == "n" else random_matrix(k, m, a_type).T, [weight()]
    weights += [weight() for _ in range(min(MOST_CALLS - 1, ROTATED_BYTES // weights[0].nbytes))]
    out, calls = torch.empty(m, n, dtype=torch.bfloat16, device="cuda"), max(8, len(weights))
    unrelated = torch.ones(SMALL_KERNEL_ELEMENTS, device="cuda")

    def seconds_of(plan: tw.Plan | None) -> float:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for call in range(calls):
                unrelated.neg_()
                if plan:
                    plan(a, weights[call % len(weights)], out=out)
        return np.median([device.time(graph.replay) for _ in range(5)]) / calls

    costs = choose(linear_layer(*problem), device.target, tuning=True).costs
    limit = SLOWEST_MEASURED * min(costs.values())
    configs = [each for each, cost in costs.items() if type(each) in SCHEDULES.values() and cost <= limit]
    with ThreadPoolExecutor() as compilers:
        plan_with = partial(tw.plan, a, weights[0], out=out, precision=precision)
        plans = list(compilers.map(lambda each: plan_with(schedule=each), configs))
    context = seconds_of(None)
    return [
        {
            "problem": problem,
            "schedule": type(each).__name__,
            "config": vars(each),
            "seconds": seconds_of(plan) - context,
        }
        for each, plan in zip(configs, plans, strict=True)
    ]


def draw_problems(kind: str, shapes: int, seed: int) -> list[tuple[Any, ...]]:
    if kind == "drawn":
        rows = (row for each in itertools.count(seed) for row in suite("drawn", each, for_gpu=True))
        return [(*row.shape, "bf16", "bf16", "full", *row.layouts) for row in itertools.islice(rows, shapes)]
    draw = random.Random(seed)
    if kind == "unaligned":
        layouts = itertools.islice(itertools.cycle(("nn", "nt", "tn")), shapes)
        return [(*draw.choices(UNALIGNED, k=3), "bf16", "bf16", "full", layout) for layout in layouts]
    most_rows, widths, types = DRAWS[kind]
    sizes = ((round(most_rows ** draw.random()), *draw.choices(widths, k=2)) for _ in range(shapes))
    return [(*each, *draw.choice(types), "nt") for each in sizes]


def measure(path: str, kind: str, shapes: str = "240", seed: str = "0") -> None:
    target, rows = get_device("cuda").target, []
    card = {"num_sms": target.num_sms, "memory_bandwidth": target.memory_bandwidth}
    for problem in draw_problems(kind, int(shapes), int(seed)):
        rows += measure_shape(*problem)
        Path(path).write_text(json.dumps({"card": card, "rows": rows}))


def contenders(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    best = {tuple(row["problem"]): row["seconds"] for row in sorted(rows, key=lambda row: -row["seconds"])}
    return [row for row in rows if row["seconds"] < SLOWEST_FITTED * best[tuple(row["problem"])]]


def timings(path: str, family: str) -> Iterator[tuple[Callable[..., float], float, str]]:
    """Each config's estimate, as a function of the constants, its time, and a name for its shape on that card."""
    measured, problem_of = json.loads(Path(path).read_text()), cache(linear_layer)
    target = dataclasses.replace(H100, **measured["card"])
    for row in contenders(measured["rows"]):
        if (schedule := SCHEDULES[row["schedule"]]).family == family:
            estimator = partial(schedule(**row["config"]).cost, problem_of(*row["problem"]), target)
            yield estimator, row["seconds"], f"{path} {row['problem']}"


def fit(paths: str, family: str, *names: str) -> None:
    from scipy.optimize import least_squares

    current = {"hopper": FITTED_COSTS, "mma": H100_COSTS}[family]
    rows = (each for path in paths.split(",") for each in timings(path, family))
    estimators, times, shapes = zip(*rows, strict=True)
    names, seconds = names or tuple(vars(current)), np.array(times)
    _, shape_of = np.unique(shapes, return_inverse=True)
    best = np.full(shape_of.max() + 1, np.inf)
    np.minimum.at(best, shape_of, seconds)

    def log_errors(log_values: Any) -> Any:
        costs = dataclasses.replace(current, **dict(zip(names, np.exp(log_values), strict=True)))
        return np.log([estimate(costs) for estimate in estimators] / seconds)

    def residuals(log_values: Any) -> Any:
        """An error that all of a shape's configs share changes no choice, and so counts for little."""
        errors = log_errors(log_values)
        shared = np.bincount(shape_of, errors) / np.bincount(shape_of)
        odds = (seconds * np.exp(errors - shared[shape_of]) / best[shape_of]) ** (-1 / CHOICE_SOFTNESS)
        regrets = np.bincount(shape_of, odds * np.log(seconds / best[shape_of])) / np.bincount(shape_of, odds)
        # The pull towards today's values keeps the constants that these shapes say little about where they are.
        pull = 0.05 * (log_values - today)
        return np.concatenate([errors - SHARED_ERROR_DISCOUNT * shared[shape_of], REGRET_WEIGHT * regrets, pull])

    today = np.log([getattr(current, name) for name in names])
    fitted = least_squares(residuals, today, loss="soft_l1", f_scale=0.03).x
    for name, old, new in zip(names, np.exp(today), np.exp(fitted), strict=True):
        print(f"{name:40}{old:10.4g}{new:10.4g}")
    for title, values in (("today", today), ("fitted", fitted)):
        half, most = np.expm1(np.quantile(abs(log_errors(values)), [0.5, 0.9]))
        print(f"{title}: half of {len(seconds)} estimates are within {half:.1%}, and nine in ten within {most:.1%}")


if __name__ == "__main__":
    {"measure": measure, "fit": fit}[sys.argv[1]](*sys.argv[2:])
