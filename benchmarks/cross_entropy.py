"""Times `linear_cross_entropy` in bf16, beside PyTorch's linear layer and cross-entropy, eager and compiled.

python benchmarks/cross_entropy.py [TOKENSxCLASSESxWIDTH ...] [--rounds N] [--no-compile] [--profile]

PyTorch's logits are widened to f32 for the loss, as transformers does. Each side's loss and gradients are first
compared with those in f32. Memory is the most that a call holds beyond its inputs and gradients.
"""

import argparse
import statistics
import sys
from functools import partial

import torch
from torch.nn import functional
from whole_models import DEVICE, print_kernels, relative_error, seconds_of

from tilewright.bench.timing import in_turns, median_ratio
from tilewright.torch import linear_cross_entropy

SHAPES = ["8192x128256x2048", "8192x50257x768", "4096x32000x4096", "2048x262144x1152"]
CHECKED_ROWS = 1024
NEGLIGIBLE = 2e-4
"""The loss is one number, in which the tokens' errors cancel more or less by luck."""


def pytorchs(x, weight, target):
    return functional.cross_entropy(functional.linear(x, weight).float(), target)


def with_backward(loss_of, x, weight, target):
    loss = loss_of(x, weight, target)
    return [loss.detach(), *torch.autograd.grad(loss, (x, weight))]


@torch.no_grad()
def forward_only(loss_of, x, weight, target):
    return [loss_of(x, weight, target)]


def in_f32(x, weight, target):
    """In parts, or the logits would take more memory than any side's."""
    x, weight = (each.detach().float().requires_grad_() for each in (x, weight))
    loss = 0
    for rows, own in zip(x.split(CHECKED_ROWS), target.split(CHECKED_ROWS), strict=True):
        part = pytorchs(rows, weight, own) * (len(own) / len(target))
        part.backward()
        loss += part.detach().double()
    return loss, x.grad, weight.grad


def extra_bytes(run):
    if DEVICE == "cpu":
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    _results = run()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def compare(shape, options):
    tokens, classes, width = map(int, shape.split("x"))
    with torch.device(DEVICE):
        x, weight = torch.randn(tokens, width), torch.randn(classes, width) * 2 / width**0.5
        inputs = x.bfloat16().requires_grad_(), weight.bfloat16().requires_grad_(), torch.randint(classes, (tokens,))
    sides = {"eager": pytorchs, "Tilewright": linear_cross_entropy}
    if options.compile:
        sides["compiled"] = torch.compile(pytorchs, dynamic=False)
    answers = in_f32(*inputs)
    for work in (with_backward, forward_only):
        runs = {side: partial(work, loss_of, *inputs) for side, loss_of in sides.items()}
        errors = {
            side: [relative_error([result], [answer]) for result, answer in zip(run(), answers, strict=False)]
            for side, run in runs.items()
        }
        if not all(
            own <= max(1.02 * its, NEGLIGIBLE) for own, its in zip(errors["Tilewright"], errors["eager"], strict=True)
        ):
            sys.exit(f"{shape}: the relative errors are {errors['Tilewright']}, and PyTorch's only {errors['eager']}")
        times = in_turns({side: partial(seconds_of, run, 3) for side, run in runs.items()}, options.rounds)
        for side, run in runs.items():
            cells = [
                f"{statistics.median(times[side]) * 1e3:.2f} ms",
                f"{median_ratio(times['eager'], times[side]):.2f}×",
                f"{extra_bytes(run) / 1e9:.2f} GB",
                ", ".join(f"{each:.2e}" for each in errors[side]),
            ]
            print(f"| {shape.replace('x', '×')} | {work.__name__} | {side} | {' | '.join(cells)} |", flush=True)
        if options.profile:
            print_kernels("Tilewright", runs["Tilewright"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-compile", dest="compile", action="store_false")
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    if DEVICE == "cpu" and options.shapes == SHAPES:
        parser.error("there is no CUDA GPU; name a small shape for the CPU, such as 1024x32000x256")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}\n")
    print(
        "| shape | work | side | time | ratio | memory | error of the loss, and of each gradient |\n" + "|---" * 7 + "|"
    )
    for shape in options.shapes:
        compare(shape, options)


if __name__ == "__main__":
    main()
