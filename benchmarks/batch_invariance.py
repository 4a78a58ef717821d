"""Llama-3-8B's layers with batch_invariant=True: whether a row keeps its bits, and the speed beside a free peer.

python benchmarks/batch_invariance.py [--device cpu --dtype f32 --max-m 512] [--format int4] [--free]
"""

import argparse
import random
from statistics import geometric_mean

import torch

import tilewright as tw
from tilewright.api.arrays.torch_kind import torch_dtype
from tilewright.bench.benchmark import Benchmark, harnesses_for
from tilewright.bench.cases import Case, Shape
from tilewright.bench.formats import WeightFormat
from tilewright.bench.timing import Timeline
from tilewright.compiler.ir.types import as_dtype
from tilewright.runtimes.registry import get_device

WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
MS = (1, 2, 4, 8, 16, 32, 48, 64, 128, 200, 256, 512, 700, 1024, 2048, 3000, 4096, 8192)


def changed_sizes(n: int, k: int, ms: list[int], options: argparse.Namespace) -> int:
    """At how many of these Ms some rows, taken from a random place, differ from those of the largest product."""
    where = {"device": options.device, "dtype": torch_dtype(as_dtype(options.dtype, "dtype"))}
    x, weight, same = torch.randn(options.max_m, k, **where), torch.randn(n, k, **where), not options.free
    weight = (tw.quantize(weight, options.format) if options.format else weight).T
    tw.prepare(x, weight, max_m=options.max_m, batch_invariant=same)
    whole, generator = tw.matmul(x, weight, batch_invariant=same), random.Random(1)
    places = (slice(first := generator.randint(0, options.max_m - m), first + m) for m in ms)
    return sum(not torch.equal(tw.matmul(x[rows], weight, batch_invariant=same), whole[rows]) for rows in places)


def main(options: argparse.Namespace) -> None:
    device, dtype, generator = get_device(options.device), as_dtype(options.dtype, "dtype"), random.Random(0)
    checked = sorted({round(options.max_m ** generator.random()) for _ in range(options.draws)})
    changed = sum(changed_sizes(n, k, checked, options) for n, k in WEIGHTS)
    print(f"Bits changed in {changed} of {len(WEIGHTS) * len(checked)} products, at {len(checked)} values of M.")

    benchmark = Benchmark(harnesses_for(device), 4, options.turn, False, Timeline(device), not device.is_host)
    same = {"format": options.format and WeightFormat(options.format), "batch_invariant": not options.free}
    ms, ratios = [m for m in options.ms if m <= options.max_m], []
    print(f"{'M':12}" + "".join(f"{m:6}" for m in ms))
    for n, k in WEIGHTS:
        results = [benchmark.run(Case(Shape(m, n, k), (dtype,), "nt", **same)) for m in ms]
        assert all(each.report for each in results), results
        ratios += [min(peer.ratio for peer in each.peers) for each in results]
        print(f"{f'{n}×{k}':12}" + "".join(f"{each:6.2f}" for each in ratios[-len(ms) :]))
    print(f"Speed over the fastest peer: geometric mean {geometric_mean(ratios):.3f}×, lowest {min(ratios):.3f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bf16")
    parser.add_argument("--format")
    parser.add_argument("--max-m", type=int, default=8192)
    parser.add_argument("--ms", type=int, nargs="*", default=MS, help="Those that are timed.")
    parser.add_argument("--draws", type=int, default=1000, help="Of the Ms whose bits are compared.")
    parser.add_argument("--turn", type=float, default=0.01, help="The seconds in each of a side's four turns.")
    parser.add_argument("--free", action="store_true", help="Without batch_invariant, for comparison.")
    main(parser.parse_args())
