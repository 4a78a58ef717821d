"""Times reductions that are fused into the product, beside what users would otherwise run.

python benchmarks/reductions.py cuda [--scale N]     in bf16, against PyTorch; both sides are replayed from CUDA graphs
python benchmarks/reductions.py cpu [--scale N]      in f32, against scikit-learn

Each result is first compared with the peer's. `--scale` multiplies each product's longest side. Above 1, only the
memory is measured, as the peers would need the whole matrix.
"""

import argparse
import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import tilewright as tw
from tilewright.bench.timing import in_turns, median_ratio

SAMPLED_ROWS = 256
IDLE_SECONDS = 0.2
"""Both sides' threads spin for a while after their last product."""


class Work(NamedTuple):
    title: str
    ours: Callable
    peers: dict[str, Callable]
    require_right: Callable


def require_close(found, wanted, tolerance):
    assert found.shape == wanted.shape and abs(found - wanted).max() <= tolerance * abs(wanted).max()


def cuda_work(scale):
    import torch

    def operands(m, n, k):
        """And some rows of A, with their products in f64."""
        x, w = (torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in (m, n))
        rows = torch.linspace(0, m - 1, SAMPLED_ROWS // scale, device="cuda").long()
        return x.mul_(k**-0.5), w, rows, torch.cat([x[rows].double() @ part.double().T for part in w.split(1 << 20)], 1)

    def argmax():
        x, centres, rows, exact = operands(1_000_000 * scale, 4096, 128)
        return Work(
            f"argmax over rows, {len(x):,}×4096×128",
            lambda: tw.matmul(x, centres.T, epilogue=lambda acc: tw.argmax(acc, -1)),
            {"(x @ c.T).argmax(1)": lambda: (x @ centres.T).argmax(1)},
            lambda found: require_close(exact.gather(1, found[rows, None])[:, 0], exact.amax(1), 1e-5),
        )

    def top_10():
        queries, keys, rows, exact = operands(1024, 1_000_000 * scale, 384)
        return Work(
            f"top 10, 1024×{len(keys):,}×384",
            lambda: tw.matmul(queries, keys.T, epilogue=lambda acc: tw.topk(acc, 10)),
            {"torch.topk": lambda: torch.topk(queries @ keys.T, 10)},
            lambda found: require_close(exact.gather(1, found[1][rows]), exact.topk(10).values, 1e-5),
        )

    def loss():
        x, head, rows, exact = operands(8192, 128256 * scale, 2048)
        target = torch.randint(len(head), (len(x), 1), device="cuda")

        def terms(acc, target):
            return tw.logsumexp(acc, -1), tw.sum(tw.where(tw.column_index(acc) == target, acc, 0), -1)

        wanted = torch.stack([exact.logsumexp(1), exact.gather(1, target[rows])[:, 0]])
        return Work(
            f"log-sum-exp and the target's logit, 8192×{len(head):,}×2048",
            lambda: tw.matmul(x, head.T, epilogue=terms, operands=(target,), out_dtype="f32"),
            {"cuBLAS's bare product": lambda: x @ head.T},
            lambda found: require_close(torch.stack(found)[:, rows], wanted, 1e-5),
        )

    def squares():
        x, w, rows, exact = operands(8192 * scale, 4096, 4096)

        def require_right(found):
            require_close(found[0][rows], exact, 2**-8)
            require_close(found[1][rows], exact.square().sum(1), 1e-4)

        return Work(
            f"a full result and its row sums of squares, {len(x):,}×4096×4096",
            lambda: tw.matmul(x, w.T, epilogue=lambda acc: (acc, tw.cast(tw.sum(acc * acc, -1), "f32"))),
            {"our bare product": lambda: tw.matmul(x, w.T)},
            require_right,
        )

    return argmax, top_10, loss, squares


def cpu_work(scale):
    from sklearn.cluster import KMeans
    from sklearn.metrics import pairwise_distances_argmin
    from sklearn.neighbors import NearestNeighbors

    rng = np.random.default_rng(0)
    points, few = rng.standard_normal((100_000 * scale, 128), np.float32), rng.standard_normal((256, 128), np.float32)

    def norms(x):
        return np.einsum("ij,ij->i", x, x)

    def require_nearest(x, y, indices):
        distances = norms(y) - 2 * x[:32].astype(np.float64) @ y.T
        require_close(np.take_along_axis(distances, indices[:32], 1), np.sort(distances)[:, : indices.shape[1]], 1e-5)

    def neighbours():
        """Both sides work out the points' norms in each call."""
        index = NearestNeighbors(n_neighbors=10, algorithm="brute").fit(points)

        def nearest(acc, norms):
            return tw.topk(norms - 2 * acc, 10, largest=False)

        return Work(
            f"10 neighbours of 256 queries in {len(points):,}×128",
            lambda: tw.matmul(few, points.T, epilogue=nearest, operands=(norms(points),)),
            {"NearestNeighbors": lambda: index.kneighbors(few)},
            lambda found: require_nearest(few, points, found[1]),
        )

    def assignment():
        model = KMeans(len(few), init=few, max_iter=1).fit(few)
        centres = model.cluster_centers_

        def nearest(acc, norms):
            return tw.argmin(norms - 2 * acc, -1)

        return Work(
            f"k-means assignment, {len(points):,}×256×128",
            lambda: tw.matmul(points, centres.T, epilogue=nearest, operands=(norms(centres),)),
            {
                "KMeans.predict": lambda: model.predict(points),
                "pairwise_distances_argmin": lambda: pairwise_distances_argmin(points, centres),
            },
            lambda found: require_nearest(points, centres, found[:, None]),
        )

    return neighbours, assignment


def extra_bytes(run, device):
    """The most that a call holds beyond its results. The workspace comes from the results' own allocator."""
    if device == "cpu":
        tracemalloc.start()
        _results, (kept, peak) = run(), tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - kept
    import torch

    torch.cuda.reset_peak_memory_stats()
    _results = run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def timer(run, device):
    if device == "cuda":
        from pytorch_models import timer

        run()
        return timer(run)

    def take_turn():
        time.sleep(IDLE_SECONDS)
        return statistics.median(timeit.repeat(run, number=1, repeat=3))

    return take_turn


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cuda", "cpu"])
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    print("| work | extra memory | time | peer | its time | ratio |\n" + "|---" * 6 + "|")
    for make in (cuda_work if options.device == "cuda" else cpu_work)(options.scale):
        work = make()
        work.require_right(work.ours())
        start = f"| {work.title} | {extra_bytes(work.ours, options.device) / 2**20:.1f} MiB |"
        if options.scale > 1:
            print(start, flush=True)
            continue
        sides = {"ours": work.ours, **work.peers}
        times = in_turns({name: timer(run, options.device) for name, run in sides.items()}, options.rounds)
        for name in work.peers:
            own, its = (f"{statistics.median(times[side]) * 1e3:.3f} ms" for side in ("ours", name))
            print(f"{start} {own} | {name} | {its} | {median_ratio(times[name], times['ours']):.3f}× |", flush=True)


if __name__ == "__main__":
    main()
