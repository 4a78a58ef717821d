"""tw.prepare: every plan and kernel that a weight needs for a range of M, ahead of its calls."""

import numbers
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeAlias

from tilewright.api.arrays.array import Array
from tilewright.api.arrays.strided import Strided
from tilewright.api.cache import PLANS
from tilewright.api.call import Call
from tilewright.api.request import make_request
from tilewright.gemm.operand import Role
from tilewright.planner.ahead import load_ahead
from tilewright.planner.planner import Planner

_Work: TypeAlias = dict[tuple[int, range], tuple[Planner, range]]
"""By each planner's identity and values of M. Calls of one layout, as a model's layers are, share a planner."""
_GATHERED: ContextVar[_Work | None] = ContextVar("gathered", default=None)


def prepare(a: Any, b: Any, *, max_m: int, min_m: int = 1, out: Any = None, **same: Any) -> None:
    """Plans `tw.matmul(a, b, **same)` for every M from `min_m` to `max_m`, and compiles its kernels in parallel.

    Later calls with arrays like these then neither plan nor compile, and give the bits that they would have anyway.
    `a` is only an example, with at least two rows. Nothing is read or run. With `up=` and `activation=`, it prepares
    `tw.gated_matmul`.
    """
    ms = checked_range(min_m, max_m)
    prepare_calls([Call(make_request(a, b, **same), out, runs=False)], ms)


@contextmanager
def preparing() -> Iterator[None]:
    """Gathers each `tw.prepare` in the block, and does their work as the block ends.

    That is quicker for several weights, since none waits for another's last kernels to compile.
    """
    work: _Work = {}
    token = _GATHERED.set(work)
    try:
        yield
    finally:
        _GATHERED.reset(token)
    load_ahead(work.values())


def checked_range(min_m: int, max_m: int) -> range:
    for name, m in (("min_m", min_m), ("max_m", max_m)):
        if isinstance(m, bool) or not isinstance(m, numbers.Integral):
            raise TypeError(f"{name} must be an integer, but is {m!r}")
    if not 1 <= min_m <= max_m:
        raise ValueError(f"min_m must be from 1 to max_m, but they are {min_m} and {max_m}")
    return range(min_m, max_m + 1)


def prepare_calls(calls: Iterable[Call], ms: range) -> None:
    work = {(id(planner), own_ms): (planner, own_ms) for call in calls for planner, own_ms in _planners(call, ms)}
    if (gathered := _GATHERED.get()) is None:
        load_ahead(work.values())
    else:
        gathered |= work


def _planners(call: Call, ms: range) -> Iterator[tuple[Planner, range]]:
    if not (call.resolved.n and call.resolved.k):
        return
    if call.resolved.groups:
        raise ValueError("offsets: a grouped product cannot be prepared for a range of M; use tw.plan for each")
    if not (planner := call.template(call.staged())[0].planner).m_may_vary:
        raise ValueError(
            f"M cannot vary for a of shape {call.inputs[0].shape}: it needs two or more rows that are evenly spaced, "
            "b must be one matrix, and the epilogue may neither use tw.row_index nor reduce more than each row"
        )
    yield PLANS.keep(planner), range(max(2, ms.start), ms.stop)
    if 1 in ms:  # A lone row has no stride, so it has a layout of its own.
        lone = _first_row(call)
        yield PLANS.keep(lone.template(lone.staged())[0].planner), range(1, 2)


def _first_row(call: Call) -> Call:
    request, rows = call.request, call.inputs[0].shape[:-1]

    def first(view: Strided) -> Array:
        return Array(replace(view, shape=(1,) * len(rows) + view.shape[len(rows) :]))

    inputs = tuple(
        first(view) if role is not Role.B and view.shape[:-1] == rows else array
        for array, view, role in zip(request.inputs, call.inputs, request.roles, strict=True)
    )
    request = request._replace(inputs=inputs).with_options(device=call.device)
    return Call(request, tuple(map(first, call.outs)) or None, runs=False)
