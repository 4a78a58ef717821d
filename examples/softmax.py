"""A softmax of each row. A block holds its row in registers, so memory is read once and written once."""

import math
from functools import cache

import numpy as np

import tilewright as tw


@cache
def softmax_kernel(width, dtype="f32", threads=256):
    """One block for each row of `width` elements."""
    w = tw.KernelWriter("softmax", threads)
    vector = math.gcd(width, 8 if dtype in ("f16", "bf16") else 4)
    padded = math.ceil(width / (threads * vector)) * threads * vector
    x = w.view(w.input("x", dtype), (w.block_count, width), edges=("none", "masked"), vector=vector)
    y = w.view(w.output("y", dtype), (w.block_count, width), edges=("none", "masked"), vector=vector)

    row = w.cast(x.load(w.block_id, 0, (1, padded), per="block"), "f32")
    if padded > width:
        row = tw.where(tw.column_index(row) < width, row, -math.inf)
    powers = tw.exp(row - tw.max(row))
    y.store(w.block_id, 0, w.cast(powers * (1 / tw.sum(powers)), dtype))
    return w.finish()


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((5, 1000), np.float32)
    y = np.empty_like(x)
    softmax_kernel(1000).run(len(x), "emulator:sm_90", x=x, y=y)
    print("The greatest error is", abs(y - np.exp(x - tw.logsumexp(x, -1, keepdims=True))).max())
