"""tilewright.dask.matmul."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from tilewright.api.arrays.strided import Strided
from tilewright.api.request import make_request
from tilewright.api.rules import Resolved, resolve
from tilewright.compiler.ir.types import F32, I32, as_dtype
from tilewright.dask.blocks import BlockProduct
from tilewright.dask.chunks import QUERY_PLANNING, as_array, choose_chunks, label
from tilewright.dask.graph import Key, merging_tasks, tasks
from tilewright.dask.reductions import BlockReduction
from tilewright.runtimes.base import Device
from tilewright.runtimes.registry import parse_name


def matmul(
    a: Any,
    b: Any,
    *,
    c: Any = None,
    alpha: float = 1,
    beta: float = 1,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    out: None = None,
    out_dtype: Any = None,
    acc_dtype: Any = None,
    precision: str = "full",
    device: Any = None,
    schedule: Any = None,
) -> Any:
    """`tw.matmul` as a lazy Dask array, or a tuple of them if the epilogue returns one.

    Any of the arrays may be Dask's, with any chunks. The epilogue is traced now, and applied once to each finished
    sum. Its reductions and indices are those of the whole product. `device` is a name, which each worker resolves on
    its own machine. There is no `out`.
    """
    if out is not None:
        raise TypeError("out: a Dask array is computed later, and cannot be written; pass the result to da.store")
    request = make_request(
        a,
        b,
        c=c,
        alpha=alpha,
        beta=beta,
        epilogue=epilogue,
        operands=operands,
        out_dtype=out_dtype,
        acc_dtype=acc_dtype,
        precision=precision,
        schedule=schedule,
    )
    inputs = [as_array(x, name) for x, name in zip(request.inputs, request.names, strict=True)]
    resolved = resolve(request, [_described(x, name) for x, name in zip(inputs, request.names, strict=True)], None)
    if device is not None:
        device = device.name if isinstance(device, Device) else str(device)
        parse_name(device, "device")  # It opens nothing: the client need not have the workers' devices.
    options = request.options._replace(out_dtype=resolved.dtypes, acc_dtype=resolved.acc, device=device)
    reductions = _reductions(resolved, device)
    product = BlockProduct(request._replace(options=options, inputs=()), tuple(dict.fromkeys(filter(None, reductions))))

    arrays, axes = label(inputs)
    chunks = choose_chunks(arrays, dict(zip(axes, resolved.shape, strict=True)), resolved.k, resolved.acc)
    read = {2 + number for number in request.formula.leaves("array").values()}
    if resolved.k:
        read |= {0, 1}
    arrays = [each.cut(chunks, is_read=number in read) for number, each in enumerate(arrays)]

    name = f"tilewright-matmul-{tokenize(product, [each.array for each in arrays], axes)}"
    layer = tasks(name, product, arrays, axes, chunks)
    meta = da.utils.meta_from_array(arrays[0].array, len(axes), resolved.dtypes[0].numpy)
    blocks = _collection(name, layer, [each.array for each in arrays], tuple(chunks[axis] for axis in axes), meta)
    if not (request.formula.returns_tuple or product.reductions):
        return blocks
    return request.formula.returned(tuple(_results(blocks, product, reductions)))


def _reductions(resolved: Resolved, device: str | None) -> list[BlockReduction | None]:
    """For each result."""
    epilogue = resolved.epilogue.retyped(F32, I32) if str(device).startswith("webgpu") else resolved.epilogue
    return [
        None if axes is None else BlockReduction.of(epilogue, result, axes, resolved.shape)
        for result, axes in zip(epilogue.formula.results, resolved.reduced_axes, strict=True)
    ]


def _results(blocks: Any, product: BlockProduct, reductions: list[BlockReduction | None]) -> Iterator[Any]:
    """From an array whose blocks are tuples."""
    formula, dtypes, items = product.request.formula, product.request.options.out_dtype, itertools.count()
    merged = {x: _merged(blocks, x, item) for item, x in enumerate(product.reductions, reductions.count(None))}
    for result, dtype, reduction in zip(formula.results, dtypes, reductions, strict=True):
        source = merged[reduction] if reduction else blocks
        meta = da.utils.meta_from_array(blocks, source.ndim, dtype.numpy)
        if reduction:
            is_index = formula.nodes[formula.uncast(result)].is_index
            yield source.map_blocks(partial(reduction.result, is_index, dtype, meta), meta=meta)
        else:
            yield source.map_blocks(operator.itemgetter(next(items)), meta=meta)


def _merged(blocks: Any, reduction: BlockReduction, item: int) -> Any:
    """An array with the chunks of the reduction's result, whose blocks are its finished states."""
    blocks = blocks.optimize() if QUERY_PLANNING else blocks
    name = f"tilewright-reduce-{tokenize(blocks.name, item)}"
    chunks = reduction.reduced(blocks.chunks, (reduction.along.k or 1,))
    meta = da.utils.meta_from_array(blocks, len(chunks))
    return _collection(name, merging_tasks(name, reduction, blocks, item), [blocks], chunks, meta)


def _collection(
    name: str, layer: dict[Key, Any], inputs: list[Any], chunks: tuple[tuple[int, ...], ...], meta: Any
) -> Any:
    graph = HighLevelGraph.from_collections(name, layer, dependencies=inputs)
    if not QUERY_PLANNING:
        return da.Array(graph, name, chunks, meta=meta)
    from dask.array._array_expr._collection import from_graph

    keys = list(itertools.product([name], *(range(len(sizes)) for sizes in chunks)))
    return from_graph(dict(graph), meta, chunks, keys, "tilewright-matmul")


def _described(array: Any, name: str) -> Strided:
    """Its shape and type, which are all that the rules read."""
    return Strided(None, 0, tuple(map(int, array.shape)), (0,) * array.ndim, as_dtype(array.dtype, name), None)
