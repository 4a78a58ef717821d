"""Threads that run in lockstep, as rows of arrays: a whole block, or one warpgroup of a role."""

from typing import NamedTuple

import numpy as np

from tilewright.compiler.emulator import overflow, traffic
from tilewright.compiler.emulator.cluster import Block, Cluster
from tilewright.compiler.emulator.findings import Array, FindingError
from tilewright.compiler.emulator.history import Access
from tilewright.compiler.emulator.memory import Region, RegisterArray
from tilewright.compiler.emulator.operations import OPERATIONS, PARTIAL
from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS, BLOCK_IDS
from tilewright.errors import warn


class Place(NamedTuple):
    """An element of a buffer for each active thread."""

    region: Region
    indices: Array


class Hazard(NamedTuple):
    """Why some threads may not read a variable yet."""

    rows: Array
    kind: str
    reason: str


class Team:
    def __init__(self, cluster: Cluster, block: Block, threads: Array) -> None:
        self.cluster, self.block, self.clocks, self.threads = cluster, block, cluster.clocks, threads
        self.warp_lanes = cluster.grid.warp_lanes
        self.variables = {name: each for name, each in cluster.grid.bindings.items() if isinstance(each, np.ndarray)}
        self.arrays = {each: RegisterArray(each, len(threads)) for each in cluster.grid.kernel.register_arrays}
        self.hazards: dict[str, Hazard] = {}
        self.assigned: set[str] = set()
        """The variables that have changed since the last wgmma fence."""
        self.line = ir.NO_LINE
        self._may_overflow = overflow.watched.get() or {}
        self.activate(np.ones(len(threads), np.bool_))

    def part(self, rows: slice) -> "Team":
        """Some of its threads, with their variables, as a team of their own."""
        team = Team(self.cluster, self.block, self.threads[rows])
        team.variables = {name: value[rows] if len(value) > 1 else value for name, value in self.variables.items()}
        team.hazards = {name: hazard._replace(rows=hazard.rows[rows]) for name, hazard in self.hazards.items()}
        return team

    def activate(self, active: Array) -> None:
        self.active, self.acting = active, self.threads[active]
        """Which rows take part in the present statement, and those threads' numbers."""
        self.is_whole = len(self.acting) == len(active)

    # ---- Values

    def evaluate(self, expr: ir.Expr) -> Array:
        if isinstance(expr, ir.Var):
            if (hazard := self.hazards.get(expr.name)) and (hazard.rows & self.active).any():
                raise FindingError(
                    hazard.kind, self.threads[hazard.rows & self.active], f"use {expr.name}, {hazard.reason}"
                )
            return self.variables[expr.name]
        dtype = expr.type.dtype.numpy
        if isinstance(expr, ir.Const):
            return np.array([[expr.value] * expr.type.lanes], dtype)
        if isinstance(expr, ir.Pick):
            sources = [self.evaluate(source) for source in expr.sources]
            if len(sources) > 1:
                rows = max(map(len, sources))
                sources = [np.concatenate([each.repeat(rows // len(each), axis=0) for each in sources], axis=1)]
            return sources[0].take(expr.lanes, axis=1)
        if not expr.args:
            return np.asarray(self._launch_value(expr.name), dtype).reshape(-1, 1)
        args = [self.evaluate(arg) for arg in expr.args]
        if expr.name in ("cast", "bitcast"):
            return args[0].astype(dtype) if expr.name == "cast" else args[0].view(dtype)
        if expr.name in PARTIAL and expr.type.dtype.is_integer:
            is_undefined, text = PARTIAL[expr.name]
            if np.count_nonzero(wrong := is_undefined(args[1]).any(axis=1) & self.active):
                raise FindingError("undefined arithmetic", self.threads[wrong], text)
        result = OPERATIONS[expr.name](*args)
        if id(expr) in self._may_overflow:
            self._warn_of_overflow(expr, args, result)
        return result

    def _warn_of_overflow(self, op: ir.Op, args: list[Array], result: Array) -> None:
        if finding := overflow.find_overflow(op, args, result, self.threads, self.active):
            line = self._may_overflow[id(op)]
            for key in [key for key, other in self._may_overflow.items() if other[:2] == line[:2]]:
                del self._may_overflow[key]  # Unrolling makes many operations of one line.
            warn(self.cluster.describe(finding, line))

    def _launch_value(self, name: str) -> Array | int:
        cluster = self.cluster
        if name == "thread_id":
            return self.threads % cluster.grid.kernel.threads
        x, y, z = cluster.first_block
        return (x + self.block.rank, y, z, *cluster.grid.blocks)[(BLOCK_IDS + BLOCK_COUNTS).index(name)]

    def each(self, expr: ir.Expr) -> Array:
        """[active thread, lane]."""
        return self._of_active(self.evaluate(expr))

    def _of_active(self, value: Array) -> Array:
        if len(value) == 1:
            return value.repeat(len(self.acting), axis=0)
        return value if self.is_whole else value[self.active]

    def uniform(self, expr: ir.Expr, what: str) -> int:
        values = self.each(expr)[:, 0]
        if (differing := values != values[0]).any():
            raise FindingError("divergent instruction", self.acting[differing], f"disagree with the rest about {what}")
        return int(values[0])

    def assign(self, var: ir.Var, value: Array) -> None:
        """`value` has a row for each thread of the team, or one for all."""
        if (hazard := self.hazards.pop(var.name, None)) and (still := hazard.rows & ~self.active).any():
            self.hazards[var.name] = hazard._replace(rows=still)
        self.assigned.add(var.name)
        old = self.variables[var.name]
        self.variables[var.name] = value if self.is_whole else np.where(self.active[:, None], value, old)

    def give(self, var: ir.Var, values: Array) -> None:
        """`assign`, with a row for each active thread."""
        self.assign(var, self.spread(values))

    def spread(self, values: Array) -> Array:
        """From a row for each active thread to one for each of the team, with zeros for the rest."""
        if self.is_whole:
            return values
        whole = np.zeros((len(self.active), values.shape[1]), values.dtype)
        whole[self.active] = values
        return whole

    # ---- Memory

    def place(self, element: ir.Element) -> Place:
        name = element.buffer.name
        region = self.block.shared.get(name) or self.cluster.grid.bindings[name]
        assert isinstance(region, Region)
        indices = self.evaluate(element.index).astype(np.int64)
        if (row := element.row) is not None:
            rows = int(row.value) if isinstance(row, ir.Const) else self.evaluate(row)
            indices = indices + rows * element.buffer.pitch
        return Place(region, self._of_active(indices)[:, 0])

    def access(self, region: Region, threads: Array) -> Access:
        """One that these threads make themselves, now."""
        if not region.is_shared and not (admitted := self.cluster.may_touch_global[threads]).all():
            text = f"touch {region.name}, but the kernel uses PDL and they have not waited for the previous kernel"
            raise FindingError("race", threads[~admitted], text)
        return Access(self.clocks, threads, threads, self.clocks.now(threads), self.line)

    def async_access(self, threads: Array, agents: list[int], epoch: int) -> Access:
        """One by a TMA copy or a wgmma that these threads start."""
        return Access(self.clocks, threads, np.array(agents), np.array([epoch]), self.line, is_async=True)

    def vectors(self, place: Place, lanes: int, threads: Array, write: bool) -> Array:
        """The indices of each thread's consecutive elements, which move as one aligned word."""
        region, size = place.region, lanes * place.region.dtype.size
        if lanes > 1:
            region.require_aligned(place.indices, size, threads)
        if watcher := traffic.watcher.get():
            in_block = threads - self.block.threads[0]
            watcher._note(region, place.indices, size, in_block, self.warp_lanes, self.line, write)
        return place.indices[:, None] + np.arange(lanes)

    def load(self, place: Place, lanes: int, threads: Array) -> Array:
        indices = self.vectors(place, lanes, threads, write=False)
        return place.region.read(indices, self.access(place.region, threads))

    def store(self, place: Place, values: Array, threads: Array) -> None:
        indices = self.vectors(place, values.shape[1], threads, write=True)
        place.region.write(indices, values, self.access(place.region, threads))

    def read(self, element: ir.Element, lanes: int) -> Array:
        """What each active thread finds there."""
        if element.buffer.space == "registers":
            return self.arrays[element.buffer].read(self.active, self.each(element.index), self.acting)
        return self.load(self.place(element), lanes, self.acting)

    def write(self, element: ir.Element, values: Array) -> None:
        if element.buffer.space == "registers":
            self.arrays[element.buffer].write(self.active, self.each(element.index), values, self.acting)
        else:
            self.store(self.place(element), values, self.acting)

    # ---- Collectives

    def require_converged(self, instruction: ir.Instruction) -> None:
        """Each warp, or each warpgroup, must take part wholly or not at all."""
        scope = "warpgroup" if instruction.scope == "warpgroup" else "warp"
        size = ir.WARPGROUP_THREADS if scope == "warpgroup" else self.warp_lanes
        groups = self.threads // size
        absent = np.isin(groups, groups[self.active]) & ~self.active
        if absent.any() or len(self.acting) % size:
            others = self.clocks.name(self.threads[absent]) if absent.any() else f"the rest of their {scope}"
            raise FindingError("divergent instruction", self.acting, f"reach {instruction.name} without {others}")
