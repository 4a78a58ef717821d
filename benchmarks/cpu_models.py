"""Times small models on the CPU, in eager PyTorch and after `accelerate`, with default settings.

python benchmarks/cpu_models.py [--rounds N] [--random-weights] [--models NAME ...] [--dtypes f32 bf16]

The models are blocks, minilm, smollm2-prefill and smollm2-decoding. Both sides are first checked against the same model
in f64. All but the first need `transformers`, and are downloaded unless their weights are to be random.
"""

import argparse
import copy
import statistics
import sys
import timeit
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import nn

import tilewright as tw
import tilewright.torch
from tilewright.bench.timing import in_turns, median_ratio

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class Case(NamedTuple):
    name: str
    model: nn.Module
    run: Callable
    checked: Callable | None = None
    """A longer run. Most of a token's error is one shift of all its logits, so a few tokens' error is mostly chance."""


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def blocks(random_weights):
    x, model = torch.randn(496, 384), nn.Sequential(*[Block(384) for _ in range(6)])
    inputs = {dtype: x.to(dtype) for dtype in (torch.float64, *DTYPES.values())}
    return Case("Six LayerNorm and MLP blocks, 496×384", model, lambda model, dtype: model(inputs[dtype]))


def minilm(random_weights):
    from transformers import BertConfig, BertModel

    if random_weights:
        model = BertModel(BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6))
    else:
        model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(model.config.vocab_size, (8, 64))
    return Case("all-MiniLM-L6-v2, 8×64 tokens", model, lambda model, dtype: model(tokens).last_hidden_state)


@cache
def smollm2(random_weights):
    from transformers import LlamaConfig, LlamaForCausalLM

    if not random_weights:
        return LlamaForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 49152, "tie_word_embeddings": True}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=30, num_attention_heads=9, num_key_value_heads=3, **sizes))


def smollm2_prefill(random_weights):
    """As `generate` reads a prompt: it fills the cache, and needs only the last token's logits."""
    model = smollm2(random_weights)
    tokens = torch.randint(model.config.vocab_size, (1, 256))

    def run(kept, model, dtype):
        return model(tokens, logits_to_keep=kept).logits

    return Case("SmolLM2-135M, prefill of 256 tokens", model, partial(run, 1), partial(run, 256))


def smollm2_decoding(random_weights):
    """The tokens are given, since a near tie could send the two sides' texts apart."""
    model = smollm2(random_weights)
    prompt, *steps = torch.randint(model.config.vocab_size, (1, 128)).split([64] + [1] * 64, 1)
    after_prompt = cache(lambda model: model(prompt, logits_to_keep=1).past_key_values)

    def run(count, model, dtype):
        past = copy.deepcopy(after_prompt(model))
        return torch.cat([model(token, past_key_values=past).logits for token in steps[:count]])

    return Case("SmolLM2-135M, decoding 8 tokens after 64", model, partial(run, 8), partial(run, 64))


MODELS = {"blocks": blocks, "minilm": minilm, "smollm2-prefill": smollm2_prefill, "smollm2-decoding": smollm2_decoding}


def relative_error(result, answer):
    return ((result.double() - answer).norm() / answer.norm()).item()


def compare(name, model, run, checked, answer, dtype, rounds):
    theirs = copy.deepcopy(model).to(dtype)
    ours = tilewright.torch.accelerate(copy.deepcopy(theirs))
    errors = [relative_error(checked(each, dtype), answer) for each in (theirs, ours)]
    if not errors[1] <= max(1.25 * errors[0], 2e-6):
        sys.exit(f"{name}: the relative error is {errors[1]:.1e}, and PyTorch's only {errors[0]:.1e}")
    timers = {
        side: lambda each=each: timeit.timeit(lambda: run(each, dtype), number=1)
        for side, each in [("PyTorch", theirs), ("Tilewright", ours)]
    }
    times = in_turns(timers, rounds).values()
    cells = [f"{statistics.median(each) * 1e3:.1f} ms" for each in times]
    print(f"| {name} | {cells[0]} | {cells[1]} | {median_ratio(*times):.2f}× | {errors[0]:.1e}, {errors[1]:.1e} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads, Tilewright on {tw.get_num_threads()}\n")
    print("| forward pass | PyTorch | Tilewright | ratio | relative error of each |\n|---|---|---|---|---|")
    with torch.no_grad():
        for make in options.models:
            name, model, run, checked = MODELS[make](options.random_weights)
            checked = checked or run
            answer = checked(copy.deepcopy(model.eval()).double(), torch.float64)
            for dtype in options.dtypes:
                compare(f"{name}, {dtype}", model, run, checked, answer, DTYPES[dtype], options.rounds)


if __name__ == "__main__":
    main()
