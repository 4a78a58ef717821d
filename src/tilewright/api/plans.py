"""tw.plan: a product decided and compiled ahead of its calls."""

import os
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from tilewright.api.arrays.lookup import view_of
from tilewright.api.arrays.packed import Packed
from tilewright.api.arrays.strided import Strided
from tilewright.api.cache import PlanCache
from tilewright.api.call import Call
from tilewright.api.request import Request, make_request
from tilewright.api.rules import resolve
from tilewright.compiler.ir.types import BOOL
from tilewright.compiler.program import Launch
from tilewright.gemm.operand import LOOKUPS, VECTOR_BYTES, Role
from tilewright.planner.explain import explain
from tilewright.runtimes.base import DEFAULT_STREAM

if TYPE_CHECKING:
    from tilewright.export.product import Product

_ARRAY_ARGUMENTS = ("c", "operands", "up", "offsets", "rows")
_UNTRACED: Hashable = "as planned"


class Plan:
    """A compiled product for arrays of fixed shapes and types. `tw.plan` makes one."""

    def __init__(self, a: Any, b: Any, out: Any, same: dict[str, Any]) -> None:
        asked = Call(make_request(a, b, **same), out, runs=False)
        self._infers_types = out is None and same.get("out_dtype") is None
        self._same = {name: value for name, value in same.items() if name not in _ARRAY_ARGUMENTS}
        self._same |= {"device": asked.device, "out_dtype": asked.resolved.dtypes}
        self._gated, self._takes_c = same.get("up") is not None, same.get("c") is not None
        self._lookups = tuple(asked.request.with_role(asked.request.names, *LOOKUPS))
        self._operand_count = len(same.get("operands", ()))
        self._multiplied = [
            (view.shape, view.encoding) for view in asked.request.with_role(asked.inputs, Role.A, Role.B)
        ]
        # For an export. Of the arrays, only packed weights are kept alive.
        packed = tuple(each if isinstance(each, Packed) else None for each in asked.request.inputs)
        self._asked = asked.request._replace(inputs=packed)
        self._layouts = [_without_memory(view) for view in asked.staged()[: len(asked.views)]]
        self._device, self._resolved = asked.device, asked.resolved

        # A cache of its own keeps its kernels, whatever is tuned or evicted later.
        self._cache = PlanCache(takes_any_m=False)
        request = asked.request.with_options(device=asked.device, out_dtype=asked.resolved.dtypes)
        call = Call(request, out, self._cache, runs=False)
        self._plan, self._scalars = call.plan(), request.scalars
        is_one_array = call.inputs[0].address == call.inputs[1].address
        self._shown = (is_one_array and self._plan.symmetric) or self._plan
        """What runs for the arrays that it was made with."""
        self._plan.template.scalar_words(self._scalars)  # It refuses one that does not fit.
        # With nothing to trace again, a call can go straight to its launch.
        may_change = same.get("epilogue") is not None or isinstance(same.get("alpha"), np.ndarray)
        self._is_untraced = not (may_change or self._gated or self._takes_c or self._lookups)
        if not asked.device.max_multiply_adds:  # Otherwise the first call must find out whether it is too large.
            call.learn(_UNTRACED if self._is_untraced else request.options)

    def __call__(self, a: Any, b: Any, *operands: Any, c: Any = None, out: Any = None) -> Any:
        """Runs the product. Before the operands come `up`, `offsets` and `rows`, if it was planned with them.

        Strides may differ from those planned for, at the cost of planning again once.
        """
        if self._is_untraced and c is None and not operands:
            options, request = _UNTRACED, None
            result = self._cache.run(options, (a, b), self._scalars, out)
        else:
            request = self._request(a, b, operands, c)
            result = self._cache.run(options := request.options, request.inputs, request.scalars, out)
        if result is not None:
            return result
        request = request or self._request(a, b, operands, c)
        for (shape, encoding), array, name in zip(self._multiplied, request.inputs, request.names, strict=False):
            view = view_of(array, name)
            if view.shape != shape:
                raise ValueError(f"{name} has shape {view.shape}, but this plan is for {shape}")
            if str(view.encoding) != str(encoding):  # Weights may differ in their order of columns.
                raise TypeError(f"{name} is {view.encoding}, but this plan is for {encoding}")
        call = Call(request, out, self._cache)
        if self._infers_types and out is None:
            self._require_same_kinds(call)
        return call.run(options)

    def _require_same_kinds(self, call: Call) -> None:
        """A scalar or an operand may have changed from an integer to a float, which its result could not hold."""
        request = call.request.with_options(out_dtype=None)
        for own, planned in zip(resolve(request, call.inputs, None).dtypes, self._resolved.dtypes, strict=True):
            if (own.is_float and not planned.is_float) or (planned is BOOL and own is not BOOL):
                raise TypeError(
                    f"the epilogue now gives {own}, but this plan is for {planned}; "
                    "plan with scalars and operands of the types that calls will have, or with out_dtype"
                )

    def _request(self, a: Any, b: Any, operands: tuple[Any, ...], c: Any) -> Request:
        names = ("up",) * self._gated + self._lookups
        if len(operands) != (wanted := len(names) + self._operand_count):
            raise TypeError(f"operands: this plan takes {wanted} after a and b, but got {len(operands)}")
        if c is None and self._takes_c:
            raise TypeError("c: this plan was made with c, so each call must pass one")
        named = dict(zip(names, operands, strict=False))
        return make_request(a, b, c=c, operands=operands[len(names) :], **named, **self._same)

    @property
    def name(self) -> str:
        """The main kernel's name: its family, types, transposes and tile sizes."""
        return next((launch.kernel.name for launch in self._launches if not launch.assists), "empty")

    @property
    def source(self) -> str:
        """The generated source of each kernel that it launches."""
        return "\n".join(map(self._device.source, dict.fromkeys(launch.kernel for launch in self._launches)))

    @property
    def _launches(self) -> tuple[Launch, ...]:
        return self._shown.planned.program.launches if self._shown.planned else ()

    def explain(self) -> str:
        """What was chosen, and what else was considered. The text is for people, and may change."""
        resolved, planned, device = self._resolved, self._shown.planned, self._device
        batch = f", batch {resolved.batch}" if resolved.batch else ""
        title = f"{resolved.m}×{resolved.n}×{resolved.k}{batch} on {device.name} ({device.description})"
        if planned is None:
            return f"{title}\nThe result is empty, so nothing is launched."
        return "\n".join([title, *explain(planned.choice, planned.program, self._plan.m, device.target)])

    def export(
        self,
        folder: str | os.PathLike[str],
        target: str | None = None,
        *,
        name: str = "matmul",
        min_m: int | None = None,
        force: bool = False,
    ) -> dict[str, Any]:
        """Writes its kernels, a manifest and a host wrapper into `folder`, for use without Python.

        Each `tw.Packed` that the plan was made with becomes a file there too.

        Args:
            folder: It is made if need be. After an error it is as it was.
            target: Such as "wgsl", "sm_90" or "cpu:aarch64", to plan again for. By default, the plan's own kernels.
            name: The prefix of every file and symbol, so that several exports can be linked together.
            min_m: Lets the wrapper take any M from this up to the plan's.
            force: Replaces files of the same names. Without it, they raise `FileExistsError`.

        Returns:
            The manifest.
        """
        from tilewright.export.bundle import export

        return export(self._exported(target, min_m), Path(folder), name, force)

    def _exported(self, target: str | None, min_m: int | None) -> "Product":
        from tilewright.api.exporting import product_for, product_of
        from tilewright.export.names import parameter_names

        asked = self._asked
        product = product_of(self._plan, asked) if target is None else product_for(target, asked, self._layouts)
        return replace(product, aliases=parameter_names(self._same.get("epilogue")), min_m=min_m).portable()

    def __copy__(self) -> Self:
        """Like a function, it is its own copy. Its compiled code must have one owner."""
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a tw.Plan cannot be pickled, as it holds loaded code; call tw.plan in each process")

    def __repr__(self) -> str:
        return f"<Plan {self.name} on {self._device.name}>"


def _without_memory(view: Strided) -> Strided:
    """Its address says only how it is aligned. On the host that is chance, and no kernel depends on it."""
    address = view.address % VECTOR_BYTES if view.place else 0
    return replace(view, place=None, address=address, owner=None, stream=DEFAULT_STREAM)


def plan(a: Any, b: Any, *, out: Any = None, **same: Any) -> Plan:
    """Decides and compiles the product that `tw.matmul(a, b, **same)` would run, without running it.

    With `up=` and `activation=`, it plans `tw.gated_matmul(a, b, up, activation)`. With `offsets=`, it plans
    `tw.grouped_matmul`.
    """
    return Plan(a, b, out, same)
