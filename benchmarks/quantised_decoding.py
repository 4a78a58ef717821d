"""Times one step of decoding with a Llama-3-8B-shaped model: PyTorch in bf16, against quantised weights.

python benchmarks/quantised_decoding.py [--formats int4 ...] [--layers N] [--batch N] [--context N] [--small]

The weights are random, and the head is quantised too. Both sides are compiled whole by `torch.compile`, and replayed
from CUDA graphs. Each is first checked against eager PyTorch on the same values. The real model has 32 layers. It needs
`transformers`. `--small` shrinks the model, so that the script can be tried without a GPU.
"""

import argparse
import copy
import inspect
import statistics
import sys

import torch
from pytorch_models import DEVICE, timer
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import tilewright.torch
from tilewright.bench.timing import in_turns, median_ratio

LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaDecoderLayer.forward).parameters else "past_key_values"
"""transformers renamed it."""
TOLERANCE = 0.1
"""Rounding to bf16 adds up over the layers. Logits from wrong weights would be off by more than 1."""


class FullCache:
    """A static cache of random keys and values. Each step writes its last place, so a replay repeats the same work."""

    def __init__(self, config, batch, context):
        shape = (batch, config.num_key_value_heads, context, config.head_dim)
        layers = range(config.num_hidden_layers)
        self.layers = [[torch.randn(shape, device=DEVICE).bfloat16() for _ in range(2)] for _ in layers]
        self.place = torch.tensor([context - 1], device=DEVICE)

    def update(self, key, value, layer, *_, **__):
        return [
            past.index_copy_(2, self.place, new) for past, new in zip(self.layers[layer], (key, value), strict=True)
        ]


def decode(model, tokens, cache):
    """The next token's logits. The one query sees the whole cache, so there is no mask."""
    hidden = model.model.embed_tokens(tokens)
    rotation = model.model.rotary_emb(hidden, cache.place[None])
    for layer in model.model.layers:
        hidden = layer(hidden, position_embeddings=rotation, **{CACHE_ARGUMENT: cache})
    return model.lm_head(model.model.norm(hidden))


def with_dense_weights(model, dense):
    """A copy of `dense` with the model's rounded values. A product with the identity decodes them on the GPU."""
    twin = copy.deepcopy(dense)
    for layer, own in zip(model.modules(), twin.modules(), strict=True):
        if hasattr(layer, "packed"):
            own.weight.copy_(layer(torch.eye(layer.in_features, dtype=torch.bfloat16, device=DEVICE)).T)
    return twin


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", default=["int4"])
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--small", action="store_true")
    options = parser.parse_args()
    if DEVICE == "cpu" and not options.small:
        parser.error("there is no CUDA GPU; --small runs on the CPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = SMALL | {"vocab_size": 512} if options.small else LLAMA_3_8B | {"vocab_size": 128256}
    config = LlamaConfig(**sizes, num_hidden_layers=options.layers, tie_word_embeddings=False)
    with torch.device(DEVICE):
        dense = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(config.vocab_size, (options.batch, 1))
    cache = FullCache(config, options.batch, options.context)
    models = {"bf16": dense} | {
        name: tilewright.torch.accelerate(copy.deepcopy(dense), name) for name in options.formats
    }

    timers, compiled = {}, torch.compile(decode, fullgraph=True, dynamic=False)
    for name, model in models.items():
        for _ in range(3):  # Nothing may compile or tune during a capture.
            logits = compiled(model, tokens, cache).float()
        expected = decode(with_dense_weights(model, dense), tokens, cache).float()
        if not (error := (logits - expected).norm() / expected.norm()) < TOLERANCE:
            sys.exit(f"{name}: the logits differ from PyTorch's by {error:.1e}")
        timers[name] = timer(lambda model=model: compiled(model, tokens, cache))
    times = in_turns(timers, options.rounds)

    print(f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}, PyTorch {torch.__version__}")
    print(f"{options.layers} layers and the head, a batch of {options.batch}, {options.context} tokens of context\n")
    print("| weights | memory | one step | tokens a second | ratio |\n|---|---|---|---|---|")
    for name, model in models.items():
        seconds, ratio = statistics.median(times[name]), median_ratio(times["bf16"], times[name])
        memory = f"{model.get_memory_footprint() / 1e6:,.0f} MB"
        print(f"| {name} | {memory} | {seconds * 1e6:,.0f} µs | {options.batch / seconds:,.0f} | {ratio:.2f}× |")


if __name__ == "__main__":
    main()
