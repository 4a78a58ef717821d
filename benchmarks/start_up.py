"""The time from starting Python to a first f32 result, beside NumPy's.

Each run is a new process, and the two sides take turns. A first run of each warms the cache of kernels, and leaves the
bytecode that `pip install` would.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial

from tilewright.bench.timing import in_turns, median_ratio

SCRIPT = """
import numpy as np
import {library}

a, b = np.ones(({side}, {side}), np.float32), np.ones(({side}, {side}), np.float32)
print({library}.matmul(a, b)[0, 0], flush=True)
"""


def seconds_to_result(library: str, side: int, environment: dict[str, str]) -> float:
    command = [sys.executable, "-c", SCRIPT.format(library=library, side=side)]
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        assert process.stdout and float(process.stdout.readline()) == side
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--side", type=int, default=256, help="Of the square matrices.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        caches = {"TILEWRIGHT_CACHE": folder, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        timers = {
            x: partial(seconds_to_result, x, arguments.side, os.environ | caches) for x in ("numpy", "tilewright")
        }
        in_turns(timers, 1)
        times = in_turns(timers, arguments.rounds)
    for library, seconds in times.items():
        print(f"{library}: {statistics.median(seconds):.3f} s")
    print(f"Tilewright takes {median_ratio(times['tilewright'], times['numpy']):.2f} times as long.")


if __name__ == "__main__":
    main()
