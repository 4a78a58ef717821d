"""Plans one layout for any M. Choices are made for ranges of M, so a new M in a known range is only arithmetic."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from tilewright.compiler.program import Program
from tilewright.compiler.sizes import round_up
from tilewright.compiler.target import AMX, CpuTarget, GpuTarget, Target
from tilewright.errors import KernelError, TooManyThreadsError, UnavailableError
from tilewright.gemm.operand import VECTOR_BYTES
from tilewright.gemm.problem import Problem
from tilewright.planner import store, tuned
from tilewright.planner.choose import Choice, Costs, choose
from tilewright.planner.pieces import Programs
from tilewright.planner.trial import is_on_trial, require_trusted
from tilewright.runtimes.base import Binder, BoundedDict, Device, Launcher
from tilewright.schedules.base import Schedule, why_unfit
from tilewright.schedules.cpu.mirror import mirror_seconds
from tilewright.schedules.quantised.prologue import after_prologue

_GPU_RANGES, _CPU_RANGES = 32, 2
"""From one power of two to the next. By the cost models, choosing for a range's end loses under 1% on average."""
_NARROWEST_RANGE = 8
_CPU_FEW_ROWS, _CPU_FEW_ROWS_RANGE = 64, 4
"""Up to here a CPU's skinny kernel gives way to the packed one, and switching 16 rows early can cost a third."""
_TALLEST_TILE = 256
"""With fewer rows a tile may be partly empty, which can take longer than a full one."""
_GROUPED = BoundedDict[Choice](256)


