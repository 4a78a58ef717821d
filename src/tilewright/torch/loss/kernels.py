"""The loss and its gradients, on tensors that have memory. `x` is [T, H], `weight` is [V, H] and `target` is [T].

The logits exist for one chunk of tokens at a time. Gradients are given in the accumulators' type, as their scale is
not known yet.
"""

from collections.abc import Iterator, Sequence
from math import inf, nan
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tilewright.compiler.sizes import ceil_div, round_up
from tilewright.torch.loss.products import LogitsGradient, Terms, add, elementwise, product, times
from tilewright.torch.rules import accumulator_dtype

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Those of `x`, the weight and the bias."""
_LINE_BYTES, _TILE_ROWS = 128, 128


class ChunkLimits(NamedTuple):
    rows: int
    """Each chunk reads and writes the weight's whole gradient. With so many rows, that costs little."""
    least_bytes: int
    """Below this, memory matters less than launches do."""
    most_bytes: int = 1 << 30


CHUNK_LIMITS = {"cuda": ChunkLimits(4096, 64 << 20), "cpu": ChunkLimits(512, 4 << 20)}


def chunk_rows(tokens: int, row_bytes: int, limits: ChunkLimits) -> int:
    """The chunks are of one size, in whole tiles, but for the last."""
    rows = max(
        min(limits.rows, ceil_div(tokens, 2), limits.most_bytes // row_bytes), limits.least_bytes // row_bytes, 1
    )
    even = ceil_div(tokens, ceil_div(tokens, rows))
    return min(round_up(even, _TILE_ROWS), rows, tokens)


def headroom(dtype: Any) -> float:
    """What `forward` multiplies its gradients by. In f16, a probability of 1 / V would otherwise be subnormal."""
    return 2.0**15 if dtype is torch.float16 else 1.0


def empty_gradients(x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Gradients:
    shapes = x.shape, weight.shape, weight.shape[:1]
    grad_x, grad_weight, grad_bias = (
        x.new_empty(shape, dtype=accumulator_dtype(x.dtype)) if is_wanted else None
        for shape, is_wanted in zip(shapes, wanted, strict=True)
    )
    return grad_x, grad_weight, grad_bias


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int, wanted: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Each token's loss and log-sum-exp; and the `wanted` gradients of the losses' sum, times the `headroom`."""
    classes, is_ignored = len(weight), target == ignore_index
    is_class = (target >= 0) & (target < classes)
    if target.is_cpu and len(strays := target[~(is_class | is_ignored)]):
        raise IndexError(f"target has {strays[0]}, which is neither a class below {classes:,} nor ignore_index")
    # An ignored target's logit is made infinite, which leaves no gradient. A stray one's is made NaN.
    offsets = torch.where(is_ignored, inf, torch.where(is_class, 0.0, nan)).to(accumulator_dtype(x.dtype))
    chosen, others = torch.empty_like(offsets), torch.empty_like(offsets)
    columns, gradients = _columns(target), empty_gradients(x, weight, wanted)

    def finish(rows: slice) -> tuple[Tensor, Tensor]:
        logit = chosen[rows] + offsets[rows]
        return -logsigmoid(logit - others[rows]), torch.logaddexp(logit, others[rows])

    if any(wanted):
        scale = offsets.new_full((), headroom(x.dtype))
        for rows, padded in _chunks(x, classes, gradients):
            logits = padded[:, :classes]
            product(x[rows], weight.T, Terms(x.dtype), columns[rows], bias, out=(logits, chosen[rows], others[rows]))
            # With its padding, which nothing else reads, every row is whole vectors.
            elementwise(LogitsGradient(True), columns[rows], *_softmax_terms(*finish(rows)), scale, padded, out=padded)
            _add_gradients(logits, x, weight, rows, gradients)
    else:
        product(x, weight.T, Terms(), columns, bias, out=(chosen, others))
    losses, normalisers = finish(slice(None))
    return losses.masked_fill_(is_ignored, 0), normalisers, *gradients


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    losses: Tensor,
    normalisers: Tensor,
    grad_losses: Tensor,
    wanted: Sequence[bool],
) -> Gradients:
    """For losses that each have their own gradient, which `forward` cannot know. It computes the logits again."""
    classes, gradients = len(weight), empty_gradients(x, weight, wanted)
    operands = _columns(target), *_softmax_terms(losses, normalisers), grad_losses.contiguous()[:, None]
    for rows, padded in _chunks(x, classes, gradients):
        grad_logits = padded[:, :classes]
        product(x[rows], weight.T, LogitsGradient(False), *[each[rows] for each in operands], bias, out=grad_logits)
        _add_gradients(grad_logits, x, weight, rows, gradients)
    return gradients


def scaled(gradient: Tensor, scale: Tensor, dtype: Any) -> Tensor:
    """`(gradient * scale).to(dtype)`, in one pass."""
    result = gradient.new_empty(gradient.shape, dtype=dtype)
    elementwise(times, torch.atleast_2d(gradient), scale, out=torch.atleast_2d(result))
    return result


def _columns(target: Tensor) -> Tensor:
    """The kernels only compare these with each column's index, so no value of them can cause a stray read."""
    return target.int().contiguous()[:, None]


def _softmax_terms(losses: Tensor, normalisers: Tensor) -> tuple[Tensor, Tensor]:
    """As columns: what to subtract from each row's logits, and its target's probability less one."""
    return normalisers[:, None], torch.expm1(-losses)[:, None]


def _chunks(x: Tensor, classes: int, gradients: Gradients) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's tokens, and room for their logits, in rows that are padded to whole cache lines."""
    if not (tokens := len(x)):
        for each in gradients:
            if each is not None:
                each.zero_()
        return
    pitch = round_up(classes, _LINE_BYTES // x.itemsize)
    rows = chunk_rows(tokens, pitch * x.itemsize, CHUNK_LIMITS[x.device.type])
    buffer = x.new_empty(rows, pitch)
    for start in range(0, tokens, rows):
        yield slice(start, start + rows), buffer[: tokens - start]


def _add_gradients(grad_logits: Tensor, x: Tensor, weight: Tensor, rows: slice, gradients: Gradients) -> None:
    def accumulate(a: Tensor, b: Tensor, total: Tensor) -> None:
        product(a, b, *((add, total) if rows.start else ()), out=total)

    grad_x, grad_weight, grad_bias = gradients
    if grad_x is not None:
        product(grad_logits, weight, out=grad_x[rows])
    if grad_weight is not None:
        accumulate(grad_logits.T, x[rows], grad_weight)
    if grad_bias is not None:
        accumulate(x.new_ones(1, len(grad_logits)), grad_logits, grad_bias[None])
