"""A kernel from `tw.KernelWriter`, as an export takes it. Each call supplies its grid and every argument."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.compiler.ir import nodes as ir
from tilewright.compiler.ir.ops import BLOCK_COUNTS
from tilewright.compiler.target import CpuTarget, Target

_MAX_CPU_BLOCKS = 2**31 - 1
FLAT_GRID = BLOCK_COUNTS[:2]
"""The parameters by which a CPU's kernel finds its place in a grid of several axes."""


@dataclass(frozen=True, eq=False)
class UserKernel:
    kernel: ir.Kernel
    """As the target runs it."""
    target: Target
    parameters: Mapping[str, ir.Var | ir.Buffer]
    """By the user's names, with those that the kernel never uses."""
    widest_accesses: Mapping[str, int]
    """The most bytes that it moves at a time, for each array."""
    multiples: Mapping[str, int]
    minimums: Mapping[str, int]
    """What its views need of some scalars."""

    @property
    def max_blocks(self) -> list[int]:
        """Along each axis that it reads."""
        if isinstance(self.target, CpuTarget):
            return [_MAX_CPU_BLOCKS] * self.kernel.axes
        return [self.target.max_blocks, self.target.max_layers, self.target.max_layers][: self.kernel.axes]
