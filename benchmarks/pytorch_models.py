"""Times PyTorch models with and without Tilewright: in bf16, with random weights, replayed from CUDA graphs.

python benchmarks/pytorch_models.py [--rounds N] [--small]

Both sides are first checked against the same model in f32. It needs `transformers`. `--small` shrinks the models,
so that the script can be tried without a GPU.
"""

import argparse
import copy
import statistics
import sys
import timeit
from functools import partial

import torch
from torch.nn import functional

import tilewright as tw
import tilewright.torch
from tilewright.bench.timing import in_turns, median_ratio

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TURN_SECONDS = 0.04


def gpt2(small):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=96, n_positions=16) if small else GPT2Config()
    with torch.device(DEVICE):
        model = GPT2LMHeadModel(config).bfloat16().eval()
        tokens = torch.randint(config.vocab_size, (8, config.n_positions))
    models = copy.deepcopy(model).float(), model, tilewright.torch.accelerate(copy.deepcopy(model))
    exact, theirs, ours = (lambda each=each: each(tokens, use_cache=False).logits for each in models)
    return f"GPT-2 with its head, 8×{config.n_positions} tokens", exact, theirs, ours


def llama_mlp(tokens, small):
    """Its 352 MB of weights exceed any GPU's L2, so each call reads them from memory."""
    width, hidden = (64, 224) if small else (4096, 14336)
    x = torch.randn(tokens, width, device=DEVICE).bfloat16()
    gate, up, down = (
        (torch.randn(shape, device=DEVICE) / shape[1] ** 0.5).bfloat16()
        for shape in [(hidden, width), (hidden, width), (width, hidden)]
    )

    def block(x, gate, up, down):
        return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)

    return (
        f"Llama-3-8B MLP, {width}→{hidden}→{width}, {tokens} tokens",
        lambda: block(x.float(), gate.float(), up.float(), down.float()),
        lambda: block(x, gate, up, down),
        lambda: tilewright.torch.linear(tw.gated_matmul(x, gate.T, up.T), down),
    )


def timer(run):
    """Gives a function that takes one turn, and returns the seconds of one call."""
    if DEVICE == "cpu":
        return lambda: timeit.timeit(run, number=1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()

    def replayed(calls):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # So that the device is already busy when the clock starts.
        start.record()
        for _ in range(calls):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    calls = max(1, round(TURN_SECONDS / replayed(1)))
    return lambda: replayed(calls)


def compare(name, exact, theirs, ours, rounds):
    answer = exact()
    errors = [((run() - answer).norm() / answer.norm()).item() for run in (theirs, ours)]
    if not errors[1] <= 1.25 * errors[0]:
        sys.exit(f"{name}: the relative error is {errors[1]:.1e}, and PyTorch's only {errors[0]:.1e}")
    times = in_turns({"PyTorch": timer(theirs), "Tilewright": timer(ours)}, rounds).values()
    ratio = median_ratio(*times)
    cells = [f"{statistics.median(each) * 1e6:,.0f} µs" for each in times]
    print(f"| {name} | {cells[0]} | {cells[1]} | {ratio:.2f}× | {errors[0]:.1e}, {errors[1]:.1e} |", flush=True)


def training_steps(small):
    """Forward and backward, through epilogues that PyTorch runs as kernels of their own."""
    tokens, width, hidden = (16, 64, 96) if small else (8192, 1024, 4096)
    x, bias, upstream = (torch.randn(x, device=DEVICE).bfloat16() for x in [(tokens, width), hidden, (tokens, hidden)])
    weight, up = (torch.randn(2, hidden, width, device=DEVICE) / width**0.5).bfloat16()

    def snake(acc, bias):
        return acc + torch.sin(acc * bias) ** 2

    def total(acc, bias):
        return tw.logsumexp(acc + bias, -1, keepdims=True)

    def with_epilogue(epilogue):
        return (
            lambda x, weight, up, bias: epilogue(x @ weight.T, bias),
            lambda x, weight, up, bias: tilewright.torch.matmul(x, weight.T, epilogue, (bias,)),
        )

    def step(function, dtype=torch.bfloat16):
        inputs = [each.detach().to(dtype).requires_grad_() for each in (x, weight, up, bias)]

        def run():
            result = function(*inputs)
            gradient = upstream[:, : result.shape[1]].to(dtype)
            return torch.autograd.grad(result, inputs, gradient, allow_unused=True)[1]

        return run

    cases = {
        "`linear` with a bias and GELU": (
            lambda x, weight, up, bias: functional.gelu(functional.linear(x, weight, bias)),
            lambda x, weight, up, bias: tilewright.torch.linear(x, weight, bias, "gelu"),
        ),
        "`gated_matmul`": (
            lambda x, weight, up, bias: functional.silu(x @ weight.T) * (x @ up.T),
            lambda x, weight, up, bias: tilewright.torch.gated_matmul(x, weight.T, up.T),
        ),
        "`acc + sin(acc * scale) ** 2`": with_epilogue(snake),
        "`logsumexp(acc + bias, -1)`": with_epilogue(total),
    }
    for name, (theirs, ours) in cases.items():
        yield f"{name}, {tokens}×{hidden}×{width}", step(theirs, torch.float32), step(theirs), step(ours)


def host_costs():
    """Eager calls that are too small to keep the device busy."""
    x, weight, bias = (torch.randn(shape, device=DEVICE).bfloat16() for shape in [(16, 64), (64, 64), 64])
    wide = [torch.nn.Parameter(each.float()) for each in (weight, bias)]
    weight.requires_grad_()

    def ten_layers(linear):
        y = x
        for _ in range(10):
            y = linear(y, weight, bias)
        torch.autograd.grad(y, weight, x)

    def both(call):
        return [partial(call, linear) for linear in (functional.linear, tilewright.torch.linear)]

    plain = both(lambda linear: linear(x, weight, bias))
    fused = [lambda: functional.gelu(plain[0]()), lambda: tilewright.torch.linear(x, weight, bias, "gelu")]
    print("\n| eager call, 16×64×64 | PyTorch | Tilewright |\n|---|---|---|")
    for name, sides, records, autocasts in [
        ("linear", plain, False, False),
        ("with GELU", fused, False, False),
        ("under autocast", both(lambda linear: linear(x, *wide)), False, True),
        ("recorded", plain, True, False),
        ("recorded, with GELU", fused, True, False),
        ("ten layers, forward and backward", both(ten_layers), True, False),
    ]:
        with torch.set_grad_enabled(records), torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            turns = [[timeit.timeit(side, number=50) / 50 for side in sides] for _ in range(15)]
        cells = [f"{statistics.median(each) * 1e6:.0f} µs" for each in zip(*turns, strict=True)]
        print(f"| {name} | {cells[0]} | {cells[1]} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.small:
        parser.error("there is no CUDA GPU; --small runs on the CPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}\n")
    print("| forward pass | PyTorch | Tilewright | ratio | relative error of each |\n|---|---|---|---|---|")
    with torch.no_grad():
        for tokens in (16, 4096):
            compare(*llama_mlp(tokens, options.small), options.rounds)
        compare(*gpt2(options.small), options.rounds)
    print(
        "\n| forward and backward | PyTorch | Tilewright | ratio | error of the weight's gradient |\n"
        + "|---" * 5
        + "|"
    )
    for case in training_steps(options.small):
        compare(*case, options.rounds)
    host_costs()


if __name__ == "__main__":
    main()
