"""Times two bundled networks from C, with and without their threads: python benchmarks/exported_threads.py [THREADS]

A ratio is the median of the paired calls'. With 1 for THREADS both sides are the same, which shows the noise.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tilewright as tw

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
import feed_forward

LAYERS = {"l1": (256, 784), "l2": (256, 256), "l3": (10, 256)}


def export_perceptron(folder: Path) -> None:
    plans = {}
    for name, (n, k) in LAYERS.items():
        x, w, bias = (np.empty(shape, np.float32) for shape in ((feed_forward.MAX_BATCH, k), (n, k), n))
        plans[name] = tw.plan(x, w.T, epilogue=lambda acc, bias: tw.relu(acc + bias), operands=(bias,))
    tw.export_bundle(folder, "cpu", plans, name="mlp", min_m=1, force=True)


def main() -> None:
    threads = sys.argv[1] if len(sys.argv) > 1 else str(tw.get_num_threads())
    compiler, source = shutil.which("cc") or "gcc", Path(__file__).resolve().with_suffix(".c")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        feed_forward.export(folder, "cpu", *feed_forward.random_parameters())
        export_perceptron(folder)
        subprocess.run([compiler, "-O2", "-pthread", "-I.", source, "ffn.o", "mlp.o", "-lm"], cwd=folder, check=True)
        subprocess.run([folder / "a.out", threads], cwd=folder, check=True)


if __name__ == "__main__":
    main()
