"""Times mixture-of-experts layers against transformers' own implementations, with even and with skewed routing.

python benchmarks/experts.py [PART ...] [--routing even skewed] [--rounds N] [--profile] [--small]

The parts are decode, prefill, training, mxfp4 and wide, which run on a GPU in bf16, replayed from CUDA graphs; and cpu,
in f32. The router is not timed. Each side is first checked against a loop over the experts in f32. `--profile` lists
our kernels under each row. `--small` shrinks the layers, so that every part can be tried without a GPU.
"""

import argparse
import statistics
import sys
import timeit
import traceback
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from pytorch_models import DEVICE, timer
from torch.nn import functional
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import tilewright as tw
import tilewright.torch
from tilewright.bench.timing import in_turns, median_ratio


class Layer(NamedTuple):
    experts: int
    top: int
    width: int
    inner: int
    device: str = DEVICE
    dtype: torch.dtype = torch.bfloat16


class Part(NamedTuple):
    layer: Layer
    tokens: int
    peers: tuple[str, ...] = ("grouped_mm",)
    trains: bool = False
    format: str | None = None


QWEN3 = Layer(128, 8, 2048, 768)
PARTS = {
    "decode": Part(QWEN3, 16),
    "prefill": Part(QWEN3, 4096),
    "training": Part(QWEN3, 4096, trains=True),
    "wide": Part(Layer(128, 8, 4096, 512), 32768),
    "mxfp4": Part(QWEN3, 16, ("tilewright",), format="mxfp4"),
    # batched_mm would copy 3 GB of weights in each call.
    "cpu": Part(Layer(32, 4, 512, 256, "cpu", torch.float32), 512, ("eager", "grouped_mm")),
}
TOLERANCES = {torch.bfloat16: 1e-2, torch.float32: 1e-5}
"""Of the relative error. One wrong choice among a thousand would be more."""


@lru_cache(1)
def weights_of(layer, format):
    """As a module, and packed. For MXFP4 they are values that it holds exactly, so one reference serves both."""
    config = Qwen3MoeConfig(num_experts=layer.experts, hidden_size=layer.width, moe_intermediate_size=layer.inner)
    with torch.device("meta"):
        module = Qwen3MoeExperts(config).to(layer.dtype)
    for weight in module.to_empty(device=layer.device).parameters():
        if format:
            weight.data.uniform_(-4, 4).round_().div_(128)
        else:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
    return module, format and [tw.quantize(each.detach(), format) for each in module.parameters()]


def routed(layer, tokens, is_skewed):
    """Skewed, an expert's popularity is the inverse of its rank."""
    scores = -torch.empty(tokens, layer.experts, device=layer.device).exponential_().log()
    if is_skewed:
        scores -= (torch.randperm(layer.experts, device=layer.device) + 1).log()
    scores, ids = scores.topk(layer.top)
    return ids, scores.softmax(-1).to(layer.dtype)


def exact(module, x, ids, weights):
    result, x = torch.zeros_like(x, dtype=torch.float32), x.float()
    for expert, (gate_up, down) in enumerate(zip(*(each.unbind() for each in module.parameters()), strict=True)):
        tokens, choices = torch.where(ids == expert)
        gate, up = functional.linear(x[tokens], gate_up.float()).chunk(2, -1)
        rows = functional.linear(functional.silu(gate) * up, down.float())
        result.index_add_(0, tokens, rows * weights[tokens, choices, None])
    return result


def implemented(name, module, *inputs):
    module.config._experts_implementation = name
    return module(*inputs)


def sides_of(part, is_skewed):
    """The reference, each peer and ours: functions that give the result, and in training its gradients too."""
    layer, (module, packed) = part.layer, weights_of(part.layer, part.format)
    x, gradient = torch.randn(2, part.tokens, layer.width, device=layer.device, dtype=layer.dtype)
    x, (ids, weights) = x.clone().requires_grad_(), routed(layer, part.tokens, is_skewed)
    leaves = [x, weights.requires_grad_(), *module.parameters()]

    def run(forward):
        with torch.set_grad_enabled(part.trains):
            result = forward(module, x, ids, weights)
        gradients = torch.autograd.grad(result, leaves, gradient.to(result.dtype)) if part.trains else ()
        return [result.detach(), *gradients]

    def ours(module, x, ids, weights):
        return tilewright.torch.experts(x, *(packed or module.parameters()), ids, weights)

    forwards = {"exact": exact, **{name: partial(implemented, name) for name in part.peers}, "ours": ours}
    return {name: partial(run, forward) for name, forward in forwards.items()}


