"""Times the tile language's examples against PyTorch, both in context and replayed from graphs.

python benchmarks/written_kernels.py [MxNxKxTHREADS ...]      Other tiles for the matmul. It needs an NVIDIA GPU.
"""

import runpy
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

import tilewright as tw
from tilewright.bench.timing import in_turns, median_ratio
from tilewright.bench.torch_harness import TorchHarness
from tilewright.runtimes.registry import get_device

ROUNDS, CALLS, SETS = 9, 24, 3
SIZE, ROWS = 4096, 16384


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def compare(title: str, ours: Callable[..., Any], peer: Callable[..., Any], sets: list[Any]) -> None:
    harness = TorchHarness(get_device("cuda"))
    small_kernel = harness.small_kernel()
    peer(*sets[0])  # cuBLAS cannot start up inside a graph.
    runs = {"ours": lambda x: (small_kernel(), ours(*x)), "peer": lambda x: (small_kernel(), peer(*x))}
    own, others = in_turns({name: harness.timer(run, sets, CALLS) for name, run in runs.items()}, ROUNDS).values()
    print(
        f"{title}: {median(own) * 1e6:.0f} µs, PyTorch {median(others) * 1e6:.0f} µs, {median_ratio(others, own):.2f}×"
    )


def matmul(*sizes: int) -> None:
    options = {"tile": sizes[:3], "threads": sizes[3]} if sizes else {}
    sets = [torch.randn(2, SIZE, SIZE, device="cuda").half().unbind() for _ in range(SETS)]
    ours = partial(example("matrix_core_matmul")["multiply"], d=torch.empty_like(sets[0][0]), **options)
    assert (report := tw.check(ours(*sets[0]), *sets[0])), report
    compare(f"matmul, f16, {SIZE}³ {options or ''}", ours, torch.mm, sets)


def by_rows(name: str, dtype: str, peer: Callable[..., Any], *vectors: str) -> None:
    kernel, own = example(name)[f"{name}_kernel"](SIZE, dtype), {"f32": torch.float32, "bf16": torch.bfloat16}[dtype]
    parameters = {each: torch.randn(SIZE, device="cuda", dtype=own) for each in vectors}
    sets = [[torch.randn(ROWS, SIZE, device="cuda", dtype=own)] for _ in range(SETS)]
    y = torch.empty_like(sets[0][0])

    def ours(x: torch.Tensor) -> None:
        kernel.run(ROWS, x=x, y=y, **parameters)

    ours(*sets[0])
    torch.testing.assert_close(y, peer(*sets[0], **parameters))
    compare(f"{name}, {dtype}, {ROWS}×{SIZE}", ours, partial(peer, **parameters), sets)


if __name__ == "__main__":
    for tile in [(), *(map(int, each.split("x")) for each in sys.argv[1:])]:
        matmul(*tile)
    for dtype in ("f32", "bf16"):
        by_rows("softmax", dtype, partial(torch.softmax, dim=-1))
        by_rows("layer_norm", dtype, partial(torch.nn.functional.layer_norm, normalized_shape=[SIZE]), "weight", "bias")
