"""What a worker does with blocks, and on which of its machine's devices."""

import multiprocessing
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np

from tilewright.api.arrays.lookup import view_of
from tilewright.api.call import run
from tilewright.api.launch_plan import default_device
from tilewright.api.request import Options, Request
from tilewright.dask.reductions import Block, BlockReduction
from tilewright.gemm.epilogue.formula import PLAIN, Formula, Node
from tilewright.gemm.epilogue.reductions import INDEX_NAMES
from tilewright.gemm.problem import accumulator_type
from tilewright.runtimes.base import Device
from tilewright.runtimes.cpu.device import CpuDevice
from tilewright.runtimes.cpu.host import host_target
from tilewright.runtimes.cpu.threads import LIMITS

_PLUS_PARTIAL_SUMS = Formula((*PLAIN.nodes, Node("array", (), 0), Node("add", (0, 1))), (2,))


@dataclass(frozen=True)
class BlockProduct:
    """It is plain data, so no user's function travels to a worker or is traced there."""

    request: Request
    """It has no inputs. Its types are resolved, and its device is a name or None."""
    reductions: tuple[BlockReduction, ...] = ()
    """With these, a block is a tuple: of the full results, and then of a state for each of them."""

    @property
    def partial_dtype(self) -> Any:
        """f16 accumulators are a permission, which is not taken between blocks."""
        return accumulator_type(self.request.options.acc_dtype)

    @property
    def needs_finishing(self) -> bool:
        return self.request.formula != PLAIN or self.request.options.out_dtype != (self.partial_dtype,)

    def whole(self, block: Block, *inputs: Any) -> Any:
        """A block of the result, where K is in one piece."""
        return self._with_states(block, self._run(self._request_for(block, inputs)))

    def accumulate(self, a: Any, b: Any, *earlier: Any) -> Any:
        """`a @ b`, plus the partial sums so far."""
        options = self.request.options._replace(out_dtype=self.partial_dtype, formula=None)
        names = self.request.names[:2]
        if earlier and earlier[0].dtype.kind == "f":  # In the kernel, which saves a pass over them.
            options = options._replace(formula=_PLUS_PARTIAL_SUMS)
            return self._run(Request(options, (a, b, *earlier), (*names, "the partial sums")))
        return _add_to(self._run(Request(options, (a, b), names)), earlier)

    def finish(self, block: Block, total: Any, *operands: Any) -> Any:
        """Applies the epilogue: as that of a product over an empty K, with the total as one more operand."""
        if total.shape:
            a, b = total[..., :0], total.reshape(-1)[:0].reshape(0, total.shape[-1])
        else:
            a = b = total.reshape(1)[:0]
        request = _with_array(self._request_for(block, (a, b, *operands)), PLAIN.nodes[0], total, "the total")
        options = Options(request.options.out_dtype, self.partial_dtype, formula=request.formula)
        return self._with_states(block, self._run(request._replace(options=options)))

    def _request_for(self, block: Block, inputs: tuple[Any, ...]) -> Request:
        request = self.request._replace(inputs=inputs)
        for axis in dict.fromkeys(request.formula.leaves("index").values()):
            request = _with_array(request, Node("index", (), axis), block.indices(axis), INDEX_NAMES[axis])
        if not self.reductions:
            return request
        formula = request.formula
        results = zip(formula.results, request.options.out_dtype, strict=True)
        nodes, kept = (
            list(formula.nodes),
            [(number, dtype) for number, dtype in results if not formula.reduction(number)],
        )
        for node, dtype in (each for reduction in self.reductions for each in reduction.partials(block)):
            kept.append((len(nodes), dtype))
            nodes.append(node)
        numbers, out_dtype = zip(*kept, strict=True)
        formula = formula._replace(nodes=tuple(nodes), results=numbers, returns_tuple=True, pairs=(), is_pair=False)
        return request.with_options(formula=formula, out_dtype=out_dtype)

    def _with_states(self, block: Block, results: Any) -> Any:
        if not self.reductions:
            return results
        formula, rest = self.request.formula, iter(results)
        full = [next(rest) for result in formula.results if not formula.reduction(result)]
        return (*full, *(x.state(block, *islice(rest, len(x.partials(block)))) for x in self.reductions))

    def _run(self, request: Request) -> Any:
        device = device_here(self.request.options.device, request.inputs, request.names)
        inputs = (*map(_as_if_sent, request.inputs[:2]), *request.inputs[2:])
        return run(request._replace(options=request.options._replace(device=device), inputs=inputs), None)


def _with_array(request: Request, leaf: Node, array: Any, name: str) -> Request:
    """With one more epilogue operand, which takes the place of that leaf."""
    operand = Node("array", (), len(request.inputs) - 2)
    formula = request.formula._replace(nodes=tuple(operand if x == leaf else x for x in request.formula.nodes))
    request = request.with_options(formula=formula)
    return request._replace(inputs=(*request.inputs, array), names=(*request.names, name))


def _as_if_sent(block: Any) -> Any:
    """A view with gaps reaches another worker compacted. Strides sway the schedule, and so the order of summation."""
    has_gaps = isinstance(block, np.ndarray) and not block.flags.forc and 0 not in block.strides
    return np.ascontiguousarray(block) if has_gaps else block


@np.errstate(all="ignore")
def add(first: Any, second: Any, *others: Any) -> Any:
    """Adds partial sums in their order. None of them is changed, as its task may be run again."""
    return _add_to(first + second, others)


@np.errstate(all="ignore")
def _add_to(total: Any, addends: tuple[Any, ...]) -> Any:
    """By the blocks' own library, whose integers wrap as an accumulator does. An epilogue's would saturate."""
    for addend in addends:
        total += addend
    return total


def device_here(wanted: str | None, blocks: Sequence[Any], names: Sequence[str]) -> Device | str | None:
    """The `device` argument for a product of these blocks."""
    on_host = all(view_of(block, name).place is None for block, name in zip(blocks, names, strict=True))
    if on_host and (wanted or default_device()) in ("cpu", "cpu:0") and _shares_the_cores():
        return _one_core()
    return wanted


def _shares_the_cores() -> bool:
    """Whether this is one of several workers, whose threads Dask has already spread over the machine's cores.

    The threads of Dask's local scheduler are not: they take turns with the one pool, and each then has every core.
    """
    if LIMITS.requested or os.environ.get("TILEWRIGHT_THREADS", "").strip():
        return False
    if multiprocessing.parent_process() is not None:
        return True
    try:
        sys.modules["distributed"].get_worker()
    except (KeyError, ValueError):
        return False
    return True


@cache
def _one_core() -> Device:
    return CpuDevice(replace(host_target(), threads=1))