def relative_error(results, answers):
    """The greatest, or NaN."""
    pairs = zip(results, answers, strict=True)
    return torch.stack([(x.float() - y.float()).norm() / y.float().norm() for x, y in pairs]).max().item()


def compare(name, part, routing, options):
    layer, sides = part.layer, sides_of(part, routing == "skewed")
    answers = sides.pop("exact")()
    errors = {side: relative_error(run(), answers) for side, run in sides.items()}
    if not errors["ours"] <= TOLERANCES[layer.dtype]:
        raise ArithmeticError(f"the relative errors are {errors}")
    del answers
    timed = timer if layer.device == "cuda" else lambda run: lambda: timeit.timeit(run, number=5) / 5
    times = in_turns({side: timed(run) for side, run in sides.items()}, options.rounds)
    seconds = {side: statistics.median(each) for side, each in times.items()}
    peer = min(part.peers, key=seconds.get)
    flops = 6 * part.tokens * layer.top * layer.width * layer.inner * (3 if part.trains else 1)
    cells = [
        f"{name}: top {layer.top} of {layer.experts}, {layer.width}→{layer.inner}, {part.tokens:,} tokens",
        routing,
        f"{seconds[peer] * 1e6:,.0f} µs ({'ours in bf16' if part.format else peer})",
        f"{seconds['ours'] * 1e6:,.0f} µs",
        f"{median_ratio(times[peer], times['ours']):.2f}×",
        f"{flops / seconds['ours'] / 1e12:.3g}",
        f"{errors[peer]:.1e}, {errors['ours']:.1e}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    if options.profile:
        print_kernels(sides["ours"], layer.device)


def print_kernels(run, device):
    """On a CPU they are the operators. A kernel may start early and wait, so it is timed from the last one's end."""
    activity = getattr(torch.profiler.ProfilerActivity, device.upper())
    with torch.profiler.profile(activities=[activity]) as profile:
        run()
        if device == "cuda":
            torch.cuda.synchronize()
    events = [each for each in profile.events() if each.device_type.name == device.upper()]
    if device == "cpu":
        events = [each for each in events if each.name.startswith("tilewright::experts_")]
    busy_until = 0
    for event in sorted(events, key=lambda each: each.time_range.start):
        start, end = event.time_range.start, event.time_range.end
        if end > busy_until:
            print(f"    {end - max(start, busy_until):9,.1f} µs  {event.name[:100]}", flush=True)
            busy_until = end


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all for the GPU if there is one")
    parser.add_argument("--routing", nargs="+", choices=["even", "skewed"], default=["even", "skewed"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    usable = list(PARTS) if DEVICE == "cuda" or options.small else ["cpu"]
    names = options.parts or [name for name in usable if name != "cpu" or DEVICE == "cpu"]
    if not set(names) <= set(usable):
        parser.error(f"the parts that can run here are {', '.join(usable)}; with --small, all run on the CPU")
    torch.manual_seed(0)
    card = f"{torch.cuda.get_device_name()}, " if DEVICE == "cuda" else ""
    print(f"{card}{torch.get_num_threads()} CPU threads, PyTorch {torch.__version__}\n")
    print("| layer | routing | peer | Tilewright | ratio | TFLOP/s | relative error of each |")
    print("|---|---|---|---|---|---|---|", flush=True)
    failures = 0
    for name in names:
        part = PARTS[name]
        if options.small:
            layer = part.layer._replace(experts=16, width=128, inner=64)
            part = part._replace(layer=layer, tokens=min(part.tokens, 200))
        for routing in options.routing:
            try:
                compare(name, part, routing, options)
            except Exception:
                print(f"| {name} | {routing} | failed |\n{traceback.format_exc()}", flush=True)
                failures += 1
    sys.exit(failures)


if __name__ == "__main__":
    main()
