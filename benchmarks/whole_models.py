"""Times whole transformers models in bf16, with random weights, as a user would run them: no CUDA graphs.

python benchmarks/whole_models.py [WORK ...] [--models llama gpt2] [--sides eager accelerate] [--profile] [--small]

The work is prefill, training (forward with labels, and backward) or generate. The sides are eager, accelerate, compile
(`torch.compile`'s default), backend (`backend="tilewright"`) and max-autotune. The first is the peer of the others.
Each side's results and gradients are first compared with the model's in f32. `--first-call` stops there, to time
compiling. `--profile` lists each side's kernels. `--small` shrinks the models, so that it can be tried without a GPU.
"""

import argparse
import copy
import statistics
import time
from collections import Counter
from functools import partial

import torch
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

import tilewright.torch
from tilewright.bench.timing import in_turns, median_ratio

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH, PROMPT, NEW_TOKENS = 4, 128, 32
SIDES = {
    "eager": lambda model: model,
    "accelerate": tilewright.torch.accelerate,
    "compile": torch.compile,
    "backend": partial(torch.compile, backend="tilewright"),
    "max-autotune": partial(torch.compile, mode="max-autotune-no-cudagraphs"),
}


def llama(width, layers, length, small):
    heads, vocabulary = width // 64, 1000 if small else 128256
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "max_position_embeddings": length}
    attention = {"num_attention_heads": heads, "num_key_value_heads": max(1, heads // 4)}
    return LlamaConfig(num_hidden_layers=layers, vocab_size=vocabulary, **sizes, **attention)


def gpt2(width, layers, length, small):
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)  # Or no two runs could be compared.
    sizes = {"n_embd": width, "n_head": width // 64, "n_positions": length, "vocab_size": 1001 if small else 50257}
    return GPT2Config(n_layer=layers, **sizes, **no_dropout)


MODELS = {"llama": (llama, 2048, 8, 2048), "gpt2": (gpt2, 1024, 12, 2048)}
"""With the width, the layers and a sequence's length."""


@torch.no_grad()
def prefill(model, tokens):
    return {"results": [model.eval()(tokens, use_cache=False).logits]}


def training(model, tokens):
    model.train().zero_grad()
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    gradients = [each.grad for each in model.parameters()]
    model.zero_grad()
    return {"results": [loss.detach()], "gradients": gradients}


def generate(model, tokens):
    """Only the first token's logits can be compared, since a near tie may send two texts apart."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    prompt = tokens[:1, : min(PROMPT, tokens.shape[1] // 2)]
    output = model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **lengths, **options)
    return {"results": output.logits[:1]}


WORK = {each.__name__: each for each in (prefill, training, generate)}


def seconds_of(run, calls=1):
    wait = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def relative_error(results, answers):
    squares = [((x.float() - y).square().sum(), y.square().sum()) for x, y in zip(results, answers, strict=True)]
    error, size = map(sum, zip(*squares, strict=True))
    return (error / size).sqrt().item()


def peak_bytes(run, model):
    """With the model's own parameters, and nothing of the other sides."""
    if DEVICE == "cpu":
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before + sum(each.nbytes for each in model.parameters())


def print_kernels(side, run):
    """A kernel may start early and wait, so it is timed from the last one's end."""
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, DEVICE.upper())]) as profile:
        seconds_of(run)
    events = (each for each in profile.events() if each.device_type.name == DEVICE.upper())
    times, counts, busy_until = Counter(), Counter(), 0
    for event in sorted(events, key=lambda each: each.time_range.start):
        start, end = event.time_range.start, event.time_range.end
        times[event.name] += max(0, end - max(start, busy_until))
        counts[event.name] += 1
        busy_until = max(busy_until, end)
    print(f"  {side}: {times.total() / 1e3:.2f} ms in {counts.total()} kernels")
    for name, microseconds in times.most_common(16):
        print(f"    {microseconds / 1e3:7.2f} ms {counts[name]:4} × {name[:130]}", flush=True)


def compare(name, work, original, tokens, options):
    models = {side: SIDES[side](copy.deepcopy(original)) for side in options.sides}
    runs = {side: partial(WORK[work], model, tokens) for side, model in models.items()}
    first_seconds = {side: seconds_of(run) for side, run in runs.items()}
    answers, errors = WORK[work](copy.deepcopy(original).float(), tokens), {}
    for side, run in runs.items():
        errors[side] = ", ".join(f"{relative_error(each, answers[kind]):.2e}" for kind, each in run().items())
    del answers
    if options.first_call:
        for side in runs:
            print(f"| {name} | {work} | {side} | | | | {first_seconds[side]:.1f} s | {errors[side]} |", flush=True)
        return
    calls = 1 if work == "generate" else 3
    times = in_turns({side: partial(seconds_of, run, calls) for side, run in runs.items()}, options.rounds)
    for side, run in runs.items():
        cells = [
            f"{statistics.median(times[side]) * 1e3:.1f} ms",
            f"{median_ratio(times[options.sides[0]], times[side]):.3f}×",
            f"{peak_bytes(run, original) / 1e9:.1f} GB",
            f"{first_seconds[side]:.1f} s",
        ]
        print(f"| {name} | {work} | {side} | {' | '.join(cells)} | {errors[side]} |", flush=True)
    for side, run in runs.items() if options.profile else ():
        print_kernels(side, run)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="*", metavar="WORK", help=f"by default, all of {', '.join(WORK)}")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=["eager", "accelerate"])
    parser.add_argument("--rounds", type=int, default=5)
    for flag in ("--first-call", "--profile", "--small"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if not set(options.work) <= set(WORK):
        parser.error(f"the work must be among {', '.join(WORK)}")
    if DEVICE == "cpu" and not options.small:
        parser.error("there is no CUDA GPU; --small runs on the CPU")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}\n")
    print("| model | work | side | time | ratio | peak memory | first call | error of results, and of gradients |")
    print("|---|---|---|---|---|---|---|---|")
    for name in options.models:
        configure, width, layers, length = (MODELS[name][0], 64, 2, 64) if options.small else MODELS[name]
        config = configure(width, layers, length, options.small)
        with torch.device(DEVICE):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            tokens = torch.randint(config.vocab_size, (BATCH, length))
        model.loss_type = "ForCausalLM"  # Or GPT-2 logs a warning, which breaks a compiled graph.
        for work in options.work or WORK:
            torch.compiler.reset()
            compare(name, work, model, tokens, options)


if __name__ == "__main__":
    main()
