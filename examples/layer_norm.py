"""A LayerNorm of each row. A block holds its row in registers, so the variance needs no second pass over memory."""

import math
from functools import cache

import numpy as np

import tilewright as tw


@cache
def layer_norm_kernel(width, dtype="f32", threads=256, epsilon=1e-5):
    """y = (x - mean) / sqrt(variance + epsilon) * weight + bias. One block for each row of `width` elements."""
    w = tw.KernelWriter("layer_norm", threads)
    vector = math.gcd(width, 8 if dtype in ("f16", "bf16") else 4)
    padded = math.ceil(width / (threads * vector)) * threads * vector

    def rows_of(array):
        return w.view(array, (w.block_count, width), edges=("none", "masked"), vector=vector)

    def load(name, row):
        return w.cast(rows_of(w.input(name, dtype)).load(row, 0, (1, padded), per="block"), "f32")

    x = load("x", w.block_id)
    centred = x - tw.sum(x) / width
    if padded > width:
        centred = tw.where(tw.column_index(x) < width, centred, 0)
    normalised = centred * tw.rsqrt(tw.sum(centred * centred) / width + epsilon)
    y = w.fma(normalised, load("weight", 0), load("bias", 0))
    rows_of(w.output("y", dtype)).store(w.block_id, 0, w.cast(y, dtype))
    return w.finish()


if __name__ == "__main__":
    random = np.random.default_rng(0)
    x, weight, bias = (random.standard_normal(shape, np.float32) for shape in [(5, 1000), 1000, 1000])
    y = np.empty_like(x)
    layer_norm_kernel(1000).run(len(x), "emulator:sm_90", x=x, weight=weight, bias=bias, y=y)
    expected = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias
    print("The greatest error is", abs(y - expected).max())
