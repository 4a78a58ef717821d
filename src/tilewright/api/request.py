"""Sorts a call's arguments into what shapes its kernels, and the arrays and scalars that flow through them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from tilewright.api.group_rules import checked_lookups
from tilewright.compiler.ir.types import I64, DType
from tilewright.gemm.epilogue.activations import named
from tilewright.gemm.epilogue.formula import PLAIN, Formula, flattened
from tilewright.gemm.epilogue.trace import Scalar, trace
from tilewright.gemm.operand import LOOKUPS, Role

_Item = TypeVar("_Item")


class Options(NamedTuple):
    """Hashable, and as the caller wrote them: they are checked only when first seen."""

    out_dtype: Any = None
    acc_dtype: Any = None
    precision: Any = "full"
    device: Any = None
    schedule: Any = None
    batch_invariant: Any = False
    formula: Formula | None = None
    """None for the bare product, which keeps the commonest key quick to hash."""
    is_gated: bool = False
    reads_a_and_b: bool = True
    lookups: tuple[Role, ...] = ()
    """The roles of a grouped product's last inputs."""


class Request(NamedTuple):
    options: Options
    inputs: tuple[Any, ...]
    """A, each B, the epilogue's arrays, and then any offsets and row ids."""
    names: tuple[str, ...]
    scalars: tuple[Scalar, ...] = ()

    @property
    def formula(self) -> Formula:
        return self.options.formula or PLAIN

    def with_options(self, **changes: Any) -> "Request":
        return self._replace(options=self.options._replace(**changes))

    def stated(self, dtypes: Sequence[DType]) -> list[DType]:
        """Of the results' types, those that the caller chose. A reduction's i64 stands for any integer that fits."""
        formula, has_out_dtype = self.formula, self.options.out_dtype is not None
        return [
            dtype
            for dtype, result in zip(dtypes, formula.results, strict=True)
            if formula.final_cast(result) or (has_out_dtype and not (dtype is I64 and formula.reduction(result)))
        ]

    @property
    def roles(self) -> tuple[Role, ...]:
        """Of each input."""
        multiplied = (Role.A, Role.B, Role.B) if self.options.is_gated else (Role.A, Role.B)
        lookups = self.options.lookups
        return multiplied + (Role.EPILOGUE,) * (len(self.inputs) - len(multiplied) - len(lookups)) + lookups

    def with_role(self, items: Sequence[_Item], *roles: Role) -> list[_Item]:
        """Of one item for each input, those whose input has one of the roles."""
        return [item for item, role in zip(items, self.roles, strict=True) if role in roles]


def make_request(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: Any = 1,
    beta: Any = 1,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    out_dtype: Any = None,
    acc_dtype: Any = None,
    precision: Any = "full",
    device: Any = None,
    schedule: Any = None,
    batch_invariant: Any = False,
    up: Any = None,
    activation: Callable[[Any], Any] | str | None = None,
    offsets: Any = None,
    rows: Any = None,
) -> Request:
    activation = named(activation) if isinstance(activation, str) else activation
    if (up is None) != (activation is None) or not (activation is None or callable(activation)):
        raise TypeError(f"a gated product needs both `up` and a name or function as `activation`, not {activation!r}")
    formula, arrays, names, scalars = trace(alpha, beta, c, epilogue, operands, activation)
    multiplied, multiplied_names = ((a, b), ("a", "b")) if up is None else ((a, b, up), ("a", "gate", "up"))
    options = Options(
        flattened(tuple(out_dtype)) if isinstance(out_dtype, list | tuple) else out_dtype,
        acc_dtype,
        precision,
        device,
        schedule,
        batch_invariant,
        None if formula == PLAIN else formula,
        up is not None,
        bool(alpha != 0),
    )
    request = Request(options, multiplied + arrays, multiplied_names + names, scalars)
    return request if offsets is rows is None else _grouped(request, offsets, rows)


def _grouped(request: Request, offsets: Any, rows: Any) -> Request:
    lookups = checked_lookups(request.inputs[0], request.inputs[1], offsets, rows)
    options = request.options._replace(lookups=LOOKUPS[: len(lookups)])
    return request._replace(
        options=options, inputs=(*request.inputs, *lookups.values()), names=(*request.names, *lookups)
    )
