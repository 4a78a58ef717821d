"""What `tw.prepare` takes for Llama-3-8B's five weights with a cold cache, and the host's time for each later call.

python benchmarks/stalls.py [--device cpu --max-m 64] [--format int4] [--batch-invariant] [--model]
                            [--one-by-one] [--unprepared] [--freeze]
"""

import argparse
import contextlib
import gc
import os
import random
import tempfile
import time
from functools import partial
from typing import Any

import numpy as np
import torch

import tilewright as tw
import tilewright.torch

WEIGHTS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (128256, 4096)]
STALL_SECONDS = 0.01


def sizes(max_m: int, draws: int) -> list[int]:
    """Log-uniform, and so many that they meet every range of M."""
    generator = random.Random(0)
    return list(dict.fromkeys(round(max_m ** generator.random()) for _ in range(draws)))


def as_calls(weights: list[Any], options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    """What prepares them, and a function of x for each."""
    same = {"batch_invariant": options.batch_invariant}
    bs = [(tw.quantize(each, options.format) if options.format else each).T for each in weights]
    steps = [partial(tw.prepare, x.new_empty(2, x.shape[1]), b, **same) for x, b in zip(weights, bs, strict=True)]
    return steps, [partial(tw.matmul, b=b, **same) for b in bs]


def as_model(weights: list[Any], options: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    model = torch.nn.ModuleList(torch.nn.Linear(k, n, bias=False, device="meta") for n, k in WEIGHTS)
    model.load_state_dict({f"{at}.weight": each for at, each in enumerate(weights)}, assign=True)
    tilewright.torch.accelerate(model.requires_grad_(False), options.format, batch_invariant=options.batch_invariant)
    return [partial(tilewright.torch.prepare, model)], list(model)


def watch_collections() -> list[tuple[float, int]]:
    """A list that gains the time and the generation as each garbage collection starts, and as it stops."""
    events: list[tuple[float, int]] = []
    gc.callbacks.append(lambda _, details: events.append((time.perf_counter(), details["generation"])))
    return events


def collections_within(events: list[tuple[float, int]], start: float, seconds: float) -> str:
    found = [
        f"generation {generation} for {(stop - begin) * 1e3:.2f} ms"
        for (begin, generation), (stop, _) in zip(events[::2], events[1::2], strict=True)
        if start <= begin < start + seconds
    ]
    return ", ".join(found) or "none"


def main(options: argparse.Namespace) -> None:
    where = {"device": options.device, "dtype": torch.bfloat16}
    steps, layers = (as_model if options.model else as_calls)([torch.randn(x, **where) for x in WEIGHTS], options)
    inputs = [torch.randn(options.max_m, k, **where) for _, k in WEIGHTS]
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None
    # As a server does, it keeps PyTorch from asking the driver for memory.
    for rows in (1, 2 * options.max_m):
        torch.empty(rows, max(n for n, _ in WEIGHTS), **where)
    wait()

    start, own_start, all_start = time.perf_counter(), time.thread_time(), time.process_time()
    with contextlib.nullcontext() if options.one_by_one else tw.preparing():
        for prepare in () if options.unprepared else steps:
            prepare(max_m=options.max_m)
    print(f"Preparing took {time.perf_counter() - start:.2f} s")
    own, whole = time.thread_time() - own_start, time.process_time() - all_start
    print(f"Processor time: {own:.2f} s to plan and write, and {whole - own:.2f} s on the threads that compile")
    if options.freeze:
        gc.freeze()

    calls, events = [], watch_collections()
    for m in sizes(options.max_m, options.draws):
        for x, layer, (n, _) in zip(inputs, layers, WEIGHTS, strict=True):
            wait()
            start = time.perf_counter()
            layer(x[:m])
            calls.append((time.perf_counter() - start, m, n, start))
    seconds = np.array([each[0] for each in calls])
    stalls, (longest, m, n, start) = seconds[seconds >= STALL_SECONDS], max(calls)
    print(f"{len(calls)} calls, each with a new M: median {np.median(seconds) * 1e3:.2f} ms, ", end="")
    print(f"99th percentile {np.quantile(seconds, 0.99) * 1e3:.2f} ms, longest {longest * 1e3:.2f} ms (M={m}, N={n})")
    print(f"Garbage collections within the longest call: {collections_within(events, start, longest)}")
    print(f"{len(stalls)} took {STALL_SECONDS * 1e3:.0f} ms or more, and {stalls.sum():.2f} s in all")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="On the CPU, a call's time includes its product.")
    parser.add_argument("--max-m", type=int, default=8192)
    parser.add_argument("--draws", type=int, default=1000, help="Of M.")
    parser.add_argument("--format")
    parser.add_argument("--batch-invariant", action="store_true")
    parser.add_argument("--model", action="store_true", help="As accelerated layers, in one call.")
    parser.add_argument("--one-by-one", action="store_true", help="Without tw.preparing().")
    parser.add_argument("--unprepared", action="store_true")
    parser.add_argument("--freeze", action="store_true", help="gc.freeze() after preparing.")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TILEWRIGHT_CACHE=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own.
        main(parser.parse_args())
