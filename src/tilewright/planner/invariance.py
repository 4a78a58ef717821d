"""Batch invariance: one order of summation serves every M, and only the schedules that sum in that order compete."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice, starmap
from math import inf, prod
from typing import Any, NamedTuple

from tilewright.compiler.ir.types import F32, DType
from tilewright.compiler.program import Slot
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.gemm.epilogue.formula import PLAIN, Epilogue
from tilewright.gemm.epilogue.operations import silu
from tilewright.gemm.epilogue.trace import trace
from tilewright.gemm.operand import Operand, Role
from tilewright.gemm.problem import Problem
from tilewright.schedules.base import LONGEST_GPU_CHAIN, Schedule, Summation, why_unfit
from tilewright.schedules.quantised.prologue import after_prologue
from tilewright.schedules.quantised.unpack import Unpack
from tilewright.schedules.split_k import SplitK

_GPU_MS, _CPU_MS = (1, 16, 128, 1024, 8192), (1, 4, 16, 128, 1024)
"""Typical values of M, from decoding to prefill."""
_TYPICAL_THREADS = 8
_MODELS_FOR_EACH_M = 4
_NO_PROMISE = "it promises no order of summation, which batch_invariant needs"


def needs_an_order(problem: Problem, target: Target) -> bool:
    """Integers add up exactly in any. It refuses a problem for which no order would be enough."""
    if reason := _why_impossible(problem, target):
        raise ValueError(f"batch_invariant: {reason}")
    return problem.acc.is_float and problem.batches * problem.m * problem.n * problem.k > 0


def _why_impossible(problem: Problem, target: Target) -> str | None:
    if isinstance(target, GpuTarget) and target.api != "cuda":
        return f"it needs CUDA or the CPU, because a compiler for {target.api} may round differently in each kernel"
    if problem.a[0].is_packed:
        return "a is a tw.Packed, whose rows are no batch; multiply by it as x @ w.T"
    if any(each.reduced and each.reduced.rows for each in problem.reduced):
        return "the epilogue reduces across rows, so its result depends on all of them"
    if totals := [each.op for each in problem.epilogue.formula.reductions if each.op in ("sum", "logsumexp")]:
        return f"tw.{totals[0]} adds in an order that follows the tiles; return the product, and reduce that"
    if isinstance(target, GpuTarget) and problem.k > LONGEST_GPU_CHAIN:
        return f"on a GPU, K must be at most {LONGEST_GPU_CHAIN:,}"
    return None


class Layer(NamedTuple):
    """All that the order may depend on: not M, the batch, the strides, the epilogue or the number of threads."""

    a: Operand
    bs: tuple[Operand, ...]
    acc: DType
    precision: str
    target: Target

    @staticmethod
    def of(problem: Problem, target: Target) -> "Layer":
        def k_major(x: Operand, shape: tuple[int, int], strides: tuple[int, int]) -> Operand:
            if x.is_packed:
                return x._replace(batch_strides=())
            return Operand(x.name, x.role, x.dtype, shape, strides, (), Slot(x.name)).without_idle_strides()

        n, k = problem.n, problem.k
        a, bs = k_major(problem.a[0], (1, k), (k, 1)), tuple(k_major(b, (k, n), (1, k)) for b in problem.b)
        target = replace(target, threads=_TYPICAL_THREADS) if isinstance(target, CpuTarget) else target
        return Layer(a, bs, problem.acc, problem.precision, target)

    def typical_problems(self) -> list[Problem]:
        n, dtype = self.bs[0].shape[1], self.a.dtype if self.a.dtype.is_float and self.a.dtype.size > 1 else F32
        formula = trace(1, 1, None, None, (), silu)[0] if len(self.bs) > 1 else PLAIN
        d = Operand("d", Role.OUTPUT, dtype, (1, n), (n, 1), (), Slot("d"))
        epilogue = Epilogue.typed(formula, self.acc, (), (dtype,))
        row = Problem((self.a, *self.bs, d), self.acc, epilogue, precision=self.precision)
        return [row.with_rows(m) for m in (_CPU_MS if isinstance(self.target, CpuTarget) else _GPU_MS)]


class Order(NamedTuple):
    summation: Summation
    model: Schedule[Any]
    """One that sums in this order, for others to imitate."""

    def candidates(self, configs: Iterable[Schedule[Any]]) -> list[Schedule[Any]]:
        """Some may yet turn out to sum in another order."""
        return list(dict.fromkeys([*map(self._imitation, configs), self.model]))

    def why_refused(self, schedule: Schedule[Any], problem: Problem, target: Target) -> str | None:
        if reason := why_unfit(schedule, problem, target):
            return reason
        if (summation := schedule.summation(problem, target)) is None:
            return _NO_PROMISE
        return None if summation == self.summation else "it sums in another order than batch_invariant has fixed"

    def _imitation(self, schedule: Schedule[Any]) -> Schedule[Any]:
        inner, model = schedule.innermost, self.model.inner if isinstance(self.model, Unpack) else self.model
        copied = {name: getattr(model.innermost, name, usual) for name, usual in inner.order_fields.items()}
        inner = replace(inner, **copied)  # type: ignore[type-var]
        inner = SplitK(inner, model.splits) if isinstance(model, SplitK) else inner
        return Unpack(inner) if isinstance(schedule, Unpack) else inner


def why_unordered(schedule: Schedule[Any], problem: Problem, target: Target) -> str | None:
    """For a schedule that the caller has named, which serves every M in whatever order it has."""
    return why_unfit(schedule, problem, target) or (None if schedule.summation(problem, target) else _NO_PROMISE)


def best_order(rankings: Mapping[Problem, list[Schedule[Any]]], target: Target) -> Order | None:
    """Of the orders that do best on one of these problems, that with the least geometric mean of its times on all."""
    rankings = {replace(after_prologue(x, target), batch_invariant=True): each for x, each in rankings.items()}
    models: dict[Summation, Schedule[Any]] = {}
    for problem, ranking in rankings.items():
        stated = ((each.summation(problem, target), each) for each in ranking)
        for summation, model in islice((each for each in stated if each[0]), _MODELS_FOR_EACH_M):
            models.setdefault(summation, model)  # type: ignore[arg-type]

    def seconds(order: Order, problem: Problem) -> float:
        fitting = (x for x in order.candidates(rankings[problem]) if not order.why_refused(x, problem, target))
        return min((each.cost(problem, target) for each in fitting), default=inf)

    orders = starmap(Order, models.items())
    return min(orders, key=lambda order: prod(seconds(order, each) for each in rankings), default=None)
