"""Times a small exported network from C, with and without its threads: python benchmarks/exported_threads.py"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw

LAYERS = {"l1": (256, 784), "l2": (256, 256), "l3": (10, 256)}
MAX_BATCH = 256
RESTS = {"Back to back": 0, "After 2.5 ms of rest, when the threads are asleep": 2500}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-pthread", str(Path(__file__).with_suffix(".c")), "-o", f"{folder}/main"]
        for name, (n, k) in LAYERS.items():
            x, w, bias = (np.empty(shape, np.float32) for shape in ((MAX_BATCH, k), (n, k), n))
            plan = tw.plan(x, w.T, epilogue=lambda acc, bias: tw.relu(acc + bias), operands=(bias,))
            plan.export(f"{folder}/{name}", name=name, min_m=1)
            command += [f"-I{folder}/{name}", f"{folder}/{name}/{name}.o"]
        subprocess.run([*command, "-lm"], check=True)
        for title, microseconds in RESTS.items():
            print(title, flush=True)
            subprocess.run([f"{folder}/main", str(tw.get_num_threads()), str(microseconds)], check=True)


if __name__ == "__main__":
    main()
