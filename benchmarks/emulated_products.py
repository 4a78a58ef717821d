"""Times a 256³ product in the emulator, with the planner's own kernel, for each type and architecture.

python benchmarks/emulated_products.py
"""

import statistics
import sys
import time

import numpy as np

import tilewright as tw

ARCHITECTURES = ("sm_80", "sm_90", "gfx90a", "gfx942", "gfx1100", "gfx1200")
SIDE, RUNS = 256, 3
TYPES = {"f16": np.float16, "f32": np.float32, "i8": np.int8, "f64": np.float64}


def seconds(dtype, device):
    a, b = (4 * np.random.default_rng(0).standard_normal((2, SIDE, SIDE))).astype(dtype)
    start = time.perf_counter()
    result = tw.matmul(a, b, device=device)
    elapsed = time.perf_counter() - start
    if not (report := tw.check(result, a, b)):
        sys.exit(f"{device}: {report}")
    return elapsed


if __name__ == "__main__":
    print("| type |", *(f"`{arch}` |" for arch in ARCHITECTURES), "\n|---|" + "---|" * len(ARCHITECTURES))
    for name, dtype in TYPES.items():
        runs = ([seconds(dtype, f"emulator:{arch}") for _ in range(RUNS)] for arch in ARCHITECTURES)
        print(f"| {name} |", *(f"{statistics.median(each):.1f} |" for each in runs), flush=True)