def _range_width(top: int, on_cpu: bool) -> int:
    """For the octave that ends at `top`, a power of two."""
    octave = top // 2
    if on_cpu and top <= _CPU_FEW_ROWS:
        return min(_CPU_FEW_ROWS_RANGE, octave)
    return max(octave // (_CPU_RANGES if on_cpu else _GPU_RANGES), min(_NARROWEST_RANGE, octave))


class Planned(NamedTuple):
    choice: Choice
    general: Program
    """For the whole range of M, where that is possible."""
    binder: Binder
    m: int

    @property
    def program(self) -> Program:
        return self.general.at(self.m)

    def bind(self, words: tuple[int, ...], stream: int, size: int = 0) -> Launcher:
        return self.binder(words, stream, self.m)


class _Range(NamedTuple):
    choice: Choice
    programs: Programs


@dataclass
class Planner:
    """The same M always gets the same kernels, whatever was planned before."""

    problem: Problem
    device: Device
    target: Target
    wanted: object
    """As `choose` takes it."""
    m_may_vary: bool = False
    uses_tuning: bool = True
    _ranges: dict[int, _Range] = field(default_factory=dict, init=False)
    """By the M at which each ends."""
    _binders: dict[Programs, Binder] = field(default_factory=dict, init=False)
    _entries: dict[int, list[store.Entry]] = field(default_factory=dict, init=False)
    """What has been tuned, by the power of two that ends its bucket."""
    _kept: dict[int, Planned] = field(default_factory=dict, init=False)
    """By M."""

    @property
    def key(self) -> Hashable:
        """Equal for planners that would make the same plans."""
        problem = self.problem.with_rows(2) if self.m_may_vary else self.problem
        described = tuple(getattr(problem, each.name) for each in fields(problem))
        return described, self.device, self.target, self.wanted, self.m_may_vary

    def representatives(self, ms: range) -> Iterator[int]:
        """Loading these loads every kernel for `ms`. The largest come first, as theirs take longest to compile."""
        end = ms.stop - 1
        while end >= ms.start:
            width = _range_width(1 << (end - 1).bit_length(), isinstance(self.target, CpuTarget)) or 1
            own = range(max(ms.start, round_up(end, width) - width + 1), end + 1)
            # Without one program for the range, M's alignment and its nearness to an end may each change a kernel.
            yield from [end] if self.range_of(end).programs.general else {*own[:VECTOR_BYTES], *own[-VECTOR_BYTES:]}
            end = own.start - 1
        tuned_ms = [entry["shape"].get("m") for entries in self._entries.values() for entry in entries]
        yield from (m for m in tuned_ms if type(m) is int and m in ms)

    def has_kept(self, m: int) -> bool:
        return m in self._kept

    def keep(self, m: int) -> None:
        self._kept[m] = self.load(m)

    def load(self, m: int) -> Planned:
        """Compiles if need be. Where a driver can do less than its device's description says, it chooses again."""
        if m in self._kept:
            return self._kept[m]
        (choice, programs), target = self.range_of(m), self.target
        try:
            if is_on_trial(target, choice):
                require_trusted(self.device, target, choice)
            if (program := programs.general) is None:
                program = programs.at(m)
                return Planned(choice, program, self.device.load(program), m)
            if programs not in self._binders:
                self._binders[programs] = self.device.load(program)
            return Planned(choice, program, self._binders[programs], m)
        except (KernelError, UnavailableError) as error:
            if choice.reason in tuned.REASONS:  # It may have won under another driver.
                return replace(self, uses_tuning=False).load(m)
            may_shrink = not isinstance(self.wanted, Schedule)
            if (
                isinstance(error, TooManyThreadsError)
                and isinstance(target, GpuTarget)
                and may_shrink
                and error.max_threads < target.max_threads
            ):
                return replace(self, target=replace(target, max_threads=error.max_threads)).load(m)
            if isinstance(error, KernelError) and is_on_trial(target, choice):
                return self._load_without_matrix_cores(m, target, error)
            if isinstance(error, UnavailableError) and choice.schedule.innermost.family == "amx" and not self.wanted:
                return self._load_without_amx(m, error)
            raise

    def for_one_triangle(self, m: int) -> Planner | None:
        """A planner for the calls whose A and B have one address, if mirroring a triangle should then be quicker."""
        if not (isinstance(self.target, CpuTarget) and m == self.problem.n > 1 and self.problem.k):
            return None
        whole, general = self.problem.with_rows(m), self.range_of(m).choice
        if whole.triangular or whole.batch_invariant or not whole.may_be_symmetric:
            return None
        planner = Planner(replace(whole, triangular=True), self.device, self.target, self.wanted, uses_tuning=False)
        choice = planner.range_of(m).choice
        seconds = choice.costs[choice.schedule] + mirror_seconds(whole, self.target)
        return planner if seconds < general.schedule.cost(whole.oriented, self.target) else None

    def _load_without_amx(self, m: int, error: UnavailableError) -> Planned:
        assert isinstance(self.target, CpuTarget)
        self.target = replace(self.target, extensions=self.target.extensions - AMX)
        self._ranges.clear()
        planned, refusal = self.load(m), {"amx": str(error).removeprefix("device: ")}
        return planned._replace(choice=planned.choice._replace(refusals=planned.choice.refusals | refusal))

    def _load_without_matrix_cores(self, m: int, target: GpuTarget, error: KernelError) -> Planned:
        reason = f"its kernel does not build or run here ({' '.join(str(error).split())[:200]})"
        if self.wanted is not None:
            raise UnavailableError(f"schedule: {self.device.name} cannot use its matrix cores, because {reason}")
        planned = replace(self, target=replace(target, matrix_cores="")).load(m)
        return planned._replace(choice=planned.choice._replace(refusals=planned.choice.refusals | {"mma": reason}))

    def range_of(self, m: int) -> _Range:
        top = 1 << (m - 1).bit_length()
        if self.uses_tuning and top not in self._entries:
            self._entries[top] = tuned.entries_for(self.problem.with_rows(m), self.device, self.wanted)
        entries = self._entries.get(top, [])
        if any(each["shape"].get("m") == m for each in entries) or not self.m_may_vary:
            exact = self.problem.with_rows(m)
            if choice := tuned.recall(entries, exact, self.target, self.wanted):
                return self._alone(choice, m)
        if self.m_may_vary and m > 1:
            on_cpu = isinstance(self.target, CpuTarget)
            width = _range_width(top, on_cpu)
            end = round_up(m, width)
            if end not in self._ranges:
                with contextlib.suppress(ValueError):  # A limit may lie between M and the end of its range.
                    if on_cpu:
                        self._plan_range(end, width)
                    else:
                        self._plan_octave(end, width, top)
            if end in self._ranges:
                return self._ranges[end]
        if self.problem.groups:
            return self._alone(self._choose_for_groups(), m)
        return self._alone(choose(self.problem.with_rows(m), self.target, self.wanted), m)

    def _choose_for_groups(self) -> Choice:
        """Each number of rows that groups share out has its own planner. Those within a range choose once."""
        exact, axis = self.problem, self.problem.grouped_axis
        assert axis
        top = 1 << (exact.extent(axis) - 1).bit_length()
        end = round_up(exact.extent(axis), _range_width(top, isinstance(self.target, CpuTarget)) or 1)
        widest = exact.part(axis, 0, end).map(lambda x: x._replace(gather=x.gather and x.gather._replace(extent=1)))
        key = replace(self, problem=widest).key
        with contextlib.suppress(ValueError):  # A limit may lie between it and the end of its range.
            choice = _GROUPED.get(key) or _GROUPED.put(key, choose(widest, self.target, self.wanted))
            if why_unfit(choice.schedule, after_prologue(exact, self.target), self.target) is None:
                return choice._replace(problem=exact)
        return choose(exact, self.target, self.wanted)

    def _alone(self, choice: Choice, m: int) -> _Range:
        return _Range(choice, Programs(choice.schedule, choice.problem, self.target, m, m))

    def _choose_at(self, end: int, skipped: Container[object] = (), floors: Costs | None = None) -> Choice:
        problem, entries = self.problem.with_rows(end), self._entries.get(1 << (end - 1).bit_length(), [])
        recalled = tuned.recall(entries, problem, self.target, self.wanted)
        return recalled or choose(problem, self.target, self.wanted, skipped=skipped, floors=floors)

    def _plan_range(self, end: int, width: int) -> None:
        choice = self._choose_at(end)
        self._ranges[end] = _Range(choice, Programs(choice.schedule, choice.problem, self.target, end - width + 1, end))

    def _plan_octave(self, end: int, width: int, top: int) -> None:
        """The last range comes first. The others are then quick, and share a program wherever they share a schedule."""
        if top not in self._ranges:
            self._plan_range(top, width)
        last = self._ranges[top]
        # Half the rows take at least half the time, so what was twice too slow there cannot win here.
        affordable = 2 * min(last.choice.costs.values())
        cheap = [each for each, cost in last.choice.costs.items() if cost <= affordable]
        hopeful = {each.innermost for each in cheap}
        hopeless: set[object] = {each for each in last.choice.costs if each.innermost not in hopeful}
        hopeless |= {type(each) for each in last.choice.costs} - {type(each) for each in (*cheap, *hopeful)}
        # More rows take no less time, so each range's estimates are floors for the later ones.
        floors: Costs | None = {} if top // 2 >= _TALLEST_TILE else None
        ends = range(top // 2 + width, top, width) if end < top else ()
        choices = {each: self._choose_at(each, hopeless, floors) for each in ends}
        # The fewer values of M a program serves, the more of its arguments are constants, which a new M gets for free.
        last_ends = {choice.schedule: each for each, choice in choices.items()}
        programs: dict[Schedule[Any], Programs] = {}
        for each, choice in choices.items():
            fresh = Programs(choice.schedule, choice.problem, self.target, each - width + 1, last_ends[choice.schedule])
            self._ranges[each] = _Range(choice, programs.setdefault(choice.schedule, fresh))
