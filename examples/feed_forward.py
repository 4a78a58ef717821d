"""Exports a transformer's feed-forward block, with 4-bit weights, for any batch up to 256.

    python examples/feed_forward.py out

`out/cpu` is then for C and `out/wgsl` for a browser, and each holds a program from the folder beside this file.
"""

import shutil
import sys
from pathlib import Path

import numpy as np
from layer_norm import layer_norm_kernel

import tilewright as tw

WIDTH, HIDDEN, MAX_BATCH = 256, 1024, 256
PROGRAMS = {"cpu": ["block.h", "main.c"], "wgsl": ["block.js", "demo.html"]}


def random_parameters():
    """In place of a checkpoint's."""
    random = np.random.default_rng(0)
    sizes = {"gain": WIDTH, "shift": WIDTH, "up_bias": HIDDEN, "down_bias": WIDTH}
    vectors = {name: random.standard_normal(size, np.float32) for name, size in sizes.items()}
    up = random.standard_normal((HIDDEN, WIDTH), np.float32) / WIDTH**0.5
    down = random.standard_normal((WIDTH, HIDDEN), np.float32) / HIDDEN**0.5
    return vectors, tw.quantize(up, "int4"), tw.quantize(down, "int4")


def in_numpy(x, vectors, up, down):
    """What the block computes."""
    x = x.astype(np.float64)
    normalised = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    hidden = (normalised * vectors["gain"] + vectors["shift"]) @ up.dequantize().T + vectors["up_bias"]
    return x + (hidden / (1 + np.exp(-hidden))) @ down.dequantize().T + vectors["down_bias"]


def export(folder, target, vectors, up, down):
    # A plan never reads these. They give it shapes and types.
    x, hidden = np.empty((MAX_BATCH, WIDTH), np.float32), np.empty((MAX_BATCH, HIDDEN), np.float32)
    entries = {
        "norm": layer_norm_kernel(WIDTH, threads=64),
        "up": tw.plan(x, up.T, epilogue=lambda acc, bias: tw.silu(acc + bias), operands=(vectors["up_bias"],)),
        "down": tw.plan(
            hidden, down.T, epilogue=lambda acc, bias, skip: acc + bias + skip, operands=(vectors["down_bias"], x)
        ),
    }
    tw.export_bundle(folder, target, entries, name="ffn", min_m=1, force=True)

    # The bundle has written the 4-bit weights. The rest is the application's.
    for name, vector in vectors.items():
        vector.tofile(folder / f"{name}.bin")
    for program in PROGRAMS[target]:
        shutil.copy(Path(__file__).with_suffix("") / program, folder)
    sample = np.random.default_rng(1).standard_normal((MAX_BATCH, WIDTH), np.float32)
    sample.tofile(folder / "x.bin")
    in_numpy(sample, vectors, up, down).astype(np.float32).tofile(folder / "y.bin")


def main(folder):
    parameters = random_parameters()
    for target in PROGRAMS:
        export(Path(folder, target), target, *parameters)
    print(f"From C:       cd {folder}/cpu && cc -O2 -pthread main.c ffn.o -lm && ./a.out 1 7 256")
    print(f"In a browser: serve {folder}/wgsl from localhost, and open demo.html?batches=1,7,256")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "out")
