"""Quantises SmolLM2-135M-Instruct, and reports memory, tokens a second and perplexity for each format.

python examples/smollm2.py [--model NAME_OR_FOLDER] [--formats int8 int4 nf4] [--tokens N] [--windows N]

It needs `transformers`, which downloads the model (270 MB) on first use. It runs in bf16 on a GPU if there is one, and
otherwise in f32. Perplexity is on Python's own language reference, which comes with the standard library.
"""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewright.torch

WINDOW = 512
TOPICS = ("objects", "naming", "exceptions", "calls", "import", "types")

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--formats", nargs="+", default=["int8", "int4", "nf4"])
parser.add_argument("--group", type=int, help="weights that share a scale; by default each format's usual number")
parser.add_argument("--prompt", default="Why is a model with smaller weights faster?")
parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, for the perplexity")
options = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(options.model)
dense = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device).eval()
models = {f"PyTorch, {dtype}": dense}
for format in options.formats:
    models[format] = tilewright.torch.accelerate(copy.deepcopy(dense), weights=format, group=options.group)

chat = [{"role": "user", "content": options.prompt}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt").to(
    device
)
text = " ".join(word for name in TOPICS for word in topics[name].split())
windows = tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(device).split(WINDOW, 1)[:-1]


@torch.no_grad()
def perplexity(model):
    losses = [model(window, labels=window).loss for window in windows[: options.windows]]
    return torch.stack(losses).mean().exp().item()


def generate(model):
    """The reply, and its tokens a second. The time includes reading the prompt."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=options.tokens, max_new_tokens=options.tokens, do_sample=False)
    return tokenizer.decode(tokens[0, -options.tokens :]), options.tokens / (time.perf_counter() - start)


# They take turns, so that all meet the same machine. The first turn compiles the kernels.
turns = [{name: generate(model) for name, model in models.items()} for _ in range(4)]
perplexities = {model: perplexity(model) for model in models.values()}
print(f"{options.model} on {device}. An embedding, and a head that is tied to it, stay dense.\n")
print("| weights | memory | of it, the embedding | tokens a second | perplexity | change |\n|---|---|---|---|---|---|")
for name, model in models.items():
    memory = f"{model.get_memory_footprint() / 1e6:.0f} MB | {model.get_input_embeddings().weight.nbytes / 1e6:.0f} MB"
    speed, change = (
        statistics.median(turn[name][1] for turn in turns[1:]),
        perplexities[model] / perplexities[dense] - 1,
    )
    print(f"| {name} | {memory} | {speed:.1f} | {perplexities[model]:.2f} | {change:+.1%} |")
for name, (reply, _) in turns[0].items():
    print(f"\n{name}: {reply!r}")
