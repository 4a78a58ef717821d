"""One random product, described without its data."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from tilewright.compiler.ir.types import DType

_ENDS_SHOWN = 20


class Budget(NamedTuple):
    """How large a case may be on a device."""

    array_bytes: int
    multiply_adds: int
    min_side: int
    """Any shorter side costs as much as this."""


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        batch = f" in a batch of {'x'.join(map(str, self.batch))}" if self.batch else ""
        return f"{self.m}x{self.n}x{self.k}{batch}"


class Placed(NamedTuple):
    """An array, and how it lies in memory. Strides and the offset from an aligned address are in elements."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    packed_as: Literal["w", "w.T", None] = None
    """How it is multiplied, if it first goes through `tw.pack`."""

    @property
    def may_overlap(self) -> bool:
        """Whether its elements may share places."""
        axes = sorted(zip(map(abs, self.strides), self.shape, strict=True))
        return any(outer < stride * extent for (stride, extent), (outer, _) in pairwise([(1, 1), *axes]))

    def __str__(self) -> str:
        shape, strides = (",".join(map(str, each)) for each in (self.shape, self.strides))
        offset = f" offset {self.offset}" if self.offset else ""
        packed = f" packed as {self.packed_as}" if self.packed_as else ""
        return f"{self.name} {self.dtype}[{shape}] strides [{strides}]{offset}{packed}"


class Quantised(NamedTuple):
    """A `tw.Packed`, of one of the kinds in weights.py."""

    name: str
    shape: tuple[int, ...]
    is_transposed: bool
    """Whether it is multiplied as `w.T`."""
    kind: str
    group: int
    scales: DType
    act_order: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], *self.shape[:-3:-1]) if self.is_transposed else self.shape

    def __str__(self) -> str:
        matrix = f"{self.name} {self.kind}[{','.join(map(str, self.stored_shape))}]{'.T' * self.is_transposed}"
        group = min(self.group, self.stored_shape[-1])
        return f"{matrix} in groups of {group} with {self.scales} scales{' and act-order' * self.act_order}"


class Arithmetic(NamedTuple):
    """What is computed, in which types."""

    inputs: tuple[DType, ...]
    """Of A and of each B."""
    acc: DType
    precision: str
    alpha: float
    beta: float | None
    """None if there is no `c`."""
    activation: str | None
    epilogue: str | None
    operands: tuple[tuple[str, DType], ...]
    """`c` if there is one, and then the epilogue's."""
    results: tuple[DType, ...]
    in_place: bool
    """Whether the first result is stored in `c`."""
    whole: bool
    """Whether the data are small integers and every operation keeps them exact."""
    packed: str = ""
    """Which of "a" and "b" are quantised. Their type is then f32."""
    reduces: bool = False

    def __str__(self) -> str:
        settings = {
            "acc_dtype": self.acc,
            "precision": None if self.precision == "full" else self.precision,
            "alpha": None if self.alpha == 1 else self.alpha,
            "beta": self.beta,
            "activation": self.activation and repr(self.activation),
            "epilogue": self.epilogue and repr(self.epilogue),
            "out": "c" if self.in_place else None,
        }
        words = [f"{name}={value}" for name, value in settings.items() if value is not None]
        return " ".join([*words, "on small integers" if self.whole else "on real data"])


class Grouping(NamedTuple):
    """What makes a case a grouped product. Its one batch axis then counts the groups."""

    cut_k: bool
    ends: tuple[int, ...]
    offsets: Placed
    rows: Placed | None = None
    has_strays: bool = False
    """Whether some offsets and rows are out of range or order, for the device to clamp."""

    @property
    def lookups(self) -> tuple[Placed, ...]:
        return (self.offsets, self.rows) if self.rows else (self.offsets,)

    def __str__(self) -> str:
        ends = ",".join(map(str, self.ends[:_ENDS_SHOWN])) + ",..." * (len(self.ends) > _ENDS_SHOWN)
        return "; ".join([f"groups of {'K' if self.cut_k else 'M'} end at {ends}", *map(str, self.lookups)])


@dataclass(frozen=True)
class Case:
    seed: int
    index: int
    sizes: Sizes
    arithmetic: Arithmetic
    multiplied: tuple[Placed | Quantised, ...]
    operands: tuple[Placed, ...]
    outs: tuple[Placed, ...]
    """One for each result that is not stored in `c`."""
    schedule_seed: int | None
    """Decides among the schedules that can run it. None leaves that to the planner."""
    splits: int
    """How many splits of K that schedule is to run on, if it can."""
    is_gram: bool = False
    """Whether B is A's own memory, transposed."""
    groups: Grouping | None = None

    def __str__(self) -> str:
        multiplied = (self.multiplied[0], "b is a.mT") if self.is_gram else self.multiplied
        parts = (self.sizes, self.groups, *multiplied, *self.operands, *self.outs, self.arithmetic)
        return "; ".join(map(str, filter(None, parts)))
