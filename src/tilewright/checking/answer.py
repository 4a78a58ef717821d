"""tw.reference: the exact answer, computed in blocks of bounded size."""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.api.arrays.lookup import KINDS, leading, view_of
from tilewright.api.arrays.strided import Strided
from tilewright.api.call import Call
from tilewright.api.request import make_request
from tilewright.api.rules import require_scalars_fit
from tilewright.checking.blocks import Block, Blocks, comparing_threads
from tilewright.checking.lines import Lines, Summaries, lines_of
from tilewright.compiler.ir.types import F64, as_dtype
from tilewright.gemm.epilogue.bounds import Bounded, Evaluator
from tilewright.gemm.epilogue.summaries import Ranking
from tilewright.gemm.operand import Role
from tilewright.runtimes.machine import require_host_memory


def stage(a: Any, b: Any, same: dict[str, Any]) -> Call:
    """Checks the arguments as `tw.matmul` would. `out` is allowed, and left alone."""
    call = Call(make_request(a, b, **{name: value for name, value in same.items() if name != "out"}), None)
    require_scalars_fit(call.resolved.epilogue, call.request.scalars)
    return call


def reference(a: Any, b: Any, **same: Any) -> Any:
    """What `tw.matmul(a, b, **same)` should give, in f64, or in int64 where all is integer.

    It is not rounded to `out_dtype`. On the host NumPy computes it; on a CUDA GPU the sums come from a
    deliberately simple kernel. With `up=` and `activation=`, it is the answer for `tw.gated_matmul`;
    with `offsets=`, for `tw.grouped_matmul`.
    """
    call = stage(a, b, same)
    resolved, epilogue, blocks = call.resolved, call.resolved.epilogue, Blocks(call, with_slack=False)
    dtypes = [F64 if epilogue.dtypes[each].is_float else epilogue.dtypes[each] for each in epilogue.formula.results]
    arrays = list(zip(resolved.shapes, dtypes, strict=True))
    require_host_memory(sum(prod(shape) * dtype.size for shape, dtype in arrays), "the reference")
    answers = [np.zeros(shape, dtype.numpy) for shape, dtype in arrays]  # Rows that are in no group stay so.
    evaluator = Evaluator(epilogue, call.request.scalars, with_bounds=False)
    whole = {
        number: blocks.as_stack(Role.OUTPUT, Strided.from_numpy(answers[number], "")).to_host()
        for number, axes in enumerate(resolved.reduced_axes)
        if axes is None
    }
    for block in blocks.walk(tuple(map(range, blocks.shape))) if whole else ():
        results = _evaluated(evaluator, blocks, block)
        for number, answer in whole.items():
            answer[block.place] = results[number].value
    for lines in lines_of(resolved, blocks):
        _reduce(evaluator, blocks, lines, answers)

    like = call.request.inputs[leading(call.request.inputs)]
    return epilogue.formula.returned(tuple(beside(like, answer) for answer in answers))


def beside(like: Any, values: NDArray[Any]) -> Any:
    """A copy of a dense array, of the same kind as `like` and on its device."""
    kind, home = KINDS[type(like)], view_of(like, "like")
    array, address = kind.allocator(values.shape, as_dtype(values.dtype, "values"), home.place)()
    if values.size:
        home.device.upload(address, values, kind.stream_reader(home.place)())
    return kind.present(array, like)


@np.errstate(all="ignore")
def _evaluated(evaluator: Evaluator, blocks: Blocks, block: Block) -> list[Bounded]:
    return evaluator.results(list(map(Bounded.exactly, block.sums)), block.arrays, blocks.indices(block))


@np.errstate(all="ignore")
def _reduce(evaluator: Evaluator, blocks: Blocks, lines: Lines, answers: list[NDArray[Any]]) -> None:
    """Fills in the answers that reduce these lines."""

    @np.errstate(all="ignore")
    def of_piece(piece: Block) -> Summaries:
        elements = _evaluated(evaluator, blocks, piece)
        return {number: lines.summary(number, piece, elements[number]) for number in lines.reductions}

    with comparing_threads() as threads:
        for band in lines.bands(tuple(map(range, blocks.shape))):
            for group, summaries in lines.summaries(band, of_piece, threads).items():
                for number, summary in summaries.items():
                    reduced = summary.answer(lines.length, evaluator)
                    if isinstance(summary, Ranking) and lines.reductions[number].is_index:
                        reduced = Bounded.exactly(summary.indices)
                    own = lines.by_line(number, answers[number])[lines.place(group)]
                    result = evaluator.finished(evaluator.epilogue.formula.results[number], reduced)
                    own[...] = result.value.reshape(own.shape)
