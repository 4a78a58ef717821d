"""A graph, laid out to be run in the place of its `forward`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import nn

from tilewright.torch.blocks.dataflow import Call, Constant, Graph, chain_of, graph_of, is_lookup, parameter
from tilewright.torch.blocks.patterns import Site, sites_of

_PENDING: Any = object()


class Instruction(NamedTuple):
    number: int
    function: Callable[..., Any]
    arguments: tuple[int, ...]
    sites: list[Site]
    """Those that start here."""
    last_reads: list[int]
    """These values are then dropped, or a long chain would hold every activation."""


class Program:
    def __init__(self, graph: Graph, start: int = 0) -> None:
        """For the steps from `start` on."""
        self.steps, self.result, self.sites = graph.steps, graph.result, sites_of(graph, start)
        self.branches = [Program(branch, len(graph.steps)) for branch in graph.branches]
        self.parameters = sum(step.function is parameter for step in graph.steps)
        self.blank = [step.function() if type(step.function) is Constant else _PENDING for step in graph.steps]
        last_reads: dict[int | None, list[int]] = {}
        for value, readers in enumerate(graph.readers(start)):
            last_reads.setdefault(readers[-1] if readers else value, []).append(value)
        self.instructions = [
            Instruction(
                number,
                _quickest(step.function),
                step.arguments,
                [x for x in self.sites if x.steps[0] == number],
                last_reads.get(number, []),
            )
            for number, step in enumerate(graph.steps[start:], start)
            if step.function is not parameter and type(step.function) is not Constant
        ]

    def paths(self) -> Iterator[Program]:
        yield self
        for branch in self.branches:
            yield from branch.paths()


class Frame:
    """The values of one run."""

    def __init__(self, program: Program, parameters: Sequence[Any]) -> None:
        self.program, self.values = program, [*parameters, *program.blank[len(parameters) :]]

    def run(self, fuse: Callable[[Site, Frame], None]) -> Any:
        """`fuse` is offered each site, and may `skip` its steps."""
        values = self.values
        for number, function, arguments, sites, last_reads in self.program.instructions:
            for site in sites:
                if values[number] is _PENDING:
                    fuse(site, self)
            if values[number] is _PENDING:
                values[number] = function(*[values[each] for each in arguments])
            for each in last_reads:
                values[each] = None
        if not self.program.branches:
            return values[self.program.result]
        self.program = self.program.branches[bool(values[self.program.result])]
        values += self.program.blank[len(values) :]
        return self.run(fuse)

    def look_up(self, number: int) -> Any:
        """A value, ahead of its turn if need be. None if it would take more than lookups."""
        value = self.values[number]
        if value is _PENDING:
            step = self.program.steps[number]
            if not is_lookup(step):
                return None
            value = self.values[number] = step.function(*map(self.look_up, step.arguments))
        return value

    def skip(self, steps: Sequence[int], result: Any) -> None:
        """The last of them gives the result."""
        for number in steps:
            self.values[number] = None
        self.values[steps[-1]] = result


def _quickest(function: Callable[..., Any]) -> Callable[..., Any]:
    return operator.call if function == Call() else function


def program_of(module: nn.Module, forward: Any) -> tuple[Program | None, tuple[Any, ...]]:
    """If it has a site. And the program's first parameters, which the call's arguments follow."""
    if forward is nn.Sequential.forward:
        members = tuple(module)
        return _chain(len(members)), members
    return program_for(forward), (module,)


@lru_cache(1024)
def program_for(forward: Any) -> Program | None:
    program = Program(graph) if (graph := graph_of(forward)) else None
    return program if program and any(path.sites for path in program.paths()) else None


@lru_cache(64)
def _chain(length: int) -> Program:
    return Program(chain_of(length))
