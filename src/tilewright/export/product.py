"""What is exported: a problem, and the program that runs it at each M."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tilewright.compiler.layout import COLUMNS, ROWS
from tilewright.compiler.program import Program
from tilewright.compiler.target import CpuTarget, GpuTarget, Target
from tilewright.export.targets import WGSL
from tilewright.export.weights import Weights
from tilewright.gemm.operand import Role
from tilewright.gemm.problem import Problem
from tilewright.planner.choose import choose
from tilewright.planner.pieces import Programs
from tilewright.schedules.base import Schedule
from tilewright.schedules.mma.schedule import Mma

_MAX_SIZES = 16384
"""How many values M may take. The manifest's tables grow with them."""


@dataclass(frozen=True)
class Product:
    problem: Problem
    schedule: Schedule[Any]
    program: Program
    target: Target
    wanted: object
    """The `schedule=` that the plan was made with."""
    scalar_words: tuple[int, ...]
    """The bits of each scalar that the kernels take."""
    origins: tuple[str, ...]
    """What the caller knows each of the epilogue's operands as."""
    weights: Mapping[str, Weights]
    """The packed operands that the kernels read, by name."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The user's names for the epilogue's operands, by origin."""
    min_m: int | None = None

    @property
    def api(self) -> str:
        return "cpu" if isinstance(self.target, CpuTarget) else self.target.api

    @property
    def scalars(self) -> dict[int, Any]:
        """By number, each in the type that the kernels take."""
        words = zip(self.problem.epilogue.scalars.items(), self.scalar_words, strict=True)
        return {number: np.array([word], "<u8").view(dtype.numpy)[0] for (number, dtype), word in words}

    def portable(self) -> "Product":
        """Without what the plan's own device has and others of its interface may lack, unless the plan rests on it."""
        target = self.target
        if isinstance(target, GpuTarget) and target.api == "webgpu":  # As a page gets it without asking for more.
            target = replace(WGSL, name=target.name, device_class=target.device_class, num_sms=target.num_sms)
        elif isinstance(target, GpuTarget) and target.api == "opencl" and not isinstance(self.schedule.innermost, Mma):
            target = replace(target, matrix_cores="")
        else:
            return self
        m, schedule = self.problem.m, _choose(self.problem, target, self.schedule)
        program = Programs(schedule, self.problem.oriented, target, m, m).at(m)
        return replace(self, schedule=schedule, program=program, target=target)

    @cached_property
    def programs(self) -> dict[range, Program]:
        """By range of M, in rising order. A schedule is chosen at each power of two, and serves down to the next."""
        problem = self.problem
        for each in problem.arrays:
            if min(each.strides + each.batch_strides) < 0:
                raise ValueError(f"{each.name} has a negative stride, which cannot be exported; plan for a copy")
        programs = [(range(problem.m, problem.m + 1), self.program)]
        end, least = problem.m, self._least_m()
        while end >= least:
            start = max(least, (1 << (end - 1).bit_length()) // 2 + 1)
            schedule = self.schedule if end == problem.m else _choose(problem.with_rows(end), self.target, self.wanted)
            octave = Programs(schedule, problem.oriented, self.target, start, end)
            ms = range(start, min(end + 1, problem.m))
            if ms and octave.general:  # One program serves them all, with expressions in M.
                programs.append((ms, octave.general))
            else:
                programs += [(range(m, m + 1), octave.at(m)) for m in reversed(ms)]
            end = start - 1
        return dict(reversed(programs))

    def _least_m(self) -> int:
        problem, min_m = self.problem, self.min_m
        if min_m is None:
            return problem.m
        if isinstance(min_m, bool) or not isinstance(min_m, int | np.integer):
            raise TypeError(f"min_m must be an integer, but is {min_m!r}")
        least = max(1, problem.m - _MAX_SIZES + 1)
        if not least <= min_m <= problem.m:
            raise ValueError(f"min_m must be from {least} to M, which is {problem.m}, but is {min_m}")
        if min_m == problem.m:
            return problem.m
        if problem.groups:
            raise ValueError("min_m: M cannot vary in a grouped product; export the largest, and end the groups early")
        if problem.batch:
            raise ValueError("min_m: M cannot vary in a batch, because the distance between its matrices would too")
        if problem.a[0].name in self.weights:
            raise ValueError("min_m: M cannot vary, because a is a tw.Packed; multiply by it as x @ w.T")
        for each in problem.reduced:
            if each.reduced and each.reduced.rows:
                raise ValueError(f"min_m: M cannot vary, because {each.name} is reduced along it")
        if any(each.role is Role.INDEX and each.strides[ROWS] for each in problem.arrays):
            raise ValueError("min_m: M cannot vary, because the epilogue uses an index along it, as tw.row_index is")
        for each in problem.supplied:
            columns = each.reduced.ranks if each.reduced else each.shape[COLUMNS]
            if each.role is not Role.B and 0 < each.strides[ROWS] <= each.strides[COLUMNS] * (columns - 1):
                raise ValueError(f"min_m: M cannot vary, because {each.name} is stored by columns of M elements")
        return int(min_m)


def _choose(problem: Problem, target: Target, preferred: object) -> Schedule[Any]:
    if problem.batch_invariant:  # Another family would sum in another order.
        return choose(problem, target, preferred).schedule
    with contextlib.suppress(ValueError):
        return choose(problem, target, preferred).schedule
    return choose(problem, target).schedule
