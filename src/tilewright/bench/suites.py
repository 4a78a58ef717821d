"""The built-in shapes."""

import itertools
import random
import timeit
from collections.abc import Iterable

import numpy as np

from tilewright.bench.cases import Row, Shape
from tilewright.bench.groups import Groups

_MODEL_WEIGHTS = {
    "llama3_qkv": (6144, 4096),
    "llama3_attention_out": (4096, 4096),
    "llama3_gate_up": (28672, 4096),
    "llama3_down": (4096, 14336),
    "gpt2_qkv": (2304, 768),
    "gpt2_up": (3072, 768),
    "gpt2_down": (768, 3072),
    "gpt2_head": (50257, 768),
}
_LINEAR_WEIGHTS = {"small": (1536, 384), "medium": (3072, 768), "large": (4096, 4096)}
_STACK = 100_000
_BATCHES = {
    (3, 3, 3): 1_000_000,
    (8, 8, 8): 100_000,
    (16, 16, 16): 32_768,
    (24, 40, 17): 8192,
    (32, 32, 32): 4096,
    (64, 64, 64): 2048,
    (64, 1, 64): 8192,
    (512, 64, 512): 256,
}
_DRAWN_SHAPES, _DRAWN_MAX_SIZE, _DRAWN_MIN_SECONDS = 60, 4096, 50e-6
_SURELY_SLOW = 1 << 29
"""Multiply-adds that no CPU finishes in `_DRAWN_MIN_SECONDS`."""
_MODEL_WIDTHS = (
    *(384, 512, 768, 896, 1024, 1280, 1536, 2048, 2304, 2560, 3072, 3584),
    *(4096, 4864, 5120, 6144, 7168, 8192, 8960, 11008, 12288, 13824, 14336, 18944),
)
_MAX_TOKENS = 16384
_GPU_DRAWS = (("forward", "nt", 44, 1), ("input_gradient", "nn", 16, 256), ("weight_gradient", "tn", 16, 256))
"""A name, a layout, how many shapes, and the fewest tokens."""
_EXPERTS = ((128, 128, 1536, 2048), (128, 32768, 1536, 2048), (8, 8192, 14336, 4096))
_SMALL_EXPERTS = ((32, 32, 384, 512), (32, 2048, 384, 512), (8, 1024, 1792, 512))
"""How many groups, how many rows in all, and each weight's N and K."""


def _layers(weights: dict[str, tuple[int, int]], tokens: tuple[int, ...]) -> list[Row]:
    return [Row(name, Shape(m, n, k), layout_is_fixed=True) for name, (n, k) in weights.items() for m in tokens]


_LISTED = {
    "models": _layers(_MODEL_WEIGHTS, (1, 16, 128, 1024, 8192)),
    "awkward": [
        Row("odd", Shape(4095, 4097, 4093)),
        Row("vocabulary", Shape(4096, 50257, 768)),
        Row("thousand", Shape(1000, 1000, 1000)),
        Row("deep", Shape(256, 256, 65536)),
        Row("shallow", Shape(8192, 8192, 64)),
        Row("batched", Shape(128, 128, 64), batch=512),
    ],
    "linear": _layers(_LINEAR_WEIGHTS, (1, 16, 128, 512, 2048)),
    "stacks": [
        *(Row("stack", Shape(side, side, side), _STACK, ("nn",)) for side in (2, 3, 4, 8)),
        Row("dots", Shape(1, 1, 3), _STACK, ("nn",)),
    ],
    "batches": [Row("batch", Shape(*sizes), batch, ("nn",)) for sizes, batch in _BATCHES.items()],
    "tall": [
        Row("dot", Shape(1, 1, 1_000_000)),
        Row("points", Shape(1_000_000, 3, 3), layouts=("nn",)),
        Row("features", Shape(200_000, 16, 16), layouts=("nn",)),
        Row("gram", Shape(1024, 1024, 4000), layouts=("tn",), layout_is_fixed=True, is_gram=True),
        Row("gram", Shape(128, 128, 100_000), layouts=("tn",), layout_is_fixed=True, is_gram=True),
    ],
}
SUITES = (*_LISTED, "drawn", "grouped")


def suite(name: str, seed: int, for_gpu: bool = False, for_cuda: bool = False) -> list[Row]:
    if name == "grouped":
        rows = _grouped(_EXPERTS if for_cuda else _SMALL_EXPERTS, seed)
    elif name == "drawn":
        rows = _drawn_for_gpu(seed) if for_gpu else _drawn_for_cpu(seed)
    else:
        rows = _LISTED[name]
    return [row._replace(suite=name) for row in rows]


def _grouped(layers: Iterable[tuple[int, int, int, int]], seed: int) -> Iterable[Row]:
    """An expert layer's `x @ w.mT` and `dy.T @ x`. In other layouts, PyTorch asserts that groups are aligned."""
    for cut_k, (total, rows, n, k), is_skewed in itertools.product((False, True), layers, (False, True)):
        name = f"{'weight_gradient' if cut_k else 'forward'}_{'skewed' if is_skewed else 'even'}"
        shape, layout = (Shape(n, k, rows), "tn") if cut_k else (Shape(rows, n, k), "nt")
        yield Row(name, shape, layouts=(layout,), layout_is_fixed=True, groups=Groups(total, cut_k, is_skewed, seed))


def _drawn_for_gpu(seed: int) -> Iterable[Row]:
    """A linear layer's three products, with real models' widths and a log-uniform number of tokens."""
    rng = random.Random(seed)
    for name, layout, count, min_tokens in _GPU_DRAWS:
        for _ in range(count):
            tokens = round(min_tokens * (_MAX_TOKENS / min_tokens) ** rng.random())
            first, second = rng.choices(_MODEL_WIDTHS, k=2)
            shape = Shape(first, second, tokens) if layout == "tn" else Shape(tokens, first, second)
            yield Row(name, shape, layouts=(layout,), layout_is_fixed=True)


def _drawn_for_cpu(seed: int) -> Iterable[Row]:
    """Each size is log-uniform. Shapes so small that they would time only the call's overhead are passed over."""
    rng = random.Random(seed)
    shapes = (Shape(*(round(_DRAWN_MAX_SIZE ** rng.random()) for _ in "mnk")) for _ in itertools.count())
    kept = itertools.islice(filter(_takes_numpy_long, shapes), _DRAWN_SHAPES)
    return (Row("drawn", shape, layouts=("nn",)) for shape in kept)


def _takes_numpy_long(shape: Shape) -> bool:
    m, n, k = shape
    if m * n * k >= _SURELY_SLOW:
        return True
    a, b = np.ones((m, k), np.float32), np.ones((k, n), np.float32)
    return min(timeit.repeat(lambda: a @ b, number=1, repeat=3)) > _DRAWN_MIN_SECONDS
