"""What every family of schedules can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from tilewright.compiler.program import Program, ProgramBuilder
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.gemm.problem import Problem

KERNELS_KEPT = 256
"""How many written kernels each family remembers."""
SPLIT_K_GRAIN = 16
"""The splits of K are multiples of this deep, so that each is as aligned as the first."""
LONGEST_GPU_CHAIN = 1 << 20
"""Of additions into one accumulator. Past 2^24, f32 would not even count."""
_SHALLOWEST_GPU_SPLIT, _MAX_GPU_SPLITS = 256, 512

_Target = TypeVar("_Target", CpuTarget, GpuTarget)


class Summation(NamedTuple):
    """An order of summation. Two schedules that state the same one give a result the same bits."""

    method: Hashable
    """What adds the products to an accumulator, with k rising; and anything else that decides the roundings."""
    cuts: Sequence[int] = ()
    """The ks at which a sum starts again from zero. The parts are then added in order."""


class Schedule(ABC, Generic[_Target]):
    """One way to run a product. Subclasses are frozen dataclasses whose fields are the tunable choices."""

    family: ClassVar[str]
    reads_panels: ClassVar[bool] = False
    """Whether it takes Bs that are packed for a CPU."""
    order_fields: ClassVar[Mapping[str, object]] = {}
    """The fields that a config copies from another schedule to sum as it does, with their values if that lacks them."""

    def __post_init__(self) -> None:
        """Equal schedules share their place in every cache, so 32.0 and NumPy's 32 must behave as 32 does."""
        for name, value in vars(self).items():
            if type(value) not in (int, bool, str) and isinstance(value, Real) and value % 1 == 0:
                object.__setattr__(self, name, int(float(value)))

    @classmethod
    def configs(cls, problem: Problem, target: _Target) -> Iterable[Self]:
        """The members worth considering. Some may turn out to be invalid."""
        return ()

    @classmethod
    def tuning_configs(cls, problem: Problem, target: _Target) -> Iterable[Self]:
        """More members, which only the tuner tries: they seldom win, and each is one more kernel to compile."""
        return ()

    def split_counts(self, problem: Problem, target: _Target, tuning: bool) -> Iterable[int]:
        """The numbers of splits that are worth considering, for split-K around it."""
        return ()

    def can_split_k(self, problem: Problem, splits: int) -> bool:
        """Whether its kernel can give so many splits their parts of K, which then need not be equal."""
        return False

    def summation(self, problem: Problem, target: _Target) -> Summation | None:
        """For a valid problem, and the same at any M. One that states none is never used under `batch_invariant`."""
        return None

    def for_groups(self, problem: Problem) -> Self | None:
        """The nearest config that can run this grouped product, if its family has any."""
        return None

    @property
    def innermost(self) -> Schedule[Any]:
        """The one that multiplies."""
        return self

    @abstractmethod
    def why_invalid(self, problem: Problem, target: _Target) -> str | None:
        """Why it cannot run this problem on this target, or None if it can."""

    @abstractmethod
    def cost(self, problem: Problem, target: _Target) -> float:
        """The time that it is expected to take, in seconds."""

    def expected_cost(self, problem: Problem, target: _Target) -> float:
        """The `cost` of any product, grouped ones too."""
        if not problem.groups:
            return self.cost(problem, target)
        return sum(weight * self.cost(each, target) for each, weight in problem.typical.items())

    @abstractmethod
    def build(self, builder: ProgramBuilder, problem: Problem, target: _Target) -> None:
        """Adds its launches. Only here may the problem stand for a range of M."""

    def program(self, problem: Problem, target: _Target) -> Program:
        self.build(builder := ProgramBuilder(problem.slots), problem, target)
        return builder.finish()


def why_unfit(schedule: Schedule[Any], problem: Problem, target: Target) -> str | None:
    if problem.in_panels and not schedule.innermost.reads_panels:
        return "it does not read the panels of tw.pack"
    if problem.groups and schedule.for_groups(problem) != schedule:
        return "it does not run grouped products"
    return schedule.why_invalid(problem, target)


def splits_to_fill(k: int, copies_that_fit: float) -> Iterator[int]:
    """Enough splits to fill a GPU. One that leaves nothing of K over saves a launch."""
    limit = min(int(copies_that_fit), k // _SHALLOWEST_GPU_SPLIT, _MAX_GPU_SPLITS)
    exact = (splits for splits in range(limit, limit // 2, -1) if k % (splits * SPLIT_K_GRAIN) == 0)
    return (splits for splits in dict.fromkeys((next(exact, limit), limit)) if splits > 1)


def why_not_sizes(schedule: object, *fields: str) -> str | None:
    """What is wrong with the first of these fields that is no positive integer."""
    for field in fields:
        if type(value := getattr(schedule, field)) is not int or value < 1:
            return f"{field} must be a positive integer, but is {value!r}"
    return None
