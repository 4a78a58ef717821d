"""Clusters points by Lloyd's k-means, without storing the distances from the points to the centres.

python examples/kmeans.py [--points N] [--clusters N] [--features N] [--steps N] [--device NAME]

The points are random blobs. It exits with 1 if a sample of its labels disagrees with NumPy's.
"""

import argparse
import sys
import time

import numpy as np

import tilewright as tw


def nearest(dots, norms):
    """|x - c|² is |x|² - 2 x·c + |c|², and the first term is the same for every centre."""
    distances = norms - 2 * dots
    return tw.argmin(distances, axis=-1), tw.min(distances, axis=-1)


def assign(points, centres):
    """Each point's nearest centre, and its squared distance less the point's own squared norm."""
    found = tw.matmul(points, centres.T, epilogue=nearest, operands=((centres**2).sum(1),))
    return [each.numpy() for each in found]


def means(x, labels, centres):
    """A centre that has no points stays where it is."""
    counts = np.bincount(labels, minlength=len(centres))[:, None]
    sums = np.stack([np.bincount(labels, feature, len(centres)) for feature in x.T], 1)
    return np.where(counts, sums / np.maximum(counts, 1), centres).astype(np.float32)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=100_000)
    parser.add_argument("--clusters", type=int, default=256)
    parser.add_argument("--features", type=int, default=128)
    parser.add_argument("--steps", type=int, default=20, help="the most that it takes")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args(arguments)
    if not 1 <= options.clusters <= options.points:
        parser.error("--clusters must be from 1 to --points")

    random = np.random.default_rng(0)
    blobs = random.standard_normal((options.clusters, options.features), np.float32)
    x = random.standard_normal((options.points, options.features), np.float32)
    x += blobs[random.integers(options.clusters, size=options.points)]
    points, squares = tw.to_device(x, options.device), (x**2).sum(1)

    centres = x[random.choice(options.points, options.clusters, replace=False)]
    labels, _ = assign(points, centres)
    for step in range(1, options.steps + 1):
        centres, before = means(x, labels, centres), labels
        start = time.perf_counter()
        labels, distances = assign(points, centres)
        seconds, moved = time.perf_counter() - start, (labels != before).sum()
        error = (squares + distances).mean()
        print(f"step {step}: mean squared distance {error:.3f}, {moved:,} moved, assigned in {seconds * 1e3:.1f} ms")
        if not moved:
            break

    # Distances are compared, since two centres may be equally near but for rounding.
    sample = np.array([((centres - point) ** 2).sum(1) for point in x[:200]])
    agrees = np.allclose(sample[np.arange(len(sample)), labels[:200]], sample.min(1), rtol=1e-4, atol=1e-4)
    print(f"The first {len(sample)} labels {'agree' if agrees else 'DISAGREE'} with NumPy's.")
    print(f"The distances would have taken {options.points * options.clusters * 4 / 1e6:,.1f} MB.")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
