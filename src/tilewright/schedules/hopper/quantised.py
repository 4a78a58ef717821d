"""The Hopper kernel on quantised weights: they are wgmma's register operand, and the tokens are its width."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from tilewright.compiler.ir.types import BF16, F16, F32
from tilewright.compiler.isa.hopper import WGMMA_M
from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.compiler.target import GpuTarget
from tilewright.gemm.problem import Problem, accumulator_type
from tilewright.gemm.quantised.format import PANEL_ROWS
from tilewright.schedules.hopper.grid import max_active_clusters
from tilewright.schedules.hopper.schedule import Hopper
from tilewright.schedules.hopper.tiling import Arithmetic, Tiling
from tilewright.schedules.quantised.activations import code_type

_MAX_BATCH_AXES = 2
"""Words, lines and panels take three of a tensor map's five."""
_SHALLOW_STEP = 64
_WIDTH_STEP = 32
_WIDE, _WIDE_SCALED = (128, 192, 256), (96, 128, 192)
"""Tiles for many tokens. The 8-bit ones are narrower, since a group's sums take as many registers again."""


@dataclass(frozen=True)
class QuantisedHopper(Hopper):
    swapped: bool = True
    register_a: bool = True
    eight_bit: bool = False
    """A first launch quantises the tokens, as `precision` must permit, and the wgmmas take both operands' codes."""

    @classmethod
    def configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        kinds = [cls(WGMMA_M, _WIDTH_STEP * problem.products, 1, eight_bit=each) for each in (False, True)]
        suited = [each for each in kinds if target.capability == 90 and not each._why_unsuited(problem)]
        if not suited:
            yield kinds[0]  # It says why there is none.
        for kind in suited:
            for each in cls._of(
                _tilings(problem, kind.eight_bit), kind._prepared(problem), swapped=True, prefetches=True
            ):
                whole = replace(each, eight_bit=kind.eight_bit)
                yield from (whole, *list(whole._splits(problem, target))[-1:])

    @classmethod
    def tuning_configs(cls, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        for each in cls.configs(problem, target):
            if each.cluster_k == 1 and not each._why_unsuited(problem):
                yield from (replace(each, cluster_m=2), *each._splits(problem, target))
            yield each._with_other_prefetch()

    def _splits(self, problem: Problem, target: GpuTarget) -> Iterator[Self]:
        """With ever larger clusters, while each block has an SM and two steps."""
        steps = ceil_div(problem.k, self._arithmetic(problem).depth)
        for blocks in (2, 3, 4, 8):
            split = replace(self, cluster_k=blocks)
            if self._tiles(problem) <= max_active_clusters(split, target) and 2 * blocks <= steps:
                yield split

    def _arithmetic(self, problem: Problem) -> Arithmetic:
        """Large tiles take shallower steps, which leaves them more stages and registers."""
        if self.eight_bit and problem.quantisation and (codes := code_type(problem.quantisation, problem.precision)):
            return Arithmetic(codes, codes, promotes=True, register_a=True)
        dtype = problem.a[0].dtype
        arithmetic = Arithmetic(dtype, dtype, register_a=True)
        is_large = self.accumulator_registers > 64 or (self.consumers == 3 and problem.products > 1)
        return arithmetic._replace(register_depth=_SHALLOW_STEP) if is_large else arithmetic

    def _why_unsuited(self, problem: Problem) -> str | None:
        if problem.quantisation is None or not (self.swapped and self.register_a):
            return "it decodes quantised weights of one format, swapped into wgmma's register operand"
        if accumulator_type(problem.acc) is not F32:
            return "quantised weights are summed in f32"
        if self.eight_bit:
            if code_type(problem.quantisation, problem.precision) is None:
                return f"with precision={problem.precision!r}, {problem.quantisation} has no 8-bit wgmma"
            if (width := self.tile_n // problem.products) % PANEL_ROWS and width < problem.m:
                return f"a tile's quantised tokens must be all of them, or a multiple of {PANEL_ROWS}"
        elif problem.a[0].dtype not in (F16, BF16):
            return "quantised weights must meet f16 or bf16"
        if len(problem.batch) > _MAX_BATCH_AXES:
            return f"a tensor map of quantised weights takes only {_MAX_BATCH_AXES} batch axes that cannot be merged"
        return "quantised weights are not multicast" if self.cluster_n > 1 else None


def _tilings(problem: Problem, eight_bit: bool) -> Iterator[Tiling]:
    """The wider the tile, the more each decoded weight is used. The taller, the less of the tokens is fetched."""
    for width in _widths(problem.m, _WIDE_SCALED if eight_bit else _WIDE, problem.products):
        columns = width * problem.products
        if columns <= 128:
            yield Tiling(WGMMA_M, columns, 1, blocks_per_sm=2 if columns <= 32 else 1)
        # The widest tiles meet the power limit, where multicasting the tokens saves 2%.
        yield Tiling(128, columns, cluster_m=2 if columns == _WIDE[-1] and problem.m > 2 * width else 1)
        if columns <= (96 if eight_bit else 128):
            yield Tiling(192, columns, 3, store_slots=1)
        if columns <= 128 and problem.products == 1:
            yield Tiling(256, columns)


def _widths(tokens: int, wide: tuple[int, ...], products: int) -> list[int]:
    """Many tokens get the `wide` ones. Fewer are cut evenly, into one, two or four tiles."""
    widest = wide[-1] // products
    if tokens > 2 * widest:
        return sorted({round_up(width // products, _WIDTH_STEP) for width in wide})
    if tokens <= _WIDTH_STEP // 2:
        return [_WIDTH_STEP // 2]
    widths = {round_up(ceil_div(tokens, parts), _WIDTH_STEP) for parts in (1, 2, 4) if tokens > (parts - 1) * 48}
    return sorted(width for width in widths if width <= widest)
