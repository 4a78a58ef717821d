"""Generates greedy text with distilgpt2, before and after `accelerate`, and times both.

python examples/distilgpt2.py [--model NAME_OR_FOLDER] [--prompt TEXT] [--tokens N]

It needs `transformers`, which downloads the model (350 MB) on first use. It runs on a GPU if there is one.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--prompt", default="The fastest way to multiply two matrices is")
parser.add_argument("--tokens", type=int, default=32)
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
tokenizer = AutoTokenizer.from_pretrained(options.model)
before = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).eval()
after = tilewright.torch.accelerate(copy.deepcopy(before))
prompt = tokenizer(options.prompt, return_tensors="pt").to(device)


def generate(model):
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, max_new_tokens=options.tokens, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(tokens[0]), time.perf_counter() - start


# They take turns, so that both meet the same machine. The first turn compiles the kernels.
turns = [[generate(model) for model in (before, after)] for _ in range(6)]
for name, runs in zip(("PyTorch", "Tilewright"), zip(*turns, strict=True), strict=True):
    (text, first), later = runs[0], statistics.median(seconds for _, seconds in runs[1:])
    print(f"{name} on {device}: {later:.3f} s, and {first:.3f} s the first time\n  {text!r}")
if len({text for turn in turns for text, _ in turn}) > 1:
    sys.exit("The texts differ.")
print("The texts are the same.")
